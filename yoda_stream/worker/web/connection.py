"""One HTTP/1.1 connection. httptools parses its requests, which are served one at a time."""

import asyncio
import collections
import contextlib
import email.utils
import time
from http import HTTPStatus
from typing import Any

import httptools

from yoda_stream.errors import InputError
from yoda_stream.worker.web.messages import (
    HttpError,
    Request,
    Response,
    build_error_response,
    check_body_size,
    decompress_body,
)
from yoda_stream.worker.web.router import Handler, Router

REQUEST_TIMEOUT_S = 20
"""From a request's first byte, or a new connection, to the end of the response."""
MAX_HEAD_BYTES = 64 * 1024
"""The limit on a request line with its headers, and on the framing between two chunks."""
_KEEPALIVE_TIMEOUT_S = 620
"""Above the idle timeouts of common load balancers, so that they close first."""
_PARSE_STEP_BYTES = 8 * 1024
"""The parser cannot be paused, so this bounds the pipelined requests that are queued."""
_STATUS_LINES = {
    status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus
}
_CONTINUE_RESPONSE = _STATUS_LINES[HTTPStatus.CONTINUE] + b"\r\n"
_NO_CONTENT = HTTPStatus.NO_CONTENT.value


class ConnectionTable:
    """The open connections of a server, of which there are at most `max_count`.

    At the limit the least recently used connection is closed, so a probe is never refused.
    """

    def __init__(self, max_count: int) -> None:
        self.connections = collections.OrderedDict[Connection, None]()
        """Least recently used first."""
        self._max_count = max_count
        self.refresh_date()

    def refresh_date(self) -> None:
        """Set `date_header`, which every response has, to the current time."""
        self.date_header = f"Date: {email.utils.formatdate(usegmt=True)}\r\n".encode()

    def add_connection(self, connection: Connection) -> None:
        """Track `connection`; at the limit, abort the least recently used."""
        if len(self.connections) >= self._max_count:
            next(iter(self.connections)).abort()
        self.connections[connection] = None


class Connection(asyncio.Protocol):
    """Passes requests to `router`, and writes their responses in order. It is a row of `table`.

    The server aborts it after `deadline`, a time of `time.monotonic`.
    """

    def __init__(self, router: Router, table: ConnectionTable) -> None:
        self.deadline = time.monotonic() + REQUEST_TIMEOUT_S
        self._router = router
        self._table = table
        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)
        """`None` once no further request will be read."""
        self._unparsed = b""
        self._head_bytes = 0
        self._target = b""
        self._headers: dict[bytes, bytes] = {}
        self._incoming: tuple[Handler, Request] | None = None
        """The request whose body is arriving, unless it was refused."""
        self._body = bytearray()
        self._queue = collections.deque[tuple[Handler, Request]]()
        """The requests that await their response."""
        self._is_idle = False
        self._is_in_message = False
        self._is_serving = False
        self._is_read_paused = False
        self._is_write_paused = False
        self._has_eof = False
        self._owes_continue = False

    def abort(self) -> None:
        """Close at once. `close` would keep the descriptor until the client had read everything."""
        self._transport.abort()
        self.connection_lost(None)

    def close_after_responses(self) -> None:
        """Read no further request, and close once those that have arrived are answered."""
        self._has_eof = True
        self._stop_parsing()
        self._process_input()

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.Transport = transport
        self._table.add_connection(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._table.connections.pop(self, None)
        self._stop_parsing()
        self._queue.clear()

    def data_received(self, data: bytes) -> None:
        if self._parser is None:
            return
        if self._is_idle:
            self._is_idle = False
            self.deadline = time.monotonic() + REQUEST_TIMEOUT_S
            self._table.connections.move_to_end(self)
        self._unparsed += data
        self._process_input()

    def eof_received(self) -> bool:
        self.close_after_responses()  # Reading is paused while anything is left to parse.
        return True

    def pause_writing(self) -> None:
        self._is_write_paused = True

    def resume_writing(self) -> None:
        self._is_write_paused = False
        asyncio.get_running_loop().call_soon(self._process_input)

    # The parser's callbacks. An exception from one of them ends the connection with an error.

    def on_message_begin(self) -> None:
        self._is_in_message = True
        self._target = b""
        self._headers = {}

    def on_url(self, target: bytes) -> None:
        self._target += target

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        value = value.rstrip(b" \t")
        headers = self._headers
        headers[name] = b"%b, %b" % (headers[name], value) if name in headers else value

    def on_headers_complete(self) -> None:
        parser = self._parser
        assert parser is not None
        self._head_bytes = 0
        if parser.should_upgrade():
            return  # See `_ignore_upgrade`.
        headers = self._headers
        self._headers = {}  # Trailers are collected here, and discarded.
        target = self._target if self._target[:1] == b"/" else _strip_authority(self._target)
        request = Request(parser.get_method(), target, headers, self._send_response)
        request.keeps_alive = parser.should_keep_alive()
        if parser.get_http_version() != "1.1":
            headers.pop(b"expect", None)
            headers.setdefault(b"host", b"localhost")
            request.is_http_1_0 = True
        if b"," in headers.get(b"host", b","):
            raise InputError("a request must have one Host header")
        expects_continue = b"expect" in headers and headers[b"expect"].lower() == b"100-continue"
        try:
            self._incoming = self._router.find_handler(request), request
        except HttpError as error:
            # The body is discarded; but a client that expects a 100 may never send it.
            request.keeps_alive &= not expects_continue
            self._queue_error(request, error)
            return
        self._owes_continue = expects_continue
        if b"content-length" in headers:
            check_body_size(int(headers[b"content-length"]))

    def on_body(self, chunk: bytes) -> None:
        self._head_bytes = 0
        if self._incoming:
            self._body += chunk
            check_body_size(len(self._body))

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        self._is_in_message = False
        self._owes_continue = False
        if incoming := self._incoming:
            request = incoming[1]
            if self._body:
                request.body = bytes(self._body)
                self._body.clear()
            if b"content-encoding" in request.headers:
                incoming = _add_decompression(incoming[0]), request
            self._incoming = None
            self._queue.append(incoming)

    def _process_input(self) -> None:
        """Parse up to the next request and start serving it, or else wait for one, or close."""
        queue = self._queue
        while self._unparsed and not queue:
            self._parse_step()
        if (is_backlogged := bool(self._unparsed) or len(queue) > 1) != self._is_read_paused:
            self._is_read_paused = is_backlogged
            if is_backlogged:
                self._transport.pause_reading()
            elif not self._transport.is_closing():
                self._transport.resume_reading()
        if self._is_serving or self._is_write_paused or self._transport.is_closing():
            return
        if queue:
            self._is_serving = True
            self._router.run_handler(*queue[0])
        elif self._has_eof:
            self._transport.close()
        elif self._parser is None:
            # Closing with unread data would reset the connection, which may lose the response.
            self._transport.write_eof()
        elif self._owes_continue:
            self._owes_continue = False
            self._transport.write(_CONTINUE_RESPONSE)
        elif not self._is_in_message:
            self._start_idling()

    def _start_idling(self) -> None:
        self._is_idle = True
        self.deadline = time.monotonic() + _KEEPALIVE_TIMEOUT_S

    def _parse_step(self) -> None:
        assert self._parser is not None
        data = self._unparsed[:_PARSE_STEP_BYTES]
        self._unparsed = self._unparsed[_PARSE_STEP_BYTES:]
        self._head_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._ignore_upgrade(self._parser, data[upgrade.args[0] :])
        except httptools.HttpParserCallbackError as error:
            cause = error.__context__
            self._fail_request(cause if isinstance(cause, Exception) else error)
        except httptools.HttpParserError as error:
            self._fail_request(InputError(f"the request is not valid HTTP: {error}"))
        else:
            if self._head_bytes >= MAX_HEAD_BYTES:
                message = f"the request line and headers are over {MAX_HEAD_BYTES:,} bytes"
                self._fail_request(HttpError(431, "too_large", message))

    def _ignore_upgrade(self, parser: httptools.HttpRequestParser, remainder: bytes) -> None:
        """Parse the request again without its `Upgrade` header, and then `remainder`.

        The parser skips the body of such a request, and Java's client offers `h2c` by default.
        """
        if self._headers.pop(b"upgrade", None) is None:
            self._fail_request(InputError("the method CONNECT is not supported"))
            return
        version = parser.get_http_version().encode()
        lines = [b"%b %b HTTP/%b" % (parser.get_method(), self._target, version)]
        lines += [b"%b: %b" % header for header in self._headers.items()]
        self._unparsed = b"\r\n".join([*lines, b"", remainder]) + self._unparsed
        self._parser = httptools.HttpRequestParser(self)

    def _fail_request(self, error: Exception) -> None:
        """Respond with `error` after the queued requests, and then close."""
        if self._incoming:
            request = self._incoming[1]
            request.keeps_alive = False
        else:
            request = Request(b"GET", b"/", {}, self._send_response)
        self._stop_parsing()
        self._queue_error(request, error)

    def _queue_error(self, request: Request, error: Exception) -> None:
        response = build_error_response(error)
        self._queue.append((lambda _: response, request))

    def _stop_parsing(self) -> None:
        self._parser = None
        self._unparsed = b""
        self._incoming = None
        self._body.clear()

    def _send_response(self, request: Request, response: Response) -> None:
        if self._transport.is_closing():
            return
        status = response.status
        body = response.body
        headers = response.headers
        self._queue.popleft()
        self._is_serving = False
        if not request.keeps_alive:
            self._stop_parsing()
            self._queue.clear()
        if self._parser is None and not self._queue:
            headers += b"Connection: close\r\n"
        elif request.is_http_1_0:
            headers += b"Connection: keep-alive\r\n"
        self._transport.write(
            b"%b%b%b%b%b\r\n%b"
            % (
                _STATUS_LINES[status],
                headers,
                request.response_headers,
                self._table.date_header,
                b"" if status == _NO_CONTENT else b"Content-Length: %d\r\n" % len(body),
                b"" if request.is_head else body,
            )
        )
        has_more_input = self._queue or self._unparsed or self._is_in_message
        if has_more_input or self._is_write_paused or self._parser is None:
            self.deadline = time.monotonic() + REQUEST_TIMEOUT_S
            # Not a direct call, so that a pipeline cannot starve the event loop.
            asyncio.get_running_loop().call_soon(self._process_input)
        else:
            self._start_idling()


def _add_decompression(handler: Handler) -> Handler:
    def handle_request(request: Request) -> Any:
        request.body = decompress_body(request.body, request.headers[b"content-encoding"])
        return handler(request)

    return handle_request


def _strip_authority(target: bytes) -> bytes:
    """Return the path and query of the absolute URL `target`; any other form is unchanged."""
    with contextlib.suppress(httptools.HttpParserInvalidURLError):
        url = httptools.parse_url(target)
        return (url.path or b"/") + (b"?" + url.query if url.query else b"")
    return target
