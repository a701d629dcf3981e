"""The plot of an experiment's lift over time. Import on demand: this module loads matplotlib."""

from pathlib import Path

import numpy as np
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.ticker import PercentFormatter

from yoda_stream.evaluation.plots import create_figure, save_figure
from yoda_stream.experiments.report import METRIC_LABELS, ExperimentReport

_MAX_PLOTTED_LIFT = 2
"""Early intervals are far wider than the last, and would flatten it."""


def plot_lift(report: ExperimentReport, path: Path) -> None:
    """Plot to `path` the lift of each arm in `report`, with its confidence sequence."""
    baseline, *others = report.arms
    figure, panels = create_figure(len(others), 1)
    for panel, arm in zip(panels, others, strict=True):
        points = arm.lift_over_time
        times = np.array([point.ts for point in points], "datetime64[ms]")
        values = np.array([(point.estimate, point.low, point.high) for point in points], float)
        estimate, low, high = values.T
        label = f"{report.confidence:.0%} confidence sequence"
        panel.fill_between(times, low, high, alpha=0.2, label=label)
        panel.plot(times, np.where(np.isnan(low), np.nan, estimate), label="lift")
        panel.axhline(0, color="black", linewidth=0.8)
        panel.set_ylim(top=min(panel.get_ylim()[1], np.fmax(_MAX_PLOTTED_LIFT, high[-1])))
        panel.set_xlim(times[0], times[-1])
        panel.set(
            title=f"{report.name}: {arm.name} against {baseline.name}",
            ylabel=f"Lift in {METRIC_LABELS[report.metric]}",
            xlabel="UTC",
        )
        locator = AutoDateLocator(minticks=2, maxticks=6)
        panel.xaxis.set_major_locator(locator)
        panel.xaxis.set_major_formatter(ConciseDateFormatter(locator))
        panel.yaxis.set_major_formatter(PercentFormatter(1))
        panel.legend()
    save_figure(figure, path)
