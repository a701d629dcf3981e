"""Online metrics: whether a session's next click was in the list that it was last sent."""

from typing import NamedTuple

import numpy as np

from yoda_stream.engine.catalog.view import CatalogView
from yoda_stream.engine.selection import ListBatch
from yoda_stream.engine.sessions.slot_table import UNIT_BYTES
from yoda_stream.engine.sessions.store import SessionStore
from yoda_stream.kernels.array_types import Array, Int32Array, RecordArray, UInt8Array
from yoda_stream.kernels.block_allocator import resize_block
from yoda_stream.kernels.direct_call import create_direct_call
from yoda_stream.kernels.growable_array import GrowableArray
from yoda_stream.kernels.intrinsics import copy_bytes
from yoda_stream.kernels.jit import lean_kernel
from yoda_stream.limits import MAX_TOP
from yoda_stream.models.scorer import POPULAR

MAX_TRACKED_MODELS = 4
LIST_COUNTS = ("lists", "unknown_triggers", "listed_items", "fallback_items")
_SERIAL_COUNT = 2**15
"""A session header stores the serial number of its last list's model in 16 bits."""
_CODE_BYTES = 4
_MODEL_TOTALS = np.dtype(
    [("serial", "i8"), ("evaluated_lists", "i8"), ("hits", "i8"), ("reciprocal_ranks", "f8")]
)
_COUNTERS = np.dtype([(name, "i8") for name in (*LIST_COUNTS, "serial")])


class ModelMetrics(NamedTuple):
    """The online totals of one model."""

    evaluated_lists: int
    """Clicks that directly followed one of this model's lists."""
    hits: int
    reciprocal_ranks: float
    """Their sum; divided by `evaluated_lists` it is the mean reciprocal rank."""


class OnlineMetrics:
    """Counts lists, and tracks hit rate and coverage for the most recent models."""

    def __init__(self) -> None:
        self.counters = np.zeros(1, _COUNTERS)
        self._model_totals = np.zeros(MAX_TRACKED_MODELS, _MODEL_TOTALS)
        self._serials: dict[str, int] = {}
        self._latest_serial = 0
        self._recommended = GrowableArray(np.zeros(0, np.uint8))
        self._code_buffer = np.zeros(MAX_TOP, np.int32)
        self._record_lists = create_direct_call(_record_lists)

    def set_model(self, version: str) -> None:
        """Attribute the following lists to the model `version`, and reset coverage."""
        if version not in self._serials:
            serial = (self._latest_serial + 1) % _SERIAL_COUNT
            self._latest_serial = serial
            self._serials[version] = serial
            self._serials = dict(list(self._serials.items())[-MAX_TRACKED_MODELS:])
            self._model_totals[serial % MAX_TRACKED_MODELS] = (serial, 0, 0, 0)
        self.counters["serial"] = self._serials[version]
        self._recommended = GrowableArray(np.zeros(0, np.uint8))

    def group_by_model(self) -> dict[str, ModelMetrics]:
        """Return the totals of each tracked model, by version."""
        totals = self._model_totals[list(ModelMetrics._fields)]
        return {
            version: ModelMetrics(*totals[serial % MAX_TRACKED_MODELS].item())
            for version, serial in self._serials.items()
        }

    def compute_coverage(self, view: CatalogView) -> float:
        """Return the fraction of the eligible products of `view` recommended since `set_model`."""
        eligible = view.placements[None].rules.eligible
        self._recommended.reserve_rows(len(eligible))
        recommended_count = np.count_nonzero(self._recommended.array[: len(eligible)] & eligible)
        return int(recommended_count) / max(int(np.count_nonzero(eligible)), 1)

    def record_lists(
        self, sessions: SessionStore, view: CatalogView, lists: ListBatch, list_count: int
    ) -> None:
        """Evaluate the previous list of each of the first `list_count` snapshots of `sessions`.

        Then store its new list from `lists`, which was ranked with `view`.
        """
        arrays = sessions.store
        products = view.products
        if len(products.marks) > len(self._recommended.array):
            self._recommended.reserve_rows(len(products.marks))
        self._record_lists(
            sessions.snapshots.rows,
            list_count,
            lists,
            arrays.headers,
            arrays.data,
            arrays.allocator_state,
            products.links,
            view.model_row_count,
            self.counters,
            self._model_totals,
            self._recommended.array,
            self._code_buffer,
        )


@lean_kernel
def _record_lists(
    snapshots: RecordArray,
    list_count: int,
    lists: ListBatch,
    headers: RecordArray,
    data: UInt8Array,
    allocator_state: Array,
    links: RecordArray,
    model_row_count: int,
    counter_rows: RecordArray,
    model_totals: RecordArray,
    recommended: UInt8Array,
    codes: Int32Array,
) -> None:
    counters = counter_rows[0]
    for query in range(list_count):
        snapshot = snapshots[query]
        header = headers[snapshot.slot]
        clicked_product = links[snapshot.trigger].product
        totals = model_totals[header.list_model % MAX_TRACKED_MODELS]
        old_size = _CODE_BYTES * header.list_length
        if snapshot.is_next and old_size and totals.serial == header.list_model:
            totals.evaluated_lists += 1
            copy_bytes(codes, 0, data, header.list_block * UNIT_BYTES, old_size)
            for rank in range(header.list_length):
                if links[codes[rank]].product == clicked_product:
                    totals.hits += 1
                    totals.reciprocal_ranks += 1 / (rank + 1)
                    break
        item_count = lists.counts[query]
        for rank in range(item_count):
            entry = lists.entries[query, rank]
            codes[rank] = entry.code
            recommended[entry.product] = 1
            if entry.source == POPULAR:
                counters.fallback_items += 1
        new_size = _CODE_BYTES * item_count
        header.list_block = resize_block(
            data, allocator_state, header.list_block, old_size, new_size
        )
        header.list_length = item_count
        header.list_model = counters.serial
        copy_bytes(data, header.list_block * UNIT_BYTES, codes, 0, new_size)
        counters.lists += 1
        counters.listed_items += item_count
        if clicked_product >= model_row_count:
            counters.unknown_triggers += 1
