"""Typing each operator and built-in function once for each combination of argument types."""

import contextlib
from collections.abc import Iterator
from typing import Any

from numba import types

_BUILTIN_MODULES = ("_operator", "builtins")
_UNALLOCATED_TYPES = (types.Number, types.Boolean, types.NoneType, types.Record, types.RangeType)
"""A call with one of these results compiles the same under the options of every kernel."""

_resolve_call_type = types.Function.get_call_type
_call_types: dict[tuple[Any, ...], Any] = {}


@contextlib.contextmanager
def memoize_call_types() -> Iterator[None]:
    """Patch numba within the block, in which the caller must hold numba's compiler lock."""
    types.Function.get_call_type = _get_call_type
    try:
        yield
    finally:
        del types.Function.get_call_type  # It is inherited.


def _get_call_type(function: Any, context: Any, args: Any, kws: Any) -> Any:
    """Return the signature of a call, for which numba tries each of up to 50 overloads."""
    if kws or getattr(function.typing_key, "__module__", None) not in _BUILTIN_MODULES:
        return _resolve_call_type(function, context, args, kws)
    key = (function, *args)
    if key in _call_types:
        return _call_types[key]
    signature = _resolve_call_type(function, context, args, kws)
    if isinstance(signature.return_type, _UNALLOCATED_TYPES):
        _call_types[key] = signature
    return signature
