"""Worker CPU at steady rates beside Quix Streams, and median latency beside an aiokafka echo.

The contenders take turns on one broker. CPU is that of all threads, idle time included.
"""

import subprocess
import time
from dataclasses import dataclass, field

import numpy as np

from benchmarks.harness import Measurement, Options, get_peer_python, main
from benchmarks.load_client import LoadClient
from benchmarks.rig import generate_live_clicks, get_cpu_seconds, open_deployment
from benchmarks.throughput import QUIX
from yoda_stream.demo.broker import LocalBroker

RATES = (100, 1000)
HIGH_RATES = (3000, 10_000)
"""For the worker alone, to show how its CPU rises with load."""
WARM_UP_RATE = 1000
WARM_UP_S = 10
ROUND_COUNT = 3
ROUND_S = 5
IDLE_S = 10
LIST_BYTES = 900


@dataclass
class Contender:
    """A `process` that answers the clicks of `client`, and its results by rate."""

    process: subprocess.Popen[bytes]
    client: LoadClient
    cpu_percents: dict[int, list[float]] = field(default_factory=dict)
    latencies_ms: dict[int, list[float]] = field(default_factory=dict)

    def run_round(self, rate: int, seconds: float) -> None:
        """Offer `rate` clicks a second for `seconds`, and record the CPU and the latencies."""
        start_cpu_s = get_cpu_seconds(self.process)
        latencies_ms = self.client.offer_load(rate, seconds)
        cpu_s = get_cpu_seconds(self.process) - start_cpu_s
        self.cpu_percents.setdefault(rate, []).append(100 * cpu_s / seconds)
        self.latencies_ms.setdefault(rate, []).extend(latencies_ms)

    def get_cpu_percent(self, rate: int) -> float:
        return float(np.mean(self.cpu_percents[rate]))

    def get_median_latency_ms(self, rate: int) -> float:
        return float(np.median(self.latencies_ms[rate]))


def measure_idle_percents(*contenders: Contender) -> list[float]:
    """Return the CPU of each of `contenders` over `IDLE_S` without clicks."""
    start_cpu_s = np.array([get_cpu_seconds(contender.process) for contender in contenders])
    time.sleep(IDLE_S)
    stop_cpu_s = np.array([get_cpu_seconds(contender.process) for contender in contenders])
    return (100 * (stop_cpu_s - start_cpu_s) / IDLE_S).tolist()


def compare_at_rate(
    rate: int, worker: Contender, quix: Contender, echo: Contender
) -> list[Measurement]:
    cpu = worker.get_cpu_percent(rate), "% of a core", "Quix Streams", quix.get_cpu_percent(rate)
    latency = worker.get_median_latency_ms(rate), "ms", "an echo", echo.get_median_latency_ms(rate)
    return [
        Measurement(f"CPU at {rate:,} events/s", *cpu, at_most=0.5),
        Measurement("Its p50 latency", *latency, at_most=2),
        Measurement("That of Quix Streams", quix.get_median_latency_ms(rate), "ms"),
    ]


def run_benchmark(_: Options) -> list[Measurement]:
    clicks = generate_live_clicks(
        WARM_UP_RATE * WARM_UP_S + (sum(RATES) * ROUND_COUNT + sum(HIGH_RATES)) * ROUND_S
    )
    with (
        LocalBroker() as broker,
        open_deployment(broker) as own,
        open_deployment(broker) as for_quix,
        open_deployment(broker) as for_echo,
    ):
        quix_process = for_quix.start_peer("quix_app", LIST_BYTES, get_peer_python("quix", QUIX))
        quix = Contender(quix_process, LoadClient(for_quix, clicks))
        echo = Contender(for_echo.start_peer("aiokafka_echo"), LoadClient(for_echo, clicks))
        own.publish_shop()
        worker_process = own.workers.start(top=10, compaction__enabled=True).process
        worker = Contender(worker_process, LoadClient(own, clicks))
        contenders = worker, quix, echo
        for contender in contenders:
            contender.client.offer_load(WARM_UP_RATE, WARM_UP_S)
        for rate in RATES * ROUND_COUNT:
            for contender in contenders:
                contender.run_round(rate, ROUND_S)
        worker_idle, quix_idle = measure_idle_percents(worker, quix)
        for rate in HIGH_RATES:
            worker.run_round(rate, ROUND_S)
    return [
        Measurement("CPU when idle", worker_idle, "% of a core"),
        Measurement("That of Quix Streams", quix_idle, "% of a core"),
        *(row for rate in RATES for row in compare_at_rate(rate, *contenders)),
        *(
            Measurement(f"CPU at {rate:,} events/s", worker.get_cpu_percent(rate), "% of a core")
            for rate in HIGH_RATES
        ),
    ]


if __name__ == "__main__":
    main(run_benchmark)
