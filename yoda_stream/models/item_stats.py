"""Per-item statistics: the aggregator's inputs that do not depend on the session."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from yoda_stream.kernels.array_types import (
    Array,
    Float64Array,
    Int32Array,
    Int64Array,
    RecordArray,
    UInt8Array,
)
from yoda_stream.kernels.jit import lean_kernel
from yoda_stream.models.session_blocks import iterate_blocks

# Columns of an item's statistics.
SESSION_COUNT = 0  # Logarithms of session counts: undecayed, and at two rates of decay.
RECENT_COUNT = 1
LATEST_COUNT = 2
REPEAT_RATE = 3  # Roots of the fraction of its clicks that repeat the previous click,
REVISIT_RATE = 4  # that return to it later in a session,
ENTRY_RATE = 5  # and that start a session.
SHORT_TERM_COUNT = 6  # The last two are set from trends.
LONG_TERM_COUNT = 7
N_ITEM_STATS = 8

UINT8_SCALE = 255
"""Values from 0 to 1, such as the statistics, are stored as uint8 times this."""
LOG_COUNT_SCALE = 12
"""The logarithm of a count is divided by this."""
N_EMBEDDING_DIMENSIONS = 32
EMBEDDING_SCALE = 127
"""Item embeddings are unit vectors, stored as int8 times this."""

_RECENT_DECAY_RATE = 12
_LATEST_DECAY_RATE = 80
_PRIOR_CLICK_COUNT = 6  # Pseudo-count that smooths an item's rates toward the global ones.


class ItemCounts(NamedTuple):
    """For each clicked item, counts over some sessions."""

    sessions: Array
    recent_sessions: Array
    latest_sessions: Array
    clicks: Array
    repeats: Array
    entries: Array

    def add_counts(self, other: ItemCounts) -> None:
        """Add the counts `other`, which are of other sessions."""
        for own, added in zip(self, other, strict=True):
            np.add(own, added, out=own)


def count_sessions(
    event_ptr: Int64Array, events: RecordArray, item_count: int, weights: Float64Array
) -> Float64Array:
    """Return [`item_count`]: the summed `weights` of the sessions that contain each item.

    Session s is `events[event_ptr[s]:event_ptr[s + 1]]`.
    """
    sums = np.zeros(item_count)
    for block in iterate_blocks(event_ptr, events):
        block_weights = weights[block.sessions].astype(np.float64)
        last_sessions = np.full(item_count, -1, np.int32)
        _add_session_weights(block.event_ptr, block.events, block_weights, last_sessions, sums)
    return sums


@lean_kernel
def _add_session_weights(
    event_ptr: Int64Array,
    events: RecordArray,
    weights: Float64Array,
    last_sessions: Int32Array,
    sums: Float64Array,
) -> None:
    for session in range(len(event_ptr) - 1):
        for index in range(event_ptr[session], event_ptr[session + 1]):
            item = events[index].item
            sums[item] += weights[session] * (last_sessions[item] != session)  # Branch-free.
            last_sessions[item] = session


def count_items(
    event_ptr: Int64Array, events: RecordArray, item_count: int, ages: Float64Array
) -> ItemCounts:
    """Count `item_count` items in the sessions `events[event_ptr[s]:event_ptr[s + 1]]`.

    `ages` runs from 1 for the oldest session of a history to 0 for the newest.
    """
    items = np.ascontiguousarray(events["item"])
    is_entry = np.zeros(len(items), bool)
    is_entry[event_ptr[:-1]] = True
    is_repeat = ~is_entry & (items == np.roll(items, 1))

    def count_decayed_sessions(rate: float) -> Float64Array:
        return count_sessions(event_ptr, events, item_count, np.exp(-rate * ages))

    return ItemCounts(
        sessions=count_decayed_sessions(0),
        recent_sessions=count_decayed_sessions(_RECENT_DECAY_RATE),
        latest_sessions=count_decayed_sessions(_LATEST_DECAY_RATE),
        clicks=np.bincount(items, minlength=item_count),
        repeats=np.bincount(items[is_repeat], minlength=item_count),
        entries=np.bincount(items[is_entry], minlength=item_count),
    )


def compute_item_stats(counts: ItemCounts) -> UInt8Array:
    """Return [clicked item count, N_ITEM_STATS] from the `counts` of a whole history."""

    def smooth_rate(rate_counts: Array) -> Array:
        prior = _PRIOR_CLICK_COUNT * rate_counts.sum() / counts.clicks.sum()
        rates: Array = np.sqrt((rate_counts + prior) / (counts.clicks + _PRIOR_CLICK_COUNT))
        return rates

    columns = {
        # The event cap may have dropped all events of an item, and 0 would mark it as unclicked.
        SESSION_COUNT: np.log1p(np.maximum(counts.sessions, 1)) / LOG_COUNT_SCALE,
        RECENT_COUNT: np.log1p(counts.recent_sessions) / LOG_COUNT_SCALE,
        LATEST_COUNT: np.log1p(counts.latest_sessions) / LOG_COUNT_SCALE,
        REPEAT_RATE: smooth_rate(counts.repeats),
        REVISIT_RATE: smooth_rate(counts.clicks - counts.repeats - counts.sessions),
        ENTRY_RATE: smooth_rate(counts.entries),
    }
    unset = np.zeros(len(counts.clicks))
    return quantize_columns(columns.get(column, unset) for column in range(N_ITEM_STATS))


def quantize_columns(columns: Iterable[Array]) -> UInt8Array:
    """Return [row count, column count]: `columns`, capped at 1, times UINT8_SCALE."""
    return np.column_stack(
        [np.array(UINT8_SCALE * np.minimum(column, 1) + 0.5, np.uint8) for column in columns]
    )
