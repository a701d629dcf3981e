"""The item table as one model and one set of settings see it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from yoda_stream.domain.feature_matrix import CART, PURCHASE, VIEW
from yoda_stream.engine.catalog.change_queue import ChangeQueue, drain_codes, merge_codes
from yoda_stream.engine.catalog.coverage import CatalogCoverage
from yoda_stream.engine.catalog.included_fields import IncludedFields
from yoda_stream.engine.catalog.item_table import NOT_IN_CATALOG, ItemTable
from yoda_stream.engine.catalog.popularity_tiers import PopularityTiers
from yoda_stream.engine.catalog.products import (
    LINK,
    ProductIndex,
    find_leading_variants,
    link_variant_groups,
)
from yoda_stream.engine.catalog.rebuild_task import RebuildTask, Step, plan_batches
from yoda_stream.engine.catalog.rules import CompiledRules
from yoda_stream.kernels.array_types import Array, Int32Array, Int64Array
from yoda_stream.kernels.growable_array import GrowableArray
from yoda_stream.models.scorer import Scorer
from yoda_stream.settings import Settings
from yoda_stream.settings.experiments import STREAM_PLACEMENT
from yoda_stream.settings.filters import Clause, parse_filter
from yoda_stream.settings.rules import Placement
from yoda_stream.settings.strategies import UNPADDED_STRATEGIES, Objective, Strategy

ON_SCREEN = 1 << 3
"""A bit of a snapshot cell's `kinds`, above those of the event kinds."""
_EXCLUDED_KINDS = {
    "none": 0,
    "current": ON_SCREEN | 1 << PURCHASE,
    "seen": 1 << VIEW | 1 << CART | 1 << PURCHASE,
}
_CODES_PER_STEP = 4096
_ROWS_PER_STEP = 512  # Decoding a catalogue row costs about ten times as much as a code.


@dataclass(frozen=True)
class ResolvedPlacement:
    """A placement with its defaults applied and its rules compiled."""

    rules: CompiledRules
    top: int
    excluded_kinds: int
    """A bit mask of event kinds and `ON_SCREEN`. Products of matching cells are not listed."""
    allows_repeats: bool
    strategy: Strategy
    objective: Objective
    clauses: Sequence[Clause]
    excluded_ids: Sequence[str]


class CatalogView:
    """Products, compiled rules and included fields for one scorer and one `Settings`.

    A view is usable after the steps of `plan_model_import` and `plan_full_refresh` have run.

    Args:
        items: The item table, which all views share.
        scorer: The scorer whose model defines the product ids.
        settings: The source of rules, placements and included fields.
        is_scorer_updater: Returns whether a view must send catalogue rows to its scorer.
    """

    def __init__(
        self,
        items: ItemTable,
        scorer: Scorer,
        settings: Settings,
        is_scorer_updater: Callable[[CatalogView], bool],
    ) -> None:
        self.items = items
        self.scorer = scorer
        self._scorers = [scorer, *scorer.strategy_scorers.values()]
        self.settings = settings
        self.model_row_count = scorer.model.items.n_rows
        self.included_fields = IncludedFields(settings.include)
        self.popularity_tiers = PopularityTiers(self.model_row_count)
        self._links = GrowableArray(np.zeros(1, LINK))
        self._first_group = GrowableArray(np.zeros(1, np.int32))
        self._marks = GrowableArray(np.zeros(1, np.int32))
        self.products = self._bind_products()
        """Valid while `pending_codes` is empty."""
        self.rule_sets: list[CompiledRules] = []
        placements = [(None, Placement()), *settings.placements.items()]
        self.placements = {name: self._resolve_placement(value) for name, value in placements}
        self.arm_placements = {
            name: [self._resolve_placement(arm.apply_to(value)) for arm in experiment.arms.values()]
            for name, value in placements
            for experiment in settings.experiments.values()
            if experiment.covers_placement(name or STREAM_PLACEMENT)
        }
        """Each placement that is in an experiment, as each arm changes it."""
        self.pending_codes: ChangeQueue = []
        self._is_scorer_updater = is_scorer_updater
        self._is_known_to_scorer = GrowableArray(np.zeros(1, bool))
        self._coverage = CatalogCoverage(scorer.model.items.popularity)
        self._reads_rows = bool(settings.include) or any(
            rule_set.reads_rows for rule_set in self.rule_sets
        )

    def get_product_ids(self, codes: Array) -> Int32Array:
        """Return the product id of each of the item `codes`."""
        product_ids: Int32Array = self.products.links["product"][codes]
        return product_ids

    def plan_model_import(self) -> list[Step]:
        """Return the steps that allocate the arrays and give each item of the model a code."""
        sizes = range(_CODES_PER_STEP, self.model_row_count + self.items.n_codes, _CODES_PER_STEP)
        model_rows = self.scorer.model.items.get_rows()
        starts = range(0, len(model_rows), _CODES_PER_STEP)
        return [
            *(partial(self._reserve_capacity, size) for size in sizes),
            *(partial(self._import_model_items, model_rows, start) for start in starts),
        ]

    def plan_full_refresh(self) -> list[Step]:
        """Return the steps that evaluate every item, then the changes queued in the meantime."""
        self._grow_arrays()
        return [*self._plan_refresh(np.arange(1, self.items.n_codes)), self._plan_catch_up]

    def apply_pending_changes(self) -> None:
        """Evaluate the items in `pending_codes` until none is left."""
        while self.pending_codes:
            RebuildTask(self._plan_refresh(drain_codes(self.pending_codes))).run_to_completion()

    def _resolve_placement(self, placement: Placement) -> ResolvedPlacement:
        general_rules = self.settings.rules
        if placement.strategy in UNPADDED_STRATEGIES:
            general_rules = general_rules.remove_pins()
        rules = general_rules.merge_with(placement.rules)
        rule_set = next((other for other in self.rule_sets if other.rules == rules), None)
        if rule_set is None:
            rule_set = CompiledRules(rules)
            self.rule_sets.append(rule_set)
        exclude = placement.exclude or self.settings.exclude
        excluded_kinds = _EXCLUDED_KINDS[exclude]
        if placement.exclude_basket or placement.strategy == "bought_together":
            excluded_kinds |= 1 << CART
        if placement.strategy in ("bought_together", "similar"):
            excluded_kinds |= ON_SCREEN
        top = placement.top or self.settings.top
        return ResolvedPlacement(
            rule_set,
            top,
            excluded_kinds,
            allows_repeats=exclude != "seen",
            strategy=placement.strategy,
            objective=placement.get_objective(),
            clauses=parse_filter(placement.filter),
            excluded_ids=list(placement.exclude_items),
        )

    def _grow_arrays(self) -> None:
        self._reserve_capacity(self.model_row_count + self.items.n_codes)

    def _bind_products(self) -> ProductIndex:
        return ProductIndex(
            items=self.items.table,
            text=self.items.text.data,
            links=self._links.array,
            first_group=self._first_group.array,
            marks=self._marks.array,
        )

    def _reserve_capacity(self, product_count: int) -> None:
        code_count = min(product_count, self.items.n_codes)
        self._links.reserve_rows(code_count)
        self.popularity_tiers.reserve_capacity(code_count)
        for array in (self._first_group, self._marks, self._is_known_to_scorer):
            array.reserve_rows(product_count)
        self.products = self._bind_products()
        for rule_set in self.rule_sets:
            rule_set.reserve_capacity(code_count, product_count)
        for scorer in self._scorers:
            scorer.reserve_ids(product_count)

    def _import_model_items(self, model_rows: Array, start: int) -> None:
        batch = slice(start, start + _CODES_PER_STEP)
        codes = self.items.intern_ids(self.scorer.model.items.item_ids[batch])
        self._grow_arrays()
        self.products.links["position"][codes] = start + 1 + np.arange(len(codes))
        self.products.links["row"][codes] = model_rows[batch]
        self._record_coverage(codes)

    def _plan_catch_up(self) -> list[Step]:
        if sum(map(len, self.pending_codes)) <= _ROWS_PER_STEP:
            return []
        return [*self._plan_refresh(drain_codes(self.pending_codes)), self._plan_catch_up]

    def _plan_refresh(self, codes: Int64Array) -> list[Step]:
        """An item that changes between the steps is refreshed again, through `pending_codes`."""
        batch_size = _ROWS_PER_STEP if self._reads_rows else _CODES_PER_STEP
        return [
            *plan_batches(self._evaluate_items, codes, batch_size),
            *plan_batches(self._link_products, codes, _CODES_PER_STEP),
        ]

    def _evaluate_items(self, codes: Int64Array) -> None:
        self._grow_arrays()
        self._refresh_coverage(codes)
        rows = self.items.get_rows(codes) if self._reads_rows else []
        self.included_fields.update_items(self.items.n_codes, codes, rows)
        for rule_set in self.rule_sets:
            rule_set.evaluate_items(self.items, codes, rows, self._coverage.is_sufficient)

    def _record_coverage(self, codes: Int64Array) -> None:
        positions = self.products.links["position"][codes]
        is_leading = (positions > 0) & (positions <= self.model_row_count)
        is_covered = self.items.table["status"][codes[is_leading]] != NOT_IN_CATALOG
        self._coverage.record_rows(positions[is_leading] - 1, is_covered)

    def _refresh_coverage(self, codes: Int64Array) -> None:
        """Record `codes`; queue every item without a row if coverage crosses its threshold."""
        was_sufficient = self._coverage.is_sufficient
        self._record_coverage(codes)
        if self._coverage.is_sufficient != was_sufficient:
            statuses = self.items.table["status"][: self.items.n_codes]
            self.pending_codes.append(np.flatnonzero(statuses == NOT_IN_CATALOG))

    def _link_products(self, codes: Int64Array) -> list[Step]:
        self._grow_arrays()
        buffer = np.empty(2 * len(codes), np.int64)
        count = link_variant_groups(self.products, self.model_row_count, codes, buffer)
        changed_products = merge_codes(buffer[:count])
        self.popularity_tiers.update_products(self.products, changed_products)
        for rule_set in self.rule_sets:
            rule_set.update_eligible_products(self.products, changed_products)
        cold_start_products = changed_products[changed_products >= self.model_row_count]
        return plan_batches(self._update_scorer, cold_start_products, _CODES_PER_STEP)

    def _update_scorer(self, product_ids: Int64Array) -> None:
        """Send the scorer the catalogue rows of `product_ids`, which have no row in its model."""
        self._grow_arrays()
        codes = np.empty_like(product_ids)
        find_leading_variants(self.products, product_ids, codes)
        in_catalog = codes > 0
        removed_ids = product_ids[self._is_known_to_scorer.array[product_ids] & ~in_catalog]
        self._is_known_to_scorer.array[product_ids] = in_catalog
        if not self._is_scorer_updater(self):
            return
        if len(removed_ids):
            for scorer in self._scorers:
                scorer.remove_items(removed_ids.astype(np.int32))
        if in_catalog.any():
            rows = self.items.get_batch(codes[in_catalog])
            for scorer in self._scorers:
                scorer.add_items(product_ids[in_catalog].astype(np.int32), rows)
