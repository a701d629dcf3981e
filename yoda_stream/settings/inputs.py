"""Input settings: formats, field mappings and source topics."""

import codecs
import json
import zoneinfo
from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    SecretStr,
    field_validator,
    model_validator,
)
from pydantic_settings import NoDecode

from yoda_stream.settings.base import Section
from yoda_stream.settings.rules import Attribute

EventFormat = Literal[
    "canonical", "segment", "rudderstack", "snowplow", "ga4", "personalize", "shopify"
]
CatalogFormat = Literal[
    "canonical", "google-merchant", "meta", "shopify", "woocommerce", "debezium"
]


def _parse_list(value: object) -> object:
    """Parse an environment variable's `value`: a JSON list or comma-separated entries."""
    if not isinstance(value, str):
        return value
    if value.startswith("["):
        return json.loads(value)
    return [entry.strip() for entry in value.split(",") if entry.strip()]


def _normalize_encoding(name: str) -> str:
    """Return the standard name of the text encoding `name`."""
    try:
        "".encode(name)
    except LookupError, ValueError:
        raise ValueError(f"expected a text encoding, such as cp1252, not {name!r}") from None
    return codecs.lookup(name).name


Encoding = Annotated[str, AfterValidator(_normalize_encoding)]
Paths = Annotated[tuple[str, ...], NoDecode, BeforeValidator(_parse_list)]
Topic = Annotated[str, Field(pattern=r"^[A-Za-z0-9._-]{1,249}$")]


class EventMapping(Section):
    """The path of each click field. A field set here overrides the format's."""

    session_id: Paths = ()
    """The path of the session or visitor id, or several to try in order."""
    item_id: Paths = ()
    """The path of the item id. If it contains `[]`, each element of that array is one click."""
    ts: Paths = ()
    """The path of the event's timestamp."""
    type: Paths = ()
    """The path of the event's name."""
    user_id: Paths = ()
    """The path of the logged-in user's id."""
    event_id: Paths = ()
    """The path of the id that events are deduplicated by."""
    view_ms: Paths = ()
    """The path of the viewing time, in milliseconds."""
    consent: Paths = ()
    """The path of the consent flag. If set, an event without the flag has no consent."""
    visitor_id: Paths = ()
    """The path of the id of the browser or device, which outlives a session."""
    price: Paths = ()
    """The path of the unit price of a cart or purchase line."""
    quantity: Paths = ()
    """The path of the quantity of a cart or purchase line."""
    list_id: Paths = ()
    """The path of the id of the list that led to the click, or that an impression showed."""
    user_trusted: Paths = ()
    """The path of a flag. If it is false, the user id unlocks no profile."""
    types: dict[str, Literal["view", "cart", "purchase", "impression", "skip"]] = Field(default={})
    """Maps the shop's event names to types, in addition to the format's. Others are skipped."""
    default_type: Literal["view", "cart", "purchase"] | None = None
    """The type of an event with no name. If `type` is set, such an event is rejected by default."""


class CatalogMapping(Section):
    """The path of each item field. A field set here overrides the format's."""

    item_id: Paths = ()
    """The path of the item id, or several to try in order."""
    available: Paths = ()
    """The path of a flag, a word such as `in_stock`, or a quantity."""
    group_id: Paths = ()
    """The path of the id that the variants of one product share."""
    attributes: dict[Attribute, Paths] = Field(default={})
    """The path of each attribute that is nested or has another name, such as `title = "name"`."""
    ignore: tuple[Attribute, ...] = ()
    """Fields to drop, such as a cost price."""
    availability_words: dict[str, bool] = Field(default={})
    """More words for `available`, such as `"auf Lager" = true`. They override the built-in ones."""
    separators: dict[Attribute, str] = Field(default={})
    """The characters between an attribute's values, such as `color = "/"`; with `""`, none."""


class SchemaRegistrySettings(Section):
    """The registry of the Avro, Protobuf and JSON schemas of `topics` and `catalog_topic`."""

    url: str | None = None
    """The URL of a registry with Confluent's API. It requires the extra `registry`."""
    username: str | None = None
    """The user or API key, for basic authentication."""
    password: SecretStr | None = None
    """The password or API secret."""
    password_file: Path | None = None
    """A file that contains the password. It is read again for each fetch."""
    ca_file: Path | None = None
    """The PEM file of the registry's CA certificates; by default, Mozilla's."""
    cert_file: Path | None = None
    """The client's PEM certificate, for mutual TLS."""
    key_file: Path | None = None
    """The client's unencrypted private key, unless `cert_file` contains it."""

    @field_validator("url")
    @classmethod
    def _check_url(cls, value: str | None) -> str | None:
        if value is not None:
            if "@" in value:
                raise ValueError("give credentials as username and password, not in the URL")
            url = urlsplit(value)
            if url.scheme not in ("http", "https") or not url.hostname:
                raise ValueError("expected an http:// or https:// URL")
        return value

    @model_validator(mode="after")
    def _check_credentials(self) -> Self:
        if self.password and self.password_file:
            raise ValueError("give password or password_file, not both")
        if bool(self.username) != bool(self.password or self.password_file):
            raise ValueError("a login needs username, and password or its file")
        if self.key_file and not self.cert_file:
            raise ValueError("key_file needs cert_file")
        return self


class InputSettings(Section):
    """How events and catalogues are read."""

    format: EventFormat = "canonical"
    """The format of event files and of `topics`."""
    catalog_format: CatalogFormat = "canonical"
    """The format of catalogue files and of `catalog_topic`."""
    topics: Annotated[tuple[Topic, ...], NoDecode, BeforeValidator(_parse_list)] = ()
    """Source event topics, which workers convert and copy to the clicks topic."""
    trust_user_id: bool = False
    """Let user ids from `topics` unlock profiles. Set it only if no browser can choose them."""
    catalog_topic: Topic | None = None
    """A source catalogue topic, which workers convert and copy to the catalogue topic."""
    start: datetime | None = None
    """The timestamp at which a new ingest group starts in `topics`; by default, the end offset."""
    time_format: str | None = None
    """A `strptime` pattern for times that are otherwise ambiguous, such as `%d/%m/%Y %H:%M`."""
    time_zone: str = "UTC"
    """The time zone of timestamps without an offset, such as `Europe/Paris`."""
    decimal_mark: Literal[".", ","] | None = None
    """The decimal mark of a price such as `1,299`; by default, inferred from the other prices."""
    encoding: Encoding = "utf-8"
    """The text encoding of files, such as `cp1252` or `utf-16`."""
    catalog_encoding: Encoding | None = None
    """The text encoding of catalogue files, if it differs from `encoding`."""
    columns: Paths = ()
    """The column names of an event table that has no header."""
    catalog_columns: Paths = ()
    """The column names of a catalogue table that has no header."""

    events: EventMapping = EventMapping()
    catalog: CatalogMapping = CatalogMapping()
    schema_registry: SchemaRegistrySettings = SchemaRegistrySettings()

    @field_validator("time_zone")
    @classmethod
    def _check_zone(cls, value: str) -> str:
        try:
            if value != "UTC":
                zoneinfo.ZoneInfo(value)
        except zoneinfo.ZoneInfoNotFoundError, ValueError, OSError:
            message = f"expected an IANA time zone, such as Europe/Paris, not {value!r}"
            raise ValueError(message) from None
        return value
