"""`replay` and the Python API, with one event and with a million."""

import time
from collections import deque
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

import yoda_stream
from benchmarks.harness import (
    Measurement,
    Options,
    main,
    measure_command_seconds,
    measure_cpu_seconds,
)
from benchmarks.inputs import generate_items
from benchmarks.rig import get_shop, get_shop_model
from yoda_stream.models.serialization import save_model

_FED = 10_000


def _measure_replay(directory: Path, model: Path, traffic: pl.DataFrame) -> list[Measurement]:
    def time_replay(table: pl.DataFrame) -> float:
        table.write_csv(directory / "events.csv")
        return measure_command_seconds("replay", directory / "events.csv", "--model", model)

    start_s = min(time_replay(traffic.head(1)) for _ in range(2))
    tenth = traffic.head(len(traffic) // 10)
    tables = {
        f"{len(tenth):,} events": tenth,
        f"{len(traffic):,} events": traffic,
        "sessions of 2,000 clicks": tenth.with_columns(
            session_id=pl.int_range(pl.len()) // 2000,
            ts=pl.col("ts").min() + pl.int_range(pl.len()),
        ),
        "session ids of 256 characters": tenth.with_columns(
            pl.col("session_id").str.pad_start(256, "x")
        ),
    }
    return [Measurement("`replay`, one event: CPU", start_s, "s")] + [
        Measurement(
            f"`replay`, {name}: each further",
            1e6 * (time_replay(table) - start_s) / len(table),
            "us",
        )
        for name, table in tables.items()
    ]


def _measure_catalog(
    directory: Path, model: Path, traffic: pl.DataFrame, n_items: int
) -> list[Measurement]:
    """These items are new to the model, so each must also be described to it."""
    generate_items(n_items).write_csv(path := directory / "catalog.csv")
    events = traffic.head(_FED).to_dicts()
    started = time.process_time()
    loaded = yoda_stream.load(model, path)
    loaded.feed(events[0])
    first_s = time.process_time() - started
    fed_s = measure_cpu_seconds(lambda: deque(loaded.feed_many(events), 0), repeats=1)
    return [
        Measurement(f"Python API, `load` with a catalogue of {n_items:,} items", first_s, "s"),
        Measurement("  `feed_many`", 1e6 * fed_s / len(events), "us"),
    ]


def _measure_api(model: Path, traffic: pl.DataFrame) -> list[Measurement]:
    events = traffic.head(_FED).to_dicts()
    session_id = events[0]["session_id"]
    page = [events[1]["item_id"]]
    measurements = []
    for name, function in {
        "feed": lambda loaded: map(loaded.feed, events),
        "feed_many": lambda loaded: loaded.feed_many(events),
        "recommend": lambda loaded: (loaded.recommend(session_id) for _ in events),
        "recommend with a page": lambda loaded: (
            loaded.recommend(session_id, on_screen=page) for _ in events
        ),
    }.items():
        loaded = yoda_stream.load(model)
        loaded.feed(events[0])
        time_replay = measure_cpu_seconds(lambda: deque(function(loaded), 0), repeats=1)  # noqa: B023
        measurements.append(
            Measurement(f"Python API, `{name}`", 1e6 * time_replay / len(events), "us")
        )
    first_s = measure_cpu_seconds(lambda: yoda_stream.load(model).feed(events[0]))
    return [
        Measurement("Python API, `load` and a first list, once imported", first_s, "s"),
        *measurements,
    ]


def run_benchmark(options: Options) -> list[Measurement]:
    n_events = 5_000_000 if options.full else 1_000_000
    traffic = get_shop().generate_history(n_events // 5, seed=1).head(n_events)
    with TemporaryDirectory() as name:
        directory = Path(name)
        save_model(get_shop_model(), model := directory / "shop.yoda")
        measurements = _measure_replay(directory, model, traffic) + _measure_api(model, traffic)
        return measurements + _measure_catalog(directory, model, traffic, n_events // 5)


if __name__ == "__main__":
    main(run_benchmark)
