"""The memory layout of profiles: a chained hash table whose nodes are blocks of one heap.

A node holds the next node (uint32), the size of its run (uint16), the profile's key and its run of
entries. Nodes are addressed by unit, and 0 is no node. Each partition has its own range of buckets,
of which it uses about one for each profile: linear hashing adds them one by one, without a pause.
Unlike `BlockAllocator`, which rounds to a power of two, the heap wastes at most an eighth.
"""

from typing import NamedTuple

import numpy as np

from yoda_stream.engine.profiles.entries import MAX_RUN_BYTES
from yoda_stream.kernels.array_types import Array, RecordArray, UInt8Array
from yoda_stream.kernels.intrinsics import copy_bytes, to_int64
from yoda_stream.kernels.jit import inline
from yoda_stream.kernels.json_lines import compare_lines, find_line_end, hash_line
from yoda_stream.kernels.murmur2 import compute_partition
from yoda_stream.kernels.packed import read_integer, write_integer
from yoda_stream.limits import MAX_ID_LENGTH

UNIT_BYTES = 8
_LINK_BYTES = 4
_SIZE_BYTES = 2
KEY_OFFSET = _LINK_BYTES + _SIZE_BYTES
_SIZE_CLASSES_PER_DOUBLING = 8
_LINE_SUFFIX_BYTES = len('"\n')
MAX_KEY_BYTES = len('v""\n') + len(r"\u0000") * MAX_ID_LENGTH
MAX_NODE_BYTES = 2 * (KEY_OFFSET + MAX_KEY_BYTES + MAX_RUN_BYTES)
"""An upper bound on a block, with its rounding."""

_PARAMETERS = ("seed", "partition_count", "buckets_per_partition", "retention_ms", "max_count")
TOTALS = np.dtype(
    [(name, "i8") for name in (*_PARAMETERS, "profile_count", "used_units", "eviction_bucket")]
)

PARTITION = np.dtype([("profile_count", "i8"), ("last_bucket", "i8"), ("hash_mask", "i8")])
"""`last_bucket` is relative to its range; `hash_mask` is the least 2^k - 1 that is no smaller."""


class ProfileTable(NamedTuple):
    """All the state of a `ProfileStore`, as kernels take it."""

    totals: RecordArray  # TOTALS[1]
    partitions: RecordArray  # PARTITION[partition_count]
    buckets: Array  # uint32[partition_count * buckets_per_partition]: each chain's first node
    data: UInt8Array  # the heap
    free_blocks: Array  # uint32[MAX_NODE_BYTES // UNIT_BYTES]: the first of each size in units
    scratch: UInt8Array  # [MAX_RUN_BYTES]


@inline
def compute_id_partition(text: UInt8Array, offset: int, partition_count: int) -> int:
    """Return the partition, among `partition_count`, of the id line at `offset` of `text`.

    It is that of a session with the same id, unless the JSON has an escape.
    """
    stop = max(find_line_end(text, offset) - _LINE_SUFFIX_BYTES, offset + 1)
    return compute_partition(text, offset + 1, stop, partition_count)


@inline
def compute_bucket(table: ProfileTable, text: UInt8Array, offset: int) -> int:
    """Return the bucket in `table` of the id line at `offset` of `text`."""
    totals = table.totals[0]
    partition = compute_id_partition(text, offset, totals.partition_count)
    state = table.partitions[partition]
    index = hash_line(text, offset, totals.seed) & state.hash_mask
    if index > state.last_bucket:
        index &= state.hash_mask >> 1
    return int(partition * totals.buckets_per_partition + index)


@inline
def get_next_node(table: ProfileTable, node: int) -> int:
    """Return the node after `node` in its chain or free list in `table`."""
    return read_integer(table.data, node * UNIT_BYTES, _LINK_BYTES)


@inline
def find_node(table: ProfileTable, bucket: int, kind: int, text: UInt8Array, offset: int) -> int:
    """Return the node in `bucket` of `table` of `kind` and the id at `offset` of `text`, or 0."""
    node: int = to_int64(table.buckets[bucket])
    while node:
        key = node * UNIT_BYTES + KEY_OFFSET
        if table.data[key] == kind and compare_lines(text, offset, table.data, key + 1) == 0:
            break
        node = get_next_node(table, node)
    return node


@inline
def locate_key(table: ProfileTable, node: int) -> slice:
    """Return the span in `table.data` of the profile key of `node`."""
    start = node * UNIT_BYTES + KEY_OFFSET
    return slice(start, find_line_end(table.data, start))


@inline
def locate_run(table: ProfileTable, node: int) -> slice:
    """Return the span in `table.data` of the entries of `node`; empty for node 0."""
    start = find_line_end(table.data, node * UNIT_BYTES + KEY_OFFSET) if node else 0
    size = read_integer(table.data, node * UNIT_BYTES + _LINK_BYTES, _SIZE_BYTES)
    return slice(start, start + size)


@inline
def _count_block_units(content_bytes: int) -> int:
    """Return the size class, in units, of a node whose key and run have `content_bytes`."""
    units = -(-(KEY_OFFSET + content_bytes) // UNIT_BYTES)
    step = 1
    while units > 2 * _SIZE_CLASSES_PER_DOUBLING * step:
        step *= 2
    return -(-units // step) * step


@inline
def remove_node(table: ProfileTable, bucket: int, node: int) -> None:
    """Unlink `node` from `bucket` of `table`, and free its block."""
    next_node = get_next_node(table, node)
    previous = to_int64(table.buckets[bucket])
    if previous == node:
        table.buckets[bucket] = next_node
    else:
        while get_next_node(table, previous) != node:
            previous = get_next_node(table, previous)
        write_integer(table.data, previous * UNIT_BYTES, _LINK_BYTES, next_node)
    units = _count_block_units(locate_run(table, node).stop - locate_key(table, node).start)
    write_integer(table.data, node * UNIT_BYTES, _LINK_BYTES, to_int64(table.free_blocks[units]))
    table.free_blocks[units] = node
    totals = table.totals[0]
    totals.profile_count -= 1
    table.partitions[bucket // totals.buckets_per_partition].profile_count -= 1


@inline
def replace_run(table: ProfileTable, bucket: int, node: int, key: UInt8Array, size: int) -> None:
    """Make the first `size` bytes of `table.scratch` the run of the profile `key` in `bucket`.

    `node` is its current node, or 0. An empty run removes the profile.
    """
    totals = table.totals[0]
    if node:
        remove_node(table, bucket, node)  # This overwrites only its link, so `key` may view it.
    if not size:
        return
    units = _count_block_units(len(key) + size)
    node = to_int64(table.free_blocks[units])
    if node:
        table.free_blocks[units] = get_next_node(table, node)
    else:
        node = totals.used_units
        totals.used_units += units
    start = node * UNIT_BYTES
    write_integer(table.data, start + _LINK_BYTES, _SIZE_BYTES, size)
    copy_bytes(table.data, start + KEY_OFFSET, key, 0, len(key))
    copy_bytes(table.data, start + KEY_OFFSET + len(key), table.scratch, 0, size)
    _link_node(table, bucket, node)
    totals.profile_count += 1
    table.partitions[bucket // totals.buckets_per_partition].profile_count += 1


@inline
def _link_node(table: ProfileTable, bucket: int, node: int) -> None:
    write_integer(table.data, node * UNIT_BYTES, _LINK_BYTES, to_int64(table.buckets[bucket]))
    table.buckets[bucket] = node


@inline
def grow_partition(table: ProfileTable, partition: int) -> None:
    """Split one bucket of `partition` in `table`, if it has more profiles than buckets."""
    state = table.partitions[partition]
    max_count = table.totals[0].buckets_per_partition
    if state.last_bucket + 1 >= min(state.profile_count, max_count):
        return
    state.last_bucket += 1
    if state.last_bucket > state.hash_mask:
        state.hash_mask = 2 * state.hash_mask + 1
    source = partition * max_count + (state.last_bucket & state.hash_mask >> 1)
    node = to_int64(table.buckets[source])
    table.buckets[source] = 0
    while node:
        next_node = get_next_node(table, node)
        id_offset = node * UNIT_BYTES + KEY_OFFSET + 1
        _link_node(table, compute_bucket(table, table.data, id_offset), node)
        node = next_node


@inline
def get_next_bucket(table: ProfileTable, bucket: int) -> int:
    """Return the bucket in use after `bucket` in `table`; after the last, that is 0."""
    totals = table.totals[0]
    partition = bucket // totals.buckets_per_partition
    if bucket % totals.buckets_per_partition < table.partitions[partition].last_bucket:
        return bucket + 1
    return int((partition + 1) % totals.partition_count * totals.buckets_per_partition)
