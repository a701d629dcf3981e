"""Loads the records of the sessions topic into a `SessionStore`."""

from typing import Any

from yoda_stream.engine.catalog.item_table import ItemTable
from yoda_stream.engine.sessions import record_decoder, record_format
from yoda_stream.engine.sessions.event_storage import load_events
from yoda_stream.engine.sessions.slot_table import (
    ALL_UNTRUSTED,
    ERASED,
    SessionArrays,
    activate_session,
    allocate_slot,
    compute_bucket,
    copy_to_block,
    deactivate_session,
    find_session,
    free_slot,
)
from yoda_stream.engine.sessions.store import SessionStore, validate_partition
from yoda_stream.kernels.array_types import RecordArray, UInt8Array
from yoda_stream.kernels.intrinsics import to_int64
from yoda_stream.kernels.jit import inline, lean_kernel
from yoda_stream.kernels.packed import PackedBytes


def restore_sessions(
    sessions: SessionStore, items: ItemTable, partition: int, values: PackedBytes
) -> None:
    """Add the record `values`, longest idle first, to `partition` of `sessions` and to `items`."""
    partition = validate_partition(partition)
    decoded = record_decoder.decode_packed(values)
    decoded.events["item"] = items.intern_ids(decoded.item_ids)
    # Each event has a row, and may have a detail that is rounded up to one.
    sessions.reserve_capacity(len(decoded.headers), 2 * decoded.events.nbytes + len(decoded.data))
    _add_sessions(
        sessions.store,
        items.table,
        partition,
        decoded.headers,
        decoded.events,
        decoded.names_text,
        decoded.data,
    )


@lean_kernel
def _add_sessions(
    store: SessionArrays,
    items: RecordArray,
    partition: int,
    record_headers: RecordArray,
    events: RecordArray,
    names: UInt8Array,
    data: UInt8Array,
) -> None:
    """Add or replace saved sessions of `partition` in `store`, updating `items`.

    `record_headers` (RECORD_HEADER), `events` (SESSION_EVENT), `names` and `data` are as
    `record_decoder` decodes them.
    """
    offset = 0
    first_event = 0
    for index in range(len(record_headers)):
        record = record_headers[index]
        bucket = compute_bucket(store, names, offset)
        _remove_session(store, items, bucket, partition, names, offset, to_int64(record.visit))
        slot = allocate_slot(store, partition, names, offset, offset + record.names_bytes)
        load_events(store, items, slot, events[first_event : first_event + record.event_count])
        header = store.headers[slot]
        header.first_ts = record.first_ts
        header.touched_ms = record.touched_ms
        header.is_saved = True
        header.visit = record.visit
        header.has_skew = record.has_skew
        header.untrusted_users = record.untrusted_users
        if record.version == record_format.BASE_VERSION:
            header.untrusted_users = ALL_UNTRUSTED  # It does not say where its user ids came from.
        else:
            _restore_blocks(store, slot, record, events[first_event:], data)
        activate_session(store, slot, bucket)
        offset += record.names_bytes
        first_event += record.event_count


@inline
def _restore_blocks(
    store: SessionArrays, slot: int, record: Any, events: RecordArray, data: UInt8Array
) -> None:
    """Copy the optional blocks of `record`, whose events start `events`, from `data` to `slot`."""
    header = store.headers[slot]
    offset = record.blocks_offset
    header.visitor_bytes = record.visitor_bytes
    header.visitor_block = copy_to_block(store, data, offset, to_int64(record.visitor_bytes))
    offset += to_int64(record.visitor_bytes)
    for index in range(header.event_count):
        size = to_int64(events[index].detail_bytes)
        event = store.events[header.events_block + index]
        event.detail_bytes = size
        event.detail_block = copy_to_block(store, data, offset, size)
        offset += size
    size = to_int64(record.impressions_bytes)
    header.impressions_bytes = size
    header.impressions_block = copy_to_block(store, data, offset, size)
    offset += size
    header.attachment_bytes = record.attachment_bytes
    header.attachment_block = copy_to_block(store, data, offset, to_int64(record.attachment_bytes))


@inline
def _remove_session(
    store: SessionArrays,
    items: RecordArray,
    bucket: int,
    partition: int,
    text: UInt8Array,
    offset: int,
    visit: int,
) -> None:
    slot = find_session(store, bucket, partition, text, offset, visit)
    if slot:
        deactivate_session(store, slot)
        header = store.headers[slot]
        header.state = ERASED
        header.is_saved = False
        if not header.is_changed:
            free_slot(store, items, slot)
