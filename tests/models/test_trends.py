import dataclasses
import functools

import numpy as np
import pytest

from tests.support.baskets import make_basket_clicks
from tests.support.engine import MINUTE_MS, START_MS, EngineFixture, get_item_ids
from yoda_stream.demo.shop import Shop
from yoda_stream.domain.click_frame import from_clicks, to_clicks
from yoda_stream.domain.types import Click
from yoda_stream.kernels.sparse_lists import DECODED
from yoda_stream.models.history import History
from yoda_stream.models.registry import fit_model
from yoda_stream.models.serialization import load_model, save_model
from yoda_stream.models.trends import TREND_WINDOW_MS, compute_trends, fit_trends, read_trends
from yoda_stream.settings.model import ModelSettings

KNOWN_ITEMS = [f"old-{n}" for n in range(40)]


def make_random_paths(session_count):
    rng = np.random.default_rng(0)
    return [rng.permutation(KNOWN_ITEMS)[:3].tolist() for _ in range(session_count)]


@functools.cache
def train_model():
    return fit_model(
        History.from_clicks(make_basket_clicks(make_random_paths(200))), ModelSettings()
    )


def make_session(visitor, path, minutes_ago=0):
    end_ms = START_MS - minutes_ago * MINUTE_MS
    return [
        Click(visitor, name, end_ms - 10 * (len(path) - index)) for index, name in enumerate(path)
    ]


def make_sessions(name, visitor_count, path, minutes_ago=0):
    return [
        click
        for n in range(visitor_count)
        for click in make_session(f"{name}{n}", path, minutes_ago)
    ]


BACKGROUND_CLICKS = [
    click
    for n, path in enumerate(make_random_paths(60))
    for click in make_session(f"u{n}", path, n)
]


def build_history(clicks):
    return History.from_clicks(from_clicks(clicks))


def compute_trending_ids(clicks):
    return fit_trends(build_history(BACKGROUND_CLICKS + clicks), START_MS).items.item_ids


def test_new_trending_item_is_recommended_without_retraining(tmp_path):
    save_model(
        fit_trends(
            build_history(BACKGROUND_CLICKS + make_sessions("fan", 20, ["old-0", "scoop"])),
            START_MS,
        ),
        tmp_path / "trends.yoda",
    )
    engine = EngineFixture(train_model())
    assert "scoop" not in get_item_ids(engine.recommend(viewed=["old-0"]))

    engine.set_trends(load_model(tmp_path / "trends.yoda"))
    assert get_item_ids(engine.recommend(viewed=["old-0"]))[0] == "scoop"
    assert "scoop" in get_item_ids(engine.recommend())

    engine.set_trends(None)
    assert "scoop" not in get_item_ids(engine.recommend(viewed=["old-0"]))


def test_trend_floor_applies_when_training_had_no_trends():
    shop = Shop(300)
    clicks = shop.generate_history(3000, end_ms=START_MS)
    engine = EngineFixture(
        fit_model(History.from_clicks(clicks, shop.build_catalog()), ModelSettings())
    )
    recent = to_clicks(clicks) + make_sessions("fan", 40, ["p0", "scoop"])
    engine.set_trends(fit_trends(build_history(recent), START_MS))

    assert "scoop" in get_item_ids(engine.recommend(viewed=["p0"]))[:3]


@functools.cache
def train_shop_model():
    shop = Shop(600)
    clicks = shop.generate_history(6000, end_ms=START_MS - TREND_WINDOW_MS)
    return fit_model(History.from_clicks(clicks), ModelSettings())


def create_engine_with_trends(session_count, extra_clicks):
    traffic = Shop(600).generate_history(session_count, START_MS, TREND_WINDOW_MS, seed=1)
    engine = EngineFixture(train_shop_model())
    engine.set_trends(fit_trends(build_history(to_clicks(traffic) + extra_clicks), START_MS))
    return engine


def get_item_id(popularity_rank):
    return train_shop_model().items.item_ids[popularity_rank]


@pytest.mark.parametrize("popularity_rank", [0, 200])
def test_trending_transition_between_known_items_ranks_first(popularity_rank):
    source = get_item_id(popularity_rank)
    target = get_item_id(450)
    engine = create_engine_with_trends(100, make_sessions("fan", 500, [source, target]))

    assert get_item_ids(engine.recommend(viewed=[source]))[0] == target


def test_three_forged_sessions_do_not_outweigh_real_traffic():
    best_seller = get_item_id(0)
    engine = create_engine_with_trends(
        700, make_sessions("forged", 3, [best_seller, "spam"], minutes_ago=1)
    )

    for viewed in [], [best_seller]:
        assert "spam" not in get_item_ids(engine.recommend(viewed=viewed, top=10))


def test_required_evidence_for_a_transition_grows_with_traffic():
    clicks = make_sessions("fan", 6, ["rare", "scoop"], minutes_ago=1)

    def get_weight(session_count):
        traffic = Shop(600).generate_history(session_count, START_MS, TREND_WINDOW_MS)
        trends = fit_trends(build_history(to_clicks(traffic) + clicks), START_MS)
        lists = read_trends(trends)[0]
        return DECODED[lists.weights[lists.ptr[trends.items.item_ids.index("rare")]]]

    assert get_weight(100) > 10 * get_weight(3000)


def test_trending_pair_is_absent_from_unrelated_lists():
    engine = EngineFixture(train_model())
    clicks = BACKGROUND_CLICKS + make_sessions("fan", 500, ["sale-a", "sale-b"])
    engine.set_trends(fit_trends(build_history(clicks), START_MS))

    assert "sale-b" in get_item_ids(engine.recommend())
    for item_id in KNOWN_ITEMS:
        assert "sale-b" not in get_item_ids(engine.recommend(viewed=[item_id]))


def test_an_item_reached_from_many_items_trends_across_the_shop():
    clicks = [
        click for n in range(200) for click in make_session(f"fan{n}", [f"page-{n}", "scoop"])
    ]
    engine = EngineFixture(train_model())
    engine.set_trends(fit_trends(build_history(BACKGROUND_CLICKS + clicks), START_MS))

    assert "scoop" in get_item_ids(engine.recommend(viewed=["old-7"]))


def test_trends_without_a_shop_wide_list_are_applied():
    trends = fit_trends(
        build_history(BACKGROUND_CLICKS + make_sessions("fan", 20, ["old-0", "scoop"])), START_MS
    )
    arrays = {name: array for name, array in trends.arrays.items() if "shop_wide" not in name}
    engine = EngineFixture(train_model())
    engine.set_trends(dataclasses.replace(trends, arrays=arrays))

    assert get_item_ids(engine.recommend(viewed=["old-0"]))[0] == "scoop"


CRAWLERS = {
    "one long session": make_session("bot", ["old-0", "spam"] * 2000),
    "a session every 40 minutes": [
        click for n in range(4) for click in make_session("bot", ["old-0", "spam"], 40 * n)
    ],
    "no cookies": make_sessions("bot", 500, ["spam"]),
    "no cookies, reloading": make_sessions("bot", 500, ["spam"] * 3),
}


@pytest.mark.parametrize("crawler", CRAWLERS)
def test_one_crawler_cannot_make_an_item_trend(crawler):
    assert "spam" not in compute_trending_ids(CRAWLERS[crawler])


def test_a_crawler_adds_one_vote_to_an_item_that_few_visit():
    clicks = make_sessions("few", 3, ["old-1", "spam"]) + make_sessions(
        "many", 5, ["old-2", "scoop"]
    )
    ranked = compute_trending_ids(clicks + CRAWLERS["one long session"])

    assert ranked.index("scoop") < ranked.index("spam")


def test_visitor_weight_decays_to_zero_outside_the_window():
    ranked = compute_trending_ids(
        make_sessions("a", 10, ["old-0", "now"])
        + make_sessions("b", 30, ["old-0", "earlier"], 60)
        + make_sessions("c", 300, ["old-0", "stale"], TREND_WINDOW_MS // MINUTE_MS + 5)
    )

    assert ranked.index("now") < ranked.index("earlier")
    assert "stale" not in ranked


def test_future_timestamp_does_not_age_other_events():
    clicks = make_sessions("fan", 1000, ["old-0", "scoop"]) + make_session(
        "fast", ["old-1"], -24 * 60
    )

    assert "scoop" in compute_trending_ids(clicks)


def test_trends_ignore_events_after_now_ms():
    history = build_history(BACKGROUND_CLICKS + make_sessions("fan", 20, ["old-0", "scoop"], 5))

    assert "scoop" not in compute_trends(history, START_MS - 6 * MINUTE_MS)[0].items.item_ids
    assert "scoop" in compute_trends(history, START_MS - 4 * MINUTE_MS)[0].items.item_ids


@pytest.mark.parametrize("clicks", [[], make_session("lone", ["old-0", "old-1"])])
def test_trends_without_enough_traffic_change_no_list(clicks):
    engine = EngineFixture(train_model())
    before = engine.recommend(viewed=["old-0"])
    engine.set_trends(fit_trends(build_history(clicks), START_MS))

    assert engine.recommend(viewed=["old-0"]) == before
