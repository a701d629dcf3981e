"""Conversion of WooCommerce's product CSV, where a variation inherits from its parent's row."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from yoda_stream.inputs.records.attributes import compile_separators, split_values
from yoda_stream.inputs.records.catalog import CatalogReader
from yoda_stream.inputs.records.decoder import Record
from yoda_stream.inputs.records.values import normalize_name, try_parse_flag

_COMMA = compile_separators(",")
_ATTRIBUTE_NAME_COLUMN = re.compile(r"attribute(\d+)name")
_ESCAPED_CELL = re.compile(r"'[=+\-@]")
"""The exporter puts an apostrophe before what a spreadsheet would read as a formula."""
_LIST_COLUMNS = ("Categories", "Tags", "Brands")
_OWN_COLUMNS = ("ID", "SKU", "GTIN, UPC, EAN, or ISBN")
"""A variation does not inherit these."""
_ID_PREFIX = "id:"
_PRICED_TYPES = ("simple", "variation")
"""WooCommerce does not sell a product of these types without a price."""
_PRICE_COLUMNS = ("regularprice", "saleprice")


class _Product(NamedTuple):
    line_number: int
    row: Record
    """The mapped cells by header, and the product attributes by name."""
    parent_reference: str | None
    is_published: bool
    is_in_stock: bool
    is_variable: bool
    has_price: bool
    """True also where none is needed, or the file has no price column."""


def read_woocommerce_products(
    rows: Iterable[tuple[int, Record]], reader: CatalogReader
) -> Iterator[tuple[int, Record]]:
    """Yield each product and variation, with its attributes, `available` and `group_id`.

    `rows` and the results are paired with line numbers. `reader` supplies the mapping.
    """
    products = [_parse_product(line_number, row, reader) for line_number, row in rows]
    parent_by_reference: dict[str | None, _Product] = {}
    # A published product takes precedence over a draft copy with the same SKU.
    for product in sorted(products, key=lambda product: product.is_published):
        if product.parent_reference is None:
            for prefix, column in (("", "SKU"), (_ID_PREFIX, "ID")):
                if column in product.row:
                    parent_by_reference[f"{prefix}{product.row[column]}"] = product
    has_variations = any(product.parent_reference for product in products)
    parent_lines = {
        parent.line_number
        for product in products
        if (parent := parent_by_reference.get(product.parent_reference))
    }
    for product in products:
        # A file without any variation row is a partial export, and says nothing about them.
        is_empty = (
            product.is_variable and has_variations and product.line_number not in parent_lines
        )
        is_purchasable = product.is_in_stock and product.has_price and not is_empty
        row = product.row | {"available": product.is_published and is_purchasable}
        if parent := parent_by_reference.get(product.parent_reference):
            inherited = {name: parent.row[name] for name in parent.row if name not in _OWN_COLUMNS}
            row = inherited | row | {"group_id": reader.find_item_id(parent.row)}
            row["available"] &= parent.is_published
        elif product.parent_reference:
            row["group_id"] = product.parent_reference.removeprefix(_ID_PREFIX)
        yield product.line_number, row


def _parse_product(line_number: int, raw_row: Record, reader: CatalogReader) -> _Product:
    non_null = {name: _unescape(value) for name, value in raw_row.items() if value is not None}
    cells = {normalize_name(name): str(value) for name, value in non_null.items()}
    row = {name: value for name, value in non_null.items() if reader.aliases.is_exact(name)}
    for column in _LIST_COLUMNS:
        if column in row:
            row[column] = _parse_values(str(row[column]))
    if "Images" in row:
        row["Images"] = str(row["Images"]).partition(", ")[0]
    if "datesalepricestarts" in cells or "datesalepriceends" in cells:
        row.pop("Sale price", None)  # A scheduled sale may not be in effect.
    for column, name in cells.items():
        match = _ATTRIBUTE_NAME_COLUMN.fullmatch(column)
        if match and (values := cells.get(f"attribute{match[1]}values")):
            row.setdefault(name, _parse_values(values))
    # `Published` is 1, or 0 for private, -1 for a draft and 2 for pending review.
    is_published = bool(try_parse_flag(cells.get("published", True)))
    is_hidden = normalize_name(cells.get("visibilityincatalog", "")) == "hidden"
    is_in_stock = bool(reader.availability.try_parse(cells.get("instock", "1")))
    types = set(split_values(cells.get("type", "").lower(), _COMMA))
    has_price = (
        types.isdisjoint(_PRICED_TYPES)
        or not cells.keys().isdisjoint(_PRICE_COLUMNS)
        or "regularprice" not in map(normalize_name, raw_row)
    )
    return _Product(
        line_number,
        row,
        cells.get("parent"),
        is_published and not is_hidden,
        is_in_stock,
        "variable" in types,
        has_price,
    )


def _unescape(value: Any) -> Any:
    return value[1:] if type(value) is str and _ESCAPED_CELL.match(value) else value


def _parse_values(cell: str) -> str | list[str]:
    values = split_values(cell, _COMMA)
    return values[0] if len(values) == 1 and "," not in values[0] else values
