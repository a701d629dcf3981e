"""Loading of events and catalogs from a path or a polars frame, by the same rules."""

import io
from collections.abc import Sequence
from pathlib import Path

import polars as pl

from yoda_stream.common.spill import SpillDirectory
from yoda_stream.domain.types import Item
from yoda_stream.inputs.files.discovery import InputFile
from yoda_stream.inputs.files.event_store import EventStore
from yoda_stream.inputs.files.load import (
    iterate_event_frames,
    read_catalog,
    read_catalog_files,
    read_event_store,
)
from yoda_stream.inputs.records.catalog import CatalogReader
from yoda_stream.inputs.records.events import EventReader
from yoda_stream.inputs.report import InputReport
from yoda_stream.settings.inputs import InputSettings

Source = Path | str | pl.DataFrame


def load_clicks(
    source: Source, settings: InputSettings, extra_columns: Sequence[str] = ()
) -> pl.DataFrame:
    """Return the clicks of `source`, read with `settings`, with any `extra_columns` it has."""
    return load_event_store(source, settings, None, extra_columns).collect_clicks()


def load_event_store(
    source: Source,
    settings: InputSettings,
    spill: SpillDirectory | None,
    extra_columns: Sequence[str] = (),
) -> EventStore:
    """Like `load_clicks` of `source`, `settings` and `extra_columns`, with `spill` if large."""
    if not isinstance(source, pl.DataFrame):
        return read_event_store(source, settings, None, spill, extra_columns)
    report = InputReport("the table of events", settings.format)
    reader = EventReader(settings)
    frames = iterate_event_frames([_encode_frame(source)], reader, report, extra_columns)
    store = EventStore(frames, report, spill, extra_columns)
    report.log_summary()
    report.require_accepted()
    return store


def load_items(source: Source | None, settings: InputSettings) -> list[Item]:
    """Return the items of `source`, read with `settings`. Deleted items are unavailable."""
    if source is None:
        return []
    if not isinstance(source, pl.DataFrame):
        return read_catalog(source, settings).items_with_deleted
    report = InputReport("the table of items", settings.catalog_format, "catalog")
    catalog = read_catalog_files([_encode_frame(source)], CatalogReader(settings), report)
    report.log_summary()
    report.require_accepted()
    return catalog.items_with_deleted


def _encode_frame(frame: pl.DataFrame) -> InputFile:
    buffer = io.BytesIO()
    frame.write_parquet(buffer, compression="uncompressed", statistics=False)
    return InputFile(Path("table"), buffer.getvalue())
