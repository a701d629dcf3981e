"""A million live sessions: their memory, and the longest pause that they cause."""

import gc
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import psutil

from benchmarks.harness import Measurement, Options, main
from benchmarks.rig import N_ITEMS, get_shop, get_shop_model
from yoda_stream.domain.types import Click, Item
from yoda_stream.engine.engine import Engine
from yoda_stream.engine.sessions.store import SESSIONS_PER_STEP
from yoda_stream.engine.warm_up import warm_up_engine
from yoda_stream.models.history import History
from yoda_stream.models.model import Model
from yoda_stream.models.registry import fit_model, open_scorer
from yoda_stream.models.serialization import load_model, save_model
from yoda_stream.settings import Settings
from yoda_stream.settings.model import ModelSettings
from yoda_stream.worker.allocator import configure_mmap_threshold

N_SESSIONS = 1_000_000
N_PARTITIONS = 12
_BATCH = 250
_SESSIONS_PER_DRAIN = 12_500  # A second at 50,000 clicks a second.
_LENGTHS = [1, 1, 2, 3, 4, 5, 8, 16]  # Five clicks on average.
_START_MS = 1_741_078_800_000


class PauseRecorder:
    """The most CPU time that any one call has taken, in milliseconds, by name."""

    def __init__(self) -> None:
        self.longest: dict[str, float] = {}

    def time_call(self, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        started = time.thread_time()
        result = function(*arguments)
        self.longest[name] = max(self.longest.get(name, 0), 1e3 * (time.thread_time() - started))
        return result

    def time_steps(self, name: str, task: Any) -> None:
        while self.time_call(name, task.run_step):
            pass


def _create_sessions(
    engine: Engine, n_sessions: int, pauses: PauseRecorder, start: int = 0
) -> None:
    """Play sessions with ids of 36 characters."""
    rng = np.random.default_rng(start)
    n_sent = 5 * start
    item_ids = [f"p{number}" for number in range(N_ITEMS)]
    for first in range(start, n_sessions, _SESSIONS_PER_DRAIN):
        numbers = first + np.arange(_SESSIONS_PER_DRAIN)
        sessions = rng.permutation(np.repeat(numbers, np.resize(_LENGTHS, len(numbers))))
        for chunk in np.array_split(sessions, len(sessions) // _BATCH):
            source_positions = n_sent + np.arange(len(chunk))
            times = _START_MS + source_positions // 10
            items = rng.integers(N_ITEMS, size=len(chunk))
            rows = zip(chunk.tolist(), items.tolist(), times.tolist(), strict=True)
            clicks = [Click(f"{session:036}", item_ids[item], ts) for session, item, ts in rows]
            pauses.time_call(
                "process",
                engine.process_clicks,
                clicks,
                chunk % N_PARTITIONS,
                source_positions,
                source_positions,
                times,
            )
            n_sent += len(chunk)
        for partition in range(N_PARTITIONS):
            pauses.time_call("drain", engine.sessions.drain_changes, partition)


def _fit_popular_model() -> Model:
    return fit_model(History.empty(), ModelSettings(algorithm="popular"))


def _open_engine(model: Model, catalog: list[Item]) -> Engine:
    engine = Engine(Settings(), model)
    engine.update_catalog([(item.item_id, item) for item in catalog])
    warm_up_engine(engine)
    gc.freeze()  # As the worker does.
    return engine


def _measure_million_sessions(model_path: Path, catalog: list[Item]) -> list[Measurement]:
    """Scoring would take most of the run, so the real model serves only the last sessions."""
    configure_mmap_threshold()  # As the worker does.
    _open_engine(load_model(model_path), catalog)  # Loads its kernels.
    engine = _open_engine(_fit_popular_model(), catalog)
    pauses = PauseRecorder()
    process = psutil.Process()
    empty_mb = process.memory_info().rss / 1e6
    _create_sessions(engine, n_unscored := N_SESSIONS - 2 * _SESSIONS_PER_DRAIN, pauses)
    pauses.time_steps(
        "adopt", engine.catalog.create_model_rebuild(open_scorer(load_model(model_path)))
    )
    _create_sessions(engine, N_SESSIONS, pauses, n_unscored)
    assert engine.sessions.session_count == N_SESSIONS
    full_mb = process.memory_info().rss / 1e6
    pauses.time_call("a full garbage collection", gc.collect)
    pauses.time_call("forget", engine.sessions.erase_sessions, 0, ["nobody"], ["nobody"])
    while pauses.time_call(
        "drop, of a twelfth", engine.sessions.drop_partition, 0, SESSIONS_PER_STEP
    ):
        pass
    for partition in range(N_PARTITIONS):
        while pauses.time_call(
            "expire, of all", engine.sessions.expire_idle, partition, 2 * _START_MS
        ):
            pauses.time_call("drain, as all end", engine.sessions.drain_changes, partition)
    return [
        Measurement("A process with a million sessions of 5 clicks", full_mb, "MB", at_most=1000),
        Measurement("  before the first session", empty_mb, "MB"),
        *(
            Measurement(f"Longest pause: {name}", ms, "ms", at_most=20)
            for name, ms in pauses.longest.items()
        ),
    ]


def run_benchmark(_: Options) -> list[Measurement]:
    with TemporaryDirectory() as directory:
        save_model(get_shop_model(), model_path := Path(directory) / "shop.yoda")
        # A fresh process, so that its memory is the engine's and not the trainer's.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
            return child.submit(
                _measure_million_sessions, model_path, get_shop().build_catalog()
            ).result()


if __name__ == "__main__":
    main(run_benchmark)
