"""The `recommend` agent: routes fetched clicks to the engine, and its lists to the producer."""

import time
from collections.abc import AsyncIterable

import faust
import msgspec
import numpy as np

from yoda_stream.common.clock import get_epoch_ms
from yoda_stream.engine.click_decoder import ClickDecoder, DiscardedRecord
from yoda_stream.engine.click_parser import ClickBatch
from yoda_stream.inputs.records.events import EventReader
from yoda_stream.inputs.records.outcomes import Rejection
from yoda_stream.kafka.client.cursor import Cursor
from yoda_stream.kafka.protocol.batch_encoding import frame_records
from yoda_stream.kafka.protocol.headers import FORGET_HEADER, FORWARD, FORWARD_HEADER, ForgetRequest
from yoda_stream.kafka.protocol.partitioner import update_partitions
from yoda_stream.kafka.protocol.record_batches import (
    OFFSET,
    PARTITION,
    SOURCE_POSITION,
    SOURCE_TIME_MS,
    TIME_MS,
    VALUE_SIZE,
    VALUE_START,
    RecordBatch,
    RecordTable,
    as_array,
    slice_spans,
)
from yoda_stream.kernels.array_types import Array, BoolArray, Int64Array, UInt8Array
from yoda_stream.kernels.direct_call import create_direct_call
from yoda_stream.worker.agents.batches import BatchChannel
from yoda_stream.worker.context import WorkerContext
from yoda_stream.worker.profiles.records import ProfileRecordHandler

BATCH_RECORDS = 512
"""About 7 ms of work, which is as long as a request to the read API waits for its turn."""
_VALUE_SPAN = slice(VALUE_START, VALUE_SIZE + 1)


def install_agent(app: faust.App, context: WorkerContext) -> None:
    """Register the agent with `app`, to serve the partitions that `context` owns.

    The first batch of each fetch is processed as it arrives, and the agent takes any others.
    """
    processor = ClickProcessor(context)
    fetcher = context.partitions.fetcher
    fetcher.on_records = processor.process_fetch

    @app.agent(BatchChannel(app, fetcher, context.producer), name="recommend")
    async def recommend(batches: AsyncIterable[list[Cursor]]) -> None:
        async for cursors in batches:
            processor.process_fetch(cursors)


class ClickProcessor:
    """Routes the records of the clicks topic, using the engine and producers of `context`.

    Nothing here awaits, so no commit can fall between taking a record and applying it.
    A `table` is that of a `RecordTable`, or some of its columns.
    """

    def __init__(self, context: WorkerContext) -> None:
        self._context = context
        self._decoder = ClickDecoder(EventReader(dropped_values=context.metrics.dropped_values))
        self._profile_records = ProfileRecordHandler(context)
        self._update_partitions = create_direct_call(update_partitions)
        self._shed_after_ms = context.settings.worker.shed_after_s * 1000

    def process_fetch(self, cursors: list[Cursor]) -> bool:
        """Process about `BATCH_RECORDS` records of `cursors`; return whether to fetch more."""
        try:
            self._process_batch(cursors)
        except Exception as error:  # Faust would report it too late to stop the next commit.
            self._context.supervisor.fail_worker(error)
        return not self._context.producer.is_full

    def _process_batch(self, cursors: list[Cursor]) -> None:
        start_time = time.monotonic()
        batches: list[RecordBatch] = []
        remaining_count = BATCH_RECORDS
        is_behind = False
        for cursor in cursors:
            if cursor_batches := cursor.take_batches(remaining_count):
                batches += cursor_batches
                remaining_count -= sum([batch.count for batch in cursor_batches])
                last_batch = cursor_batches[-1]
                processor = self._context.partitions.get_processor(last_batch.partition)
                processor.set_clock(last_batch.time_ms)
                if not cursor.caught_up:
                    is_behind |= get_epoch_ms() - last_batch.time_ms > self._shed_after_ms
        if batches:
            self._process_records(RecordTable.from_batches(batches), is_behind)
            self._profile_records.finish_batch()
            self._context.metrics.batch_seconds.observe(time.monotonic() - start_time)
            self._context.producer.send_queued()

    def _process_records(self, records: RecordTable, is_behind: bool) -> None:
        """Apply `records` in order: runs of clicks, and the forget requests between them."""
        data, table, may_have_headers = records
        if not may_have_headers:
            self._process_clicks(data, table, is_behind, may_have_forwards=False)
            return
        is_admitted = self._admit_forwards(records)
        is_admitted[self._profile_records.take_records(records)] = False

        def process_run(start: int, stop: int) -> None:
            run = table.take(start + is_admitted[start:stop].nonzero()[0], axis=1)
            self._process_clicks(data, run, is_behind, may_have_forwards=True)

        run_start = 0
        for index, _ in records.find_headers(FORGET_HEADER):
            process_run(run_start, index)
            self._process_forget_request(data, table, index)
            run_start = index + 1
        process_run(run_start, len(is_admitted))

    def _admit_forwards(self, records: RecordTable) -> BoolArray:
        """Store each forward's first position and time in `records`; mask the repeated forwards."""
        partitions = records.table[PARTITION].tolist()
        is_admitted = np.ones(len(partitions), bool)
        for index, header in records.find_headers(FORWARD_HEADER):
            if header and len(header) == FORWARD.size:
                source_position, appended_ms = FORWARD.unpack(header)
                records.table[SOURCE_POSITION, index] = source_position
                records.table[SOURCE_TIME_MS, index] = appended_ms
                processor = self._context.partitions.get_processor(partitions[index])
                if not processor.admit_forward(source_position, appended_ms):
                    self._context.metrics.events["duplicate"] += 1
                    is_admitted[index] = False
        return is_admitted

    def _process_clicks(
        self, data: bytes, table: Int64Array, is_behind: bool, may_have_forwards: bool
    ) -> None:
        """Decode the records, forward the clicks of other partitions, and apply the rest."""
        decoded = self._decoder.decode_values(data, table[_VALUE_SPAN], table[SOURCE_TIME_MS])
        for discarded in decoded.discarded:
            self._report_discarded(table, discarded)
        if decoded.record_indexes is not None:
            table = table.take(decoded.record_indexes, axis=1)
            table[_VALUE_SPAN] = decoded.value_spans
        clicks = decoded.clicks
        if may_have_forwards:
            clicks.rows["forward_delay_ms"] = table[TIME_MS] - table[SOURCE_TIME_MS]
        key_spans = decoded.key_spans
        text = as_array(decoded.data)
        target_partitions = table[PARTITION].copy()
        if self._update_partitions(
            text, key_spans, self._context.partition_count, target_partitions
        ):
            is_remote = target_partitions != table[PARTITION]
            remote_indexes = is_remote.nonzero()[0]
            self._forward_clicks(
                decoded.data,
                table[:, remote_indexes],
                key_spans[:, remote_indexes],
                target_partitions[remote_indexes],
            )
            local_indexes = (~is_remote).nonzero()[0]
            table = table.take(local_indexes, axis=1)
            key_spans = key_spans.take(local_indexes, axis=1)
            clicks = ClickBatch(clicks.rows[local_indexes], clicks.names)
        self._apply_clicks(clicks, table, text, key_spans, is_behind)

    def _apply_clicks(
        self,
        clicks: ClickBatch,
        table: Int64Array,
        text: UInt8Array,
        key_spans: Int64Array,
        is_behind: bool,
    ) -> None:
        """Pass `clicks` to the engine, and queue each list with its key from `text`."""
        context = self._context
        partitions = table[PARTITION]
        offsets = table[OFFSET]

        def queue_messages(click_indexes: Array, messages: UInt8Array, ends: Int64Array) -> None:
            appended_ms = table[SOURCE_TIME_MS]
            if len(click_indexes) < len(appended_ms):
                appended_ms = appended_ms[click_indexes]
            self._profile_records.note_lists(text, key_spans, offsets, click_indexes)
            topic = context.topics.recommendations
            runs = frame_records(text, key_spans, partitions, click_indexes, messages, ends)
            for partition, start, stop, body in runs:
                times_ms = appended_ms[start:stop]
                context.producer.queue_body(topic, partition, body, stop - start, times_ms)

        context.engine.process_batch(
            clicks,
            partitions,
            table[SOURCE_POSITION],
            offsets,
            table[TIME_MS],
            queue_messages,
            not is_behind,
        )

    def _report_discarded(self, table: Int64Array, discarded: DiscardedRecord) -> None:
        context = self._context
        reason = discarded.outcome.reason
        if isinstance(discarded.outcome, Rejection):
            context.metrics.events["rejected"] += 1
            self._send_dead_letter(table, discarded.record_index, reason, discarded.value)
        else:
            context.metrics.events["skipped"] += 1
            context.skipped_events.record_skip(context.topics.clicks, reason)

    def _forward_clicks(
        self,
        data: bytes,
        table: Int64Array,
        key_spans: Int64Array,
        target_partitions: Int64Array,
    ) -> None:
        """Send clicks to `target_partitions`, with a header that identifies a repeated forward."""
        sources = table[[SOURCE_POSITION, SOURCE_TIME_MS]].T.tolist()
        headers = [[(FORWARD_HEADER, FORWARD.pack(*source))] for source in sources]
        keys = slice_spans(data, *key_spans)
        values = slice_spans(data, *table[_VALUE_SPAN])
        self._context.router.send_to_partitions(target_partitions, keys, values, headers)
        self._context.metrics.events["forwarded"] += len(target_partitions)

    def _process_forget_request(self, data: bytes, table: Int64Array, index: int) -> None:
        start, size = table[_VALUE_SPAN, index].tolist()
        try:
            request = msgspec.json.decode(data[start : start + size], type=ForgetRequest)
        except ValueError:
            reason = "a forget record must hold only session_ids and user_ids"
            self._send_dead_letter(table, index, reason, None)
        else:
            partition = table.item(PARTITION, index)
            sessions = self._context.engine.sessions
            sessions.erase_sessions(partition, request.session_ids, request.user_ids)
            if profiles := self._context.partitions.profiles.partitions.get(partition):
                profiles.restart_seeding()
            self._context.partitions.get_processor(partition).request_commit()

    def _send_dead_letter(
        self, table: Int64Array, index: int, reason: str, value: bytes | None
    ) -> None:
        partition = table.item(PARTITION, index)
        offset = table.item(OFFSET, index)
        topic = self._context.topics.clicks
        self._context.dead_letters.send_dead_letter(topic, partition, offset, reason, value)
