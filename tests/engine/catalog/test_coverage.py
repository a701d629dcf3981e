"""Ids without a catalogue row are ineligible once the catalogue covers the traffic."""

import pytest

from tests.support.baskets import make_basket_clicks
from tests.support.engine import (
    EngineFixture,
    get_item_ids,
    make_item,
    make_popular_model,
)
from yoda_stream.models.history import History
from yoda_stream.models.registry import fit_model, open_scorer
from yoda_stream.settings.model import ModelSettings

ITEM_IDS = [f"i{index}" for index in range(12)]
CATALOG = [make_item(item_id, category="any") for item_id in ITEM_IDS]
SESSIONS = [[ITEM_IDS[index % 12], ITEM_IDS[(index + 1) % 12]] for index in range(240)]
CLICKS = make_basket_clicks([*SESSIONS, *[["i0", "forged"]] * 3])


def train_model(algorithm="popular"):
    return fit_model(History.from_clicks(CLICKS), ModelSettings(algorithm=algorithm))


def is_recommended(engine, item_id="forged", placement=None):
    return item_id in get_item_ids(engine.recommend(placement=placement, viewed=["i0"], top=100))


@pytest.mark.parametrize("algorithm", ["yoda", "yoda-paper", "neighbours", "rules", "popular"])
def test_an_id_outside_a_covering_catalogue_is_in_no_list(algorithm):
    model = train_model(algorithm)
    engine = EngineFixture(model, CATALOG, top=100, exclude="none")

    assert is_recommended(EngineFixture(model))
    assert not any(
        is_recommended(engine, placement=name) for name in (None, "home", "product", "cart")
    )
    assert sorted(get_item_ids(engine.send_click("s", "forged"))) == sorted(ITEM_IDS)


def test_a_trending_id_is_recommended_only_once_it_has_a_row():
    engine = EngineFixture(train_model(), CATALOG)
    engine.set_trends(make_popular_model(["trending"]))
    assert not is_recommended(engine, "trending")
    engine.upsert_items(make_item("trending"))
    assert is_recommended(engine, "trending")


def test_coverage_is_recomputed_after_each_change():
    engine = EngineFixture(train_model(), CATALOG[:6])
    assert is_recommended(engine)
    assert is_recommended(engine, "i11")
    engine.upsert_items(*CATALOG[6:])
    assert not is_recommended(engine)
    engine.swap_model(open_scorer(train_model()))
    assert not is_recommended(engine)
    engine.swap_model(open_scorer(make_popular_model(["forged", "other", "i1"])))
    assert is_recommended(engine)


def test_unavailable_or_deleted_items_count_as_covered():
    engine = EngineFixture(train_model(), CATALOG)
    engine.upsert_items(*(make_item(item_id, available=False) for item_id in ITEM_IDS[:5]))
    engine.update_catalog([(item_id, None) for item_id in ITEM_IDS[5:10]])

    assert sorted(get_item_ids(engine.recommend())) == ["i10", "i11"]


@pytest.mark.parametrize(
    ("general", "placement", "expected"),
    [(False, None, True), (None, False, True), (False, True, False), (True, False, False)],
)
def test_an_explicit_catalog_only_overrides_coverage(general, placement, expected):
    placements = {"email": {"rules": {"catalog_only": placement, "block_items": ["i5"]}}}
    engine = EngineFixture(
        train_model(), CATALOG, rules={"catalog_only": general}, placements=placements
    )

    assert is_recommended(engine, placement="email") == expected
