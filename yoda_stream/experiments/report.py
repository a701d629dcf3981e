"""The report on one phase of an experiment, as `--json` prints it and the ledger stores it."""

from typing import Literal

import msgspec

from yoda_stream.experiments.statistics import Estimate

Metric = Literal["conversion_rate", "revenue_per_visitor", "click_through"]
METRIC_LABELS: dict[Metric, str] = {
    "conversion_rate": "conversion rate",
    "revenue_per_visitor": "revenue per visitor",
    "click_through": "click-through",
}


class LiftPoint(msgspec.Struct, frozen=True):
    """The lift in the deciding metric, from the events up to `ts`."""

    ts: int
    estimate: float | None
    low: float | None
    high: float | None


class ArmReport(msgspec.Struct, frozen=True):
    """The totals and estimates of one arm."""

    name: str
    weight: float
    visitors: int
    buyers: int
    revenue: float
    """The plain total. `revenue_per_visitor` and its lift cap each buyer's revenue."""
    impressions: int
    clicks: int
    conversion_rate: Estimate
    revenue_per_visitor: Estimate
    click_through: Estimate
    lift: dict[Metric, Estimate]
    """Relative to the baseline, for which it is empty."""
    lift_over_time: list[LiftPoint]


class ExperimentReport(msgspec.Struct, frozen=True):
    """The results of one phase, and what can be concluded from them."""

    name: str
    phase: int
    start_ms: int
    stop_ms: int | None
    computed_ms: int
    metric: Metric
    """The deciding metric: revenue per visitor, or the conversion rate if no price is known."""
    confidence: float
    revenue_cap: float
    arms: list[ArmReport]
    sample_ratio_mismatch: bool
    winner: str | None
    conclusion: str
    more_visitors_needed: int | None
    more_days_needed: float | None
    warnings: list[str]
