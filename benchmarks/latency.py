"""Click-to-list latency under open-loop load, beside a bare aiokafka echo on the same broker."""

import subprocess
import time

import numpy as np

from benchmarks.harness import Measurement, Options, main
from benchmarks.load_client import LoadClient
from benchmarks.rig import (
    N_TRAINING_SESSIONS,
    BenchmarkDeployment,
    generate_live_clicks,
    get_shop,
    open_deployment,
)
from yoda_stream.demo.broker import LocalBroker
from yoda_stream.kernels.array_types import Array

RATES = (1000, 10_000)
MAX_P99_RATIOS = {1000: 1.5, 10_000: 2}
WARM_UP_S = 20
"""For each contender: the JVM takes this long to compile the paths that it uses in the broker."""
N_ROUNDS = 4
ROUND_S = 5
MAX_COMPACTION_S = 200
COMPACTION_RATE = 1000


def measure_alternately(*clients: LoadClient) -> list[dict[int, Array]]:
    """Return each one's latencies at each rate. Taking turns spreads the machine's noise."""
    for client in clients:
        client.offer_load(RATES[-1], WARM_UP_S)
    results = {(client, rate): [] for rate in RATES for client in clients}
    for _ in range(N_ROUNDS):
        for (client, rate), rounds in results.items():
            rounds.append(client.offer_load(rate, ROUND_S))
    return [{rate: np.concatenate(results[client, rate]) for rate in RATES} for client in clients]


def measure_during_compaction(deployment: BenchmarkDeployment, client: LoadClient) -> Array:
    """Measure a worker that leads, from when it is ready until it serves the model that it made."""
    events = deployment.stream.settings.cache_dir / "history.parquet"
    get_shop().generate_history(N_TRAINING_SESSIONS, end_ms=int(time.time() * 1000)).write_parquet(
        events
    )
    subprocess.run(deployment.build_command("import", events), check=True, capture_output=True)
    worker = deployment.workers.start(compaction__enabled=True, compaction__interval_s=8)

    def has_swapped() -> bool:
        return len(worker.find_log_records("model adopted")) > 1

    latencies = client.offer_load(COMPACTION_RATE, MAX_COMPACTION_S, has_swapped)
    assert has_swapped(), f"compaction brought no new model:\n{worker.output}"
    return latencies


def run_benchmark(_: Options) -> list[Measurement]:
    count = RATES[-1] * WARM_UP_S + sum(RATES) * N_ROUNDS * ROUND_S
    clicks = generate_live_clicks(count + COMPACTION_RATE * MAX_COMPACTION_S)
    with (
        LocalBroker() as broker,
        open_deployment(broker) as echo_client,
        open_deployment(broker) as deployment,
    ):
        echo_client.start_peer("aiokafka_echo")
        deployment.publish_shop()
        worker = deployment.workers.start()
        echo, worker_client = measure_alternately(
            LoadClient(echo_client, clicks), client := LoadClient(deployment, clicks)
        )
        worker.stop()
        busy = measure_during_compaction(deployment, client)
    measurements = []
    for rate in RATES:
        for percent, max_ratio in ((50, 2), (99, MAX_P99_RATIOS[rate])):
            figures = (
                float(np.percentile(results[rate], percent)) for results in (worker_client, echo)
            )
            label = f"Latency at {rate:,} events/s, p{percent}"
            measurements.append(
                Measurement(label, next(figures), "ms", "an echo", next(figures), max_ratio)
            )
        measurements.append(Measurement(label, measurements[-1].value, "ms", at_most=10))
    quiet, during = (
        float(np.percentile(results, 99)) for results in (worker_client[COMPACTION_RATE], busy)
    )
    label = f"p99 at {COMPACTION_RATE:,} events/s through a compaction and a swap"
    return [*measurements, Measurement(label, during, "ms", "without", quiet, at_most=2)]


if __name__ == "__main__":
    main(run_benchmark)
