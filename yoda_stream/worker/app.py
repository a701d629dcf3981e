"""The worker's entry point: wires the agents and web routes, starts them, and shuts down."""

import asyncio
import gc
import logging
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from yoda_stream.engine.engine import Engine
from yoda_stream.engine.profiles.tracker import ProfileMode
from yoda_stream.engine.warm_up import warm_up_engine
from yoda_stream.kafka.admin.topics import TopicNames, ensure_topics, has_topic, watch_layout
from yoda_stream.kafka.client.factory import connect_client
from yoda_stream.kafka.client.waiting import report_until_done
from yoda_stream.kafka.protocol import batch_encoding
from yoda_stream.kafka.protocol.partitioner import partition_session_ids
from yoda_stream.settings import Settings
from yoda_stream.worker.agents import (
    catalog,
    compaction,
    experiments,
    ingest,
    models,
    recommend,
    reload,
)
from yoda_stream.worker.allocator import configure_mmap_threshold
from yoda_stream.worker.collectors import register_collectors
from yoda_stream.worker.context import WorkerContext
from yoda_stream.worker.faust_app import WorkerApp
from yoda_stream.worker.process import run_process, wait_until_stopped
from yoda_stream.worker.web import console, probes, read_api

_SHUTDOWN_TIMEOUT_S = 2
_GC_THRESHOLD = 50_000
"""Above the objects in one step of a catalog load, which reference counting frees."""
_THREAD_SWITCH_INTERVAL_S = 0.0005
"""While a thread loads a model, a batch waits this long for the GIL after each kernel and send."""

log = logging.getLogger(__name__)


def build_app(context: WorkerContext) -> WorkerApp:
    """Return a Faust app with the agents and web routes of the worker in `context`."""
    app = WorkerApp(context.settings, is_leader_candidate=context.settings.compaction.enabled)
    recommend.install_agent(app, context)
    catalog.install_agent(app, context)
    ingest.install_agents(app, context)
    compaction.install_agent(app, context)
    probes.add_routes(app.routes, context.health, context.metrics)
    read_api.add_routes(app.routes, context)
    console.add_routes(app.routes, context)
    return app


def run_worker(
    load_settings: Callable[[], Settings], settings_file: Path | None = None
) -> NoReturn:
    """Serve until SIGTERM or SIGINT; call `load_settings` again when `settings_file` changes."""
    configure_mmap_threshold()
    gc.set_threshold(_GC_THRESHOLD)
    sys.setswitchinterval(_THREAD_SWITCH_INTERVAL_S)
    settings = load_settings()
    run_process(settings, _serve_until_stopped(settings, load_settings, settings_file))


async def _serve_until_stopped(
    settings: Settings, load_settings: Callable[[], Settings], settings_file: Path | None
) -> None:
    partition_count = await ensure_topics(settings)
    client = await connect_client(settings)
    engine = Engine(settings)
    if await has_topic(settings, TopicNames.from_settings(settings).profiles):
        engine.profiles.enable_mode(ProfileMode.PARTITIONED, partition_count)
    context = WorkerContext(settings, engine, client, partition_count)
    await context.cluster.refresh_metadata()
    register_collectors(context)
    app = build_app(context)
    if settings_file:
        reload.install_agent(app, context, settings_file, load_settings)
    # As Faust tasks, these would start only after its table manager's delay of one second.
    models.start_agent(context)
    experiments.start_agent(context)
    supervisor = context.supervisor
    partitions = context.partitions
    partitions.fetcher.on_rejection = context.dead_letters.send_dead_letter
    supervisor.spawn_task(context.cluster.watch_topics())
    supervisor.spawn_task(watch_layout(settings))
    supervisor.spawn_task(partitions.fetcher.watch_end_offsets())
    supervisor.spawn_task(partitions.profiles.follow_topic())
    supervisor.spawn_task(app.run_until_stopped())
    supervisor.spawn_task(report_until_done(context.health.get_readiness_fault))
    warm_up_task = supervisor.spawn_task(_warm_up(context))
    try:
        await asyncio.wait([warm_up_task, supervisor.failure], return_when=asyncio.FIRST_COMPLETED)
        if not supervisor.failure.done():
            log.info("joining the group", extra={"address": context.router.address})
            supervisor.spawn_task(partitions.group.run())
        await wait_until_stopped(supervisor.failure)
        await partitions.close()
    finally:
        # During a Kafka outage these steps never complete, and must not delay the exit.
        steps = [partitions.group.leave(), context.producer.flush(), app.stop()]
        await asyncio.wait(map(asyncio.create_task, steps), timeout=_SHUTDOWN_TIMEOUT_S)


async def _warm_up(context: WorkerContext) -> None:
    """Load and compile before joining the group, so that no click or rebalance waits for it."""
    await context.health.wait_for_startup_gates()
    log.info("loading the compiled kernels")
    warm_up_engine(context.engine)
    partition_session_ids([""], context.partition_count)
    batch_encoding.warm_up()
    gc.freeze()
