"""Descriptions of numba's objects that are the same in every process."""

from types import FunctionType
from typing import Any

import numba
from numba.core.extending import _Intrinsic


def get_intrinsic_definition(value: object) -> FunctionType | None:
    """Return the function that `value` was made from if it is an intrinsic, else None."""
    return value._defn if isinstance(value, _Intrinsic) else None


def describe_type(numba_type: Any) -> object:
    """Return the name of `numba_type`, with the field names that numba's own leaves out."""
    if isinstance(numba_type, numba.types.BaseTuple):
        tuple_class = getattr(numba_type, "instance_class", tuple)
        members = [describe_type(member) for member in numba_type]
        return repr(tuple_class), getattr(numba_type, "fields", None), members
    return str(numba_type)
