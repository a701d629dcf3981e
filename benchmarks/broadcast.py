"""A model of a million items through a broker with default limits, and a swap to it under load.

It is trained on 2 million events, or with `--full` on 20 million. Latency is timed at the client,
at 1,000 events/s, from the pin until the worker has let go of the old model.
"""

import asyncio
import dataclasses
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgspec
import numpy as np

from benchmarks.harness import Measurement, Options, main
from benchmarks.large_catalog import publish_records
from benchmarks.load_client import LoadClient
from benchmarks.rig import BenchmarkDeployment, generate_live_clicks, open_deployment
from benchmarks.training import measure_training, write_generated_data
from yoda_stream.demo.broker import LocalBroker
from yoda_stream.demo.shop import Shop
from yoda_stream.inputs.records.catalog import encode_item
from yoda_stream.kafka.stores.model_log import Manifest
from yoda_stream.kafka.stores.model_transfer import ModelReader
from yoda_stream.models.model import Model
from yoda_stream.models.serialization import load_model, save_model
from yoda_stream.settings import Settings

N_ITEMS = 1_000_000
RATE = 1000
QUIET_S = 5
MAX_SWAP_S = 120


async def fetch_manifest(settings: Settings, version: str) -> Manifest:
    async with ModelReader.open(settings) as reader:
        return reader.registry.versions[version].manifest


def time_publish(deployment: BenchmarkDeployment, model: Model, version: str) -> float:
    model = dataclasses.replace(model, info=msgspec.structs.replace(model.info, version=version))
    save_model(model, path := deployment.stream.settings.cache_dir / "large.model")
    started = time.monotonic()
    subprocess.run(
        deployment.build_command("models", "publish", path), check=True, capture_output=True
    )
    return time.monotonic() - started


def run_benchmark(options: Options) -> list[Measurement]:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        shop = write_generated_data(directory, 20_000_000 if options.full else 2_000_000, N_ITEMS)
        measure_training(directory)
        return measure_swap(load_model(directory / "model"), shop)


def measure_swap(model: Model, shop: Shop) -> list[Measurement]:
    with LocalBroker() as broker, open_deployment(broker) as deployment:
        records = [(item.item_id.encode(), encode_item(item)) for item in shop.build_catalog()]
        asyncio.run(publish_records(deployment, records))
        del records
        publish_s = min(time_publish(deployment, model, version) for version in ("old", "new"))
        manifest = asyncio.run(fetch_manifest(deployment.stream.settings, "new"))
        worker = deployment.workers.start()
        client = LoadClient(deployment, generate_live_clicks(RATE * (MAX_SWAP_S + 30)))
        client.offer_load(RATE, 8)
        baseline_ms = client.offer_load(RATE, QUIET_S)
        started = time.monotonic()
        swap_times = []

        def is_swap_complete() -> bool:
            if not swap_times and len(worker.find_log_records("model adopted")) > 1:
                swap_times.append(time.monotonic())
            return bool(swap_times) and time.monotonic() > swap_times[0] + 1

        with subprocess.Popen(deployment.build_command("models", "pin", "old"), stdout=sys.stderr):
            swap_ms = client.offer_load(RATE, MAX_SWAP_S, is_swap_complete)
    return [
        Measurement(
            "A model's broadcast",
            manifest.compressed_bytes / 1e6,
            "MB",
            "the file",
            manifest.n_bytes / 1e6,
        ),
        Measurement("Publishing it", publish_s, "s"),
        Measurement("From starting `models pin` until it serves", swap_times[0] - started, "s"),
        Measurement(f"Slowest list in {QUIET_S} s without a swap", baseline_ms.max(), "ms"),
        Measurement("p99 during the swap", np.percentile(swap_ms, 99), "ms"),
        Measurement("Slowest list during the swap", swap_ms.max(), "ms", at_most=50),
    ]


if __name__ == "__main__":
    main(run_benchmark)
