"""Real worker processes, run through the `worker` command."""

import json
import os
import signal
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.forking import ForkedProcess
from tests.support.kafka import wait_until
from yoda_stream.demo.broker import find_free_port

_OPENER_WITHOUT_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def http_get(url):
    """GET `url`; return the status and the body. The status is 0 if the connection fails."""
    try:
        with _OPENER_WITHOUT_PROXY.open(url, timeout=30) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except OSError:
        return 0, ""


def as_environment(settings):
    """Return `settings` as environment variables: `web__port=1` becomes `YODA_WEB__PORT=1`."""
    return {
        f"YODA_{name.upper()}": json.dumps(value) if isinstance(value, dict | list) else str(value)
        for name, value in settings.items()
    }


def get_broken_program(defect):
    """Return the `program` of a worker with `defect`, a key of `broken.DEFECTS`."""
    return "tests.support.broken", defect


class Worker:
    """A worker process, with its log file and its HTTP endpoints."""

    def __init__(self, directory, settings, arguments, program, forked):
        self.port = settings.setdefault("web__port", find_free_port())
        self.url = f"http://127.0.0.1:{self.port}"
        self._log_path = Path(directory) / f"worker-{self.port}.log"
        inherited = {
            name: text for name, text in os.environ.items() if not name.startswith("YODA_")
        }
        env = inherited | as_environment(settings)
        module, *words = program
        words += ["worker", *map(str, arguments)]
        with self._log_path.open("wb") as log:
            if forked:
                self.process = ForkedProcess(module, words, env, self._log_path, self._log_path)
            else:
                command = [sys.executable, "-m", module, *words]
                root = Path(__file__).parents[2]
                self.process = subprocess.Popen(command, env=env, cwd=root, stdout=log, stderr=log)

    @property
    def output(self):
        return self._log_path.read_text()

    def find_log_records(self, message):
        """Return the log records whose message starts with `message`."""
        lines = (line for line in self.output.split("\n")[:-1] if line.startswith("{"))
        return [line for line in map(json.loads, lines) if line["message"].startswith(message)]

    def get(self, path):
        return http_get(self.url + path)

    def scrape_samples(self):
        families = text_string_to_metric_families(self.get("/metrics")[1])
        return [sample for family in families for sample in family.samples]

    def get_metric(self, name, **labels):
        """Sum the samples of metric `name` that have `labels`."""
        return sum(
            sample.value
            for sample in self.scrape_samples()
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def wait_ready(self, timeout_s=240):
        def is_ready():
            assert self.process.poll() is None, f"the worker exited:\n{self.output}"
            return self.get("/readyz")[0] == 200

        wait_until(is_ready, timeout_s, "the worker to be ready")
        return self

    def wait_exit(self, timeout_s=90):
        return self.process.wait(timeout_s)

    def stop(self):
        """Send SIGTERM, and return the exit status."""
        self.process.terminate()
        return self.wait_exit()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)


class WorkerPool:
    """Starts workers in `directory` that share `settings`, given as `load_settings` takes them.

    Unless `forked`, each starts a new interpreter, as in production.
    """

    def __init__(self, directory, forked=True, **settings):
        self.settings = {"cache_dir": directory, **settings}
        self.started = []
        self._directory = directory
        self._forked = forked

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for worker in self.started:
            worker.kill()

    def start(self, *arguments, ready=True, program=("yoda_stream",), **settings):
        worker = Worker(self._directory, self.settings | settings, arguments, program, self._forked)
        self.started.append(worker)
        return worker.wait_ready() if ready else worker


@pytest.fixture
def workers(kafka_settings, tmp_path):
    """Workers in the namespace of `kafka_settings`, with compaction off unless asked for."""
    with WorkerPool(
        tmp_path,
        broker=kafka_settings.broker,
        namespace=kafka_settings.namespace,
        kafka__partitions=kafka_settings.kafka.partitions,
        compaction__enabled=False,
    ) as pool:
        yield pool
    for worker in pool.started:
        print(f"--- worker on port {worker.port}\n{worker.output}")
