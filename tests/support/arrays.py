"""Plain Python values to and from the flat arrays that kernels read."""

import numpy as np
from hypothesis import strategies as st

from yoda_stream.domain.feature_matrix import CART, EVENT, PURCHASE, UNKNOWN_VIEW_MS, VIEW
from yoda_stream.kernels.sparse_lists import DECODED, SparseLists

N_ITEMS = 6
_STEP = st.tuples(
    st.sampled_from([0, 0, 1000, 45_000, 2**40]),  # since the event before
    st.integers(0, N_ITEMS - 1),
    st.sampled_from([UNKNOWN_VIEW_MS, UNKNOWN_VIEW_MS, 0, 7000, 2**31 - 1]),
    st.sampled_from([VIEW, VIEW, CART, PURCHASE, PURCHASE]),
)


def _build_events(steps):
    events = np.array(steps, EVENT)
    events["ts"] = np.cumsum(events["ts"])
    return events


def _drop_repeated_lines(events):
    """An order that names an item twice in a row leaves open whose view time comes after it."""
    is_repeated = (np.diff(compute_positions(events)) == 0) & (np.diff(events["item"]) == 0)
    return events[np.append(True, ~is_repeated)]


SESSION = st.lists(_STEP, min_size=1, max_size=14).map(_build_events).map(_drop_repeated_lines)
SESSIONS = st.lists(SESSION, min_size=1, max_size=8)
SEED = st.integers(0, 2**32)


def make_views(items):
    return _build_events([(1000, item, UNKNOWN_VIEW_MS, VIEW) for item in items])


def concatenate_sessions(sessions):
    """Return `event_ptr` and `events`."""
    return np.cumsum([0, *map(len, sessions)]), np.concatenate(sessions)


def compute_positions(events):
    """Count steps from 0. The lines of one order are one step."""
    is_purchase = events["kind"] == PURCHASE
    same_order = is_purchase[1:] & is_purchase[:-1] & (np.diff(events["ts"]) == 0)
    return np.cumsum([0, *~same_order]).tolist()


def pack_lists(lists):
    """Take, for each list, its items and their coded weights."""
    return SparseLists(
        np.cumsum([0, *map(len, lists)]),
        np.array([item for weights_by_item in lists for item in weights_by_item], np.int32),
        np.array(
            [code for weights_by_item in lists for code in weights_by_item.values()], np.uint8
        ),
    )


def unpack_lists(lists):
    """Return, for each list, its items and their decoded weights."""
    return [
        dict(zip(lists.items[a:b].tolist(), DECODED[lists.weights[a:b]].tolist(), strict=True))
        for a, b in zip(lists.ptr[:-1], lists.ptr[1:], strict=True)
    ]


def assert_coded(actual, expected):
    """A weight is stored as its fourth root in one byte."""
    np.testing.assert_allclose(
        np.power(actual, 0.25), np.minimum(expected, 1) ** 0.25, atol=0.51 / 255
    )


def compute_reference_planes(cells, weights):
    """Return the weighted hits, recency and view time of each (previous, item) of one FM."""
    planes = {}
    for cell in cells:
        intent = 1 if cell["kinds"] == 1 << VIEW else 2
        hits = cell["hits"]
        steps_back = cells[-1]["last"] - cell["last"]
        view_ms = cell["view_ms"]
        attention = view_ms / (view_ms + 20_000) if view_ms else 0.5
        values = [intent * hits / (hits + 1), 2 / (2 + steps_back), attention, 0]
        planes[int(cell["previous"]), int(cell["item"])] = np.array(values) * weights
    return planes
