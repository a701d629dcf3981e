"""The checks that a feed must pass before it is published without `--force`."""

import collections
from fractions import Fraction

from yoda_stream.domain.types import Item
from yoda_stream.engine.catalog.blocklist import Blocklist
from yoda_stream.engine.catalog.rule_terms import list_all_rules
from yoda_stream.errors import InputError
from yoda_stream.inputs.records.outcomes import format_value
from yoda_stream.settings import Settings
from yoda_stream.settings.filters import Clause, parse_filter

_MAX_OFF_SALE_FRACTION = Fraction(1, 5)


class FeedGuard:
    """Compares each item's published row with its new row, under the rules of `settings`."""

    def __init__(self, settings: Settings) -> None:
        self.available_count = 0
        """Published items that are available and that no general rule blocks."""
        self.off_sale_ids: list[str] = []
        """Those of them that the push retires, makes unavailable or blocks."""
        rules = settings.rules
        self._general_blocklist = Blocklist(rules.block_items, rules.get_block_clauses())
        blocked_ids, clauses = _collect_protections(settings)
        self._full_blocklist = Blocklist(blocked_ids, clauses)
        self._rule_names = {clause.name: "a block rule" for clause in clauses}
        """By attribute, what reads it."""
        for placement in settings.placements.values():
            for clause in parse_filter(placement.filter):
                self._rule_names[clause.name] = "a placement's filter"
        self._blocked_attributes = set(self._rule_names)
        self._has_available_row = False
        self._has_new_row = False
        self._feed_attributes: set[str] = set()
        self._dropped_ids = collections.defaultdict[str, list[str]](list)
        """By field that a block rule reads: the items that lose it."""
        self._unblocking_fields: set[str] = set()
        """The fields that an item loses while its value is blocked."""

    def add_listed(self, old: Item | None, new: Item) -> None:
        """Count the feed's row `new`. `old` is the item's published row, if any."""
        self._has_available_row |= new.available
        self._feed_attributes.update(self._blocked_attributes.intersection(new.attributes))
        if old is None:
            self._has_new_row = True
            return
        self._count_availability(old, new)
        is_deletion = new == Item(new.item_id, available=False)
        if new is not old and not is_deletion:
            blocking_fields = self._full_blocklist.find_blocking_fields(old.item_id, old)
            dropped = (old.attributes.keys() - new.attributes.keys()) & self._blocked_attributes
            if "group_id" in blocking_fields and new.group_id is None:
                dropped.add("group_id")
            self._unblocking_fields.update(dropped.intersection(blocking_fields))
            for name in dropped:
                self._dropped_ids[name].append(old.item_id)

    def add_unlisted(self, old: Item | None, is_retired: bool) -> None:
        """Count the published row `old` that the feed lacks; `is_retired` if it is retired."""
        if old is not None:
            self._count_availability(old, None if is_retired else old)

    def check_feed(self) -> None:
        """Raise `InputError` with every reason to refuse the feed, if there is one."""
        reasons = [
            f"drops {format_value(name)}, which {self._rule_names.get(name, 'a block rule')} "
            f"reads, from {len(item_ids):,} items, such as {format_value(item_ids[0])}"
            for name, item_ids in self._dropped_ids.items()
            if name in self._unblocking_fields or name not in self._feed_attributes
        ]
        if len(self.off_sale_ids) > _MAX_OFF_SALE_FRACTION * self.available_count:
            reasons.append(
                f"takes {len(self.off_sale_ids):,} of the {self.available_count:,} available items "
                f"off sale, such as {format_value(self.off_sale_ids[0])} "
                f"(the limit is {_MAX_OFF_SALE_FRACTION:.0%})"
            )
        if self._has_new_row and not (self._has_available_row or self.available_count):
            reasons.append("has no available item, and neither has the catalogue")
        if reasons:
            raise InputError(
                f"nothing was published: this feed {', and '.join(reasons)}; "
                "if that is intended, run `catalog push` with --force"
            )

    def _count_availability(self, old: Item, new: Item | None) -> None:
        if self._is_on_sale(old):
            self.available_count += 1
            if new is not old and not (new and self._is_on_sale(new)):
                self.off_sale_ids.append(old.item_id)

    def _is_on_sale(self, row: Item) -> bool:
        return row.available and not self._general_blocklist.find_blocking_fields(row.item_id, row)


def _collect_protections(settings: Settings) -> tuple[set[str], list[Clause]]:
    """Return the ids and clauses whose match, under `settings`, keeps an item out of some list."""
    ids: set[str] = set()
    clauses: list[Clause] = []
    for rules in list_all_rules(settings):
        for rule_set in (rules, *rules.conditional):
            ids |= rule_set.block_items
            clauses += rule_set.get_block_clauses()
        for rule in rules.conditional:
            if rule.block or rule.block_items:
                clauses += [clause for clause in parse_filter(rule.when) if not clause.is_negated]
    for placement in settings.placements.values():
        negations = [clause for clause in parse_filter(placement.filter) if clause.is_negated]
        clauses += [clause._replace(is_negated=False) for clause in negations]
    return ids, clauses
