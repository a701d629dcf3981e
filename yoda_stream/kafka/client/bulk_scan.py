"""Scanning whole partitions outside a worker, without a Python object for each record."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Collection, Iterable, Sequence

import msgspec
import numpy as np
import polars as pl
from aiokafka import AIOKafkaConsumer, TopicPartition

from yoda_stream.errors import BrokerError
from yoda_stream.kafka.client.bulk_read import STALL_TIMEOUT_S
from yoda_stream.kafka.client.cluster import Cluster, format_partition
from yoda_stream.kafka.client.factory import connect_client, translate_errors
from yoda_stream.kafka.client.partition_reader import read_partition
from yoda_stream.kafka.protocol.record_batches import OFFSET, RECORD_START, RecordTable, as_array
from yoda_stream.settings import Settings

_SEARCH_BYTES = 4 << 20
"""The automaton of the patterns is built once for this much data."""
_ASCII_MASK = 0x7F


class PartitionScanner:
    """Reads committed records through `cluster`."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    async def read_tables(
        self, partition: TopicPartition, start: int, stop: int
    ) -> AsyncIterator[RecordTable]:
        """Yield the records of `partition` from offset `start` up to `stop`."""
        position = start
        async with contextlib.aclosing(  # type: ignore[type-var]
            read_partition(self._cluster, partition, stop, start)
        ) as tables:
            while True:
                try:
                    records = await asyncio.wait_for(anext(tables), STALL_TIMEOUT_S)
                except StopAsyncIteration:
                    return
                except TimeoutError as error:
                    message = f"{format_partition(partition)}: reading stalled at offset {position}"
                    raise BrokerError(message) from error
                position = records.table.item(OFFSET, -1) + 1
                if position > stop:
                    is_in_range = records.table[OFFSET] < stop
                    records = RecordTable(records.data, records.table.compress(is_in_range, axis=1))
                if records.table.size:
                    yield records

    async def search_records(
        self, partition: TopicPartition, start: int, stop: int, patterns: Collection[bytes]
    ) -> AsyncIterator[RecordTable]:
        """Like `read_tables` of `partition`, `start` and `stop`, but see `select_matches`."""
        tables: list[RecordTable] = []
        byte_count = 0
        async for records in self.read_tables(partition, start, stop):
            tables.append(records)
            byte_count += len(records.data)
            if byte_count >= _SEARCH_BYTES:
                for matches in select_matches(tables, patterns):
                    yield matches
                tables = []
                byte_count = 0
        for matches in select_matches(tables, patterns):
            yield matches


@contextlib.asynccontextmanager
async def open_scanner(
    settings: Settings, topics: Collection[str]
) -> AsyncIterator[PartitionScanner]:
    """Yield a scanner of the existing `topics` of `settings`; Kafka errors become `BrokerError`."""
    with translate_errors(settings):
        client = await connect_client(settings)
        try:
            cluster = Cluster(client, dict.fromkeys(topics, 0))
            await cluster.refresh_metadata()
            yield PartitionScanner(cluster)
        finally:
            await client.close()


async def fetch_offset_range(
    consumer: AIOKafkaConsumer, partition: TopicPartition, since_ms: int = 0
) -> tuple[int, int]:
    """Return the offsets that enclose the committed records of `partition` from `since_ms` on."""
    consumer.assign([partition])
    first = (await consumer.offsets_for_times({partition: since_ms}))[partition]
    stop = (await consumer.end_offsets([partition]))[partition]
    consumer.unsubscribe()  # Otherwise it would fetch these records too.
    return (min(first.offset, stop) if first else stop), stop


def encode_patterns(ids: Iterable[str], as_text: bool = False) -> set[bytes]:
    """Return `ids` as JSON strings, which records hold; with `as_text`, also as plain UTF-8."""
    ids = list(ids)
    return {*map(msgspec.json.encode, ids), *map(str.encode, ids if as_text else ())}


def select_matches(tables: Sequence[RecordTable], patterns: Collection[bytes]) -> list[RecordTable]:
    """Return the records of `tables` whose bytes contain one of `patterns`, and a few others.

    Polars' Aho-Corasick search takes text, so the top bit of every byte is cleared on both sides.
    """
    if not patterns:
        return []
    texts = pl.Series([_clear_top_bits(records.data) for records in tables], dtype=pl.String)
    needles = [_clear_top_bits(pattern) for pattern in patterns]
    positions = texts.str.find_many(needles, overlapping=True)
    selected = []
    for records, starts in zip(tables, positions, strict=True):
        if len(starts):
            indexes = records.table[RECORD_START].searchsorted(starts.to_numpy(), "right") - 1
            selected.append(RecordTable(records.data, records.table.take(np.unique(indexes), 1)))
    return selected


def _clear_top_bits(data: bytes) -> str:
    return (as_array(data) & _ASCII_MASK).tobytes().decode("ascii")
