"""Reading in blocks and buckets gives the result of reading a file whole."""

import gzip
import json

import polars as pl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from yoda_stream.common import frame_buckets
from yoda_stream.common.spill import SpillDirectory
from yoda_stream.errors import InputError
from yoda_stream.inputs.files import discovery, event_store
from yoda_stream.inputs.files.load import read_event_store
from yoda_stream.settings.inputs import InputSettings

START_MS = 1_750_000_000_000
BLOCK_BYTES = 150
CSV_HEADER = "session_id,item_id,ts,event_id,note"
CSV_LINES = st.one_of(
    st.builds(
        "s{},é{},{},{},{}".format,
        st.integers(0, 5),
        st.integers(0, 3),
        st.one_of(st.integers(START_MS, START_MS + 5), st.just("never")),
        st.sampled_from(["", "", "e1", "e2"]),
        st.sampled_from(["", '"a,b"', '"two\nlines"', '"open', '5" nail', 'end"', "a\rb"]),
    ),
    st.sampled_from(["", CSV_HEADER, "a,b,c,d,e,f,g", "Total,1"]),
)
RECORDS = [
    {"session_id": f"s{n % 7}", "item_id": f"é{n % 5}", "ts": START_MS + n % 11, "note": "},{"}
    for n in range(60)
]
RECORDS[40]["item_id"] = None
NESTED_RECORDS = [record | {"lines": [{"a": 1}, {"a": 2}]} for record in RECORDS]
CSV_TEXT = pl.DataFrame(RECORDS).write_csv()


def read_outcome(path, input_settings, spill):
    try:
        store = read_event_store(path, input_settings, None, spill)
    except InputError as error:
        return pl.DataFrame(), str(error)
    buckets = list(store.iterate_buckets())
    clicks = store.collect_clicks()
    assert sum(bucket["session_id"].n_unique() for bucket in buckets) == len(
        set(clicks["session_id"])
    )
    return clicks, store.report


def assert_same_in_parts(directory, data, **inputs):
    """Return the report or the error message."""
    path = directory / "events"
    path.write_bytes(data)
    expected_clicks, expected_report = read_outcome(path, InputSettings(**inputs), None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(discovery, "EVENT_BLOCK_BYTES", BLOCK_BYTES)
        patch.setattr(discovery, "_PARQUET_SLICE_ROWS", 7)
        patch.setattr(event_store, "MAX_BUCKET_ROWS", 12)
        patch.setattr(frame_buckets, "_MAX_PENDING_ROWS", 25)
        spill = SpillDirectory(directory / "spill", min_bytes=1)
        clicks, report = read_outcome(path, InputSettings(**inputs), spill)
    assert report == expected_report
    assert_frame_equal(clicks, expected_clicks)
    return report


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(CSV_LINES, min_size=10, max_size=40), st.sampled_from(["\n", "\r\n"]))
def test_irregular_csv(tmp_path, lines, line_break):
    assert_same_in_parts(tmp_path, line_break.join([CSV_HEADER, *lines]).encode())


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(map(json.dumps, RECORDS)),
        "\n".join(json.dumps(record, indent=1) for record in RECORDS),
        json.dumps(NESTED_RECORDS),
        json.dumps(RECORDS, indent=1),
        "\ufeff" + CSV_TEXT.replace("\n", "\r"),
    ],
    ids=["json lines", "indented objects", "array", "indented array", "macintosh"],
)
def test_containers(tmp_path, text):
    report = assert_same_in_parts(tmp_path, gzip.compress(text.encode()))
    assert (report.accepted, report.rejected.total()) == (59, 1)


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_parquet(tmp_path, compress):
    pl.DataFrame(RECORDS).write_parquet(path := tmp_path / "table", row_group_size=10)
    assert assert_same_in_parts(tmp_path, compress(path.read_bytes())).accepted == 59


@pytest.mark.parametrize(("encoding", "codec"), [("utf-16", "utf-16"), ("utf-16", "utf-16-le")])
def test_encodings(tmp_path, encoding, codec):
    assert assert_same_in_parts(tmp_path, CSV_TEXT.encode(codec), encoding=encoding).accepted == 59


@pytest.mark.parametrize("valid_rows", [(), range(20, 30)])
def test_invalid_times(tmp_path, valid_rows):
    lines = [f"s{n // 3},a,{START_MS + n if n in valid_rows else 90 - n}" for n in range(60)]
    report = assert_same_in_parts(tmp_path, "\n".join(["session_id,item_id,ts", *lines]).encode())
    assert "between 1980 and today" in report.warnings[0]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (CSV_TEXT.encode() + b"s,\xff,1,\n", "line 62: not UTF-8"),
        (json.dumps(RECORDS).encode()[:-1] + b",oops]", "(byte 4"),
        (gzip.compress(CSV_TEXT.encode())[:-9], "corrupt or truncated"),
        (CSV_TEXT.replace("item_id", "thing").encode(), "item_id"),
    ],
    ids=["encoding", "array", "gzip", "header"],
)
def test_errors(tmp_path, data, message):
    assert message in assert_same_in_parts(tmp_path, data)
