"""One owned partition of the profiles topic: loading it, following it and releasing it."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from dataclasses import dataclass

import msgspec

from yoda_stream.common.clock import get_epoch_ms
from yoda_stream.engine.profiles.entries import ProfileRecord
from yoda_stream.engine.profiles.store import group_records
from yoda_stream.engine.profiles.tracker import ProfileTracker
from yoda_stream.kafka.admin.topics import TopicNames
from yoda_stream.kafka.client.cluster import EARLIEST, LATEST, Cluster, ConnectionGroup
from yoda_stream.kafka.client.cursor import Cursor
from yoda_stream.kafka.client.fetcher import Fetcher
from yoda_stream.kafka.client.partition_reader import RECORDS_PER_STEP, read_partition
from yoda_stream.kafka.client.producer import BatchProducer
from yoda_stream.kafka.client.types import TopicPartition
from yoda_stream.kafka.protocol.profile_messages import LOOKUP_HEADER, decode_messages
from yoda_stream.kafka.protocol.record_batches import OFFSET, RecordTable
from yoda_stream.kafka.stores.changelog import ProfileProgress
from yoda_stream.worker.profiles.exchange import ProfileExchange
from yoda_stream.worker.profiles.seeding import build_seed_records
from yoda_stream.worker.task_supervisor import TaskSupervisor

_SHORT_LOAD_OFFSETS = 20_000
_SHORT_LOAD_TIMEOUT_S = 1
"""A short load takes milliseconds, unless an open transaction blocks it."""
_DEVICES_PER_STEP = 200

log = logging.getLogger(__name__)


class ProfileFollower:
    """Applies the owned partitions of the profiles topic in `names` to the store of `tracker`.

    It reads from `cluster` and writes through `producer`. `supervisor` runs the background tasks.
    """

    def __init__(
        self,
        tracker: ProfileTracker,
        cluster: Cluster,
        producer: BatchProducer,
        names: TopicNames,
        supervisor: TaskSupervisor,
    ) -> None:
        self.tracker = tracker
        self.cluster = cluster
        self.producer = producer
        self.names = names
        self.supervisor = supervisor
        self.exchange = ProfileExchange(tracker, producer, names)
        self.fetcher = Fetcher(cluster, ConnectionGroup.PROFILES)
        self.partitions: dict[int, ProfilePartition] = {}

    async def follow_topic(self) -> None:
        """Apply records as they arrive, a few milliseconds of work at a time."""
        try:
            while True:
                await self.fetcher.poll()
                for partition in list(self.partitions.values()):
                    while partition.apply_step():  # noqa: ASYNC110
                        await asyncio.sleep(0)
        finally:
            self.fetcher.close()

    @contextlib.asynccontextmanager
    async def open_partition(
        self, number: int, progress: ProfileProgress | None, clicks_offset: int
    ) -> AsyncIterator[ProfilePartition]:
        """Hold the profiles of partition `number`, which load in the background.

        `progress` was committed with `clicks_offset`. Without it, history is added to profiles.
        """
        topic_partition = TopicPartition(self.names.profiles, number)
        start = await self.cluster.fetch_offset(topic_partition, EARLIEST)
        end = await self.cluster.fetch_offset(topic_partition, LATEST)
        if progress is None or progress.joined_offset > end:  # The topic is new, or was recreated.
            history = TopicPartition(self.names.history, number)
            progress = ProfileProgress(seed_stop=await self.cluster.fetch_offset(history, LATEST))
        cursor = self.fetcher.assign_partition(topic_partition, start)
        partition = ProfilePartition(self, number, cursor, end, progress, clicks_offset)
        self.partitions[number] = partition
        try:
            partition.restart_seeding()
            partition.apply_step()
            yield partition
        finally:
            del self.partitions[number]
            partition.close()
            await self._drop_profiles(number)

    async def _drop_profiles(self, number: int) -> None:
        steps = self.tracker.drop_partition(number)
        try:
            for _ in steps:
                await asyncio.sleep(0)
        finally:  # Even if canceled: the next load needs an empty partition.
            list(steps)


@dataclass(eq=False)
class ProfilePartition:
    """The profiles of partition `number`, which `follower` reads through `cursor`.

    They are loaded once it reaches `load_stop`. Until then lookups are deferred: `progress` keeps
    the offset of the first, and whoever completes the load rereads `clicks` from there.
    """

    follower: ProfileFollower
    number: int
    cursor: Cursor
    load_stop: int
    progress: ProfileProgress
    deferred_stop: int
    """An offset of `clicks` after every deferred lookup."""

    def __post_init__(self) -> None:
        self.loaded = asyncio.Event()
        self._is_closed = False
        self._join_keys: list[bytes] = []
        self._seeding_task: asyncio.Task[None] | None = None
        self._lookup_task: asyncio.Task[None] | None = None

    def apply_step(self) -> bool:
        """Apply some fetched records, or send some joins; return whether there was any work."""
        if self._is_closed:
            return False
        store = self.follower.tracker.store
        if batches := self.cursor.take_batches(RECORDS_PER_STEP):
            records = RecordTable.from_batches(batches)
            join_keys = store.apply_records([(k, v) for k, v in records.get_pairs() if k])
            if records.table[OFFSET, -1] >= self.progress.joined_offset:
                self._join_keys += join_keys
            return True
        if self.cursor.position < self.load_stop:
            return False
        if not self.loaded.is_set():
            self._complete_load()
        # Joins wait for the end of the partition, where an erasure's tombstones have been applied.
        if self._join_keys and self.cursor.caught_up:
            keys = self._join_keys[-_DEVICES_PER_STEP:]
            del self._join_keys[-_DEVICES_PER_STEP:]
            self.follower.exchange.send_entries(store.build_joins(keys))
            return True
        if not self._join_keys:
            self.progress.joined_offset = self.cursor.position
        return False

    async def wait_for_short_load(self) -> None:
        """Wait for the load if little is left, which spares the first sessions their lookups."""
        if self.load_stop - self.cursor.position < _SHORT_LOAD_OFFSETS:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_SHORT_LOAD_TIMEOUT_S):
                    await self.loaded.wait()

    def admit_lookups(self, offset: int) -> bool:
        """Return whether the lookups at `offset` of `clicks` can be answered; else defer them."""
        if not self.loaded.is_set():
            if self.progress.lookups_offset is None:
                self.progress.lookups_offset = offset
            self.deferred_stop = offset + 1
        return self.loaded.is_set()

    def prepare_commit(
        self, ended: list[tuple[bytes, bytes]], now_ms: int
    ) -> dict[int, list[ProfileRecord]]:
        """Return, by partition, the records to commit with the sessions `ended` at `now_ms`."""
        tracker = self.follower.tracker
        tracker.store.expire_entries(self.number, now_ms)
        if not (records := tracker.drain_records(self.number, ended, now_ms)):
            return {}
        groups = group_records(records, tracker.store.partition_count)
        # The next session of the same id then need not wait for the commit.
        tracker.store.apply_records(groups.get(self.number, []))
        return groups

    def copy_progress(self) -> ProfileProgress:
        """Return the progress to commit once the producer has been flushed."""
        return msgspec.structs.replace(self.progress)

    def restart_seeding(self) -> None:
        """Start adding history to profiles anew, if that is unfinished. An erasure calls this."""
        if self._seeding_task:
            self._seeding_task.cancel()
        if self.progress.seed_stop:
            self._seeding_task = self.follower.supervisor.spawn_task(self._seed_profiles())

    def close(self) -> None:
        """Stop reading and writing."""
        self._is_closed = True
        self.follower.tracker.is_loaded[self.number] = False
        self.follower.fetcher.unassign_partition(self.cursor)
        for task in filter(None, (self._seeding_task, self._lookup_task)):
            task.cancel()

    def _complete_load(self) -> None:
        self.loaded.set()
        self.follower.tracker.is_loaded[self.number] = True
        log.info("profiles restored", extra={"partition": self.number, "offset": self.load_stop})
        if (start := self.progress.lookups_offset) is not None:
            self._lookup_task = self.follower.supervisor.spawn_task(self._answer_deferred(start))

    async def _answer_deferred(self, start: int) -> None:
        follower = self.follower
        clicks = TopicPartition(follower.names.clicks, self.number)
        async for records in read_partition(follower.cluster, clicks, self.deferred_stop, start):
            indexes = [index for index, _ in records.find_headers(LOOKUP_HEADER)]
            for _, value in records._replace(table=records.table[:, indexes]).get_pairs():
                with contextlib.suppress(ValueError):  # It became a dead letter when first read.
                    follower.exchange.answer_lookups(decode_messages(value), get_epoch_ms())
            await follower.producer.flush()
        self.progress.lookups_offset = None

    async def _seed_profiles(self) -> None:
        follower = self.follower
        history = TopicPartition(follower.names.history, self.number)
        record_count = 0
        async for records in build_seed_records(follower.cluster, history, self.progress.seed_stop):
            follower.exchange.send_entries(records)
            record_count += len(records)
            await follower.producer.flush()
        self.progress.seed_stop = 0
        details = {"partition": self.number, "records": record_count}
        log.info("profiles built from history", extra=details)
