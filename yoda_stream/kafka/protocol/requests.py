"""Fetch and Produce, encoded directly in the highest version that the broker shares with us.

aiokafka's generic codec makes a dozen calls for each field of each partition, which would dominate
the cost of processing a single click.
"""

import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec
from aiokafka import TopicPartition

from yoda_stream.kafka.protocol.api_versions import FETCH, PRODUCE
from yoda_stream.kafka.protocol.raw_request import INT32, Buffer, encode_name, read_topic_header

_ALL_REPLICAS = -1
_REPLICATION_TIMEOUT_MS = 15_000
_READ_COMMITTED = 1
_NULL_STRING = b"\xff\xff"

_CONSUMER_REPLICA_ID = -1
_UNKNOWN = -1

_FETCH_SESSION_VERSION = 7
_FETCH_LEADER_EPOCH_VERSION = 9
_FETCH_RACK_VERSION = 11
_FETCH_CLIENT_THROTTLE_VERSION = 8
_PRODUCE_CLIENT_THROTTLE_VERSION = 6
"""Before these two versions, the broker has already delayed the response (KIP-219)."""

_FETCH_REQUEST = struct.Struct(">iiiib")
"""Replica id, max wait, min bytes, max bytes, isolation."""
_FETCH_SESSION = struct.Struct(">ii")
"""Session id and epoch."""
NO_SESSION = (0, -1)
_ONE_TOPIC = INT32.pack(1)
_NO_FORGOTTEN_TOPICS = INT32.pack(0)
_NO_RACK = encode_name("")
_FETCH_POSITION = struct.Struct(">iqqi")
"""Partition, fetch offset, log start offset, max bytes."""
_FETCH_POSITION_WITH_EPOCH = struct.Struct(">iiqqi")
"""The same, with the leader epoch after the partition."""
_FETCH_RESPONSE = struct.Struct(">ihii")
"""Throttle time, error code, session id, topic count."""
_SESSIONLESS_FETCH_RESPONSE = struct.Struct(">ii")
_FETCHED_PARTITION = struct.Struct(">ih8xq8xii")
"""Partition, error code, last stable offset, aborted transaction count, and size of the records.

The aborted transactions precede the size, so it is valid only if there are none.
"""
_FETCHED_PARTITION_WITH_REPLICA = struct.Struct(">ih8xq8xi4xi")
_ABORTED_TRANSACTIONS_START = struct.calcsize(">ih8xq8xi")
_ABORTED_TRANSACTION = struct.Struct(">qq")
_PRODUCE_REQUEST = struct.Struct(">hii")
_PRODUCE_PARTITION = struct.Struct(">ii")
_PRODUCED_PARTITION = struct.Struct(">ih24x")


class AbortedTransaction(NamedTuple):
    """The start of an aborted transaction in one partition."""

    producer_id: int
    first_offset: int


FetchedPartition = tuple[int, int, int, Sequence[AbortedTransaction], Buffer]
"""Partition, error code, last stable offset, aborted transactions, and record batches."""


class FetchResponse(msgspec.Struct):
    """The decoded response to a `RawFetchRequest`."""

    throttle_time_ms: int
    error_code: int
    partitions: list[FetchedPartition]
    session_id: int = 0


class ProduceResponse(dict[tuple[str, int], int]):
    """The error code of each partition."""

    throttle_time_ms = 0


class FetchLimits(NamedTuple):
    """The broker waits up to `wait_ms` for `min_bytes`, and returns about `max_bytes` at most."""

    wait_ms: int
    min_bytes: int
    max_bytes: int
    partition_bytes: int
    """The limit for each partition."""


class RawFetchRequest:
    """Requests the committed records of `topic` from `offsets`, by partition, within `limits`.

    `session` is the id and the epoch of a fetch session.
    """

    api = FETCH

    def __init__(
        self,
        topic: str,
        offsets: dict[int, int],
        limits: FetchLimits,
        session: tuple[int, int] = NO_SESSION,
    ) -> None:
        self._session = session
        self._topic = topic
        self._offsets = offsets
        self._limits = limits

    def encode(self, version: int) -> bytes:
        """Return the body in `version`."""
        wait_ms, min_bytes, max_bytes, size = self._limits
        offsets = self._offsets.items()
        if version >= _FETCH_LEADER_EPOCH_VERSION:
            pack = _FETCH_POSITION_WITH_EPOCH.pack
            positions = [pack(number, _UNKNOWN, start, _UNKNOWN, size) for number, start in offsets]
        else:
            pack = _FETCH_POSITION.pack
            positions = [pack(number, start, _UNKNOWN, size) for number, start in offsets]
        has_session_fields = version >= _FETCH_SESSION_VERSION
        parts = [
            _FETCH_REQUEST.pack(
                _CONSUMER_REPLICA_ID, wait_ms, min_bytes, max_bytes, _READ_COMMITTED
            ),
            _FETCH_SESSION.pack(*self._session) if has_session_fields else b"",
            _ONE_TOPIC,
            encode_name(self._topic),
            INT32.pack(len(positions)),
            *positions,
            _NO_FORGOTTEN_TOPICS if has_session_fields else b"",
            _NO_RACK if version >= _FETCH_RACK_VERSION else b"",
        ]
        return b"".join(parts)

    def decode(self, body: bytes, version: int) -> FetchResponse:
        """Return the response in `body`, which has `version`."""
        if version >= _FETCH_SESSION_VERSION:
            throttle_time_ms, code, session_id, topic_count = _FETCH_RESPONSE.unpack_from(body)
            position = _FETCH_RESPONSE.size
        else:
            throttle_time_ms, topic_count = _SESSIONLESS_FETCH_RESPONSE.unpack_from(body)
            position = _SESSIONLESS_FETCH_RESPONSE.size
            code = 0
            session_id = 0
        if version < _FETCH_CLIENT_THROTTLE_VERSION:
            throttle_time_ms = 0
        if not topic_count:
            return FetchResponse(throttle_time_ms, code, [], session_id)
        _, partition_count, position = read_topic_header(body, position)
        has_replica = version >= _FETCH_RACK_VERSION
        header = _FETCHED_PARTITION_WITH_REPLICA if has_replica else _FETCHED_PARTITION
        read_header = header.unpack_from
        header_bytes = header.size
        partitions: list[FetchedPartition] = []
        for _ in range(partition_count):
            number, error, end, aborted_count, size = read_header(body, position)
            aborted: Sequence[AbortedTransaction] = ()
            if aborted_count > 0:
                start = position + _ABORTED_TRANSACTIONS_START
                entries = body[start : start + aborted_count * _ABORTED_TRANSACTION.size]
                rows = _ABORTED_TRANSACTION.iter_unpack(entries)
                aborted = [AbortedTransaction(*row) for row in rows]
                position += len(entries)
                *_, size = read_header(body, position)
            position += header_bytes
            data: Buffer = b""
            if size > 0:
                data = memoryview(body)[position : position + size]
                position += size
            partitions.append((number, error, end, aborted, data))
        return FetchResponse(throttle_time_ms, code, partitions, session_id)


class RawProduceRequest:
    """Appends the (partition, batch) pairs in `batches` with `acks=all`.

    `transactional_id` is required for transactional batches.
    """

    api = PRODUCE

    def __init__(
        self,
        batches: Iterable[tuple[TopicPartition, Buffer]],
        transactional_id: str | None = None,
    ) -> None:
        topics: dict[str, list[Buffer]] = {}
        for (topic, number), batch in batches:
            topics.setdefault(topic, []).extend(
                [_PRODUCE_PARTITION.pack(number, len(batch)), batch]
            )
        parts: list[Buffer] = [
            encode_name(transactional_id) if transactional_id else _NULL_STRING,
            _PRODUCE_REQUEST.pack(_ALL_REPLICAS, _REPLICATION_TIMEOUT_MS, len(topics)),
        ]
        for topic, pairs in topics.items():
            parts += [encode_name(topic), INT32.pack(len(pairs) // 2), *pairs]
        self._body = b"".join(parts)

    def encode(self, version: int) -> bytes:
        """Return the body, which is the same in each `version`."""
        return self._body

    def decode(self, body: bytes, version: int) -> ProduceResponse:
        """Return the response in `body`, which has `version`."""
        codes = ProduceResponse()
        (topic_count,) = INT32.unpack_from(body)
        position = INT32.size
        for _ in range(topic_count):
            topic, partition_count, position = read_topic_header(body, position)
            for _ in range(partition_count):
                number, code = _PRODUCED_PARTITION.unpack_from(body, position)
                codes[topic, number] = code
                position += _PRODUCED_PARTITION.size
        if version >= _PRODUCE_CLIENT_THROTTLE_VERSION:
            (codes.throttle_time_ms,) = INT32.unpack_from(body, position)
        return codes
