"""A trained model: its arrays, the items that their rows represent, and its metadata."""

import itertools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import overload

import msgspec
import numpy as np
import polars as pl

from yoda_stream.errors import ModelError
from yoda_stream.kernels.array_types import (
    Array,
    Float32Array,
    Int32Array,
    Int64Array,
)
from yoda_stream.settings.base import Section

_IDS_PER_CHUNK = 16_384


class ItemIds(Sequence[str]):
    """Item ids in the string column `series`, with no Python object for an id.

    A slice is a list, and it equals any sequence of the same ids.
    """

    def __init__(self, ids: pl.Series | Sequence[str] = ()) -> None:
        self.series = pl.Series("item_id", ids, pl.String)

    def __len__(self) -> int:
        return len(self.series)

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        if isinstance(index, slice):
            return self.series[index].to_list()
        return str(self.series[range(len(self))[index]])

    def __iter__(self) -> Iterator[str]:
        starts = range(0, len(self), _IDS_PER_CHUNK)
        chunks = (self[start : start + _IDS_PER_CHUNK] for start in starts)
        return itertools.chain.from_iterable(chunks)

    def index(self, value: str, start: int = 0, stop: int = sys.maxsize) -> int:
        """Return the first index of `value` from `start` up to `stop`, as a list does."""
        return self.series.to_list().index(value, start, stop)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return f"ItemIds({list(self)!r})"


@dataclass(frozen=True)
class ItemIndex:
    """The item ids of a model. Rows are products, most popular first and unclicked ones last."""

    item_ids: ItemIds
    """The leading variant of each row, followed by all other variants."""
    variant_rows: Int32Array
    """The row of each of those other variants."""
    popularity: Float32Array
    """For each row, the recency-weighted count of the sessions that contain it."""

    @property
    def n_rows(self) -> int:
        return len(self.popularity)

    @cached_property
    def n_clicked(self) -> int:
        return int(np.count_nonzero(self.popularity))

    def get_rows(self) -> Int32Array:
        """Return the row of each entry of `item_ids`."""
        return np.concatenate([np.arange(self.n_rows, dtype=np.int32), self.variant_rows])


class ModelInfo(msgspec.Struct, frozen=True):
    """The metadata of a model, stored in the header of its file."""

    algorithm: str
    version: str
    """The training time and a content digest, such as `20250304T0900Z-3fa9c1`."""
    trained_ms: int
    data_end_ms: int
    """The time of the newest event in the training data."""
    n_events: int
    n_sessions: int
    options: dict[str, int | float | bool | str | None]
    """The algorithm's settings at training time; serving follows these, not the worker's."""


@dataclass(frozen=True)
class Model:
    """The named arrays of one algorithm, with their item index and metadata."""

    info: ModelInfo
    items: ItemIndex
    arrays: dict[str, Array]

    @property
    def version(self) -> str:
        return self.info.version

    def require_array(
        self,
        name: str,
        dtype: type[np.generic],
        shape: tuple[int | None, ...],
        bounds: tuple[int, int] | None = None,
    ) -> Array:
        """Return the array `name`, or raise `ModelError` unless it has `dtype` and `shape`.

        A `None` in `shape` allows any length. Values must be finite, and in the half-open interval
        `bounds` if that is given.
        """
        array = self.arrays.get(name)
        if array is None:
            raise ModelError(f"model array {name!r} is missing")
        has_shape = array.ndim == len(shape) and all(
            expected in (None, length) for expected, length in zip(shape, array.shape, strict=True)
        )
        if array.dtype != dtype or not has_shape:
            raise ModelError(
                f"model array {name!r} is {array.dtype}{array.shape}, not {dtype.__name__}{shape}"
            )
        if array.size and (bounds or array.dtype.kind == "f"):
            low, high = bounds or (np.finfo(np.float32).min, np.inf)
            if not (low <= array.min() and array.max() < high):
                raise ModelError(
                    f"model array {name!r} is out of bounds: values must be in [{low}, {high}),"
                    f" got {array.min()} to {array.max()}"
                )
        return array

    def require_options[Options: Section](self, section: type[Options]) -> Options:
        """Return the training options parsed as `section`, or raise `ModelError`."""
        try:
            return section.model_validate(self.info.options)
        except ValueError as error:
            raise ModelError(
                f"invalid {self.info.algorithm} options in the model: {self.info.options}"
            ) from error

    def require_offsets(self, name: str, n_slices: int | None, total: int) -> Int64Array:
        """Return the array `name` of offsets that divide `total` entries into `n_slices` slices.

        `None` allows any number of slices. Raises `ModelError` for invalid offsets.
        """
        offsets = self.require_array(name, np.int64, (None if n_slices is None else n_slices + 1,))
        if not len(offsets) or offsets[0] or offsets[-1] != total or (np.diff(offsets) < 0).any():
            raise ModelError(
                f"model array {name!r} must be non-decreasing offsets from 0 to {total}"
            )
        return offsets
