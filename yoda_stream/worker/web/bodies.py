"""The request and response bodies of the read API, from which its OpenAPI document is built."""

from typing import Annotated, Any, NotRequired, TypedDict

from msgspec import Meta, Struct

from yoda_stream.engine.requests import MAX_PAGE_ITEMS
from yoda_stream.engine.responses import Recommendations
from yoda_stream.limits import (
    MAX_EXCLUDED_ITEMS,
    MAX_ID_LENGTH,
    MAX_RANKED_ITEMS,
    MAX_TOP,
)

MAX_EVENTS = 1000
_FILTER_DESCRIPTION = (
    "By attribute: a value, a list of values, an inclusive range with min or max, or an object "
    "with not and one of those."
)

Id = Annotated[str, Meta(min_length=1, max_length=MAX_ID_LENGTH)] | int
Ids = Annotated[list[Id], Meta(max_length=MAX_PAGE_ITEMS)]
Top = Annotated[int, Meta(ge=1, le=MAX_TOP)]
Filter = Annotated[dict[str, Any], Meta(description=_FILTER_DESCRIPTION)]
ExcludedIds = Annotated[list[Id], Meta(max_length=MAX_EXCLUDED_ITEMS)]


class ListOptions(Struct, forbid_unknown_fields=True):
    """The options that a query string or a request body may give."""

    placement: str | None = None
    top: Top | None = None
    explain: bool = False
    filter: Filter | None = None
    exclude_items: ExcludedIds = []
    visitor_id: str | None = None
    consent: bool = True


class PageFields(Struct, forbid_unknown_fields=True):
    """The identity and page fields, which every request body has."""

    placement: str | None = None
    explain: bool = False
    session_id: Id | None = None
    visitor_id: Id | None = None
    user_id: Id | None = None
    consent: bool = True
    on_screen: Ids = []
    basket: Ids = []
    viewed: Ids = []


class PageRequest(PageFields):
    """What a page knows. The first item on screen is the trigger; `viewed` is oldest first."""

    top: Top | None = None
    filter: Filter | None = None
    exclude_items: ExcludedIds = []


class RankRequest(PageFields, kw_only=True):
    """The `items` to reorder, and what their page knows."""

    items: Annotated[list[Id], Meta(max_length=MAX_RANKED_ITEMS)]


class Answer(Recommendations):
    """`degraded` is true when the session's clicks or a profile may be missing or behind."""

    degraded: NotRequired[bool]


class Event(TypedDict):
    """A click, as on the clicks topic. An impression needs `list_id` instead of `item_id`."""

    session_id: Id
    item_id: NotRequired[Id]
    ts: NotRequired[int | float | str | None]
    type: NotRequired[str | None]
    user_id: NotRequired[Id | None]
    event_id: NotRequired[Id | None]
    view_ms: NotRequired[int | None]
    consent: NotRequired[bool | None]
    visitor_id: NotRequired[Id | None]
    price: NotRequired[float | None]
    quantity: NotRequired[float | None]
    list_id: NotRequired[Id | None]


class RejectedEvent(TypedDict):
    index: int
    reason: str


class Receipt(TypedDict):
    """Kafka has acknowledged the accepted events."""

    accepted: int
    skipped: int
    rejected: list[RejectedEvent]


class Fault(TypedDict):
    code: str
    message: str


class Error(TypedDict):
    error: Fault
