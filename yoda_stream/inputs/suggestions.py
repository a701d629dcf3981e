"""Suggestion of the settings that would read an input with other names for its fields."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from yoda_stream.errors import InputError
from yoda_stream.inputs.files.csv_reader import open_csv
from yoda_stream.inputs.files.discovery import FileOptions, InputFile
from yoda_stream.inputs.files.load import read_catalog_files, read_event_files, read_sample
from yoda_stream.inputs.records.catalog import CatalogReader
from yoda_stream.inputs.records.decoder import Record, decode_embedded_json, decode_json_object
from yoda_stream.inputs.records.events import EventReader
from yoda_stream.inputs.records.field_paths import ColumnAliases
from yoda_stream.inputs.records.outcomes import RecordError
from yoda_stream.inputs.records.times import EARLIEST_MS, ELAPSED_MS_SUFFIX, TimeReader
from yoda_stream.inputs.records.values import normalize_name
from yoda_stream.inputs.report import InputReport
from yoda_stream.settings.inputs import InputSettings

Overrides = dict[str, Any]
"""Values for `InputSettings`, with the mapping as a nested dictionary."""
_SAMPLE_RECORDS = 5000
# Each field's usual names, normalized, the most specific first.
_EVENT_SYNONYMS = {
    "session_id": "sessionid session usersession visitid visitorid anonymousid clientid userid "
    "customerid",
    "item_id": "itemid productid aid articleid sku stockcode item product",
    "ts": "ts timestamp eventtime time datetime createdat eventdate invoicedate date",
    "type": "type eventtype eventname event action behaviortype",
}
_CATALOG_SYNONYMS = {"item_id": "itemid sku productid articleid id"}
_TYPE_SYNONYMS = {
    "view": "click clicks views pv detail viewitem productview productviewed",
    "cart": "carts addtocart addedtocart addtobasket addtobag",
    "purchase": "order orders transaction buy purchased purchases",
}
_TYPE_BY_NAME = {name: kind for kind, names in _TYPE_SYNONYMS.items() for name in names.split()}
_CHANGE_EVENT_PATH = re.compile(r"(?:payload\.)?(?:after|before)\.(.+)")
_ELAPSED_MS_NAME = "timeframe"
_MIN_HEADERLESS_COLUMNS = 3
_ORDER_LINE_COLUMNS = ["price", "quantity"]


def suggest_event_settings(path: Path, settings: InputSettings) -> str | None:
    """Return TOML that reads more of the events in `path` than `settings` does, if any is found."""
    [sample] = read_sample(path, FileOptions.for_events(settings))
    reader = EventReader(settings)
    overrides: Overrides = {}
    if sample.kind == "csv" and not settings.columns:
        overrides = _guess_columns(sample, reader)
    options = FileOptions.for_events(_apply_overrides(settings, overrides))
    [named_sample] = read_sample(path, options)
    values_by_path = _collect_values(named_sample, reader.aliases)
    mapping = {}
    for name, synonyms in _EVENT_SYNONYMS.items():
        paths = [path.text for path in reader.fields[name].paths if path.text in values_by_path]
        if not paths and (match := _find_synonym(synonyms, values_by_path)):
            paths = [match]
            mapping[name] = match
        if name == "type" and paths:
            overrides["events"] = _map_types(values_by_path[paths[0]], reader)
    if "ts" in mapping and (elapsed_ms := _find_synonym(_ELAPSED_MS_NAME, values_by_path)):
        mapping["ts"] += f" + {elapsed_ms}"
        overrides["time_format"] = f"%Y-%m-%d{ELAPSED_MS_SUFFIX}"
    overrides["events"] = mapping | overrides.get("events", {})
    new_count = _count_clicks(named_sample, _apply_overrides(settings, overrides))
    return _format_toml(overrides) if new_count > _count_clicks(sample, settings) else None


def suggest_catalog_settings(path: Path, settings: InputSettings) -> str | None:
    """Return TOML that names the item id in `path`, if that makes `settings` accept a row."""
    [sample] = read_sample(path, FileOptions.for_catalog(settings))
    values_by_path = _collect_values(sample, CatalogReader(settings).aliases)
    if not (match := _find_synonym(_CATALOG_SYNONYMS["item_id"], values_by_path)):
        return None
    overrides: Overrides = {"catalog": {"item_id": match}}
    # Read as plain rows, change events would lose their deletes.
    if change_path := _CHANGE_EVENT_PATH.fullmatch(match):
        overrides = {"catalog_format": "debezium", "catalog": {"item_id": change_path[1]}}
    reader = CatalogReader(_apply_overrides(settings, overrides))
    items = read_catalog_files([sample], reader, InputReport("", reader.format)).items
    return _format_toml(overrides) if items else None


def _guess_columns(sample: InputFile, reader: EventReader) -> Overrides:
    """Name the columns of a table without a header: session, item and time, in the file's order."""
    csv_file = open_csv(sample, reader.aliases)
    cells = csv_file.header
    if not csv_file.lacks_header or len(cells) < _MIN_HEADERLESS_COLUMNS:
        return {}
    # Of several candidates, a date is more certain than a number.
    time_indices = [index for index, cell in enumerate(cells) if _is_time(cell, reader.time_reader)]
    time_index = min(reversed(time_indices), key=lambda index: cells[index].isdigit(), default=None)
    names = ["session_id", "item_id"]
    overrides: Overrides = {}
    other_cells = [cell for index, cell in enumerate(cells) if index != time_index][len(names) :]
    if len(other_cells) == len(_ORDER_LINE_COLUMNS) and all(map(str.isdigit, other_cells)):
        names += _ORDER_LINE_COLUMNS
        overrides["events"] = {"default_type": "purchase"}
    else:
        names += [
            "type"
            if normalize_name(cell) in (*_TYPE_BY_NAME, *_TYPE_SYNONYMS)
            else f"unused_{index}"
            for index, cell in enumerate(other_cells, 1)
        ]
    if time_index is not None:
        names.insert(time_index, "ts")
    return {"columns": names} | overrides


def _is_time(cell: str, time_reader: TimeReader) -> bool:
    try:
        return time_reader.parse_timestamp(cell) >= EARLIEST_MS
    except RecordError:
        return False


def _collect_values(sample: InputFile, aliases: ColumnAliases) -> dict[str, set[str]]:
    """Return the distinct values at each path in the first records of `sample`."""
    records: list[Record] = []
    if sample.kind == "parquet":
        records = sample.read_parquet().to_dicts()
    elif sample.kind == "json":
        for value in itertools.islice(sample.read_json_records()[1], _SAMPLE_RECORDS):
            with contextlib.suppress(RecordError):
                records.append(decode_json_object(value))
    elif sample.kind == "csv":
        csv_file = open_csv(sample, aliases)
        rows = itertools.islice(csv_file.read_rows(InputReport("", "")), _SAMPLE_RECORDS)
        records = [dict(zip(csv_file.column_names, cells, strict=True)) for _, cells in rows]
    values_by_path: dict[str, set[str]] = {}
    for record in records:
        _add_values(aliases.rename_fields(record), "", values_by_path)
    return values_by_path


def _add_values(record: Record, prefix: str, values_by_path: dict[str, set[str]]) -> None:
    for name, raw_value in record.items():
        value = raw_value if prefix else decode_embedded_json(raw_value)
        if type(value) is dict:
            _add_values(value, f"{prefix}{name}.", values_by_path)
        elif type(value) is not list:
            values_by_path.setdefault(prefix + name, set()).add(str(value))
        elif "[]" not in prefix:
            for line in value:
                if type(line) is dict:
                    _add_values(line, f"{prefix}{name}[].", values_by_path)


def _find_synonym(synonyms: str, paths: Iterable[str]) -> str | None:
    """Return the one of `paths` whose last key is the earliest of the words in `synonyms`."""
    path_by_name: dict[str, str] = {}
    for path in sorted(paths, key=len):
        if path.isprintable():
            path_by_name.setdefault(normalize_name(path.rpartition(".")[2]), path)
    return next((path_by_name[name] for name in synonyms.split() if name in path_by_name), None)


def _map_types(event_names: set[str], reader: EventReader) -> Overrides:
    types = {
        name: event_type
        for name in sorted(event_names)
        if (event_type := _TYPE_BY_NAME.get(normalize_name(name)))
        and not reader.has_type_name(name)
    }
    return {"types": types} if types else {}


def _apply_overrides(settings: InputSettings, overrides: Overrides) -> InputSettings:
    return InputSettings.model_validate(_merge(settings.model_dump(exclude_unset=True), overrides))


def _merge(base: Overrides, overrides: Overrides) -> Overrides:
    return base | {
        name: _merge(base.get(name, {}), value) if type(value) is dict else value
        for name, value in overrides.items()
    }


def _count_clicks(sample: InputFile, settings: InputSettings) -> tuple[int, int]:
    """Return how many clicks of `sample` have a time under `settings`, and how many there are."""
    try:
        clicks = read_event_files([sample], EventReader(settings), InputReport("", ""))
    except InputError:
        return 0, 0
    return int((clicks["ts"] >= EARLIEST_MS).sum()), clicks.height


def _format_toml(table: Overrides, header: str = "inputs") -> str:
    """Format `table`, whose values are text, lists of text or tables, under `header`."""
    lines = [
        f"{name if name.isidentifier() and name.isascii() else _format_value(name)}"
        f" = {_format_value(value)}"
        for name, value in table.items()
        if type(value) is not dict
    ]
    blocks = ["\n".join([f"[{header}]", *lines])] if lines else []
    blocks += [
        _format_toml(value, f"{header}.{name}")
        for name, value in table.items()
        if type(value) is dict and value
    ]
    return "\n".join(blocks)


def _format_value(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
