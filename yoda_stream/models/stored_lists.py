"""Selecting `SparseLists`, and storing them as a model's named arrays."""

import numpy as np

from yoda_stream.kernels.array_types import Array
from yoda_stream.kernels.spans import expand_spans
from yoda_stream.kernels.sparse_lists import SparseLists
from yoda_stream.models.model import Model


def take_lists(lists: SparseLists, indexes: Array) -> SparseLists:
    """Return a copy of the `lists` at `indexes`."""
    lengths = lists.ptr[indexes + 1] - lists.ptr[indexes]
    entries = expand_spans(lists.ptr[indexes], lengths)
    return SparseLists(
        np.append(0, np.cumsum(lengths)), lists.items[entries], lists.weights[entries]
    )


def to_named_arrays(name: str, lists: SparseLists) -> dict[str, Array]:
    """Return the arrays of `lists`, keyed as `name.ptr`, `name.items` and `name.weights`."""
    return {f"{name}.{part}": array for part, array in lists._asdict().items()}


def read_lists(model: Model, name: str, n_lists: int, n_items: int) -> SparseLists:
    """Return the `n_lists` lists stored in `model` under `name`, with ids below `n_items`."""
    items = model.require_array(f"{name}.items", np.int32, (None,), (0, n_items))
    weights = model.require_array(f"{name}.weights", np.uint8, items.shape)
    return SparseLists(model.require_offsets(f"{name}.ptr", n_lists, len(items)), items, weights)
