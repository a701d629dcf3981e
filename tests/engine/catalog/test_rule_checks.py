"""The warnings of `check` about rules."""

import tomllib

from tests.support.engine import START_MS, make_item
from yoda_stream.domain.click_frame import from_clicks
from yoda_stream.domain.types import Click
from yoda_stream.engine.catalog.rule_checks import find_unblocked_fees, validate_rules
from yoda_stream.settings import Settings

CATALOG = [
    make_item("P1", title="Dotcom postage", price=3.0),
    make_item("stamp", title="Stamp gift wrap"),
]


def build_orders(order_count=100):
    periods = {"SERVICE-9": 1, "P1": 10, "stamp": 3}
    return from_clicks(
        [
            Click(f"s{order}", item_id, START_MS + order, "purchase")
            for order in range(order_count)
            for item_id in [f"item {order}", *(key for key in periods if order % periods[key] == 0)]
        ]
    )


def test_fees_are_named_with_a_rule_that_silences_the_warning():
    (warning,) = find_unblocked_fees(build_orders(), CATALOG, Settings())

    assert "'SERVICE-9' is in 100%, 'P1' ('Dotcom postage') is in 10%;" in warning
    rules = tomllib.loads(warning.partition("[rules]: ")[2])
    assert rules == {"block_items": ["SERVICE-9", "P1"]}
    assert not find_unblocked_fees(build_orders(), CATALOG, Settings(rules=rules))


def test_a_few_orders_give_no_fee_warning():
    assert not find_unblocked_fees(build_orders(5), CATALOG, Settings())


def test_pins_ranges_conditions_and_filters_that_match_nothing_are_named():
    conditional = {"when": {"item_id": "P2", "price": {"max": 3}}, "boost_items": {"P1": 2}}
    rules = {
        "pin": [{"item_id": "gone", "position": 1}],
        "block": {"price": {"min": 4, "max": 9}},
        "conditional": [conditional],
    }
    settings = Settings(rules=rules, placements={"home": {"filter": {"size": "M"}}})

    labels = ["the id 'gone'", "price from 4 to 9", "the id 'P2'", "the attribute 'size'"]
    assert validate_rules(CATALOG, settings) == [
        f"the settings name {label}, which no item has" for label in labels
    ]
