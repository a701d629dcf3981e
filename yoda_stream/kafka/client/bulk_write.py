"""Writing many records to one partition."""

import asyncio
from collections.abc import Iterable

from aiokafka import AIOKafkaProducer, TopicPartition

from yoda_stream.kafka.compat.internals import get_request_timeout_s

_DELIVERY_TIMEOUT_FACTOR = 4
"""In request timeouts. Without a limit, an idempotent producer retries forever."""


async def write_all(
    producer: AIOKafkaProducer,
    partition: TopicPartition,
    records: Iterable[tuple[bytes, bytes | None]],
    headers: list[tuple[str, bytes]] | None = None,
) -> int:
    """Write the (key, value) `records` to `partition` in order, each with `headers`.

    Returns the offset after the last record once `producer` has delivered it, or 0 without records.
    """

    async def deliver_batch() -> int:
        async with asyncio.timeout(_DELIVERY_TIMEOUT_FACTOR * get_request_timeout_s(producer)):
            delivery = await producer.send_batch(
                batch, partition.topic, partition=partition.partition
            )
            return int((await delivery).offset + batch.record_count())

    batch = producer.create_batch()
    headers = headers or []
    for key, value in records:
        while batch.append(key=key, value=value, timestamp=None, headers=headers) is None:
            await deliver_batch()
            batch = producer.create_batch()
    return await deliver_batch() if batch.record_count() else 0
