"""A real broker for the tests, and librdkafka clients that act as external applications."""

import json
import time
import uuid

import confluent_kafka
import pytest
from confluent_kafka import admin

from yoda_stream.demo.broker import LocalBroker
from yoda_stream.settings import load_settings


@pytest.fixture(scope="session")
def broker():
    """The broker of the whole run. A test that pauses or restarts a broker starts its own."""
    with LocalBroker(properties={"log.cleaner.backoff.ms": "500"}) as local:
        yield local


@pytest.fixture
def namespace():
    return f"t{uuid.uuid4().hex[:10]}"


@pytest.fixture
def kafka_settings(broker, namespace, tmp_path):
    """Settings for a fresh namespace of two partitions. Its topics do not exist yet."""
    return load_settings(
        broker=broker.address, namespace=namespace, cache_dir=tmp_path, kafka__partitions=2
    )


@pytest.fixture
def shop_topic(broker, namespace):
    """Return a function that creates a source topic of three partitions, and returns its name."""
    client = admin.AdminClient({"bootstrap.servers": broker.address})

    def create_source_topic(name="tracker"):
        topic = f"shop-{namespace}-{name}"
        create_topic(broker.address, topic, 3)
        wait_until(lambda: client.list_topics(timeout=60).topics.get(topic))
        return topic

    return create_source_topic


def wait_until(condition, timeout_s=90, what=None):
    """Return the first true value of `condition()` within `timeout_s`; `what` describes it."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what or condition}"
        time.sleep(0.1)
    return value


def create_topic(address, topic, partitions=1):
    client = admin.AdminClient({"bootstrap.servers": address})
    client.create_topics([admin.NewTopic(topic, partitions, 1)])[topic].result(60)


def produce(address, topic, records, partition=-1, config=None):
    """Send the (key, value) `records` to `partition` of `topic` at `address`; a dict is sent as
    JSON.

    Keys are partitioned by CRC32, or as in Java with `config={"partitioner": "murmur2_random"}`.
    """
    producer = confluent_kafka.Producer(
        {"bootstrap.servers": address, "enable.idempotence": True, "log_level": 3, **(config or {})}
    )
    failures = []

    def record_failure(error, _):
        if error:
            failures.append(error)

    for count, (key, value) in enumerate(records, 1):
        value = json.dumps(value) if isinstance(value, dict) else value
        producer.produce(topic, value, key, partition, on_delivery=record_failure)
        if count % 50_000 == 0:
            producer.flush(90)
    assert producer.flush(90) == 0
    assert not failures, failures[0]


class TopicReader:
    """Follows a topic's committed records from the start. `messages` holds all read so far."""

    def __init__(self, address, topic, config=None):
        self._consumer = confluent_kafka.Consumer(
            {
                "bootstrap.servers": address,
                "group.id": "unused",
                "enable.auto.commit": False,
                "enable.partition.eof": True,
                "fetch.wait.max.ms": 50,
                "fetch.queue.backoff.ms": 10,
                "log_level": 3,
                **(config or {}),
            }
        )
        numbers = self._consumer.list_topics(topic, 60).topics[topic].partitions
        assert numbers, f"{topic} does not exist"
        start = confluent_kafka.OFFSET_BEGINNING
        self._consumer.assign([confluent_kafka.TopicPartition(topic, n, start) for n in numbers])
        self._unfinished = set(numbers)
        self.messages = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._consumer.close()

    def read_until(self, condition, timeout_s=90):
        """Read until `condition(messages)` is true, within `timeout_s`, and return the messages."""
        deadline = time.monotonic() + timeout_s
        while not condition(self.messages):
            assert time.monotonic() < deadline, f"timed out after {len(self.messages)} records"
            for message in self._consumer.consume(10_000, 0.05):
                if not message.error():
                    self.messages.append(message)
                elif message.error().code() == confluent_kafka.KafkaError._PARTITION_EOF:
                    self._unfinished.discard(message.partition())
        return self.messages

    def read_to_end(self):
        return self.read_until(lambda _: not self._unfinished)


def read_topic(address, topic, at_least=0, config=None):
    """Return the committed messages of `topic` at `address`, once there are `at_least` of them.

    `config` overrides the consumer's configuration.
    """
    with TopicReader(address, topic, config) as reader:
        reader.read_to_end()
        return reader.read_until(lambda messages: len(messages) >= at_least)


def read_latest_values(address, topic):
    """Return by key what log compaction would retain of `topic` at `address`."""
    latest = {message.key(): message.value() for message in read_topic(address, topic)}
    return {key: value for key, value in latest.items() if value is not None}


def compact_eagerly(address, topic):
    """Make each write to `topic` at `address` trigger log compaction within about a second."""
    change = admin.AlterConfigOpType.SET
    lag = admin.ConfigEntry("max.compaction.lag.ms", "200", incremental_operation=change)
    resource = admin.ConfigResource("topic", topic, incremental_configs=[lag])
    client = admin.AdminClient({"bootstrap.servers": address})
    client.incremental_alter_configs([resource])[resource].result(60)
