"""The features that come from a session's Feature Matrix: cell features and context features.

In every kernel, `cells` is that matrix: CELL records, newest last. `scratch.retrieval.slots` must
map each candidate to the offset of its feature row, and every other id to 0, a discard row.
"""

import numpy as np

from yoda_stream.domain.feature_matrix import CART, PURCHASE
from yoda_stream.kernels.array_types import RecordArray
from yoda_stream.kernels.jit import inline
from yoda_stream.kernels.simd import load_vector, maximum, store_vector, sum_lanes, zeros
from yoda_stream.models.cooccurrence import CHANNELS
from yoda_stream.models.item_stats import N_ITEM_STATS, UINT8_SCALE
from yoda_stream.models.yoda.serving.classification import (
    NEUTRAL_ATTENTION,
    SEQUENCE,
    VIEW_TIME,
    compute_attention,
    compute_decay,
)
from yoda_stream.models.yoda.serving.feature_layout import (
    N_FEATURES,
    N_OUTCOME_STATS,
    CandidateFeature,
    ContextFeature,
)
from yoda_stream.models.yoda.serving.retrieval import count_steps_back
from yoda_stream.models.yoda.serving.tables import (
    CANDIDATE_OFFSET,
    DISCARD_ROWS,
    QueryScratch,
    ScoringTables,
)

HALF_BLOCK = 4
"""The scores and the similarities of `CandidateFeature` are each one vector of this width."""
PROPERTY_SIMILARITY_SCALE = 0.9
"""Below 1, since the squares of rounded terms may sum to more than SQUARED_NORM."""

_NEWEST_OUTCOME_COUNT = ContextFeature.COHERENCE - ContextFeature.NEWEST_CART_RATE
_CART_INTENT = 0.5  # A purchase has 1.
_RETRACE_EXPONENT = 4  # Cancels the fourth root that is taken of all scores.
# The distances at which features decay to one half.
_CLICK_RECENCY_SCALE = 2
_RANK_RECENCY_SCALE = 6
_EARLINESS_SCALE = 2
_LENGTH_SCALE = 8
_ITEM_COUNT_SCALE = 4
_OLDER_EMBEDDING_LANE = (
    CandidateFeature.OLDER_EMBEDDING_SIMILARITY - CandidateFeature.NEWEST_EMBEDDING_SIMILARITY
)


@inline
def get_row_offset(scratch: QueryScratch, item: int, entry: int) -> np.uint64:
    """Return the offset in `scratch.features` of `item`, or of a discard row if it has no row.

    A branch would be unpredictable. `entry` rotates the discard rows, so writes do not serialize.
    """
    discard_offset = np.int64(entry) % DISCARD_ROWS * N_FEATURES
    return np.uint64(max(scratch.retrieval.slots[np.uint32(item)], discard_offset))


@inline
def compute_intent(kinds: int) -> float:
    """Return 1 if the bits `kinds` include a purchase, one half for a cart, and otherwise 0."""
    if kinds >> PURCHASE & 1:
        return 1.0
    return _CART_INTENT if kinds >> CART & 1 else 0.0


@inline
def compute_repetition(hits: int) -> float:
    """Return 0 for one hit, rising toward 1 with more `hits`."""
    return (hits - 1) / (hits + 1)


@inline
def _compute_enabled_attention(cells: RecordArray, index: int, tables: ScoringTables) -> float:
    return compute_attention(cells, index) if tables.plane_weights[VIEW_TIME] else NEUTRAL_ATTENTION


@inline
def _compute_contiguity(cells: RecordArray, index: int) -> float:
    """Return 1 if the hits of `cells[index]` are consecutive, and less the more they scatter."""
    cell = cells[index]
    return float(min(cell.hits / (cell.last - cell.first + 1), 1))


@inline
def write_cell_features(
    cells: RecordArray, item_count: int, tables: ScoringTables, scratch: QueryScratch
) -> None:
    """Write to `scratch` the cell features and retrace scores of `item_count` items of `cells`.

    `tables` has the enabled planes.
    """
    has_sequence = tables.plane_weights[SEQUENCE] != 0
    for rank in range(item_count):
        index = scratch.session_cells[rank]
        cell = cells[index]
        newest = cells[-1]
        steps_back = count_steps_back(cells, index, tables)
        row = scratch.features[scratch.retrieval.slots[cell.item] :]
        row[CandidateFeature.CELL_IS_NEWEST] = 1 if steps_back == 0 else 0
        row[CandidateFeature.CELL_CLICK_RECENCY] = compute_decay(steps_back, _CLICK_RECENCY_SCALE)
        row[CandidateFeature.CELL_REPETITION] = compute_repetition(cell.hits)
        row[CandidateFeature.CELL_ATTENTION] = _compute_enabled_attention(cells, index, tables)
        row[CandidateFeature.CELL_INTENT] = compute_intent(cell.kinds)
        if not has_sequence:
            row[CandidateFeature.CELL_CONTIGUITY] = 1
            continue
        row[CandidateFeature.CELL_CONTIGUITY] = _compute_contiguity(cells, index)
        rank_distance = min(rank, steps_back)
        row[CandidateFeature.CELL_RANK_RECENCY] = compute_decay(rank_distance, _RANK_RECENCY_SCALE)
        row[CandidateFeature.CELL_EARLINESS] = compute_decay(cell.first, _EARLINESS_SCALE)
        if newest.hits > 1 and cell.first > newest.first:
            gap = cell.first - newest.first
            row[CandidateFeature.RETRACE_SCORE] = 1 / gap**_RETRACE_EXPONENT


@inline
def write_session_context(
    cells: RecordArray, item_count: int, tables: ScoringTables, scratch: QueryScratch
) -> None:
    """Reset `scratch.context`, and write the features of the `item_count` items of `cells`.

    It reads `tables`, and the OLDER channels before their fourth root is taken.
    """
    context = scratch.context
    context[:] = 0
    if item_count == 0:
        return
    length = cells[-1].last + 1
    context[ContextFeature.INVERSE_LENGTH] = 1 / length
    context[ContextFeature.SHORTNESS] = compute_decay(length, _LENGTH_SCALE)
    context[ContextFeature.DISTINCT_ITEM_FRACTION] = min(item_count / length, 1)
    context[ContextFeature.NARROWNESS] = compute_decay(item_count, _ITEM_COUNT_SCALE)
    context[ContextFeature.TOP_CLUSTER_SIMILARITY] = scratch.similarities[0]
    if tables.plane_weights[SEQUENCE]:
        _write_newest_context(cells, tables, scratch)
        if item_count > 1:
            _write_older_context(cells, item_count, tables, scratch)


@inline
def _write_newest_context(cells: RecordArray, tables: ScoringTables, scratch: QueryScratch) -> None:
    context = scratch.context
    newest = cells[-1]
    stats = load_vector(tables.item_stats, newest.item * N_ITEM_STATS, N_ITEM_STATS)
    store_vector(context, ContextFeature.NEWEST_SESSION_COUNT, stats * (1 / UINT8_SCALE))
    outcomes = load_vector(
        tables.outcome_stats, newest.item * N_OUTCOME_STATS, _NEWEST_OUTCOME_COUNT
    )
    store_vector(context, ContextFeature.NEWEST_CART_RATE, outcomes * (1 / UINT8_SCALE))
    context[ContextFeature.NEWEST_REPETITION] = compute_repetition(newest.hits)
    context[ContextFeature.NEWEST_INTENT] = compute_intent(newest.kinds)
    context[ContextFeature.NEWEST_CONTIGUITY] = _compute_contiguity(cells, len(cells) - 1)
    offset = scratch.retrieval.slots[newest.item]
    if offset:
        channels = load_vector(scratch.features, offset + CandidateFeature.OLDER_NEXT, CHANNELS)
        mean = min(sum_lanes(channels) / CHANNELS, 1)
        context[ContextFeature.NEWEST_PREDICTABILITY] = np.sqrt(np.sqrt(mean))


@inline
def _write_older_context(
    cells: RecordArray, item_count: int, tables: ScoringTables, scratch: QueryScratch
) -> None:
    context = scratch.context
    previous = scratch.session_cells[1]
    context[ContextFeature.PREVIOUS_ATTENTION] = _compute_enabled_attention(cells, previous, tables)
    context[ContextFeature.PREVIOUS_RECENCY] = 1 / max(count_steps_back(cells, previous, tables), 1)
    context[ContextFeature.PREVIOUS_REPETITION] = compute_repetition(cells[previous].hits)
    multi_hit_count = 0
    scattered_count = 0
    for rank in range(1, item_count):  # Branch-free counts.
        multi_hit_count += cells[scratch.session_cells[rank]].hits > 1
        scattered_count += _compute_contiguity(cells, scratch.session_cells[rank]) < 1
    context[ContextFeature.REPEATED_FRACTION] = (multi_hit_count - scattered_count) / item_count
    context[ContextFeature.REVISITED_FRACTION] = scattered_count / item_count


@inline
def write_candidate_context(first_row: int, candidate_count: int, scratch: QueryScratch) -> None:
    """Summarize the final features of rows `first_row` to `candidate_count` in `scratch`."""
    features = scratch.features
    context = scratch.context
    max_scores = zeros(HALF_BLOCK)
    similarity_sums = zeros(HALF_BLOCK)
    for row in range(first_row, candidate_count):
        offset = CANDIDATE_OFFSET + row * N_FEATURES
        scores = load_vector(features, offset + CandidateFeature.RETRIEVAL_SCORE, HALF_BLOCK)
        max_scores = maximum(max_scores, scores)
        similarity_sums += load_vector(
            features, offset + CandidateFeature.NEWEST_EMBEDDING_SIMILARITY, HALF_BLOCK
        )
    store_vector(scratch.lanes, 0, max_scores)
    context[ContextFeature.MAX_RETRIEVAL_SCORE] = scratch.lanes[0]
    store_vector(scratch.lanes, 0, similarity_sums * (1 / max(candidate_count - first_row, 1)))
    context[ContextFeature.MEAN_NEWEST_EMBEDDING_SIMILARITY] = scratch.lanes[0]
    context[ContextFeature.MEAN_OLDER_EMBEDDING_SIMILARITY] = scratch.lanes[_OLDER_EMBEDDING_LANE]
    if candidate_count:
        similarity = features[CANDIDATE_OFFSET + CandidateFeature.OLDER_EMBEDDING_SIMILARITY]
        context[ContextFeature.FIRST_CANDIDATE_OLDER_SIMILARITY] = similarity
