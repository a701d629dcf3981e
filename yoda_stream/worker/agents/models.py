"""The `models` agent: every worker reads the model log, and loads the models and trends."""

import asyncio
import logging
import time

from yoda_stream.engine.arm_router import get_view_key
from yoda_stream.engine.warm_up import warm_up_scorer
from yoda_stream.errors import BrokerError, SettingsError
from yoda_stream.kafka.client.types import KafkaError
from yoda_stream.kafka.stores.model_log import Manifest
from yoda_stream.kafka.stores.model_transfer import ModelReader
from yoda_stream.models.model import Model
from yoda_stream.models.registry import open_scorer
from yoda_stream.models.scorer import Scorer
from yoda_stream.models.trends import read_trends
from yoda_stream.worker.context import WorkerContext

log = logging.getLogger(__name__)

_POLL_TIMEOUT_S = 1
_BROKER_RETRY_DELAY_S = 2
_DISK_RETRY_DELAY_S = 30
_ENVIRONMENT_ERRORS = (BrokerError, KafkaError, OSError, SettingsError)
"""Errors that do not indicate an invalid model, and so must not cause its refusal."""


def start_agent(context: WorkerContext) -> None:
    """Start the agent. The worker in `context` is not ready until its first load."""
    context.supervisor.spawn_task(ModelFollower(context).follow_model_log())


class ModelFollower:
    """Keeps the model and the trends of the engine in `context` equal to those of the model log."""

    def __init__(self, context: WorkerContext) -> None:
        self._context = context
        self._startup_gate = context.health.add_startup_gate("model")
        self._model_manifest: Manifest | None = None
        self._trends_manifest: Manifest | None = None
        self._refused_uploads: set[str] = set()
        self._arm_manifests: dict[str, Manifest] = {}
        self._missing_versions: set[str] = set()
        for outcome in ("adopted", "refused"):
            context.metrics.model_loads.labels(outcome)
        description = "Since the trends being followed were made; -1 while none are followed."
        context.metrics.add_collector(
            "yoda_trends_age_seconds", description, self._get_trends_age_s
        )

    async def follow_model_log(self) -> None:
        """Apply each change of the model log, retrying after broker and disk errors."""
        while True:
            try:
                async with ModelReader.open(self._context.settings, long_poll=True) as reader:
                    while True:
                        self._context.registry = reader.registry
                        await self._update_model(reader)
                        await self._update_arm_models(reader)
                        await self._update_trends(reader)
                        self._startup_gate.set()
                        await reader.poll_records(_POLL_TIMEOUT_S)
            except BrokerError as error:
                log.warning("cannot follow the models", extra={"reason": str(error)})
                await asyncio.sleep(_BROKER_RETRY_DELAY_S)
            except OSError as error:
                log.error("cannot store a model in cache_dir", extra={"reason": str(error)})
                await asyncio.sleep(_DISK_RETRY_DELAY_S)

    async def _update_model(self, reader: ModelReader) -> None:
        """Load the live model. Only a worker that has no model falls back to an earlier one."""
        context = self._context
        context.metrics.model_pinned.set(reader.registry.pinned is not None)
        for entry in reader.registry.candidates[: 1 if self._model_manifest else None]:
            manifest = entry.manifest
            if manifest == self._model_manifest:
                continue
            if (scorer := await self._load_scorer(reader, manifest)) is None:
                continue
            previous_scorers = [context.engine.scorer]
            await context.rebuilds.run_incrementally(
                context.engine.catalog.create_model_rebuild(scorer)
            )
            self._model_manifest = manifest
            context.metrics.model_loads.labels("adopted").inc()
            log.info("model adopted", extra={"version": manifest.version})
            await asyncio.to_thread(previous_scorers.clear)  # Unmapping a large file is slow.
            return

    async def _update_arm_models(self, reader: ModelReader) -> None:
        """Load the models that experiment arms name, and unload those that none does.

        The live model is loaded too, so that an arm keeps it when another becomes live.
        """
        context = self._context
        engine = context.engine
        versions = engine.arm_router.list_arm_models()
        for version in self._arm_manifests.keys() - versions:
            del self._arm_manifests[version]
            removed_views = [engine.catalog.views[get_view_key(version)]]
            engine.catalog.remove_view(get_view_key(version))
            await asyncio.to_thread(removed_views.clear)
        for version in sorted(versions & reader.registry.versions.keys()):
            manifest = reader.registry.versions[version].manifest
            if manifest == self._arm_manifests.get(version):
                continue
            if scorer := await self._load_scorer(reader, manifest):
                task = engine.catalog.create_model_rebuild(scorer, get_view_key(version))
                await context.rebuilds.run_incrementally(task)
                self._arm_manifests[version] = manifest
                log.info("model adopted for an experiment", extra={"version": version})
        missing_versions = versions - self._arm_manifests.keys()
        for version in missing_versions - self._missing_versions:
            message = "an arm's model is unavailable; its visitors get the usual lists, unlabeled"
            log.error(message, extra={"version": version})
        self._missing_versions = missing_versions

    async def _load_scorer(self, reader: ModelReader, manifest: Manifest) -> Scorer | None:
        """Return the scorer of `manifest`, or `None` if its model is refused."""
        if manifest.upload in self._refused_uploads:
            return None
        try:
            return await asyncio.to_thread(_open_and_warm_up, await reader.download_model(manifest))
        except _ENVIRONMENT_ERRORS:
            raise
        except Exception as error:
            self._record_refusal(manifest, error)
            return None

    async def _update_trends(self, reader: ModelReader) -> None:
        registry = reader.registry
        engine = self._context.engine
        is_fresh = time.time() * 1000 < registry.trends_stale_ms
        manifest = (
            registry.trends if is_fresh and self._context.settings.compaction.trends else None
        )
        if manifest == self._trends_manifest:
            return
        if manifest is None:
            log.info("trends are stale, and no longer followed")
            engine.set_trends(None)
        elif manifest.upload in self._refused_uploads:
            return
        else:
            try:
                trends = await reader.download_model(manifest, trends=True)
                await asyncio.to_thread(read_trends, trends)
            except _ENVIRONMENT_ERRORS:
                raise
            except Exception as error:
                self._record_refusal(manifest, error)
                return
            engine.set_trends(trends)
        self._trends_manifest = manifest

    def _get_trends_age_s(self) -> float:
        return (
            time.time() - self._trends_manifest.info.trained_ms / 1000
            if self._trends_manifest
            else -1
        )

    def _record_refusal(self, manifest: Manifest, error: Exception) -> None:
        self._refused_uploads.add(manifest.upload)
        self._context.metrics.model_loads.labels("refused").inc()
        log.error("model refused", extra={"version": manifest.version, "reason": str(error)})


def _open_and_warm_up(model: Model) -> Scorer:
    """Score once, so that no click waits while another algorithm's kernels load."""
    scorer = open_scorer(model)
    warm_up_scorer(scorer)
    return scorer
