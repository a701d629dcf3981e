"""Estimates which items share an order, from orders, carts, views and categories.

P(j | i), the chance that another line of an order with item i is item j, is their co-occurrence in
baskets, smoothed with a prior. In that prior, baskets decide the category of j, and views only
choose among its items. So comparing two printers does not make one a complement of the other.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from yoda_stream.common.clock import DAY_MS
from yoda_stream.domain.feature_matrix import CART, PURCHASE
from yoda_stream.kernels.array_types import Array, Float64Array, Int32Array, RecordArray
from yoda_stream.kernels.sparse_lists import DECODED, SparseLists, encode_weights
from yoda_stream.models.history import History
from yoda_stream.models.item_stats import count_sessions
from yoda_stream.models.session_blocks import select_events
from yoda_stream.models.stored_lists import to_named_arrays
from yoda_stream.models.strategies.categories import NO_CATEGORY
from yoda_stream.models.strategies.statistics import compute_session_ages_ms, select_row_tops

type Matrix = Any
"""A SciPy CSR array."""

_DECAY_MS = 150 * DAY_MS
_DEMAND_DECAY_MS = 30 * DAY_MS
_DEMAND_VIEW_WEIGHT = 0.05
_HALF_CART_WEIGHT_ORDERS = 2000  # With this many multi-line orders, a cart weighs half an order.
_PRIOR_BASKETS = 16
_PRIOR_VIEWS = 2
_PRIOR_SALES = 2
_SALES_EXPONENT = 0.15  # Discounts best sellers, which are in the list of every item.
_CROSS_CATEGORY_VIEW_WEIGHT = 0.1
# The top of a list over-represents the likeliest category, which is usually the item's own.
_SAME_CATEGORY_WEIGHT = 0.6
_ROUNDING_ERROR = 1e-7
_MAX_VIEWED_ITEMS = 50
_MAX_BASKET_PAIRS = 50_000_000
_MAX_VIEW_PAIRS = 10_000_000
_MAX_VIEW_EVENTS = 3_000_000
_PAIRS_PER_CHUNK = 2_000_000
_ITEM_LIST_LENGTH = 96
_CATEGORY_LIST_LENGTH = 48


class _Baskets(NamedTuple):
    """Sets of two or more items. Each spreads its weight over the other items of a member."""

    members: Matrix  # [basket, item], binary
    weighted: Matrix  # [item, basket]

    def count_pairs(self, start: int, stop: int) -> Matrix:
        """Return [stop - start, item]: the co-occurrence of those items with the others."""
        pairs = self.weighted[start:stop] @ self.members
        pairs.data[_get_entry_rows(pairs) + start == pairs.indices] = 0
        pairs.eliminate_zeros()
        return pairs

    def count_category_pairs(self, membership: Matrix) -> Matrix:
        """Return the sums of `count_pairs` by category; `membership` is [item, category]."""
        pairs = (membership.T @ self.weighted) @ (self.members @ membership)
        self_pairs = sparse.diags_array(membership.T @ self.weighted.sum(axis=1))
        pairs = (pairs - self_pairs).tocsr()
        pairs.data[pairs.data < _ROUNDING_ERROR] = 0
        return pairs


def fit_complements(history: History, categories: Int32Array) -> dict[str, Array]:
    """Return the complement arrays of `history`, whose rows have `categories`.

    There are none if no cart or order has two items.
    """
    row_count = history.items.n_rows
    cart_sessions, orders, carts = _build_orders_and_carts(history)
    if np.diff(carts.indptr).max(initial=0) < 2:
        return {}
    ages_ms = compute_session_ages_ms(history)
    recency = np.exp(-ages_ms[cart_sessions] / _DECAY_MS)
    baskets = _merge_orders_and_carts(orders, carts, recency)
    views = _select_views(history, ages_ms)

    rows = np.arange(len(categories))
    membership = sparse.csr_array((np.ones(len(rows)), (rows, categories)))
    affinity = _estimate_category_affinity(baskets, views, membership)
    discounts = (orders.T @ recency + _PRIOR_SALES) ** -_SALES_EXPONENT
    basket_counts = baskets.weighted @ (np.diff(baskets.members.indptr) - 1)
    prior_weights = _PRIOR_BASKETS / (basket_counts + _PRIOR_BASKETS)

    def estimate_item_rows(start: int, stop: int) -> Matrix:
        own_categories = categories[start:stop]
        prior = views.count_pairs(start, stop)
        factors = prior @ membership
        factors.data = 1 / (factors.data + _PRIOR_VIEWS)
        if prior.nnz:
            entry_rows = _get_entry_rows(prior)
            entry_categories = categories[prior.indices]
            factors.sort_indices()
            prior.data *= factors[entry_rows, entry_categories]
            prior.data *= affinity[own_categories[entry_rows], entry_categories]
        estimates = baskets.count_pairs(start, stop) / _PRIOR_BASKETS + prior
        estimates.data *= prior_weights[start + _get_entry_rows(estimates)]
        return _discount_entries(estimates, own_categories, categories, discounts)

    demand_weights = np.exp(-ages_ms / _DEMAND_DECAY_MS)
    view_demand = count_sessions(history.event_ptr, history.events, row_count, demand_weights)
    demand = carts.T @ demand_weights[cart_sessions] + _DEMAND_VIEW_WEIGHT * view_demand
    category_demand = np.maximum(membership.T @ demand, _ROUNDING_ERROR)
    demand_fractions = demand / category_demand[categories]
    best_sellers = _select_best_sellers(membership, demand_fractions)

    def estimate_category_rows(start: int, stop: int) -> Matrix:
        estimates = affinity[start:stop] @ best_sellers
        return _discount_entries(estimates, np.arange(start, stop), categories, discounts)

    item_costs = sum(part.members.T @ np.diff(part.members.indptr) for part in (baskets, views))
    category_costs = np.diff(affinity.indptr) * _CATEGORY_LIST_LENGTH
    item_lists = _build_lists(estimate_item_rows, np.asarray(item_costs), _ITEM_LIST_LENGTH)
    observed_lists = _build_lists(baskets.count_pairs, np.asarray(item_costs), _ITEM_LIST_LENGTH)
    category_lists = _build_lists(estimate_category_rows, category_costs, _CATEGORY_LIST_LENGTH)
    category_indexes = np.arange(affinity.shape[0])
    related = _discount_entries(
        affinity.copy(), category_indexes, category_indexes, np.ones(len(category_indexes))
    )
    return {
        **to_named_arrays("complements.related", _keep_row_tops(related, _CATEGORY_LIST_LENGTH)),
        "complements.demand": encode_weights(demand_fractions * discounts),
        **to_named_arrays("complements.by_item", item_lists),
        **to_named_arrays("complements.observed", observed_lists),
        **to_named_arrays("complements.by_category", category_lists),
        "complements.prior_weights": prior_weights.astype(np.float32),
    }


def _build_orders_and_carts(history: History) -> tuple[Array, Matrix, Matrix]:
    """Return the sessions with a cart or a purchase, their orders, and all that they carted."""
    sessions, events = select_events(history.event_ptr, history.events, CART, PURCHASE)
    ptr = np.append(np.flatnonzero(np.diff(sessions, prepend=-1)), len(sessions))
    is_purchase = events["kind"] == PURCHASE
    order_ptr = np.append(0, np.cumsum(is_purchase))[ptr]
    return (
        sessions[ptr[:-1]],
        _build_item_sets(order_ptr, events[is_purchase], history.items.n_rows),
        _build_item_sets(ptr, events, history.items.n_rows),
    )


def _select_views(history: History, ages_ms: Array) -> _Baskets:
    """Return the item sets of the newest sessions of `history`, weighted by their `ages_ms`."""
    start = int(np.searchsorted(history.event_ptr, len(history.events) - _MAX_VIEW_EVENTS))
    recent = history.slice_sessions(start, history.n_sessions)
    sessions = _build_item_sets(recent.event_ptr, recent.events, history.items.n_rows)
    is_short = np.diff(sessions.indptr) <= _MAX_VIEWED_ITEMS
    weights = np.exp(-ages_ms[start:] / _DECAY_MS) * is_short
    return _select_baskets(sessions, weights, _MAX_VIEW_PAIRS)


def _build_item_sets(ptr: Array, events: RecordArray, row_count: int) -> Matrix:
    """Return [set, `row_count`]: 1 for the items of `events[ptr[s]:ptr[s + 1]]` in set s."""
    matrix = sparse.csr_array(
        (np.ones(len(events), np.float32), events["item"], ptr),
        shape=(len(ptr) - 1, row_count),
        copy=True,
    )
    matrix.sum_duplicates()
    matrix.data[:] = 1
    return matrix


def _merge_orders_and_carts(orders: Matrix, carts: Matrix, recency: Float64Array) -> _Baskets:
    """Return each session's order and cart, which is one basket where they are equal."""
    order_sizes = np.diff(orders.indptr)
    cart_weight = 1 / (1 + np.count_nonzero(order_sizes > 1) / _HALF_CART_WEIGHT_ORDERS)
    is_ordered_whole = order_sizes == np.diff(carts.indptr)
    weights = np.column_stack([1 + cart_weight * is_ordered_whole, cart_weight * ~is_ordered_whole])
    interleaved = np.arange(weights.size).reshape(weights.T.shape).T.ravel()
    item_sets = sparse.vstack([orders, carts], format="csr")[interleaved]
    return _select_baskets(item_sets, (weights * recency[:, None]).ravel(), _MAX_BASKET_PAIRS)


def _select_baskets(item_sets: Matrix, weights: Float64Array, max_pairs: int) -> _Baskets:
    """Return the last `item_sets` of several items and positive `weights`, up to `max_pairs`."""
    sizes = np.diff(item_sets.indptr).astype(np.int64)
    indexes = np.flatnonzero((sizes > 1) & (weights > 0))
    later_pairs = np.cumsum(sizes[indexes][::-1] ** 2)[::-1]
    indexes = indexes[later_pairs <= max_pairs]
    members = item_sets[indexes]
    weighted = members.T @ sparse.diags_array(weights[indexes] / (sizes[indexes] - 1))
    return _Baskets(members, weighted.tocsr())


def _estimate_category_affinity(baskets: _Baskets, views: _Baskets, membership: Matrix) -> Matrix:
    """Return [category, category]: P(category of another line | category of one line)."""
    view_counts = views.count_category_pairs(membership)
    view_counts.data[_get_entry_rows(view_counts) == view_counts.indices] = 0
    counts = baskets.count_category_pairs(membership) + _CROSS_CATEGORY_VIEW_WEIGHT * view_counts
    affinity = (sparse.diags_array(1 / (counts.sum(axis=1) + 1)) @ counts).tocsr()
    affinity.sort_indices()
    return affinity


def _select_best_sellers(membership: Matrix, demand_fractions: Float64Array) -> Matrix:
    """Return [category, item]: the `demand_fractions` of each category's top items."""
    fractions = (membership.T @ sparse.diags_array(demand_fractions)).tocsr()
    lists = _keep_row_tops(fractions, _CATEGORY_LIST_LENGTH)
    return sparse.csr_array((DECODED[lists.weights], lists.items, lists.ptr), fractions.shape)


def _discount_entries(
    estimates: Matrix, row_categories: Array, categories: Array, discounts: Float64Array
) -> Matrix:
    """Apply each item's `discounts` to `estimates`, and that for sharing its row's category."""
    entry_categories = categories[estimates.indices]
    is_same = entry_categories == row_categories[_get_entry_rows(estimates)]
    estimates.data *= discounts[estimates.indices]
    estimates.data[is_same & (entry_categories != NO_CATEGORY)] *= _SAME_CATEGORY_WEIGHT
    return estimates


def _build_lists(
    estimate_rows: Callable[[int, int], Matrix], pair_counts: Array, limit: int
) -> SparseLists:
    """Return the top `limit` entries of each row, computed in chunks of bounded `pair_counts`."""
    chunk_indexes = np.cumsum(pair_counts, dtype=np.int64) // _PAIRS_PER_CHUNK
    bounds = [*np.flatnonzero(np.diff(chunk_indexes, prepend=-1)).tolist(), len(pair_counts)]
    chunks = [_keep_row_tops(estimate_rows(*span), limit) for span in itertools.pairwise(bounds)]
    lengths = np.concatenate([np.diff(chunk.ptr) for chunk in chunks])
    return SparseLists(
        np.append(0, np.cumsum(lengths)),
        np.concatenate([chunk.items for chunk in chunks]),
        np.concatenate([chunk.weights for chunk in chunks]),
    )


def _keep_row_tops(matrix: Matrix, limit: int) -> SparseLists:
    return select_row_tops(matrix.indptr, matrix.indices, matrix.data, limit)


def _get_entry_rows(matrix: Matrix) -> Array:
    return np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))
