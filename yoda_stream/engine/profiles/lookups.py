"""Reading a profile on behalf of a viewer: the rules on devices and users.

A *lookup* is the kind of profile to read (one byte), then the viewer's visitor id, user id and
session id, each as a line of JSON or an empty line. A *reply* is a lookup followed by a run.

A user's profile is read whole. Of a device's entries, a viewer reads:

- an anonymous one, unless the viewer has a user and the next login on the device was another's;
- one with an owner, only if that is the viewer's user. Such an entry is a session whose user id
  was not trusted. A trusted user's session leaves only a login on the device.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from yoda_stream.engine.profiles import entries
from yoda_stream.engine.profiles.entries import HEADER_BYTES, NO_USER, USER, VISITOR, encode_id
from yoda_stream.engine.profiles.table import (
    ProfileTable,
    compute_bucket,
    compute_id_partition,
    find_node,
    locate_run,
)
from yoda_stream.kernels.array_types import Int64Array, UInt8Array
from yoda_stream.kernels.intrinsics import copy_bytes, to_int64
from yoda_stream.kernels.jit import inline, lean_kernel
from yoda_stream.kernels.json_lines import NEWLINE, compare_lines, find_line_end
from yoda_stream.kernels.packed import PackedBytes

_LINE_COUNT = 3
_NO_LOGIN = -1
INVALID_LOOKUP = -1


class Person(NamedTuple):
    """Whose profiles a list reads. `user_id` is trusted."""

    visitor_id: str | None = None
    user_id: str | None = None


def build_lookups(visitor_id: str | None, user_id: str | None) -> list[bytes]:
    """Return the lookups for a viewer with `visitor_id` and the trusted `user_id`."""
    visitor = NO_USER if visitor_id is None else encode_id(visitor_id)
    user = NO_USER if user_id is None else encode_id(user_id)
    kinds = ((VISITOR, visitor_id), (USER, user_id))
    return [b"%c%s%s\n" % (kind, visitor, user) for kind, name in kinds if name is not None]


def partition_lookups(
    lookups: Sequence[bytes], partition_count: int, are_replies: bool = False
) -> Int64Array:
    """Return the partition (int64[n]) of each of `lookups`, among `partition_count`.

    It is that of the session if `are_replies`, of the profile if not, or `INVALID_LOOKUP`.
    """
    partitions = np.empty(len(lookups), np.int64)
    _write_partitions(PackedBytes.from_values(lookups), partition_count, are_replies, partitions)
    return partitions


def get_session_key(reply: bytes) -> bytes:
    """Return the session id of `reply` in UTF-8; empty if it is damaged."""
    try:
        _, _, session, _ = reply.split(b"\n", _LINE_COUNT)
        return entries.decode_id(session).encode()
    except ValueError:
        return b""


def is_valid_reply(reply: bytes) -> bool:
    """Return whether kernels can safely read `reply`."""
    return _is_valid_reply(np.frombuffer(reply, np.uint8))


def has_user(lookup: bytes) -> bool:
    """Return whether the viewer of the valid `lookup` has a user id."""
    return lookup[lookup.index(NEWLINE) + 1] != NEWLINE


@inline
def find_lookup_end(message: UInt8Array) -> int:
    """Return the size of the lookup that `message` starts with, or `INVALID_LOOKUP`."""
    line_count = 0
    if len(message) and (message[0] == VISITOR or message[0] == USER):
        for offset in range(1, len(message)):
            line_count += message[offset] == NEWLINE
            if line_count == _LINE_COUNT:
                return offset + 1
    return INVALID_LOOKUP


@lean_kernel
def _is_valid_reply(reply: UInt8Array) -> bool:
    run_start = find_lookup_end(reply)
    return run_start != INVALID_LOOKUP and entries.is_valid_run(reply, run_start, len(reply))


@inline
def find_lines(lookup: UInt8Array) -> tuple[int, int, int]:
    """Return the offsets of the visitor, user and session lines of `lookup`."""
    visitor = to_int64(1)
    user = find_line_end(lookup, visitor)
    return visitor, user, find_line_end(lookup, user)


@inline
def find_profile_id(lookup: UInt8Array, kind: int) -> int:
    """Return the offset in `lookup` of the id of the viewer's profile of `kind`."""
    visitor, user, _ = find_lines(lookup)
    return visitor if kind == VISITOR else user


@lean_kernel
def _write_partitions(
    lookups: PackedBytes, partition_count: int, are_replies: bool, partitions: Int64Array
) -> None:
    for index in range(len(partitions)):
        lookup = lookups.data[lookups.offsets[index] : lookups.offsets[index + 1]]
        size = find_lookup_end(lookup)
        partitions[index] = INVALID_LOOKUP
        if size == len(lookup) or (are_replies and size != INVALID_LOOKUP):
            _, _, session = find_lines(lookup)
            offset = session if are_replies else find_profile_id(lookup, to_int64(lookup[0]))
            partitions[index] = compute_id_partition(lookup, offset, partition_count)


@inline
def _is_readable(run: UInt8Array, offset: int, login: int, lookup: UInt8Array, user: int) -> bool:
    """Apply the module's rules to the entry at `offset`, whose next login is at `login`."""
    if not entries.is_anonymous(run, offset):
        return compare_lines(run, offset + HEADER_BYTES, lookup, user) == 0
    if login == _NO_LOGIN or lookup[user] == NEWLINE:
        return True
    return compare_lines(run, login + HEADER_BYTES, lookup, user) == 0


@lean_kernel
def write_replies(
    table: ProfileTable,
    lookups: PackedBytes,
    times_ms: Int64Array,
    hides_later_entries: bool,
    output: UInt8Array,
    ends: Int64Array,
) -> int:
    """Write to `output` a reply from `table` to each of the valid `lookups`; return their size.

    Args:
        times_ms: int64[lookup_count], the time of each lookup, from which expiry is measured.
        hides_later_entries: Whether to ignore the entries stored after that time.
        ends: int64[lookup_count], receives the offset after each reply. One with no entry is empty.
    """
    size = 0
    for index in range(len(ends)):
        lookup = lookups.data[lookups.offsets[index] : lookups.offsets[index + 1]]
        _, user, _ = find_lines(lookup)
        kind = to_int64(lookup[0])
        profile_id = find_profile_id(lookup, kind)
        bucket = compute_bucket(table, lookup, profile_id)
        node = find_node(table, bucket, kind, lookup, profile_id)
        run = table.data[locate_run(table, node)]
        run_start = size + len(lookup)
        run_stop = run_start
        login = to_int64(_NO_LOGIN)
        offset = 0
        while offset < len(run):
            entry_size = entries.get_entry_size(run, offset)
            age_ms = times_ms[index] - entries.get_stored_ms(run, offset)
            if hides_later_entries and age_ms < 0:
                pass
            elif entries.is_login(run, offset):
                login = offset
            elif age_ms < table.totals[0].retention_ms and _is_readable(
                run, offset, login, lookup, user
            ):
                copy_bytes(output, run_stop, run, offset, entry_size)
                run_stop += entry_size
            offset += entry_size
        if run_stop > run_start:
            copy_bytes(output, size, lookup, 0, len(lookup))
            size = run_stop
        ends[index] = size
    return size
