"""What all benchmarks share: their options, their rows and their clock."""

import argparse
import re
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.table import Table

from yoda_stream.settings import Settings


@dataclass(frozen=True)
class Options:
    data: Path | None = None
    """Holds `<set>/events.parquet` and `<set>/items.parquet` for each public data set."""
    full: bool = False
    """Include the sizes that take many minutes."""


@dataclass(frozen=True)
class Measurement:
    """One figure. With a reference, the bounds apply to `value / reference`."""

    label: str
    value: float
    unit: str
    beside: str = ""
    reference: float | None = None
    at_most: float | None = None
    at_least: float | None = None

    def format_cells(self) -> list[str]:
        compared_value = self.value if self.reference is None else self.value / self.reference
        suffix = f" {self.unit}" if self.reference is None else "x"
        target = ""
        if self.at_most is not None:
            target = (
                f"<= {self.at_most:g}{suffix}: {_format_verdict(compared_value <= self.at_most)}"
            )
        elif self.at_least is not None:
            target = (
                f">= {self.at_least:g}{suffix}: {_format_verdict(compared_value >= self.at_least)}"
            )
        if self.reference is None:
            return [self.label, self._format_value(self.value), "", "", target]
        beside = f"{self.beside}: {self._format_value(self.reference)}"
        return [
            self.label,
            self._format_value(self.value),
            beside,
            f"{compared_value:.2f}x",
            target,
        ]

    def _format_value(self, value: float) -> str:
        return f"{value:,.0f} {self.unit}" if value >= 1000 else f"{value:.4g} {self.unit}"


def _format_verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def measure_cpu_seconds(function: Callable[[], object], repeats: int = 3) -> float:
    """Return the least CPU time of several runs: other load only ever adds to it."""
    times = []
    for _ in range(repeats):
        started = time.process_time()
        function()
        times.append(time.process_time() - started)
    return min(times)


def measure_command_seconds(*arguments: object) -> float:
    """Return the CPU time of one `yoda-stream` command, start-up included."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    command = [sys.executable, "-m", "yoda_stream", *map(str, arguments)]
    completed = subprocess.run(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    )
    if completed.returncode:
        raise RuntimeError(completed.stderr)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def read_peak_mb(pid: int) -> float:
    """Return the peak resident memory of `pid`; `ru_maxrss` starts from that of its parent."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) / 1024


def get_peer_python(name: str, *requirements: str, python: str = sys.executable) -> Path:
    """Return the interpreter of a cached environment that holds one peer and nothing of ours."""
    directory = Settings().cache_dir / "peers" / name
    ready = directory / " ".join(["ready", *requirements])
    if not ready.exists():
        subprocess.run([python, "-m", "venv", "--clear", directory], check=True)
        subprocess.run([directory / "bin/pip", "install", "-q", *requirements], check=True)
        ready.touch()
    return directory / "bin/python"


def print_measurements(measurements: list[Measurement]) -> None:
    table = Table("What", "Ours", "Beside", "Ratio", "Target", box=None)
    for measurement in measurements:
        table.add_row(*measurement.format_cells())
    Console(width=200, markup=False).print(table)


def build_option_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser()
    parser.add_argument("--data", type=Path, help="the directory of public data sets")
    parser.add_argument("--full", action="store_true", help="include the largest sizes")
    return parser


def main(run_benchmark: Callable[[Options], list[Measurement]]) -> None:
    print_measurements(run_benchmark(Options(**vars(build_option_parser().parse_args()))))
