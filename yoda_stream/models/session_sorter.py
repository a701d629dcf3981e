"""Sorts events into sessions in order of their start, in memory that does not grow with events.

Events are spilled in buckets by session key. Each bucket is sorted in memory, and the sorted
buckets are merged.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from yoda_stream.common.frame_buckets import BUCKET_COUNT, FrameBuckets
from yoda_stream.common.spill import SpillDirectory, release_pages
from yoda_stream.common.tasks import SERIAL_RUNNER, TaskRunner
from yoda_stream.domain.click_frame import VISITOR_ID, is_session_start
from yoda_stream.domain.feature_matrix import EVENT, UNKNOWN_VIEW_MS
from yoda_stream.domain.types import EVENT_TYPES
from yoda_stream.kernels.array_types import Int32Array, Int64Array, RecordArray, UInt64Array
from yoda_stream.models.persons import NO_USER

POPULARITY_DECAY = 4.0
WEIGHT_SCALE = 1024
CHUNK_EVENTS = 1_000_000
_MAX_INT32 = 2**31 - 1
_KEYS_PER_BUCKET = 2**64 // BUCKET_COUNT
_SESSION = np.dtype([("start_ms", "<i8"), ("length", "<i8"), ("visitor", "<u8"), ("user", "<u8")])
_EVENT_BYTES = np.dtype((np.void, EVENT.itemsize))  # NumPy copies these faster than fields.

IDENTITY_COLUMNS = {
    "key": pl.col("session_id").hash(),
    "visitor": VISITOR_ID.hash(),
    "user": pl.when(pl.col("user_id").is_not_null())
    .then(pl.col("user_id").hash())
    .otherwise(NO_USER),
}
"""Hashes that stand for a click's session, visitor and user ids."""
VALUE_COLUMNS = {
    "ts": pl.col("ts"),
    "view_ms": pl.col("view_ms").fill_null(UNKNOWN_VIEW_MS).clip(None, _MAX_INT32).cast(pl.Int32),
    "kind": pl.col("type").cast(pl.Enum(EVENT_TYPES)).to_physical().cast(pl.UInt8),
}
"""A click's fields of `EVENT`, other than its item."""

EventOrder = Callable[[pl.DataFrame], pl.DataFrame]
"""Sorts a bucket of events by `key` and then `ts`. It may drop events."""


class SortedSessions(NamedTuple):
    """Sessions as in a `History`, except that an event's `item` is an index into `items`."""

    event_ptr: Int64Array
    events: RecordArray
    visitors: UInt64Array
    users: UInt64Array
    items: pl.DataFrame
    """`item_id`, and `weight`: the recency-weighted count of its sessions, times WEIGHT_SCALE."""


def sort_by_time(events: pl.DataFrame) -> pl.DataFrame:
    """Return `events` by `key` and `ts`, and otherwise in their order."""
    return events.sort("key", "ts", maintain_order=True)


def sort_sessions(
    frames: Iterable[pl.DataFrame],
    idle_ms: int | None,
    max_events: int,
    spill: SpillDirectory,
    order_events: EventOrder = sort_by_time,
    runner: TaskRunner = SERIAL_RUNNER,
) -> SortedSessions:
    """Group the events of `frames` into sessions, ordered by start time and then key.

    Args:
        frames: At least one frame with `item_id`, `IDENTITY_COLUMNS`, `VALUE_COLUMNS`, and any
            others that `order_events` reads. A session may span frames.
        idle_ms: A longer gap starts a new session; `None` never splits a key.
        max_events: The number of newest events kept for each session. Weights also count the
            earlier ones.
        spill: Where the buckets and the result are stored.
        order_events: Receives each bucket, with a code `item` in place of `item_id`.
        runner: Sorts the buckets, if it has local threads.
    """
    buckets, item_ids = _fill_buckets(frames, spill)
    events_file = spill.create_file()
    sessions_file = spill.create_file()
    sort_range = functools.partial(_sort_range, buckets, order_events, idle_ms)
    local_runner = SERIAL_RUNNER if runner.is_distributed else runner
    for events, sessions in local_runner.map(sort_range, buckets.plan_ranges(CHUNK_EVENTS)):
        events_file.append(events)
        sessions_file.append(sessions)
    del buckets, sort_range
    sessions = sessions_file.map_array(_SESSION)
    return _merge_buckets(events_file.map_array(EVENT), sessions, item_ids, max_events, spill)


def renumber_items(events: RecordArray, new_items: Int32Array, output: RecordArray) -> None:
    """Copy `events` to `output`, which may be `events`, with each item mapped by `new_items`."""
    for start in range(0, len(events), CHUNK_EVENTS):
        chunk = slice(start, start + CHUNK_EVENTS)
        output.view(_EVENT_BYTES)[chunk] = events.view(_EVENT_BYTES)[chunk]
        output["item"][chunk] = new_items[events["item"][chunk]]
        release_pages(events, output)


def _fill_buckets(
    frames: Iterable[pl.DataFrame], spill: SpillDirectory
) -> tuple[FrameBuckets, pl.Series]:
    """Return `frames` in buckets of ascending keys, and the item id of each item code."""
    categories = pl.Categories.random()
    item_dtype = pl.Categorical(categories)
    # Polars keeps the codes of `categories` only while a series has them.
    holder = pl.Series(dtype=item_dtype)
    buckets = None
    for frame in frames:
        codes = frame["item_id"].cast(item_dtype).to_physical().cast(pl.Int32)
        events = frame.drop("item_id").with_columns(item=codes)
        buckets = buckets or FrameBuckets(spill, events.schema)
        buckets.append(events, events["key"] // _KEYS_PER_BUCKET)
    assert buckets
    return buckets, holder.dtype.categories.to_series().alias("item_id")  # type: ignore[attr-defined]


def _sort_range(
    buckets: FrameBuckets, order_events: EventOrder, idle_ms: int | None, bucket_range: range
) -> tuple[RecordArray, RecordArray]:
    return _split_sessions(order_events(buckets.read_range(bucket_range)), idle_ms)


def _split_sessions(table: pl.DataFrame, idle_ms: int | None) -> tuple[RecordArray, RecordArray]:
    """Return the `EVENT` and `_SESSION` records of `table`, with sessions in order of start."""
    starts = np.flatnonzero(table.select(is_session_start("key", idle_ms)).to_series().to_numpy())
    sessions = np.empty(len(starts), _SESSION)
    sessions["start_ms"] = table["ts"].to_numpy()[starts]
    sessions["length"] = np.diff(starts, append=len(table))
    sessions["visitor"] = table["visitor"].to_numpy()[starts]
    sessions["user"] = _find_last_users(table["user"].to_numpy(), starts)
    order = np.argsort(sessions["start_ms"], kind="stable")
    rows = expand_ranges(starts[order], sessions["length"][order])
    events = np.empty(len(table), EVENT)
    for name in EVENT.names or ():
        events[name] = table[name].to_numpy()[rows]
    return events, sessions.take(order)


def _merge_buckets(
    events: RecordArray,
    sessions: RecordArray,
    item_ids: pl.Series,
    max_events: int,
    spill: SpillDirectory,
) -> SortedSessions:
    """Order the `sessions` of all buckets, and their `events`. Each bucket is read sequentially."""
    source_stops = np.cumsum(sessions["length"])
    order = np.argsort(sessions["start_ms"], kind="stable")
    weights = np.zeros(len(item_ids), np.int64)
    events_file, ptr_file, visitors_file, users_file = (spill.create_file() for _ in range(4))
    ptr_file.append(np.zeros(1, np.int64))
    for start, stop in _plan_chunks(sessions["length"][order]):
        release_pages(events, sessions)
        chunk = sessions.take(order[start:stop])
        lengths = chunk["length"]
        rows = expand_ranges(source_stops[order[start:stop]] - lengths, lengths)
        chunk_events = events.view(_EVENT_BYTES).take(rows)
        numbers = np.repeat(np.arange(start + 1, stop + 1), lengths)
        _add_weights(chunk_events.view(EVENT)["item"], numbers, len(sessions), weights)
        is_dropped = np.zeros(len(rows), bool)
        is_dropped[:-max_events] = numbers[:-max_events] == numbers[max_events:]
        first_event = events_file.append(chunk_events.compress(~is_dropped)) // EVENT.itemsize
        ptr_file.append(first_event + np.cumsum(lengths.clip(max=max_events)))
        visitors_file.append(chunk["visitor"])
        users_file.append(chunk["user"])
    return SortedSessions(
        event_ptr=ptr_file.map_array(np.int64),
        events=events_file.map_array(EVENT),
        visitors=visitors_file.map_array(np.uint64),
        users=users_file.map_array(np.uint64),
        items=pl.DataFrame([item_ids, pl.Series("weight", weights)]),
    )


def _plan_chunks(lengths: Int64Array) -> Iterator[tuple[int, int]]:
    """Return ranges of the sessions with `lengths` that hold about `CHUNK_EVENTS` events each."""
    starts = np.searchsorted(np.cumsum(lengths), np.arange(0, lengths.sum(), CHUNK_EVENTS))
    return itertools.pairwise(np.unique([*starts, len(lengths)]).tolist())


def _add_weights(
    items: Int32Array, session_numbers: Int64Array, session_count: int, weights: Int64Array
) -> None:
    """Add each event's recency to `weights`, given its entries in `items` and `session_numbers`.

    A session counts once for an item, so a crawler cannot make it popular. Integer weights make
    the sum independent of order.
    """
    is_first = pl.Series(session_numbers * len(weights) + items).is_first_distinct().to_numpy()
    recency = np.exp(POPULARITY_DECAY * (session_numbers[is_first] / session_count - 1))
    np.add.at(weights, items[is_first], (WEIGHT_SCALE * recency).astype(np.int64))


def expand_ranges(starts: Int64Array, lengths: Int64Array) -> Int64Array:
    """Return the indexes of the ranges with `starts` and `lengths`, end to end."""
    indexes = np.arange(lengths.sum(), dtype=np.int64)
    indexes += np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
    return indexes


def _find_last_users(users: UInt64Array, starts: Int64Array) -> UInt64Array:
    """Return the last of `users` that is not NO_USER in each session; they begin at `starts`."""
    indexes = np.flatnonzero(users != NO_USER)
    sessions = np.searchsorted(starts, indexes, side="right") - 1
    is_last = np.diff(sessions, append=len(starts)) != 0
    last_users = np.full(len(starts), NO_USER, np.uint64)
    last_users[sessions[is_last]] = users[indexes[is_last]]
    return last_users
