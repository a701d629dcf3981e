"""`import` as a user runs it, from one event to millions; then `export` and `forget` on that."""

import contextlib
import os
import subprocess
import time
from pathlib import Path

import polars as pl

from benchmarks.harness import Measurement, Options, main, read_peak_mb
from benchmarks.rig import BenchmarkDeployment, get_shop, open_deployment
from yoda_stream.demo.broker import LocalBroker

_SESSIONS_PER_BLOCK = 200_000
_SESSIONS_PER_USER = 4
_MAX_MEMORY_MB = 1000
_POLL_INTERVAL_S = 0.1


def measure_command(
    deployment: BenchmarkDeployment, label: str, *arguments: object
) -> list[Measurement]:
    """Return the elapsed time, the CPU time and the peak memory of one command."""
    started = time.monotonic()
    peak_mb = 0.0
    with subprocess.Popen(deployment.build_command(*arguments), stdout=subprocess.DEVNULL) as child:
        while not (result := os.wait4(child.pid, os.WNOHANG))[0]:
            with contextlib.suppress(TypeError):  # The status of an exiting process has no memory.
                peak_mb = read_peak_mb(child.pid)
            time.sleep(_POLL_INTERVAL_S)
    _, exit_status, usage = result
    if exit_status:
        raise RuntimeError(f"{label}: wait status {exit_status}")
    return [
        Measurement(label, time.monotonic() - started, "s"),
        Measurement("  CPU", usage.ru_utime + usage.ru_stime, "s"),
        Measurement("  Peak memory", peak_mb, "MB", at_most=_MAX_MEMORY_MB),
    ]


def write_events(path: Path, event_count: int) -> None:
    """Write `event_count` events as CSV. A quarter of the sessions have a user."""
    block = (
        get_shop()
        .generate_history(_SESSIONS_PER_BLOCK)
        .select("session_id", "item_id", "ts", "type")
    )
    number = pl.col("session_id").rank("dense")
    user_id = pl.when(number % _SESSIONS_PER_USER == 0).then("u" + (number // 10).cast(pl.String))
    with path.open("wb") as file:
        for start in range(0, event_count, len(block)):
            block.head(event_count - start).with_columns(
                session_id=pl.col("session_id") + f"-{start}", user_id=user_id + f"-{start}"
            ).write_csv(file, include_header=not start)


def run_benchmark(options: Options) -> list[Measurement]:
    measurements = []
    event_counts = [1, 1, 500_000, 5_000_000, *([50_000_000] if options.full else [])]
    with LocalBroker() as broker:
        # The first run warms the broker and the kernels, and is not reported.
        for run, event_count in enumerate(event_counts):
            with open_deployment(broker) as deployment:
                write_events(path := deployment.stream.settings.cache_dir / "a.csv", event_count)
                commands = {f"import: CSV rows: {event_count:,}": ("import", path)}
                if event_count == 5_000_000:
                    commands["import: the same again"] = "import", path
                if event_count >= 5_000_000:
                    commands["export: a user, in that history"] = "export", "--user", "u1-0"
                    commands["forget: that user"] = "forget", "--user", "u1-0"
                for label, arguments in commands.items():
                    rows = measure_command(deployment, label, *arguments)
                    measurements += rows if run else []
    return measurements


if __name__ == "__main__":
    main(run_benchmark)
