"""Computes the aggregator's inputs for a session and its candidates. See `feature_layout`."""

import numpy as np

from yoda_stream.kernels.array_types import Int32Array, RecordArray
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
    zeros,
)
from yoda_stream.kernels.sparse_lists import DECODED, MAX_LIST_LENGTH, decode_roots
from yoda_stream.models.content.embedding import N_PROPERTIES, SQUARED_NORM
from yoda_stream.models.cooccurrence import CHANNELS, CONTENT
from yoda_stream.models.item_stats import (
    EMBEDDING_SCALE,
    N_EMBEDDING_DIMENSIONS,
    N_ITEM_STATS,
    UINT8_SCALE,
)
from yoda_stream.models.yoda.serving.cold_start import ColdStartIndex, load_cold_start_span
from yoda_stream.models.yoda.serving.feature_layout import (
    N_AFFINITIES,
    N_FEATURES,
    N_LEARNED_DIMENSIONS,
    N_OUTCOME_STATS,
    CandidateFeature,
)
from yoda_stream.models.yoda.serving.learned_features import (
    write_learned_queries,
    write_learned_similarities,
)
from yoda_stream.models.yoda.serving.past_features import write_past_features
from yoda_stream.models.yoda.serving.past_items import summarize_past, write_recent_cells
from yoda_stream.models.yoda.serving.past_retrieval import prefetch_first_sources
from yoda_stream.models.yoda.serving.retrieval import (
    accumulate_sources,
    count_steps_back,
    select_candidates,
    select_clusters,
    take_given_candidates,
    weight_session_items,
)
from yoda_stream.models.yoda.serving.session_features import (
    HALF_BLOCK,
    PROPERTY_SIMILARITY_SCALE,
    get_row_offset,
    write_candidate_context,
    write_cell_features,
    write_session_context,
)
from yoda_stream.models.yoda.serving.source_lists import (
    SourceList,
    get_fine_span,
    get_source_list,
    get_trending_list,
)
from yoda_stream.models.yoda.serving.tables import (
    BROAD_CLUSTERS,
    CANDIDATE_OFFSET,
    LEADING_ITEMS,
    SESSION_EMBEDDING_SIZE,
    Query,
    QueryScratch,
    ScoringTables,
)

# The weights of the newest item and of the older items in TREND_SCORE.
_NEWEST_TREND_WEIGHT = 0.75
_OLDER_TREND_WEIGHT = 0.25
_BROAD_CONTENT_WEIGHT = 0.1  # In OLDER_CONTENT.
_NEWEST_AND_OLDER_WIDTH = 2 * CHANNELS
_NEWEST_AND_OLDER_AFFINITY_WIDTH = 2 * N_AFFINITIES
_NEXT_SOURCE_COUNT = 12  # The wish-lists of this many past items are merged for a click.
# The offsets of the two halves of `QueryScratch.session_embedding`.
_NEWEST_EMBEDDING = 0
_OLDER_EMBEDDING = SESSION_EMBEDDING_SIZE
_EPSILON = 1e-9


@lean_kernel
def compute_features(
    query: Query,
    given_ids: Int32Array,
    limit: int,
    tables: ScoringTables,
    cold_start: ColdStartIndex,
    scratch: QueryScratch,
) -> int:
    """Write the candidates for `query` and their features to `scratch`; return their count.

    They are the distinct `given_ids`, at most MAX_LIST_LENGTH. If that is empty, they are the best
    `limit` from the lists in `tables` and `cold_start`, with the session's own items first.
    """
    past = scratch.past
    cells = query.cells
    # For the next click, the past is the profile and the session's items before the leading ones.
    past_cell_count = len(cells) if query.is_for_you else max(len(cells) - LEADING_ITEMS, 0)
    max_sources = MAX_LIST_LENGTH if query.is_for_you else _NEXT_SOURCE_COUNT
    summarize_past(
        cells[:past_cell_count], query.profile, max_sources, scratch.retrieval.slots, past
    )
    if query.is_for_you:
        cells = past.recent_cells[: write_recent_cells(past)]
    item_count = weight_session_items(cells, tables, scratch)
    leading_count = min(item_count, LEADING_ITEMS)
    select_clusters(cells, tables, scratch)
    prefetch_first_sources(past, query.is_for_you, tables)
    slot_count = accumulate_sources(query, cells, item_count, tables, cold_start, scratch)
    if len(given_ids):
        candidate_count = take_given_candidates(given_ids, slot_count, tables, scratch)
    else:
        candidate_count = select_candidates(query, slot_count, limit, tables, scratch)
    # The accumulator is clear, so its slot table can map each candidate to its feature row.
    row_offsets = scratch.retrieval.slots
    for row in range(candidate_count):
        offset = CANDIDATE_OFFSET + row * N_FEATURES
        store_vector(scratch.features, offset, zeros(N_FEATURES))
        scratch.features[np.uint64(offset + CandidateFeature.RETRIEVAL_SCORE)] = scratch.scores[row]
        row_offsets[np.uint32(scratch.items[row])] = offset

    _add_item_lists(cells, leading_count, tables, cold_start, scratch)
    _add_cluster_lists(tables, scratch)
    write_cell_features(cells, item_count, tables, scratch)
    write_session_context(cells, item_count, tables, scratch)
    _compute_session_embedding(cells, leading_count, tables, scratch)
    # Separate loops, since a fused one would stall on the latency of its square roots and sums.
    _finalize_scores(candidate_count, tables, scratch)
    _write_similarities(candidate_count, tables, scratch)
    if past.totals[0].item_count:
        write_past_features(cells, candidate_count, query.is_for_you, tables, scratch)
    write_learned_queries(cells, leading_count, tables, scratch)
    write_learned_similarities(candidate_count, tables, scratch)
    for row in range(candidate_count):
        row_offsets[np.uint32(scratch.items[row])] = 0
    write_candidate_context(min(item_count, candidate_count), candidate_count, scratch)
    return candidate_count


@inline
def _add_to_feature(source: SourceList, feature: int, scratch: QueryScratch) -> None:
    start, stop = source.span
    for entry in range(np.uint64(start), np.uint64(stop)):
        index = get_row_offset(scratch, source.items[entry], entry) + np.uint64(feature)
        scratch.features[index] += np.float32(source.scale) * DECODED[source.weights[entry]]


@inline
def _add_item_lists(
    cells: RecordArray,
    leading_count: int,
    tables: ScoringTables,
    cold_start: ColdStartIndex,
    scratch: QueryScratch,
) -> None:
    """Add the lists of the leading items to the channel features and TREND_SCORE."""
    features = scratch.features
    newest_count = 0  # Above 1 after a basket.
    older_recency = 0.0
    total_interest = 0.0
    for rank in range(leading_count):
        if count_steps_back(cells, scratch.session_cells[rank], tables) == 0:
            newest_count += 1
        else:
            older_recency += scratch.recency[rank]
        total_interest += scratch.interest[rank]
    for rank in range(leading_count):
        item = cells[scratch.session_cells[rank]].item
        is_newest = rank < newest_count
        block = CandidateFeature.NEWEST_NEXT if is_newest else CandidateFeature.OLDER_NEXT
        weight = 1 / newest_count if is_newest else scratch.recency[rank] / older_recency
        interest = scratch.interest[rank] / total_interest
        affinity_block = (
            CandidateFeature.NEWEST_LEARNED if is_newest else CandidateFeature.OLDER_LEARNED
        )
        start, stop = get_fine_span(tables, item, rank)
        for entry in range(start, stop):
            offset = np.int64(get_row_offset(scratch, tables.fine.items[np.uint64(entry)], entry))
            roots = load_vector(tables.channels, entry * CHANNELS, CHANNELS) * (1 / UINT8_SCALE)
            add_to_array(features, offset + block, decode_roots(roots) * weight)
            add_to_array(features, offset + CandidateFeature.CONSENSUS_NEXT, roots * interest)
            codes = load_vector(tables.affinities, entry * N_AFFINITIES, N_AFFINITIES)
            affinities = codes * (1 / UINT8_SCALE)
            add_to_array(features, offset + affinity_block, decode_roots(affinities) * weight)
            add_to_array(
                features, offset + CandidateFeature.CONSENSUS_LEARNED, affinities * interest
            )
        trend_weight = weight * (_NEWEST_TREND_WEIGHT if is_newest else _OLDER_TREND_WEIGHT)
        trending = get_trending_list(tables, item, trend_weight)
        _add_to_feature(trending, CandidateFeature.TREND_SCORE, scratch)
        span = load_cold_start_span(cold_start, tables.properties, item)
        matches = SourceList(cold_start.items, cold_start.weights, span, weight)
        _add_to_feature(matches, block + CONTENT, scratch)


@inline
def _add_cluster_lists(tables: ScoringTables, scratch: QueryScratch) -> None:
    for rank in range(BROAD_CLUSTERS):
        cluster = scratch.clusters[rank]
        membership = scratch.memberships[rank]
        browsed = get_source_list(tables.broad, cluster, membership)
        _add_to_feature(browsed, CandidateFeature.BROAD_CLUSTER_SCORE, scratch)
        matches = get_source_list(tables.broad_content, cluster, _BROAD_CONTENT_WEIGHT * membership)
        _add_to_feature(matches, CandidateFeature.OLDER_CONTENT, scratch)


@inline
def _compute_session_embedding(
    cells: RecordArray, leading_count: int, tables: ScoringTables, scratch: QueryScratch
) -> None:
    """Average the embeddings and properties of the newest, and of the older, leading items.

    The means are scaled so that a dot product with a stored int8 row is a similarity.
    """
    for offset in (_NEWEST_EMBEDDING, _OLDER_EMBEDDING):
        embedding_sum = zeros(N_EMBEDDING_DIMENSIONS)
        property_sum = zeros(N_PROPERTIES)
        total_weight = _EPSILON
        for rank in range(leading_count):
            index = scratch.session_cells[rank]
            is_newest = count_steps_back(cells, index, tables) == 0
            if is_newest == (offset == _NEWEST_EMBEDDING):
                item = cells[index].item
                weight = scratch.recency[rank] * scratch.interest[rank]
                embedding = load_vector(
                    tables.item_embeddings, item * N_EMBEDDING_DIMENSIONS, N_EMBEDDING_DIMENSIONS
                )
                properties = load_vector(tables.properties, item * N_PROPERTIES, N_PROPERTIES)
                embedding_sum += embedding * weight
                property_sum += properties * weight
                total_weight += weight
        embedding_scale = 1 / (total_weight * EMBEDDING_SCALE * EMBEDDING_SCALE)
        store_vector(scratch.session_embedding, offset, embedding_sum * embedding_scale)
        property_mean = property_sum * (PROPERTY_SIMILARITY_SCALE / total_weight / SQUARED_NORM)
        store_vector(scratch.session_embedding, offset + N_EMBEDDING_DIMENSIONS, property_mean)


@inline
def _finalize_scores(candidate_count: int, tables: ScoringTables, scratch: QueryScratch) -> None:
    """Take the fourth root of the summed channels and scores, and copy the item statistics."""
    features = scratch.features
    for row in range(candidate_count):
        offset = CANDIDATE_OFFSET + row * N_FEATURES
        item = scratch.items[row]
        # For the next loop; the square roots hide the latency.
        prefetch(tables.item_embeddings, item * N_EMBEDDING_DIMENSIONS)
        prefetch(tables.properties, item * N_PROPERTIES)
        channel_offset = offset + CandidateFeature.NEWEST_NEXT
        channels = load_vector(features, channel_offset, _NEWEST_AND_OLDER_WIDTH)
        store_vector(features, channel_offset, sqrt(sqrt(channels)))
        affinity_offset = offset + CandidateFeature.NEWEST_LEARNED
        affinities = load_vector(features, affinity_offset, _NEWEST_AND_OLDER_AFFINITY_WIDTH)
        store_vector(features, affinity_offset, sqrt(sqrt(affinities)))
        score_offset = offset + CandidateFeature.RETRIEVAL_SCORE
        scores = minimum(load_vector(features, score_offset, HALF_BLOCK), 1)
        store_vector(features, score_offset, sqrt(sqrt(scores)))
        stats = load_vector(tables.item_stats, item * N_ITEM_STATS, N_ITEM_STATS)
        store_vector(features, offset + CandidateFeature.SESSION_COUNT, stats * (1 / UINT8_SCALE))
        outcomes = load_vector(tables.outcome_stats, item * N_OUTCOME_STATS, N_OUTCOME_STATS)
        store_vector(features, offset + CandidateFeature.CART_RATE, outcomes * (1 / UINT8_SCALE))


@inline
def _write_similarities(candidate_count: int, tables: ScoringTables, scratch: QueryScratch) -> None:
    means = scratch.session_embedding
    for row in range(candidate_count):
        item = scratch.items[row]
        prefetch(tables.learned_embeddings, item * N_LEARNED_DIMENSIONS)  # For a later loop.
        embedding = load_vector(
            tables.item_embeddings, item * N_EMBEDDING_DIMENSIONS, N_EMBEDDING_DIMENSIONS
        )
        terms = load_vector(tables.properties, item * N_PROPERTIES, N_PROPERTIES)
        similarities = sum_four_vectors(
            embedding * load_vector(means, _NEWEST_EMBEDDING, N_EMBEDDING_DIMENSIONS),
            terms * load_vector(means, _NEWEST_EMBEDDING + N_EMBEDDING_DIMENSIONS, N_PROPERTIES),
            embedding * load_vector(means, _OLDER_EMBEDDING, N_EMBEDDING_DIMENSIONS),
            terms * load_vector(means, _OLDER_EMBEDDING + N_EMBEDDING_DIMENSIONS, N_PROPERTIES),
        )
        offset = CANDIDATE_OFFSET + row * N_FEATURES + CandidateFeature.NEWEST_EMBEDDING_SIMILARITY
        store_vector(scratch.features, offset, minimum(maximum(similarities, 0), 1))
