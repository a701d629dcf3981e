"""Reports on experiments and attribution, from live sessions, history and stored outcomes."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator
from typing import Self

import polars as pl
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer

from yoda_stream.common.clock import DAY_MS, HOUR_MS, get_epoch_ms
from yoda_stream.engine.sessions.frames import decode_sessions, summarize_records
from yoda_stream.experiments import outcomes
from yoda_stream.experiments.analysis import OutcomeCollector
from yoda_stream.experiments.attribution import AttributionCollector, AttributionReport
from yoda_stream.experiments.phases import Phase
from yoda_stream.experiments.progress import ArchiveProgress
from yoda_stream.experiments.report import ExperimentReport
from yoda_stream.kafka.admin.topics import TopicNames, TopicState, describe_topics
from yoda_stream.kafka.client.factory import open_admin, open_consumer
from yoda_stream.kafka.stores.catalog_reader import read_catalog
from yoda_stream.kafka.stores.model_log import ModelRegistryState
from yoda_stream.kafka.stores.outcomes import OutcomeStore
from yoda_stream.kafka.stores.session_scan import SessionRecords, SessionScan
from yoda_stream.settings import Settings

_CLOCK_MARGIN_MS = HOUR_MS
"""An event's time may be a few minutes ahead of the time at which its record was appended."""
_SETTLE_MS = DAY_MS
"""How long after a phase stops its late events are still collected."""


class ResultsReader:
    """Computes results from the topics `names` with `consumer`.

    `topics` describes history and, if it exists, `outcomes`. `prices` is the catalogue's table.
    """

    def __init__(
        self,
        consumer: AIOKafkaConsumer,
        names: TopicNames,
        topics: dict[str, TopicState],
        prices: pl.DataFrame,
    ) -> None:
        self.store = OutcomeStore(consumer, names) if names.outcomes in topics else None
        self._consumer = consumer
        self._names = names
        self._prices = prices
        retention_ms = int(topics[names.history].config.get("retention.ms", -1))
        self._retention_ms = retention_ms if retention_ms >= 0 else math.inf

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, settings: Settings) -> AsyncIterator[Self]:
        """Yield a reader of the topics of `settings`."""
        names = TopicNames.from_settings(settings)
        async with open_admin(settings) as admin:
            topics = await describe_topics(admin, [names.history, names.outcomes])
        async with open_consumer(settings) as consumer:
            prices = outcomes.build_price_table(await read_catalog(consumer, names))
            yield cls(consumer, names, topics, prices)

    async def compute_report(self, phase: Phase, registry: ModelRegistryState) -> ExperimentReport:
        """Return the report on `phase`, whose outcomes are stored as far as `registry` says."""
        progress = registry.get_results(phase).progress
        now_ms = get_epoch_ms()
        collector = OutcomeCollector(phase)
        warnings = [
            f"arm {arm.name} names the model {arm.model}, which is not published, so its visitors"
            " get the usual lists; see `yoda-stream models list`"
            for arm in phase.definition.arms
            if arm.model and arm.model not in registry.versions and phase.stop_ms is None
        ]
        if self.store:
            async for values in self.store.read_values(phase):
                collector.add_outcomes(outcomes.decode_outcomes(values))
        else:
            progress = ArchiveProgress()
            warnings.append(
                f"{self._names.outcomes} does not exist, so results last only as long as history;"
                " `yoda-stream topics plan` prints what to ask for"
            )
        if not progress.is_final:
            scan = self._create_scan(phase, progress)
            for chunks in (scan.read_live_sessions(), scan.read_history()):
                async for records in chunks:
                    collector.add_outcomes(await self._select_outcomes(records, phase))
        if self._has_gap(phase, progress, now_ms):
            warnings.append(
                "sessions may have left history before their outcomes were stored, so the totals"
                " may be too low; a worker must lead, or `yoda-stream compact` must run"
            )
        return collector.build_report(now_ms, warnings)

    async def archive_outcomes(
        self, producer: AIOKafkaProducer, phase: Phase, progress: ArchiveProgress
    ) -> ArchiveProgress:
        """Store with `producer` the outcomes of `phase` beyond `progress`; return the new one."""
        if (store := self.store) is None:
            return progress
        now_ms = get_epoch_ms()
        is_final = phase.stop_ms is not None and now_ms > phase.stop_ms + _SETTLE_MS
        scan = self._create_scan(phase, progress)
        earlier_stop = await store.fetch_end_offset()
        sources = [scan.read_live_sessions()] if is_final else []
        for chunks in (*sources, scan.read_history()):
            async for records in chunks:
                sessions = summarize_records([value for _, value in records])
                user_ids: dict[str, set[str]] = {}
                for session in sessions:
                    if session.user_ids:
                        user_ids.setdefault(session.session_id, set()).update(session.user_ids)
                selected = await self._select_outcomes(records, phase)
                await store.write_values(
                    producer, phase, outcomes.encode_outcomes(selected, user_ids)
                )
        # `forget` erases outcomes itself, but misses those that an earlier pass wrote after it.
        if erased := scan.erased_session_ids:
            keys = await store.select_records(
                lambda record: record.session_id in erased, phase, earlier_stop
            )
            await store.erase_keys(producer, keys)
        has_gap = self._has_gap(phase, progress, now_ms)
        return ArchiveProgress(scan.offsets, now_ms, has_gap, is_final)

    async def compute_attribution(self, window_days: float, since_ms: int) -> AttributionReport:
        """Return the totals by placement from `since_ms` on, with a window of `window_days`."""
        collector = AttributionCollector(self._prices)
        first_ms = max(since_ms - round(window_days * DAY_MS) - _CLOCK_MARGIN_MS, 0)
        scan = SessionScan(self._consumer, self._names, {}, first_ms)
        for chunks in (scan.read_live_sessions(), scan.read_history()):
            async for records in chunks:
                events = await _decode_events(records)
                collector.add_outcomes(outcomes.select_outcomes(events, self._prices))
        return collector.build_report(window_days, since_ms)

    def _create_scan(self, phase: Phase, progress: ArchiveProgress) -> SessionScan:
        since_ms = phase.start_ms - _CLOCK_MARGIN_MS
        return SessionScan(self._consumer, self._names, progress.offsets, since_ms)

    async def _select_outcomes(self, records: SessionRecords, phase: Phase) -> pl.DataFrame:
        return outcomes.select_phase_outcomes(await _decode_events(records), self._prices, phase)

    def _has_gap(self, phase: Phase, progress: ArchiveProgress, now_ms: int) -> bool:
        """Return whether history may have dropped sessions of `phase` beyond `progress`."""
        unarchived_ms = now_ms - max(progress.archived_ms, phase.start_ms)
        return progress.has_gap or (not progress.is_final and unarchived_ms > self._retention_ms)


async def _decode_events(records: SessionRecords) -> pl.DataFrame:
    """Decode in a thread, so that the Kafka connections stay served meanwhile."""
    return await asyncio.to_thread(decode_sessions, records, with_impressions=True)
