"""Confluent's framing: a magic byte and a schema's id or GUID, before the encoded value."""

import uuid
from collections.abc import Sequence

SchemaKey = int | uuid.UUID
KEY_HEADER = "__key_schema_id"
VALUE_HEADER = "__value_schema_id"
_ID_PREFIX_BYTES = 5
_GUID_PREFIX_BYTES = 17
_PREFIX_BYTES_BY_MAGIC = {0: _ID_PREFIX_BYTES, 1: _GUID_PREFIX_BYTES}


def get_prefix(message: bytes) -> bytes:
    """Return the start of the non-empty `message` that names its schema, or `b""` if none does."""
    length = _PREFIX_BYTES_BY_MAGIC.get(message[0], 0)
    return message[:length] if len(message) >= length else b""


def parse_prefix(prefix: bytes) -> SchemaKey:
    """Return the schema id or GUID in `prefix`."""
    if len(prefix) == _GUID_PREFIX_BYTES:
        return uuid.UUID(bytes=prefix[1:])
    return int.from_bytes(prefix[1:])


def prepend_header(
    data: bytes | None, headers: Sequence[tuple[str, bytes | None]], header_name: str
) -> bytes | None:
    """Return `data` with its prefix, if the producer moved that to `header_name` in `headers`."""
    if data is None or not headers:
        return data
    return (dict(headers).get(header_name) or b"") + data
