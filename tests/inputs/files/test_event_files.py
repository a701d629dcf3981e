"""Reading of event files, including the irregularities of spreadsheet exports."""

import gzip
import json
from datetime import UTC, datetime

import polars as pl
import pytest

from yoda_stream.domain.click_frame import to_clicks
from yoda_stream.domain.types import Click
from yoda_stream.errors import InputError
from yoda_stream.inputs.files.load import read_events
from yoda_stream.settings.inputs import InputSettings

START_MS = 1_741_078_800_000
HEADER = "session_id,item_id,ts,type\n"
ROWS = f"s1,007,{START_MS},view\ns1,CAFÉ,{START_MS + 1000},cart\n"
CLEAN = HEADER + ROWS
CLICKS = [Click("s1", "007", START_MS), Click("s1", "CAFÉ", START_MS + 1000, "cart")]
OBJECTS = [{"session_id": "s1", "item_id": c.item_id, "ts": c.ts, "type": c.type} for c in CLICKS]

FILE_VARIANTS = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "separator hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "title": "Clicks, March 2025\n\nExported today,,,\n" + CLEAN,
    "header words": "Session ID, Item-Id ,Timestamp,Event Type\n" + ROWS,
    "spaces": CLEAN.replace(",", " , "),
    "quoted": "\n".join('"' + row.replace(",", '", "') + '"' for row in CLEAN.splitlines()),
    "empty rows": CLEAN.replace("\n", "\n\n,,,\n"),
    "empty columns": "".join(f",{row},,\n" for row in CLEAN.splitlines()),
    "letter case": CLEAN.replace("view", "VIEW").replace("cart", "Cart"),
    "zeros kept by a formula": CLEAN.replace("007", '="007"'),
    "joined files": HEADER + ROWS.replace("\n", "\n" + HEADER, 1),
    "totals and a note": CLEAN + "Total,2,,\nSource: the web shop\n",
    "reversed": HEADER + "\n".join(reversed(ROWS.splitlines())),
    "JSON array": json.dumps(OBJECTS, indent=2),
    "indented JSON": "\n".join(json.dumps(record, indent=2) for record in OBJECTS),
}


@pytest.mark.parametrize("name", FILE_VARIANTS)
def test_file_variant_matches_clean_file(name, save):
    events = read_events(save(FILE_VARIANTS[name]))
    assert to_clicks(events.clicks) == CLICKS
    assert events.report.format_problems() == []


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ("s1,X,04/03/2025 09:00,view", "set inputs.time_format (line 4: '04/03/2025 09:00')"),
        (f"s1,NaN,{START_MS},view", "item_id is missing (line 4)"),
        (
            f"s1,X,Y,{START_MS},view",
            "more than the header's 4 cells; quote those that hold ',' (line 4)",
        ),
        (
            f's1,"X,{START_MS},view',
            "a quote is not closed, or a cell is over 262,144 bytes (line 4)",
        ),
    ],
)
def test_invalid_row_is_rejected_individually(row, problem, save):
    events = read_events(save(HEADER + ROWS.replace("\n", f"\n\n{row}\n", 1)))
    assert to_clicks(events.clicks) == CLICKS
    (actual_problem,) = events.report.format_problems()
    assert actual_problem.endswith(problem)


def test_line_numbers_account_for_multiline_cells(save):
    text = f'session_id,item_id,ts,note\ns1,a,{START_MS},"two\nlines"\n'
    text += f"s1,b,{START_MS},\ns1,,{START_MS},\n"
    assert read_events(save(text)).report.examples == {"item_id is missing": ["line 5"]}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "the input is empty"),
        (HEADER, "the input is empty"),
        ("visit,product\n1,2\n", "session_id and item_id are missing .*'visit, product'"),
        ("session_id,item_id,item_id\n1,2,3\n", "two columns are named"),
        (HEADER + "s1,007,45720.375,view\n", "spreadsheet's day numbers"),
        (CLEAN.encode("cp1252"), "line 3: not UTF-8"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (gzip.compress(CLEAN.encode())[:-9], "truncated"),
        (b"\x28\xb5\x2f\xfd", "zstd is not read"),
        ('{"events": []}', r"missing \(line 1: 'events'\).*\[inputs.events\]"),
        (b"PAR1 and no more", "not a complete Parquet file"),
        (b"Obj\x01\x04\x14avro.codec", "Avro is not read"),
        (b"PK\x03\x04", "save it as CSV"),
        ('[\n{"session_id": 1,', "not a valid JSON array"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_unreadable_file_names_its_cause(content, cause, save):
    with pytest.raises(InputError, match=cause):
        read_events(save(content))


def test_missing_file_is_an_error(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        read_events(tmp_path / "absent.csv")


def test_empty_directory_is_an_error(tmp_path):
    with pytest.raises(InputError, match="holds no data files"):
        read_events(tmp_path)


def test_typed_parquet_columns_are_converted(tmp_path):
    times = [datetime.fromtimestamp(click.ts / 1000, UTC) for click in CLICKS]
    table = pl.DataFrame(
        {
            "session_id": [1, 1],
            "item_id": pl.Series(["007", "CAFÉ"], dtype=pl.Categorical),
            "timestamp": times,
            "user_id": [9.0, float("nan")],
            "event_type": ["purchase", "purchase"],
            "rating": [4.0, 5.0],
        }
    )
    table.write_parquet(path := tmp_path / "events.parquet")
    assert to_clicks(read_events(path).clicks) == [
        Click("1", "007", START_MS, "purchase", "9"),
        Click("1", "CAFÉ", START_MS + 1000, "purchase"),
    ]


@pytest.mark.parametrize("writer", ["write_csv", "write_ndjson", "write_parquet"])
def test_extra_columns_stay_aligned_with_rows(writer, tmp_path):
    rows = [("b", str(START_MS + 2), "test"), ("x", "soon", "none"), ("a", "4 Mar 2025", "train")]
    table = pl.DataFrame(rows, ["item_id", "ts", "split"], orient="row")
    getattr(table.with_columns(session_id=pl.lit("s")), writer)(path := tmp_path / "events")
    clicks = read_events(path, extra_columns=["split", "absent"]).clicks
    assert clicks.select("item_id", "split").rows() == [("a", "train"), ("b", "test")]
    assert "absent" not in clicks.columns


def test_custom_mapping_applies_to_table(save):
    mapping = {"session_id": "visit.id", "item_id": "sku", "type": "what", "types": {"3": "cart"}}
    text = f"Visit.Id;SKU;What;Time\n1;007;3;{START_MS}\n1;007;4;{START_MS}\n"
    events = read_events(save(text), InputSettings(events=mapping))
    assert to_clicks(events.clicks) == [Click("1", "007", START_MS, "cart")]


def test_timestamp_can_be_joined_from_two_columns(save):
    text = "session_id,item_id,Date,Time\ns1,007,2025-03-04,09:00:00\n"
    events = read_events(save(text), InputSettings(events={"ts": "date + time"}))
    assert to_clicks(events.clicks) == CLICKS[:1]


def test_a_file_with_no_times_keeps_its_order(save):
    events = read_events(save("session_id,item_id\ns,c\ns,a\ns,b\n"))
    assert events.clicks["item_id"].to_list() == ["c", "a", "b"]
    assert events.clicks["ts"].is_unique().all()
    assert "only their order is used" in events.report.warnings[0]


def test_implausible_timestamp_is_imputed_from_adjacent_event(save):
    events = read_events(save(CLEAN + f"s2,a,{START_MS + 5000},\ns1,b,2099-01-01,\ns1,c,0,\n"))
    assert events.clicks.select("item_id", pl.col("ts") - START_MS).rows()[2:] == [
        ("b", 1000),
        ("c", 1000),
        ("a", 5000),
    ]
    assert events.report.warnings[0].startswith("2 events have no time")
