"""Log compaction in memory: the latest value of each key, without a Python object for a record."""

import secrets
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

from yoda_stream.kernels.array_types import Int64Array, RecordArray, UInt8Array
from yoda_stream.kernels.block_allocator import BlockAllocator, resize_block
from yoda_stream.kernels.direct_call import create_direct_call
from yoda_stream.kernels.intrinsics import copy_bytes, to_int64
from yoda_stream.kernels.jit import inline, lean_kernel
from yoda_stream.kernels.murmur3 import mix_word
from yoda_stream.kernels.packed import PackedBytes
from yoda_stream.kernels.simd import prefetch

_KEY_START, _KEY_SIZE, _VALUE_START, _VALUE_SIZE = range(4)
_UNIT_BYTES = 32
_ENTRY = np.dtype(
    [
        ("hash", "i8"),
        ("sequence", "i8"),  # of its record, from 1; 0 if the entry was never used
        ("block", "i8"),  # holds the key, then the value; 0 if the key was deleted
        ("key_bytes", "i4"),
        ("value_bytes", "i4"),
    ]
)
_CACHE_LINE_BYTES = 64
_PREFETCH_DISTANCE = 8  # In records.
_PREFETCHED_BYTES = 4 * _CACHE_LINE_BYTES
_ENTRIES_PER_KEY = 2
"""The hash table, which uses linear probing, is at most half full."""


class LatestRecords:
    """The latest value of each key of a log. Memory follows the keys, not the length of the log."""

    def __init__(self) -> None:
        self.record_count = 0
        """The number of records added."""
        self._heap = BlockAllocator(_UNIT_BYTES)
        self._entries = np.zeros(1, _ENTRY)
        self._used_count = 0
        self._seed = secrets.randbits(32)  # Visitors choose keys, and must not choose entries.

    @classmethod
    def from_pairs(cls, records: Sequence[tuple[bytes, bytes | None]]) -> Self:
        """Return the result of adding `records`, each a key and a value."""
        fields = [field or b"" for record in records for field in record]
        sizes = np.array(list(map(len, fields)), np.int64)
        spans = np.stack([sizes.cumsum() - sizes, sizes], axis=1).reshape(-1, _VALUE_SIZE + 1)
        latest = cls()
        latest.add_records(b"".join(fields), spans.T.copy())
        return latest

    def add_records(self, data: bytes, spans: Int64Array) -> None:
        """Add the records in `data`. One without a value deletes its key; without a key, nothing.

        `spans` (int64[4, record_count]) holds the starts and sizes of the keys, then the values.
        """
        record_count = spans.shape[1]
        if _ENTRIES_PER_KEY * (self._used_count + record_count) >= len(self._entries):
            self._rebuild_table(record_count)
        self._heap.reserve_blocks(record_count, len(data))
        self._used_count += _call_add_records(
            np.frombuffer(data, np.uint8),
            spans,
            np.empty(record_count, np.int64),
            self._seed,
            self.record_count,
            self._entries,
            self._heap.data,
            self._heap.allocator_state,
        )
        self.record_count += record_count

    def iterate_values(self, batch_size: int) -> Iterator[PackedBytes]:
        """Yield the values in the order of their records, `batch_size` at a time."""
        entries = self._select_live_entries()
        order = entries["sequence"].argsort()
        for start in range(0, len(order), batch_size):
            batch = entries.take(order[start : start + batch_size])
            offsets = np.zeros(len(batch) + 1, np.int64)
            batch["value_bytes"].cumsum(out=offsets[1:])
            values = PackedBytes(np.empty(offsets[-1], np.uint8), offsets)
            _copy_values(batch, self._heap.data, values)
            yield values

    def _select_live_entries(self) -> RecordArray:
        return self._entries.compress(self._entries["block"] != 0)

    def _rebuild_table(self, added_count: int) -> None:
        """Drop the deleted keys, and make room for twice the others and `added_count` more."""
        entries = self._select_live_entries()
        self._used_count = len(entries)
        min_size = _ENTRIES_PER_KEY * (2 * len(entries) + added_count)
        self._entries = np.zeros(1 << min_size.bit_length(), _ENTRY)
        _insert_entries(entries, self._entries)


@inline
def _hash_keys(
    text: UInt8Array, spans: Int64Array, seed: int, entries: RecordArray, hashes: Int64Array
) -> None:
    """Fill `hashes`, and prefetch their `entries`: a short loop overlaps the cache misses."""
    for index in range(len(hashes)):
        state = seed
        start = spans[_KEY_START, index]
        for offset in range(start, start + spans[_KEY_SIZE, index]):
            state = mix_word(state ^ text[offset])
        hashes[index] = state
        prefetch(entries, state & len(entries) - 1)


@inline
def _find_entry(entries: RecordArray, heap: UInt8Array, key: UInt8Array, key_hash: int) -> int:
    """Return the index in `entries` of `key`, or else of the unused entry that it would take."""
    index = key_hash & len(entries) - 1
    while entries[index].sequence:
        entry = entries[index]
        if entry.hash == key_hash and entry.block and entry.key_bytes == len(key):
            is_equal = True
            for offset in range(len(key)):
                is_equal &= heap[entry.block * _UNIT_BYTES + offset] == key[offset]
            if is_equal:
                break
        index = index + 1 & len(entries) - 1
    return index


@lean_kernel
def _add_records(
    text: UInt8Array,
    spans: Int64Array,
    hashes: Int64Array,
    seed: int,
    previous_count: int,
    entries: RecordArray,
    heap: UInt8Array,
    allocator_state: Int64Array,
) -> int:
    """Apply the records to `entries` and `heap`; return the number of entries newly used.

    `hashes` (int64[record_count]) is scratch.
    """
    _hash_keys(text, spans, seed, entries, hashes)
    used_count = 0
    for index in range(len(hashes)):
        upcoming = min(index + _PREFETCH_DISTANCE, len(hashes) - 1)
        upcoming_start = entries[hashes[upcoming] & len(entries) - 1].block * _UNIT_BYTES
        for offset in range(0, _PREFETCHED_BYTES, _CACHE_LINE_BYTES):
            prefetch(heap, upcoming_start + offset)
        key_bytes = spans[_KEY_SIZE, index]
        value_bytes = spans[_VALUE_SIZE, index]
        if key_bytes <= 0:
            continue
        key = text[spans[_KEY_START, index] :][:key_bytes]
        entry = entries[_find_entry(entries, heap, key, hashes[index])]
        old_bytes = to_int64(entry.key_bytes) + entry.value_bytes
        new_bytes = key_bytes + value_bytes if value_bytes > 0 else 0
        entry.block = resize_block(heap, allocator_state, entry.block, old_bytes, new_bytes)
        if not new_bytes:
            continue
        used_count += entry.sequence == 0
        entry.hash = hashes[index]
        entry.sequence = previous_count + index + 1
        entry.key_bytes = key_bytes
        entry.value_bytes = value_bytes
        start = entry.block * _UNIT_BYTES
        copy_bytes(heap, start, key, 0, key_bytes)
        copy_bytes(heap, start + key_bytes, text, spans[_VALUE_START, index], value_bytes)
    return used_count


_call_add_records = create_direct_call(_add_records)


@lean_kernel
def _insert_entries(source: RecordArray, entries: RecordArray) -> None:
    for source_index in range(len(source)):
        index = source[source_index].hash & len(entries) - 1
        while entries[index].sequence:
            index = index + 1 & len(entries) - 1
        entries[index] = source[source_index]


@lean_kernel
def _copy_values(entries: RecordArray, heap: UInt8Array, values: PackedBytes) -> None:
    for index in range(len(entries)):
        prefetch(
            heap, entries[min(index + _PREFETCH_DISTANCE, len(entries) - 1)].block * _UNIT_BYTES
        )
        entry = entries[index]
        start = entry.block * _UNIT_BYTES + entry.key_bytes
        copy_bytes(values.data, values.offsets[index], heap, start, entry.value_bytes)
