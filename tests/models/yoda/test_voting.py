import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.support.arrays import SEED, pack_lists, unpack_lists
from yoda_stream.models.content.embedding import HIGHEST_TERM, N_PROPERTIES
from yoda_stream.models.yoda.training.voting import vote_on_properties

N_ITEMS = 30
TERMS = np.arange(-HIGHEST_TERM, HIGHEST_TERM + 1)
BROWSED = st.dictionaries(st.integers(0, N_ITEMS - 1), st.integers(40, 255), max_size=20)


def make_properties(*terms):
    return np.repeat(np.array(terms, np.int8)[:, None], N_PROPERTIES, axis=1)


@given(st.lists(BROWSED, min_size=1, max_size=4), st.sampled_from([0.0, 0.7, 1.0]), SEED)
def test_term_with_highest_lift_is_elected(lists, self_weight, seed):
    properties = np.random.default_rng(seed).choice(TERMS, (N_ITEMS, N_PROPERTIES)).astype(np.int8)
    support = np.maximum(1 - ((properties[:, None] - TERMS[:, None]) / 3) ** 2, 0)
    favorites = vote_on_properties(pack_lists(lists), properties, self_weight)

    for cluster, browsed in enumerate(unpack_lists(pack_lists(lists))):
        voters = list(browsed)[:16]
        weights = np.zeros(N_ITEMS)
        weights[voters] = [browsed[item] for item in voters]
        weights *= (1 - self_weight) / (weights.sum() or 1)
        weights[cluster] += self_weight if voters else bool(self_weight)
        lift = np.tensordot(weights, support, 1) - support.mean(axis=0) / 2
        elected = lift[favorites[cluster] + HIGHEST_TERM, range(N_PROPERTIES)]
        has_winner = lift.max(axis=0) > 1e-4
        assert (elected > lift.max(axis=0) - 1e-4)[has_winner].all()
        assert not favorites[cluster][lift.max(axis=0) <= 0].any()


def test_one_heavy_vote_outweighs_many_light_votes():
    browsed = pack_lists([{0: 255} | dict.fromkeys(range(1, 6), 100)])

    assert (vote_on_properties(browsed, make_properties(5, *[-5] * 5), 0.0) == 5).all()


def test_rare_term_outranks_the_catalog_majority_term():
    browsed = pack_lists([dict.fromkeys(range(5), 200)])

    assert (vote_on_properties(browsed, make_properties(6, 6, *[0] * 98), 0.0) == 6).all()
