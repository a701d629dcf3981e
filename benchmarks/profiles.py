"""What profiles cost: worker CPU, memory, restore time, and the latency of a personal list.

A third of the live sessions belong to visitors with an imported past. Every session has a visitor
id apart from its session id, and ends within the measurement.
"""

import asyncio
import contextlib
import itertools
import random
import signal
import statistics
import time
import uuid
from collections.abc import Iterator

import confluent_kafka
import orjson
import polars as pl
import psutil

from benchmarks.harness import Measurement, Options, main
from benchmarks.rig import (
    BenchmarkDeployment,
    Records,
    generate_live_clicks,
    get_cpu_seconds,
    get_shop,
    open_deployment,
)
from tests.support.kafka import wait_until
from tests.support.stream import JAVA, get_partition
from tests.support.worker import Worker
from yoda_stream.common.clock import DAY_MS, get_epoch_ms
from yoda_stream.demo.broker import LocalBroker
from yoda_stream.engine.profiles.builder import SessionEntries
from yoda_stream.engine.profiles.entries import ID_BYTES, VISITOR, ProfileRecord, build_profile_key
from yoda_stream.engine.profiles.store import ProfileStore
from yoda_stream.engine.sessions.frames import encode_sessions
from yoda_stream.kafka.client.factory import open_producer
from yoda_stream.kafka.client.partition_reader import RECORDS_PER_STEP
from yoda_stream.kafka.protocol.batch_header import BATCH_BYTES
from yoda_stream.kafka.stores.history_import import import_clicks
from yoda_stream.kafka.stores.profiles import write_profile_records
from yoda_stream.settings import Settings

WARM_UP_COUNT = 20_000
EVENT_COUNT = 200_000
PAST_SESSION_COUNT = 20_000
RETURNING_SHARE = 1 / 3
IDLE_TIMEOUT_S = 5
PROFILE_COUNT = 5_000_000
RESTORED_PROFILE_COUNT = 500_000
"""Without `--full`."""
SESSIONS_PER_PROFILE = (1, 1, 1, 3)
LATENCY_SAMPLE_COUNT = 400
LOADED_METRIC = "yoda_profile_partitions_loaded"


def generate_past() -> pl.DataFrame:
    """Return yesterday's sessions, two for each visitor."""
    clicks = get_shop().generate_history(
        PAST_SESSION_COUNT, end_ms=get_epoch_ms() - DAY_MS, span_ms=DAY_MS
    )
    return clicks.with_columns(
        session_id=pl.format("past-{}", "session_id"),
        visitor_id=pl.format("known-{}", (pl.col("session_id").rank("dense") - 1) // 2),
        user_id=pl.lit(None, pl.String),
    )


def add_visitor_ids(clicks: Records, known_ids: list[str]) -> Records:
    generator = random.Random(0)
    visitor_ids = {
        key: generator.choice(known_ids)
        if generator.random() < RETURNING_SHARE
        else f"new-{key.decode()}"
        for key in dict(clicks)
    }
    return [
        (key, orjson.dumps(orjson.loads(value) | {"visitor_id": visitor_ids[key]}))
        for key, value in clicks
    ]


def start_workers(
    deployment: BenchmarkDeployment, past: pl.DataFrame, count: int, **settings: object
) -> list[Worker]:
    deployment.publish_shop()
    asyncio.run(import_clicks(deployment.stream.settings, past))
    # The session timeout must outlast the freeze.
    return [
        deployment.workers.start(worker__session_timeout_s=60, **settings) for _ in range(count)
    ]


def measure_worker_cpu(
    broker: LocalBroker, past: pl.DataFrame, clicks: Records, worker_count: int, is_enabled: bool
) -> float:
    """Return microseconds of CPU for each click of a backlog, until its sessions have ended."""
    with open_deployment(broker) as deployment:
        workers = start_workers(
            deployment,
            past,
            worker_count,
            profiles__enabled=is_enabled,
            sessions__idle_timeout_s=IDLE_TIMEOUT_S,
        )
        processes = [worker.process for worker in workers]
        deployment.send_records(clicks[:WARM_UP_COUNT])
        deployment.stream.wait_committed()
        for process in processes:
            process.send_signal(signal.SIGSTOP)
        deployment.send_records(clicks[WARM_UP_COUNT:])
        before = get_cpu_seconds(*processes)
        for process in processes:
            process.send_signal(signal.SIGCONT)
        deployment.stream.wait_committed()
        while any(worker.get_metric("yoda_active_sessions") for worker in workers):
            time.sleep(1)
        time.sleep(1)  # For the last commit.
        return (get_cpu_seconds(*processes) - before) / EVENT_COUNT * 1e6


def generate_profile_records(count: int) -> Iterator[ProfileRecord]:
    """Yield `count` profiles under UUIDs, made of the shop's sessions."""
    sessions = SessionEntries(encode_sessions(generate_past(), Settings().sessions.idle_ms))
    templates = itertools.cycle(sessions.build_entries(get_epoch_ms()))
    for index, session_count in zip(range(count), itertools.cycle(SESSIONS_PER_PROFILE)):
        profile_key = build_profile_key(VISITOR, str(uuid.UUID(int=index)))
        for key, value in itertools.islice(templates, session_count):
            yield profile_key + key[-ID_BYTES:], value


def measure_store() -> list[Measurement]:
    records = generate_profile_records(PROFILE_COUNT)
    store = ProfileStore(Settings(), partition_count=12)
    store.apply_records([next(records)])
    before_bytes = psutil.Process().memory_info().rss
    step_times = []
    for batch in itertools.batched(records, RECORDS_PER_STEP, strict=False):
        start_time = time.process_time()
        store.apply_records(batch)
        step_times.append(time.process_time() - start_time)
    assert store.profile_count == PROFILE_COUNT
    size_mb = (psutil.Process().memory_info().rss - before_bytes) / 1e6
    return [
        Measurement("5 million profiles of 1.5 sessions", size_mb, "MB", at_most=1000),
        Measurement("CPU to apply their records", sum(step_times), "s"),
        Measurement("The longest step of that", 1000 * max(step_times), "ms"),
    ]


class ListTimer:
    """Sends one click at a time to `deployment`, and times its lists."""

    def __init__(self, deployment: BenchmarkDeployment, exit_stack: contextlib.ExitStack) -> None:
        stream = deployment.stream
        config = {"bootstrap.servers": stream.settings.broker, "socket.nagle.disable": True}
        self._topic = stream.names.clicks
        self._producer = confluent_kafka.Producer(config | JAVA | {"linger.ms": 0})
        self._consumer = confluent_kafka.Consumer(config | {"group.id": "unused"})
        exit_stack.callback(self._consumer.close)
        exit_stack.callback(self._producer.flush)
        start = confluent_kafka.OFFSET_BEGINNING
        self._consumer.assign(
            [
                confluent_kafka.TopicPartition(stream.names.recommendations, partition, start)
                for partition in range(stream.settings.kafka.partitions)
            ]
        )
        self._item_id = get_shop().build_catalog()[0].item_id

    def time_lists(self, session_id: str, visitor_id: str, list_count: int = 1) -> float:
        """Return the milliseconds from a session's first click until `list_count` lists."""
        click = {"session_id": session_id, "item_id": self._item_id, "visitor_id": visitor_id}
        start_time = time.monotonic()
        self._producer.produce(self._topic, orjson.dumps(click), session_id)
        for _ in range(list_count):
            assert self._consumer.poll(60).key().decode() == session_id
        return 1000 * (time.monotonic() - start_time)


def measure_latency(broker: LocalBroker, past: pl.DataFrame) -> Measurement:
    """Time only the returning visitors whose profile is on the other of two workers."""
    with open_deployment(broker) as deployment, contextlib.ExitStack() as exit_stack:
        workers = start_workers(deployment, past, 2)
        partition_count = deployment.stream.settings.kafka.partitions
        wait_until(lambda: all(w.get_metric(LOADED_METRIC) == partition_count / 2 for w in workers))
        first_partitions = workers[0].find_log_records("partitions assigned")[-1]["partitions"]

        def is_on_first_worker(identifier: str) -> bool:
            return get_partition(identifier, partition_count) in first_partitions

        session_ids = filter(is_on_first_worker, map(str, itertools.count()))
        visitor_ids = itertools.filterfalse(is_on_first_worker, past["visitor_id"].unique())
        timer = ListTimer(deployment, exit_stack)
        usual = []
        personal = []
        for visitor_id in itertools.islice(visitor_ids, 2 * LATENCY_SAMPLE_COUNT):
            session_id = next(session_ids)
            usual.append(timer.time_lists(session_id, session_id))
            personal.append(timer.time_lists(next(session_ids), visitor_id, list_count=2))
    personal_ms, usual_ms = (statistics.median(t[LATENCY_SAMPLE_COUNT:]) for t in (personal, usual))
    label = "A personal list from another worker's profile, p50"
    return Measurement(label, personal_ms, "ms", "any list", usual_ms, at_most=3)


async def write_profiles(deployment: BenchmarkDeployment, count: int) -> None:
    settings = deployment.stream.settings
    topic = deployment.stream.names.profiles
    async with open_producer(settings, max_batch_size=BATCH_BYTES) as producer:
        for records in itertools.batched(generate_profile_records(count), 100_000, strict=False):
            await write_profile_records(producer, topic, settings.kafka.partitions, records)


def measure_restore(broker: LocalBroker, count: int) -> list[Measurement]:
    with open_deployment(broker) as deployment, contextlib.ExitStack() as exit_stack:
        deployment.publish_shop()
        asyncio.run(write_profiles(deployment, count))
        timer = ListTimer(deployment, exit_stack)
        worker = deployment.workers.start()
        start_time = time.monotonic()
        latencies = []
        while worker.get_metric(LOADED_METRIC) < deployment.stream.settings.kafka.partitions:
            session_ids = [uuid.uuid4().hex for _ in range(10)]
            latencies += map(timer.time_lists, session_ids, session_ids, strict=True)
        load_s = time.monotonic() - start_time
    assert latencies, "the profiles had loaded before the worker was ready"
    return [
        Measurement(f"From ready until {count:,} profiles are restored", load_s, "s"),
        Measurement("A list meanwhile, p50", statistics.median(latencies), "ms"),
    ]


def run_benchmark(options: Options) -> list[Measurement]:
    measurements = measure_store()
    past = generate_past()
    known_ids = past["visitor_id"].unique(maintain_order=True).to_list()
    clicks = add_visitor_ids(generate_live_clicks(WARM_UP_COUNT + EVENT_COUNT), known_ids)
    with LocalBroker() as broker:
        for worker_count in (1, 2):
            without, cpu_us = (
                measure_worker_cpu(broker, past, clicks, worker_count, is_enabled)
                for is_enabled in (False, True)
            )
            label = f"Worker CPU an event, on {worker_count}"
            measurements.append(
                Measurement(label, cpu_us, "µs", "no profiles", without, at_most=1.2)
            )
        measurements.append(measure_latency(broker, past))
        count = PROFILE_COUNT if options.full else RESTORED_PROFILE_COUNT
        return measurements + measure_restore(broker, count)


if __name__ == "__main__":
    main(run_benchmark)
