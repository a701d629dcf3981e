"""The rules of Google's and Meta's product feeds that a mapping cannot express."""

import re
from datetime import UTC, datetime

from yoda_stream.domain.types import Item
from yoda_stream.inputs.records.decoder import Record
from yoda_stream.inputs.records.values import normalize_name

FORMATS = ("google-merchant", "meta")
_TYPE_SEPARATOR = re.compile(r",(?!\s)")
_FIRST_TAG_COLUMN = "product_tags[0]"
"""Meta's template has a column for each element of a list."""
_INDEXED_COLUMN = re.compile(r"(\w+)\[\d+\]")
_WITHDRAWN_VALUES = {"status": {"archived"}, "visibility": {"staging", "hidden"}}
"""`visibility` is the former name of Meta's `status`."""


def collect_values(row: Record) -> Record:
    """Return `row` with a list for each field that has several values."""
    return _split_types(_merge_indexed_columns(row) if _FIRST_TAG_COLUMN in row else row)


def _merge_indexed_columns(row: Record) -> Record:
    merged: Record = {}
    for name, value in row.items():
        match = _INDEXED_COLUMN.fullmatch(name)
        if match and match[1] not in row:
            merged.setdefault(match[1], []).append(value)
        else:
            merged[name] = value
    return merged


def _split_types(row: Record) -> Record:
    """Return `row` with a list as its `product_type`, if that cell has several.

    Commas separate them, but also occur in names such as `Food, Beverages & Tobacco`.
    """
    cell = row.get("product_type")
    if type(cell) is not str or "," not in cell:
        return row
    parts = cell.split(",")
    if not all(">" in part for part in parts):
        parts = _TYPE_SEPARATOR.split(cell)
    return row | {"product_type": list(map(str.strip, parts))} if len(parts) > 1 else row


def is_withdrawn(item: Item) -> bool:
    """Return whether a Meta feed hides `item`, whatever its stock."""
    return any(
        normalize_name(str(item.attributes.get(name))) in values
        for name, values in _WITHDRAWN_VALUES.items()
    )


def is_expired(item: Item) -> bool:
    """Return whether `item` has an `expiration_date`, in ISO 8601, that has passed."""
    if (text := item.attributes.get("expiration_date")) is None:
        return False
    try:
        expiry = datetime.fromisoformat(str(text))
    except ValueError:
        return False
    return expiry.replace(tzinfo=expiry.tzinfo or UTC) < datetime.now(UTC)
