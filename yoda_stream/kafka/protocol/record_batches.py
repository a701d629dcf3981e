"""Kafka's record batches (format 2), read without a Python object for each record.

A *body* is the concatenated, uncompressed records of a batch.
"""

import itertools
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
import numpy as np
from crc32c import crc32c  # Ten times as fast as aiokafka's own.

from yoda_stream.errors import BrokerError
from yoda_stream.kafka.protocol.batch_header import CODEC_BITS, FORMAT, HEADER, LENGTH_END
from yoda_stream.kafka.protocol.decompression import BatchRejectedError, decompress_batch
from yoda_stream.kafka.protocol.partitioner import SPAN_SIZE, SPAN_START
from yoda_stream.kafka.protocol.raw_request import Buffer
from yoda_stream.kafka.protocol.varint import (
    MALFORMED,
    read_field,
    read_varint,
)
from yoda_stream.kernels.array_types import Int64Array, UInt8Array
from yoda_stream.kernels.direct_call import create_direct_call
from yoda_stream.kernels.jit import lean_kernel

Headers = list[tuple[str, bytes]]
Body = bytes | memoryview

# The rows of `RecordTable.table`. Each `*_START` is a position in `RecordTable.data`.
PARTITION = 0
OFFSET = 1
TIME_MS = 2
RECORD_START = 3
KEY_START = 4
KEY_SIZE = 5
VALUE_START = 6
VALUE_SIZE = 7
HEADERS_START = 8
SOURCE_POSITION = 9
"""`partition * POSITIONS_PER_PARTITION + offset`, which identifies and orders records."""
SOURCE_TIME_MS = 10
"""`TIME_MS`. For a forwarded click, the worker replaces both with those of the original record."""
_TABLE_ROW_COUNT = 11
POSITIONS_PER_PARTITION = 1 << 48

# The fields of each batch in the flat array that `_index_records` reads.
_BATCH_PARTITION, _BATCH_BASE_OFFSET, _BATCH_TIME_MS, _BATCH_COUNT, _BATCH_SIZE = range(5)
_BATCH_FIELD_COUNT = 5
_BATCH_FIELDS = struct.Struct(f"{_BATCH_FIELD_COUNT}q")

_CRC_STOP = 21
"""The CRC covers the batch from this position to its end."""
_TRANSACTIONAL_FLAG = 0x10
_CONTROL_FLAG = 0x20


class RecordBatch(msgspec.Struct, gc=False):
    """A batch, or a part of one."""

    partition: int
    base_offset: int
    time_ms: int
    """When the broker appended it; on a topic that keeps producers' times, the latest of those."""
    count: int
    body: Body
    position: int
    """An offset after all earlier records, and not after its first."""
    is_rejected: bool = False
    """It exceeds the limits of `decompress_batch`, so `body` is still compressed."""

    def split(self, max_count: int, from_offset: int = 0) -> Iterator[RecordBatch]:
        """Yield the records from `from_offset` on, in parts of up to `max_count` records."""
        table = RecordTable.from_batches([self]).table
        first = int(table[OFFSET].searchsorted(from_offset))
        offsets, starts = table[[OFFSET, RECORD_START], first::max_count].tolist()
        for index, (start, stop) in enumerate(itertools.pairwise([*starts, len(self.body)])):
            count = min(max_count, self.count - first - index * max_count)
            body = self.body[start:stop]
            yield RecordBatch(
                self.partition, self.base_offset, self.time_ms, count, body, offsets[index]
            )


def read_batches(
    partition: int, data: Buffer
) -> Iterator[tuple[RecordBatch, int, int | None, bool]]:
    """Parse the complete batches in `data`, which was fetched from `partition`.

    Yields each batch, the offset after it, its producer id if it is transactional, and whether it
    is a control batch.
    """
    view = memoryview(data)
    start = 0
    while start + HEADER.size <= len(data):
        base_offset, length, _, magic, crc, flags, last_delta, _, time_ms, producer, _, _, count = (
            HEADER.unpack_from(data, start)
        )
        if (stop := start + LENGTH_END + length) > len(data):
            return
        if magic != FORMAT or crc32c(view[start + _CRC_STOP : stop]) != crc:
            raise BrokerError(f"corrupt data at offset {base_offset}")
        body = view[start + HEADER.size : stop]
        batch = RecordBatch(partition, base_offset, time_ms, count, body, base_offset)
        if flags & CODEC_BITS and count:
            try:
                batch.body = memoryview(decompress_batch(flags & CODEC_BITS, body, count))
            except BatchRejectedError:
                batch.is_rejected = True
        producer_id = producer if flags & _TRANSACTIONAL_FLAG else None
        yield batch, base_offset + last_delta + 1, producer_id, bool(flags & _CONTROL_FLAG)
        start = stop


class RecordTable(NamedTuple):
    """Records as one buffer, `data`, and `table` (int64[11, n]), which has a column for each.

    A null key or value has size -1. `HEADERS_START` is 0 for a record without headers.
    """

    data: bytes
    table: Int64Array
    may_have_headers: bool = True

    @classmethod
    def from_batches(cls, batches: Sequence[RecordBatch]) -> RecordTable:
        """Index the records of `batches`. Raises `BrokerError` if one is malformed."""
        fields = []
        bodies = []
        record_count = 0
        for batch in batches:
            fields.append(
                _BATCH_FIELDS.pack(
                    batch.partition, batch.base_offset, batch.time_ms, batch.count, len(batch.body)
                )
            )
            bodies.append(batch.body)
            record_count += batch.count
        data = b"".join(bodies)
        table = np.empty((_TABLE_ROW_COUNT, record_count), np.int64)
        field_array = np.frombuffer(b"".join(fields), np.int64)
        header_count = _call_index_records(as_array(data), field_array, table)
        if header_count == MALFORMED:
            raise BrokerError(f"a malformed record near offset {batches[0].position}")
        return cls(data, table, header_count > 0)

    def get_pairs(self) -> list[tuple[bytes | None, bytes | None]]:
        """Return the key and value of each record."""
        keys = slice_spans(self.data, self.table[KEY_START], self.table[KEY_SIZE])
        values = slice_spans(self.data, self.table[VALUE_START], self.table[VALUE_SIZE])
        return list(zip(keys, values, strict=True))

    def find_headers(self, name: str) -> list[tuple[int, bytes | None]]:
        """Return the index and the header value of each record that has the header `name`."""
        spans = np.zeros((2, self.table.shape[1]), np.int64)
        _find_header(as_array(self.data), self.table[HEADERS_START], as_array(name.encode()), spans)
        (indices,) = spans[SPAN_START].nonzero()
        return list(zip(indices.tolist(), slice_spans(self.data, *spans[:, indices]), strict=True))


def as_array(data: bytes) -> UInt8Array:
    """Return a read-only view of `data`."""
    return np.frombuffer(data, np.uint8)


def slice_spans(data: bytes, starts: Int64Array, sizes: Int64Array) -> list[bytes | None]:
    """Return the slices of `data` at `starts` with `sizes`; a negative size gives None."""
    spans = zip(starts.tolist(), sizes.tolist(), strict=True)
    return [None if size < 0 else data[start : start + size] for start, size in spans]


@lean_kernel
def _index_records(data: UInt8Array, fields: Int64Array, table: Int64Array) -> int:
    """Fill `table` (int64[11, n]) from the bodies in `data`; count headers, or return `MALFORMED`.

    `fields` (int64[n_batches * _BATCH_FIELD_COUNT]) describes the batches.
    """
    record = 0
    header_count = 0
    batch_stop = 0
    for batch in range(0, len(fields), _BATCH_FIELD_COUNT):
        stop = batch_stop
        batch_stop += fields[batch + _BATCH_SIZE]
        for _ in range(fields[batch + _BATCH_COUNT]):
            table[PARTITION, record] = fields[batch + _BATCH_PARTITION]
            table[TIME_MS, record] = fields[batch + _BATCH_TIME_MS]
            table[RECORD_START, record] = stop
            position, _, stop = read_field(data, stop, batch_stop)
            _, position = read_varint(data, position + 1, stop)  # Skip attributes and timestamp.
            offset_delta, position = read_varint(data, position, stop)
            table[OFFSET, record] = fields[batch + _BATCH_BASE_OFFSET] + offset_delta
            first_position = table[PARTITION, record] * POSITIONS_PER_PARTITION
            table[SOURCE_POSITION, record] = first_position + table[OFFSET, record]
            table[SOURCE_TIME_MS, record] = table[TIME_MS, record]
            table[KEY_START, record], table[KEY_SIZE, record], position = read_field(
                data, position, stop
            )
            table[VALUE_START, record], table[VALUE_SIZE, record], headers_start = read_field(
                data, position, stop
            )
            n_headers, position = read_varint(data, headers_start, stop)
            table[HEADERS_START, record] = headers_start if n_headers else 0
            if not 0 <= n_headers <= stop - position:
                return MALFORMED
            for _ in range(2 * n_headers):  # A name and a value each.
                _, size, position = read_field(data, position, stop)
                if size == MALFORMED:
                    return MALFORMED
            header_count += n_headers
            record += 1
    return header_count


_call_index_records = create_direct_call(_index_records)


@lean_kernel
def _find_header(data: UInt8Array, starts: Int64Array, name: UInt8Array, spans: Int64Array) -> None:
    """Store in `spans` (int64[2, n]) where each record's value of header `name` lies in `data`.

    `starts` (int64[n]) is the `HEADERS_START` row.
    """
    for record in range(len(starts)):
        if not starts[record]:
            continue
        n_headers, position = read_varint(data, starts[record], len(data))
        for _ in range(n_headers):
            name_start, size, position = read_field(data, position, len(data))
            value_start, value_size, position = read_field(data, position, len(data))
            if size == len(name):
                while size and data[name_start + size - 1] == name[size - 1]:
                    size -= 1
                if not size:
                    spans[SPAN_START, record] = value_start
                    spans[SPAN_SIZE, record] = value_size
