"""The vectorized and fast-path parsers agree with the per-record reference, on generated input."""

import csv
import io
import json
from datetime import datetime
from pathlib import Path

import polars as pl
import pytest
from hypothesis import assume, example, given
from hypothesis import strategies as st

from tests.support.formats import EVENT_FILES, read_objects
from yoda_stream.domain.click_frame import to_clicks
from yoda_stream.domain.types import Click
from yoda_stream.inputs.files import catalog_files, event_files
from yoda_stream.inputs.files.csv_reader import open_csv
from yoda_stream.inputs.files.discovery import InputFile
from yoda_stream.inputs.records.catalog import CatalogReader, encode_item
from yoda_stream.inputs.records.change_tracker import ChangeTracker
from yoda_stream.inputs.records.events import EventReader, encode_click
from yoda_stream.inputs.records.outcomes import RecordError
from yoda_stream.inputs.report import InputReport
from yoda_stream.settings.inputs import InputSettings

NOW_MS = 1_741_078_860_000
IDS = st.sampled_from(["007", "7", "É", 'a"b', "a,b", "a;b", "a\nb", "é" * 200, "x" * 257])
NUMBERS = st.integers(-5, 2**63 - 1) | st.sampled_from(
    [NOW_MS, NOW_MS // 1000, NOW_MS * 1000, 20250304]
)
DATETIMES = st.datetimes(datetime(1960, 1, 1), datetime(2200, 1, 1))
TIMES = st.one_of(
    NUMBERS.map(str),
    (st.floats(1e9, 2e9) | st.floats(1e12, 2e12)).map(str),
    st.builds(
        lambda value, date_separator, time_separator, digits, zone: (
            value.isoformat(time_separator, digits).replace("-", date_separator) + zone
        ),
        DATETIMES,
        st.sampled_from("--/"),
        st.sampled_from("T "),
        st.sampled_from(["minutes", "seconds", "milliseconds", "microseconds"]),
        st.sampled_from(["", "Z", "+05:30", "-0800", "+00", " UTC", "+25:00"]),
    ),
    st.sampled_from(["04/03/2025", "2025-02-30T00:00:00Z", "2016-12-31T23:59:60Z", "1.5", "+5"]),
)
TEXT_COLUMNS = {
    "session_id": IDS,
    "item_id": IDS,
    "ts": TIMES,
    "type": st.sampled_from(["view", "Cart", "PURCHASE", "page_view"]),
    "user_id": IDS,
    "event_id": IDS,
    "view_ms": st.sampled_from(["0", "5200", "+7", "1.5", "1,200", "-1", "9999999999", "long"]),
    "consent": st.sampled_from(["true", "FALSE", "0", "perhaps"]),
}
TYPED_COLUMNS = TEXT_COLUMNS | {
    "item_id": st.integers(-5, 2**63 - 1),
    "user_id": st.sampled_from([1.0, 1.5, 2.0**53]),
    "ts": NUMBERS,
    "view_ms": st.floats(-2, 3e9),
    "consent": st.booleans(),
}
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | TIMES,
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.text(max_size=3), values),
    max_leaves=4,
)


@st.composite
def generate_tables(draw, columns):
    optional = draw(st.sets(st.sampled_from(list(columns))))
    names = [name for name in columns if name in optional | {"session_id", "item_id"}]
    row = st.fixed_dictionaries({name: columns[name] | st.none() for name in names})
    # In a table, a row with no ids is empty, and one with only words is a note.
    rows = row.filter(lambda r: r["item_id"] or r["session_id"] not in (None, "a\nb"))
    return draw(st.lists(rows, min_size=1))


def encode_csv(rows, separator=","):
    writer = csv.DictWriter(text := io.StringIO(), rows[0], delimiter=separator)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


def encode_parquet(rows):
    pl.DataFrame(rows, infer_schema_length=None).write_parquet(buffer := io.BytesIO())
    return buffer.getvalue()


def assert_matches_record_reader(data, rows, **settings):
    reader = EventReader(InputSettings(**settings))
    expected = InputReport("", "")
    report = InputReport("", "")
    outcomes = [
        outcome for row in rows for outcome in reader.read_message(json.dumps(row).encode(), None)
    ]
    for outcome in outcomes:
        if type(outcome) is not Click:
            expected.add_outcome("", outcome)
    frames = event_files.read_event_file(InputFile(Path(), data), reader, report)
    clicks = [click for frame in frames for click in to_clicks(frame)]
    assert clicks == [outcome for outcome in outcomes if type(outcome) is Click]
    assert (report.skipped, report.rejected) == (expected.skipped, expected.rejected)


@given(generate_tables(TEXT_COLUMNS), st.sampled_from(",;\t"))
def test_csv_parser_matches_record_reader(rows, separator):
    # A row with only a first cell, and whitespace in that, is skipped as a note.
    cell_lists = [[row[name] for name in rows[0]] for row in rows]
    assume(all(any(others) or len((first or "").split()) < 2 for first, *others in cell_lists))
    assert_matches_record_reader(encode_csv(rows, separator), rows)


@given(generate_tables(TEXT_COLUMNS) | generate_tables(TYPED_COLUMNS))
def test_typed_containers_match_record_reader(rows):
    assert_matches_record_reader(encode_parquet(rows), rows)
    assert_matches_record_reader("\n".join(map(json.dumps, rows)).encode(), rows)


@given(st.lists(TIMES, min_size=5))
def test_text_timestamp_column_matches_record_reader(times):
    rows = [{"session_id": "s", "item_id": "i", "ts": ts} for ts in times]
    assert_matches_record_reader(encode_csv(rows), rows)


@given(st.lists(st.floats(0, 2e9) | st.floats(1e12, 2e12), min_size=1))
def test_float_timestamp_column_matches_record_reader(times):
    rows = [{"session_id": "s", "item_id": "i", "ts": ts} for ts in times]
    assert_matches_record_reader(encode_parquet(rows), rows)


@given(
    st.lists(st.datetimes(datetime(2000, 1, 1), datetime(2025, 1, 1))),
    st.sampled_from(["%d/%m/%Y %H:%M", "%m.%d.%Y", "%Y-%m-%d %H:%M:%S", "%d %b %y %H"]),
)
def test_local_timestamp_column_matches_record_reader(datetimes, pattern):
    dst_transitions = [datetime(2024, 3, 31, 2, 30), datetime(2024, 10, 27, 2, 30)]
    times = [value.strftime(pattern) for value in datetimes + dst_transitions] + ["4/3/25 9:00"]
    rows = [{"session_id": "s", "item_id": "i", "ts": ts} for ts in times]
    for time_format in (pattern, None):
        assert_matches_record_reader(
            encode_csv(rows), rows, time_format=time_format, time_zone="Europe/Paris"
        )


@given(st.integers(1, 19), st.data())
def test_fixed_width_timestamp_column_matches_record_reader(width, data):
    digits = st.text("0129", min_size=width, max_size=width) | st.just("+".ljust(width, "1"))
    rows = [{"session_id": "s", "item_id": "i", "ts": data.draw(digits)} for _ in range(2)]
    assert_matches_record_reader(encode_csv(rows), rows)


@given(generate_tables(TEXT_COLUMNS | {"ts": NUMBERS | TIMES, "view_ms": st.integers(-1, 2**32)}))
def test_read_batch_matches_read_message(rows):
    values = [json.dumps({k: v for k, v in row.items() if v is not None}).encode() for row in rows]
    clicks, indices, dropped = EventReader().read_batch(values, [NOW_MS] * len(values))
    assert dict([*zip(indices, clicks, strict=True), *dropped]) == {
        index: EventReader().read_message(value, NOW_MS)[0] for index, value in enumerate(values)
    }


@given(
    st.lists(
        st.lists(st.sampled_from(['"', ",", ",", *" a=\r\t\xa0", "NaN", "Total", "1"])).map("".join)
    )
)
@example([',, "'])
@example([',,\r"'])
@example([",\r,a"])
def test_polars_split_matches_csv_module(lines):
    data = "\n".join(["session_id,item_id,note", *lines]).encode()
    csv_file = open_csv(InputFile(Path(), data), EventReader().aliases)
    polars_report = InputReport("", "")
    reference_report = InputReport("", "")
    rows = csv_file.read_frame(polars_report, csv_file.column_names[:2]).rows()
    assert rows == [(line, *cells[:2]) for line, cells in csv_file.read_rows(reference_report)]
    assert polars_report == reference_report


@given(
    st.lists(
        st.fixed_dictionaries(
            {
                "item_id": IDS.filter(lambda text: len(text) < 257),
                "available": st.booleans(),
                "group_id": st.none() | st.just("g"),
                "category": st.none() | st.integers(0, 9),
                "price": st.none() | st.integers(0, 10**6).map(lambda cents: cents / 100),
                "year": st.none() | st.integers(1900, 2100),
                "colour": st.none() | st.sampled_from(["red", "Blue, dark"]),
            }
        ),
        min_size=1,
    )
)
def test_catalog_files_match_record_reader(rows):
    reader = CatalogReader()
    expected = [reader.read_message(None, json.dumps(row).encode()) for row in rows]
    for data in (encode_csv(rows), encode_csv(rows, ";"), encode_parquet(rows)):
        changes = catalog_files.read_catalog_file(
            InputFile(Path(), data), ChangeTracker(reader), InputReport("", ""), set()
        )
        assert list(changes) == expected
    assert [reader.read_message(None, encode_item(item)) for _, item in expected] == expected


def mutate_json(value, data):
    """Replace one part of a JSON value, at any depth."""
    if type(value) not in (dict, list) or not value or not data.draw(st.integers(0, 5)):
        return data.draw(JSON)
    key = data.draw(st.sampled_from(list(value) if type(value) is dict else range(len(value))))
    value = value.copy()
    value[key] = mutate_json(value[key], data)
    return value


@pytest.mark.parametrize("name", [name for name in EVENT_FILES if name.endswith(".jsonl")])
@given(data=st.data())
def test_clicks_of_mutated_event_round_trip(name, data):
    event = mutate_json(data.draw(st.sampled_from(read_objects(f"events/{name}"))), data)
    outcomes = EventReader(format=EVENT_FILES[name][0]).read_message(
        json.dumps(event).encode(), NOW_MS
    )
    assert outcomes
    for click in (outcome for outcome in outcomes if type(outcome) is Click):
        assert EventReader().read_message(encode_click(click), NOW_MS) == [click]


@given(data=st.data())
def test_accepted_mutated_catalog_record_round_trips(data):
    change = data.draw(st.sampled_from(read_objects("catalog/debezium.jsonl")[:3]))["value"]
    format, record = data.draw(
        st.sampled_from([("debezium", change), ("canonical", change["after"])])
    )
    try:
        _, item = CatalogReader(format=format).read_message(
            b"k", json.dumps(mutate_json(record, data)).encode()
        )
    except RecordError:
        return
    assert item is None or CatalogReader().read_message(None, encode_item(item))[1] == item
