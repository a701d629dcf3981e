"""Promotions: the pins and the boosts by id, which add an item that the scorer did not offer."""

from datetime import datetime

import numpy as np

from yoda_stream.engine.catalog.conditions import list_rule_sets
from yoda_stream.engine.catalog.item_table import NOT_IN_CATALOG, ItemTable
from yoda_stream.limits import MAX_PROMOTED_ITEMS
from yoda_stream.settings.rules import Rules

UNPINNED = 0
PROMOTION = np.dtype(
    [
        ("code", "i4"),  # of an item or a group; 0 if the id is unknown
        ("variant", "i4"),  # scratch: the code to show in the current list, or 0
        ("position", "i8"),  # from 1; UNPINNED for a boost
        ("start_ms", "i8"),
        ("end_ms", "i8"),
        ("condition_mask", "i8"),
    ]
)
_TIME_RANGE = np.iinfo(np.int64)


class CompiledPromotions:
    """`records` has the pins of `rules` by position, then the strongest boosts by id."""

    def __init__(self, rules: Rules) -> None:
        rule_sets = list_rule_sets(rules)
        # At one position, conditional pins come first, and a placement's before general ones.
        pins = [(pin, mask) for mask, rule in reversed(rule_sets) for pin in rule.pin]
        pins.sort(key=lambda pair: pair[0].position)
        boosts = sorted(
            (-factor, item_id, mask)
            for mask, rule in rule_sets
            for item_id, factor in rule.boost_items.items()
            if factor > 1
        )[:MAX_PROMOTED_ITEMS]
        self._ids = [pin.item_id for pin, _ in pins] + [item_id for _, item_id, _ in boosts]
        self.records = np.zeros(len(self._ids), PROMOTION)
        self.records["condition_mask"] = [mask for *_, mask in (*pins, *boosts)]
        self.records["start_ms"] = _TIME_RANGE.min
        self.records["end_ms"] = _TIME_RANGE.max
        for record, (pin, _) in zip(self.records, pins, strict=False):
            record["position"] = pin.position
            if pin.start:
                record["start_ms"] = _to_epoch_ms(pin.start)
            if pin.end:
                record["end_ms"] = _to_epoch_ms(pin.end)

    def resolve_ids(self, items: ItemTable) -> None:
        """Look up the promoted ids in `items`. An item with a row precedes a group of that id."""
        if self._ids:
            item_codes = items.find_codes(self._ids)
            group_codes = items.find_codes(self._ids, are_groups=True)
            is_group = (items.table["status"][item_codes] <= NOT_IN_CATALOG) & (group_codes > 0)
            self.records["code"] = np.where(is_group, group_codes, item_codes)


def _to_epoch_ms(time: datetime) -> int:
    return round(time.timestamp() * 1000)
