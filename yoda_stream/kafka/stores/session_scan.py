"""Reads the current session records in bounded chunks, from given offsets of history."""

import itertools
from collections.abc import AsyncIterator

from aiokafka import AIOKafkaConsumer, TopicPartition

from yoda_stream.kafka.admin.topics import TopicNames
from yoda_stream.kafka.client.bulk_read import list_partitions, read_to_end
from yoda_stream.kafka.protocol.headers import IMPORT_HEADER
from yoda_stream.kafka.stores.history import get_session_id

SessionRecords = tuple[tuple[bytes, bytes], ...]
_RECORDS_PER_CHUNK = 50_000


class SessionScan:
    """One pass over the sessions in the topics `names`, with `consumer`.

    Each partition of history is read from its entry in `offsets`, or else from the first record
    that was appended at `since_ms` or later.
    """

    def __init__(
        self, consumer: AIOKafkaConsumer, names: TopicNames, offsets: dict[int, int], since_ms: int
    ) -> None:
        self.offsets = dict(offsets)
        """After `read_history`, where the next pass starts."""
        self.erased_session_ids: set[str] = set()
        """Those whose history records were erased after an earlier pass could have read them."""
        self._consumer = consumer
        self._names = names
        self._since_ms = since_ms

    async def read_live_sessions(self) -> AsyncIterator[SessionRecords]:
        """Yield the live sessions. Read them first, so that one that ends is not missed."""
        for partition in await list_partitions(self._consumer, self._names.sessions):
            records, _ = await self._read_latest(partition, None, None)
            for chunk in itertools.batched(records.items(), _RECORDS_PER_CHUNK, strict=False):
                yield chunk

    async def read_history(self) -> AsyncIterator[SessionRecords]:
        """Yield the ended sessions that have not been erased."""
        for partition in await list_partitions(self._consumer, self._names.history):
            start, stop = await self._find_range(partition)
            records, erased_keys = await self._read_latest(partition, start, stop)
            self.erased_session_ids.update(
                get_session_id(key).decode(errors="replace") for key in erased_keys
            )
            for chunk in itertools.batched(records.items(), _RECORDS_PER_CHUNK, strict=False):
                yield chunk
            self.offsets[partition.partition] = stop

    async def _find_range(self, partition: TopicPartition) -> tuple[int, int]:
        consumer = self._consumer
        consumer.assign([partition])
        first = (await consumer.beginning_offsets([partition]))[partition]
        stop = (await consumer.end_offsets([partition]))[partition]
        start = self.offsets.get(partition.partition)
        if start is None or start > stop:  # A topic that was created anew has lower offsets.
            record = (await consumer.offsets_for_times({partition: self._since_ms}))[partition]
            start = record.offset if record else stop
        return max(start, first), stop

    async def _read_latest(
        self, partition: TopicPartition, start: int | None, stop: int | None
    ) -> tuple[dict[bytes, bytes], set[bytes]]:
        """Return the last value of each key in the range, and the erased keys of history."""
        records: dict[bytes, bytes] = {}
        erased_keys = set()
        async for batch in read_to_end(self._consumer, partition, start, stop):
            for record in batch:
                if record.key and record.value:
                    records[record.key] = record.value
                elif record.key:
                    records.pop(record.key, None)
                    # An import replaces records, which erases nobody.
                    if (
                        partition.topic == self._names.history
                        and IMPORT_HEADER not in record.headers
                    ):
                        erased_keys.add(record.key)
        return records, erased_keys
