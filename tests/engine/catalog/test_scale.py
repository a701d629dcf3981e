"""Large variant groups, and the memory of deleted items."""

import pytest

from tests.support.engine import (
    EngineFixture,
    get_item_ids,
    make_item,
    make_popular_model,
)
from yoda_stream.models.popular import PopularScorer

BATCH_SIZE = 250


def get_backfill_entry_count(engine):
    return len(engine.view.rule_sets[0].arrays.backfill_keys)


def rotate_catalog(engine, batch_count):
    """Add and then delete `batch_count` batches of items, each in its own group."""
    for batch in range(batch_count):
        item_ids = [f"seasonal-{batch}-{index}" for index in range(BATCH_SIZE)]
        engine.upsert_items(
            *(make_item(item_id, group_id=item_id, brand="A") for item_id in item_ids)
        )
        engine.update_catalog([(item_id, None) for item_id in item_ids])


@pytest.mark.parametrize(("rules", "expected_count"), [({}, 2), ({"cap": {"brand": 1}}, 4)])
def test_backfill_entries_do_not_grow_with_group_size(rules, expected_count):
    variants = [make_item(f"v{index:04}", group_id="g", brand="A") for index in range(2000)]
    engine = EngineFixture(catalog=[*variants, make_item("single", brand="B")], rules=rules)
    assert get_backfill_entry_count(engine) == expected_count

    for variant in reversed(variants[1:]):
        engine.update_catalog([(variant.item_id, None)])
    assert get_backfill_entry_count(engine) == expected_count
    assert sorted(get_item_ids(engine.recommend())) == ["single", "v0000"]


def test_a_group_stays_listed_when_its_members_move_in_one_large_update():
    variants = [make_item(f"v{index:04}", group_id="old") for index in range(9000)]
    engine = EngineFixture(catalog=variants)
    engine.upsert_items(*(make_item(variant.item_id, group_id="new") for variant in variants[1:]))
    assert sorted(get_item_ids(engine.recommend())) == ["v0000", "v0001"]


def test_deleted_items_are_freed():
    engine = EngineFixture(catalog=[make_item("permanent")])
    rotate_catalog(engine, batch_count=80)
    assert engine.catalog.items.n_codes < 8 * BATCH_SIZE
    assert get_backfill_entry_count(engine) < 32 * BATCH_SIZE
    assert get_item_ids(engine.recommend()) == ["permanent"]


def test_a_freed_item_stays_out_of_lists_until_it_is_published_again():
    engine = EngineFixture(catalog=[make_item("permanent"), make_item("deleted")], exclude="none")
    engine.update_catalog([("deleted", None)])
    rotate_catalog(engine, batch_count=4)
    assert not engine.catalog.items.find_codes(["deleted"]).any()

    engine.swap_model(PopularScorer(make_popular_model(["deleted", "permanent"])))
    assert get_item_ids(engine.send_click("s", "deleted")) == ["permanent"]
    engine.upsert_items(make_item("deleted"))
    assert get_item_ids(engine.recommend()) == ["deleted", "permanent"]


def test_deleted_item_in_a_live_session_keeps_its_id():
    engine = EngineFixture(catalog=[make_item("deleted")])
    engine.send_click("s", "deleted")
    engine.update_catalog([("deleted", None)])
    rotate_catalog(engine, batch_count=4)
    assert engine.get_clicked_items("s") == ["deleted"]
