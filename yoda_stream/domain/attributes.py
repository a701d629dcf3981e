"""Attribute values as rules compare them."""

import functools
import re
import unicodedata
from collections.abc import Iterable

from yoda_stream.domain.types import AttributeValue, Item
from yoda_stream.settings.filters import Bounds, Clause

_NUMBER = re.compile(r"-?[0-9]+(?:\.[0-9]+)?(?:e-[0-9]+)?")
_MAX_MAGNITUDE = 2**53


def normalize_value(value: AttributeValue) -> str:
    """Return `value` as comparable text.

    Feeds differ in letter case, in how accents are encoded, and in whether 42 is text.
    """
    if isinstance(value, str):
        return unicodedata.normalize("NFKC", value).strip().casefold()
    if isinstance(value, list):
        return "\n".join(map(normalize_value, value))
    return str(value).lower().removesuffix(".0")


def normalize_texts(texts: Iterable[str]) -> list[str]:
    """Return the `normalize_value` of each of `texts`, without a Python call for each."""
    composed = map(functools.partial(unicodedata.normalize, "NFKC"), texts)
    return list(map(str.casefold, map(str.strip, composed)))


def get_normalized_values(item: Item, name: str) -> set[str]:
    """Return each normalized value that `item` has for the attribute `name`."""
    value = item.attributes.get(name, [])
    return set(map(normalize_value, value)) if isinstance(value, list) else {normalize_value(value)}


def parse_numeric_text(text: str) -> float | None:
    """Return the number in `text`, a normalized value, if it is one of magnitude below 2^53."""
    if _NUMBER.fullmatch(text) and abs(number := float(text)) < _MAX_MAGNITUDE:
        return number
    return None


def has_number_within(item: Item, name: str, bounds: Bounds) -> bool:
    """Return whether a value of `item` for the attribute `name` is a number within `bounds`."""
    minimum, maximum = bounds
    numbers = map(parse_numeric_text, get_normalized_values(item, name))
    return any(number is not None and minimum <= number <= maximum for number in numbers)


class ClauseMatcher:
    """Tests one catalogue row at a time against `clause`."""

    def __init__(self, clause: Clause) -> None:
        self.clause = clause
        self._values = set(map(normalize_value, clause.values))

    def matches_item(self, item: Item | None) -> bool:
        """Return whether `item` satisfies the clause. `None` is an item without attributes."""
        name, _, bounds, is_negated = self.clause
        if item is None:
            return is_negated
        if bounds is not None:
            return has_number_within(item, name, bounds) != is_negated
        return self._values.isdisjoint(get_normalized_values(item, name)) == is_negated
