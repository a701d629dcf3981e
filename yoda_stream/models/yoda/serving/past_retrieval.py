"""Candidates from a person's past, and the cap on more of what they have just bought."""

import numpy as np

from yoda_stream.domain.feature_matrix import PURCHASE
from yoda_stream.kernels.array_types import UInt64Array
from yoda_stream.kernels.jit import inline, lean_kernel
from yoda_stream.kernels.simd import prefetch
from yoda_stream.kernels.sparse_lists import SparseAccumulator, add_weight
from yoda_stream.kernels.top_k import select_top_k
from yoda_stream.models.content.embedding import N_PROPERTIES
from yoda_stream.models.yoda.item_attributes import NO_CATEGORY
from yoda_stream.models.yoda.serving.feature_layout import N_FACTORS, N_LEARNED_DIMENSIONS
from yoda_stream.models.yoda.serving.past_items import PastItems
from yoda_stream.models.yoda.serving.source_lists import (
    accumulate_list,
    compute_revisit_score,
    get_past_list,
    prefetch_fine_span,
)
from yoda_stream.models.yoda.serving.tables import ScoringTables

# This many past items are candidates themselves.
_NEXT_REVISIT_COUNT = 32
_FOR_YOU_REVISIT_COUNT = 64
_PREFETCH_DISTANCE = 2  # In sources.
_MAX_CHECKED_ITEMS = 32  # Purchases among this many of the newest items cap their category.


@inline
def prefetch_first_sources(past: PastItems, is_for_you: bool, tables: ScoringTables) -> None:
    """Prefetch from `tables` what `accumulate_past` first reads for `past` and `is_for_you`."""
    for index in range(past.totals[0].source_count):
        prefetch(tables.fine.ptr, past.rows[past.sources[index]].item)
    for index in range(_PREFETCH_DISTANCE):
        _prefetch_source(past, index, is_for_you, tables)


@inline
def _prefetch_source(past: PastItems, index: int, is_for_you: bool, tables: ScoringTables) -> None:
    if index < past.totals[0].source_count:
        item = past.rows[past.sources[index]].item
        prefetch_fine_span(tables, get_past_list(tables, item, 1.0, is_for_you).span)
        prefetch(tables.learned_embeddings, item * N_LEARNED_DIMENSIONS)
        prefetch(tables.properties, item * N_PROPERTIES)
        prefetch(tables.factors, item * N_FACTORS)


@lean_kernel
def accumulate_past(
    past: PastItems,
    tables: ScoringTables,
    is_for_you: bool,
    accumulator: SparseAccumulator,
    slot_count: int,
) -> int:
    """Add the best items of `past`, and its sources' lists in `tables`, to `accumulator`.

    `is_for_you` selects the lengths and weights. Returns the new `slot_count`.
    """
    totals = past.totals[0]
    limit = _FOR_YOU_REVISIT_COUNT if is_for_you else _NEXT_REVISIT_COUNT
    for index in range(select_top_k(past.scores, totals.item_count, limit, past.selected)):
        row = past.selected[index]
        score = compute_revisit_score(past.scores[row], totals.max_score)
        slot_count = add_weight(accumulator, slot_count, past.rows[row].item, score)
    for index in range(totals.source_count):
        _prefetch_source(past, index + _PREFETCH_DISTANCE, is_for_you, tables)
        item = past.rows[past.sources[index]].item
        source = get_past_list(tables, item, past.source_weights[index], is_for_you)
        slot_count = accumulate_list(source, accumulator, slot_count)
    return slot_count


@lean_kernel
def cap_purchased_categories(
    past: PastItems, categories: UInt64Array, accumulator: SparseAccumulator, slot_count: int
) -> None:
    """Drop candidates in each one-off category whose latest visit in `past` had a purchase.

    After a purchase in the live session none remains. After one in an earlier visit the best two
    do, since visitors often return to look at what they bought. `categories` has the code of each
    id's one-off category, and the candidates are the `slot_count` slots of `accumulator`.
    """
    totals = past.totals[0]
    for index in range(min(totals.item_count, _MAX_CHECKED_ITEMS)):
        category = categories[past.rows[index].item]
        if category == NO_CATEGORY or not _is_latest_purchase(past, index, categories):
            continue
        best = 0
        second = 0  # Slot 0 is unused, and its sum is 0.
        for slot in range(1, slot_count):
            if categories[np.uint32(accumulator.items[slot])] != category:
                continue
            dropped = slot
            if index >= totals.live_count and accumulator.sums[slot] > accumulator.sums[second]:
                dropped = second
                second = slot
                if accumulator.sums[slot] > accumulator.sums[best]:
                    second = best
                    best = slot
            accumulator.sums[dropped] = 0


@inline
def _is_latest_purchase(past: PastItems, index: int, categories: UInt64Array) -> bool:
    """Return whether row `index` was bought, and no later session touched its category."""
    row = past.rows[index]
    if not row.latest_kinds >> PURCHASE & 1:
        return False
    for newer_index in range(index):
        newer = past.rows[newer_index]
        if (
            newer.sessions_back < row.sessions_back
            and categories[newer.item] == categories[row.item]
        ):
            return False
    return True
