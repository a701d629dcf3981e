"""Session records as columns for training, with no Python object for a session or an event."""

import logging
from typing import NamedTuple

import numpy as np
import polars as pl

from yoda_stream.engine.sessions import record_decoder
from yoda_stream.engine.sessions.frames import build_session_frame
from yoda_stream.engine.sessions.record_format import (
    BASE_VERSION,
    ORIGIN_SEPARATOR,
    RECORD_HEADER,
    VERSION,
    get_field_sizes,
)
from yoda_stream.kernels.array_types import Int64Array, RecordArray, UInt8Array
from yoda_stream.kernels.intrinsics import copy_bytes, to_int64
from yoda_stream.kernels.jit import inline, lean_kernel
from yoda_stream.kernels.packed import PackedBytes, read_integer

log = logging.getLogger(__name__)

RECORD_OUTLINE = np.dtype(
    [
        ("key_hash", "<i8"),
        ("first_ts", "<i8"),
        ("last_ts", "<i8"),
        ("event_count", "<i4"),  # 0 for a tombstone
        ("has_origin", "?"),  # whether the key ends in a source position, as a worker's does
    ],
    align=True,
)
_EVENT_COLUMNS = ("ts", "view_ms", "kind", "source_position", "dedup_key")
_EVENT_COUNT_OFFSET = RECORD_HEADER.fields["event_count"][1]  # type: ignore[index]
_FIRST_TS_OFFSET = RECORD_HEADER.fields["first_ts"][1]  # type: ignore[index]
_TS_BYTES = 8
_UNKNOWN_TS = 2**62
_HASH_MULTIPLIER = 0x5851F42D4C957F2D
_HASH_SHIFT = 32
_ORIGIN_SEPARATOR = ord(ORIGIN_SEPARATOR)
_MINUS, _ZERO, _NINE = b"-09"


class SessionColumns(NamedTuple):
    """The content of records, end to end."""

    sessions: pl.DataFrame
    """For each record: `session_id`, `visitor_id`, `user_id`, `event_count` and `is_imported`."""
    events: pl.DataFrame
    """For each event: `item_id`, and the stored fields of `SESSION_EVENT`."""


def outline_records(
    data: UInt8Array, key_spans: Int64Array, value_spans: Int64Array
) -> RecordArray:
    """Return a `RECORD_OUTLINE` of each record, from a few bytes of it.

    `key_spans` and `value_spans` (int64[2, n]) hold starts and sizes in `data`. A value in an
    unknown format counts as one event of the far future, so that a decoder will report it.
    """
    outlines = np.zeros(key_spans.shape[1], RECORD_OUTLINE)
    key_starts, key_sizes = np.ascontiguousarray(key_spans)
    value_starts, value_sizes = np.ascontiguousarray(value_spans)
    _write_outlines(data, key_starts, key_sizes, value_starts, value_sizes, outlines)
    return outlines


def gather_values(data: UInt8Array, value_spans: Int64Array) -> UInt8Array:
    """Return the spans `value_spans` (int64[2, n]: starts, sizes) of `data`, end to end."""
    starts, sizes = np.ascontiguousarray(value_spans)
    output = np.empty(sizes.sum(), np.uint8)
    _copy_spans(data, starts, sizes, output)
    return output


def decode_columns(values: PackedBytes, is_imported: pl.Series) -> SessionColumns:
    """Decode the records `values`, each with its entry in `is_imported`.

    A damaged one is logged and omitted; a later format raises `InputError`.
    """
    if (columns := _try_decode_columns(values, is_imported)) is not None:
        return columns
    records = values.list_values(len(is_imported))
    is_valid = [record_decoder.try_decode_records([record]) is not None for record in records]
    log.warning("left out %d damaged session records", is_valid.count(False))
    valid_records = [record for record, valid in zip(records, is_valid, strict=True) if valid]
    columns = _try_decode_columns(
        PackedBytes.from_values(valid_records), is_imported.filter(is_valid)
    )
    assert columns
    return columns


def warm_up() -> None:
    """Compile this module's kernels, or load them from the cache."""
    data = np.frombuffer(bytes(1), np.uint8)
    spans = np.zeros((2, 1), np.int64)
    outline_records(data, spans, spans)
    gather_values(data, spans)


def _try_decode_columns(values: PackedBytes, is_imported: pl.Series) -> SessionColumns | None:
    if (parts := record_decoder.split_records(values.data, values.offsets[1:])) is None:
        return None
    headers, events, sections = parts
    names = _decode_strings(sections[record_decoder.NAMES], headers["name_count"].sum())
    visitor_ids = _decode_strings(
        sections[record_decoder.VISITOR_IDS], int(np.count_nonzero(headers["visitor_bytes"]))
    )
    item_ids = _decode_strings(sections[record_decoder.ITEM_IDS], len(events))
    if names is None or visitor_ids is None or item_ids is None:
        return None
    sessions = build_session_frame(headers, names, visitor_ids).drop("user_trusted")
    return SessionColumns(
        sessions.with_columns(is_imported=is_imported),
        pl.DataFrame(
            {"item_id": item_ids, **{name: events[name].copy() for name in _EVENT_COLUMNS}}
        ),
    )


def _decode_strings(lines: UInt8Array, count: int) -> pl.Series | None:
    """Return the `count` JSON strings in `lines`, or `None` if it holds anything else."""
    try:
        strings = pl.read_lines(lines.tobytes()).to_series().str.json_decode(pl.String)
    except pl.exceptions.PolarsError:
        return None
    return strings if len(strings) == count and not strings.has_nulls() else None


@inline
def _has_origin(data: UInt8Array, start: int, stop: int) -> bool:
    offset = stop - 1
    while offset > start and (_ZERO <= data[offset] <= _NINE or data[offset] == _MINUS):
        offset -= 1
    return offset > start and data[offset] == _ORIGIN_SEPARATOR


@lean_kernel
def _write_outlines(
    data: UInt8Array,
    key_starts: Int64Array,
    key_sizes: Int64Array,
    value_starts: Int64Array,
    value_sizes: Int64Array,
    outlines: RecordArray,
) -> None:
    for index in range(len(outlines)):
        outline = outlines[index]
        key_stop = key_starts[index] + key_sizes[index]
        key_hash = key_sizes[index]
        for offset in range(key_starts[index], key_stop):
            key_hash = (key_hash ^ data[offset]) * _HASH_MULTIPLIER
            key_hash ^= key_hash >> _HASH_SHIFT
        outline.key_hash = key_hash
        if key_sizes[index] <= 0 or value_sizes[index] <= 0:
            continue
        outline.has_origin = _has_origin(data, key_starts[index], key_stop)
        start = value_starts[index]
        header_bytes, event_bytes = get_field_sizes(to_int64(data[start]))
        outline.event_count = 1
        outline.first_ts = _UNKNOWN_TS
        outline.last_ts = _UNKNOWN_TS
        if not BASE_VERSION <= data[start] <= VERSION or value_sizes[index] < header_bytes:
            continue
        event_count = to_int64(data[start + _EVENT_COUNT_OFFSET])
        if header_bytes + event_count * event_bytes <= value_sizes[index]:
            last_event = start + header_bytes + (event_count - 1) * event_bytes
            outline.event_count = event_count
            outline.first_ts = read_integer(data, start + _FIRST_TS_OFFSET, _TS_BYTES)
            outline.last_ts = read_integer(data, last_event, _TS_BYTES) if event_count else 0


@lean_kernel
def _copy_spans(
    data: UInt8Array, starts: Int64Array, sizes: Int64Array, output: UInt8Array
) -> None:
    offset = 0
    for index in range(len(starts)):
        copy_bytes(output, offset, data, starts[index], sizes[index])
        offset += sizes[index]
