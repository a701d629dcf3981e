import itertools
from unittest import mock

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.support.arrays import SEED, SESSIONS, concatenate_sessions
from yoda_stream.domain.feature_matrix import CART, PURCHASE
from yoda_stream.models import session_blocks


@given(st.lists(st.integers(0, 50), max_size=20), st.integers(0, 30))
def test_even_slices_cover_every_element_once(costs, part_count):
    slices = session_blocks.split_evenly(np.cumsum([0, *costs]), part_count)

    indexes = range(len(costs))
    assert [index for part in slices for index in indexes[part]] == [*indexes]
    assert 1 <= len(slices) <= max(part_count, 1)
    limit = sum(costs) / max(part_count, 1) + max(costs, default=0)
    assert all(sum(costs[part]) <= limit for part in slices)


@given(SESSIONS, st.integers(1, 12), SEED)
def test_selections_match_reference_at_any_block_size(sessions, block_events, seed):
    event_ptr, events = concatenate_sessions(sessions)
    indexes = np.flatnonzero(np.random.default_rng(seed).random(len(sessions)) < 0.5)
    with mock.patch.object(session_blocks, "_BLOCK_EVENTS", block_events):
        ptr, taken = session_blocks.take_sessions(event_ptr, events, indexes)
        owners, selected = session_blocks.select_events(event_ptr, events, CART, PURCHASE)

    actual = [taken[start:stop].tolist() for start, stop in itertools.pairwise(ptr)]
    assert actual == [sessions[index].tolist() for index in indexes]
    assert [*zip(owners.tolist(), selected.tolist(), strict=True)] == [
        (index, event.item())
        for index, session in enumerate(sessions)
        for event in session
        if event["kind"] in (CART, PURCHASE)
    ]
