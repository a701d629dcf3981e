"""Which variant of a product a list may hold, given its filter and its active conditions."""

from typing import NamedTuple

from yoda_stream.domain.feature_matrix import CART
from yoda_stream.engine.catalog.conditions import is_active
from yoda_stream.engine.catalog.item_table import GROUP
from yoda_stream.engine.catalog.products import (
    ProductIndex,
    choose_preferred_variant,
    get_next_variant,
)
from yoda_stream.engine.catalog.rules import RuleArrays
from yoda_stream.engine.sessions.updates import Snapshots
from yoda_stream.kernels.array_types import Int32Array, Int64Array
from yoda_stream.kernels.bitmaps import is_bit_set
from yoda_stream.kernels.intrinsics import to_int64
from yoda_stream.kernels.jit import inline, lean_kernel

TRIGGER_TIME = -1
"""The `now_ms` that stands for the time of each list's trigger."""


class Constraints(NamedTuple):
    """What a request and its placement add to the compiled rules."""

    matches: Int64Array  # a bitmap of the codes that pass the filter; empty if there is none
    excluded_products: Int32Array
    backfill_products: Int32Array  # tried before the backfill entries of the rules
    uses_rule_backfill: bool
    now_ms: int  # the time that pins are compared with, or TRIGGER_TIME


@inline
def find_active_conditions(rules: RuleArrays, snapshots: Snapshots, query: int) -> int:
    """Return the mask of the conditions in `rules` that row `query` of `snapshots` activates."""
    if not len(rules.conditions):
        return 0
    snapshot = snapshots.rows[query]
    active_mask: int = rules.conditions[snapshot.trigger].activates
    start = snapshots.rows[query - 1].cells_end if query else 0
    for index in range(start, snapshot.cells_end):
        cell = snapshots.cells[index]
        if cell.kinds & 1 << CART:
            active_mask |= rules.conditions[cell.item].activates
    return active_mask


@lean_kernel
def find_first_active_conditions(rules: RuleArrays, snapshots: Snapshots) -> int:
    """Return `find_active_conditions` of `rules` for the first of `snapshots`."""
    return find_active_conditions(rules, snapshots, to_int64(0))


@inline
def is_allowed(rules: RuleArrays, matches: Int64Array, active_mask: int, code: int) -> bool:
    """Return whether `rules` allow `code`, given the condition mask `active_mask`.

    `matches` is a bitmap of the codes that pass the filter, or empty if there is none.
    """
    if len(matches) and not is_bit_set(matches, code):
        return False
    if active_mask and rules.conditions[code].blocked_by & active_mask:
        return False
    return bool(rules.weights[code] != 0)


@inline
def find_allowed_variant(
    products: ProductIndex, rules: RuleArrays, matches: Int64Array, active_mask: int, product: int
) -> int:
    """Return the preferred allowed variant of `product` in `products`, or 0.

    See `is_allowed` for `rules`, `matches` and `active_mask`.
    """
    best_code = 0
    code = get_next_variant(products, product, 0)
    while code:
        if is_allowed(rules, matches, active_mask, code):
            best_code = choose_preferred_variant(products, code, best_code)
        code = get_next_variant(products, product, code)
    return best_code


@inline
def resolve_promotions(
    products: ProductIndex, rules: RuleArrays, matches: Int64Array, active_mask: int, now_ms: int
) -> None:
    """Set the `variant` of each promotion of `rules`, to 0 unless it applies at `now_ms`.

    `products` has the variants of a group. See `is_allowed` for `matches` and `active_mask`.
    """
    for index in range(len(rules.promotions)):
        promotion = rules.promotions[index]
        promotion.variant = 0
        is_current = promotion.start_ms <= now_ms < promotion.end_ms
        if not (promotion.code and is_current and is_active(promotion.condition_mask, active_mask)):
            continue
        item = products.items[promotion.code]
        if item.status != GROUP:
            if is_allowed(rules, matches, active_mask, promotion.code):
                promotion.variant = promotion.code
        elif item.first_member:
            product = products.links[item.first_member].product
            promotion.variant = find_allowed_variant(products, rules, matches, active_mask, product)
