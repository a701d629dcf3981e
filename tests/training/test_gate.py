import itertools

import polars as pl
import pytest

from yoda_stream.demo.shop import Shop
from yoda_stream.domain.click_frame import from_clicks
from yoda_stream.domain.types import Click
from yoda_stream.models.history import History
from yoda_stream.models.registry import fit_model
from yoda_stream.settings import load_settings
from yoda_stream.training import holdout
from yoda_stream.training.gate import Gate, ModelComparison, ServingModel, rank_holdout
from yoda_stream.training.holdout import Holdout, find_holdout_start

SETTINGS = load_settings(model__algorithm="yoda")


@pytest.fixture(scope="module")
def clicks():
    return Shop(300, 0).generate_history(4000, end_ms=1_750_000_000_000)


_SERVING_MODELS = {}


def train_serving_model(clicks):
    """Tests share the model of equal `clicks`."""
    key = clicks.hash_rows().sum()
    if key not in _SERVING_MODELS:
        model = fit_model(History.from_clicks(clicks), SETTINGS.model)
        _SERVING_MODELS[key] = ServingModel(model, len(clicks))
    return _SERVING_MODELS[key]


def validate_candidate(clicks, volume, catalog, live, settings):
    history = History.from_clicks(clicks, catalog)
    return Gate(history, volume, catalog, live, settings).validate_candidate()


def drop_newest_tenth(clicks):
    return clicks[: len(clicks) * 9 // 10]


def shuffle_training_items(clicks):
    """A tracker bug has scrambled the items of all that the candidate would learn from."""
    is_earlier = pl.int_range(pl.len()) < len(drop_newest_tenth(clicks))
    item = pl.col("item_id")
    return clicks.with_columns(item_id=pl.when(is_earlier).then(item.shuffle(0)).otherwise(item))


def test_candidate_equal_to_live_model_passes(clicks):
    live = train_serving_model(drop_newest_tenth(clicks))
    passed, reason, heads = validate_candidate(clicks, len(clicks), [], live, SETTINGS)
    assert passed
    assert heads is None
    assert live.model.version in reason


def test_significantly_worse_candidate_is_refused(clicks):
    live = train_serving_model(drop_newest_tenth(clicks))
    passed, reason, _ = validate_candidate(
        shuffle_training_items(clicks), len(clicks), [], live, SETTINGS
    )
    assert not passed
    assert live.model.version in reason


def test_a_collapse_in_volume_is_refused(clicks):
    passed, reason, _ = validate_candidate(
        clicks[-1000:], 1000, [], train_serving_model(clicks), SETTINGS
    )
    assert not passed
    assert reason.startswith(f"training data fell from {len(clicks):,} events to 1,000")


def test_a_small_decrease_without_unseen_cases_is_refused(clicks):
    assert not validate_candidate(
        clicks[100:], len(clicks) - 100, [], train_serving_model(clicks), SETTINGS
    ).passed


def test_a_small_decrease_passes_on_unseen_cases(clicks):
    remaining = clicks[len(clicks) * 13 // 100 :]  # 87% of the clicks, against the live 90%.
    assert validate_candidate(
        remaining, len(remaining), [], train_serving_model(drop_newest_tenth(clicks)), SETTINGS
    ).passed


@pytest.mark.parametrize("is_limited", [False, True])
def test_far_less_data_must_show_non_inferiority(clicks, is_limited):
    live = train_serving_model(drop_newest_tenth(clicks))
    recent = clicks[-1000:]
    passed, reason, _ = validate_candidate(
        recent, len(clicks if is_limited else recent), [], live, SETTINGS
    )
    assert not passed
    assert "non-inferiority is not shown" in reason
    assert live.model.version in reason


def test_candidate_with_far_less_data_passes_after_catalog_change(clicks):
    changed = Shop(300, 0).generate_history(200, end_ms=1_760_000_000_000, seed=1)
    changed = changed.with_columns(item_id="new-" + pl.col("item_id"))
    live = train_serving_model(clicks)
    passed, reason, _ = validate_candidate(changed, len(changed), [], live, SETTINGS)
    assert passed
    assert live.model.version in reason


def test_a_few_long_sessions_are_not_enough_evidence(clicks):
    rows = [
        Click(f"crawler-{session}", f"new-{index}", 1_760_000_000_000 + 1000 * session + index)
        for session in range(8)
        for index in range(150)
    ]
    assert not validate_candidate(
        from_clicks(rows), len(rows), [], train_serving_model(clicks), SETTINGS
    ).passed


def test_growing_installation_publishes_each_larger_model(clicks):
    for live_event_count, event_count in itertools.pairwise([2, 5, 20, 60, 200, 600, 2000, 6000]):
        decision = validate_candidate(
            clicks[:event_count],
            event_count,
            [],
            train_serving_model(clicks[:live_event_count]),
            SETTINGS,
        )
        assert decision.passed, decision.reason


def test_importing_older_history_replaces_a_small_model(clicks):
    assert validate_candidate(
        clicks, len(clicks), [], train_serving_model(clicks[-500:]), SETTINGS
    ).passed


def test_the_live_model_is_not_scored_on_sessions_that_it_has_seen(clicks):
    passed, reason, _ = validate_candidate(
        clicks, len(clicks), [], train_serving_model(clicks), SETTINGS
    )
    assert passed
    assert "on 0 unseen cases" in reason


def test_a_model_that_loses_to_popular_is_refused_without_unseen_cases():
    """Before the cut, a leads to b; after it, a leads to the best seller."""
    visits = [["a", "b"]] * 500 + [["c", "best"], ["d", "best"]] * 1100 + [["a", "best"]] * 300
    rows = [
        (f"s{n}", item, 1000 * n + position)
        for n, visit in enumerate(visits)
        for position, item in enumerate(visit)
    ]
    clicks = from_clicks([Click(*row) for row in rows])
    passed, reason, _ = validate_candidate(
        clicks, len(clicks), [], train_serving_model(clicks), SETTINGS
    )
    assert not passed
    assert "for popular" in reason


@pytest.mark.parametrize("event_count", [1, 2, 12])
def test_candidate_with_very_few_clicks_passes(clicks, event_count):
    assert validate_candidate(
        clicks[:event_count], event_count, [], train_serving_model(clicks[:1]), SETTINGS
    ).passed


def test_comparison_serves_returning_visitors_their_profiles(clicks):
    clicks = clicks.with_columns(visitor_id=pl.col("item_id").last().over("session_id"))
    history = History.from_clicks(clicks)
    split = find_holdout_start(history)
    model = fit_model(history.slice_sessions(0, split), SETTINGS.model)
    held_out = Holdout.from_history(history, split)
    with_profiles, without_profiles = (
        ModelComparison.from_cases(cases := rank_holdout(model, held_out, [], settings), cases)
        for settings in (SETTINGS, load_settings(profiles__enabled=False))
    )

    assert with_profiles.case_count == without_profiles.case_count
    assert with_profiles.candidate_mrr > without_profiles.candidate_mrr


@pytest.mark.parametrize(("loss", "is_refused"), [(0.01, False), (0.04, True)])
def test_a_loss_within_training_noise_is_not_clearly_worse(loss, is_refused):
    index = pl.int_range(30_000)
    baseline = pl.select(session=index, rank=1)
    candidate = baseline.with_columns(rank=(index >= loss * 30_000).cast(pl.Int32))
    comparison = ModelComparison.from_cases(candidate, baseline)
    assert comparison.high < 0
    assert comparison.is_clearly_worse == is_refused


def test_history_beyond_max_events_passes_and_lends_its_aggregators(clicks, monkeypatch):
    monkeypatch.setattr(holdout, "_MAX_HOLDOUT_EVENTS", len(clicks) // 100)
    live = ServingModel(train_serving_model(clicks).model, 10 * len(clicks))
    settings = load_settings(compaction__max_events=len(clicks))
    decision = validate_candidate(clicks, 9 * len(clicks), [], live, settings)
    assert decision.passed
    assert decision.heads.shape == live.model.arrays["heads"].shape
