"""A compaction on Dask clusters of growing size: the peak memory of the largest worker."""

import tempfile
from pathlib import Path

from benchmarks.harness import Measurement, Options, main, read_peak_mb
from benchmarks.history_budget import measure_compaction, open_history
from tests.support.dask_cluster import DaskCluster
from yoda_stream.demo.broker import LocalBroker
from yoda_stream.demo.shop import Shop
from yoda_stream.settings import Settings

_WORKER_COUNTS = (1, 2, 4)
_EVENTS_PER_ITEM = 20


def measure_worker_peak_mb(settings: Settings, worker_count: int) -> float:
    with tempfile.TemporaryDirectory() as directory, DaskCluster(Path(directory)) as cluster:
        workers = cluster.start_workers(*[[]] * worker_count)
        measure_compaction(settings, dask_scheduler=cluster.address)
        return max(read_peak_mb(worker.pid) for worker in workers)


def run_benchmark(options: Options) -> list[Measurement]:
    event_count = 20_000_000 if options.full else 2_000_000
    shop = Shop(event_count // _EVENTS_PER_ITEM)
    with LocalBroker() as broker, open_history(broker, shop, event_count) as deployment:
        settings = deployment.stream.settings
        measure_compaction(settings)  # So that every measured compaction runs the gate.
        peaks = [measure_worker_peak_mb(settings, count) for count in _WORKER_COUNTS]
    rows = [Measurement(f"{event_count:,} events on one worker", peaks[0], "MB")]
    for count, peak_mb, previous_mb in zip(_WORKER_COUNTS[1:], peaks[1:], peaks, strict=False):
        rows.append(Measurement(f"On {count}", peak_mb, "MB", "on half", previous_mb, at_most=1))
    return rows


if __name__ == "__main__":
    main(run_benchmark)
