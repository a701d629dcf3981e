"""The lists that contribute candidates to a query, and the weight of each in the retrieval score.

Retrieval calls these functions compiled, and explanations call them as Python.
"""

from typing import NamedTuple

import numpy as np

from yoda_stream.kernels.array_types import Int32Array, UInt8Array
from yoda_stream.kernels.jit import inline
from yoda_stream.kernels.simd import prefetch
from yoda_stream.kernels.sparse_lists import DECODED, SparseAccumulator, SparseLists, add_weight
from yoda_stream.models.cooccurrence import CHANNELS
from yoda_stream.models.yoda.serving.cold_start import ColdStartIndex, Span
from yoda_stream.models.yoda.serving.feature_layout import N_AFFINITIES
from yoda_stream.models.yoda.serving.tables import (
    ACTIVE_SESSION_LIST,
    CACHE_LINE_BYTES,
    EMPTY_SESSION_LIST,
    INT32_PER_CACHE_LINE,
    WISH_LIST_LENGTH,
    ScoringTables,
)

# Weights relative to a fine cluster's wish-list. Longer wish-lists displace cold-start items from
# the candidates, unless _COLD_START_WEIGHT grows with them.
BROAD_WEIGHT = 0.15
_BROAD_CONTENT_WEIGHT = 0.02
_COLD_START_WEIGHT = 0.2
_TRENDING_WEIGHT = 0.3
_GLOBAL_WEIGHT = 0.3
_LATEST_WEIGHT = 0.12
_REVISIT_WEIGHT = 0.1
# Of all the past's lists together.
_NEXT_PAST_WEIGHT = 0.5
_FOR_YOU_PAST_WEIGHT = 1.5
_FOR_YOU_LEADING_WEIGHT = 0.3  # Scales the lists of the leading items, which are in the past too.
_FULL_LIST_COUNT = 4  # Older session items contribute only the first half of their wish-list.
_CHANNEL_ROWS_PER_CACHE_LINE = CACHE_LINE_BYTES // CHANNELS


class SourceList(NamedTuple):
    """The entries `span` of `items` and their encoded `weights`, to be multiplied by `scale`."""

    items: Int32Array
    weights: UInt8Array
    span: Span
    scale: float


@inline
def accumulate_list(source: SourceList, accumulator: SparseAccumulator, slot_count: int) -> int:
    """Add the entries of `source` to `accumulator`; return the new `slot_count`."""
    start, stop = source.span
    for entry in range(np.uint64(start), np.uint64(stop)):
        weight = np.float32(source.scale) * DECODED[source.weights[entry]]
        slot_count = add_weight(accumulator, slot_count, source.items[entry], weight)
    return slot_count


@inline
def get_list_span(lists: SparseLists, list_index: int, limit: int) -> Span:
    """Return the span of up to `limit` entries of list `list_index`; empty if not in `lists`."""
    if not 0 <= list_index < len(lists.ptr) - 1:
        return 0, 0
    start = lists.ptr[list_index]
    return start, min(lists.ptr[list_index + 1], start + limit)


@inline
def get_source_list(lists: SparseLists, list_index: int, scale: float) -> SourceList:
    """Return list `list_index` of `lists` with `scale`; empty if there is no such list."""
    span = get_list_span(lists, list_index, WISH_LIST_LENGTH)
    return SourceList(lists.items, lists.weights, span, scale)


@inline
def get_fine_span(tables: ScoringTables, item: int, rank: int) -> Span:
    """Return the span in `tables.fine` for `item`, the session item of recency `rank`."""
    limit = WISH_LIST_LENGTH if rank < _FULL_LIST_COUNT else WISH_LIST_LENGTH // 2
    return get_list_span(tables.fine, item, limit)


@inline
def prefetch_fine_span(tables: ScoringTables, span: Span) -> None:
    """Prefetch the entries `span` of `tables.fine`, with their channels and affinities."""
    start, stop = span
    for entry in range(start, stop + INT32_PER_CACHE_LINE - 1, INT32_PER_CACHE_LINE):
        prefetch(tables.fine.items, entry)
        prefetch(tables.affinities, entry * N_AFFINITIES)
    step = _CHANNEL_ROWS_PER_CACHE_LINE
    for entry in range(start, stop + step - 1, step):
        prefetch(tables.channels, entry * CHANNELS)
    prefetch(tables.fine.weights, start)
    prefetch(tables.fine.weights, stop)


@inline
def get_trending_list(tables: ScoringTables, item: int, scale: float) -> SourceList:
    """Return the list of `item` in `tables.trending` with `scale`; empty unless it trends."""
    list_index = tables.trend_rows[item] - 1 if len(tables.trending.items) else -1
    return get_source_list(tables.trending, list_index, scale)


@inline
def compute_repeat_score(rank: int) -> float:
    """Return the retrieval score that the session item of recency `rank` gives itself."""
    return 1 / (1 + rank)


@inline
def get_item_lists(
    tables: ScoringTables,
    cold_start: ColdStartIndex,
    cold_start_span: Span,
    item: int,
    rank: int,
    recency: float,
    is_for_you: bool,
) -> tuple[SourceList, SourceList, SourceList]:
    """Return the fine, trending and cold-start lists of the session's `item`.

    The first two are in `tables`, the last is `cold_start_span` of `cold_start`. `rank` is the
    item's rank from the newest, and `recency` its weight. `is_for_you` is that of the query.
    """
    fine = tables.fine
    fine_scale = recency * (_FOR_YOU_LEADING_WEIGHT if is_for_you else 1.0)
    cold_start_scale = _COLD_START_WEIGHT * recency
    return (
        SourceList(fine.items, fine.weights, get_fine_span(tables, item, rank), fine_scale),
        get_trending_list(tables, item, _TRENDING_WEIGHT * recency),
        SourceList(cold_start.items, cold_start.weights, cold_start_span, cold_start_scale),
    )


@inline
def compute_revisit_score(score: float, max_score: float) -> float:
    """Return the retrieval score that a past item with `score`, of `max_score`, gives itself."""
    return _REVISIT_WEIGHT * (score / max_score) ** 2


@inline
def get_past_list(tables: ScoringTables, item: int, weight: float, is_for_you: bool) -> SourceList:
    """Return the wish-list in `tables` of `item`, a source of the past with `weight`.

    Unless `is_for_you`, only the first half counts, which bounds the cost of a click.
    """
    fine = tables.fine
    span = get_list_span(fine, item, WISH_LIST_LENGTH if is_for_you else WISH_LIST_LENGTH // 2)
    scale = weight * (_FOR_YOU_PAST_WEIGHT if is_for_you else _NEXT_PAST_WEIGHT)
    return SourceList(fine.items, fine.weights, span, scale)


@inline
def get_latest_list(tables: ScoringTables) -> SourceList:
    """Return the items of `tables` that were most popular at the end of the history."""
    return get_source_list(tables.latest, 0, _LATEST_WEIGHT)


@inline
def get_cluster_lists(
    tables: ScoringTables, cluster: int, membership: float
) -> tuple[SourceList, SourceList]:
    """Return the browsed and content lists of `cluster` in `tables`, scaled by `membership`."""
    return (
        get_source_list(tables.broad, cluster, BROAD_WEIGHT * membership),
        get_source_list(tables.broad_content, cluster, _BROAD_CONTENT_WEIGHT * membership),
    )


@inline
def get_global_list(tables: ScoringTables, session_item_count: int) -> SourceList:
    """Return the trending or popular items in `tables` for a session of `session_item_count`."""
    list_index = ACTIVE_SESSION_LIST if session_item_count else EMPTY_SESSION_LIST
    return get_source_list(tables.global_lists, list_index, _GLOBAL_WEIGHT)
