"""The `compaction` agent: the leader retrains the model and refreshes trends when they are due."""

import faust

from yoda_stream.training.scheduler import CompactionScheduler
from yoda_stream.worker.context import WorkerContext


def install_agent(app: faust.App, context: WorkerContext) -> None:
    """Run the compaction schedule on `app` while the worker in `context` is leader and ready."""
    if not context.settings.compaction.enabled:
        return
    scheduler = CompactionScheduler(context.settings, context.metrics)

    async def run_schedules() -> None:
        await scheduler.run_schedules(lambda: app.is_leader() and context.health.is_ready)

    app.task(run_schedules)
