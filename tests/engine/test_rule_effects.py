"""Naming the rule that removed or moved each item."""

import pytest

from tests.support.engine import EngineFixture, make_item, make_popular_model

CATALOG = [
    make_item("a", category="Kids", brand="X", price=5.0),
    make_item("b", category="Wine", brand="X", price=15.0),
    make_item("c", category="Kids", brand="Y", price=25.0),
    make_item("d", category="Kids", brand="Z", price=35.0),
    make_item("new", category="Kids"),
]
MODEL = make_popular_model("abcd", CATALOG)


def trace_effects(engine, **request):
    effects = engine.recommend(**request, top=2, traces_rules=True)["rule_effects"]
    return [tuple(effect.values()) for effect in effects]


@pytest.mark.parametrize(
    ("rules", "fields", "expected"),
    [
        ({}, {"on_screen": ["a"]}, []),
        ({"block_items": ["a"]}, {}, [("a", 1, None, ["block_items"])]),
        ({"block": {"price": {"max": 9}}}, {}, [("a", 1, None, ["block: price"])]),
        ({"cap": {"brand": 1}}, {}, [("b", 2, None, ["cap: brand = 1"])]),
        ({"same": ["category"]}, {"on_screen": ["d"]}, [("b", 2, None, ["same: category"])]),
        ({}, {"filter": {"category": "Kids"}}, [("b", 2, None, ["filter: category"])]),
        ({}, {"exclude_items": ["b"]}, [("b", 2, None, ["exclude_items"])]),
        ({"boost_items": {"b": 0.01}}, {}, [("b", 2, None, ["boost_items x 0.01"])]),
        (
            {"conditional": [{"when": {"brand": "Z"}, "block": {"category": ["Wine"]}}]},
            {"on_screen": ["d"]},
            [("b", 2, None, ["conditional rule 1, block: category"])],
        ),
        (
            {"pin": [{"item_id": "new", "position": 1}], "boost": {"brand": {"Z": 100}}},
            {},
            [
                ("new", None, 1, ["pin"]),
                ("d", 4, 2, ["boost: brand x 100"]),
                ("a", 1, None, ["displaced by other items"]),
                ("b", 2, None, ["displaced by other items"]),
            ],
        ),
    ],
)
def test_each_difference_from_the_model_names_its_rule(rules, fields, expected):
    assert trace_effects(EngineFixture(MODEL, CATALOG, rules=rules), **fields) == expected


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ({"cap": {"tags": 1}}, [("b", 2, None, ["cap: tags = 1"])]),
        ({"same": ["tags"]}, [("b", 2, None, ["same: tags"])]),
    ],
)
def test_limits_are_named_for_attributes_with_several_values(rules, expected):
    tags = {"a": ["x", "y"], "b": ["y", "z"], "c": ["w"], "d": ["w", "x"]}
    catalog = [make_item(item_id, tags=values) for item_id, values in tags.items()]
    engine = EngineFixture(MODEL, catalog, rules=rules)

    assert trace_effects(engine, on_screen=["d"]) == expected


def test_stock_and_deletion_are_named():
    engine = EngineFixture(MODEL, CATALOG)
    engine.update_catalog([("a", make_item("a", available=False)), ("b", None)])

    assert trace_effects(engine) == [
        ("a", 1, None, ["out of stock"]),
        ("b", 2, None, ["deleted from the catalogue"]),
    ]
