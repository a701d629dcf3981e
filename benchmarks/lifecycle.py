"""A worker's start, its idle cost, a new item's way into its lists, and a large restore."""

import subprocess
import time

import polars as pl

from benchmarks.harness import Measurement, Options, main
from benchmarks.rig import (
    YODA_STREAM,
    BenchmarkDeployment,
    get_cpu_seconds,
    get_shop,
    open_deployment,
)
from tests.support.kafka import wait_until
from tests.support.worker import Worker
from yoda_stream.demo.broker import LocalBroker
from yoda_stream.domain.types import Item

N_SESSIONS = 500_000
IDLE_S = 10


def time_start(deployment: BenchmarkDeployment, **settings: object) -> tuple[Worker, float]:
    started = time.monotonic()
    return deployment.workers.start(**settings), time.monotonic() - started


def time_help() -> float:
    started = time.monotonic()
    subprocess.run([*YODA_STREAM, "--help"], check=True, capture_output=True)
    return time.monotonic() - started


def time_new_item(deployment: BenchmarkDeployment) -> float:
    """Time from before a catalogue row is sent until a client has read a list that holds it."""
    similar_item = get_shop().build_catalog()[0]
    started = time.monotonic()
    deployment.stream.upsert_items([Item("new", attributes=similar_item.attributes)])
    wait_until(
        lambda: "new" in deployment.stream.get_items_after(similar_item.item_id), 30, "the new item"
    )
    return time.monotonic() - started


def measure_start_and_idle(deployment: BenchmarkDeployment) -> list[Measurement]:
    deployment.publish_shop()
    deployment.workers.start().stop()  # This one compiles the kernels, if nothing has yet.
    worker, start_s = time_start(deployment, compaction__enabled=True, compaction__trends=False)
    deployment.stream.get_items_after("p1")
    first_ms = 1000 * worker.get_metric("yoda_batch_seconds_sum")
    new_item_s = time_new_item(deployment)
    time.sleep(3)
    before = get_cpu_seconds(worker.process)
    time.sleep(IDLE_S)
    idle = (get_cpu_seconds(worker.process) - before) / IDLE_S
    return [
        Measurement("`--help`", min(time_help() for _ in range(3)), "s", at_most=0.3),
        Measurement("Start to ready, with a model and a catalogue", start_s, "s", at_most=5),
        Measurement("Answering the first click after that", first_ms, "ms", at_most=10),
        Measurement("From a new catalogue row to a list that holds it", new_item_s, "s", at_most=5),
        Measurement("An idle worker", 100 * idle, "% of a core", at_most=3),
    ]


def measure_restore(deployment: BenchmarkDeployment) -> list[Measurement]:
    """A worker writes the changelog, so it holds old versions too, as before a cleaning."""
    clicks = get_shop().generate_history(
        N_SESSIONS, end_ms=int(time.time() * 1000), span_ms=600_000
    )
    worker = deployment.workers.start(top=1)
    for chunk in clicks.iter_slices(200_000):
        deployment.send_records(
            chunk.select("session_id", value=pl.struct(pl.all()).struct.json_encode()).rows()
        )
    deployment.stream.wait_committed(timeout_s=900)
    worker.stop()
    deployment.publish_shop()  # Only now, since scoring those clicks would take most of the run.
    worker, start_s = time_start(deployment)
    n_sessions = worker.get_metric("yoda_active_sessions")
    assert n_sessions == N_SESSIONS, n_sessions
    n_records = sum(line["records"] for line in worker.find_log_records("partition restored"))
    memory_mb = worker.get_metric("process_resident_memory_bytes") / 2**20
    return [
        Measurement(f"Start to ready, with {N_SESSIONS:,} live sessions", start_s, "s", at_most=4),
        Measurement("Their changelog", n_records, "records"),
        Measurement("That worker's memory", memory_mb, "MB"),
    ]


def run_benchmark(_: Options) -> list[Measurement]:
    measurements = []
    with LocalBroker() as broker:
        for chunk in (measure_start_and_idle, measure_restore):
            with open_deployment(broker) as deployment:
                measurements += chunk(deployment)
    return measurements


if __name__ == "__main__":
    main(run_benchmark)
