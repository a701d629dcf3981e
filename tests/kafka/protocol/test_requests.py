"""Our encoding of the frequent requests, against aiokafka's."""

import pytest
from aiokafka import TopicPartition, errors
from aiokafka.protocol import transaction
from aiokafka.protocol.fetch import FetchRequest
from aiokafka.protocol.produce import ProduceRequest, ProduceResponse_v7
from hypothesis import given
from hypothesis import strategies as st

from yoda_stream.kafka.protocol.api_versions import FETCH
from yoda_stream.kafka.protocol.requests import (
    FetchLimits,
    FetchResponse,
    RawFetchRequest,
    RawProduceRequest,
)
from yoda_stream.kafka.protocol.transaction_requests import TransactionRequestBuilder

VERSIONS = {0: (3, 7), 1: (4, 11)} | dict.fromkeys([24, 25, 26, 28], (0, 0))
FETCH_VERSIONS = range(FETCH.min_version, FETCH.max_version + 1)
SKIPPED = errors.OperationNotAttempted.errno
names = st.text(min_size=1, max_size=8)
small = st.integers(0, 2**31 - 1)
large = st.integers(0, 2**63 - 1)
codes = st.integers(-1, 130)


@pytest.mark.parametrize("version", FETCH_VERSIONS)
@given(names, st.dictionaries(small, large), st.builds(FetchLimits, small, small, small, small))
def test_fetch_request_matches_aiokafka(version, topic, offsets, limits):
    requested = [(*pair, limits.partition_bytes) for pair in offsets.items()]
    expected = FetchRequest(
        limits.wait_ms, limits.min_bytes, limits.max_bytes, 1, [(topic, requested)]
    ).prepare({FETCH.key: (0, version)})
    assert RawFetchRequest(topic, offsets, limits).encode(version) == expected.encode()


aborted = st.none() | st.lists(st.tuples(large, large))
responses = st.tuples(small, codes, large, large, large, aborted, st.none() | st.binary())


@pytest.mark.parametrize("version", FETCH_VERSIONS)
@given(codes, st.lists(st.tuples(names, st.lists(responses)), max_size=1))
def test_fetch_response_matches_aiokafka(version, code, topics):
    versions = {FETCH.key: (0, version)}
    expected = [
        (number, error, last_stable_offset, transactions or (), data or b"")
        for _, results in topics
        for number, error, _, last_stable_offset, _, transactions, data in results
    ]
    read_replica = [3] if version >= 11 else []
    topics = [
        (name, [(*fields, *read_replica, data) for *fields, data in results])
        for name, results in topics
    ]
    code_and_session = [code, 77] if version >= 7 else []
    response_type = FetchRequest(0, 1, 1, 1, []).prepare(versions).RESPONSE_TYPE
    encoded = response_type(250, *code_and_session, topics).encode()
    assert RawFetchRequest("t", {}, FetchLimits(0, 1, 1, 1)).decode(
        encoded, version
    ) == FetchResponse(
        250 if version >= 8 else 0,
        code if version >= 7 else 0,
        expected,
        77 if version >= 7 else 0,
    )


@given(
    st.none() | names, st.dictionaries(names, st.lists(st.tuples(small, st.binary()), min_size=1))
)
def test_produce_request_matches_aiokafka(transactional_id, topics):
    batches = [(TopicPartition(t, n), batch) for t, pairs in topics.items() for n, batch in pairs]
    expected = ProduceRequest(transactional_id, -1, 15_000, list(topics.items())).prepare(VERSIONS)
    assert RawProduceRequest(batches, transactional_id).encode(7) == expected.encode()


@given(st.lists(st.tuples(names, st.lists(st.tuples(small, codes, large, large, large)))))
def test_produce_response_matches_aiokafka(topics):
    expected = {
        (topic, result[0]): result[1] for topic, responses in topics for result in responses
    }
    response = ProduceResponse_v7(topics, 250)
    decoded = RawProduceRequest([]).decode(response.encode(), 7)
    assert (decoded, decoded.throttle_time_ms) == (expected, 250)


@given(names, large, names, st.lists(st.builds(TopicPartition, names, small), min_size=1), large)
def test_transaction_requests_match_aiokafka(name, producer_id, group, partitions, offset):
    builder = TransactionRequestBuilder(name, producer_id, 3)
    topics = [(topic, [number]) for topic, number in partitions]
    offsets = [(partitions[0].topic, [(partitions[0].partition, offset, "é")])]
    actual = [
        builder.build_add_partitions(partitions),
        builder.build_add_offsets(group),
        builder.build_offset_commit(group, partitions[0], offset, "é"),
        builder.build_commit(),
    ]
    expected = [
        transaction.AddPartitionsToTxnRequest(name, producer_id, 3, topics),
        transaction.AddOffsetsToTxnRequest(name, producer_id, 3, group),
        transaction.TxnOffsetCommitRequest(name, group, producer_id, 3, offsets),
        transaction.EndTxnRequest(name, producer_id, 3, True),
    ]
    assert [(request.api.key, request.encode(0)) for request in actual] == [
        (request.API_KEY, request.prepare(VERSIONS).encode()) for request in expected
    ]


@pytest.mark.parametrize(
    ("error_codes", "expected"),
    [([0, 0], 0), ([0, SKIPPED], SKIPPED), ([SKIPPED, 29], 29), ([29, SKIPPED], 29)],
)
def test_transaction_response_reports_the_cause_of_a_failure(error_codes, expected):
    builder = TransactionRequestBuilder("id", 1, 0)
    topics = [("topic", [(0, 0), (1, code)]) for code in error_codes]
    body = transaction.AddPartitionsToTxnResponse_v0(250, topics).encode()
    assert builder.build_add_partitions([]).decode(body, 0) == (250, expected)
    body = transaction.EndTxnResponse_v0(250, expected).encode()
    assert builder.build_commit().decode(body, 0) == (250, expected)
