import json
from pathlib import Path

import jsonschema
import polars as pl
import pytest

from tests.support.engine import EngineFixture
from tests.support.kafka import produce, read_latest_values, read_topic
from tests.support.stream import StreamFixture, make_click
from yoda_stream.cli import privacy
from yoda_stream.common.clock import get_epoch_ms
from yoda_stream.errors import BrokerError, InputError
from yoda_stream.kafka.admin.diagnostics import is_unlimited
from yoda_stream.kafka.admin.topics import TopicState
from yoda_stream.kafka.stores.erasure import NoDeadline

DAY = 86_400
LEDGER_SCHEMA = Path(__file__).parents[3] / "streams/schemas/ledger-record.json"
PAST = [
    make_click("before-login", "anonymous-item", -9 * DAY, visitor_id="tablet"),
    make_click("ann-tablet", "ann-item", -8 * DAY, visitor_id="tablet", user_id="ann@shop"),
    make_click("bob-tablet", "bob-item", -7 * DAY, visitor_id="tablet", user_id="bob@shop"),
    make_click("phone-1", "phone-item", -6 * DAY, visitor_id="phone"),
    make_click("laptop-1", "laptop-item", -5 * DAY, visitor_id="laptop"),
]


@pytest.fixture
def import_clicks(yoda, tmp_path):
    def run_import(clicks):
        pl.DataFrame(clicks).write_parquet(path := tmp_path / "past.parquet")
        return yoda("import", path)

    return run_import


@pytest.fixture
def export(yoda):
    return lambda *arguments: list(map(json.loads, yoda("export", *arguments).splitlines()))


def list_stored_items(lines):
    return {
        (line["store"], event["item_id"])
        for line in lines
        for event in line.get("events", line.get("items", ()))
    }


def read_stored_bytes(stream):
    topics = stream.names.sessions, stream.names.history, stream.names.profiles
    return b"".join(
        value
        for topic in topics
        for value in read_latest_values(stream.settings.broker, topic).values()
    )


@pytest.mark.kafka
def test_erased_people_stay_erased_through_an_import(
    kafka_settings, yoda, workers, import_clicks, export
):
    stream = StreamFixture(kafka_settings)
    import_clicks(PAST)
    workers.start()
    stream.send_clicks(
        [
            make_click("ann-live", "ann-live-item", 0, visitor_id="tablet", user_id="ann@shop"),
            make_click("phone-2", "phone-live-item", 0, visitor_id="phone"),
        ]
    )
    assert "nothing stored: 1 ('nobody')" in yoda("forget", "--visitor", "nobody")
    assert list_stored_items(export("--user", "ann@shop")) == {
        ("sessions", "ann-live-item"),
        ("history", "anonymous-item"),
        ("history", "ann-item"),
        ("profiles", "anonymous-item"),
        ("profiles", "ann-item"),
    }
    assert list_stored_items(export("--visitor", "phone")) == {
        ("sessions", "phone-live-item"),
        ("history", "phone-item"),
        ("profiles", "phone-item"),
    }

    report = yoda("forget", "--user", "ann@shop", "--visitor", "phone")
    assert "session ids found: 5\nhistory records erased: 3\n" in report
    assert "nothing stored" not in report
    never_imported = [
        make_click("work-1", "anonymous-item", -4 * DAY, visitor_id="work"),
        make_click("work-2", "ann-item", -3 * DAY, visitor_id="work", user_id="ann@shop"),
    ]
    assert "5 events skipped as `forget`" in import_clicks(PAST + never_imported)

    assert export("--user", "ann@shop", "--visitor", "phone", "--visitor", "work") == []
    stored = read_stored_bytes(stream)
    assert not any(text in stored for text in (b"ann-", b"ann@", b"phone", b"anonymous-item"))
    assert b"bob-item" in stored
    assert b"laptop-item" in stored
    ledger = read_topic(kafka_settings.broker, stream.names.models)
    records = [message.value() for message in ledger if message.key().startswith(b"erasure/")]
    assert [json.loads(value)["action"] for value in records] == ["erasure-key", *["erasure"] * 2]
    for value in records:
        jsonschema.validate(json.loads(value), json.loads(LEDGER_SCHEMA.read_text()))
        assert b"ann@shop" not in value


@pytest.mark.kafka
@pytest.mark.parametrize("user_id", ['Zoë "☃" \\ \t', "1"])
def test_forget_finds_an_id_that_is_escaped_or_short(user_id, yoda, import_clicks, export):
    ids = {"visitor_id": f"{user_id}v", "user_id": user_id}
    other = make_click("11", "1", -DAY, user_id="11")
    import_clicks([make_click(f"{user_id}|s", "mug", -DAY, **ids), other])
    expected = {("history", "mug"), ("profiles", "mug")}
    assert list_stored_items(export("--user", user_id)) == expected
    yoda("forget", "--user", user_id)
    assert not export("--session", f"{user_id}|s")
    assert list_stored_items(export("--user", "11")) == {("history", "1"), ("profiles", "1")}


@pytest.mark.kafka
def test_an_import_keeps_events_after_the_erasure(yoda, import_clicks, export):
    old = make_click("old", "old-item", 0, user_id="ann")
    import_clicks([old])
    yoda("forget", "--user", "ann")
    assert "1 events skipped as `forget`" in import_clicks([old])
    new = make_click("new", "new-item", 0, user_id="ann") | {"ts": get_epoch_ms() + 1}
    import_clicks([old, new])

    expected = {("history", "new-item"), ("profiles", "new-item")}
    assert list_stored_items(export("--user", "ann")) == expected


@pytest.mark.kafka
def test_a_users_export_holds_nothing_of_another_user(import_clicks, export, kafka_settings):
    import_clicks(
        [
            make_click("device", "ann-item", -3 * DAY, user_id="ann"),
            make_click("device", "bob-item", -2 * DAY, user_id="bob"),
            make_click("device", "ann-item", -DAY, user_id="ann"),
            make_click("device", "bob-item", -DAY + 1, user_id="bob"),
        ]
    )
    # A late click puts two users in one record.
    engine = EngineFixture()
    engine.send_click("shared", "bob-item", 2, user_id="bob")
    engine.send_click("shared", "ann-item", 1, user_id="ann")
    engine.sessions.expire_idle(0, 2**62)
    shared_records = engine.sessions.drain_changes(0).ended
    produce(kafka_settings.broker, f"{kafka_settings.namespace}.history", shared_records)
    lines = export("--user", "ann")

    assert "bob" not in json.dumps(lines)
    assert list_stored_items(lines) == {("history", "ann-item"), ("profiles", "ann-item")}
    assert sum("withheld" in line for line in lines) == 1
    assert ("history", "bob-item") in list_stored_items(export("--session", "device"))
    with pytest.raises(InputError, match="name whom to export"):
        export()


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, False),
        ({"cleanup.policy": "compact"}, False),
        ({"cleanup.policy": "delete", "retention.ms": "1000"}, False),
        ({"cleanup.policy": "delete", "retention.ms": "-1"}, True),
        ({"cleanup.policy": "compact", "max.compaction.lag.ms": str(2**63 - 1)}, True),
    ],
)
def test_only_a_reported_setting_makes_retention_unlimited(config, expected):
    assert is_unlimited(TopicState(1, 1, config)) == expected


def test_an_unreported_retention_is_unknown_and_no_error(capsys):
    privacy._print_deadlines({"clicks": 0, "history": NoDeadline.UNKNOWN})
    report = capsys.readouterr().out

    assert "history: unknown" in report
    assert "for ever" not in report
    with pytest.raises(BrokerError, match="for ever"):
        privacy._print_deadlines({"history": NoDeadline.NEVER})
