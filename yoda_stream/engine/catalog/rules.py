"""Rules compiled to arrays: eligibility, boost weights and backfill order."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from yoda_stream.domain.types import Item
from yoda_stream.engine.catalog.conditions import CompiledConditions, list_rule_sets
from yoda_stream.engine.catalog.item_table import AVAILABLE, NOT_IN_CATALOG, ItemTable
from yoda_stream.engine.catalog.item_weights import ItemWeigher
from yoda_stream.engine.catalog.products import (
    RANK_BITS,
    ProductIndex,
    choose_preferred_variant,
    get_next_variant,
)
from yoda_stream.engine.catalog.promotions import CompiledPromotions
from yoda_stream.engine.catalog.value_sets import (
    ValueSetPool,
    count_values,
    get_set_hash,
    get_value_hash,
)
from yoda_stream.kernels.array_types import (
    Float32Array,
    Int32Array,
    Int64Array,
    RecordArray,
    UInt8Array,
)
from yoda_stream.kernels.binary_search import find_lower_bound
from yoda_stream.kernels.growable_array import GrowableArray
from yoda_stream.kernels.jit import inline, lean_kernel
from yoda_stream.settings.rules import Rules

SAME = 0
"""The limit that marks a `same` rule."""
_LIMIT = np.dtype([("count", "i8"), ("condition_mask", "i8")])
_VALUE_BITS = 63 - RANK_BITS
_MAX_ENTRIES_PER_CODE = 3
"""A single-valued code has at most two current entries, so pruning above this is amortized."""


class RuleArrays(NamedTuple):
    """The arrays of a `CompiledRules`, for kernels.

    Backfill entries are sorted by key: a rank, either alone or prefixed by the first rule: with
    each of the item's values for `same`, and with its whole set of values for a cap. One variant
    represents all those of its product that share a key. Stale entries stay until they are pruned,
    so readers must check them.
    """

    weights: Float32Array  # [code]: the boost, or 0 if the item is ineligible
    values: Int64Array  # [code, rule]: the handle of the attribute's set of values
    value_pool: Int64Array  # the records of a ValueSetPool
    limits: RecordArray  # _LIMIT[rule]: a cap or SAME; unconditional first, of those `same` first
    default_variants: Int32Array  # [product]: the code of the variant to show, or 0
    backfill_keys: Int64Array
    backfill_codes: Int32Array
    conditions: RecordArray  # ITEM_CONDITIONS[code]; empty without conditional rules
    promotions: RecordArray  # PROMOTION[]


class CompiledRules:
    """Eligibility, boost weights and backfill order under `rules`."""

    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.reads_rows = rules != Rules()
        rule_sets = list_rule_sets(rules)
        self.has_boosts = any(rule_set.has_boosts for _, rule_set in rule_sets)
        self.conditions = CompiledConditions(rules.conditional)
        self._promotions = CompiledPromotions(rules)
        self._weigher = ItemWeigher(rules)
        limits = [
            (name, count, mask)
            for mask, rule_set in rule_sets
            for name, count in (*dict.fromkeys(rule_set.same, SAME).items(), *rule_set.cap.items())
        ]
        self._compared_attributes = [name for name, _, _ in limits]
        self._limits = np.array([(count, mask) for _, count, mask in limits], _LIMIT)
        self._weights = GrowableArray(np.zeros(1, np.float32))
        self._values = GrowableArray(np.zeros((1, len(self._limits)), np.int64))
        self._value_pool = ValueSetPool()
        self._default_variants = GrowableArray(np.zeros(1, np.int32))
        self._eligible = GrowableArray(np.zeros(1, np.uint8))
        self._backfill_keys = GrowableArray(np.zeros(1, np.int64))
        self._backfill_codes = GrowableArray(np.zeros(1, np.int32))
        self.eligible: UInt8Array = self._eligible.array
        """1 for each product that has an eligible variant."""
        self.arrays = self._bind_arrays(0)

    def reserve_capacity(self, code_count: int, product_count: int) -> None:
        """Grow `arrays` and `eligible` to hold `code_count` codes and `product_count` products."""
        self._weights.reserve_rows(code_count)
        self._values.reserve_rows(code_count)
        self.conditions.reserve_capacity(code_count)
        self._default_variants.reserve_rows(product_count)
        self._eligible.reserve_rows(product_count)
        self.eligible = self._eligible.array[:product_count]
        self.arrays = self._bind_arrays(len(self.arrays.backfill_keys))

    def evaluate_items(
        self,
        items: ItemTable,
        codes: Int64Array,
        rows: Sequence[Item | None],
        catalog_covers_traffic: bool,
    ) -> None:
        """Apply the rules to `codes` of `items`. Their `rows` are needed only if `reads_rows`.

        `catalog_covers_traffic` is the value of the rule `catalog_only` where that is unset.
        """
        catalog_only = self.rules.catalog_only
        allows_unknown = not (catalog_covers_traffic if catalog_only is None else catalog_only)
        statuses = items.table["status"][codes]
        is_eligible = (statuses == AVAILABLE) | ((statuses == NOT_IN_CATALOG) & allows_unknown)
        self.arrays.weights[codes] = np.where(is_eligible, 1, 0)
        if self.reads_rows and len(codes):
            item_ids = items.names[codes].tolist()
            weights = list(map(self._weigher.compute_weight, item_ids, rows, strict=True))
            self.arrays.weights[codes] *= weights
            self.conditions.evaluate_items(codes, item_ids, rows)
            self._promotions.resolve_ids(items)
        for rule, name in enumerate(self._compared_attributes):
            values = [row.attributes.get(name) if row else None for row in rows]
            old_handles = self.arrays.values[codes, rule].tolist()
            handles = map(self._value_pool.store_values, values, old_handles, strict=True)
            self.arrays.values[codes, rule] = list(handles)
        if self.arrays.value_pool is not self._value_pool.records.array:
            self.arrays = self._bind_arrays(len(self.arrays.backfill_keys))

    def update_eligible_products(self, products: ProductIndex, product_ids: Int64Array) -> None:
        """Update the default variant and backfill entries of `product_ids` in `products`."""
        key_count = _choose_default_variants(products, self.arrays, self.eligible, product_ids)
        keys = np.empty(key_count, np.int64)
        codes = np.empty(key_count, np.int32)
        if new_count := _find_missing_entries(products, self.arrays, product_ids, keys, codes):
            keys, codes = _sort_distinct_entries(products, keys[:new_count], codes[:new_count])
            max_entries = _MAX_ENTRIES_PER_CODE * len(self.arrays.weights) + self._value_pool.length
            entry_count = _prune_entries(products, self.arrays, max_entries) + len(keys)
            self._backfill_keys.reserve_rows(entry_count)
            self._backfill_codes.reserve_rows(entry_count)
            self.arrays = self._bind_arrays(entry_count)
            _merge_entries(self.arrays.backfill_keys, self.arrays.backfill_codes, keys, codes)

    def _bind_arrays(self, entry_count: int) -> RuleArrays:
        return RuleArrays(
            weights=self._weights.array,
            values=self._values.array,
            value_pool=self._value_pool.records.array,
            limits=self._limits,
            default_variants=self._default_variants.array,
            backfill_keys=self._backfill_keys.array[:entry_count],
            backfill_codes=self._backfill_codes.array[:entry_count],
            conditions=self.conditions.items.array,
            promotions=self._promotions.records,
        )


def _sort_distinct_entries(
    products: ProductIndex, keys: Int64Array, codes: Int32Array
) -> tuple[Int64Array, Int32Array]:
    """Sort backfill entries, keeping one for each key and product."""
    product_ids = products.links["product"][codes]
    order = np.lexsort((product_ids, keys))
    keys = keys[order]
    product_ids = product_ids[order]
    is_first = np.ones(len(keys), bool)
    is_first[1:] = (keys[1:] != keys[:-1]) | (product_ids[1:] != product_ids[:-1])
    return keys[is_first], codes[order][is_first]


@inline
def has_indexed_rule(rules: RuleArrays) -> bool:
    """Return whether the first limit of `rules` is unconditional, and so prefixes backfill keys."""
    return len(rules.limits) > 0 and not rules.limits[0].condition_mask


@inline
def count_backfill_prefixes(rules: RuleArrays, code: int) -> int:
    """Return the number of key prefixes that `code` has under the first of `rules`."""
    if not has_indexed_rule(rules):
        return 0
    if rules.limits[0].count != SAME:
        return 1
    return count_values(rules.value_pool, rules.values[code, 0])


@inline
def get_backfill_prefix(rules: RuleArrays, code: int, index: int) -> int:
    """Return the key prefix of `code` at `index`, which is below `count_backfill_prefixes`."""
    if rules.limits[0].count == SAME:
        value_hash = get_value_hash(rules.value_pool, rules.values[code, 0], index)
    else:
        value_hash = get_set_hash(rules.value_pool, rules.values[code, 0])
    return int(1 + value_hash % ((1 << _VALUE_BITS) - 2)) << RANK_BITS


@lean_kernel
def _choose_default_variants(
    products: ProductIndex, rules: RuleArrays, eligible: UInt8Array, product_ids: Int64Array
) -> int:
    """Set `eligible` and the default variant of `product_ids`; count their backfill keys."""
    key_count = 0
    for product in product_ids:
        best_code = 0
        code = get_next_variant(products, product, 0)
        while code:
            if rules.weights[code]:
                best_code = choose_preferred_variant(products, code, best_code)
            key_count += 1 + count_backfill_prefixes(rules, code)
            code = get_next_variant(products, product, code)
        rules.default_variants[product] = best_code
        eligible[product] = 1 if best_code else 0
    return key_count


@lean_kernel
def _find_missing_entries(
    products: ProductIndex,
    rules: RuleArrays,
    product_ids: Int64Array,
    keys: Int64Array,
    codes: Int32Array,
) -> int:
    """Write the backfill entries that `product_ids` lack to `keys` and `codes`; count them."""
    count = 0
    for product in product_ids:
        code = get_next_variant(products, product, 0)
        while code:
            rank = products.links[code].rank
            if rank and rules.weights[code]:
                if not _reuse_entry(products, rules, rank, code):
                    keys[count] = rank
                    codes[count] = code
                    count += 1
                for prefix_index in range(count_backfill_prefixes(rules, code)):
                    key = get_backfill_prefix(rules, code, prefix_index) + rank
                    if not _reuse_entry(products, rules, key, code):
                        keys[count] = key
                        codes[count] = code
                        count += 1
            code = get_next_variant(products, product, code)
    return count


@inline
def _is_current(products: ProductIndex, rules: RuleArrays, key: int, code: int) -> bool:
    """Return whether `code` still has the rank and the prefix that `key` was made from."""
    rank = products.links[code].rank
    if not rank or key == rank:
        return bool(rank)
    for prefix_index in range(count_backfill_prefixes(rules, code)):
        if key == get_backfill_prefix(rules, code, prefix_index) + rank:
            return True
    return False


@inline
def _reuse_entry(products: ProductIndex, rules: RuleArrays, key: int, code: int) -> bool:
    """Find an entry under `key` for the product of `code`, or overwrite a stale one with `code`.

    Return False if a new entry is needed.
    """
    index = find_lower_bound(rules.backfill_keys, key)
    while index < len(rules.backfill_keys) and rules.backfill_keys[index] == key:
        entry_code = rules.backfill_codes[index]
        if not _is_current(products, rules, key, entry_code):
            rules.backfill_codes[index] = code
            return True
        # `links[entry_code].product` is stale until its group is relinked, so read the group's.
        group = products.items[entry_code].group or entry_code
        if products.links[group].linked_product == products.links[code].product + 1:
            return True
        index += 1
    return False


@lean_kernel
def _prune_entries(products: ProductIndex, rules: RuleArrays, max_entries: int) -> int:
    """Remove stale backfill entries if there are over `max_entries`; return the new count."""
    keys = rules.backfill_keys
    codes = rules.backfill_codes
    if len(keys) <= max_entries:
        return len(keys)
    count = 0
    for index in range(len(keys)):
        if _is_current(products, rules, keys[index], codes[index]):
            keys[count] = keys[index]
            codes[count] = codes[index]
            count += 1
    return count


@lean_kernel
def _merge_entries(
    keys: Int64Array, codes: Int32Array, new_keys: Int64Array, new_codes: Int32Array
) -> None:
    """Merge sorted new entries into sorted arrays that end in `len(new_keys)` unused elements."""
    old_index = len(keys) - len(new_keys) - 1
    for new_index in range(len(new_keys) - 1, -1, -1):
        while old_index >= 0 and keys[old_index] > new_keys[new_index]:
            keys[old_index + new_index + 1] = keys[old_index]
            codes[old_index + new_index + 1] = codes[old_index]
            old_index -= 1
        keys[old_index + new_index + 1] = new_keys[new_index]
        codes[old_index + new_index + 1] = new_codes[new_index]
