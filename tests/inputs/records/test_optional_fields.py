"""Visitor ids, prices, quantities, list ids and impressions, in every parser and preset."""

import csv
import json

import pytest

from tests.support.formats import EVENT_FILES, FORMATS
from yoda_stream.domain.click_frame import to_clicks
from yoda_stream.domain.types import Click
from yoda_stream.inputs.files.load import read_events
from yoda_stream.inputs.records.events import EventReader
from yoda_stream.inputs.records.outcomes import Skip

NOW_MS = 1_741_078_800_000
LINE = {"session_id": "s", "item_id": "i", "ts": NOW_MS, "type": "purchase"}


def read_event(reader, event):
    clicks, _, dropped = reader.read_batch([json.dumps(event).encode()], [NOW_MS])
    return [*clicks, *(outcome for _, outcome in dropped)]


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("price", 19.99, 19.99),
        ("price", "19,99 €", 19.99),
        ("price", "free", None),
        ("price", "1,299", None),
        ("price", 1e12, None),
        ("quantity", 0.5, 0.5),
        ("quantity", -1, None),
        ("visitor_id", 7, "7"),
        ("visitor_id", "v" * 257, None),
        ("list_id", "x" * 257, None),
    ],
    ids=lambda value: str(value)[:12],
)
def test_invalid_value_is_dropped_and_counted(name, value, expected, tmp_path):
    reader = EventReader()
    click = Click(**LINE, **{name: expected})
    assert read_event(reader, LINE | {name: value}) == [click]
    assert reader.dropped_values == ({} if expected else {name: 1})

    with (path := tmp_path / "events.csv").open("w") as file:
        csv.writer(file).writerows([[*LINE, name], *[[*LINE.values(), value]] * 2])
    result = read_events(path)
    assert to_clicks(result.clicks) == [click, click]
    warning = f"2 events were kept without their invalid {name}"
    assert (warning in result.report.warnings) == (expected is None)


def test_impression_needs_a_list_id_and_no_item_id(tmp_path):
    impression = {"session_id": "s", "ts": NOW_MS, "type": "impression"}
    expected = Click("s", "", NOW_MS, "impression", list_id="x")
    for extra_fields in ({}, {"item_id": "i"}):
        assert read_event(EventReader(), impression | extra_fields | {"list_id": "x"}) == [expected]
        skips = read_event(EventReader(), impression | extra_fields)
        assert skips == [Skip("impression without a list_id")]

    rows = f"s,,{NOW_MS},impression,x\ns,i,{NOW_MS},purchase,\n"
    (path := tmp_path / "events.csv").write_text("session_id,item_id,ts,type,list_id\n" + rows)
    result = read_events(path)
    assert to_clicks(result.clicks) == [Click(**LINE)]
    assert to_clicks(result.all_events) == [expected, Click(**LINE)]


def test_list_event_gives_one_impression_however_many_items_it_shows():
    event = {"user_pseudo_id": "v", "event_name": "view_item_list", "event_timestamp": NOW_MS}
    items = [{"item_id": name, "item_list_id": "x"} for name in "abc"]
    (click,) = read_event(EventReader(format="ga4"), event | {"items": items})
    assert (click.type, click.list_id, click.visitor_id) == ("impression", "x", "v")


@pytest.mark.parametrize("name", [name for name in EVENT_FILES if "canonical" not in name])
def test_preset_maps_visitor_and_order_lines(name):
    format, _ = EVENT_FILES[name]
    clicks = to_clicks(read_events(FORMATS / "events" / name, format=format).clicks)
    assert all(click.visitor_id for click in clicks)
    if format != "personalize":
        assert len({click.visitor_id for click in clicks}) == 2
        lines = [(click.price, click.quantity) for click in clicks if click.type == "purchase"]
        assert lines == [(15.5, 1), (8.5, 2)]
