"""Serves requests for lists, one at a time or in batches. No session is changed."""

import collections
import copy
import itertools
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import orjson

from yoda_stream.domain.assignment import assign_arm
from yoda_stream.engine.arm_router import ArmRouter, Treatment
from yoda_stream.engine.arm_snapshots import rank_treatment
from yoda_stream.engine.catalog.view import CatalogView
from yoda_stream.engine.explanations import describe_session, explain_list
from yoda_stream.engine.list_selector import SelectionOptions, parse_request_filter
from yoda_stream.engine.profiles.cells import NO_PROFILES
from yoda_stream.engine.profiles.lookups import Person
from yoda_stream.engine.profiles.requests import RequestProfiles
from yoda_stream.engine.profiles.tracker import ProfileTracker
from yoda_stream.engine.queries import build_item_snapshots
from yoda_stream.engine.ranking import PageContext, Ranker
from yoda_stream.engine.request_snapshots import RequestSnapshots
from yoda_stream.engine.requests import RecommendRequest, validate_request
from yoda_stream.engine.response_writer import ResponseWriter
from yoda_stream.engine.responses import ListedItem, Recommendations
from yoda_stream.engine.rule_effects import trace_rule_effects
from yoda_stream.engine.selection import ListBatch
from yoda_stream.engine.sessions.store import MAX_BATCH_SIZE, SessionStore
from yoda_stream.errors import InputError
from yoda_stream.kernels.array_types import Int64Array
from yoda_stream.models.scorer import POPULAR, SOURCES

type _BatchKey = tuple[str | None, int | None, int | None]
"""The placement, `top` and arm index that the requests of a batch share."""


class RequestHandler:
    """Serves requests from `sessions` and `tracker` with `ranker`, in the arms of `arm_router`."""

    def __init__(
        self, sessions: SessionStore, tracker: ProfileTracker, ranker: Ranker, arm_router: ArmRouter
    ) -> None:
        self._arm_router = arm_router
        self.profiles = RequestProfiles(tracker, sessions)
        self._tracker = tracker
        self._sessions = sessions
        self._ranker = ranker
        self._snapshots = RequestSnapshots(sessions)
        self._writer = ResponseWriter(self._snapshots, sessions.snapshots.rows)

    def serve_request(self, view: CatalogView, request: RecommendRequest) -> Recommendations:
        """Return the list for `request` under `view`, or raise `InputError`."""
        validate_request(request, view)
        treatment = self._select_treatment(request)
        (message,) = self._write_responses(treatment, (request,), request.now_ms)
        return self._parse_response(treatment, request, message)

    def serve_requests(
        self, view: CatalogView, requests: Sequence[RecommendRequest], now_ms: int
    ) -> list[bytes | InputError]:
        """Return for each of `requests` under `view` its list as JSON, or why it is invalid.

        `now_ms` replaces that of each request. Requests that differ only in their ids and pages
        are ranked together.
        """
        results: list[bytes | InputError] = [b""] * len(requests)
        batches: dict[_BatchKey, list[int]] = collections.defaultdict(list)
        for index, request in enumerate(requests):
            try:
                validate_request(request, view)
                if _is_batchable(request):
                    batches[request.placement, request.top, self._find_arm(request)].append(index)
                else:
                    results[index] = self._serve_alone(request, now_ms)
            except InputError as error:
                results[index] = error
        for indexes in batches.values():
            treatment = self._select_treatment(requests[indexes[0]])
            for batch in itertools.batched(indexes, MAX_BATCH_SIZE, strict=False):
                messages = self._write_responses(treatment, [requests[i] for i in batch], now_ms)
                for index, message in zip(batch, messages, strict=True):
                    results[index] = message
        return results

    def _serve_alone(self, request: RecommendRequest, now_ms: int) -> bytes:
        treatment = self._select_treatment(request)
        (message,) = self._write_responses(treatment, (request,), now_ms)
        if treatment.is_holdout or request.explain or request.traces_rules:
            return orjson.dumps(self._parse_response(treatment, request, message))
        return message

    def _find_arm(self, request: RecommendRequest) -> int | None:
        """Return the arm of `request`; `None` without an experiment, consent or a visitor."""
        split = self._arm_router.get_route(request.placement)
        if isinstance(split, Treatment) or not request.consent:
            return None
        visitor_id = request.visitor_id
        if visitor_id is None and request.session_id is not None:
            visitor_id = self._sessions.get_visitor_id(request.session_id)
        return None if visitor_id is None else assign_arm(split.assignment, visitor_id)

    def _select_treatment(self, request: RecommendRequest) -> Treatment:
        route = self._arm_router.get_route(request.placement)
        if isinstance(route, Treatment):
            return route
        return self._arm_router.get_arm_treatment(request.placement, self._find_arm(request))

    def _write_responses(
        self, treatment: Treatment, requests: Sequence[RecommendRequest], now_ms: int | None
    ) -> list[bytes]:
        """Return as JSON the lists of `treatment` for `requests`, with the first one's options."""
        view, placement, label, _ = treatment
        first = requests[0]
        count = len(requests)
        clauses = () if first.filter is None else parse_request_filter(view, first.filter)
        ranked_codes = None
        if first.items is not None:
            ranked_codes = view.items.intern_ids(list(dict.fromkeys(first.items)))
        snapshots = self._snapshots
        tracker = self._tracker
        has_profiles = snapshots.load_requests(requests, view, placement.strategy, tracker.now_ms)
        view.apply_pending_changes()
        profiles = NO_PROFILES
        if has_profiles or any(map(RecommendRequest.get_person, requests)):
            self.profiles.load_requests(requests, snapshots.rows.slots[:count])
            profiles = tracker.cells.build_batch(view, snapshots.rows.times_ms[:count])
        options = SelectionOptions(clauses, first.exclude_items, now_ms)
        page = PageContext(options, True, ranked_codes)
        ranker = self._ranker
        rank_treatment(ranker, self._sessions, count, treatment, first.top, page, profiles)
        if label.experiment and not first.traces_rules:
            self._arm_router.count_lists(label, count)
        return self._writer.write_responses(
            count, view, ranker.candidates, ranker.lists, label, first.placement
        )

    def _parse_response(
        self, treatment: Treatment, request: RecommendRequest, message: bytes
    ) -> Recommendations:
        """Return `message`, the latest answer, with what `request` asks for beyond the list."""
        response: Recommendations = orjson.loads(message)
        if treatment.is_holdout:  # Items to rank keep the shop's own order.
            response["items"] = [
                ListedItem(item_id=item_id, score=0.0, source=SOURCES[POPULAR])
                for item_id in dict.fromkeys(request.items or ())
            ]
        elif request.explain:
            explanations = explain_list(self._ranker, self._tracker.cells)
            for item, explanation in zip(response["items"], explanations, strict=True):
                item["reason"] = explanation
        if not request.traces_rules:
            return response
        top = request.top or treatment.placement.top
        effects = [] if treatment.is_holdout else trace_rule_effects(self._ranker, top)
        return cast(Recommendations, {**response, "rule_effects": effects})

    def rank_people(
        self,
        view: CatalogView,
        people: Sequence[Person],
        request: RecommendRequest,
        times_ms: Int64Array | None,
    ) -> ListBatch:
        """Return a list under `view` for each of `people`, with the options of `request`.

        See `RequestProfiles.load_people` for `times_ms`.
        """
        validate_request(request, view)
        clauses = parse_request_filter(view, request.filter)
        page = PageContext(SelectionOptions(clauses, request.exclude_items, request.now_ms))
        placement = view.placements[request.placement]
        view.apply_pending_changes()
        self._sessions.snapshot_slots(np.zeros(len(people), np.int64))
        self.profiles.load_people(people, times_ms)
        if times_ms is None:
            times_ms = np.full(len(people), self._tracker.now_ms)
        profiles = self._tracker.cells.build_batch(view, times_ms)
        top = request.top or placement.top
        self._ranker.rank_snapshots(
            self._sessions.snapshots, len(people), view, placement, top, page, profiles
        )
        return self._ranker.lists

    def rank_item_pages(
        self, view: CatalogView, item_ids: Sequence[str], request: RecommendRequest
    ) -> ListBatch:
        """Return the list under `view` for `request` with each of `item_ids` alone on screen."""
        validate_request(copy.replace(request, items=item_ids), view)
        clauses = parse_request_filter(view, request.filter)
        snapshots = build_item_snapshots(view.items.intern_ids(item_ids))
        view.apply_pending_changes()
        placement = view.placements[request.placement]
        page = PageContext(SelectionOptions(clauses, request.exclude_items, request.now_ms))
        top = request.top or placement.top
        self._ranker.rank_snapshots(snapshots, len(item_ids), view, placement, top, page)
        return self._ranker.lists

    def inspect_session(self, view: CatalogView, session_id: str) -> dict[str, Any] | None:
        """Return the state and explained list of `session_id` under `view`, if it is live."""
        events = self._sessions.get_events(session_id)
        if not len(events):
            return None
        treatment = self._arm_router.get_default_treatment(None)
        request = RecommendRequest(session_id, explain=True)
        (message,) = self._write_responses(treatment, (request,), None)
        return {
            "session_id": session_id,
            "list": self._parse_response(treatment, request, message),
            **describe_session(view, events, self._ranker.queries.cells),
        }


def _is_batchable(request: RecommendRequest) -> bool:
    return (
        request.filter is None
        and request.items is None
        and not (request.explain or request.exclude_items)
        and not (request.remote_replies or request.traces_rules)
    )
