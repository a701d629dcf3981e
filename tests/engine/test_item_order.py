"""Rank requests, and lists for many item pages."""

import copy

import numpy as np
import polars as pl
import pytest
from hypothesis import given

from tests.support.arrays import SEED
from tests.support.engine import EngineFixture, get_item_ids, make_item, make_popular_model
from tests.support.printer_shop import CATALOG, train_model
from yoda_stream.engine.item_pages import recommend_for_items
from yoda_stream.engine.requests import RecommendRequest
from yoda_stream.errors import InputError
from yoda_stream.limits import MAX_RANKED_ITEMS

CLICKED = [f"clicked-{number}" for number in range(30)]
UNCLICKED = [f"unclicked-{number}" for number in range(10)]
UNAVAILABLE = CLICKED[::7]


@pytest.fixture(scope="module")
def popular_engine():
    catalog = [make_item(name, name not in UNAVAILABLE) for name in CLICKED + UNCLICKED]
    return EngineFixture(make_popular_model(CLICKED), catalog)


@given(SEED)
def test_order_is_scored_then_unscored_then_ineligible_then_unknown(popular_engine, seed):
    random = np.random.default_rng(seed)
    unknown = [f"unknown-{seed}-{number}" for number in range(10)]
    items = random.choice(CLICKED + UNCLICKED + unknown, random.integers(60)).tolist()

    def compute_key(name):
        popularity_rank = CLICKED.index(name) if name in CLICKED else len(CLICKED)
        return name in unknown, name in UNAVAILABLE, 0 if name in UNAVAILABLE else popularity_rank

    response = popular_engine.recommend(items=items, on_screen=CLICKED[1:2])
    assert get_item_ids(response) == sorted(dict.fromkeys(items), key=compute_key)


@pytest.mark.parametrize("algorithm", ["yoda", "neighbours"])
def test_session_decides_the_order_of_the_largest_request(algorithm):
    engine = EngineFixture(train_model(algorithm), CATALOG)
    engine.send_click("s", "printer-2", type="cart")
    known = [item.item_id for item in reversed(CATALOG) if "printer" not in item.item_id]
    unknown = [f"unknown-{number}" for number in range(MAX_RANKED_ITEMS - len(known))]
    for placement in (None, "cart"):
        response = engine.recommend("s", placement, items=unknown + known, explain=True)
        assert "ink-2" in get_item_ids(response)[:2]
        assert get_item_ids(response)[len(known) :] == unknown
    assert len(engine.recommend("s")["items"]) == 10


def test_variants_stay_together_and_boosts_apply():
    catalog = [
        make_item("a", brand="Acme"),
        make_item("b-red", group_id="b"),
        make_item("b-blue", group_id="b"),
        make_item("c", brand="Pourvex"),
    ]
    model = make_popular_model(["a", "b-red", "c"], catalog)
    engine = EngineFixture(model, catalog, rules={"boost": {"brand": {"Pourvex": 100}}})
    response = engine.recommend(items=["b-blue", "a", "c", "b-red"])
    assert get_item_ids(response) == ["c", "a", "b-blue", "b-red"]


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ("abc", "items is a list of item ids"),
        (["a"] * (MAX_RANKED_ITEMS + 1), "items may hold 1,000 ids, not 1,001"),
        (["a", 7], "items: an id must be text"),
    ],
)
def test_invalid_items_are_rejected(popular_engine, items, message):
    with pytest.raises(InputError, match=message):
        popular_engine.recommend(items=items)


@pytest.mark.parametrize("placement", ["similar", "bought_together", "trending", "product"])
def test_lists_for_many_items_equal_those_of_requests(placement):
    engine = EngineFixture(train_model("yoda"), CATALOG)
    item_ids = [*(item.item_id for item in CATALOG), "unknown"] * 11
    request = RecommendRequest(placement=placement, top=4, filter={"price": {"min": 10}})

    lists = pl.concat(recommend_for_items(engine, item_ids, request))

    expected = [
        (item_id, rank, item["item_id"])
        for item_id in item_ids
        for rank, item in enumerate(
            engine.serve_request(copy.replace(request, on_screen=[item_id]))["items"], 1
        )
    ]
    assert lists.drop("score").rows() == expected
