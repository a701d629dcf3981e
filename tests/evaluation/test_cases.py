import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from yoda_stream.domain.click_frame import from_clicks
from yoda_stream.domain.types import Click, Item
from yoda_stream.evaluation.cases import NO_TARGET, ProductEncoder, build_cases
from yoda_stream.evaluation.metrics import (
    compute_next_click_metrics,
    compute_top_n_metrics,
    estimate_mean,
)
from yoda_stream.evaluation.splits import (
    compute_default_cutoff_ms,
    group_by_user,
    has_published_split,
)

STEPS = st.lists(st.tuples(st.sampled_from("xyz"), st.sampled_from("abcd"), st.integers(0, 8)))


@given(STEPS)
def test_each_click_with_a_successor_is_a_case(steps):
    times = np.cumsum([gap for _, _, gap in steps]).tolist()
    clicks = [Click(key, item, ts) for (key, item, _), ts in zip(steps, times, strict=True)]
    products = ProductEncoder([Item("a", group_id="g"), Item("b", group_id="g")])
    cases = build_cases(from_clicks(clicks), products, idle_ms=10)

    expected = []
    sessions = {}
    for row, click in enumerate(clicks):
        past = sessions.get(click.session_id, [])
        if past and click.ts - clicks[past[-1]].ts > 10:
            past = []
        if past:
            product = products[click.item_id]
            seen = product in [products[clicks[earlier].item_id] for earlier in past]
            expected.append((past[-1], product, len(past), seen))
        sessions[click.session_id] = [*past, row]
    actual = cases.filter(pl.col("target") != NO_TARGET).select("target", "length", "repeat")
    assert actual.rows() == [case[1:] for case in sorted(expected)]
    assert products["a"] == products["b"] != products["c"]


@pytest.mark.parametrize("event_type", ["view", "purchase"])
def test_cases_do_not_depend_on_order_of_tied_rows(event_type):
    lines = [Click("s", f"{item:02}", 5, event_type) for item in range(20)]

    def get_serving_order(tied_clicks):
        clicks = from_clicks([Click("s", "y", 4), *tied_clicks, Click("s", "z", 6)])
        cases = build_cases(clicks, ProductEncoder([]), 10)
        return [cases["item_id"][0], *cases["target_id"]]

    assert get_serving_order(lines) == get_serving_order(lines[::-1])
    first, *tied_ids, last = get_serving_order(lines)
    assert (first, last) == ("y", "z")
    assert tied_ids != sorted(tied_ids)


def test_group_by_user_includes_clicks_before_login():
    clicks = [
        Click("phone", "a", 1),
        Click("phone", "b", 2, user_id="7"),
        Click("laptop", "c", 3, user_id="7"),
        Click("7", "d", 4),
    ]
    assert group_by_user(from_clicks(clicks))["session_id"].rle_id().to_list() == [0, 0, 0, 1]


def test_late_outlier_does_not_move_the_cutoff():
    clicks = from_clicks([Click("s", "a", ts) for ts in [*range(99), 10**9]])

    assert compute_default_cutoff_ms(clicks, None) == 90
    assert compute_default_cutoff_ms(clicks, until_ms=50) == 45


def test_split_column_with_other_values_is_not_a_published_split():
    assert has_published_split(pl.DataFrame({"split": ["train", "valid", "test"]}))
    assert not has_published_split(pl.DataFrame({"split": ["control", "test"]}))


def test_metrics_match_hand_computed_values():
    next_click = compute_next_click_metrics(np.array([1, 3, 0, 0]), np.arange(4))
    top_n = compute_top_n_metrics(hits=np.array([2, 0]), n_hidden=np.array([4, 1]), top=10)

    assert [value.mean for value in next_click.values()] == pytest.approx([1 / 2, 1 / 3, 1.5 / 4])
    assert [value.mean for value in top_n.values()] == pytest.approx([0.1, 0.25, 1 / 7])


def test_intervals_cover_the_true_mean_under_session_correlation():
    random = np.random.default_rng(0)
    sessions = np.repeat(np.arange(100), 20)
    covered = np.zeros(2)
    for _ in range(400):
        hits = 1.0 * (random.random(2000) < random.beta(0.3, 0.7, 100)[sessions])
        intervals = estimate_mean(hits, sessions), estimate_mean(hits, np.arange(2000))
        covered += [interval.low <= 0.3 <= interval.high for interval in intervals]

    assert 0.92 < covered[0] / 400 < 0.98
    assert covered[1] / 400 < 0.6, "treating the cases as independent would not"


def test_confidence_interval_is_wide_for_three_sessions_without_hits():
    assert estimate_mean(np.zeros(30), np.arange(30) // 10).high > 0.5
