"""Worker CPU for each event on real Kafka, beside peers that recommend nothing.

Each contender is warmed up, then frozen while a backlog is written. The figure is the CPU time of
all its threads from the thaw until it has answered and committed the whole backlog.
"""

import signal
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import Measurement, Options, get_peer_python, main
from benchmarks.rig import (
    BenchmarkDeployment,
    Records,
    generate_live_clicks,
    get_cpu_seconds,
    open_deployment,
)
from tests.support.kafka import TopicReader, wait_until
from yoda_stream.demo.broker import LocalBroker

QUIX = "quixstreams==3.28.2"
N_WARM_UP = 20_000
N_EVENTS = 200_000
N_FAUST_EVENTS = 20_000
EXPERIMENTS = {"trial": {"arms": {"control": {}, "treatment": {"rules": {"block_items": ["p1"]}}}}}
"""Both arms rank alike, so that only the cost of splitting shows."""


def drain_backlog(
    deployment: BenchmarkDeployment,
    processes: list[subprocess.Popen[bytes]],
    group: str,
    clicks: Records,
) -> float:
    """Return microseconds of CPU for each click after the warm-up."""
    stream = deployment.stream

    def send_and_wait(count: int) -> None:
        wait_until(
            lambda: stream.count_offsets(stream.names.recommendations) >= count, 600, "the lists"
        )
        stream.wait_committed(group)

    deployment.send_records(clicks[:N_WARM_UP])
    send_and_wait(N_WARM_UP)
    for process in processes:
        process.send_signal(signal.SIGSTOP)
    deployment.send_records(clicks[N_WARM_UP:])
    before = get_cpu_seconds(*processes)
    for process in processes:
        process.send_signal(signal.SIGCONT)
    send_and_wait(len(clicks))
    return (get_cpu_seconds(*processes) - before) / (len(clicks) - N_WARM_UP) * 1e6


def measure_workers(
    broker: LocalBroker, clicks: Records, top: int, n_workers: int = 1, **settings: object
) -> tuple[float, int]:
    """Return the CPU for each event, and the mean size of a list."""
    with open_deployment(broker) as deployment:
        deployment.publish_shop()
        settings["worker__session_timeout_s"] = 60  # It must outlast the freeze.
        workers = [deployment.workers.start(top=top, **settings) for _ in range(n_workers)]
        cpu_us = drain_backlog(
            deployment,
            [worker.process for worker in workers],
            deployment.stream.names.group,
            clicks,
        )
        with TopicReader(broker.address, deployment.stream.names.recommendations) as reader:
            lists = reader.read_until(lambda messages: len(messages) >= 1000)
        return cpu_us, round(statistics.mean(len(message.value()) for message in lists))


def measure_peer(
    broker: LocalBroker, clicks: Records, name: str, size: int, python: Path | str = sys.executable
) -> float:
    with open_deployment(broker) as deployment:
        process = deployment.start_peer(name, size, python)
        return drain_backlog(deployment, [process], deployment.stream.names.prefix + "peer", clicks)


def run_benchmark(_: Options) -> list[Measurement]:
    clicks = generate_live_clicks(N_WARM_UP + N_EVENTS)
    with LocalBroker() as broker:
        top_20, size_20 = measure_workers(broker, clicks, 20)
        faust = measure_peer(broker, clicks[: N_WARM_UP + N_FAUST_EVENTS], "faust_agent", size_20)
        top_10, size_10 = measure_workers(broker, clicks, 10)
        in_experiment, _ = measure_workers(broker, clicks, 10, experiments=EXPERIMENTS)
        quix = measure_peer(broker, clicks, "quix_app", size_10, get_peer_python("quix", QUIX))
        scaled = {n: measure_workers(broker, clicks, 10, n)[0] for n in (2, 4)}
    return [
        Measurement(
            "Worker CPU an event, top 20", top_20, "µs", "a Faust agent", faust, at_most=0.2
        ),
        Measurement("Worker CPU an event, top 10", top_10, "µs", "Quix Streams", quix, at_most=0.5),
        Measurement("The same in an experiment", in_experiment, "µs", "none", top_10, at_most=1.05),
        *(
            Measurement(f"The same over {n} workers", us, "µs", "one", top_10)
            for n, us in scaled.items()
        ),
        Measurement(
            "A click, with its key", statistics.mean(len(k + v) for k, v in clicks), "bytes"
        ),
        Measurement("A top-10 list", size_10, "bytes"),
    ]


if __name__ == "__main__":
    main(run_benchmark)
