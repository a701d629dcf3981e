"""Reading of one event file: CSV, JSON or Parquet."""

import itertools
from collections.abc import Iterator, Sequence

import polars as pl

from yoda_stream.domain.click_fields import REQUIRED_FIELD_NAMES
from yoda_stream.domain.click_frame import from_clicks
from yoda_stream.domain.types import Click
from yoda_stream.errors import InputError
from yoda_stream.inputs.files.csv_reader import CHUNK_ROWS, ROW_NUMBER, open_csv, select_column
from yoda_stream.inputs.files.discovery import PROBE_BYTES, InputFile
from yoda_stream.inputs.files.event_columns import parse_regular_rows
from yoda_stream.inputs.records.decoder import decode_json_object
from yoda_stream.inputs.records.events import EventReader
from yoda_stream.inputs.records.outcomes import RecordError, Rejection, format_value
from yoda_stream.inputs.report import InputReport

_ENRICHED_TAB_THRESHOLD = 100
"""A Snowplow file with more tabs than this near its start is headerless enriched TSV."""


def read_event_file(
    input_file: InputFile,
    reader: EventReader,
    report: InputReport,
    extra_columns: Sequence[str] = (),
) -> Iterator[pl.DataFrame]:
    """Yield frames of the clicks that `reader` accepts in `input_file`, in file order.

    Other outcomes are added to `report`. `extra_columns` are copied if the file has them.
    """
    kind = input_file.kind
    data = input_file.data
    prefix = input_file.location_prefix
    is_enriched = (
        reader.format == "snowplow" and data.count(b"\t", 0, PROBE_BYTES) > _ENRICHED_TAB_THRESHOLD
    )
    if kind == "json" or (kind == "csv" and is_enriched):
        yield from _read_records(input_file, reader, report, extra_columns)
    elif kind == "xml":
        raise InputError(
            f"{input_file.path}: events are read from CSV, JSON Lines or Parquet, not XML"
        )
    elif kind == "parquet":
        yield from _read_parquet(input_file, reader, report, extra_columns)
    elif data and not data.isspace():
        csv_file = open_csv(input_file, reader.aliases)
        if rejection := _check_required_columns(csv_file.column_names, reader):
            csv_file.reject_table(report, rejection.reason)
            return
        names = _filter_columns(csv_file.column_names, reader, extra_columns)
        for table in csv_file.read_frames(report, names):
            yield _read_table(table, f"{prefix}line", reader, report, extra_columns)


def _read_parquet(
    input_file: InputFile, reader: EventReader, report: InputReport, extra_columns: Sequence[str]
) -> Iterator[pl.DataFrame]:
    prefix = input_file.location_prefix
    stored_names, row_count, read_slices = input_file.open_parquet()
    names = reader.aliases.resolve_names(stored_names)
    if rejection := _check_required_columns(names, reader):
        report.add_outcome(f"{prefix}its columns", rejection, row_count)
        return
    selected_names = _filter_columns(names, reader, extra_columns)
    first_row_number = 1
    for table in read_slices(list(map(names.index, selected_names))):
        table.columns = selected_names
        table = table.with_row_index(ROW_NUMBER, first_row_number).cast({ROW_NUMBER: pl.Int64})
        first_row_number += len(table)
        yield _read_table(table, f"{prefix}row", reader, report, extra_columns)


def _check_required_columns(names: list[str], reader: EventReader) -> Rejection | None:
    """Return one rejection for the whole table if `names` has no column for a required id."""
    missing_fields = [
        name
        for name in REQUIRED_FIELD_NAMES
        if not any(path.text in names or path.root in names for path in reader.fields[name].paths)
    ]
    if not missing_fields:
        return None
    header = ", ".join(name for name in names if name[0] != "\0")
    return Rejection(reader.format_missing_fields(missing_fields), format_value(header))


def _filter_columns(
    names: list[str], reader: EventReader, extra_columns: Sequence[str]
) -> list[str]:
    return [name for name in names if name in extra_columns or reader.aliases.is_known(name)]


def _read_records(
    input_file: InputFile, reader: EventReader, report: InputReport, extra_columns: Sequence[str]
) -> Iterator[pl.DataFrame]:
    row_label, records = input_file.read_json_records()
    first_row_number = 1
    for values in itertools.batched(records, CHUNK_ROWS, strict=False):
        batch = reader.read_batch(values, [None] * len(values))
        for index, outcome in batch.dropped:
            location = f"{input_file.location_prefix}{row_label} {first_row_number + index}"
            report.add_outcome(location, outcome)
        frame = from_clicks(batch.clicks)
        for name in extra_columns:
            if any(name.encode() in value for value in values):
                cells = [_get_json_field(values[index], name) for index in batch.message_indices]
                frame = frame.with_columns(pl.Series(name, cells, strict=False))
        yield frame
        first_row_number += len(values)


def _get_json_field(value: bytes, name: str) -> object:
    try:
        return decode_json_object(value).get(name)
    except RecordError:
        return None


def _read_table(
    table: pl.DataFrame,
    row_label: str,
    reader: EventReader,
    report: InputReport,
    extra_columns: Sequence[str],
) -> pl.DataFrame:
    """Parse the regular rows of `table` by column and the others one at a time."""
    regular_clicks, irregular_rows = parse_regular_rows(table, reader, report)
    frames = [regular_clicks]
    for chunk in irregular_rows.iter_slices(CHUNK_ROWS):
        clicks = []
        row_numbers = []
        for record in chunk.iter_rows(named=True):
            row_number = record.pop(ROW_NUMBER)
            for outcome in reader.read_record(record, None):
                if isinstance(outcome, Click):
                    clicks.append(outcome)
                    row_numbers.append(row_number)
                else:
                    report.add_outcome(f"{row_label} {row_number}", outcome)
        row_column = pl.Series(ROW_NUMBER, row_numbers, pl.Int64)
        frames.append(from_clicks(clicks).with_columns(row_column))
    frame = regular_clicks
    if len(frames) > 1:
        frame = pl.concat(frames).sort(ROW_NUMBER, maintain_order=True)
    names = [name for name in extra_columns if name in table.columns and name not in frame.columns]
    if names:
        row_indices = table[ROW_NUMBER].search_sorted(frame[ROW_NUMBER])
        frame = frame.hstack(table.select(map(select_column, names))[row_indices])
    return frame.drop(ROW_NUMBER)
