"""What reaches the lists between compactions: new items, and trends."""

import asyncio

import pytest

from tests.support.kafka import wait_until
from tests.support.stream import get_shop, train_shop_model
from yoda_stream.domain.types import Item
from yoda_stream.kafka.stores.model_transfer import ModelReader

pytestmark = pytest.mark.kafka


def test_new_item_is_recommended_without_retraining(stream, workers):
    stream.publish_shop()
    workers.start()
    by_id = {item.item_id: item.attributes for item in get_shop().build_catalog()}
    attributes = by_id["p0"]
    unrelated_id = next(
        name for name in by_id if by_id[name]["department"] != attributes["department"]
    )
    assert "NEW" not in stream.get_items_after("p0")

    stream.upsert_items(
        [Item("NEW", attributes=attributes | {"title": f"{attributes['title']} II"})]
    )
    wait_until(lambda: stream.get_items_after("p0").get("NEW") == "content")
    assert "NEW" not in stream.get_items_after(unrelated_id)
    categories = [by_id[name]["category"] for name in stream.get_items_after("NEW")]
    assert categories[:3] == [attributes["category"]] * 3
    assert {message["model"] for message in stream.read_lists(0)} == {train_shop_model().version}


def test_trends_reach_every_worker_unless_disabled(stream, workers):
    async def fetch_trends_version():
        async with ModelReader.open(stream.settings) as reader:
            return (manifest := reader.registry.trends) and manifest.version

    def send_trending_clicks(item_id):
        visits = [(f"{item_id}-{n}", item) for n in range(40) for item in ("p0", item_id)]
        stream.send_clicks([{"session_id": session, "item_id": item} for session, item in visits])

    stream.publish_shop()
    workers.settings["top"] = 100  # The rank of a trending item is not under test.
    workers.settings["rules__catalog_only"] = False  # The trending ids have no catalogue row.
    leader = workers.start(compaction__enabled=True, compaction__trends_interval_s=4)
    follower = workers.start()
    assert "TRENDING" not in stream.get_items_after("p0")
    send_trending_clicks("TRENDING")  # It is in neither the model nor the catalogue.
    for partition in (0, 1):
        wait_until(
            lambda partition=partition: "TRENDING" in stream.get_items_after("p0", partition)
        )
    assert all(worker.get_metric("yoda_lists_total") for worker in (leader, follower))
    wait_until(lambda: leader.get_metric("yoda_trend_refreshes_total", outcome="published") >= 1)
    assert follower.get_metric("yoda_trend_refreshes_total") == 0

    first = asyncio.run(fetch_trends_version())
    send_trending_clicks("NEXT")
    wait_until(lambda: "NEXT" in stream.get_items_after("p0"))
    assert asyncio.run(fetch_trends_version()) != first
    assert {message["model"] for message in stream.read_lists(0)} == {train_shop_model().version}

    assert leader.stop() == follower.stop() == 0
    workers.start(compaction__trends=False)
    assert not {"TRENDING", "NEXT"} & stream.get_items_after("p0").keys()
