"""Computes the report on a phase from its outcomes."""

import functools
import math
from typing import NamedTuple

import numpy as np
import polars as pl

from yoda_stream.common.clock import DAY_MS
from yoda_stream.domain.assignment import Assignment, assign_arms
from yoda_stream.domain.click_frame import IS_IMPRESSION
from yoda_stream.experiments import statistics
from yoda_stream.experiments.conclusion import find_winner, is_decided, write_conclusion
from yoda_stream.experiments.outcomes import IS_PURCHASE, LINE_HASH, OUTCOME_SCHEMA
from yoda_stream.experiments.phases import Phase
from yoda_stream.experiments.report import ArmReport, ExperimentReport, LiftPoint, Metric
from yoda_stream.experiments.statistics import Moments
from yoda_stream.kernels.array_types import Array

_CHECKPOINT_COUNT = 40
_LIFT_DECIMALS = 4
_REVENUE_DECIMALS = 6  # Removes the noise of a floating-point sum.


class PurchaseMoments(NamedTuple):
    """Each arm's moments of the two purchase metrics, and the cap on a buyer's revenue."""

    metrics: dict[Metric, list[Moments]]
    revenue_cap: float


def compute_purchase_moments(
    visitor_counts: list[int], buyer_arms: Array, buyer_revenues: Array
) -> PurchaseMoments:
    """Summarize arms of `visitor_counts`, from each buyer's `buyer_arms` and `buyer_revenues`."""
    cap = statistics.compute_revenue_cap(buyer_revenues[buyer_revenues > 0])
    conversions = []
    revenues = []
    for arm, visitor_count in enumerate(visitor_counts):
        values = np.minimum(buyer_revenues[buyer_arms == arm], cap)
        conversions.append(Moments.from_values(np.ones(len(values)), visitor_count))
        revenues.append(Moments.from_values(values, visitor_count))
    return PurchaseMoments({"conversion_rate": conversions, "revenue_per_visitor": revenues}, cap)


class OutcomeCollector:
    """Collects the outcomes of `phase` a chunk at a time, keeping 64-bit hashes in place of ids."""

    def __init__(self, phase: Phase) -> None:
        self._phase = phase
        self._assignment = Assignment.from_weights(phase.name, phase.definition.weights)
        self._visitors: list[pl.DataFrame] = []
        self._lines: list[pl.DataFrame] = []
        self._list_events: list[pl.DataFrame] = []
        self.add_outcomes(OUTCOME_SCHEMA.to_frame())

    def add_outcomes(self, outcomes: pl.DataFrame) -> None:
        """Add `outcomes`. Of two copies of a purchase line, the first keeps its price."""
        visitor = pl.col("visitor_id").hash().alias("visitor")
        visitors = outcomes.filter(~IS_IMPRESSION).group_by("visitor_id").agg(pl.col("ts").min())
        arms = assign_arms(self._assignment, visitors["visitor_id"].to_list())
        self._visitors.append(visitors.select(visitor, "ts", arm=pl.Series(arms, dtype=pl.UInt8)))
        self._lines.append(
            outcomes.filter(IS_PURCHASE).select(visitor, "ts", "revenue", line=LINE_HASH)
        )
        self._list_events.append(
            outcomes.filter(pl.col("list_id").is_not_null()).select(
                visitor,
                is_impression=IS_IMPRESSION,
                target=pl.struct("list_id", pl.when(~IS_IMPRESSION).then("item_id")).hash(),
            )
        )

    def build_report(self, now_ms: int, warnings: list[str]) -> ExperimentReport:
        """Return the report as of `now_ms`, with `warnings` about the data."""
        visitors = pl.concat(self._visitors).group_by("visitor").agg(pl.col("ts", "arm").min())
        arms = visitors.select("visitor", "arm")
        lines = pl.concat(self._lines).unique("line", keep="first").join(arms, "visitor")
        list_counts = (
            pl.concat(self._list_events)
            .unique()
            .group_by("visitor")
            .agg(impressions=pl.col("is_impression").sum(), clicks=(~pl.col("is_impression")).sum())
            .join(arms, "visitor")
        )
        if unpriced_count := lines["revenue"].null_count():
            warnings = [
                *warnings,
                f"{unpriced_count:,} of {len(lines):,} purchase lines have no price, in the event"
                " or in the catalogue, and add no revenue",
            ]
        if self._phase.number > 1:
            warnings = [
                *warnings,
                f"the experiment was changed or restarted, and this is phase {self._phase.number}"
                " alone; a returning visitor may have been in another arm before",
            ]
        analysis = _PhaseAnalysis(self._phase, now_ms, visitors, lines, list_counts)
        return analysis.build_report(warnings)


class _PhaseAnalysis:
    """The estimates from distinct `visitors`, purchase `lines` and visitors' `list_counts`."""

    def __init__(
        self,
        phase: Phase,
        now_ms: int,
        visitors: pl.DataFrame,
        lines: pl.DataFrame,
        list_counts: pl.DataFrame,
    ) -> None:
        self._phase = phase
        self._now_ms = now_ms
        self._end_ms = phase.stop_ms or now_ms
        self._lines = lines
        arms = range(len(phase.definition.arms))
        self._enrollment_times = [visitors.filter(arm=arm)["ts"].sort().to_numpy() for arm in arms]
        self._alpha = statistics.ALPHA / (len(arms) - 1)  # Bonferroni's correction.
        purchases = self._summarize_purchases(math.inf)
        self._revenue_cap = purchases.revenue_cap
        self._metric: Metric = "revenue_per_visitor"
        if len(lines) and not purchases.revenue_cap:
            self._metric = "conversion_rate"
        self._moments = purchases.metrics
        self._moments["click_through"] = [
            Moments.from_pairs(counts["clicks"].to_numpy(), counts["impressions"].to_numpy())
            for counts in (list_counts.filter(arm=arm) for arm in arms)
        ]

    def build_report(self, warnings: list[str]) -> ExperimentReport:
        phase = self._phase
        times_ms = np.linspace(phase.start_ms, self._end_ms, _CHECKPOINT_COUNT + 1, dtype=np.int64)
        checkpoints = {
            time_ms: self._summarize_purchases(time_ms).metrics[self._metric]
            for time_ms in times_ms[1:-1].tolist()
        }
        checkpoints[self._end_ms] = self._moments[self._metric]
        arms = [self._report_arm(arm, checkpoints) for arm in range(len(phase.definition.arms))]
        visitor_counts = [arm.visitors for arm in arms]
        has_mismatch = statistics.detect_ratio_mismatch(visitor_counts, phase.definition.weights)
        winner = None if has_mismatch else find_winner(arms, self._metric)
        growth = 0 if winner else None if has_mismatch else self._estimate_growth(arms)
        elapsed_days = max(self._end_ms - phase.start_ms, 0) / DAY_MS
        return ExperimentReport(
            name=phase.name,
            phase=phase.number,
            start_ms=phase.start_ms,
            stop_ms=phase.stop_ms,
            computed_ms=self._now_ms,
            metric=self._metric,
            confidence=1 - statistics.ALPHA,
            revenue_cap=self._revenue_cap,
            arms=arms,
            sample_ratio_mismatch=has_mismatch,
            winner=winner.name if winner else None,
            conclusion=write_conclusion(arms, self._metric, has_mismatch),
            more_visitors_needed=None if growth is None else round(growth * sum(visitor_counts)),
            more_days_needed=None if growth is None else growth * elapsed_days,
            warnings=warnings,
        )

    def _summarize_purchases(self, until_ms: float) -> PurchaseMoments:
        counts = [int(times.searchsorted(until_ms, "right")) for times in self._enrollment_times]
        buyers = (
            self._lines.filter(pl.col("ts") <= until_ms)
            .group_by("visitor", "arm")
            .agg(pl.col("revenue").sum())
        )
        return compute_purchase_moments(
            counts, buyers["arm"].to_numpy(), buyers["revenue"].to_numpy()
        )

    def _report_arm(self, arm: int, checkpoints: dict[int, list[Moments]]) -> ArmReport:
        def estimate_mean(metric: Metric, maximum: float = math.inf) -> statistics.Estimate:
            pooled = functools.reduce(Moments.merge_with, self._moments[metric])
            return statistics.estimate_mean(self._moments[metric][arm], pooled, maximum)

        def estimate_lift(moments: list[Moments]) -> statistics.Estimate:
            return statistics.estimate_lift(moments[arm], moments[0], self._alpha)

        lifts = {}
        lift_over_time = []
        if arm:
            lifts = {metric: estimate_lift(moments) for metric, moments in self._moments.items()}
            for time_ms, moments in checkpoints.items():
                lift = estimate_lift(moments)
                values = (lift.estimate, lift.low, lift.high)
                rounded = (value and round(value, _LIFT_DECIMALS) for value in values)
                lift_over_time.append(LiftPoint(time_ms, *rounded))
        definition = self._phase.definition.arms[arm]
        return ArmReport(
            name=definition.name,
            weight=definition.weight,
            visitors=len(self._enrollment_times[arm]),
            buyers=int(self._moments["conversion_rate"][arm].y),
            revenue=round(
                math.fsum(self._lines.filter(arm=arm)["revenue"].drop_nulls()), _REVENUE_DECIMALS
            ),
            impressions=int(self._moments["click_through"][arm].x),
            clicks=int(self._moments["click_through"][arm].y),
            conversion_rate=estimate_mean("conversion_rate", maximum=1),
            revenue_per_visitor=estimate_mean("revenue_per_visitor", self._revenue_cap),
            click_through=estimate_mean("click_through"),
            lift=lifts,
            lift_over_time=lift_over_time,
        )

    def _estimate_growth(self, arms: list[ArmReport]) -> float | None:
        """Return the further traffic, relative to that so far, that would decide one more arm."""
        baseline, *others = self._moments[self._metric]
        factors = [
            statistics.estimate_traffic_factor(moments, baseline, self._alpha)
            for moments, arm in zip(others, arms[1:], strict=True)
            if not is_decided(arm.lift[self._metric])
        ]
        return min((factor - 1 for factor in factors if factor), default=None)
