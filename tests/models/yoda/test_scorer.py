"""Behavior of the default model, tested through the engine."""

import functools

import numpy as np
import pytest

from tests.support.baskets import make_basket_clicks
from tests.support.engine import EngineFixture, get_item_ids, make_item
from yoda_stream.demo.shop import Shop
from yoda_stream.domain.click_frame import to_clicks
from yoda_stream.models.history import History
from yoda_stream.models.registry import fit_model
from yoda_stream.settings.model import ModelSettings
from yoda_stream.settings.yoda import YodaOptions

SHOP = Shop(300)
SHOP_CLICKS = to_clicks(SHOP.generate_history(150, seed=1))
CATEGORIES = "tea", "boots", "lamps", "chess", "soap", "kites"
CATALOG = [
    make_item(f"{category}-{n}", category=category) for category in CATEGORIES for n in range(20)
]


def train_model(clicks, catalog=(), **options):
    return fit_model(History.from_clicks(clicks, catalog), ModelSettings(yoda=options))


def make_category_sessions(session_count=600):
    """Return sessions that each view four items of a single category."""
    rng = np.random.default_rng(0)
    return [
        [f"{CATEGORIES[session % len(CATEGORIES)]}-{n}" for n in rng.permutation(20)[:4]]
        for session in range(session_count)
    ]


@functools.cache
def train_category_model(*unclicked, **options):
    catalog = [*CATALOG, *(make_item(name, category=name.split("-")[0]) for name in unclicked)]
    return train_model(make_basket_clicks(make_category_sessions()), catalog, **options)


def recommend_for_each_item(engine):
    return {row.item_id: get_item_ids(engine.recommend(viewed=[row.item_id])) for row in CATALOG}


def find_recommending_categories(item_id, engine):
    return {
        viewed_id.split("-")[0]
        for viewed_id, ids in recommend_for_each_item(engine).items()
        if item_id in ids
    }


@functools.cache
def replay_shop_clicks(**options):
    model = train_model(SHOP.generate_history(1500), SHOP.build_catalog(), **options)
    return [
        get_item_ids(message)
        for message in EngineFixture(model, SHOP.build_catalog()).send_clicks(SHOP_CLICKS)
    ]


@pytest.mark.parametrize(
    "stage",
    [name for name, field in YodaOptions.model_fields.items() if field.default is True],
)
def test_disabling_a_stage_changes_the_lists(stage):
    # Fixed weights ensure that a difference comes from the stage, not from training noise.
    fixed = {} if stage == "learned_aggregator" else {"learned_aggregator": False}
    enabled = replay_shop_clicks(**fixed)
    disabled = replay_shop_clicks(**fixed, **{stage: False})

    assert np.mean([a != b for a, b in zip(enabled, disabled, strict=True)]) > 0.01


def test_cluster_source_agrees_with_the_explanation():
    engine = EngineFixture(
        train_model(SHOP.generate_history(1500), SHOP.build_catalog()), SHOP.build_catalog(), top=40
    )
    responses = (engine.recommend(viewed=[f"p{n}"], explain=True) for n in range(100))
    reasons = [
        entry["reason"]
        for response in responses
        for entry in response["items"]
        if entry["source"] == "cluster"
    ]

    assert reasons
    for reason in reasons:
        shares = {
            name: sum(part["share"] for part in reason[name]) for name in ("clicks", "clusters")
        }
        assert shares["clusters"] >= shares["clicks"] - 0.05


def test_order_two_cells_change_the_lists():
    assert replay_shop_clicks(learned_aggregator=False, order=2) != replay_shop_clicks(
        learned_aggregator=False
    )


@pytest.mark.parametrize("has_catalog", [False, True])
def test_three_sessions_suffice_to_rank_the_next_item_first(has_catalog):
    sessions = [["tea-0", "tea-1", "tea-2"], ["tea-0", "tea-1"], ["boots-0", "boots-1"]]
    catalog = CATALOG if has_catalog else []
    engine = EngineFixture(train_model(make_basket_clicks(sessions), catalog), catalog)
    after_tea, after_boots = (
        get_item_ids(engine.send_click(name, name)) for name in ("tea-0", "boots-0")
    )

    assert after_tea[0] == "tea-1"
    assert "tea-2" in after_tea[:3]
    assert after_boots[0] == "boots-1"
    assert len(after_tea) == (10 if has_catalog else 4)


@pytest.mark.parametrize("has_catalog", [False, True])
def test_lists_stay_within_the_viewed_category(has_catalog):
    model = (
        train_category_model()
        if has_catalog
        else train_model(make_basket_clicks(make_category_sessions()))
    )

    for viewed_id, ids in recommend_for_each_item(
        EngineFixture(model, CATALOG if has_catalog else ())
    ).items():
        assert {name.split("-")[0] for name in ids} == {viewed_id.split("-")[0]}


@pytest.mark.parametrize("click_count", [200, 5000])
@pytest.mark.parametrize("session_index", [300, 600], ids=["middle", "newest"])
def test_crawler_cannot_promote_an_obscure_item(click_count, session_index):
    pages = np.random.default_rng(0).choice([row.item_id for row in CATALOG], click_count // 2)
    sessions = make_category_sessions()
    sessions.insert(session_index, [name for page in pages.tolist() for name in (page, "obscure")])

    assert not find_recommending_categories(
        "obscure", EngineFixture(train_model(make_basket_clicks(sessions), CATALOG), CATALOG)
    )


def test_added_item_is_recommended_in_its_current_category():
    engine = EngineFixture(train_category_model(), CATALOG)
    engine.upsert_items(make_item("new", category="tea"))
    assert find_recommending_categories("new", engine) == {"tea"}

    engine.upsert_items(make_item("new", category="boots"))
    assert find_recommending_categories("new", engine) == {"boots"}

    engine.update_catalog([("new", None)])
    assert not find_recommending_categories("new", engine)


def test_unclicked_item_is_recommended_in_its_category():
    engine = EngineFixture(
        train_category_model("tea-new"), [*CATALOG, make_item("tea-new", category="tea")]
    )
    item_lists = (engine.recommend(viewed=[f"tea-{n}"])["items"] for n in range(20))

    assert find_recommending_categories("tea-new", engine) == {"tea"}
    assert {
        entry["source"] for entries in item_lists for entry in entries if "new" in entry["item_id"]
    } == {"content"}


@pytest.mark.parametrize("options", [{"flsh": False}, {"content": False}, {"new_item_share": 0}])
def test_options_disable_cold_start_recommendations(options):
    engine = EngineFixture(
        train_category_model(**options), [*CATALOG, make_item("new", category="tea")]
    )

    assert not find_recommending_categories("new", engine)


@pytest.mark.parametrize("category", CATEGORIES[:3])
def test_cold_start_query_item_gets_content_matches(category):
    engine = EngineFixture(train_category_model(), [*CATALOG, make_item("new", category=category)])

    assert {name.split("-")[0] for name in get_item_ids(engine.send_click("s", "new"))} == {
        category
    }


def test_untrained_model_recommends_from_the_catalog():
    engine = EngineFixture(train_model(make_basket_clicks([])), CATALOG)

    assert {name.split("-")[0] for name in get_item_ids(engine.send_click("s", "soap-3"))} == {
        "soap"
    }


@pytest.mark.parametrize("new_item_count", [60, 6000])
def test_bulk_load_respects_the_cold_start_quota(new_item_count):
    new_items = [
        make_item(f"new-{n}", category=CATEGORIES[n % len(CATEGORIES)])
        for n in range(new_item_count)
    ]

    for ids in recommend_for_each_item(
        EngineFixture(train_category_model(), CATALOG + new_items)
    ).values():
        assert sum(name.startswith("new") for name in ids) <= 3
        assert not ids[0].startswith("new")


def test_item_dropped_by_the_event_cap_is_not_cold_start():
    catalog = [
        *CATALOG,
        make_item("tea-dead", category="tea"),
        make_item("tea-new", category="tea"),
    ]
    long_order = ["tea-dead", *(row.item_id for row in CATALOG * 2)]
    model = train_model(make_basket_clicks([long_order, *make_category_sessions()]), catalog)
    engine = EngineFixture(model, catalog)

    assert find_recommending_categories("tea-dead", engine) == set()
    assert find_recommending_categories("tea-new", engine) == {"tea"}
