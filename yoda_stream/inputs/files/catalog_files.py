"""Reading of one catalog file: CSV, JSON, Parquet or XML."""

import contextlib
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from yoda_stream.domain.placeholders import PLACEHOLDERS
from yoda_stream.inputs.files.csv_reader import CsvFile, open_csv
from yoda_stream.inputs.files.discovery import InputFile
from yoda_stream.inputs.formats.google_merchant import read_xml_rows
from yoda_stream.inputs.formats.shopify import read_shopify_variants
from yoda_stream.inputs.formats.woocommerce import read_woocommerce_products
from yoda_stream.inputs.records.attributes import get_attribute_name, is_categorical
from yoda_stream.inputs.records.catalog import CatalogReader, ItemChange, make_publishable
from yoda_stream.inputs.records.change_tracker import ChangeTracker
from yoda_stream.inputs.records.decoder import Record, decode_json_object
from yoda_stream.inputs.records.outcomes import (
    ABSENT_DELETION,
    EMPTY_RECORD,
    RecordError,
    Rejection,
    Skip,
)
from yoda_stream.inputs.records.values import parse_number, parse_number_variants
from yoda_stream.inputs.report import InputReport

_NUMERIC_CELL = re.compile(r"-?(?:0|[1-9][0-9]{0,14})(?:[.,][0-9]+(?:E[+-]0[0-9])?)?")
_POINT_NUMBER = re.compile(r"[0-9]{1,15}\.[0-9]{1,2}")
"""The usual form of a price, whose decimal mark is known without the slower, general parser."""
_MIN_NUMERIC_FRACTION = 0.8
_BOOLEANS = {"true": True, "false": False}
_CONVERTED_FORMATS = ("shopify", "woocommerce")


def read_catalog_file(
    input_file: InputFile, tracker: ChangeTracker, report: InputReport, rejected_ids: set[str]
) -> Iterator[ItemChange]:
    """Yield the changes that `tracker` reads from each row of `input_file`.

    Other outcomes are added to `report`, and the ids of rejected rows to `rejected_ids`.
    """
    reader = tracker.reader
    kind = input_file.kind
    decimal_mark: str | None = reader.decimal_mark or "."
    rows: Iterable[tuple[int, Any]]
    if kind == "json":
        row_label, records = input_file.read_json_records()
        rows = enumerate(records, 1)
    elif kind == "xml":
        row_label = "item"
        xml_rows = read_xml_rows(input_file.data, str(input_file.path))
        rows = enumerate(map(reader.aliases.rename_fields, xml_rows), 1)
    elif kind == "parquet":
        table = input_file.read_parquet()
        table.columns = reader.aliases.resolve_names(table.columns)
        row_label = "row"
        rows = enumerate(table.iter_rows(named=True), 1)
    else:
        row_label = "line"
        csv_file = open_csv(input_file, reader.aliases)
        if not _has_id_column(csv_file.column_names, reader):
            csv_file.reject_table(report, f"{reader.id_field.format_label()} is missing")
            return
        rows, decimal_mark = _read_typed_rows(csv_file, reader, report)
    if reader.format == "shopify" and kind in ("csv", "parquet"):
        rows = read_shopify_variants(rows, reader.aliases)
    elif reader.format == "woocommerce" and kind in ("csv", "parquet"):
        rows = read_woocommerce_products(rows, reader)
    for row_number, row in rows:
        if isinstance(row, Skip | Rejection):
            report.add_outcome(f"{input_file.location_prefix}{row_label} {row_number}", row)
            if isinstance(row, Rejection):
                report.n_unparsable += 1
            continue
        try:
            if type(row) is not bytes:
                item = make_publishable(reader.read_row(row, decimal_mark))
                yield item.item_id, item
            elif row.isspace():
                report.add_outcome("", EMPTY_RECORD)
            else:
                row = decode_json_object(row)
                changes = tracker.read_change(*_split_key_value(row))
                if not changes:
                    report.add_outcome("", ABSENT_DELETION)
                yield from changes
        except RecordError as error:
            location = f"{input_file.location_prefix}{row_label} {row_number}"
            report.add_outcome(location, error.rejection)
            if type(row) is bytes:
                report.n_unparsable += 1
            else:
                with contextlib.suppress(RecordError):
                    item_id, _ = reader.read_change(*_split_key_value(row), id_only=True)
                    rejected_ids.add(item_id)


def _has_id_column(names: list[str], reader: CatalogReader) -> bool:
    if reader.format == "shopify" and {"Handle", "URL handle"}.intersection(names):
        return True
    return any(path.text in names or path.root in names for path in reader.id_field.paths)


def _split_key_value(record: Record) -> tuple[Any, Record | None]:
    """Unwrap `record` if it is a line of a topic dump, `{"key": ..., "value": ...}`."""
    if record.keys() == {"key", "value"} and isinstance(record["value"], dict | None):
        return record["key"], record["value"]
    return None, record


def _read_typed_rows(
    csv_file: CsvFile, reader: CatalogReader, report: InputReport
) -> tuple[Iterator[tuple[int, Record]], str | None]:
    """Return the rows with the types that JSON would have, and the decimal mark of the prices."""
    rows: list[tuple[int, list[Any]]] = list(csv_file.read_rows(report))
    names = csv_file.column_names

    def get_distinct_cells(column_indices: list[int]) -> set[str]:
        return {row[index] for index in column_indices for _, row in rows} - {None}

    price_names = [path.text for path in reader.price_field.paths]
    prices = get_distinct_cells([index for index, name in enumerate(names) if name in price_names])
    decimal_mark = reader.decimal_mark or _infer_decimal_mark(prices, csv_file.separator)
    if reader.format not in _CONVERTED_FORMATS:
        for index, name in enumerate(names):
            if reader.is_mapped(name) or is_categorical(get_attribute_name(name)):
                continue
            cell_counts = Counter(row[index] for _, row in rows if row[index] is not None)
            if value_by_cell := _infer_values(cell_counts, decimal_mark, csv_file.separator):
                for _, row in rows:
                    row[index] = value_by_cell.get(row[index], row[index])
    records = ((number, dict(zip(names, row, strict=True))) for number, row in rows)
    return records, decimal_mark


def _infer_decimal_mark(numbers: set[str], separator: str) -> str | None:
    """Return the decimal mark of the unambiguous `numbers`, or `None` if it is undetermined."""
    point_numbers = set(filter(_POINT_NUMBER.fullmatch, numbers))
    decimal_marks = {
        decimal_mark
        for number in numbers - point_numbers
        if len(variants := parse_number_variants(number)) == 1
        for decimal_mark in variants
    }
    if point_numbers:
        decimal_marks.add(".")
    if len(decimal_marks) == 1:
        return decimal_marks.pop()
    is_ambiguous = decimal_marks or separator == ";" or any("," in number for number in numbers)
    return None if is_ambiguous else "."


def _infer_values(
    cell_counts: Counter[str], decimal_mark: str | None, separator: str
) -> dict[str, float | bool | None]:
    """Map a column's cells, counted in `cell_counts`, to values if they are booleans or numbers.

    Placeholders among such cells map to `None`. A few other cells among numbers stay text.
    """
    cells = cell_counts.keys() - PLACEHOLDERS
    missing_values = dict.fromkeys(cell_counts.keys() & PLACEHOLDERS)
    if cells and all(cell.lower() in _BOOLEANS for cell in cells):
        return {cell: _BOOLEANS[cell.lower()] for cell in cells} | missing_values
    max_text_count = (1 - _MIN_NUMERIC_FRACTION) * sum(cell_counts[cell] for cell in cells)
    text_count = 0
    numbers = set()
    for cell in cells:
        if _NUMERIC_CELL.fullmatch(unicodedata.normalize("NFKC", cell)):
            numbers.add(cell)
            continue
        text_count += cell_counts[cell]
        # Digits that are not a number, such as 007, make it a column of codes.
        if cell.isdigit() or text_count > max_text_count:
            return {}
    decimal_mark = decimal_mark or _infer_decimal_mark(numbers, separator)
    try:
        values = {cell: parse_number(cell, "", decimal_mark) for cell in numbers}
    except RecordError:
        return {}
    return values | missing_values if values else {}
