"""The fields of a click, as one table for the kernel, record and file parsers."""

from typing import Literal, NamedTuple

FieldKind = Literal["id", "timestamp", "event_type", "duration", "flag", "amount"]


class ClickField(NamedTuple):
    """One field of `Click`: its `name`, its `kind` of value, and whether a record must hold it."""

    name: str
    kind: FieldKind
    is_required: bool = False
    is_droppable: bool = False
    """Whether an invalid value is dropped and counted, instead of rejecting the click."""


CLICK_FIELDS = (
    ClickField("session_id", "id", is_required=True),
    ClickField("item_id", "id", is_required=True),
    ClickField("ts", "timestamp"),
    ClickField("type", "event_type"),
    ClickField("user_id", "id"),
    ClickField("event_id", "id"),
    ClickField("view_ms", "duration"),
    ClickField("consent", "flag"),
    ClickField("visitor_id", "id", is_droppable=True),
    ClickField("price", "amount", is_droppable=True),
    ClickField("quantity", "amount", is_droppable=True),
    ClickField("list_id", "id", is_droppable=True),
    ClickField("user_trusted", "flag"),
)
"""In the order of the parameters of `Click`."""

CLICK_FIELD_NAMES = tuple(field.name for field in CLICK_FIELDS)
ID_FIELD_NAMES = tuple(field.name for field in CLICK_FIELDS if field.kind == "id")
REQUIRED_FIELD_NAMES = tuple(field.name for field in CLICK_FIELDS if field.is_required)
OPTIONAL_ID_FIELD_NAMES = tuple(name for name in ID_FIELD_NAMES if name not in REQUIRED_FIELD_NAMES)
DROPPABLE_FIELDS = tuple(field for field in CLICK_FIELDS if field.is_droppable)
