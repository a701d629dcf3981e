"""Kernels that change or scan a `ProfileTable`."""

from yoda_stream.engine.profiles import entries
from yoda_stream.engine.profiles.entries import ID_BYTES, USER, VISITOR, get_entry_size
from yoda_stream.engine.profiles.table import (
    MAX_KEY_BYTES,
    MAX_NODE_BYTES,
    UNIT_BYTES,
    ProfileTable,
    compute_bucket,
    compute_id_partition,
    find_node,
    get_next_bucket,
    get_next_node,
    grow_partition,
    locate_key,
    locate_run,
    remove_node,
    replace_run,
)
from yoda_stream.kernels.array_types import Int64Array, UInt8Array
from yoda_stream.kernels.intrinsics import copy_bytes, to_int64
from yoda_stream.kernels.jit import inline, lean_kernel
from yoda_stream.kernels.json_lines import NEWLINE, find_line_end
from yoda_stream.kernels.packed import PackedBytes, read_integer

APPLIED, MAY_JOIN, DAMAGED = range(3)
"""The outcomes of a record. `MAY_JOIN`: its device has both a login and an anonymous entry."""
_EVICTION_SAMPLE = 8
_LATEST_MS = 2**63 - 1


@inline
def _is_valid_key(key: UInt8Array) -> bool:
    id_stop = len(key) - ID_BYTES
    if not 1 < id_stop <= MAX_KEY_BYTES or key[id_stop - 1] != NEWLINE:
        return False
    return (key[0] == VISITOR or key[0] == USER) and find_line_end(key, 0) == id_stop


@inline
def _copy_other_entries(run: UInt8Array, entry_id: int, output: UInt8Array) -> int:
    """Copy `run` to `output` without the entry `entry_id`; return the size."""
    offset = 0
    size = 0
    while offset < len(run):
        entry_size = get_entry_size(run, offset)
        if entries.get_entry_id(run, offset) != entry_id:
            copy_bytes(output, size, run, offset, entry_size)
            size += entry_size
        offset += entry_size
    return size


@inline
def _scan_run(run: UInt8Array) -> tuple[bool, bool, int]:
    """Return whether `run` has a login and an anonymous entry, and its latest `stored_ms`."""
    has_login = False
    has_anonymous = False
    stored_ms = -_LATEST_MS
    offset = 0
    while offset < len(run):
        has_login |= entries.is_login(run, offset)
        has_anonymous |= entries.is_anonymous(run, offset)
        stored_ms = max(stored_ms, entries.get_stored_ms(run, offset))
        offset += get_entry_size(run, offset)
    return has_login, has_anonymous, stored_ms


@inline
def _evict_profile(table: ProfileTable) -> None:
    """Remove the longest inactive of the next few profiles; an exact order would cost memory."""
    totals = table.totals[0]
    oldest = (_LATEST_MS, 0, 0)
    sample_count = 0
    while sample_count < _EVICTION_SAMPLE:
        bucket = get_next_bucket(table, totals.eviction_bucket)
        totals.eviction_bucket = bucket
        node = to_int64(table.buckets[bucket])
        while node:
            _, _, stored_ms = _scan_run(table.data[locate_run(table, node)])
            if stored_ms <= oldest[0]:
                oldest = (stored_ms, bucket, node)
            sample_count += 1
            node = get_next_node(table, node)
    _, bucket, node = oldest
    remove_node(table, bucket, node)


@lean_kernel
def apply_records(
    table: ProfileTable, keys: PackedBytes, values: PackedBytes, outcomes: UInt8Array
) -> int:
    """Apply the records with `keys` and `values` to `table`; an empty value is a tombstone.

    `outcomes` (uint8[record_count]) receives `APPLIED`, `MAY_JOIN` or `DAMAGED`. Return the
    number of records whose outcome is not `APPLIED`.
    """
    totals = table.totals[0]
    for index in range(len(outcomes)):
        key = keys.data[keys.offsets[index] : keys.offsets[index + 1]]
        value = values.data[values.offsets[index] : values.offsets[index + 1]]
        outcomes[index] = DAMAGED
        if not _is_valid_key(key):
            continue
        if len(value) and not entries.is_valid_entry(value, to_int64(0), len(value)):
            continue
        outcomes[index] = APPLIED
        id_stop = len(key) - ID_BYTES
        bucket = compute_bucket(table, key, to_int64(1))
        node = find_node(table, bucket, to_int64(key[0]), key, to_int64(1))
        run = table.data[locate_run(table, node)]
        if len(value):
            entry = value[: get_entry_size(value, to_int64(0))]
            size = entries.merge_runs(run, entry, table.scratch)
            has_login, has_anonymous, _ = _scan_run(table.scratch[:size])
            if has_login and has_anonymous:
                outcomes[index] = MAY_JOIN
        else:
            size = _copy_other_entries(run, read_integer(key, id_stop, ID_BYTES), table.scratch)
        replace_run(table, bucket, node, key[:id_stop], size)
        grow_partition(table, bucket // totals.buckets_per_partition)
        if totals.profile_count > totals.max_count:
            _evict_profile(table)
    other_count = 0
    for outcome in outcomes:
        other_count += outcome != APPLIED
    return other_count


@lean_kernel
def expire_entries(table: ProfileTable, start: int, stop: int, cutoff_ms: int) -> None:
    """Remove the entries stored by `cutoff_ms` from the buckets `start` to `stop` of `table`."""
    for bucket in range(start, stop):
        node = to_int64(table.buckets[bucket])
        while node:
            next_node = get_next_node(table, node)
            run = table.data[locate_run(table, node)]
            offset = 0
            size = 0
            while offset < len(run):
                entry_size = get_entry_size(run, offset)
                if entries.get_stored_ms(run, offset) > cutoff_ms:
                    copy_bytes(table.scratch, size, run, offset, entry_size)
                    size += entry_size
                offset += entry_size
            # A shortened run moves to a smaller block. Without room, it waits for the next pass.
            has_room = table.totals[0].used_units * UNIT_BYTES + MAX_NODE_BYTES <= len(table.data)
            if size < len(run) and (has_room or not size):
                replace_run(table, bucket, node, table.data[locate_key(table, node)], size)
            node = next_node


@lean_kernel
def copy_run(table: ProfileTable, key: UInt8Array) -> int:
    """Copy the run of the profile `key` in `table` to `table.scratch`; return its size."""
    bucket = compute_bucket(table, key, to_int64(1))
    node = find_node(table, bucket, to_int64(key[0]), key, to_int64(1))
    run = table.data[locate_run(table, node)]
    copy_bytes(table.scratch, 0, run, 0, len(run))
    return len(run)


@lean_kernel
def write_person_ids(table: ProfileTable, kind: int, cutoff_ms: int, output: UInt8Array) -> int:
    """Write to `output` the id line of each profile of `kind` in `table`; return their size.

    Profiles with a login, or with no anonymous entry, or none after `cutoff_ms`, are omitted.
    """
    bucket_count = 0
    for partition in range(len(table.partitions)):
        bucket_count += table.partitions[partition].last_bucket + 1
    size = 0
    bucket = to_int64(0)
    for _index in range(bucket_count):
        node = to_int64(table.buckets[bucket])
        while node:
            key = table.data[locate_key(table, node)]
            has_login, has_anonymous, stored_ms = _scan_run(table.data[locate_run(table, node)])
            if key[0] == kind and has_anonymous and not has_login and stored_ms > cutoff_ms:
                copy_bytes(output, size, key, 1, len(key) - 1)
                size += len(key) - 1
            node = get_next_node(table, node)
        bucket = get_next_bucket(table, bucket)
    return size


@lean_kernel
def write_key_partitions(keys: PackedBytes, partition_count: int, partitions: Int64Array) -> None:
    """Fill `partitions` (int64[key_count]) with that of each of `keys`, among `partition_count`."""
    for index in range(len(partitions)):
        id_start = keys.offsets[index] + 1
        partitions[index] = compute_id_partition(keys.data, id_start, partition_count)
