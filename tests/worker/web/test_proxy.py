"""Forwarding to a session's owner, against stub servers that stop responding or misbehave."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest

from yoda_stream.worker.web.messages import Request
from yoda_stream.worker.web.proxy import OwnerProxy

OK_HEAD = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n"


@contextlib.asynccontextmanager
async def open_proxy(respond):
    """Yield a function that forwards a `GET` of a path to a server that calls `respond`."""
    writers = []

    async def serve_connection(reader, writer):
        writers.append(writer)
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                await respond((await reader.readuntil(b"\r\n\r\n")).split()[1], writer)

    owner = await asyncio.start_server(serve_connection, "127.0.0.1", 0)
    address = f"127.0.0.1:{owner.sockets[0].getsockname()[1]}"
    proxy = OwnerProxy(SimpleNamespace(get_remote_owner=lambda _: address))

    def forward_request(path, timeout_s=60):
        return proxy.forward_to_owner(Request(b"GET", path, {}, None), "s", timeout_s)

    yield forward_request, writers
    owner.close()
    for writer in writers:
        writer.close()
        await writer.wait_closed()
    assert await forward_request(b"/") is None


async def test_unresponsive_owner_gets_one_request_at_a_time():
    is_responsive = asyncio.Event()

    async def echo_path(path, writer):
        await is_responsive.wait()
        writer.write(OK_HEAD % len(path) + path)

    async with open_proxy(echo_path) as (forward_request, writers):

        async def send_requests(path, timeout_s=60):
            return await asyncio.gather(*(forward_request(path, timeout_s) for _ in range(3)))

        assert await send_requests(b"/late", timeout_s=0.05) == [None] * 3
        is_responsive.set()
        assert await send_requests(b"/a") == [b"/a", None, None]
        assert await send_requests(b"/b") == [b"/b"] * 3
        connection_count = len(writers)
        assert await send_requests(b"/c") == [b"/c"] * 3
        assert len(writers) == connection_count


@pytest.mark.parametrize(
    "data", [b"", b"not HTTP\r\n\r\n", OK_HEAD % 9 + b"{}", OK_HEAD.replace(b"200", b"503") % 0]
)
async def test_only_a_complete_200_response_is_passed_on(data):
    async def send_data(_, writer):
        writer.write(data)
        writer.close()

    async with open_proxy(send_data) as (forward_request, _):
        assert await forward_request(b"/") is None
