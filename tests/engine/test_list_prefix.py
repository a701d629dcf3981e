"""A shorter list is a prefix of a longer one."""

import functools

import pytest

from tests.support.engine import START_MS, EngineFixture, get_item_ids
from yoda_stream.demo.shop import Shop
from yoda_stream.domain.click_frame import to_clicks
from yoda_stream.domain.types import Click
from yoda_stream.limits import MAX_TOP
from yoda_stream.models.history import History
from yoda_stream.models.registry import fit_model
from yoda_stream.settings.model import ModelSettings

SHOP = Shop(600)
CATALOG = SHOP.build_catalog()
ALGORITHMS = ["yoda", "yoda-paper", "neighbours", "rules", "popular"]
RULES = {
    "none": {},
    "boost": {"boost": {"brand": {str(CATALOG[0].attributes["brand"]): 1000}}},
    "cap": {"cap": {"brand": 4}},
    "same": {"same": ["category"]},
}


@functools.cache
def train_model(algorithm):
    history = History.from_clicks(SHOP.generate_history(1500), CATALOG)
    return fit_model(history, ModelSettings(algorithm=algorithm))


@pytest.mark.parametrize("rules", RULES)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_shorter_list_is_a_prefix_of_a_longer_one(algorithm, rules):
    engine = EngineFixture(train_model(algorithm), CATALOG, rules=RULES[rules])
    best_sellers = engine.model.items.item_ids[:120]
    engine.send_clicks(
        [Click("wholesaler", item_id, START_MS, "purchase") for item_id in best_sellers]
    )
    requests = [{}, {"session_id": "wholesaler"}, {"session_id": "wholesaler", "placement": "home"}]
    requests += [{"on_screen": [row.item_id]} for row in CATALOG[:20]]

    for request in requests:
        longest = engine.recommend(**request, top=MAX_TOP)["items"]
        scores = [entry["score"] for entry in longest]
        assert scores == sorted(scores, reverse=True)
        assert len({entry["item_id"] for entry in longest}) == len(longest)
        assert len(longest) == MAX_TOP or rules in ("cap", "same")
        for top in 1, 6, 48, 49, 50, 97:
            assert engine.recommend(**request, top=top)["items"] == longest[:top]


def test_streamed_lists_are_prefixes_across_top_settings():
    clicks = to_clicks(SHOP.generate_history(80, seed=1))
    short_messages, long_messages = (
        EngineFixture(train_model("yoda"), CATALOG, top=top).send_clicks(clicks)
        for top in (10, MAX_TOP)
    )

    assert list(map(get_item_ids, short_messages)) == [get_item_ids(m)[:10] for m in long_messages]


def test_the_scorer_supplies_the_tail_of_the_longest_list():
    entries = EngineFixture(train_model("popular"), CATALOG).recommend(top=MAX_TOP)["items"]

    assert entries[-1]["score"] > 0  # Backfilled items have score 0.
