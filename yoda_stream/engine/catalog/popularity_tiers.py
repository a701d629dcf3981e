"""Finding the most popular products in a bitmap of item codes, without visiting all of them."""

import numpy as np

from yoda_stream.engine.catalog.products import COLD_START_RANK, ProductIndex, get_next_variant
from yoda_stream.kernels.array_types import Float32Array, Int32Array, Int64Array
from yoda_stream.kernels.bitmaps import WORD_BITS, clear_bit, count_words, find_lowest_bit, set_bit
from yoda_stream.kernels.direct_call import create_direct_call
from yoda_stream.kernels.growable_array import GrowableArray
from yoda_stream.kernels.jit import lean_kernel
from yoda_stream.kernels.simd import prefetch

_FIRST_TIER_SIZE = 256
_TIER_GROWTH = 4
_COLD_START_TIER_COUNT = 7


class PopularityTiers:
    """Nested bitmaps: each holds the codes whose backfill rank is below the tier's limit.

    Args:
        model_row_count: The number of products that rank before cold-start products.
    """

    def __init__(self, model_row_count: int) -> None:
        limits = [_FIRST_TIER_SIZE]
        while limits[-1] <= model_row_count:
            limits.append(limits[-1] * _TIER_GROWTH)
        # Cold-start ranks are uniform hashes, so their tiers are fractions of the hash range.
        exponents = reversed(range(_COLD_START_TIER_COUNT))
        limits += [COLD_START_RANK + COLD_START_RANK // _TIER_GROWTH**power for power in exponents]
        self._rank_limits = np.array(limits, np.int64)
        self._bitmaps = np.zeros((len(limits), 0), np.int64)
        self._product_ids = GrowableArray(np.zeros(1, np.int32))
        self._ranks = GrowableArray(np.zeros(1, np.int64))
        self._tier = np.zeros(1, np.int64)
        self._collect_products = create_direct_call(_collect_products)

    def reserve_capacity(self, code_count: int) -> None:
        """Grow the bitmaps to hold `code_count` codes."""
        word_count = count_words(code_count)
        if word_count > self._bitmaps.shape[1]:
            self._bitmaps = np.pad(self._bitmaps, ((0, 0), (0, word_count)))
        self._product_ids.reserve_rows(code_count)
        self._ranks.reserve_rows(code_count)

    def update_products(self, products: ProductIndex, product_ids: Int64Array) -> None:
        """Record the ranks that the variants of `product_ids` have in `products`."""
        _update_tiers(products, product_ids, self._rank_limits, self._bitmaps)

    def find_popular_products(
        self,
        products: ProductIndex,
        weights: Float32Array,
        matches: Int64Array,
        match_count: int,
        min_count: int,
    ) -> tuple[Int32Array, bool]:
        """Return the most popular products with an eligible variant in `matches`, best first.

        The second result is whether those are all such products.

        Args:
            products: The product and rank of each code.
            weights: float32[code], which is 0 for an ineligible item.
            matches: A bitmap of codes.
            match_count: The number of codes in `matches`.
            min_count: The least number of products to return, unless they are all.
        """
        last_tier = len(self._rank_limits) - 1
        tier = last_tier
        if match_count > min_count * _TIER_GROWTH:
            expected_rank = min_count * len(matches) * WORD_BITS // match_count
            tier = int(self._rank_limits.searchsorted(expected_rank))
        product_ids = self._product_ids.array
        ranks = self._ranks.array
        self._tier[0] = tier
        count = self._collect_products(
            products, weights, matches, self._bitmaps, self._tier, min_count, product_ids, ranks
        )
        return product_ids.take(ranks[:count].argsort()), self._tier.item() == last_tier


@lean_kernel
def _update_tiers(
    products: ProductIndex, product_ids: Int64Array, rank_limits: Int64Array, bitmaps: Int64Array
) -> None:
    for product in product_ids:
        code = get_next_variant(products, product, 0)
        while code:
            for tier in range(len(rank_limits)):
                if 0 < products.links[code].rank < rank_limits[tier]:
                    set_bit(bitmaps[tier], code)
                else:
                    clear_bit(bitmaps[tier], code)
            code = get_next_variant(products, product, code)


@lean_kernel
def _collect_products(
    products: ProductIndex,
    weights: Float32Array,
    matches: Int64Array,
    bitmaps: Int64Array,
    tier: Int64Array,
    min_count: int,
    product_ids: Int32Array,
    ranks: Int64Array,
) -> int:
    """Fill `product_ids` and `ranks` from the first tier, from `tier` on, that has `min_count`.

    Return the number of products. `tier` (int64[1]) receives that tier.
    """
    while True:
        tier_bits = bitmaps[tier[0]]
        code_count = 0
        for index in range(len(matches)):
            word = matches[index] & tier_bits[index]
            while word:
                code = index * WORD_BITS + find_lowest_bit(word)
                prefetch(products.links, code)
                prefetch(weights, code)
                product_ids[code_count] = code
                code_count += 1
                word &= word - 1
        for index in range(code_count):
            prefetch(products.marks, products.links[product_ids[index]].product)
        count = 0
        for index in range(code_count):
            code = product_ids[index]
            link = products.links[code]
            is_repeat = products.marks[link.product] != 0
            if weights[code] and link.rank and not is_repeat:
                products.marks[link.product] = 1
                product_ids[count] = link.product
                ranks[count] = link.rank
                count += 1
        for index in range(count):
            products.marks[product_ids[index]] = 0
        if count >= min_count or tier[0] == len(bitmaps) - 1:
            return count
        tier[0] += 1
