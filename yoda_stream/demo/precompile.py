"""Filling the kernel cache ahead of time, by doing once what a worker and its trainer do."""

import functools
import tempfile
from collections.abc import Sequence
from pathlib import Path

import polars as pl

from yoda_stream.common.clock import DAY_MS
from yoda_stream.common.progress import log_step, suppress_progress
from yoda_stream.demo.shop import DEFAULT_END_MS, Shop
from yoda_stream.domain.assignment import Assignment, assign_arms
from yoda_stream.domain.types import Item
from yoda_stream.engine.engine import Engine
from yoda_stream.engine.replay import replay_clicks
from yoda_stream.engine.sessions import record_columns
from yoda_stream.engine.sessions.frames import decode_sessions, encode_sessions, summarize_records
from yoda_stream.engine.warm_up import list_serving_tasks, warm_up_engine
from yoda_stream.kafka.protocol import batch_encoding
from yoda_stream.kafka.protocol.partitioner import partition_session_ids
from yoda_stream.kernels.compiler.parallel import compile_ahead
from yoda_stream.models.history import History
from yoda_stream.models.model import Model
from yoda_stream.models.registry import fit_model, open_scorer
from yoda_stream.models.serialization import load_model, save_model
from yoda_stream.models.trends import fit_trends
from yoda_stream.settings import Settings
from yoda_stream.settings.model import Algorithm, ModelSettings

_N_ITEMS = 200
_N_SESSIONS = 4000  # Enough for the aggregator to be learned.
_N_REPLAYED_CLICKS = 100


def compile_serving_kernels(algorithms: Sequence[Algorithm]) -> None:
    """Compile the kernels that a worker with any of `algorithms` needs in order to start."""
    tasks = list_serving_tasks(algorithms, [_encode_batches])
    with log_step("kernels for serving"), compile_ahead(tasks[::-1]):
        for task in tasks:
            task()
        warm_up_engine(Engine(Settings()))


def compile_all_kernels(algorithms: Sequence[Algorithm]) -> None:
    """Compile the serving and training kernels of `algorithms`, by running them once."""
    training_tasks = [functools.partial(_train_model, algorithm) for algorithm in algorithms]
    tasks = list_serving_tasks(algorithms, [_encode_batches, _convert_records])
    tasks += reversed(training_tasks[1:])
    with compile_ahead(tasks):
        for algorithm in algorithms:
            with log_step(f"kernels for training {algorithm}"), suppress_progress():
                _train_model(algorithm)
        with log_step("kernels for serving"), suppress_progress():
            for task in reversed(tasks):
                task()
            _serve_trained_models(algorithms)


def _encode_batches() -> None:
    partition_session_ids([""], 1)
    batch_encoding.warm_up()


def _convert_records() -> None:
    """Run the kernels that import sessions, read them back and assign them to arms."""
    _, clicks = _generate_shop()
    records = encode_sessions(clicks, Settings().sessions.idle_ms)
    summarize_records([value for _, value in records])
    decode_sessions(records)
    record_columns.warm_up()
    assign_arms(Assignment.from_weights("", [1]), [""])


def _serve_trained_models(algorithms: Sequence[Algorithm]) -> None:
    catalog, clicks = _generate_shop()
    engine = Engine(Settings(), durable=False)
    engine.update_catalog([(item.item_id, item) for item in catalog])
    engine.sessions.expire_idle(0, DEFAULT_END_MS)
    engine.set_trends(_save_and_reload(fit_trends(_build_history(), DEFAULT_END_MS)))
    for trained in map(_train_model, algorithms):
        for model in (trained, _save_and_reload(trained)):
            engine.catalog.create_model_rebuild(open_scorer(model)).run_to_completion()
            warm_up_engine(engine)
            list(replay_clicks(engine, clicks.head(_N_REPLAYED_CLICKS), 0))


@functools.cache
def _generate_shop() -> tuple[list[Item], pl.DataFrame]:
    shop = Shop(_N_ITEMS)
    return shop.build_catalog(), shop.generate_history(_N_SESSIONS, span_ms=DAY_MS)


@functools.cache
def _build_history() -> History:
    catalog, clicks = _generate_shop()
    return History.from_clicks(clicks, catalog, Settings().sessions.idle_ms)


@functools.cache
def _train_model(algorithm: Algorithm) -> Model:
    return fit_model(_build_history(), ModelSettings(algorithm=algorithm))


def _save_and_reload(model: Model) -> Model:
    """Return `model` mapped from a file: numba may type such arrays differently."""
    with tempfile.TemporaryDirectory() as directory:
        save_model(model, path := Path(directory) / "model")
        return load_model(path)
