"""A former owner of a source partition cannot write after the new owner, on real Kafka."""

import json

import pytest

from tests.support.kafka import create_topic, produce, read_latest_values, read_topic, wait_until
from tests.support.protocol_proxy import PRODUCE, ProtocolProxy

pytestmark = pytest.mark.kafka

INIT_PRODUCER_ID = 22


@pytest.mark.parametrize("blocked_api", [PRODUCE, INIT_PRODUCER_ID])
def test_a_frozen_worker_cannot_put_an_item_back_in_stock(stream, workers, namespace, blocked_api):
    """The worker is frozen with a revision queued, either after or before fencing its partition."""
    address = stream.settings.broker
    products = f"shop-{namespace}"
    create_topic(address, products)
    workers.settings |= {"inputs__catalog_topic": products, "worker__session_timeout_s": 3}

    def send_revision(item_id, available):
        produce(address, products, [(item_id, {"item_id": item_id, "available": available})])

    def read_stock():
        values = read_latest_values(address, stream.names.catalog).items()
        return {key: json.loads(value).get("available", True) for key, value in values}

    with ProtocolProxy(address) as proxy:
        former_owner = workers.start(broker=proxy.address)
        proxy.dropped_apis = {blocked_api}
        send_revision("mug", True)
        wait_until(lambda: former_owner.find_log_records("Kafka does not answer"))
        former_owner.freeze()
        send_revision("mug", False)
        new_owner = workers.start()
        wait_until(lambda: read_stock() == {b"mug": False})
        assert new_owner.stop() == 0

        proxy.dropped_apis = set()
        former_owner.resume()
        send_revision("lid", True)
        wait_until(lambda: b"lid" in read_stock())
    assert read_stock() == {b"mug": False, b"lid": True}
    assert len(read_topic(address, stream.names.catalog)) == 3
