"""A transactional producer, which the next producer with the same id fences."""

import bisect
import collections
import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence

from aiokafka import TopicPartition, errors
from aiokafka.client import CoordinationType
from aiokafka.protocol import transaction

from yoda_stream.kafka.client.cluster import Cluster, ConnectionGroup, Coordinator
from yoda_stream.kafka.protocol.batch_encoding import encode_batch
from yoda_stream.kafka.protocol.batch_header import BATCH_BYTES, SEQUENCE_MODULUS
from yoda_stream.kafka.protocol.requests import RawProduceRequest
from yoda_stream.kafka.protocol.transaction_requests import TransactionRequestBuilder

Pairs = Sequence[tuple[bytes, bytes | None]]

FENCING_ERRORS = (
    errors.InvalidProducerEpoch,
    errors.InvalidProducerIdMapping,
    errors.InvalidTxnState,
    errors.OutOfOrderSequenceNumber,
    errors.UnknownProducerId,
)
"""Another worker or a transaction timeout fenced this producer; call `init_transactions` again."""

_TRANSACTION_TIMEOUT_MS = 60_000
_MAX_BATCH_RECORDS = 2000
_RECORD_OVERHEAD_BYTES = 16


class TransactionalProducer:
    """Writes transactions as `transactional_id` through `cluster`.

    Once it has been fenced, its methods raise one of `FENCING_ERRORS`.
    """

    def __init__(self, cluster: Cluster, transactional_id: str) -> None:
        self._cluster = cluster
        self._transactional_id = transactional_id
        self._coordinator = Coordinator(CoordinationType.TRANSACTION, transactional_id)

    async def init_transactions(self) -> None:
        """Fence every previous producer, and wait until any open transaction of theirs ends."""
        request = transaction.InitProducerIdRequest(self._transactional_id, _TRANSACTION_TIMEOUT_MS)
        response = await self._cluster.send_with_retry(self._coordinator, request)
        self._producer = response.producer_id, response.producer_epoch
        self._requests = TransactionRequestBuilder(self._transactional_id, *self._producer)
        self._sequences = collections.Counter[TopicPartition]()

    async def write_records(self, writes: Mapping[TopicPartition, Pairs]) -> None:
        """Add the (key, value) pairs of each partition in `writes` to the transaction."""
        encoders = {
            partition: self._encode_batches(partition, pairs)
            for partition, pairs in writes.items()
            if pairs
        }
        if encoders:
            request = self._requests.build_add_partitions(list(encoders))
            await self._cluster.send_with_retry(self._coordinator, request)
        while batches := {
            partition: batch
            for partition, encoder in encoders.items()
            if (batch := next(encoder, None))
        }:
            await self._append_batches(batches)

    async def write_offset(
        self, group: str, partition: TopicPartition, offset: int, metadata: str
    ) -> None:
        """Add the `offset` of `group` in `partition`, with `metadata`, to the transaction."""
        request = self._requests.build_add_offsets(group)
        await self._cluster.send_with_retry(self._coordinator, request)
        request = self._requests.build_offset_commit(group, partition, offset, metadata)
        await self._cluster.send_with_retry(Coordinator(CoordinationType.GROUP, group), request)

    async def commit_transaction(self) -> None:
        """Commit all that was written since the previous commit."""
        await self._cluster.send_with_retry(self._coordinator, self._requests.build_commit())

    def _encode_batches(self, partition: TopicPartition, pairs: Pairs) -> Iterator[bytearray]:
        """Yield the batches of `pairs`. Their sequence numbers make a retry idempotent."""
        while pairs:
            keys, values = zip(*pairs[:_MAX_BATCH_RECORDS], strict=True)
            count = _count_fitting_records(keys, values)
            sequence = self._sequences[partition]
            yield encode_batch(keys[:count], values[:count], producer=(*self._producer, sequence))
            self._sequences[partition] = (sequence + count) % SEQUENCE_MODULUS
            pairs = pairs[count:]

    async def _append_batches(self, batches: dict[TopicPartition, bytearray]) -> None:
        """Send `batches` in one request to each leader, and retry each that fails separately."""
        partitions_by_broker = collections.defaultdict(list)
        for partition in batches:
            partitions_by_broker[self._cluster.get_leader(partition)].append(partition)
        codes: dict[TopicPartition, int] = {}
        for broker, partitions in partitions_by_broker.items():
            pairs = [(partition, batches[partition]) for partition in partitions]
            request = RawProduceRequest(pairs, self._transactional_id)
            with contextlib.suppress(errors.KafkaError):
                codes |= await self._cluster.send_request(broker, request, ConnectionGroup.COMMIT)
        for partition, batch in batches.items():
            if codes.get(partition) != errors.NoError.errno:
                request = RawProduceRequest([(partition, batch)], self._transactional_id)
                await self._cluster.send_with_retry(partition, request, dict.values)


def _count_fitting_records(keys: Sequence[bytes], values: Sequence[bytes | None]) -> int:
    """Count the leading records that fit in a batch: at least one."""
    pairs = zip(keys, values, strict=True)
    sizes = [len(key) + len(value or b"") + _RECORD_OVERHEAD_BYTES for key, value in pairs]
    return max(1, bisect.bisect(list(itertools.accumulate(sizes)), BATCH_BYTES))
