"""Decoding of Avro into the values that the field mapping reads."""

import base64
import io
import json
import uuid
from collections.abc import Mapping
from typing import Any

import fastavro

from yoda_stream.inputs.records.decoder import Decoder
from yoda_stream.inputs.records.values import shorten_float32

_NATIVE_LOGICAL_TYPES = ("decimal", "date", "local-timestamp-millis", "local-timestamp-micros")
"""fastavro converts these. Others stay their base type, so a timestamp is an epoch number."""
_CUSTOM_LOGICAL_TYPE = "yoda"
_CUSTOM_UUID_TYPE = "yoda-uuid"
_CONVERTED_TYPES = ("bytes", "fixed", "float")


def _encode_base64(data: bytes, *_: object) -> str:
    return base64.b64encode(data).decode()


fastavro.read.LOGICAL_READERS.update(
    {
        f"bytes-{_CUSTOM_LOGICAL_TYPE}": _encode_base64,
        f"fixed-{_CUSTOM_LOGICAL_TYPE}": _encode_base64,
        f"float-{_CUSTOM_LOGICAL_TYPE}": lambda value, *_: shorten_float32(value),
        f"fixed-{_CUSTOM_UUID_TYPE}": lambda data, *_: str(uuid.UUID(bytes=data)),
    }
)


def compile_decoder(schema_text: str, references: Mapping[str, str]) -> Decoder:
    """Return a decoder of payloads that were written with `schema_text`.

    `references` has the text of each schema that it imports, dependencies first.
    """
    named_schemas: dict[str, Any] = {}
    for text in references.values():
        fastavro.parse_schema(_rewrite_schema(json.loads(text)), named_schemas)
    # Only a parsed record keeps its named schemas, and the root may be a union or a primitive.
    root_field = {"name": "root", "type": _rewrite_schema(json.loads(schema_text))}
    wrapper = {"type": "record", "name": "_YodaWrapper", "fields": [root_field]}
    schema = fastavro.parse_schema(wrapper, named_schemas)

    def decode_payload(payload: bytes) -> Any:
        stream = io.BytesIO(payload)
        record: Any = fastavro.schemaless_reader(stream, schema)
        if stream.tell() != len(payload):
            raise ValueError("payload has bytes after its last field")
        return record["root"]

    return decode_payload


def _rewrite_schema(schema: Any) -> Any:
    """Return `schema` with our logical types, and without defaults.

    A writer's defaults are never read, and fastavro rejects some that the registry accepts.
    """
    if type(schema) is list:
        return list(map(_rewrite_schema, schema))
    if type(schema) is str:
        return _rewrite_schema({"type": schema}) if schema in _CONVERTED_TYPES else schema
    rewritten = {key: value for key, value in schema.items() if key != "default"}
    if "fields" in schema:
        rewritten["fields"] = [
            {"name": field["name"], "type": _rewrite_schema(field["type"])}
            for field in schema["fields"]
        ]
    for key in schema.keys() & {"items", "values"}:
        rewritten[key] = _rewrite_schema(schema[key])
    logical_type = schema.get("logicalType")
    if logical_type in _NATIVE_LOGICAL_TYPES:
        return rewritten
    rewritten.pop("logicalType", None)
    if schema["type"] in _CONVERTED_TYPES:
        is_uuid = logical_type == "uuid" and schema["type"] == "fixed"
        rewritten["logicalType"] = _CUSTOM_UUID_TYPE if is_uuid else _CUSTOM_LOGICAL_TYPE
    return rewritten
