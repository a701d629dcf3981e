"""Conditional rules compiled to arrays.

Conditional rule `i` owns bit `i` of a *condition mask*. A rule with a mask of 0 always applies.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from yoda_stream.domain.attributes import ClauseMatcher
from yoda_stream.domain.types import Item
from yoda_stream.engine.catalog.item_weights import ItemWeigher
from yoda_stream.kernels.array_types import Int64Array
from yoda_stream.kernels.growable_array import GrowableArray
from yoda_stream.kernels.jit import inline
from yoda_stream.settings.filters import parse_filter
from yoda_stream.settings.rules import ID_FIELDS, ConditionalRules, Rules, RuleSet

ITEM_CONDITIONS = np.dtype(
    [
        ("activates", "i8"),  # the conditions whose `when` the item matches
        ("blocked_by", "i8"),  # the conditions that block the item
    ]
)


def list_rule_sets(rules: Rules) -> list[tuple[int, RuleSet]]:
    """Return `rules` and each of its conditional rules, with their condition masks."""
    return [(0, rules), *((1 << index, rule) for index, rule in enumerate(rules.conditional))]


@inline
def is_active(rule_mask: int, active_mask: int) -> bool:
    """Return whether a rule with `rule_mask` applies to a list with `active_mask`."""
    return rule_mask & active_mask == rule_mask


class WhenMatcher:
    """Tests items against `when`, in which `item_id` and `group_id` match exactly."""

    def __init__(self, when: Mapping[str, Any]) -> None:
        clauses = parse_filter(when)
        self._id_clauses = [
            (clause.name, set(map(str, clause.values)), clause.is_negated)
            for clause in clauses
            if clause.name in ID_FIELDS
        ]
        self._matchers = [ClauseMatcher(each) for each in clauses if each.name not in ID_FIELDS]

    def matches_item(self, item_id: str, row: Item | None) -> bool:
        """Return whether `item_id`, whose catalogue row is `row`, satisfies every clause."""
        for name, ids, is_negated in self._id_clauses:
            value = item_id if name == "item_id" else row and row.group_id
            if (value in ids) == is_negated:
                return False
        return all(matcher.matches_item(row) for matcher in self._matchers)


class CompiledConditions:
    """What each item activates, and how it is blocked and boosted, under `rules`."""

    def __init__(self, rules: Sequence[ConditionalRules]) -> None:
        self._rules = rules
        self._matchers = [WhenMatcher(rule.when) for rule in rules]
        self._weighers = list(map(ItemWeigher, rules))
        self._boosting_indices = [index for index, rule in enumerate(rules) if rule.has_boosts]
        self.boost_masks = np.array([1 << index for index in self._boosting_indices], np.int64)
        """The condition mask of each column of `boosts`."""
        self.boosts = GrowableArray(np.zeros((0, len(self.boost_masks)), np.float32))
        self.items = GrowableArray(np.zeros(0, ITEM_CONDITIONS))
        """By code; empty if there is no conditional rule."""

    def reserve_capacity(self, code_count: int) -> None:
        """Grow `items` and `boosts` to hold `code_count` codes."""
        if self._rules:
            self.items.reserve_rows(code_count)
            self.boosts.reserve_rows(code_count)

    def evaluate_items(
        self, codes: Int64Array, item_ids: Sequence[str], rows: Sequence[Item | None]
    ) -> None:
        """Apply the rules to `codes`, which have `item_ids` and the catalogue `rows`."""
        if not self._rules:
            return
        records = np.zeros(len(codes), ITEM_CONDITIONS)
        has_row = np.array([row is not None for row in rows])
        for index, rule in enumerate(self._rules):
            is_match = np.array(
                list(map(self._matchers[index].matches_item, item_ids, rows, strict=True))
            )
            weights = np.array(
                list(map(self._weighers[index].compute_weight, item_ids, rows, strict=True))
            )
            is_blocked = (weights == 0) | (~has_row & bool(rule.catalog_only))
            records["activates"][is_match] |= 1 << index
            records["blocked_by"][is_blocked] |= 1 << index
            if rule.has_boosts:
                self.boosts.array[codes, self._boosting_indices.index(index)] = weights
        self.items.array[codes] = records
