"""The filter syntax that requests, placements and the `when` of a conditional rule share."""

import functools
import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator

from yoda_stream.limits import MAX_FILTER_ATTRIBUTES, MAX_FILTER_VALUE_LENGTH, MAX_FILTER_VALUES

type FilterValue = str | float | bool
type Bounds = tuple[float, float]
"""An inclusive minimum and maximum."""

_RANGE_KEYS = frozenset(("min", "max"))


class Clause(NamedTuple):
    """Holds if the attribute `name` has one of `values` or a number within `bounds`.

    `is_negated` inverts that, so a negated clause holds for an item without the attribute.
    """

    name: str
    values: tuple[FilterValue, ...] = ()
    bounds: Bounds | None = None
    is_negated: bool = False


@functools.lru_cache(maxsize=1024)
def normalize_attribute_name(name: str) -> str:
    """Return `name` as feeds, rules and the output use it: `Shoe Size` becomes `shoe_size`."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def parse_filter(conditions: Mapping[str, Any]) -> list[Clause]:
    """Return the clauses of `conditions`, which must all hold; raise `ValueError` if invalid."""
    if not isinstance(conditions, dict | Mapping):
        raise ValueError(f"expected conditions by attribute name, not {conditions!r:.80}")
    if len(conditions) > MAX_FILTER_ATTRIBUTES:
        raise ValueError(f"at most {MAX_FILTER_ATTRIBUTES} attributes, not {len(conditions)}")
    clauses = []
    for name, condition in conditions.items():
        if not isinstance(name, str) or len(name) > MAX_FILTER_VALUE_LENGTH:
            raise ValueError(f"{name!r:.80} is not an attribute name")
        try:
            clauses += _parse_condition(normalize_attribute_name(name), condition)
        except ValueError as error:
            raise ValueError(f"{name!r:.80}: {error}") from None
    if (value_count := sum(len(clause.values) for clause in clauses)) > MAX_FILTER_VALUES:
        raise ValueError(f"at most {MAX_FILTER_VALUES:,} values, not {value_count:,}")
    return clauses


def _parse_condition(name: str, condition: Any) -> list[Clause]:
    if not isinstance(condition, dict) or "not" not in condition:
        return [_parse_clause(name, condition, is_negated=False)]
    clauses = [_parse_clause(name, condition["not"], is_negated=True)]
    if remainder := {key: value for key, value in condition.items() if key != "not"}:
        clauses.append(_parse_clause(name, remainder, is_negated=False))
    return clauses


def _parse_clause(name: str, condition: Any, is_negated: bool) -> Clause:
    if isinstance(condition, dict):
        return Clause(name, (), _parse_bounds(condition), is_negated)
    is_collection = isinstance(condition, list | tuple | set | frozenset)
    values = tuple(condition) if is_collection else (condition,)
    if not values and not is_negated:
        raise ValueError("an empty list matches no item; omit the attribute to allow any value")
    for value in values:
        if isinstance(value, str):
            if len(value) > MAX_FILTER_VALUE_LENGTH:
                raise ValueError(
                    f"a value has at most {MAX_FILTER_VALUE_LENGTH} characters, not {len(value)}"
                )
        elif not isinstance(value, int | float):
            raise ValueError(f"a value must be text, a number or a boolean, not {value!r:.80}")
    return Clause(name, values, None, is_negated)


def _parse_bounds(condition: dict[str, Any]) -> Bounds:
    if not condition or not _RANGE_KEYS.issuperset(condition):
        raise ValueError(f"expected the keys min, max or not, got {list(condition)!r:.80}")
    for key, bound in condition.items():
        if isinstance(bound, bool) or not isinstance(bound, int | float) or bound != bound:
            raise ValueError(f"{key} must be a number, not {bound!r:.80}")
    minimum = condition.get("min", -math.inf)
    maximum = condition.get("max", math.inf)
    if minimum > maximum:
        raise ValueError(f"min {minimum!r:.80} is above max {maximum!r:.80}")
    return minimum, maximum


def _validate_filter(conditions: dict[str, Any]) -> dict[str, Any]:
    parse_filter(conditions)
    return conditions


Filter = Annotated[dict[str, Any], AfterValidator(_validate_filter)]
