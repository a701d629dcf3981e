"""A request of every kind on the generated shop, for the benchmarks of HTTP and of Python."""

import random
from collections.abc import Callable, Sequence
from typing import Any

from benchmarks.rig import get_shop
from yoda_stream.limits import MAX_EXCLUDED_ITEMS, MAX_RANKED_ITEMS, MAX_TOP
from yoda_stream.settings import Settings

TOP = 20
EXPERIMENT_SETTINGS: dict[str, Any] = {
    "placements": {"tested": {}},
    "experiments": {"trial": {"placements": ["tested"], "arms": {"a": {}, "b": {}}}},
}
"""The settings that the cases need."""
UNKNOWN_ITEM_CASE = "with an unknown item"
"""Its requests can be sent only once."""
_REQUESTS_PER_CASE = 500

type Fields = dict[str, Any]


def build_request_cases(
    session_ids: Sequence[str], user_ids: Sequence[str]
) -> dict[str, list[Fields]]:
    """Return, by label, the fields of requests for the live `session_ids` and for `user_ids`."""
    generator = random.Random(0)
    catalog = get_shop().build_catalog()

    def draw_ids(count: int) -> list[str]:
        return [item.item_id for item in generator.sample(catalog, count)]

    def draw_filter(name: str) -> Fields:
        return {"filter": {name: generator.choice(catalog).attributes[name]}}

    def draw_page(placement: str) -> Fields:
        return {"placement": placement, "on_screen": draw_ids(1), "basket": draw_ids(1)}

    factories: dict[str, Callable[[], Fields]] = {
        "a session": dict,
        "with an item on screen": lambda: {"on_screen": draw_ids(1)},
        "with 100 viewed items": lambda: {"viewed": draw_ids(100)},
        UNKNOWN_ITEM_CASE: lambda: {"on_screen": [f"new {generator.random()}"]},
        f"top {MAX_TOP}": lambda: {"top": MAX_TOP},
        **{
            f"placement `{name}`": lambda name=name: draw_page(name)  # type: ignore[misc]
            for name in Settings().placements
        },
        "in an experiment": lambda: {"placement": "tested"},
        "a user": lambda: {"session_id": None, "user_id": generator.choice(user_ids)},
        "`explain`": lambda: {"explain": True},
        "a category filter": lambda: draw_filter("category"),
        "a brand filter": lambda: draw_filter("brand"),
        "20 excluded ids": lambda: {"exclude_items": draw_ids(20)},
        f"{MAX_EXCLUDED_ITEMS:,} excluded ids": lambda: {
            "exclude_items": draw_ids(MAX_EXCLUDED_ITEMS)
        },
        "`rank` of 20 items": lambda: {"items": draw_ids(20)},
        f"`rank` of {MAX_RANKED_ITEMS:,} items": lambda: {"items": draw_ids(MAX_RANKED_ITEMS)},
    }

    def draw_request(draw_fields: Callable[[], Fields]) -> Fields:
        fields = {"session_id": generator.choice(session_ids), **draw_fields()}
        return fields if "items" in fields else {"top": TOP, **fields}

    return {
        label: [draw_request(draw_fields) for _ in range(_REQUESTS_PER_CASE)]
        for label, draw_fields in factories.items()
    }
