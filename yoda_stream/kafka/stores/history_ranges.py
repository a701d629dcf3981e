"""Reads one range of offsets of a session topic. These functions are tasks, for any process."""

import asyncio
from collections.abc import AsyncIterator
from typing import NamedTuple

import numpy as np
import polars as pl

from yoda_stream.engine.sessions.record_columns import (
    SessionColumns,
    decode_columns,
    gather_values,
    outline_records,
)
from yoda_stream.kafka.admin.topics import TopicNames
from yoda_stream.kafka.client.bulk_scan import open_scanner
from yoda_stream.kafka.client.types import TopicPartition
from yoda_stream.kafka.protocol.record_batches import (
    KEY_SIZE,
    KEY_START,
    OFFSET,
    TIME_MS,
    VALUE_SIZE,
    VALUE_START,
    RecordTable,
    as_array,
)
from yoda_stream.kernels.array_types import Int64Array, RecordArray
from yoda_stream.kernels.packed import PackedBytes
from yoda_stream.settings import Settings

TimeRanges = tuple[tuple[int, int], ...]
"""Half-open intervals, in epoch milliseconds."""
SCANNED_RECORD = np.dtype(
    [
        ("offset", "<i8"),
        ("key_hash", "<i8"),
        ("time_ms", "<i8"),  # of its last event, but no later than Kafka's timestamp
        ("event_count", "u1"),  # 0 for a tombstone, and for a record in an excluded range
    ]
)


class OffsetRange(NamedTuple):
    """The offsets of `partition` from `start` up to `stop`."""

    partition: TopicPartition
    start: int
    stop: int


class OffsetSelection(NamedTuple):
    """Records of `partition`, by their `offsets`: at least one, ascending."""

    partition: TopicPartition
    offsets: Int64Array


def scan_range(settings: Settings, excluded: TimeRanges, offsets: OffsetRange) -> RecordArray:
    """Return a `SCANNED_RECORD` of each record at `offsets` in the Kafka of `settings`.

    Records that lie within one of `excluded` count no events.
    """

    async def scan_tables() -> list[RecordArray]:
        return [_scan_table(table, excluded) async for table in _read_tables(settings, offsets)]

    return np.concatenate([np.empty(0, SCANNED_RECORD), *asyncio.run(scan_tables())])


def read_selection(settings: Settings, selection: OffsetSelection) -> SessionColumns:
    """Decode those records of `selection` that the Kafka of `settings` still has."""
    partition, offsets = selection
    is_history = partition.topic == TopicNames.from_settings(settings).history
    values = bytearray()
    sizes = [np.zeros(1, np.int64)]
    has_origin = [np.empty(0, bool)]

    async def gather_records() -> None:
        offset_range = OffsetRange(partition, offsets.item(0), offsets.item(-1) + 1)
        async for records in _read_tables(settings, offset_range):
            is_selected = (
                offsets[offsets.searchsorted(records.table[OFFSET])] == records.table[OFFSET]
            )
            selected = RecordTable(records.data, records.table.compress(is_selected, axis=1))
            value_spans = selected.table[[VALUE_START, VALUE_SIZE]]
            values.extend(gather_values(as_array(records.data), value_spans).data)
            sizes.append(selected.table[VALUE_SIZE].copy())
            has_origin.append(_outline_table(selected)["has_origin"].copy())

    asyncio.run(gather_records())
    packed = PackedBytes(np.frombuffer(values, np.uint8), np.cumsum(np.concatenate(sizes)))
    return decode_columns(packed, pl.Series(is_history & ~np.concatenate(has_origin)))


async def _read_tables(settings: Settings, offsets: OffsetRange) -> AsyncIterator[RecordTable]:
    async with open_scanner(settings, [offsets.partition.topic]) as scanner:
        async for records in scanner.read_tables(*offsets):
            yield records


def _outline_table(records: RecordTable) -> RecordArray:
    key_spans = records.table[[KEY_START, KEY_SIZE]]
    value_spans = records.table[[VALUE_START, VALUE_SIZE]]
    return outline_records(as_array(records.data), key_spans, value_spans)


def _scan_table(records: RecordTable, excluded: TimeRanges) -> RecordArray:
    outlines = _outline_table(records)
    scanned = np.empty(len(outlines), SCANNED_RECORD)
    scanned["offset"] = records.table[OFFSET]
    scanned["key_hash"] = outlines["key_hash"]
    scanned["time_ms"] = np.minimum(outlines["last_ts"], records.table[TIME_MS])
    scanned["event_count"] = outlines["event_count"]
    for start_ms, end_ms in excluded:
        scanned["event_count"] *= (outlines["first_ts"] < start_ms) | (
            outlines["last_ts"] >= end_ms
        )
    return scanned
