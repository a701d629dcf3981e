"""The trainer process that `launcher` starts: reads from Kafka, trains, and publishes."""

import asyncio
import errno
import json
import logging
import os
import sys
import traceback
from pathlib import Path

import msgspec

from yoda_stream.common.clock import get_epoch_ms
from yoda_stream.common.progress import log_step
from yoda_stream.common.spill import SpillDirectory, limit_resident_pages
from yoda_stream.common.tasks import SERIAL_RUNNER, TaskRunner
from yoda_stream.errors import ModelError, YodaError
from yoda_stream.kafka.admin.topics import TopicNames
from yoda_stream.kafka.client.factory import open_consumer
from yoda_stream.kafka.stores.catalog_reader import read_catalog
from yoda_stream.kafka.stores.model_log import RejectionRecord
from yoda_stream.kafka.stores.model_transfer import ModelReader, ModelWriter
from yoda_stream.models.catalog import Catalog
from yoda_stream.models.history import History
from yoda_stream.models.model import ModelInfo
from yoda_stream.models.registry import fit_model, open_scorer
from yoda_stream.models.serialization import save_model
from yoda_stream.models.trends import TREND_WINDOW_MS, fit_trends
from yoda_stream.settings import Settings
from yoda_stream.training.experiments_job import update_experiments
from yoda_stream.training.gate import Gate, GateDecision, ServingModel
from yoda_stream.training.history_reader import read_history
from yoda_stream.training.launcher import (
    CLIENT_SECRET_VARIABLE,
    JOB_FILE,
    PASSWORD_VARIABLE,
    REPORT_FILE,
    JobReport,
    TrainingJob,
)
from yoda_stream.training.runners import open_runner
from yoda_stream.training.selection import RecordSelector

_MAX_TREND_EVENTS = 2_000_000
_TRENDS_TTL_INTERVALS = 6
_RELEASE_FRACTION = 0.75
"""Mapped pages are released at this fraction of `compaction.memory_mb`."""
_TIME_LIMIT_MS = 2**63 - 1

log = logging.getLogger("yoda_stream.training.job")  # It runs as __main__.


def run_compaction(settings: Settings, path: Path, event_fraction: float) -> JobReport:
    """Train a model with `settings`, save it at `path`, and publish it if it passes the gate.

    It is trained on the newest `event_fraction` of the events that `settings` allows.
    """
    revision = asyncio.run(_fetch_revision(settings))
    spill = SpillDirectory.from_cache_directory(settings.cache_dir)
    excluded = tuple(time_range.bounds_ms for time_range in settings.compaction.exclude)
    with log_step("reading the catalogue"):
        catalog = asyncio.run(_read_catalog(settings))
    with open_runner(settings, path.parent) as runner:
        with log_step("reading history"):
            selection = RecordSelector(settings, runner, spill, excluded).select_newest(
                settings.compaction.max_events, event_fraction
            )
            history = read_history(settings, selection.parts, excluded, catalog, runner, spill)
        if not history.n_sessions:
            return JobReport("no_data", "there are no sessions to learn from")
        volume = len(history.events) + selection.omitted_event_count
        with log_step("gate"):
            decision = _run_gate(history, volume, catalog, settings, runner)
        reason = decision.reason
        if not decision.passed:
            asyncio.run(_record_refusal(settings, RejectionRecord(reason, revision)))
            return JobReport("refused", reason)
        with log_step(f"training {settings.model.algorithm} on {len(history.events):,} events"):
            model = fit_model(history, settings.model, runner, heads=decision.heads)
    del history, catalog
    save_model(open_scorer(model).model, path)
    info = model.info
    del model
    if not asyncio.run(_publish_model(settings, path, info, volume, revision)):
        return JobReport("superseded", "another model was published or refused meanwhile")
    coverage = f"trained on {info.n_events:,} of {volume:,} events"
    if selection.is_estimate:
        coverage += " (the total is an estimate)"
    return JobReport("published", f"{info.version}: {reason}; {coverage}")


def refresh_trends(settings: Settings, path: Path, event_fraction: float) -> JobReport:
    """Fit trends with `settings`, save them at `path`, and publish them.

    They use the newest `event_fraction` of their events. `compaction.exclude` does not apply:
    during a sale, the sale is the trend.
    """
    now_ms = get_epoch_ms()
    since_ms = now_ms - TREND_WINDOW_MS
    spill = SpillDirectory.from_cache_directory(settings.cache_dir)
    too_old = (-_TIME_LIMIT_MS, since_ms)
    selector = RecordSelector(settings, SERIAL_RUNNER, spill, (too_old,), since_ms)
    parts = selector.select_newest(_MAX_TREND_EVENTS, event_fraction).parts
    # Trends count back from their newest event, which a fast device clock must not set.
    future = (get_epoch_ms() + 1, _TIME_LIMIT_MS)
    history = read_history(settings, parts, (too_old, future), (), SERIAL_RUNNER, spill)
    if not history.n_sessions:
        return JobReport("no_data", "there are no recent clicks")
    trends = fit_trends(history, now_ms)
    save_model(trends, path)
    asyncio.run(_publish_trends(settings, path, trends.info))
    return JobReport("published", trends.version)


def _run_gate(
    history: History, volume: int, catalog: Catalog, settings: Settings, runner: TaskRunner
) -> GateDecision:
    if (live := asyncio.run(_load_serving_model(settings))) is None:
        return GateDecision(True, "no model was serving")
    gate = Gate(history, volume, catalog, live, settings)
    del live
    return gate.validate_candidate(runner)


async def _fetch_revision(settings: Settings) -> int:
    async with ModelReader.open(settings) as reader:
        return reader.registry.revision


async def _read_catalog(settings: Settings) -> Catalog:
    async with open_consumer(settings) as consumer:
        return await read_catalog(consumer, TopicNames.from_settings(settings))


async def _load_serving_model(settings: Settings) -> ServingModel | None:
    """Return the model that workers serve: like them, skip any that cannot be opened."""
    async with ModelReader.open(settings) as reader:
        for entry in reader.registry.candidates:
            try:
                model = await reader.download_model(entry.manifest, is_pageable=True)
                model = open_scorer(model).model
            except ModelError as error:
                log.warning("cannot compare with %s: %s", entry.manifest.version, error)
            else:
                return ServingModel(model, entry.volume)
    return None


async def _record_refusal(settings: Settings, record: RejectionRecord) -> None:
    async with ModelWriter.open(settings) as writer:
        await writer.append_record(record)


async def _publish_model(
    settings: Settings, path: Path, info: ModelInfo, volume: int, revision: int
) -> bool:
    async with ModelWriter.open(settings) as writer:
        return await writer.publish_model(path, info, volume, revision)


async def _publish_trends(settings: Settings, path: Path, info: ModelInfo) -> None:
    fresh_ms = int(_TRENDS_TTL_INTERVALS * settings.compaction.trends_interval_s * 1000)
    async with ModelWriter.open(settings) as writer:
        await writer.publish_trends(path, info, fresh_ms)


def _run_job(job: TrainingJob, settings: Settings, path: Path) -> JobReport:
    if job.kind == "experiments":
        return asyncio.run(update_experiments(settings))
    run_training = run_compaction if job.kind == "model" else refresh_trends
    spill = SpillDirectory.from_cache_directory(settings.cache_dir)
    with limit_resident_pages(
        spill, int(_RELEASE_FRACTION * (settings.compaction.memory_mb << 20))
    ):
        return run_training(settings, path, job.event_fraction)


def main(job_directory: Path) -> None:
    """Run the job described in `job_directory`, and write its report there."""
    logging.basicConfig(format="%(levelname)s %(name)s %(message)s")
    logging.getLogger("yoda_stream").setLevel(logging.INFO)
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
    job = msgspec.json.decode((job_directory / JOB_FILE).read_bytes(), type=TrainingJob)
    values = json.loads(job.settings)
    if values["kafka"]["password"]:
        values["kafka"]["password"] = os.environ[PASSWORD_VARIABLE]
    if values["kafka"]["oauth"]["client_secret"]:
        values["kafka"]["oauth"]["client_secret"] = os.environ[CLIENT_SECRET_VARIABLE]
    try:
        report = _run_job(job, Settings.model_validate(values), job_directory / "model")
    except YodaError as error:
        report = JobReport("failed", str(error))
    except MemoryError:
        report = JobReport("out_of_memory", "the system had no more memory to give")
    except OSError as error:
        is_disk_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        cause = f"cannot write to {job_directory.parent}: {error.strerror}"
        report = JobReport("failed", cause if is_disk_full else traceback.format_exc())
    except Exception:
        report = JobReport("failed", traceback.format_exc())
    # The launcher has allocated this file's first block, which a full disk cannot take away.
    with (job_directory / REPORT_FILE).open("r+b") as file:
        file.write(msgspec.json.encode(report))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
