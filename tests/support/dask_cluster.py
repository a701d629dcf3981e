"""A real Dask cluster on loopback: a scheduler and workers, each a process of its own."""

import contextlib
import os
import subprocess
import sys

from distributed import Client

from tests.support.kafka import wait_until
from yoda_stream.demo.broker import find_free_port


class DaskCluster(contextlib.ExitStack):
    """Starts a scheduler on entry. All processes log to `log_path`, and work in `directory`."""

    def __init__(self, directory):
        super().__init__()
        self.address = f"tcp://127.0.0.1:{find_free_port()}"
        self.http_address = f"127.0.0.1:{find_free_port()}"
        self.log_path = directory / "dask.log"
        self._directory = directory

    def __enter__(self):
        with contextlib.ExitStack() as on_error:
            on_error.push(self)
            self._start_process(
                "scheduler", f"--host={self.address}", f"--dashboard-address={self.http_address}"
            )
            self.client = self.enter_context(Client(self.address, timeout=90, set_as_default=False))
            on_error.pop_all()
        return self

    def start_workers(self, *options_by_worker):
        """Start a worker of one thread for each list of options; return their processes."""
        expected_count = len(self.client.nthreads()) + len(options_by_worker)
        common = ["--host=127.0.0.1", "--dashboard-address=127.0.0.1:0", "--no-nanny"]
        common += ["--nthreads=1", "--memory-limit=0", f"--local-directory={self._directory}"]
        workers = [
            self._start_process("worker", self.address, *common, *options)
            for options in options_by_worker
        ]
        wait_until(lambda: len(self.client.nthreads()) == expected_count, what="Dask's workers")
        return workers

    def _start_process(self, *arguments):
        """It inherits no setting, so Kafka's secrets can reach it only through Dask."""
        environment = {name: text for name, text in os.environ.items() if name[:5] != "YODA_"}
        with self.log_path.open("ab") as log:
            process = subprocess.Popen(
                [sys.executable, "-m", "dask", *arguments],
                env=environment | {"POLARS_MAX_THREADS": "1"},
                stdout=log,
                stderr=log,
            )
        self.callback(process.wait)
        self.callback(process.kill)
        return process
