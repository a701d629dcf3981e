"""`recently_viewed`: the items of the session and the profile, newest first."""

from typing import override

from yoda_stream.domain.feature_matrix import NO_ITEM
from yoda_stream.kernels.array_types import Int64Array, RecordArray, UInt8Array
from yoda_stream.kernels.jit import inline, lean_kernel
from yoda_stream.models.scorer import NO_CLUSTER, PAST_VISIT, SESSION, Candidates, QueryBatch
from yoda_stream.models.strategies.base import StrategyScorer


class RecentlyViewedScorer(StrategyScorer):
    """Lists a person's items with the reciprocal of their rank as the score."""

    @override
    def _fill_candidates(self, queries: QueryBatch, out: Candidates) -> None:
        _write_recent_items(
            queries.ptr,
            queries.cells,
            queries.profile_ptr,
            queries.profile_cells,
            queries.eligible,
            out,
        )


@lean_kernel
def _write_recent_items(
    ptr: Int64Array,
    cells: RecordArray,
    profile_ptr: Int64Array,
    profile_cells: RecordArray,
    eligible: UInt8Array,
    out: Candidates,
) -> None:
    for query in range(len(ptr) - 1):
        out.counts[query] = 0
        out.clusters[query, :] = NO_CLUSTER
        for index in range(ptr[query + 1] - 1, ptr[query] - 1, -1):
            if cells[index].previous == NO_ITEM and eligible[cells[index].item]:
                _append_distinct(out, query, cells[index].item, SESSION)
        if len(profile_ptr):
            for index in range(profile_ptr[query], profile_ptr[query + 1]):
                if eligible[profile_cells[index].item]:
                    _append_distinct(out, query, profile_cells[index].item, PAST_VISIT)


@inline
def _append_distinct(out: Candidates, query: int, item: int, source: int) -> None:
    count = out.counts[query]
    if count == out.ids.shape[1]:
        return
    for rank in range(count):
        if out.ids[query, rank] == item:
            return
    out.ids[query, count] = item
    out.scores[query, count] = 1 / (count + 1)
    out.sources[query, count] = source
    out.counts[query] = count + 1
