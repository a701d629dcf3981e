"""The JSON that messages of the output topic and answers to requests have in common."""

import functools
from typing import NamedTuple

import msgspec
import numpy as np

from yoda_stream.domain.list_ids import format_list_prefix
from yoda_stream.engine.catalog.item_table import TEXT_UNIT
from yoda_stream.engine.catalog.view import CatalogView
from yoda_stream.engine.selection import ListBatch
from yoda_stream.kernels.array_types import RecordArray, UInt8Array
from yoda_stream.kernels.intrinsics import copy_bytes, to_int64
from yoda_stream.kernels.jit import inline
from yoda_stream.kernels.simd import prefetch
from yoda_stream.models.scorer import SOURCES, Candidates

SCHEMA_VERSION = 1
MESSAGE_OVERHEAD_BYTES = 360  # An upper bound on a message's punctuation, numbers and clusters.
_ITEM_OVERHEAD_BYTES = 64
_FRACTION_BYTES = len("0.0000")
_FRACTION_SCALE = 10_000
_ZERO, _COMMA, _POINT, _MINUS, _OBJECT_END, _ARRAY_END = b"0,.-}]"


def encode_text(text: str) -> UInt8Array:
    """Return `text` in UTF-8, as a read-only array."""
    return np.frombuffer(text.encode(), np.uint8)


SESSION_TEXT = encode_text(f'{{"schema":{SCHEMA_VERSION},"session_id":')
_TS = encode_text(',"ts":')
_TRIGGER = encode_text(',"trigger":')
_CLUSTER = encode_text('{"id":')
_SIMILARITY = encode_text(',"similarity":')
_ITEMS = encode_text('],"items":[')
_ITEM = encode_text('{"item_id":')
_SCORE = encode_text(',"score":')
_NULL = encode_text("null")
_SOURCE_WIDTH = 32
_SOURCES = encode_text("".join(f',"source":"{name}"'.ljust(_SOURCE_WIDTH) for name in SOURCES))
_SOURCE_BYTES = np.array([len(f',"source":"{name}"') for name in SOURCES])


class ListLabel(NamedTuple):
    """The placement of a list and, within an experiment, its name and the arm's."""

    placement: str
    experiment: str | None = None
    arm: str | None = None


@functools.lru_cache(maxsize=1024)
def encode_label(label: ListLabel, model_version: str) -> tuple[UInt8Array, UInt8Array]:
    """Return the text of a message before the token of its list id, and from there to a cluster."""
    fields: dict[str, object] = {"model": model_version}
    if label.experiment:
        fields = {"experiment": {"name": label.experiment, "arm": label.arm}, **fields}
    members = msgspec.json.encode(fields).decode()[1:-1]
    prefix = format_list_prefix(*label)
    return encode_text(f',"list_id":"{prefix}'), encode_text(f'",{members},"clusters":[')


class ItemText(NamedTuple):
    """The ids and included fields of the items, as JSON."""

    table: RecordArray  # ITEM[code]
    ids: UInt8Array
    field_spans: RecordArray
    fields: UInt8Array
    max_item_bytes: int
    """An upper bound on the size of one item of a list."""


class ItemTextCache:
    """Keeps an `ItemText` while it is valid: a direct call skips a tuple that it has seen."""

    def __init__(self) -> None:
        self._products: object = None
        self._item_text: ItemText

    def get_item_text(self, view: CatalogView) -> ItemText:
        """Return that of `view`, which has no pending change."""
        if view.products is not self._products:  # Every change rebinds it.
            self._products = view.products
            items = view.items
            fields = view.included_fields
            max_bytes = _ITEM_OVERHEAD_BYTES + items.max_text_bytes + fields.max_fragment_bytes
            self._item_text = ItemText(
                items.table, items.text.data, fields.spans.array, fields.text.data, max_bytes
            )
        return self._item_text


# Each writer stores a value at `offset` of `out`, and returns the offset after it.


@inline
def write_text(out: UInt8Array, offset: int, text: UInt8Array) -> int:
    copy_bytes(out, offset, text, 0, len(text))
    return offset + len(text)


@inline
def write_byte(out: UInt8Array, offset: int, byte: int) -> int:
    out[offset] = byte
    return offset + 1


@inline
def write_integer(out: UInt8Array, offset: int, value: int) -> int:
    if value < 0:
        out[offset] = _MINUS
        offset += 1
    remainder = np.uint64(abs(value))
    base = np.uint64(10)
    stop = offset + 1
    leading_digits = remainder // base
    while leading_digits:
        leading_digits //= base
        stop += 1
    for index in range(stop - 1, offset - 1, -1):
        out[index] = _ZERO + remainder % base
        remainder //= base
    return stop


@inline
def _write_fraction(out: UInt8Array, offset: int, fraction: float) -> int:
    """Write `fraction`, clipped to 0-1, with four decimals."""
    remainder = np.uint32(min(fraction, 1) * _FRACTION_SCALE + 0.5 if fraction > 0 else 0)
    base = np.uint32(10)
    for index in range(_FRACTION_BYTES - 1, 1, -1):
        out[offset + index] = _ZERO + remainder % base
        remainder //= base
    out[offset] = _ZERO + remainder
    out[offset + 1] = _POINT
    return offset + _FRACTION_BYTES


@inline
def _write_item_id(out: UInt8Array, offset: int, items: ItemText, code: int) -> int:
    size: int = items.table[code].text_bytes - 1  # Without the newline.
    copy_bytes(out, offset, items.ids, items.table[code].text_block * TEXT_UNIT, size)
    return offset + size


@inline
def write_trigger(
    out: UInt8Array, offset: int, items: ItemText, has_ts: bool, ts: int, trigger: int
) -> int:
    """Write `ts`, or null unless `has_ts`; then the id in `items` of the code `trigger`, if any."""
    offset = write_text(out, offset, _TS)
    offset = write_integer(out, offset, ts) if has_ts else write_text(out, offset, _NULL)
    offset = write_text(out, offset, _TRIGGER)
    if not trigger:
        return write_text(out, offset, _NULL)
    return _write_item_id(out, offset, items, trigger)


@inline
def prefetch_item_ids(items: ItemText, lists: ListBatch, list_count: int) -> None:
    """Prefetch the ids in `items` of the first `list_count` of `lists`, to overlap cache misses."""
    for query in range(list_count):
        for rank in range(lists.counts[query]):
            code = lists.entries[query, rank].code
            prefetch(items.ids, items.table[code].text_block * TEXT_UNIT)


@inline
def write_list_content(
    out: UInt8Array,
    offset: int,
    items: ItemText,
    candidates: Candidates,
    lists: ListBatch,
    query: int,
) -> int:
    """Write the clusters in `candidates`, then the `items` in `lists`, of row `query`."""
    for rank in range(candidates.clusters.shape[1]):
        if candidates.clusters[query, rank] < 0:
            break
        if rank:
            offset = write_byte(out, offset, _COMMA)
        offset = write_text(out, offset, _CLUSTER)
        offset = write_integer(out, offset, to_int64(candidates.clusters[query, rank]))
        offset = write_text(out, offset, _SIMILARITY)
        offset = _write_fraction(out, offset, candidates.similarities[query, rank])
        offset = write_byte(out, offset, _OBJECT_END)

    offset = write_text(out, offset, _ITEMS)
    for rank in range(lists.counts[query]):
        entry = lists.entries[query, rank]
        if rank:
            offset = write_byte(out, offset, _COMMA)
        offset = write_text(out, offset, _ITEM)
        offset = _write_item_id(out, offset, items, to_int64(entry.code))
        offset = write_text(out, offset, _SCORE)
        offset = _write_fraction(out, offset, entry.score)
        # A copy of constant size is faster; the next write overwrites the padding.
        copy_bytes(out, offset, _SOURCES, entry.source * _SOURCE_WIDTH, _SOURCE_WIDTH)
        offset += _SOURCE_BYTES[entry.source]
        if len(items.field_spans):
            span = items.field_spans[entry.code]
            copy_bytes(out, offset, items.fields, span.block * TEXT_UNIT, span.byte_count)
            offset += span.byte_count
        offset = write_byte(out, offset, _OBJECT_END)
    return write_byte(out, offset, _ARRAY_END)
