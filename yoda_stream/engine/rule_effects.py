"""Compares a list with the scorer's own ranking, and names the rule behind each difference."""

from collections import Counter
from typing import TypedDict

import numpy as np

from yoda_stream.domain.attributes import ClauseMatcher, get_normalized_values
from yoda_stream.domain.types import Item
from yoda_stream.engine.catalog.conditions import is_active, list_rule_sets
from yoda_stream.engine.catalog.item_table import AVAILABLE, DELETED, NOT_IN_CATALOG
from yoda_stream.engine.catalog.item_weights import ItemWeigher
from yoda_stream.engine.catalog.products import find_leading_variants
from yoda_stream.engine.ranking import DEFAULT_CANDIDATE_COUNT, Ranker
from yoda_stream.models.scorer import PINNED, Candidates


class RuleEffect(TypedDict):
    """Positions count from 1, and are null for an item that is absent."""

    item_id: str
    model_position: int | None
    position: int | None
    rules: list[str]


def trace_rule_effects(ranker: Ranker, top: int) -> list[RuleEffect]:
    """Return what rules did to the first list of `ranker`, which was cut at `top` items."""
    return _RuleTracer(ranker).trace_list(top)


class _RuleTracer:
    def __init__(self, ranker: Ranker) -> None:
        self._queries = ranker.queries
        self._selector = ranker.selector
        self._view = ranker.selector.view
        self._placement = ranker.selector.placement
        self._entries = ranker.lists.entries[0, : ranker.lists.counts[0]]
        self._rows = self._view.items.get_rows(self._entries["code"])
        snapshots = ranker.selector.snapshots
        self._cells = snapshots.cells[: snapshots.rows[0]["cells_end"]]
        (self._trigger_row,) = self._view.items.get_rows(snapshots.rows["trigger"][:1])
        active_mask = ranker.selector.get_active_conditions()
        self._rule_sets = [
            (f"conditional rule {index}, " if mask else "", rules, ItemWeigher(rules))
            for index, (mask, rules) in enumerate(list_rule_sets(self._placement.rules.rules))
            if is_active(mask, active_mask)
        ]

    def trace_list(self, top: int) -> list[RuleEffect]:
        model_products = self._rank_without_rules()
        model_positions = {product: index for index, product in enumerate(model_products, 1)}
        effects = []
        entries = self._entries[["code", "product", "source"]].tolist()
        for position, (code, product, source) in enumerate(entries, 1):
            item_id = self._view.items.names[code]
            rules = self._name_boosts(item_id, self._rows[position - 1])
            if source == PINNED:
                rules = ["pin"]
            if rules:
                effects.append(
                    RuleEffect(
                        item_id=item_id,
                        model_position=model_positions.get(product),
                        position=position,
                        rules=rules,
                    )
                )
        listed_products = set(self._entries["product"].tolist())
        for position, product in enumerate(model_products[:top], 1):
            if product not in listed_products and (code := self._find_variant(product)):
                item_id = self._view.items.names[code]
                rules = self._name_causes(product, code) or ["displaced by other items"]
                effects.append(
                    RuleEffect(item_id=item_id, model_position=position, position=None, rules=rules)
                )
        return effects

    def _rank_without_rules(self) -> list[int]:
        """Return the scorer's products, without those that the page itself excludes."""
        candidates = Candidates.allocate(1, DEFAULT_CANDIDATE_COUNT)
        queries = self._queries._replace(eligible=np.ones_like(self._queries.eligible))
        self._view.scorer.get_strategy_scorer(queries.strategy).score_queries(queries, candidates)
        excluded_cells = self._cells[self._cells["kinds"] & self._placement.excluded_kinds != 0]
        excluded = set(self._view.get_product_ids(excluded_cells["item"]).tolist())
        products = candidates.ids[0, : candidates.counts[0]].tolist()
        return [product for product in products if product not in excluded]

    def _find_variant(self, product: int) -> int:
        """Return the code that stands for `product`: an eligible variant if it has one."""
        view = self._view
        codes = np.empty(1, np.int64)
        find_leading_variants(view.products, np.array([product]), codes)
        default_code = self._placement.rules.arrays.default_variants[product]
        first_code = view.items.table["first_member"][view.products.first_group[product]]
        return int(default_code or codes[0] or first_code)

    def _name_causes(self, product: int, code: int) -> list[str]:
        """Return each reason that keeps `product`, shown as `code`, out of the list."""
        items = self._view.items
        item_id = items.names[code]
        (row,) = items.get_rows(np.array([code]))
        status = items.table["status"][code]
        if status not in (AVAILABLE, NOT_IN_CATALOG):
            return ["deleted from the catalogue" if status == DELETED else "out of stock"]
        causes = []
        if product in self._selector.constraints.excluded_products:
            causes.append("exclude_items")
        for prefix, _, weigher in self._rule_sets:
            for name in dict.fromkeys(weigher.blocklist.find_blocking_fields(item_id, row)):
                is_id = name in ("item_id", "group_id")
                causes.append(prefix + ("block_items" if is_id else f"block: {name}"))
        if not causes and not self._placement.rules.arrays.weights[code]:
            causes.append("catalog_only")
        for clause in self._selector.clauses:
            if not ClauseMatcher(clause).matches_item(row):
                causes.append(f"filter: {clause.name}")
        return causes or self._name_limits(row) or self._name_boosts(item_id, row)

    def _name_limits(self, row: Item | None) -> list[str]:
        causes = []
        for prefix, rules, _ in self._rule_sets:
            for name in rules.same:
                trigger_values = _get_values(self._trigger_row, name)
                if trigger_values and trigger_values.isdisjoint(_get_values(row, name)):
                    causes.append(f"{prefix}same: {name}")
            for name, limit in rules.cap.items():
                counts = Counter(
                    value for listed in self._rows for value in _get_values(listed, name)
                )
                if any(counts[value] >= limit for value in _get_values(row, name)):
                    causes.append(f"{prefix}cap: {name} = {limit}")
        return causes

    def _name_boosts(self, item_id: str, row: Item | None) -> list[str]:
        if self._placement.strategy == "recently_viewed":
            return []
        return [
            f"{prefix}{'boost_items' if name is None else f'boost: {name}'} x {factor:g}"
            for prefix, _, weigher in self._rule_sets
            for name, factor in weigher.find_boosts(item_id, row)
        ]


def _get_values(row: Item | None, name: str) -> set[str]:
    return get_normalized_values(row, name) if row else set()
