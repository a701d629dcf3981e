"""From a scorer's candidates to lists: exclusions, rules, pins, variants and backfill."""

from typing import NamedTuple, Self

import numpy as np

from yoda_stream.engine.catalog.conditions import is_active
from yoda_stream.engine.catalog.products import (
    RANK_BITS,
    ProductIndex,
    choose_preferred_variant,
    get_next_variant,
)
from yoda_stream.engine.catalog.promotions import UNPINNED
from yoda_stream.engine.catalog.rules import (
    SAME,
    RuleArrays,
    count_backfill_prefixes,
    get_backfill_prefix,
    has_indexed_rule,
)
from yoda_stream.engine.catalog.value_sets import (
    contains_value,
    count_values,
    get_value_hash,
    shares_value,
)
from yoda_stream.engine.eligibility import (
    TRIGGER_TIME,
    Constraints,
    find_active_conditions,
    is_allowed,
    resolve_promotions,
)
from yoda_stream.engine.sessions.updates import Snapshots
from yoda_stream.kernels.array_types import Int32Array, Int64Array, RecordArray
from yoda_stream.kernels.binary_search import find_lower_bound
from yoda_stream.kernels.intrinsics import to_int64
from yoda_stream.kernels.jit import inline, lean_kernel
from yoda_stream.kernels.simd import prefetch
from yoda_stream.models.scorer import PINNED, POPULAR, Candidates

_EXCLUDED = -1
_PREFIX_STEP = 1 << RANK_BITS
"""The difference between consecutive prefixes of backfill keys."""
_MAX_POPULARITY_SCAN = 256
_MAX_CONDITIONAL_SCAN = 16_384
"""Backfill has no index of conditional rules, so a list under one tries only so many entries."""
_MAX_SKIPPED_SETS = 16_384
"""Each item may have its own set of several values, so a list skips only so many capped sets."""
LIST_ENTRY = np.dtype([("code", "i4"), ("product", "i4"), ("score", "f4"), ("source", "i4")])


class ListBatch(NamedTuple):
    """The selected items of a batch of lists."""

    counts: Int32Array  # [list_count]
    entries: RecordArray  # LIST_ENTRY[list_count, top]

    @classmethod
    def allocate(cls, list_count: int, top: int) -> Self:
        """Return `list_count` empty lists with a capacity of `top` items each."""
        return cls(np.zeros(list_count, np.int32), np.zeros((list_count, top), LIST_ENTRY))


@inline
def _satisfies_rules(
    rules: RuleArrays, active_mask: int, code: int, trigger: int, entries: RecordArray, count: int
) -> bool:
    for rule in range(len(rules.limits)):
        if not is_active(rules.limits[rule].condition_mask, active_mask):
            continue
        handle = rules.values[code, rule]
        if rules.limits[rule].count == SAME:
            trigger_handle = rules.values[trigger, rule]
            if trigger_handle and not shares_value(rules.value_pool, trigger_handle, handle):
                return False
        elif _is_cap_reached(rules, rule, handle, entries, count):
            return False
    return True


@inline
def _is_cap_reached(
    rules: RuleArrays, rule: int, handle: int, entries: RecordArray, count: int
) -> bool:
    """Return whether the first `count` of `entries` reach the cap of any value of `handle`."""
    pool = rules.value_pool
    for value_index in range(count_values(pool, handle)):
        value_hash = get_value_hash(pool, handle, value_index)
        match_count = 0
        for rank in range(count):
            if contains_value(pool, rules.values[entries[rank].code, rule], value_hash):
                match_count += 1
        if match_count >= rules.limits[rule].count:
            return True
    return False


@inline
def _find_next_uncapped(
    rules: RuleArrays, index: int, skipped_count: int, entries: RecordArray, count: int
) -> tuple[int, int]:
    """Return the backfill entry to try after `index` under a cap, or -1; and `skipped_count`.

    Where a cap rejects the most popular items, continuing by popularity could scan the whole
    catalogue for each list. So the search then goes by set of values, skipping capped sets.
    `skipped_count` counts the skipped sets that have several values.
    """
    keys = rules.backfill_keys
    index += 1
    if index == _MAX_POPULARITY_SCAN:
        index = max(index, find_lower_bound(keys, _PREFIX_STEP))
    while index < len(keys) and keys[index] >= _PREFIX_STEP:
        code = rules.backfill_codes[index]
        handle = rules.values[code, 0]
        prefix = keys[index] & -_PREFIX_STEP
        is_current = get_backfill_prefix(rules, code, to_int64(0)) == prefix
        if not is_current or not _is_cap_reached(rules, to_int64(0), handle, entries, count):
            break
        if handle < 0:
            skipped_count += 1
        if skipped_count > _MAX_SKIPPED_SETS:
            return -1, skipped_count
        index = find_lower_bound(keys, prefix + _PREFIX_STEP)
    return (index if index < len(keys) else -1), skipped_count


@inline
def _find_next_backfill(rules: RuleArrays, index: int, trigger: int) -> int:
    """Return the backfill entry to try after `index` (-1 at first), or -1 if none is left.

    The entries under the prefixes of `trigger` are merged in order of rank, then of index.
    """
    keys = rules.backfill_keys
    prefix_count = count_backfill_prefixes(rules, trigger)
    last_rank = keys[index] % _PREFIX_STEP if index >= 0 else 0
    last_prefix = keys[index] - last_rank if index >= 0 else -1
    best_index = -1
    best_rank = _PREFIX_STEP
    for prefix_index in range(max(prefix_count, 1)):
        prefix = get_backfill_prefix(rules, trigger, prefix_index) if prefix_count else 0
        next_index = index + 1
        if prefix != last_prefix:
            min_rank = last_rank + 1 if prefix < last_prefix else last_rank
            next_index = find_lower_bound(keys, prefix + min_rank)
        if next_index < len(keys) and keys[next_index] & -_PREFIX_STEP == prefix:
            rank = keys[next_index] - prefix
            if rank < best_rank or (rank == best_rank and next_index < best_index):
                best_index = next_index
                best_rank = rank
    return best_index


@inline
def _choose_variant(
    products: ProductIndex,
    rules: RuleArrays,
    matches: Int64Array,
    active_mask: int,
    product: int,
    trigger: int,
    entries: RecordArray,
    count: int,
) -> int:
    """Return the variant that the session saw, or else the best that the rules allow, or 0."""
    preferred: int = products.marks[product] or rules.default_variants[product]
    if preferred <= 0:
        return 0
    is_unconstrained = not len(matches) and not active_mask  # Saves reading the item's weight.
    is_eligible = is_unconstrained or is_allowed(rules, matches, active_mask, preferred)
    if is_eligible and _satisfies_rules(rules, active_mask, preferred, trigger, entries, count):
        return preferred
    best_code = 0
    code = get_next_variant(products, product, 0)
    while code:
        is_eligible = code != preferred and is_allowed(rules, matches, active_mask, code)
        if is_eligible and _satisfies_rules(rules, active_mask, code, trigger, entries, count):
            best_code = choose_preferred_variant(products, code, best_code)
        code = get_next_variant(products, product, code)
    return best_code


@inline
def _reserve_promotions(products: ProductIndex, promotions: RecordArray) -> None:
    """Keep pinned products out of other positions, and prefer the variant that a boost names."""
    for index in range(len(promotions)):
        promotion = promotions[index]
        if not promotion.variant:
            continue
        product = products.links[promotion.variant].product
        if products.marks[product] == _EXCLUDED:
            promotion.variant = 0
        elif promotion.position != UNPINNED:
            products.marks[product] = _EXCLUDED
        elif not products.marks[product]:
            products.marks[product] = promotion.variant


@inline
def _find_next_pin(promotions: RecordArray, start: int) -> int:
    """Return the index of the first pin from `start` on that applies, or -1."""
    for index in range(start, len(promotions)):
        if promotions[index].variant and promotions[index].position != UNPINNED:
            return index
    return -1


@inline
def _fill_list(
    candidates: Candidates,
    query: int,
    products: ProductIndex,
    rules: RuleArrays,
    constraints: Constraints,
    active_mask: int,
    trigger: int,
    entries: RecordArray,
    count: int,
    top: int,
) -> int:
    """Extend the first `count` of `entries` to at most `top`; return their new count."""
    max_score = entries[count - 1].score if count else np.float32(1)
    candidate_index = 0
    matched_index = 0
    backfill_index = to_int64(-1)
    scanned_count = 0
    skipped_count = to_int64(0)
    has_indexed_cap = has_indexed_rule(rules) and rules.limits[0].count != SAME
    pin_index = _find_next_pin(rules.promotions, to_int64(0))
    is_exhausted = False
    while count < top:
        entry = entries[count]
        if pin_index >= 0 and (is_exhausted or rules.promotions[pin_index].position <= count + 1):
            entry.code = rules.promotions[pin_index].variant
            entry.product = products.links[entry.code].product
            entry.score = entries[count - 1].score if count else max_score
            entry.source = PINNED
            pin_index = _find_next_pin(rules.promotions, pin_index + 1)
            count += 1
            continue
        if is_exhausted:
            break
        entry.score = 0
        entry.source = POPULAR
        if candidate_index < candidates.counts[query]:
            entry.product = candidates.ids[query, candidate_index]
            entry.score = min(candidates.scores[query, candidate_index], max_score)
            entry.source = candidates.sources[query, candidate_index]
            candidate_index += 1
        elif matched_index < len(constraints.backfill_products):
            entry.product = constraints.backfill_products[matched_index]
            matched_index += 1
        else:
            if constraints.uses_rule_backfill and has_indexed_cap:
                backfill_index, skipped_count = _find_next_uncapped(
                    rules, backfill_index, skipped_count, entries, count
                )
            elif constraints.uses_rule_backfill:
                backfill_index = _find_next_backfill(rules, backfill_index, trigger)
            scanned_count += 1
            if backfill_index < 0 or (active_mask and scanned_count > _MAX_CONDITIONAL_SCAN):
                is_exhausted = True
                continue
            link = products.links[rules.backfill_codes[backfill_index]]
            if link.rank != rules.backfill_keys[backfill_index] % _PREFIX_STEP:
                continue
            entry.product = link.product
        entry.code = _choose_variant(
            products,
            rules,
            constraints.matches,
            active_mask,
            entry.product,
            trigger,
            entries,
            count,
        )
        if entry.code:
            products.marks[entry.product] = _EXCLUDED
            count += 1
    return count


@lean_kernel
def select_items(
    snapshots: Snapshots,
    list_count: int,
    candidates: Candidates,
    products: ProductIndex,
    rules: RuleArrays,
    constraints: Constraints,
    seen_ptr: Int64Array,
    seen_cells: RecordArray,
    excluded_kinds: int,
    prefix_length: int,
    top: int,
    out: ListBatch,
) -> None:
    """Select the best candidates that exclusions and rules allow, then backfill by popularity.

    Args:
        snapshots: The sessions, one for each list.
        list_count: The number of lists.
        candidates: The scored products of each list, best first.
        products: The variants of each product.
        rules: The placement's rules.
        constraints: The filter, the excluded products and the time.
        seen_ptr: int64[list_count + 1], the offsets of each list in `seen_cells`; or empty.
        seen_cells: PROFILE_CELL[], whose products are excluded.
        excluded_kinds: A bit mask. A product is excluded if a cell of it has one of these kinds.
        prefix_length: The number of entries of each list to keep. A list with fewer has no
            eligible item left, and is not changed.
        top: The length to extend each list to.
        out: The lists.
    """
    links = products.links
    marks = products.marks
    for query in range(list_count):
        for index in range(min(top, candidates.counts[query])):
            prefetch(marks, candidates.ids[query, index])
            prefetch(rules.default_variants, candidates.ids[query, index])
    start = 0
    for query in range(list_count):
        snapshot = snapshots.rows[query]
        entries = out.entries[query]
        for index in range(start, snapshot.cells_end):
            cell = snapshots.cells[index]
            product = links[cell.item].product
            if cell.kinds & excluded_kinds:
                marks[product] = _EXCLUDED
            elif marks[product] != _EXCLUDED and rules.weights[cell.item]:
                marks[product] = cell.item

        for product in constraints.excluded_products:
            marks[product] = _EXCLUDED
        seen_start = seen_ptr[query] if len(seen_ptr) else 0
        seen_stop = seen_ptr[query + 1] if len(seen_ptr) else 0
        for index in range(seen_start, seen_stop):
            marks[seen_cells[index].item] = _EXCLUDED
        count = min(out.counts[query], prefix_length)
        for rank in range(count):
            marks[entries[rank].product] = _EXCLUDED
        active_mask = find_active_conditions(rules, snapshots, query)
        now_ms = snapshot.ts if constraints.now_ms == TRIGGER_TIME else constraints.now_ms
        resolve_promotions(products, rules, constraints.matches, active_mask, now_ms)
        _reserve_promotions(products, rules.promotions)

        if count == prefix_length:
            count = _fill_list(
                candidates,
                query,
                products,
                rules,
                constraints,
                active_mask,
                snapshot.trigger,
                entries,
                count,
                top,
            )
        out.counts[query] = count

        for rank in range(count):
            marks[entries[rank].product] = 0
        for index in range(len(rules.promotions)):
            marks[links[rules.promotions[index].variant].product] = 0
        for product in constraints.excluded_products:
            marks[product] = 0
        for index in range(seen_start, seen_stop):
            marks[seen_cells[index].item] = 0
        for index in range(start, snapshot.cells_end):
            marks[links[snapshots.cells[index].item].product] = 0
        start = snapshot.cells_end
