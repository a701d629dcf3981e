"""The `ingest` agents, in real workers on real Kafka."""

import json
import time
from datetime import UTC, datetime

import msgspec
import pytest
from confluent_kafka import Consumer, TopicPartition
from confluent_kafka.admin import AdminClient, NewPartitions

from tests.support.formats import (
    read_debezium_records,
    read_lines,
    read_objects,
    select_common_fields,
)
from tests.support.kafka import produce, read_latest_values, read_topic, wait_until
from tests.support.stream import StreamFixture, get_partition, make_click
from yoda_stream.domain.types import Item
from yoda_stream.inputs.records.catalog import CatalogReader

pytestmark = pytest.mark.kafka


def read_json_values(stream, topic, at_least):
    messages = read_topic(stream.settings.broker, topic, at_least)
    return [json.loads(message.value()) for message in messages]


def fetch_committed_offsets(stream, topic):
    group = f"{stream.names.prefix}ingest.{topic}"
    consumer = Consumer({"bootstrap.servers": stream.settings.broker, "group.id": group})
    try:
        partitions = [TopicPartition(topic, number) for number in range(3)]
        return [partition.offset for partition in consumer.committed(partitions, 60)]
    finally:
        consumer.close()


def test_source_topics_are_ingested_in_canonical_form(kafka_settings, workers, shop_topic):
    stream = StreamFixture(kafka_settings)
    address = kafka_settings.broker
    tracker = shop_topic("tracker")
    products = shop_topic("products")
    events = read_lines("events/rudderstack.jsonl")
    produce(address, tracker, [(None, events[3].replace(b"007", b"BEFORE"))])
    produce(address, products, [*read_debezium_records(), (b"key", b"{}")])

    worker = workers.start(
        inputs__format="rudderstack",
        inputs__topics=tracker,
        inputs__catalog_format="debezium",
        inputs__catalog_topic=products,
    )
    # A login changes RudderStack's key, and so may move a session to another partition.
    keys = [json.loads(event)["userId"] or json.loads(event)["anonymousId"] for event in events]
    produce(address, tracker, [*zip(keys, events, strict=True), ("k", b'{"secret')])

    messages = read_topic(address, stream.names.clicks, 13)
    clicks = sorted((json.loads(m.value()) for m in messages), key=lambda message: message["ts"])
    expected = read_objects("expected-events.jsonl")
    assert [(c["item_id"], c["ts"]) for c in clicks] == [(e["item_id"], e["ts"]) for e in expected]
    assert all(m.partition() == get_partition(m.key().decode(), 2) for m in messages)
    assert len({message["session_id"] for message in stream.read_lists(13)}) == 3

    read_topic(address, stream.names.catalog, 13)
    items = [
        json.loads(value) for value in read_latest_values(address, stream.names.catalog).values()
    ]
    by_id = {item["item_id"]: select_common_fields(item) for item in items}
    assert by_id == {item["item_id"]: item for item in read_objects("expected-catalog.jsonl")}

    letters = read_json_values(stream, stream.names.dead_letters, 2)
    assert {(letter["topic"], letter["reason"]) for letter in letters} == {
        (tracker, "the record is not valid JSON in UTF-8"),
        (products, "op is missing"),
    }
    assert "secret" not in str(letters) + worker.output
    expected_counts = {"accepted": 13, "skipped": 6, "rejected": 1}
    for outcome, count in expected_counts.items():
        assert worker.get_metric("yoda_ingested_total", topic=tracker, outcome=outcome) == count
    assert worker.stop() == 0
    assert sum(fetch_committed_offsets(stream, tracker)) == 1 + len(events) + 1


def test_ingest_resumes_after_offset_or_partition_changes(kafka_settings, workers, shop_topic):
    stream = StreamFixture(kafka_settings)
    address = kafka_settings.broker
    topic = shop_topic()
    admin = AdminClient({"bootstrap.servers": address})

    def send_items(partition, *items):
        produce(address, topic, [(None, make_click("s", item, 0)) for item in items], partition)

    send_items(0, "too early")
    time.sleep(0.002)  # Kafka's times are in milliseconds.
    settings = {"inputs__topics": topic, "inputs__start": datetime.now(UTC).isoformat()}
    send_items(0, "a", "b")
    worker = workers.start(**settings)
    first = read_json_values(stream, stream.names.clicks, 2)
    assert [message["item_id"] for message in first] == ["a", "b"]
    stream.read_lists(2)
    assert worker.stop() == 0

    # As after a crash before the commit: the next worker reads a and b again.
    group = Consumer(
        {"bootstrap.servers": address, "group.id": f"{stream.names.prefix}ingest.{topic}"}
    )
    group.commit(offsets=[TopicPartition(topic, 0, 1)], asynchronous=False)
    group.close()
    send_items(1, "lost", "lost", "c")
    for deleted in admin.delete_records([TopicPartition(topic, 1, 2)]).values():
        deleted.result(60)
    admin.create_partitions([NewPartitions(topic, 4)])[topic].result(60)
    wait_until(lambda: len(admin.list_topics(topic, 60).topics[topic].partitions) == 4)
    send_items(3, "d")

    worker = workers.start(**settings)
    later = read_json_values(stream, stream.names.clicks, 6)[2:]
    assert sorted(message["item_id"] for message in later) == ["a", "b", "c", "d"]
    assert [message for message in later if message["item_id"] in "ab"] == first
    wait_until(lambda: worker.get_metric("yoda_events_total", outcome="duplicate") == 2)
    assert len(stream.read_lists(4)) == 4
    assert [line["gap"] for line in worker.find_log_records("records aged out")] == [2]


@pytest.mark.parametrize(
    ("suffix", "cause"), [("-absent", "does not exist"), (".clicks", "our own")]
)
def test_a_wrong_topic_stops_the_worker_with_its_cause(suffix, cause, workers, namespace):
    worker = workers.start(ready=False, inputs__topics=namespace + suffix)
    assert worker.wait_exit() == 1
    assert cause in worker.output.splitlines()[-1]


def test_ingest_copies_only_rows_that_a_worker_accepts(stream, workers, shop_topic):
    topic = shop_topic()
    # Each is under the record limit as sent, and over it once its numbers are written as text.
    sizes = [1] * 100_000
    rows = [{"item_id": "a", "available": False}, {"item_id": "b", "available": True}]
    records = [("key", msgspec.json.encode(row | {"sizes": sizes})) for row in rows]
    produce(stream.settings.broker, topic, records)
    worker = workers.start(inputs__catalog_topic=topic)

    (message,) = read_topic(stream.settings.broker, stream.names.catalog, 1)
    assert CatalogReader().read_message(message.key(), message.value()) == ("a", Item("a", False))
    wait_until(lambda: worker.get_metric("yoda_ingested_total", outcome="rejected") == 1)
