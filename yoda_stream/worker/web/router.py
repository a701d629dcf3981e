"""Routing of HTTP requests to handlers, under access control."""

import asyncio
import re
import urllib.parse
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple

from yoda_stream.worker.web.access import AccessControl, Scope
from yoda_stream.worker.web.messages import (
    HttpError,
    Request,
    Response,
    build_error_response,
    format_headers,
)

type Handler = Callable[[Request], Response | Coroutine[Any, Any, Response | None] | None]
"""A function or coroutine function. A result of `None` means that it sends the response later."""

_ID_SEGMENT = "{id}"


class _Resource(NamedTuple):
    scope: Scope | None
    handlers: dict[bytes, Handler]
    """By method."""


class Router:
    """Finds the handler of a request, if `access` allows the request, and runs it."""

    def __init__(self, access: AccessControl) -> None:
        self.access = access
        self._resources: dict[bytes, _Resource] = {}
        self._patterns: dict[re.Pattern[bytes], _Resource] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def add_route(self, method: str, path: str, scope: Scope | None, handler: Handler) -> None:
        """Serve `method` on `path` with `handler`. All methods of a path have one `scope`.

        One segment of `path` may be `{id}`. `GET` includes `HEAD`.
        """
        resource = _Resource(scope, {})
        if _ID_SEGMENT in path:
            pattern = re.escape(path).replace(re.escape(_ID_SEGMENT), "([^/]+)")
            resource = self._patterns.setdefault(re.compile(pattern.encode()), resource)
        else:
            resource = self._resources.setdefault(path.encode(), resource)
        if resource.scope != scope:
            raise ValueError(f"scope of {path} must be {resource.scope!r}, not {scope!r}")
        resource.handlers[method.encode()] = handler

    def find_handler(self, request: Request) -> Handler:
        """Return the handler of `request`, whose body need not have arrived; or raise."""
        resource = self._resources.get(request.path) or self._match_pattern(request)
        if resource is None or resource.scope != "console":
            self.access.add_cors_headers(request)
        if resource is None:
            raise HttpError(404, "not_found", "no such path; see /v1/openapi.json")
        if (handler := resource.handlers.get(request.method)) is None:
            return _find_fallback_handler(request, b", ".join(resource.handlers).decode())
        if resource.scope:
            self.access.authorize_request(request, resource.scope)
        return handler

    def run_handler(self, handler: Handler, request: Request) -> None:
        """Respond to `request`, now or later, with the result or the error of `handler`."""
        try:
            result = handler(request)
        except Exception as error:
            result = build_error_response(error)
        if result is None:
            return
        if isinstance(result, Response):
            request.send_response(request, result)
            return
        task = asyncio.create_task(_await_response(result, request))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _match_pattern(self, request: Request) -> _Resource | None:
        for pattern, resource in self._patterns.items():
            if match := pattern.fullmatch(request.path):
                request.path_id = urllib.parse.unquote(match[1].decode(errors="replace"))
                return resource
        return None


async def _await_response(result: Coroutine[Any, Any, Response | None], request: Request) -> None:
    try:
        response = await result
    except Exception as error:
        response = build_error_response(error)
    if response is not None:
        request.send_response(request, response)


def _find_fallback_handler(request: Request, allowed_methods: str) -> Handler:
    if request.method != b"OPTIONS":
        raise HttpError(405, "wrong_method", f"use {allowed_methods}", Allow=allowed_methods)
    # A browser applies these only if `AccessControl` also allows its origin.
    cors_headers = {
        "Access-Control-Allow-Methods": allowed_methods,
        "Access-Control-Allow-Headers": "Authorization, Content-Type",
        "Access-Control-Max-Age": "3600",
    }
    return lambda _: Response(204, b"", format_headers(cors_headers))
