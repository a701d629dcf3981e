"""Conversion of event records of any format into clicks."""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import xxhash

from yoda_stream.domain.click_fields import CLICK_FIELD_NAMES, DROPPABLE_FIELDS, ClickField
from yoda_stream.domain.placeholders import PLACEHOLDERS
from yoda_stream.domain.types import AMOUNT_LIMIT, Click, ClickType
from yoda_stream.inputs.formats.presets import EVENT_PRESETS, resolve_mapping
from yoda_stream.inputs.formats.shopify_pixel import add_handles
from yoda_stream.inputs.formats.snowplow import decode_enriched_event
from yoda_stream.inputs.records.decoder import (
    Decoder,
    Record,
    check_size,
    decode_embedded_json,
    decode_json_object,
    require_record,
)
from yoda_stream.inputs.records.field_paths import ColumnAliases, MappedField, compile_getter
from yoda_stream.inputs.records.framing import get_prefix
from yoda_stream.inputs.records.outcomes import (
    EMPTY_RECORD,
    RecordError,
    Rejection,
    Skip,
    format_value,
)
from yoda_stream.inputs.records.times import (
    EARLIEST_MS,
    MAX_AHEAD_MS,
    MILLISECONDS,
    MISSING_TIMESTAMP,
    TimeReader,
)
from yoda_stream.inputs.records.values import (
    is_placeholder,
    normalize_name,
    parse_duration_ms,
    parse_flag,
    parse_id,
    parse_number,
    try_parse_flag,
)
from yoda_stream.limits import MAX_ID_LENGTH, MAX_MESSAGE_BYTES
from yoda_stream.settings.inputs import InputSettings

Outcome = Click | Skip | Rejection
encode_click = msgspec.json.Encoder().encode
_decode_click = msgspec.json.Decoder(Click).decode
_decode_text_time_click = msgspec.json.Decoder(
    msgspec.defstruct("TextTimeClick", [("ts", str | None, None)], bases=(Click,))
).decode
_LATEST_MS = MILLISECONDS.limit - 1
_IMPRESSION_WITHOUT_LIST = Skip("impression without a list_id")


class ParsedBatch(NamedTuple):
    """The outcomes of a batch of messages."""

    clicks: list[Click]
    message_indices: list[int]
    """For each click, the index of its message."""
    dropped: list[tuple[int, Skip | Rejection]]
    """Each skip or rejection, with the index of its message."""


class EventReader:
    """A converter of events into clicks. By default it reads canonical JSON.

    A missing or implausible timestamp is replaced by the message's `broker_ms`. For files that is
    `None`: timestamps are then unchanged, and a missing one is `MISSING_TIMESTAMP`.

    Args:
        settings: The format, field mapping and time settings.
        format: Overrides `settings.format`.
        framed_decoder: Decodes values in Confluent's framing. Others are JSON, or Snowplow's TSV.
        dropped_values: Counts, by field name, the invalid values dropped from accepted clicks.
    """

    def __init__(
        self,
        settings: InputSettings | None = None,
        format: str | None = None,
        framed_decoder: Decoder | None = None,
        dropped_values: Counter[str] | None = None,
    ) -> None:
        settings = settings or InputSettings()
        self.format = format or settings.format
        self.dropped_values = Counter[str]() if dropped_values is None else dropped_values
        self._decimal_mark = settings.decimal_mark
        overrides = settings.events
        mapping = resolve_mapping(self.format, EVENT_PRESETS, overrides)
        self.fields = {
            name: MappedField(name, getattr(mapping, name)) for name in CLICK_FIELD_NAMES
        }
        self.aliases = ColumnAliases(self.fields.values())
        self._droppable_fields = [
            field for field in DROPPABLE_FIELDS if self.fields[field.name].paths
        ]
        self.time_reader = TimeReader(settings)
        # A user's path may be misspelled, so a missing value there implies no view and no consent.
        self._default_type = overrides.default_type if overrides.type else mapping.default_type
        self.default_consent = not overrides.consent
        self._type_by_name = {normalize_name(name): kind for name, kind in mapping.types.items()}
        self._resolve_type_cached = functools.lru_cache(maxsize=256)(self._resolve_type)
        self._is_canonical = self.format == "canonical"
        self._item_placeholder = "(not set)" if self.format == "ga4" else None
        self._has_default_mapping = self._is_canonical and not overrides.model_fields_set
        self._decoder = decode_enriched_event if self.format == "snowplow" else decode_json_object
        self._framed_decoder = framed_decoder
        self._item_getters = [
            (path.array_path, compile_getter(path.array_path) if path.array_path else path.getter)
            for *_, path in self.fields["item_id"].alternatives
        ]
        self._line_event_id = MappedField(
            "event_id", [text for text in mapping.event_id if "[]" in text and " + " not in text]
        )

    def read_batch(
        self, values: Sequence[bytes | None], broker_ms: Sequence[int | None]
    ) -> ParsedBatch:
        """Read the message `values`, each with its timestamp in `broker_ms`.

        Equivalent to `read_message` on each, with a fast path for canonical JSON.
        """
        clicks: list[Click] = []
        message_indices: list[int] = []
        dropped: list[tuple[int, Skip | Rejection]] = []
        has_fast_path = self._has_default_mapping
        framed_decoder = self._framed_decoder
        for index, (value, message_ms) in enumerate(zip(values, broker_ms, strict=True)):
            is_framed = framed_decoder and value and get_prefix(value)
            if has_fast_path and value and not is_framed and len(value) <= MAX_MESSAGE_BYTES:
                try:
                    click = _decode_click(value)
                except ValueError:
                    if text_time_click := self._read_text_time_click(value, message_ms):
                        clicks.append(text_time_click)
                        message_indices.append(index)
                        continue
                else:
                    latest_ms = message_ms + MAX_AHEAD_MS if message_ms else _LATEST_MS
                    if EARLIEST_MS <= click.ts <= latest_ms and _is_plain(click):
                        clicks.append(click)
                        message_indices.append(index)
                        continue
            for outcome in self.read_message(value, message_ms):
                if isinstance(outcome, Click):
                    clicks.append(outcome)
                    message_indices.append(index)
                else:
                    dropped.append((index, outcome))
        return ParsedBatch(clicks, message_indices, dropped)

    def read_message(self, value: bytes | None, broker_ms: int | None) -> list[Outcome]:
        """Decode the message `value`, appended at `broker_ms`, and return its outcomes."""
        if not value or value.isspace():
            return [EMPTY_RECORD]
        try:
            check_size(value)
            if self._framed_decoder and get_prefix(value):
                record = require_record(self._framed_decoder(value))
                if self._has_default_mapping and (click := _convert_click(record, broker_ms)):
                    return [click]
            else:
                record = self._decoder(value)
        except RecordError as error:
            return [error.rejection]
        return self.read_record(record, broker_ms)

    def read_record(self, record: Record, broker_ms: int | None) -> list[Outcome]:
        """Return one outcome for each line of the decoded `record`, appended at `broker_ms`.

        An invalid line does not affect the others.
        """
        if self._is_canonical:
            record = self.aliases.rename_fields(record)
        elif self.format == "shopify":
            add_handles(record)
        array_path: str | None = None
        lines: list[Any] = [None]
        for candidate_path, getter in self._item_getters:
            value = getter(record)
            if candidate_path and type(value) is str:
                value = decode_embedded_json(value)
            if candidate_path and value and type(value) is list:
                array_path = candidate_path
                lines = value
                break
            if not candidate_path and value is not None and value != "":
                break
        outcomes: list[Outcome] = []
        for line_index, line in enumerate(lines):
            try:
                outcome: Outcome = self._read_line(record, array_path, line, line_index, broker_ms)
            except RecordError as error:
                outcome = error.rejection
            if (
                type(outcome) is Skip
                and outcome.is_unmapped_type
                and not self.fields["type"].is_per_line
            ):
                return [outcome]
            outcomes.append(outcome)
        return _merge_impressions(outcomes) if len(outcomes) > 1 else outcomes

    def parse_droppable(self, field: ClickField, value: object) -> str | float | None:
        """Return `value` as a value of the droppable `field`, or raise a `RecordError`."""
        if field.kind == "id":
            return None if is_placeholder(value) else parse_id(value, field.name)
        amount = parse_number(value, field.name, self._decimal_mark)
        if not 0 <= amount < AMOUNT_LIMIT:
            raise RecordError(f"{field.name} must be at least 0 and below {AMOUNT_LIMIT:,}", value)
        return abs(amount)  # Not -0.0.

    def format_dropped_values(self) -> list[str]:
        """Return a warning for each field in `dropped_values`."""
        return [
            f"{count:,} events were kept without their invalid {self.fields[name].format_label()}"
            for name, count in sorted(self.dropped_values.items())
        ]

    def parse_type(self, event_name: object) -> ClickType | Skip:
        """Return the type that `event_name` maps to, or a `Skip` if it maps to none."""
        if event_name is None:
            if self._default_type is None:
                raise RecordError(f"{self.fields['type'].format_label()} is missing")
            return self._default_type
        return self._resolve_type_cached(parse_id(event_name, "type"))

    def has_type_name(self, event_name: str) -> bool:
        """Return whether the mapping names `event_name`, if only to skip it."""
        return normalize_name(event_name) in self._type_by_name

    def format_missing_fields(self, field_names: Sequence[str]) -> str:
        """Return the rejection reason for an event or a table that lacks `field_names`."""
        labels = " and ".join(self.fields[name].format_label() for name in field_names)
        return f"{labels} {'are' if len(field_names) > 1 else 'is'} missing"

    def _read_text_time_click(self, value: bytes, broker_ms: int | None) -> Click | None:
        """Read a click that is canonical except that its timestamp is absent or a string."""
        try:
            fields = msgspec.structs.astuple(_decode_text_time_click(value))
            session_id, item_id, time_text, *optional_fields = fields
            ts = self._resolve_timestamp(time_text or None, broker_ms)
        except ValueError, RecordError:
            return None
        click = Click(session_id, item_id, ts, *optional_fields)
        return click if _is_plain(click) else None

    def _resolve_timestamp(self, value: object, broker_ms: int | None) -> int:
        ts = MISSING_TIMESTAMP if value is None else self.time_reader.parse_timestamp(value)
        if broker_ms is not None and not EARLIEST_MS <= ts <= broker_ms + MAX_AHEAD_MS:
            return broker_ms
        return ts

    def _resolve_type(self, event_name: str) -> ClickType | Skip:
        event_type = self._type_by_name.get(normalize_name(event_name), "skip")
        if event_type == "skip":
            return Skip(f"type {format_value(event_name)}", is_unmapped_type=True)
        return event_type

    def _read_line(
        self,
        record: Record,
        array_path: str | None,
        line: Any,
        line_index: int,
        broker_ms: int | None,
    ) -> Click | Skip:
        fields = self.fields
        event_name = fields["type"].get_value(record, array_path, line)
        session_id = fields["session_id"].get_value(record, array_path, line)
        item_id = fields["item_id"].get_value(record, array_path, line)
        # Other formats also have a `type`. Skipping their events would hide the format mismatch.
        is_other_format = self._is_canonical and session_id is None and item_id is None
        event_type = "view" if is_other_format else self.parse_type(event_name)
        if isinstance(event_type, Skip):
            return event_type
        if item_id == self._item_placeholder:
            item_id = None
        is_impression = event_type == "impression"
        if is_impression:
            if fields["list_id"].get_value(record, array_path, line) is None:
                return _IMPRESSION_WITHOUT_LIST
            item_id = ""
        if session_id is None or item_id is None:
            ids = {"session_id": session_id, "item_id": item_id}
            reason = self.format_missing_fields([name for name in ids if ids[name] is None])
            raise RecordError(reason, ", ".join(record) if is_other_format else None)
        ts = self._resolve_timestamp(fields["ts"].get_value(record, array_path, line), broker_ms)
        session_id = parse_id(session_id, "session_id")
        item_id = "" if is_impression else parse_id(item_id, "item_id")
        click = Click(session_id, item_id, ts, event_type)
        user_id = fields["user_id"].get_value(record, array_path, line)
        if user_id is not None and not is_placeholder(user_id):
            click.user_id = parse_id(user_id, "user_id")
        event_id = fields["event_id"].get_value(record, array_path, line)
        if event_id is not None and not is_placeholder(event_id):
            if array_path and self._line_event_id.get_value(record, array_path, line) is None:
                event_id = f"{parse_id(event_id, 'event_id')}#{line_index}"
            if not self._has_default_mapping and type(event_id) is str:
                event_id = shorten_id(event_id)
            click.event_id = parse_id(event_id, "event_id")
        if (view_ms := fields["view_ms"].get_value(record, array_path, line)) is not None:
            click.view_ms = parse_duration_ms(view_ms, "view_ms")
        consent = fields["consent"].get_value(record, array_path, line)
        click.consent = self.default_consent if consent is None else parse_flag(consent, "consent")
        if (trusted := fields["user_trusted"].get_value(record, array_path, line)) is not None:
            click.user_trusted = bool(try_parse_flag(trusted))
        for field in self._droppable_fields:
            try:
                if (value := fields[field.name].get_value(record, array_path, line)) is not None:
                    setattr(click, field.name, self.parse_droppable(field, value))
            except RecordError:
                self.dropped_values[field.name] += 1
        return _IMPRESSION_WITHOUT_LIST if is_impression and click.list_id is None else click


def _convert_click(record: Record, broker_ms: int | None) -> Click | None:
    """Return `record` as a click if it is canonical and needs no further rules."""
    try:
        click = msgspec.convert(record, Click)
    except ValueError:
        return None
    latest_ms = broker_ms + MAX_AHEAD_MS if broker_ms else _LATEST_MS
    return click if EARLIEST_MS <= click.ts <= latest_ms and _is_plain(click) else None


def _is_plain(click: Click) -> bool:
    """Return whether `click`, decoded straight from JSON, needs no further rules."""
    optional_ids = click.user_id, click.event_id, click.visitor_id, click.list_id
    return click.type != "impression" and PLACEHOLDERS.isdisjoint(optional_ids)


def _merge_impressions(outcomes: list[Outcome]) -> list[Outcome]:
    """Keep one impression of each list in `outcomes`, the lines of one record."""
    merged: list[Outcome] = []
    list_ids: set[str | None] = set()
    for outcome in outcomes:
        if outcome is _IMPRESSION_WITHOUT_LIST:
            list_id = None
        elif type(outcome) is Click and outcome.type == "impression":
            list_id = outcome.list_id
        else:
            merged.append(outcome)
            continue
        if list_id not in list_ids:
            list_ids.add(list_id)
            merged.append(outcome)
    return merged


def distrust_user_ids(clicks: Sequence[Click]) -> None:
    """Mark the user ids of `clicks` as unlocking no profile."""
    for click in clicks:
        click.user_trusted = click.user_id is None


def shorten_id(event_id: str) -> str:
    """Return a derived `event_id` unchanged, or its hash if it exceeds `MAX_ID_LENGTH`."""
    if len(event_id) <= MAX_ID_LENGTH:
        return event_id
    return xxhash.xxh3_128_hexdigest(event_id.encode())
