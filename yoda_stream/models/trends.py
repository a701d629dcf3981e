"""Trends: the items and transitions of the last few hours, refreshed between compactions."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from yoda_stream.common.clock import HOUR_MS, MINUTE_MS
from yoda_stream.kernels.array_types import (
    Float64Array,
    Int32Array,
    Int64Array,
    RecordArray,
    UInt8Array,
)
from yoda_stream.kernels.jit import kernel
from yoda_stream.kernels.sparse_lists import DECODED, SparseLists, encode_weights, group_by
from yoda_stream.models import cooccurrence
from yoda_stream.models.history import History
from yoda_stream.models.model import ItemIds, ItemIndex, Model, ModelInfo
from yoda_stream.models.serialization import build_versioned_model
from yoda_stream.models.stored_lists import read_lists, to_named_arrays

TRENDS = "trends"
TREND_WINDOW_MS = 3 * HOUR_MS
"""Events older than this, counted back from the newest, do not affect trends."""
MAX_RARE_WEIGHT = 0.04
"""The largest weight of a pair of items that has fewer visitors than required."""

# Weights decay to 1/e in these times.
_SHORT_TERM_MS = 8 * MINUTE_MS
_LONG_TERM_MS = HOUR_MS
_LONG_TERM_WEIGHT = 0.05
_NOW_QUANTILE = 0.999  # A few client clocks run fast, and must not age all other events.
_MIN_VISITORS = 3
_BASE_VISITORS = 2
_VISITORS_PER_ROOT = 0.125
_CONFIDENCE_EXPONENT = 4
_PRIOR_COUNT = 5  # Added to total counts, so that a few clicks in low traffic get a small weight.
_MAX_ITEMS = 10_000
_MAX_EVENTS = 300_000
_NEXT_LIST_LENGTH = 32
_SHOP_WIDE_LIST_LENGTH = 48


class _TrendingItems(NamedTuple):
    """Items by descending score. Counts are decayed visitor counts, times the confidence."""

    rows: Int32Array
    scores: Float64Array
    short_term_counts: Float64Array
    long_term_counts: Float64Array
    confidence: Float64Array


def fit_trends(history: History, trained_ms: int) -> Model:
    """Return the trends at the end of `history`, as a model with the timestamp `trained_ms`."""
    timestamps = history.events["ts"]
    now_ms = int(np.quantile(timestamps, _NOW_QUANTILE, method="higher")) if len(timestamps) else 0
    trends, _ = compute_trends(history, now_ms + 1)
    return build_versioned_model(
        TRENDS, {}, dataclasses.replace(history, items=trends.items), trends.arrays, trained_ms
    )


def compute_trends(history: History, now_ms: int) -> tuple[Model, Int32Array]:
    """Return trends from the events before `now_ms`, and the row in `history` of each item."""
    events, sessions = _select_events(history, now_ms)
    visitor_keys, visitors = np.unique(history.visitors[sessions], return_inverse=True)
    required_visitors = compute_required_visitors(len(visitor_keys))
    trending = _rank_items(events, visitors, now_ms, required_visitors)
    rows = trending.rows
    is_established = np.isin(events["item"], rows[trending.confidence == 1], kind="table")

    trend_rows = np.full(history.items.n_rows, -1, np.int32)
    trend_rows[rows] = np.arange(len(rows))
    events["item"] = trend_rows[events["item"]]
    is_trending = events["item"] >= 0
    # A click from an established item is evidence for that pair, not for the rest of the shop.
    is_entry = (np.diff(sessions) == 0) & (np.diff(events["item"]) != 0) & ~is_established[:-1]
    entries = 1 + np.flatnonzero(is_entry & is_trending[1:])
    entered = _rank_items(events[entries], visitors[entries], now_ms, required_visitors)
    shop_wide_list = _build_shop_wide_list(entered, trending.scores.sum() + _PRIOR_COUNT)

    events = events[is_trending]
    next_lists = _build_next_lists(events, sessions[is_trending], len(rows), now_ms)
    next_lists = _cap_rare_pairs(
        next_lists, events["item"], visitors[is_trending], required_visitors
    )

    counts = (trending.short_term_counts, trending.long_term_counts)
    fractions = np.column_stack([column / (column.sum() + _PRIOR_COUNT) for column in counts])
    arrays = {
        "heat": encode_weights(fractions),
        **to_named_arrays("next", next_lists),
        **to_named_arrays("shop_wide", shop_wide_list),
    }
    item_ids = ItemIds(history.items.item_ids.series.gather(rows))
    items = ItemIndex(item_ids, np.empty(0, np.int32), trending.scores.astype(np.float32))
    return Model(ModelInfo(TRENDS, "", 0, now_ms, 0, 0, {}), items, arrays), rows


def compute_required_visitors(visitor_count: int) -> int:
    """Return how many of the window's `visitor_count` visitors an item or a pair needs to trend.

    It grows with the square root, as the sampling error of a count does.
    """
    return _BASE_VISITORS + math.ceil(_VISITORS_PER_ROOT * math.sqrt(visitor_count))


def read_trends(trends: Model) -> tuple[SparseLists, UInt8Array, SparseLists]:
    """Validate `trends`; return its `next` lists, its encoded counts and its shop-wide list.

    The counts are [row count, 2]: short-term, then long-term. The shop-wide list is optional in a
    file, and empty where it is absent.
    """
    row_count = trends.items.n_rows
    counts = trends.require_array("heat", np.uint8, (row_count, 2))
    shop_wide_list = SparseLists.empty(1)
    if "shop_wide.items" in trends.arrays:
        shop_wide_list = read_lists(trends, "shop_wide", 1, row_count)
    return read_lists(trends, "next", row_count, row_count), counts, shop_wide_list


def _select_events(history: History, now_ms: int) -> tuple[RecordArray, Int64Array]:
    """Return a copy of the events in the window before `now_ms`, and the session of each."""
    timestamps = history.events["ts"]
    is_in_window = (timestamps < now_ms) & (timestamps >= now_ms - TREND_WINDOW_MS)
    indexes = np.flatnonzero(is_in_window)[-_MAX_EVENTS:]
    sessions = np.searchsorted(history.event_ptr, indexes, side="right") - 1
    # Single-item sessions are weak evidence, and a crawler without cookies creates only those.
    is_transition = (np.diff(sessions) == 0) & (np.diff(history.events["item"][indexes]) != 0)
    has_transition = np.isin(sessions, sessions[1:][is_transition], kind="table")
    return history.events[indexes[has_transition]], sessions[has_transition]


def _rank_items(
    events: RecordArray, visitors: Int64Array, now_ms: int, required_visitors: int
) -> _TrendingItems:
    """Rank the items of `events`, counting only each visitor's latest event on an item."""
    pair_keys = visitors << 32 | events["item"]
    _, latest_indexes = np.unique(pair_keys[::-1], return_index=True)
    latest = events[::-1][latest_indexes]
    rows, items, visitor_counts = np.unique(latest["item"], return_inverse=True, return_counts=True)
    age_ms = now_ms - latest["ts"]
    confidence = np.minimum(visitor_counts / required_visitors, 1) ** _CONFIDENCE_EXPONENT
    short_term = confidence * np.bincount(items, np.exp(-age_ms / _SHORT_TERM_MS))
    long_term = confidence * np.bincount(items, np.exp(-age_ms / _LONG_TERM_MS))
    scores = short_term + _LONG_TERM_WEIGHT * long_term
    order = np.argsort(-scores, kind="stable")
    order = order[visitor_counts[order] >= _MIN_VISITORS][:_MAX_ITEMS]
    return _TrendingItems(
        rows[order], scores[order], short_term[order], long_term[order], confidence[order]
    )


def _build_shop_wide_list(entered: _TrendingItems, total_score: float) -> SparseLists:
    """Return one list of the items `entered` from items that do not trend.

    Weights are fractions of `total_score`, the summed score of all trending items.
    """
    items = entered.rows[:_SHOP_WIDE_LIST_LENGTH].astype(np.int32)
    weights = entered.scores[:_SHOP_WIDE_LIST_LENGTH] / total_score
    return SparseLists(np.array([0, len(items)]), items, encode_weights(weights))


def _build_next_lists(
    events: RecordArray, sessions: Int64Array, item_count: int, now_ms: int
) -> SparseLists:
    """Return the items that follow each item, with `sessions` weighted by their last event."""
    event_ptr = np.append(np.flatnonzero(np.diff(sessions, prepend=-1)), len(sessions))
    weights = np.exp((events["ts"][event_ptr[1:] - 1] - now_ms) / _LONG_TERM_MS)
    index = cooccurrence.build_cooccurrence_index(
        event_ptr, events, item_count, weights, weights, sequence=True
    )
    return cooccurrence.build_direct_lists(index, cooccurrence.FORWARD_MIX, _NEXT_LIST_LENGTH)


def _cap_rare_pairs(
    lists: SparseLists, items: Int32Array, visitors: Int64Array, required_visitors: int
) -> SparseLists:
    """Cap the weight of each entry whose two items share fewer than `required_visitors` visitors.

    `items` and `visitors` have each event's item row and visitor index.
    """
    item_count = len(lists.ptr) - 1
    vote_visitors, vote_items = np.divmod(np.unique(visitors * item_count + items), item_count)
    visitor_ptr = np.append(0, np.cumsum(np.bincount(vote_visitors)))
    counts = _count_shared_visitors(
        lists, visitor_ptr, vote_items, vote_visitors, *group_by(vote_items, item_count)
    )
    weights = DECODED[lists.weights]
    weights = np.where(counts < required_visitors, np.minimum(weights, MAX_RARE_WEIGHT), weights)
    return lists._replace(weights=encode_weights(weights))


@kernel
def _count_shared_visitors(
    lists: SparseLists,
    visitor_ptr: Int64Array,
    items: Int64Array,
    visitors: Int64Array,
    item_ptr: Int64Array,
    item_votes: Int32Array,
) -> Int32Array:
    """Return [len(lists.items)]: the visitors who clicked both an entry and its list's item.

    `items` and `visitors` are the distinct votes, sorted by visitor; `visitor_ptr` has each
    visitor's offset in them. `item_ptr` and `item_votes` group their indexes by item.
    """
    counts = np.zeros(len(lists.items), np.int32)
    for item in range(len(lists.ptr) - 1):
        for vote in item_votes[item_ptr[item] : item_ptr[item + 1]]:
            clicked = items[visitor_ptr[visitors[vote]] : visitor_ptr[visitors[vote] + 1]]
            for entry in range(lists.ptr[item], lists.ptr[item + 1]):
                index = min(np.searchsorted(clicked, lists.items[entry]), len(clicked) - 1)
                counts[entry] += clicked[index] == lists.items[entry]  # Branch-free.
    return counts
