"""Whole compactions on Kafka, under the default settings: time, memory and the events used.

With `--data`, also Diginetica beside a million catalogue rows. With `--full`, 20 million events.
"""

import asyncio
import contextlib
import re
import resource
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import polars as pl

from benchmarks.harness import Measurement, Options, main
from benchmarks.rig import BenchmarkDeployment, open_deployment
from yoda_stream.common.clock import DAY_MS
from yoda_stream.demo.broker import LocalBroker
from yoda_stream.demo.shop import DEFAULT_END_MS, Shop
from yoda_stream.settings import Settings
from yoda_stream.training.launcher import run_job

_EVENTS_PER_SESSION = 6
_EVENTS_PER_FILE = 2_000_000
_BUDGET_MB = Settings().compaction.memory_mb
_LARGE_CATALOG_ROWS = 1_000_000


class CompactionCost(NamedTuple):
    cpu_s: float
    wall_s: float
    peak_mb: float
    used_count: int
    stored_count: int


def write_history(
    directory: Path, shop: Shop, event_count: int, end_ms: int = DEFAULT_END_MS
) -> Path:
    """Write `event_count` events of `shop`, up to `end_ms`, into the new `directory`."""
    directory.mkdir()
    for index, start in enumerate(range(0, event_count, _EVENTS_PER_FILE)):
        count = min(_EVENTS_PER_FILE, event_count - start)
        clicks = shop.generate_history(
            int(1.1 * count / _EVENTS_PER_SESSION),
            seed=end_ms + index,
            end_ms=end_ms - index * DAY_MS,
            span_ms=DAY_MS,
        ).tail(count)
        clicks = clicks.with_columns(session_id=f"{end_ms}-{index}-" + pl.col("session_id"))
        clicks.write_parquet(directory / f"{index}.parquet")
    return directory


def run_import(deployment: BenchmarkDeployment, *arguments: object) -> None:
    command = [
        "env",
        "YODA_PROFILES__ENABLED=false",
        *deployment.build_command("import", *arguments),
    ]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def measure_compaction(settings: Settings, **limits: object) -> CompactionCost:
    """Run one compaction that must publish, with `limits` in place of its settings."""
    settings = settings.model_copy(
        update={"compaction": settings.compaction.model_copy(update=limits)}
    )
    cpu_before_s = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    started = time.monotonic()
    report = asyncio.run(run_job(settings, "model", is_background=False))
    wall_s = time.monotonic() - started
    cpu_s = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu_before_s
    assert report.outcome == "published", report
    counts = re.search(r"trained on (\d+) of (\d+)", report.detail.replace(",", "")).groups()
    return CompactionCost(cpu_s, wall_s, report.peak_bytes / 2**20, *map(int, counts))


@contextlib.contextmanager
def open_history(
    broker: LocalBroker, shop: Shop, event_count: int
) -> Iterator[BenchmarkDeployment]:
    with open_deployment(broker) as deployment:
        directory = deployment.stream.settings.cache_dir / "history"
        run_import(deployment, write_history(directory, shop, event_count))
        yield deployment


def format_rows(label: str, cost: CompactionCost) -> list[Measurement]:
    return [
        Measurement(label, cost.cpu_s, "CPU s"),
        Measurement("  peak memory", cost.peak_mb, "MB", "the budget", _BUDGET_MB, at_most=1),
        Measurement("  used", cost.used_count, "events", "stored", cost.stored_count, at_least=1),
    ]


def measure_unused_history(broker: LocalBroker, used_count: int = 500_000) -> list[Measurement]:
    shop = Shop(50_000)
    costs = []
    for stored_count in (used_count, 10 * used_count):
        with open_history(broker, shop, stored_count) as deployment:
            costs.append(measure_compaction(deployment.stream.settings, max_events=used_count))
    exact, tenfold = costs
    label = f"{used_count:,} events out of ten times as many imported ones"
    return [Measurement(label, tenfold.cpu_s, "CPU s", "all used", exact.cpu_s, at_most=1.5)]


def measure_large_catalog(broker: LocalBroker, diginetica: Path) -> list[Measurement]:
    with open_deployment(broker) as deployment:
        clicked_ids = pl.read_parquet(diginetica / "items.parquet")["item_id"].cast(pl.String)
        items = Shop(_LARGE_CATALOG_ROWS).build_catalog()
        for index, item_id in enumerate(clicked_ids):
            items[index] = items[index].__replace__(item_id=item_id, group_id=None)
        deployment.stream.upsert_items(items)
        del items
        run_import(deployment, diginetica / "events.parquet")
        label = "Diginetica and a million catalogue rows"
        return [
            row
            for run in ("no live model", "a live model", "a live model again")
            for row in format_rows(
                f"{label}, {run}", measure_compaction(deployment.stream.settings)
            )
        ]


def measure_large_history(broker: LocalBroker, event_count: int = 20_000_000) -> list[Measurement]:
    shop = Shop(1_000_000)
    new_count = 50_000
    with open_history(broker, shop, event_count - new_count) as deployment:
        settings = deployment.stream.settings
        deployment.stream.upsert_items(shop.build_catalog())
        rows = format_rows(f"{event_count:,} events, a million items", measure_compaction(settings))
        new_events = write_history(
            settings.cache_dir / "new", shop, new_count, DEFAULT_END_MS + DAY_MS
        )
        run_import(deployment, new_events)
        return rows + format_rows("The same with the gate", measure_compaction(settings))


def run_benchmark(options: Options) -> list[Measurement]:
    with LocalBroker() as broker:
        measurements = measure_unused_history(broker)
        if options.data:
            measurements += measure_large_catalog(broker, options.data / "diginetica")
        if options.full:
            measurements += measure_large_history(broker)
    return measurements


if __name__ == "__main__":
    main(run_benchmark)
