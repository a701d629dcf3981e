"""The worker's metrics that are computed at scrape time, and so cost the click path nothing."""

import functools
import time
from collections.abc import Mapping

from yoda_stream.common.metrics import Metrics, Samples
from yoda_stream.domain.click_fields import DROPPABLE_FIELDS
from yoda_stream.engine.engine import Engine
from yoda_stream.engine.list_json import ListLabel
from yoda_stream.worker.context import WorkerContext

_COUNTERS_BY_FIELD = {
    "late": ("yoda_late_events_total", "Accepted clicks older than their session's newest."),
    "without_consent": ("yoda_no_consent_events_total", "Accepted clicks that were not stored."),
    "evicted": ("yoda_evicted_sessions_total", "Sessions that ended early, at a limit."),
    "lists": ("yoda_lists_total", "Lists made for clicks; fewer than accepted when behind."),
    "unknown_triggers": (
        "yoda_unknown_triggers_total",
        "Lists triggered by an item that the model does not know.",
    ),
    "listed_items": ("yoda_listed_items_total", "Items in the lists made for clicks."),
    "fallback_items": ("yoda_fallback_items_total", "Listed items that are merely popular."),
}
_ONLINE_METRICS_BY_FIELD = {
    "evaluated_lists": ("yoda_judged_lists_total", "Lists that the session's next click followed."),
    "hits": ("yoda_hits_total", "Judged lists that held the item clicked next."),
    "reciprocal_ranks": ("yoda_reciprocal_ranks_total", "The sum of 1 / rank over the hits."),
}


def register_collectors(context: WorkerContext) -> None:
    """Add the scrape-time metrics of the worker in `context` to its registry."""
    _register_stream_collectors(context)
    _register_model_collectors(context.metrics, context.engine)


def _label_by_partition(values: Mapping[int, float]) -> Samples:
    return {(str(partition),): value for partition, value in values.items()}


def _register_stream_collectors(context: WorkerContext) -> None:
    engine = context.engine
    add_collector = context.metrics.add_collector

    def count_events() -> Samples:
        counters = engine.get_counters()
        outcomes = {"accepted": counters.accepted, **context.metrics.events}
        outcomes["duplicate"] += counters.duplicates
        return {(outcome,): count for outcome, count in outcomes.items()}

    add_collector(
        "yoda_events_total",
        "Records read from `clicks`: accepted, duplicate, forwarded, skipped or rejected.",
        count_events,
        "outcome",
    )
    add_collector(
        "yoda_dropped_values_total",
        "Invalid values dropped from events that were otherwise accepted.",
        lambda: {(f.name,): context.metrics.dropped_values[f.name] for f in DROPPABLE_FIELDS},
        "field",
    )
    add_collector(
        "yoda_impressions_total",
        "Impressions: stored, or dropped because their session has no room for more.",
        lambda: {
            ("stored",): int(engine.sessions.totals["impressions"]),
            ("dropped",): int(engine.sessions.totals["dropped_impressions"]),
        },
        "outcome",
    )
    add_collector(
        "yoda_consumer_lag",
        "Records of an owned partition not yet applied.",
        lambda: _label_by_partition(context.partitions.get_lags()),
        "partition",
    )
    add_collector(
        "yoda_stalled_seconds",
        "Since an owned partition last made progress. Idle ones stay near the commit interval.",
        lambda: _label_by_partition(context.partitions.get_stall_durations()),
        "partition",
    )
    add_collector(
        "yoda_partitions", "Partitions of `clicks` in all.", lambda: context.partition_count
    )
    add_collector(
        "yoda_active_sessions",
        "Live sessions in this worker.",
        lambda: engine.sessions.session_count,
    )
    add_collector(
        "yoda_profiles",
        "Profiles of visitors and users in this worker.",
        lambda: engine.profiles.store.profile_count,
    )
    add_collector(
        "yoda_profile_partitions_loaded",
        "Owned partitions whose profiles are restored; 0 if profiles are off.",
        lambda: int(engine.profiles.is_loaded.sum()),
    )
    add_collector("yoda_ready", "1 while `/readyz` passes.", lambda: context.health.is_ready)
    add_collector(
        "yoda_degraded",
        "1 while restoring, or while Kafka is silent.",
        lambda: context.health.is_degraded,
    )


def _register_model_collectors(metrics: Metrics, engine: Engine) -> None:
    def get_counter(field: str) -> Samples:
        return float(getattr(engine.get_counters(), field))

    def get_online_metric(field: str) -> Samples:
        return {
            (version,): getattr(totals, field)
            for version, totals in engine.get_online_metrics().items()
        }

    metrics.add_collector(
        "yoda_model_info",
        "1 for the model being served.",
        lambda: {(engine.model.version, engine.model.info.algorithm): 1},
        "version",
        "algorithm",
    )
    metrics.add_collector(
        "yoda_model_age_seconds",
        "Since the served model was trained, or else since start.",
        lambda: time.time() - engine.model.info.trained_ms / 1000,
    )
    metrics.add_collector(
        "yoda_catalog_coverage_ratio",
        "The share of eligible products listed since the model arrived.",
        engine.compute_coverage,
    )
    metrics.add_collector(
        "yoda_experiment_lists_total",
        "Lists served in each arm of the running experiments, on the stream and on request.",
        lambda: {
            tuple(map(str, label)): n for label, n in engine.arm_router.get_list_counts().items()
        },
        *ListLabel._fields,
    )
    metrics.add_collector(
        "yoda_experiment_missing_models",
        "Models that arms name but that are not loaded. Those arms get the usual lists.",
        lambda: len(engine.arm_router.list_missing_models()),
    )
    for field, (name, description) in _COUNTERS_BY_FIELD.items():
        metrics.add_collector(name, description, functools.partial(get_counter, field))
    for field, (name, description) in _ONLINE_METRICS_BY_FIELD.items():
        read_samples = functools.partial(get_online_metric, field)
        metrics.add_collector(name, description, read_samples, "version")
