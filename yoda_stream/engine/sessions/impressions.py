"""The kernel that stores an impression with its session."""

from typing import Any

from yoda_stream.engine.sessions.event_storage import add_identity
from yoda_stream.engine.sessions.slot_table import (
    CURRENT_VISIT,
    UNIT_BYTES,
    SessionArrays,
    activate_session,
    allocate_slot,
    end_session,
    evict_over_limit,
    find_session,
    mark_changed,
)
from yoda_stream.kernels.array_types import UInt8Array
from yoda_stream.kernels.block_allocator import resize_block
from yoda_stream.kernels.intrinsics import copy_bytes, to_int64
from yoda_stream.kernels.jit import inline, lean_kernel
from yoda_stream.kernels.json_lines import compare_lines, find_line_end

MAX_IMPRESSIONS_BYTES = 16 * 1024
"""Room for the impressions of a session, about 300. Later ones are dropped and counted."""


@inline
def _has_impression(store: SessionArrays, slot: int, text: UInt8Array, list_offset: int) -> bool:
    header = store.headers[slot]
    offset = header.impressions_block * UNIT_BYTES
    stop = offset + to_int64(header.impressions_bytes)
    while offset < stop and compare_lines(text, list_offset, store.data, offset):
        offset = find_line_end(store.data, find_line_end(store.data, offset))
    return bool(offset < stop)


@lean_kernel
def add_impression(
    store: SessionArrays, click: Any, names: UInt8Array, partition: int, bucket: int, clock_ms: int
) -> None:
    """Store the impression `click` (CLICK_ROW, with `names`), once for each list id.

    It goes to the live session in `partition` and `bucket` of `store`, and does not extend it.
    Without one, it opens a slot that has no events, at the broker's `clock_ms`.
    """
    totals = store.totals[0]
    id_start = click.names_offset
    slot = find_session(store, bucket, partition, names, id_start, CURRENT_VISIT)
    if slot and _has_impression(store, slot, names, click.item_offset):
        totals.duplicates += 1
        return
    if slot and clock_ms - store.headers[slot].touched_ms > totals.idle_ms:
        end_session(store, slot)
        slot = 0
    size = click.detail_offset + click.detail_bytes - click.item_offset
    old_size = to_int64(store.headers[slot].impressions_bytes)
    if old_size + size > MAX_IMPRESSIONS_BYTES:
        totals.dropped_impressions += 1
        return
    if not slot:
        slot = allocate_slot(store, partition, names, id_start, find_line_end(names, id_start))
        store.headers[slot].first_ts = click.ts
        store.headers[slot].touched_ms = clock_ms
        activate_session(store, slot, bucket)
        evict_over_limit(store, slot)
    add_identity(store, slot, click, names)
    header = store.headers[slot]
    header.impressions_block = resize_block(
        store.data, store.allocator_state, header.impressions_block, old_size, old_size + size
    )
    header.impressions_bytes = old_size + size
    write_offset = header.impressions_block * UNIT_BYTES + old_size
    copy_bytes(store.data, write_offset, names, click.item_offset, size)
    mark_changed(store, slot)
    totals.impressions += 1
