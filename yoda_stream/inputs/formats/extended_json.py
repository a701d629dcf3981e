"""MongoDB's Extended JSON, in which `{"$numberLong": "7"}` is the number 7."""

from collections.abc import Callable
from decimal import Decimal
from typing import Any

from yoda_stream.inputs.records.outcomes import RecordError


def _parse_finite(text: str) -> Decimal | None:
    number = Decimal(text)
    return number if number.is_finite() else None


_PARSER_BY_TYPE: dict[str, Callable[[Any], Any]] = {
    "$oid": str,
    "$uuid": str,
    "$numberInt": int,
    "$numberLong": int,
    "$numberDouble": _parse_finite,
    "$numberDecimal": _parse_finite,
    "$date": lambda value: convert_extended_json(value),
    "$binary": lambda value: value["base64"] if type(value) is dict else value,
}


def convert_extended_json(value: Any) -> Any:
    """Return `value` with each type wrapper replaced by its value, or raise `RecordError`."""
    if type(value) is list:
        return list(map(convert_extended_json, value))
    if type(value) is not dict:
        return value
    type_name = next(iter(value), "")
    if parse_value := _PARSER_BY_TYPE.get(type_name):
        try:
            return parse_value(value[type_name])
        except ArithmeticError, KeyError, TypeError, ValueError:
            raise RecordError(f"{type_name} is not valid Extended JSON", value) from None
    return {name: convert_extended_json(element) for name, element in value.items()}
