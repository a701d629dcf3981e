"""Large catalogues: a worker's start and lists on real Kafka, and the engine alone."""

import asyncio
import gc
import time

import psutil
from aiokafka import TopicPartition

from benchmarks.engine import measure_stages
from benchmarks.harness import Measurement, Options, main
from benchmarks.lifecycle import time_start
from benchmarks.live_sessions import PauseRecorder
from benchmarks.load_client import LoadClient
from benchmarks.rig import (
    BenchmarkDeployment,
    Records,
    generate_live_clicks,
    get_cpu_seconds,
    open_deployment,
)
from yoda_stream.demo.broker import LocalBroker
from yoda_stream.demo.shop import Shop
from yoda_stream.domain.click_frame import to_clicks
from yoda_stream.engine.engine import Engine
from yoda_stream.engine.warm_up import warm_up_engine
from yoda_stream.inputs.records.catalog import encode_item
from yoda_stream.kafka.client.bulk_write import write_all
from yoda_stream.kafka.client.factory import open_producer
from yoda_stream.kafka.protocol.batch_header import BATCH_BYTES
from yoda_stream.models.history import History
from yoda_stream.models.registry import fit_model, open_scorer
from yoda_stream.settings import Settings
from yoda_stream.settings.model import ModelSettings
from yoda_stream.worker.allocator import configure_mmap_threshold

N_ITEMS = 1_000_000
N_UNKNOWN_ITEMS = 700_000
N_LATER_ITEMS = 100_000
RATE = 500
LOADING_S = 8
_RECORDS_PER_FETCH = 1000
_POPULAR = ModelSettings(algorithm="popular")


def measure_worker(deployment: BenchmarkDeployment) -> list[Measurement]:
    """The worker serves `yoda`, and derives the properties of each item that its model lacks."""
    deployment.publish_shop()
    worker = deployment.workers.start()  # It also compiles the kernels, if nothing has yet.
    items = Shop(N_UNKNOWN_ITEMS).build_catalog()
    for item in items:
        item.item_id = f"new-{item.item_id}"
        item.group_id = item.group_id and f"new-{item.group_id}"
    records = [(item.item_id.encode(), encode_item(item)) for item in items]
    del items
    gc.freeze()
    worker.stop()
    asyncio.run(publish_records(deployment, records))
    worker, start_s = time_start(deployment)
    cpu_s = get_cpu_seconds(worker.process)
    memory_mb = worker.get_metric("process_resident_memory_bytes") / 2**20

    client = LoadClient(deployment, generate_live_clicks(RATE * (LOADING_S + 10)))
    client.offer_load(RATE, 3)
    more = [
        (key.replace(b"new-", b"more-"), value.replace(b"new-", b"more-"))
        for key, value in records[:N_LATER_ITEMS]
    ]
    asyncio.run(publish_records(deployment, more))
    latencies_ms = client.offer_load(RATE, LOADING_S)
    return [
        Measurement(
            f"Start to ready, with {N_UNKNOWN_ITEMS:,} items that the model lacks",
            start_s,
            "s",
            at_most=10,
        ),
        Measurement("  its CPU time", cpu_s, "s"),
        Measurement("  its memory", memory_mb, "MB"),
        Measurement(f"Slowest list while {N_LATER_ITEMS:,} more load", latencies_ms.max(), "ms"),
    ]


async def publish_records(deployment: BenchmarkDeployment, records: Records) -> None:
    """Write `records` to the catalogue topic in large batches, as `catalog push` does."""
    partition = TopicPartition(deployment.stream.names.catalog, 0)
    async with open_producer(deployment.stream.settings, max_batch_size=BATCH_BYTES) as producer:
        await write_all(producer, partition, records)


def run_benchmark(_: Options) -> list[Measurement]:
    with LocalBroker() as broker, open_deployment(broker) as deployment:
        measurements = measure_worker(deployment)
    return measurements + measure_engine()


def measure_engine() -> list[Measurement]:
    """The scorer is `popular`, which costs little."""
    configure_mmap_threshold()  # As the worker does.
    shop = Shop(N_ITEMS)
    catalog = shop.build_catalog()
    for number, item in enumerate(catalog):
        item.attributes["aisle"] = f"aisle {number % 3}"
    model = fit_model(History.from_clicks(shop.generate_history(200_000), catalog), _POPULAR)
    clicks = to_clicks(shop.generate_history(300, span_ms=3_600_000, seed=1))
    changes = [(item.item_id, item) for item in catalog]
    engine = Engine(Settings(), fit_model(History.empty(), _POPULAR))
    pauses = PauseRecorder()
    warm_up_engine(engine)
    gc.freeze()
    before_mb = psutil.Process().memory_info().rss / 1e6
    rows = []

    started = time.process_time()
    for start in range(0, len(changes), _RECORDS_PER_FETCH):
        chunk = changes[start : start + _RECORDS_PER_FETCH]
        pauses.time_call("loading the catalogue", engine.update_catalog, chunk)
    rows.append(Measurement("Loading a million items", time.process_time() - started, "s"))
    rows.append(
        Measurement("  their memory", psutil.Process().memory_info().rss / 1e6 - before_mb, "MB")
    )

    started = time.process_time()
    pauses.time_steps("adopting a model", engine.catalog.create_model_rebuild(open_scorer(model)))
    rows.append(
        Measurement("Adopting a model of a million items", time.process_time() - started, "s")
    )
    started = time.process_time()
    for change in changes[:1000]:
        engine.update_catalog([change])
    rows.append(Measurement("One catalogue change", 1000 * (time.process_time() - started), "µs"))

    for name, rules in {
        "no rules": {},
        "same category": {"same": ["category"]},
        "a cap that leaves lists short": {"cap": {"aisle": 2}},
        "all but one in a thousand blocked": {
            "block_items": [item.item_id for index, item in enumerate(catalog) if index % 1000]
        },
    }.items():
        pauses.time_steps(
            "taking new rules", engine.catalog.create_settings_rebuild(Settings(rules=rules))
        )
        cost = measure_stages(engine, clicks, 256)["all"]
        rows.append(Measurement(f"Engine but its scorer, {name}", cost, "µs"))
        for partition in range(12):
            engine.sessions.drop_partition(partition)
    return rows + [
        Measurement(f"Longest pause: {k}", ms, "ms", at_most=50) for k, ms in pauses.longest.items()
    ]


if __name__ == "__main__":
    main(run_benchmark)
