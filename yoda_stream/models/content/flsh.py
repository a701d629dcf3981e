"""Fuzzy locality-sensitive hashing (FLSH) of items by their property terms.

A term t is written in unary, as t ones, so each bit of the Hamming embedding tests whether one
property exceeds one threshold. A table hashes items by a few such bits; items that agree on them
share a bucket.
"""

from typing import NamedTuple

import numpy as np

from yoda_stream.kernels.array_types import Int8Array, Int32Array, Int64Array
from yoda_stream.kernels.jit import inline, lean_kernel
from yoda_stream.kernels.simd import prefetch
from yoda_stream.kernels.sparse_lists import SparseAccumulator, get_slot, group_by

NO_BUCKET = -1

# The last axis of `HashTables.bits`.
_PROPERTY = 0
_THRESHOLD = 1
_PROBED_MARGINS = 3  # A bit is flipped only if its term is fewer steps than this from changing it.


class HashTables(NamedTuple):
    """An FLSH index. Bucket b, numbered across all tables, is `members[ptr[b]:ptr[b + 1]]`."""

    bits: Int32Array  # [table count, bit count, 2]: a property, and the term that it must exceed
    ptr: Int64Array  # [table count * 2 ** bit count + 1]
    members: Int32Array  # [table count * item count]; each bucket is in insertion order


def sample_bits(
    table_count: int, bit_count: int, property_count: int, terms: range, seed: int
) -> Int32Array:
    """Return `HashTables.bits` for `table_count` tables of `bit_count` bits, sampled with `seed`.

    Thresholds come from `terms`. A table repeats a property only if `property_count` forces it.
    """
    rng = np.random.default_rng(seed)
    properties = [np.resize(rng.permutation(property_count), bit_count) for _ in range(table_count)]
    thresholds = rng.integers(terms.start, terms.stop, (table_count, bit_count))
    return np.stack([properties, thresholds], axis=2).astype(np.int32)


@inline
def compute_bucket(bits: Int32Array, table: int, terms: Int8Array) -> int:
    """Return the bucket of `terms` [property count] in table `table` of `bits`."""
    bucket = table
    for bit in range(bits.shape[1]):
        term = terms[np.uint32(bits[table, bit, _PROPERTY])]
        bucket = 2 * bucket + (term > bits[table, bit, _THRESHOLD])
    return bucket


def index_items(bits: Int32Array, properties: Int8Array, items: Int32Array) -> HashTables:
    """Hash the rows `items` of `properties` [item count, property count] by `bits`."""
    buckets = np.empty((len(bits), len(items)), np.int32)
    _hash_items(bits, properties, items, buckets)
    bucket_count = 1 << bits.shape[1]
    ptr = np.zeros(len(bits) * bucket_count + 1, np.int64)
    for table, keys in enumerate(buckets):  # Its members overwrite each table's keys.
        first_bucket = table * bucket_count
        table_ptr, entries = group_by(keys - np.int32(first_bucket), bucket_count)
        ptr[first_bucket : first_bucket + len(table_ptr)] = table * len(items) + table_ptr
        keys[:] = items[entries]
    return HashTables(bits, ptr, buckets.reshape(-1))


@lean_kernel
def _hash_items(
    bits: Int32Array, properties: Int8Array, items: Int32Array, buckets: Int32Array
) -> None:
    for index, item in enumerate(items):
        for table in range(len(bits)):
            buckets[table, index] = compute_bucket(bits, table, properties[item])


@inline
def estimate_identical_count(tables: HashTables, terms: Int8Array) -> int:
    """Estimate how many items of `tables` have exactly `terms`, as their smallest bucket's size."""
    min_size = len(tables.members)
    for table in range(len(tables.bits)):
        bucket = compute_bucket(tables.bits, table, terms)
        min_size = min(min_size, tables.ptr[bucket + 1] - tables.ptr[bucket])
    return min_size


@inline
def _read_bucket(
    tables: HashTables,
    bucket: int,
    depth: int,
    accumulator: SparseAccumulator,
    slot_count: int,
    max_slot_count: int,
) -> int:
    start = tables.ptr[bucket]
    for entry in range(start, min(tables.ptr[bucket + 1], start + depth)):
        _, slot_count = get_slot(accumulator, slot_count, tables.members[entry])
        if slot_count == max_slot_count:
            break
    return slot_count


@lean_kernel
def probe_buckets(
    tables: HashTables,
    terms: Int8Array,
    min_count: int,
    depth: int,
    buckets: Int32Array,
    accumulator: SparseAccumulator,
    slot_count: int,
) -> int:
    """Add items of `tables` to `accumulator`, and return the new `slot_count`.

    Args:
        tables: the index.
        terms: [property count]. Its bucket in each table is read.
        min_count: until the accumulator has this many items, the buckets that differ in one bit
            are read too, by ascending distance of the term from that bit's threshold.
        depth: the most items to read of one bucket.
        buckets: [table count], the buckets that the previous call read and that are skipped, or
            NO_BUCKET. It receives those of `terms`.
        accumulator: with room for `depth` more items from each table.
        slot_count: that of `accumulator`.
    """
    if len(tables.members) == 0:
        return slot_count
    bits = tables.bits
    table_count, bit_count = bits.shape[:2]
    new_tables = 0  # A bit for each table. The separate loops let cache misses overlap.
    for table in range(table_count):
        bucket = compute_bucket(bits, table, terms)
        prefetch(tables.ptr, bucket)
        new_tables |= (bucket != buckets[table]) << table
        buckets[table] = bucket
    for table in range(table_count):
        prefetch(tables.members, tables.ptr[buckets[table]])
    for table in range(table_count):
        if new_tables >> table & 1:
            slot_count = _read_bucket(
                tables, buckets[table], depth, accumulator, slot_count, slot_count + depth
            )
    max_count = 1 + min_count
    if slot_count >= max_count:
        return slot_count
    for margin in range(_PROBED_MARGINS):
        for table in range(table_count):
            for bit in range(bit_count):
                distance = terms[bits[table, bit, _PROPERTY]] - bits[table, bit, _THRESHOLD]
                if max(distance - 1, -distance) != margin:
                    continue
                bucket = buckets[table] ^ (1 << (bit_count - 1 - bit))
                slot_count = _read_bucket(tables, bucket, depth, accumulator, slot_count, max_count)
                if slot_count == max_count:
                    return slot_count
    return slot_count
