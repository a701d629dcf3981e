"""`yoda-stream evaluate` with its default algorithms, from start to exit."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import Measurement, Options, main
from yoda_stream.demo.shop import Shop
from yoda_stream.inputs.records.catalog import encode_item


def time_evaluate(*arguments: object) -> float:
    started = time.perf_counter()
    command = [sys.executable, "-m", "yoda_stream", "evaluate", *map(str, arguments)]
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - started


def measure_generated_shop(n_items: int, n_sessions: int, at_most: float | None) -> Measurement:
    shop = Shop(n_items)
    with tempfile.TemporaryDirectory() as directory:
        events = Path(directory, "events.parquet")
        catalog = Path(directory, "items.jsonl")
        clicks = shop.generate_history(n_sessions)
        clicks.write_parquet(events)
        catalog.write_bytes(b"\n".join(map(encode_item, shop.build_catalog())))
        label = f"evaluate, {len(clicks):,} events and {n_items:,} items"
        return Measurement(label, time_evaluate(events, "--catalog", catalog), "s", at_most=at_most)


def run_benchmark(options: Options) -> list[Measurement]:
    measure_generated_shop(20, 10, None)  # Fills the kernel cache.
    measurements = [
        measure_generated_shop(20, 10, 60),
        measure_generated_shop(100_000, 340_000, 60),
    ]
    if options.full:
        measurements.append(measure_generated_shop(1_000_000, 3_400_000, None))
    if options.data:
        events, catalog = (options.data / f"diginetica/{n}.parquet" for n in ("events", "items"))
        measurements.append(
            Measurement(
                "evaluate, Diginetica", time_evaluate(events, "--catalog", catalog), "s", at_most=60
            )
        )
    if options.data and options.full:
        day = options.data / "globo/events.parquet", "--mode=stream", "--since=2017-10-10T03:00Z"
        label = "evaluate, a day of Globo streamed, `popular` alone"
        measurements.append(Measurement(label, time_evaluate(*day, "--algorithm=popular"), "s"))
    return measurements


if __name__ == "__main__":
    main(run_benchmark)
