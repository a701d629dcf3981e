"""Seeded faults under load, with the outcome checked against `replay`.

By default, each kind strikes once. With `--full`, 50 strike workers on one broker, and that broker,
and 10 more strike a cluster of three.
"""

import itertools
import random
import tempfile
from pathlib import Path

from benchmarks.harness import Measurement, Options, main
from tests.support.faults import FAULTS, run_faults
from tests.support.replicated import ReplicatedCluster
from yoda_stream.demo.broker import LocalBroker

SEED = 50
FAILOVERS = ("restart_broker", "pause_broker", "kill", "restart_broker", "freeze")


def measure_fault_run(
    broker: LocalBroker | ReplicatedCluster, kinds: tuple[str, ...], count: int
) -> list[Measurement]:
    faults = list(itertools.islice(itertools.cycle(kinds), count))
    random.Random(SEED).shuffle(faults)
    with tempfile.TemporaryDirectory() as directory:
        outcome = run_faults(broker, Path(directory), faults, SEED, rate=1000)
    n_brokers = len(broker.address.split(","))
    return [
        Measurement(
            f"Load during {count} faults on {n_brokers} broker(s)", outcome.n_events, "events"
        ),
        *(
            Measurement(f"  {label}", error_count, "", at_most=0)
            for label, error_count in outcome.errors.items()
        ),
        Measurement("  lists sent again", outcome.n_repeated_lists, "lists"),
        Measurement("  slowest exit on SIGTERM", outcome.slowest_exit_s, "s", at_most=10),
    ]


def run_benchmark(options: Options) -> list[Measurement]:
    with LocalBroker() as broker:
        measurements = measure_fault_run(broker, FAULTS, 50 if options.full else len(FAULTS))
    if not options.full:
        return measurements
    with tempfile.TemporaryDirectory() as directory, ReplicatedCluster(Path(directory)) as brokers:
        return measurements + measure_fault_run(brokers, FAILOVERS, 10)


if __name__ == "__main__":
    main(run_benchmark)
