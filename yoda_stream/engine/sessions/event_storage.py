"""Kernels that store events and user ids in one slot, and keep its Feature Matrix current.

`items` is always the array of an `ItemTable`, which counts the events that use each item.
"""

from typing import Any

from yoda_stream.domain.feature_matrix import CELL, PURCHASE, add_event
from yoda_stream.domain.types import MAX_VIEW_MS
from yoda_stream.engine.sessions.slot_table import (
    ALL_UNTRUSTED,
    ENDED,
    LIVE,
    NO_SKEW,
    TRUST_BITS,
    UNIT_BYTES,
    SessionArrays,
    allocate_slot,
    copy_to_block,
    mark_changed,
    release_event,
)
from yoda_stream.kernels.array_types import RecordArray, UInt8Array
from yoda_stream.kernels.block_allocator import resize_block
from yoda_stream.kernels.intrinsics import copy_bytes, to_int64
from yoda_stream.kernels.jit import inline, lean_kernel
from yoda_stream.kernels.json_lines import compare_lines, find_line_end
from yoda_stream.limits import MAX_SESSION_EVENTS

MAX_NAMES_BYTES = 4096
"""Room for a session's id and its user ids. Beyond it the earliest user id is dropped."""
MAX_LINE_BYTES = 2048
"""Room for a visitor id or a detail, even if each character of its id is escaped."""
CELL_BYTES = CELL.itemsize
_QUOTE = ord('"')


@inline
def set_visitor_id(
    store: SessionArrays, slot: int, text: UInt8Array, start: int, size: int
) -> None:
    """Give `slot` of `store` the `size` bytes of `text` at `start` as its first visitor id."""
    header = store.headers[slot]
    if 0 < size <= MAX_LINE_BYTES and not header.visitor_bytes:
        header.visitor_block = copy_to_block(store, text, to_int64(start), to_int64(size))
        header.visitor_bytes = size


@lean_kernel
def add_user_id(
    store: SessionArrays, slot: int, text: UInt8Array, start: int, stop: int, is_trusted: bool
) -> None:
    """Make the line of `text` from `start` to `stop` the last user id of `slot` in `store`.

    It stays trusted once it has come with `is_trusted`.
    """
    header = store.headers[slot]
    data = store.data
    names_start = header.names_block * UNIT_BYTES
    size = header.names_bytes
    first_user = find_line_end(data, names_start)
    offset = first_user
    match_offset = 0
    later_count = 0
    while offset < names_start + size:
        later_count += 1
        if compare_lines(text, start, data, offset) == 0:
            match_offset = offset
            later_count = 0
        offset = find_line_end(data, offset)
    untrusted = to_int64(header.untrusted_users)
    if match_offset:
        match_end = match_offset + stop - start
        copy_bytes(data, match_offset, data, match_end, names_start + size - match_end)
        size -= stop - start
        if later_count < TRUST_BITS:
            is_trusted |= not untrusted >> later_count & 1
            later_bits = untrusted & ((1 << later_count) - 1)
            untrusted = (untrusted >> (later_count + 1) << later_count) | later_bits
    header.untrusted_users = (untrusted << 1 | (0 if is_trusted else 1)) & ALL_UNTRUSTED
    while size + stop - start > MAX_NAMES_BYTES and first_user < names_start + size:
        second_user = find_line_end(data, first_user)
        copy_bytes(data, first_user, data, second_user, names_start + size - second_user)
        size -= second_user - first_user
    new_size = size + stop - start
    header.names_block = resize_block(
        data, store.allocator_state, header.names_block, header.names_bytes, new_size
    )
    header.names_bytes = new_size
    copy_bytes(data, header.names_block * UNIT_BYTES + size, text, start, stop - start)


@inline
def is_other_user(store: SessionArrays, slot: int, click: Any, names: UInt8Array) -> bool:
    """Return whether `click` (CLICK_ROW, with `names`) replaces the user of `slot` in `store`."""
    user_start = find_line_end(names, click.names_offset)
    if names[user_start] != _QUOTE:
        return False
    header = store.headers[slot]
    names_start = header.names_block * UNIT_BYTES
    offset = find_line_end(store.data, names_start)
    is_other = False
    while offset < names_start + header.names_bytes:
        is_other = compare_lines(names, user_start, store.data, offset) != 0
        offset = find_line_end(store.data, offset)
    return is_other


@inline
def add_identity(store: SessionArrays, slot: int, click: Any, names: UInt8Array) -> None:
    """Add to `slot` of `store` any user and visitor id of `click` (CLICK_ROW, with `names`)."""
    user_start = find_line_end(names, click.names_offset)
    if names[user_start] == _QUOTE:
        add_user_id(store, slot, names, user_start, click.item_offset, click.user_trusted != 0)
    visitor_start = click.detail_offset + click.detail_bytes
    set_visitor_id(store, slot, names, visitor_start, click.visitor_bytes)


@inline
def move_events(
    target: RecordArray, target_index: int, source: RecordArray, source_index: int, count: int
) -> None:
    """Copy `count` SESSION_EVENTs from `source` at `source_index` to `target` at `target_index`."""
    copy_bytes(
        target, target_index * UNIT_BYTES, source, source_index * UNIT_BYTES, count * UNIT_BYTES
    )


@inline
def _grow_by_one_event(store: SessionArrays, slot: int) -> None:
    header = store.headers[slot]
    old_block = header.events_block
    size = header.event_count * UNIT_BYTES
    new_block = resize_block(store.data, store.allocator_state, old_block, size, size + UNIT_BYTES)
    header.events_block = new_block
    if new_block != old_block:
        stride = store.totals[0].order * CELL_BYTES
        cells_bytes = header.cell_count * CELL_BYTES
        copy_bytes(store.cells, new_block * stride, store.cells, old_block * stride, cells_bytes)
    header.event_count += 1
    if header.state == LIVE:
        store.totals[0].n_live_events += 1


@inline
def insert_event(
    store: SessionArrays,
    items: RecordArray,
    slot: int,
    click: Any,
    source_position: int,
    skew: int,
    text: UInt8Array,
    detail_offset: int,
) -> bool:
    """Insert `click` into `slot` of `store`, updating `items`; return whether it is the newest.

    Events are ordered by time and then `source_position`. `click` is a CLICK_ROW or SESSION_EVENT,
    stored with `skew` and its detail in `text` at `detail_offset`. A full slot drops its oldest
    event.
    """
    header = store.headers[slot]
    events = store.events
    header.first_ts = min(header.first_ts, click.ts) if header.event_count else click.ts
    old_count = to_int64(header.event_count)
    position = old_count
    while position:
        previous = events[header.events_block + position - 1]
        if previous.ts < click.ts or (
            previous.ts == click.ts and previous.source_position <= source_position
        ):
            break
        position -= 1
    is_newest: bool = position == old_count
    if old_count < MAX_SESSION_EVENTS:
        _grow_by_one_event(store, slot)
        index = header.events_block + position
        move_events(events, index + 1, events, index, old_count - position)
    elif position:
        first_index = to_int64(header.events_block)
        release_event(store, items, first_index)
        move_events(events, first_index, events, first_index + 1, position - 1)
        index = first_index + position - 1
    else:
        return False
    event = events[index]
    event.ts = click.ts
    event.source_position = source_position
    event.dedup_key = click.dedup_key or source_position
    event.item = click.item
    event.kind = click.kind
    event.view_ms = min(click.view_ms, MAX_VIEW_MS)
    event.skew = skew
    event.detail_bytes = 0
    if 0 < click.detail_bytes <= MAX_LINE_BYTES:
        event.detail_bytes = click.detail_bytes
        event.detail_block = copy_to_block(store, text, detail_offset, to_int64(click.detail_bytes))
    items[click.item].uses += 1
    if header.cell_count and is_newest and old_count < MAX_SESSION_EVENTS:
        extend_matrix(store, slot, old_count)
    else:
        header.cell_count = 0
    return is_newest


@lean_kernel
def save_overflow(
    store: SessionArrays,
    items: RecordArray,
    slot: int,
    click: Any,
    names: UInt8Array,
    source_position: int,
) -> None:
    """Queue for history the event that `click` displaces from the full `slot`, if a purchase.

    That is the oldest event in `store`, or `click` itself, from `source_position`, if it is older
    still. `names` holds the detail of `click`, and `items` is updated.
    """
    header = store.headers[slot]
    oldest = store.events[header.events_block]
    is_click_oldest = (click.ts, source_position) < (oldest.ts, oldest.source_position)
    if (click.kind if is_click_oldest else oldest.kind) != PURCHASE:
        return
    if not header.overflow or store.headers[header.overflow].event_count == MAX_SESSION_EVENTS:
        names_start = header.names_block * UNIT_BYTES
        names_end = names_start + header.names_bytes
        header.overflow = allocate_slot(store, header.partition, store.data, names_start, names_end)
        store.headers[header.overflow].state = ENDED
        store.headers[header.overflow].untrusted_users = header.untrusted_users
        mark_changed(store, header.overflow)
    overflow_slot = to_int64(header.overflow)
    visitor_start = header.visitor_block * UNIT_BYTES
    set_visitor_id(store, overflow_slot, store.data, visitor_start, header.visitor_bytes)
    skew = to_int64(NO_SKEW)
    if is_click_oldest:
        insert_event(
            store, items, overflow_slot, click, source_position, skew, names, click.detail_offset
        )
    else:
        detail_offset = oldest.detail_block * UNIT_BYTES
        insert_event(
            store,
            items,
            overflow_slot,
            oldest,
            oldest.source_position,
            skew,
            store.data,
            detail_offset,
        )


@inline
def extend_matrix(store: SessionArrays, slot: int, first_event: int) -> None:
    """Add the events of `slot` in `store`, from index `first_event` on, to its Feature Matrix."""
    header = store.headers[slot]
    order = store.totals[0].order
    cells = store.cells[header.events_block * order :]
    events = store.events[header.events_block :]
    for index in range(first_event, header.event_count):
        header.cell_count = add_event(cells, to_int64(header.cell_count), events, index, order)


@inline
def load_events(store: SessionArrays, items: RecordArray, slot: int, events: RecordArray) -> None:
    """Copy `events` (SESSION_EVENT) without details into the empty `slot` of `store`.

    `items` is updated.
    """
    header = store.headers[slot]
    size = len(events) * UNIT_BYTES
    header.event_count = len(events)
    header.events_block = resize_block(store.data, store.allocator_state, 0, 0, size)
    copy_bytes(store.data, header.events_block * UNIT_BYTES, events, 0, size)
    for index in range(len(events)):
        items[events[index].item].uses += 1
        store.events[header.events_block + index].detail_bytes = 0
