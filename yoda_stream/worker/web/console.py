"""The console: static pages that hold no data, and their JSON API under the console scope."""

import asyncio
import collections
import copy
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import orjson

from yoda_stream.common.clock import get_epoch_ms
from yoda_stream.domain.types import EVENT_TYPES, Click
from yoda_stream.engine.requests import RecommendRequest
from yoda_stream.errors import InputError
from yoda_stream.limits import MAX_ID_LENGTH
from yoda_stream.worker.context import WorkerContext
from yoda_stream.worker.web.dead_letters import DeadLetterReader
from yoda_stream.worker.web.messages import (
    HttpError,
    Request,
    Response,
    build_json_response,
    format_headers,
    parse_query,
)
from yoda_stream.worker.web.proxy import HOP_HEADER, OwnerProxy
from yoda_stream.worker.web.router import Handler, Router

_STATIC_DIRECTORY = Path(__file__).with_name("static")
_CONTENT_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_PAGE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self';"
        " connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none';"
        " require-trusted-types-for 'script'"
    ),
    "Cache-Control": "no-cache",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
_DISPLAYED_FIELDS = ("title", "category", "price")
_MAX_PHASE_COUNT = 20
_PEER_TIMEOUT_S = 1.5
_PREVIEW_SUGGESTION_COUNT = 50
_PUBLISH_TIMEOUT_S = 3
_RECENT_SESSION_COUNT = 8
_STOREFRONT_ITEM_COUNT = 24
_STOREFRONT_CANDIDATE_COUNT = 1000
_STOREFRONT_ITEMS_PER_CATEGORY = 2
_STOREFRONT_SESSION_ID = re.compile(r"storefront-[a-z0-9]{1,32}")


def add_routes(router: Router, context: WorkerContext) -> None:
    """Add to `router` the console of the worker in `context`."""
    for path in _STATIC_DIRECTORY.iterdir():
        url_path = "/" if path.name == "index.html" else f"/console/{path.name}"
        if path.suffix in _CONTENT_TYPES:
            router.add_route("GET", url_path, None, _create_file_handler(path))
    api = _ConsoleApi(context)
    routes: list[tuple[str, str, Handler]] = [
        ("GET", "overview", api.get_overview),
        ("GET", "session", api.get_session),
        ("GET", "preview", api.get_preview),
        ("GET", "preview-options", api.get_preview_options),
        ("GET", "clusters", api.get_clusters),
        ("GET", "experiments", api.get_experiments),
    ]
    if context.settings.web.storefront:
        routes.append(("GET", "storefront", api.get_storefront))
        routes.append(("POST", "storefront", api.publish_click))
    for method, name, handler in routes:
        router.add_route(method, f"/console/api/{name}", "console", handler)


def _create_file_handler(path: Path) -> Handler:
    headers = {"Content-Type": f"{_CONTENT_TYPES[path.suffix]}; charset=utf-8", **_PAGE_HEADERS}
    response = Response(200, path.read_bytes(), format_headers(headers))
    return lambda _: response


class _ConsoleApi:
    def __init__(self, context: WorkerContext) -> None:
        self._context = context
        self._engine = context.engine
        self._router = context.router
        self._proxy = OwnerProxy(context.router)
        self._dead_letters = DeadLetterReader(
            context.cluster, context.topics.dead_letters, context.supervisor
        )
        self._cluster_summaries: list[dict[str, Any]] = []
        self._summarized_version = ""

    async def get_overview(self, request: Request) -> Response:
        """Return a snapshot of each partition owner; only ours if `request` was forwarded."""
        if HOP_HEADER in request.headers:
            return build_json_response(self._build_snapshot())
        peers = self._router.list_peers()
        dead_letters, bodies = await asyncio.gather(
            self._dead_letters.get_summary(),
            asyncio.gather(
                *(self._proxy.forward_request(request, peer, _PEER_TIMEOUT_S) for peer in peers)
            ),
        )
        return build_json_response(
            {
                "namespace": self._context.settings.namespace,
                "storefront": self._context.settings.web.storefront,
                "workers": [self._build_snapshot(), *map(orjson.loads, filter(None, bodies))],
                "dead_letters": dead_letters,
                "silent": [peer for peer, body in zip(peers, bodies, strict=True) if not body],
            }
        )

    def _build_snapshot(self) -> dict[str, Any]:
        context = self._context
        metrics = collections.defaultdict[str, dict[str, float]](dict)
        for family in context.metrics.registry.collect():
            for sample in family.samples:
                metrics[sample.name][",".join(sample.labels.values())] = sample.value
        partitions = context.partitions.list_owned()
        return {
            "address": self._router.address,
            "at_ms": get_epoch_ms(),
            "fault": context.health.get_fault(),
            "n_partitions": len(partitions),
            "model": msgspec.to_builtins(self._engine.model.info),
            "metrics": metrics,
            "sessions": self._engine.sessions.list_recent(partitions, _RECENT_SESSION_COUNT),
            "skipped": msgspec.to_builtins(context.skipped_events.list_counts()),
        }

    async def get_session(self, request: Request) -> Response:
        """Return the clicks, features and list of the session that `request` names."""
        session_id = _get_id_parameter(parse_query(request.query_string), "id")
        if not self._router.is_local(session_id):
            return await self._fetch_remote_session(request, session_id)
        if (session := self._engine.inspect_session(session_id)) is None:
            return build_json_response({"worker": self._router.address, "session": None})
        favorites = {cluster["id"]: cluster["favorites"] for cluster in self._summarize_clusters()}
        for cluster in session["clusters"]:
            cluster["favorites"] = favorites.get(cluster["id"], [])
        item_ids = [entry["item_id"] for entry in (*session["clicks"], *session["list"]["items"])]
        item_ids += [
            visit["item_id"]
            for entry in session["list"]["items"]
            for visit in entry["reason"]["past_items"]
        ]
        return build_json_response(
            {
                "worker": self._router.address,
                "session": session,
                "products": self._get_display_fields(item_ids),
                "on_sale": self._filter_on_sale(item_ids),
            }
        )

    async def get_preview(self, request: Request) -> Response:
        """Return the explained list for the query of `request`, or why that query is invalid.

        Its `id` is a live session, or else a visitor.
        """
        visitor_id = parse_query(request.query_string).get("id")
        if visitor_id and not self._router.is_local(visitor_id):
            return await self._fetch_remote_session(request, visitor_id)
        body: dict[str, object] = {"worker": self._router.address}
        self._engine.profiles.now_ms = get_epoch_ms()
        try:
            query = _parse_preview_request(request)
            if visitor_id and not self._engine.sessions.get_visitor_id(visitor_id):
                query = copy.replace(query, visitor_id=visitor_id)
            response: Any = self._engine.serve_request(query)
        except InputError as error:
            # The status is 200, as only such a response is passed on from another worker.
            return build_json_response(body | {"error": str(error)})
        item_ids = [entry["item_id"] for entry in response["items"]]
        item_ids += [effect["item_id"] for effect in response["rule_effects"]]
        for entry in response["items"]:
            item_ids += [click["item_id"] for click in entry["reason"]["clicks"]]
        products = self._get_display_fields(item_ids)
        return build_json_response(body | {"list": response, "products": products})

    def get_preview_options(self, _: Request) -> Response:
        """Return the placements, and popular products to suggest."""
        item_ids = self._engine.model.items.item_ids[:_PREVIEW_SUGGESTION_COUNT]
        placements = list(self._engine.settings.placements)
        return build_json_response(
            {"placements": placements, "products": self._get_display_fields(item_ids)}
        )

    async def _fetch_remote_session(self, request: Request, session_id: str) -> Response:
        owner = self._router.get_remote_owner(session_id)
        if (
            owner
            and HOP_HEADER not in request.headers
            and (body := await self._proxy.forward_request(request, owner, _PEER_TIMEOUT_S))
        ):
            return build_json_response(body)
        raise HttpError(503, "no_owner", "no worker is serving this session's partition just now")

    def get_clusters(self, _: Request) -> Response:
        """Return the broad clusters of the model being served."""
        clusters = self._summarize_clusters()
        item_ids = (item_id for cluster in clusters for item_id in cluster["wish_list"])
        return build_json_response(
            {
                "model": self._engine.model.version,
                "clusters": clusters,
                "products": self._get_display_fields(item_ids),
            }
        )

    def _summarize_clusters(self) -> list[dict[str, Any]]:
        """Return the clusters, largest first. This blocks the loop, so it is cached per model."""
        model = self._engine.model
        if self._summarized_version != model.version:
            clusters = msgspec.to_builtins(self._engine.scorer.summarize_clusters())
            for cluster in clusters:
                cluster["wish_list"] = [model.items.item_ids[row] for row in cluster["wish_list"]]
            self._cluster_summaries = sorted(clusters, key=lambda cluster: -cluster["n_sessions"])
            self._summarized_version = model.version
        return self._cluster_summaries

    def get_experiments(self, _: Request) -> Response:
        """Return the newest phases of experiments, running ones first, with their last reports."""
        registry = self._context.registry
        phases = sorted(registry.phases, key=lambda phase: (bool(phase.stop_ms), -phase.start_ms))
        entries = [
            {"phase": phase, "report": registry.get_results(phase).report}
            for phase in phases[:_MAX_PHASE_COUNT]
        ]
        return build_json_response({"phases": msgspec.to_builtins(entries)})

    def get_storefront(self, _: Request) -> Response:
        """Return the most popular products on sale, starting with a few from each category."""
        index = self._engine.model.items
        candidates = index.item_ids[: min(index.n_rows, _STOREFRONT_CANDIDATE_COUNT)]
        products = self._get_display_fields(self._filter_on_sale(candidates))
        category_counts = collections.Counter[str]()
        exceeds_quota = {}
        for item_id, fields in products.items():
            category = str(fields.get("category"))
            category_counts[category] += 1
            exceeds_quota[item_id] = category_counts[category] > _STOREFRONT_ITEMS_PER_CATEGORY
        item_ids = sorted(products, key=exceeds_quota.__getitem__)[:_STOREFRONT_ITEM_COUNT]
        return build_json_response(
            {"item_ids": item_ids, "products": {item_id: products[item_id] for item_id in item_ids}}
        )

    async def publish_click(self, request: Request) -> Response:
        """Publish the click in the query of `request`, for a storefront session only."""
        context = self._context
        query = parse_query(request.query_string)
        session_id = _get_id_parameter(query, "id")
        event_type = query.get("type", "view")
        if not _STOREFRONT_SESSION_ID.fullmatch(session_id) or event_type not in EVENT_TYPES:
            raise InputError("id must be a storefront session, and type view, cart or purchase")
        item_id = _get_id_parameter(query, "item")
        event_id = _get_id_parameter(query, "event_id") if "event_id" in query else None
        if (fault := context.health.get_fault()) or context.producer.is_full:
            message = f"the click was not published: {fault or 'the send queue is full'}"
            raise HttpError(503, "kafka_unavailable", message)
        if event_type != "view" and not self._filter_on_sale([item_id]):
            raise HttpError(409, "not_on_sale", "this product is no longer on sale")
        now_ms = get_epoch_ms()
        click = Click(session_id, item_id, now_ms, event_type, event_id=event_id)
        self._router.publish_clicks([click])
        try:
            async with asyncio.timeout(_PUBLISH_TIMEOUT_S):
                await context.producer.flush()
        except TimeoutError:
            message = "Kafka has not acknowledged the click; it stays queued"
            raise HttpError(503, "kafka_unavailable", message) from None
        return build_json_response({"ts": now_ms}, 202)

    def _filter_on_sale(self, item_ids: Sequence[str]) -> list[str]:
        """Return the `item_ids` that the catalog has as available; all, if there is no catalog."""
        (catalog_updated,) = self._context.metrics.catalog_updated.collect()
        if not catalog_updated.samples[0].value:
            return list(item_ids)
        rows = zip(item_ids, self._engine.get_catalog_rows(item_ids), strict=True)
        return [item_id for item_id, row in rows if row and row.available]

    def _get_display_fields(self, item_ids: Iterable[str]) -> dict[str, dict[str, object]]:
        unique_ids = list(dict.fromkeys(item_ids))
        rows = (row.attributes if row else {} for row in self._engine.get_catalog_rows(unique_ids))
        return {
            item_id: {name: row[name] for name in _DISPLAYED_FIELDS if name in row}
            for item_id, row in zip(unique_ids, rows, strict=True)
        }


def _parse_preview_request(request: Request) -> RecommendRequest:
    query = parse_query(request.query_string)
    try:
        conditions = orjson.loads(query.get("filter", "null"))
    except ValueError as error:
        raise InputError(f"filter is not valid JSON: {error}") from None
    try:
        top = int(query["top"]) if "top" in query else None
    except ValueError:
        raise InputError(f"top must be an integer, not {query['top']!r:.80}") from None
    return RecommendRequest(
        session_id=query.get("id"),
        placement=query.get("placement"),
        on_screen=query.getall("on_screen", []),
        basket=query.getall("basket", []),
        exclude_items=query.getall("exclude_items", []),
        filter=conditions,
        top=top,
        explain=True,
        traces_rules=True,
        now_ms=get_epoch_ms(),
    )


def _get_id_parameter(query: Mapping[str, str], name: str) -> str:
    value = query.get(name, "")
    if not 0 < len(value) <= MAX_ID_LENGTH:
        raise InputError(f"{name} must have 1 to {MAX_ID_LENGTH} characters, not {len(value)}")
    return value
