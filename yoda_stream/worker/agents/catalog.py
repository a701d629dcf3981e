"""The `catalog` agent: every worker applies the whole catalog topic to its engine."""

import asyncio
import collections
import heapq
import logging
import time
from collections.abc import AsyncIterable

import faust

from yoda_stream.common.metrics import Samples
from yoda_stream.engine.catalog.rule_terms import RULE_KINDS
from yoda_stream.inputs.records.catalog_topic import CatalogTopicReader
from yoda_stream.kafka.client.cluster import EARLIEST, ConnectionGroup
from yoda_stream.kafka.client.cursor import Cursor
from yoda_stream.kafka.client.fetcher import Fetcher
from yoda_stream.kafka.client.types import TopicPartition
from yoda_stream.kafka.protocol.record_batches import OFFSET, RecordTable
from yoda_stream.worker.agents.batches import BatchChannel
from yoda_stream.worker.context import WorkerContext

_RECORDS_PER_STEP = 500
_RECORDS_PER_STARTUP_STEP = 4096  # No list waits for a step yet, and larger ones cost less.
_RULE_CHECK_INTERVAL_S = 1
_MAX_LOGGED_TERMS = 10

log = logging.getLogger(__name__)


def install_agent(app: faust.App, context: WorkerContext) -> None:
    """Add the agent to `app`. The worker in `context` is not ready until it has caught up."""
    startup_gate = context.health.add_startup_gate("catalogue")
    partition = TopicPartition(context.topics.catalog, 0)
    fetcher = Fetcher(context.cluster, ConnectionGroup.CATALOG)
    reader = CatalogTopicReader()
    _install_rule_check(app, context)

    @app.agent(BatchChannel(app, fetcher, context.producer), name="catalog")
    async def apply_catalog_updates(polls: AsyncIterable[list[Cursor]]) -> None:
        start_offset = await context.cluster.fetch_offset(partition, EARLIEST)
        cursor = fetcher.assign_partition(partition, start_offset)
        initial_end_offset = -1
        async for _ in polls:
            step_size = _RECORDS_PER_STEP if startup_gate.is_set() else _RECORDS_PER_STARTUP_STEP
            if batches := cursor.take_batches(step_size):
                await apply_records(RecordTable.from_batches(batches), step_size)
                context.metrics.catalog_updated.set(batches[-1].time_ms / 1000)
            if initial_end_offset < 0:
                initial_end_offset = cursor.end
            if 0 <= initial_end_offset <= cursor.position:
                startup_gate.set()

    async def apply_records(records: RecordTable, step_size: int) -> None:
        """Apply `records` in steps of `step_size`, on half of the loop's time while serving."""
        # The scorer would otherwise derive the properties of every item for the blank model too.
        await context.health.add_startup_gate("model").wait()
        messages = records.get_pairs()
        for start in range(0, len(messages), step_size):
            start_time = time.monotonic()
            changes, errors = reader.read_messages(messages[start : start + step_size])
            context.engine.update_catalog(changes)
            for index, error in errors.items():
                _, value = messages[start + index]
                offset = int(records.table[OFFSET, start + index])
                reject_record(offset, error.rejection.reason, value)
            # A click takes several loop iterations, and must not wait for a step in each.
            await asyncio.sleep(time.monotonic() - start_time if startup_gate.is_set() else 0)

    def reject_record(offset: int, reason: str, value: bytes | None) -> None:
        # Every worker reads this record, so only the owner of partition 0 sends the dead letter.
        if context.partitions.is_owned(0):
            context.dead_letters.send_dead_letter(partition.topic, 0, offset, reason, value)
        else:
            log.warning("catalogue row rejected", extra={"offset": offset, "reason": reason})


def _install_rule_check(app: faust.App, context: WorkerContext) -> None:
    """Report the rules that match no item, in the log and in a metric."""
    monitor = context.engine.catalog.create_rule_monitor()

    def count_unmatched() -> Samples:
        counts = collections.Counter(term.kind for term in monitor.unmatched)
        return {(kind,): counts[kind] for kind in RULE_KINDS}

    description = "Ids, attributes and values in rules that match no item, by kind of rule."
    context.metrics.add_collector("yoda_unmatched_rules", description, count_unmatched, "rule")

    @app.timer(_RULE_CHECK_INTERVAL_S)  # type: ignore[untyped-decorator]
    async def check_rules() -> None:
        await context.health.wait_for_startup_gates()
        reported = monitor.unmatched
        await context.rebuilds.run_incrementally(monitor.create_scan_task(context.engine.settings))
        if terms := monitor.unmatched - reported:
            examples = heapq.nsmallest(_MAX_LOGGED_TERMS, map(str, terms))
            log.warning("rules match no item", extra={"count": len(terms), "examples": examples})
