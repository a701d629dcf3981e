"""`for_you` under an algorithm that reads no profiles."""

from collections.abc import Sequence
from typing import override

import numpy as np

from yoda_stream.domain.feature_matrix import CELL, NO_ITEM
from yoda_stream.kernels.array_types import Int32Array, Int64Array, RecordArray
from yoda_stream.kernels.jit import inline, lean_kernel
from yoda_stream.models.scorer import Candidates, QueryBatch, Reason
from yoda_stream.models.strategies.base import StrategyScorer

_MAX_PAST_ITEMS = 20


class PastSessionScorer(StrategyScorer):
    """Queries the algorithm with a profile's newest items, for as long as the session is empty."""

    @override
    def _fill_candidates(self, queries: QueryBatch, out: Candidates) -> None:
        ptr = np.zeros_like(queries.ptr)
        cells = np.zeros(len(queries.cells) + _MAX_PAST_ITEMS * queries.n_queries, CELL)
        _write_sessions(
            queries.ptr, queries.cells, queries.profile_ptr, queries.profile_cells, ptr, cells
        )
        self._algorithm.score_queries(queries._replace(ptr=ptr, cells=cells[: ptr[-1]]), out)

    @override
    def get_ranked_ids(self) -> Int32Array | None:
        return self._algorithm.get_ranked_ids()

    @override
    def explain_items(self, query: QueryBatch, ids: Sequence[int]) -> list[Reason]:
        return self._algorithm.explain_items(query, ids)


@lean_kernel
def _write_sessions(
    ptr: Int64Array,
    cells: RecordArray,
    profile_ptr: Int64Array,
    profile_cells: RecordArray,
    out_ptr: Int64Array,
    out_cells: RecordArray,
) -> None:
    """Copy each query's `cells`, or else its `profile_cells`, to the zeroed `out_cells` (CELL)."""
    count = 0
    for query in range(len(ptr) - 1):
        for index in range(ptr[query], ptr[query + 1]):
            out_cells[count] = cells[index]
            count += 1
        if ptr[query] == ptr[query + 1] and len(profile_ptr):
            profile = profile_cells[profile_ptr[query] : profile_ptr[query + 1]]
            count += _write_past_items(profile[:_MAX_PAST_ITEMS], out_cells[count:])
        out_ptr[query + 1] = count


@inline
def _write_past_items(profile: RecordArray, cells: RecordArray) -> int:
    """Write one click on each distinct item of `profile`, oldest first; return the count."""
    count = 0
    for index in range(len(profile) - 1, -1, -1):
        is_latest = True
        for newer_index in range(index):
            is_latest &= profile[newer_index].item != profile[index].item
        if is_latest:
            cell = cells[count]
            cell.item = profile[index].item
            cell.previous = NO_ITEM
            cell.hits = 1
            cell.kinds = profile[index].kinds
            cell.first = count
            cell.last = count
            cell.position_sum = count
            count += 1
    return count
