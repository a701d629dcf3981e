"""Content wish-lists from or to a cold-start item, which has no clicks in the training data.

The catalog changes between compactions, so these lists are computed on first use and cached until
it changes again.
"""

from typing import NamedTuple

import numpy as np

from yoda_stream.kernels.array_types import Float32Array, Int8Array, Int32Array, UInt8Array
from yoda_stream.kernels.jit import inline, lean_kernel
from yoda_stream.kernels.sparse_lists import clear_accumulator, encode_weight, rank_slots
from yoda_stream.models.content.flsh import HashTables, estimate_identical_count
from yoda_stream.models.content.search import SearchScratch, search_content

# Item groups: the indexes of `ColdStartIndex.hash_tables`.
CLICKED = 0
UNCLICKED = 1  # Model rows without clicks.
ADDED = 2  # Items added to the catalog after training.
_MATCH_LIMITS = (38, 11, 11)  # By group.

CACHE_SIZE = 1 << 16
CACHE_WIDTH = sum(_MATCH_LIMITS)

Span = tuple[int, int]
"""The start and stop offsets of a list."""


class ColdStartIndex(NamedTuple):
    """FLSH indexes by item group, and a direct-mapped cache of search results.

    The list of id i is in slot `i % CACHE_SIZE`, if the key of that slot is `i + 1`.
    """

    hash_tables: tuple[HashTables, HashTables, HashTables]
    favorites: Int8Array  # [clicked item count, N_PROPERTIES]: each fine cluster's favorite PVs
    popularity_prior: Float32Array  # [id count]
    scratch: SearchScratch
    keys: Int32Array  # [CACHE_SIZE]
    counts: Int32Array  # [CACHE_SIZE]
    items: Int32Array  # [CACHE_SIZE * CACHE_WIDTH]
    weights: UInt8Array  # [CACHE_SIZE * CACHE_WIDTH], encoded


@inline
def get_cached_span(cold_start: ColdStartIndex, item: int) -> Span:
    """Return the span of the list of `item` in `cold_start`; empty unless it is cached."""
    slot = item % CACHE_SIZE
    if cold_start.keys[slot] != item + 1:
        return 0, 0
    return slot * CACHE_WIDTH, slot * CACHE_WIDTH + cold_start.counts[slot]


@inline
def load_cold_start_span(cold_start: ColdStartIndex, properties: Int8Array, item: int) -> Span:
    """Return the span of the list of `item` in `cold_start`, searching `properties` on a miss."""
    tables = cold_start.hash_tables
    entry_count = len(tables[UNCLICKED].members) + len(tables[ADDED].members)
    if item < len(cold_start.favorites) and entry_count == 0:
        return 0, 0
    slot = item % CACHE_SIZE
    if cold_start.keys[slot] != item + 1:
        _cache_matches(cold_start, properties, item, slot)
    return get_cached_span(cold_start, item)


@lean_kernel
def _cache_matches(
    cold_start: ColdStartIndex, properties: Int8Array, item: int, cache_slot: int
) -> None:
    is_clicked = item < len(cold_start.favorites)
    query_terms = cold_start.favorites[item] if is_clicked else properties[item]
    accumulator = cold_start.scratch.accumulator
    count = 0
    # The wish-list of a clicked item already has the clicked items that match it.
    for group in range(UNCLICKED if is_clicked else CLICKED, ADDED + 1):
        limit = _MATCH_LIMITS[group]
        slot_count, total_score = search_content(
            cold_start.hash_tables[group],
            properties,
            cold_start.popularity_prior,
            query_terms,
            limit,
            cold_start.scratch,
        )
        if group != CLICKED:
            # A cold-start item gets the mean weight of the items with the same terms.
            total_score += estimate_identical_count(cold_start.hash_tables[CLICKED], query_terms)
        for rank in range(rank_slots(accumulator, slot_count, limit)):
            slot = accumulator.best[rank]
            if accumulator.items[slot] != item:
                entry = cache_slot * CACHE_WIDTH + count
                cold_start.items[entry] = accumulator.items[slot]
                weight = accumulator.sums[slot] / (total_score + 1)
                cold_start.weights[entry] = encode_weight(weight)
                count += 1
        clear_accumulator(accumulator, slot_count)
    cold_start.keys[cache_slot] = np.int32(item + 1)
    cold_start.counts[cache_slot] = count
