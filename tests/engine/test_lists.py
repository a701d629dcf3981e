"""Stock, variants, rules and placements."""

import weakref

import pytest

from tests.support.engine import (
    START_MS,
    EngineFixture,
    get_item_ids,
    make_item,
    make_popular_model,
)
from yoda_stream.domain.types import Click
from yoda_stream.errors import InputError, SettingsError
from yoda_stream.models.popular import PopularScorer
from yoda_stream.models.registry import open_scorer
from yoda_stream.models.scorer import Reason
from yoda_stream.settings import load_settings

CATALOG = [
    make_item("SCALE", brand="Grindolux", category="Brewing", price=39.0),
    make_item("MUG-BLU", group_id="mug", brand="Cuppatera", category="Cups", title='Mug "blue"'),
    make_item("MUG-RED", group_id="mug", brand="Cuppatera", category="Cups"),
    make_item("007", brand="Grindolux", category="Grinders", tags=["sale", "hand"]),
    make_item("KETTLE", brand="Pourvex", category="Brewing", adult=True),
    make_item("DRIP", brand="Pourvex", category="Brewing", size=4.0),
    make_item("FILTER", brand="Pourvex", category="Brewing", size="4"),
]
BY_POPULARITY = ["SCALE", "MUG-BLU", "007", "KETTLE", "DRIP", "FILTER"]
MODEL = make_popular_model(BY_POPULARITY, CATALOG)


def create_engine(**settings):
    return EngineFixture(MODEL, CATALOG, **settings)


def test_backfill_excludes_the_item_on_screen():
    assert get_item_ids(create_engine().send_click("s", "SCALE")) == BY_POPULARITY[1:]


@pytest.mark.parametrize("new_row", [make_item("SCALE", available=False), None])
def test_unavailable_or_deleted_item_is_excluded_until_restored(new_row):
    engine = create_engine(exclude="none")
    engine.update_catalog([("SCALE", new_row)])
    assert (
        get_item_ids(engine.send_click("s", "SCALE"))
        == get_item_ids(engine.recommend())
        == BY_POPULARITY[1:]
    )
    engine.upsert_items(CATALOG[0])
    assert get_item_ids(engine.send_click("s", "007")) == BY_POPULARITY


def test_filters_apply_before_truncation_to_top():
    engine = create_engine(top=3, exclude="seen")
    engine.upsert_items(make_item("007", available=False))
    engine.send_click("s", "SCALE")
    assert get_item_ids(engine.send_click("s", "MUG-RED")) == ["KETTLE", "DRIP", "FILTER"]


def test_list_is_full_when_all_candidates_are_excluded():
    item_ids = [f"i{index}" for index in range(130)]
    engine = EngineFixture(make_popular_model(item_ids))
    message = engine.send_clicks(
        [Click("s", name, START_MS, "purchase") for name in item_ids[:115]]
    )[-1]
    assert get_item_ids(message) == item_ids[115:125]


def test_viewed_variant_is_preferred_while_available():
    engine = create_engine(top=2)
    engine.send_click("s", "MUG-RED")
    assert get_item_ids(engine.send_click("s", "007")) == ["SCALE", "MUG-RED"]
    assert get_item_ids(engine.send_click("t", "007")) == ["SCALE", "MUG-BLU"]
    engine.upsert_items(make_item("MUG-BLU", False, "mug"), make_item("MUG-RED", False, "mug"))
    assert get_item_ids(engine.send_click("s", "007")) == ["SCALE", "KETTLE"]
    engine.upsert_items(make_item("MUG-NEW", True, "mug"))
    assert get_item_ids(engine.send_click("s", "007")) == ["SCALE", "MUG-NEW"]


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ({"block_items": ["SCALE", "mug", 7]}, ["007", "KETTLE", "DRIP"]),
        ({"block_items": ["MUG-BLU"]}, ["SCALE", "MUG-RED", "007", "KETTLE", "DRIP"]),
        ({"block": {"tags": ["sale"], "adult": [True], "size": [4]}}, ["SCALE", "MUG-BLU"]),
        ({"block": {"Brand": ["POURVEX "], "TAGS": ["\uff53ale"]}}, ["SCALE", "MUG-BLU"]),
        ({"cap": {"brand": 1}}, ["SCALE", "MUG-BLU", "KETTLE"]),
        ({"same": ["category"]}, ["SCALE", "KETTLE", "DRIP"]),
        ({"same": ["size"]}, ["DRIP"]),
        (
            {"boost": {"brand": {"Pourvex": 100, "Grindolux": 0.01}}},
            ["KETTLE", "DRIP", "MUG-BLU", "SCALE", "007"],
        ),
    ],
)
def test_rules_determine_the_list(rules, expected):
    message = create_engine(rules=rules).send_click("s", "FILTER")
    assert get_item_ids(message) == expected
    scores = [1, *(entry["score"] for entry in message["items"]), 0]
    assert scores == sorted(scores, reverse=True)


def test_catalog_only_excludes_items_without_a_row():
    assert get_item_ids(EngineFixture(MODEL, CATALOG[3:]).recommend()) == BY_POPULARITY
    engine = EngineFixture(MODEL, CATALOG[3:], rules={"catalog_only": True})
    assert get_item_ids(engine.recommend()) == BY_POPULARITY[2:]
    engine.upsert_items(*CATALOG[:3])
    assert get_item_ids(engine.recommend()) == BY_POPULARITY


def test_same_rule_backfills_from_a_rare_category():
    catalog = [make_item(f"i{index}", category=f"c{index % 1000}") for index in range(6000)]
    engine = EngineFixture(catalog=catalog, rules={"same": ["category"]})
    assert set(get_item_ids(engine.send_click("s", "i7"))) == {
        "i1007",
        "i2007",
        "i3007",
        "i4007",
        "i5007",
    }
    engine.upsert_items(make_item("i1007", category="c8"), make_item("i8", category="c7"))
    assert set(get_item_ids(engine.send_click("s", "i7"))) == {
        "i8",
        "i2007",
        "i3007",
        "i4007",
        "i5007",
    }


def test_included_fields_reflect_the_current_row_within_the_size_limit():
    engine = create_engine(top=2, include=["title", "price"])
    scale, mug = engine.send_click("s", "007")["items"]
    assert (scale["price"], "title" in scale, mug["title"]) == (39, False, 'Mug "blue"')
    engine.upsert_items(make_item("SCALE", title="x" * 5000, price=35.0))
    scale = engine.send_click("s", "007")["items"][0]
    assert (scale["price"], "title" in scale) == (35, False)


def test_default_placements_apply_their_exclusions():
    engine = create_engine(placements={"cart": {"top": 3}, "unseen": {"exclude": "seen"}})
    engine.send_click("s", "SCALE", type="cart")
    engine.send_click("s", "007")
    page = {"on_screen": ["DRIP", "FILTER"], "basket": ["MUG-RED"]}
    assert get_item_ids(engine.recommend("s", "product", **page)) == [
        "SCALE",
        "MUG-RED",
        "007",
        "KETTLE",
    ]
    assert get_item_ids(engine.recommend("s", "cart", basket=["MUG-RED"])) == [
        "007",
        "KETTLE",
        "DRIP",
    ]
    assert get_item_ids(engine.recommend("s", "unseen", viewed=["DRIP"])) == [
        "MUG-BLU",
        "KETTLE",
        "FILTER",
    ]


def test_placement_rules_extend_the_global_rules():
    email = {"rules": {"block": {"brand": ["Pourvex"]}}}
    engine = create_engine(rules={"block": {"brand": ["Grindolux"]}}, placements={"email": email})
    assert get_item_ids(engine.recommend(placement="email")) == ["MUG-BLU"]
    assert get_item_ids(engine.recommend()) == ["MUG-BLU", "KETTLE", "DRIP", "FILTER"]


def test_concurrent_rebuilds_both_take_effect():
    engine = create_engine()
    new_model = make_popular_model(BY_POPULARITY[::-1], CATALOG)
    task = engine.catalog.create_model_rebuild(PopularScorer(new_model))
    task.run_step()
    engine.apply_settings(top=2, rules={"block_items": ["DRIP"]})
    task.run_to_completion()
    assert get_item_ids(engine.recommend()) == ["FILTER", "KETTLE"]


def test_request_merges_page_events_without_changing_the_session():
    engine = create_engine()
    engine.scorer.explain_items = lambda query, ids: [
        Reason([(cell["item"], cell["hits"]) for cell in query.cells]) for _ in ids
    ]
    engine.send_click("s", "MUG-RED")
    engine.send_click("s", "007")
    engine.sessions.drain_changes(0)
    for on_screen, hits in [("007", ["MUG-RED", "007"]), ("NEW", ["MUG-RED", "007", "NEW"])]:
        response = engine.recommend("s", on_screen=[on_screen], viewed=["MUG-RED"], explain=True)
        assert (response["trigger"], response["known_session"]) == (on_screen, True)
        assert response["items"][0]["reason"]["clicks"] == [
            {"item_id": i, "share": 1} for i in hits
        ]
    assert not engine.recommend("nobody", on_screen=["007"])["known_session"]
    assert engine.sessions.drain_changes(0) == ([], [])
    assert engine.sessions.session_count == 1
    assert engine.get_counters().lists == 2


@pytest.mark.parametrize(
    "parameters",
    [
        {"placement": "sidebar"},
        {"top": 0},
        {"top": 101},
        {"viewed": ["a"] * 101},
        {"viewed": "007"},
        {"basket": [""]},
        {"session_id": "s" * 257},
    ],
)
def test_invalid_request_is_rejected(parameters):
    with pytest.raises(InputError):
        create_engine().recommend(**parameters)


def test_scorer_receives_catalog_items_absent_from_its_model():
    engine = create_engine()
    known = {}
    scorer = PopularScorer(MODEL)
    scorer.add_items = lambda ids, rows: known.update(zip(ids.tolist(), rows, strict=True))
    scorer.remove_items = lambda ids: [known.pop(product) for product in ids.tolist()]
    engine.upsert_items(make_item("POT-B", group_id="pot"), make_item("MUG-NEW", group_id="mug"))
    engine.swap_model(scorer)
    engine.upsert_items(make_item("POT-A", group_id="pot"), make_item("TAMP"))
    assert sorted(row.item_id for row in known.values()) == ["POT-A", "TAMP"]
    engine.update_catalog([("TAMP", None), ("POT-A", None)])
    assert [row.item_id for row in known.values()] == ["POT-B"]


def test_engine_drops_every_reference_to_a_replaced_model():
    catalog = [make_item(item_id, category="hats") for item_id in "abc"]
    engine = EngineFixture(make_popular_model("abc"), catalog)
    engine.send_click("s1", "a")
    engine.recommend("s1", filter={"category": "hats"}, explain=True)
    previous_model = weakref.ref(engine.model)

    engine.swap_model(open_scorer(make_popular_model("cba")))

    assert previous_model() is None


def test_trends_keep_their_item_ids_across_model_swaps():
    engine = create_engine(top=1, rules={"catalog_only": False})
    engine.set_trends(make_popular_model(["NEW"]))
    assert get_item_ids(engine.recommend()) == ["NEW"]
    engine.send_clicks([Click("crawler", f"page {index}", START_MS) for index in range(3000)])
    engine.swap_model(PopularScorer(make_popular_model(["007"])))
    assert get_item_ids(engine.recommend()) == ["NEW"]
    engine.upsert_items(make_item("NEW", False, "mug"))
    assert get_item_ids(engine.recommend()) == ["MUG-BLU"]


@pytest.mark.parametrize(
    "flags", [{"include": ["score"]}, {"rules__cap": {"brand": 0}}, {"placements__cart__tpo": 3}]
)
def test_invalid_rule_error_names_the_setting(flags):
    with pytest.raises(SettingsError, match=next(iter(flags)).replace("__", ".")):
        load_settings(**flags)


def test_cap_rule_backfills_from_the_least_popular_items():
    common = [make_item(f"common-{n}", brand="Own") for n in range(700)]
    catalog = [
        *common,
        *(make_item(f"rare-{n}", brand="Rare") for n in range(3)),
        make_item("unbranded"),
    ]
    model = make_popular_model(["common-0", "common-1", "common-2"], catalog)
    engine = EngineFixture(model, catalog, rules={"cap": {"brand": 2}})
    item_ids = get_item_ids(engine.send_click("s", "common-0"))
    assert sorted(item_ids) == ["common-1", "common-2", "rare-0", "rare-1", "unbranded"]

    engine.upsert_items(make_item("common-600", brand="Other"), make_item("rare-0", brand="Own"))
    item_ids = get_item_ids(engine.send_click("s", "common-0"))
    assert sorted(item_ids) == [
        "common-1",
        "common-2",
        "common-600",
        "rare-1",
        "rare-2",
        "unbranded",
    ]
