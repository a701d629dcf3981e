"""Reading partitions to their end, outside any consumer group."""

import asyncio
import time
from collections.abc import AsyncIterator

from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition, errors
from aiokafka.admin import AIOKafkaAdminClient

from yoda_stream.errors import BrokerError
from yoda_stream.kafka.client.trailing_gap import TrailingGapDetector
from yoda_stream.kafka.compat.consumer_patches import drop_rejected
from yoda_stream.kafka.compat.internals import fetch_partition_numbers

STALL_TIMEOUT_S = 60.0
_POLL_TIMEOUT_MS = 100
_RETRY_BACKOFF_S = 0.1


async def read_to_end(
    consumer: AIOKafkaConsumer,
    partition: TopicPartition,
    start: int | None = None,
    stop: int | None = None,
    max_records: int = 2000,
) -> AsyncIterator[list[ConsumerRecord]]:
    """Yield the records of `partition` from offset `start` up to `stop`, `max_records` at a time.

    The default range is everything committed now. `consumer` is assigned only this partition and
    stays at the end of the range, so `getmany` continues from there. The end is detected by
    position, because the last offsets may be markers, aborted or removed by log compaction.
    """
    consumer.assign([partition])
    if stop is None:
        stop = (await consumer.end_offsets([partition]))[partition]
    if start is None:
        start = (await consumer.beginning_offsets([partition]))[partition]
    consumer.seek(partition, position := start)
    last_progress_time = time.monotonic()
    trailing_gap = TrailingGapDetector()
    while position < stop:
        last_response_ms = consumer.last_poll_timestamp(partition)
        fetched = await consumer.getmany(timeout_ms=_POLL_TIMEOUT_MS, max_records=max_records)
        records = fetched.get(partition, [])
        if records and records[-1].offset >= stop:
            records = [record for record in records if record.offset < stop]
            consumer.seek(partition, stop)
        if records := drop_rejected(records):
            yield records
        await asyncio.sleep(0)  # `getmany` never yields while it has buffered records.
        if (new_position := await consumer.position(partition)) != position:
            position = new_position
            last_progress_time = time.monotonic()
        elif (
            consumer.last_poll_timestamp(partition) != last_response_ms
            and consumer.last_stable_offset(partition) >= stop
            and trailing_gap.record_empty_fetch(position)
        ):
            consumer.seek(partition, stop)
        elif time.monotonic() - last_progress_time > STALL_TIMEOUT_S:
            raise BrokerError(
                f"{partition.topic}[{partition.partition}]: reading stalled at offset {position}"
            )


async def list_partitions(consumer: AIOKafkaConsumer, topic: str) -> list[TopicPartition]:
    """List the partitions of `topic` through `consumer`, without auto-creating the topic."""
    if (numbers := await fetch_partition_numbers(consumer, topic)) is None:
        raise errors.UnknownTopicOrPartitionError(
            f"{topic} does not exist, or we may not see it; run `yoda-stream doctor`"
        )
    return [TopicPartition(topic, number) for number in sorted(numbers)]


async def fetch_committed_offsets(
    admin: AIOKafkaAdminClient, group: str
) -> dict[TopicPartition, int]:
    """Return the committed offsets of `group` through `admin`.

    Retries, because a new cluster creates its coordinator on the first request.
    """
    async with asyncio.timeout(STALL_TIMEOUT_S):
        while True:
            try:
                offsets = await admin.list_consumer_group_offsets(group)
                return {partition: position.offset for partition, position in offsets.items()}
            except errors.KafkaError as error:
                if not error.retriable:
                    raise
            await asyncio.sleep(_RETRY_BACKOFF_S)
