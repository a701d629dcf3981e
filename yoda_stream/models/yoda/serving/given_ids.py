"""Ranks the ids that a query names as its candidates, whether or not retrieval would find them."""

import numpy as np

from yoda_stream.kernels.accumulators import pack_key, sort_top_keys, unpack_id
from yoda_stream.kernels.array_types import (
    Float32Array,
    Int32Array,
    Int64Array,
    RecordArray,
    UInt8Array,
)
from yoda_stream.kernels.direct_call import create_direct_call
from yoda_stream.kernels.jit import inline, lean_kernel
from yoda_stream.models.scorer import NO_CLUSTER, REPORTED_CLUSTERS, Candidates, QueryBatch
from yoda_stream.models.yoda.serving.batch_ranker import BatchRanker
from yoda_stream.models.yoda.serving.ranking import weight_by_price
from yoda_stream.models.yoda.serving.state import ServingState


class GivenIdRanker:
    """Scores with `ranker`. Revenue takes the prices of `state`, or else `default_price`."""

    def __init__(self, ranker: BatchRanker, state: ServingState, default_price: float) -> None:
        self._ranker = ranker
        self._state = state
        self._default_price = default_price
        self._logits = Candidates.allocate(1, 0)
        self._keys = np.empty(0, np.int64)
        self._keep_allowed_ids = create_direct_call(_keep_allowed_ids)
        self._write_best_ids = create_direct_call(_write_best_ids)

    def rank_ids(self, query: QueryBatch, profile: RecordArray, out: Candidates) -> None:
        """Score all allowed `query.candidate_ids`, and write the best to `out`.

        `profile` (PROFILE_CELL) is that of `query`, a batch of one.
        """
        ids = query.candidate_ids.astype(np.int32)
        ids.sort()
        count = self._keep_allowed_ids(
            ids, query.eligible, query.allows_repeats, query.cells, profile
        )
        if not count:
            out.counts[0] = 0
            out.clusters[0] = NO_CLUSTER
            return
        if count > len(self._keys):
            self._logits = Candidates.allocate(1, 2 * count)
            self._keys = np.empty(2 * count, np.int64)
        ids = ids[:count]
        self._ranker.rank_batch(query._replace(candidate_ids=ids), self._logits)
        self._write_best_ids(
            ids,
            self._logits,
            query.objective == "revenue",
            self._state.tables.prices,
            self._default_price,
            self._keys,
            out,
        )


@inline
def _contains_item(cells: RecordArray, item: int) -> bool:
    index = 0
    while index < len(cells) and cells[index].item != item:
        index += 1
    return index < len(cells)


@lean_kernel
def _keep_allowed_ids(
    ids: Int32Array,
    eligible: UInt8Array,
    allows_repeats: bool,
    cells: RecordArray,
    profile: RecordArray,
) -> int:
    """Move the distinct, `eligible` ones of the sorted `ids` to the front; return their count.

    Unless `allows_repeats`, the items of `cells` and `profile` are left out.
    """
    count = 0
    for item in ids:
        if not eligible[item] or (count and ids[count - 1] == item):
            continue
        if allows_repeats or not (_contains_item(cells, item) or _contains_item(profile, item)):
            ids[count] = item
            count += 1
    return count


@lean_kernel
def _write_best_ids(
    ids: Int32Array,
    logits: Candidates,
    is_weighted_by_price: bool,
    prices: Float32Array,
    default_price: float,
    keys: Int64Array,
    out: Candidates,
) -> None:
    """Write to the first row of `out` the best of `ids`, scored by the softmax of `logits`.

    `logits` has a score and a source for each of `ids`, and is overwritten. `keys` is scratch of
    at least their length. Ties keep the order of `ids`.
    """
    scores = logits.scores[0, : len(ids)]
    max_logit = scores[0]
    for logit in scores:
        max_logit = max(max_logit, logit)
    total = 0.0
    for index in range(len(ids)):
        scores[index] = np.exp(scores[index] - max_logit)
        total += scores[index]
    for index in range(len(ids)):
        scores[index] /= total
    if is_weighted_by_price:
        weight_by_price(ids, prices, default_price, scores)
    for index in range(len(ids)):
        keys[index] = pack_key(scores[index], index)
    out.counts[0] = sort_top_keys(keys, len(ids), out.ids.shape[1])
    for rank in range(out.counts[0]):
        index = unpack_id(keys[rank])
        out.ids[0, rank] = ids[index]
        out.scores[0, rank] = scores[index]
        out.sources[0, rank] = logits.sources[0, index]
    for rank in range(REPORTED_CLUSTERS):
        out.clusters[0, rank] = logits.clusters[0, rank]
        out.similarities[0, rank] = logits.similarities[0, rank]
