"""The binary form of a profile entry, on Kafka and in memory.

    version     uint8
    is_login    uint8    1 for a login: it has no items, and records that `owner` used the device
    item_count  uint8
    size        uint16   of the whole entry
    entry_id    int64    a hash of the session's key in history
    ts          int64    the event time of the session's last click, or of the login
    stored_ms   int64    the time from which the entry ages
    owner       a user id as a line of JSON, or an empty line
    items       item_count times, latest first: hits uint8, kinds uint8, the id as a line of JSON

Numbers are little-endian. A *run* is entries end to end, by descending `ts` and then `entry_id`.

A record's key is the profile's key (its kind, then its id as a line of JSON) followed by
`entry_id`. Its value is the entry followed by the session id, which only erasure and export read.
"""

import hashlib
import struct
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from yoda_stream.domain.profile import MAX_PROFILE_CELLS
from yoda_stream.domain.types import EVENT_TYPES
from yoda_stream.kernels.array_types import UInt8Array
from yoda_stream.kernels.intrinsics import copy_bytes, to_int64
from yoda_stream.kernels.jit import inline
from yoda_stream.kernels.json_lines import NEWLINE, find_line_end
from yoda_stream.kernels.packed import read_integer

VERSION = 1
VISITOR, USER = b"vu"
"""The kinds of profile."""
NO_USER = b"\n"
HEADER = struct.Struct("<B?BH8sqq")
HEADER_BYTES = HEADER.size
ID_BYTES = 8
ITEM_PREFIX_BYTES = 2
MAX_ENTRY_BYTES = 16_000
MAX_RUN_BYTES = 2 * MAX_ENTRY_BYTES

# Offsets in the header.
_IS_LOGIN = 1
_ITEM_COUNT = 2
_SIZE = 3
_ENTRY_ID = 5
_TS = 13
_STORED_MS = 21
_SIZE_BYTES = _ENTRY_ID - _SIZE
_TIME_BYTES = _STORED_MS - _TS

type ProfileRecord = tuple[bytes, bytes | None]
"""A key and a value of the profiles topic; a value of `None` is a tombstone."""

encode_json = msgspec.json.Encoder().encode
decode_id = msgspec.json.Decoder(str).decode


class EntryItem(NamedTuple):
    """One item of one session."""

    item_id: str
    hits: int
    types: list[str]


class Entry(NamedTuple):
    """The fields of an entry. `owner` is its line, and `items` the bytes after that."""

    is_login: bool
    item_count: int
    entry_id: bytes
    ts: int
    stored_ms: int
    owner: bytes
    items: bytes

    def encode(self) -> bytes:
        """Return the binary form."""
        size = HEADER_BYTES + len(self.owner) + len(self.items)
        fields = self.is_login, self.item_count, size, self.entry_id, self.ts, self.stored_ms
        return HEADER.pack(VERSION, *fields) + self.owner + self.items

    def decode_items(self) -> list[EntryItem]:
        """Return the items, latest first."""
        items = []
        offset = 0
        for _ in range(self.item_count):
            id_start = offset + ITEM_PREFIX_BYTES
            hits, kinds = self.items[offset:id_start]
            offset = self.items.index(NEWLINE, id_start) + 1
            types: list[str] = [name for bit, name in enumerate(EVENT_TYPES) if kinds >> bit & 1]
            items.append(EntryItem(decode_id(self.items[id_start:offset]), hits, types))
        return items


def encode_id(identifier: str) -> bytes:
    """Return `identifier` as a line of JSON."""
    return encode_json(identifier) + b"\n"


def build_profile_key(kind: int, identifier: str) -> bytes:
    """Return the key of the profile of `kind` (`VISITOR` or `USER`) and `identifier`."""
    return b"%c%s\n" % (kind, encode_json(identifier))


def compute_entry_id(history_key: bytes) -> bytes:
    """Return the `entry_id` of the session that has `history_key`."""
    return hashlib.blake2b(history_key, digest_size=ID_BYTES).digest()


def decode_entry(data: bytes, offset: int = 0) -> tuple[Entry, int]:
    """Return the entry at `offset` of `data`, and the offset after it.

    Raises `ValueError` if it is truncated.
    """
    items_start = data.index(NEWLINE, offset + HEADER_BYTES) + 1
    _, is_login, item_count, size, *fields = HEADER.unpack_from(data, offset)
    entry_id, ts, stored_ms = fields
    stop = offset + size
    owner = data[offset + HEADER_BYTES : items_start]
    return Entry(is_login, item_count, entry_id, ts, stored_ms, owner, data[items_start:stop]), stop


def decode_run(run: bytes) -> Iterator[Entry]:
    """Yield the entries of `run`."""
    offset = 0
    while offset < len(run):
        entry, offset = decode_entry(run, offset)
        yield entry


# Each accessor reads the entry at `offset` of `data`.


@inline
def get_entry_size(data: UInt8Array, offset: int) -> int:
    return read_integer(data, offset + _SIZE, _SIZE_BYTES)


@inline
def get_entry_id(data: UInt8Array, offset: int) -> int:
    return read_integer(data, offset + _ENTRY_ID, ID_BYTES)


@inline
def get_entry_ts(data: UInt8Array, offset: int) -> int:
    return read_integer(data, offset + _TS, _TIME_BYTES)


@inline
def get_stored_ms(data: UInt8Array, offset: int) -> int:
    return read_integer(data, offset + _STORED_MS, _TIME_BYTES)


@inline
def get_item_count(data: UInt8Array, offset: int) -> int:
    return int(to_int64(data[offset + _ITEM_COUNT]))


@inline
def is_login(data: UInt8Array, offset: int) -> bool:
    return bool(data[offset + _IS_LOGIN] != 0)


@inline
def is_anonymous(data: UInt8Array, offset: int) -> bool:
    return bool(data[offset + HEADER_BYTES] == NEWLINE)


@inline
def is_valid_entry(data: UInt8Array, offset: int, stop: int) -> bool:
    """Return whether a whole entry starts at `offset` of `data`, and ends by `stop`."""
    if stop - offset <= HEADER_BYTES or data[offset] != VERSION:
        return False
    size = get_entry_size(data, offset)
    end = offset + size
    if not HEADER_BYTES < size <= MAX_ENTRY_BYTES or end > stop or data[end - 1] != NEWLINE:
        return False
    position = find_line_end(data, offset + HEADER_BYTES)
    for _ in range(get_item_count(data, offset)):
        if position + ITEM_PREFIX_BYTES >= end:
            return False
        position = find_line_end(data, position + ITEM_PREFIX_BYTES)
    return position == end


@inline
def is_valid_run(data: UInt8Array, offset: int, stop: int) -> bool:
    """Return whether `data[offset:stop]` consists of whole entries."""
    while offset < stop:
        if not is_valid_entry(data, offset, stop):
            return False
        offset += get_entry_size(data, offset)
    return True


@inline
def merge_runs(old: UInt8Array, new: UInt8Array, output: UInt8Array) -> int:
    """Merge the runs `old` and `new` into `output` (uint8[MAX_RUN_BYTES]); return its size.

    An entry of `new` replaces its equal in `old`. An entry is kept if the newer ones are within
    the limits, so the result does not depend on the order in which entries arrive.
    """
    old_offset = 0
    new_offset = 0
    size = 0
    cell_count = 0
    while cell_count < MAX_PROFILE_CELLS and size < MAX_ENTRY_BYTES:
        has_old = old_offset < len(old)
        takes_new = new_offset < len(new)
        if not has_old and not takes_new:
            break
        if has_old and takes_new:
            old_key = get_entry_ts(old, old_offset), get_entry_id(old, old_offset)
            new_key = get_entry_ts(new, new_offset), get_entry_id(new, new_offset)
            takes_new = new_key >= old_key
            if new_key == old_key:
                old_offset += get_entry_size(old, old_offset)
        if takes_new:
            entry_size = get_entry_size(new, new_offset)
            copy_bytes(output, size, new, new_offset, entry_size)
            new_offset += entry_size
        else:
            entry_size = get_entry_size(old, old_offset)
            copy_bytes(output, size, old, old_offset, entry_size)
            old_offset += entry_size
        cell_count += max(get_item_count(output, size), 1)
        size += entry_size
    return size
