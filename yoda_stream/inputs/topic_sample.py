"""Reading of a sample of a topic's records, with the same report as for a file."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import polars as pl

from yoda_stream.domain.click_frame import from_clicks
from yoda_stream.domain.types import Item
from yoda_stream.inputs.files.load import CatalogFile, EventFile, merge_events, merge_item_changes
from yoda_stream.inputs.format_detection import detect_catalog_format, detect_event_format
from yoda_stream.inputs.records.catalog import CatalogReader, ItemChange
from yoda_stream.inputs.records.change_tracker import ChangeTracker
from yoda_stream.inputs.records.decoder import Decoder
from yoda_stream.inputs.records.events import EventReader
from yoda_stream.inputs.records.outcomes import ABSENT_DELETION, RecordError
from yoda_stream.inputs.report import InputReport
from yoda_stream.settings.inputs import InputSettings

if TYPE_CHECKING:
    from yoda_stream.inputs.schema_registry.decoder import SchemaDecoder


class TopicRecord(NamedTuple):
    """One Kafka record. `location` names its partition and offset in messages."""

    location: str
    key: bytes | None
    value: bytes | None
    broker_ms: int


def read_sampled_events(
    topic: str, records: Sequence[TopicRecord], settings: InputSettings, format: str | None
) -> EventFile:
    """Read the `records` of `topic` as events. `format` overrides the one in `settings`."""

    def read_clicks(reader: EventReader, report: InputReport) -> pl.DataFrame:
        batch = reader.read_batch(
            [record.value for record in records], [record.broker_ms for record in records]
        )
        for index, outcome in batch.dropped:
            report.add_outcome(records[index].location, outcome)
        return from_clicks(batch.clicks)

    framed_decoder = None
    if settings.schema_registry.url:
        from yoda_stream.inputs.schema_registry.decoder import create_event_decoder

        values = [record.value for record in records]
        framed_decoder = _load_schemas(create_event_decoder(settings, format), values)
    reader = EventReader(settings, format, framed_decoder)
    report = InputReport(topic, reader.format)
    events = merge_events(read_clicks(reader, report), report)
    if not report.accepted:
        report.likely_format = detect_event_format(read_clicks, framed_decoder)
    return events


def read_sampled_catalog(
    topic: str, records: Sequence[TopicRecord], settings: InputSettings, format: str | None
) -> CatalogFile:
    """Read the `records` of `topic` as a catalog. `format` overrides the one in `settings`."""

    def read_changes(reader: CatalogReader, report: InputReport) -> Iterator[ItemChange]:
        tracker = ChangeTracker(reader)
        for record in records:
            try:
                changes = tracker.read_message(record.key, record.value)
            except RecordError as error:
                report.add_outcome(record.location, error.rejection)
                continue
            if not changes:
                report.add_outcome("", ABSENT_DELETION)
            yield from changes
        report.warnings += sorted(reader.warnings)

    def read_items(reader: CatalogReader, report: InputReport) -> Iterator[Item]:
        return (item for _, item in read_changes(reader, report) if item)

    framed_decoder = None
    if settings.schema_registry.url:
        from yoda_stream.inputs.schema_registry.decoder import SchemaDecoder

        messages = [data for record in records for data in (record.key, record.value)]
        framed_decoder = _load_schemas(SchemaDecoder(settings.schema_registry), messages)
    reader = CatalogReader(settings, format, framed_decoder)
    report = InputReport(topic, reader.format, "catalog")
    catalog = merge_item_changes(read_changes(reader, report), report, is_log=True)
    if not report.accepted:
        report.likely_format = detect_catalog_format(read_items, framed_decoder)
    return catalog


def _load_schemas(decoder: SchemaDecoder, messages: Sequence[bytes | None]) -> Decoder:
    decoder.load_schemas(decoder.find_missing_prefixes(messages))
    return decoder.decode_message
