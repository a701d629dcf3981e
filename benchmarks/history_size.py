"""What more history buys: accuracy on validation sessions, from the newest part of the rest."""

from dataclasses import replace

from benchmarks.datasets import (
    DataSet,
    build_protocol_settings,
    compute_hit_rate,
    compute_reciprocal_rank,
)
from benchmarks.harness import Measurement, Options, main

_DATA_SETS = ("diginetica", "rees46_electronics", "globo")
_DIVISORS = (8, 4, 2, 1)
_MAX_VALIDATION_EVENTS = 40_000


def measure_data_set(name: str, data: DataSet) -> list[Measurement]:
    data = data.to_validation_split()
    data = replace(data, test=data.test.head(_MAX_VALIDATION_EVENTS))
    measurements = []
    for divisor in _DIVISORS:
        training = data.training.tail(len(data.training) // divisor)
        cases = replace(data, training=training).rank_test_cases(build_protocol_settings())
        label = f"{name}, the newest {len(training):,} events"
        measurements.append(Measurement(f"{label}: HR@20", compute_hit_rate(cases), "%"))
        measurements.append(Measurement("  MRR@20", compute_reciprocal_rank(cases), "%"))
    return measurements


def run_benchmark(options: Options) -> list[Measurement]:
    names = _DATA_SETS if options.data else ()
    return [
        row for name in names for row in measure_data_set(name, DataSet.read(options.data / name))
    ]


if __name__ == "__main__":
    main(run_benchmark)
