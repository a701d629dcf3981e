"""Quotas and retried produce requests, on real Kafka."""

import asyncio
import struct
import time

import pytest
from aiokafka import AIOKafkaClient, TopicPartition, errors

from tests.support.kafka import create_topic, read_topic
from yoda_stream.kafka.client.bulk_write import write_all
from yoda_stream.kafka.client.cluster import Cluster, ConnectionGroup
from yoda_stream.kafka.client.factory import build_connection_options, open_producer
from yoda_stream.kafka.client.producer import BatchProducer
from yoda_stream.kafka.protocol import requests as wire
from yoda_stream.kafka.protocol.api_versions import Api
from yoda_stream.kafka.protocol.batch_encoding import encode_batch
from yoda_stream.kafka.protocol.raw_request import encode_string

pytestmark = pytest.mark.kafka

TIMEOUT_MS = 2000
BYTES_PER_SECOND = 20_000
OVER_QUOTA = bytes(15 * BYTES_PER_SECOND)
"""The broker averages over 10 s, so this is throttled for 5 s: longer than `TIMEOUT_MS`."""
REVISIONS = [b"%d" % number for number in range(8)]


class SetProduceQuota:
    """AlterClientQuotas, which neither aiokafka nor librdkafka implements."""

    api = Api("AlterClientQuotas", 49, 0, 0)

    def __init__(self, client_id):
        one = struct.pack(">i", 1)
        entity = [one, encode_string("client-id"), encode_string(client_id)]
        operation = [
            one,
            encode_string("producer_byte_rate"),
            struct.pack(">d?", BYTES_PER_SECOND, 0),
        ]
        self._body = b"".join([one, *entity, *operation, struct.pack("?", False)])

    def encode(self, version):
        return self._body

    def decode(self, body, version):
        return struct.unpack_from(">8xh", body)[0]


@pytest.fixture
def topic(broker, namespace):
    create_topic(broker.address, namespace)
    return namespace


@pytest.fixture
async def cluster(kafka_settings, topic):
    client = AIOKafkaClient(
        **build_connection_options(kafka_settings) | {"request_timeout_ms": TIMEOUT_MS}
    )
    await client.bootstrap()
    cluster = Cluster(client, {topic: 1})
    await cluster.fetch_offset(TopicPartition(topic, 0), -1)
    yield cluster
    await client.close()


@pytest.fixture
async def quota(cluster, namespace):
    assert await cluster.send_request(1, SetProduceQuota(namespace), ConnectionGroup.COMMIT) == 0
    await asyncio.sleep(0.5)


async def send_revisions(cluster, topic, values):
    failures = []
    batch_producer = BatchProducer(cluster, failures.append, lambda _: None)
    for value in values:
        batch_producer.send_records(topic, 0, [b"item"], [value])
        await asyncio.wait_for(batch_producer.flush(), 60)
    assert failures == []


def read_values(broker, topic):
    return [message.value() for message in read_topic(broker.address, topic)]


async def test_revisions_keep_their_order_under_a_produce_quota(
    broker, cluster, topic, quota, caplog
):
    started = time.monotonic()
    await send_revisions(cluster, topic, [OVER_QUOTA, *REVISIONS])
    assert time.monotonic() - started > TIMEOUT_MS / 1000
    assert read_values(broker, topic)[1:] == REVISIONS
    assert "Kafka does not answer" not in caplog.text


async def test_throttling_extends_the_timeout_of_requests_in_flight(cluster, topic, quota):
    partition = TopicPartition(topic, 0)
    batches = [encode_batch([None], [value]) for value in (OVER_QUOTA, b"next")]
    requests = [
        cluster.send_request(1, wire.RawProduceRequest([(partition, b)]), ConnectionGroup.COMMIT)
        for b in batches
    ]
    assert await asyncio.gather(*requests) == [{partition: 0}] * 2


async def test_the_library_producer_waits_while_throttled(kafka_settings, topic, quota, caplog):
    async with open_producer(kafka_settings, request_timeout_ms=TIMEOUT_MS) as producer:
        for value in (OVER_QUOTA, b"next"):
            await write_all(producer, TopicPartition(topic, 0), [(b"item", value)])
    assert "RequestTimedOutError" not in caplog.text


def intercept_produce_results(cluster, replace_result):
    """Pass each produce request and its result through `replace_result`."""
    submit = cluster.submit_request

    def submit_request(node_id, request, connection_group, on_result):
        submit(
            node_id,
            request,
            connection_group,
            lambda result: on_result(replace_result(request, result)),
        )

    cluster.submit_request = submit_request


async def test_a_request_that_arrives_twice_or_late_is_appended_once(broker, cluster, topic):
    requests = []

    def lose_every_other_response(request, response):
        requests.append(request)
        return errors.RequestTimedOutError() if len(requests) % 2 else response

    intercept_produce_results(cluster, lose_every_other_response)
    await send_revisions(cluster, topic, REVISIONS)
    assert len(requests) == 2 * len(REVISIONS)
    for request in requests:
        await cluster.send_request(1, request, ConnectionGroup.SEND)
    assert read_values(broker, topic) == REVISIONS


async def test_records_queued_during_a_retry_are_not_merged_into_it(broker, cluster, topic):
    batch_producer = BatchProducer(cluster, pytest.fail, lambda _: None)
    requests = []

    def lose_first_response(request, response):
        requests.append(request)
        if len(requests) > 1:
            return response
        batch_producer.send_records(topic, 0, [None], [b"second"])
        return errors.RequestTimedOutError()

    intercept_produce_results(cluster, lose_first_response)
    batch_producer.send_records(topic, 0, [None], [b"first"])
    await batch_producer.flush()
    await batch_producer.flush()
    assert read_values(broker, topic) == [b"first", b"second"]


async def test_producer_recovers_from_a_sequence_gap(broker, cluster, topic):
    batch_producer = BatchProducer(cluster, pytest.fail, lambda _: None)
    for value in REVISIONS:
        batch_producer.send_records(topic, 0, [None], [value])
        await batch_producer.flush()
        batch_producer._queues[topic, 0].sequence += 1  # As after a broker lost its last batch.
    assert read_values(broker, topic) == REVISIONS
