"""The strategies that read a person's earlier sessions."""

import functools

import numpy as np
import pytest
from hypothesis import given

from tests.support import printer_shop
from tests.support.arrays import SEED
from tests.support.engine import START_MS, EngineFixture, get_item_ids, make_popular_model
from yoda_stream.common.clock import DAY_MS
from yoda_stream.domain.click_frame import from_clicks
from yoda_stream.domain.types import Click
from yoda_stream.engine.profiles.tracker import ProfileMode
from yoda_stream.models.history import History
from yoda_stream.models.registry import fit_model
from yoda_stream.settings.model import ModelSettings

NOW_MS = START_MS + 400 * DAY_MS


def generate_visits(user_id, visits, kind="purchase"):
    """`visits` holds the item ids of each session by its age in days."""
    return [
        Click(f"{user_id}-{age}", item_id, NOW_MS - age * DAY_MS + index, kind, user_id=user_id)
        for age in sorted(visits, reverse=True)
        for index, item_id in enumerate(visits[age])
    ]


def create_engine(model, past_clicks):
    engine = EngineFixture(model, profiles={"days": 1000}, top=30)
    engine.profiles.enable_mode(ProfileMode.LOCAL)
    engine.profiles.add_history(from_clicks(sorted(past_clicks, key=lambda click: click.ts)))
    engine.profiles.now_ms = NOW_MS
    return engine


@functools.cache
def train_grocery_model():
    """People buy milk weekly, filters every 90 days, and a grinder once."""
    visits = {age: ["milk"] for age in range(1, 22, 7)} | {100: ["filter"], 190: ["filter"]}
    visits[300] = ["grinder"]
    clicks = [click for user in range(150) for click in generate_visits(f"u{user}", visits)]
    clicks.sort(key=lambda click: click.ts)
    return fit_model(History.from_clicks(from_clicks(clicks)), ModelSettings(algorithm="popular"))


@pytest.mark.parametrize(
    ("visits", "expected"),
    [
        ({7: ["milk", "filter", "grinder"]}, ["milk"]),
        ({90: ["milk", "filter", "grinder"]}, ["filter", "milk"]),
        ({1: ["milk"], 90: ["filter"]}, ["filter"]),
        ({30: ["grinder"], 60: ["grinder"]}, ["grinder"]),
    ],
    ids=["filter not due", "milk long overdue", "milk just bought", "own habit"],
)
def test_buy_again_lists_only_what_is_due(visits, expected):
    engine = create_engine(train_grocery_model(), generate_visits("buyer", visits))
    assert get_item_ids(engine.recommend(placement="buy_again", user_id="buyer")) == expected


def test_buy_again_without_repurchase_data_lists_purchases_but_no_views():
    past = generate_visits("buyer", {1: ["b", "c"], 20: ["c"]})
    past += generate_visits("buyer", {5: ["a"]}, "view")
    past += generate_visits("buyer", {25: ["d"], 50: ["d"]})
    engine = create_engine(make_popular_model(["a", "b", "c", "d", "e"]), past)
    assert get_item_ids(engine.recommend(placement="buy_again", user_id="buyer")) == ["d", "b"]


@given(SEED)
def test_recently_viewed_equals_the_distinct_clicks_in_reverse(seed):
    random = np.random.default_rng(seed)
    item_ids = ["milk", "filter", "grinder"]
    visits = {age: random.choice(item_ids, 2).tolist() for age in range(1, random.integers(2, 4))}
    past = generate_visits("buyer", visits, "view")
    viewed = random.choice(item_ids, random.integers(2)).tolist()
    engine = create_engine(train_grocery_model(), past)
    response = engine.recommend(placement="recently_viewed", user_id="buyer", viewed=viewed)
    clicked = [click.item_id for click in past] + viewed
    assert get_item_ids(response) == list(dict.fromkeys(reversed(clicked)))


@pytest.mark.parametrize("algorithm", ["neighbours", "rules"])
def test_home_is_personal_under_an_algorithm_without_profiles(algorithm):
    past = generate_visits("buyer", {2: ["ink-3", "printer-3"], 1: ["ink-3"]}, "view")
    engine = create_engine(printer_shop.train_model(algorithm), past)
    response = engine.recommend(placement="home", user_id="buyer", explain=True)
    expected = engine.recommend(placement="home", viewed=["printer-3", "ink-3"])
    assert get_item_ids(response) == get_item_ids(expected)
    assert get_item_ids(response) != get_item_ids(engine.recommend(placement="home"))
