"""Consumes one of the shop's source topics, at least once, in a separate consumer group."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterable

from aiokafka import (
    AIOKafkaConsumer,
    ConsumerRebalanceListener,
    ConsumerRecord,
    TopicPartition,
    errors,
)

from yoda_stream.kafka.admin.topics import TopicNames
from yoda_stream.kafka.client.bulk_read import list_partitions
from yoda_stream.kafka.client.cluster import BACKOFF_S, format_partition
from yoda_stream.kafka.client.factory import open_consumer, start_consumer
from yoda_stream.kafka.compat.consumer_patches import drop_rejected
from yoda_stream.kafka.protocol.decompression import RejectionHandler
from yoda_stream.settings import Settings

BATCH_RECORDS = 200
"""A few milliseconds of work, since clicks and the read API wait for it."""
_HEARTBEATS_PER_TIMEOUT = 4

log = logging.getLogger(__name__)


class SourceConsumer(ConsumerRebalanceListener):  # type: ignore[misc]
    """Consumes `topic` on the broker of `settings`.

    Before each commit it awaits `flush`, which must deliver the output of the handled records.
    """

    def __init__(
        self, settings: Settings, topic: str, flush: Callable[[], Awaitable[None]]
    ) -> None:
        self.topic = topic
        self._settings = settings
        # A group for each topic, so that a topic added later is a new group.
        self._group = f"{TopicNames.from_settings(settings).prefix}ingest.{topic}"
        self._flush = flush
        self.on_rejection: RejectionHandler | None = None
        """Called for each batch that is skipped because it exceeds the decompression limits."""
        self._consumer: AIOKafkaConsumer = None
        self._polled: dict[TopicPartition, int] = {}
        self._handled: dict[TopicPartition, int] = {}
        self._committed: dict[TopicPartition, int] = {}
        self.lag: dict[TopicPartition, int] = {}
        """The records left in each assigned partition, as of its latest batch."""

    async def start(self, start_ms: int | None) -> None:
        """Join the group. A new group starts at `start_ms`, or with None at the latest offset."""
        await self._commit_start_offsets(start_ms)
        timeout_ms = int(self._settings.worker.session_timeout_s * 1000)
        self._consumer = await start_consumer(
            self._settings,
            group_id=self._group,
            auto_offset_reset="none",
            session_timeout_ms=timeout_ms,
            heartbeat_interval_ms=timeout_ms // _HEARTBEATS_PER_TIMEOUT,
            fetch_max_bytes=4 << 20,
            metadata_max_age_ms=30_000,
        )
        self._consumer.subscribe([self.topic], listener=self)

    async def poll(self) -> list[ConsumerRecord]:
        """Return up to `BATCH_RECORDS` records; the list is empty after a timeout or a retriable
        error.
        """
        await asyncio.sleep(0)  # `getmany` never yields while it has buffered records.
        try:
            fetched = await self._consumer.getmany(timeout_ms=1000, max_records=BATCH_RECORDS)
        except errors.NoOffsetForPartitionError as error:  # A partition added since we started.
            await self._seek_to_earliest(error.args[0], None)
        except errors.OffsetOutOfRangeError as error:
            for partition, offset in error.args[0].items():
                await self._seek_to_earliest(partition, offset)
        except errors.KafkaError as error:
            if not error.retriable:
                raise
            log.warning("cannot read; retrying", extra={"topic": self.topic, "cause": str(error)})
            await asyncio.sleep(BACKOFF_S)
        else:
            for partition, records in fetched.items():
                position = records[-1].offset + 1
                self._polled[partition] = position
                end = self._consumer.last_stable_offset(partition) or position
                # The last offset of a transactional topic holds a marker, not a record.
                self.lag[partition] = end - position if end > position + 1 else 0
            polled = [record for records in fetched.values() for record in records]
            return drop_rejected(polled, self.on_rejection)
        return []

    def mark_handled(self) -> None:
        """Allow the records polled so far to be committed, since their output is queued."""
        self._handled |= self._polled

    async def complete_batch(self) -> None:
        """Finish the latest poll, after its output has been queued."""
        self.mark_handled()

    async def commit_periodically(self) -> None:
        """Commit every `worker.commit_interval_s`, and log an error if the topic is missing."""
        while True:
            await asyncio.sleep(self._settings.worker.commit_interval_s)
            await self.commit()
            if not self._consumer.partitions_for_topic(self.topic) and self._handled:
                log.error(
                    "the topic is gone, or we may no longer see it", extra={"topic": self.topic}
                )

    async def commit(self) -> None:
        """Flush the output, then commit the offsets of the handled records."""
        offsets = dict(self._handled.items() - self._committed.items())
        if not offsets:
            return
        await self._flush()  # Committing first would lose these records in a crash.
        try:
            await self._consumer.commit(offsets)
        except errors.CommitFailedError, errors.IllegalStateError:
            return  # Their next owner reads them again.
        self._committed |= offsets

    async def stop(self) -> None:
        """Commit, then leave the group."""
        if self._consumer:
            await self.commit()
            await self._consumer.stop()

    async def on_partitions_revoked(self, revoked: Iterable[TopicPartition]) -> None:
        """Commit before the `revoked` partitions are reassigned."""
        await self.commit()
        self._polled = {}
        self._handled = {}
        self._committed = {}
        self.lag = {}

    def on_partitions_assigned(self, assigned: Iterable[TopicPartition]) -> None:
        """Do nothing: the `assigned` partitions resume from their committed offsets."""

    async def _commit_start_offsets(self, start_ms: int | None) -> None:
        """Commit all start offsets of a new group at once, so that no rebalance changes them."""
        async with open_consumer(self._settings, group_id=self._group) as consumer:
            partitions = await list_partitions(consumer, self.topic)
            consumer.assign(partitions)
            consumer.pause(*partitions)
            for partition in partitions:
                if await consumer.committed(partition) is not None:
                    return
            start_offsets = await consumer.end_offsets(partitions)
            if start_ms is not None:
                first_records = await consumer.offsets_for_times(
                    dict.fromkeys(partitions, start_ms)
                )
                start_offsets |= {
                    partition: record.offset
                    for partition, record in first_records.items()
                    if record
                }
            with contextlib.suppress(errors.CommitFailedError):  # Another worker was first.
                await consumer.commit(start_offsets)

    async def _seek_to_earliest(self, partition: TopicPartition, offset: int | None) -> None:
        try:
            earliest = (await self._consumer.beginning_offsets([partition]))[partition]
            self._consumer.seek(partition, earliest)
        except errors.IllegalStateError, errors.KafkaTimeoutError:
            return  # The partition was reassigned, or the next poll tries again.
        if offset is not None:
            details: dict[str, object] = {
                "partition": format_partition(partition),
                "offset": offset,
            }
            if earliest > offset:
                details["gap"] = earliest - offset
                log.error("records aged out unread; going on from the oldest left", extra=details)
            else:
                log.error("the topic ends before our offset; reading it anew", extra=details)
