"""Writes Kafka's record batches (format 2), which `record_batches` reads.

The offset deltas of each body that this module returns count from 0, as a batch requires.
"""

import collections
import itertools
import struct
from collections.abc import Iterable

import numpy as np
from aiokafka.record.default_records import DefaultRecordBatchBuilder
from crc32c import crc32c

from yoda_stream.common.clock import get_epoch_ms
from yoda_stream.kafka.protocol.batch_header import FORMAT, HEADER, LENGTH_END
from yoda_stream.kafka.protocol.partitioner import SPAN_SIZE, SPAN_START
from yoda_stream.kafka.protocol.record_batches import (
    Body,
    Headers,
    RecordTable,
    as_array,
    read_batches,
)
from yoda_stream.kafka.protocol.varint import measure_varint, read_field, read_varint, write_varint
from yoda_stream.kernels.array_types import Int64Array, UInt8Array
from yoda_stream.kernels.direct_call import create_direct_call
from yoda_stream.kernels.intrinsics import copy_bytes
from yoda_stream.kernels.jit import inline, lean_kernel

# The columns of a run: consecutive messages for one partition, and the bytes of their records.
_RUN_PARTITION, _RUN_FIRST_MESSAGE, _RUN_STOP_MESSAGE, _RUN_BODY_START, _RUN_BODY_STOP = range(5)
_RUN_COLUMN_COUNT = 5

_HEADER_PREFIX = struct.Struct(">8xiibI")
"""The start of `HEADER`: a zero base offset, the length, leader epoch, format and CRC."""
_HEADER_SUFFIX = struct.Struct(">hiqqqhii")
"""The rest of `HEADER`. The CRC covers it and the body."""
_NO_COMPRESSION = 0
_NO_LEADER_EPOCH = -1
_NO_PRODUCER = (-1, -1, -1)
_UNLIMITED_BATCH_BYTES = 2**31 - 1
_MAX_RECORD_OVERHEAD_BYTES = 24
_MAX_VARINT_BYTES = 5
_RECORD_PREFIX_BYTES = 2
"""The attributes and the timestamp delta of a record that we encoded: both are a zero byte."""
_FIXED_RECORD_BYTES = _RECORD_PREFIX_BYTES + 1
"""The prefix and a zero header count."""


def encode_batch(
    keys: Iterable[bytes | None],
    values: Iterable[bytes | None],
    headers: Iterable[Headers] | None = None,
    producer: tuple[int, int, int] = _NO_PRODUCER,
) -> bytearray:
    """Encode one batch from `keys`, `values` and `headers`.

    A `producer` (id, epoch and first sequence number) makes the batch transactional.
    """
    builder = DefaultRecordBatchBuilder(
        FORMAT, _NO_COMPRESSION, producer != _NO_PRODUCER, *producer, _UNLIMITED_BATCH_BYTES
    )
    times_ms = itertools.repeat(get_epoch_ms())
    headers = headers or itertools.repeat([])
    # `map` and `deque` run this loop without executing Python bytecode.
    collections.deque(map(builder.append, itertools.count(), times_ms, keys, values, headers), 0)
    batch: bytearray = builder.build()
    return batch


def get_batch_body(batch: bytearray) -> memoryview:
    """Return the records of the encoded `batch`, without its header."""
    return memoryview(batch)[HEADER.size :]


def frame_records(
    keys: UInt8Array,
    key_spans: Int64Array,
    partitions: Int64Array,
    rows: Int64Array,
    text: UInt8Array,
    ends: Int64Array,
) -> list[tuple[int, int, int, memoryview]]:
    """Encode messages as records, grouped into runs of consecutive messages for one partition.

    Args:
        keys: The buffer of keys.
        key_spans: int64[2, n_rows], the start and size of each row's key in `keys`.
        partitions: int64[n_rows], the target partition of each row.
        rows: int64[n_messages], the row of each message.
        text: The concatenated messages.
        ends: int64[n_messages], the end of each message in `text`.

    Returns:
        The partition, the start and stop of the messages, and the body of each run.
    """
    n_bytes = ends.item(-1) + len(rows) * _MAX_RECORD_OVERHEAD_BYTES + len(keys)
    output = np.empty(n_bytes, np.uint8)
    runs = np.empty((len(rows), _RUN_COLUMN_COUNT), np.int64)
    n_runs = _call_write_records(keys, key_spans, partitions, rows, text, ends, output, runs)
    body = output.data
    return [
        (partition, first_message, stop_message, body[start:stop])
        for partition, first_message, stop_message, start, stop in runs[:n_runs].tolist()
    ]


def renumber_records(bodies: list[Body], count: int) -> memoryview:
    """Return one body of the `count` records in `bodies`, which this module encoded."""
    data = as_array(b"".join(bodies))
    output = np.empty(len(data) + _MAX_VARINT_BYTES * count, np.uint8)
    return output.data[: _renumber_records(data, output)]


def build_batch(body: Body, count: int, producer: tuple[int, int, int] = _NO_PRODUCER) -> bytes:
    """Return the batch of the `count` records in `body`, which this module encoded.

    A `producer` (id, epoch and first sequence number) makes the batch idempotent.
    """
    now_ms = get_epoch_ms()
    covered = (
        _HEADER_SUFFIX.pack(_NO_COMPRESSION, count - 1, now_ms, now_ms, *producer, count) + body
    )
    length = _HEADER_PREFIX.size + len(covered) - LENGTH_END
    return _HEADER_PREFIX.pack(length, _NO_LEADER_EPOCH, FORMAT, crc32c(covered)) + covered


def warm_up() -> None:
    """Compile the kernels of this module and of `record_batches`, or load them from the cache."""
    zero = np.zeros(1, np.int64)
    text = np.zeros(1, np.uint8)
    ((*_, body),) = frame_records(as_array(b""), np.zeros((2, 1), np.int64), zero, zero, text, zero)
    ((batch, *_),) = read_batches(0, build_batch(renumber_records([body], 1), 1))
    RecordTable.from_batches([batch]).find_headers("")


@lean_kernel
def _write_records(
    keys: UInt8Array,
    key_spans: Int64Array,
    partitions: Int64Array,
    rows: Int64Array,
    text: UInt8Array,
    ends: Int64Array,
    output: UInt8Array,
    runs: Int64Array,
) -> int:
    """Fill `output` and `runs` (int64[n_messages, 5]) for `frame_records`; return the run count."""
    position = 0
    start = 0
    n_runs = 0
    for index in range(len(rows)):
        row = rows[index]
        size = ends[index] - start
        if not n_runs or runs[n_runs - 1, _RUN_PARTITION] != partitions[row]:
            runs[n_runs, _RUN_PARTITION] = partitions[row]
            runs[n_runs, _RUN_FIRST_MESSAGE] = index
            runs[n_runs, _RUN_BODY_START] = position
            n_runs += 1
        key_size = key_spans[SPAN_SIZE, row]
        field_bytes = measure_varint(key_size) + key_size + measure_varint(size) + size
        offset_delta = index - runs[n_runs - 1, _RUN_FIRST_MESSAGE]
        record_size = _FIXED_RECORD_BYTES + measure_varint(offset_delta) + field_bytes
        position = write_varint(output, position, record_size)
        position = _write_record_prefix(output, position, offset_delta)
        position = write_varint(output, position, key_size)
        copy_bytes(output, position, keys, key_spans[SPAN_START, row], key_size)
        position = write_varint(output, position + key_size, size)
        copy_bytes(output, position, text, start, size)
        output[position + size] = 0  # The header count.
        position += size + 1
        start = ends[index]
        runs[n_runs - 1, _RUN_STOP_MESSAGE] = index + 1
        runs[n_runs - 1, _RUN_BODY_STOP] = position
    return n_runs


_call_write_records = create_direct_call(_write_records)


@lean_kernel
def _renumber_records(data: UInt8Array, output: UInt8Array) -> int:
    """Copy the records in `data` to `output`, with offset deltas from 0 up.

    Returns the position after the last record.
    """
    position = 0
    stop = 0
    offset_delta = 0
    while stop < len(data):
        start, _, stop = read_field(data, stop, len(data))
        _, start = read_varint(data, start + _RECORD_PREFIX_BYTES, stop)
        size = stop - start
        record_size = _RECORD_PREFIX_BYTES + measure_varint(offset_delta) + size
        position = write_varint(output, position, record_size)
        position = _write_record_prefix(output, position, offset_delta)
        copy_bytes(output, position, data, start, size)
        position += size
        offset_delta += 1
    return position


@inline
def _write_record_prefix(output: UInt8Array, position: int, offset_delta: int) -> int:
    """Write zero attributes, a zero timestamp delta and `offset_delta`; return the end position."""
    output[position] = 0
    output[position + 1] = 0
    return write_varint(output, position + _RECORD_PREFIX_BYTES, offset_delta)
