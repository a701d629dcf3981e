import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.engine import MINUTE_MS, START_MS, EngineFixture
from tests.support.session_records import summarize_record
from yoda_stream.domain.click_frame import from_clicks, to_clicks
from yoda_stream.domain.types import Click
from yoda_stream.engine.sessions import frames
from yoda_stream.errors import InputError

IDLE_MS = 30 * MINUTE_MS
CLICKS = [
    Click("s|1", "007", START_MS, user_id="u", view_ms=5200),
    Click("t", "CAFÉ", START_MS + 1, "cart"),
    Click("s|1", "b", START_MS + 2, "purchase", "u"),
    Click("s|1", "a", START_MS + 2, "purchase", "u"),
    Click("s|1", "a", START_MS + 3 + IDLE_MS),
]
RECORDS = sorted(frames.encode_sessions(from_clicks(CLICKS), IDLE_MS))


def test_clicks_round_trip_through_history_records():
    assert [summarize_record(record)[:5] for record in RECORDS] == [
        ("s|1", ("u",), START_MS, START_MS + 2, 3),
        ("s|1", (), START_MS + 3 + IDLE_MS, START_MS + 3 + IDLE_MS, 1),
        ("t", (), START_MS + 1, START_MS + 1, 1),
    ]
    assert RECORDS[0][0] == b"s|1|%d|%d" % (START_MS, START_MS + 2)
    assert to_clicks(frames.decode_sessions(RECORDS)) == CLICKS


def test_format_1_record_stays_readable():
    times = (5).to_bytes(8, "little")
    value = b"\x01\x01\x04\x00" + times * 5 + b'\xff\xff\xff\xff\x01"s"\n"i"\n'
    assert to_clicks(frames.decode_sessions([(b"s", value)])) == [Click("s", "i", 5, "cart")]


def test_a_click_without_consent_is_not_imported():
    clicks = from_clicks([Click("s", "a", START_MS, consent=False)])
    assert frames.encode_sessions(clicks, IDLE_MS) == []
    assert frames.decode_sessions([(b"s", None)]).schema == clicks.schema


def test_overlapping_records_of_one_session_count_once():
    shorter = frames.encode_sessions(from_clicks(CLICKS[:3]), IDLE_MS)
    for both in (shorter + RECORDS, RECORDS + shorter):
        assert to_clicks(frames.decode_sessions(both)) == CLICKS


def test_copies_that_arrive_after_their_session_ended_count_once():
    engine = EngineFixture()
    visit = [Click("s", name, START_MS + index, event_id=name) for index, name in enumerate("abc")]
    engine.send_clicks([*visit, Click("s", "d", START_MS + 2 * IDLE_MS), *visit])
    changes = engine.sessions.drain_changes(0)
    topic = dict(changes.ended + changes.sessions)
    assert frames.decode_sessions(topic.items())["item_id"].to_list() == list("abcd")


def test_record_from_a_later_release_raises_an_error():
    with pytest.raises(InputError, match=r"format 3.*upgrade"):
        EngineFixture().restore_changelog(0, [(b"s", b"\x03" + RECORDS[0][1][1:])])


def test_invalid_record_is_skipped_with_a_warning(caplog):
    engine = EngineFixture()
    engine.restore_changelog(
        0, [(b"x", b'{"not": "ours"}'), (b"t", RECORDS[2][1]), (b"\xff", None)]
    )
    assert (engine.sessions.session_count, engine.get_clicked_items("t")) == (1, ["CAFÉ"])
    assert "1 damaged" in caplog.text


@settings(max_examples=200)
@given(st.integers(1, len(RECORDS[0][1])), st.integers(0, 200), st.binary(max_size=4))
def test_damaged_record_does_not_affect_other_records(index, removed, inserted):
    value = RECORDS[0][1]
    damaged = value[:index] + inserted + value[index + removed :]
    engine = EngineFixture()
    engine.restore_changelog(0, [(b"s|1", damaged), (b"t", RECORDS[2][1])])
    assert engine.get_clicked_items("t") == ["CAFÉ"]
    assert engine.send_click("s|1", "z", START_MS + 9)["session_id"] == "s|1"
