"""The features that come from a person's past: `PastFeature` and the past's context features.

In every kernel, `scratch.past` must hold the summary, and `scratch.retrieval.slots` must map each
candidate to the offset of its row in `scratch.features`, and every other id to 0.
"""

import numpy as np

from yoda_stream.domain.feature_matrix import CART, PURCHASE
from yoda_stream.kernels.array_types import RecordArray
from yoda_stream.kernels.jit import inline, lean_kernel
from yoda_stream.kernels.simd import (
    add_to_array,
    load_vector,
    maximum,
    minimum,
    prefetch,
    sqrt,
    store_vector,
    sum_four_vectors,
    sum_lanes,
    zeros,
)
from yoda_stream.kernels.sparse_lists import decode_roots
from yoda_stream.models.content.embedding import N_PROPERTIES, SQUARED_NORM
from yoda_stream.models.cooccurrence import CHANNELS
from yoda_stream.models.item_stats import EMBEDDING_SCALE, UINT8_SCALE
from yoda_stream.models.yoda.serving.classification import compute_decay
from yoda_stream.models.yoda.serving.feature_layout import (
    N_AFFINITIES,
    N_FACTORS,
    N_FEATURES,
    N_LEARNED_DIMENSIONS,
    N_PAST_FEATURES,
    CandidateFeature,
    ContextFeature,
    PastFeature,
)
from yoda_stream.models.yoda.serving.learned_features import load_embedding, normalize_query
from yoda_stream.models.yoda.serving.past_items import DAY_S, MAX_PAST_ITEMS
from yoda_stream.models.yoda.serving.session_features import (
    PROPERTY_SIMILARITY_SCALE,
    compute_intent,
    compute_repetition,
    get_row_offset,
)
from yoda_stream.models.yoda.serving.source_lists import get_past_list
from yoda_stream.models.yoda.serving.tables import DISCARD_ROWS, QueryScratch, ScoringTables

# Offsets in `QueryScratch.past_means`, which starts with the mean learned embedding.
_PROPERTY_MEAN = N_LEARNED_DIMENSIONS
_PURCHASED_MEAN = _PROPERTY_MEAN + N_PROPERTIES
_FACTOR_MEAN = _PURCHASED_MEAN + N_PROPERTIES
_MEAN_WIDTH = CHANNELS + N_AFFINITIES
_ROW_WIDTH_RATIO = N_FEATURES // N_PAST_FEATURES
# The values at which features reach one half.
_RANK_SCALE = 3
_COUNT_SCALE = 3
_LONG_TERM_SCALE = 2
_ITEM_COUNT_SCALE = 12
_HOUR_S = 3600
_LOG_AGE_SCALE = 9  # The logarithm of about a year, in hours.
_LOG_ITEM_COUNT_SCALE = np.log1p(MAX_PAST_ITEMS)


@lean_kernel
def write_past_features(
    cells: RecordArray,
    candidate_count: int,
    is_for_you: bool,
    tables: ScoringTables,
    scratch: QueryScratch,
) -> None:
    """Write the past's features of `candidate_count` candidates, and its context, to `scratch`.

    `cells` is the query's Feature Matrix. `is_for_you` selects the length of the lists in `tables`.
    """
    for row in range(candidate_count):
        offset = (DISCARD_ROWS + row) * N_PAST_FEATURES
        store_vector(scratch.past_features, offset, zeros(N_PAST_FEATURES))
        scratch.past.is_from_earlier_visit[row] = False
        prefetch(tables.factors, scratch.items[row] * N_FACTORS)
    _add_source_lists(is_for_you, tables, scratch)
    _write_source_means(tables, scratch)
    _write_similarities(candidate_count, tables, scratch)
    for index in range(scratch.past.totals[0].item_count):
        _write_visit_features(index, is_for_you, scratch)
    _write_context(scratch)
    if len(cells):
        _write_newest_context(cells[-1].item, tables, scratch)


@inline
def _add_source_lists(is_for_you: bool, tables: ScoringTables, scratch: QueryScratch) -> None:
    past = scratch.past
    features = scratch.past_features
    for index in range(past.totals[0].source_count):
        weight = past.source_weights[index]
        item = past.rows[past.sources[index]].item
        start, stop = get_past_list(tables, item, weight, is_for_you).span
        for entry in range(start, stop):
            row_offset = get_row_offset(scratch, tables.fine.items[np.uint64(entry)], entry)
            offset = np.int64(row_offset) // _ROW_WIDTH_RATIO
            roots = load_vector(tables.channels, entry * CHANNELS, CHANNELS) * (1 / UINT8_SCALE)
            add_to_array(features, offset + PastFeature.NEXT, decode_roots(roots) * weight)
            codes = load_vector(tables.affinities, entry * N_AFFINITIES, N_AFFINITIES)
            affinities = codes * (1 / UINT8_SCALE)
            add_to_array(features, offset + PastFeature.LEARNED, decode_roots(affinities) * weight)
            # Adding 0 keeps LLVM from emitting a masked store, which is slow on AMD processors.
            maxima = load_vector(features, offset + PastFeature.MAX_LEARNED, N_AFFINITIES) + 0
            store_vector(features, offset + PastFeature.MAX_LEARNED, maximum(maxima, affinities))


@inline
def _write_source_means(tables: ScoringTables, scratch: QueryScratch) -> None:
    """Average the sources' vectors, scaled so that dot products with rows are similarities."""
    past = scratch.past
    embedding = zeros(N_LEARNED_DIMENSIONS)
    properties = zeros(N_PROPERTIES)
    purchased = zeros(N_PROPERTIES)
    factors = zeros(N_FACTORS)
    for index in range(past.totals[0].source_count):
        row = past.rows[past.sources[index]]
        weight = past.source_weights[index]
        terms = load_vector(tables.properties, row.item * N_PROPERTIES, N_PROPERTIES) * weight
        embedding += load_embedding(tables, row.item) * weight
        properties += terms
        factors += load_vector(tables.factors, row.item * N_FACTORS, N_FACTORS) * weight
        if row.kinds >> PURCHASE & 1:
            purchased += terms
    means = scratch.past_means
    store_vector(means, 0, normalize_query(embedding, EMBEDDING_SCALE))
    store_vector(means, _PROPERTY_MEAN, properties * (PROPERTY_SIMILARITY_SCALE / SQUARED_NORM))
    store_vector(means, _PURCHASED_MEAN, normalize_query(purchased, np.sqrt(SQUARED_NORM)))
    store_vector(means, _FACTOR_MEAN, factors * (1 / EMBEDDING_SCALE**2))


@inline
def _write_similarities(candidate_count: int, tables: ScoringTables, scratch: QueryScratch) -> None:
    """Write the similarities to the past, and take the fourth root of the summed channels."""
    features = scratch.past_features
    means = scratch.past_means
    for row in range(candidate_count):
        offset = (DISCARD_ROWS + row) * N_PAST_FEATURES
        item = scratch.items[row]
        store_vector(features, offset, sqrt(sqrt(load_vector(features, offset, _MEAN_WIDTH))))
        terms = load_vector(tables.properties, item * N_PROPERTIES, N_PROPERTIES)
        factors = load_vector(tables.factors, item * N_FACTORS, N_FACTORS)
        similarities = sum_four_vectors(
            load_embedding(tables, item) * load_vector(means, 0, N_LEARNED_DIMENSIONS),
            terms * load_vector(means, _PROPERTY_MEAN, N_PROPERTIES),
            terms * load_vector(means, _PURCHASED_MEAN, N_PROPERTIES),
            factors * load_vector(means, _FACTOR_MEAN, N_FACTORS),
        )
        clipped = minimum(maximum(similarities, 0), 1)
        store_vector(features, offset + PastFeature.LEARNED_SIMILARITY, clipped)
        factor_index = np.uint64(offset + PastFeature.FACTOR_SCORE)
        features[factor_index] = np.sqrt(features[factor_index])


@inline
def _scale_age(age_s: int) -> float:
    return float(min(np.log1p(age_s / _HOUR_S) / _LOG_AGE_SCALE, 1))


@inline
def _write_visit_features(index: int, is_for_you: bool, scratch: QueryScratch) -> None:
    """Describe the person's visits to past item `index`, if it is a candidate."""
    past = scratch.past
    totals = past.totals[0]
    visit = past.rows[index]
    row_offset = scratch.retrieval.slots[visit.item]
    if not row_offset:
        return
    is_live = index < totals.live_count
    if not is_for_you:  # The past then omits the live session's leading items.
        is_live |= scratch.features[row_offset + CandidateFeature.CELL_CONTIGUITY] > 0
    past.is_from_earlier_visit[row_offset // N_FEATURES - DISCARD_ROWS] = not is_live
    row = scratch.past_features[row_offset // _ROW_WIDTH_RATIO :]
    score = past.scores[index]
    row[PastFeature.IS_VISITED] = 1
    row[PastFeature.IS_LATEST] = 1 if index == 0 else 0
    row[PastFeature.RANK_RECENCY] = compute_decay(index, _RANK_SCALE)
    row[PastFeature.SESSION_RECENCY] = compute_decay(visit.sessions_back, 1)
    row[PastFeature.RECENCY_IN_SESSION] = compute_decay(visit.rank_in_session, 1)
    row[PastFeature.AGE] = _scale_age(visit.age_s)
    row[PastFeature.HITS] = 1 - compute_decay(visit.hits, _COUNT_SCALE)
    row[PastFeature.SESSION_REPETITION] = compute_repetition(visit.session_count)
    row[PastFeature.SESSION_FRACTION] = min(visit.session_count / (totals.session_count + 1), 1)
    row[PastFeature.SHORT_TERM_COUNT] = 1 - compute_decay(visit.short_term_count, 1)
    row[PastFeature.LONG_TERM_COUNT] = 1 - compute_decay(visit.long_term_count, _LONG_TERM_SCALE)
    row[PastFeature.SCORE] = 1 - compute_decay(score, _COUNT_SCALE)
    row[PastFeature.RELATIVE_SCORE] = score / totals.max_score
    row[PastFeature.WAS_CARTED] = visit.kinds >> CART & 1
    row[PastFeature.WAS_PURCHASED] = visit.kinds >> PURCHASE & 1
    row[PastFeature.LATEST_INTENT] = compute_intent(visit.latest_kinds)


@inline
def _write_context(scratch: QueryScratch) -> None:
    context = scratch.context
    rows = scratch.past.rows
    totals = scratch.past.totals[0]
    kinds = 0
    for index in range(totals.item_count):
        kinds |= rows[index].kinds
    context[ContextFeature.HAS_PAST] = 1
    context[ContextFeature.PAST_SHORTNESS] = compute_decay(totals.session_count, _COUNT_SCALE)
    context[ContextFeature.PAST_NARROWNESS] = compute_decay(totals.item_count, _ITEM_COUNT_SCALE)
    context[ContextFeature.PAST_ITEM_COUNT] = np.log1p(totals.item_count) / _LOG_ITEM_COUNT_SCALE
    context[ContextFeature.PAST_DISTINCT_FRACTION] = totals.item_count / totals.cell_count
    context[ContextFeature.PAST_HAS_PURCHASE] = kinds >> PURCHASE & 1
    context[ContextFeature.PAST_RECENCY] = compute_decay(rows[0].age_s, DAY_S)
    context[ContextFeature.PAST_MIN_AGE] = _scale_age(rows[0].age_s)
    context[ContextFeature.PAST_MAX_AGE] = _scale_age(rows[totals.item_count - 1].age_s)


@inline
def _write_newest_context(item: int, tables: ScoringTables, scratch: QueryScratch) -> None:
    """Describe how well `item`, the newest of the query, fits the past."""
    context = scratch.context
    means = scratch.past_means
    for index in range(scratch.past.totals[0].item_count):
        if scratch.past.rows[index].item == item:
            context[ContextFeature.NEWEST_IS_PAST] = 1
    embedding = load_embedding(tables, item) * load_vector(means, 0, N_LEARNED_DIMENSIONS)
    context[ContextFeature.NEWEST_PAST_LEARNED_SIMILARITY] = max(sum_lanes(embedding), 0)
    terms = load_vector(tables.properties, item * N_PROPERTIES, N_PROPERTIES)
    similarity = sum_lanes(terms * load_vector(means, _PROPERTY_MEAN, N_PROPERTIES))
    context[ContextFeature.NEWEST_PAST_PROPERTY_SIMILARITY] = min(max(similarity, 0), 1)
