"""Decodes and validates records in the layout of `record_format`."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from yoda_stream.domain.feature_matrix import PURCHASE
from yoda_stream.engine.sessions.record_format import (
    BASE_VERSION,
    EVENT_BYTES,
    RECORD_HEADER,
    VERSION,
    get_field_sizes,
)
from yoda_stream.engine.sessions.slot_table import MAX_VISITS, NO_SKEW, SESSION_EVENT, UNIT_BYTES
from yoda_stream.errors import InputError
from yoda_stream.kernels.array_types import Int64Array, RecordArray, UInt8Array
from yoda_stream.kernels.intrinsics import copy_bytes, to_int64
from yoda_stream.kernels.jit import inline, lean_kernel
from yoda_stream.kernels.json_lines import NEWLINE, decode_lines
from yoda_stream.kernels.packed import PackedBytes
from yoda_stream.limits import MAX_SESSION_EVENTS

log = logging.getLogger(__name__)
_DAMAGED = -1
NAMES, ITEM_IDS, VISITOR_IDS, _DETAILS, _IMPRESSIONS = range(_SECTION_COUNT := 5)
"""The sections of text in a record, each of which is decoded for all records at once."""


class EventDetail(msgspec.Struct, array_like=True, gc=False):
    """The optional fields of one event."""

    price: float | None
    quantity: float | None
    list_id: str | None


_decode_details = msgspec.json.Decoder(EventDetail).decode_lines
_decode_impressions = msgspec.json.Decoder(str | int).decode_lines


class DecodedSessions(NamedTuple):
    """The content of many records, end to end."""

    headers: RecordArray  # RECORD_HEADER
    events: RecordArray  # SESSION_EVENT, without item codes
    item_ids: list[str]  # for each event
    names: list[str]  # `name_count` for each session: its id, then its user ids
    names_text: UInt8Array  # `names` as lines of JSON
    visitor_ids: list[str]  # for each session with `visitor_bytes`
    details: list[EventDetail]  # for each event with `detail_bytes`
    impression_list_ids: list[str]  # `impression_count` for each session
    impression_times_ms: Int64Array
    data: UInt8Array  # the records


def decode_records(values: Sequence[bytes]) -> DecodedSessions:
    """Decode `values`. A damaged one is logged and omitted; a later format raises `InputError`."""
    return decode_packed(PackedBytes.from_values(values))


def decode_packed(packed: PackedBytes) -> DecodedSessions:
    """As `decode_records`, for the values in `packed`."""
    if (decoded := _try_decode_packed(packed)) is not None:
        return decoded
    values = packed.list_values(len(packed.offsets) - 1)
    valid_values = [value for value in values if try_decode_records([value]) is not None]
    log.warning("left out %d damaged session records", len(values) - len(valid_values))
    return decode_records(valid_values)


def try_decode_records(values: Sequence[bytes]) -> DecodedSessions | None:
    """Decode `values`, or return `None` if any is damaged."""
    return _try_decode_packed(PackedBytes.from_values(values))


def _try_decode_packed(packed: PackedBytes) -> DecodedSessions | None:
    data = packed.data
    if (parts := split_records(data, packed.offsets[1:])) is None:
        return None
    headers, events, sections = parts
    try:
        impression_values = _decode_impressions(sections[_IMPRESSIONS].data)
        decoded = DecodedSessions(
            headers,
            events,
            decode_lines(sections[ITEM_IDS].data),
            decode_lines(sections[NAMES].data),
            sections[NAMES],
            decode_lines(sections[VISITOR_IDS].data),
            _decode_details(sections[_DETAILS].data),
            msgspec.convert(impression_values[::2], list[str]),
            np.array(msgspec.convert(impression_values[1::2], list[int]), np.int64),
            data,
        )
    except msgspec.DecodeError, UnicodeDecodeError, OverflowError:
        return None
    is_consistent = (
        len(decoded.item_ids) == len(events)
        and len(decoded.names) == headers["name_count"].sum()
        and len(decoded.visitor_ids) == np.count_nonzero(headers["visitor_bytes"])
        and len(decoded.details) == np.count_nonzero(decoded.events["detail_bytes"])
        and len(impression_values) == 2 * headers["impression_count"].sum()
    )
    return decoded if is_consistent else None


def split_records(
    data: UInt8Array, ends: Int64Array
) -> tuple[RecordArray, RecordArray, list[UInt8Array]] | None:
    """Return the headers, events and text sections of the records that `ends` delimits in `data`.

    Return `None` if one is damaged. The text is not checked to be JSON.
    """
    headers = np.zeros(len(ends), RECORD_HEADER)
    events = np.empty(len(data) // EVENT_BYTES, SESSION_EVENT)
    texts = np.empty((_SECTION_COUNT, len(data)), np.uint8)
    text_sizes = np.zeros(_SECTION_COUNT, np.int64)
    event_count = _read_records(data, ends, headers, events, texts, text_sizes)
    # Text starts with a printable character, and is not a later format.
    if VERSION < (max_version := headers["version"].max(initial=0)) < ord(" "):
        raise InputError(
            f"a session record has format {max_version}, and this release reads up to {VERSION};"
            " upgrade yoda-stream"
        )
    if event_count == _DAMAGED:
        return None
    sections = [text[:size] for text, size in zip(texts, text_sizes, strict=True)]
    return headers, events[:event_count], sections


@inline
def _read_section(
    data: UInt8Array,
    offset: int,
    size: int,
    section: int,
    texts: UInt8Array,
    text_sizes: Int64Array,
) -> int:
    """Append `size` bytes of `data` at `offset` to `section` of `texts`.

    Return the number of lines, or `_DAMAGED` if the last is incomplete.
    """
    copy_bytes(texts, section * texts.shape[1] + text_sizes[section], data, offset, size)
    text_sizes[section] += size
    line_count = 0
    for byte_offset in range(offset, offset + size):
        line_count += data[byte_offset] == NEWLINE
    return _DAMAGED if size and data[offset + size - 1] != NEWLINE else line_count


@lean_kernel
def _read_text(
    data: UInt8Array,
    offset: int,
    stop: int,
    header: Any,
    events: RecordArray,
    texts: UInt8Array,
    text_sizes: Int64Array,
) -> bool:
    """Read `data[offset:stop]`, which follows a record's `events`; return whether it is valid."""
    names_bytes = to_int64(header.names_bytes)
    visitor_bytes = to_int64(header.visitor_bytes)
    impressions_bytes = to_int64(header.impressions_bytes)
    header.blocks_offset = offset + names_bytes
    details_start = header.blocks_offset + visitor_bytes
    impressions_start = details_start
    for index in range(len(events)):
        impressions_start += to_int64(events[index].detail_bytes)
    items_start = impressions_start + impressions_bytes + to_int64(header.attachment_bytes)
    if items_start > stop:
        return False
    header.name_count = _read_section(data, offset, names_bytes, NAMES, texts, text_sizes)
    item_count = _read_section(data, items_start, stop - items_start, ITEM_IDS, texts, text_sizes)
    visitor_count = _read_section(
        data, header.blocks_offset, visitor_bytes, VISITOR_IDS, texts, text_sizes
    )
    is_valid: bool = header.name_count > 0 and item_count == len(events)
    is_valid &= visitor_count == min(visitor_bytes, 1)
    for index in range(len(events)):
        size = to_int64(events[index].detail_bytes)
        if size:
            is_valid &= _read_section(data, details_start, size, _DETAILS, texts, text_sizes) == 1
            details_start += size
    line_count = _read_section(
        data, impressions_start, impressions_bytes, _IMPRESSIONS, texts, text_sizes
    )
    header.impression_count = line_count // 2
    return is_valid and line_count % 2 == 0 and len(events) + line_count > 0


@lean_kernel
def _read_records(
    data: UInt8Array,
    ends: Int64Array,
    headers: RecordArray,
    events: RecordArray,
    texts: UInt8Array,
    text_sizes: Int64Array,
) -> int:
    """Return the used length of `events`, or `_DAMAGED`.

    `headers` is zeroed. `texts` (uint8[_SECTION_COUNT, len(data)]) receives `text_sizes` bytes.
    """
    offset = 0
    total_events = 0
    for index in range(len(ends)):
        header = headers[index]
        stop = ends[index]
        if offset == stop:
            return _DAMAGED
        header_bytes, event_bytes = get_field_sizes(to_int64(data[offset]))
        copy_bytes(
            headers, index * headers.itemsize, data, offset, min(header_bytes, stop - offset)
        )
        offset += header_bytes
        event_count = to_int64(header.event_count)
        if not BASE_VERSION <= header.version <= VERSION or header.visit >= MAX_VISITS:
            return _DAMAGED
        if event_count > MAX_SESSION_EVENTS or offset + event_count * event_bytes >= stop:
            return _DAMAGED
        if not event_count and (header.visit or header.has_skew):
            return _DAMAGED
        header.last_ts = header.first_ts
        record_events = events[total_events : total_events + event_count]
        for _ in range(event_count):
            event = events[total_events]
            event.skew = NO_SKEW
            event.detail_bytes = 0
            copy_bytes(events, total_events * UNIT_BYTES, data, offset, event_bytes)
            if event.kind > PURCHASE:
                return _DAMAGED
            header.last_ts = event.ts
            total_events += 1
            offset += event_bytes
        if not _read_text(data, offset, stop, header, record_events, texts, text_sizes):
            return _DAMAGED
        offset = stop
    return total_events
