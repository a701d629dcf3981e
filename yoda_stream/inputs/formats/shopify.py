"""Shopify's product CSV, where only a product's first row has its shared columns."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from yoda_stream.inputs.records.decoder import Record
from yoda_stream.inputs.records.field_paths import ColumnAliases
from yoda_stream.inputs.records.outcomes import Rejection, Skip
from yoda_stream.inputs.records.values import normalize_name, parse_number_variants, try_parse_flag

_OPTION_COLUMNS = {f"option{number}name": f"option{number}value" for number in (1, 2, 3)}
_LEGACY_NAME_BY_CURRENT = {
    "urlhandle": "handle",
    "publishedononlinestore": "published",
    "sku": "variantsku",
    "price": "variantprice",
    "inventorytracker": "variantinventorytracker",
    "inventoryquantity": "variantinventoryqty",
    "continuesellingwhenoutofstock": "variantinventorypolicy",
}
_RETAINED_COLUMNS = {*_LEGACY_NAME_BY_CURRENT.values(), *_OPTION_COLUMNS.values()}
_VARIANT_COLUMN_PREFIXES = ("variant", "inventory", "sku", "price", "barcode", "cost", "compare")
_VARIANT_ROW_COLUMNS = {"variantsku", "variantprice", "option1value"}
"""A row with none of these only adds an image."""
_SKU_COLUMNS = ("Variant SKU", "SKU")
_PRODUCT_IMAGE_COLUMNS = ("Image Src", "Product image URL")
"""Each row may add an image to the product's gallery, unrelated to that row's variant."""
_ORPHAN = Rejection("the product's first row, which has its title and status, is missing")


class _Variant(NamedTuple):
    line_number: int
    mapped_cells: Record
    """The cells that the mapping reads, by header."""
    cells: Record
    """The cells of `_RETAINED_COLUMNS`, by normalized legacy name."""


def read_shopify_variants(
    rows: Iterable[tuple[int, Record]], aliases: ColumnAliases
) -> Iterator[tuple[int, Record | Skip | Rejection]]:
    """Yield each variant with its product's columns, its options, `available` and `group_id`.

    `rows` and the results are paired with line numbers. `aliases` selects the columns to keep.
    A product's variants without a SKU become one item, whose id is the handle.
    """
    products: dict[Any, Record] = {}
    variants: list[_Variant] = []
    for line_number, row in rows:
        non_null = {name: value for name, value in row.items() if value is not None}
        cells = {_normalize_column(name): value for name, value in non_null.items()}
        product = products.setdefault(cells.get("handle", line_number), {})
        for name, value in itertools.chain(non_null.items(), cells.items()):
            if not _is_variant_column(name):
                product.setdefault(name, value)
        if str(cells.get("imageposition")) == "1":
            product |= {name: non_null[name] for name in _PRODUCT_IMAGE_COLUMNS if name in non_null}
        if "handle" in cells and _VARIANT_ROW_COLUMNS.isdisjoint(cells):
            yield line_number, Skip("image row")
        else:
            mapped = {
                name: value
                for name, value in non_null.items()
                if aliases.is_known(name) and name not in _PRODUCT_IMAGE_COLUMNS
            }
            retained = {name: value for name, value in cells.items() if name in _RETAINED_COLUMNS}
            variants.append(_Variant(line_number, mapped, retained))
    yield from _build_rows(variants, products, aliases)


def _build_rows(
    variants: list[_Variant], products: dict[Any, Record], aliases: ColumnAliases
) -> Iterator[tuple[int, Record | Rejection]]:
    has_titles = any("title" in product for product in products.values())
    rows: dict[Any, tuple[int, Record]] = {}
    for variant in variants:
        handle = variant.cells.get("handle")
        product = products[variant.line_number if handle is None else handle]
        row = _merge_with_product(variant, product, aliases) | {"group_id": handle}
        if has_titles and "title" not in product:
            yield variant.line_number, _ORPHAN
        elif handle is None or "variantsku" in variant.cells:
            rows[variant.line_number] = variant.line_number, row
        elif (key := (handle,)) in rows:
            line_number, first_row = rows[key]
            rows[key] = line_number, _merge_variants(first_row, row, aliases)
        else:
            rows[key] = variant.line_number, row | {"SKU": handle}
    item_counts = Counter(row["group_id"] for _, row in rows.values())
    for line_number, row in rows.values():
        if item_counts[row["group_id"]] == 1:
            row["group_id"] = None
        yield line_number, row


def _merge_variants(first: Record, second: Record, aliases: ColumnAliases) -> Record:
    """Return the first available of two variants, with the option values of all available ones."""
    if first["available"] != second["available"]:
        return first if first["available"] else first | second
    merged = dict(first)
    for name, value in second.items():
        if not aliases.is_exact(name) and value is not None:
            values = first.get(name)
            values = values if type(values) is list else [values]
            merged[name] = values if value in values else [*values, value]
    return merged


def _normalize_column(name: str) -> str:
    normalized = normalize_name(name)
    return _LEGACY_NAME_BY_CURRENT.get(normalized, normalized)


def _is_variant_column(name: str) -> bool:
    has_prefix = normalize_name(name).startswith(_VARIANT_COLUMN_PREFIXES)
    return has_prefix or name.lower().endswith("value")


def _merge_with_product(variant: _Variant, product: Record, aliases: ColumnAliases) -> Record:
    row = {name: product[name] for name in product if aliases.is_exact(name)} | variant.mapped_cells
    cells = product | variant.cells
    for name in _SKU_COLUMNS:
        # A leading apostrophe makes a spreadsheet treat digits as text.
        if str(row.get(name)).startswith("'") and row[name][1:].isdigit():
            row[name] = row[name][1:]
    if type(row.get("Tags")) is str:
        row["Tags"] = [tag.strip() for tag in row["Tags"].split(",")]
    for name_column, value_column in _OPTION_COLUMNS.items():
        if cells.get(name_column, "Title") != "Title":
            row.setdefault(str(cells[name_column]), cells.get(value_column))
    row["available"] = _is_available(cells)
    return row


def _is_available(cells: Record) -> bool:
    if not try_parse_flag(cells.get("published", True)):
        return False
    if str(cells.get("status", "active")).lower() != "active":
        return False
    policy = str(cells.get("variantinventorypolicy"))
    allows_backorder = policy.lower() == "continue" or try_parse_flag(policy)
    if "variantinventorytracker" not in cells or allows_backorder:
        return True
    # A shop with several locations exports no quantity.
    quantities = parse_number_variants(str(cells.get("variantinventoryqty", 1)))
    return max(quantities.values(), default=0) > 0
