"""The lookups and snapshots among one batch of records from `clicks`."""

from collections.abc import Callable

import numpy as np

from yoda_stream.engine.profiles.lookups import get_session_key
from yoda_stream.kafka.protocol.batch_encoding import frame_records
from yoda_stream.kafka.protocol.profile_messages import (
    LOOKUP_HEADER,
    SNAPSHOT_HEADER,
    decode_messages,
)
from yoda_stream.kafka.protocol.record_batches import (
    OFFSET,
    PARTITION,
    TIME_MS,
    VALUE_SIZE,
    VALUE_START,
    RecordTable,
    slice_spans,
)
from yoda_stream.kernels.array_types import Int64Array, UInt8Array
from yoda_stream.kernels.packed import PackedBytes
from yoda_stream.worker.context import WorkerContext


class ProfileRecordHandler:
    """Handles the profile records of one batch at a time, for the worker in `context`.

    Snapshots are attached before the batch's clicks are applied, and get their lists after that.
    """

    def __init__(self, context: WorkerContext) -> None:
        self._context = context
        self._replies: list[bytes] = []
        self._partitions: list[int] = []
        self._offsets: list[int] = []
        self._list_offsets: dict[bytes | None, int] = {}

    def take_records(self, records: RecordTable) -> list[int]:
        """Answer the lookups in `records` and attach the snapshots; return the records' indexes."""
        follower = self._context.partitions.profiles
        lookups: list[bytes] = []
        taken_indexes = []
        for header in (LOOKUP_HEADER, SNAPSHOT_HEADER):
            indexes = [index for index, _ in records.find_headers(header)]
            taken_indexes += indexes
            table = records.table[:, indexes]
            values = slice_spans(records.data, table[VALUE_START], table[VALUE_SIZE])
            positions = zip(table[PARTITION].tolist(), table[OFFSET].tolist(), strict=True)
            for (partition, offset), value in zip(positions, values, strict=True):
                if (profiles := follower.partitions.get(partition)) is None:
                    continue
                messages = self._decode_messages(partition, offset, value)
                if header == SNAPSHOT_HEADER:
                    self._replies += messages
                    self._partitions += [partition] * len(messages)
                    self._offsets += [offset] * len(messages)
                elif profiles.admit_lookups(offset):
                    lookups += messages
        if lookups:
            follower.exchange.answer_lookups(lookups, int(records.table[TIME_MS].max()))
        if self._replies:
            follower.tracker.attach_replies(self._replies, np.array(self._partitions))
        return taken_indexes

    def note_lists(
        self, text: UInt8Array, key_spans: Int64Array, offsets: Int64Array, indexes: Int64Array
    ) -> None:
        """Note the lists of the clicks at `indexes` of `offsets` and of `key_spans` in `text`."""
        if self._replies:
            keys = slice_spans(text.tobytes(), *key_spans[:, indexes])
            self._list_offsets.update(zip(keys, offsets[indexes].tolist(), strict=True))

    def finish_batch(self) -> None:
        """Send the new sessions' lookups, and a list for each snapshot that no click followed."""
        self._context.partitions.profiles.exchange.send_lookups()
        if not self._replies:
            return
        keys = list(map(get_session_key, self._replies))
        indexes = [
            index
            for index, (key, offset) in enumerate(zip(keys, self._offsets, strict=True))
            if offset > self._list_offsets.get(key, -1)
        ]
        partitions = np.array(self._partitions)[indexes]
        self._context.engine.process_replies(
            [self._replies[index] for index in indexes],
            partitions,
            np.array(self._offsets)[indexes],
            self._create_sender([keys[index] for index in indexes], partitions),
        )
        for collection in (self._replies, self._partitions, self._offsets, self._list_offsets):
            collection.clear()

    def _decode_messages(self, partition: int, offset: int, value: bytes | None) -> list[bytes]:
        try:
            return decode_messages(value)
        except ValueError:
            reason = "a profile record must be in the format of this release"
            topic = self._context.topics.clicks
            self._context.dead_letters.send_dead_letter(topic, partition, offset, reason, None)
            return []

    def _create_sender(
        self, keys: list[bytes], partitions: Int64Array
    ) -> Callable[[Int64Array, UInt8Array, Int64Array], None]:
        producer = self._context.producer
        topic = self._context.topics.recommendations
        key_text, key_offsets = PackedBytes.from_values(keys)
        key_text.flags.writeable = False  # As for clicks, so that it is the same compiled kernel.
        key_spans = np.stack([key_offsets[:-1], np.diff(key_offsets)])

        def send_messages(indexes: Int64Array, messages: UInt8Array, ends: Int64Array) -> None:
            bodies = frame_records(key_text, key_spans, partitions, indexes, messages, ends)
            for partition, start, stop, body in bodies:
                producer.queue_body(topic, partition, body, stop - start)

        return send_messages
