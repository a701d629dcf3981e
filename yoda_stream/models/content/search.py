"""Content wish-lists: FLSH retrieves items near a cluster's favorite PVs, and A0 ranks them.

A search uses relevance feedback: it also reads the buckets of the centroid of its best matches so
far. That centroid lacks the noise of any one item, so it shares more buckets with the others.
"""

from typing import NamedTuple, Self

import numpy as np

from yoda_stream.kernels.array_types import Array, Float32Array, Int8Array, Int32Array
from yoda_stream.kernels.jit import inline, lean_kernel
from yoda_stream.kernels.simd import load_vector, prefetch, store_vector, sum_lanes, zeros
from yoda_stream.kernels.sparse_lists import (
    SparseAccumulator,
    SparseLists,
    allocate_lists,
    trim_lists,
    write_list,
)
from yoda_stream.kernels.top_k import PADDING, argsort_descending, select_top_k
from yoda_stream.models.content.embedding import N_PROPERTIES, compute_match
from yoda_stream.models.content.fagin import PRODUCT, run_a0
from yoda_stream.models.content.flsh import (
    NO_BUCKET,
    HashTables,
    index_items,
    probe_buckets,
    sample_bits,
)

_MIN_TABLE_COUNT = 8
_MAX_TABLE_COUNT = 18
_TARGET_BUCKET_SIZE = 4
_BUCKET_DEPTH = 48
_FEEDBACK_ROUNDS = 2
_MAX_FETCHED = (1 + _FEEDBACK_ROUNDS) * _MAX_TABLE_COUNT * _BUCKET_DEPTH
_MAX_RETRIEVED = 95
_PREFETCH_DISTANCE = 16
_THRESHOLDS = range(-1, 1)  # Adjacent to the neutral term, so each bit splits the catalog evenly.
_CHANCE_MATCH = 0.3  # Unrelated items reach about this match by chance.
_MATCH_EXPONENT = 3
# The lists that A0 combines.
_MATCH_GRADE = 0
_PRIOR_GRADE = 1
_GRADE_COUNT = 2


class SearchScratch(NamedTuple):
    """Buffers for one search at a time. From `grades` on, the arguments of `run_a0`."""

    accumulator: SparseAccumulator
    buckets: Int32Array
    centroid: Float32Array
    centroid_terms: Int8Array
    grades: Float32Array
    orders: Int32Array
    seen_counts: Int32Array
    candidates: Int32Array
    combined_grades: Float32Array

    @classmethod
    def allocate(cls, item_count: int) -> Self:
        """Allocate buffers for item ids below `item_count`."""
        size = _MAX_RETRIEVED + 1 + PADDING
        return cls(
            accumulator=SparseAccumulator.allocate(item_count, _MAX_FETCHED),
            buckets=np.zeros(_MAX_TABLE_COUNT, np.int32),
            centroid=np.zeros(N_PROPERTIES, np.float32),
            centroid_terms=np.zeros(N_PROPERTIES, np.int8),
            grades=np.zeros((_GRADE_COUNT, size), np.float32),
            orders=np.zeros((_GRADE_COUNT, size), np.int32),
            seen_counts=np.zeros(size, np.int32),
            candidates=np.zeros(size, np.int32),
            combined_grades=np.zeros(size, np.float32),
        )


def build_content_index(properties: Int8Array, items: Array) -> HashTables:
    """Index the `items`, given by descending prior, whose `properties` are not all neutral."""
    items = items[properties[items].any(axis=1)].astype(np.int32)
    bit_count = max(len(items) // _TARGET_BUCKET_SIZE, 2).bit_length() - 1
    table_count = min(max(bit_count + 1, _MIN_TABLE_COUNT), _MAX_TABLE_COUNT)
    bits = sample_bits(table_count, bit_count, N_PROPERTIES, _THRESHOLDS, seed=0)
    return index_items(bits, properties, items)


@inline
def _fetch_matches(
    tables: HashTables, properties: Int8Array, query_terms: Int8Array, scratch: SearchScratch
) -> int:
    """Fill the accumulator with items and their match grades; return its slot count."""
    accumulator = scratch.accumulator
    for table in range(len(scratch.buckets)):
        scratch.buckets[table] = NO_BUCKET
    centroid = zeros(N_PROPERTIES)
    terms = query_terms
    slot_count = 1
    for round_index in range(1 + _FEEDBACK_ROUNDS):
        first_slot = slot_count
        min_count = 0 if round_index else _MAX_RETRIEVED
        slot_count = probe_buckets(
            tables, terms, min_count, _BUCKET_DEPTH, scratch.buckets, accumulator, slot_count
        )
        for slot in range(first_slot, min(first_slot + _PREFETCH_DISTANCE, slot_count)):
            _prefetch_terms(properties, accumulator.items[slot])
        has_new_match = False
        for slot in range(first_slot, slot_count):
            _prefetch_terms(
                properties, accumulator.items[min(slot + _PREFETCH_DISTANCE, slot_count - 1)]
            )
            item = accumulator.items[slot]
            match = compute_match(properties, item, query_terms)
            if match <= _CHANCE_MATCH:
                continue
            grade = np.float32(((match - _CHANCE_MATCH) / (1 - _CHANCE_MATCH)) ** _MATCH_EXPONENT)
            accumulator.sums[slot] = grade
            if match < 1:  # The query's own terms would lead back to its own buckets.
                centroid += load_vector(properties, item * N_PROPERTIES, N_PROPERTIES) * (
                    grade * grade
                )
                has_new_match = True
        if not has_new_match:
            break
        store_vector(scratch.centroid, 0, centroid)
        terms = scratch.centroid_terms
        for index in range(N_PROPERTIES):
            terms[index] = 1 if scratch.centroid[index] > 0 else -1  # Past all _THRESHOLDS.
    return slot_count


@inline
def _prefetch_terms(properties: Int8Array, item: int) -> None:
    """A row may span two cache lines."""
    prefetch(properties, item * N_PROPERTIES)
    prefetch(properties, (item + 1) * N_PROPERTIES - 1)


@lean_kernel
def search_content(
    tables: HashTables,
    properties: Int8Array,
    popularity_prior: Float32Array,
    query_terms: Int8Array,
    limit: int,
    scratch: SearchScratch,
) -> tuple[int, float]:
    """Score items by match times prior; return the accumulator's slot count and the total score.

    Args:
        tables: the items to search.
        properties: [id count, N_PROPERTIES].
        popularity_prior: [id count].
        query_terms: [N_PROPERTIES].
        limit: at least this many of the best retrieved items are scored.
        scratch: its accumulator receives the scores, and the caller must clear it.
    """
    accumulator = scratch.accumulator
    grades = scratch.grades
    query_vector = load_vector(query_terms, 0, N_PROPERTIES)
    if sum_lanes(query_vector * query_vector) == 0:  # It would match every item by one half.
        return 1, 0.0
    slot_count = _fetch_matches(tables, properties, query_terms, scratch)
    retrieved_slots = accumulator.kept
    retrieved_count = select_top_k(accumulator.sums, slot_count, _MAX_RETRIEVED, retrieved_slots)
    for index in range(retrieved_count):
        slot = retrieved_slots[index]
        grades[_MATCH_GRADE, index] = accumulator.sums[slot]
        grades[_PRIOR_GRADE, index] = popularity_prior[accumulator.items[slot]]
    for slot in range(slot_count):
        accumulator.sums[slot] = 0
    for grade in range(_GRADE_COUNT):
        argsort_descending(grades[grade], retrieved_count, accumulator.ranks, scratch.orders[grade])
    candidate_count = run_a0(
        scratch.orders,
        grades,
        retrieved_count,
        limit,
        PRODUCT,
        scratch.seen_counts,
        scratch.candidates,
        scratch.combined_grades,
    )
    total_score = 0.0
    for index in range(candidate_count):
        accumulator.sums[retrieved_slots[scratch.candidates[index]]] = scratch.combined_grades[
            index
        ]
        total_score += scratch.combined_grades[index]
    return slot_count, total_score


def build_content_lists(
    tables: HashTables,
    properties: Int8Array,
    popularity_prior: Float32Array,
    favorites: Int8Array,
    limit: int,
) -> SparseLists:
    """Return up to `limit` items of `tables` for each row of `favorites`, with normalized scores.

    `properties` and `popularity_prior` are as in `search_content`.
    """
    lists = allocate_lists(len(favorites), limit)
    scratch = SearchScratch.allocate(len(popularity_prior))
    _write_content_lists(tables, properties, popularity_prior, favorites, limit, scratch, lists)
    return trim_lists(lists)


@lean_kernel
def _write_content_lists(
    tables: HashTables,
    properties: Int8Array,
    popularity_prior: Float32Array,
    favorites: Int8Array,
    limit: int,
    scratch: SearchScratch,
    lists: SparseLists,
) -> None:
    for cluster in range(len(favorites)):
        slot_count, total_score = search_content(
            tables, properties, popularity_prior, favorites[cluster], limit, scratch
        )
        write_list(scratch.accumulator, slot_count, limit, 1 / (total_score + 1), lists, cluster)
