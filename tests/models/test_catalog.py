import pickle
import random

import polars as pl
import pytest

from yoda_stream.domain.types import Item
from yoda_stream.models import catalog as catalog_module
from yoda_stream.models.catalog import Catalog, CatalogBuilder
from yoda_stream.models.model import ItemIds
from yoda_stream.models.yoda.item_attributes import hash_categories, read_prices


def generate_item(generator, item_id):
    attributes = {"price": generator.random(), "category": generator.choice("ab"), "tags": ["é"]}
    kept = dict(generator.sample(list(attributes.items()), generator.randrange(4)))
    return Item(item_id, generator.random() < 0.8, generator.choice([None, "group"]), kept)


@pytest.mark.parametrize("id_count", [1, 40, 2000])
def test_catalog_equals_a_dictionary_of_the_changes(monkeypatch, id_count):
    monkeypatch.setattr(catalog_module, "_BLOCK_SIZE", 16)
    monkeypatch.setattr(catalog_module, "_MIN_COMPACTED_COUNT", 64)
    generator = random.Random(id_count)
    ids = [str(generator.randrange(id_count)) for _ in range(1000)]
    changes = [
        (id_, generate_item(generator, id_) if generator.random() < 0.8 else None) for id_ in ids
    ]
    expected = dict(changes)
    builder = CatalogBuilder()
    builder.add_changes(changes)
    catalog = pickle.loads(pickle.dumps(builder.build_catalog()))

    items = list(catalog)
    assert {item.item_id: item for item in items} == {k: v for k, v in expected.items() if v}
    assert catalog.ids.rows() == [(item.item_id, item.group_id) for item in items]
    assert catalog[::-3] == items[::-3]
    assert [catalog[index - 1] for index in range(len(items))[:3]] == (items[-1:] + items)[:3][
        : len(items)
    ]
    rows = catalog.select_rows(pl.Series([*ids, "unknown"])).take_rows(slice(None, None, -7))
    expected_rows = [*map(expected.get, ids), None][::-7]
    assert list(rows) == expected_rows
    assert rows.prices.tolist() == read_prices(expected_rows).tolist()
    assert rows.category_hashes.tolist() == hash_categories(expected_rows).tolist()
    assert len(rows.blocks) <= 4 * len(expected) / 16 + 5


def test_empty_catalog_has_no_item_for_any_row():
    assert list(Catalog.from_items([]).select_rows(pl.Series(["a"]))) == [None]


def test_item_ids_behave_as_a_list():
    expected = [f"item {number}" for number in range(20_000)]
    ids = ItemIds(expected)
    assert ids == expected
    assert (ids[-1], ids[3:5], ids.index("item 9")) == (expected[-1], expected[3:5], 9)
    with pytest.raises(IndexError):
        ids[len(expected)]
