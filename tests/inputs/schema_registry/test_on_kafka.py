"""A worker and `check --topic` read framed records from real Kafka."""

import json

import confluent_kafka
import pytest
from confluent_kafka.schema_registry import header_schema_id_serializer

from tests.support.kafka import produce, read_latest_values, read_topic, wait_until
from tests.support.schema_registry import PASSWORD, USERNAME, build_avro_record
from yoda_stream.kafka.admin.topics import TopicNames

pytestmark = pytest.mark.kafka
CLICK_SCHEMA = build_avro_record("Click", session_id="string", item_id="string")
PRODUCT_SCHEMA = build_avro_record("Product", item_id="string", available="boolean")


def test_ingest_waits_through_registry_outage(
    registry, kafka_settings, workers, shop_topic, invoke, monkeypatch
):
    address = kafka_settings.broker
    names = TopicNames.from_settings(kafka_settings)
    tracker = shop_topic("tracker")
    products = shop_topic("products")
    prefixed = registry.encode_avro(CLICK_SCHEMA, {"session_id": "s", "item_id": "a"})
    headers = []
    unprefixed = registry.encode_avro(
        CLICK_SCHEMA,
        {"session_id": "s", "item_id": "b"},
        headers,
        {"schema.id.serializer": header_schema_id_serializer},
    )
    produce(address, tracker, [(None, prefixed)], 0)
    producer = confluent_kafka.Producer({"bootstrap.servers": address})
    producer.produce(tracker, unprefixed, partition=0, headers=headers)
    assert producer.flush(90) == 0
    keys = {item_id: registry.encode_avro("string", item_id) for item_id in "ab"}
    rows = [
        (key, registry.encode_avro(PRODUCT_SCHEMA, {"item_id": item_id, "available": True}))
        for item_id, key in keys.items()
    ]
    produce(address, products, [*rows, (keys["a"], None)], 0)
    login = {"url": registry.url, "username": USERNAME, "password": PASSWORD}
    for name, value in login.items():
        monkeypatch.setenv(f"YODA_INPUTS__SCHEMA_REGISTRY__{name.upper()}", value)

    def run_check(kind, topic):
        return invoke("check", kind, "--topic", topic, "--broker", address)

    assert "2 read, 2 accepted" in run_check("events", tracker).stdout
    assert "items: 1; available: 1" in run_check("catalog", products).stdout
    registry.is_down = True
    assert f"registry at {registry.url}" in str(run_check("events", tracker).exception)

    settings = {f"inputs__schema_registry__{name}": value for name, value in login.items()}
    settings |= {"inputs__topics": tracker, "inputs__catalog_topic": products}

    def start_waiting_worker():
        worker = workers.start(inputs__start="2020-01-01T00:00:00Z", **settings)
        for topic in tracker, products:
            wait_until(lambda topic=topic: worker.get_metric("yoda_ingest_waiting", topic=topic))
        assert worker.find_log_records("ingest waits for the schema registry")
        return worker

    # A stop during the outage must not commit the records that wait.
    first_worker = start_waiting_worker()
    assert first_worker.stop() == 0
    worker = start_waiting_worker()
    registry.is_down = False
    clicks = read_topic(address, names.clicks, 2)
    assert [json.loads(click.value())["item_id"] for click in clicks] == ["a", "b"]
    read_topic(address, names.catalog, 3)
    items = read_latest_values(address, names.catalog).values()
    assert [json.loads(item)["item_id"] for item in items] == ["b"]
    assert worker.get_metric("yoda_ingest_waiting", topic=tracker) == 0

    # A loaded schema needs no registry.
    registry.is_down = True
    produce(address, tracker, [(None, prefixed)], 0)
    read_topic(address, names.clicks, 3)
    assert worker.stop() == 0
    assert read_topic(address, names.dead_letters, 0) == []
    assert PASSWORD not in first_worker.output + worker.output
