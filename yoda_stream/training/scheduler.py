"""Scheduling of compactions and trend refreshes."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import get_args

from yoda_stream.common.clock import DAY_MS, MINUTE_MS, get_epoch_ms
from yoda_stream.common.metrics import Metrics
from yoda_stream.errors import YodaError
from yoda_stream.kafka.admin.topics import TopicNames
from yoda_stream.kafka.client.factory import open_consumer
from yoda_stream.kafka.client.types import TopicPartition
from yoda_stream.kafka.stores.history import IDLE_SEGMENT_MS, fetch_end_offsets, roll_idle_segments
from yoda_stream.kafka.stores.model_log import ModelRegistryState
from yoda_stream.kafka.stores.model_transfer import ModelReader
from yoda_stream.settings import Settings
from yoda_stream.training.experiments_job import list_due_phases
from yoda_stream.training.launcher import JobKind, JobOutcome, JobReport, run_job

log = logging.getLogger(__name__)

FAILURE_OUTCOMES: tuple[JobOutcome, ...] = ("failed", "timed_out", "out_of_memory")
_RETRY_DELAY_MS = 5 * MINUTE_MS
_MIN_EVENT_FRACTION = 1 / 8
_POLL_INTERVAL_S = 0.5
_MAX_SLEEP_S = 10  # The wall clock may be set meanwhile.
_MIN_UPDATES_PER_RETENTION = 4
_JOB_NAMES = {
    "model": "compaction",
    "trends": "trends refresh",
    "experiments": "experiments update",
}


class CompactionScheduler:
    """Runs training jobs at the intervals of `settings`, and counts outcomes in `metrics`.

    Due times are derived from the model log, so a new leader continues its predecessor's schedule.
    Jobs have a low priority if `is_background`.
    """

    def __init__(self, settings: Settings, metrics: Metrics, is_background: bool = True) -> None:
        self._is_background = is_background
        self._settings = settings
        self._metrics = metrics
        self._counters = {
            "model": metrics.compactions,
            "trends": metrics.trend_refreshes,
            "experiments": metrics.experiment_updates,
        }
        self._event_fractions = dict.fromkeys(self._counters, 1.0)
        self._trained_offsets: dict[JobKind, dict[TopicPartition, int]] = {}
        for counter in self._counters.values():
            for outcome in get_args(JobOutcome):
                counter.labels(outcome)

    async def run_schedules(self, is_leader: Callable[[], bool]) -> None:
        """Run each job when it is due and `is_leader` returns true. Never returns."""
        schedules = [
            self._run_schedule("model", self._get_model_schedule, is_leader),
            self._run_schedule("experiments", self._get_experiments_schedule, is_leader),
        ]
        if self._settings.compaction.trends:
            schedules.append(self._run_schedule("trends", self._get_trends_schedule, is_leader))
        await asyncio.gather(*schedules)

    async def run_attempt(self, kind: JobKind) -> JobReport:
        """Run a job of `kind` now, unless its input is unchanged. Failures are in the report."""
        start_time = time.monotonic()
        try:
            if kind == "experiments":
                report = await self._update_experiments()
            else:
                report = await self._train_if_changed(kind)
        except (YodaError, OSError) as error:
            report = JobReport("failed", str(error))
        if kind == "model" and report.peak_bytes:
            self._metrics.compaction_seconds.observe(time.monotonic() - start_time)
        self._counters[kind].labels(report.outcome).inc()
        return report

    async def _run_schedule(
        self,
        kind: JobKind,
        get_schedule: Callable[[ModelRegistryState], tuple[int, int]],
        is_leader: Callable[[], bool],
    ) -> None:
        due_ms = 0
        while True:
            remaining_s = (due_ms - get_epoch_ms()) / 1000
            await asyncio.sleep(min(max(remaining_s, _POLL_INTERVAL_S), _MAX_SLEEP_S))
            if not is_leader() or get_epoch_ms() < due_ms:
                continue
            last_ms, delay_ms = get_schedule(await self._read_registry())
            if get_epoch_ms() < (due_ms := last_ms + delay_ms):
                continue
            report = await self.run_attempt(kind)
            _log_report(kind, report)
            delay_ms = (
                min(delay_ms, _RETRY_DELAY_MS) if report.outcome in FAILURE_OUTCOMES else delay_ms
            )
            due_ms = get_epoch_ms() + delay_ms

    def _get_model_schedule(self, registry: ModelRegistryState) -> tuple[int, int]:
        """Return the time of the last compaction and the delay until the next, in milliseconds."""
        last_ms = registry.evaluated_ms or 0
        model_age_ms = None if registry.first_ms is None else last_ms - registry.first_ms
        if registry.newest and registry.versions[registry.newest].is_manual:
            model_age_ms = last_ms  # A manually published model gets the full interval.
        return last_ms, self._settings.compaction.compute_delay_ms(model_age_ms)

    def _get_trends_schedule(self, registry: ModelRegistryState) -> tuple[int, int]:
        return registry.trends_ms or 0, int(self._settings.compaction.trends_interval_s * 1000)

    def _get_experiments_schedule(self, registry: ModelRegistryState) -> tuple[int, int]:
        """Outcomes must be stored several times within the retention of history."""
        settings = self._settings
        delay_ms = int(
            min(
                settings.compaction.experiments_interval_s * 1000,
                settings.kafka.history_days * DAY_MS / _MIN_UPDATES_PER_RETENTION,
            )
        )
        if not (phases := list_due_phases(registry, settings)):
            return get_epoch_ms(), min(delay_ms, MINUTE_MS)
        return min(registry.get_results(phase).progress.archived_ms for phase in phases), delay_ms

    async def _update_experiments(self) -> JobReport:
        async with ModelReader.open(self._settings) as reader:
            if not list_due_phases(reader.registry, self._settings):
                return JobReport("no_data", "no experiment has outcomes to store")
        return await self._run_job("experiments")

    async def _run_job(self, kind: JobKind) -> JobReport:
        return await run_job(self._settings, kind, self._event_fractions[kind], self._is_background)

    async def _read_registry(self) -> ModelRegistryState:
        while True:
            try:
                async with ModelReader.open(self._settings) as reader:
                    return reader.registry
            except YodaError as error:
                log.warning("cannot tell whether compaction is due", extra={"reason": str(error)})
                await asyncio.sleep(self._settings.kafka.request_timeout_s)

    async def _train_if_changed(self, kind: JobKind) -> JobReport:
        topics = TopicNames.from_settings(self._settings)
        async with open_consumer(self._settings) as consumer:
            if kind == "model":
                idle_since_ms = get_epoch_ms() - IDLE_SEGMENT_MS
                await roll_idle_segments(self._settings, consumer, idle_since_ms)
            end_offsets = await fetch_end_offsets(
                consumer, topics.sessions, topics.history, topics.catalog
            )
        if not any(
            end for partition, end in end_offsets.items() if partition.topic != topics.catalog
        ):
            return JobReport("no_data", "there are no sessions to learn from")
        if end_offsets == self._trained_offsets.get(kind):
            return JobReport("unchanged", "there is nothing new to learn from")
        report = await self._run_job(kind)
        if report.outcome not in FAILURE_OUTCOMES:  # Memory pressure may be temporary.
            self._event_fractions[kind] = min(2 * self._event_fractions[kind], 1.0)
        while (
            report.outcome == "out_of_memory" and self._event_fractions[kind] > _MIN_EVENT_FRACTION
        ):
            self._event_fractions[kind] /= 2
            log.warning("the trainer ran out of memory; trying again on half the events")
            report = await self._run_job(kind)
        if report.outcome not in (*FAILURE_OUTCOMES, "superseded"):
            self._trained_offsets[kind] = end_offsets
        return report


def _log_report(kind: JobKind, report: JobReport) -> None:
    level = logging.DEBUG
    if report.outcome in (*FAILURE_OUTCOMES, "refused"):
        level = logging.WARNING
    elif kind == "model" and report.outcome in ("published", "superseded"):
        level = logging.INFO
    details = {"outcome": report.outcome, "detail": report.detail}
    log.log(level, _JOB_NAMES[kind], extra=details)
