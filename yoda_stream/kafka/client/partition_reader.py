"""Reading a range of one partition through a worker's connections."""

import asyncio
from collections.abc import AsyncIterator

from aiokafka import TopicPartition

from yoda_stream.kafka.client.cluster import EARLIEST, Cluster, ConnectionGroup
from yoda_stream.kafka.client.fetcher import Fetcher
from yoda_stream.kafka.protocol.record_batches import RecordTable

RECORDS_PER_STEP = 2000
"""A few milliseconds of work."""


async def read_partition(
    cluster: Cluster, partition: TopicPartition, stop: int, start: int = 0
) -> AsyncIterator[RecordTable]:
    """Yield the committed records of `partition` in `cluster` from offset `start` to `stop`.

    The last step may go past `stop`. Other tasks run between steps.
    """
    start = max(start, await cluster.fetch_offset(partition, EARLIEST))
    fetcher = Fetcher(cluster, ConnectionGroup.RESTORE)
    cursor = fetcher.assign_partition(partition, start)
    cursor.max_batch_records = RECORDS_PER_STEP
    try:
        while cursor.position < stop:
            await fetcher.poll()
            if batches := cursor.take_batches(RECORDS_PER_STEP):
                yield RecordTable.from_batches(batches)
            await asyncio.sleep(0)
    finally:
        fetcher.close()
