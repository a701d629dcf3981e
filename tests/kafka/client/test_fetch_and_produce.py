"""The fetcher, the producer and the changelog, each against a plain client on real Kafka."""

import asyncio
import contextlib
import struct

import confluent_kafka
import numpy as np
import pytest
from aiokafka import AIOKafkaClient, TopicPartition, errors, structs
from aiokafka.record._crecords import crc32c_cython
from confluent_kafka.admin import AdminClient, NewTopic

from tests.support.kafka import produce, read_topic
from yoda_stream.errors import BrokerError
from yoda_stream.kafka.admin.topics import TopicNames, ensure_topics
from yoda_stream.kafka.client.cluster import Cluster, ConnectionGroup
from yoda_stream.kafka.client.factory import build_connection_options, open_consumer
from yoda_stream.kafka.client.fetch_session import FetchSession
from yoda_stream.kafka.client.fetcher import Fetcher
from yoda_stream.kafka.client.producer import BatchProducer
from yoda_stream.kafka.client.transactions import FENCING_ERRORS
from yoda_stream.kafka.protocol.batch_encoding import encode_batch, get_batch_body
from yoda_stream.kafka.protocol.record_batches import RecordTable
from yoda_stream.kafka.protocol.requests import FetchLimits, RawFetchRequest, RawProduceRequest
from yoda_stream.kafka.stores.changelog import Changelog, OffsetMetadata

pytestmark = pytest.mark.kafka


@pytest.fixture
def names(kafka_settings):
    return TopicNames.from_settings(kafka_settings)


@pytest.fixture
async def cluster(kafka_settings, names):
    await ensure_topics(kafka_settings)
    client = AIOKafkaClient(**build_connection_options(kafka_settings))
    await client.bootstrap()
    topics = [names.clicks, names.sessions, names.history, names.prefix + "small"]
    yield Cluster(client, dict.fromkeys(topics, 2))
    await client.close()


async def fetch_all(cluster, topic, offset=0):
    fetcher = Fetcher(cluster, ConnectionGroup.CLICKS)
    cursor = fetcher.assign_partition(TopicPartition(topic, 0), offset)
    batches = []
    try:
        while not cursor.caught_up:
            await fetcher.poll()
            batches += cursor.take_batches(1000)
    finally:
        fetcher.close()
    return [value for _, value in RecordTable.from_batches(batches).get_pairs()]


async def read_restored_records(changelog):
    return [pair async for table in changelog.read_records() for pair in table.get_pairs()]


async def test_only_committed_records_are_fetched(broker, cluster, names):
    producers = [
        confluent_kafka.Producer({"bootstrap.servers": broker.address, "transactional.id": name})
        for name in (names.prefix + "a", names.prefix + "b")
    ]
    a, b = producers

    def write(producer, value):
        producer.produce(names.clicks, value, partition=0)
        assert producer.flush(60) == 0

    for producer in producers:
        producer.init_transactions(60)
        producer.begin_transaction()
    write(a, b"aborted")
    write(b, b"first")
    write(a, b"aborted")
    a.abort_transaction(60)
    a.begin_transaction()
    write(a, b"second")
    b.commit_transaction(60)
    a.commit_transaction(60)
    a.begin_transaction()
    write(a, b"still open")

    await asyncio.to_thread(read_topic, broker.address, names.clicks, 2)
    assert await fetch_all(cluster, names.clicks) == [b"first", b"second"]
    assert await fetch_all(cluster, names.clicks, offset=2) == [b"second"]


async def test_fetch_from_mid_batch_returns_oversized_records(broker, cluster, names):
    values = [b"0", b"1", b"2", b"x" * 900_000, b"4"]
    produce(broker.address, names.clicks, [(None, value) for value in values], partition=0)
    assert await fetch_all(cluster, names.clicks, offset=1) == values[1:]


async def test_undecodable_header_does_not_affect_records(broker, cluster, names):
    headers = [[], [("name", b"")], []]
    batch = encode_batch([None] * 3, [b"0", b"1", b"2"], headers).replace(b"name", b"\xff" * 4)
    batch[17:21] = crc32c_cython(bytes(batch[21:])).to_bytes(4)
    partition = TopicPartition(names.clicks, 0)
    await cluster.send_with_retry(partition, RawProduceRequest([(partition, batch)]), dict.values)
    produce(broker.address, names.clicks, [(None, b"3")], partition=0)
    assert await fetch_all(cluster, names.clicks) == [b"0", b"1", b"2", b"3"]


async def test_fetch_session_survives_eviction_and_reassignment(
    broker, cluster, names, monkeypatch
):
    responses = []
    record_response = FetchSession.record_response

    def keep_response(session, response):
        responses.append(response)
        record_response(session, response)

    async def read_click(cursor, value):
        produce(broker.address, names.clicks, [(None, value)], cursor.partition.partition)
        while not cursor.batches:
            await fetcher.poll()
        assert RecordTable.from_batches(cursor.take_batches(9)).get_pairs() == [(None, value)]

    monkeypatch.setattr(FetchSession, "record_response", keep_response)
    await cluster.refresh_metadata()
    with contextlib.closing(Fetcher(cluster, ConnectionGroup.CLICKS)) as fetcher:
        busy, idle = (fetcher.assign_partition(TopicPartition(names.clicks, n), 0) for n in (0, 1))
        await read_click(busy, b"first")
        idle_time = idle.requested_at
        await read_click(busy, b"second")
        assert [number for number, *_ in responses[-1].partitions] == [0]
        assert idle.requested_at > idle_time

        # A full fetch that asks for no new session closes the one that it names.
        session_id = responses[-1].session_id
        closing = RawFetchRequest(names.clicks, {}, FetchLimits(0, 1, 1, 1), (session_id, -1))
        await cluster.send_with_retry(busy.partition, closing)
        await read_click(busy, b"third")
        assert responses[-1].session_id not in (0, session_id)

        fetcher.unassign_partition(idle)
        idle = fetcher.assign_partition(idle.partition, 0)
        while not idle.caught_up:
            await fetcher.poll()
        await read_click(idle, b"fourth")


async def test_an_offset_past_the_end_is_refused(cluster, names):
    fetcher = Fetcher(cluster, ConnectionGroup.CLICKS)
    fetcher.assign_partition(TopicPartition(names.clicks, 0), 7)
    with pytest.raises(BrokerError, match=r"clicks\[0\] ends before our offset 7"):
        while True:
            await fetcher.poll()


async def test_producer_preserves_order_under_a_topic_size_limit(broker, cluster, names, caplog):
    topic = names.prefix + "small"
    admin = AdminClient({"bootstrap.servers": broker.address})
    admin.create_topics([NewTopic(topic, 1, config={"max.message.bytes": "5000"})])[topic].result()
    failures = []
    delivered = []
    batch_producer = BatchProducer(cluster, failures.append, delivered.extend)
    values = [b"%100d" % number for number in range(300)]

    def send(start, stop):
        body = get_batch_body(encode_batch([None] * (stop - start), values[start:stop]))
        batch_producer.queue_body(topic, 0, body, stop - start, np.arange(start, stop))

    send(0, 200)
    batch_producer.send_records(topic, 0, [None], [b"x" * 6000])
    send(200, 300)
    await batch_producer.flush()

    assert [message.value() for message in read_topic(broker.address, topic)] == values
    assert (failures, delivered) == ([], list(range(300)))
    assert "exceeds its topic's max.message.bytes" in caplog.text


async def test_a_former_owner_cannot_overwrite_newer_state(broker, cluster, names):
    former, present, next_one = (Changelog(cluster, names, 0) for _ in range(3))
    assert await former.init_transactions() == (0, OffsetMetadata())
    await former.commit_transaction([(b"s", b"first")], [], 1, OffsetMetadata(2, 111))

    assert await present.init_transactions() == (1, OffsetMetadata(2, 111))
    await present.commit_transaction(
        [(b"s", b"newer")], [(b"h", b"ended")], 2, OffsetMetadata(2, 222)
    )
    for sessions in ([(b"s", b"stale")], []):
        with pytest.raises(FENCING_ERRORS):
            await former.commit_transaction(sessions, [], 1, OffsetMetadata())

    assert await next_one.init_transactions() == (2, OffsetMetadata(2, 222))
    assert await read_restored_records(next_one) == [(b"s", b"first"), (b"s", b"newer")]
    assert [message.value() for message in read_topic(broker.address, names.history)] == [b"ended"]


async def test_interrupted_transaction_commits_nothing(broker, cluster, names):
    interrupted = Changelog(cluster, names, 0)
    successor = Changelog(cluster, names, 0)
    await interrupted.init_transactions()
    many = [(b"%d" % number, b"x" * 1000) for number in range(3000)]
    await interrupted.commit_transaction(many, [], 1, OffsetMetadata())
    with pytest.raises(struct.error):  # It fails with its records already written.
        await interrupted.commit_transaction(
            [(b"0", None)], [(b"h", b"ended")], 2**70, OffsetMetadata()
        )

    assert (await successor.init_transactions())[0] == 1
    assert await read_restored_records(successor) == many
    assert read_topic(broker.address, names.history) == []


async def test_transaction_retries_the_partitions_of_a_lost_response(broker, cluster, names):
    changelog = Changelog(cluster, names, 0)
    await changelog.init_transactions()
    await cluster.refresh_metadata()
    send = cluster.send_request

    async def lose_first_produce_response(node_id, request, connection_group):
        response = await send(node_id, request, connection_group)
        if isinstance(request, RawProduceRequest):
            assert len(response) == 2
            cluster.send_request = send
            raise errors.RequestTimedOutError
        return response

    cluster.send_request = lose_first_produce_response
    for value in (b"1", b"2"):
        await changelog.commit_transaction([(b"s", value)], [(b"h", value)], 1, OffsetMetadata())
    assert cluster.send_request is send
    for topic in (names.sessions, names.history):
        assert [message.value() for message in read_topic(broker.address, topic, 2)] == [b"1", b"2"]


@pytest.mark.parametrize("metadata", ["reset by an operator", "{}\0", "[]", '{"clock_ms": "x"}'])
async def test_invalid_offset_metadata_counts_as_a_manual_reset(
    kafka_settings, cluster, names, caplog, metadata
):
    partition = TopicPartition(names.clicks, 0)
    async with open_consumer(kafka_settings, group_id=names.group) as consumer:
        consumer.assign([partition])
        await consumer.commit({partition: structs.OffsetAndMetadata(5, metadata)})

    assert await Changelog(cluster, names, 0).init_transactions() == (5, OffsetMetadata())
    assert "invalid offset metadata" in caplog.text
