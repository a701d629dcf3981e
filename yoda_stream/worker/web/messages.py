"""HTTP requests, responses and errors, as handlers see them."""

import gzip
import io
import logging
import urllib.parse
import zlib
from collections.abc import Callable, Mapping
from compression import zstd

import msgspec
import orjson
from multidict import MultiDict

from yoda_stream.errors import InputError
from yoda_stream.limits import MAX_MESSAGE_BYTES

MAX_BODY_BYTES = MAX_MESSAGE_BYTES
"""The limit applies both before and after decompression."""
_ZLIB_METHOD_MASK = 0x0F

log = logging.getLogger(__name__)


def format_headers(headers: Mapping[str, str]) -> bytes:
    """Return `headers` as header lines. No name or value may come from a request."""
    return "".join(f"{name}: {value}\r\n" for name, value in headers.items()).encode()


# Lists are personal and change with each click, and no response may be sniffed as HTML.
JSON_HEADERS = format_headers(
    {
        "Content-Type": "application/json",
        "Cache-Control": "no-store",
        "X-Content-Type-Options": "nosniff",
    }
)


class Response(msgspec.Struct, frozen=True, gc=False):
    """`headers` is a result of `format_headers`."""

    status: int
    body: bytes
    headers: bytes


class Request:
    """A request for `target` with `method`. The names in `headers` are lowercase.

    `send_response` must be called once, with this request and its response.
    """

    __slots__ = (
        "body",
        "headers",
        "is_head",
        "is_http_1_0",
        "keeps_alive",
        "method",
        "path",
        "path_id",
        "query_string",
        "response_headers",
        "send_response",
        "target",
    )

    def __init__(
        self,
        method: bytes,
        target: bytes,
        headers: dict[bytes, bytes],
        send_response: Callable[[Request, Response], None],
    ) -> None:
        self.is_head = method == b"HEAD"
        self.method = b"GET" if self.is_head else method
        self.target = target
        self.path, _, self.query_string = target.partition(b"?")
        self.path_id = ""
        """The decoded path segment that matches the route's `{id}`."""
        self.headers = headers
        self.body = b""
        self.is_http_1_0 = False
        self.keeps_alive = False
        self.response_headers = b""
        """Header lines to send with the response, whatever its status."""
        self.send_response = send_response

    def derive_post(self, path: str, body: bytes) -> Request:
        """Return a request to forward, which posts `body` to `path` with the same credentials."""
        request = Request(b"POST", path.encode(), self.headers, self.send_response)
        request.body = body
        return request


class HttpError(Exception):
    """An error response with `status`, `headers`, and a JSON body of `code` and `message`.

    `message` must not quote the request. An underscore in a header name becomes a hyphen.
    """

    def __init__(self, status: int, code: str, message: str, **headers: str) -> None:
        super().__init__(message)
        body = orjson.dumps({"error": {"code": code, "message": message}})
        lines = format_headers({name.replace("_", "-"): value for name, value in headers.items()})
        self.response = Response(status, body, JSON_HEADERS + lines)


def build_json_response(content: object, status: int = 200) -> Response:
    """Return a response with `status` whose body is `content` as JSON; bytes are sent as is."""
    body = content if isinstance(content, bytes) else orjson.dumps(content)
    return Response(status, body, JSON_HEADERS)


def build_error_response(error: Exception) -> Response:
    """Return the response to a request that raised `error`; log it if it is unexpected."""
    if isinstance(error, HttpError):
        return error.response
    if isinstance(error, InputError):
        return HttpError(400, "invalid_request", str(error)).response
    log.error("a request failed", exc_info=error)
    return HttpError(500, "internal_error", "see the worker's log").response


def parse_query(query_string: bytes) -> MultiDict[str]:
    """Return the decoded parameters in `query_string`."""
    query = query_string.decode(errors="replace")
    return MultiDict(urllib.parse.parse_qsl(query, keep_blank_values=True))


def check_body_size(byte_count: int) -> None:
    """Raise `HttpError` if `byte_count` is over `MAX_BODY_BYTES`."""
    if byte_count > MAX_BODY_BYTES:
        raise HttpError(413, "too_large", f"the body is over {MAX_BODY_BYTES:,} bytes")


def decompress_body(body: bytes, content_encoding: bytes) -> bytes:
    """Return `body` decoded as `content_encoding` says; unchanged if that names no compression."""
    read_limit = MAX_BODY_BYTES + 1
    try:
        match content_encoding.lower():
            case b"gzip":
                body = gzip.GzipFile(fileobj=io.BytesIO(body)).read(read_limit)
            case b"zstd":
                body = zstd.ZstdFile(io.BytesIO(body)).read(read_limit)
            case b"deflate":
                body = _inflate_body(body, read_limit)
            case b"br":
                raise InputError("Content-Encoding must be gzip, deflate or zstd, not br")
    except OSError, EOFError, zlib.error, zstd.ZstdError:
        raise InputError("the body is not compressed as its Content-Encoding says") from None
    check_body_size(len(body))
    return body


def _inflate_body(body: bytes, read_limit: int) -> bytes:
    # Some clients omit the zlib header that the standard requires.
    has_header = body[:1] and body[0] & _ZLIB_METHOD_MASK == zlib.DEFLATED
    decompressor = zlib.decompressobj(zlib.MAX_WBITS if has_header else -zlib.MAX_WBITS)
    inflated = decompressor.decompress(body, read_limit)
    if len(inflated) < read_limit and not decompressor.eof:
        raise EOFError
    return inflated
