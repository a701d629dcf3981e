"""Clicks as a polars frame, and back."""

import itertools
import operator
from collections.abc import Sequence

import msgspec
import polars as pl

from yoda_stream.domain.click_fields import CLICK_FIELDS, FieldKind
from yoda_stream.domain.types import CLICK_TYPES, Click

_DTYPES: dict[FieldKind, pl.DataType] = {
    "id": pl.String(),
    "timestamp": pl.Int64(),
    "event_type": pl.Enum(CLICK_TYPES),
    "duration": pl.Int64(),
    "flag": pl.Boolean(),
    "amount": pl.Float64(),
}
CLICK_SCHEMA = pl.Schema({field.name: _DTYPES[field.kind] for field in CLICK_FIELDS})
IS_IMPRESSION = pl.col("type") == "impression"
VISITOR_ID = pl.coalesce("visitor_id", "session_id")
"""A click's visitor id, with its default applied."""
_DEFAULTS = {
    field.name: field.default for field in msgspec.structs.fields(Click) if not field.required
}


def complete_columns(frame: pl.DataFrame) -> pl.DataFrame:
    """Return `frame` with exactly `CLICK_SCHEMA`; a missing column gets the default of `Click`."""
    return frame.select(
        pl.col(name).cast(dtype) if name in frame else pl.lit(_DEFAULTS[name], dtype).alias(name)
        for name, dtype in CLICK_SCHEMA.items()
    )


def to_clicks(frame: pl.DataFrame) -> list[Click]:
    """Return a `Click` for each row of `frame`, which has the columns of `CLICK_SCHEMA`."""
    columns = [
        itertools.repeat(None, len(column))
        if column.null_count() == len(column)
        else column.to_list()
        for column in map(frame.get_column, CLICK_SCHEMA)
    ]
    return list(map(Click, *columns, strict=True))


def from_clicks(clicks: Sequence[Click]) -> pl.DataFrame:
    """Return `clicks` as a frame with `CLICK_SCHEMA`."""
    columns = {name: list(map(operator.attrgetter(name), clicks)) for name in CLICK_SCHEMA}
    return pl.DataFrame(columns, schema=CLICK_SCHEMA)


def is_session_start(key_column: str, idle_ms: int | None) -> pl.Expr:
    """Return an expression that is true for the first click of each session.

    The frame must be grouped by `key_column`, and ordered by `ts` within a group. A session starts
    at a new key, and after a gap longer than `idle_ms` unless that is `None`.
    """
    key = pl.col(key_column)
    is_start = key != key.shift()
    if idle_ms is not None:
        is_start |= pl.col("ts").diff() > idle_ms
    return is_start.fill_null(True)
