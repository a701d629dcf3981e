"""Reading files, `check` and `catalog push`, from one row to millions."""

import functools
import tempfile
from pathlib import Path

import polars as pl

from benchmarks.harness import (
    Measurement,
    Options,
    main,
    measure_command_seconds,
    measure_cpu_seconds,
)
from yoda_stream.demo.broker import LocalBroker
from yoda_stream.inputs.files.load import inspect_events
from yoda_stream.inputs.records.events import EventReader

MILLION = 1_000_000
START_MS = 1_741_078_800_000
_NUMBER = pl.int_range(pl.len(), dtype=pl.Int64)
_TEXT = dict.fromkeys(("session_id", "item_id"), pl.String)


def make_long_id(number: pl.Expr) -> pl.Expr:
    return pl.format("{}-{}", number.hash(1), number.hash(2))


def generate_events(n_rows: int) -> pl.DataFrame:
    """In time order, with sessions of five clicks that overlap."""
    return (
        pl.repeat(0, n_rows, eager=True)
        .to_frame()
        .select(
            session_id=(_NUMBER // 5000 * 1000 + _NUMBER % 1000).cast(pl.String),
            item_id=(_NUMBER.hash() % 50_000).cast(pl.String),
            ts=START_MS + 10 * _NUMBER,
            type=pl.when(_NUMBER % 10 == 9).then(pl.lit("cart")).otherwise(pl.lit("view")),
        )
    )


def with_long_ids(table: pl.DataFrame) -> pl.DataFrame:
    return table.with_columns(
        make_long_id(pl.col(name)).alias(name) for name in _TEXT
    ).with_columns(event_id=make_long_id(_NUMBER))


def generate_items(n_rows: int) -> pl.DataFrame:
    return (
        pl.repeat(0, n_rows, eager=True)
        .to_frame()
        .select(
            item_id=make_long_id(_NUMBER),
            title=pl.format("Stoneware mug {}", _NUMBER),
            category=pl.format("Category {}", _NUMBER % 1000),
            brand=pl.format("Brand {}", _NUMBER % 300),
            price=_NUMBER % 20_000 / 100,
            available=_NUMBER % 10 > 0,
        )
    )


def measure_records() -> Measurement:
    values = with_long_ids(generate_events(400)).write_ndjson().encode().splitlines()
    reader = EventReader()
    times = [START_MS + 4000] * len(values)
    seconds = measure_cpu_seconds(
        lambda: [len(reader.read_batch(values, times)) for _ in range(250)]
    )
    return Measurement("Read a canonical click", seconds * 10, "us", at_most=0.6)


def measure_csv(directory: Path) -> list[Measurement]:
    table = generate_events(MILLION)
    path = directory / "events.csv"
    measurements = []
    shuffled = table.sample(fraction=1, shuffle=True, seed=0)
    iso = pl.from_epoch("ts", "ms").dt.strftime("%Y-%m-%dT%H:%M:%S%.3fZ")
    for label, written in {
        "in time order": table,
        "unsorted": shuffled,
        "unsorted, ISO times": shuffled.with_columns(iso),
        "unsorted, long ids and event ids": with_long_ids(shuffled),
    }.items():
        written.write_csv(path)
        read = functools.partial(pl.read_csv, path, schema_overrides=_TEXT, try_parse_dates=True)
        peer_seconds = measure_cpu_seconds(lambda read=read: read().sort("ts"))
        our_seconds = measure_cpu_seconds(lambda: inspect_events(path, None, None))
        measurements.append(
            Measurement(
                f"A million CSV rows, {label}", our_seconds, "s", "polars", peer_seconds, at_most=3
            )
        )
    return measurements


def time_command(label: str, *arguments: object) -> Measurement:
    return Measurement(label, measure_command_seconds(*arguments), "s")


def measure_commands(directory: Path, full: bool) -> list[Measurement]:
    measurements = []
    path = directory / "input"
    for n_rows in (1, MILLION, 5 * MILLION) if full else (1, MILLION):
        with_long_ids(generate_events(n_rows)).write_csv(path)
        measurements.append(
            time_command(f"check events, {n_rows:,} CSV rows", "check", "events", path)
        )
    with_long_ids(generate_events(MILLION)).write_ndjson(path)
    measurements.append(time_command("check events, a million JSON lines", "check", "events", path))
    with LocalBroker() as broker:
        for n_rows in (1, MILLION // 10, MILLION) if full else (1, MILLION // 10):
            generate_items(n_rows).write_csv(path)
            push = "catalog", "push", path, "--broker", broker.address
            measurements.append(
                time_command(f"check catalog, {n_rows:,} items", "check", "catalog", path)
            )
            measurements.append(time_command(f"catalog push, {n_rows:,} items", *push))
        measurements.append(time_command("catalog push, the same again", *push))
    return measurements


def run_benchmark(options: Options) -> list[Measurement]:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        return [
            measure_records(),
            *measure_csv(directory),
            *measure_commands(directory, options.full),
        ]


if __name__ == "__main__":
    main(run_benchmark)
