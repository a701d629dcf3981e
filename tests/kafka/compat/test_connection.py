"""`BrokerConnection`, against a scripted server on loopback."""

import asyncio
import contextlib
import struct

import pytest
from aiokafka import errors
from aiokafka.conn import CloseReason
from aiokafka.protocol.admin import ApiVersionResponse_v0, ListPartitionReassignmentsRequest
from aiokafka.protocol.group import HeartbeatRequest

from yoda_stream.errors import BrokerError
from yoda_stream.kafka.compat.connection import open_connection
from yoda_stream.kafka.compat.sasl_patches import patch_sasl
from yoda_stream.kafka.protocol.requests import FetchLimits, RawFetchRequest

VERSIONS = {1: (0, 4), 12: (0, 0), 46: (0, 0)}
HEARTBEAT = HeartbeatRequest("group", 1, "member")

patch_sasl()


async def read_frame(reader):
    return await reader.readexactly(int.from_bytes(await reader.readexactly(4)))


def build_response(request_frame, body):
    return struct.pack(">i", len(body) + 4) + request_frame[4:8] + body


@contextlib.asynccontextmanager
async def connect(**options):
    """Yield a connection, the server's reader and writer, and a queue of its close reasons."""
    accepted = asyncio.Queue()
    close_reasons = asyncio.Queue()

    async def send_versions(reader, writer):
        response = ApiVersionResponse_v0(0, [(key, *pair) for key, pair in VERSIONS.items()])
        writer.write(build_response(await read_frame(reader), response.encode()))
        accepted.put_nowait((reader, writer))

    async with (
        asyncio.timeout(60),
        await asyncio.start_server(send_versions, "127.0.0.1") as server,
    ):
        connection = await open_connection(
            *server.sockets[0].getsockname(),
            on_close=lambda _, reason: close_reasons.put_nowait(reason),
            **options,
        )
        reader, writer = await accepted.get()
        with contextlib.closing(writer):
            yield connection, reader, writer, close_reasons
            await connection.close()


@pytest.mark.parametrize("request_", [HEARTBEAT, ListPartitionReassignmentsRequest(1, [])])
async def test_frames_match_aiokafka(request_):
    prepared = request_.prepare(VERSIONS)
    async with connect(client_id="é") as (connection, reader, _, _):
        connection.send(request_).cancel()
        expected = prepared.build_request_header(1, "é").encode() + prepared.encode()
        assert await read_frame(reader) == expected


@pytest.mark.parametrize("chunk_bytes", [1, 3, 9, 11, 30])
async def test_responses_are_reassembled_from_any_chunks(chunk_bytes):
    async with connect() as (connection, reader, _, _):
        responses = [connection.send(HEARTBEAT) for _ in range(3)]
        data = b""
        for code in range(3):
            data += build_response(await read_frame(reader), code.to_bytes(2))
        for start in range(0, len(data), chunk_bytes):
            connection.data_received(data[start : start + chunk_bytes])
        assert [response.result().error_code for response in responses] == [0, 1, 2]


@pytest.mark.parametrize(
    ("respond", "expected_reason"),
    [
        (lambda writer, _: writer.close(), CloseReason.CONNECTION_BROKEN),
        (
            lambda writer, frame: writer.write(build_response(frame, b"")),
            CloseReason.CONNECTION_BROKEN,
        ),
        (
            lambda writer, _: writer.write(build_response(bytes(8), bytes(2))),
            CloseReason.OUT_OF_SYNC,
        ),
    ],
    ids=["closed", "truncated", "wrong correlation id"],
)
async def test_a_broken_connection_fails_every_pending_request(respond, expected_reason):
    async with connect() as (connection, reader, writer, close_reasons):
        responses = [connection.send(HEARTBEAT) for _ in range(2)]
        respond(writer, await read_frame(reader))
        for response in responses:
            with pytest.raises(errors.KafkaConnectionError):
                await response
        assert await close_reasons.get() == expected_reason


async def test_an_unanswered_request_times_out_and_an_idle_connection_closes():
    options = {"request_timeout_ms": 1000, "max_idle_ms": 1}
    async with connect(**options) as (connection, *_, close_reasons):
        response = connection.send(HEARTBEAT)
        async with connect(**options) as (*_, idle_reasons):
            assert await idle_reasons.get() == CloseReason.IDLE_DROP
        with pytest.raises(errors.RequestTimedOutError):
            await response
        assert await close_reasons.get() == CloseReason.CONNECTION_TIMEOUT


async def test_close_when_idle_waits_for_the_response():
    async with connect() as (connection, reader, writer, _):
        response = connection.send(HEARTBEAT)
        connection.close_when_idle()
        writer.write(build_response(await read_frame(reader), bytes(2)))
        assert (await response).error_code == 0
        assert not connection.is_open


async def test_a_request_without_a_common_version_names_both_ranges():
    async with connect() as (connection, *_):
        with pytest.raises(BrokerError, match=r"Fetch v5 to v11 \(it has v0 to v4\)"):
            connection.send(RawFetchRequest("t", {}, FetchLimits(0, 1, 1, 1)))
