"""Debezium change events, whole or flattened, with or without Kafka Connect's `schema`."""

import base64
import re
from decimal import Decimal
from typing import Any

from yoda_stream.inputs.formats.extended_json import convert_extended_json
from yoda_stream.inputs.records.decoder import Record, decode_json
from yoda_stream.inputs.records.outcomes import RecordError
from yoda_stream.inputs.records.values import try_parse_flag

DOCUMENT_ID = "_id"
"""MongoDB's primary key."""
_DECIMAL = "org.apache.kafka.connect.data.Decimal"
_VARIABLE_DECIMAL = "io.debezium.data.VariableScaleDecimal"
_MAX_SCALE = 100
_ENVELOPE_FIELDS = frozenset({"before", "after", "source"})
_METADATA_PREFIX = "__"
_BASE64_DECIMAL = re.compile(
    r"(?:[A-Za-z0-9+/]{4}){0,5}(?:[A-Za-z0-9+/]{4}|[A-Za-z0-9+/]{3}=|[A-Za-z0-9+/]{2}==)"
)
_UNAVAILABLE = "__debezium_unavailable_value"
_UNAVAILABLE_FORMS = (
    _UNAVAILABLE,
    _UNAVAILABLE.encode(),
    base64.b64encode(_UNAVAILABLE.encode()).decode(),
    [_UNAVAILABLE],
    list(_UNAVAILABLE.encode()),
    {_UNAVAILABLE: _UNAVAILABLE},
    f'{{"{_UNAVAILABLE}":"{_UNAVAILABLE}"}}',
)
"""The placeholder for an unchanged TOAST value, in text, binary, array and hstore columns."""


def parse_change_event(record: Record | None) -> tuple[Record | None, bool]:
    """Return the row in `record` and whether it was deleted. A deletion may have no row."""
    if record is None or ("schema" in record and record.get("payload", True) is None):
        return None, True
    change = unwrap_payload(record)
    operation = change.get("op")
    if _ENVELOPE_FIELDS.isdisjoint(change) and change.keys() != {"op"}:
        operation = None
    if operation is None and change and "after" not in change:
        return _parse_row(_drop_metadata(change)), is_flattened_deletion(change)
    if operation == "d":
        return _parse_row(change.get("before")), True
    if operation is None:
        raise RecordError("op is missing")
    if operation not in ("r", "c", "u"):
        raise RecordError("op must be r, c, u or d; after a truncate, push a whole feed", operation)
    if (after := _parse_row(change.get("after"))) is None:
        raise RecordError(
            "after must hold the row; for MongoDB, set the connector's capture.mode to "
            "change_streams_update_full"
        )
    return after, False


def is_flattened_deletion(record: Record) -> bool:
    """Return whether `record` is a deletion that the flattening transform rewrote as a row."""
    if "__deleted" in record:
        return bool(try_parse_flag(record["__deleted"]))
    return record.get("__op") == "d"


def parse_key(key: Any) -> Any:
    """Return the decoded message `key` as a row of its primary key columns, or as a bare id."""
    if type(key) is not dict:
        return key
    if "schema" in key and "payload" in key and type(key["payload"]) is not dict:
        return key["payload"]
    key = _drop_metadata(unwrap_payload(key))
    # The MongoDB connector writes the document's id as JSON text.
    if key.keys() == {"id"} and type(key["id"]) is str and key["id"].startswith(("{", '"')):
        return {DOCUMENT_ID: convert_extended_json(decode_json(key["id"].encode()))}
    return _parse_row(key)


def find_unavailable_columns(row: Record) -> list[str]:
    """Return the columns of `row` that hold the placeholder for an unchanged value."""
    return [name for name, value in row.items() if value in _UNAVAILABLE_FORMS]


def try_decode_unscaled(value: Any) -> int | None:
    """Return the unscaled integer if `value` is a decimal in base64, whose schema has the scale."""
    if type(value) is str and _BASE64_DECIMAL.fullmatch(value):
        return int(_decode_decimal(value, 0))
    return None


def _drop_metadata(record: Record) -> Record:
    return {name: value for name, value in record.items() if not name.startswith(_METADATA_PREFIX)}


def _parse_row(row: Any) -> Record | None:
    if type(row) is str:
        row = convert_extended_json(decode_json(row.encode()))
    if type(row) is not dict:
        return None
    try:
        return {
            name: _decode_decimal(value["value"], value["scale"])
            if type(value) is dict and value.keys() == {"scale", "value"}
            else value
            for name, value in row.items()
        }
    except TypeError, ValueError:
        return row


def unwrap_payload(record: Record) -> Record:
    """Return the payload of `record` with its decimals decoded, or `record` if not wrapped."""
    if "schema" not in record or type(record.get("payload")) is not dict:
        return record
    try:
        decoded: Record = _decode_value(record["payload"], record["schema"] or {})
    except AttributeError, KeyError, TypeError, ValueError, ArithmeticError:
        raise RecordError("the payload does not fit its schema") from None
    return decoded


def _decode_value(value: Any, schema: Record) -> Any:
    if schema.get("name") == _DECIMAL and type(value) is str:
        return _decode_decimal(value, schema["parameters"]["scale"])
    if type(value) is not dict:
        return value
    if schema.get("name") == _VARIABLE_DECIMAL:
        return _decode_decimal(value["value"], value["scale"])
    field_schemas = {field["field"]: field for field in schema.get("fields", ())}
    return {
        name: _decode_value(entry, field_schemas.get(name, {})) for name, entry in value.items()
    }


def _decode_decimal(encoded: str, scale: str | int) -> Decimal:
    """The bytes are Java's `BigInteger.toByteArray`: big-endian two's complement."""
    unscaled = int.from_bytes(base64.b64decode(encoded, validate=True), signed=True)
    return scale_decimal(unscaled, int(scale))


def scale_decimal(unscaled: int, scale: int) -> Decimal:
    """Return `unscaled` with its last `scale` digits after the decimal point."""
    if abs(scale) > _MAX_SCALE:
        raise ValueError(f"scale must be from -{_MAX_SCALE} to {_MAX_SCALE}, not {scale}")
    return Decimal(f"{unscaled}e{-scale}")
