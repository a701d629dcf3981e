"""The set of partitions that a worker owns, kept equal to its group assignment."""

import asyncio
import logging
import time
from collections.abc import Sequence

from yoda_stream.common.metrics import Metrics
from yoda_stream.engine.engine import Engine
from yoda_stream.kafka.admin.topics import TopicNames
from yoda_stream.kafka.client.cluster import Cluster, ConnectionGroup
from yoda_stream.kafka.client.fetcher import Fetcher
from yoda_stream.kafka.client.group import WorkerGroup
from yoda_stream.kafka.client.producer import BatchProducer
from yoda_stream.settings import Settings
from yoda_stream.worker.partition_processor import PartitionProcessor, PartitionResources
from yoda_stream.worker.profiles.partition import ProfileFollower
from yoda_stream.worker.task_supervisor import TaskSupervisor

_FINAL_COMMIT_TIMEOUT_S = 5
_HANDOVER_DELAY_S = 0.25
"""Time for the previous owner's final commit. Fencing it sooner is safe, but repeats its lists."""

log = logging.getLogger(__name__)


class PartitionManager:
    """Runs a `PartitionProcessor` for each partition that the group assigns to this worker.

    Args:
        settings: The worker's settings.
        engine: Holds the sessions of the owned partitions.
        metrics: Receives restore, commit and fencing measurements.
        cluster: The connections to Kafka.
        producer: Flushed before each commit.
        supervisor: Runs the processors. After a failure there, nothing more is committed.
        address: This worker's advertised address.
        partition_count: The number of partitions of the `clicks` topic.
    """

    def __init__(
        self,
        settings: Settings,
        engine: Engine,
        metrics: Metrics,
        cluster: Cluster,
        producer: BatchProducer,
        supervisor: TaskSupervisor,
        address: str,
        partition_count: int,
    ) -> None:
        self.partition_count = partition_count
        self.fetcher = Fetcher(
            cluster, ConnectionGroup.CLICKS, metrics.aged_out.inc, settings.worker.linger_s
        )
        self.group = WorkerGroup(settings, address, partition_count, self._apply_assignment)
        self.is_closing = False
        topics = TopicNames.from_settings(settings)
        self.profiles = ProfileFollower(engine.profiles, cluster, producer, topics, supervisor)
        self._resources = PartitionResources(
            settings=settings.worker,
            topics=topics,
            partition_count=partition_count,
            engine=engine,
            metrics=metrics,
            cluster=cluster,
            fetcher=self.fetcher,
            producer=producer,
            group=self.group,
            profiles=self.profiles,
        )
        self._supervisor = supervisor
        self._processors: dict[int, PartitionProcessor] = {}
        self._locks = [asyncio.Lock() for _ in range(partition_count)]
        self._tasks: dict[PartitionProcessor, asyncio.Task[None]] = {}
        # A failure may leave a batch half applied, and that state must not be committed.
        supervisor.add_failure_callback(self._abort_all)

    @property
    def has_joined_group(self) -> bool:
        """Whether the worker has received an assignment."""
        return bool(self.group.assignment.round)

    @property
    def owner_addresses(self) -> Sequence[str]:
        """The address of each partition's owner, as of the latest rebalance."""
        return self.group.assignment.owners

    def get_processor(self, partition: int) -> PartitionProcessor:
        """Return the processor of `partition`, which must be owned."""
        return self._processors[partition]

    def is_owned(self, partition: int) -> bool:
        """Return whether `partition` is assigned to this worker."""
        return partition in self._processors

    def is_serving(self, partition: int) -> bool:
        """Return whether `partition` is owned and its sessions are restored."""
        processor = self._processors.get(partition)
        return bool(processor and processor.cursor)

    def list_owned(self) -> list[int]:
        """Return the owned partitions, in the order of their assignment."""
        return list(self._processors)

    def list_restoring(self) -> list[int]:
        """Return the sorted owned partitions whose sessions are not yet restored."""
        return sorted(
            partition for partition, processor in self._processors.items() if not processor.cursor
        )

    def list_stalled(self, timeout_s: float) -> list[int]:
        """Return the sorted owned partitions that have made no progress for `timeout_s`."""
        durations = self.get_stall_durations()
        return sorted(partition for partition in durations if durations[partition] > timeout_s)

    def get_stall_durations(self) -> dict[int, float]:
        """Return the seconds since each owned partition last made progress."""
        now = time.monotonic()
        return {
            partition: now - processor.progress_time
            for partition, processor in self._processors.items()
        }

    def get_lags(self) -> dict[int, int]:
        """Return the number of unprocessed records of each restored partition."""
        return {
            partition: max(0, cursor.end - cursor.position)
            for partition, processor in self._processors.items()
            if (cursor := processor.cursor)
        }

    def has_overdue_fetch(self, timeout_s: float) -> bool:
        """Return whether the last completed fetch of any partition is older than `timeout_s`."""
        cutoff = time.monotonic() - timeout_s
        cursors = (processor.cursor for processor in self._processors.values())
        return any(cursor and cursor.requested_at < cutoff for cursor in cursors)

    async def close(self) -> None:
        """Stop fetching, and commit what was processed."""
        self._release_all()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    def _abort_all(self) -> None:
        """Stop at once, without a final commit."""
        self._release_all()
        for task in self._tasks.values():
            task.cancel()

    def _apply_assignment(self) -> None:
        if self.is_closing:
            return
        assigned = self.group.partitions
        for partition in self._processors.keys() - assigned:
            self._release_partition(partition)
        for partition in assigned:
            if processor := self._processors.get(partition):
                # If another worker owned the partition meanwhile, this commit is fenced.
                processor.request_commit()
            else:
                self._acquire_partition(partition)
        log.info("partitions assigned", extra={"partitions": assigned})

    def _acquire_partition(self, partition: int) -> None:
        processor = PartitionProcessor(self._resources, partition)
        self._processors[partition] = processor
        task = self._supervisor.spawn_task(self._run_processor(processor, partition))
        self._tasks[processor] = task
        task.add_done_callback(lambda _: self._tasks.pop(processor))

    async def _run_processor(self, processor: PartitionProcessor, partition: int) -> None:
        if partition in self.group.assignment.handed_over:
            await asyncio.sleep(_HANDOVER_DELAY_S)
        async with self._locks[partition]:  # Our previous processor may still be committing.
            await processor.run_until_released()

    def _release_all(self) -> None:
        self.is_closing = True
        for partition in self.list_owned():
            self._release_partition(partition)

    def _release_partition(self, partition: int) -> None:
        processor = self._processors.pop(partition)
        if task := self._tasks.get(processor):
            if processor.cursor:
                asyncio.get_running_loop().call_later(_FINAL_COMMIT_TIMEOUT_S, task.cancel)
            else:
                task.cancel()
        processor.release_partition()
