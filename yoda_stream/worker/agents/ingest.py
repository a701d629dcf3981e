"""The `ingest` agents: copy the shop's source topics to ours, in canonical form."""

import collections
import functools
import itertools
import logging
from collections.abc import AsyncIterable, Awaitable, Callable

import faust

from yoda_stream.errors import SettingsError
from yoda_stream.inputs.records.catalog import CatalogReader, encode_item
from yoda_stream.inputs.records.change_tracker import ChangeTracker
from yoda_stream.inputs.records.events import EventReader, distrust_user_ids, shorten_id
from yoda_stream.inputs.records.framing import KEY_HEADER, VALUE_HEADER, prepend_header
from yoda_stream.inputs.records.outcomes import RecordError, Rejection
from yoda_stream.inputs.records.times import TimeReader
from yoda_stream.kafka.admin.topics import plan_topics
from yoda_stream.kafka.client.factory import open_consumer
from yoda_stream.kafka.client.fenced_consumer import FencedSourceConsumer
from yoda_stream.kafka.client.sampling import get_record_time
from yoda_stream.kafka.client.source_consumer import SourceConsumer
from yoda_stream.kafka.client.types import ConsumerRecord, TopicPartition
from yoda_stream.kafka.stores.catalog_reader import read_catalog
from yoda_stream.worker.agents.batches import BatchChannel
from yoda_stream.worker.agents.schema_loader import wait_for_schemas
from yoda_stream.worker.context import WorkerContext

_OUTCOMES = ("accepted", "skipped", "rejected")

log = logging.getLogger(__name__)


def install_agents(app: faust.App, context: WorkerContext) -> None:
    """Add to `app` an agent for each source topic in the settings of `context`."""
    inputs = context.settings.inputs
    ingestor = TopicIngestor(context)
    start_ms = max(TimeReader(inputs).parse_timestamp(inputs.start), 0) if inputs.start else None
    flush = context.producer.flush
    sources = []
    for topic in dict.fromkeys(inputs.topics):
        sources.append(source := SourceConsumer(context.settings, topic, flush))
        _add_agent(app, context, source, start_ms, ingestor.ingest_events)
    if inputs.catalog_topic:
        destination = TopicPartition(context.topics.catalog, 0)
        catalog_source = FencedSourceConsumer(
            context.settings, inputs.catalog_topic, flush, context.cluster, destination
        )
        sources.append(catalog_source)
        ingest_items = functools.partial(ingestor.ingest_items, catalog_source)
        # Any record may hold an item's latest state, so a catalog topic is read from its start.
        _add_agent(app, context, catalog_source, 0, ingest_items)
    for source in sources:
        ingestor.counts.update({(source.topic, outcome): 0 for outcome in _OUTCOMES})
    context.metrics.add_collector(
        "yoda_ingested_total",
        "Events and catalogue rows read from the shop's own topics, by outcome.",
        lambda: ingestor.counts,
        "topic",
        "outcome",
    )
    context.metrics.add_collector(
        "yoda_ingest_lag",
        "Records that wait in this worker's partitions of the shop's own topics.",
        lambda: {(source.topic,): sum(source.lag.values()) for source in sources},
        "topic",
    )
    context.metrics.add_collector(
        "yoda_ingest_waiting",
        "1 while ingest of one of the shop's own topics waits for the schema registry.",
        lambda: {(source.topic,): source.topic in ingestor.waiting_topics for source in sources},
        "topic",
    )


def _add_agent(
    app: faust.App,
    context: WorkerContext,
    source: SourceConsumer,
    start_ms: int | None,
    ingest_records: Callable[[list[ConsumerRecord]], Awaitable[None]],
) -> None:
    topic = source.topic
    if topic in (plan.name for plan in plan_topics(context.settings)):
        raise SettingsError(f'setting "inputs": {topic} is one of our own topics, not the shop\'s')
    startup_gate = context.health.add_startup_gate(f"offsets of {topic}")
    source.on_rejection = context.dead_letters.send_dead_letter

    @app.agent(BatchChannel(app, source, context.producer), name=f"ingest.{topic}")
    async def ingest_topic(batches: AsyncIterable[list[ConsumerRecord]]) -> None:
        try:
            await source.start(start_ms)
            startup_gate.set()
            commit_task = context.supervisor.spawn_task(source.commit_periodically())
            try:
                async for records in batches:
                    await ingest_records(records)
                    await source.complete_batch()
            finally:
                commit_task.cancel()
                await source.stop()
        except Exception as error:
            context.supervisor.fail_worker(error)


def _get_framed_values(records: list[ConsumerRecord]) -> list[bytes | None]:
    return [prepend_header(record.value, record.headers, VALUE_HEADER) for record in records]


class TopicIngestor:
    """Converts source records, and queues the results on the producer of `context`."""

    def __init__(self, context: WorkerContext) -> None:
        self.counts = collections.Counter[tuple[str, ...]]()
        """By source topic and outcome."""
        inputs = context.settings.inputs
        self.waiting_topics: set[str] = set()
        """Those that wait for the schema registry."""
        self._event_decoder = None
        self._item_decoder = None
        if inputs.schema_registry.url:
            from yoda_stream.inputs.schema_registry import decoder

            self._event_decoder = decoder.create_event_decoder(inputs)
            self._item_decoder = decoder.SchemaDecoder(inputs.schema_registry)
        self._event_reader = EventReader(
            inputs,
            framed_decoder=self._event_decoder.decode_message if self._event_decoder else None,
            dropped_values=context.metrics.dropped_values,
        )
        self._trusts_user_id = inputs.trust_user_id
        self._catalog_reader = CatalogReader(
            inputs, framed_decoder=self._item_decoder.decode_message if self._item_decoder else None
        )
        self._tracker = ChangeTracker(self._catalog_reader)
        self._restored_rebalance_count = -1
        self._logged_warnings: set[str] = set()
        self._settings = context.settings
        self._topics = context.topics
        self._router = context.router
        self._dead_letters = context.dead_letters
        self._skipped_events = context.skipped_events

    async def ingest_events(self, records: list[ConsumerRecord]) -> None:
        """Publish the clicks in `records`, which are all from one topic."""
        values = [record.value for record in records]
        if self._event_decoder and records:
            values = _get_framed_values(records)
            topic = records[0].topic
            await wait_for_schemas(self._event_decoder, topic, values, self.waiting_topics)
        clicks, rows, outcomes = self._event_reader.read_batch(
            values, list(map(get_record_time, records))
        )
        for row, outcome in outcomes:
            if isinstance(outcome, Rejection):
                self._reject_record(records[row], outcome)
            else:
                self.counts[records[row].topic, "skipped"] += 1
                self._skipped_events.record_skip(records[row].topic, outcome.reason)
        line_index = 0
        for click, (previous_row, row) in zip(clicks, itertools.pairwise([-1, *rows]), strict=True):
            line_index = line_index + 1 if row == previous_row else 0
            if click.event_id is None:
                # A record that is read again after a crash gets the same id, and counts once.
                record = records[row]
                position = f"{record.topic}:{record.partition}:{record.offset}:{line_index}"
                click.event_id = shorten_id(position)
        if not self._trusts_user_id:
            distrust_user_ids(clicks)
        if clicks:
            self._router.publish_clicks(clicks)
            self.counts[records[0].topic, "accepted"] += len(clicks)

    async def ingest_items(
        self, source: FencedSourceConsumer, records: list[ConsumerRecord]
    ) -> None:
        """Queue the item updates and deletions in `records` on `source`, which polled them."""
        keys = [record.key for record in records]
        values = [record.value for record in records]
        if self._item_decoder:
            keys = [prepend_header(record.key, record.headers, KEY_HEADER) for record in records]
            values = _get_framed_values(records)
            messages = keys + values
            await wait_for_schemas(self._item_decoder, source.topic, messages, self.waiting_topics)
        is_outdated = self._restored_rebalance_count != source.rebalance_count
        if records and self._tracker.is_stateful and is_outdated:
            self._restored_rebalance_count = source.rebalance_count
            await self._restore_tracker()
        for record, key, value in zip(records, keys, values, strict=True):
            try:
                changes = self._tracker.read_message(key, value)
            except RecordError as error:
                self._reject_record(record, error.rejection)
                continue
            for item_id, item in changes:
                encoded_item = encode_item(item) if item else None
                source.queue_output(record.partition, item_id.encode(), encoded_item)
            self.counts[record.topic, "accepted" if changes else "skipped"] += 1
        for warning in self._catalog_reader.warnings - self._logged_warnings:
            log.warning("%s", warning, extra={"topic": source.topic})
            self._logged_warnings.add(warning)

    async def _restore_tracker(self) -> None:
        """Load the published items, since the source topic may no longer hold their records."""
        async with open_consumer(self._settings) as consumer:
            items = await read_catalog(consumer, self._topics)
        self._tracker = ChangeTracker(self._catalog_reader)
        self._tracker.apply_changes((item.item_id, item) for item in items)

    def _reject_record(self, record: ConsumerRecord, rejection: Rejection) -> None:
        self.counts[record.topic, "rejected"] += 1
        self._dead_letters.send_dead_letter(
            record.topic, record.partition, record.offset, rejection.reason, record.value
        )
