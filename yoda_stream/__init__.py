"""A real-time session recommender that needs nothing but Kafka.

The Python API loads on first use, so that the command line starts without it.
"""

import importlib
from typing import TYPE_CHECKING, Any

from yoda_stream.errors import YodaError

if TYPE_CHECKING:
    from yoda_stream.api import (
        Click,
        Evaluation,
        Item,
        Recommendations,
        Recommender,
        Settings,
        evaluate,
        load,
        load_settings,
        train,
    )

__all__ = [
    "Click",
    "Evaluation",
    "Item",
    "Recommendations",
    "Recommender",
    "Settings",
    "YodaError",
    "evaluate",
    "load",
    "load_settings",
    "train",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module("yoda_stream.api"), name)
