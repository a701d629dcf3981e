"""Rules that match no item."""

from hypothesis import given
from hypothesis import strategies as st

from tests.support.engine import EngineFixture, make_item, make_popular_model

RULES = {
    "block_items": ["a", "g"],
    "block": {"brand": ["X"]},
    "boost": {"brand": {"y": 2}},
    "cap": {"brand": 1},
}
ITEM_IDS = st.sampled_from("abc")
ROWS = st.builds(
    lambda item_id, group_id, attributes: make_item(item_id, True, group_id, **attributes),
    ITEM_IDS,
    st.sampled_from([None, "g"]),
    st.dictionaries(st.sampled_from(["brand", "size"]), st.sampled_from(["x", "Y", ["x", "y"]])),
)
CHANGES = st.lists(ROWS.map(lambda row: (row.item_id, row)) | st.tuples(ITEM_IDS, st.none()))


def get_unmatched(monitor, engine):
    monitor.create_scan_task(engine.settings).run_to_completion()
    return set(map(str, monitor.unmatched))


@given(st.lists(CHANGES, max_size=6))
def test_incremental_updates_equal_a_full_scan(batches):
    engine = EngineFixture(rules=RULES, placements={"home": {"rules": {"same": ["size"]}}})
    catalog = {}
    monitor = engine.catalog.create_rule_monitor()
    for changes in batches:
        engine.update_catalog(changes)
        catalog.update(changes)
        rows = list(filter(None, catalog.values()))
        brands = {brand.lower() for row in rows for brand in row.attributes.get("brand", [])}
        matches = {
            "block_items: a": catalog.get("a"),
            "block_items: g": any(row.group_id for row in rows),
            "block: brand = x": "x" in brands,
            "boost: brand = y": "y" in brands,
            "cap: brand": brands,
            "same: size": any("size" in row.attributes for row in rows),
        }
        assert get_unmatched(monitor, engine) == {term for term in matches if not matches[term]}


def test_item_id_of_the_model_matches():
    engine = EngineFixture(make_popular_model(["a"]), rules={"block_items": ["a", "b"]})
    assert get_unmatched(engine.catalog.create_rule_monitor(), engine) == {"block_items: b"}


def test_new_settings_replace_the_monitored_terms():
    engine = EngineFixture(rules={"block_items": ["b"]})
    monitor = engine.catalog.create_rule_monitor()
    assert get_unmatched(monitor, engine) == {"block_items: b"}
    engine.apply_settings(rules={"same": ["size"]})
    assert get_unmatched(monitor, engine) == {"same: size"}


def test_pins_ranges_conditions_and_filters_are_monitored():
    conditional = {
        "when": {"price": {"min": 5, "max": 9}},
        "pin": [{"item_id": "a", "position": 1}],
    }
    engine = EngineFixture(
        rules={"conditional": [conditional], "boost_items": {"g": 2}},
        placements={"home": {"filter": {"size": {"not": "M"}}}},
    )
    monitor = engine.catalog.create_rule_monitor()
    expected = {"when: price from 5 to 9", "pin: a", "boost_items: g", "filter: size = m"}
    assert get_unmatched(monitor, engine) == expected
    engine.upsert_items(make_item("a", group_id="g", price=9.0, size="M"))
    assert not get_unmatched(monitor, engine)
