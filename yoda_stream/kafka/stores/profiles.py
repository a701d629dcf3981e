"""The profiles topic as commands use it: reading, writing and erasing.

It has a record for each entry. Workers follow it, so a tombstone also erases their copies.
"""

import itertools
from collections.abc import AsyncIterator, Sequence

import numpy as np
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition

from yoda_stream.engine.profiles.entries import ID_BYTES, ProfileRecord
from yoda_stream.engine.profiles.store import group_records
from yoda_stream.kafka.client.bulk_read import list_partitions, read_to_end
from yoda_stream.kafka.client.bulk_scan import PartitionScanner, fetch_offset_range
from yoda_stream.kafka.client.bulk_write import write_all
from yoda_stream.kernels.array_types import Int64Array


async def read_profile_records(
    consumer: AIOKafkaConsumer, scanner: PartitionScanner, topic: str
) -> AsyncIterator[list[ProfileRecord]]:
    """Yield the committed records of the profiles `topic`, through `consumer` and `scanner`."""
    for partition in await list_partitions(consumer, topic):
        start, stop = await fetch_offset_range(consumer, partition)
        async for records in scanner.read_tables(partition, start, stop):
            yield [(key, value) for key, value in records.get_pairs() if key]


async def write_profile_records(
    producer: AIOKafkaProducer, topic: str, partition_count: int, records: Sequence[ProfileRecord]
) -> None:
    """Write `records` through `producer` to the profiles `topic`, of `partition_count`."""
    for partition, group in group_records(records, partition_count).items():
        await write_all(producer, TopicPartition(topic, partition), group)


async def erase_entries(
    consumer: AIOKafkaConsumer,
    producer: AIOKafkaProducer,
    topic: str,
    entry_ids: Int64Array,
) -> None:
    """Erase every record of the profiles `topic` whose entry id is in the sorted `entry_ids`.

    `consumer` reads the topic, and `producer` writes the tombstones.
    """
    for partition in await list_partitions(consumer, topic):
        async for batch in read_to_end(consumer, partition):
            keys = [record.key for record in batch if record.value and len(record.key) > ID_BYTES]
            ids = np.frombuffer(b"".join([key[-ID_BYTES:] for key in keys]), np.int64)
            is_erased = entry_ids.take(entry_ids.searchsorted(ids), mode="clip") == ids
            tombstones = ((key, None) for key in itertools.compress(keys, is_erased))
            await write_all(producer, partition, tombstones)
