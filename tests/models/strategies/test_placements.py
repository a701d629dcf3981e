"""What every strategy guarantees, under every algorithm and with the models of release 0.1.0."""

import functools
import itertools
from typing import get_args

import pytest

from tests.support.engine import EngineFixture, get_item_ids
from tests.upgrade.recorded import CATALOG_PATH, get_model_path
from yoda_stream.demo.shop import Shop
from yoda_stream.inputs.files.sources import load_items
from yoda_stream.models.history import History
from yoda_stream.models.registry import fit_model
from yoda_stream.models.serialization import load_model
from yoda_stream.settings import Settings
from yoda_stream.settings.model import Algorithm, ModelSettings


@functools.cache
def load_model_and_catalog(algorithm, origin):
    if origin == "stored":
        return load_model(get_model_path(algorithm)), load_items(CATALOG_PATH, Settings().inputs)
    shop = Shop(120)
    catalog = shop.build_catalog()
    history = History.from_clicks(shop.generate_history(600), catalog)
    return fit_model(history, ModelSettings(algorithm=algorithm)), catalog


@pytest.fixture(
    params=list(itertools.product(get_args(Algorithm), ["trained", "stored"])), ids="-".join
)
def engine(request):
    return EngineFixture(*load_model_and_catalog(*request.param))


@pytest.fixture
def item_ids(engine):
    """The most popular products that are available."""
    rows = engine.get_catalog_rows(engine.model.items.item_ids[:20])
    return [row.item_id for row in rows if row.available]


@pytest.mark.parametrize("placement", ["home", "cart", "bought_together", "similar", "trending"])
def test_list_is_full_and_omits_the_item_on_screen(engine, item_ids, placement):
    items = engine.recommend(placement=placement, on_screen=item_ids[:1], explain=True)["items"]
    listed_ids = {item["item_id"] for item in items}
    scores = [item["score"] for item in items]
    assert len(listed_ids - {item_ids[0]}) == 10
    assert scores == sorted(scores, reverse=True)
    assert len(engine.recommend(placement=placement)["items"]) == 10


def test_cart_list_is_independent_of_basket_order_and_earlier_views(engine, item_ids):
    basket = item_ids[:3]
    expected = engine.recommend(placement="cart", basket=basket)["items"]
    engine.send_click("s", item_ids[5])
    for permutation in itertools.permutations(basket):
        assert engine.recommend("s", "cart", basket=permutation)["items"] == expected
    for item_id in basket:
        engine.send_click("s", item_id, type="cart")
    assert engine.recommend("s", "cart")["items"] == expected


def test_similar_list_depends_only_on_the_item_on_screen(engine, item_ids):
    engine.send_click("s", item_ids[5])
    expected = engine.recommend(placement="similar", on_screen=item_ids[:1])["items"]
    assert engine.recommend("s", "similar", on_screen=item_ids[:1])["items"] == expected


def test_recently_viewed_is_newest_first_without_backfill(engine, item_ids):
    first, second, third = item_ids[:3]
    for item_id in (first, second, third, first):
        engine.send_click("s", item_id)
    assert get_item_ids(engine.recommend("s", "recently_viewed")) == [first, third, second]
    listed_ids = get_item_ids(engine.recommend("s", "recently_viewed", on_screen=[third]))
    assert listed_ids == [first, second]
    assert engine.recommend("other", "recently_viewed")["items"] == []


def test_buy_again_is_empty_without_past_purchases(engine, item_ids):
    engine.send_click("s", item_ids[0])
    assert engine.recommend("s", "buy_again")["items"] == []
