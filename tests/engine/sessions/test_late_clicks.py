"""Late clicks in history, and slow clocks in lists."""

import collections

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.engine import (
    MINUTE_MS,
    START_MS,
    EngineFixture,
    get_item_ids,
    make_popular_model,
)
from tests.support.session_records import summarize_record
from yoda_stream.common.spill import SpillDirectory
from yoda_stream.domain.click_frame import from_clicks, to_clicks
from yoda_stream.domain.types import EVENT_TYPES, Click
from yoda_stream.engine.sessions import frames
from yoda_stream.engine.sessions.record_columns import decode_columns
from yoda_stream.kafka.stores.import_keys import parse_keys
from yoda_stream.kernels.packed import PackedBytes
from yoda_stream.training.history_reader import sort_records

HOUR_MS = 60 * MINUTE_MS
IDLE_MS = 30 * MINUTE_MS
MODEL = make_popular_model(list("abcdefxyz"))


class RestartingEngine(EngineFixture):
    """Commits to compacted topics and restores from them after each click."""

    def __init__(self, **settings):
        super().__init__(MODEL, **settings)
        self.changelog = {}
        self.history = {}

    def commit(self):
        changes = self.sessions.drain_changes(0)
        self.changelog.update(changes.sessions)
        self.history.update(changes.ended)

    def send_clicks(self, clicks, *args):
        messages = super().send_clicks(clicks, *args)
        self.commit()
        self.sessions.drop_partition(0)
        self.restore_changelog(0, list(self.changelog.items()))
        return messages

    def end_sessions(self):
        self.sessions.expire_idle(0, START_MS + HOUR_MS)
        self.commit()
        assert not any(self.changelog.values())

    def read_clicks(self):
        return to_clicks(frames.decode_sessions([*self.changelog.items(), *self.history.items()]))


def make_order(ts, item_ids="abcde"):
    return [Click("s", item_id, ts, "purchase") for item_id in item_ids]


def make_views(first_ts, item_ids="abcdef"):
    return [Click("s", name, first_ts + 5000 * index) for index, name in enumerate(item_ids)]


def get_triggers(engine, clicks):
    return "".join(engine.send_clicks([click])[0]["trigger"] for click in clicks)


def test_the_lines_of_each_late_order_become_one_history_record():
    engine = RestartingEngine()
    orders = [make_order(START_MS - hours * HOUR_MS, "abcaa") for hours in (2, 1)]
    live = Click("s", "x", START_MS)
    lines = [line for pair in zip(*orders, strict=True) for line in pair]
    assert get_triggers(engine, [live, *lines]) == "x" * 11
    assert engine.sessions.list_recent([0], 9) == [("s", 1, START_MS)]
    assert engine.read_clicks() == [*orders[0], *orders[1], live]
    engine.end_sessions()
    assert engine.read_clicks() == [*orders[0], *orders[1], live]
    assert sorted(summarize_record(record).n_events for record in engine.history.items()) == [
        1,
        5,
        5,
    ]


def test_an_order_split_by_the_end_of_its_session_keeps_every_line():
    engine = RestartingEngine()
    order = make_order(START_MS, "aab")
    for line in order:
        engine.send_clicks([line])
        engine.end_sessions()
    assert engine.read_clicks() == order


@pytest.mark.parametrize("age_ms", [-1000, 1000, HOUR_MS])
def test_an_order_longer_than_the_event_limit_keeps_every_line(age_ms):
    engine = RestartingEngine()
    order = make_order(START_MS - age_ms, map(str, range(650)))
    current = make_order(START_MS, [f"current {index}" for index in range(200)])
    for clicks in (current, order[:250], order[250:]):
        engine.send_clicks(clicks)
    engine.end_sessions()
    assert engine.read_clicks() == sorted(current + order, key=lambda click: click.ts)


def test_an_imported_order_longer_than_the_event_limit_keeps_every_line():
    order = make_order(START_MS, map(str, range(650)))
    history = dict(frames.encode_sessions(from_clicks(order), IDLE_MS))
    assert to_clicks(frames.decode_sessions(history.items())) == order
    assert set(parse_keys(list(history))["session_id"]) == {order[0].session_id}


def test_a_duplicate_of_a_late_click_gets_no_list():
    engine = RestartingEngine()
    line = Click("s", "a", START_MS - HOUR_MS, event_id="e")
    assert engine.send_clicks([Click("s", "x", START_MS), line, line])[-1] is None


def test_forgetting_a_session_id_erases_its_late_visits():
    engine = RestartingEngine()
    engine.send_clicks([Click("s", "x", START_MS), *make_order(START_MS - HOUR_MS)])
    assert engine.sessions.erase_sessions(0, ["s"]) == ["s"]
    engine.end_sessions()
    assert engine.read_clicks() == []


def test_streamed_copies_of_clicks_imported_twice_count_once():
    engine = RestartingEngine()
    clicks = make_order(START_MS, "aab") + make_views(START_MS + 1)
    other = Click("t", "a", START_MS - 1)
    engine.history.update(frames.encode_sessions(from_clicks([other, *clicks[:4]]), IDLE_MS))
    engine.history.update(frames.encode_sessions(from_clicks(clicks), IDLE_MS))
    engine.send_click("t", "a", other.ts)
    engine.send_clicks(clicks)
    assert engine.read_clicks() == [other, *clicks]


@given(
    st.lists(
        st.builds(
            Click,
            session_id=st.sampled_from("st"),
            item_id=st.sampled_from("ab"),
            ts=st.integers(0, 20).map(lambda step: START_MS + 20 * MINUTE_MS * step),
            type=st.sampled_from(EVENT_TYPES),
        ),
        max_size=40,
    ),
    st.sampled_from([1, 100]),
)
def test_history_holds_each_click_once_in_any_arrival_order(clicks, max_live):
    engine = RestartingEngine(sessions={"max_live": max_live})
    for click in clicks:
        engine.send_clicks([click])
    live_values = list(filter(None, engine.changelog.values()))
    engine.end_sessions()
    stored = collections.Counter(map(repr, engine.read_clicks()))
    assert stored == collections.Counter(map(repr, clicks))

    # The trainer reads sessions that end meanwhile twice, and these clicks were also imported.
    streamed = [*live_values, *engine.history.values()]
    ordered = from_clicks(clicks).sort("ts", maintain_order=True)
    imported = [value for _, value in frames.encode_sessions(ordered, IDLE_MS)]
    is_imported = pl.Series([False] * len(streamed) + [True] * len(imported), dtype=pl.Boolean)
    columns = decode_columns(PackedBytes.from_values(streamed + imported), is_imported)
    sessions = sort_records([columns], (), IDLE_MS, SpillDirectory())
    item_ids = sessions.items["item_id"].to_list()
    assert sorted(
        (ts, item_ids[item], EVENT_TYPES[kind]) for ts, item, _, kind in sessions.events.tolist()
    ) == sorted((click.ts, click.item_id, click.type) for click in clicks)


@pytest.mark.parametrize("skew_ms", [2 * MINUTE_MS, 10 * MINUTE_MS, HOUR_MS, 48 * HOUR_MS])
def test_lists_follow_a_run_of_views_from_a_slow_clock(skew_ms):
    engine = RestartingEngine(exclude="seen")
    carts = [Click("s", name, START_MS + index, "cart") for index, name in enumerate("xy")]
    views = make_views(START_MS - skew_ms)
    order = make_order(START_MS - 5 * HOUR_MS, "zz")
    assert get_triggers(engine, [carts[0], *views[:4], *order]) == "xxbcddd"
    response = engine.recommend("s")
    assert (response["trigger"], response["ts"], get_item_ids(response)) == (
        "d",
        views[3].ts,
        list("efyz"),
    )
    assert get_triggers(engine, [carts[1], *views[4:]]) == "yef"
    engine.end_sessions()
    assert engine.read_clicks() == sorted([*carts, *views, *order], key=lambda click: click.ts)


def test_a_slow_clock_with_a_full_session_keeps_the_last_200_clicks():
    engine = EngineFixture(MODEL)
    engine.send_clicks(make_views(START_MS, "x" * 200) + make_views(START_MS - HOUR_MS, "a" * 150))
    assert engine.get_clicked_items("s") == ["x"] * 50 + ["a"] * 150


@pytest.mark.parametrize(
    "late_clicks",
    [
        make_views(START_MS - 40_000),
        make_views(START_MS - HOUR_MS)[::-1],
        make_views(START_MS - HOUR_MS, "a") + make_order(START_MS - HOUR_MS + 1),
    ],
)
def test_other_late_clicks_do_not_become_the_trigger(late_clicks):
    assert set(get_triggers(EngineFixture(MODEL), [Click("s", "x", START_MS), *late_clicks])) == {
        "x"
    }


@pytest.mark.parametrize("delivered", ["", "a", "b", "ab", "aba"])
def test_the_last_viewed_item_is_the_trigger(delivered):
    engine = EngineFixture(MODEL)
    engine.send_clicks(make_views(START_MS, delivered))
    assert engine.recommend("s", viewed=list("aba"))["trigger"] == "a"


def test_views_that_several_producers_interleave_are_not_a_slow_clock():
    views = [Click("s", name, START_MS + 2 * MINUTE_MS * i) for i, name in enumerate("abcdefxyz")]
    triggers = get_triggers(RestartingEngine(), views[2::3] + views[1::3] + views[::3])
    assert triggers == "cfz" + "z" * 6
