"""An idempotent batch producer: a retry neither duplicates nor reorders records."""

import asyncio
import collections
import functools
import itertools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import msgspec
import numpy as np
from aiokafka import TopicPartition, errors
from aiokafka.protocol.transaction import InitProducerIdRequest

from yoda_stream.kafka.client.cluster import (
    Cluster,
    ConnectionGroup,
    format_partition,
    raise_for_error_code,
)
from yoda_stream.kafka.protocol.batch_encoding import (
    build_batch,
    encode_batch,
    get_batch_body,
    renumber_records,
)
from yoda_stream.kafka.protocol.batch_header import BATCH_BYTES, SEQUENCE_MODULUS
from yoda_stream.kafka.protocol.record_batches import Body, Headers, RecordBatch
from yoda_stream.kafka.protocol.requests import ProduceResponse, RawProduceRequest
from yoda_stream.kernels.array_types import Int64Array

_MAX_QUEUED_BYTES = 8 << 20
_NO_TIMES = np.empty(0, np.int64)
_SUCCESS_CODES = (errors.NoError.errno, errors.DuplicateSequenceNumber.errno)
_PRODUCER_STATE_LOST = (errors.OutOfOrderSequenceNumber.errno, errors.UnknownProducerId.errno)

log = logging.getLogger(__name__)


class _PendingBatch(msgspec.Struct, gc=False):
    """The encoded records of one `queue_body` call, or a part of them."""

    body: Body
    count: int
    appended_ms: Int64Array
    send_index: int

    def split_in_half(self) -> list[_PendingBatch]:
        middle = (self.count + 1) // 2
        parts = RecordBatch(0, 0, 0, self.count, self.body, 0).split(middle)
        part_times = self.appended_ms[:middle], self.appended_ms[middle:]
        return [
            _PendingBatch(
                renumber_records([part.body], part.count), part.count, times, self.send_index
            )
            for part, times in zip(parts, part_times, strict=True)
        ]


@dataclass(eq=False, slots=True)
class _PartitionQueue:
    partition: TopicPartition
    pending: collections.deque[_PendingBatch] = field(default_factory=collections.deque)
    batch_bytes: int = BATCH_BYTES
    in_flight: bool = False
    unacknowledged_count: int = 0
    """How many leading entries of `pending` are unacknowledged. A retry must send the same ones."""
    epoch: int = 0
    sequence: int = 0
    """The sequence number of the first queued record."""


class BatchProducer:
    """Produces to `cluster`. Records queued during one request are sent together in the next.

    Records are retried until acknowledged, when `on_delivery` receives their `appended_ms`. A fatal
    error is passed to `on_failure`.
    """

    def __init__(
        self,
        cluster: Cluster,
        on_failure: Callable[[BaseException], None],
        on_delivery: Callable[[Int64Array], None],
    ) -> None:
        self._cluster = cluster
        self._on_failure = on_failure
        self._on_delivery = on_delivery
        self._queues: dict[tuple[str, int], _PartitionQueue] = {}
        self._nonempty_queues: dict[_PartitionQueue, None] = {}
        self._busy_brokers: set[int] = set()
        """Those with a request in flight, or waiting to retry one."""
        self._is_send_scheduled = False
        self._delivered = asyncio.Event()
        self._producer_id: int | None = None
        self._send_count = 0
        self._queued_bytes = 0

    @property
    def is_full(self) -> bool:
        """Whether callers should stop queueing records."""
        return self._queued_bytes > _MAX_QUEUED_BYTES

    def send_records(
        self,
        topic: str,
        partition: int,
        keys: Sequence[bytes | None],
        values: Sequence[bytes | None],
        headers: Sequence[Headers] | None = None,
    ) -> None:
        """Send one record for each of `keys`, `values` and `headers` to `partition` of `topic`."""
        if not keys:
            return
        body = get_batch_body(encode_batch(keys, values, headers))
        self.queue_body(topic, partition, body, len(keys))
        if not self._is_send_scheduled:
            self._is_send_scheduled = True
            asyncio.get_running_loop().call_soon(self.send_queued)

    def queue_body(
        self,
        topic: str,
        partition: int,
        body: Body,
        count: int,
        appended_ms: Int64Array = _NO_TIMES,
    ) -> None:
        """Queue the `count` encoded records in `body` for `partition` of `topic`.

        The caller must then call `send_queued`. `on_delivery` gets `appended_ms` (int64[count]).
        """
        if (queue := self._queues.get((topic, partition))) is None:
            queue = _PartitionQueue(TopicPartition(topic, partition))
            self._queues[topic, partition] = queue
        self._send_count += 1
        queue.pending.append(_PendingBatch(body, count, appended_ms, self._send_count))
        self._queued_bytes += len(body)
        self._nonempty_queues[queue] = None

    def send_queued(self) -> None:
        """Send the queued records of each broker that has no request in flight."""
        self._is_send_scheduled = False
        queues_by_broker: dict[int, list[_PartitionQueue]] = {}
        for queue in self._nonempty_queues:
            broker = self._cluster.get_leader(queue.partition)
            if not queue.in_flight and broker not in self._busy_brokers:
                queue.in_flight = True
                queues_by_broker.setdefault(broker, []).append(queue)
        try:
            for broker, queues in queues_by_broker.items():
                self._busy_brokers.add(broker)
                self._send_queues(broker, queues)
        except Exception as error:
            self._on_failure(error)

    async def flush(self) -> None:
        """Wait until every record queued before this call is acknowledged."""
        send_index = self._send_count
        while any(queue.pending[0].send_index <= send_index for queue in self._nonempty_queues):
            await self.wait_for_delivery()

    async def wait_for_delivery(self) -> None:
        """Wait for the next produce response."""
        self._delivered.clear()
        await self._delivered.wait()

    def _send_queues(self, broker: int, queues: list[_PartitionQueue]) -> None:
        on_result = functools.partial(self._handle_result, broker, queues)
        if (producer_id := self._producer_id) is None:
            self._cluster.run_in_background(self._fetch_producer_id(broker), on_result)
            return
        request = RawProduceRequest(
            [(queue.partition, self._build_next_batch(queue, producer_id)) for queue in queues]
        )
        self._cluster.submit_request(broker, request, ConnectionGroup.SEND, on_result)

    def _handle_result(
        self, broker: int, queues: list[_PartitionQueue], result: ProduceResponse | Exception | None
    ) -> None:
        """Apply the `result` of sending `queues` to `broker`; None is that of the producer id."""
        try:
            if isinstance(result, Exception):
                raise result
            if result is not None:
                self._apply_codes(queues, result)
        except Exception as error:
            on_result = functools.partial(self._release_broker, broker, queues)
            self._cluster.run_in_background(self._cluster.prepare_retry(error), on_result)
        else:
            self._release_broker(broker, queues, None)

    def _release_broker(
        self, broker: int, queues: list[_PartitionQueue], fatal_error: Exception | None
    ) -> None:
        if fatal_error:
            self._on_failure(fatal_error)
            return
        self._busy_brokers.remove(broker)
        for queue in queues:
            queue.in_flight = False
        if self._nonempty_queues:
            self.send_queued()

    def _apply_codes(self, queues: list[_PartitionQueue], codes: ProduceResponse) -> None:
        failure = 0, ""
        for queue in queues:
            if (code := codes[queue.partition]) in _SUCCESS_CODES:
                for batch in self._remove_sent(queue):
                    queue.sequence = (queue.sequence + batch.count) % SEQUENCE_MODULUS
                    self._on_delivery(batch.appended_ms)
            elif code == errors.MessageSizeTooLargeError.errno:
                self._reduce_batch_size(queue)
            elif code in _PRODUCER_STATE_LOST:
                # As in the Java client (KIP-360). The new epoch also fences delayed requests.
                queue.epoch += 1
                queue.sequence = 0
            else:
                failure = code, format_partition(queue.partition)
        self._delivered.set()
        raise_for_error_code(*failure)

    async def _fetch_producer_id(self, broker: int) -> None:
        request = InitProducerIdRequest(None, 0)
        response = await self._cluster.send_request(broker, request, ConnectionGroup.SEND)
        raise_for_error_code(response.error_code, "requesting a producer id")
        if self._producer_id is None:  # Another broker may have responded first.
            self._producer_id = response.producer_id

    def _build_next_batch(self, queue: _PartitionQueue, producer_id: int) -> bytes:
        pending = queue.pending
        while len(pending[0].body) > queue.batch_bytes and pending[0].count > 1:
            pending.extendleft(reversed(pending.popleft().split_in_half()))
        bodies: list[Body] = []
        size = 0
        count = 0
        for batch in itertools.islice(pending, queue.unacknowledged_count or None):
            size += len(batch.body)
            if bodies and size > queue.batch_bytes:
                break
            bodies.append(batch.body)
            count += batch.count
        queue.unacknowledged_count = len(bodies)
        body = bodies[0] if len(bodies) == 1 else renumber_records(bodies, count)
        return build_batch(body, count, (producer_id, queue.epoch, queue.sequence))

    def _remove_sent(self, queue: _PartitionQueue) -> list[_PendingBatch]:
        sent = [queue.pending.popleft() for _ in range(queue.unacknowledged_count)]
        queue.unacknowledged_count = 0
        for batch in sent:
            self._queued_bytes -= len(batch.body)
        if not queue.pending:
            del self._nonempty_queues[queue]
        return sent

    def _reduce_batch_size(self, queue: _PartitionQueue) -> None:
        """Halve the batch size of `queue` after the broker rejected it; drop a single record."""
        sent = list(itertools.islice(queue.pending, queue.unacknowledged_count))
        size = sum(len(batch.body) for batch in sent)
        if len(sent) > 1 or sent[0].count > 1:
            queue.batch_bytes = size // 2
            queue.unacknowledged_count = 0
        else:
            details = {"partition": format_partition(queue.partition), "bytes": size}
            log.error("dropped a record that exceeds its topic's max.message.bytes", extra=details)
            self._remove_sent(queue)
