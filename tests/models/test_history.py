import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.baskets import BASKETS, make_basket_clicks
from tests.support.engine import make_item
from yoda_stream.common import frame_buckets
from yoda_stream.common.spill import SpillDirectory
from yoda_stream.demo.shop import Shop
from yoda_stream.domain.click_frame import from_clicks
from yoda_stream.domain.types import Click
from yoda_stream.models import session_sorter
from yoda_stream.models.history import History

CLICK = st.builds(
    Click,
    st.sampled_from("xyz"),
    st.sampled_from("abcde"),
    st.integers(0, 60),
    consent=st.sampled_from([True, True, False]),
)
CLICKS = st.lists(CLICK, max_size=30, unique_by=lambda click: click.ts)


def list_sessions(history):
    ids = history.items.item_ids
    return [
        [(ids[row], ts) for ts, row in history.events[start:stop][["ts", "item"]].tolist()]
        for start, stop in itertools.pairwise(history.event_ptr)
    ]


@given(CLICKS, st.integers(1, 20), st.integers(1, 6))
def test_sessions_match_a_reference_with_idle_gap_and_event_cap(clicks, idle_ms, max_events):
    sessions = []
    active_sessions = {}
    for click in sorted((click for click in clicks if click.consent), key=lambda click: click.ts):
        if (
            click.session_id not in active_sessions
            or click.ts - active_sessions[click.session_id][-1][1] > idle_ms
        ):
            active_sessions[click.session_id] = []
            sessions.append(active_sessions[click.session_id])
        active_sessions[click.session_id].append((click.item_id, click.ts))

    history = History.from_clicks(from_clicks(clicks), (), idle_ms, max_events)
    assert list_sessions(history) == [events[-max_events:] for events in sessions]


def test_rows_are_products_in_order_of_session_count():
    catalog = [
        make_item("unsold"),
        make_item("red", group_id="mug"),
        make_item("blue", group_id="mug"),
    ]
    visits = [["spam"] * 99 + ["red"], ["blue", "pot"], ["blue", "pot", "red"]]
    history = History.from_clicks(make_basket_clicks(visits), catalog)

    assert history.items.item_ids == ["blue", "pot", "spam", "unsold", "red"]
    assert history.items.get_rows().tolist() == [0, 1, 2, 3, 0]
    assert history.items.n_clicked == 3
    assert list(history.catalog) == [catalog[2], None, None, catalog[0]]


@settings(max_examples=20)
@given(BASKETS, st.integers(1, 25))
def test_renumbered_rows_do_not_leak_later_sessions(baskets, n_early_sessions):
    history = History.from_clicks(make_basket_clicks(baskets))
    n_early_sessions = min(n_early_sessions, len(baskets))
    renumbered, old_rows = history.renumber_by_early_popularity(n_early_sessions)

    assert list_sessions(renumbered) == list_sessions(history)
    assert renumbered.items.item_ids == [history.items.item_ids[row] for row in old_rows]
    assert set(renumbered.items.item_ids[: renumbered.items.n_clicked]) == set().union(
        *baskets[:n_early_sessions]
    )
    assert (np.diff(renumbered.items.popularity) <= 0).all()


def test_popularity_counts_the_events_that_the_cap_drops():
    clicks = make_basket_clicks([["a", "b", "c", "d"], ["b", "d"]])
    capped, complete = (History.from_clicks(clicks, max_events=limit) for limit in (2, 200))

    assert len(capped.events) == 4
    assert capped.items.item_ids == complete.items.item_ids
    assert capped.items.popularity.tolist() == complete.items.popularity.tolist()


@settings(max_examples=20)
@given(CLICKS, st.integers(1, 8))
def test_history_from_frames_equals_history_from_one_frame(clicks, frame_size):
    frame = from_clicks(clicks)
    expected = History.from_clicks(frame, idle_ms=10)
    actual = History.from_clicks(frame.iter_slices(frame_size), idle_ms=10)

    assert list_sessions(actual) == list_sessions(expected)
    assert actual.items.item_ids == expected.items.item_ids
    assert actual.items.popularity.tolist() == expected.items.popularity.tolist()


def test_history_sorted_on_disk_equals_history_sorted_in_memory(tmp_path, monkeypatch):
    clicks = Shop(100, 0).generate_history(1000)
    expected = History.from_clicks(clicks, max_events=5)
    monkeypatch.setattr(session_sorter, "CHUNK_EVENTS", 500)
    monkeypatch.setattr(frame_buckets, "_MAX_PENDING_ROWS", 2000)
    spill = SpillDirectory(tmp_path, min_bytes=1)
    actual = History.from_clicks(clicks.iter_slices(700), max_events=5, spill=spill)

    for name in ("event_ptr", "events", "visitors", "users"):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name))
    assert actual.items.item_ids == expected.items.item_ids
    assert actual.items.popularity.tolist() == expected.items.popularity.tolist()
