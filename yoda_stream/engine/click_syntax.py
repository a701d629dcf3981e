"""The syntax of a canonical JSON click: kernels that locate and check its fields."""

from typing import Any

import numpy as np

from yoda_stream.domain.click_fields import CLICK_FIELD_NAMES, CLICK_FIELDS
from yoda_stream.domain.feature_matrix import UNKNOWN_VIEW_MS, VIEW
from yoda_stream.domain.placeholders import PLACEHOLDERS
from yoda_stream.domain.types import CLICK_TYPES, MAX_AMOUNT_DIGITS, MAX_VIEW_MS
from yoda_stream.kernels.array_types import RecordArray, UInt8Array
from yoda_stream.kernels.intrinsics import copy_bytes, to_int64
from yoda_stream.kernels.jit import inline
from yoda_stream.kernels.json_lines import NEWLINE
from yoda_stream.limits import MAX_ID_LENGTH

IMPRESSION = CLICK_TYPES.index("impression")
SPAN = np.dtype([("start", "i8"), ("length", "i8")])

# The keywords are the field names, the event types, JSON's literals and the placeholders,
# indexed in that order.
_KEYWORDS = [*(f'"{name}"' for name in (*CLICK_FIELD_NAMES, *CLICK_TYPES)), "null", "false", "true"]
_FIRST_PLACEHOLDER = len(_KEYWORDS)
_KEYWORDS += [f'"{text}"' for text in sorted(PLACEHOLDERS)]
_MAX_PLACEHOLDER_BYTES = max(map(len, _KEYWORDS[_FIRST_PLACEHOLDER:]))
_KEYWORD_TEXT = np.frombuffer("".join(_KEYWORDS).encode(), np.uint8)
_KEYWORD_OFFSETS = np.cumsum([0, *map(len, _KEYWORDS)])
_KEYWORD_COUNT = len(_KEYWORDS)
FIELD_COUNT = len(CLICK_FIELDS)
_FIRST_EVENT_TYPE = FIELD_COUNT
SESSION_ID = CLICK_FIELD_NAMES.index("session_id")
ITEM_ID = CLICK_FIELD_NAMES.index("item_id")
TS = CLICK_FIELD_NAMES.index("ts")
_TYPE = CLICK_FIELD_NAMES.index("type")
USER_ID = CLICK_FIELD_NAMES.index("user_id")
EVENT_ID = CLICK_FIELD_NAMES.index("event_id")
_VIEW_MS = CLICK_FIELD_NAMES.index("view_ms")
_CONSENT = CLICK_FIELD_NAMES.index("consent")
VISITOR_ID = CLICK_FIELD_NAMES.index("visitor_id")
PRICE = CLICK_FIELD_NAMES.index("price")
QUANTITY = CLICK_FIELD_NAMES.index("quantity")
LIST_ID = CLICK_FIELD_NAMES.index("list_id")
_USER_TRUSTED = CLICK_FIELD_NAMES.index("user_trusted")
_NULL, _FALSE, _TRUE = map(_KEYWORDS.index, ("null", "false", "true"))
_NULL_OFFSET = int(_KEYWORD_OFFSETS[_NULL])
_NULL_BYTES = len("null")
_IS_ID = np.array([field.kind == "id" for field in CLICK_FIELDS])
_IS_REQUIRED = np.array([field.is_required for field in CLICK_FIELDS])

_QUOTE, _BACKSLASH, _COLON, _COMMA, _OPEN, _CLOSE, _SPACE, _MINUS, _ZERO, _TILDE = b'"\\:,{} -0~'
_POINT, _NINE = b".9"
QUOTES_BYTES = 2
_MAX_AMOUNT_BYTES = 32
_MAX_INT64_DIGITS = 19


@inline
def write_span_line(names: UInt8Array, write_offset: int, text: UInt8Array, span: Any) -> int:
    """Write `span` of `text`, or null if it is empty, as a line of `names` at `write_offset`.

    Return the offset after it.
    """
    size: int = span.length
    if size:
        copy_bytes(names, write_offset, text, span.start, size)
    else:
        size = _NULL_BYTES
        copy_bytes(names, write_offset, _KEYWORD_TEXT, _NULL_OFFSET, size)
    names[write_offset + size] = NEWLINE
    return write_offset + size + 1


@inline
def parse_object(
    text: UInt8Array, start: int, stop: int, is_trusted: bool, row: Any, id_spans: RecordArray
) -> bool:
    """Parse `text[start:stop]` into `row` (CLICK_ROW); return whether it is a click.

    `id_spans` (SPAN[FIELD_COUNT]) receives each id, time and amount. If `is_trusted`, ids may hold
    escapes, and no limits are checked.
    """
    for field in range(FIELD_COUNT):
        id_spans[field].length = 0
    row.view_ms = UNKNOWN_VIEW_MS
    row.kind = VIEW
    row.consent = True
    row.user_trusted = True
    offset = _skip_spaces(text, start, stop)
    delimiter = to_int64(_OPEN)
    while offset < stop and text[offset] == delimiter:
        name_start = _skip_spaces(text, offset + 1, stop)
        offset = _find_token_end(text, name_start, stop, is_trusted)
        field = _match_keyword(text, name_start, offset, to_int64(0), to_int64(FIELD_COUNT))
        offset = _skip_spaces(text, offset, stop)
        if field < 0 or offset == stop or text[offset] != _COLON:
            return False
        value_start = _skip_spaces(text, offset + 1, stop)
        offset = _find_token_end(text, value_start, stop, is_trusted)
        if offset == value_start:
            return False
        if not _parse_value(text, value_start, offset, field, is_trusted, row, id_spans):
            return False
        offset = _skip_spaces(text, offset, stop)
        delimiter = to_int64(_COMMA)
    if offset >= stop or text[offset] != _CLOSE or _skip_spaces(text, offset + 1, stop) != stop:
        return False
    subject_span = id_spans[LIST_ID if row.kind == IMPRESSION else ITEM_ID]
    has_subject = subject_span.length > (0 if is_trusted else QUOTES_BYTES)
    return bool(id_spans[TS].length and id_spans[SESSION_ID].length and has_subject)


@inline
def _parse_value(
    text: UInt8Array,
    start: int,
    stop: int,
    field: int,
    is_trusted: bool,
    row: Any,
    id_spans: RecordArray,
) -> bool:
    """Store `text[start:stop]` as the value of `field`; return whether it is valid."""
    id_spans[field].start = start
    id_spans[field].length = stop - start
    if _IS_ID[field] and text[start] == _QUOTE:
        if not (is_trusted or _IS_REQUIRED[field]) and _is_placeholder(text, start, stop):
            return False
        min_length = 0 if field == ITEM_ID else 1  # An impression's item id may be empty.
        return is_trusted or min_length <= stop - start - QUOTES_BYTES <= MAX_ID_LENGTH
    if field in (PRICE, QUANTITY) and (_ZERO <= text[start] <= _NINE or text[start] == _MINUS):
        return is_trusted or _is_plain_amount(text, start, stop)
    if field in (TS, _VIEW_MS):
        is_number, number = _parse_integer(text, start, stop, is_trusted)
        if is_number and field == TS:
            row.ts = number
            return True
        if is_number:
            row.view_ms = number
            return is_trusted or number <= MAX_VIEW_MS
    keyword = _match_keyword(
        text, start, stop, to_int64(_FIRST_EVENT_TYPE), to_int64(_FIRST_PLACEHOLDER)
    )
    if field == _TYPE:
        row.kind = keyword - _FIRST_EVENT_TYPE
        return _FIRST_EVENT_TYPE <= keyword < _NULL
    if field == _CONSENT:
        row.consent = keyword == _TRUE
        return keyword in (_FALSE, _TRUE)
    if field == _USER_TRUSTED:
        row.user_trusted = keyword == _TRUE
        return keyword in (_FALSE, _TRUE)
    if field == _VIEW_MS:
        row.view_ms = UNKNOWN_VIEW_MS
    id_spans[field].length = 0
    return keyword == _NULL and field != TS and not _IS_REQUIRED[field]


@inline
def _is_placeholder(text: UInt8Array, start: int, stop: int) -> bool:
    """Return whether `text[start:stop]` is one of `PLACEHOLDERS`, in quotes."""
    if stop - start > _MAX_PLACEHOLDER_BYTES:
        return False
    first_keyword = to_int64(_FIRST_PLACEHOLDER)
    return _match_keyword(text, start, stop, first_keyword, to_int64(_KEYWORD_COUNT)) >= 0


@inline
def _is_plain_amount(text: UInt8Array, start: int, stop: int) -> bool:
    """Return whether `text[start:stop]` is digits, with an optional fraction, and in range."""
    point = stop
    for offset in range(start, stop):
        if text[offset] == _POINT and point == stop:
            point = offset
        elif not _ZERO <= text[offset] <= _NINE:
            return False
    digit_count = point - start
    has_leading_zero = text[start] == _ZERO and digit_count > 1
    # With one digit fewer than the limit, no fraction can round up to it.
    is_in_range = digit_count < MAX_AMOUNT_DIGITS and stop - start <= _MAX_AMOUNT_BYTES
    return is_in_range and point != stop - 1 and not has_leading_zero


@inline
def _skip_spaces(text: UInt8Array, offset: int, stop: int) -> int:
    # Indexes here and below are unsigned, so that numba adds no test for an index from the end.
    while offset < stop and (
        text[np.uint64(offset)] == _SPACE or text[np.uint64(offset)] == NEWLINE
    ):
        offset += 1
    return offset


@inline
def _find_token_end(text: UInt8Array, start: int, stop: int, is_trusted: bool) -> int:
    """Return the end of the string, number or literal at `start`, or `start` if it is not taken."""
    offset = start + 1
    if start < stop and text[start] == _QUOTE:
        while offset < stop:
            byte = text[np.uint64(offset)]
            if byte == _QUOTE:
                return offset + 1
            if byte == _BACKSLASH or not _SPACE <= byte <= _TILDE:
                if not is_trusted:
                    break
                if byte == _BACKSLASH:
                    offset += 1
            offset += 1
        return start
    while offset < stop:
        byte = text[np.uint64(offset)]
        if byte <= _COMMA or byte == _CLOSE:
            return offset
        offset += 1
    return start


@inline
def _match_keyword(
    text: UInt8Array, start: int, stop: int, first_keyword: int, stop_keyword: int
) -> int:
    """Return the index of `text[start:stop]` in `_KEYWORDS`, if in the given range, or -1."""
    for keyword in range(first_keyword, stop_keyword):
        offset = _KEYWORD_OFFSETS[keyword]
        size = stop - start
        if _KEYWORD_OFFSETS[keyword + 1] - offset == size:
            while size and text[np.uint64(start + size - 1)] == _KEYWORD_TEXT[offset + size - 1]:
                size -= 1
            if not size:
                return keyword
    return -1


@inline
def _parse_integer(text: UInt8Array, start: int, stop: int, is_trusted: bool) -> tuple[bool, int]:
    """Return whether `text[start:stop]` is an integer, and its value.

    Unless `is_trusted`, it must be unsigned and too short to overflow.
    """
    digits_start = start + 1 if is_trusted and text[start] == _MINUS else start
    digit_count = stop - digits_start
    is_number = 0 < digit_count <= (_MAX_INT64_DIGITS if is_trusted else _MAX_INT64_DIGITS - 1)
    is_number &= text[digits_start] != _ZERO or digit_count == 1
    number = 0
    for offset in range(digits_start, stop):
        digit = to_int64(text[np.uint64(offset)]) - _ZERO
        is_number &= 0 <= digit <= 9
        number = 10 * number + digit
    return is_number, -number if digits_start > start else number
