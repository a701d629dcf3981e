"""What the engine costs around its scorer, by stage and by kind of traffic."""

import collections
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl

from benchmarks.datasets import DataSet
from benchmarks.harness import Measurement, Options, main, measure_cpu_seconds
from benchmarks.scoring import measure_list_us
from yoda_stream import Recommender
from yoda_stream.common.clock import get_epoch_ms
from yoda_stream.demo.shop import Shop
from yoda_stream.domain.click_frame import to_clicks
from yoda_stream.domain.types import Click, Item
from yoda_stream.engine.click_parser import ClickParser
from yoda_stream.engine.engine import Engine
from yoda_stream.engine.profiles.tracker import ProfileMode
from yoda_stream.engine.warm_up import warm_up_engine
from yoda_stream.models.history import History
from yoda_stream.models.model import Model
from yoda_stream.models.registry import fit_model
from yoda_stream.settings import Settings

N_PARTITIONS = 12
N_CLICKS = 50_000
_CLICKS_PER_DRAIN = 25_600  # About half a second of a busy worker.
_RULES = {"same": ["category"], "cap": {"brand": 3}, "boost": {"brand": {"Pourvex": 1.5}}}


def generate_batches(
    clicks: Sequence[Click], size: int, first: int = 0
) -> Iterator[tuple[Any, ...]]:
    """Yield the arguments of `Engine.process_clicks`."""
    partitions = np.array([hash(click.session_id) % N_PARTITIONS for click in clicks])
    numbers = first + np.arange(len(clicks))
    times = np.array([click.ts for click in clicks])
    for start in range(0, len(clicks), size):
        chunk = slice(start, start + size)
        yield clicks[chunk], partitions[chunk], numbers[chunk], numbers[chunk], times[chunk]


def measure_stages(engine: Engine, clicks: Sequence[Click], size: int) -> dict[str, float]:
    """Return microseconds an event. `all` is everything but the scorer."""
    seconds_by_stage: dict[str, float] = collections.defaultdict(float)

    def wrap_with_timer(name: str, workload: Callable[..., Any]) -> Callable[..., Any]:
        def call_timed(*arguments: Any) -> Any:
            started = time.thread_time()
            result = workload(*arguments)
            seconds_by_stage[name] += time.thread_time() - started
            return result

        return call_timed

    stages = [(engine.scorer, "score_queries")]
    if size > 100:  # Reading the clock would show in smaller batches.
        stages += [(engine.sessions, "apply_clicks"), (engine.ranker, "rank_snapshots")]
        stages += [
            (engine._online_metrics, "record_lists"),
            (engine._pipeline.serializer, "write_messages"),
            (engine.sessions, "drain_changes"),
        ]
    for owner, name in stages:
        setattr(owner, name, wrap_with_timer(name, getattr(owner, name)))
    workload = list(generate_batches(clicks, size))
    started = time.thread_time()
    for count, batch in enumerate(workload, 1):
        engine.process_clicks(*batch)
        if count * size % _CLICKS_PER_DRAIN == 0 or count == len(workload):
            for partition in range(N_PARTITIONS):
                engine.sessions.drain_changes(partition)
    seconds_by_stage["all"] = time.thread_time() - started - seconds_by_stage["score_queries"]
    seconds_by_stage["rank_snapshots"] -= seconds_by_stage["score_queries"]
    return {name: 1e6 * seconds / len(clicks) for name, seconds in seconds_by_stage.items()}


def measure_single_click_us(engine: Engine, clicks: Sequence[Click], pause_s: float) -> float:
    """Return the median CPU time of `process_batch` for one click, each after `pause_s` idle."""
    times_s = []
    for batch, *columns in generate_batches(clicks, 1):
        parsed = ClickParser().parse_clicks(batch)
        if pause_s:
            time.sleep(pause_s)
        started = time.thread_time()
        engine.process_batch(parsed, *columns, lambda *_: None)
        times_s.append(time.thread_time() - started)
    return 1e6 * statistics.median(times_s)


def measure_feed(model: Model, catalog: list[Item], traffic: pl.DataFrame) -> Measurement:
    """Compare one call of `feed` with the scorer's time for a list of the same sessions."""
    traffic = traffic.with_columns(pl.col("ts") + get_epoch_ms() - pl.col("ts").max())
    events = traffic.select("session_id", "item_id", "ts", "type", "user_id").to_dicts()

    def measure_calls_us() -> float:
        recommender = Recommender(model, catalog)
        recommender.feed(events[0])
        seconds = measure_cpu_seconds(
            lambda: collections.deque(map(recommender.feed, events), 0), 1
        )
        return 1e6 * seconds / len(events)

    data = DataSet(traffic.clear(), traffic, catalog)
    rounds = [(measure_calls_us(), measure_list_us(model, data, 1)) for _ in range(3)]
    feed_us, scorer_us = map(min, zip(*rounds, strict=True))
    return Measurement("Python `feed`, one call", feed_us, "µs", "scorer", scorer_us, at_most=2.5)


def measure_stored_bytes(engine: Engine, clicks: Sequence[Click]) -> list[Measurement]:
    """Every click is saved by itself, since a visitor seldom clicks twice between two commits."""
    live = ended = 0
    for batch in generate_batches(clicks, 1):
        engine.process_clicks(*batch)
        live += sum(
            len(k) + len(v or b"")
            for k, v in engine.sessions.drain_changes(batch[1].item()).sessions
        )
    for partition in range(N_PARTITIONS):
        engine.sessions.expire_idle(partition, 2**62, len(clicks))
        changes = engine.sessions.drain_changes(partition)
        live += sum(len(key) for key, _ in changes.sessions)
        ended += sum(len(key + value) for key, value in changes.ended)
    return [
        Measurement("Keys and values on `sessions`, for each click", live / len(clicks), "bytes"),
        Measurement("The same on `history`", ended / len(clicks), "bytes"),
    ]


def run_benchmark(options: Options) -> list[Measurement]:
    shop = Shop(20_000)
    catalog = shop.build_catalog()
    model = fit_model(History.from_clicks(shop.generate_history(30_000), catalog), Settings().model)
    traffic = shop.generate_history(N_CLICKS // 5, span_ms=3_600_000, seed=1).head(N_CLICKS)
    traffic = traffic.with_columns(event_id=pl.format("event-{}", pl.int_range(pl.len())))

    def create_engine(**settings: Any) -> Engine:
        engine = Engine(Settings(**settings), model)
        engine.update_catalog([(item.item_id, item) for item in catalog])
        engine.profiles.enable_mode(ProfileMode.PARTITIONED, N_PARTITIONS)
        engine.profiles.is_loaded[:] = True
        warm_up_engine(engine)
        return engine

    def measure_variation(
        table: pl.DataFrame, size: int = 256, **settings: Any
    ) -> dict[str, float]:
        runs = [measure_stages(create_engine(**settings), to_clicks(table), size) for _ in range(2)]
        return min(runs, key=lambda run: run["all"])

    baseline = measure_variation(traffic)
    stages = {
        "apply_clicks": "sessions and Feature Matrices",
        "rank_snapshots": "queries, filters and top-up",
        "record_lists": "live quality",
        "write_messages": "JSON messages",
        "drain_changes": "changelog records",
    }
    rows = [Measurement("Engine but its scorer, top 10, batches of 256", baseline["all"], "µs")]
    rows += [Measurement(f"  {name}", baseline[stage], "µs") for stage, name in stages.items()]
    rows.append(Measurement("The scorer", baseline["score_queries"], "µs"))
    for label, click_count, pause_s in (("in a loop", 5000, 0), ("at 100 a second", 500, 0.01)):
        cpu_us = measure_single_click_us(create_engine(), to_clicks(traffic[:click_count]), pause_s)
        rows.append(Measurement(f"One click with its scorer, {label}", cpu_us, "µs"))
    rows.append(measure_feed(model, catalog, traffic.head(10_000)))
    whole_sessions = shop.generate_history(2000, span_ms=3_600_000, seed=1)
    rows += measure_stored_bytes(Engine(Settings(), model), to_clicks(whole_sessions))

    crawlers = traffic.with_columns(session_id=pl.format("{}", pl.int_range(pl.len()) % 50))
    padded = pl.col("session_id", "event_id").str.pad_start(256, "x")
    variations = {
        "batches of 16": measure_variation(traffic.head(40_000), 16),
        "top 20": measure_variation(traffic, top=20),
        "title and price included": measure_variation(traffic, include=["title", "price"]),
        "same category, a cap and a boost": measure_variation(traffic, rules=_RULES),
        "sessions of 400 clicks": measure_variation(crawlers.head(20_000)),
        "session and event ids of 256 characters": measure_variation(traffic.with_columns(padded)),
        "unknown items with ids of 256 characters": measure_variation(
            traffic.with_columns(pl.col("item_id").str.pad_start(256, "x"))
        ),
    }
    return rows + [
        Measurement(f"Engine but its scorer, {k}", v["all"], "µs") for k, v in variations.items()
    ]


if __name__ == "__main__":
    main(run_benchmark)
