"""Training time and memory as events, items and threads grow, and the time of a list."""

import itertools
import multiprocessing
import os
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import msgspec
import polars as pl

from benchmarks.datasets import (
    DataSet,
    build_protocol_settings,
    compute_hit_rate,
    compute_reciprocal_rank,
)
from benchmarks.harness import Measurement, Options, main, read_peak_mb
from benchmarks.scoring import measure_list_us
from yoda_stream.common.clock import DAY_MS
from yoda_stream.demo.shop import DEFAULT_END_MS, Shop
from yoda_stream.domain.types import Item
from yoda_stream.evaluation.replay import rank_cases
from yoda_stream.models import offline
from yoda_stream.models.history import History
from yoda_stream.models.registry import fit_model
from yoda_stream.models.serialization import load_model, save_model
from yoda_stream.settings import Settings

_EVENTS_PER_SESSION = 6
_EVENTS_PER_FILE = 500_000
_TEST_SESSIONS = 10_000
_SPAN_MS = 7 * DAY_MS
_MB_PER_GB = 1024


class TrainingCost(NamedTuple):
    cpu_s: float
    elapsed_s: float
    peak_gb: float
    digest: str


def write_catalog(directory: Path, catalog: list[Item]) -> None:
    (directory / "catalog.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(catalog))


def write_generated_data(directory: Path, event_count: int, item_count: int) -> Shop:
    """Write the catalog and `event_count` events of a shop of `item_count` items, in parts."""
    shop = Shop(item_count)
    write_catalog(directory, shop.build_catalog())
    part_count = event_count // _EVENTS_PER_FILE
    session_count = int(1.05 * _EVENTS_PER_FILE / _EVENTS_PER_SESSION)
    span_ms = _SPAN_MS // part_count
    for part in range(part_count):
        end_ms = DEFAULT_END_MS - (part_count - 1 - part) * span_ms
        clicks = shop.generate_history(session_count, end_ms, span_ms, seed=1 + part)
        clicks.tail(_EVENTS_PER_FILE).write_parquet(directory / f"events-{part:04}.parquet")
    return shop


def _read_catalog(directory: Path) -> Iterator[Item]:
    with (directory / "catalog.jsonl").open("rb") as file:
        yield from map(msgspec.json.Decoder(Item).decode, file)


def train_model(directory: Path, thread_count: int) -> TrainingCost:
    """Turn the files in `directory` into its file `model`, on `thread_count` threads."""
    settings = Settings(cache_dir=directory, compaction={"threads": thread_count})
    paths = sorted(directory.glob("events-*.parquet"))
    first_clicks = pl.read_parquet(paths[0], n_rows=20_000)
    first_items = itertools.islice(_read_catalog(directory), 1000)
    fit_model(History.from_clicks(first_clicks, first_items), settings.model)  # Loads kernels.
    start_cpu_s = time.process_time()
    start_s = time.perf_counter()
    frames = map(pl.read_parquet, paths)
    history = offline.build_history(frames, _read_catalog(directory), settings)
    model = offline.train_model(history, settings)
    save_model(model, directory / "model")
    return TrainingCost(
        cpu_s=time.process_time() - start_cpu_s,
        elapsed_s=time.perf_counter() - start_s,
        peak_gb=read_peak_mb(os.getpid()) / _MB_PER_GB,
        digest=model.version.rpartition("-")[2],
    )


def measure_training(directory: Path, thread_count: int = 1) -> TrainingCost:
    """Train in a new process, whose peak resident memory is then that of the training."""
    with (
        mock.patch.dict(os.environ, POLARS_MAX_THREADS=str(thread_count)),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        return pool.submit(train_model, directory, thread_count).result()


def _measure_list_us(directory: Path, shop: Shop) -> float:
    test = shop.generate_history(_TEST_SESSIONS)
    data = DataSet(test.clear(), test, shop.build_catalog())
    return measure_list_us(load_model(directory / "model"), data)


def _measure_diginetica(data_directory: Path) -> list[Measurement]:
    data = DataSet.read(data_directory / "diginetica")
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        data.training.write_parquet(directory / "events-0.parquet")
        write_catalog(directory, data.catalog)
        cost = measure_training(directory)
    return [
        Measurement("Training on Diginetica, 0.9 million events", cost.cpu_s, "s"),
        Measurement("  peak memory", cost.peak_gb, "GB", at_most=2),
    ]


def _measure_large_sizes(baseline_s: float, baseline_list_us: float) -> list[Measurement]:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        shop = write_generated_data(directory, 20_000_000, 1_000_000)
        large = measure_training(directory)
        parallel = measure_training(directory, thread_count=2)
        if parallel.digest != large.digest:
            raise RuntimeError(f"two threads gave model {parallel.digest}, not {large.digest}")
        list_us = _measure_list_us(directory, shop)
        test = shop.generate_history(_TEST_SESSIONS)
        cases = rank_cases(load_model(directory / "model"), test, [], build_protocol_settings())
        write_generated_data(directory, 100_000_000, 1_000_000)
        largest = measure_training(directory)
    tenth = "a tenth the size"
    label = "Training on {} million events, a million items"
    return [
        Measurement(label.format(20), large.cpu_s, "s", tenth, baseline_s, at_most=12),
        Measurement("  peak memory", large.peak_gb, "GB", at_most=2),
        Measurement("  HR@20", compute_hit_rate(cases), "%"),
        Measurement("  MRR@20", compute_reciprocal_rank(cases), "%"),
        Measurement("  a list", list_us, "us", tenth, baseline_list_us, at_most=1.5),
        Measurement(
            "  elapsed on one thread", large.elapsed_s, "s", "two", parallel.elapsed_s, at_least=1.7
        ),
        Measurement("  peak memory on two threads", parallel.peak_gb, "GB"),
        Measurement(label.format(100), largest.cpu_s, "s", "20 million", large.cpu_s, at_most=6),
        Measurement("  peak memory", largest.peak_gb, "GB", at_most=8),
    ]


def run_benchmark(options: Options) -> list[Measurement]:
    measurements = _measure_diginetica(options.data) if options.data else []
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        shop = write_generated_data(directory, 2_000_000, 100_000)
        cost = measure_training(directory)
        list_us = _measure_list_us(directory, shop)
    measurements += [
        Measurement("Training on 2 million events, 100,000 items", cost.cpu_s, "s"),
        Measurement("  peak memory", cost.peak_gb, "GB"),
    ]
    if options.full:
        measurements += _measure_large_sizes(cost.cpu_s, list_us)
    return measurements


if __name__ == "__main__":
    main(run_benchmark)
