"""Decoding of framed messages, each with the schema that it was written with."""

import time
from collections.abc import Collection, Container, Iterable
from typing import Any

from yoda_stream.errors import SettingsError
from yoda_stream.inputs.formats.presets import EVENT_PRESETS, resolve_mapping
from yoda_stream.inputs.records.decoder import Decoder, check_size, decode_json
from yoda_stream.inputs.records.framing import get_prefix, parse_prefix
from yoda_stream.inputs.records.outcomes import RecordError
from yoda_stream.inputs.records.values import normalize_name
from yoda_stream.settings.inputs import InputSettings, SchemaRegistrySettings

try:
    from yoda_stream.inputs.schema_registry import avro, client, protobuf
except ImportError:
    raise SettingsError(
        'setting "inputs.schema_registry.url" needs the extra `registry`;'
        " run: pip install 'yoda-stream[registry]'"
    ) from None

_REPLICATION_DELAY_S = 1
"""How long a registry's follower may lack a schema that its leader has just registered."""


class SchemaDecoder:
    """Decodes framed messages, once `load_schemas` has fetched their schemas as `settings` says.

    `zero_fields` is that of `protobuf.compile_decoder`.
    """

    def __init__(
        self, settings: SchemaRegistrySettings, zero_fields: Container[str] | None = None
    ) -> None:
        self._settings = settings
        self._zero_fields = zero_fields
        self._decoders: dict[bytes, Decoder] = {}
        """By prefix."""
        self._unknown_prefixes: set[bytes] = set()
        """Those that the registry lacked in the latest fetch."""

    def find_missing_prefixes(self, messages: Iterable[bytes | None]) -> set[bytes]:
        """Return the prefixes of those `messages` whose schemas are not loaded."""
        prefixes = {get_prefix(message) for message in messages if message}
        return {prefix for prefix in prefixes if prefix and prefix not in self._decoders}

    def load_schemas(self, prefixes: Collection[bytes]) -> None:
        """Fetch the schemas that `prefixes` name, or raise `RegistryError`. This blocks."""
        unknown_prefixes = self._fetch_decoders(prefixes)
        if new_prefixes := unknown_prefixes - self._unknown_prefixes:
            time.sleep(_REPLICATION_DELAY_S)
            self._fetch_decoders(new_prefixes)
        self._unknown_prefixes = unknown_prefixes

    def decode_message(self, message: bytes) -> Any:
        """Return the value in the framed `message`, or raise `RecordError`."""
        check_size(message)
        prefix = get_prefix(message)
        decode_payload = self._decoders.get(prefix)
        if decode_payload is None:
            raise RecordError("the record's schema id is not in the registry", parse_prefix(prefix))
        try:
            return decode_payload(message[len(prefix) :])
        except RecordError:
            raise
        except Exception:  # The libraries raise many types for a corrupt payload.
            raise RecordError(f"the record does not fit schema {parse_prefix(prefix)}") from None

    def _fetch_decoders(self, prefixes: Collection[bytes]) -> set[bytes]:
        """Load the schemas of `prefixes`, and return those prefixes that the registry lacks."""
        prefix_by_key = {parse_prefix(prefix): prefix for prefix in prefixes}
        for key, schema in client.fetch_schemas(self._settings, prefix_by_key).items():
            try:
                decoder = self._compile_decoder(schema)
            except Exception as error:  # The libraries raise many types for an invalid schema.
                decoder = _create_rejecting_decoder(f"schema {key} cannot be read: {error}")
            self._decoders[prefix_by_key[key]] = decoder
        return {prefix for prefix in prefixes if prefix not in self._decoders}

    def _compile_decoder(self, schema: client.WriterSchema) -> Decoder:
        match schema.type:
            case "AVRO":
                return avro.compile_decoder(schema.text, schema.references)
            case "PROTOBUF":
                return protobuf.compile_decoder(schema.text, schema.references, self._zero_fields)
            case "JSON":
                return decode_json
        raise ValueError(f"schemaType must be AVRO, PROTOBUF or JSON, not {schema.type!r}")


def create_event_decoder(settings: InputSettings, format: str | None = None) -> SchemaDecoder:
    """Return a decoder of events in `format`, by default that of `settings`.

    An unset proto3 number is missing, except the item id: anonymous visitors are not user 0.
    """
    mapping = resolve_mapping(format or settings.format, EVENT_PRESETS, settings.events)
    paths = [path for expression in mapping.item_id for path in expression.split(" + ")]
    item_id_fields = {normalize_name(path.rpartition(".")[-1]) for path in paths}
    return SchemaDecoder(settings.schema_registry, item_id_fields)


def _create_rejecting_decoder(reason: str) -> Decoder:
    def reject_payload(_: bytes) -> Any:
        raise RecordError(reason)

    return reject_payload
