"""Kernels that apply clicks to sessions and take snapshots of their Feature Matrices."""

from typing import Any, NamedTuple, Self

import numpy as np

from yoda_stream.domain.feature_matrix import CELL, build_matrix
from yoda_stream.engine.catalog.item_table import ItemHashIndex, find_code
from yoda_stream.engine.click_syntax import IMPRESSION
from yoda_stream.engine.sessions.event_storage import (
    CELL_BYTES,
    add_identity,
    extend_matrix,
    insert_event,
    is_other_user,
    save_overflow,
)
from yoda_stream.engine.sessions.identity import ClickEffects, changes_identity, write_identity
from yoda_stream.engine.sessions.impressions import add_impression
from yoda_stream.engine.sessions.late_clicks import (
    classify_late_click,
    gather_context,
    open_earlier_visit,
    replace_skew,
)
from yoda_stream.engine.sessions.slot_table import (
    ANY_PARTITION,
    CURRENT_VISIT,
    LIVE,
    MAX_PARTITIONS,
    NO_SKEW,
    SCRATCH_PARTITION,
    SKEW_ACTIVE,
    SKEW_PAST,
    SKEW_SUSPECTED,
    UNIT_BYTES,
    SessionArrays,
    activate_session,
    allocate_slot,
    append_to_lru,
    compute_bucket,
    end_session,
    evict_over_limit,
    find_session,
    get_last_event,
    mark_changed,
    remove_from_lru,
)
from yoda_stream.kernels.array_types import Int64Array, RecordArray, UInt8Array
from yoda_stream.kernels.intrinsics import copy_bytes, to_int64
from yoda_stream.kernels.jit import inline, lean_kernel
from yoda_stream.kernels.json_lines import find_line_end
from yoda_stream.kernels.simd import prefetch
from yoda_stream.limits import MAX_SESSION_EVENTS

MAX_MATRIX_ORDER = 2
INVALID_PARTITION = -1
UNKNOWN_ITEM = -2
_NO_CODE_NEEDED = -1

SNAPSHOT = np.dtype(
    [
        ("ts", "i8"),
        ("slot", "i4"),
        ("trigger", "i4"),
        ("cells_end", "i4"),
        ("is_next", "i4"),  # whether the trigger directly follows the session's last list
        ("has_visitor_id", "i4"),  # whether the session had one yet
    ]
)


class Snapshots(NamedTuple):
    """Sessions as they were after a click. Cells name items by code."""

    rows: RecordArray  # SNAPSHOT
    cells: RecordArray  # CELL

    @classmethod
    def allocate(cls, row_count: int) -> Self:
        """Return room for `row_count` snapshots."""
        max_cells = row_count * MAX_MATRIX_ORDER * MAX_SESSION_EVENTS
        return cls(np.zeros(row_count, SNAPSHOT), np.empty(max_cells, CELL))


@inline
def _is_duplicate(store: SessionArrays, slot: int, click: Any, source_position: int) -> bool:
    """Return whether `slot` holds `click` already.

    A source position matches only with its time, since offsets restart in a recreated topic.
    """
    header = store.headers[slot]
    dedup_key = click.dedup_key or source_position
    is_match = False
    for index in range(header.events_block, header.events_block + header.event_count):
        event = store.events[index]
        is_match |= event.dedup_key == dedup_key and (click.dedup_key != 0 or event.ts == click.ts)
    return is_match


@inline
def _touch_session(store: SessionArrays, slot: int, clock_ms: int, skew: int) -> None:
    """Record that a click with this `skew` arrived for `slot` at `clock_ms`."""
    header = store.headers[slot]
    header.touched_ms = clock_ms
    header.has_skew |= skew != NO_SKEW
    if header.state == LIVE:
        remove_from_lru(store, slot)
        append_to_lru(store, slot)
    mark_changed(store, slot)


@inline
def _write_snapshot(
    store: SessionArrays, slot: int, is_next: bool, snapshots: Snapshots, index: int
) -> None:
    header = store.headers[slot]
    order = store.totals[0].order
    row = snapshots.rows[index]
    row.slot = slot
    row.is_next = is_next
    row.has_visitor_id = header.visitor_bytes != 0
    row.ts = 0
    row.trigger = 0
    start = snapshots.rows[index - 1].cells_end if index else 0
    if header.has_skew and header.state == LIVE:
        context = store.context[: gather_context(store, slot)]
        row.ts = context[-1].ts
        row.trigger = context[-1].item
        row.cells_end = start + build_matrix(snapshots.cells[start:], context, order)
        return
    if header.event_count:
        newest = get_last_event(store, slot)
        row.ts = newest.ts
        row.trigger = newest.item
    if not header.cell_count:
        extend_matrix(store, slot, 0)
    row.cells_end = start + header.cell_count
    source_offset = header.events_block * order * CELL_BYTES
    size = header.cell_count * CELL_BYTES
    copy_bytes(snapshots.cells, start * CELL_BYTES, store.cells, source_offset, size)


@inline
def _resolve_item_codes(item_index: ItemHashIndex, clicks: RecordArray, names: UInt8Array) -> bool:
    """Set `item` in `clicks` (CLICK_ROW) to the code in `item_index` of the id in `names`, or 0.

    Return whether every item has a code.
    """
    is_complete = True
    for index in range(len(clicks)):
        click = clicks[index]
        if click.kind == IMPRESSION:
            click.item = _NO_CODE_NEEDED
        else:
            click.item = find_code(item_index, names, click.item_offset, False)
        is_complete &= click.item != 0
    return is_complete


@inline
def _prefetch_sessions(
    store: SessionArrays, clicks: RecordArray, names: UInt8Array, buckets: Int64Array
) -> None:
    """Fill `buckets` for `clicks`. Short loops overlap the cache misses of many sessions."""
    for index in range(len(clicks)):
        buckets[index] = compute_bucket(store, names, clicks[index].names_offset)
        prefetch(store.buckets, buckets[index])
    for bucket in buckets:
        header = store.headers[store.buckets[bucket]]
        prefetch(store.data, header.names_block * UNIT_BYTES)
        prefetch(store.data, header.events_block * UNIT_BYTES)
        prefetch(store.cells, header.events_block * store.totals[0].order)


@lean_kernel
def apply_clicks(
    store: SessionArrays,
    item_index: ItemHashIndex,
    clicks: RecordArray,
    names: UInt8Array,
    partitions: Int64Array,
    source_positions: Int64Array,
    clocks_ms: Int64Array,
    first_click: int,
    stop_click: int,
    snapshots: Snapshots,
    take_snapshots: bool,
    effects: ClickEffects,
) -> int:
    """Apply `clicks[first_click:stop_click]` to `store`; return how many get a list.

    Duplicates and impressions get none. Nothing is applied if the result is `INVALID_PARTITION`,
    or `UNKNOWN_ITEM`: then `item` is 0 in each click whose id is not in `item_index`.

    Args:
        clicks: CLICK_ROW[click_count]; `names` holds their ids.
        partitions: int64[click_count], as are `source_positions` and the broker's `clocks_ms`.
        snapshots: Receives a row for each click that gets a list, if `take_snapshots`.
        effects: Receives an element for each of those.
    """
    for partition in partitions[first_click:stop_click]:
        if not 0 <= partition < MAX_PARTITIONS:
            return INVALID_PARTITION
    batch = clicks[first_click:stop_click]
    if not _resolve_item_codes(item_index, batch, names):
        return UNKNOWN_ITEM
    items = item_index.table
    totals = store.totals[0]
    buckets = effects.slots[: len(batch)]  # Each is read before a slot overwrites it.
    _prefetch_sessions(store, batch, names, buckets)
    accepted_count = 0
    identity_offset = 0
    for index in range(first_click, stop_click):
        click = clicks[index]
        effects.identity_sizes[accepted_count] = 0
        effects.ended_slots[accepted_count] = 0
        partition = partitions[index] if click.consent else SCRATCH_PARTITION
        source_position = source_positions[index]
        id_start = click.names_offset
        user_start = find_line_end(names, id_start)
        bucket = buckets[index - first_click]
        if click.kind == IMPRESSION:
            if click.consent:
                add_impression(store, click, names, partition, bucket, clocks_ms[index])
            continue
        current_slot = find_session(store, bucket, partition, names, id_start, CURRENT_VISIT)
        target_slot = current_slot
        has_events = store.headers[current_slot].event_count != 0
        is_duplicate = False
        if has_events:
            is_duplicate = _is_duplicate(store, current_slot, click, source_position)
            lag_ms = store.headers[current_slot].first_ts - click.ts
            if not is_duplicate and lag_ms > totals.idle_ms:
                target_slot = open_earlier_visit(
                    store, current_slot, click.ts, names, id_start, user_start
                )
                is_duplicate = _is_duplicate(store, target_slot, click, source_position)
        if is_duplicate:
            totals.duplicates += 1
            continue
        skew = to_int64(NO_SKEW)
        if has_events:
            lead_ms = click.ts - get_last_event(store, current_slot).ts
            if lead_ms < 0:
                appended_ms = clocks_ms[index] - click.forward_delay_ms
                skew = classify_late_click(store, current_slot, click.ts, click.kind, appended_ms)
            elif store.headers[current_slot].has_skew:
                replace_skew(store, current_slot, to_int64(SKEW_ACTIVE), to_int64(SKEW_PAST))
                replace_skew(store, current_slot, to_int64(SKEW_SUSPECTED), to_int64(NO_SKEW))
            # On a shared device, one user's clicks must not shape the next user's lists.
            is_new_login = lead_ms >= 0 and is_other_user(store, current_slot, click, names)
            if lead_ms > totals.idle_ms or is_new_login:
                end_session(store, current_slot)
                effects.ended_slots[accepted_count] = current_slot
                current_slot = 0
        if not current_slot:
            current_slot = allocate_slot(store, partition, names, id_start, user_start)
            target_slot = current_slot
            if click.consent:
                activate_session(store, current_slot, bucket)
        if click.consent:
            is_new = changes_identity(store, target_slot, click, names)
            add_identity(store, target_slot, click, names)
            if is_new and target_slot == current_slot:
                stop = write_identity(store, current_slot, effects.identities, identity_offset)
                effects.identity_sizes[accepted_count] = stop - identity_offset
                identity_offset = stop
        if store.headers[target_slot].event_count == MAX_SESSION_EVENTS and totals.is_durable:
            save_overflow(store, items, target_slot, click, names, source_position)
        is_newest = insert_event(
            store, items, target_slot, click, source_position, skew, names, click.detail_offset
        )
        if target_slot != current_slot:
            is_newest = False
            _touch_session(store, target_slot, clocks_ms[index], skew)
        _touch_session(store, current_slot, clocks_ms[index], skew)
        evict_over_limit(store, current_slot)
        if take_snapshots:
            _write_snapshot(store, current_slot, is_newest, snapshots, accepted_count)
        effects.indexes[accepted_count] = index
        effects.slots[accepted_count] = current_slot
        accepted_count += 1
        totals.accepted += 1
        totals.late += not is_newest
        totals.without_consent += not click.consent
    return accepted_count


@lean_kernel
def snapshot_slots(store: SessionArrays, slots: Int64Array, snapshots: Snapshots) -> None:
    """Write a row of `snapshots` for each of `slots` in `store`."""
    for index in range(len(slots)):
        _write_snapshot(store, slots[index], False, snapshots, index)


@lean_kernel
def load_context(store: SessionArrays, session_id: UInt8Array) -> int:
    """Call `gather_context` on `store` for the JSON line `session_id`; return 0 if not live."""
    bucket = compute_bucket(store, session_id, 0)
    slot = find_session(store, bucket, ANY_PARTITION, session_id, 0, CURRENT_VISIT)
    return gather_context(store, slot) if slot else 0
