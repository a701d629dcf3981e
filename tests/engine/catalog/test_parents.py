"""An item whose id is a group id is that group's product."""

import pytest

from tests.support.engine import EngineFixture, get_item_ids, make_item, make_popular_model
from yoda_stream.evaluation.cases import ProductEncoder

VARIANTS = [
    make_item("TEE-S", group_id="TEE"),
    make_item("CAP-S", available=False, group_id="CAP"),
    make_item("MUG"),
]
PARENTS = [make_item("TEE"), make_item("CAP")]
CLICKED_IDS = ["TEE", "CAP", "TEE-S", "MUG"]


@pytest.mark.parametrize("catalog", [VARIANTS, PARENTS + VARIANTS, VARIANTS + PARENTS])
@pytest.mark.parametrize("is_trained_with_catalog", [True, False])
def test_parent_stands_for_its_variants(catalog, is_trained_with_catalog):
    engine = EngineFixture(make_popular_model(CLICKED_IDS, catalog * is_trained_with_catalog))
    for item in catalog:
        engine.upsert_items(item)
    assert get_item_ids(engine.send_click("a", "TEE")) == ["MUG"]
    assert get_item_ids(engine.send_click("b", "MUG")) == ["TEE-S"]
    encoder = ProductEncoder(catalog)
    assert encoder["TEE"] == encoder["TEE-S"] != encoder["MUG"]


def test_parent_is_listed_again_without_variants():
    engine = EngineFixture(make_popular_model(CLICKED_IDS), PARENTS + VARIANTS)
    engine.update_catalog([("CAP-S", None)])
    assert get_item_ids(engine.send_click("a", "MUG")) == ["TEE-S", "CAP"]


def test_variant_may_have_its_groups_id():
    catalog = [make_item("TEE", group_id="TEE"), make_item("TEE-S", False, "TEE"), make_item("MUG")]
    engine = EngineFixture(make_popular_model(["TEE", "MUG"]), catalog)
    assert get_item_ids(engine.send_click("a", "MUG")) == ["TEE"]
