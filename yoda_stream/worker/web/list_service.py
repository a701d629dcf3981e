"""Serving of list requests: in batches by the local engine, or else by the session's owner."""

import asyncio
import copy
import functools

from yoda_stream.common.clock import get_epoch_ms
from yoda_stream.engine.requests import RecommendRequest
from yoda_stream.worker.context import WorkerContext
from yoda_stream.worker.web.messages import (
    JSON_HEADERS,
    HttpError,
    Request,
    Response,
    build_error_response,
    build_json_response,
)
from yoda_stream.worker.web.profile_lookups import RemoteProfiles
from yoda_stream.worker.web.proxy import OwnerProxy
from yoda_stream.worker.web.router import Router

_MAX_BATCH_SIZE = 64
"""The requests served in one iteration of the event loop, during which no click is processed."""
_BODY_ENDINGS = {False: b',"degraded":false}', True: b',"degraded":true}'}


class ListService:
    """Answers the list requests of `router` for the worker in `context`.

    The requests that arrive in one iteration of the event loop share a call to the engine.
    """

    def __init__(self, router: Router, context: WorkerContext) -> None:
        self._router = router
        self._context = context
        self._proxy = OwnerProxy(context.router)
        self.profiles = RemoteProfiles(context, self._proxy, router.access)
        self._pending: list[tuple[Request, RecommendRequest]] = []

    def submit_request(self, request: Request, query: RecommendRequest) -> None:
        """Respond to `request` with the list for `query`, in a later iteration of the loop."""
        if query.user_id is not None:
            self._router.access.authorize_user_id(request)
        if not self._pending:
            asyncio.get_running_loop().call_soon(self._serve_pending)
        self._pending.append((request, query))

    def _serve_pending(self) -> None:
        batch = self._pending[:_MAX_BATCH_SIZE]
        del self._pending[:_MAX_BATCH_SIZE]
        if self._pending:
            asyncio.get_running_loop().call_soon(self._serve_pending)
        context = self._context
        is_degraded = context.health.is_degraded
        owned_count = 0 if is_degraded else len(context.partitions.list_owned())
        owns_all = owned_count == context.partition_count
        batch = [
            (request, query)
            for request, query in batch
            if (owns_all and not query.get_person()) or not self._delegate_request(request, query)
        ]
        if batch:
            responses = self._build_responses([query for _, query in batch], is_degraded)
            for (request, _), response in zip(batch, responses, strict=True):
                request.send_response(request, response)

    def _delegate_request(self, request: Request, query: RecommendRequest) -> bool:
        """Start a task for `request` if `query` needs another worker; return whether it does."""
        try:
            needs_peer = not self._is_local(query) or self._needs_remote_profile(query)
        except Exception as error:
            request.send_response(request, build_error_response(error))
            return True
        if needs_peer:
            self._router.run_handler(functools.partial(self._serve_with_peers, query), request)
        return needs_peer

    def _is_local(self, query: RecommendRequest) -> bool:
        return query.session_id is None or self._context.router.is_local(query.session_id)

    def _needs_remote_profile(self, query: RecommendRequest) -> bool:
        return bool(self._context.engine.list_remote_lookups(query))

    async def _serve_with_peers(self, query: RecommendRequest, request: Request) -> Response:
        context = self._context
        is_local = self._is_local(query)
        if query.session_id and not is_local:
            timeout_s = context.settings.web.proxy_timeout_s
            if body := await self._proxy.forward_to_owner(request, query.session_id, timeout_s):
                return build_json_response(body)
        replies, is_complete = await self.profiles.fetch_replies(request, query)
        is_degraded = not (is_local and is_complete) or context.health.is_degraded
        (response,) = self._build_responses(
            [copy.replace(query, remote_replies=replies)], is_degraded
        )
        return response

    def _build_responses(
        self, queries: list[RecommendRequest], is_degraded: bool
    ) -> list[Response]:
        if is_degraded and self._context.health.is_loading:
            # Without the whole catalog, a list could contain unavailable items.
            message = "the worker is loading its model and catalogue"
            return [HttpError(503, "loading", message, Retry_After="1").response] * len(queries)
        engine = self._context.engine
        engine.profiles.now_ms = get_epoch_ms()
        try:
            results = engine.serve_requests(queries, engine.profiles.now_ms)
        except Exception as error:
            if len(queries) == 1:
                return [build_error_response(error)]
            # Only the request that causes the error should fail.
            return [self._build_responses([query], is_degraded)[0] for query in queries]
        ending = _BODY_ENDINGS[is_degraded]
        return [
            Response(200, result[:-1] + ending, JSON_HEADERS)
            if isinstance(result, bytes)
            else build_error_response(result)
            for result in results
        ]
