"""A Debezium delete finds its item after the worker that ingested the row has stopped."""

import json

import pytest

from tests.support.kafka import produce, read_latest_values, read_topic, wait_until
from yoda_stream.kafka.admin.topics import TopicNames

pytestmark = pytest.mark.kafka


def test_delete_by_primary_key_survives_restart(kafka_settings, workers, shop_topic):
    address = kafka_settings.broker
    catalog_topic = TopicNames.from_settings(kafka_settings).catalog
    products = shop_topic("products")
    settings = {
        "inputs__catalog_format": "debezium",
        "inputs__catalog_topic": products,
        "inputs__catalog__item_id": "sku",
    }
    rows = [{"id": 7, "sku": "MUG"}, {"id": 8, "sku": "CUP"}]
    changes = [(json.dumps({"id": row["id"]}), {"op": "r", "after": row}) for row in rows]
    produce(address, products, changes)
    worker = workers.start(**settings)
    read_topic(address, catalog_topic, len(rows))
    worker.stop()

    produce(address, products, [('{"id": 7}', {"op": "d", "before": {"id": 7, "sku": ""}})])
    workers.start(**settings)
    wait_until(lambda: len(read_latest_values(address, catalog_topic)) == 1)
    [value] = read_latest_values(address, catalog_topic).values()
    assert json.loads(value)["item_id"] == "CUP"
