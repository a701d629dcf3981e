"""The demo: a real broker and a real worker on this machine, fed by a shop and watched."""

import asyncio
import contextlib
import json
import math
import os
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
import webbrowser
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from yoda_stream.common.progress import log
from yoda_stream.common.supervisor import build_supervised_command
from yoda_stream.demo.broker import HOST, LocalBroker, find_free_port
from yoda_stream.demo.broker_dependencies import find_java
from yoda_stream.demo.dashboard import DemoDashboard, display_dashboard
from yoda_stream.demo.experiment import BASELINE_ARM, DemoExperiment
from yoda_stream.demo.traffic import Traffic, import_initial_data, send_traffic
from yoda_stream.errors import YodaError
from yoda_stream.kafka.admin.topics import TopicNames
from yoda_stream.kafka.client.factory import open_consumer
from yoda_stream.kafka.client.types import TopicPartition
from yoda_stream.settings import Settings

# The rest of the user's settings describe their own cluster, which the demo must never touch.
_INHERITED_SETTINGS = {"top", "exclude", "include", "rules", "placements", "model", "sessions"}
_POLL_S = 0.1
_CONSOLE_POLL_S = 1
_PROGRESS_INTERVAL_S = 15
_DRAIN_TIMEOUT_S = 5
_FIRST_COMPACTION_DELAY_S = 10
_REPORT_INTERVAL_S = 15
_NO_PROXY_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def run_demo(
    user_settings: Settings,
    traffic: Traffic,
    rate: int,
    duration_s: float | None,
    opens_browser: bool,
) -> None:
    """Run a broker and a worker, and send them `traffic` at `rate` clicks a second.

    It stops after `duration_s`, if given. Of `user_settings`, only those that shape lists apply.
    With `opens_browser`, the console is opened from a terminal.
    """
    find_java()  # Without one, say so before anything slow begins.
    with contextlib.ExitStack() as exit_stack:
        work_directory = Path(
            exit_stack.enter_context(tempfile.TemporaryDirectory(prefix="yoda-demo-"))
        )
        # A short file would have been played before the worker had trained by itself.
        trains_first = traffic.history is not None and not traffic.is_endless
        compile_flag = "--training" if trains_first else "--no-training"
        compiler = exit_stack.enter_context(
            _start_command(
                "compile", _build_demo_settings(user_settings), work_directory, compile_flag
            )
        )
        log.info("starting Apache Kafka")
        settings = _build_demo_settings(
            user_settings, exit_stack.enter_context(LocalBroker(user_settings)).address
        )
        asyncio.run(import_initial_data(settings, traffic))
        experiment = DemoExperiment(settings, work_directory)
        is_generated = traffic.show_lists and settings.model.algorithm != BASELINE_ARM
        if is_generated and traffic.history is not None:
            asyncio.run(experiment.publish_baseline(traffic.history, traffic.catalog))
        compiler.wait_for("the kernels to compile (under a minute, on the first run only)")
        if trains_first:
            trainer = exit_stack.enter_context(
                _start_command("compact", settings, work_directory, "--once")
            )
            trainer.wait_for("the first model to be trained")
        config_flag = f"--config={experiment.settings_path}"
        worker = exit_stack.enter_context(
            _start_command("worker", settings, work_directory, config_flag)
        )
        console_url = f"http://{HOST}:{settings.web.port}/"
        worker.wait_for("the worker to start", f"{console_url}readyz")
        print(f"Console: {console_url}\nKafka:   {settings.broker}", flush=True)
        if opens_browser and sys.stdout.isatty():
            _open_in_browser(console_url)
        dashboard = DemoDashboard(traffic.catalog, console_url)
        with display_dashboard(dashboard) as render_frame:
            asyncio.run(
                _run_traffic(
                    settings, traffic, rate, duration_s, worker, dashboard, render_frame, experiment
                )
            )


def _build_demo_settings(user_settings: Settings, broker: str = Settings().broker) -> Settings:
    values = user_settings.model_dump(include=_INHERITED_SETTINGS, exclude_defaults=True) | {
        "broker": broker,
        "cache_dir": user_settings.cache_dir.absolute(),
        "kafka": {"partitions": 2},
        "compaction": {
            "young_interval_s": _FIRST_COMPACTION_DELAY_S,
            "experiments_interval_s": _REPORT_INTERVAL_S,
        },
        "web": {"port": find_free_port(), "storefront": True},
    }
    return Settings.model_validate(values)


class _ChildCommand:
    def __init__(self, name: str, supervisor: subprocess.Popen[bytes], log_path: Path) -> None:
        self._name = name
        self._supervisor = supervisor
        self._log_path = log_path

    def is_running(self) -> bool:
        """Return whether the command is running; raise `YodaError` if it has failed."""
        if not (status := self._supervisor.poll()):
            return status is None
        last_line = ["", *self._log_path.read_text("utf-8", "replace").splitlines()][-1]
        last_line = last_line.removeprefix("error: ")
        raise YodaError(f"the demo's {self._name} command ended with status {status}: {last_line}")

    def wait_for(self, description: str, url: str | None = None) -> None:
        """Wait until `url` responds or the command ends, logging `description` meanwhile."""
        started = next_log_at = time.monotonic()
        while self.is_running() and not (url and _fetch_url(url)):
            if (now := time.monotonic()) >= next_log_at:
                log.info("waiting for %s: %.0f s", description, now - started)
                next_log_at += _PROGRESS_INTERVAL_S
            time.sleep(_POLL_S)


@contextlib.contextmanager
def _start_command(
    name: str, settings: Settings, work_directory: Path, *flags: str
) -> Iterator[_ChildCommand]:
    """Run the command `name` with exactly `settings`, until the block ends."""
    environment = {
        key: text for key, text in os.environ.items() if not key.upper().startswith("YODA_")
    }
    for key, value in settings.model_dump(mode="json", exclude_unset=True).items():
        environment[f"YODA_{key.upper()}"] = value if isinstance(value, str) else json.dumps(value)
    log_path = work_directory / f"{name}.log"
    temporary_directory = work_directory / name
    temporary_directory.mkdir()
    environment["TMPDIR"] = str(temporary_directory)
    with log_path.open("wb") as file:
        # In a session of its own, Ctrl-C reaches it only through us.
        supervisor = subprocess.Popen(
            build_supervised_command(
                [sys.executable, "-m", "yoda_stream", name, *flags], work_directory
            ),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=file,
            cwd=temporary_directory,
            env=environment,
            start_new_session=True,
        )
    try:
        yield _ChildCommand(name, supervisor, log_path)
    finally:
        supervisor.communicate()


def _fetch_url(url: str) -> bytes | None:
    with contextlib.suppress(OSError), _NO_PROXY_OPENER.open(url, timeout=5) as response:
        return bytes(response.read())
    return None


async def _fetch_console_json(dashboard: DemoDashboard, endpoint: str) -> Any:
    """Wait `_CONSOLE_POLL_S`, then return the response of `endpoint`; retry until there is one."""
    url = f"{dashboard.console_url}console/api/{endpoint}"
    while True:
        await asyncio.sleep(_CONSOLE_POLL_S)
        if body := await asyncio.to_thread(_fetch_url, url):
            return json.loads(body)


async def _poll_model_version(dashboard: DemoDashboard, experiment: DemoExperiment) -> None:
    """Report each model to `dashboard`, and start `experiment` with the first.

    Lists name their model too, but one may arrive after the last click.
    """
    while True:
        overview = await _fetch_console_json(dashboard, "overview")
        version = overview["workers"][0]["model"]["version"]
        if version != experiment.baseline_version and dashboard.record_model(version):
            experiment.start_experiment()


async def _wait_for_verdict(dashboard: DemoDashboard) -> None:
    while True:
        for entry in (await _fetch_console_json(dashboard, "experiments"))["phases"]:
            if entry["report"] and entry["report"]["winner"]:
                dashboard.record_conclusion(entry["report"]["conclusion"])
                return


def _open_in_browser(url: str) -> None:
    """With no display, `webbrowser` would start a text browser over our view."""
    if sys.platform == "darwin" or {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"} & os.environ.keys():
        threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()


async def _run_traffic(
    settings: Settings,
    traffic: Traffic,
    rate: int,
    duration_s: float | None,
    worker: _ChildCommand,
    dashboard: DemoDashboard,
    render_frame: Callable[[], None],
    experiment: DemoExperiment,
) -> None:
    async with open_consumer(settings) as consumer:
        topic = TopicNames.from_settings(settings).recommendations
        consumer.assign([TopicPartition(topic, n) for n in range(settings.kafka.partitions)])
        deadline = time.monotonic() + (math.inf if duration_s is None else duration_s)
        traffic_task = asyncio.create_task(send_traffic(settings, traffic, rate, duration_s))
        model_task = asyncio.create_task(_poll_model_version(dashboard, experiment))
        verdict_task = asyncio.create_task(_wait_for_verdict(dashboard))
        try:
            while worker.is_running():
                for records in (await consumer.getmany(timeout_ms=100)).values():
                    messages = [record.value for record in records]
                    dashboard.add_messages(messages)
                    if traffic.show_lists:
                        traffic.show_lists(messages)
                render_frame()
                if traffic_task.done():
                    dashboard.n_sent = traffic_task.result()
                    grace_s = _DRAIN_TIMEOUT_S if dashboard.n_lists < dashboard.n_sent else 0
                    if time.monotonic() >= deadline + grace_s:
                        return
        finally:
            traffic_task.cancel()
            model_task.cancel()
            verdict_task.cancel()
            await asyncio.wait([traffic_task, model_task, verdict_task])
