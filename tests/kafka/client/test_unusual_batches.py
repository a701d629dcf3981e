"""Empty transaction markers and oversized batches, through both consumers, on real Kafka."""

import json
import tracemalloc

import confluent_kafka
import pytest
from aiokafka import AIOKafkaClient, TopicPartition
from aiokafka.record.default_records import DefaultRecordBatchBuilder
from confluent_kafka.admin import AdminClient, NewTopic

from tests.kafka.client.test_fetch_and_produce import fetch_all
from tests.support.kafka import create_topic, produce, read_topic
from yoda_stream.kafka.client.bulk_read import read_to_end
from yoda_stream.kafka.client.cluster import Cluster, ConnectionGroup
from yoda_stream.kafka.client.factory import build_connection_options, open_consumer
from yoda_stream.kafka.client.fetcher import Fetcher
from yoda_stream.kafka.protocol.record_batches import read_batches
from yoda_stream.kafka.protocol.requests import FetchLimits, RawFetchRequest, RawProduceRequest

pytestmark = pytest.mark.kafka

MIB = 1 << 20
CODECS = {"gzip": 1, "snappy": 2, "lz4": 3, "zstd": 4}


@pytest.fixture
async def cluster(kafka_settings, namespace):
    client = AIOKafkaClient(**build_connection_options(kafka_settings))
    await client.bootstrap()
    yield Cluster(client, {namespace: 1, f"{namespace}.clicks": 2})
    await client.close()


def create_configured_topic(broker, topic, config):
    admin = AdminClient({"bootstrap.servers": broker.address})
    admin.create_topics([NewTopic(topic, 1, config=config)])[topic].result(60)


async def append_batch(cluster, topic, values, codec="zstd"):
    builder = DefaultRecordBatchBuilder(2, CODECS[codec], False, -1, -1, -1, 2**30)
    for offset, value in enumerate(values):
        builder.append(offset, None, None, value, [])
    partition = TopicPartition(topic, 0)
    await cluster.send_with_retry(
        partition, RawProduceRequest([(partition, builder.build())]), dict.values
    )


async def consume_all(settings, topic):
    async with open_consumer(settings) as consumer:
        batches = read_to_end(consumer, TopicPartition(topic, 0))
        return [record.value async for batch in batches for record in batch]


async def test_an_empty_transaction_marker_is_skipped(broker, kafka_settings, cluster, namespace):
    async def has_empty_marker():
        response = await cluster.send_request(
            1,
            RawFetchRequest(namespace, {0: 0}, FetchLimits(300, 1, MIB, MIB)),
            ConnectionGroup.CLICKS,
        )
        batches = read_batches(0, response.partitions[0][-1])
        return any(is_marker and not batch.count for batch, _, _, is_marker in batches)

    config = {
        "cleanup.policy": "compact",
        "delete.retention.ms": "1",
        "max.compaction.lag.ms": "100",
    }
    create_configured_topic(broker, namespace, config)
    options = {"bootstrap.servers": broker.address, "transactional.id": namespace, "log_level": 0}
    fenced = confluent_kafka.Producer(options)
    fenced.init_transactions(60)
    fenced.begin_transaction()
    fenced.produce(namespace, b"aborted", b"key")
    fenced.flush(60)
    confluent_kafka.Producer(options).init_transactions(60)
    for _ in range(300):
        produce(broker.address, namespace, [(b"key", b"kept")], config={"linger.ms": 200})
        if await has_empty_marker():
            break
    assert await has_empty_marker()
    assert set(await fetch_all(cluster, namespace)) == {b"kept"}
    assert set(await consume_all(kafka_settings, namespace)) == {b"kept"}


@pytest.mark.parametrize("codec", CODECS)
async def test_an_oversized_batch_is_skipped_in_every_codec(
    broker, kafka_settings, cluster, namespace, codec, caplog
):
    create_configured_topic(broker, namespace, {"max.message.bytes": str(8 * MIB)})
    for values in ([b"before" * 50], [bytes(MIB)] * 33, [b"after" * 50]):
        await append_batch(cluster, namespace, values, codec)
    fetched = await fetch_all(cluster, namespace)
    consumed = await consume_all(kafka_settings, namespace)
    assert (len(fetched), len(consumed)) == (2, 2)
    assert fetched == consumed == [b"before" * 50, b"after" * 50]
    assert caplog.text.count("record batch skipped") == 2


async def test_many_batches_under_the_limit_are_not_decompressed_at_once(
    broker, kafka_settings, cluster, namespace
):
    create_topic(broker.address, namespace)
    for _ in range(30):
        await append_batch(cluster, namespace, [bytes(MIB)] * 10)
    partition = TopicPartition(namespace, 0)
    fetcher = Fetcher(cluster, ConnectionGroup.CLICKS)
    cursor = fetcher.assign_partition(partition, 0)
    fetched_count = 0
    tracemalloc.start()
    try:
        while not cursor.caught_up:
            await fetcher.poll()
            fetched_count += sum(batch.count for batch in cursor.take_batches(1000))
        async with open_consumer(kafka_settings) as consumer:
            consumed_counts = [len(batch) async for batch in read_to_end(consumer, partition)]
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        fetcher.close()
    assert (fetched_count, sum(consumed_counts)) == (300, 300)
    assert peak_bytes < 100 * MIB


async def test_an_oversized_batch_becomes_one_dead_letter(broker, cluster, workers, namespace):
    create_topic(broker.address, namespace)
    worker = workers.start(inputs__topics=[namespace])
    topics = [namespace, f"{namespace}.clicks"]
    for topic in topics:
        await append_batch(cluster, topic, [bytes(MIB)] * 33)
    for topic in topics:
        await append_batch(
            cluster, topic, [json.dumps({"session_id": topic, "item_id": "a"}).encode()]
        )
    assert len(read_topic(broker.address, f"{namespace}.recommendations", 2)) == 2
    assert worker.stop() == 0
    letters = [
        json.loads(m.value()) for m in read_topic(broker.address, f"{namespace}.dead-letters")
    ]
    assert sorted(letter["topic"] for letter in letters) == topics
    assert all("32 MiB" in letter["reason"] for letter in letters)
