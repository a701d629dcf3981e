"""What the benchmarks on real Kafka share: a shop with its model, and fresh namespaces."""

import contextlib
import functools
import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import polars as pl
import psutil

from tests.support.kafka import produce
from tests.support.stream import JAVA, StreamFixture
from tests.support.worker import WorkerPool
from yoda_stream.demo.broker import LocalBroker
from yoda_stream.demo.shop import Shop
from yoda_stream.inputs.records.events import encode_click
from yoda_stream.models.history import History
from yoda_stream.models.model import Model
from yoda_stream.models.registry import fit_model
from yoda_stream.settings import Settings, load_settings

N_ITEMS = 20_000
N_TRAINING_SESSIONS = 50_000
N_SHOPPERS = 5000
_HOUR_MS = 3_600_000
YODA_STREAM = (sys.executable, "-m", "yoda_stream")

Records = list[tuple[bytes, bytes]]


@functools.cache
def get_shop() -> Shop:
    return Shop(N_ITEMS)


@functools.cache
def get_shop_model() -> Model:
    history = History.from_clicks(
        get_shop().generate_history(N_TRAINING_SESSIONS), get_shop().build_catalog()
    )
    return fit_model(history, Settings().model)


def generate_live_clicks(count: int) -> Records:
    """Return keyed records of a crowd of `N_SHOPPERS`, as if at 10,000 clicks a second."""
    shoppers = get_shop().create_live_shoppers(N_SHOPPERS, seed=1)
    start_ms = int(time.time() * 1000) - count // 10
    parts = (
        shoppers.generate_clicks(100, start_ms + index // 10) for index in range(0, count, 100)
    )
    return [
        (click.session_id.encode(), encode_click(click))
        for click in itertools.chain.from_iterable(parts)
    ]


def get_cpu_seconds(*processes: subprocess.Popen[bytes]) -> float:
    """Return the seconds used so far by all threads of these processes."""
    return sum(sum(psutil.Process(process.pid).cpu_times()[:2]) for process in processes)


class BenchmarkDeployment:
    """One namespace, with the default settings but for shedding and compaction."""

    def __init__(
        self, stream: StreamFixture, workers: WorkerPool, exit_stack: contextlib.ExitStack
    ) -> None:
        self.stream = stream
        self.workers = workers
        self._exit_stack = exit_stack

    def publish_shop(self) -> None:
        self.stream.upsert_items(get_shop().build_catalog())
        self.stream.publish_model(get_shop_model())

    def send_records(self, records: Records) -> None:
        produce(self.stream.settings.broker, self.stream.names.clicks, records, config=JAVA)

    def import_clicks(self, clicks: pl.DataFrame) -> None:
        """Import `clicks` as history, shifted so that the last was an hour ago."""
        shift_ms = int(time.time() * 1000) - _HOUR_MS - pl.col("ts").max()
        path = self.stream.settings.cache_dir / "history.parquet"
        clicks.with_columns(pl.col("ts") + shift_ms).write_parquet(path)
        subprocess.run(self.build_command("import", path), check=True, stdout=subprocess.DEVNULL)

    def build_command(self, *arguments: object) -> list[str]:
        """Return the arguments that run `yoda-stream` on this namespace."""
        settings = self.stream.settings
        flags = "--broker", settings.broker, "--namespace", settings.namespace
        return [*YODA_STREAM, *map(str, arguments), *flags]

    def start_peer(
        self, name: str, payload_bytes: int = 0, python: Path | str = sys.executable
    ) -> subprocess.Popen[bytes]:
        settings = self.stream.settings
        script = Path(__file__).parent / "peers" / f"{name}.py"
        arguments = [settings.broker, settings.namespace, settings.kafka.partitions, payload_bytes]
        process = subprocess.Popen(
            [python, script, *map(str, arguments)], cwd=settings.cache_dir, stdout=sys.stderr
        )
        self._exit_stack.callback(process.wait)
        self._exit_stack.callback(process.kill)
        return process


@contextlib.contextmanager
def open_deployment(broker: LocalBroker) -> Iterator[BenchmarkDeployment]:
    with contextlib.ExitStack() as exit_stack:
        directory = Path(exit_stack.enter_context(tempfile.TemporaryDirectory()))
        flags = {"broker": broker.address, "namespace": f"bench{time.time_ns()}"}
        stream = StreamFixture(load_settings(cache_dir=directory, **flags))
        workers = WorkerPool(
            directory,
            forked=False,
            **flags,
            worker__shed_after_s="inf",
            compaction__enabled=False,
        )
        yield BenchmarkDeployment(stream, exit_stack.enter_context(workers), exit_stack)
