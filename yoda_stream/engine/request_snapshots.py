"""From read requests to snapshots: each request's session, with the events that its page implies.

Kernels read a batch of requests as lines of JSON. A request has its session id and its visitor id,
each of which may be null, and then the ids in `viewed`, `basket` and `on_screen`, each list ended
by a null.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from yoda_stream.domain.feature_matrix import CART, UNKNOWN_VIEW_MS, VIEW, build_matrix
from yoda_stream.engine.catalog.item_table import ItemHashIndex, find_code
from yoda_stream.engine.catalog.view import ON_SCREEN, CatalogView
from yoda_stream.engine.requests import MAX_PAGE_ITEMS, RecommendRequest
from yoda_stream.engine.sessions.late_clicks import gather_context
from yoda_stream.engine.sessions.slot_table import (
    ANY_PARTITION,
    CURRENT_VISIT,
    SessionArrays,
    compute_bucket,
    find_session,
)
from yoda_stream.engine.sessions.store import MAX_BATCH_SIZE, SessionStore
from yoda_stream.engine.sessions.updates import Snapshots
from yoda_stream.kernels.array_types import Int64Array, RecordArray, UInt8Array
from yoda_stream.kernels.direct_call import create_direct_call
from yoda_stream.kernels.intrinsics import to_int64
from yoda_stream.kernels.jit import inline, lean_kernel
from yoda_stream.kernels.json_lines import encode_lines, find_line_end
from yoda_stream.limits import MAX_SESSION_EVENTS
from yoda_stream.models.strategies.context import IN_REQUEST
from yoda_stream.settings.strategies import Strategy

_PAGE_EVENT_GAP_MS = 1  # The times of page events are unknown; they only need an order.
_MIN_SHOWN_COUNTS = {"next": 2, "similar": 2, "bought_together": 1}
"""By strategy: with fewer items in `on_screen`, the trigger is on screen. By default it is not."""
_ANY_KIND = -1
_UNKNOWN_ITEM = -1
_QUOTE = ord('"')


class RequestRows(NamedTuple):
    """What `RequestSnapshots` found for each request."""

    offsets: Int64Array
    """Of its first line in the text."""
    slots: Int64Array
    """Of its live session, or 0."""
    times_ms: Int64Array
    """Of its session's latest event, or else the default time."""


class RequestSnapshots:
    """Writes the snapshots of `sessions` for requests, and changes no session."""

    def __init__(self, sessions: SessionStore) -> None:
        self.rows = RequestRows(*np.zeros((len(RequestRows._fields), MAX_BATCH_SIZE), np.int64))
        self.text = encode_lines([])
        self._sessions = sessions
        self._page_codes = np.zeros(MAX_PAGE_ITEMS, np.int64)
        self._write_snapshots = create_direct_call(_write_snapshots)

    def load_requests(
        self,
        requests: Sequence[RecommendRequest],
        view: CatalogView,
        strategy: Strategy,
        default_time_ms: int,
    ) -> bool:
        """Set `text`, `rows` and a snapshot for each of up to `MAX_BATCH_SIZE` valid `requests`.

        The cells on screen are marked as `strategy` needs them. `view` gets any new item id.
        `default_time_ms` is the time of a request that names no live session. Return
        whether any of the sessions holds a profile.
        """
        lines: list[str | None] = []
        for request in requests:
            lines += (request.session_id, request.visitor_id, *request.viewed, None)
            lines += (*request.basket, None, *request.on_screen, None)
        self.text = encode_lines(lines)
        while (
            profile_count := self._write_snapshots(
                self._sessions.store,
                view.items.index,
                self.text,
                _MIN_SHOWN_COUNTS.get(strategy, 0),
                strategy == "bought_together",
                default_time_ms,
                self._page_codes,
                self.rows,
                self._sessions.snapshots,
            )
        ) == _UNKNOWN_ITEM:
            pages = [(*each.viewed, *each.basket, *each.on_screen) for each in requests]
            view.items.intern_ids([item_id for page in pages for item_id in page])
        return profile_count > 0


@inline
def _contains_code(codes: Int64Array, code: int) -> bool:
    index = 0
    while index < len(codes) and codes[index] != code:
        index += 1
    return index < len(codes)


@inline
def _contains_event(events: RecordArray, code: int, kind: int) -> bool:
    for index in range(len(events)):
        if events[index].item == code and (kind == _ANY_KIND or events[index].kind == kind):
            return True
    return False


@inline
def _append_event(events: RecordArray, count: int, code: int, kind: int) -> int:
    event = events[count]
    event.ts = (events[count - 1].ts if count else 0) + _PAGE_EVENT_GAP_MS
    event.item = code
    event.kind = kind
    event.view_ms = UNKNOWN_VIEW_MS
    return count + 1


@inline
def _append_page_events(
    events: RecordArray, count: int, viewed: Int64Array, basket: Int64Array, on_screen: Int64Array
) -> int:
    """Append to `events[:count]` the page's events that it lacks; return the new count."""
    stored_count = count
    for index in range(len(viewed)):
        is_repeated = _contains_code(viewed[index + 1 :], viewed[index])  # The last view counts.
        if not (is_repeated or _contains_event(events[:count], viewed[index], to_int64(_ANY_KIND))):
            count = _append_event(events, count, viewed[index], to_int64(VIEW))
    latest_code = to_int64(events[count - 1].item) if count else 0
    if _contains_code(viewed, latest_code) and latest_code != viewed[-1]:
        count = _append_event(events, count, viewed[-1], to_int64(VIEW))
    for code in basket:
        if not _contains_event(events[:count], code, to_int64(CART)):
            count = _append_event(events, count, code, to_int64(CART))
    is_delivered = count == stored_count
    for index in range(len(on_screen) - 1, -1, -1):  # The first is the trigger, so it comes last.
        if not _contains_code(on_screen[:index], on_screen[index]):
            count = _append_event(events, count, on_screen[index], to_int64(VIEW))
    shown_count = count - stored_count
    is_delivered &= shown_count <= stored_count
    for index in range(stored_count, count):
        is_delivered = is_delivered and events[index].item == events[index - shown_count].item
    return stored_count if is_delivered else count


@inline
def _read_codes(
    item_index: ItemHashIndex, text: UInt8Array, offset: int, codes: Int64Array, count: int
) -> tuple[int, int]:
    """Append to `codes[:count]` those of the list at `offset`; return the next offset and count."""
    while text[offset] == _QUOTE:
        codes[count] = find_code(item_index, text, offset, False)
        count += 1
        offset = find_line_end(text, offset)
    return find_line_end(text, offset), count


@inline
def _mark_cells(cells: RecordArray, codes: Int64Array, bit: int) -> None:
    for index in range(len(cells)):
        if _contains_code(codes, to_int64(cells[index].item)):
            cells[index].kinds |= bit


@lean_kernel
def _write_snapshots(
    store: SessionArrays,
    item_index: ItemHashIndex,
    text: UInt8Array,
    min_shown_count: int,
    uses_basket: bool,
    default_time_ms: int,
    codes: Int64Array,
    rows: RequestRows,
    snapshots: Snapshots,
) -> int:
    """Fill `rows` and `snapshots` for the requests in `text`, unless an item has no code.

    Args:
        min_shown_count: With at least so many items in `on_screen`, their cells are marked as
            `ON_SCREEN`, rather than the trigger's.
        uses_basket: Whether to mark the items in `basket` and `on_screen` as `IN_REQUEST`. A
            request with a basket then has only `on_screen` on screen.
        codes: int64[MAX_PAGE_ITEMS], scratch.

    Returns:
        The number of sessions that hold a profile, or `_UNKNOWN_ITEM` if `item_index` lacks an
        item of a page.
    """
    offset = to_int64(0)
    request = 0
    cells_end = 0
    profile_count = 0
    while offset < len(text):
        rows.offsets[request] = offset
        bucket = compute_bucket(store, text, offset)
        slot = find_session(store, bucket, ANY_PARTITION, text, offset, CURRENT_VISIT)
        stored_count = gather_context(store, slot) if slot else 0
        rows.slots[request] = slot if stored_count else 0
        last_ts = store.context[stored_count - 1].ts if stored_count else default_time_ms
        rows.times_ms[request] = last_ts
        profile_count += store.headers[slot].attachment_bytes != 0

        offset = find_line_end(text, find_line_end(text, offset))
        offset, basket_start = _read_codes(item_index, text, offset, codes, to_int64(0))
        offset, shown_start = _read_codes(item_index, text, offset, codes, basket_start)
        offset, code_count = _read_codes(item_index, text, offset, codes, shown_start)
        if _contains_code(codes[:code_count], to_int64(0)):
            return _UNKNOWN_ITEM
        basket = codes[basket_start:shown_start]
        on_screen = codes[shown_start:code_count]
        # An event counts as delivered only if it is retained however many are added.
        first = max(stored_count + code_count - MAX_SESSION_EVENTS, 0)
        count = first + _append_page_events(
            store.context[first:], stored_count - first, codes[:basket_start], basket, on_screen
        )
        events = store.context[first if count > stored_count else 0 : count]

        cells = snapshots.cells[cells_end:]
        cells = cells[: build_matrix(cells, events, store.totals[0].order)]
        if uses_basket:
            _mark_cells(cells, codes[basket_start:code_count], to_int64(IN_REQUEST))
        if len(on_screen) >= min_shown_count or (uses_basket and len(basket)):
            _mark_cells(cells, on_screen, to_int64(ON_SCREEN))
        elif count:
            cells[-1].kinds |= ON_SCREEN
        cells_end += len(cells)
        row = snapshots.rows[request]
        row.slot = 0
        row.ts = events[-1].ts if count else 0
        row.trigger = events[-1].item if count else 0
        row.cells_end = cells_end
        request += 1
    return profile_count
