"""A person's past, summarized as one row for each distinct item."""

from typing import NamedTuple, Self

import numpy as np

from yoda_stream.domain.feature_matrix import CELL, NO_ITEM, PURCHASE
from yoda_stream.domain.profile import MAX_PROFILE_CELLS
from yoda_stream.kernels.array_types import BoolArray, Float32Array, Int32Array, RecordArray
from yoda_stream.kernels.jit import inline, lean_kernel
from yoda_stream.kernels.sparse_lists import MAX_LIST_LENGTH
from yoda_stream.kernels.top_k import PADDING, select_top_k
from yoda_stream.limits import MAX_SESSION_EVENTS
from yoda_stream.models.yoda.serving.classification import compute_decay

MAX_PAST_ITEMS = MAX_PROFILE_CELLS + MAX_SESSION_EVENTS
DAY_S = 86_400

PAST_ITEM = np.dtype(
    [
        ("item", "<i4"),
        # Over all sessions that contain the item.
        ("hits", "<i4"),
        ("session_count", "<i4"),
        ("kinds", "<i4"),
        ("short_term_count", "<f4"),
        ("long_term_count", "<f4"),
        # In the latest of them.
        ("sessions_back", "<i4"),
        ("age_s", "<i4"),
        ("latest_kinds", "<i4"),
        ("rank_in_session", "<i4"),
    ]
)
_TOTALS = np.dtype(
    [
        ("item_count", "<i8"),
        ("live_count", "<i8"),  # This many leading rows are items of the live session.
        ("session_count", "<i8"),
        ("cell_count", "<i8"),
        ("source_count", "<i8"),
        ("max_score", "<f8"),
    ]
)

_RECENT_CELL_COUNT = 48
_MIN_AGE_S = 1800  # Training sees no younger session under the default idle timeout.
_SHORT_TERM_SCALE_S = 3 * DAY_S
_LONG_TERM_SCALE_S = 45 * DAY_S
# The terms of an item's score in one session.
_SESSION_DECAY = 0.3
_RANK_SCALE = 8
_ORDER_LINE_RECENCY = 0.5  # The lines of an order have no sequence.
_REPEAT_WEIGHT = 0.2
_MAX_REPEATS = 5
_ONLY_PURCHASED = 1 << PURCHASE


class PastItems(NamedTuple):
    """Buffers for the summary of one person's past."""

    rows: RecordArray  # PAST_ITEM, most recently visited first
    scores: Float32Array  # for each row: its hits, weighted by recency
    totals: RecordArray  # one _TOTALS record
    sources: Int32Array  # the rows whose wish-lists are merged
    source_weights: Float32Array  # they sum to 1
    selected: Int32Array  # scratch for selecting rows
    recent_cells: RecordArray  # CELL: the newest rows as a Feature Matrix
    is_from_earlier_visit: BoolArray  # for each candidate

    @classmethod
    def allocate(cls) -> Self:
        """Return buffers for the largest profile and session."""
        return cls(
            rows=np.zeros(MAX_PAST_ITEMS, PAST_ITEM),
            scores=np.zeros(MAX_PAST_ITEMS + PADDING, np.float32),
            totals=np.zeros(1, _TOTALS),
            sources=np.zeros(MAX_LIST_LENGTH + 1, np.int32),
            source_weights=np.zeros(MAX_LIST_LENGTH, np.float32),
            selected=np.zeros(MAX_LIST_LENGTH + 1, np.int32),
            recent_cells=np.zeros(_RECENT_CELL_COUNT, CELL),
            is_from_earlier_visit=np.zeros(MAX_LIST_LENGTH, bool),
        )


@lean_kernel
def summarize_past(
    cells: RecordArray, profile: RecordArray, max_sources: int, slots: Int32Array, past: PastItems
) -> None:
    """Summarize in `past` the live session's `cells` (CELL) and the `profile` (PROFILE_CELL).

    The `max_sources` items with the highest scores become sources. `slots` is scratch with a 0 for
    every id.
    """
    totals = past.totals[0]
    totals.item_count = 0
    for index in range(len(cells) - 1, -1, -1):
        cell = cells[index]
        if cell.previous == NO_ITEM:
            _add_visit(cell.item, cell.hits, cell.kinds, 0, 0, totals.item_count, slots, past)
    totals.live_count = totals.item_count
    totals.cell_count = totals.live_count + len(profile)
    live_sessions = min(totals.live_count, 1)
    totals.session_count = live_sessions
    session_start = 0
    for index in range(len(profile)):
        visit = profile[index]
        if visit.sessions_back != profile[session_start].sessions_back:
            session_start = index
        back = visit.sessions_back + live_sessions
        rank = index - session_start
        _add_visit(visit.item, visit.hits, visit.kinds, back, visit.age_s, rank, slots, past)
        totals.session_count = back + 1

    totals.max_score = 0
    for index in range(totals.item_count):
        slots[past.rows[index].item] = 0
        totals.max_score = max(totals.max_score, past.scores[index])
    totals.source_count = select_top_k(past.scores, totals.item_count, max_sources, past.sources)
    total_weight = 0.0
    for index in range(totals.source_count):
        past.source_weights[index] = np.sqrt(past.scores[past.sources[index]])
        total_weight += past.source_weights[index]
    for index in range(totals.source_count):
        past.source_weights[index] /= total_weight


@inline
def _add_visit(
    item: int,
    hits: int,
    kinds: int,
    sessions_back: int,
    age_s: int,
    rank_in_session: int,
    slots: Int32Array,
    past: PastItems,
) -> None:
    """Add one session's visits to `item`. Sessions must be added newest first."""
    totals = past.totals[0]
    effective_age_s = max(age_s, _MIN_AGE_S)
    if slots[item] == 0:
        if totals.item_count == MAX_PAST_ITEMS:
            return
        row = past.rows[totals.item_count]
        row.item = item
        row.hits = 0
        row.session_count = 0
        row.kinds = 0
        row.short_term_count = 0
        row.long_term_count = 0
        row.sessions_back = sessions_back
        row.age_s = effective_age_s
        row.latest_kinds = kinds
        row.rank_in_session = rank_in_session
        past.scores[totals.item_count] = 0
        totals.item_count += 1
        slots[item] = totals.item_count
    index = slots[item] - 1
    row = past.rows[index]
    row.hits += hits
    row.session_count += 1
    row.kinds |= kinds
    row.short_term_count += compute_decay(effective_age_s, _SHORT_TERM_SCALE_S) ** 2
    row.long_term_count += compute_decay(effective_age_s, _LONG_TERM_SCALE_S) ** 2
    recency = _ORDER_LINE_RECENCY if kinds == _ONLY_PURCHASED else compute_decay(index, _RANK_SCALE)
    repeats = min(hits - 1, _MAX_REPEATS)
    score = 1 + recency + _REPEAT_WEIGHT * repeats
    past.scores[index] += score / (1 + _SESSION_DECAY * sessions_back)


@lean_kernel
def write_recent_cells(past: PastItems) -> int:
    """Write the newest rows of `past` to its `recent_cells`, as one session; return their count."""
    cell_count = min(past.totals[0].item_count, _RECENT_CELL_COUNT)
    position = 0
    for index in range(cell_count):
        row = past.rows[cell_count - 1 - index]
        if index:
            older = past.rows[cell_count - index]
            are_order_lines = row.latest_kinds == older.latest_kinds == _ONLY_PURCHASED
            if not (are_order_lines and row.sessions_back == older.sessions_back):
                position += 1
        cell = past.recent_cells[index]
        cell.item = row.item
        cell.previous = NO_ITEM
        cell.view_ms = 0
        cell.hits = min(row.hits, MAX_SESSION_EVENTS)
        cell.first = position
        cell.last = position
        cell.position_sum = position * cell.hits
        cell.kinds = row.kinds
    return int(cell_count)
