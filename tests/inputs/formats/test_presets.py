"""Every format of the same shop yields the same canonical records."""

import gzip
import json

import polars as pl
import pytest

from tests.support.formats import (
    CATALOG_FILES,
    EVENT_FILES,
    FORMATS,
    read_debezium_records,
    read_lines,
    read_objects,
    select_common_fields,
)
from yoda_stream.domain.click_frame import from_clicks, to_clicks
from yoda_stream.inputs.files.load import read_catalog, read_events
from yoda_stream.inputs.records.catalog import CatalogReader, encode_item
from yoda_stream.inputs.records.events import EventReader

EVENTS = read_objects("expected-events.jsonl")
ITEMS = read_objects("expected-catalog.jsonl")
RECORD_FILES = [name for name in EVENT_FILES if not name.endswith(".csv")]


def split_sessions(events):
    """Group the events' indices by id, and split after 30 idle minutes."""
    sessions = []
    latest = {}
    for index, event in enumerate(events):
        session = latest.get(event["session_id"])
        if session is None or event["ts"] - events[session[-1]]["ts"] > 30 * 60_000:
            sessions.append(session := [])
            latest[event["session_id"]] = session
        session.append(index)
    return sessions


@pytest.mark.parametrize("name", EVENT_FILES)
def test_event_file_yields_expected_clicks(name):
    format, n_skipped = EVENT_FILES[name]
    result = read_events(FORMATS / "events" / name, format=format)
    events = result.clicks.to_dicts()

    unit = 1000 if format == "personalize" else 1
    assert [(e["item_id"], e["ts"], e["type"]) for e in events] == [
        (e["item_id"], e["ts"] // unit * unit, e["type"]) for e in EVENTS
    ]
    assert split_sessions(events) == split_sessions(EVENTS)
    if name != "personalize-interactions.csv":
        has_user = [format != "shopify" or e["type"] == "purchase" for e in EVENTS]
        users = [e["user_id"] if has else None for e, has in zip(EVENTS, has_user, strict=True)]
        assert [e["user_id"] for e in events] == users
    event_ids = [e["event_id"] for e in events]
    assert len(set(event_ids) - {None}) == len(EVENTS)
    if format == "canonical" or name == "personalize.jsonl":
        assert event_ids == [e["event_id"] for e in EVENTS]
    assert (result.report.skipped.total(), result.report.format_problems()) == (n_skipped, [])


@pytest.mark.parametrize("name", RECORD_FILES)
def test_messages_yield_same_clicks_as_file(name):
    format, _ = EVENT_FILES[name]
    values = read_lines(f"events/{name}")
    clicks = EventReader(format=format).read_batch(values, [1_741_090_000_000] * len(values)).clicks
    in_order = sorted(clicks, key=lambda click: click.ts)
    assert in_order == to_clicks(read_events(FORMATS / "events" / name, format=format).clicks)
    assert to_clicks(from_clicks(clicks)) == clicks


@pytest.mark.parametrize("name", EVENT_FILES)
def test_directory_of_overlapping_files_matches_single_file(name, save, tmp_path):
    format, _ = EVENT_FILES[name]
    rows = read_lines(f"events/{name}")
    header = [rows.pop(0)] if name.endswith(".csv") else []
    save(gzip.compress(b"\n".join(header + rows[:9])), "parts/part-2.gz")
    save(b"\n".join(header + rows[6:]), "parts/day/part-10")
    save("", "parts/_SUCCESS")
    whole = read_events(FORMATS / "events" / name, format=format)
    parts = read_events(tmp_path / "parts", format=format)
    assert parts.clicks.equals(whole.clicks)
    assert not parts.report.rejected


def test_unsorted_events_equal_a_sorted_copy(save):
    rows = sorted(read_objects("events/ga4-bigquery.jsonl"), key=lambda row: row["event_timestamp"])
    unsorted = read_events(FORMATS / "events/ga4-bigquery.jsonl", format="ga4").clicks
    assert unsorted.equals(read_events(save(rows), format="ga4").clicks)


def test_nested_parquet_reads_as_its_json_does(tmp_path):
    source = FORMATS / "events/ga4-bigquery.jsonl"
    pl.read_ndjson(source).write_parquet(path := tmp_path / "export")
    assert read_events(path, format="ga4").clicks.equals(read_events(source, format="ga4").clicks)


def test_a_visitor_id_stays_the_key_across_visits():
    clicks = read_events(FORMATS / "events/segment.jsonl", format="segment").clicks
    visitors = {event["anonymousId"] for event in read_objects("events/segment.jsonl")}
    assert set(clicks["session_id"]) == visitors


@pytest.mark.parametrize("name", CATALOG_FILES)
def test_catalog_file_yields_expected_items(name):
    format, n_skipped = CATALOG_FILES[name]
    result = read_catalog(FORMATS / "catalog" / name, format=format)
    assert [select_common_fields(json.loads(encode_item(item))) for item in result.items] == ITEMS
    assert (result.report.skipped.total(), result.report.format_problems()) == (n_skipped, [])
    for item in result.items:
        assert CatalogReader().read_message(None, encode_item(item)) == (item.item_id, item)


def test_debezium_messages_yield_expected_items():
    reader = CatalogReader(format="debezium")
    state = dict(reader.read_message(key, value) for key, value in read_debezium_records())
    assert state.pop("TAMP-58") is None
    assert [select_common_fields(json.loads(encode_item(item))) for item in state.values()] == ITEMS


def test_snowplow_trailing_empty_columns_are_ignored(save):
    padded = b"".join(line + b"\t\t\r\n" for line in read_lines("events/snowplow.tsv"))
    clean = read_events(FORMATS / "events/snowplow.tsv", format="snowplow").clicks
    assert read_events(save(padded), format="snowplow").clicks.equals(clean)


def test_ga4_placeholder_item_id_is_rejected(save):
    text = (FORMATS / "events/ga4-bigquery.jsonl").read_text()
    result = read_events(save(text.replace('"007"', '"(not set)"')), format="ga4")
    assert "(not set)" not in result.clicks["item_id"]
    assert list(result.report.rejected) == ["item_id (items[].item_id) is missing"]
