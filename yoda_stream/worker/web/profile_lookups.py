"""Profile lookups between workers over HTTP, for requests that name a visitor or a user."""

import asyncio

import numpy as np

from yoda_stream.common.clock import get_epoch_ms
from yoda_stream.engine.profiles.lookups import (
    INVALID_LOOKUP,
    has_user,
    is_valid_reply,
    partition_lookups,
)
from yoda_stream.engine.requests import RecommendRequest
from yoda_stream.errors import InputError
from yoda_stream.worker.context import WorkerContext
from yoda_stream.worker.web.access import AccessControl
from yoda_stream.worker.web.messages import HttpError, Request, Response, format_headers
from yoda_stream.worker.web.proxy import HOP_HEADER, OwnerProxy

LOOKUP_PATH = "/v1/internal/profile"
_REPLY_HEADERS = format_headers(
    {"Content-Type": "application/octet-stream", "Cache-Control": "no-store"}
)


class RemoteProfiles:
    """Makes lookups through `proxy`, and answers them under `access`, for `context`'s worker."""

    def __init__(self, context: WorkerContext, proxy: OwnerProxy, access: AccessControl) -> None:
        self._context = context
        self._proxy = proxy
        self._access = access

    async def fetch_replies(
        self, request: Request, query: RecommendRequest
    ) -> tuple[list[bytes], bool]:
        """Return other workers' replies for `query`, from `request`, and whether all answered."""
        if not (lookups := self._context.engine.list_remote_lookups(query)):
            return [], True
        replies = await asyncio.gather(*(self._fetch_reply(request, *pair) for pair in lookups))
        return list(filter(None, replies)), None not in replies

    def answer_lookup(self, request: Request) -> Response:
        """Return the reply to the lookup in the body of `request`; it is empty without entries."""
        lookup = request.body
        tracker = self._context.engine.profiles
        (partition,) = partition_lookups([lookup], tracker.store.partition_count)
        if partition == INVALID_LOOKUP or HOP_HEADER not in request.headers:
            raise InputError("only a worker may call this path, with a profile lookup")
        if has_user(lookup):
            self._access.authorize_user_id(request)
        if not tracker.is_loaded[partition]:
            raise HttpError(503, "loading", "this worker does not hold the profile")
        (reply,) = tracker.store.answer_lookups([lookup], np.array([get_epoch_ms()]))
        return Response(200, reply, _REPLY_HEADERS)

    async def _fetch_reply(self, request: Request, partition: int, lookup: bytes) -> bytes | None:
        if (owner := self._context.router.get_partition_owner(partition)) is None:
            return None
        timeout_s = self._context.settings.web.proxy_timeout_s
        lookup_request = request.derive_post(LOOKUP_PATH, lookup)
        reply = await self._proxy.call_owner(lookup_request, owner, timeout_s)
        return None if reply and not is_valid_reply(reply) else reply
