"""How the default model uses a person's past, its objectives, and given candidates."""

import functools

import numpy as np
import pytest

from tests.support.engine import START_MS, EngineFixture, get_item_ids, make_item
from yoda_stream.common.clock import DAY_MS
from yoda_stream.domain.click_frame import from_clicks
from yoda_stream.domain.types import Click
from yoda_stream.engine.profiles.tracker import ProfileMode
from yoda_stream.models.history import History
from yoda_stream.models.registry import fit_model
from yoda_stream.settings.model import ModelSettings

CATEGORIES = "printer", "ink", "tea", "boots", "lamps", "chess"
CATEGORY_SIZE = 20
CATALOG = [
    make_item(f"{category}-{n}", category=category, price=500 if n == 6 else 10)
    for category in CATEGORIES
    for n in range(CATEGORY_SIZE)
]
OBJECTIVE_PLACEMENTS = {name: {"objective": name} for name in ("purchase", "revenue")}


def make_visit(visitor, day, viewed, bought=()):
    events = [(name, "view") for name in viewed] + [(name, "purchase") for name in bought]
    start_ms = START_MS + int(day * DAY_MS)
    return [
        Click(f"{visitor}-{day}", name, start_ms + 1000 * index, kind, visitor_id=visitor)
        for index, (name, kind) in enumerate(events)
    ]


@functools.cache
def train_model():
    """Train on visitors who return to the item that they last viewed, in their one category.

    They mostly view items 10 to 19, but buy 5 to 9. Only ink is bought on every visit.
    """
    rng = np.random.default_rng(0)
    weights = np.where(np.arange(CATEGORY_SIZE) >= 10, 4.0, 1.0)
    clicks = []
    for visitor in range(1800):
        category = CATEGORIES[visitor % len(CATEGORIES)]
        viewed = []
        for visit in range(3):
            numbers = rng.choice(CATEGORY_SIZE, 3, replace=False, p=weights / weights.sum())
            viewed = viewed[-1:] + [f"{category}-{n}" for n in numbers]
            is_buying = category == "ink" or visit == 2
            bought = [f"{category}-{rng.integers(5, 10)}"] if is_buying else []
            clicks += make_visit(f"v{visitor}", visitor / 100 + 2 * visit - 30, viewed, bought)
    return fit_model(History.from_clicks(from_clicks(clicks), CATALOG), ModelSettings())


def create_engine(history=(), **settings):
    engine = EngineFixture(train_model(), CATALOG, **settings)
    engine.profiles.enable_mode(ProfileMode.LOCAL)
    engine.profiles.add_history(from_clicks(history))
    return engine


def count_category(response, category):
    return sum(name.startswith(category) for name in get_item_ids(response))


@pytest.mark.parametrize("category", ["tea", "boots"])
def test_home_continues_the_last_visit(category):
    engine = create_engine(make_visit("me", -2, [f"{category}-{n}" for n in (11, 12, 1)]))
    response = engine.recommend(placement="home", visitor_id="me")

    assert response["items"][0]["item_id"] == f"{category}-1"
    assert response["items"][0]["source"] == "past_visit"
    assert count_category(response, category) == 10


def test_session_clicks_lead_over_the_past():
    engine = create_engine(make_visit("me", -2, ["tea-11", "tea-12", "tea-1"]))
    response = engine.recommend(viewed=["boots-11", "boots-12"], visitor_id="me", top=5)

    assert count_category(response, "boots") == 5


def test_excluding_seen_items_also_excludes_the_past():
    viewed = ["tea-11", "tea-12", "tea-1"]
    engine = create_engine(make_visit("me", -2, viewed), placements={"home": {"exclude": "seen"}})
    response = engine.recommend(placement="home", visitor_id="me")

    assert count_category(response, "tea") == 10
    assert set(viewed).isdisjoint(get_item_ids(response))


def test_explanation_separates_past_items_from_session_clicks():
    engine = create_engine(make_visit("me", -2, ["tea-11", "tea-1"]))
    response = engine.recommend(viewed=["boots-11"], visitor_id="me", explain=True, top=40)
    reasons = {entry["item_id"]: entry["reason"] for entry in response["items"]}

    assert reasons["tea-1"]["past_items"][0]["item_id"] == "tea-1"
    assert {part["item_id"] for part in reasons["tea-12"]["past_items"]} == {"tea-11", "tea-1"}
    assert reasons["boots-12"]["clicks"][0]["item_id"] == "boots-11"
    assert sum(part["share"] for part in reasons["boots-12"]["past_items"]) < 0.05


@pytest.mark.parametrize(("category", "expected_count"), [("printer", 0), ("ink", 10)])
def test_purchase_in_the_session_clears_home_unless_bought_again(category, expected_count):
    engine = create_engine()
    engine.send_clicks(make_visit("me", 0, [f"{category}-11", f"{category}-5"], [f"{category}-5"]))
    response = engine.recommend("me-0", "home")

    assert len(response["items"]) == 10
    assert count_category(response, category) == expected_count


def test_earlier_purchase_caps_its_category_until_it_is_browsed_again():
    purchase = make_visit("me", -4, ["printer-11", "printer-5"], ["printer-5"])
    later_visit = make_visit("me", -2, ["printer-12"])
    capped, renewed = (
        create_engine(history).recommend(placement="home", visitor_id="me")
        for history in (purchase, purchase + later_visit)
    )

    assert count_category(capped, "printer") == 2
    assert get_item_ids(capped).index("printer-5") == 8
    assert count_category(renewed, "printer") == 10


def test_objectives_rank_by_clicks_purchases_and_revenue():
    engine = create_engine(placements=OBJECTIVE_PLACEMENTS)
    by_click, by_purchase, by_revenue = (
        [int(name.split("-")[1]) for name in get_item_ids(response)]
        for response in (
            engine.recommend(placement=placement, viewed=["tea-11"], top=5)
            for placement in ("product", "purchase", "revenue")
        )
    )

    assert min(by_click) >= 10
    assert sorted(by_purchase) == [5, 6, 7, 8, 9]
    assert by_revenue[0] == 6


def test_experiment_arms_rank_by_their_own_objective():
    arms = {"click": {}, **OBJECTIVE_PLACEMENTS}
    engine = create_engine(experiments={"trial": {"arms": arms}})
    reference = create_engine(placements={name: {"objective": name} for name in arms})
    served_arms = set()
    for visitor_id in map(str, range(20)):
        response = engine.recommend(viewed=["tea-11"], visitor_id=visitor_id)
        served_arms.add(arm := response["experiment"]["arm"])
        assert response["items"] == reference.recommend(placement=arm, viewed=["tea-11"])["items"]
    assert served_arms == set(arms)


@pytest.mark.parametrize("visitor_id", [None, "me"])
def test_given_items_are_ranked_like_retrieved_ones(visitor_id):
    engine = create_engine(make_visit("me", -2, ["tea-1", "tea-2"]))
    page = {"viewed": ["tea-11"], "visitor_id": visitor_id}
    retrieved = get_item_ids(engine.recommend(**page))
    # Enough items for several chunks, most of them on no wish-list.
    extra = [make_item(f"other-{n}", available=True) for n in range(600)]
    engine.upsert_items(*extra)
    given = [item.item_id for item in extra + CATALOG if item.item_id != "tea-11"]
    ranked = get_item_ids(engine.recommend(**page, items=given))

    assert sorted(ranked) == sorted(given)
    assert ranked[:10] == retrieved
