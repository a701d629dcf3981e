"""Kernels for late clicks: the visit that each belongs to, and whether its clock is slow.

A session id has a current visit, and a slot for each earlier visit that still receives clicks.
Events are stored by `ts`. Their `skew` changes only the order in which a list reads them.
"""

from yoda_stream.domain.feature_matrix import PURCHASE, UNKNOWN_VIEW_MS, VIEW
from yoda_stream.engine.sessions.event_storage import move_events
from yoda_stream.engine.sessions.slot_table import (
    CURRENT_VISIT,
    MAX_VISITS,
    NO_SKEW,
    SKEW_ACTIVE,
    SKEW_PAST,
    SKEW_SUSPECTED,
    UNIT_BYTES,
    SessionArrays,
    activate_session,
    allocate_slot,
    end_session,
    find_session,
    get_last_event,
    mark_changed,
)
from yoda_stream.kernels.array_types import UInt8Array
from yoda_stream.kernels.intrinsics import to_int64
from yoda_stream.kernels.jit import inline, lean_kernel
from yoda_stream.limits import MAX_SESSION_EVENTS

MIN_SKEW_MS = 60_000
"""Views that lag the newest click by no more than this count as reordered in transit."""


@lean_kernel
def find_visit(store: SessionArrays, slot: int, visit: int) -> int:
    """Return the live slot of `store` with the session id of `slot` and index `visit`, or 0."""
    header = store.headers[slot]
    names_offset = header.names_block * UNIT_BYTES
    return find_session(store, header.bucket, header.partition, store.data, names_offset, visit)


@lean_kernel
def open_earlier_visit(
    store: SessionArrays, current_slot: int, ts: int, names: UInt8Array, start: int, stop: int
) -> int:
    """Return the earlier visit of `current_slot` that `ts` belongs to; it may be new and empty.

    `names` holds the session id from `start` to `stop`. If `store` has `MAX_VISITS` of it, the
    longest-idle one ends.
    """
    idle_ms = store.totals[0].idle_ms
    unused_visit = 0
    oldest_slot = 0
    for visit in range(CURRENT_VISIT + 1, MAX_VISITS):
        slot = find_visit(store, current_slot, visit)
        header = store.headers[slot]
        if not slot:
            unused_visit = visit
        elif header.first_ts - idle_ms <= ts <= get_last_event(store, slot).ts + idle_ms:
            return slot
        elif not oldest_slot or header.touched_ms < store.headers[oldest_slot].touched_ms:
            oldest_slot = slot
    if not unused_visit:
        unused_visit = store.headers[oldest_slot].visit
        end_session(store, oldest_slot)
    slot = allocate_slot(store, store.headers[current_slot].partition, names, start, stop)
    store.headers[slot].visit = unused_visit
    activate_session(store, slot, store.headers[current_slot].bucket)
    return slot


@lean_kernel
def replace_skew(store: SessionArrays, current_slot: int, old_skew: int, new_skew: int) -> None:
    """Replace `old_skew` with `new_skew` in every visit of `current_slot` in `store`."""
    for visit in range(MAX_VISITS):
        slot = find_visit(store, current_slot, visit)
        header = store.headers[slot]
        for index in range(header.events_block, header.events_block + header.event_count):
            if store.events[index].skew == old_skew:
                store.events[index].skew = new_skew
                mark_changed(store, slot)


@lean_kernel
def classify_late_click(
    store: SessionArrays, current_slot: int, ts: int, kind: int, appended_ms: int
) -> int:
    """Return the `skew` of a click of `kind` at `ts`, older than the newest of `current_slot`.

    One late view is suspected; a second that follows it in time confirms a slow clock, unless an
    on-time view lies between them. The skews in `store` are updated to match.
    `appended_ms` is when Kafka first received the click: one that waited there starts no run.
    """
    header = store.headers[current_slot]
    idle_ms = store.totals[0].idle_ms
    is_in_active_run = False
    slow_gap_ms = idle_ms + 1
    on_time_gap_ms = slow_gap_ms
    if header.has_skew:
        for visit in range(MAX_VISITS):
            visit_header = store.headers[find_visit(store, current_slot, visit)]
            first_index = visit_header.events_block
            for index in range(first_index, first_index + visit_header.event_count):
                event = store.events[index]
                is_in_active_run |= event.skew == SKEW_ACTIVE and abs(ts - event.ts) <= idle_ms
                gap_ms = ts - event.ts
                if event.skew != NO_SKEW and gap_ms >= 0:
                    slow_gap_ms = min(slow_gap_ms, gap_ms)
                elif event.kind == VIEW and gap_ms > 0:
                    on_time_gap_ms = min(on_time_gap_ms, gap_ms)
    if is_in_active_run:
        return SKEW_PAST if kind == PURCHASE else SKEW_ACTIVE
    if kind != VIEW or get_last_event(store, current_slot).ts - ts <= MIN_SKEW_MS:
        return NO_SKEW
    if slow_gap_ms <= min(idle_ms, on_time_gap_ms):
        replace_skew(store, current_slot, to_int64(SKEW_ACTIVE), to_int64(SKEW_PAST))
        replace_skew(store, current_slot, to_int64(SKEW_SUSPECTED), to_int64(SKEW_ACTIVE))
        return SKEW_ACTIVE
    if appended_ms < header.touched_ms:
        return NO_SKEW
    replace_skew(store, current_slot, to_int64(SKEW_SUSPECTED), to_int64(NO_SKEW))
    return SKEW_SUSPECTED


@inline
def _append_events(store: SessionArrays, slot: int, count: int, active: bool) -> int:
    """Append to `store.context[:count]` the active, or else the other, events that a list reads."""
    header = store.headers[slot]
    for index in range(header.events_block, header.events_block + header.event_count):
        skew = store.events[index].skew
        is_read = header.visit == CURRENT_VISIT or skew in (SKEW_ACTIVE, SKEW_PAST)
        if is_read and (skew == SKEW_ACTIVE) == active:
            position = count
            # A run may span visits, whose indexes are not in time order.
            while (
                active
                and position
                and store.context[position - 1].skew == SKEW_ACTIVE
                and store.context[position - 1].ts > store.events[index].ts
            ):
                position -= 1
            move_events(store.context, position + 1, store.context, position, count - position)
            move_events(store.context, position, store.events, index, to_int64(1))
            count += 1
    return count


@lean_kernel
def gather_context(store: SessionArrays, current_slot: int) -> int:
    """Fill `store.context` with the events that lists for `current_slot` read; return their count.

    The active run from a slow clock comes last, so its newest event is the trigger.
    """
    count = 0
    for active in (False, True):
        for visit in range(MAX_VISITS - 1, -1, -1):
            count = _append_events(store, find_visit(store, current_slot, visit), count, active)
    kept_count = min(count, MAX_SESSION_EVENTS)
    move_events(store.context, to_int64(0), store.context, count - kept_count, kept_count)
    for index in range(1, kept_count):
        previous = store.context[index - 1]
        # The gap between two clocks is not a view time.
        if store.context[index].ts < previous.ts and previous.view_ms == UNKNOWN_VIEW_MS:
            previous.view_ms = 0
    return kept_count
