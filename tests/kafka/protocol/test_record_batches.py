"""Our reading and writing of record batches, against aiokafka's."""

import contextlib

import numpy as np
import pytest
from aiokafka.record.default_records import DefaultRecordBatchBuilder
from aiokafka.record.memory_records import MemoryRecords
from hypothesis import example, given
from hypothesis import strategies as st

from yoda_stream.errors import BrokerError
from yoda_stream.kafka.protocol import batch_encoding as encoding
from yoda_stream.kafka.protocol import record_batches as kafka
from yoda_stream.kafka.protocol.record_batches import RecordBatch, RecordTable, read_batches

sized = st.sampled_from([0, 63, 64, 8191, 8192]).map(bytes) | st.binary()
headers = st.lists(st.tuples(st.sampled_from(["a", "ab", "b"]), st.none() | st.binary()))
records = st.lists(st.tuples(st.none() | sized, st.none() | sized, headers), min_size=1)


def read_with_aiokafka(batch):
    read = MemoryRecords(bytes(batch)).next_batch()
    assert read.validate_crc()
    actual = [(r.offset, r.key, r.value, r.headers) for r in read]
    assert [offset for offset, *_ in actual] == list(range(read.next_offset))
    return [record[1:] for record in actual]


@given(records, st.integers(0, 4), st.integers(1, 5), st.integers(0, 9))
def test_batch_with_offset_gaps_splits_into_its_records(written, codec, max_count, from_offset):
    builder = DefaultRecordBatchBuilder(2, codec, False, -1, -1, -1, 2**30)
    for index, record in enumerate(written):
        builder.append(2 * index, 1000 * index, *record)
    data = bytes(builder.build())
    ((batch, stop, producer, is_marker),) = read_batches(3, data + data[:-1])
    assert (stop, producer, is_marker) == (2 * len(written) - 1, None, False)

    parts = list(batch.split(max_count, from_offset))
    first = (from_offset + 1) // 2
    actual = RecordTable.from_batches(parts)
    expected = written[first:]
    assert actual.get_pairs() == [record[:2] for record in expected]
    assert actual.table[kafka.OFFSET].tolist() == list(range(2 * first, stop, 2))
    assert [part.position for part in parts] == list(range(2 * first, stop, 2 * max_count))
    assert actual.table[kafka.SOURCE_POSITION].tolist() == [
        3 << 48 | offset for offset in range(2 * first, stop, 2)
    ]
    assert actual.may_have_headers == any(record[2] for record in expected)
    named = [dict(record[2]) for record in expected]
    assert actual.find_headers("a") == [
        (index, entries["a"]) for index, entries in enumerate(named) if "a" in entries
    ]


@given(st.lists(records, min_size=1, max_size=3), st.integers(1, 40))
def test_bodies_are_combined_into_one_batch(record_groups, copies):
    bodies = [
        encoding.get_batch_body(encoding.encode_batch(*zip(*entries, strict=True)))
        for entries in record_groups
    ]
    written = [record for entries in record_groups for record in entries] * copies
    body = encoding.renumber_records(bodies * copies, len(written))
    assert read_with_aiokafka(encoding.build_batch(body, len(written))) == written


@given(st.lists(st.tuples(st.integers(0, 1), sized, sized), min_size=1))
@example([(0, b"key", b"value")] * 200)
def test_messages_are_framed_by_partition(messages):
    partitions, keys, values = zip(*messages, strict=True)
    sizes = np.array(list(map(len, keys)))
    ends = np.cumsum(list(map(len, values)))
    spans = np.array([sizes.cumsum() - sizes, sizes])
    text = np.array(list(b"".join(values)), "u1")
    rows = np.arange(len(messages))
    runs = encoding.frame_records(
        kafka.as_array(b"".join(keys)), spans, np.array(partitions), rows, text, ends
    )
    assert messages == [
        (partition, key, value)
        for partition, start, stop, body in runs
        for key, value, _ in read_with_aiokafka(encoding.build_batch(body, stop - start))
    ]


@given(st.binary(max_size=2), st.integers(0, 40), st.integers(0, 2))
def test_a_damaged_body_is_refused_or_read_within_its_bounds(inserted, index, removed):
    body = bytes(
        encoding.get_batch_body(
            encoding.encode_batch([b"k"] * 3, [b"value"] * 3, [[("a", b"b")]] * 3)
        )
    )
    body = body[:index] + inserted + body[index + removed :]
    with contextlib.suppress(BrokerError):
        table = RecordTable.from_batches([RecordBatch(0, 0, 0, 3, body, 0)]).table
        for row in (kafka.KEY_START, kafka.VALUE_START):
            assert (table[row + 1] >= -1).all()
            assert (table[row] + table[row + 1] <= len(body)).all()


def test_a_wrong_checksum_is_refused():
    with pytest.raises(BrokerError, match="corrupt data at offset 0"):
        list(
            read_batches(
                0, bytes(encoding.encode_batch([b"k"], [b"value"]).replace(b"val", b"VAL"))
            )
        )
