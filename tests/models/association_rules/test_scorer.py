import random

import pytest
from efficient_apriori import apriori
from hypothesis import given
from hypothesis import strategies as st

from tests.support.baskets import BASKET, BASKETS, score_basket, train_scorer
from yoda_stream.errors import ModelError
from yoda_stream.models.association_rules import scorer as rules


@given(BASKETS, BASKET, st.integers(2, 4), st.sampled_from([0.2, 0.5, 1]), st.integers(1, 6))
def test_scores_equal_the_best_rules_of_an_apriori_library(
    baskets, query, min_count, confidence, length
):
    baskets = baskets + [["z"]] * min_count
    support = min_count / len(baskets)
    scorer = train_scorer(baskets, "rules", support=support, confidence=confidence, length=length)

    expected = {}
    for rule in apriori(baskets, support - 1e-9, confidence, max_length=length + 1)[1]:
        if len(rule.rhs) == 1 and set(rule.lhs) <= set(query):
            expected[rule.rhs[0]] = max(rule.confidence, expected.get(rule.rhs[0], 0))

    assert score_basket(scorer, query, allows_repeats=True) == pytest.approx(expected)


def test_rule_requires_its_whole_antecedent():
    baskets = [["tent", "stove", "gas"]] * 2 + [["tent", "mat"], ["stove", "pan"]] * 3
    scorer = train_scorer(baskets, "rules")

    assert score_basket(scorer, ["tent"])["gas"] == pytest.approx(0.4)
    assert score_basket(scorer, ["tent", "stove"])["gas"] == 1


def test_identical_long_baskets_stay_within_the_rule_limit():
    basket = [str(item) for item in range(150)]

    assert len(score_basket(train_scorer([basket, basket], "rules", support=0.01), ["7"])) == 149


@pytest.fixture
def dense_baskets(monkeypatch):
    monkeypatch.setattr(rules, "MAX_RULES", 50_000)
    monkeypatch.setattr(rules, "_DEFAULT_MAX_RULES", 50_000)
    sample = random.Random(0).sample
    return [[str(item) for item in sample(range(60), 30)] for _ in range(200)]


def test_support_that_exceeds_the_rule_limit_is_rejected(dense_baskets):
    with pytest.raises(ModelError, match=r"support = 0.01 is 2 of 200 sessions.*too many rules"):
        train_scorer(dense_baskets, "rules", support=0.01)


def test_unset_support_rises_until_the_rules_fit(dense_baskets):
    assert len(score_basket(train_scorer(dense_baskets, "rules"), ["7"])) == 59
