import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.experiments import Scenario
from yoda_stream.experiments.analysis import compute_purchase_moments
from yoda_stream.experiments.statistics import (
    ALPHA,
    Moments,
    detect_ratio_mismatch,
    estimate_lift,
    estimate_mean,
    estimate_traffic_factor,
)


def count_conversions(buyer_count, visitor_count):
    return Moments.from_values(np.ones(buyer_count), visitor_count)


@pytest.mark.parametrize("treatment_share", [0.5, 0.1])
def test_repeated_looks_rarely_find_a_winner_among_equal_arms(treatment_share):
    _, decision_rate = Scenario(treatment_share=treatment_share, look_count=50).measure_rates(150)
    assert decision_rate <= ALPHA


def test_a_planted_lift_is_covered_at_every_look_and_usually_found():
    miss_rate, decision_rate = Scenario(conversion_lift=0.2, look_count=50).measure_rates(150)
    assert miss_rate <= ALPHA
    assert decision_rate > 0.5


def test_one_huge_order_neither_decides_nor_hides_a_lift():
    arms = np.repeat([0, 1], [600, 300])
    revenues = np.random.default_rng(0).lognormal(4, 0.5, len(arms))
    revenues[-1] = 1e9
    moments = compute_purchase_moments([10_000, 10_000], arms, revenues)
    baseline, treatment = moments.metrics["revenue_per_visitor"]
    assert estimate_lift(treatment, baseline).high < -0.2


def test_an_arm_without_buyers_is_found_to_be_worse():
    lift = estimate_lift(count_conversions(0, 2000), count_conversions(60, 2000))
    assert lift.estimate == -1
    assert lift.high < 0


def test_a_few_buyers_give_no_interval():
    assert estimate_lift(count_conversions(9, 100), count_conversions(1, 100)).low is None


@given(st.integers(1, 500), st.integers(1, 500), st.floats(0, 1), st.floats(0, 1))
def test_an_interval_contains_its_estimate(first_size, second_size, first_rate, second_rate):
    first = count_conversions(round(first_size * first_rate), first_size)
    second = count_conversions(round(second_size * second_rate), second_size)
    for result in estimate_lift(first, second), estimate_mean(first, first.merge_with(second), 1):
        bounds = [result.low, result.estimate, result.high]
        known_bounds = [bound for bound in bounds if bound is not None]
        assert known_bounds == pytest.approx(sorted(known_bounds))


def test_the_estimated_traffic_is_just_enough():
    def estimate_low(factor):
        arms = (count_conversions(round(n * factor), round(10_000 * factor)) for n in (330, 300))
        return estimate_lift(*arms).low

    arms = count_conversions(330, 10_000), count_conversions(300, 10_000)
    factor = estimate_traffic_factor(*arms, ALPHA)
    assert estimate_low(0.9 * factor) < 0 < estimate_low(1.1 * factor)


@pytest.mark.parametrize(
    ("counts", "is_mismatch"),
    [([9050, 950], False), ([9200, 800], True), ([3, 0], False), ([0, 0], False)],
)
def test_a_sample_ratio_mismatch_is_told_from_chance(counts, is_mismatch):
    assert detect_ratio_mismatch(counts, [90, 10]) == is_mismatch
