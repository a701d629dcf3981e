"""Reading of catalog files."""

import polars as pl
import pytest

from yoda_stream.domain.types import Item
from yoda_stream.errors import InputError
from yoda_stream.inputs.files.load import read_catalog
from yoda_stream.settings.inputs import InputSettings


def read_prices(path, **settings):
    return [
        item.attributes["price"] for item in read_catalog(path, InputSettings(**settings)).items
    ]


@pytest.mark.parametrize(
    "price_texts",
    [
        ["1299.50", "1299", "4.2"],
        ["1299,50", "1.299", "4,2"],
        ["1,299.50", "1,299", "4.2E+00"],
        ["1.299,50 €", "1.299,- €", "EUR 4,20"],
        ["$1,299.50", "1 299 kr", "4.20 USD"],
        ["CHF 1'299.50", "1\u00a0299", "\uff14.\uff12"],
    ],
)
def test_localized_prices_are_parsed(price_texts, save):
    rows = "".join(f"{number};{price}\n" for number, price in enumerate(price_texts))
    assert read_prices(save("item_id;price\n" + rows)) == [1299.5, 1299, 4.2]


def test_ambiguous_price_requires_decimal_mark(save):
    path = save("item_id;price\na;1,299\n")
    with pytest.raises(InputError, match=r"set inputs.decimal_mark \(line 2: '1,299'\)"):
        read_prices(path)
    assert read_prices(path, decimal_mark=",") + read_prices(path, decimal_mark=".") == [
        1.299,
        1299,
    ]


def test_invalid_price_rejects_only_available_items(save):
    catalog = read_catalog(save("item_id,price,available\na,about 5,yes\nb,about 5,no\n"))
    assert (catalog.items, catalog.rejected_ids) == ([Item("b", False)], {"a"})


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["TRUE", "Yes", "In Stock", "preorder", "12"], True),
        (["No", "out of stock", "0", "-3"], False),
    ],
)
def test_availability_words_are_parsed(words, expected, save):
    rows = "".join(f"{number},{word}\n" for number, word in enumerate(words))
    items = read_catalog(save("Item ID,Availability\n" + rows)).items
    assert [item.available for item in items] == [expected] * len(words)


def test_attribute_types_are_independent_of_container(save, tmp_path):
    row = {"item_id": 7, "category": 5, "Shoe Size": 42.5, "vegan": True, "ean": 4001, "zip": "01"}
    attributes = {"category": "5", "shoe_size": 42.5, "vegan": True, "ean": "4001", "zip": "01"}
    pl.DataFrame([row]).write_parquet(tmp_path / "parquet")
    for path in (
        save([row], "json"),
        save(pl.DataFrame([row]).write_csv(), "csv"),
        save(pl.DataFrame([row]).write_csv(separator=";", decimal_comma=True), "semicolon-csv"),
        tmp_path / "parquet",
    ):
        assert read_catalog(path).items == [Item("7", attributes=attributes)]


def test_non_data_rows_are_skipped(save):
    text = "Spring range\nitem_id,title,price\na,Mug,1\n\nTotal,,1\nPrices include VAT,,\n"
    assert [item.item_id for item in read_catalog(save(text)).items] == ["a"]


def test_custom_catalog_mapping_is_applied(save):
    mapping = {
        "item_id": "sku",
        "available": "stock.count",
        "group_id": "parent",
        "attributes": {"title": "names.en"},
        "ignore": ["cost"],
    }
    row = {"sku": 1, "stock": {"count": 0}, "parent": 2, "names": {"en": "Mug"}, "cost": 3}
    catalog = read_catalog(
        save([row | {"tags": ["a", 1]}, {"sku": 2}]), InputSettings(catalog=mapping)
    )
    assert catalog.items == [Item("1", False, "2", {"title": "Mug", "tags": ["a", "1"]})]
    assert list(catalog.report.rejected) == ["available (stock.count) is missing"]
