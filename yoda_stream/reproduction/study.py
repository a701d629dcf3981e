"""One experiment's measurements over several seeds, as a table and as a plot panel."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes

from yoda_stream.common.tables import print_table
from yoda_stream.evaluation.plots import BAR_GROUP_WIDTH, create_figure, save_figure

Level = int | str
_MAX_COLUMNS = 3
_HEADROOM = 1.1


@dataclass
class Study:
    """The measurements of one experiment, with its title and axis options."""

    title: str
    x_label: str
    y_label: str
    log_x: bool = False
    log_y: bool = False
    from_zero: bool = True
    values: dict[str, dict[Level, list[float]]] = field(default_factory=dict)
    """For each series and each level of the independent variable, one value for each seed."""

    def add_measurement(self, series: str, level: Level, value: float) -> None:
        """Record one seed's `value` for `series` at `level`."""
        self.values.setdefault(series, defaultdict(list))[level].append(value)

    def print_table(self) -> None:
        """Print the mean and standard deviation of each series at each level."""
        print(f"\n{self.title}: {self.y_label}, mean (standard deviation) over seeds")
        levels = next(iter(self.values.values()))
        rows = [
            [series, *map(_format_mean, by_level.values())]
            for series, by_level in self.values.items()
        ]
        print_table([self.x_label, *map(str, levels)], rows, is_numeric=True)

    def draw_panel(self, panel: Axes, colors: dict[str, str]) -> None:
        """Plot the study on `panel`. `colors` maps series to colors; new series are added."""
        for index, (series, by_level) in enumerate(self.values.items()):
            means, deviations = (
                statistic(list(by_level.values()), axis=1) for statistic in (np.mean, np.std)
            )
            color = colors.setdefault(series, f"C{len(colors)}")
            if isinstance(next(iter(by_level)), int):
                panel.errorbar(
                    list(by_level), means, deviations, marker=".", color=color, label=series
                )
            else:
                width = BAR_GROUP_WIDTH / len(self.values)
                positions = np.arange(len(by_level)) + (index + 0.5) * width - BAR_GROUP_WIDTH / 2
                panel.bar(positions, means, width, yerr=deviations, color=color, label=series)
                panel.set_xticks(range(len(by_level)), list(map(str, by_level)))
                panel.margins(y=0.45)
        panel.set(title=self.title, xlabel=self.x_label, ylabel=self.y_label)
        if self.log_x:
            panel.set_xscale("log")
            levels = [int(level) for level in next(iter(self.values.values()))]
            panel.set_xticks(levels, [f"{level:,}" for level in levels], fontsize="small")
            panel.set_xticks([], minor=True)
        if self.log_y:
            panel.set_yscale("log")
        elif self.from_zero:
            panel.set_ylim(0, _HEADROOM * panel.get_ylim()[1])
        panel.legend(fontsize="small")


def _format_mean(values: list[float]) -> str:
    mean = np.mean(values)
    deviation = np.std(values)
    return f"{mean:,.2f} ({deviation:.2f})" if mean < 100 else f"{mean:,.0f} ({deviation:.0f})"


def report_studies(studies: list[Study], path: Path) -> None:
    """Print a table for each of `studies`, and plot them all to `path`."""
    n_rows = math.ceil(len(studies) / _MAX_COLUMNS)
    figure, panels = create_figure(n_rows, math.ceil(len(studies) / n_rows))
    colors: dict[str, str] = {}
    for study, panel in zip(studies, panels, strict=False):
        study.print_table()
        study.draw_panel(panel, colors)
    for panel in panels[len(studies) :]:
        panel.remove()
    save_figure(figure, path)
    print(f"\nPlots: {path}", flush=True)
