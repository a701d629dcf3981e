"""The catalogue fields that a message carries beside each item, already serialized."""

from collections.abc import Sequence

import msgspec
import numpy as np

from yoda_stream.domain.types import Item
from yoda_stream.engine.catalog.item_table import TEXT_UNIT
from yoda_stream.kernels.array_types import Array, Int64Array, RecordArray, UInt8Array
from yoda_stream.kernels.block_allocator import BlockAllocator, resize_block
from yoda_stream.kernels.growable_array import GrowableArray
from yoda_stream.kernels.intrinsics import copy_bytes
from yoda_stream.kernels.jit import lean_kernel

MAX_FIELDS_BYTES = 4096
"""For one item. A field that does not fit is omitted, so the longest list fits a Kafka record."""
_SPAN = np.dtype([("block", "i4"), ("byte_count", "i4")])


class IncludedFields:
    """Stores a JSON fragment of the fields `field_names` for each item code."""

    def __init__(self, field_names: Sequence[str]) -> None:
        self.spans = GrowableArray(np.zeros(0, _SPAN))
        """The location in `text` of each code's fragment; empty if no field is included."""
        self.text = BlockAllocator(TEXT_UNIT)
        self.max_fragment_bytes = 0
        self._prefixes = {name: b",%b:" % msgspec.json.encode(name) for name in field_names}

    def update_items(self, code_count: int, codes: Int64Array, rows: Sequence[Item | None]) -> None:
        """Serialize `rows` as the fragments of `codes`, which are all below `code_count`."""
        if not self._prefixes:
            return
        self.spans.reserve_rows(code_count)
        fragments = [self._encode_fields(row) if row else b"" for row in rows]
        text = np.frombuffer(b"".join(fragments), np.uint8)
        sizes = np.array([len(fragment) for fragment in fragments], np.int64)
        self.max_fragment_bytes = max(self.max_fragment_bytes, int(sizes.max(initial=0)))
        self.text.reserve_blocks(len(codes), len(text))
        _store_fragments(
            self.spans.array, self.text.data, self.text.allocator_state, codes, text, sizes
        )

    def _encode_fields(self, row: Item) -> bytes:
        fragment = b""
        for name, prefix in self._prefixes.items():
            value = row.group_id if name == "group_id" else row.attributes.get(name)
            if value is not None:
                field = prefix + msgspec.json.encode(value)
                if len(fragment) + len(field) <= MAX_FIELDS_BYTES:
                    fragment += field
        return fragment


@lean_kernel
def _store_fragments(
    spans: RecordArray,
    data: UInt8Array,
    allocator_state: Array,
    codes: Int64Array,
    text: UInt8Array,
    sizes: Int64Array,
) -> None:
    offset = 0
    for index in range(len(codes)):
        span = spans[codes[index]]
        size = sizes[index]
        span.block = resize_block(data, allocator_state, span.block, span.byte_count, size)
        span.byte_count = size
        copy_bytes(data, span.block * TEXT_UNIT, text, offset, size)
        offset += size
