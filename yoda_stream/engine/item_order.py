"""Orders the given items of a rank request, such as a search result. None is left out."""

import numpy as np

from yoda_stream.engine.catalog.products import RANK_BITS, ProductIndex
from yoda_stream.engine.selection import ListBatch
from yoda_stream.kernels.accumulators import sort_top_keys
from yoda_stream.kernels.array_types import Float32Array, Int32Array, Int64Array
from yoda_stream.kernels.jit import lean_kernel
from yoda_stream.limits import MAX_RANKED_ITEMS
from yoda_stream.models.scorer import POPULAR, Candidates

# An item's sort key is its tier, its order within the tier, and its index in the request.
_SCORED, _UNSCORED, _INELIGIBLE, _UNKNOWN = range(4)
_INDEX_BITS = MAX_RANKED_ITEMS.bit_length()
_INDEX_MASK = (1 << _INDEX_BITS) - 1


@lean_kernel
def find_scorable_products(
    products: ProductIndex, weights: Float32Array, codes: Int64Array, product_ids: Int32Array
) -> int:
    """Write the distinct products of the known, eligible `codes`; return their count.

    Args:
        products: The variants of each product.
        weights: float32[code], 0 for an ineligible item.
        codes: int64[n], the items to rank.
        product_ids: int32[n], the output.
    """
    count = 0
    for code in codes:
        link = products.links[code]
        if link.rank and weights[code] and not products.marks[link.product]:
            products.marks[link.product] = 1
            product_ids[count] = link.product
            count += 1
    for product in product_ids[:count]:
        products.marks[product] = 0
    return count


@lean_kernel
def order_items(
    products: ProductIndex,
    weights: Float32Array,
    model_row_count: int,
    codes: Int64Array,
    candidates: Candidates,
    keys: Int64Array,
    out: ListBatch,
) -> None:
    """Write `codes` as the first list of `out`, best first.

    The items in `candidates` come first, then the other eligible ones by popularity, then the
    ineligible ones, then the unknown ones. Ties keep the order of `codes`.

    Args:
        products: The variants of each product.
        weights: float32[code], 0 for an ineligible item.
        model_row_count: The number of products that have a popularity.
        codes: int64[n], distinct, with n up to MAX_RANKED_ITEMS.
        candidates: The scored products of one query.
        keys: int64[n], scratch.
        out: The lists, with a capacity of n items.
    """
    marks = products.marks
    scored_ids = candidates.ids[0, : candidates.counts[0]]
    for rank, product in enumerate(scored_ids):
        marks[product] = rank + 1
    for index, code in enumerate(codes):
        link = products.links[code]
        order = 0
        if not link.rank:
            tier = _UNKNOWN
        elif not weights[code]:
            tier = _INELIGIBLE
        elif marks[link.product]:
            tier = _SCORED
            order = marks[link.product]
        else:
            tier = _UNSCORED
            order = min(link.product, model_row_count)
        keys[index] = -((tier << RANK_BITS | np.int64(order)) << _INDEX_BITS | index)
    out.counts[0] = sort_top_keys(keys, len(codes), len(codes))
    for rank in range(len(codes)):
        entry = out.entries[0, rank]
        entry.code = codes[-keys[rank] & _INDEX_MASK]
        entry.product = products.links[entry.code].product
        entry.score = 0
        entry.source = POPULAR
        if -keys[rank] >> (RANK_BITS + _INDEX_BITS) == _SCORED:
            entry.score = candidates.scores[0, marks[entry.product] - 1]
            entry.source = candidates.sources[0, marks[entry.product] - 1]
    for product in scored_ids:
        marks[product] = 0
