"""A kernel that parses JSON clicks into a `ClickBatch`, without a Python object for each.

The fast path takes only clicks with canonical fields alone, ids of printable ASCII, and a
plausible time. `ClickDecoder` passes all other records to `EventReader`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from yoda_stream.domain.feature_matrix import VIEW
from yoda_stream.domain.types import Click
from yoda_stream.engine.click_syntax import (
    EVENT_ID,
    FIELD_COUNT,
    IMPRESSION,
    ITEM_ID,
    LIST_ID,
    PRICE,
    QUANTITY,
    QUOTES_BYTES,
    SESSION_ID,
    SPAN,
    TS,
    USER_ID,
    VISITOR_ID,
    parse_object,
    write_span_line,
)
from yoda_stream.inputs.records.times import EARLIEST_MS, MAX_AHEAD_MS
from yoda_stream.kernels.array_types import Int64Array, RecordArray, UInt8Array
from yoda_stream.kernels.direct_call import create_direct_call
from yoda_stream.kernels.intrinsics import to_int64
from yoda_stream.kernels.jit import inline, lean_kernel
from yoda_stream.kernels.json_lines import (
    NEWLINE,
    compare_lines,
    encode_lines,
    find_line_end,
    hash_line,
)
from yoda_stream.limits import MAX_MESSAGE_BYTES

CLICK_ROW = np.dtype(
    [
        ("ts", "<i8"),
        ("dedup_key", "<i8"),  # a hash of the event id, or 0
        ("view_ms", "<i8"),
        ("forward_delay_ms", "<i8"),  # from the first append to that on the target partition
        ("names_offset", "<i8"),  # of the session id in `names`; the user id or null follows
        ("item_offset", "<i8"),  # of the item id in `names`
        ("detail_offset", "<i8"),  # of its detail in `names`; the visitor id follows
        ("detail_bytes", "<i4"),  # 0 if it has none
        ("visitor_bytes", "<i4"),  # 0 if its visitor id is its session id
        ("item", "<i4"),
        ("kind", "<i2"),
        ("consent", "i1"),
        ("user_trusted", "i1"),
    ]
)
"""A click's *detail* is the line `[price,quantity,list_id]`; a view has no price or quantity.

An impression has its list id in place of the item id, and its `ts` as the detail.
"""
_ARRAY_START, _COMMA, _ARRAY_END = b"[,]"
_START, _SIZE = range(2)
_NO_TIMES = np.empty(0, np.int64)
_DEDUP_KEY_SEED = 0x1F83D9ABFB41BD6B
"""Part of the stored format of a session."""


class ClickBatch(NamedTuple):
    """Clicks as kernels take them."""

    rows: RecordArray  # CLICK_ROW[click_count]
    names: UInt8Array  # lines of JSON: each click's ids and detail, as `CLICK_ROW` locates them


class ClickParser:
    """Parses into buffers that it reuses: a result is valid until the next call."""

    def __init__(self) -> None:
        self._rows = np.empty(0, CLICK_ROW)
        self._names = np.empty(0, np.uint8)
        self._id_spans = np.empty(FIELD_COUNT, SPAN)

    def parse_records(
        self, text: UInt8Array, spans: Int64Array, appended_ms: Int64Array | None
    ) -> tuple[ClickBatch, Int64Array, int]:
        """Parse the records in `text` at `spans` (int64[2, record_count]: starts and sizes).

        `appended_ms` holds when Kafka received each. If it is `None`, they are validated clicks:
        their ids may hold escapes, and no limits are checked.

        Returns:
            The batch; the spans of the session ids in `text`; and the number of rejected records.
            The span of such a record is (0, 0), and its row is undefined.
        """
        record_count = spans.shape[1]
        if record_count > len(self._rows):
            self._rows = np.empty(record_count, CLICK_ROW)
        if len(text) > len(self._names):  # A click's lines are shorter than its JSON.
            self._names = np.empty(len(text), np.uint8)
        rows = self._rows[:record_count]
        key_spans = np.empty(spans.shape, np.int64)
        is_trusted = appended_ms is None
        times_ms = _NO_TIMES if appended_ms is None else appended_ms
        rejected_count = _call_parse_clicks(
            text, spans, times_ms, is_trusted, rows, self._names, key_spans, self._id_spans
        )
        if rejected_count and is_trusted:  # An empty session id has a start, though no size.
            raise ValueError(f"click {key_spans[_START].argmin()} has a field of the wrong type")
        return ClickBatch(rows, self._names[: len(text)]), key_spans, rejected_count

    def parse_clicks(self, clicks: Sequence[Click]) -> ClickBatch:
        """Return `clicks` as a batch."""
        text = encode_lines(clicks)
        batch, _, _ = self.parse_records(text, find_line_spans(text, len(clicks)), None)
        return batch


def find_line_spans(text: UInt8Array, line_count: int) -> Int64Array:
    """Return the starts and sizes (int64[2, line_count]) of the lines of `text`."""
    spans = np.empty((2, line_count), np.int64)
    _call_write_line_spans(text, spans)
    return spans


@lean_kernel
def _write_line_spans(text: UInt8Array, spans: Int64Array) -> None:
    start = to_int64(0)
    for index in range(spans.shape[1]):
        stop = find_line_end(text, start)
        spans[_START, index] = start
        spans[_SIZE, index] = stop - start - 1
        start = stop


@lean_kernel
def _parse_clicks(
    text: UInt8Array,
    spans: Int64Array,
    appended_ms: Int64Array,
    is_trusted: bool,
    rows: RecordArray,
    names: UInt8Array,
    key_spans: Int64Array,
    id_spans: RecordArray,
) -> int:
    """Fill `rows`, `names` and `key_spans`; return the number of rejected records.

    `id_spans` (SPAN[FIELD_COUNT]) is scratch.
    """
    rejected_count = len(rows)
    write_offset = to_int64(0)
    for index in range(len(rows)):
        row = rows[index]
        start = spans[_START, index]
        size = spans[_SIZE, index]
        key_spans[_START, index] = 0
        key_spans[_SIZE, index] = 0
        if size > MAX_MESSAGE_BYTES and not is_trusted:
            continue
        if not parse_object(text, start, start + size, is_trusted, row, id_spans):
            continue
        if not (is_trusted or EARLIEST_MS <= row.ts <= appended_ms[index] + MAX_AHEAD_MS):
            continue
        rejected_count -= 1
        key_spans[_START, index] = id_spans[SESSION_ID].start + 1
        key_spans[_SIZE, index] = id_spans[SESSION_ID].length - QUOTES_BYTES
        row.forward_delay_ms = 0
        row.names_offset = write_offset
        write_offset = write_span_line(names, write_offset, text, id_spans[SESSION_ID])
        write_offset = write_span_line(names, write_offset, text, id_spans[USER_ID])
        row.item_offset = write_offset
        is_impression = row.kind == IMPRESSION
        item_span = id_spans[LIST_ID if is_impression else ITEM_ID]
        write_offset = write_span_line(names, write_offset, text, item_span)
        row.detail_offset = write_offset
        if is_impression:
            write_offset = write_span_line(names, write_offset, text, id_spans[TS])
        else:
            write_offset = _write_detail(names, write_offset, text, row.kind, id_spans)
        row.detail_bytes = write_offset - row.detail_offset
        row.visitor_bytes = 0
        if id_spans[VISITOR_ID].length:
            visitor_end = write_span_line(names, write_offset, text, id_spans[VISITOR_ID])
            if compare_lines(names, write_offset, names, row.names_offset):
                row.visitor_bytes = visitor_end - write_offset
                write_offset = visitor_end
        row.dedup_key = 0
        if id_spans[EVENT_ID].length:
            write_span_line(names, write_offset, text, id_spans[EVENT_ID])
            row.dedup_key = hash_line(names, write_offset, to_int64(_DEDUP_KEY_SEED))
    return rejected_count


_call_write_line_spans = create_direct_call(_write_line_spans)
_call_parse_clicks = create_direct_call(_parse_clicks)


@inline
def _write_detail(
    names: UInt8Array, write_offset: int, text: UInt8Array, kind: int, id_spans: RecordArray
) -> int:
    """Write the detail of a click of `kind`, if it has one; return the offset after it."""
    if kind == VIEW:
        id_spans[PRICE].length = 0
        id_spans[QUANTITY].length = 0
    if not (id_spans[PRICE].length or id_spans[QUANTITY].length or id_spans[LIST_ID].length):
        return write_offset
    names[write_offset] = _ARRAY_START
    write_offset += 1
    for field in (PRICE, QUANTITY, LIST_ID):
        write_offset = write_span_line(names, write_offset, text, id_spans[field])
        names[write_offset - 1] = _ARRAY_END if field == LIST_ID else _COMMA
    names[write_offset] = NEWLINE
    return write_offset + 1
