"""Fetching of schemas and their references from a registry."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import httpx2
from confluent_kafka.schema_registry import Schema, SchemaRegistryClient
from confluent_kafka.schema_registry.error import SchemaRegistryError

from yoda_stream.inputs.records.framing import SchemaKey
from yoda_stream.inputs.records.outcomes import RegistryError
from yoda_stream.settings.inputs import SchemaRegistrySettings

_TIMEOUT_S = 5
_SCHEMA_NOT_FOUND = 40403
"""The registry's own code. A bare HTTP 404 may come from a proxy or from a wrong path."""
_LOGIN_STATUSES = (httpx2.codes.UNAUTHORIZED, httpx2.codes.FORBIDDEN)
_BASE64 = re.compile(r"[A-Za-z0-9+/=\s]*")


class WriterSchema(NamedTuple):
    """A schema of `type` AVRO, PROTOBUF or JSON."""

    type: str
    text: str
    references: dict[str, str]
    """The text of each schema that it imports, by name, dependencies first."""


def fetch_schemas(
    settings: SchemaRegistrySettings, keys: Iterable[SchemaKey]
) -> dict[SchemaKey, WriterSchema]:
    """Return the schemas of those `keys` that the registry of `settings` has.

    Raises `RegistryError` if it gives no definite answer. The message omits the response's body,
    in which a proxy may repeat the credentials.
    """
    try:
        with SchemaRegistryClient(_build_config(settings)) as client:
            return {key: schema for key in keys if (schema := _fetch_schema(client, key))}
    except SchemaRegistryError as error:
        cause = f"it answers with HTTP status {error.http_status_code}"
        if error.http_status_code in _LOGIN_STATUSES:
            cause += "; check inputs.schema_registry.username and its password"
    except (httpx2.HTTPError, httpx2.InvalidURL, OSError) as error:
        cause = f"{type(error).__name__}: {error}".removesuffix(": ")
    except _TextSchemaError:
        cause = "it does not serve Protobuf schemas with format=serialized"
    except AttributeError, TypeError, ValueError:
        cause = "its answer is not a schema; check inputs.schema_registry.url"
    raise RegistryError(f"cannot fetch a schema from the registry at {settings.url}: {cause}")


class _TextSchemaError(Exception):
    """The registry returned `.proto` source where a file descriptor was requested."""


def _build_config(settings: SchemaRegistrySettings) -> dict[str, Any]:
    files = {
        "ssl.ca.location": settings.ca_file,
        "ssl.certificate.location": settings.cert_file,
        "ssl.key.location": settings.key_file,
    }
    config: dict[str, Any] = {"url": settings.url, "timeout": _TIMEOUT_S, "max.retries": 0}
    config |= {name: str(path) for name, path in files.items() if path}
    if settings.key_file or settings.cert_file:
        config["ssl.key.password"] = ""  # OpenSSL would prompt for that of an encrypted key.
    if settings.password_file:
        password = settings.password_file.read_text("utf-8-sig").rstrip("\r\n")
        config["basic.auth.user.info"] = f"{settings.username}:{password}"
    elif settings.password:
        password = settings.password.get_secret_value()
        config["basic.auth.user.info"] = f"{settings.username}:{password}"
    return config


def _fetch_schema(client: SchemaRegistryClient, key: SchemaKey) -> WriterSchema | None:
    def fetch_root(format: str | None) -> Schema:
        # The caches ignore the format.
        client.clear_caches()  # type: ignore[no-untyped-call]
        if isinstance(key, int):
            return client.get_schema(key, fmt=format)
        return client.get_schema_by_guid(str(key), fmt=format)

    try:
        schema = fetch_root(None)
    except SchemaRegistryError as error:
        if error.error_code == _SCHEMA_NOT_FOUND:
            return None
        raise
    schema_type = schema.schema_type or "AVRO"
    format = "serialized" if schema_type == "PROTOBUF" else None
    if format:
        schema = fetch_root(format)
    references: dict[str, str] = {}
    if schema_type != "JSON":
        _fetch_references(client, schema, format, references)
    return WriterSchema(schema_type, _get_text(schema, format), references)


def _fetch_references(
    client: SchemaRegistryClient, schema: Schema, format: str | None, texts: dict[str, str]
) -> None:
    """Add to `texts` the schemas that `schema` imports, directly or not."""
    for reference in schema.references or ():
        if (name := str(reference.name)) not in texts:
            subject = str(reference.subject)
            version = client.get_version(subject, reference.version or "latest", True, format)
            _fetch_references(client, version.schema, format, texts)
            texts[name] = _get_text(version.schema, format)


def _get_text(schema: Schema, format: str | None) -> str:
    if schema.schema_str is None:
        raise ValueError("the response has no schema")
    if format and not _BASE64.fullmatch(schema.schema_str):
        raise _TextSchemaError
    return schema.schema_str
