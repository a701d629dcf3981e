import asyncio
import dataclasses
import math
import os
import shutil
import stat
import subprocess
import sys
import urllib.request

import msgspec
import psutil
import pytest

from tests.support.broadcast import (
    get_live_model,
    make_single_item_model,
    save_to_directory,
    write_history_file,
)
from tests.support.kafka import wait_until
from tests.support.stream import START_MS, StreamFixture, make_click
from tests.support.worker import as_environment
from yoda_stream.common.metrics import Metrics
from yoda_stream.demo.broker import find_free_port
from yoda_stream.demo.shop import Shop
from yoda_stream.errors import ModelError
from yoda_stream.kafka.stores.model_log import RejectionRecord
from yoda_stream.kafka.stores.model_transfer import ModelWriter
from yoda_stream.settings import Settings
from yoda_stream.training import launcher, scheduler
from yoda_stream.training.job_directory import open_job_directory

pytestmark = pytest.mark.kafka

POPULAR = {"model__algorithm": "popular"}
TRAINER_ARGUMENTS = ["-m", "yoda_stream.training.job"]
FREQUENT_COMPACTION = {"compaction__enabled": True, "compaction__young_interval_s": 0.5, **POPULAR}


@pytest.fixture
def imported_clicks(yoda, tmp_path):
    clicks = Shop(100, 0).generate_history(500, end_ms=START_MS)
    yoda("import", write_history_file(tmp_path, clicks))
    return clicks


def publish_large_model(yoda, directory):
    model = make_single_item_model("a")
    model = dataclasses.replace(model, info=msgspec.structs.replace(model.info, n_events=1000))
    yoda("models", "publish", save_to_directory(model, directory))
    return model


def list_trainers(pid):
    """Return the running trainers below a process: the children of its supervisors."""
    try:
        return [
            child
            for supervisor in psutil.Process(pid).children()
            for child in supervisor.children()
        ]
    except psutil.NoSuchProcess:
        return []


def test_compaction_interval_grows_to_one_hour():
    settings = Settings().compaction
    delays = [settings.compute_delay_ms(ms) for ms in (None, 0, 600_000, 86_400_000)]
    assert delays == [30_000, 30_000, 300_000, 3_600_000]


def test_new_installation_trains_from_live_sessions(kafka_settings, workers):
    stream = StreamFixture(kafka_settings)
    worker = workers.start(
        compaction__enabled=True, compaction__young_interval_s=0.5, compaction__trends_interval_s=15
    )
    stream.send_clicks(
        [{"session_id": f"s{n}", "item_id": i} for n in range(30) for i in ("mug", "lid")]
    )
    wait_until(lambda: worker.get_metric("yoda_model_loads_total", outcome="adopted"), 400)
    wait_until(lambda: worker.get_metric("yoda_trends_age_seconds") > 0)
    # The worker can adopt the model before its trainer has exited.
    wait_until(lambda: worker.get_metric("yoda_compactions_total", outcome="published"))
    assert worker.get_metric("yoda_compaction_seconds_sum") > 0
    stream.send_clicks([{"session_id": "new", "item_id": "mug"}])
    (served,) = (message for message in stream.read_lists(61) if message["session_id"] == "new")
    assert served["model"] != "none"
    assert served["items"][0]["item_id"] == "lid"


def test_trainer_failure_does_not_affect_serving(kafka_settings, workers, imported_clicks):
    stream = StreamFixture(kafka_settings)
    worker = workers.start(**FREQUENT_COMPACTION, compaction__trends=False, compaction__timeout_s=3)

    def suspend_next_trainer():
        (trainer,) = wait_until(lambda: list_trainers(worker.process.pid))
        trainer.suspend()
        wait_until(lambda: trainer.nice() >= 10)
        return trainer

    trainer = suspend_next_trainer()
    trainer.terminate()
    trainer.resume()
    wait_until(lambda: worker.get_metric("yoda_compactions_total", outcome="failed"))
    suspend_next_trainer()
    stream.send_clicks([make_click("s", "mug", 0)])
    wait_until(lambda: worker.get_metric("yoda_compactions_total", outcome="timed_out"))
    trainer = suspend_next_trainer()
    assert len(stream.read_lists(1)) == 1
    assert worker.get("/healthz")[0] == 200
    worker.kill()
    wait_until(lambda: not trainer.is_running(), what="the trainer to die with its worker")
    wait_until(lambda: not list((kafka_settings.cache_dir / "models").iterdir()))


def test_a_trainer_is_stopped_at_its_memory_budget(kafka_settings, imported_clicks):
    limits = kafka_settings.compaction.model_copy(update={"memory_mb": 60})
    settings = kafka_settings.model_copy(update={"compaction": limits})
    assert asyncio.run(launcher.run_job(settings, "model")).outcome == "out_of_memory"
    assert not list((kafka_settings.cache_dir / "models").iterdir())


def test_a_trainer_killed_by_sigkill_is_out_of_memory(kafka_settings, imported_clicks):
    async def kill_trainer():
        job = asyncio.create_task(launcher.run_job(kafka_settings, "model"))

        def find_trainers():
            children = psutil.Process().children(recursive=True)
            return [child for child in children if child.cmdline()[1:3] == TRAINER_ARGUMENTS]

        (trainer,) = await asyncio.to_thread(wait_until, find_trainers)
        trainer.kill()
        return await job

    assert asyncio.run(kill_trainer()).outcome == "out_of_memory"


def test_a_reduced_event_fraction_grows_back(kafka_settings, imported_clicks, monkeypatch):
    event_fractions = []
    outcomes = iter(["out_of_memory"] * 2 + ["superseded"] * 5)

    async def run_job(settings, kind, event_fraction, is_background):
        event_fractions.append(event_fraction)
        return launcher.JobReport(next(outcomes), "")

    monkeypatch.setattr(scheduler, "run_job", run_job)
    compaction_scheduler = scheduler.CompactionScheduler(kafka_settings, Metrics())
    for _ in range(5):
        asyncio.run(compaction_scheduler.run_attempt("model"))
    assert event_fractions == [1, 0.5, 0.25, 0.25, 0.5, 1, 1]


def test_compacting_once_reports_the_events_used(kafka_settings, yoda, imported_clicks):
    limits = {"compaction__timeout_s": math.inf, "compaction__max_events": 1000}
    output = yoda("compact", "--once", **limits, **POPULAR)
    event_count = get_live_model(kafka_settings).info.n_events
    assert output.startswith("published")
    assert 900 < event_count <= 1000
    assert output.endswith(f"trained on {event_count:,} of {len(imported_clicks):,} events\n")


def test_repeated_refusals_do_not_admit_a_model_of_one_click(kafka_settings, yoda, tmp_path):
    large = publish_large_model(yoda, tmp_path)
    yoda("import", write_history_file(tmp_path, [make_click("s", "b", 0)]))

    async def append_refusals():
        async with ModelWriter.open(kafka_settings) as writer:
            for revision in range(1, 6):
                await writer.append_record(RejectionRecord("too little data", revision))

    asyncio.run(append_refusals())
    assert yoda("compact", "--once", **POPULAR).startswith("refused")
    assert get_live_model(kafka_settings).version == large.version


def test_only_directories_of_dead_jobs_are_removed(tmp_path):
    with open_job_directory(tmp_path) as running:
        dead = shutil.copytree(running, tmp_path / "job-dead")
        with open_job_directory(tmp_path):
            assert stat.S_IMODE(running.stat().st_mode) == 0o700
            assert not dead.exists()
    assert not list(tmp_path.iterdir())


def test_model_trained_under_a_pin_omits_excluded_time_range(kafka_settings, yoda, tmp_path):
    pinned = yoda(
        "models", "publish", save_to_directory(make_single_item_model("chosen"), tmp_path)
    ).strip()
    yoda("models", "pin", pinned)
    clicks = [make_click("s", "usual", 0), make_click("s", "sale", 60), make_click("t", "sale", 61)]
    yoda("import", write_history_file(tmp_path, clicks))
    sale = [{"start": "2025-03-04T09:01:00Z", "end": "2025-03-05T00:00:00Z"}]
    assert yoda("compact", "--once", compaction__exclude=sale, **POPULAR).startswith("published")
    assert get_live_model(kafka_settings).version == pinned
    yoda("models", "unpin")
    assert get_live_model(kafka_settings).items.item_ids == ["usual"]


def test_with_no_sessions_compacting_once_is_an_error(yoda):
    with pytest.raises(ModelError, match="no sessions to learn from"):
        yoda("compact", "--once")


def test_standalone_compaction_exports_refusal_metric(kafka_settings, yoda, tmp_path):
    large = publish_large_model(yoda, tmp_path)
    yoda("import", write_history_file(tmp_path, [make_click("s", "b", 0)]))
    port = find_free_port()
    flags = {"namespace": kafka_settings.namespace, "cache_dir": tmp_path, **POPULAR}
    variables = as_environment(flags | {"compaction__interval_s": 1, "compaction__trends": False})
    arguments = ["compact", "--broker", kafka_settings.broker, "--web-port", str(port)]

    def scrape_metrics():
        try:
            with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
                return response.read().decode()
        except OSError:
            return ""

    with subprocess.Popen(
        [sys.executable, "-m", "yoda_stream", *arguments],
        env=os.environ | variables,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            wait_until(
                lambda: (
                    'yoda_compactions_total{outcome="unchanged"} 0.0'
                    not in (text := scrape_metrics())
                    and text
                )
            )
            metrics = scrape_metrics()
        finally:
            process.terminate()
        assert "training data fell from 1,000 events to 1" in process.stderr.read()
    assert process.returncode == 0
    assert 'yoda_compactions_total{outcome="refused"} 1.0' in metrics
    assert "yoda_compaction_seconds_count 1.0" in metrics
    assert get_live_model(kafka_settings).version == large.version
