"""Loading of a file or directory into a frame of clicks or a list of items, with a report."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import polars as pl

from yoda_stream.common.progress import log_row_counts
from yoda_stream.common.spill import SpillDirectory
from yoda_stream.domain.click_frame import CLICK_SCHEMA, IS_IMPRESSION
from yoda_stream.domain.types import Item
from yoda_stream.inputs.files.catalog_files import read_catalog_file
from yoda_stream.inputs.files.discovery import FileOptions, InputFile, open_input_files
from yoda_stream.inputs.files.event_files import read_event_file
from yoda_stream.inputs.files.event_store import EventStore
from yoda_stream.inputs.format_detection import detect_catalog_format, detect_event_format
from yoda_stream.inputs.item_validation import validate_items
from yoda_stream.inputs.records.catalog import CatalogReader, ItemChange
from yoda_stream.inputs.records.change_tracker import ChangeTracker
from yoda_stream.inputs.records.events import EventReader
from yoda_stream.inputs.records.outcomes import ABSENT_DELETION, format_value
from yoda_stream.inputs.report import InputReport
from yoda_stream.settings.inputs import InputSettings

_EXPORT_FORMATS = ("shopify", "woocommerce")
"""In these, a repeated id is a copy of a listing, and not a later state of it."""


@dataclass(frozen=True)
class EventFile:
    """The deduplicated clicks of an input, in time order, and its report."""

    clicks: pl.DataFrame
    """Without impressions."""
    report: InputReport
    all_events: pl.DataFrame
    """`clicks` and the impressions."""

    @classmethod
    def from_store(cls, store: EventStore) -> EventFile:
        """Return all events of `store`, in memory."""
        events = store.collect_clicks(pl.lit(True))
        return cls(events.filter(~IS_IMPRESSION), store.report, events)


@dataclass(frozen=True)
class CatalogFile:
    """The final state of the items in an input, and its report."""

    items: list[Item]
    report: InputReport
    deleted_ids: list[str]
    rejected_ids: set[str] = field(default_factory=set)
    """The ids of rejected rows, where they could be parsed."""
    has_availability: bool = True
    """Whether any row had a value for `available`."""

    @property
    def items_with_deleted(self) -> list[Item]:
        """`items`, plus the deleted ones as unavailable: a model may know them from past clicks."""
        return self.items + [Item(item_id, available=False) for item_id in self.deleted_ids]


def read_events(
    path: Path | str,
    settings: InputSettings | None = None,
    format: str | None = None,
    extra_columns: Sequence[str] = (),
) -> EventFile:
    """Read events, log the report, and raise `InputError` if no click is accepted.

    Args:
        path: A file or a directory.
        settings: The format, field mapping and time settings.
        format: Overrides `settings.format`.
        extra_columns: Columns to copy into the result, if the input has them.
    """
    return EventFile.from_store(read_event_store(path, settings, format, None, extra_columns))


def read_event_store(
    path: Path | str,
    settings: InputSettings | None,
    format: str | None,
    spill: SpillDirectory | None,
    extra_columns: Sequence[str] = (),
) -> EventStore:
    """Read `path` as `read_events` does, in bounded memory: a large input goes to `spill`.

    `settings`, `format` and `extra_columns` are as in `read_events`.
    """
    store = _inspect_event_store(Path(path), settings, format, spill, extra_columns)
    store.report.log_summary()
    store.report.require_accepted()
    return store


def read_catalog(
    path: Path | str, settings: InputSettings | None = None, format: str | None = None
) -> CatalogFile:
    """Read the file or directory `path`, log the report, and raise `InputError` if it has no item.

    `format` overrides `settings.catalog_format`.
    """
    catalog = inspect_catalog(Path(path), settings, format)
    catalog.report.log_summary()
    catalog.report.require_accepted()
    return catalog


def inspect_events(
    path: Path,
    settings: InputSettings | None,
    format: str | None,
    extra_columns: Sequence[str] = (),
) -> EventFile:
    """Read `path` as `read_events` does, but neither log nor enforce the report.

    `settings`, `format` and `extra_columns` are as in `read_events`.
    """
    return EventFile.from_store(_inspect_event_store(path, settings, format, None, extra_columns))


def _inspect_event_store(
    path: Path,
    settings: InputSettings | None,
    format: str | None,
    spill: SpillDirectory | None,
    extra_columns: Sequence[str],
) -> EventStore:
    reader = EventReader(settings, format)
    report = InputReport(str(path), reader.format)
    options = FileOptions.for_events(settings or InputSettings())
    frames = iterate_event_frames(open_input_files(path, options), reader, report, extra_columns)
    events = EventStore(
        log_row_counts(frames, f"{path}: events read"), report, spill, extra_columns
    )
    if not report.accepted and not path.is_fifo():
        sample = read_sample(path, options)
        report.likely_format = detect_event_format(partial(read_event_files, sample))
    return events


def inspect_catalog(path: Path, settings: InputSettings | None, format: str | None) -> CatalogFile:
    """Read `path` with `settings` and `format`, but neither log nor enforce the report."""
    reader = CatalogReader(settings, format)
    report = InputReport(str(path), reader.format, "catalog")
    options = FileOptions.for_catalog(settings or InputSettings())
    catalog = read_catalog_files(open_input_files(path, options), reader, report)
    if not report.accepted and not path.is_fifo():
        sample = read_sample(path, options)
        report.likely_format = detect_catalog_format(
            lambda reader, report: read_catalog_files(sample, reader, report).items
        )
    return catalog


def read_event_files(
    input_files: Iterable[InputFile],
    reader: EventReader,
    report: InputReport,
    extra_columns: Sequence[str] = (),
) -> pl.DataFrame:
    """Return the clicks that `reader` accepts in `input_files`, in input order.

    Other outcomes are added to `report`. `extra_columns` are copied if present.
    """
    frames = iterate_event_frames(input_files, reader, report, extra_columns)
    return pl.concat([CLICK_SCHEMA.to_frame(), *frames], how="diagonal_relaxed")


def iterate_event_frames(
    input_files: Iterable[InputFile],
    reader: EventReader,
    report: InputReport,
    extra_columns: Sequence[str] = (),
) -> Iterator[pl.DataFrame]:
    """Yield in parts `read_event_files` of `input_files`, `reader`, `report`, `extra_columns`."""
    for input_file in input_files:
        yield from read_event_file(input_file, reader, report, extra_columns)
    report.warnings += reader.format_dropped_values()


def read_catalog_files(
    input_files: Iterable[InputFile], reader: CatalogReader, report: InputReport
) -> CatalogFile:
    """Return the catalog that `reader` reads from `input_files`, with outcomes in `report`."""
    rejected_ids: set[str] = set()
    tracker = ChangeTracker(reader)
    changes = itertools.chain.from_iterable(
        read_catalog_file(input_file, tracker, report, rejected_ids) for input_file in input_files
    )
    catalog = merge_item_changes(changes, report, is_log=tracker.is_stateful)
    report.warnings += sorted(reader.warnings)
    return replace(catalog, rejected_ids=rejected_ids, has_availability=reader.has_availability)


def merge_events(clicks: pl.DataFrame, report: InputReport) -> EventFile:
    """Deduplicate, sort and validate `clicks`, which are in input order, and update `report`."""
    return EventFile.from_store(EventStore([clicks], report))


def merge_item_changes(
    changes: Iterable[ItemChange], report: InputReport, is_log: bool = False
) -> CatalogFile:
    """Apply `changes` in order, so that the last one for an id wins, and update `report`.

    In a shop platform's export, the first available row for an id wins. With `is_log`,
    as for a topic, repeated ids are expected and get no warning.
    """
    is_export = report.format in _EXPORT_FORMATS
    repeated_ids = []
    item_by_id: dict[str, Item | None] = {}
    absent_ids = []
    for item_id, item in changes:
        if item is None and item_id not in item_by_id:
            report.add_outcome("", ABSENT_DELETION)
            absent_ids.append(item_id)
            continue
        report.accepted += 1
        if item and (previous := item_by_id.get(item_id)):
            repeated_ids.append(item_id)
            if is_export and (previous.available or not item.available):
                continue
        item_by_id[item_id] = item
    items = [item for item in item_by_id.values() if item is not None]
    validate_items(items, report)
    final_states = dict.fromkeys(absent_ids) | item_by_id
    deleted_ids = [item_id for item_id, item in final_states.items() if item is None]
    if repeated_ids and not deleted_ids and not is_log:
        report.warnings.append(
            f"{len(repeated_ids):,} rows repeat an item's id, such as "
            f"{format_value(repeated_ids[0])}; "
            f"the {'first available' if is_export else 'last'} counts"
        )
    return CatalogFile(items, report, deleted_ids)


def read_sample(path: Path, options: FileOptions) -> list[InputFile]:
    """Return the start of the first file of `path`, opened with `options`."""
    return [next(open_input_files(path, options)).read_head()]
