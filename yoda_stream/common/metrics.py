"""Every metric that Prometheus can scrape. No label takes its value from a visitor or an item."""

import bisect
import collections
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import numpy.typing as npt
import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from yoda_stream.common.clock import get_epoch_ms

Samples = float | Mapping[tuple[str, ...], float]
"""One value, or one for each tuple of label values."""

_LATENCY_BUCKETS_MS = (1, 2, 3, 5, 7, 10, 15, 25, 50, 100, 250, 500, 1000, 5000, 30_000, 300_000)
_BATCH_BUCKETS_S = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 1)
_KAFKA_BUCKETS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 2.5, 10, 60)
_COMPACTION_BUCKETS_S = (1, 5, 15, 30, 60, 120, 300, 600, 1800, 3600)
_MAX_PENDING_BATCHES = 500

prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]


class LockFreeHistogram(Collector):
    """The histogram `name`, with `description` and upper bucket `bounds`, for one thread.

    An observation costs a fraction of one in `prometheus_client`.
    """

    def __init__(self, name: str, description: str, bounds: Sequence[float]) -> None:
        self._name = name
        self._description = description
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def observe(self, value: float) -> None:
        """Count `value`."""
        self._counts[bisect.bisect_left(self._bounds, value)] += 1
        self._sum += value

    def collect(self) -> Iterator[Metric]:
        labels = [*(str(float(bound)) for bound in self._bounds), "+Inf"]
        buckets = list(zip(labels, itertools.accumulate(self._counts), strict=True))
        yield HistogramMetricFamily(self._name, self._description, buckets, self._sum)


class LatencyHistogram(LockFreeHistogram):
    """A histogram that observes whole batches, and defers bucketing to keep that cheap."""

    def __init__(self) -> None:
        super().__init__(
            "yoda_latency_seconds",
            "From the broker's append of a click to the acknowledgement of its list.",
            [bound_ms / 1000 for bound_ms in _LATENCY_BUCKETS_MS],
        )
        self._append_times_ms: list[npt.NDArray[np.int64]] = []
        self._ack_times_ms: list[int] = []

    def observe_since(self, appended_ms: npt.NDArray[np.int64]) -> None:
        """Observe the time from each of `appended_ms`, in epoch milliseconds, until now."""
        self._append_times_ms.append(appended_ms)
        self._ack_times_ms.append(get_epoch_ms())
        if len(self._append_times_ms) > _MAX_PENDING_BATCHES:
            self._aggregate_pending()

    def collect(self) -> Iterator[Metric]:
        self._aggregate_pending()
        return super().collect()

    def _aggregate_pending(self) -> None:
        if not self._append_times_ms:
            return
        appended = np.concatenate(self._append_times_ms)
        acknowledged = np.repeat(self._ack_times_ms, list(map(len, self._append_times_ms)))
        elapsed_ms = np.maximum(acknowledged - appended, 0)  # Our clock may trail the broker's.
        buckets = np.searchsorted(_LATENCY_BUCKETS_MS, elapsed_ms)
        self._counts = (np.bincount(buckets, minlength=len(self._counts)) + self._counts).tolist()
        self._sum += int(elapsed_ms.sum()) / 1000
        self._append_times_ms = []
        self._ack_times_ms = []


class Metrics(Collector):
    """The instruments of one process. `add_collector` adds those computed at scrape time."""

    def __init__(self) -> None:
        registry = CollectorRegistry()
        self.registry = registry
        self._collectors: list[tuple[str, str, Sequence[str], Callable[[], Samples]]] = []
        self.events = collections.Counter(duplicate=0, forwarded=0, skipped=0, rejected=0)
        """The outcomes of events that never reached the engine."""
        self.dropped_values = collections.Counter[str]()
        """By click field, the invalid values that were dropped from accepted events."""
        self.latency = LatencyHistogram()
        for collector in (self, self.latency, ProcessCollector(registry=None)):
            registry.register(collector)

        def create_counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(name, description, labels, registry=registry)

        def create_histogram(
            name: str, description: str, bounds: Sequence[float]
        ) -> LockFreeHistogram:
            registry.register(histogram := LockFreeHistogram(name, description, bounds))
            return histogram

        self.batch_seconds = create_histogram(
            "yoda_batch_seconds",
            "Reading, scoring and queueing one batch of clicks.",
            _BATCH_BUCKETS_S,
        )
        self.commit_seconds = create_histogram(
            "yoda_commit_seconds", "Saving one partition's sessions and offset.", _KAFKA_BUCKETS_S
        )
        self.restore_seconds = create_histogram(
            "yoda_restore_seconds",
            "Claiming one partition and loading its sessions.",
            _KAFKA_BUCKETS_S,
        )
        self.fenced = create_counter(
            "yoda_fenced_total", "Commits refused because the partition was claimed anew."
        )
        self.aged_out = create_counter(
            "yoda_aged_out_total", "Clicks that Kafka deleted before they were read."
        )
        self.dead_letters = create_counter(
            "yoda_dead_letters_total", "Rejected records, from any topic."
        )
        self.catalog_updated = Gauge(
            "yoda_catalog_updated_timestamp_seconds",
            "When the latest catalogue record was written; 0 if there is none.",
            registry=registry,
        )
        self.settings_reloads = create_counter(
            "yoda_settings_reloads_total", "Changes to the settings file, by outcome.", "outcome"
        )
        self.compaction_seconds = create_histogram(
            "yoda_compaction_seconds",
            "One compaction, whatever its outcome.",
            _COMPACTION_BUCKETS_S,
        )
        self.compactions = create_counter(
            "yoda_compactions_total", "Compactions, by outcome.", "outcome"
        )
        self.trend_refreshes = create_counter(
            "yoda_trend_refreshes_total", "Refreshes of the trends, by outcome.", "outcome"
        )
        self.experiment_updates = create_counter(
            "yoda_experiment_updates_total",
            "Updates of experiments' stored outcomes and reports, by outcome.",
            "outcome",
        )
        self.model_loads = create_counter(
            "yoda_model_loads_total", "Broadcast models received, by outcome.", "outcome"
        )
        self.model_pinned = Gauge(
            "yoda_model_pinned", "1 while a model version is pinned.", registry=registry
        )

    def add_collector(
        self, name: str, description: str, read_samples: Callable[[], Samples], *labels: str
    ) -> None:
        """Add metric `name` with `description` and `labels`; each scrape calls `read_samples`.

        The metric is a counter if `name` ends in `_total`, and otherwise a gauge.
        """
        self._collectors.append((name, description, labels, read_samples))

    def collect(self) -> Iterator[Metric]:
        for name, description, labels, read_samples in self._collectors:
            family_class = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = family_class(name, description, labels=labels)
            samples = read_samples()
            by_labels = samples if isinstance(samples, Mapping) else {(): samples}
            for label_values, value in by_labels.items():
                family.add_metric(label_values, value)
            yield family
