"""`/v1`: recommendations over HTTP, and event publishing for shops without a Kafka producer."""

import asyncio
import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from yoda_stream.common.clock import get_epoch_ms
from yoda_stream.engine.requests import RecommendRequest
from yoda_stream.errors import InputError
from yoda_stream.inputs.records.events import EventReader, distrust_user_ids
from yoda_stream.inputs.records.outcomes import Rejection
from yoda_stream.worker.context import WorkerContext
from yoda_stream.worker.web import openapi
from yoda_stream.worker.web.access import Scope
from yoda_stream.worker.web.bodies import (
    MAX_EVENTS,
    ListOptions,
    PageFields,
    PageRequest,
    RankRequest,
    Receipt,
)
from yoda_stream.worker.web.list_service import ListService
from yoda_stream.worker.web.messages import (
    HttpError,
    Request,
    Response,
    build_json_response,
    parse_query,
)
from yoda_stream.worker.web.profile_lookups import LOOKUP_PATH
from yoda_stream.worker.web.router import Handler, Router

_PUBLISH_TIMEOUT_S = 5
_NO_OPTIONS = ListOptions()
_MAX_CACHED_QUERY_BYTES = 64
"""Enough for a placement and `top`, which a widget repeats in every request."""
_PAGE_DECODER = msgspec.json.Decoder(PageRequest)
_RANK_DECODER = msgspec.json.Decoder(RankRequest)
_decode_array = msgspec.json.Decoder(list[msgspec.Raw]).decode


def add_routes(router: Router, context: WorkerContext) -> None:
    """Add to `router` the read API of the worker in `context`."""
    lists = ListService(router, context)
    api = _ReadApi(router, context, lists)
    routes: list[tuple[str, str, Scope, Handler]] = [
        ("GET", "/v1/sessions/{id}/recommendations", "read", api.recommend_for_session),
        ("GET", "/v1/users/{id}/recommendations", "user", api.recommend_for_user),
        ("POST", LOOKUP_PATH, "read", lists.profiles.answer_lookup),
        ("POST", "/v1/recommendations", "read", api.recommend_for_page),
        ("POST", "/v1/rank", "read", api.rank_items),
        ("POST", "/v1/events", "write", api.publish_events),
        ("GET", "/v1/openapi.json", "read", _get_openapi_document),
    ]
    for route in routes:
        router.add_route(*route)


class _ReadApi:
    def __init__(self, router: Router, context: WorkerContext, lists: ListService) -> None:
        self._context = context
        self._access = router.access
        self._lists = lists
        self._event_reader = EventReader(dropped_values=context.metrics.dropped_values)

    def recommend_for_session(self, request: Request) -> None:
        """Respond with the list for the session in the path of `request`."""
        query = _build_options_query(_parse_options(request), request.path_id, None)
        self._lists.submit_request(request, query)

    def recommend_for_user(self, request: Request) -> None:
        """Respond with the list for the user in the path of `request`."""
        query = _build_options_query(_parse_options(request), None, request.path_id)
        self._lists.submit_request(request, query)

    def recommend_for_page(self, request: Request) -> None:
        """Respond with a list for the page in the body of `request`, without storing anything."""
        options = _parse_options(request)
        page = _decode_body(_PAGE_DECODER, request.body)
        query = _build_page_query(
            page,
            options,
            page.top or options.top,
            options.filter if page.filter is None else page.filter,
            page.exclude_items + options.exclude_items,
        )
        self._lists.submit_request(request, query)

    def rank_items(self, request: Request) -> None:
        """Respond with all the items in the body of `request`, best first."""
        options = _parse_options(request)
        if options.top or options.filter or options.exclude_items:
            raise InputError("rank returns every item, so it takes no top, filter or exclude_items")
        page = _decode_body(_RANK_DECODER, request.body)
        query = copy.replace(_build_page_query(page, options), items=_format_ids(page.items))
        self._lists.submit_request(request, query)

    async def publish_events(self, request: Request) -> Response:
        """Publish the events in the body of `request`, and respond once Kafka acknowledges them."""
        context = self._context
        if not context.settings.web.accept_events:
            raise HttpError(403, "events_off", "set web.accept_events to publish events here")
        events = _split_events(request.body)
        now_ms = get_epoch_ms()
        clicks, _, outcomes = self._event_reader.read_batch(events, [now_ms] * len(events))
        rejected = [
            (index, outcome) for index, outcome in outcomes if isinstance(outcome, Rejection)
        ]
        if rejected and not clicks:
            index, rejection = rejected[0]
            raise InputError(f"no event was accepted; [{index}]: {rejection.reason}")
        if context.producer.is_full:
            raise HttpError(503, "kafka_unavailable", "nothing was published", Retry_After="1")
        if not self._access.trusts_user_id(request):
            distrust_user_ids(clicks)
        context.router.publish_clicks(clicks)
        try:
            async with asyncio.timeout(_PUBLISH_TIMEOUT_S):
                await context.producer.flush()
        except TimeoutError:
            message = "Kafka has not acknowledged the events; send them again with their event_id"
            raise HttpError(503, "kafka_unavailable", message, Retry_After="1") from None
        receipt = Receipt(
            accepted=len(clicks),
            skipped=len(outcomes) - len(rejected),
            rejected=[{"index": index, "reason": outcome.reason} for index, outcome in rejected],
        )
        return build_json_response(receipt, 202)


def _decode_body[Body](decoder: msgspec.json.Decoder[Body], body: bytes) -> Body:
    try:
        return decoder.decode(body)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the body is invalid: {error!s:.200}") from None


def _format_ids(ids: Sequence[str | int]) -> Sequence[str]:
    return list(map(str, ids)) if ids else ()


def _build_page_query(
    page: PageFields,
    options: ListOptions,
    top: int | None = None,
    conditions: Mapping[str, Any] | None = None,
    excluded_ids: Sequence[str | int] = (),
) -> RecommendRequest:
    return RecommendRequest(
        None if page.session_id is None else str(page.session_id),
        options.placement if page.placement is None else page.placement,
        _format_ids(page.on_screen),
        _format_ids(page.basket),
        _format_ids(page.viewed),
        top,
        page.explain or options.explain,
        conditions,
        _format_ids(excluded_ids),
        None,
        options.visitor_id if page.visitor_id is None else str(page.visitor_id),
        None if page.user_id is None else str(page.user_id),
        page.consent and options.consent,
    )


def _build_options_query(
    options: ListOptions, session_id: str | None, user_id: str | None
) -> RecommendRequest:
    return RecommendRequest(
        session_id,
        options.placement,
        top=options.top,
        explain=options.explain,
        filter=options.filter,
        exclude_items=_format_ids(options.exclude_items),
        visitor_id=options.visitor_id,
        user_id=user_id,
        consent=options.consent,
    )


def _parse_options(request: Request) -> ListOptions:
    """Return the options in the query of `request`. They may be shared, so must not be changed."""
    if not request.query_string:
        return _NO_OPTIONS
    if len(request.query_string) <= _MAX_CACHED_QUERY_BYTES:
        return _parse_cached_options(request.query_string)
    return _parse_query_options(request.query_string)


def _parse_query_options(query_string: bytes) -> ListOptions:
    query = parse_query(query_string)
    try:
        fields: dict[str, object] = dict(query)
        fields["exclude_items"] = query.getall("exclude_items", [])
        if "filter" in fields:
            fields["filter"] = msgspec.json.decode(query["filter"])
        return msgspec.convert(fields, ListOptions, strict=False)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the query is invalid: {error!s:.200}") from None


_parse_cached_options = functools.lru_cache(maxsize=256)(_parse_query_options)


def _split_events(body: bytes) -> list[bytes]:
    try:
        is_array = body.lstrip().startswith(b"[")
        events = [bytes(raw) for raw in _decode_array(body)] if is_array else [body]
    except ValueError, RecursionError:
        raise InputError("the body is not valid JSON") from None
    if not body.strip() or not 0 < len(events) <= MAX_EVENTS:
        raise InputError(f"send one event, or an array of 1 to {MAX_EVENTS:,}")
    return events


def _get_openapi_document(_: Request) -> Response:
    return build_json_response(openapi.build_openapi_document())
