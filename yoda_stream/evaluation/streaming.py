"""Replay in time order, retraining and refreshing trends when a worker would."""

import time
from collections.abc import Sequence

import polars as pl

from yoda_stream.common.clock import DAY_MS
from yoda_stream.common.progress import log_step, suppress_progress
from yoda_stream.domain.types import Item
from yoda_stream.evaluation.replay import ReplayEvaluator
from yoda_stream.evaluation.splits import format_time
from yoda_stream.models.history import History
from yoda_stream.models.offline import build_history, train_model
from yoda_stream.models.trends import TREND_WINDOW_MS, fit_trends
from yoda_stream.settings import Settings
from yoda_stream.settings.compaction import TimeRange


def replay_with_retraining(
    evaluator: ReplayEvaluator,
    clicks: pl.DataFrame,
    catalog: Sequence[Item],
    settings: Settings,
    since_ms: int,
) -> float:
    """Run `evaluator` from `since_ms` on; return the mean training time in seconds.

    Each model and each set of trends is fitted only to earlier `clicks`, with `catalog` and
    `settings`. The installation is assumed to have run since the first click. Of several
    compactions that fall due between two clicks, only the last runs.
    """
    compaction = settings.compaction
    idle_ms = settings.sessions.idle_ms
    first_ms = int(clicks["ts"][0])
    retention_ms = int(settings.kafka.history_days * DAY_MS)
    trend_interval_ms = max(int(1000 * compaction.trends_interval_s), 1)
    training_clicks = clicks.remove(pl.any_horizontal(False, *map(_is_within, compaction.exclude)))
    training_s: list[float] = []

    def compute_next_compaction_ms(after_ms: int) -> int:
        return after_ms + max(compaction.compute_delay_ms(after_ms - first_ms), 1)

    def retrain_model(now_ms: int) -> None:
        started = time.perf_counter()
        with (
            log_step(f"{settings.model.algorithm}: training as of {format_time(now_ms)}"),
            suppress_progress(),
        ):
            window = _slice_window(training_clicks, now_ms, retention_ms)
            history = build_history(window.tail(compaction.max_events), catalog, settings)
            model = train_model(history, settings)
        training_s.append(time.perf_counter() - started)
        if len(training_s) == 1:
            evaluator.start_engine(model, catalog, settings)
        else:
            evaluator.swap_model(model)

    trained_ms = since_ms
    retrain_model(trained_ms)
    evaluator.replay_until(since_ms)
    while (now_ms := evaluator.next_ms) is not None:
        if compute_next_compaction_ms(trained_ms) <= now_ms:
            while (due_ms := compute_next_compaction_ms(trained_ms)) <= now_ms:
                trained_ms = due_ms
            retrain_model(trained_ms)
        refreshed_ms = now_ms - (now_ms - since_ms) % trend_interval_ms
        if compaction.trends:
            recent = History.from_clicks(
                _slice_window(clicks, refreshed_ms, TREND_WINDOW_MS), (), idle_ms
            )
            evaluator.engine.set_trends(fit_trends(recent, refreshed_ms))
        evaluator.replay_until(
            min(compute_next_compaction_ms(trained_ms), refreshed_ms + trend_interval_ms)
        )
    return sum(training_s) / len(training_s)


def _is_within(time_range: TimeRange) -> pl.Expr:
    return pl.col("ts").is_between(*time_range.bounds_ms, "left")


def _slice_window(clicks: pl.DataFrame, now_ms: int, window_ms: int) -> pl.DataFrame:
    start, stop = clicks["ts"].search_sorted(pl.Series([now_ms - window_ms, now_ms]), "left")
    return clicks[start:stop]
