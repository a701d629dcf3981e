"""Validation of a candidate model before it replaces the live one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from yoda_stream.common.progress import log_step, suppress_progress
from yoda_stream.common.tasks import SERIAL_RUNNER, TaskRunner
from yoda_stream.domain.types import Item
from yoda_stream.evaluation.metrics import estimate_mean
from yoda_stream.evaluation.replay import rank_cases
from yoda_stream.kernels.array_types import Float32Array, Float64Array, Int32Array
from yoda_stream.models.history import History
from yoda_stream.models.model import Model
from yoda_stream.models.registry import fit_model
from yoda_stream.settings import Settings
from yoda_stream.training.holdout import (
    Holdout,
    count_cases,
    find_first_session_after,
    find_holdout_start,
)

MIN_CASES = 200
MIN_SESSIONS = 20
"""A comparison is conclusive only on `MIN_CASES` cases from this many sessions."""
_MIN_EVENT_RATIO = 0.8
"""Below this fraction of the live model's events, a candidate must prove non-inferiority."""
_NON_INFERIORITY_MARGIN = 0.05
"""As a fraction of the live model's MRR."""
_TRAINING_NOISE = 0.02
"""Two models of equal data may differ by this fraction of their MRR, on any number of cases."""
_MAX_NEGLIGIBLE_FRACTION = 0.02
_TOP_N = 20


class GateDecision(NamedTuple):
    """Whether the candidate passed, and the reason to show to the operator."""

    passed: bool
    reason: str
    heads: Float32Array | None = None
    """The candidate's aggregators, if it lacked so few events that the model can keep them."""


@dataclass(frozen=True)
class ServingModel:
    """The model that workers currently serve."""

    model: Model
    volume: int
    """The number of stored events when it was trained, used or not."""


@dataclass(frozen=True)
class ModelComparison:
    """Mean reciprocal ranks of two models on the same cases."""

    case_count: int
    candidate_mrr: float
    baseline_mrr: float
    low: float
    high: float
    """The bounds of the 95% interval of `candidate_mrr - baseline_mrr`."""

    @classmethod
    def from_cases(cls, candidate_cases: pl.DataFrame, baseline_cases: pl.DataFrame) -> Self:
        """Compare `candidate_cases` with `baseline_cases`, two results of `rank_holdout`."""
        if candidate_cases.is_empty():
            return cls(0, 0, 0, low=-1, high=1)
        candidate_scores = _compute_reciprocal_ranks(candidate_cases)
        baseline_scores = _compute_reciprocal_ranks(baseline_cases)
        sessions = candidate_cases["session"]
        low = -1.0
        high = 1.0
        if sessions.n_unique() >= MIN_SESSIONS:  # Fewer cannot estimate the variance.
            # Paired differences, scaled into 0 to 1, so that 0.5 means no difference.
            differences = (candidate_scores - baseline_scores + 1) / 2
            estimate = estimate_mean(differences, sessions.to_numpy())
            low = 2 * estimate.low - 1
            high = 2 * estimate.high - 1
        return cls(len(sessions), candidate_scores.mean(), baseline_scores.mean(), low, high)

    @property
    def is_clearly_worse(self) -> bool:
        """Whether the whole confidence interval is a loss beyond the noise of training."""
        return self.high < -_TRAINING_NOISE * self.baseline_mrr

    @property
    def is_non_inferior(self) -> bool:
        """Whether the whole confidence interval is above the non-inferiority margin."""
        return self.low >= -_NON_INFERIORITY_MARGIN * self.baseline_mrr

    def format_summary(self, baseline_name: str) -> str:
        """Return both scores as text, calling the baseline `baseline_name`."""
        scores = f"MRR@{_TOP_N} {self.candidate_mrr:.4f} against {self.baseline_mrr:.4f}"
        return f"{scores} for {baseline_name} on {self.case_count:,} held-out cases"


class Gate:
    """Compares a candidate, trained on `history` without its newest sessions, with `live` on those.

    `volume` counts the stored events, used or not. `catalog` and `settings` are used for both
    training and ranking. `live` is scored at once and not kept, so its memory is free for training.
    """

    def __init__(
        self,
        history: History,
        volume: int,
        catalog: Sequence[Item],
        live: ServingModel,
        settings: Settings,
    ) -> None:
        self._history = history
        self._catalog = catalog
        self._settings = settings
        self._info = info = live.model.info
        self._volumes = live.volume, volume
        holdout_start = find_holdout_start(history)
        # One device with its clock ahead must not make every later session look seen.
        seen_until_ms = min(info.data_end_ms, info.trained_ms)
        unseen_start = find_first_session_after(history, seen_until_ms, holdout_start)
        case_counts = count_cases(history, unseen_start)
        self._case_count = int(case_counts.sum())
        self._session_count = int(np.count_nonzero(case_counts))
        self._is_conclusive = self._case_count >= MIN_CASES and self._session_count >= MIN_SESSIONS
        self._split = unseen_start if self._is_conclusive else holdout_start
        self._unseen = Holdout.from_history(history, unseen_start)
        self._live_cases = self._rank_holdout(live.model, self._unseen)

    def validate_candidate(self, runner: TaskRunner = SERIAL_RUNNER) -> GateDecision:
        """Train the candidate with `runner`, and decide."""
        version = self._info.version
        live_volume, volume = self._volumes
        event_count = len(self._history.events)
        has_far_less_data = event_count < _MIN_EVENT_RATIO * self._info.n_events
        # Events past the limit are in neither model, and their number may be an estimate.
        volumes = (min(count, self._settings.compaction.max_events) for count in self._volumes)
        previous_count, current_count = (
            (self._info.n_events, event_count) if has_far_less_data else volumes
        )
        decrease = f"training data fell from {previous_count:,} events to {current_count:,}"
        # Any decrease needs evidence, or expiring history would degrade the model in small steps.
        if current_count < previous_count and not self._is_conclusive:
            return GateDecision(
                False,
                f"{decrease}; a comparison with {version} needs {MIN_CASES} unseen cases from"
                f" {MIN_SESSIONS} sessions, and has {self._case_count:,} from"
                f" {self._session_count:,}",
            )

        renumbered, _ = self._history.renumber_by_early_popularity(self._split)
        self._history.release_pages()
        earlier = renumbered.slice_sessions(0, self._split)
        held_out = Holdout.from_history(self._history, self._split)
        query_items = _find_item_rows(earlier, [held_out, self._unseen])
        with log_step("gate: training the candidate"), suppress_progress():
            candidate = fit_model(earlier, self._settings.model, runner, query_items=query_items)
        heads = candidate.arrays.get("heads")
        if len(earlier.events) < (1 - _MAX_NEGLIGIBLE_FRACTION) * event_count:
            heads = None
        candidate_cases = self._rank_holdout(candidate, self._unseen)
        live_result = ModelComparison.from_cases(candidate_cases, self._live_cases)
        reason = live_result.format_summary(version)
        if has_far_less_data and not live_result.is_non_inferior:
            return GateDecision(False, f"{decrease}, and non-inferiority is not shown: {reason}")
        if live_result.is_clearly_worse:
            return GateDecision(False, reason)
        if self._is_conclusive:
            return GateDecision(True, reason, heads)

        # Few unseen cases cannot reveal corrupt training data; the baseline can use seen ones too.
        candidate_cases = self._rank_holdout(candidate, held_out)
        del candidate
        popular = self._settings.model.model_copy(update={"algorithm": "popular"})
        baseline = fit_model(earlier, popular, runner, query_items=query_items)
        baseline_cases = self._rank_holdout(baseline, held_out)
        baseline_result = ModelComparison.from_cases(candidate_cases, baseline_cases)
        if baseline_result.is_clearly_worse:
            return GateDecision(False, baseline_result.format_summary("popular"))
        return GateDecision(
            True,
            f"{volume:,} events against {live_volume:,} for {version},"
            f" and not clearly worse on {self._case_count:,} unseen cases",
            heads,
        )

    def _rank_holdout(self, model: Model, holdout: Holdout) -> pl.DataFrame:
        return rank_holdout(model, holdout, self._catalog, self._settings)


def rank_holdout(
    model: Model, holdout: Holdout, catalog: Sequence[Item], settings: Settings
) -> pl.DataFrame:
    """Replay `holdout` through `model`, `catalog` and `settings`; return `rank_cases` of it."""
    if holdout.clicks.is_empty():
        return pl.DataFrame()
    settings = settings.model_copy(update={"top": _TOP_N})
    return rank_cases(model, holdout.clicks, catalog, settings, holdout.past)


def _find_item_rows(history: History, holdouts: Sequence[Holdout]) -> Int32Array:
    """Return the rows in `history` of the items that a replay of `holdouts` looks up."""
    frames = [frame for holdout in holdouts for frame in (holdout.clicks, holdout.past)]
    is_queried = history.items.item_ids.series.is_in(pl.concat(frames)["item_id"].implode())
    return np.flatnonzero(is_queried.to_numpy()).astype(np.int32)


def _compute_reciprocal_ranks(cases: pl.DataFrame) -> Float64Array:
    ranks = cases["rank"].to_numpy()
    return np.where(ranks, 1 / ranks.clip(1), 0)
