"""Candidate retrieval: merges the wish-lists of a session's items and clusters.

In every kernel, `cells` is the session's Feature Matrix: CELL records, newest last.
"""

import numpy as np

from yoda_stream.domain.feature_matrix import NO_ITEM
from yoda_stream.kernels.array_types import Int32Array, RecordArray
from yoda_stream.kernels.jit import inline
from yoda_stream.kernels.simd import prefetch
from yoda_stream.kernels.sparse_lists import (
    add_weight,
    clear_accumulator,
)
from yoda_stream.kernels.top_k import select_top_k
from yoda_stream.models.item_stats import N_ITEM_STATS
from yoda_stream.models.scorer import NO_CLUSTER
from yoda_stream.models.yoda.serving.classification import (
    CLUSTERS_PER_CELL,
    PLANES,
    SEQUENCE,
    VIEW_TIME,
    classify_session,
    compute_attention,
    get_event_weight,
)
from yoda_stream.models.yoda.serving.cold_start import ColdStartIndex, load_cold_start_span
from yoda_stream.models.yoda.serving.feature_layout import N_OUTCOME_STATS
from yoda_stream.models.yoda.serving.past_retrieval import accumulate_past, cap_purchased_categories
from yoda_stream.models.yoda.serving.source_lists import (
    accumulate_list,
    compute_repeat_score,
    get_cluster_lists,
    get_global_list,
    get_item_lists,
    get_latest_list,
    get_list_span,
    prefetch_fine_span,
)
from yoda_stream.models.yoda.serving.tables import (
    BROAD_CLUSTERS,
    LEADING_ITEMS,
    MAX_SESSION_ITEMS,
    WISH_LIST_LENGTH,
    Query,
    QueryScratch,
    ScoringTables,
)

# Hyperbolic decay rates, per newer session item.
RECENCY_DECAY = 0.6
_INTEREST_DECAY = 0.1
# The view-time factor of interest is linear in attention, and 1 at neutral attention.
_MIN_VIEW_FACTOR = 0.25
_VIEW_FACTOR_SLOPE = 1.5
_EPSILON = 1e-9


@inline
def prefetch_item(tables: ScoringTables, item: int) -> None:
    """Prefetch the wish-list and the cell index row of `item` in `tables`."""
    prefetch_fine_span(tables, get_list_span(tables.fine, item, WISH_LIST_LENGTH))
    prefetch(tables.cell_index.clusters, item * CLUSTERS_PER_CELL)
    prefetch(tables.cell_index.means, item * CLUSTERS_PER_CELL * PLANES)


@inline
def count_steps_back(cells: RecordArray, index: int, tables: ScoringTables) -> int:
    """Count the clicks since the last hit of `cells[index]`; 1 if `tables` disables sequence."""
    return int(cells[-1].last - cells[index].last) if tables.plane_weights[SEQUENCE] else 1


@inline
def weight_session_items(cells: RecordArray, tables: ScoringTables, scratch: QueryScratch) -> int:
    """Set `session_cells`, `recency` and `interest` of `scratch`; return the item count.

    At most MAX_SESSION_ITEMS of `cells` are listed. `tables` has the enabled planes.
    """
    item_count = 0
    for index in range(len(cells) - 1, -1, -1):
        scratch.session_cells[item_count] = index
        item_count += cells[index].previous == NO_ITEM  # Branch-free.
        if item_count == MAX_SESSION_ITEMS:
            break
    newer_count = 0  # The items of one basket have the same count.
    for rank in range(min(item_count, LEADING_ITEMS)):
        index = scratch.session_cells[rank]
        cell = cells[index]
        prefetch_item(tables, cell.item)
        if rank:
            newer_steps = count_steps_back(cells, scratch.session_cells[rank - 1], tables)
            if count_steps_back(cells, index, tables) != newer_steps:
                newer_count = rank
        scratch.recency[rank] = 1 / (1 + RECENCY_DECAY * newer_count)
        view_factor = 1.0
        if tables.plane_weights[VIEW_TIME]:
            view_factor = _MIN_VIEW_FACTOR + _VIEW_FACTOR_SLOPE * compute_attention(cells, index)
        interest = get_event_weight(cell.kinds) * view_factor * np.sqrt(cell.hits)
        scratch.interest[rank] = interest / (1 + _INTEREST_DECAY * newer_count)
    return item_count


@inline
def select_clusters(cells: RecordArray, tables: ScoringTables, scratch: QueryScratch) -> None:
    """Write the broad clusters of `tables` that are most similar to `cells` to `scratch`."""
    accumulator = scratch.classification
    compared = cells if tables.soft_classification else cells[max(len(cells) - 1, 0) :]
    slot_count = classify_session(
        compared, tables.cell_index, tables.plane_weights, scratch.lanes, accumulator
    )
    total_similarity = _EPSILON
    for rank in range(BROAD_CLUSTERS):
        best = 0
        if tables.soft_classification or rank == 0:
            for slot in range(1, slot_count):
                best = slot if accumulator.sums[slot] > accumulator.sums[best] else best
        scratch.clusters[rank] = accumulator.items[best] if best else NO_CLUSTER
        scratch.similarities[rank] = accumulator.sums[best]
        total_similarity += accumulator.sums[best]
        accumulator.sums[best] = 0
    for rank in range(BROAD_CLUSTERS):
        scratch.memberships[rank] = scratch.similarities[rank] / total_similarity
    clear_accumulator(accumulator, slot_count)


@inline
def _prefetch_candidate(tables: ScoringTables, item: int) -> None:
    """Prefetch the rows that are read first. A longer burst would overflow the miss buffers."""
    prefetch(tables.item_stats, item * N_ITEM_STATS)
    prefetch(tables.outcome_stats, item * N_OUTCOME_STATS)


@inline
def accumulate_sources(
    query: Query,
    cells: RecordArray,
    session_item_count: int,
    tables: ScoringTables,
    cold_start: ColdStartIndex,
    scratch: QueryScratch,
) -> int:
    """Sum the retrieval scores for `query` in `scratch.retrieval`; return its slot count.

    The lists come from `tables` and `cold_start`, for the `session_item_count` items of `cells`
    and the clusters and the past in `scratch`. The items of `cells` take the first slots.
    """
    accumulator = scratch.retrieval
    slot_count = 1
    for rank in range(session_item_count):
        item = cells[scratch.session_cells[rank]].item
        slot_count = add_weight(accumulator, slot_count, item, compute_repeat_score(rank))
    for rank in range(min(session_item_count, LEADING_ITEMS)):
        item = cells[scratch.session_cells[rank]].item
        span = load_cold_start_span(cold_start, tables.properties, item)
        fine, trending, matches = get_item_lists(
            tables, cold_start, span, item, rank, scratch.recency[rank], query.is_for_you
        )
        slot_count = accumulate_list(fine, accumulator, slot_count)
        slot_count = accumulate_list(trending, accumulator, slot_count)
        slot_count = accumulate_list(matches, accumulator, slot_count)
    for rank in range(BROAD_CLUSTERS):
        browsed, content = get_cluster_lists(
            tables, scratch.clusters[rank], scratch.memberships[rank]
        )
        slot_count = accumulate_list(browsed, accumulator, slot_count)
        slot_count = accumulate_list(content, accumulator, slot_count)
    global_list = get_global_list(tables, session_item_count)
    slot_count = accumulate_list(global_list, accumulator, slot_count)
    if query.is_for_you or len(query.profile):
        slot_count = accumulate_past(
            scratch.past, tables, query.is_for_you, accumulator, slot_count
        )
    if query.is_for_you:
        slot_count = accumulate_list(get_latest_list(tables), accumulator, slot_count)
    return slot_count


@inline
def take_given_candidates(
    ids: Int32Array, slot_count: int, tables: ScoringTables, scratch: QueryScratch
) -> int:
    """Make `ids` the candidates in `scratch`, with their retrieval scores; return their count.

    The `slot_count` slots of `scratch.retrieval` are cleared, and rows of `tables` are prefetched.
    """
    accumulator = scratch.retrieval
    for row, candidate in enumerate(ids):
        scratch.items[row] = candidate
        scratch.scores[row] = accumulator.sums[accumulator.slots[candidate]]
        _prefetch_candidate(tables, candidate)
    clear_accumulator(accumulator, slot_count)
    return len(ids)


@inline
def select_candidates(
    query: Query, slot_count: int, limit: int, tables: ScoringTables, scratch: QueryScratch
) -> int:
    """Write the best `limit` items that `query` allows to `scratch.items`; return their count.

    They keep the order of their slots, and `scratch.scores` gets their retrieval scores. The
    `slot_count` slots of `scratch.retrieval` are cleared. `tables` has the one-off categories.
    """
    accumulator = scratch.retrieval
    eligible = query.eligible
    for slot in range(1, slot_count):  # A multiplication, as a branch would be unpredictable.
        accumulator.sums[slot] *= np.float32(eligible[np.uint32(accumulator.items[slot])] != 0)
    if not query.allows_repeats:
        for index in range(len(query.cells)):
            accumulator.sums[accumulator.slots[query.cells[index].item]] = 0
        for index in range(len(query.profile)):
            accumulator.sums[accumulator.slots[query.profile[index].item]] = 0
    if query.is_for_you:
        cap_purchased_categories(scratch.past, tables.one_off_categories, accumulator, slot_count)
    candidate_count = select_top_k(accumulator.sums, slot_count, limit, accumulator.kept)
    for row in range(candidate_count):
        kept_slot = np.uint32(accumulator.kept[row])
        candidate = accumulator.items[kept_slot]
        scratch.items[row] = candidate
        scratch.scores[row] = accumulator.sums[kept_slot]
        _prefetch_candidate(tables, candidate)
    clear_accumulator(accumulator, slot_count)
    return candidate_count
