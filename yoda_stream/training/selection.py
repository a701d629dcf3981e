"""Finds the stored records that hold the newest events, without decoding any.

History is scanned backward from its end, in rounds that double. A record's events are no newer than
its Kafka timestamp, so once enough events are found, all that was written before the oldest of them
is skipped. Imported records have the import's timestamp, so they are scanned.
"""

import asyncio
import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from yoda_stream.common.spill import SpillDirectory, SpillFile
from yoda_stream.common.tasks import TaskRunner
from yoda_stream.kafka.admin.topics import TopicNames
from yoda_stream.kafka.client.bulk_read import list_partitions
from yoda_stream.kafka.client.bulk_scan import fetch_offset_range
from yoda_stream.kafka.client.factory import open_consumer
from yoda_stream.kafka.client.types import TopicPartition
from yoda_stream.kafka.stores.history_ranges import (
    OffsetRange,
    OffsetSelection,
    TimeRanges,
    scan_range,
)
from yoda_stream.kernels.array_types import Int64Array, RecordArray
from yoda_stream.settings import Settings

_ASSUMED_EVENTS_PER_RECORD = 5
_MIN_SCANNED_OFFSETS = 1000
_MAX_SCANNED_OFFSETS = 500_000
_MAX_TASK_EVENTS = 500_000
# A priority is a record's time, then bits of its key's hash to break ties, then its event count.
_COUNT_MASK = 0xFF
_TIME_SHIFT = 21
_HASH_MASK = (1 << _TIME_SHIFT) - 1 - _COUNT_MASK
_MAX_TIME_MS = (1 << 63 - _TIME_SHIFT) - 1
_NO_CUTOFF = -1


@dataclass(frozen=True)
class RecordSelection:
    """The records to train on."""

    parts: list[OffsetSelection]
    """Each is one task's work."""
    omitted_event_count: int
    """The events of older records. For the offsets that were skipped, it is an estimate."""
    is_estimate: bool


@dataclass
class _PartitionScan:
    """The progress in `partition`, whose offsets from `unread_stop` up to `stop` are scanned."""

    partition: TopicPartition
    start: int
    unread_stop: int
    stop: int
    key_hashes: SpillFile
    offsets: Int64Array
    priorities: Int64Array
    """With `offsets`: the current records with events that are above the cutoff."""
    event_count: int = 0

    def add_records(self, records: RecordArray) -> None:
        """Take the `SCANNED_RECORD`s `records`, which precede all taken before."""
        later_hashes = self.key_hashes.read_bytes(0, self.key_hashes.byte_count)
        hashes = np.concatenate([records["key_hash"], np.frombuffer(later_hashes, np.int64)])
        is_latest = pl.Series(hashes).is_last_distinct().to_numpy()[: len(records)]
        self.key_hashes.append(records["key_hash"][is_latest])
        current = records.compress(is_latest & (records["event_count"] > 0))
        priorities = current["time_ms"].clip(0, _MAX_TIME_MS) << _TIME_SHIFT
        priorities |= current["key_hash"] & _HASH_MASK | current["event_count"]
        self.offsets = np.concatenate([current["offset"], self.offsets])
        self.priorities = np.concatenate([priorities, self.priorities])
        self.event_count += int(current["event_count"].sum())

    def drop_records(self, cutoff: int) -> None:
        """Forget the records whose priority is at most `cutoff`."""
        is_kept = self.priorities > cutoff
        self.offsets = self.offsets[is_kept]
        self.priorities = self.priorities[is_kept]

    def count_selected_events(self) -> int:
        """Return the number of events in the records of `offsets`."""
        return int((self.priorities & _COUNT_MASK).sum())

    def estimate_skipped_events(self) -> float:
        """Return the events before `unread_stop`, at the density of those after it."""
        density = self.event_count / max(self.stop - self.unread_stop, 1)
        return density * (self.unread_stop - self.start)

    def split_selection(self, max_events: int) -> Iterator[OffsetSelection]:
        """Yield the records of `offsets` in parts of about `max_events`."""
        part_numbers = np.cumsum(self.priorities & _COUNT_MASK) // max_events
        for offsets in np.split(self.offsets, np.flatnonzero(np.diff(part_numbers)) + 1):
            if len(offsets):
                yield OffsetSelection(self.partition, offsets)


class RecordSelector:
    """Scans the sessions and history topics of `settings` with `runner`, from `since_ms` on.

    Records within one of `excluded` are left out. `spill` holds the scanned keys.
    """

    def __init__(
        self,
        settings: Settings,
        runner: TaskRunner,
        spill: SpillDirectory,
        excluded: TimeRanges,
        since_ms: int = 0,
    ) -> None:
        self._settings = settings
        self._runner = runner
        self._scan_range = functools.partial(scan_range, settings, excluded)
        self._cutoff = _NO_CUTOFF
        names = TopicNames.from_settings(settings)
        no_records = np.empty(0, np.int64)
        # The end of live sessions is taken first, so one that ends is read twice, not missed.
        self._live_scans, self._history_scans = (
            [
                _PartitionScan(
                    partition, start, stop, stop, spill.create_file(), no_records, no_records
                )
                for partition, start, stop in asyncio.run(self._fetch_ranges(topic, since_ms))
            ]
            for topic in (names.sessions, names.history)
        )
        self._history_topic = names.history
        self._scans = self._live_scans + self._history_scans

    def select_newest(self, max_events: int, fraction: float = 1.0) -> RecordSelection:
        """Return the newest records, up to `max_events` events and then to `fraction` of those."""
        # Log compaction leaves few of this topic's offsets, so a partition is one task.
        self._scan_back([(scan, scan.start) for scan in self._live_scans], max_events, None)
        step = max_events // (_ASSUMED_EVENTS_PER_RECORD * len(self._history_scans))
        step = max(step, _MIN_SCANNED_OFFSETS)
        while targets := self._plan_round(step):
            self._scan_back(targets, max_events, _MAX_SCANNED_OFFSETS)
            step *= 2
        self._limit_events(int(fraction * self._count_selected_events()))
        selected_count = self._count_selected_events()
        skipped_count = round(sum(scan.estimate_skipped_events() for scan in self._scans))
        stored_count = sum(scan.event_count for scan in self._scans) + skipped_count
        task_events = min(selected_count // self._runner.worker_count + 1, _MAX_TASK_EVENTS)
        parts = [part for scan in self._scans for part in scan.split_selection(task_events)]
        return RecordSelection(parts, stored_count - selected_count, skipped_count > 0)

    def _plan_round(self, step: int) -> list[tuple[_PartitionScan, int]]:
        """Return each scan that may have newer events than the cutoff, with its next start."""
        starts = {scan.partition: scan.start for scan in self._history_scans}
        if self._cutoff != _NO_CUTOFF:
            ranges = asyncio.run(
                self._fetch_ranges(self._history_topic, self._cutoff >> _TIME_SHIFT)
            )
            starts |= {partition: start for partition, start, _ in ranges}
        targets = []
        for scan in self._history_scans:
            start = max(starts[scan.partition], scan.start, scan.unread_stop - step)
            if scan.unread_stop == scan.stop:  # A sample gives the density of what is skipped.
                start = min(start, max(scan.stop - _MIN_SCANNED_OFFSETS, scan.start))
            if start < scan.unread_stop:
                targets.append((scan, start))
        return targets

    def _scan_back(
        self, targets: list[tuple[_PartitionScan, int]], max_events: int, max_offsets: int | None
    ) -> None:
        """Extend each scan of `targets` back to its offset, in tasks of up to `max_offsets`."""
        plans = [
            list(_split_range(OffsetRange(scan.partition, start, scan.unread_stop), max_offsets))
            for scan, start in targets
        ]
        results = self._runner.map(self._scan_range, itertools.chain.from_iterable(plans))
        for (scan, start), ranges in zip(targets, plans, strict=True):
            if ranges:
                scan.add_records(np.concatenate(list(itertools.islice(results, len(ranges)))))
                scan.unread_stop = start
                scan.drop_records(self._cutoff)
                self._limit_events(max_events)

    def _count_selected_events(self) -> int:
        return sum(scan.count_selected_events() for scan in self._scans)

    def _limit_events(self, max_events: int) -> None:
        """Raise the cutoff until the selected records hold at most `max_events` events."""
        if (excess_count := self._count_selected_events() - max_events) <= 0:
            return
        priorities = np.concatenate([scan.priorities for scan in self._scans])
        priorities.sort()
        last_dropped = np.cumsum(priorities & _COUNT_MASK).searchsorted(excess_count)
        self._cutoff = priorities.item(last_dropped)
        for scan in self._scans:
            scan.drop_records(self._cutoff)

    async def _fetch_ranges(self, topic: str, since_ms: int) -> list[OffsetRange]:
        async with open_consumer(self._settings) as consumer:
            return [
                OffsetRange(partition, *await fetch_offset_range(consumer, partition, since_ms))
                for partition in await list_partitions(consumer, topic)
            ]


def _split_range(offsets: OffsetRange, max_offsets: int | None) -> Iterable[OffsetRange]:
    partition, start, stop = offsets
    bounds = [*range(start, stop, max_offsets or max(stop, 1)), stop]
    return (OffsetRange(partition, *pair) for pair in itertools.pairwise(bounds))
