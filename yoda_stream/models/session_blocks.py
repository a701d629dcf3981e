"""Reads sessions from spilled arrays, so that only one block of them is resident at a time.

In each function, session s is `events[event_ptr[s]:event_ptr[s + 1]]`.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from yoda_stream.common.spill import release_pages
from yoda_stream.kernels.array_types import Array, Int64Array, RecordArray
from yoda_stream.kernels.spans import expand_spans

_BLOCK_EVENTS = 1_000_000


class SessionBlock(NamedTuple):
    """The consecutive `sessions` of a history, with offsets into its own `events`."""

    sessions: slice
    event_ptr: Int64Array
    events: RecordArray


def split_evenly(cumulative_costs: Array, part_count: int) -> list[slice]:
    """Split elements into up to `part_count` slices of similar cost; there is at least one.

    `cumulative_costs` [element count + 1] holds the total cost of the elements before each index.
    """
    targets = np.arange(1, part_count) * int(cumulative_costs[-1]) // max(part_count, 1)
    element_count = len(cumulative_costs) - 1
    starts = np.union1d(np.searchsorted(cumulative_costs[:-1], targets), 0).tolist()
    bounds = [start for start in starts if start < max(element_count, 1)] + [element_count]
    return [slice(start, stop) for start, stop in itertools.pairwise(bounds)]


def iterate_blocks(event_ptr: Int64Array, events: RecordArray) -> Iterator[SessionBlock]:
    """Yield all sessions of `event_ptr` and `events` in order, in one block or more."""
    for sessions in split_evenly(event_ptr, len(events) // _BLOCK_EVENTS + 1):
        ptr = event_ptr[sessions.start : sessions.stop + 1]
        yield SessionBlock(sessions, ptr - ptr[0], events[ptr[0] : ptr[-1]])
        release_pages(event_ptr, events)


def take_sessions(
    event_ptr: Int64Array, events: RecordArray, sessions: Int64Array
) -> tuple[Int64Array, RecordArray]:
    """Return the `event_ptr` and `events` of only the ascending `sessions`."""
    if len(sessions) == len(event_ptr) - 1:
        return event_ptr, events
    starts = event_ptr[sessions]
    lengths = event_ptr[sessions + 1] - starts
    ptr = np.append(0, np.cumsum(lengths))
    taken = np.empty(ptr[-1], events.dtype)
    bounds = np.searchsorted(starts, np.arange(0, len(events) + _BLOCK_EVENTS, _BLOCK_EVENTS))
    for first, stop in itertools.pairwise(bounds):
        indexes = expand_spans(starts[first:stop], lengths[first:stop])
        taken[ptr[first] : ptr[stop]] = events.take(indexes)
        release_pages(events)
    return ptr, taken


def select_events(
    event_ptr: Int64Array, events: RecordArray, *kinds: int
) -> tuple[Int64Array, RecordArray]:
    """Return the session of each of the `events` that has one of `kinds`, and those events."""
    sessions = []
    selected = []
    for block in iterate_blocks(event_ptr, events):
        indexes = np.flatnonzero(np.isin(block.events["kind"], kinds, kind="sort"))
        offsets = np.searchsorted(block.event_ptr, indexes, side="right") - 1
        sessions.append(block.sessions.start + offsets)
        selected.append(block.events.take(indexes))
    return np.concatenate(sessions), np.concatenate(selected)
