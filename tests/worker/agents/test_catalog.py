"""The `catalog` agent, on real Kafka."""

import pytest

from tests.support.kafka import wait_until
from yoda_stream.domain.types import Item

pytestmark = pytest.mark.kafka


def test_a_worker_reports_a_rule_that_matches_no_item(stream, workers):
    stream.upsert_items([Item("a", attributes={"audience": "adult"})])
    worker = workers.start(rules__block={"audience": ["adult"]})

    def get_unmatched_count():
        return worker.get_metric("yoda_unmatched_rules", rule="block")

    stream.upsert_items([Item("a", attributes={"renamed": "adult"})])
    wait_until(lambda: get_unmatched_count() == 1)
    (line,) = worker.find_log_records("rules match no item")
    assert line["examples"] == ["block: audience = adult"]

    stream.upsert_items([Item("b", attributes={"audience": "Adult"})])
    wait_until(lambda: get_unmatched_count() == 0)
