"""Which sessions of a history belong to one person, and the profile that each session had."""

from typing import NamedTuple

import numpy as np

from yoda_stream.kernels.array_types import (
    BoolArray,
    Int32Array,
    Int64Array,
    RecordArray,
    UInt64Array,
)
from yoda_stream.kernels.jit import inline, lean_kernel

NO_USER = 0
_NO_SESSION = -1
_MAX_HITS = np.iinfo(np.uint8).max
_MAX_AGE_S = np.iinfo(np.int32).max
_SECOND_MS = 1000


class SessionLinks(NamedTuple):
    """Linked lists over the sessions of a history. Each field has an entry for each session."""

    persons: Int32Array
    """A code for its user, else the next user to log in on its device, else the device."""
    previous_of_person: Int32Array
    """The previous session with the same entry in `persons`, or -1."""
    previous_anonymous: Int32Array
    """The previous session on the same device that has no user, or -1."""
    has_user: BoolArray


def link_sessions(visitors: UInt64Array, users: UInt64Array) -> SessionLinks:
    """Link sessions in time order, by the hashes of their `visitors` and `users` (or NO_USER)."""
    distinct_devices, devices = np.unique(visitors, return_inverse=True)
    distinct_users, user_indexes = np.unique(users, return_inverse=True)
    device_count = len(distinct_devices)
    links = SessionLinks(
        persons=np.empty(len(visitors), np.int32),
        previous_of_person=np.empty(len(visitors), np.int32),
        previous_anonymous=np.empty(len(visitors), np.int32),
        has_user=users != NO_USER,
    )
    _assign_persons(devices, device_count + user_indexes, np.arange(device_count), links)
    latest_anonymous = np.full(device_count, _NO_SESSION)
    latest_of_person = np.full(device_count + len(distinct_users), _NO_SESSION)
    _write_links(devices, latest_anonymous, latest_of_person, links)
    return links


@lean_kernel
def _assign_persons(
    devices: Int64Array, users: Int64Array, device_owners: Int64Array, links: SessionLinks
) -> None:
    for session in range(len(devices) - 1, -1, -1):
        if links.has_user[session]:
            device_owners[devices[session]] = users[session]
        links.persons[session] = device_owners[devices[session]]


@lean_kernel
def _write_links(
    devices: Int64Array,
    latest_anonymous: Int64Array,
    latest_of_person: Int64Array,
    links: SessionLinks,
) -> None:
    for session in range(len(devices)):
        links.previous_of_person[session] = latest_of_person[links.persons[session]]
        links.previous_anonymous[session] = latest_anonymous[devices[session]]
        latest_of_person[links.persons[session]] = session
        if not links.has_user[session]:
            latest_anonymous[devices[session]] = session


@lean_kernel
def build_profile(
    session: int, event_ptr: Int64Array, events: RecordArray, links: SessionLinks, out: RecordArray
) -> int:
    """Write the profile at the start of `session` to `out` (PROFILE_CELL); return its length.

    It merges the device's anonymous sessions with, if `session` has a user, that user's. Session s
    is `events[event_ptr[s]:event_ptr[s + 1]]`, and `links` connects the sessions.
    """
    start_ms = events[event_ptr[session]].ts
    of_device = links.previous_anonymous[session]
    of_user = links.previous_of_person[session] if links.has_user[session] else _NO_SESSION
    cell_count = 0
    sessions_back = 0
    while max(of_device, of_user) != _NO_SESSION and cell_count < len(out):
        earlier = max(of_device, of_user)
        if of_device == earlier:
            of_device = links.previous_anonymous[earlier]
        if of_user == earlier:
            of_user = links.previous_of_person[earlier]
        earlier_events = events[event_ptr[earlier] : event_ptr[earlier + 1]]
        age_ms = start_ms - earlier_events[-1].ts
        if age_ms > 0:  # A session that overlaps this one has not ended.
            age_s = min(age_ms // _SECOND_MS, _MAX_AGE_S)
            cell_count += _write_cells(earlier_events, age_s, sessions_back, out[cell_count:])
            sessions_back += 1
    return cell_count


@inline
def _write_cells(events: RecordArray, age_s: int, sessions_back: int, out: RecordArray) -> int:
    """Write a cell for each item of `events`, newest first, until `out` is full."""
    cell_count = 0
    for event_index in range(len(events) - 1, -1, -1):
        event = events[event_index]
        index = 0
        while index < cell_count and out[index].item != event.item:
            index += 1
        if index == len(out):
            continue
        cell = out[index]
        if index == cell_count:
            cell.item = event.item
            cell.age_s = age_s
            cell.sessions_back = sessions_back
            cell.hits = 0
            cell.kinds = 0
            cell_count += 1
        cell.hits = min(cell.hits + 1, _MAX_HITS)
        cell.kinds |= 1 << event.kind
    return cell_count
