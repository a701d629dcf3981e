"""Catalog items in MessagePack, and their attributes as dictionary-encoded columns.

A kernel finds the values, so that Python decodes only the distinct ones.
"""

from collections.abc import Buffer, Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple, overload

import msgspec
import numpy as np

from yoda_stream.domain.types import Item
from yoda_stream.kernels.array_types import Array, BoolArray, Int32Array, RecordArray, UInt8Array
from yoda_stream.kernels.intrinsics import to_int64
from yoda_stream.kernels.jit import inline, lean_kernel
from yoda_stream.kernels.spans import DistinctSpans, intern_spans

# The kinds of values. A tag is an element of a list.
TEXT, NUMBER, FLAG, TAG, _LIST, _MAP, _UNSUPPORTED = range(7)

_ITEM = np.dtype([("id_start", "i8"), ("id_stop", "i8"), ("is_available", "?")], align=True)
_ENTRY = np.dtype(
    [
        *((name, "i8") for name in ("name_start", "name_stop", "start", "stop")),
        *((name, "i4") for name in ("item", "kind", "tag_index", "tag_count")),
    ]
)
_FALSE = 0xC2
_ARRAY_32 = b"\xdd"
_ENTRIES_PER_ITEM = 16

encode_row = msgspec.msgpack.Encoder().encode
decode_row = msgspec.msgpack.Decoder(Item).decode


def _tabulate_formats() -> tuple[UInt8Array, UInt8Array, UInt8Array]:
    """Return, by first byte, a value's kind, its fixed size, and the bytes of its stated size.

    The size of a list or map counts its elements.
    """
    formats = np.zeros((256, 3), np.uint8)
    formats[:] = _UNSUPPORTED, 0, 0
    formats[0x00:0x80] = formats[0xE0:] = NUMBER, 0, 0
    formats[_FALSE : _FALSE + 2] = FLAG, 0, 0
    for kind, first_byte, size_limit in (_MAP, 0x80, 16), (_LIST, 0x90, 16), (TEXT, 0xA0, 32):
        formats[first_byte : first_byte + size_limit] = [(kind, n, 0) for n in range(size_limit)]
    formats[0xCA:0xD4] = [(NUMBER, size, 0) for size in (4, 8, 1, 2, 4, 8, 1, 2, 4, 8)]
    formats[0xD9:0xDC] = [(TEXT, 0, width) for width in (1, 2, 4)]
    formats[0xDC:0xE0] = [(kind, 0, width) for kind in (_LIST, _MAP) for width in (2, 4)]
    kinds, sizes, widths = formats.T.copy()
    return kinds, sizes, widths


_KINDS, _FIXED_SIZES, _SIZE_WIDTHS = _tabulate_formats()


class AttributeTable(NamedTuple):
    """Attribute values as entries, by item. A list has an entry for each tag."""

    fields: list[str]
    """The attribute names."""
    values: Array
    """An object array of the distinct combinations of field, kind and value."""
    value_fields: Int32Array
    value_kinds: Int32Array
    entry_items: Int32Array
    entry_values: Int32Array
    tag_indexes: Int32Array
    """For each entry, its index in its list, or 0."""
    tag_counts: Int32Array
    """For each entry, the length of its list, or 1."""

    def find_values(self, field: str) -> BoolArray:
        """Return which of `values` belong to `field`."""
        index = self.fields.index(field) if field in self.fields else -1
        return np.equal(self.value_fields, index)


class ItemBatch(Sequence[Item]):
    """The items that `encode_row` encoded as `rows`. Each access by index decodes one."""

    def __init__(self, rows: Sequence[Buffer]) -> None:
        self.rows = rows

    @classmethod
    def from_items(cls, items: Iterable[Item | None]) -> ItemBatch:
        """Return the batch of `items`, which may be one already. `None` has no attributes."""
        if isinstance(items, ItemBatch):
            return items
        return cls([encode_row(item or Item("")) for item in items])

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Item]:
        return map(decode_row, self.rows)

    @overload
    def __getitem__(self, index: int) -> Item: ...
    @overload
    def __getitem__(self, index: slice) -> ItemBatch: ...
    def __getitem__(self, index: int | slice) -> Item | ItemBatch:
        if isinstance(index, slice):
            return ItemBatch(self.rows[index])
        return decode_row(self.rows[index])

    @property
    def is_available(self) -> BoolArray:
        """Whether each item is available."""
        _, items, _ = self._parsed_rows
        return items["is_available"].copy()

    def encode_ids(self) -> list[bytes]:
        """Return the id of each item in UTF-8."""
        data, items, _ = self._parsed_rows
        bounds = zip(items["id_start"].tolist(), items["id_stop"].tolist(), strict=True)
        return [data[start:stop] for start, stop in bounds]

    @cached_property
    def attributes(self) -> AttributeTable:
        """The attributes of all items. Raises `TypeError` if one is no `AttributeValue`."""
        encoded, _, entries = self._parsed_rows
        data = np.frombuffer(encoded, np.uint8)
        no_groups = np.zeros(len(entries), np.int64)
        fields = intern_spans(data, entries["name_start"], entries["name_stop"], no_groups)
        groups = fields.codes * _UNSUPPORTED + entries["kind"]
        values = intern_spans(data, entries["start"], entries["stop"], groups)
        return AttributeTable(
            fields=_decode_spans(fields),
            values=np.fromiter(_decode_spans(values), object, len(values.firsts)),
            value_fields=fields.codes[values.firsts],
            value_kinds=entries["kind"][values.firsts],
            entry_items=entries["item"].copy(),
            entry_values=values.codes,
            tag_indexes=entries["tag_index"].copy(),
            tag_counts=entries["tag_count"].copy(),
        )

    @cached_property
    def _parsed_rows(self) -> tuple[bytes, RecordArray, RecordArray]:
        data = b"".join(self.rows)
        items = np.empty(len(self), _ITEM)
        entries = np.empty(_ENTRIES_PER_ITEM * len(self), _ENTRY)
        while (count := _parse_rows(np.frombuffer(data, np.uint8), items, entries)) > len(entries):
            entries = np.empty(count, _ENTRY)
        if count < 0:
            item = msgspec.msgpack.decode(self.rows[-count - 1])
            raise TypeError(
                f"attribute values must be text, numbers, booleans or lists of text: {item!r:.200}"
            )
        return data, items, entries[:count]


def _decode_spans(spans: DistinctSpans) -> list[str]:
    header = _ARRAY_32 + len(spans.firsts).to_bytes(4)
    values: list[str] = msgspec.msgpack.decode(header + spans.data.tobytes())
    return values


@inline
def _read_header(data: UInt8Array, offset: int) -> tuple[int, int, int]:
    """Return the kind of the value at `offset`, the offset after its header, and its size."""
    first_byte = data[offset]
    size = to_int64(_FIXED_SIZES[first_byte])
    stop = offset + 1 + to_int64(_SIZE_WIDTHS[first_byte])
    for index in range(offset + 1, stop):
        size = size << 8 | to_int64(data[index])
    return to_int64(_KINDS[first_byte]), stop, size


@lean_kernel
def _parse_rows(data: UInt8Array, items: RecordArray, entries: RecordArray) -> int:
    """Fill `items` (_ITEM) and as many `entries` (_ENTRY) as fit; return the entry count.

    `data` has an encoded `Item` for each of `items`: a map that starts with the id, and whose only
    flag is `available` and only map is `attributes`. An unsupported value returns `-1 - item`.
    """
    count = 0
    offset = to_int64(0)
    for item in range(len(items)):
        items[item].is_available = True
        _, offset, field_count = _read_header(data, offset)
        attribute_count = 0
        for field in range(field_count):
            _, offset, size = _read_header(data, offset)
            start = offset + size
            kind, offset, size = _read_header(data, start)
            if kind == _MAP and field == field_count - 1:
                attribute_count = size
                break
            if kind > FLAG:
                return -1 - item
            if field == 0:
                items[item].id_start = offset
                items[item].id_stop = offset + size
            if data[start] == _FALSE:
                items[item].is_available = False
            offset += size
        for _ in range(attribute_count):
            name_start = offset
            name_kind, offset, size = _read_header(data, offset)
            if name_kind != TEXT:
                return -1 - item
            name_stop = offset + size
            outer_kind, offset, size = _read_header(data, name_stop)
            is_list = outer_kind == _LIST
            tag_count = size if is_list else 1
            offset = offset if is_list else name_stop
            for tag_index in range(tag_count):
                start = offset
                kind, offset, size = _read_header(data, offset)
                if kind > (TEXT if is_list else FLAG):
                    return -1 - item
                offset += size
                if count < len(entries):
                    entry = entries[count]
                    entry.name_start = name_start
                    entry.name_stop = name_stop
                    entry.start = start
                    entry.stop = offset
                    entry.item = item
                    entry.kind = TAG if is_list else kind
                    entry.tag_index = tag_index
                    entry.tag_count = tag_count
                count += 1
    return count
