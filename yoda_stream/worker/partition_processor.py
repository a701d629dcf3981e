"""The lifecycle of one owned partition: fence, restore, commit periodically, release."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass

from yoda_stream.common.metrics import Metrics
from yoda_stream.engine.engine import Engine
from yoda_stream.engine.profiles.tracker import ProfileMode
from yoda_stream.engine.sessions.store import SESSIONS_PER_STEP, SessionChanges
from yoda_stream.errors import BrokerError
from yoda_stream.kafka.admin.topics import TopicNames
from yoda_stream.kafka.client.cluster import Cluster, format_resize_error
from yoda_stream.kafka.client.cursor import Cursor
from yoda_stream.kafka.client.fetcher import Fetcher
from yoda_stream.kafka.client.group import WorkerGroup
from yoda_stream.kafka.client.producer import BatchProducer
from yoda_stream.kafka.client.transactions import FENCING_ERRORS, Pairs
from yoda_stream.kafka.client.types import TopicPartition
from yoda_stream.kafka.protocol.record_batches import KEY_START, POSITIONS_PER_PARTITION, VALUE_SIZE
from yoda_stream.kafka.stores.changelog import Changelog, OffsetMetadata, ProfileProgress
from yoda_stream.kernels.latest_records import LatestRecords
from yoda_stream.settings.worker import WorkerSettings
from yoda_stream.worker.commit_timer import CommitTimer
from yoda_stream.worker.profiles.partition import ProfileFollower, ProfilePartition

_FENCED_RETRY_DELAY_S = 0.5
_MAX_COMMITTED_SOURCES = 80
"""The source partitions of forwards that fit in the broker's 4 KB of offset metadata."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PartitionResources:
    """The components that all partition processors of a worker share."""

    settings: WorkerSettings
    topics: TopicNames
    partition_count: int
    engine: Engine
    metrics: Metrics
    cluster: Cluster
    fetcher: Fetcher
    producer: BatchProducer
    group: WorkerGroup
    profiles: ProfileFollower


class PartitionProcessor:
    """Restores and commits the sessions and the offset of `partition`, using `resources`.

    The sessions always reflect exactly the clicks before the cursor, even after another worker has
    taken the partition. A former owner can thus at worst repeat lists; its next commit is fenced.
    """

    def __init__(self, resources: PartitionResources, partition: int) -> None:
        self.cursor: Cursor | None = None
        """Set while the sessions are restored and being served."""
        self._resources = resources
        self._engine = resources.engine
        self._partition = partition
        self._changelog = Changelog(resources.cluster, resources.topics, partition)
        self._is_released = False
        self._commit_timer = CommitTimer(
            resources.settings.commit_interval_s, partition, resources.partition_count
        )
        self._activity_time = time.monotonic()
        self._committed_offset = -1
        self._profiles: ProfilePartition | None = None
        self._committed_progress: ProfileProgress | None = None
        self._clock_ms = 0
        self._clock_update_time = self._activity_time
        self._latest_forwards: dict[int, tuple[int, int]] = {}
        """By source partition, the source position and append time of its latest forward."""

    @property
    def progress_time(self) -> float:
        """The monotonic time when it last both fetched and committed, or else restored."""
        if self.cursor:
            return min(self._activity_time, self.cursor.requested_at)
        return self._activity_time

    def set_clock(self, appended_ms: int) -> None:
        """Set the partition's clock to `appended_ms`, the append time of its latest record."""
        self._clock_ms = appended_ms
        self._clock_update_time = time.monotonic()

    def admit_forward(self, source_position: int, appended_ms: int) -> bool:
        """Return whether the click forwarded from `source_position` is new, and record it if so.

        Forwards from one partition first arrive in its offset order. The session cannot detect a
        repeat once it has ended, overflowed or been erased. Comparing `appended_ms` too keeps a
        record mirrored from another cluster from blocking this cluster's forwards.
        """
        source_partition = source_position // POSITIONS_PER_PARTITION
        if latest := self._latest_forwards.get(source_partition):
            latest_position, latest_ms = latest
            if source_position <= latest_position and appended_ms <= latest_ms:
                return False
            del self._latest_forwards[source_partition]
        self._latest_forwards[source_partition] = source_position, appended_ms
        return True

    def request_commit(self) -> None:
        """Commit now, without waiting for the commit interval."""
        self._commit_timer.request_commit()

    def release_partition(self) -> None:
        """Stop fetching, and make `run_until_released` return after a final commit."""
        self._is_released = True
        self._stop_fetching()
        self.request_commit()

    async def run_until_released(self) -> None:
        """Restore the sessions and commit periodically; start again after being fenced."""
        while not self._is_released:
            exit_stack = contextlib.AsyncExitStack()
            try:
                await self._resources.group.confirm_assignment()
                await self._commit_periodically(await self._restore_partition(exit_stack))
                return
            except FENCING_ERRORS as error:
                if self._is_released:
                    return
                self._resources.metrics.fenced.inc()
                details = {"partition": self._partition, "cause": type(error).__name__}
                log.warning("commit refused; dropping what it would have saved", extra=details)
            finally:
                self._stop_fetching()
                async with exit_stack:
                    await self._drop_sessions()
            await asyncio.sleep(_FENCED_RETRY_DELAY_S)

    async def _drop_sessions(self) -> None:
        try:
            while self._engine.sessions.drop_partition(self._partition, SESSIONS_PER_STEP):  # noqa: ASYNC110
                await asyncio.sleep(0)
        finally:  # Even if canceled: the next restore needs an empty partition.
            self._engine.sessions.drop_partition(self._partition)

    async def _restore_partition(self, exit_stack: contextlib.AsyncExitStack) -> Cursor:
        resources = self._resources
        start_time = time.monotonic()
        topic = resources.topics.clicks
        offset, metadata = await self._changelog.init_transactions()
        if metadata.partitions and metadata.partitions != resources.partition_count:
            raise BrokerError(
                format_resize_error(topic, metadata.partitions, resources.partition_count)
            )
        self.set_clock(metadata.clock_ms)
        self._latest_forwards = dict(metadata.forwards)
        if self._engine.profiles.mode == ProfileMode.PARTITIONED:
            self._profiles = await exit_stack.enter_async_context(
                resources.profiles.open_partition(self._partition, metadata.profiles, offset)
            )
        record_count = await self._load_sessions()
        if self._profiles:
            await self._profiles.wait_for_short_load()
        # This fails if another worker fenced us meanwhile: the sessions may be ahead of `offset`.
        await self._commit_state(SessionChanges([], []), {}, offset, metadata.clock_ms)
        self._activity_time = time.monotonic()
        self.cursor = resources.fetcher.assign_partition(
            TopicPartition(topic, self._partition), offset
        )
        self.cursor.lease_end = self._activity_time + resources.settings.session_timeout_s
        resources.metrics.restore_seconds.observe(self._activity_time - start_time)
        details = {"partition": self._partition, "offset": offset, "records": record_count}
        log.info("partition restored", extra=details)
        return self.cursor

    async def _load_sessions(self) -> int:
        """Load the changelog into the engine, and return the number of records read.

        Only each session's last record is decoded: before log compaction, most are outdated.
        """
        latest = LatestRecords()
        async for records in self._changelog.read_records():
            latest.add_records(records.data, records.table[KEY_START : VALUE_SIZE + 1])
            self._activity_time = time.monotonic()
        for values in latest.iterate_values(SESSIONS_PER_STEP):
            self._engine.restore_sessions(self._partition, values)
            self._activity_time = time.monotonic()
            await asyncio.sleep(0)
        return latest.record_count

    async def _commit_periodically(self, cursor: Cursor) -> None:
        resources = self._resources
        record_count = 0
        position = cursor.position
        is_final = False
        while not is_final:
            is_requested = await self._commit_timer.wait_until_due(record_count)
            is_final = self._is_released
            start_time = time.monotonic()
            # The lease expires if the worker was paused or disconnected, and so maybe replaced.
            must_verify_ownership = start_time > cursor.lease_end or (is_requested and not is_final)
            record_count = cursor.position - position
            position = cursor.position
            is_deferred = self._commit_timer.defer_commit(
                record_count, position - self._committed_offset
            )
            if is_final or must_verify_ownership or not is_deferred:
                await self._commit_changes(cursor, even_if_empty=must_verify_ownership)
            self._activity_time = time.monotonic()
            if self._activity_time > cursor.lease_end:
                resources.fetcher.interrupt_poll()
            cursor.lease_end = start_time + resources.settings.session_timeout_s

    async def _commit_changes(self, cursor: Cursor, even_if_empty: bool) -> None:
        """Drain the changes, flush their lists, then commit. Any other order can lose data."""
        start_time = time.monotonic()
        now_ms = self._clock_ms
        if now_ms and cursor.caught_up:
            # The broker's clock has advanced at least this far, whatever our wall clock says.
            now_ms += int(1000 * max(0, cursor.requested_at - self._clock_update_time))
        if self._engine.sessions.expire_idle(self._partition, now_ms) == SESSIONS_PER_STEP:
            self.request_commit()  # More sessions may have expired.
        changes = self._engine.sessions.drain_changes(self._partition)
        offset = cursor.position
        has_changes = bool(changes.sessions or changes.ended) or offset != self._committed_offset
        profile_records: Mapping[int, Pairs] = {}
        if self._profiles:
            profile_records = self._profiles.prepare_commit(changes.ended, now_ms)
            has_changes |= self._profiles.progress != self._committed_progress
        if has_changes or even_if_empty:
            await self._commit_state(changes, profile_records, offset, now_ms)
            self._resources.metrics.commit_seconds.observe(time.monotonic() - start_time)

    async def _commit_state(
        self,
        changes: SessionChanges,
        profile_records: Mapping[int, Pairs],
        offset: int,
        clock_ms: int,
    ) -> None:
        forwards = list(self._latest_forwards.items())[-_MAX_COMMITTED_SOURCES:]
        progress = self._profiles.copy_progress() if self._profiles else None
        partition_count = self._resources.partition_count
        metadata = OffsetMetadata(partition_count, clock_ms, dict(forwards), progress)
        await self._resources.producer.flush()
        await self._changelog.commit_transaction(
            changes.sessions, changes.ended, offset, metadata, profile_records
        )
        self._committed_offset = offset
        self._committed_progress = progress

    def _stop_fetching(self) -> None:
        if self.cursor:
            self._resources.fetcher.unassign_partition(self.cursor)
            self.cursor = None
