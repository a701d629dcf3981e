import asyncio

import confluent_kafka
import pytest
from aiokafka import TopicPartition

from tests.support.kafka import produce, read_topic
from yoda_stream.errors import BrokerError
from yoda_stream.kafka.admin.topics import TopicNames, ensure_topics
from yoda_stream.kafka.client.bulk_read import list_partitions, read_to_end
from yoda_stream.kafka.client.factory import open_consumer

pytestmark = pytest.mark.kafka


@pytest.fixture
async def catalog(kafka_settings):
    await ensure_topics(kafka_settings)
    return TopicNames.from_settings(kafka_settings).catalog


async def values(settings, topic, **bounds):
    async with open_consumer(settings) as consumer:
        batches = read_to_end(consumer, TopicPartition(topic, 0), **bounds)
        return [record.value async for batch in batches for record in batch]


async def test_an_empty_partition_ends_at_once(kafka_settings, catalog):
    assert await values(kafka_settings, catalog) == []


async def test_reading_keeps_within_its_bounds(kafka_settings, catalog):
    produce(kafka_settings.broker, catalog, [(b"k", b"%d" % n) for n in range(6)])
    assert await values(kafka_settings, catalog, start=2, stop=4) == [b"2", b"3"]
    assert len(read_topic(kafka_settings.broker, catalog)) == 6


async def test_reading_ends_though_the_last_offsets_hold_no_record(kafka_settings, catalog):
    producer = confluent_kafka.Producer(
        {"bootstrap.servers": kafka_settings.broker, "transactional.id": catalog, "log_level": 3}
    )
    producer.init_transactions(60)
    for value, finish in [(b"kept", "commit_transaction"), (b"lost", "abort_transaction")]:
        producer.begin_transaction()
        producer.produce(catalog, value, b"k")
        producer.flush(60)
        getattr(producer, finish)(60)
    assert await values(kafka_settings, catalog) == [b"kept"]


async def test_a_missing_topic_is_named(kafka_settings):
    with pytest.raises(BrokerError, match="nowhere does not exist"):
        async with open_consumer(kafka_settings) as consumer:
            await list_partitions(consumer, "nowhere")


async def test_a_consumer_stops_whenever_its_assignment_last_changed(kafka_settings, catalog):
    for n_turns in range(6):
        async with asyncio.timeout(60), open_consumer(kafka_settings) as consumer:
            consumer.assign([TopicPartition(catalog, 0)])
            await consumer.getmany(timeout_ms=30)
            consumer.unsubscribe()
            for _ in range(n_turns):
                await asyncio.sleep(0)
        assert consumer._fetcher._fetch_task.done()
