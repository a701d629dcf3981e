"""`yoda-stream compact`."""

from typing import TYPE_CHECKING, Annotated

import typer

from yoda_stream.cli import options
from yoda_stream.errors import ModelError, SettingsError

if TYPE_CHECKING:
    from yoda_stream.settings import Settings


def run_compaction(
    broker: options.Broker = None,
    once: Annotated[bool, typer.Option("--once", help="Compact now, and exit.")] = False,
    web_port: Annotated[int | None, typer.Option(metavar="P", help="The port of /metrics.")] = None,
    namespace: options.Namespace = None,
    config: options.Config = None,
) -> None:
    """Retrain and refresh trends on schedule, for workers that run with --no-compaction."""
    import asyncio

    from yoda_stream.cli.common import load_command_settings
    from yoda_stream.worker.process import run_process

    settings = load_command_settings(
        config, broker=broker, namespace=namespace, compaction__metrics_port=web_port
    )
    if once:
        asyncio.run(_compact_once(settings))
    else:
        run_process(settings, _compact_periodically(settings))


async def _compact_once(settings: Settings) -> None:
    from yoda_stream.common.metrics import Metrics
    from yoda_stream.kafka.admin.topics import ensure_topics
    from yoda_stream.training.scheduler import FAILURE_OUTCOMES, CompactionScheduler

    await ensure_topics(settings)
    scheduler = CompactionScheduler(settings, Metrics(), is_background=False)
    experiments_report = await scheduler.run_attempt("experiments")
    report = await scheduler.run_attempt("model")
    if report.outcome in (*FAILURE_OUTCOMES, "no_data"):
        raise ModelError(f"compaction: {report.outcome.replace('_', ' ')}: {report.detail}")
    print(f"{report.outcome} {report.detail}")
    if experiments_report.outcome in FAILURE_OUTCOMES:
        raise ModelError(f"storing experiments' outcomes: {experiments_report.detail}")


async def _compact_periodically(settings: Settings) -> None:
    import asyncio

    from prometheus_client import CollectorRegistry, start_http_server

    from yoda_stream.common.metrics import Metrics
    from yoda_stream.kafka.admin.topics import ensure_topics
    from yoda_stream.training.scheduler import CompactionScheduler
    from yoda_stream.worker.process import wait_until_stopped

    await ensure_topics(settings)
    # A worker's other metrics would read zero here, and trigger its alerts.
    metrics = Metrics()
    registry = CollectorRegistry()
    for collector in (
        metrics.compactions,
        metrics.compaction_seconds,
        metrics.trend_refreshes,
        metrics.experiment_updates,
    ):
        registry.register(collector)
    scheduler_task = asyncio.create_task(
        CompactionScheduler(settings, metrics).run_schedules(lambda: True)
    )
    host = settings.web.host
    port = settings.compaction.metrics_port
    try:
        start_http_server(port, host, registry)
    except OSError as error:
        cause = f"{error.strerror}; see --web-port"
        raise SettingsError(f"cannot listen on {host}:{port}: {cause}") from error
    await wait_until_stopped(scheduler_task)
