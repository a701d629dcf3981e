"""The rules `same` and `cap` on attributes that have several values."""

import pytest

from tests.support.engine import (
    START_MS,
    EngineFixture,
    get_item_ids,
    make_item,
    make_popular_model,
)
from yoda_stream.domain.types import Click

MAX_MODEL_ITEMS = 310


def get_list(tags_by_item, trigger, **options):
    """Return the list for `trigger`, with the first of `tags_by_item` ranked by the model."""
    catalog = [make_item(item_id, tags=tags) for item_id, tags in tags_by_item.items()]
    model = make_popular_model(list(tags_by_item)[:MAX_MODEL_ITEMS])
    engine = EngineFixture(model, catalog, **options)
    (message,) = engine.send_clicks([Click("s", trigger, START_MS)])
    return get_item_ids(message)


def test_same_backfills_by_popularity_across_the_values_of_the_trigger():
    tags = {f"other {index}": ["p", "q"] for index in range(300)}
    tags |= {"a": "y", "b": ["X", "p"], "c": ["y", "x"], "d": [], "e": ["y"], "f": "x"}
    tags["trigger"] = ["x", "y"]
    assert get_list(tags, "trigger", rules={"same": ["tags"]}) == ["a", "b", "c", "e", "f"]


@pytest.mark.parametrize("set_count", [1, 1000])
def test_cap_backfills_past_items_that_share_one_capped_value(set_count):
    tags = {f"sale {index}": ["sale", f"tag {index % set_count}"] for index in range(1000)}
    tags |= {"a": ["x", "y"], "b": "z", "c": "tag 0", "trigger": []}
    item_ids = get_list(tags, "trigger", rules={"cap": {"tags": 1}})
    assert item_ids[0] == "sale 0"
    assert sorted(item_ids[1:]) == ["a", "b"]


def test_cap_stops_backfill_after_the_limit_of_skipped_sets():
    tags = {f"sale {index}": ["sale", f"tag {index}"] for index in range(33_000)}
    tags |= {f"plain {index}": f"plain {index}" for index in range(50)}
    item_ids = get_list(tags, "sale 0", top=100, rules={"cap": {"tags": 1}})
    assert 10 < len(item_ids) < 40
