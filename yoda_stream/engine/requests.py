"""A request for a list: its fields and their validation."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from yoda_stream.engine.catalog.view import CatalogView
from yoda_stream.engine.profiles.lookups import Person
from yoda_stream.errors import InputError
from yoda_stream.limits import (
    MAX_EXCLUDED_ITEMS,
    MAX_ID_LENGTH,
    MAX_RANKED_ITEMS,
    MAX_SESSION_EVENTS,
    MAX_TOP,
)

MAX_PAGE_ITEMS = MAX_SESSION_EVENTS // 2


class RecommendRequest(msgspec.Struct, frozen=True, gc=False):
    """The parameters of a read request, which every interface passes whole to the engine."""

    session_id: str | None = None
    placement: str | None = None
    on_screen: Sequence[str] = ()
    basket: Sequence[str] = ()
    viewed: Sequence[str] = ()
    top: int | None = None
    explain: bool = False
    filter: Mapping[str, Any] | None = None
    exclude_items: Sequence[str] = ()
    now_ms: int | None = None
    """The time that pins are compared with; by default that of the session's latest click."""
    visitor_id: str | None = None
    user_id: str | None = None
    """The caller must have checked that this id may unlock the user's profile."""
    consent: bool = True
    """If false, no profile is read, and the request is in no experiment."""
    remote_replies: Sequence[bytes] = ()
    """Other workers' answers to `Engine.list_remote_lookups`."""
    items: Sequence[str] | None = None
    """If given, the list is these items reordered, whatever `top`, filters and exclusions say."""
    traces_rules: bool = False
    """Whether this is a preview, which gets `rule_effects` and counts in no experiment."""

    def get_person(self) -> Person | None:
        """Return the person whose profiles the request may read, if it names one."""
        if not self.consent or (self.visitor_id is None and self.user_id is None):
            return None
        return Person(self.visitor_id, self.user_id)


def validate_request(request: RecommendRequest, view: CatalogView) -> None:
    """Raise `InputError` if `request` is past a limit, or `view` lacks its placement."""
    if request.placement not in view.placements:
        choices = ", ".join(view.settings.placements)
        raise InputError(f"unknown placement; choose from {choices}")
    if request.top is not None and not 1 <= request.top <= MAX_TOP:
        raise InputError(f"top must be from 1 to {MAX_TOP}, not {request.top}")
    if request.session_id is not None:
        _validate_id("session_id", request.session_id)
    if request.visitor_id is not None:
        _validate_id("visitor_id", request.visitor_id)
    if request.user_id is not None:
        _validate_id("user_id", request.user_id)
    if request.on_screen:
        _validate_ids("on_screen", request.on_screen)
    if request.basket:
        _validate_ids("basket", request.basket)
    if request.viewed:
        _validate_ids("viewed", request.viewed)
    page_count = len(request.on_screen) + len(request.basket) + len(request.viewed)
    if page_count > MAX_PAGE_ITEMS:
        raise InputError(
            f"on_screen, basket and viewed may hold {MAX_PAGE_ITEMS} items together, "
            f"not {page_count}"
        )
    if len(request.exclude_items):
        _validate_ids("exclude_items", request.exclude_items, MAX_EXCLUDED_ITEMS)
    if request.items is not None:
        _validate_ids("items", request.items, MAX_RANKED_ITEMS)


def _validate_ids(parameter: str, ids: Sequence[str], max_count: int | None = None) -> None:
    if isinstance(ids, str):
        raise InputError(f"{parameter} is a list of item ids, not a string")
    if max_count and len(ids) > max_count:
        raise InputError(f"{parameter} may hold {max_count:,} ids, not {len(ids):,}")
    for value in ids:
        if type(value) is not str or not 0 < len(value) <= MAX_ID_LENGTH:  # Saves a call.
            _validate_id(parameter, value)


def _validate_id(parameter: str, value: object) -> None:
    if not isinstance(value, str) or not 0 < len(value) <= MAX_ID_LENGTH:
        actual = len(value) if isinstance(value, str) else type(value).__name__
        raise InputError(
            f"{parameter}: an id must be text of 1 to {MAX_ID_LENGTH} characters, not {actual}"
        )
