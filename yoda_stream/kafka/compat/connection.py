"""`BrokerConnection`: serves every client's requests on a socket that aiokafka has authenticated.

aiokafka's own connection runs a reader task, a stream and a timer for each request, which cost more
than scoring a click. It also ignores quotas.
"""

import asyncio
import collections
import io
import logging
import math
import struct
import time
from collections.abc import Callable
from typing import Any

from aiokafka import errors
from aiokafka.conn import AIOKafkaConnection, CloseReason, create_conn
from aiokafka.protocol.types import Schema

from yoda_stream.kafka.protocol.api_versions import Api, build_version_error
from yoda_stream.kafka.protocol.raw_request import INT32, RawRequest, encode_string

type ResultCallback = Callable[[Any], None]
"""Receives a response, or the exception that ended its request. It must not raise."""
type _CloseCallback = Callable[[BrokerConnection, CloseReason | None], None]

_REQUEST_HEADER = struct.Struct(">ihhi")
"""Size of the rest of the frame, API key, API version, correlation id. The client id follows."""
_RESPONSE_HEADER = struct.Struct(">ii")
"""Size of the rest of the frame, correlation id."""
_MAX_CORRELATION_ID = 2**31 - 1
_HEADER_TAGS = Schema(tagged_fields=())

log = logging.getLogger(__name__)


async def open_connection(
    host: str,
    port: int,
    *,
    max_idle_ms: int | None = None,
    on_close: _CloseCallback | None = None,
    **options: Any,
) -> BrokerConnection:
    """Replace aiokafka's `create_conn`, which connects to `host` and `port` with `options`.

    The connection closes after `max_idle_ms` without a request, and then calls `on_close`.
    """
    source = await create_conn(host, port, **options)
    if not source.connected() or source._writer.is_closing():
        source.close()
        raise errors.KafkaConnectionError(f"Connection at {host}:{port} closed")
    return BrokerConnection(source, (max_idle_ms or math.inf) / 1000, on_close)


class BrokerConnection(asyncio.Protocol):
    """Takes over the socket of `source`. See `open_connection` for `max_idle_s` and `on_close`.

    Nothing is written until the last response's `throttle_time_ms` has elapsed (KIP-219), and that
    time does not count towards a request's timeout.
    """

    def __init__(
        self, source: AIOKafkaConnection, max_idle_s: float, on_close: _CloseCallback | None
    ) -> None:
        self.host: str = source.host
        self.port: int = source.port
        self.renewal_time: float = source.renewal_time
        """The monotonic time after which the SASL session needs a new connection."""
        self.is_open = True
        self._loop = asyncio.get_running_loop()
        self._writer = source._writer  # Its finalizer would close the transport.
        self._transport: asyncio.Transport = source._writer.transport
        self._broker_versions = source._versions
        self._chosen_versions: dict[Api, int] = {}
        self._client_id = encode_string(source._client_id)
        self._header_bytes = _REQUEST_HEADER.size - INT32.size + len(self._client_id)
        self._timeout_s: float = source._request_timeout
        self._max_idle_s = max_idle_s
        self._on_close = on_close
        self._closed: asyncio.Future[None] = self._loop.create_future()
        self._closes_when_idle = False
        self._correlation_id = 0
        self._pending = collections.deque[tuple[int, RawRequest, int, float, ResultCallback]]()
        """Correlation id, request, version, send time and callback."""
        self._last_send_time = time.monotonic()
        self._throttle_end_time = 0.0
        self._held_frames: list[bytes] = []
        self._chunks: list[bytes] = []
        self._missing_bytes = 0
        self._timer = self._loop.call_later(self._timeout_s, self._check_deadlines)
        source._read_task.cancel()
        source._reader = None
        self._transport.set_protocol(self)

    def submit_request(self, request: RawRequest, on_result: ResultCallback) -> None:
        """Send `request` on this open connection. `on_result` is called later, exactly once."""
        api = request.api
        if (version := self._chosen_versions.get(api)) is None:
            version = self._choose_version(api)
        body = request.encode(version)
        correlation_id = self._correlation_id = self._correlation_id % _MAX_CORRELATION_ID + 1
        size = self._header_bytes + len(body)
        frame = (
            _REQUEST_HEADER.pack(size, api.key, version, correlation_id) + self._client_id + body
        )
        now = self._last_send_time = time.monotonic()
        self._pending.append((correlation_id, request, version, now, on_result))
        if self._held_frames or now < self._throttle_end_time:
            self._hold_frame(frame)
        elif not self._transport.is_closing():  # Otherwise `connection_lost` is about to be called.
            self._transport.write(frame)

    def send(self, request: Any) -> asyncio.Future[Any]:
        """Send `request`, a `RawRequest` or one of aiokafka's, and return its future response."""
        if not self.is_open:
            raise errors.KafkaConnectionError(f"No connection to broker at {self.host}:{self.port}")
        if not hasattr(request, "api"):
            request = _LibraryRequest(request.prepare(self._broker_versions))
        response = self._loop.create_future()

        def resolve_response(result: Any) -> None:
            if response.cancelled():
                return
            if isinstance(result, Exception):
                response.set_exception(result)
            else:
                response.set_result(result)

        self.submit_request(request, resolve_response)
        return response

    def connected(self) -> bool:
        """Return `is_open`. Called by aiokafka."""
        return self.is_open

    def close(self, reason: CloseReason | None = None) -> asyncio.Future[None]:
        """Fail the pending requests for `reason`; the result completes once the socket closes."""
        if self.is_open:
            self.is_open = False
            self._timer.cancel()
            self._transport.close()
            if self._on_close:
                self._on_close(self, reason)
            for *_, on_result in self._pending:
                error = errors.KafkaConnectionError(f"Connection at {self.host}:{self.port} closed")
                if reason == CloseReason.CONNECTION_TIMEOUT:
                    error = errors.RequestTimedOutError()
                self._loop.call_soon(on_result, error)
            self._pending.clear()
        return self._closed

    def close_when_idle(self) -> None:
        """Close once the pending requests have completed."""
        self._closes_when_idle = True
        if not self._pending:
            self.close(CloseReason.SHUTDOWN)

    def connection_lost(self, _error: Exception | None) -> None:
        self.close(CloseReason.CONNECTION_BROKEN)
        if not self._closed.done():
            self._closed.set_result(None)

    def data_received(self, data: bytes) -> None:
        if self._chunks:
            self._chunks.append(data)
            self._missing_bytes -= len(data)
            if self._missing_bytes > 0:
                return
            data = b"".join(self._chunks)
            self._chunks.clear()
        start = 0
        while start < len(data):
            stop = body_start = start + _RESPONSE_HEADER.size
            if stop <= len(data):
                size, correlation_id = _RESPONSE_HEADER.unpack_from(data, start)
                stop = start + INT32.size + size
            if stop > len(data):
                self._chunks.append(data[start:])
                self._missing_bytes = stop - len(data)
                return
            if not self._pending or self._pending[0][0] != correlation_id:
                self.close(CloseReason.OUT_OF_SYNC)
                return
            self._complete_request(data[body_start:stop])
            start = stop

    def _complete_request(self, body: bytes) -> None:
        _, request, version, _, on_result = self._pending[0]
        try:
            response = request.decode(body, version)
        except Exception:
            log.exception("cannot decode a response", extra={"request": request.api.name})
            self.close(CloseReason.CONNECTION_BROKEN)
            return
        self._pending.popleft()
        if (throttle_time_ms := getattr(response, "throttle_time_ms", 0)) > 0:
            self._throttle_end_time = time.monotonic() + throttle_time_ms / 1000
        if self._closes_when_idle:
            self.close_when_idle()
        on_result(response)

    def _choose_version(self, api: Api) -> int:
        if (version := api.find_version(self._broker_versions)) is None:
            raise build_version_error(self._broker_versions, [api], "a Kafka broker")
        self._chosen_versions[api] = version
        return version

    def _hold_frame(self, frame: bytes) -> None:
        if not self._held_frames:
            self._loop.call_soon(self._write_held_frames)
        self._held_frames.append(frame)

    def _write_held_frames(self) -> None:
        if (delay_s := self._throttle_end_time - time.monotonic()) > 0:
            self._loop.call_later(delay_s, self._write_held_frames)
        elif not self._transport.is_closing():
            self._transport.write(b"".join(self._held_frames))
            self._held_frames.clear()

    def _check_deadlines(self) -> None:
        """Close if the oldest request has timed out, or the connection has been idle too long."""
        now = time.monotonic()
        delay_s = self._timeout_s
        if self._pending:
            *_, send_time, _ = self._pending[0]
            delay_s += max(send_time, self._throttle_end_time) - now
        if delay_s <= 0:
            self.close(CloseReason.CONNECTION_TIMEOUT)
        elif not self._pending and now - self._last_send_time > self._max_idle_s:
            self.close(CloseReason.IDLE_DROP)
        else:
            self._timer = self._loop.call_later(delay_s, self._check_deadlines)


class _LibraryRequest:
    """A `RawRequest` for `struct`, one version of one of aiokafka's requests."""

    def __init__(self, struct: Any) -> None:
        version = struct.API_VERSION
        self.api = Api(type(struct).__name__, struct.API_KEY, version, version)
        self._struct = struct
        self._has_header_tags = struct.SCHEMA.has_tagged_fields

    def encode(self, version: int) -> bytes:
        header_tags = _HEADER_TAGS.encode(()) if self._has_header_tags else b""
        return b"".join([header_tags, self._struct.encode()])

    def decode(self, body: bytes, version: int) -> Any:
        stream = io.BytesIO(body)
        if self._has_header_tags:
            _HEADER_TAGS.decode(stream)
        return self._struct.RESPONSE_TYPE.decode(stream)
