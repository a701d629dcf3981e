"""Prints experiment and attribution reports for the terminal."""

import math

from yoda_stream.common.tables import print_table
from yoda_stream.experiments.attribution import AttributionReport
from yoda_stream.experiments.report import METRIC_LABELS, ExperimentReport, Metric
from yoda_stream.experiments.statistics import Estimate

_NUMBER_FORMATS: dict[Metric, str] = {
    "conversion_rate": ".2%",
    "revenue_per_visitor": ",.2f",
    "click_through": ".2%",
}
_NO_VALUE = "-"


def print_report(report: ExperimentReport) -> None:
    """Print the totals, estimates and conclusion of `report`."""
    baseline, *others = report.arms
    labels = list(METRIC_LABELS.values())
    print_table(
        ["arm", "visitors", "buyers", "revenue", *labels],
        (
            [
                arm.name,
                f"{arm.visitors:,}",
                f"{arm.buyers:,}",
                f"{arm.revenue:,.2f}",
                *(
                    _format_estimate(getattr(arm, key), spec)
                    for key, spec in _NUMBER_FORMATS.items()
                ),
            ]
            for arm in report.arms
        ),
        is_numeric=True,
    )
    print()
    print_table(
        [f"lift over {baseline.name}", *labels],
        (
            [arm.name, *(_format_estimate(arm.lift[metric], "+.1%") for metric in METRIC_LABELS)]
            for arm in others
        ),
        is_numeric=True,
    )
    print(f"\nIntervals are {report.confidence:.0%} confidence sequences, valid at every look.")
    if report.revenue_cap:
        print(f"Revenue per visitor counts at most {report.revenue_cap:,.2f} for one buyer.")
    if not report.sample_ratio_mismatch:
        print("No sample ratio mismatch was detected.")
    for warning in report.warnings:
        print(f"warning: {warning}")
    print(f"\n{report.conclusion}")
    if report.more_visitors_needed and report.more_days_needed is not None:
        days = math.ceil(report.more_days_needed)
        print(
            f"If the lift so far holds, a decision needs about {report.more_visitors_needed:,}"
            f" more visitors: up to {days:,} more day{'' if days == 1 else 's'} at this rate."
        )


def print_attribution(report: AttributionReport) -> None:
    """Print the totals by placement in `report`, and its rule."""
    print_table(
        ["placement", "impressions", "clicks", "click-through", "orders", "revenue"],
        (
            [
                totals.placement,
                f"{totals.impressions:,}",
                f"{totals.clicks:,}",
                _format_number(totals.click_through, ".2%"),
                f"{totals.orders:,}",
                f"{totals.revenue:,.2f}",
            ]
            for totals in report.placements
        ),
        is_numeric=True,
    )
    print(f"\nAll orders: {report.total_orders:,}, with revenue {report.total_revenue:,.2f}.")
    print(report.rule)
    if not report.placements:
        print("warning: no stored event has a list_id; send it with impressions and clicks")
    if report.unpriced_lines:
        print(f"warning: {report.unpriced_lines:,} purchase lines have no price and add no revenue")


def _format_number(value: float | None, spec: str) -> str:
    return _NO_VALUE if value is None else format(value, spec)


def _format_estimate(estimate: Estimate, spec: str) -> str:
    text = _format_number(estimate.estimate, spec)
    if estimate.low is None:
        return text
    return f"{text} [{_format_number(estimate.low, spec)}, {_format_number(estimate.high, spec)}]"
