"""Runs training in a child process, which isolates serving from its failures."""

import asyncio
import contextlib
import logging
import os
import signal
import sys
import time
from pathlib import Path
from typing import Literal

import msgspec
import psutil

from yoda_stream.common.supervisor import build_supervised_command
from yoda_stream.errors import SpillError
from yoda_stream.kafka.stores.model_transfer import create_scratch_directory
from yoda_stream.settings import Settings
from yoda_stream.training.job_directory import open_job_directory

log = logging.getLogger(__name__)

JobKind = Literal["model", "trends", "experiments"]
JobOutcome = Literal[
    "published",
    "refused",
    "superseded",
    "unchanged",
    "no_data",
    "failed",
    "timed_out",
    "out_of_memory",
]
JOB_FILE = "job.json"
REPORT_FILE = "report.json"
PASSWORD_VARIABLE = "YODA_KAFKA__PASSWORD"
CLIENT_SECRET_VARIABLE = "YODA_KAFKA__OAUTH__CLIENT_SECRET"
_THREAD_VARIABLE_PREFIXES = ("POLARS_MAX", "OMP_NUM", "OPENBLAS_NUM", "MKL_NUM", "NUMBA_NUM")
_REPORT_BYTES = 4096
_MONITOR_INTERVAL_S = 0.1
_SIGKILL_STATUS = 128 + signal.SIGKILL
_NICENESS = 10  # At 19, a worker that is always busy would starve its trainer.


class TrainingJob(msgspec.Struct):
    """The input of the trainer process, passed in `JOB_FILE`."""

    kind: JobKind
    settings: str
    """As JSON, with secrets masked."""
    event_fraction: float
    """The fraction of its events, the newest, that the job trains on."""


class JobReport(msgspec.Struct):
    """The result of a job, with the trainer's peak resident memory if one ran."""

    outcome: JobOutcome
    detail: str
    peak_bytes: int = 0


async def run_job(
    settings: Settings, kind: JobKind, event_fraction: float = 1.0, is_background: bool = True
) -> JobReport:
    """Run a job of `kind` within the limits of `settings`, at low priority if `is_background`.

    It trains on the newest `event_fraction` of its events.
    """
    environment = os.environ | {f"{prefix}_THREADS": "1" for prefix in _THREAD_VARIABLE_PREFIXES}
    if kind == "model":
        environment["POLARS_MAX_THREADS"] = str(settings.compaction.threads or 1)
    if settings.kafka.password:  # Secrets stay off the disk and the command line.
        environment[PASSWORD_VARIABLE] = settings.kafka.password.get_secret_value()
    if client_secret := settings.kafka.oauth.client_secret:
        environment[CLIENT_SECRET_VARIABLE] = client_secret.get_secret_value()
    job = TrainingJob(
        kind, settings.model_dump_json(exclude={"web", "worker", "inputs"}), event_fraction
    )
    with contextlib.ExitStack() as stack:
        scratch_directory = create_scratch_directory(settings)
        try:
            job_directory = stack.enter_context(open_job_directory(scratch_directory))
            (job_directory / JOB_FILE).write_bytes(msgspec.json.encode(job))
            (job_directory / REPORT_FILE).write_bytes(b" " * _REPORT_BYTES)
        except OSError as error:
            raise SpillError(f"cannot write to {scratch_directory}: {error.strerror}") from error
        supervisor = await asyncio.create_subprocess_exec(
            *build_supervised_command(
                [sys.executable, "-m", "yoda_stream.training.job", str(job_directory)],
                job_directory,
            ),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            env=environment,
            start_new_session=True,
        )
        assert supervisor.stdin and supervisor.stdout and supervisor.stderr
        relay_task = asyncio.create_task(_relay_logs(supervisor.stderr, kind))
        try:
            pid = int(await supervisor.stdout.readline())
            _set_priorities(pid, is_background)
            report = await _monitor_trainer(pid, supervisor, settings)
            if supervisor.returncode == 0:
                job_report = msgspec.json.decode(
                    (job_directory / REPORT_FILE).read_bytes(), type=JobReport
                )
                report.outcome = job_report.outcome
                report.detail = job_report.detail
        finally:
            supervisor.stdin.close()
            await supervisor.wait()
            await relay_task
        return report


def _set_priorities(pid: int, is_background: bool) -> None:
    """Make the trainer `pid` the OOM killer's first choice, and nice it if `is_background`."""
    values = {"oom_score_adj": 1000}
    if is_background:
        with contextlib.suppress(psutil.NoSuchProcess):
            trainer = psutil.Process(pid)
            trainer.nice(max(trainer.nice(), _NICENESS))
        # With autogroup scheduling, only the niceness of its process session takes effect.
        values["autogroup"] = _NICENESS
    for name, value in values.items():
        with contextlib.suppress(OSError):
            Path(f"/proc/{pid}/{name}").write_text(str(value))


async def _monitor_trainer(
    pid: int, supervisor: asyncio.subprocess.Process, settings: Settings
) -> JobReport:
    """Wait until the trainer exits or exceeds a limit; return the report to use if it failed."""
    limits = settings.compaction
    peak_bytes = 0
    deadline = time.monotonic() + limits.timeout_s
    with contextlib.suppress(psutil.NoSuchProcess):
        trainer = psutil.Process(pid)
        while supervisor.returncode is None:
            memory = trainer.memory_info()
            peak_bytes = max(peak_bytes, memory.rss)
            # Pages of files, which Linux reports as shared, can be dropped at any time.
            if memory.rss - getattr(memory, "shared", 0) > limits.memory_mb << 20:
                return JobReport(
                    "out_of_memory",
                    f"the trainer exceeded compaction.memory_mb = {limits.memory_mb}",
                    peak_bytes,
                )
            if time.monotonic() > deadline:
                return JobReport(
                    "timed_out",
                    f"the trainer exceeded compaction.timeout_s = {limits.timeout_s:g}",
                    peak_bytes,
                )
            await asyncio.sleep(_MONITOR_INTERVAL_S)
    if (status := await supervisor.wait()) == _SIGKILL_STATUS:
        return JobReport(
            "out_of_memory",
            "the trainer received SIGKILL, probably from the kernel's OOM killer",
            peak_bytes,
        )
    return JobReport("failed", f"the trainer ended with status {status}", peak_bytes)


async def _relay_logs(output: asyncio.StreamReader, kind: JobKind) -> None:
    """Log the trainer's `output`. Trend refreshes are frequent, so their steps log at debug."""
    while line := await output.readline():
        match (text := line.decode(errors="replace").rstrip()).split(" ", 2):
            case "INFO", name, message:
                level = logging.INFO if kind == "model" else logging.DEBUG
                logging.getLogger(name).log(level, "%s", message)
            case "WARNING", _, message:
                log.warning("%s", message)
            case _:
                log.warning("%s", text)
