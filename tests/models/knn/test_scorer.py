import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.utils.extmath import svd_flip

from tests.support.baskets import BASKET, BASKETS, score_basket, train_scorer


def find_reference_neighbors(
    baskets, query, size, representation, unit_length, proximity, neighbourhood
):
    """The paper's formulas on a dense matrix. Returns the neighbours' baskets."""
    items = sorted(set().union(*baskets))
    rows = np.array([[item in basket for item in items] for basket in [*baskets, query]], float)
    if unit_length:
        rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    if representation == "svd":
        left, _, components = np.linalg.svd(rows[:-1], full_matrices=False)
        rows = rows @ svd_flip(left, components)[1][:4].T
    if proximity == "pearson":
        rows -= rows.mean(axis=1, keepdims=True)
    target = rows[-1]
    unselected = list(range(len(baskets)))[::-1]
    selected = []
    while len(selected) < size:
        proximities = rows[unselected] @ target / np.linalg.norm(rows[unselected], axis=1)
        selected.append(unselected.pop(np.argmax(proximities)))
        if neighbourhood == "aggregate":
            target = rows[selected].mean(axis=0)
    return [baskets[customer] for customer in selected]


@pytest.mark.parametrize("representation", ["original", "svd"])
@pytest.mark.parametrize("unit_length", [True, False])
@pytest.mark.parametrize("proximity", ["cosine", "pearson"])
@pytest.mark.parametrize("neighbourhood", ["centre", "aggregate"])
def test_each_option_matches_the_dense_reference(
    representation, unit_length, proximity, neighbourhood
):
    random = np.random.default_rng(5)
    item_distributions = random.dirichlet(np.full(150, 0.3), 4)
    # Sizes that differ, so that no two customers are equally near.
    sizes = random.permutation(np.arange(10, 55))
    all_baskets = [
        [str(item) for item in random.choice(150, size, False, item_distributions[index % 4])]
        for index, size in enumerate(sizes)
    ]
    baskets = all_baskets[:-3]
    options = {
        "representation": representation,
        "unit_length": unit_length,
        "proximity": proximity,
        "neighbourhood": neighbourhood,
    }
    scorer = train_scorer(baskets, "neighbours", size=6, dimensions=4, **options)

    for query in all_baskets[-3:]:
        counts = Counter(itertools.chain(*find_reference_neighbors(baskets, query, 6, **options)))
        expected = {item: count / 6 for item, count in counts.items() if item not in query}
        assert score_basket(scorer, query) == pytest.approx(expected)


@pytest.mark.parametrize("neighbourhood", ["centre", "aggregate"])
def test_identical_session_is_not_a_neighbor(neighbourhood):
    baskets = [["a", "b"], ["a", "b", "c"], ["a", "d", "e", "f"]]
    scorer = train_scorer(baskets, "neighbours", size=2, neighbourhood=neighbourhood)

    assert score_basket(scorer, ["a", "b"]) == dict.fromkeys("cdef", 0.5)


@given(BASKETS, BASKET, st.integers(1, 3))
def test_neighborhood_rules_equal_mined_rules_backfilled_by_frequency(baskets, query, length):
    # An item shared with the query, and one that is not, make every basket a neighbour.
    baskets = [[*basket, "x", "y"] for basket in baskets]
    query = [*query, "x"]
    options = {"rule_support": 0.2, "rule_confidence": 0.5, "rule_length": length}
    actual = score_basket(train_scorer(baskets, "neighbours", generation="rules", **options), query)

    predicted = score_basket(
        train_scorer(baskets, "rules", support=0.2, confidence=0.5, length=length), query
    )
    frequent = score_basket(train_scorer(baskets, "neighbours"), query)
    expected = {item: frequency / 2 for item, frequency in frequent.items()}
    expected |= {item: 0.5 + confidence / 2 for item, confidence in predicted.items()}
    assert actual == pytest.approx(expected, abs=0.002)


def test_only_the_newest_sessions_are_indexed():
    scorer = train_scorer([["a", "old"], ["a", "new"]], "neighbours", max_sessions=1)

    assert list(score_basket(scorer, ["a"])) == ["new"]
