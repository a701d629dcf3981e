"""Parsing of single event records, with built-in and custom mappings."""

import json
import subprocess
import sys

import msgspec
import pytest

from tests.support.formats import read_objects
from yoda_stream.domain.types import Click
from yoda_stream.errors import SettingsError
from yoda_stream.inputs.files.load import read_events
from yoda_stream.inputs.records.events import EventReader
from yoda_stream.inputs.records.outcomes import Rejection, Skip
from yoda_stream.limits import MAX_ID_LENGTH, MAX_MESSAGE_BYTES, MAX_NESTING
from yoda_stream.settings import load_settings
from yoda_stream.settings.inputs import InputSettings

NOW_MS = 1_741_078_860_000
START_MS = 1_741_078_800_000
EDGE_CASES = read_objects("edge-events.jsonl")
OUTCOMES = {"accept": Click, "skip": Skip, "reject": Rejection}


def read_outcomes(record, **settings):
    raw = record if isinstance(record, bytes) else json.dumps(record).encode()
    batch = EventReader(InputSettings(**settings)).read_batch([raw], [NOW_MS])
    return [*batch.clicks, *(outcome for _, outcome in batch.dropped)]


def build_event(**fields):
    return {"session_id": "s1", "item_id": "007", "ts": START_MS} | fields


@pytest.mark.parametrize("case", EDGE_CASES, ids=[case["case"] for case in EDGE_CASES])
def test_edge_case_has_expected_outcome(case):
    raw = None if case["raw"] is None else case["raw"].encode()
    (outcome,) = EventReader().read_message(raw, case["broker_ts"])
    batch = EventReader().read_batch([raw], [case["broker_ts"]])
    assert [*batch.clicks, *(other for _, other in batch.dropped)] == [outcome]
    if case["case"] == "duplicate event_id":  # The session store deduplicates it.
        assert outcome.event_id == "e-1"
    else:
        assert type(outcome) is OUTCOMES[case["expect"]]
    assert case.get("reading", {}).items() <= msgspec.structs.asdict(outcome).items()


def test_edge_case_file_has_expected_counts(save):
    cases = [case for case in EDGE_CASES if case["raw"] is not None]
    report = read_events(save("".join(case["raw"] + "\n" for case in cases))).report
    counts = report.accepted, report.skipped.total(), report.rejected.total()
    assert counts == tuple(sum(case["expect"] == kind for case in cases) for kind in OUTCOMES)


def test_ids_are_preserved_verbatim():
    ids = ["007", 7, "CAFÉ-CRÈME-250", 9007199254740993, 2**70]
    assert [read_outcomes(build_event(item_id=item_id))[0].item_id for item_id in ids] == list(
        map(str, ids)
    )


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (START_MS * 10**6, START_MS),
        ("1,741,078,800,000", START_MS),
        ("1741078800,25", START_MS + 250),
        ("20250304090000", START_MS),
        ("2025-03-04", START_MS - 9 * 3_600_000),
        ("2025-03-04T10:00+0100", START_MS),
        ("2025-03-04 09:00:00.5 UTC", START_MS + 500),
        ("2025/3/4 9:00", START_MS),
        ("4 Mar 2025 09:00", START_MS),
        ("04-Mar-25 09:00", START_MS),
        ("March 4, 2025 9:00 AM", START_MS),
        ("Tue Mar 04 2025 10:00:00 GMT+0100 (Central European Time)", START_MS),
        ("1997-09-20T03:05:10Z", 874_724_710_000),
    ],
)
def test_unambiguous_timestamp_is_parsed(value, expected):
    assert read_outcomes(build_event(ts=value))[0].ts == expected


@pytest.mark.parametrize(
    "value",
    ["04/03/2025", "25/03/2025", "04.03.2025", "4 Mar 09:00", "2025-03-04 9:00 CST", True, [1]],
)
def test_ambiguous_timestamp_is_rejected(value):
    assert "ISO 8601" in read_outcomes(build_event(ts=value))[0].reason


def test_time_settings_disambiguate_timestamp():
    settings = {"time_format": "%d/%m/%Y %H:%M", "time_zone": "Europe/Paris"}
    assert read_outcomes(build_event(ts="04/03/2025 10:00"), **settings)[0].ts == START_MS


def build_nested_json(depth):
    return b'{"session_id":"s","item_id":"i","x":%s}' % (b"[" * (depth - 1) + b"]" * (depth - 1))


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (build_event(item_id="x" * (MAX_ID_LENGTH + 1)), "256 characters"),
        (build_event(event_id="x" * (MAX_ID_LENGTH + 1)), "256 characters"),
        (json.dumps(build_event()).encode() + b" " * MAX_MESSAGE_BYTES, "over 262,144 bytes"),
        (build_nested_json(MAX_NESTING + 1), "nested"),
        (build_nested_json(100_000), "nested"),
        (b"\x00\x00\x00\x00\x07\x04s1\x06007", "Avro and Protobuf"),
        (b"\x0a\x02s1\x12\x03007", "Avro and Protobuf"),
        (b'{"session_id":"s","item_id":"\xe9"}', "UTF-8"),
        (b'{"session_id":"s","item_id":"\\ud800"}', "not valid JSON"),
        (build_event(ts="1.74108E+12"), "rounded by a spreadsheet"),
        (build_event(view_ms=-1), "view_ms"),
        (build_event(consent="perhaps"), "consent"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_rejection_names_its_cause(record, cause):
    assert cause in read_outcomes(record)[0].reason


def test_input_at_the_limits_is_accepted():
    assert type(read_outcomes(build_nested_json(MAX_NESTING))[0]) is Click
    assert type(read_outcomes(build_event(item_id="é" * MAX_ID_LENGTH))[0]) is Click


def test_a_reason_quotes_no_data():
    for field in ("ts", "view_ms", "consent"):
        (rejection,) = read_outcomes(build_event(**{field: "secret"}))
        assert "secret" not in rejection.reason
        assert "secret" in rejection.value


@pytest.mark.parametrize("name", ["type", "Type", "event_type", "eventType", "event", "action"])
def test_a_cancellation_is_never_a_view(name):
    assert read_outcomes(build_event(**{name: "cancel"})) == [
        Skip("type 'cancel'", is_unmapped_type=True)
    ]


CUSTOM_MAPPING = {
    "session_id": "site + who.visitor",
    "item_id": ["what.sku", "basket[].sku"],
    "ts": "times[0]",
    "type": "kind",
    "event_id": "id",
    "view_ms": "params[key=dwell].value",
    "consent": "privacy.personalise",
    "types": {"pdp": "view", "order": "purchase"},
}
EVENT = {"site": "fr", "who": {"visitor": 7}, "times": [START_MS], "id": "m1", "kind": "pdp"}


def test_custom_mapping_reads_every_field():
    params = [{"key": "page", "value": 1}, {"key": "dwell", "value": 5200}]
    event = EVENT | {"what": {"sku": "007"}, "params": params, "privacy": {"personalise": "yes"}}
    assert read_outcomes(event, events=CUSTOM_MAPPING) == [
        Click("fr:7", "007", START_MS, "view", None, "m1", 5200, True)
    ]


def test_mapped_consent_or_type_that_is_absent_is_not_assumed():
    event = EVENT | {"what": {"sku": "007"}}
    assert read_outcomes(event, events=CUSTOM_MAPPING)[0].consent is False
    assert read_outcomes(event | {"kind": None}, events=CUSTOM_MAPPING) == [
        Rejection("type (kind) is missing")
    ]


def test_order_lines_are_parsed_independently():
    order = EVENT | {"kind": "order", "basket": [{"sku": "a"}, {"sku": None}, {"sku": "a"}]}
    first, third, second = read_outcomes(order, events=CUSTOM_MAPPING)
    assert (first.event_id, third.event_id) == ("m1#0", "m1#2")
    assert second.reason == "item_id (what.sku or basket[].sku) is missing"


def test_custom_mapping_overrides_only_its_fields():
    event = read_objects("events/segment.jsonl")[3]
    event["properties"]["sku"] = "SKU-7"
    event["event"] = "Product Clicked"
    mapping = {"item_id": "properties.sku", "types": {"Product Clicked": "view"}}
    (outcome,) = read_outcomes(event, format="segment", events=mapping)
    assert (outcome.session_id, outcome.item_id) == (event["anonymousId"], "SKU-7")


def test_mapping_is_read_from_environment(monkeypatch):
    monkeypatch.setenv("YODA_INPUTS__TOPICS", "web,app")
    monkeypatch.setenv("YODA_INPUTS__EVENTS__ITEM_ID", "properties.sku")
    monkeypatch.setenv("YODA_INPUTS__EVENTS__TS", '["a", "b"]')
    inputs = load_settings().inputs
    assert inputs.topics == ("web", "app")
    assert (inputs.events.item_id, inputs.events.ts) == (("properties.sku",), ("a", "b"))


def test_a_wrong_format_or_path_is_named():
    with pytest.raises(SettingsError, match="choose from canonical, segment"):
        EventReader(format="segmnet")
    with pytest.raises(SettingsError, match="is not a path"):
        EventReader(InputSettings(events={"item_id": "a[b"}))


def test_reading_records_does_not_import_polars():
    code = (
        "import sys, yoda_stream.inputs.records.events, yoda_stream.inputs.records.catalog;"
        "sys.exit('polars' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
