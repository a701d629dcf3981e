"""From the records of ended sessions, and from logins, to profile records.

A session without a user goes to its visitor's profile. That of a trusted user goes to the user's
profile. That of an untrusted user stays on the device, readable only under the same user id. A
session with several users goes nowhere, since its events cannot be told apart.
"""

import functools
from collections.abc import Sequence

import numpy as np

from yoda_stream.engine.profiles.entries import (
    HEADER,
    HEADER_BYTES,
    ITEM_PREFIX_BYTES,
    MAX_ENTRY_BYTES,
    NO_USER,
    USER,
    VERSION,
    VISITOR,
    ProfileRecord,
    build_profile_key,
    compute_entry_id,
    decode_id,
    encode_id,
)
from yoda_stream.engine.profiles.table import MAX_KEY_BYTES
from yoda_stream.engine.sessions import record_decoder
from yoda_stream.kernels.array_types import Int64Array, RecordArray, UInt8Array
from yoda_stream.kernels.intrinsics import copy_bytes, to_int64
from yoda_stream.kernels.jit import lean_kernel
from yoda_stream.kernels.json_lines import NEWLINE, compare_lines, encode_lines, find_line_end

_MAX_ITEMS_BYTES = MAX_ENTRY_BYTES - HEADER_BYTES - MAX_KEY_BYTES
_MAX_HITS = np.iinfo(np.uint8).max
_HITS, _KINDS = range(ITEM_PREFIX_BYTES)
_SESSION_AND_USER = 2
"""The `name_count` of a session with one user."""


class SessionEntries:
    """Builds the profile records of the history `records`. A damaged one is omitted."""

    def __init__(self, records: Sequence[tuple[bytes, bytes]]) -> None:
        decoded = record_decoder.try_decode_records([value for _, value in records])
        self.valid_indexes = np.arange(len(records))
        """Those of the `records` that are not damaged. Other arrays have a row for each."""
        if decoded is None:
            is_valid = [
                record_decoder.try_decode_records([value]) is not None for _, value in records
            ]
            self.valid_indexes = self.valid_indexes[is_valid]
            records = [records[index] for index in self.valid_indexes.tolist()]
            decoded = record_decoder.decode_records([value for _, value in records])
        self._history_keys = [key for key, _ in records]
        self._decoded = decoded

    @property
    def end_times_ms(self) -> Int64Array:
        """The event time of each session's last click."""
        return self._decoded.headers["last_ts"]

    def build_entries(self, stored_ms: Int64Array | int) -> list[ProfileRecord]:
        """Return the sessions' entries, which age from `stored_ms`: one time, or one for each."""
        headers = self._decoded.headers
        item_counts, item_texts = self._encode_items()
        records: list[ProfileRecord] = []
        for key, identity, ts, time_ms, item_count, items in zip(
            self._history_keys,
            self._identities,
            self.end_times_ms.tolist(),
            np.broadcast_to(stored_ms, len(headers)).tolist(),
            item_counts,
            item_texts,
            strict=True,
        ):
            if identity is None:
                continue
            session_id, visitor_id, user_id, is_trusted = identity
            owner = NO_USER
            if user_id is not None and is_trusted:
                profile_key = build_profile_key(USER, user_id)
            else:
                profile_key = build_profile_key(VISITOR, visitor_id)
                if user_id is not None:
                    owner = encode_id(user_id)
            entry_id = compute_entry_id(key)
            size = HEADER_BYTES + len(owner) + len(items)
            header = HEADER.pack(VERSION, False, item_count, size, entry_id, ts, time_ms)
            records.append((profile_key + entry_id, header + owner + items + session_id.encode()))
        return records

    def build_logins(self, stored_ms: Int64Array | int) -> list[ProfileRecord]:
        """Return a login, aging from `stored_ms`, at the start of each trusted user's session.

        This is for sessions that no engine saw live. Apply logins before entries, so that an
        anonymous entry never joins a later login than its next one.
        """
        headers = self._decoded.headers
        times_ms = np.broadcast_to(stored_ms, len(headers)).tolist()
        records = []
        for identity, ts, time_ms in zip(
            self._identities, headers["first_ts"].tolist(), times_ms, strict=True
        ):
            if identity is not None:
                session_id, visitor_id, user_id, is_trusted = identity
                if user_id is not None and is_trusted:
                    visitor = encode_id(visitor_id)
                    user = encode_id(user_id)
                    records.append(_pack_login(visitor, user, session_id, ts, time_ms))
        return records

    @functools.cached_property
    def _identities(self) -> list[tuple[str, str, str | None, bool] | None]:
        """The session, visitor and user id and the trust of each session with an entry."""
        names = self._decoded.names
        visitor_ids = iter(self._decoded.visitor_ids)
        fields = ["name_count", "event_count", "visitor_bytes", "untrusted_users"]
        identities: list[tuple[str, str, str | None, bool] | None] = []
        start = 0
        for name_count, event_count, has_visitor, untrusted in self._decoded.headers[
            fields
        ].tolist():
            session_id = names[start]
            visitor_id = next(visitor_ids) if has_visitor else session_id
            user_id = names[start + 1] if name_count == _SESSION_AND_USER else None
            has_entry = event_count and name_count <= _SESSION_AND_USER
            is_trusted = not untrusted & 1
            identities.append((session_id, visitor_id, user_id, is_trusted) if has_entry else None)
            start += name_count
        return identities

    def _encode_items(self) -> tuple[list[int], list[bytes]]:
        """Return the number of items of each session, and their binary form."""
        decoded = self._decoded
        text = encode_lines(decoded.item_ids)
        line_starts = np.concatenate([[0], np.flatnonzero(text == NEWLINE) + 1])
        output = np.empty(len(text) + ITEM_PREFIX_BYTES * len(decoded.item_ids), np.uint8)
        item_counts = np.empty(len(decoded.headers), np.int64)
        ends = np.empty_like(item_counts)
        _write_items(decoded.headers, decoded.events, text, line_starts, output, ends, item_counts)
        data = output.tobytes()
        stops = ends.tolist()
        texts = [data[start:stop] for start, stop in zip([0, *stops], stops, strict=False)]
        return item_counts.tolist(), texts


def build_login(lines: bytes, ts: int, stored_ms: int) -> ProfileRecord:
    """Return the record of a login at the event time `ts`, which ages from `stored_ms`.

    `lines` holds the visitor id, the user id and the session id, each as a line of JSON.
    """
    visitor, user, session = lines.splitlines(keepends=True)
    return _pack_login(visitor, user, decode_id(session), ts, stored_ms)


def _pack_login(
    visitor: bytes, user: bytes, session_id: str, ts: int, stored_ms: int
) -> ProfileRecord:
    """Implement `build_login`; `visitor` and `user` are lines of JSON."""
    entry_id = compute_entry_id(b"%s%s%d" % (user, encode_id(session_id), ts))
    header = HEADER.pack(VERSION, True, 0, HEADER_BYTES + len(user), entry_id, ts, stored_ms)
    return b"%c%s%s" % (VISITOR, visitor, entry_id), header + user + session_id.encode()


@lean_kernel
def _write_items(
    headers: RecordArray,
    events: RecordArray,
    text: UInt8Array,
    line_starts: Int64Array,
    output: UInt8Array,
    ends: Int64Array,
    item_counts: Int64Array,
) -> None:
    """Write each session's distinct items to `output`, and fill `ends` and `item_counts`.

    `line_starts` (int64[event_count + 1]) locates each event's item id in `text`.
    """
    size = 0
    stop_event = 0
    for session in range(len(headers)):
        first_event = stop_event
        stop_event += to_int64(headers[session].event_count)
        session_start = size
        item_counts[session] = 0
        for event in range(stop_event - 1, first_event - 1, -1):
            line_start = line_starts[event]
            item = session_start
            while item < size and compare_lines(text, line_start, output, item + ITEM_PREFIX_BYTES):
                item = find_line_end(output, item + ITEM_PREFIX_BYTES)
            if item == size:
                line_bytes = line_starts[event + 1] - line_start
                if size + ITEM_PREFIX_BYTES + line_bytes - session_start > _MAX_ITEMS_BYTES:
                    break
                output[item + _HITS] = 0
                output[item + _KINDS] = 0
                copy_bytes(output, item + ITEM_PREFIX_BYTES, text, line_start, line_bytes)
                size += ITEM_PREFIX_BYTES + line_bytes
                item_counts[session] += 1
            output[item + _HITS] = min(output[item + _HITS] + 1, _MAX_HITS)
            output[item + _KINDS] |= 1 << events[event].kind
        ends[session] = size
