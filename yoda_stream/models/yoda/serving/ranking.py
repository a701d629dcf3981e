"""Ranks each query's candidates with the aggregator, trend bounds and a cold-start quota."""

from typing import NamedTuple

import numpy as np

from yoda_stream.kernels.array_types import (
    Float32Array,
    Int32Array,
    Int64Array,
    RecordArray,
    UInt8Array,
)
from yoda_stream.kernels.jit import inline, lean_kernel
from yoda_stream.kernels.sparse_lists import MAX_LIST_LENGTH
from yoda_stream.kernels.top_k import argsort_descending
from yoda_stream.models.scorer import (
    BROWSED_TOGETHER,
    CLUSTER,
    CONTENT,
    PAST_VISIT,
    POPULAR,
    REPORTED_CLUSTERS,
    SESSION,
    Candidates,
)
from yoda_stream.models.trends import MAX_RARE_WEIGHT
from yoda_stream.models.yoda.item_attributes import NO_CATEGORY, NO_PRICE
from yoda_stream.models.yoda.serving.aggregator import apply_softmax, compute_logits
from yoda_stream.models.yoda.serving.cold_start import ColdStartIndex
from yoda_stream.models.yoda.serving.feature_layout import (
    N_FEATURES,
    N_PAST_FEATURES,
    CandidateFeature,
    ContextFeature,
    PastFeature,
)
from yoda_stream.models.yoda.serving.features import compute_features
from yoda_stream.models.yoda.serving.retrieval import prefetch_item
from yoda_stream.models.yoda.serving.source_lists import BROAD_WEIGHT
from yoda_stream.models.yoda.serving.tables import (
    CANDIDATE_OFFSET,
    PAST_CANDIDATE_OFFSET,
    TRAINED_CANDIDATE_COUNT,
    Query,
    QueryScratch,
    ScoringTables,
)

_SCORE_ROOT = 4  # Score features are fourth roots.
_OWNED_ITEM_RANK = 9  # From 1: outside most widgets, but still in a list of 10.
_MIN_TREND_WEIGHT = 0.25
_TRUSTED_TRAFFIC_SHARE = 0.01
_QUOTA_ROUNDING = 0.55  # A cold-start item is released once the quota covers this much of it.
# Broad clusters gave over half of RETRIEVAL_SCORE if BROAD_CLUSTER_SCORE times this exceeds it.
_BROAD_MAJORITY_FACTOR = np.float32((2 * BROAD_WEIGHT) ** (1 / _SCORE_ROOT))
_SOURCE_PRECEDENCE = (
    POPULAR,
    CLUSTER,
    BROWSED_TOGETHER,
    CONTENT,
    BROWSED_TOGETHER,
    CLUSTER,
    SESSION,
)
"""The default source, then that of each condition in `_infer_source`."""
_SOURCE_BY_MASK = np.array(
    [_SOURCE_PRECEDENCE[mask.bit_length()] for mask in range(1 << len(_SOURCE_PRECEDENCE) - 1)],
    np.uint8,
)


class RankingPolicy(NamedTuple):
    """What all queries of a batch share."""

    next_weights: Float32Array  # the aggregator for the next click
    for_you_weights: Float32Array  # and for the next visit
    is_for_you: bool  # A query with a profile and no session is treated so in any case.
    eligible: UInt8Array
    allows_repeats: bool
    is_weighted_by_price: bool
    default_price: float
    cold_start_fraction: float  # the quota of cold-start items in every prefix of a list
    unclicked_logit: float  # added to the logit of an unclicked model row
    added_logit: float  # and to that of an item added after training
    model_row_count: int  # Ids from this one on were added after training.


@lean_kernel
def rank_queries(
    ptr: Int64Array,
    cells: RecordArray,
    profile_ptr: Int64Array,
    profile_cells: RecordArray,
    given_ids: Int32Array,
    policy: RankingPolicy,
    tables: ScoringTables,
    cold_start: ColdStartIndex,
    scratch: QueryScratch,
    out: Candidates,
) -> None:
    """Write the ranked candidates of each query to `out`, under `policy`.

    `ptr`, `cells`, `profile_ptr` and `profile_cells` are as in `QueryBatch`, and `tables`,
    `cold_start` and `scratch` as in `compute_features`. If there are `given_ids`, all distinct,
    there must be one query: `out` then receives their logits and sources, in their own order.
    """
    limit = TRAINED_CANDIDATE_COUNT if len(given_ids) else min(out.ids.shape[1], MAX_LIST_LENGTH)
    for index in range(len(ptr) - 1):
        query_cells = cells[ptr[index] : ptr[index + 1]]
        profile = profile_cells[:0]
        if len(profile_ptr):
            profile = profile_cells[profile_ptr[index] : profile_ptr[index + 1]]
        is_for_you = policy.is_for_you if len(query_cells) else len(profile) > 0
        query = Query(query_cells, profile, is_for_you, policy.eligible, policy.allows_repeats)
        weights = policy.for_you_weights if is_for_you else policy.next_weights
        count = compute_features(query, given_ids[:0], limit, tables, cold_start, scratch)
        if index + 2 < len(ptr) and ptr[index + 2] > ptr[index + 1]:
            prefetch_item(tables, cells[ptr[index + 2] - 1].item)  # The next query's newest item.
        for rank in range(REPORTED_CLUSTERS):
            out.clusters[index, rank] = scratch.clusters[rank]
            out.similarities[index, rank] = scratch.similarities[rank]
        if len(given_ids):
            _score_given_ids(query, given_ids, weights, tables, cold_start, scratch, out)
        else:
            max_session_items = count if is_for_you else min(len(query_cells), count)
            _compute_candidate_logits(weights, count, max_session_items, scratch.context, scratch)
            _write_ranked_list(count, is_for_you, policy, tables, scratch, out, index)


@inline
def _compute_candidate_logits(
    weights: Float32Array,
    count: int,
    max_session_items: int,
    context: Float32Array,
    scratch: QueryScratch,
) -> None:
    past_stop = len(scratch.past_features) if context[ContextFeature.HAS_PAST] else 0
    compute_logits(
        weights,
        scratch.features[CANDIDATE_OFFSET:],
        scratch.past_features[PAST_CANDIDATE_OFFSET:past_stop],
        context,
        count,
        max_session_items,
        scratch.hidden,
        scratch.scores,
    )


@inline
def _score_given_ids(
    query: Query,
    ids: Int32Array,
    weights: Float32Array,
    tables: ScoringTables,
    cold_start: ColdStartIndex,
    scratch: QueryScratch,
    out: Candidates,
) -> None:
    """Score `ids` in the context of the retrieved candidates, which is what training saw."""
    for feature, value in enumerate(scratch.context):
        scratch.saved_context[feature] = value
    for start in range(0, len(ids), MAX_LIST_LENGTH):
        chunk = ids[start : start + MAX_LIST_LENGTH]
        count = compute_features(query, chunk, len(chunk), tables, cold_start, scratch)
        _compute_candidate_logits(weights, count, count, scratch.saved_context, scratch)
        for row in range(count):
            out.scores[0, start + row] = scratch.scores[row]
            out.sources[0, start + row] = _infer_source(scratch, row)


@inline
def _write_ranked_list(
    count: int,
    is_for_you: bool,
    policy: RankingPolicy,
    tables: ScoringTables,
    scratch: QueryScratch,
    out: Candidates,
    query_index: int,
) -> None:
    """Turn the logits of `count` candidates into row `query_index` of `out`."""
    features = scratch.features[CANDIDATE_OFFSET:]
    scores = scratch.scores
    has_cold_start_items = False
    for row in range(count):
        if _is_cold_start(features, row):
            is_added = scratch.items[row] >= policy.model_row_count
            scores[row] += policy.added_logit if is_added else policy.unclicked_logit
            has_cold_start_items = True
    apply_softmax(scores, count)
    if len(tables.trending.items):
        _apply_trend_ceiling(features, count, scores)
        _apply_trend_floor(features, count, scores)
    if policy.is_weighted_by_price:
        weight_by_price(scratch.items[:count], tables.prices, policy.default_price, scores)
    order = scratch.retrieval.best
    argsort_descending(scores, count, scratch.retrieval.ranks, order)
    if is_for_you and _demote_owned_items(count, order, tables, scratch):
        argsort_descending(scores, count, scratch.retrieval.ranks, order)
    if has_cold_start_items:
        deferred = scratch.retrieval.kept
        _apply_cold_start_quota(features, count, policy.cold_start_fraction, order, deferred)
    score = np.float32(1)
    for rank in range(count):
        ranked_row = np.uint32(order[rank])
        score = min(score, scores[ranked_row])  # The quota may have demoted a higher score.
        out.ids[query_index, rank] = scratch.items[ranked_row]
        out.scores[query_index, rank] = score
        out.sources[query_index, rank] = _infer_source(scratch, order[rank])
    out.counts[query_index] = count


@inline
def _demote_owned_items(
    count: int, order: Int32Array, tables: ScoringTables, scratch: QueryScratch
) -> bool:
    """Lower each bought item of a one-off category to about _OWNED_ITEM_RANK of `order`.

    Its owner is likely to click it, but not to buy it. Returns whether any score changed.
    """
    if count <= _OWNED_ITEM_RANK:
        return False
    scores = scratch.scores
    ceiling = (scores[order[_OWNED_ITEM_RANK - 1]] + scores[order[_OWNED_ITEM_RANK]]) / 2
    is_changed = False
    for row in order[:_OWNED_ITEM_RANK]:
        offset = PAST_CANDIDATE_OFFSET + row * N_PAST_FEATURES
        is_one_off = tables.one_off_categories[scratch.items[row]] != NO_CATEGORY
        if is_one_off and scratch.past_features[offset + PastFeature.WAS_PURCHASED]:
            scores[row] = ceiling
            is_changed = True
    return is_changed


@lean_kernel
def weight_by_price(
    ids: Int32Array, prices: Float32Array, default_price: float, scores: Float32Array
) -> None:
    """Turn the purchase probabilities `scores` of `ids` into shares of the expected revenue.

    An id without an entry in `prices` has `default_price`.
    """
    revenue = 0.0
    for row, item in enumerate(ids):
        scores[row] *= default_price if prices[item] == NO_PRICE else prices[item]
        revenue += scores[row]
    for row in range(len(ids)):
        scores[row] /= revenue


@inline
def _get_feature(features: Float32Array, row: int, feature: CandidateFeature) -> float:
    # Unsigned, so that numba adds no test for a negative index.
    value: float = features[np.uint64(row * N_FEATURES + feature)]
    return value


@inline
def _is_cold_start(features: Float32Array, row: int) -> bool:
    """Return whether candidate `row` has no click in training, in trends or in the session."""
    return (
        _get_feature(features, row, CandidateFeature.SESSION_COUNT)
        + _get_feature(features, row, CandidateFeature.LONG_TERM_COUNT)
        + _get_feature(features, row, CandidateFeature.CELL_CONTIGUITY)
    ) == 0


@inline
def _apply_trend_ceiling(features: Float32Array, count: int, probabilities: Float32Array) -> None:
    """Limit the probability of an item that is known only from a small share of recent traffic.

    The aggregator learns about such items from real ones, and would trust a few forged sessions.
    """
    for row in range(count):
        share = _get_feature(features, row, CandidateFeature.LONG_TERM_COUNT) ** _SCORE_ROOT
        other_evidence = (
            _get_feature(features, row, CandidateFeature.SESSION_COUNT)
            + _get_feature(features, row, CandidateFeature.CELL_CONTIGUITY)
            + _get_feature(features, row, CandidateFeature.NEWEST_CONTENT)
            + _get_feature(features, row, CandidateFeature.OLDER_CONTENT)
        )
        if share and not other_evidence:
            probabilities[row] = min(probabilities[row], (share / _TRUSTED_TRAFFIC_SHARE) ** 2)


@inline
def _apply_trend_floor(features: Float32Array, count: int, probabilities: Float32Array) -> None:
    """Raise `probabilities` to a fraction of the trend score, regardless of the aggregator.

    Trained on a history without trends, the aggregator ignores that feature. Pairs with too few
    visitors get no floor, since their weight is at most MAX_RARE_WEIGHT.
    """
    for row in range(count):
        trend_score = _get_feature(features, row, CandidateFeature.TREND_SCORE) ** _SCORE_ROOT
        floor = _MIN_TREND_WEIGHT * (trend_score - MAX_RARE_WEIGHT)
        probabilities[row] = max(probabilities[row], floor)


@inline
def _apply_cold_start_quota(
    features: Float32Array, count: int, fraction: float, order: Int32Array, deferred: Int32Array
) -> None:
    """Demote cold-start items in `order` until they are within `fraction` of each prefix."""
    length = 0
    deferred_count = 0
    released_count = 0
    for rank in range(count):
        row = order[rank]
        if _is_cold_start(features, row):
            deferred[deferred_count] = row
            deferred_count += 1
        else:
            order[length] = row
            length += 1
        while released_count < deferred_count and (
            released_count + _QUOTA_ROUNDING < fraction * (length + 1)
        ):
            order[length] = deferred[released_count]
            length += 1
            released_count += 1
    for index in range(released_count, deferred_count):
        order[length + index - released_count] = deferred[index]


@inline
def _infer_source(scratch: QueryScratch, row: int) -> int:
    """Return the index in SOURCES of the kind of list that contributed most to candidate `row`.

    A table picks the last condition that holds, as branches would be unpredictable.
    """
    values = scratch.features[np.uint64(CANDIDATE_OFFSET + row * N_FEATURES) :]
    cooccurrence = max(
        values[CandidateFeature.CONSENSUS_TOGETHER],
        values[CandidateFeature.CONSENSUS_TWO_HOPS],
        values[CandidateFeature.CONSENSUS_THREE_HOPS],
        values[CandidateFeature.TREND_SCORE],
        values[CandidateFeature.CONSENSUS_PERSON],
    )
    content = max(values[CandidateFeature.NEWEST_CONTENT], values[CandidateFeature.OLDER_CONTENT])
    broad = values[CandidateFeature.BROAD_CLUSTER_SCORE]
    is_mostly_broad = _BROAD_MAJORITY_FACTOR * broad > values[CandidateFeature.RETRIEVAL_SCORE]
    conditions = (
        broad > 0,
        values[CandidateFeature.CONSENSUS_LEARNED] != 0,
        content + values[CandidateFeature.CONSENSUS_TEXT] > 0,
        cooccurrence + cooccurrence > content,
        is_mostly_broad,
        values[CandidateFeature.CELL_CONTIGUITY] != 0,
    )
    mask = 0
    for bit, condition in enumerate(conditions):
        mask |= int(condition) << bit
    source: int = int(_SOURCE_BY_MASK[np.uint64(mask)])
    if scratch.context[ContextFeature.HAS_PAST]:
        past_values = scratch.past_features[PAST_CANDIDATE_OFFSET + row * N_PAST_FEATURES :]
        is_related = past_values[PastFeature.TWO_HOPS] + past_values[PastFeature.MAX_LEARNED] > 0
        source = BROWSED_TOGETHER if source == POPULAR and is_related else source
        source = PAST_VISIT if scratch.past.is_from_earlier_visit[row] else source
    return source
