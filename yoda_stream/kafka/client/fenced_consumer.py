"""A source consumer whose output keeps its order when a partition changes owner."""

import asyncio
import collections
import logging
from collections.abc import Awaitable, Callable, Iterable

from aiokafka import ConsumerRecord, TopicPartition

from yoda_stream.kafka.client.cluster import BACKOFF_S, Cluster, format_partition
from yoda_stream.kafka.client.source_consumer import BATCH_RECORDS, SourceConsumer
from yoda_stream.kafka.client.transactions import FENCING_ERRORS, Pairs, TransactionalProducer
from yoda_stream.kafka.compat.internals import confirm_membership
from yoda_stream.settings import Settings

_MAX_TRANSACTION_BYTES = 2 << 20

log = logging.getLogger(__name__)


class FencedSourceConsumer(SourceConsumer):
    """A `SourceConsumer` that writes its output to `destination` through `cluster`.

    Each source partition has a transactional id. A new owner fences the previous one before its
    first write, so a worker that was frozen or throttled cannot append older records after it.
    `settings`, `topic` and `flush` are those of the base class.
    """

    def __init__(
        self,
        settings: Settings,
        topic: str,
        flush: Callable[[], Awaitable[None]],
        cluster: Cluster,
        destination: TopicPartition,
    ) -> None:
        super().__init__(settings, topic, flush)
        self._cluster = cluster
        self._destination = destination
        self._producers: dict[int, TransactionalProducer] = {}
        self._output = collections.defaultdict[int, list[tuple[bytes, bytes | None]]](list)
        self._output_bytes = 0
        self._is_revoked = False
        """Whether a rebalance has begun since the latest poll."""
        self._has_backlog = False
        self.rebalance_count = 0
        """As of the latest poll. After a rebalance, `destination` may lack our queued output."""

    async def poll(self) -> list[ConsumerRecord]:
        """Return the next records, as the base class does."""
        records = await super().poll()
        if self._is_revoked:
            self.rebalance_count += 1
        self._is_revoked = False
        self._has_backlog = len(records) == BATCH_RECORDS
        return records

    def queue_output(self, partition: int, key: bytes, value: bytes | None) -> None:
        """Queue the `key` and `value` that a record of the latest poll from `partition` yields."""
        if not self._is_revoked:
            self._output[partition].append((key, value))
            self._output_bytes += len(key) + len(value or b"")

    async def complete_batch(self) -> None:
        """Write the queued output, and then allow its records to be committed.

        During a backlog, the output of several polls shares a transaction.
        """
        if self._has_backlog and 0 < self._output_bytes < _MAX_TRANSACTION_BYTES:
            return
        while self._output:
            await self._write_transaction(*self._output.popitem())
        self._output_bytes = 0
        if not self._is_revoked:
            await super().complete_batch()

    async def on_partitions_revoked(self, revoked: Iterable[TopicPartition]) -> None:
        """Drop the unwritten output of `revoked`, whose next owners read its records again."""
        self._is_revoked = True
        self._polled.clear()
        self._output.clear()
        self._output_bytes = 0
        self._producers.clear()
        await super().on_partitions_revoked(revoked)

    async def _write_transaction(self, partition: int, pairs: Pairs) -> None:
        while producer := await self._acquire_producer(partition):
            try:
                await producer.write_records({self._destination: pairs})
                await producer.commit_transaction()
            except FENCING_ERRORS:
                self._producers.pop(partition, None)
                source = format_partition(TopicPartition(self.topic, partition))
                log.warning("ingest was fenced; checking ownership", extra={"partition": source})
            else:
                return

    async def _acquire_producer(self, partition: int) -> TransactionalProducer | None:
        """Return the producer of `partition`, or None if the partition has been revoked.

        Ownership is confirmed after fencing, so any later owner fences this producer in turn.
        """
        if self._is_revoked or partition in self._producers:
            return self._producers.get(partition)
        producer = TransactionalProducer(self._cluster, f"{self._group}-{partition}")
        await producer.init_transactions()
        while not (self._is_revoked or await confirm_membership(self._consumer)):  # noqa: ASYNC110
            await asyncio.sleep(BACKOFF_S)
        if not self._is_revoked:
            self._producers[partition] = producer
        return self._producers.get(partition)
