"""Brokers that change address and topics that are deleted, with Kafka's default auto-creation."""

import asyncio
import time

import pytest
from aiokafka import TopicPartition
from confluent_kafka.admin import AdminClient

from tests.support.forwarder import open_forwarder
from tests.support.kafka import create_topic, produce, read_topic, wait_until
from tests.support.worker import WorkerPool
from yoda_stream.demo.broker import LocalBroker
from yoda_stream.kafka.admin.topics import count_brokers
from yoda_stream.kafka.client.factory import open_admin, open_consumer, open_producer

pytestmark = pytest.mark.kafka

AUTO_CREATE = {"auto.create.topics.enable": "true"}
SESSION_TIMEOUT_S = 5


@pytest.fixture(scope="module")
def broker():
    with LocalBroker(properties=AUTO_CREATE) as local:
        yield local


def list_topics(address):
    return AdminClient({"bootstrap.servers": address}).list_topics(timeout=60).topics


def list_group_members(address, group):
    admin = AdminClient({"bootstrap.servers": address})
    return admin.describe_consumer_groups([group])[group].result(60).members


def delete_topic(address, topic):
    admin = AdminClient({"bootstrap.servers": address})
    admin.delete_topics([topic])[topic].result(60)


def test_a_worker_recovers_when_brokers_return_on_new_addresses(tmp_path):
    def send_click(address, item_id):
        produce(address, "shop", [(None, {"session_id": "s", "item_id": item_id})])

    data = tmp_path / "data"
    with (
        open_forwarder() as bootstrap,
        WorkerPool(tmp_path, broker=bootstrap.address, kafka__partitions=1) as workers,
    ):
        with LocalBroker(data_directory=data) as first:
            bootstrap.target = first.address
            create_topic(first.address, "shop")
            worker = workers.start(
                inputs__topics=["shop"], worker__session_timeout_s=SESSION_TIMEOUT_S
            )
            send_click(first.address, "a")
            read_topic(first.address, "yoda.recommendations", 1)
            first.stop(kill=True)
        with LocalBroker(data_directory=data) as second:
            assert second.address != first.address
            bootstrap.target = second.address
            send_click(second.address, "b")
            assert read_topic(second.address, "yoda.recommendations", 2)
            wait_until(lambda: worker.get_metric("yoda_ingested_total", outcome="accepted") >= 2)
            time.sleep(SESSION_TIMEOUT_S)  # A member that has not reconnected expires meanwhile.
            for group in ("yoda.workers", "yoda.faust", "yoda.ingest.shop"):
                wait_until(lambda group=group: list_group_members(second.address, group))
            assert worker.process.poll() is None


async def test_no_client_creates_a_topic(kafka_settings, namespace):
    async with (
        open_consumer(kafka_settings) as consumer,
        open_producer(kafka_settings) as producer,
        open_admin(kafka_settings) as admin,
    ):
        consumer.assign([TopicPartition(f"{namespace}.read", 0)])
        await consumer.getmany(timeout_ms=500)
        await producer.client.add_topic(f"{namespace}.written")
        assert await count_brokers(admin) == 1
    await asyncio.sleep(1)
    assert [name for name in list_topics(kafka_settings.broker) if namespace in name] == []


def test_a_deleted_models_topic_is_not_auto_created(broker, workers, namespace):
    worker = workers.start(compaction__enabled=True)
    delete_topic(broker.address, f"{namespace}.models")
    assert worker.wait_exit(40) == 1
    assert f"{namespace}.models was deleted" in worker.output
    assert f"{namespace}.models" not in list_topics(broker.address)


def test_a_topic_that_another_client_auto_creates_ends_the_worker(broker, workers, namespace):
    topic = f"{namespace}.model-chunks"
    worker = workers.start()
    worker.freeze()
    delete_topic(broker.address, topic)
    wait_until(lambda: topic not in list_topics(broker.address))
    produce(broker.address, topic, [(b"key", b"value")])
    worker.resume()
    assert worker.wait_exit(40) == 1
    assert f"{topic} expires data" in worker.output
