import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.arrays import (
    N_ITEMS,
    SEED,
    SESSIONS,
    assert_coded,
    compute_positions,
    concatenate_sessions,
    make_views,
    pack_lists,
    unpack_lists,
)
from yoda_stream.domain.feature_matrix import PURCHASE, VIEW
from yoda_stream.kernels.sparse_lists import DECODED, SparseLists
from yoda_stream.models import cooccurrence
from yoda_stream.models.cooccurrence import CHANNELS, EARLIER, LATER, NEXT, RECENT, TOGETHER
from yoda_stream.models.yoda.serving.feature_layout import N_AFFINITIES
from yoda_stream.models.yoda.serving.tables import WISH_LIST_LENGTH
from yoda_stream.models.yoda.training.fine_clusters import build_fine_lists


def build_index(sessions, item_count=N_ITEMS, long_term=None, short_term=None, sequence=True):
    ones = np.ones(len(sessions))
    weights = (ones if values is None else values for values in (long_term, short_term))
    return cooccurrence.build_cooccurrence_index(
        *concatenate_sessions(sessions), item_count, *weights, sequence
    )


def compute_dense_channels(index, content=None):
    """Return the fine clusters as a dense [item, other, channel]."""
    item_count = len(index.item_ptr) - 1
    items = np.arange(item_count, dtype=np.int32)
    lists, channels, _ = build_fine_lists(
        index,
        cooccurrence.build_transition_lists(index, items, np.diff(index.item_ptr)),
        content or SparseLists.empty(item_count),
        (SparseLists.empty(item_count),) * N_AFFINITIES,
        items,
    )
    dense = np.zeros((item_count, item_count, CHANNELS))
    dense[np.repeat(range(item_count), np.diff(lists.ptr)), lists.items] = DECODED[channels]
    return dense


def compute_reference_channels(sessions, long_term, short_term, sequence):
    votes = np.zeros((N_ITEMS, N_ITEMS, CHANNELS))
    for events, long_term_weight, short_term_weight in zip(
        sessions, long_term, short_term, strict=True
    ):
        items = events["item"].tolist()
        positions = compute_positions(events)
        damping = len(events) ** (-0.7)
        hits = np.array([items.count(i) for i in items])
        visit_weights = np.where(events["kind"] == VIEW, 1, 2) * np.minimum(np.sqrt(hits), 2) / hits
        for a, b in np.ndindex(len(items), len(items)):
            gap = positions[b] - positions[a]
            proximity = sequence / abs(gap) if 0 < abs(gap) <= 8 else 0
            vote = np.zeros(CHANNELS)
            vote[[NEXT, LATER, EARLIER]] = (
                long_term_weight * proximity * np.array([gap == 1, gap > 0, gap < 0])
            )
            vote[TOGETHER] = long_term_weight * damping
            vote[RECENT] = short_term_weight * damping * (0.5 + 2 * proximity * (gap > 0))
            votes[items[a], items[b]] += (
                vote * visit_weights[a] * visit_weights[b] * (items[a] != items[b])
            )
    return votes / (votes.sum(axis=1, keepdims=True) + cooccurrence.CHANNEL_PRIORS + 1e-30)


@given(SESSIONS, st.booleans(), SEED)
def test_counted_channels_match_reference(sessions, sequence, seed):
    weights = np.random.default_rng(seed).uniform(0.1, 1, (2, len(sessions)))
    actual = compute_dense_channels(build_index(sessions, N_ITEMS, *weights, sequence))

    counted = [NEXT, LATER, TOGETHER, EARLIER, RECENT]
    assert_coded(
        actual[..., counted], compute_reference_channels(sessions, *weights, sequence)[..., counted]
    )


@given(SESSIONS, st.integers(1, N_ITEMS))
def test_direct_list_holds_the_top_items_of_the_mix(sessions, limit):
    ones = np.ones(len(sessions))
    mixed = compute_reference_channels(sessions, ones, ones, True) @ cooccurrence.FORWARD_MIX
    lists = unpack_lists(
        cooccurrence.build_direct_lists(build_index(sessions), cooccurrence.FORWARD_MIX, limit)
    )

    for actual, expected in zip(lists, mixed, strict=True):
        assert expected[list(actual)] == pytest.approx(
            sorted(expected[expected > 0])[::-1][:limit], 1e-4
        )
        assert_coded(list(actual.values()), expected[list(actual)])


@given(SESSIONS, st.sets(st.integers(0, N_ITEMS - 1)), SEED)
def test_extracted_index_gives_the_same_lists_for_its_items(sessions, item_set, seed):
    weights = np.random.default_rng(seed).uniform(0.1, 1, (2, len(sessions)))
    index = build_index(sessions, N_ITEMS, *weights)
    items = np.array(sorted(item_set), np.int32)
    extracted = cooccurrence.extract_index(index, items)

    actual, expected = (
        cooccurrence.build_direct_lists(source, cooccurrence.FORWARD_MIX, N_ITEMS, items)
        for source in (extracted, index)
    )
    assert unpack_lists(actual) == unpack_lists(expected)
    assert len(extracted.visits) == sum(len(s) for s in sessions if item_set & set(s["item"]))


def test_random_walk_reaches_items_without_cooccurrence():
    first = compute_dense_channels(
        build_index([make_views([item, item + 1]) for item in range(N_ITEMS - 1)])
    )[0]

    assert np.flatnonzero(first[:, TOGETHER]).tolist() == [1]
    assert np.flatnonzero(first[:, cooccurrence.TWO_HOPS]).tolist() == [2]
    assert np.flatnonzero(first[:, cooccurrence.THREE_HOPS]).tolist() == [1, 3]


def test_content_matches_are_merged_except_the_item_itself():
    content = pack_lists([{0: 255, 5: 128}] + [{}] * (N_ITEMS - 1))
    first = compute_dense_channels(build_index([make_views([0, 1, 0])]), content)[0]

    assert np.flatnonzero(first.any(axis=1)).tolist() == [1, 5]
    assert first[5, cooccurrence.CONTENT] == DECODED[128]


def test_basket_lines_have_no_sequence():
    order = make_views([0, 1, 2])
    order["ts"] = 0
    order["kind"] = PURCHASE
    actual = compute_dense_channels(build_index([order]))

    assert not actual[..., [NEXT, LATER, EARLIER]].any()
    assert actual[0, 1, TOGETHER] == actual[0, 2, TOGETHER] == actual[2, 0, TOGETHER] > 0


def test_long_wish_list_is_truncated_to_its_top_items():
    other_count = 2 * WISH_LIST_LENGTH
    frequent = range(2, other_count + 1, 2)
    sessions = [make_views([0, other]) for other in [*range(1, other_count + 1), *frequent]]

    assert np.flatnonzero(
        compute_dense_channels(build_index(sessions, other_count + 1))[0, :, NEXT]
    ).tolist() == [*frequent]
