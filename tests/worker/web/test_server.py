"""A worker's HTTP server, over sockets: framing, ordering, limits and timeouts."""

import asyncio
import contextlib
import gzip
import socket
import zlib
from compression import zstd
from types import SimpleNamespace

import pytest
import uvloop
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.stream import make_click
from tests.worker.web.low_descriptor_limit import DESCRIPTOR_LIMIT
from yoda_stream.settings.web import WebSettings
from yoda_stream.worker.web import connection, server
from yoda_stream.worker.web.access import AccessControl
from yoda_stream.worker.web.messages import MAX_BODY_BYTES, Response
from yoda_stream.worker.web.router import Router

PARTIAL_HEADERS = b"GET /echo HTTP/1.1\r\nHost: localhost\r\nX-Partial: "
PARTIAL_BODY = b"POST /echo HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9999\r\n\r\n"
CHUNKED = "Transfer-Encoding: chunked"
EXPECT = "Expect: 100-continue"


def encode_request(line="GET /echo", *headers, body=None, version="1.1"):
    lines = [f"{line} HTTP/{version}", "Host: localhost", *headers]
    if body is not None:
        lines.append(f"Content-Length: {len(body)}")
    return "\r\n".join([*lines, "", ""]).encode() + (body or b"")


@contextlib.asynccontextmanager
async def open_server():
    """Serve `/echo` and `/items/{id}`; `/slow`, which awaits `gate`; and `/private`."""
    gate = asyncio.Event()
    has_started = asyncio.Event()

    def echo_body(request):
        return Response(200, request.body or b"empty", b"")

    async def wait_for_gate(_):
        has_started.set()
        await gate.wait()
        return Response(200, b"slow", b"")

    def echo_id(request):
        return Response(200, request.path_id.encode() + request.query_string, b"")

    router = Router(AccessControl(WebSettings(write_token="w" * 16)))
    router.add_route("GET", "/echo", "read", echo_body)
    router.add_route("POST", "/echo", "read", echo_body)
    router.add_route("POST", "/private", "write", echo_body)
    router.add_route("GET", "/slow", None, wait_for_gate)
    router.add_route("GET", "/items/{id}", None, echo_id)
    http_server = server.HttpServer(router, "127.0.0.1", 0)
    port = await http_server.start()
    writers = []

    async def connect(data=b""):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writers.append(writer)
        writer.write(data)
        return reader, writer

    try:
        async with asyncio.timeout(30):
            yield SimpleNamespace(
                connect=connect, gate=gate, has_started=has_started, stop=http_server.stop
            )
    finally:
        gate.set()
        for writer in writers:
            writer.transport.abort()
        await http_server.stop()


@pytest.fixture
async def site():
    async with open_server() as opened:
        yield opened


@pytest.fixture
def short_timeout(monkeypatch):
    monkeypatch.setattr(connection, "REQUEST_TIMEOUT_S", 0.5)
    monkeypatch.setattr(server, "_SWEEP_INTERVAL_S", 0.05)


async def read_response(reader, has_body=True):
    status_line, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
    headers = dict(line.split(": ", 1) for line in lines)
    body = await reader.readexactly(int(headers.get("Content-Length", 0)) if has_body else 0)
    return SimpleNamespace(status=int(status_line.split()[1]), headers=headers, body=body)


@pytest.mark.parametrize(
    ("data", "expected_body"),
    [
        (encode_request("GET /items/a%2F%C3%A9?x=1"), "a/éx=1".encode()),
        (encode_request("GET http://localhost/items/a?x=1"), b"ax=1"),
        (
            encode_request("GET /echo", "X-Empty:", "Connection: keep-alive", version="1.0"),
            b"empty",
        ),
        (
            encode_request("POST /echo", CHUNKED)
            + b"2\r\nab\r\n1;name=value\r\nc\r\n0\r\nContent-Encoding: gzip\r\n\r\n",
            b"abc",
        ),
        (encode_request("POST /echo", "Connection: Upgrade", "Upgrade: h2c", body=b"abc"), b"abc"),
        *(
            (encode_request("POST /echo", f"Content-Encoding: {name}", body=body), b"abc")
            for name, body in [
                ("gzip", gzip.compress(b"abc", mtime=0)),
                ("deflate", zlib.compress(b"abc")),
                ("deflate", zlib.compress(b"abc", wbits=-zlib.MAX_WBITS)),
                ("zstd", zstd.compress(b"abc")),
                ("identity", b"abc"),
            ]
        ),
    ],
    ids=lambda value: repr(value[:24]),
)
async def test_request_is_decoded_and_the_connection_is_reusable(site, data, expected_body):
    reader, writer = await site.connect()
    for _ in range(2):
        writer.write(data)
        assert (await read_response(reader)).body == expected_body


@pytest.mark.parametrize(
    ("data", "status", "is_closed"),
    [
        (b"\x16\x03\x01 not HTTP\r\n\r\n", 400, True),
        (b"GET /echo HTTP/1.1\r\n\r\n", 400, True),
        (encode_request("GET /echo", "Host: other"), 400, True),
        (encode_request("CONNECT localhost:1"), 400, True),
        (encode_request("POST /echo", CHUNKED, body=b"0\r\n\r\n"), 400, True),
        (encode_request("GET /echo", "X-Long: " + "x" * connection.MAX_HEAD_BYTES), 431, True),
        (encode_request("POST /echo", f"Content-Length: {MAX_BODY_BYTES + 1}", EXPECT), 413, True),
        (encode_request("POST /echo", CHUNKED) + b"FFFFF\r\n" + b"x" * 0xFFFFF, 413, True),
        (encode_request("POST /private", "Content-Length: 3", EXPECT), 401, True),
        (encode_request("POST /private", body=encode_request("GET /items/a")), 401, False),
        (encode_request("DELETE /echo"), 405, False),
        (encode_request("GET /items/a/b"), 404, False),
        (encode_request("POST /echo", "Content-Encoding: gzip", body=b"abc"), 400, False),
        (encode_request("POST /echo", "Content-Encoding: deflate", body=b"x"), 400, False),
        *(
            (encode_request("POST /echo", f"Content-Encoding: {name}", body=body), 413, False)
            for name, body in [
                ("gzip", gzip.compress(bytes(4 * MAX_BODY_BYTES), mtime=0)),
                ("deflate", zlib.compress(bytes(4 * MAX_BODY_BYTES))),
                ("zstd", zstd.compress(bytes(4 * MAX_BODY_BYTES))),
            ]
        ),
    ],
    ids=lambda value: repr(value)[:24],
)
async def test_bad_request_gets_a_json_error(site, data, status, is_closed):
    reader, writer = await site.connect(data)
    response = await read_response(reader)
    assert (response.status, response.headers["Content-Type"]) == (status, "application/json")
    assert (response.headers.get("Connection") == "close") == is_closed
    if is_closed:
        assert await reader.read() == b""
    else:
        writer.write(encode_request())
        assert (await read_response(reader)).body == b"empty"


async def test_head_has_the_length_of_get_and_no_body(site):
    reader, _ = await site.connect(encode_request("HEAD /echo") + encode_request("GET /items/a"))
    assert (await read_response(reader, has_body=False)).headers["Content-Length"] == "5"
    assert (await read_response(reader)).body == b"a"


async def test_continue_is_sent_after_earlier_responses(site):
    head = encode_request("POST /echo", EXPECT, "Content-Length: 3")
    reader, writer = await site.connect(encode_request("GET /slow") + head)
    await site.has_started.wait()
    site.gate.set()
    assert [(await read_response(reader)).status for _ in range(2)] == [200, 100]
    writer.write(b"abc")
    assert (await read_response(reader)).body == b"abc"


@pytest.mark.parametrize(
    "data", [encode_request(version="1.0"), encode_request("GET /echo", "Connection: close")]
)
async def test_nothing_is_served_after_a_request_to_close(site, data):
    reader, _ = await site.connect(data + encode_request())
    assert (await read_response(reader)).headers["Connection"] == "close"
    assert await reader.read() == b""


async def test_long_pipeline_is_answered_in_order_after_the_client_half_closes(site):
    names = [str(number).encode() * 2000 for number in range(1000)]
    requests = [encode_request("POST /echo", body=name) for name in names]
    reader, writer = await site.connect(encode_request("GET /slow") + b"".join(requests))
    writer.write_eof()
    await site.has_started.wait()
    site.gate.set()
    assert [(await read_response(reader)).body for _ in range(1001)] == [b"slow", *names]
    assert await reader.read() == b""


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.lists(st.binary(min_size=1, max_size=20), min_size=1, max_size=4), st.integers(1, 60))
def test_responses_do_not_depend_on_packet_boundaries(bodies, packet_bytes):
    headers = "Connection: Upgrade", "Upgrade: h2c"
    data = b"".join(
        encode_request("POST /echo", *headers[: 2 * (len(body) % 2)], body=body) for body in bodies
    )

    async def exchange_messages():
        async with open_server() as site:
            reader, writer = await site.connect()
            for start in range(0, len(data), packet_bytes):
                writer.write(data[start : start + packet_bytes])
                await asyncio.sleep(0)
            return [(await read_response(reader)).body for _ in bodies]

    assert uvloop.run(exchange_messages()) == bodies


async def test_stop_answers_the_request_in_progress_and_closes_idle_connections(site):
    idle_reader, _ = await site.connect(encode_request())
    await read_response(idle_reader)
    reader, _ = await site.connect(encode_request("GET /slow"))
    await site.has_started.wait()
    stop_task = asyncio.create_task(site.stop())
    assert await idle_reader.read() == b""
    site.gate.set()
    response = await read_response(reader)
    assert (response.body, response.headers["Connection"]) == (b"slow", "close")
    await stop_task


@pytest.mark.parametrize("is_reused", [False, True])
@pytest.mark.parametrize("prefix", [PARTIAL_HEADERS, PARTIAL_BODY], ids=["headers", "body"])
async def test_partial_request_times_out_while_bytes_keep_arriving(
    short_timeout, site, prefix, is_reused
):
    reader, writer = await site.connect(encode_request() if is_reused else b"")
    if is_reused:
        await read_response(reader)
    writer.write(prefix)
    while not (reader.at_eof() or writer.is_closing()):
        writer.write(b"x")
        await asyncio.sleep(0.05)


async def test_client_that_reads_no_response_times_out(short_timeout, site):
    _, writer = await site.connect()
    with pytest.raises(ConnectionError):
        while True:
            writer.write(encode_request("POST /echo", body=bytes(MAX_BODY_BYTES)))
            await writer.drain()


async def test_unused_connection_times_out_but_keepalive_connection_stays_open(short_timeout, site):
    reader, writer = await site.connect(encode_request())
    await read_response(reader)
    unused_reader, _ = await site.connect()
    assert await unused_reader.read() == b""
    writer.write(encode_request())
    assert (await read_response(reader)).status == 200


@pytest.mark.kafka
def test_worker_serves_with_more_partial_requests_than_file_descriptors(stream, workers):
    stream.publish_shop()
    worker = workers.start(program=("tests.worker.web.low_descriptor_limit",))
    with contextlib.ExitStack() as stack:
        for _ in range(2 * DESCRIPTOR_LIMIT):
            client = stack.enter_context(socket.create_connection(("127.0.0.1", worker.port)))
            client.sendall(PARTIAL_HEADERS)
        assert worker.get("/readyz")[0] == 200
        assert 0 < worker.get_metric("process_open_fds") < 0.75 * DESCRIPTOR_LIMIT
        stream.send_clicks([make_click("s", "item", 0)])
        assert stream.read_lists(1)
