"""Visitor ids, details, impressions, trust and attachments, in the session record."""

import collections

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.support.engine import MINUTE_MS, START_MS, EngineFixture
from tests.support.session_records import summarize_record
from yoda_stream.domain.click_frame import from_clicks, to_clicks
from yoda_stream.domain.types import EVENT_TYPES, Click
from yoda_stream.engine.sessions import frames
from yoda_stream.engine.sessions.attachments import replace_attachment
from yoda_stream.engine.sessions.record_decoder import decode_records
from yoda_stream.engine.sessions.slot_table import TRUST_BITS, UNIT_BYTES

IDLE_MS = 30 * MINUTE_MS
AMOUNTS = st.none() | st.floats(0, 1e11)
LIST_IDS = st.text(min_size=1, max_size=60)


def make_impression(list_id, ts=START_MS, **fields):
    return Click("s", "", ts, "impression", list_id=list_id, **fields)


def list_trusted_users(record):
    """Bit n of `untrusted_users` is that of the nth newest user; older ones are not trusted."""
    _, value = record
    (untrusted_users,) = decode_records([value]).headers["untrusted_users"].tolist()
    newest_first = summarize_record(record).user_ids[::-1][:TRUST_BITS]
    return tuple(user for bit, user in enumerate(newest_first) if not untrusted_users >> bit & 1)[
        ::-1
    ]


def restart_engine(engine):
    restored = EngineFixture()
    restored.restore_changelog(0, engine.sessions.drain_changes(0).sessions)
    restored.sent_count = engine.sent_count
    return restored


def end_sessions(engine):
    engine.sessions.expire_idle(0, START_MS + 10 * IDLE_MS)
    return engine.sessions.drain_changes(0).ended


def decode_clicks(records):
    return to_clicks(frames.decode_sessions(records, with_impressions=True))


@settings(max_examples=30)
@given(
    st.lists(st.tuples(st.sampled_from(EVENT_TYPES), AMOUNTS, AMOUNTS, st.none() | LIST_IDS)),
    st.lists(LIST_IDS, unique=True),
)
def test_details_and_impressions_survive_a_restore(details, list_ids):
    impressions = [make_impression(list_id, visitor_id="v") for list_id in list_ids]
    clicks = [
        Click("s", "a", START_MS + 1 + index, kind, None, None, None, True, "v", *detail)
        for index, (kind, *detail) in enumerate(details)
    ]
    engine = EngineFixture()
    engine.send_clicks([*impressions, *clicks])
    engine = restart_engine(engine)
    engine.send_clicks(impressions)
    engine.recommend("s")
    expected = [replace(c, price=None, quantity=None) if c.type == "view" else c for c in clicks]
    assert decode_clicks(end_sessions(engine)) == impressions + expected


def test_impression_gets_no_list_and_does_not_change_or_extend_its_session():
    engine = EngineFixture()
    assert engine.send_clicks([make_impression("first")]) == [None]
    assert not engine.recommend("s")["known_session"]
    engine.send_click("s", "a", START_MS + 1)
    before = engine.inspect_session("s")
    late = make_impression("second", START_MS + IDLE_MS)
    engine.send_clicks([late, make_impression("third", consent=False)], 0, START_MS + IDLE_MS)
    assert engine.inspect_session("s") == before
    assert engine.sessions.expire_idle(0, START_MS + IDLE_MS + 1) == 1
    records = end_sessions(engine)
    assert [click.list_id for click in decode_clicks(records)] == ["first", None, "second"]
    assert frames.decode_sessions(records)["item_id"].to_list() == ["a"]


def test_impressions_past_the_limit_are_dropped_and_counted():
    engine = EngineFixture()
    engine.send_clicks([make_impression(f"{index:036}") for index in range(1000)])
    totals = engine.sessions.totals
    assert totals["impressions"] + totals["dropped_impressions"] == 1000
    assert 300 < len(decode_clicks(end_sessions(engine))) == totals["impressions"] < 320


@given(st.lists(st.tuples(st.integers(0, 5), st.booleans()), min_size=1, max_size=40))
def test_user_id_is_trusted_once_it_has_come_trusted(logins):
    engine = EngineFixture()
    trust_by_user = {}
    for delay_ms, (user, is_trusted) in enumerate(logins):  # Late, so that the session goes on.
        engine.send_click("s", "a", START_MS - delay_ms, user_id=str(user), user_trusted=is_trusted)
        trust_by_user[str(user)] = trust_by_user.pop(str(user), False) or is_trusted
    (record,) = end_sessions(restart_engine(engine))
    summary = summarize_record(record)
    assert summary.user_ids == tuple(trust_by_user)
    assert list_trusted_users(record) == tuple(filter(trust_by_user.get, trust_by_user))
    assert decode_clicks([record])[0].user_trusted == trust_by_user[summary.user_ids[-1]]


def test_untrusted_user_id_does_not_become_trusted_after_many_logins():
    engine = EngineFixture()
    for delay_ms, user_id in enumerate(["victim", *map(str, range(TRUST_BITS + 3)), "victim"]):
        engine.send_click(
            "s", "a", START_MS - delay_ms, user_id=user_id, user_trusted=user_id != "victim"
        )
    assert "victim" not in list_trusted_users(end_sessions(engine)[0])


def test_user_id_of_a_live_version_1_record_is_untrusted():
    ((_, value),) = frames.encode_sessions(from_clicks([Click("s", "a", 5, user_id="u")]), IDLE_MS)
    assert (value[0], list_trusted_users((b"s", value))) == (1, ("u",))
    engine = EngineFixture()
    engine.restore_changelog(0, [(b"s", value)])
    (record,) = end_sessions(engine)
    assert (summarize_record(record).user_ids, list_trusted_users(record)) == (("u",), ())


def set_attachment(engine, session_id, attachment):
    sessions = engine.sessions
    sessions.reserve_capacity(1, len(attachment))
    data = np.frombuffer(attachment, np.uint8)
    replace_attachment(sessions.store, sessions.find_slot(session_id), data)


def get_attachment(engine, session_id):
    store = engine.sessions.store
    header = store.headers[engine.sessions.find_slot(session_id)]
    data = store.data[int(header["attachment_block"]) * UNIT_BYTES :]
    return data[: header["attachment_bytes"]].tobytes()


def test_attachment_is_saved_only_with_the_live_session():
    engine = EngineFixture()
    engine.send_click("s", "a", visitor_id="s")
    attachment = bytes(range(256))
    set_attachment(engine, "s", attachment)
    engine = restart_engine(engine)
    assert get_attachment(engine, "s") == attachment
    ((_, value),) = end_sessions(engine)
    assert (value[0], len(value)) == (1, 57)
    engine.send_click("t", "a")
    assert get_attachment(engine, "t") == b""


def test_optional_blocks_are_freed():
    engine = EngineFixture()
    line = Click("s", "a", START_MS, "purchase", visitor_id="v", price=1.5, list_id="x")
    heap_sizes = []
    for _ in range(4):
        engine.send_clicks([make_impression("x"), *[line] * 450])
        set_attachment(engine, "s", b"attachment")
        lines = decode_clicks(end_sessions(engine))[1:]
        assert lines == [line] * 450
        heap_sizes.append(engine.sessions.store.allocator_state[0])
    assert heap_sizes[1] == heap_sizes[-1]


@settings(max_examples=200)
@given(st.integers(1, 160), st.integers(0, 40), st.binary(max_size=4))
def test_damaged_version_2_record_does_not_affect_other_records(index, removed, inserted):
    line = Click("s", "a", START_MS, "cart", "u", visitor_id="v", price=1.5, list_id="x")
    clicks = [make_impression("x"), line, replace(line, session_id="t")]
    (_, value), intact = sorted(frames.encode_sessions(from_clicks(clicks), IDLE_MS))
    records = [(b"s", value[:index] + inserted + value[index + removed :]), intact]
    assert clicks[-1] in decode_clicks(records)
    engine = EngineFixture()
    engine.restore_changelog(0, records)
    assert engine.send_click("s", "z", START_MS + 9)["session_id"] == "s"


@settings(max_examples=20)
@given(st.integers(150, 650), st.integers(1, 7), st.integers(0, 3))
def test_each_line_of_a_long_order_is_imported_once(line_count, item_count, shift):
    order = [Click("s", str(i % item_count), START_MS, "purchase") for i in range(line_count)]
    first_import = frames.encode_sessions(from_clicks(order), IDLE_MS)
    earlier_rows = [Click("t", "a", START_MS - 1)] * shift
    later_view = Click("s", "a", START_MS + 1)
    longer_file = [*earlier_rows, *order, later_view]
    topic = dict(first_import + frames.encode_sessions(from_clicks(longer_file), IDLE_MS))
    expected = collections.Counter(click.item_id for click in order)
    for records in (first_import, topic.items()):
        lines = [click for click in decode_clicks(records) if click.type == "purchase"]
        assert collections.Counter(click.item_id for click in lines) == expected
