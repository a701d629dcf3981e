"""Neighborhood formation (Sarwar et al. 2000, section 3.2.2).

A proximity is the dot product with the target vector, minus the target's sum times the customer's
mean for Pearson, divided by the customer's norm. The target's norm is omitted, since it does not
affect the order.
"""

from typing import NamedTuple

import numpy as np

from yoda_stream.domain.feature_matrix import NO_ITEM
from yoda_stream.kernels.accumulators import (
    DenseAccumulator,
    mark_touched,
    pack_key,
    sort_top_keys,
    unpack_id,
)
from yoda_stream.kernels.array_types import (
    Float32Array,
    Int64Array,
    RecordArray,
    UInt8Array,
    UInt32Array,
)
from yoda_stream.kernels.jit import inline, lean_kernel

_MIN_PROXIMITY = 1e-5  # Anything lower is rounding noise.


class NeighborSpace(NamedTuple):
    """Past sessions, newest first, in the original or the reduced representation."""

    basket_ptr: Int64Array  # [n_customers + 1]
    baskets: UInt32Array  # each customer's items
    buyer_ptr: Int64Array  # [n_items + 1]
    buyers: UInt32Array  # each item's customers
    item_vectors: Float32Array  # [n_items, k]; k is 0 in the original representation
    customer_vectors: Float32Array  # [k, n_customers]
    weights: Float32Array  # [n_customers]: the weight in a centroid
    means: Float32Array  # [n_customers]: the mean of each row for Pearson, else 0
    inverse_lengths: Float32Array  # [n_customers], after subtracting that mean


class NeighborScratch(NamedTuple):
    """Scratch buffers for one query at a time, cleared between queries."""

    dot_products: DenseAccumulator
    """Each customer's dot product with the target."""
    query_items: UInt32Array  # [n_items]: the query's items
    is_query_item: UInt8Array  # [n_items]
    is_selected: UInt8Array  # [n_customers]


@lean_kernel
def find_neighbors(
    space: NeighborSpace,
    cells: RecordArray,
    is_aggregate: bool,
    scratch: NeighborScratch,
    neighbors: UInt32Array,
) -> int:
    """Write the neighbors in `space` of the query `cells` (CELL[]); return their count.

    `neighbors` (uint32[size]) is filled in selection order, using `scratch`. `is_aggregate` selects
    the aggregate neighborhood instead of the center-based one. One customer with exactly the
    query's items is skipped, because a customer is not their own neighbor.
    """
    dot_products = scratch.dot_products
    n_query_items = 0
    for index in range(len(cells)):
        item = cells[index].item
        if cells[index].previous == NO_ITEM and item < len(scratch.query_items):
            scratch.query_items[n_query_items] = item
            scratch.is_query_item[item] = 1
            n_query_items += 1
    n_touched = _add_to_target(space, scratch.query_items[:n_query_items], 1.0, dot_products, 0)
    n_keys = _compute_proximities(space, scratch, n_touched, float(n_query_items))
    n_neighbors = 0
    identical_customer = -1
    for key in dot_products.keys[: sort_top_keys(dot_products.keys, n_keys, len(neighbors) + 1)]:
        if identical_customer < 0 and _equals_query(
            space, unpack_id(key), scratch.is_query_item, n_query_items
        ):
            identical_customer = unpack_id(key)
        elif n_neighbors < len(neighbors):
            neighbors[n_neighbors] = unpack_id(key)
            n_neighbors += 1
    _clear_scores(dot_products, n_touched)
    for item in scratch.query_items[:n_query_items]:
        scratch.is_query_item[item] = 0
    return (
        _grow_aggregate(space, scratch, neighbors, identical_customer)
        if is_aggregate and n_neighbors
        else n_neighbors
    )


@lean_kernel
def _grow_aggregate(
    space: NeighborSpace, scratch: NeighborScratch, neighbors: UInt32Array, identical_customer: int
) -> int:
    """Keep the nearest neighbor, then repeatedly add the customer nearest to the centroid."""
    dot_products = scratch.dot_products
    n_neighbors = 1
    n_touched = 0
    target_sum = 0.0
    if identical_customer >= 0:
        scratch.is_selected[identical_customer] = 1
    while n_neighbors < len(neighbors):
        newest = neighbors[n_neighbors - 1]
        scratch.is_selected[newest] = 1
        items = space.baskets[space.basket_ptr[newest] : space.basket_ptr[newest + 1]]
        weight = float(space.weights[newest])
        n_touched = _add_to_target(space, items, weight, dot_products, n_touched)
        target_sum += weight * len(items)
        if not sort_top_keys(
            dot_products.keys, _compute_proximities(space, scratch, n_touched, target_sum), 1
        ):
            break
        neighbors[n_neighbors] = unpack_id(dot_products.keys[0])
        n_neighbors += 1
    _clear_scores(dot_products, n_touched)
    scratch.is_selected[max(identical_customer, 0)] = 0
    for customer in neighbors[:n_neighbors]:
        scratch.is_selected[customer] = 0
    return n_neighbors


@lean_kernel
def _add_to_target(
    space: NeighborSpace,
    items: UInt32Array,
    weight: float,
    dot_products: DenseAccumulator,
    n_touched: int,
) -> int:
    """Add `weight` times a basket to the target; return how many customers are touched."""
    n_dimensions, n_customers = space.customer_vectors.shape
    if n_dimensions == 0:
        return accumulate_rows(
            space.buyer_ptr, space.buyers, items, weight, dot_products, n_touched
        )
    for dimension in range(n_dimensions):
        coordinate = np.float32(0)
        for item in items:
            coordinate += np.float32(weight) * space.item_vectors[item, dimension]
        coordinates = space.customer_vectors[dimension]
        for customer in range(n_customers):
            dot_products.scores[customer] += coordinate * coordinates[customer]
    return _touch_all(dot_products, n_touched)


@lean_kernel
def accumulate_rows(
    ptr: Int64Array,
    ids: UInt32Array,
    rows: UInt32Array,
    weight: float,
    accumulator: DenseAccumulator,
    n_touched: int,
) -> int:
    """Add `weight` to `accumulator` for each id in `rows` of the CSR matrix (`ptr`, `ids`).

    Returns the new `n_touched`.
    """
    n_additions = 0
    for row in rows:
        n_additions += ptr[row + 1] - ptr[row]
    # On dense data, marking each id costs more than scanning all ids afterwards.
    if max(n_additions, n_touched) >= len(accumulator.scores):
        for row in rows:
            for id_ in ids[ptr[row] : ptr[row + 1]]:
                accumulator.scores[id_] += np.float32(weight)
        return _touch_all(accumulator, n_touched)
    for row in rows:
        for id_ in ids[ptr[row] : ptr[row + 1]]:
            n_touched = mark_touched(accumulator, n_touched, id_)
            accumulator.scores[id_] += np.float32(weight)
    return n_touched


@inline
def _touch_all(accumulator: DenseAccumulator, n_touched: int) -> int:
    n_ids = len(accumulator.scores)
    if n_touched < n_ids:
        for id_ in range(n_ids):
            accumulator.touched[id_] = id_
    return n_ids


@lean_kernel
def _compute_proximities(
    space: NeighborSpace, scratch: NeighborScratch, n_touched: int, target_sum: float
) -> int:
    """Write a key for each unselected customer with positive proximity; return the count."""
    dot_products = scratch.dot_products
    n_keys = 0
    for customer in dot_products.touched[:n_touched]:
        centered = dot_products.scores[customer] - target_sum * space.means[customer]
        proximity = centered * space.inverse_lengths[customer]
        # Branch-free, as the condition is unpredictable: a rejected key is overwritten.
        dot_products.keys[n_keys] = pack_key(proximity, customer)
        n_keys += int((proximity > _MIN_PROXIMITY) & (scratch.is_selected[customer] == 0))
    return n_keys


@inline
def _equals_query(
    space: NeighborSpace, customer: int, is_query_item: UInt8Array, n_query_items: int
) -> bool:
    items = space.baskets[space.basket_ptr[customer] : space.basket_ptr[customer + 1]]
    n_shared = 0
    if len(items) == n_query_items:
        for item in items:
            n_shared += is_query_item[item]
    return n_shared == n_query_items


@inline
def _clear_scores(dot_products: DenseAccumulator, n_touched: int) -> None:
    for customer in dot_products.touched[:n_touched]:
        dot_products.scores[customer] = 0
