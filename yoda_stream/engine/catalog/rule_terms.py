"""The ids, attributes and values that settings name, and the items that have them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from yoda_stream.domain.attributes import get_normalized_values, has_number_within, normalize_value
from yoda_stream.domain.types import Item
from yoda_stream.settings import Settings
from yoda_stream.settings.filters import Bounds, Clause, FilterValue, parse_filter
from yoda_stream.settings.rules import ID_FIELDS, Rules, RuleSet

RULE_KINDS = (
    "block_items",
    "block",
    "boost",
    "boost_items",
    "cap",
    "same",
    "pin",
    "when",
    "filter",
    "exclude_items",
)


class RuleTerm(NamedTuple):
    """One id, attribute, attribute value or range that a rule of `kind` names."""

    kind: str
    name: str
    """An item or group id if `is_id`, otherwise an attribute."""
    value: FilterValue | None = None
    """As it is written in the settings."""
    bounds: Bounds | None = None
    is_id: bool = False

    def __str__(self) -> str:
        if self.bounds:
            return f"{self.kind}: {self.name} {self.format_bounds()}"
        suffix = "" if self.value is None else f" = {normalize_value(self.value)}"
        return f"{self.kind}: {self.name}{suffix}"

    def format_bounds(self) -> str:
        """Return `bounds` as text."""
        return "from {:g} to {:g}".format(*self.bounds or ())


class TermMatcher:
    """Finds those of `terms` that an item has."""

    def __init__(self, terms: Iterable[RuleTerm]) -> None:
        self._by_id = defaultdict[str | None, list[RuleTerm]](list)
        self._by_value = defaultdict[tuple[str, str | None], list[RuleTerm]](list)
        self._ranges: list[tuple[RuleTerm, Bounds]] = []
        for term in terms:
            if term.is_id:
                self._by_id[term.name].append(term)
            elif term.bounds:
                self._ranges.append((term, term.bounds))
            else:
                value = None if term.value is None else normalize_value(term.value)
                self._by_value[term.name, value].append(term)
        self._attributes = {name for name, _ in self._by_value}

    def find_terms(self, item_id: str, row: Item | None) -> list[RuleTerm]:
        """Return the terms that `item_id` matches. `row` is its catalogue row, if any."""
        terms = list(self._by_id.get(item_id, ()))
        if row is None:
            return terms
        terms += self._by_id.get(row.group_id, ())
        for name in self._attributes.intersection(row.attributes):
            for value in (None, *get_normalized_values(row, name)):
                terms += self._by_value.get((name, value), ())
        terms += [
            term for term, bounds in self._ranges if has_number_within(row, term.name, bounds)
        ]
        return terms


def list_all_rules(settings: Settings) -> list[Rules]:
    """Return the general rules of `settings`, and those of each placement and experiment arm."""
    arms = [arm for experiment in settings.experiments.values() for arm in experiment.arms.values()]
    return [
        settings.rules,
        *(placement.rules for placement in settings.placements.values()),
        *(arm.rules for arm in arms),
    ]


def extract_terms(settings: Settings) -> list[RuleTerm]:
    """Return the distinct terms of the rules and placements in `settings`."""
    terms: list[RuleTerm] = []
    for rules in list_all_rules(settings):
        terms += _extract_rule_terms(rules)
        for rule in rules.conditional:
            terms += _extract_clause_terms("when", parse_filter(rule.when))
            terms += _extract_rule_terms(rule)
    for placement in settings.placements.values():
        terms += _extract_clause_terms("filter", parse_filter(placement.filter))
        terms += _extract_id_terms("exclude_items", placement.exclude_items)
    return list(dict.fromkeys(terms))


def _extract_rule_terms(rules: RuleSet) -> Iterator[RuleTerm]:
    yield from _extract_id_terms("block_items", rules.block_items)
    yield from _extract_id_terms("boost_items", rules.boost_items)
    yield from _extract_id_terms("pin", [pin.item_id for pin in rules.pin])
    yield from _extract_clause_terms("block", rules.get_block_clauses())
    for name, boosts in rules.boost.items():
        if isinstance(boosts, dict):
            yield from (RuleTerm("boost", name, value) for value in boosts)
        else:
            yield from (RuleTerm("boost", name, bounds=boost.bounds) for boost in boosts)
    yield from (RuleTerm("cap", name) for name in rules.cap)
    yield from (RuleTerm("same", name) for name in rules.same)


def _extract_id_terms(kind: str, ids: Iterable[str]) -> list[RuleTerm]:
    return [RuleTerm(kind, item_id, is_id=True) for item_id in sorted(ids)]


def _extract_clause_terms(kind: str, clauses: Sequence[Clause]) -> Iterator[RuleTerm]:
    for name, values, bounds, _ in clauses:
        if kind == "when" and name in ID_FIELDS:
            yield from _extract_id_terms(kind, map(str, values))
        elif bounds:
            yield RuleTerm(kind, name, bounds=bounds)
        else:
            yield from (RuleTerm(kind, name, value) for value in values)
