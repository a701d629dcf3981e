"""The canonical types that every event and catalog format is parsed into."""

from typing import Annotated, Literal

import msgspec

from yoda_stream.common.clock import MINUTE_MS
from yoda_stream.limits import MAX_ID_LENGTH

EventType = Literal["view", "cart", "purchase"]
EVENT_TYPES: tuple[EventType, ...] = ("view", "cart", "purchase")
"""The types of the events that a model reads."""
ClickType = Literal["view", "cart", "purchase", "impression"]
CLICK_TYPES: tuple[ClickType, ...] = (*EVENT_TYPES, "impression")
AttributeValue = str | float | bool | list[str]
DEFAULT_IDLE_MS = 30 * MINUTE_MS
"""The default gap between two clicks beyond which a new session starts."""
MAX_VIEW_MS = 2**31 - 1
"""The largest valid `view_ms`, which is stored as int32."""
MAX_AMOUNT_DIGITS = 12
AMOUNT_LIMIT = 10**MAX_AMOUNT_DIGITS
"""A valid `price` or `quantity` is at least 0 and less than this."""
Amount = Annotated[float, msgspec.Meta(ge=0, lt=AMOUNT_LIMIT)]
Id = Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_ID_LENGTH)]


class Click(msgspec.Struct, gc=False, omit_defaults=True, forbid_unknown_fields=True):
    """One product event. `ts` is in epoch milliseconds.

    An impression says that the list `list_id` was shown; its `item_id` is ignored, and may be `""`.
    A table of clicks is a polars frame with these fields as its columns, in time order.
    """

    session_id: Id
    item_id: Id
    ts: int
    type: ClickType = "view"
    user_id: Id | None = None
    event_id: Id | None = None
    view_ms: Annotated[int, msgspec.Meta(ge=0, le=MAX_VIEW_MS)] | None = None
    consent: bool = True
    visitor_id: Id | None = None
    """The browser or device; `None` stands for `session_id`."""
    price: Amount | None = None
    """Per unit of a cart or purchase line; `None` stands for the catalogue's price."""
    quantity: Amount | None = None
    """`None` stands for 1."""
    list_id: Id | None = None
    """The list that led to this click."""
    user_trusted: bool = True
    """Whether `user_id` may unlock that user's profile."""


class Item(msgspec.Struct, gc=False, omit_defaults=True):
    """One catalogue row. Items that share a `group_id` are variants of one product."""

    item_id: str
    available: bool = True
    group_id: str | None = None
    attributes: dict[str, AttributeValue] = {}
    """Every other field that has a value: title, category, brand, price and the shop's own."""
