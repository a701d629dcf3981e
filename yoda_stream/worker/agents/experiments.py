"""The `experiments` agent: records in the ledger each start, change and stop of an experiment."""

import asyncio
import logging
import time

from yoda_stream.errors import BrokerError
from yoda_stream.experiments.phases import define_experiments, get_running_definitions
from yoda_stream.kafka.stores.experiment_log import record_experiments
from yoda_stream.settings import Settings
from yoda_stream.worker.context import WorkerContext

_RETRY_DELAY_S = 2
_DISAGREEMENT_TIMEOUT_S = 600
"""Longer than a rollout, during which workers disagree for good reason."""

log = logging.getLogger(__name__)


def start_agent(context: WorkerContext) -> None:
    """Start the agent. The worker in `context` serves only once it has recorded."""
    recorder = ExperimentRecorder(context)
    context.supervisor.spawn_task(recorder.record_changes())
    context.settings_listeners.append(recorder.apply_settings)


class ExperimentRecorder:
    """Records the experiments of the worker in `context` at its start and when they change.

    The ledger holds the last worker's word. If that worker was a stray one, the owner of
    partition 0 corrects it after `_DISAGREEMENT_TIMEOUT_S`.
    """

    def __init__(self, context: WorkerContext) -> None:
        self._context = context
        self._startup_gate = context.health.add_startup_gate("experiments")
        self._definitions = define_experiments(context.settings.experiments)
        self._is_pending = True
        self._lock = asyncio.Lock()

    async def apply_settings(self, settings: Settings) -> None:
        """Record the experiments of `settings`, which are now in force. A failure is retried."""
        definitions = define_experiments(settings.experiments)
        if definitions != self._definitions:
            self._definitions = definitions
            self._is_pending = True
            await self._record_pending()

    async def record_changes(self) -> None:
        """Record what is pending, and correct a ledger that keeps differing. Never returns."""
        context = self._context
        agreed_time = time.monotonic()
        while True:
            await self._record_pending()
            is_agreed = get_running_definitions(context.registry.phases) == self._definitions
            if is_agreed or not context.partitions.is_owned(0):
                agreed_time = time.monotonic()
            elif time.monotonic() - agreed_time > _DISAGREEMENT_TIMEOUT_S:
                log.warning("another worker recorded different experiments; check its settings")
                agreed_time = time.monotonic()
                self._is_pending = True
            await asyncio.sleep(_RETRY_DELAY_S)

    async def _record_pending(self) -> None:
        async with self._lock:
            if not self._is_pending:
                return
            definitions = self._definitions
            try:
                await record_experiments(self._context.settings, definitions)
            except BrokerError as error:
                log.warning("cannot record the experiments", extra={"reason": str(error)})
                return
            self._is_pending = definitions != self._definitions
            self._startup_gate.set()
