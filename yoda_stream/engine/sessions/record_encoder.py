"""Encodes sessions in the layout of `record_format`."""

from typing import Any, NamedTuple

import numpy as np

from yoda_stream.engine.catalog.item_table import TEXT_UNIT, ItemTable
from yoda_stream.engine.sessions.record_format import (
    BASE_VERSION,
    ORIGIN_SEPARATOR,
    RECORD_HEADER,
    VERSION,
    VISIT_SEPARATOR,
    get_field_sizes,
)
from yoda_stream.engine.sessions.slot_table import CURRENT_VISIT, LIVE, UNIT_BYTES, SessionArrays
from yoda_stream.kernels.array_types import Int64Array, RecordArray, UInt8Array
from yoda_stream.kernels.direct_call import create_direct_call
from yoda_stream.kernels.intrinsics import copy_bytes, to_int64
from yoda_stream.kernels.jit import inline, lean_kernel
from yoda_stream.kernels.json_lines import decode_lines, find_line_end, hash_line
from yoda_stream.kernels.output_buffer import OutputBuffer


class EncodedSessions(NamedTuple):
    """Sessions as record values, with what their keys are built from."""

    session_ids: list[str]
    values: list[bytes]
    headers: RecordArray  # RECORD_HEADER

    def build_session_keys(self) -> list[bytes]:
        """Return the keys for the sessions topic: the session id, and any earlier `visit`."""
        keys = list(map(str.encode, self.session_ids))
        for index in self.headers["visit"].nonzero()[0].tolist():
            keys[index] += VISIT_SEPARATOR + bytes([self.headers["visit"][index]])
        return keys

    def build_history_keys(self) -> list[bytes]:
        """Return the keys for the history topic.

        They hold the source position, so that two parts of a visit never replace each other.
        """
        field_names = ("first_ts", "last_ts", "last_source_position")
        fields = (self.headers[name].tolist() for name in field_names)
        return [
            f"{session_id}|{first_ts}|{last_ts}{ORIGIN_SEPARATOR}{position}".encode()
            for session_id, first_ts, last_ts, position in zip(
                self.session_ids, *fields, strict=True
            )
        ]


class RecordEncoder:
    """Encodes sessions whose events name `items`."""

    def __init__(self, items: ItemTable) -> None:
        self._items = items
        self._output = OutputBuffer()
        self._measure_records = create_direct_call(_measure_records)
        self._write_records = create_direct_call(_write_records)

    def encode_slots(self, store: SessionArrays, slots: Int64Array) -> EncodedSessions:
        """Encode `slots` of `store`."""
        items = self._items.table
        total_bytes = self._measure_records(store, items, slots)
        self._output.reserve_bytes(2 * total_bytes)
        output = self._output.data
        id_text = output[total_bytes:]
        headers = np.empty(len(slots), RECORD_HEADER)
        ends = np.empty(len(slots), np.int64)
        id_bytes = self._write_records(
            store, items, self._items.text.data, slots, headers, output, ends, id_text
        )
        session_ids = decode_lines(id_text[:id_bytes].data)
        return EncodedSessions(session_ids, self._output.split_records(ends), headers)


@inline
def _get_attachment_bytes(session: Any) -> int:
    byte_count: int = to_int64(session.attachment_bytes if session.state == LIVE else 0)
    return byte_count


@inline
def _measure_blocks(store: SessionArrays, slot: int) -> int:
    """Return the bytes of the optional blocks in the record of `slot`."""
    session = store.headers[slot]
    byte_count: int = to_int64(session.visitor_bytes) + to_int64(session.impressions_bytes)
    for index in range(session.events_block, session.events_block + session.event_count):
        byte_count += to_int64(store.events[index].detail_bytes)
    return byte_count + _get_attachment_bytes(session)


@lean_kernel
def _choose_version(store: SessionArrays, slot: int) -> int:
    session = store.headers[slot]
    names_start = session.names_block * UNIT_BYTES
    has_user = find_line_end(store.data, names_start) < names_start + session.names_bytes
    if session.state == LIVE:  # A restore does not trust the user ids of `BASE_VERSION`.
        is_extended = has_user or session.visit != CURRENT_VISIT or session.has_skew != 0
    else:
        is_extended = has_user and session.untrusted_users != 0
    return VERSION if is_extended or _measure_blocks(store, slot) else BASE_VERSION


@inline
def _write_block(
    output: UInt8Array, offset: int, store: SessionArrays, block: int, size: int
) -> int:
    """Copy `size` bytes of `block` to `output` at `offset`; return the offset after them."""
    byte_count: int = to_int64(size)
    if byte_count:  # An empty block has no valid address.
        copy_bytes(output, offset, store.data, block * UNIT_BYTES, byte_count)
    return offset + byte_count


@inline
def _write_blocks(output: UInt8Array, offset: int, store: SessionArrays, slot: int) -> int:
    """Copy the optional blocks of `slot` to `output` at `offset`; return the offset after them."""
    session = store.headers[slot]
    offset = _write_block(output, offset, store, session.visitor_block, session.visitor_bytes)
    for index in range(session.events_block, session.events_block + session.event_count):
        event = store.events[index]
        offset = _write_block(output, offset, store, event.detail_block, event.detail_bytes)
    offset = _write_block(
        output, offset, store, session.impressions_block, session.impressions_bytes
    )
    return _write_block(
        output, offset, store, session.attachment_block, _get_attachment_bytes(session)
    )


@lean_kernel
def _measure_records(store: SessionArrays, items: RecordArray, slots: Int64Array) -> int:
    """Return the bytes of the records of `slots`."""
    total_bytes = 0
    for slot in slots:
        header = store.headers[slot]
        header_bytes, event_bytes = get_field_sizes(_choose_version(store, slot))
        total_bytes += header_bytes + header.names_bytes + _measure_blocks(store, slot)
        for index in range(header.events_block, header.events_block + header.event_count):
            total_bytes += event_bytes + items[store.events[index].item].text_bytes
    return total_bytes


@lean_kernel
def _write_records(
    store: SessionArrays,
    items: RecordArray,
    item_text: UInt8Array,
    slots: Int64Array,
    headers: RecordArray,
    output: UInt8Array,
    ends: Int64Array,
    id_text: UInt8Array,
) -> int:
    """Fill `headers`, `output`, `ends` and the session ids' `id_text`; return the latter's size."""
    offset = 0
    id_bytes = 0
    for index in range(len(slots)):
        session = store.headers[slots[index]]
        first_event = session.events_block
        stop_event = first_event + session.event_count
        version = _choose_version(store, slots[index])
        header = headers[index]
        header.version = version
        header.event_count = session.event_count
        header.names_bytes = session.names_bytes
        header.first_ts = session.first_ts
        header.touched_ms = session.touched_ms
        if session.event_count:
            header.last_ts = store.events[stop_event - 1].ts
            header.last_source_position = store.events[stop_event - 1].source_position
        else:  # The first list id tells apart the history keys of impressions of one time.
            header.last_ts = session.first_ts
            list_offset = session.impressions_block * UNIT_BYTES
            header.last_source_position = hash_line(store.data, list_offset, to_int64(0))
        header.visit = session.visit
        header.has_skew = session.has_skew
        header.visitor_bytes = session.visitor_bytes
        header.impressions_bytes = session.impressions_bytes
        header.untrusted_users = session.untrusted_users
        header.attachment_bytes = _get_attachment_bytes(session)
        header_bytes, event_bytes = get_field_sizes(version)
        copy_bytes(output, offset, headers, index * headers.itemsize, header_bytes)
        offset += header_bytes
        for event_index in range(first_event, stop_event):
            copy_bytes(output, offset, store.events, event_index * UNIT_BYTES, event_bytes)
            offset += event_bytes
        names_offset = session.names_block * UNIT_BYTES
        copy_bytes(output, offset, store.data, names_offset, session.names_bytes)
        offset += session.names_bytes
        if version == VERSION:
            offset = _write_blocks(output, offset, store, slots[index])
        for event_index in range(first_event, stop_event):
            item = items[store.events[event_index].item]
            copy_bytes(output, offset, item_text, item.text_block * TEXT_UNIT, item.text_bytes)
            offset += item.text_bytes
        ends[index] = offset
        id_size = find_line_end(store.data, names_offset) - names_offset
        copy_bytes(id_text, id_bytes, store.data, names_offset, id_size)
        id_bytes += id_size
    return id_bytes
