import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from yoda_stream.domain.click_frame import from_clicks
from yoda_stream.domain.profile import PROFILE_CELL
from yoda_stream.domain.types import EVENT_TYPES, Click
from yoda_stream.models.history import History
from yoda_stream.models.persons import build_profile

HOUR_S = 3600
EVENT = st.tuples(st.sampled_from("abcde"), st.sampled_from(EVENT_TYPES))
SESSION = st.tuples(
    st.sampled_from(["phone", "laptop", "tablet"]),
    st.sampled_from([None, None, "first", "second"]),
    st.lists(EVENT, min_size=1, max_size=5),
)


def build_history(sessions):
    """Return a history of (device, user, events) an hour apart; a user shows on the last event."""
    clicks = [
        Click(
            f"s{index}",
            item_id,
            1000 * (HOUR_S * index + position),
            kind,
            user_id=user if position == len(events) - 1 else None,
            visitor_id=device,
        )
        for index, (device, user, events) in enumerate(sessions)
        for position, (item_id, kind) in enumerate(events)
    ]
    return History.from_clicks(from_clicks(clicks))


def read_profile(history, session, max_cells):
    out = np.zeros(max_cells, PROFILE_CELL)
    count = build_profile(session, history.event_ptr, history.events, history.links, out)
    return [(history.items.item_ids[item], *rest) for item, *rest in out[:count].tolist()]


def compute_reference_profile(sessions, index):
    device, user, _ = sessions[index]

    def is_readable(earlier):
        earlier_device, earlier_user, _ = sessions[earlier]
        logins = [
            user for device, user, _ in sessions[earlier:] if device == earlier_device and user
        ]
        is_anonymous_here = earlier_device == device and earlier_user is None
        return is_anonymous_here or (user is not None and logins[:1] == [user])

    cells = []
    for sessions_back, earlier in enumerate(filter(is_readable, reversed(range(index)))):
        events = sessions[earlier][2]
        age_s = HOUR_S * (index - earlier) - (len(events) - 1)
        for item_id in dict.fromkeys(item_id for item_id, _ in reversed(events)):
            kinds = [EVENT_TYPES.index(kind) for other, kind in events if other == item_id]
            bits = sum(1 << kind for kind in set(kinds))
            cells.append((item_id, age_s, sessions_back, len(kinds), bits))
    return cells


@given(st.lists(SESSION, min_size=1, max_size=10), st.integers(1, 40))
def test_profile_matches_reference(sessions, max_cells):
    history = build_history(sessions)

    for index in range(len(sessions)):
        expected = compute_reference_profile(sessions, index)[:max_cells]
        assert read_profile(history, index, max_cells) == expected


def test_overlapping_session_is_not_in_the_profile():
    clicks = [
        Click("long", "a", 0, visitor_id="device"),
        Click("short", "b", 1000, visitor_id="device"),
        Click("long", "c", 2000, visitor_id="device"),
    ]

    assert read_profile(History.from_clicks(from_clicks(clicks)), 1, 10) == []
