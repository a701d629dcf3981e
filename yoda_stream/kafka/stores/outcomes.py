"""The `outcomes` topic, which keeps what an experiment counts beyond the retention of history.

A record holds outcomes of one session in one phase. Its key is `<phase key>/<digest of the value>`,
so a repeated write replaces it, and its tombstone holds no id.
"""

from collections.abc import AsyncIterator, Callable, Iterable

import xxhash
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition

from yoda_stream.experiments.outcomes import OutcomeRecord, decode_record
from yoda_stream.experiments.phases import Phase
from yoda_stream.kafka.admin.topics import TopicNames
from yoda_stream.kafka.client.bulk_read import read_to_end
from yoda_stream.kafka.client.bulk_write import write_all

_RECORDS_PER_CHUNK = 50_000


class OutcomeStore:
    """The `outcomes` topic among `names`, which must exist, read with `consumer`."""

    def __init__(self, consumer: AIOKafkaConsumer, names: TopicNames) -> None:
        self._consumer = consumer
        self._partition = TopicPartition(names.outcomes, 0)

    async def read_values(self, phase: Phase) -> AsyncIterator[list[bytes]]:
        """Yield the values of `phase` that have not been erased, in chunks."""
        prefix = _format_prefix(phase)
        stop = await self.fetch_end_offset()
        # Two passes, so that only the tombstones are held in memory.
        erased_offsets = {
            record.key: record.offset
            async for batch in read_to_end(self._consumer, self._partition, stop=stop)
            for record in batch
            if record.value is None and record.key.startswith(prefix)
        }
        values: list[bytes] = []
        async for batch in read_to_end(self._consumer, self._partition, stop=stop):
            values += (
                record.value
                for record in batch
                if record.key.startswith(prefix)
                and record.offset > erased_offsets.get(record.key, -1)
            )
            if len(values) >= _RECORDS_PER_CHUNK:
                yield values
                values = []
        yield values

    async def write_values(
        self, producer: AIOKafkaProducer, phase: Phase, values: Iterable[bytes]
    ) -> None:
        """Add `values` to `phase` with `producer`."""
        prefix = _format_prefix(phase)
        records = ((prefix + xxhash.xxh3_128_hexdigest(value).encode(), value) for value in values)
        await write_all(producer, self._partition, records)

    async def select_records(
        self,
        is_match: Callable[[OutcomeRecord], bool],
        phase: Phase | None = None,
        stop: int | None = None,
    ) -> dict[bytes, bytes]:
        """Return the current records for which `is_match` holds, by key.

        With `phase`, only its records are searched; with `stop`, only those before that offset.
        """
        prefix = _format_prefix(phase) if phase else b""
        selected: dict[bytes, bytes] = {}
        async for batch in read_to_end(self._consumer, self._partition, stop=stop):
            for record in batch:
                if record.value is None:
                    selected.pop(record.key, None)
                elif record.key.startswith(prefix) and is_match(decode_record(record.value)):
                    selected[record.key] = record.value
        return selected

    async def erase_keys(self, producer: AIOKafkaProducer, keys: Iterable[bytes]) -> None:
        """Erase the records of `keys` with `producer`."""
        await write_all(producer, self._partition, ((key, None) for key in keys))

    async def erase_phase(self, producer: AIOKafkaProducer, phase: Phase) -> None:
        """Erase all records of `phase` with `producer`."""
        prefix = _format_prefix(phase)
        async for batch in read_to_end(self._consumer, self._partition):
            keys = [item.key for item in batch if item.value and item.key.startswith(prefix)]
            await self.erase_keys(producer, keys)

    async def fetch_end_offset(self) -> int:
        """Return the offset after the last record."""
        self._consumer.assign([self._partition])
        return int((await self._consumer.end_offsets([self._partition]))[self._partition])


def _format_prefix(phase: Phase) -> bytes:
    return f"{phase.key}/".encode()
