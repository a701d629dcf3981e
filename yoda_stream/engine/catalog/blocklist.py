"""Matching items against the `block_items` and `block` rules."""

from collections.abc import Collection, Iterable

from yoda_stream.domain.attributes import ClauseMatcher
from yoda_stream.domain.types import Item
from yoda_stream.settings.filters import Clause


class Blocklist:
    """Blocks the item and group `ids`, and each item that satisfies any of `clauses`."""

    def __init__(self, ids: Collection[str], clauses: Iterable[Clause]) -> None:
        self._ids = ids
        self._matchers = list(map(ClauseMatcher, clauses))

    def find_blocking_fields(self, item_id: str, row: Item | None) -> list[str]:
        """Return the fields whose values block `item_id`. `row` is its catalogue row, if any."""
        fields = ["item_id"] if item_id in self._ids else []
        if row is not None:
            if row.group_id in self._ids:
                fields.append("group_id")
            for matcher in self._matchers:
                if matcher.matches_item(row):
                    fields.append(matcher.clause.name)
        return fields
