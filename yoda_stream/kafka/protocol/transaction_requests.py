"""The four requests of every commit, in version 0, encoded directly as those in `requests`."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from aiokafka import TopicPartition, errors

from yoda_stream.kafka.protocol.api_versions import (
    ADD_OFFSETS_TO_TXN,
    ADD_PARTITIONS_TO_TXN,
    END_TXN,
    TXN_OFFSET_COMMIT,
    Api,
)
from yoda_stream.kafka.protocol.raw_request import (
    INT32,
    encode_name,
    encode_string,
    read_topic_header,
)

_PRODUCER = struct.Struct(">qh")
"""Id and epoch."""
_SINGLE_PARTITION = struct.Struct(">ii")
"""A partition count of 1, and the partition."""
_OFFSET = struct.Struct(">q")
_COMMIT = b"\x01"
_RESPONSE = struct.Struct(">ih")
"""Throttle time, error code."""
_PARTITIONED_RESPONSE = struct.Struct(">ii")
"""Throttle time, topic count."""
_PARTITION_ERROR_CODE = struct.Struct(">4xh")


class TransactionResponse(NamedTuple):
    """The decoded response to a `TransactionRequest`."""

    throttle_time_ms: int
    error_code: int
    """In a response with a code for each partition, that of the partition that caused a failure."""


class TransactionRequest:
    """A `RawRequest` of `api`, whose body is the concatenation of `parts`."""

    def __init__(self, api: Api, *parts: bytes) -> None:
        self.api = api
        self._body = b"".join(parts)

    def encode(self, version: int) -> bytes:
        """Return the body. `version` is always 0."""
        return self._body

    def decode(self, body: bytes, version: int) -> TransactionResponse:
        """Return the response in `body`. `version` is always 0."""
        if self.api in (ADD_OFFSETS_TO_TXN, END_TXN):
            return TransactionResponse(*_RESPONSE.unpack_from(body))
        throttle_time_ms, topic_count = _PARTITIONED_RESPONSE.unpack_from(body)
        position = _PARTITIONED_RESPONSE.size
        error_code = 0
        for _ in range(topic_count):
            _, partition_count, start = read_topic_header(body, position)
            position = start + partition_count * _PARTITION_ERROR_CODE.size
            for (code,) in _PARTITION_ERROR_CODE.iter_unpack(body[start:position]):
                # One partition's error makes the broker skip the others.
                if code and error_code in (0, errors.OperationNotAttempted.errno):
                    error_code = code
        return TransactionResponse(throttle_time_ms, error_code)


class TransactionRequestBuilder:
    """Builds the requests of the producer with `transactional_id`, `producer_id` and `epoch`."""

    def __init__(self, transactional_id: str, producer_id: int, epoch: int) -> None:
        self._transactional_id = encode_string(transactional_id)
        self._producer = _PRODUCER.pack(producer_id, epoch)
        self._prefix = self._transactional_id + self._producer

    def build_add_partitions(self, partitions: Sequence[TopicPartition]) -> TransactionRequest:
        """Return the request that adds `partitions` to the transaction."""
        count = INT32.pack(len(partitions))
        encoded = map(_encode_partition, partitions)
        return TransactionRequest(ADD_PARTITIONS_TO_TXN, self._prefix, count, *encoded)

    def build_add_offsets(self, group: str) -> TransactionRequest:
        """Return the request that adds the offsets of `group` to the transaction."""
        return TransactionRequest(ADD_OFFSETS_TO_TXN, self._prefix, encode_name(group))

    def build_offset_commit(
        self, group: str, partition: TopicPartition, offset: int, metadata: str
    ) -> TransactionRequest:
        """Return the request that writes `offset` of `group` in `partition`, with `metadata`."""
        return TransactionRequest(
            TXN_OFFSET_COMMIT,
            self._transactional_id,
            encode_name(group),
            self._producer,
            INT32.pack(1),
            _encode_partition(partition),
            _OFFSET.pack(offset),
            encode_string(metadata),
        )

    def build_commit(self) -> TransactionRequest:
        """Return the request that commits the transaction."""
        return TransactionRequest(END_TXN, self._prefix, _COMMIT)


def _encode_partition(partition: TopicPartition) -> bytes:
    return encode_name(partition.topic) + _SINGLE_PARTITION.pack(1, partition.partition)
