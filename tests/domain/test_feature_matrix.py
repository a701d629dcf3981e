import numpy as np
import pytest
from hypothesis import given

from tests.support.arrays import (
    SESSION,
    SESSIONS,
    compute_positions,
    concatenate_sessions,
    make_views,
)
from yoda_stream.domain.feature_matrix import (
    CELL,
    NO_ITEM,
    UNKNOWN_VIEW_MS,
    VIEW_TIME_CAP_MS,
    add_event,
    build_matrices,
)
from yoda_stream.limits import MAX_SESSION_EVENTS


def compute_reference_cells(events, order):
    positions = compute_positions(events)
    hits = {}
    for index, (ts, item, view_ms, kind) in enumerate(events.tolist()):
        if view_ms == UNKNOWN_VIEW_MS:
            view_ms = int(events["ts"][index + 1]) - ts if index + 1 < len(events) else 0
        segments = [(item, NO_ITEM)]
        if order == 2 and index and positions[index] > positions[index - 1]:
            segments.insert(0, (item, int(events["item"][index - 1])))
        for segment in segments:
            hits[segment] = [
                *hits.pop(segment, []),
                (positions[index], min(view_ms, VIEW_TIME_CAP_MS), kind),
            ]
    cells = []
    for segment, segment_hits in hits.items():
        steps, times, kinds = zip(*segment_hits, strict=True)
        kind_mask = sum(1 << kind for kind in set(kinds))
        cells.append((*segment, sum(times), sum(steps), len(steps), steps[0], steps[-1], kind_mask))
    return cells


@pytest.mark.parametrize("order", [1, 2])
@given(sessions=SESSIONS)
def test_cells_equal_the_reference_implementation(order, sessions):
    ptr, cells = build_matrices(*concatenate_sessions(sessions), order)

    actual = [matrix.tolist() for matrix in np.split(cells, ptr[1:-1])]
    assert actual == [compute_reference_cells(events, order) for events in sessions]


@pytest.mark.parametrize("order", [1, 2])
@given(events=SESSION)
def test_an_update_in_place_equals_a_rebuild(order, events):
    cells = np.zeros(order * len(events), CELL)
    cell_count = 0
    for index in range(len(events)):
        cell_count = add_event(cells, cell_count, events, index, order)

        assert cells[:cell_count].tolist() == compute_reference_cells(events[: index + 1], order)


def test_the_longest_session_on_one_item_overflows_no_field():
    events = make_views([3] * MAX_SESSION_EVENTS)
    events["view_ms"] = 2**31 - 1

    assert build_matrices(*concatenate_sessions([events]), 2)[
        1
    ].tolist() == compute_reference_cells(events, 2)
