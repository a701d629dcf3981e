"""`ProfileTracker`: adds sessions to profiles as they end, and gives each session its snapshot."""

import collections
import enum
from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from yoda_stream.engine.profiles import snapshots
from yoda_stream.engine.profiles.builder import SessionEntries, build_login
from yoda_stream.engine.profiles.cells import NO_REPLIES, ProfileCells, Replies
from yoda_stream.engine.profiles.click_lookups import (
    LOOKUPS_PER_CLICK,
    ClickLookups,
    write_click_lookups,
)
from yoda_stream.engine.profiles.entries import MAX_RUN_BYTES, ProfileRecord
from yoda_stream.engine.profiles.store import ProfileStore, group_records
from yoda_stream.engine.sessions.frames import encode_sessions
from yoda_stream.engine.sessions.identity import MAX_IDENTITY_BYTES
from yoda_stream.engine.sessions.store import MAX_BATCH_SIZE, SessionStore
from yoda_stream.kernels.array_types import Int64Array, RecordArray
from yoda_stream.kernels.direct_call import create_direct_call
from yoda_stream.kernels.packed import PackedBytes
from yoda_stream.settings import Settings


class ProfileMode(enum.Enum):
    """Where profiles are kept, and which clock ages them."""

    OFF = enum.auto()
    PARTITIONED = enum.auto()
    """A worker's: it holds some partitions, and follows the broker's clock."""
    LOCAL = enum.auto()
    """All are in memory. The time is that of the newest event read."""
    REPLAY = enum.auto()
    """As `LOCAL`, and sessions end by event time, whatever the size of a batch."""


class ProfileTracker:
    """Connects `sessions` to a `ProfileStore` with `settings`, once `enable_mode` is called.

    In `PARTITIONED` mode the caller moves data between partitions: it applies the profiles topic
    to `store`, sets `is_loaded`, sends `remote_lookups`, and commits `drain_records`.
    """

    def __init__(self, settings: Settings, sessions: SessionStore) -> None:
        self.mode = ProfileMode.OFF
        self.cells = ProfileCells(sessions)
        self.now_ms = 0
        """The time of a request that names no live session."""
        self.remote_lookups: list[bytes] = []
        """Lookups of partitions that are not loaded; the caller empties it."""
        self._settings = settings
        self._sessions = sessions
        self._logins: dict[int, list[ProfileRecord]] = collections.defaultdict(list)
        self._uncommitted_keys: dict[int, set[bytes]] = collections.defaultdict(set)
        self._lookups = ClickLookups.allocate(MAX_BATCH_SIZE)
        self._replies = PackedBytes.allocate(
            LOOKUPS_PER_CLICK * MAX_BATCH_SIZE, MAX_IDENTITY_BYTES + MAX_RUN_BYTES
        )
        self._lookup_totals = self._lookups.totals.view(np.int64)
        self._write_click_lookups = create_direct_call(write_click_lookups)
        self._create_store(1)

    def enable_mode(self, mode: ProfileMode, partition_count: int = 1) -> None:
        """Keep profiles in `mode` and `partition_count` partitions, unless they are disabled."""
        if self._settings.profiles.enabled:
            self.mode = mode
            if partition_count != self.store.partition_count:
                self._create_store(partition_count)
            self.is_loaded[:] = mode != ProfileMode.PARTITIONED

    def add_history(self, clicks: pl.DataFrame, is_concurrent: bool = False) -> None:
        """Add the sessions of `clicks`, which are in time order; each ages from its last click.

        If `is_concurrent`, they may overlap the clicks to be replayed: the clock does not advance,
        and each session ages, and is visible, only from when it counts as idle.
        """
        if self.mode == ProfileMode.OFF:
            return
        if records := encode_sessions(clicks.filter("consent"), self._settings.sessions.idle_ms):
            sessions = SessionEntries(records)
            times_ms = sessions.end_times_ms
            if is_concurrent:
                times_ms = times_ms + self._settings.sessions.idle_ms + 1
            else:
                self.now_ms = max(self.now_ms, int(times_ms.max()))
            self.store.apply_with_joins(
                sessions.build_logins(times_ms) + sessions.build_entries(times_ms)
            )

    def expire_sessions(self, partition: int, now_ms: int) -> None:
        """End the sessions of `partition` that are idle at `now_ms`, in an engine not durable."""
        if self._sessions.end_idle(partition, now_ms):
            if self.mode is not ProfileMode.OFF:
                self._add_local_sessions(self._sessions.take_ended_records())
            self._sessions.clear_scratch()

    def track_clicks(
        self,
        clicks: RecordArray,
        partitions: Int64Array,
        clocks_ms: Int64Array,
        start: int,
        list_count: int,
    ) -> None:
        """Follow `SessionStore.apply_clicks`, and load `cells` for the clicks that get a list.

        `clicks` (CLICK_ROW), `partitions`, `clocks_ms` and `start` are that call's arguments, and
        `list_count` is its result.
        """
        is_local = self.mode is not ProfileMode.PARTITIONED
        is_replay = self.mode is ProfileMode.REPLAY
        sessions = self._sessions
        effects = sessions.click_effects
        lookups = self._lookups
        stop = min(start + MAX_BATCH_SIZE, len(clicks))
        self._write_click_lookups(
            effects,
            list_count,
            clicks,
            partitions,
            clocks_ms,
            start,
            stop,
            is_local,
            self.now_ms,
            self.is_loaded,
            lookups,
        )
        now_ms, local_count, remote_count, login_count, ended_count = self._lookup_totals.tolist()
        if is_local:
            self.now_ms = now_ms
            if is_replay:
                sessions.end_idle(partitions.item(stop - 1), clicks["ts"].item(stop - 1))
            if ended := sessions.take_ended_records():
                self._add_local_sessions(ended)
        elif ended_count:
            indexes = effects.indexes[:list_count]
            self._add_replaced_sessions(partitions[indexes], clocks_ms[indexes])
        if login_count:
            self._add_logins(lookups.logins[:login_count])
        if remote_count:
            self.remote_lookups += lookups.remote.list_values(remote_count)
        replies = NO_REPLIES
        if local_count:
            ends = self._replies.offsets[1 : local_count + 1]
            if self.store.write_replies(
                lookups.local, lookups.times_ms, is_replay, self._replies.data, ends
            ):
                replies = Replies(self._replies, lookups.queries[:local_count])
        self.cells.load_snapshots(effects.slots[:list_count], replies, lookups.resets)

    def find_reply_slots(self, replies: Sequence[bytes], partitions: Int64Array) -> Int64Array:
        """Return the slot in `partitions` that each of `replies` is for, or 0."""
        slots = np.empty(len(replies), np.int64)
        packed = PackedBytes.from_values(replies)
        snapshots.find_reply_slots(self._sessions.store, packed, partitions, slots)
        return slots

    def attach_replies(self, replies: Sequence[bytes], partitions: Int64Array) -> None:
        """Merge `replies` into the snapshots of their sessions in `partitions`."""
        slots = self.find_reply_slots(replies, partitions)
        matches = slots.nonzero()[0]
        for start in range(0, len(matches), MAX_BATCH_SIZE):
            indexes = matches[start : start + MAX_BATCH_SIZE]
            batch = [replies[index] for index in indexes.tolist()]
            self.cells.load_snapshots(slots[indexes], Replies.from_values(batch, range(len(batch))))

    def drain_records(
        self, partition: int, ended: Sequence[tuple[bytes, bytes]], now_ms: int
    ) -> list[ProfileRecord]:
        """Return the records to commit with the history records `ended` of `partition`.

        They are its logins since the last call, then the sessions, which age from `now_ms`.
        """
        records = self._logins.pop(partition, [])
        if ended:
            records += SessionEntries(ended).build_entries(now_ms)
        if keys := self._uncommitted_keys.pop(partition, None):
            erased_keys = keys.difference(key for key, _ in records)
            self.store.apply_records([(key, None) for key in erased_keys])
        return records

    def drop_partition(self, partition: int) -> Iterator[None]:
        """Discard the profiles and undrained records of `partition`, a step at each iteration."""
        self._logins.pop(partition, None)
        self._uncommitted_keys.pop(partition, None)
        return self.store.drop_partition(partition)

    def _create_store(self, partition_count: int) -> None:
        self.store = ProfileStore(self._settings, partition_count)
        self.is_loaded = np.zeros(partition_count, bool)

    def _add_local_sessions(self, ended: Sequence[tuple[bytes, bytes]]) -> None:
        if ended:
            sessions = SessionEntries(ended)
            stored_ms = sessions.end_times_ms
            if self.mode == ProfileMode.REPLAY:  # The first time at which it counts as idle.
                stored_ms = stored_ms + self._settings.sessions.idle_ms + 1
            self.store.apply_with_joins(sessions.build_entries(stored_ms))

    def _add_replaced_sessions(self, partitions: Int64Array, clocks_ms: Int64Array) -> None:
        """Apply at once each session that a click ended, if its profile is in its own partition.

        The next session of that id then needs no wait. A fenced partition is dropped whole, so an
        entry that is never committed does not stay. `partitions` and `clocks_ms` have an element
        for each click that gets a list.
        """
        ended_slots = self._sessions.click_effects.ended_slots[: len(partitions)]
        for partition in set(partitions[ended_slots != 0].tolist()):
            indexes = np.flatnonzero((ended_slots != 0) & (partitions == partition))
            ended = self._sessions.encode_history(ended_slots[indexes])
            records = SessionEntries(ended).build_entries(clocks_ms[indexes])
            own_records = group_records(records, self.store.partition_count).get(partition, [])
            self.store.apply_records(own_records)
            self._uncommitted_keys[partition].update(key for key, _ in own_records)

    def _add_logins(self, logins: RecordArray) -> None:
        """Apply `logins` (LOGIN[]), or in `PARTITIONED` mode keep them for `drain_records`."""
        identities = self._sessions.click_effects.identities.data
        records: list[ProfileRecord] = []
        is_local = self.mode is not ProfileMode.PARTITIONED
        for start, stop, ts, clock_ms, partition in logins.tolist():
            login = build_login(identities[start:stop].tobytes(), ts, clock_ms)
            (records if is_local else self._logins[partition]).append(login)
        if records:
            self.store.apply_with_joins(records)
