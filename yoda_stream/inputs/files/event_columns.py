"""Vectorized parsing of a table of events.

Only regular rows are parsed here. The rest go to `EventReader`, which defines the rules.
"""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import polars as pl

from yoda_stream.domain.click_fields import (
    DROPPABLE_FIELDS,
    ID_FIELD_NAMES,
    OPTIONAL_ID_FIELD_NAMES,
    REQUIRED_FIELD_NAMES,
    ClickField,
)
from yoda_stream.domain.click_frame import CLICK_SCHEMA, IS_IMPRESSION
from yoda_stream.domain.placeholders import PLACEHOLDERS
from yoda_stream.domain.types import MAX_VIEW_MS
from yoda_stream.inputs.files.csv_reader import ROW_NUMBER, select_column
from yoda_stream.inputs.files.time_columns import parse_timestamps
from yoda_stream.inputs.records.events import EventReader
from yoda_stream.inputs.records.field_paths import JOIN_SEPARATOR, MappedField
from yoda_stream.inputs.records.outcomes import RecordError, Skip
from yoda_stream.inputs.records.values import parse_flag, try_parse_flag
from yoda_stream.inputs.report import InputReport
from yoda_stream.limits import MAX_ID_LENGTH

_NATIVE_DTYPES = {
    "ts": pl.Datetime,
    "view_ms": None,
    "consent": pl.Boolean,
    "price": None,
    "quantity": None,
    "user_trusted": pl.Boolean,
}
"""The fields that accept a numeric column as it is, each with the other dtype that it accepts."""
_AMOUNT_FIELDS = [field for field in DROPPABLE_FIELDS if field.kind == "amount"]


def parse_regular_rows(
    table: pl.DataFrame, reader: EventReader, report: InputReport
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the clicks of the regular rows of `table`, with `ROW_NUMBER`, and the unparsed rows.

    `reader` supplies the mapping. Rows of an unmapped event type are counted in `report`.
    """
    expressions = {}
    for name, field in reader.fields.items():
        if (expression := _build_field_expression(field, table.schema)) is None:
            return pl.DataFrame(schema={**CLICK_SCHEMA, ROW_NUMBER: pl.Int64}), table
        expressions[name] = expression
    raw = table.select(ROW_NUMBER, **expressions)
    type_outcomes = _parse_distinct(raw["type"], reader.parse_type)
    consent_by_value = _parse_distinct(
        raw["consent"],
        lambda flag: reader.default_consent if flag is None else parse_flag(flag, "consent"),
    )
    skips = {name: outcome for name, outcome in type_outcomes.items() if isinstance(outcome, Skip)}
    type_by_name = {name: outcome for name, outcome in type_outcomes.items() if name not in skips}
    trust_by_value = _parse_distinct(
        raw["user_trusted"], lambda flag: flag is None or bool(try_parse_flag(flag))
    )
    amounts = {
        field.name: _parse_amounts(raw[field.name], field, reader) for field in _AMOUNT_FIELDS
    }
    clicks = raw.with_columns(
        parse_timestamps(raw["ts"], reader.time_reader).alias("ts"),
        _map_values("type", type_by_name),
        pl.when(pl.col("view_ms").cast(pl.Float64, strict=False) >= 0).then(
            pl.col("view_ms").cast(pl.Int64, strict=False)
        ),
        _map_values("consent", consent_by_value),
        _map_values("user_trusted", trust_by_value),
        *amounts.values(),
        *_drop_placeholders(raw),
    ).select(*CLICK_SCHEMA, ROW_NUMBER)
    is_regular = clicks.select(
        pl.all_horizontal(
            # Defaults are already applied, so a null `ts`, `type` or `consent` is an invalid value.
            pl.col(*REQUIRED_FIELD_NAMES, "ts", "type", "consent").is_not_null(),
            pl.col(*ID_FIELD_NAMES).str.len_bytes().le(MAX_ID_LENGTH).fill_null(True),
            pl.col("view_ms").lt(MAX_VIEW_MS).fill_null(raw["view_ms"].is_null()),
            ~IS_IMPRESSION,
        )
    ).to_series()
    for name, parsed in amounts.items():
        if dropped_count := int((is_regular & parsed.is_null() & raw[name].is_not_null()).sum()):
            reader.dropped_values[name] += dropped_count
    if is_regular.all():
        return clicks, table.clear()
    is_skipped = raw["type"].is_in(list(skips)).fill_null(False) & raw["session_id"].is_not_null()
    for name, count in raw["type"].filter(is_skipped).value_counts().sort("type").iter_rows():
        report.add_outcome("", skips[name], count)
    return clicks.filter(is_regular), table.filter(~is_regular & ~is_skipped)


def _drop_placeholders(raw: pl.DataFrame) -> list[pl.Expr]:
    """Return each optional id column of `raw` that has placeholders, with null for those."""
    has_placeholders = raw.select(pl.col(OPTIONAL_ID_FIELD_NAMES).is_in(list(PLACEHOLDERS)).any())
    return [
        pl.when(~pl.col(name).is_in(list(PLACEHOLDERS))).then(name).alias(name)
        for name in OPTIONAL_ID_FIELD_NAMES
        if has_placeholders[name].item()
    ]


def _build_field_expression(field: MappedField, schema: pl.Schema) -> pl.Expr | None:
    """Vectorize `field.get_value`, or return `None` if the dtypes in `schema` need the reader."""
    alternatives = []
    for paths in field.alternatives:
        if any(path.root != path.text and path.root in schema for path in paths):
            return None
        if all(path.text in schema and schema[path.text] != pl.Null for path in paths):
            alternatives.append([path.text for path in paths])
    column_names = [name for names in alternatives for name in names]
    if field.name in _NATIVE_DTYPES and len(column_names) == 1:
        (name,) = column_names
        if (dtype := schema[name]) != pl.String:
            is_native = dtype.is_numeric() or dtype == _NATIVE_DTYPES[field.name]
            return select_column(name) if is_native else None
    if not all(schema[name] == pl.String or schema[name].is_integer() for name in column_names):
        return None
    joined = [
        pl.concat_str(map(_select_text, names), separator=JOIN_SEPARATOR)
        if len(names) > 1
        else _select_text(names[0])
        for names in alternatives
    ]
    return pl.coalesce(joined) if joined else pl.lit(None, pl.String)


def _select_text(name: str) -> pl.Expr:
    """Select the column `name` as strings, with null for an empty string."""
    text = select_column(name).cast(pl.String)
    return pl.when(text != "").then(text)


def _parse_distinct(values: pl.Series, parse_value: Callable[[Any], Any]) -> dict[Any, Any]:
    """Map each distinct valid element of `values` to its result from `parse_value`."""
    distinct_values = values.drop_nulls().unique().to_list()
    if values.has_nulls():
        distinct_values.append(None)
    results = {}
    for value in distinct_values:
        with contextlib.suppress(RecordError):
            results[value] = parse_value(value)
    return results


def _parse_amounts(values: pl.Series, field: ClickField, reader: EventReader) -> pl.Series:
    """Parse `values` of `field` as `reader` does. Invalid ones become null."""
    amounts = _parse_distinct(values.drop_nulls(), partial(reader.parse_droppable, field))
    if not amounts:
        return pl.repeat(None, len(values), dtype=pl.Float64, eager=True).alias(field.name)
    valid_values = pl.Series(list(amounts), dtype=values.dtype)
    parsed = pl.Series(list(amounts.values()), dtype=pl.Float64)
    return values.replace_strict(valid_values, parsed, default=None)


def _map_values(name: str, result_by_value: dict[Any, Any]) -> pl.Expr:
    """Map the column `name` through `result_by_value`. Other values become null."""
    column = pl.col(name)
    dtype = CLICK_SCHEMA[name]
    non_null = {value: result for value, result in result_by_value.items() if value is not None}
    mapped = pl.lit(None, dtype)
    for result in set(non_null.values()):
        values = [value for value in non_null if non_null[value] == result]
        is_match = column.is_in(values) if len(values) > 1 else column == values[0]
        mapped = pl.when(is_match).then(pl.lit(result, dtype)).otherwise(mapped)
    default = pl.lit(result_by_value.get(None), dtype)
    return pl.when(column.is_null()).then(default).otherwise(mapped).alias(name)
