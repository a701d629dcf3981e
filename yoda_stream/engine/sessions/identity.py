"""Kernels for a session's identity: its visitor id, its current user id and that id's trust.

As text, an identity is one byte that is 1 for a trusted user, then the visitor id, the user id and
the session id, each as a line of JSON. Without a user, that line is empty.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from yoda_stream.engine.sessions.event_storage import MAX_LINE_BYTES
from yoda_stream.engine.sessions.slot_table import UNIT_BYTES, SessionArrays
from yoda_stream.kernels.array_types import Int64Array, UInt8Array
from yoda_stream.kernels.intrinsics import copy_bytes, to_int64
from yoda_stream.kernels.jit import inline
from yoda_stream.kernels.json_lines import NEWLINE, compare_lines, find_line_end

MAX_IDENTITY_BYTES = 1 + 3 * MAX_LINE_BYTES
_QUOTE = ord('"')


class ClickEffects(NamedTuple):
    """What a batch changed. The last four have an element for each click that gets a list."""

    identities: UInt8Array
    indexes: Int64Array  # of the click
    slots: Int64Array  # the current visit of its session
    identity_sizes: Int64Array  # of that session's new identity, which lie end to end; or 0
    ended_slots: Int64Array  # the session that it ended by coming after a gap, or 0

    @classmethod
    def allocate(cls, click_count: int) -> Self:
        """Return room for `click_count` clicks."""
        identities = np.empty(click_count * MAX_IDENTITY_BYTES, np.uint8)
        return cls(identities, *np.zeros((len(cls._fields) - 1, click_count), np.int64))


@inline
def _find_visitor_line(store: SessionArrays, slot: int) -> int:
    header = store.headers[slot]
    return int((header.visitor_block if header.visitor_bytes else header.names_block) * UNIT_BYTES)


@inline
def _find_user_line(store: SessionArrays, slot: int) -> int:
    """Return the offset of the last user id of `slot`, or else that of an empty line."""
    header = store.headers[slot]
    start = header.names_block * UNIT_BYTES
    last_newline: int = start + header.names_bytes - 1
    offset = last_newline
    while offset > start and store.data[offset - 1] != NEWLINE:
        offset -= 1
    return offset if offset > start else last_newline


@inline
def is_user_trusted(store: SessionArrays, slot: int) -> bool:
    """Return whether `slot` of `store` has a user, and its current one is trusted."""
    has_user = store.data[_find_user_line(store, slot)] != NEWLINE
    return bool(has_user and not store.headers[slot].untrusted_users & 1)


@inline
def has_identity(
    store: SessionArrays, slot: int, text: UInt8Array, visitor: int, user: int
) -> bool:
    """Return whether `slot` of `store` has the lines of `text` at `visitor` and `user`."""
    is_same_visitor = compare_lines(text, visitor, store.data, _find_visitor_line(store, slot)) == 0
    is_same_user = compare_lines(text, user, store.data, _find_user_line(store, slot)) == 0
    return is_same_visitor and is_same_user


@inline
def changes_identity(store: SessionArrays, slot: int, click: Any, names: UInt8Array) -> bool:
    """Return whether `click` (CLICK_ROW, with `names`) will give `slot` of `store` an identity."""
    header = store.headers[slot]
    if not header.event_count or (click.visitor_bytes and not header.visitor_bytes):
        return True
    user = find_line_end(names, click.names_offset)
    if names[user] != _QUOTE:
        return False
    gains_trust = click.user_trusted != 0 and header.untrusted_users & 1 != 0
    return gains_trust or compare_lines(names, user, store.data, _find_user_line(store, slot)) != 0


@inline
def write_identity(store: SessionArrays, slot: int, output: UInt8Array, offset: int) -> int:
    """Write the identity of `slot` in `store` to `output` at `offset`; return the end offset."""
    output[offset] = is_user_trusted(store, slot)
    offset += 1
    session = to_int64(store.headers[slot].names_block * UNIT_BYTES)
    for line in (_find_visitor_line(store, slot), _find_user_line(store, slot), session):
        size = min(find_line_end(store.data, line) - line, MAX_LINE_BYTES)
        copy_bytes(output, offset, store.data, line, size)
        offset += size
        output[offset - 1] = NEWLINE
    return offset
