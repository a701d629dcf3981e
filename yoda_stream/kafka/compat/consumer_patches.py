"""Patches to aiokafka's consumer: it skips empty transaction markers and limits decompression."""

import contextvars
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from aiokafka import ConsumerRecord
from aiokafka.consumer import fetcher
from aiokafka.record.control_record import ABORT_MARKER, ControlRecord
from aiokafka.record.memory_records import MemoryRecords

from yoda_stream.kafka.protocol.batch_header import measure_batch
from yoda_stream.kafka.protocol.decompression import (
    FETCH_BUDGET_BYTES,
    MAX_BATCH_BYTES,
    RejectionHandler,
    report_rejected_batch,
)

_original_fetched_records = fetcher.Fetcher.fetched_records
_decompressed_bytes = contextvars.ContextVar[int | None]("decompressed_bytes", default=None)
"""The total of the current `getmany` call, over all partitions; None outside such a call."""


class RejectedValue(bytes):
    """The empty value of the one record that replaces a rejected batch, at its last offset."""

    base_offset: int


def patch_consumer() -> None:
    """Apply the patches to every `AIOKafkaConsumer`."""
    fetcher.PartitionRecords._contains_abort_marker = _contains_abort_marker
    fetcher.MemoryRecords = _LimitedRecords
    fetcher.Fetcher.fetched_records = _get_fetched_records


def drop_rejected(
    records: list[ConsumerRecord], on_rejection: RejectionHandler | None = None
) -> list[ConsumerRecord]:
    """Return `records` without the placeholders of rejected batches.

    Each such batch is logged and passed to `on_rejection`.
    """
    accepted = []
    for record in records:
        if isinstance(record.value, RejectedValue):
            offset = record.value.base_offset
            report_rejected_batch(record.topic, record.partition, offset, on_rejection)
        else:
            accepted.append(record)
    return accepted


def _contains_abort_marker(_records: Any, batch: Any) -> bool:
    """Log compaction can leave a control batch empty. As in the Java client, it aborts nothing."""
    record = next(batch, None)
    return record is not None and ControlRecord.parse(record.key) == ABORT_MARKER


async def _get_fetched_records(*arguments: Any, **options: Any) -> Any:
    with _decompressed_bytes.set(0):
        return await _original_fetched_records(*arguments, **options)


class _LimitedRecords:
    """A `MemoryRecords` that checks each batch's size before aiokafka decompresses it."""

    def __init__(self, data: bytes) -> None:
        self._records = MemoryRecords(data)
        self._unread = memoryview(data)

    def size_in_bytes(self) -> int:
        return int(self._records.size_in_bytes())

    def has_next(self) -> bool:
        """Return False early once the budget is spent; the consumer fetches the rest again."""
        return (_decompressed_bytes.get() or 0) < FETCH_BUDGET_BYTES and self._records.has_next()

    def next_batch(self) -> Any:
        batch = self._records.next_batch()
        stored_bytes, output_bytes = measure_batch(self._unread)
        self._unread = self._unread[stored_bytes:]
        if (total := _decompressed_bytes.get()) is not None:
            _decompressed_bytes.set(total + output_bytes)
        return _RejectedBatch(batch) if output_bytes > MAX_BATCH_BYTES else batch


class _RejectedBatch:
    """Has the header of `batch`, and one record with a `RejectedValue`."""

    def __init__(self, batch: Any) -> None:
        self._batch = batch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batch, name)

    def __iter__(self) -> Iterator[SimpleNamespace]:
        value = RejectedValue()
        value.base_offset = self._batch.base_offset
        yield SimpleNamespace(
            offset=self._batch.next_offset - 1,
            timestamp=self._batch.max_timestamp,
            timestamp_type=self._batch.timestamp_type,
            key=None,
            value=value,
            checksum=None,
            headers=[],
        )
