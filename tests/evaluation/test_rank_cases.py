import polars as pl
from msgspec.structs import replace

from tests.support.stream import get_shop, train_shop_model
from yoda_stream.evaluation.replay import rank_cases
from yoda_stream.settings import Settings


def test_attributes_are_kept_for_new_items_and_for_rules():
    catalog = get_shop().build_catalog()
    catalog += [replace(item, item_id=f"new-{item.item_id}", group_id=None) for item in catalog]
    is_new = pl.int_range(pl.len()) % 3 == 0
    item_id = pl.when(is_new).then("new-" + pl.col("item_id")).otherwise("item_id")
    clicks = get_shop().generate_history(100, seed=1).with_columns(item_id=item_id)
    blocked_category = catalog[0].attributes["category"]

    def compute_ranks(**rules):
        cases = rank_cases(train_shop_model(), clicks, catalog, Settings(rules=rules))
        return cases["rank"].to_list()

    ranks = compute_ranks()
    assert ranks == compute_ranks(block={"category": ["absent"]})
    assert ranks != compute_ranks(block={"category": [blocked_category]})
