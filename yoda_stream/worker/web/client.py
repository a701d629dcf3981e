"""A keep-alive HTTP client for requests between workers. httptools parses the responses."""

import asyncio
import collections
import contextlib
import urllib.parse
from typing import Any

import httptools

_MAX_CONNECTIONS = 100
"""In progress, and also idle for each address. Further requests wait."""
_IDLE_TIMEOUT_S = 15
"""Far below the server's, so that a connection is not reused while the server closes it."""
_MAX_RESPONSE_BYTES = 64 * 2**20


class HttpClient:
    """Sends requests over a pool of connections, one request to a connection at a time."""

    def __init__(self) -> None:
        self._idle_connections = collections.defaultdict[str, list[_ClientConnection]](list)
        self._semaphore = asyncio.Semaphore(_MAX_CONNECTIONS)

    async def send_request(
        self, address: str, method: bytes, target: bytes, headers: bytes, body: bytes
    ) -> tuple[int, bytes]:
        """Send `method`, `target`, the header lines `headers` and `body` to `address` (host:port).

        Return the status and the body of the response, or raise `OSError`. The caller sets the
        timeout.
        """
        message = b"%b %b HTTP/1.1\r\nHost: %b\r\n%bContent-Length: %d\r\n\r\n%b" % (
            method,
            target,
            address.encode(),
            headers,
            len(body),
            body,
        )
        async with self._semaphore:
            connection = self._take_idle_connection(address) or await _open_connection(address)
            try:
                response = await connection.send_message(message)
            except BaseException:
                connection.transport.abort()  # A late response must not answer the next request.
                raise
        connection.idle_since = asyncio.get_running_loop().time()
        self._idle_connections[address].append(connection)
        return response

    def _take_idle_connection(self, address: str) -> _ClientConnection | None:
        connections = self._idle_connections[address]
        oldest_time = asyncio.get_running_loop().time() - _IDLE_TIMEOUT_S
        while connections:
            connection = connections.pop()
            if connection.idle_since > oldest_time and not connection.transport.is_closing():
                return connection
            connection.transport.abort()
        return None


async def _open_connection(address: str) -> _ClientConnection:
    try:
        url = urllib.parse.urlsplit(f"//{address}")
        _, connection = await asyncio.get_running_loop().create_connection(
            _ClientConnection, url.hostname or "", url.port or 0
        )
    except ValueError as error:
        raise ConnectionError(f"address {address!r} is not host:port") from error
    return connection


class _ClientConnection(asyncio.Protocol):
    def __init__(self) -> None:
        self.idle_since = 0.0
        self._parser = httptools.HttpResponseParser(self)
        self._body = bytearray()
        self._response: asyncio.Future[tuple[int, bytes]] | None = None

    def send_message(self, message: bytes) -> asyncio.Future[tuple[int, bytes]]:
        """Write the request `message`, and return a future of the status and the body."""
        if self.transport.is_closing():
            raise ConnectionError("the server closed the connection")
        self._response = asyncio.get_running_loop().create_future()
        self.transport.write(message)
        return self._response

    def connection_made(self, transport: Any) -> None:
        self.transport: asyncio.Transport = transport

    def connection_lost(self, exc: Exception | None) -> None:
        if self._response and not self._response.done():
            self._response.set_exception(ConnectionError("the response is incomplete or invalid"))

    def data_received(self, data: bytes) -> None:
        with contextlib.suppress(httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._parser.feed_data(data)
            if len(self._body) <= _MAX_RESPONSE_BYTES:
                return
        self.transport.abort()

    def on_body(self, chunk: bytes) -> None:
        self._body += chunk

    def on_message_complete(self) -> None:
        is_expected = self._response is not None and not self._response.done()
        if self._response and is_expected:
            self._response.set_result((self._parser.get_status_code(), bytes(self._body)))
        self._body.clear()
        if not (is_expected and self._parser.should_keep_alive()):
            self.transport.abort()
