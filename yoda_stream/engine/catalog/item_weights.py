"""The weight that blocks and boosts give to one item."""

import math
from collections.abc import Iterator

from yoda_stream.domain.attributes import get_normalized_values, has_number_within, normalize_value
from yoda_stream.domain.types import Item
from yoda_stream.engine.catalog.blocklist import Blocklist
from yoda_stream.settings.rules import RuleSet

_MIN_WEIGHT = 1e-9
_MAX_WEIGHT = 1e9


class ItemWeigher:
    """Applies the blocks and boosts of `rules`."""

    def __init__(self, rules: RuleSet) -> None:
        self.blocklist = Blocklist(rules.block_items, rules.get_block_clauses())
        self._id_factors = rules.boost_items
        self._value_factors = {
            name: {normalize_value(value): factor for value, factor in boosts.items()}
            for name, boosts in rules.boost.items()
            if isinstance(boosts, dict)
        }
        self._range_factors = [
            (name, boost.bounds, boost.factor)
            for name, boosts in rules.boost.items()
            if isinstance(boosts, list)
            for boost in boosts
        ]

    def compute_weight(self, item_id: str, row: Item | None) -> float:
        """Return 0 if `item_id` is blocked, else the product of its boosts. `row` is its row."""
        if self.blocklist.find_blocking_fields(item_id, row):
            return 0
        weight = math.prod(factor for _, factor in self.find_boosts(item_id, row))
        return min(max(weight, _MIN_WEIGHT), _MAX_WEIGHT)

    def find_boosts(self, item_id: str, row: Item | None) -> Iterator[tuple[str | None, float]]:
        """Yield the attribute (`None` for an id) and factor of each boost of `item_id` or `row`."""
        if item_id in self._id_factors:
            yield None, self._id_factors[item_id]
        if row is None:
            return
        if row.group_id in self._id_factors and row.group_id != item_id:
            yield None, self._id_factors[row.group_id]
        for name, factors in self._value_factors.items():
            for value in factors.keys() & get_normalized_values(row, name):
                yield name, factors[value]
        for name, bounds, factor in self._range_factors:
            if has_number_within(row, name, bounds):
                yield name, factor
