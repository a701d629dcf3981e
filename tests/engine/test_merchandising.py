"""Pins, conditional rules, numeric ranges and boosts by id."""

from datetime import UTC, datetime

import pytest
from pydantic import ValidationError

from tests.support.engine import (
    START_MS,
    EngineFixture,
    get_item_ids,
    make_item,
    make_popular_model,
)
from yoda_stream.domain.types import Click
from yoda_stream.settings import Settings

CATALOG = [
    make_item("a", category="Kids", brand="X", price=5.0),
    make_item("b", category="Wine", brand="X", price=15.0, adult=True),
    make_item("c", category="Kids", brand="X", price=25.0),
    make_item("d", category="Wine", brand="Y", price=35.0, adult=True),
    make_item("e", category="Food", brand="Y", price=45.0),
    make_item("box-s", group_id="box", size="S"),
    make_item("box-xl", group_id="box", size="XL"),
    make_item("sold", available=False),
]
MODEL = make_popular_model("abcde", CATALOG)


def create_engine(placements=None, **rules):
    return EngineFixture(MODEL, CATALOG, rules=rules, top=5, placements=placements or {})


def make_pin(item_id, position, **dates):
    return {"item_id": item_id, "position": position, **dates}


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ({"pin": [make_pin("box-xl", 2)]}, "a box-xl b c d"),
        ({"pin": [make_pin("box", 1)], "block": {"size": ["S"]}}, "box-xl a b c d"),
        ({"pin": [make_pin("a", 3)]}, "b c a d e"),
        ({"pin": [make_pin("e", 1), make_pin("d", 1), make_pin("e", 4)]}, "e d a b c"),
        ({"pin": [make_pin("sold", 1), make_pin("unknown", 2)]}, "a b c d e"),
        ({"pin": [make_pin("d", 1)], "block": {"adult": [True]}}, "a c e box-s"),
        ({"pin": [make_pin("a", 50)], "block_items": ["b", "c", "box"]}, "d e a"),
        ({"pin": [make_pin("c", 1)], "cap": {"brand": 1}}, "c d box-s"),
        ({"block": {"price": {"min": 15, "max": 35}}}, "a e box-s"),
        ({"block": {"price": [25, {"max": 5}, {"min": 45}]}}, "b d box-s"),
        ({"boost": {"price": [{"min": 35, "factor": 100}]}}, "d e a b c"),
        ({"boost_items": {"box-xl": 1000}}, "box-xl a b c d"),
        ({"boost_items": {"box": 1000, "sold": 1000, "a": 0.001}}, "box-s b c d e"),
        ({"boost_items": {"d": 1000}, "block_items": ["d"]}, "a b c e box-s"),
    ],
)
def test_rules_give_the_expected_list_and_its_prefixes(rules, expected):
    engine = create_engine(**rules)
    entries = engine.recommend()["items"]

    assert [entry["item_id"] for entry in entries] == expected.split()
    scores = [entry["score"] for entry in entries]
    assert scores == sorted(scores, reverse=True)
    for top in range(1, 5):
        assert engine.recommend(top=top)["items"] == entries[:top]


def test_promotions_obey_the_request():
    engine = create_engine(pin=[make_pin("e", 1)], boost_items={"box": 1000})

    assert [entry["source"] for entry in engine.recommend(top=2)["items"]] == ["pinned", "boosted"]
    assert get_item_ids(engine.recommend(on_screen=["e", "box-s"])) == list("abcd")
    assert get_item_ids(engine.recommend(exclude_items=["e", "box"])) == list("abcd")
    assert get_item_ids(engine.recommend(filter={"brand": "X"})) == list("abc")
    assert get_item_ids(engine.recommend(filter={"size": "XL"})) == ["box-xl"]
    assert get_item_ids(engine.recommend(placement="recently_viewed", viewed=["a"])) == ["a"]


def test_a_pin_follows_the_catalog():
    engine = create_engine(pin=[make_pin("new", 1)])
    for row, expected in (make_item("new"), "new"), (make_item("new", available=False), "a"):
        engine.upsert_items(row)
        assert get_item_ids(engine.recommend(top=1)) == [expected]


def test_the_pin_of_a_placement_precedes_a_general_pin():
    engine = create_engine({"home": {"rules": {"pin": [make_pin("d", 1)]}}}, pin=[make_pin("e", 1)])

    assert get_item_ids(engine.recommend(placement="home", top=3)) == ["d", "e", "a"]


def test_pin_dates_use_the_time_of_the_click_or_the_request():
    start = datetime.fromtimestamp(START_MS / 1000, UTC)
    end = datetime.fromtimestamp(START_MS / 1000 + 60, UTC)
    engine = create_engine(pin=[make_pin("e", 1, start=start, end=end)])
    times = [START_MS - 1, START_MS, START_MS + 59_999, START_MS + 60_000]

    messages = engine.send_clicks([Click(f"s{ts}", "a", ts) for ts in times])

    assert [get_item_ids(message)[0] for message in messages] == list("beeb")
    assert [get_item_ids(engine.recommend(now_ms=ts))[0] for ts in times] == list("aeea")


def test_conditional_rules_apply_to_each_list_of_a_batch():
    conditional = [
        {"when": {"category": ["Kids"]}, "block": {"adult": [True]}},
        {"when": {"price": {"min": 40}}, "boost": {"brand": {"Y": 100}}, "cap": {"brand": 1}},
        {"when": {"item_id": "b"}, "pin": [make_pin("box-xl", 1)], "same": ["category"]},
    ]
    clicks = [Click(item_id, item_id, START_MS) for item_id in "abde"]
    clicks += [Click("both", "c", START_MS, "cart"), Click("both", "e", START_MS + 1)]
    clicks += [Click("viewer", "c", START_MS), Click("viewer", "d", START_MS + 1)]

    messages = create_engine(conditional=conditional).send_clicks(clicks)

    assert [" ".join(get_item_ids(message)) for message in messages] == [
        "c e box-s",
        "box-xl d",
        "a b c e box-s",
        "d a box-s",
        "a e box-s",
        "a box-s",
        "a e box-s",
        "a b c e box-s",
    ]


def test_the_basket_of_a_request_activates_a_conditional_rule():
    rule = {"when": {"category": "Kids"}, "block_items": ["b"], "boost_items": {"box": 1000}}
    engine = create_engine(conditional=[rule], pin=[make_pin("b", 1)])

    response = engine.recommend(placement="cart", basket=["a", "e"], explain=True)

    assert get_item_ids(response) == ["box-s", "c", "d"]
    assert response["items"][0]["reason"]["boost"] == 1000


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"pin": [make_pin("a", 0)]}, "greater than or equal to 1"),
        ({"pin": [make_pin("a", 1, start="2027-02-01")]}, "timezone"),
        ({"pin": [make_pin("a", 1, start="2027-02-02T00:00Z", end="2027-02-01T00:00Z")]}, "before"),
        ({"block": {"price": {"min": 3, "max": 2}}}, "min 3 is above max 2"),
        ({"conditional": [{"when": {}, "block_items": ["a"]}]}, "at least 1"),
        ({"conditional": [{"when": {"price": {"over": 1}}}]}, "'over'"),
    ],
)
def test_invalid_rules_are_refused(rules, message):
    with pytest.raises(ValidationError, match=message):
        Settings(rules=rules)


def test_rules_survive_serialization():
    rule = {"when": {"price": {"min": 1}}, "pin": [make_pin("a", 1, end="2027-02-01T00:00Z")]}
    boost = {"price": [{"min": 3, "factor": 2}], "size": {"min": 2}}
    rules = Settings(
        rules={"conditional": [rule], "block": {"price": {"max": 2}}, "boost": boost}
    ).rules

    assert rules.model_validate_json(rules.model_dump_json()) == rules
