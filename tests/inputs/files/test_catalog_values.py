"""Placeholders, availability words, cells with several values and stray quotes in catalogs."""

import csv
import io

import pytest
from hypothesis import given, settings, strategies

from yoda_stream.domain.types import Item
from yoda_stream.engine.catalog.rule_checks import validate_rules
from yoda_stream.errors import InputError
from yoda_stream.inputs.files.discovery import InputFile
from yoda_stream.inputs.files.load import read_catalog, read_catalog_files
from yoda_stream.inputs.records.catalog import CatalogReader, encode_item
from yoda_stream.inputs.report import InputReport
from yoda_stream.settings import Settings
from yoda_stream.settings.inputs import InputSettings


def test_placeholders_are_missing_only_in_optional_fields(save):
    text = "item_id,group_id,country,stock,weight,price\n0,0,NA,0,NA,NA\n1,NA,DE,3,2,5\n"
    assert read_catalog(save(text)).items == [
        Item("0", attributes={"country": "NA", "stock": 0}),
        Item("1", attributes={"country": "DE", "stock": 3, "weight": 2, "price": 5}),
    ]


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("item_id,group_id\n" + "".join(f"{n},simple\n" for n in range(12)), "'simple' makes 12"),
        ("item_id\n1.2E+17\n", "converted to a float"),
        ("item_id,group_id\nA,7.0\n", "converted to a float"),
        ("item_id\nundefined\n", "placeholder"),
        ("item_id,available,status\nA,1,draft\n", "though its status is 'draft'"),
    ],
)
def test_suspicious_catalog_gets_warning(text, warning, save):
    [actual] = read_catalog(save(text)).report.warnings
    assert warning in actual


def test_availability_words_include_schema_org_and_settings(save):
    words = [
        "https://schema.org/PreSale",
        "onbackorder",
        "http://schema.org/SoldOut",
        "Auf Lager",
        2,
    ]
    path = save([{"item_id": index, "available": word} for index, word in enumerate(words)])
    [reason] = read_catalog(path).report.rejected
    assert "inputs.catalog.availability_words" in reason
    custom = InputSettings(catalog={"availability_words": {"auf lager": True, "2": False}})
    flags = [item.available for item in read_catalog(path, custom).items]
    assert flags == [True, True, False, True, False]


@pytest.mark.parametrize(
    ("name", "cell", "separators", "expected"),
    [
        ("tags", "knives, steel", {}, ["knives", "steel"]),
        ("tags", '{knives,"cast iron"}', {}, ["knives", "cast iron"]),
        ("tags", "a, b", {"tags": ""}, ["a, b"]),
        ("colour", "red; blue", {}, ["red", "blue"]),
        ("genre", "Action|Drama", {}, ["Action", "Drama"]),
        ("size", '["S", 42]', {}, ["S", "42"]),
        ("size", "['S', 'M']", {}, ["S", "M"]),
        ("size", "S/M", {"size": "/"}, ["S", "M"]),
        ("brand", "Smith, Jones & Co", {}, "Smith, Jones & Co"),
        ("title", "Mug | Blue", {}, "Mug | Blue"),
    ],
)
def test_cell_with_several_values_becomes_list(name, cell, separators, expected):
    reader = CatalogReader(InputSettings(catalog={"separators": separators}))
    item = reader.read_row({"item_id": "A", name: cell}, ".")
    assert item.attributes == {name: expected}
    assert CatalogReader().read_message(None, encode_item(item)) == ("A", item)


def test_block_rule_on_part_of_cell_gets_warning():
    items = [
        Item("A", attributes={"finish": "steel"}),
        Item("B", attributes={"finish": "oak, steel"}),
    ]
    [warning] = validate_rules(items, Settings(rules={"block": {"finish": ["steel"]}}))
    assert "inputs.catalog.separators" in warning


def test_mapping_reads_json_in_string(save):
    path = save('item_id,data\nA,"{""stock"": [0], ""name"": ""Mug""}"\n')
    mapping = {"available": "data.stock[0]", "attributes": {"title": "data.name"}}
    items = read_catalog(path, InputSettings(catalog=mapping)).items
    assert items == [Item("A", False, attributes={"title": "Mug"})]


@pytest.mark.parametrize(("separator", "first_rows"), [("\t", [("A", False)]), (",", [])])
def test_stray_quotes_do_not_join_rows(separator, first_rows, save):
    text = 'item_id,title,available\nA,"Big kettle,0\nB,Cup,1\nC,Plate 12",1\n'
    catalog = read_catalog(save(text.replace(",", separator)))
    rows = [(item.item_id, item.available) for item in catalog.items]
    assert rows == [*first_rows, ("B", True), ("C", True)]


@pytest.mark.parametrize("separator", ["\t", ","])
def test_stray_quotes_in_last_column_do_not_join_rows(separator, save):
    text = 'item_id,available,title\nA,0,"Big kettle\nB,1,Cup\nC,1,Plate 12"\n'
    items = read_catalog(save(text.replace(",", separator))).items
    assert [item.item_id for item in items if item.available] == ["B", "C"]


def test_one_bad_cell_leaves_other_numbers_numeric(save):
    cells = ["#DIV/0!", "1.1E+01", *map(str, range(8))]
    text = "item_id,weight\n" + "".join(f"i{index},{cell}\n" for index, cell in enumerate(cells))
    weights = [item.attributes["weight"] for item in read_catalog(save(text)).items]
    assert weights == ["#DIV/0!", 11, *range(8)]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    strategies.lists(strategies.sampled_from(["word", ", ", "\n", '"', " "]), max_size=12),
    strategies.sampled_from(",;\t"),
)
def test_quoted_prose_stays_one_cell(parts, separator):
    title = f"a{''.join(parts)}z"
    rows = [["item_id", "title", "brand"], ["A", title, "x"], ["B", "Cup", "y"]]
    csv.writer(text := io.StringIO(), delimiter=separator).writerows(rows)
    files = [InputFile("products", text.getvalue().encode())]
    items = read_catalog_files(files, CatalogReader(), InputReport("", "canonical")).items
    assert [item.attributes["title"] for item in items] == [title, "Cup"]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encoding_requires_setting(encoding, save):
    path = save("item_id\ttitle\r\nA\tCafé\r\n".encode(encoding))
    with pytest.raises(InputError, match=r"inputs\.encoding"):
        read_catalog(path)
    for name in ("encoding", "catalog_encoding"):
        [item] = read_catalog(path, InputSettings(**{name: encoding})).items
        assert item.attributes == {"title": "Café"}


def test_catalog_without_header_requires_setting(save):
    path = save("1,Mug\n2,Cup\n")
    with pytest.raises(InputError, match=r"no header.*inputs\.catalog_columns"):
        read_catalog(path)
    assert len(read_catalog(path, InputSettings(catalog_columns=["item_id", "title"])).items) == 2
