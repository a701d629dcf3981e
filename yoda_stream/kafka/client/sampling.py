"""The latest records of any topic, read outside a group so that no offset moves."""

from aiokafka import ConsumerRecord

from yoda_stream.common.clock import get_epoch_ms
from yoda_stream.kafka.client.bulk_read import list_partitions, read_to_end
from yoda_stream.kafka.client.factory import open_consumer
from yoda_stream.settings import Settings


async def read_latest_records(settings: Settings, topic: str, count: int) -> list[ConsumerRecord]:
    """Return the records in the last `count` offsets of each partition of `topic`.

    `settings` gives the broker.
    """
    records = []
    async with open_consumer(settings) as consumer:
        partitions = await list_partitions(consumer, topic)
        start_offsets = await consumer.beginning_offsets(partitions)
        end_offsets = await consumer.end_offsets(partitions)
        for partition in partitions:
            start = max(start_offsets[partition], end_offsets[partition] - count)
            async for batch in read_to_end(consumer, partition, start, end_offsets[partition]):
                records += batch
    return records


def get_record_time(record: ConsumerRecord) -> int:
    """Return the timestamp of `record` in ms, or now if it is missing or in the future."""
    now_ms = get_epoch_ms()
    return record.timestamp if 0 < (record.timestamp or 0) <= now_ms else now_ms
