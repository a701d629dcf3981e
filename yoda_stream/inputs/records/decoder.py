"""Decoding of messages into records: JSON, or the formats of a `Decoder`."""

import codecs
import functools
import re
from collections.abc import Callable
from typing import Any

import msgspec

from yoda_stream.inputs.records.outcomes import RecordError
from yoda_stream.limits import MAX_MESSAGE_BYTES, MAX_NESTING

Record = dict[str, Any]
Decoder = Callable[[bytes], Any]
"""Decodes one message key or value, or raises `RecordError`."""

_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1f]")
_FRAME_BYTES = 5
_FRAMED_JSON = re.compile(rb'\x00.{4}\{\s*"', re.DOTALL)
"""JSON after Schema Registry's prefix, which is a zero byte and a schema id."""
_BINARY_PROBE_BYTES = 64
_EXCERPT_BYTES = 80
_TOO_DEEP_REASON = f"the JSON is nested more than {MAX_NESTING} levels deep"
_BINARY_REASON = (
    "the record is binary: Avro and Protobuf are read only from your own topics, "
    "in Confluent's framing, with inputs.schema_registry.url"
)
_decode_any = msgspec.json.Decoder().decode


def check_size(data: bytes) -> None:
    """Raise `RecordError` if `data` is longer than `MAX_MESSAGE_BYTES`."""
    if len(data) > MAX_MESSAGE_BYTES:
        raise RecordError(f"the record is over {MAX_MESSAGE_BYTES:,} bytes")


def decode_json(data: bytes) -> Any:
    """Decode `data` as any JSON value within the size and depth limits, or raise `RecordError`."""
    check_size(data)
    try:
        value = _decode_any(data.removeprefix(codecs.BOM_UTF8))
    except RecursionError:
        raise RecordError(_TOO_DEEP_REASON) from None
    except ValueError:
        if _FRAMED_JSON.match(data):
            return decode_json(data[_FRAME_BYTES:])
        if _CONTROL_BYTE.search(data, 0, _BINARY_PROBE_BYTES):
            raise RecordError(_BINARY_REASON) from None
        raise RecordError("the record is not valid JSON in UTF-8", data[:_EXCERPT_BYTES]) from None
    if data.count(b"{") + data.count(b"[") > MAX_NESTING and _is_too_deep(value):
        raise RecordError(_TOO_DEEP_REASON)
    return value


def decode_json_object(data: bytes) -> Record:
    """Decode `data` as one JSON object."""
    record = decode_json(data)
    return record if type(record) is dict else require_record(record)


def require_record(record: Any) -> Record:
    """Return the decoded message value `record`, or raise `RecordError` if it is no object."""
    if type(record) is not dict:
        actual = "an array" if type(record) is list else "a single value"
        raise RecordError(f"one record must be one JSON object, not {actual}")
    return record


def decode_embedded_json(value: Any) -> Any:
    """Return the object or array that the string `value` holds as JSON, or else `value`."""
    if type(value) is str and value.startswith(("{", "[")):
        return _decode_text(value)
    return value


@functools.lru_cache(maxsize=8)
def _decode_text(text: str) -> Any:
    """Cached, because several fields of a record may read one string. Do not modify the result."""
    try:
        return decode_json(text.encode())
    except RecordError:
        return text


def _is_too_deep(value: Any) -> bool:
    containers = [value]
    for _ in range(MAX_NESTING):
        containers = [
            child
            for parent in containers
            if type(parent) in (dict, list)
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) in (dict, list)
        ]
        if not containers:
            return False
    return True
