"""Operations that aiokafka's clients offer only through private attributes."""

import asyncio
from typing import Any

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient

_STOP_POLL_INTERVAL_S = 0.1


async def send_admin_request(admin: AIOKafkaAdminClient, request: Any) -> Any:
    """Send `request` to any broker through `admin`, and return the response."""
    return await admin._send_request(request)


async def fetch_partition_numbers(consumer: AIOKafkaConsumer, topic: str) -> set[int] | None:
    """Return the partitions of `topic`, or None if it is missing. `consumer` need not follow it."""
    metadata = await consumer._client.fetch_all_metadata()
    numbers: set[int] | None = metadata.partitions_for_topic(topic)
    return numbers


async def confirm_membership(consumer: AIOKafkaConsumer) -> bool:
    """Send a heartbeat, and return whether the group assignment of `consumer` is still valid."""
    coordinator = consumer._coordinator
    subscription = consumer._subscription.subscription
    return await coordinator._do_heartbeat() and not coordinator.need_rejoin(subscription)


def get_request_timeout_s(producer: AIOKafkaProducer) -> float:
    """Return the request timeout that `producer` was created with."""
    return float(producer._request_timeout_ms / 1000)


async def stop_consumer(consumer: AIOKafkaConsumer) -> None:
    """Stop `consumer`. Just after an assignment change, its own `stop` can hang or be cancelled."""
    stop_task = asyncio.create_task(consumer.stop())
    await asyncio.wait([stop_task], timeout=_STOP_POLL_INTERVAL_S)
    while not stop_task.done():
        consumer._fetcher._fetch_task.cancel()  # The task suppressed the previous cancellation.
        await asyncio.wait([stop_task], timeout=_STOP_POLL_INTERVAL_S)
    if stop_task.cancelled() or stop_task.exception():
        await consumer._client.close()


async def stop_producer(producer: AIOKafkaProducer, timeout_s: float = 2) -> None:
    """Stop `producer` within `timeout_s`; an idempotent one would retry a lost broker forever."""
    try:
        await asyncio.wait_for(producer.stop(), timeout_s)
    except TimeoutError:
        producer._sender.sender_task.cancel()
        await producer.client.close()
