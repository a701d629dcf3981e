"""Plots of evaluation results. Import on demand: this module loads matplotlib."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from yoda_stream.errors import SettingsError
from yoda_stream.evaluation.display import format_metric_label
from yoda_stream.evaluation.report import Estimate, Evaluation

BAR_GROUP_WIDTH = 0.8
_PANEL_WIDTH_INCHES = 4.6
_PANEL_HEIGHT_INCHES = 3.5
_LABEL_HEADROOM = 1.2


def check_plot_path(path: Path) -> None:
    """Raise `SettingsError` for an unusable `path`, before a long evaluation starts."""
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise SettingsError(f"{path}: the plot file name must end in .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise SettingsError(f"{path}: no such directory: {path.parent}")


def create_figure(n_rows: int, n_columns: int) -> tuple[Figure, list[Axes]]:
    """Return a figure of `n_rows` by `n_columns` panels, and the panels in row-major order."""
    figure = Figure(
        figsize=(_PANEL_WIDTH_INCHES * n_columns, _PANEL_HEIGHT_INCHES * n_rows),
        layout="constrained",
    )
    panels = list(figure.subplots(n_rows, n_columns, squeeze=False).flat)
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
        panel.set_axisbelow(True)
    return figure, panels


def save_figure(figure: Figure, path: Path) -> None:
    """Write `figure` to `path`, in the format of its suffix."""
    try:
        figure.savefig(path, dpi=80)
    except OSError as error:
        raise SettingsError(f"{path}: {error.strerror}") from error


def plot_evaluation(evaluation: Evaluation, path: Path) -> None:
    """Plot the accuracy and speed of each algorithm in `evaluation` to `path`."""
    results = evaluation.results
    top = evaluation.top
    metrics = list(results[0].metrics)
    segments = list(results[0].breakdown)
    figure, panels = create_figure(1, 3 if segments else 2)
    overall = {
        result.algorithm: [result.metrics[metric] for metric in metrics] for result in results
    }
    _draw_bars(panels[0], [format_metric_label(metric, top) for metric in metrics], overall)
    panels[0].set(title="Accuracy, with 95% intervals", xlabel="%")
    if segments:
        by_segment = {
            result.algorithm: [result.breakdown[name].metrics["hr"] for name in segments]
            for result in results
        }
        _draw_bars(panels[1], segments, by_segment)
        panels[1].set(title=f"HR@{top} by kind of case", xlabel="%")
    times = [result.list_us for result in results]
    colors = [f"C{index}" for index in range(len(results))]
    panels[-1].bar_label(panels[-1].barh(list(overall), times, 0.5, color=colors), fmt=" %.1f")
    panels[-1].set(
        title="Time per list", xlabel="µs of CPU", xlim=(0, _LABEL_HEADROOM * max(times))
    )
    panels[-1].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    save_figure(figure, path)


def _draw_bars(panel: Axes, groups: Sequence[str], series: dict[str, list[Estimate]]) -> None:
    thickness = BAR_GROUP_WIDTH / len(series)
    positions = np.arange(len(groups))
    for index, (name, values) in enumerate(series.items()):
        mean, low, high = 100 * np.transpose(
            [(estimate.mean, estimate.low, estimate.high) for estimate in values]
        )
        errors = mean - low, high - mean
        panel.barh(positions + thickness * index, mean, thickness, xerr=errors, label=name)
    panel.set_yticks(positions + BAR_GROUP_WIDTH / 2 - thickness / 2, groups)
    panel.invert_yaxis()
