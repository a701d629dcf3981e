"""Scoring under a filter.

A scorer retrieves candidates without regard to the filter, so under a selective one it finds few.
It is then called again, with the matching products that are closest to the session or most popular
as `QueryBatch.candidate_ids`. No step takes time in proportion to the number of matches.
"""

from collections.abc import Sequence

import numpy as np

from yoda_stream.engine.catalog.products import ProductIndex, find_leading_variants
from yoda_stream.engine.catalog.rules import RuleArrays
from yoda_stream.engine.catalog.view import CatalogView, ResolvedPlacement
from yoda_stream.engine.eligibility import find_allowed_variant
from yoda_stream.kernels.array_types import Int32Array, Int64Array
from yoda_stream.kernels.bitmaps import count_words
from yoda_stream.kernels.direct_call import create_direct_call
from yoda_stream.kernels.growable_array import GrowableArray
from yoda_stream.kernels.intrinsics import to_int64
from yoda_stream.kernels.jit import inline, lean_kernel
from yoda_stream.kernels.simd import prefetch
from yoda_stream.models.scorer import POPULAR, Candidates, QueryBatch, Scorer
from yoda_stream.settings.filters import Clause
from yoda_stream.settings.strategies import UNPADDED_STRATEGIES

_POPULAR_MATCH_COUNT = 96
_SMALL_CATALOG_SIZE = 100_000
_MAX_MASKED_MATCHES = 2048
"""Up to so many matches, the scorer retrieves among them alone."""
_MAX_MASKED_MATCHES_IF_LARGE = 256  # In a large catalogue, each match costs several cache misses.
_EXTENDED_MATCH_COUNT = 4096
_MIN_RETRIEVED_COUNT = 12
"""With fewer matching candidates, the scorer is given more. It must not depend on `top`."""
_RELATED_ATTRIBUTE = "category"
_RELATED_STRATEGIES = ("next", "for_you", "similar")
_RELATED_SEED_COUNT = 3
_MAX_RELATED_COUNT = 32
_PREFETCH_COUNT = 64
_NO_PRODUCTS = np.empty(0, np.int32)


class FilteredScoring:
    """Evaluates one filter at a time with `select_matches`, then scores queries under it."""

    def __init__(self) -> None:
        self.matches = np.zeros(0, np.int64)
        """A bitmap of the codes that pass the filter."""
        self._related_matches = np.zeros(0, np.int64)
        self._mask = GrowableArray(np.zeros(1, np.uint8))
        self._copy_matching_ids = create_direct_call(_copy_matching_ids)
        self._remove_mismatches = create_direct_call(_remove_mismatches)
        self._join_distinct_ids = create_direct_call(_join_distinct_ids)
        self._append_unscored_ids = create_direct_call(_append_unscored_ids)
        self._find_leading_variants = create_direct_call(find_leading_variants)

    def select_matches(
        self, view: CatalogView, placement: ResolvedPlacement, clauses: Sequence[Clause]
    ) -> None:
        """Find the items of `view` that satisfy `clauses` and the rules of `placement`."""
        self.view = view
        self._rules = placement.rules.arrays
        code_count = view.items.n_codes
        if len(self.matches) != count_words(code_count):
            self.matches = np.empty(count_words(code_count), np.int64)
            self._related_matches = np.empty_like(self.matches)
        self.matches.fill(-1)
        self._match_count = view.items.attributes.narrow_matches(clauses, code_count, self.matches)
        is_large = code_count > _SMALL_CATALOG_SIZE
        max_count = _MAX_MASKED_MATCHES_IF_LARGE if is_large else _MAX_MASKED_MATCHES
        self._is_masked = self._match_count <= max_count
        self._has_one_category = any(
            clause.name == _RELATED_ATTRIBUTE and len(clause.values) == 1 and not clause.is_negated
            for clause in clauses
        )
        self._popular_matches: tuple[Int32Array, bool] | None = None

    def find_popular_matches(self) -> tuple[Int32Array, bool]:
        """Return the most popular matching products, best first, and whether those are all."""
        if self._popular_matches is None:
            min_count = self._match_count + 1 if self._is_masked else _POPULAR_MATCH_COUNT
            self._popular_matches = self._find_popular(self.matches, self._match_count, min_count)
        return self._popular_matches

    def find_more_matches(self) -> tuple[Int32Array, bool]:
        """Return a longer result of `find_popular_matches`, for a list that rules left short."""
        return self._find_popular(self.matches, self._match_count, _EXTENDED_MATCH_COUNT)

    def score_queries(self, scorer: Scorer, queries: QueryBatch, out: Candidates) -> None:
        """Write to `out` the matching candidates of `scorer` for `queries`."""
        self._extendable: list[tuple[QueryBatch, Candidates]] = []
        if queries.n_queries == 1:
            self._score_query(scorer, queries, out)
            return
        for index in range(queries.n_queries):
            row = Candidates._make(array[index : index + 1] for array in out)
            self._score_query(scorer, _slice_query(queries, index), row)

    def extend_candidates(self) -> None:
        """Append related and popular matches, unscored, where `score_queries` has not."""
        for query, out in self._extendable:
            ids = self._add_popular_matches(self._add_related_matches(query, out), out)
            self._append_unscored_ids(self.view.products.marks, ids, out)

    def _score_query(self, scorer: Scorer, query: QueryBatch, out: Candidates) -> None:
        is_padded = query.strategy not in UNPADDED_STRATEGIES
        ids = self.find_popular_matches()[0] if self._is_masked and is_padded else _NO_PRODUCTS
        if not 0 < len(ids) <= out.ids.shape[1]:
            self._retrieve_matches(scorer, query, out)
            if not is_padded or not self._match_count or scorer.get_ranked_ids() is not None:
                return
            self._extendable.append((query, out))
            if out.counts[0] >= _MIN_RETRIEVED_COUNT:
                return
            ids = self._add_related_matches(query, out)
            if len(ids) < _MAX_RELATED_COUNT:
                ids = self._add_popular_matches(ids, out)
                self._extendable.pop()
        elif query.strategy in _RELATED_STRATEGIES:
            out.counts[0] = 0  # The order of `ids` is that of any that the scorer omits.
            ids = self._add_popular_matches(self._add_related_matches(query, out), out)
        if len(ids):
            scorer.score_queries(query._replace(candidate_ids=ids), out)
            self._append_unscored_ids(self.view.products.marks, ids, out)

    def _retrieve_matches(self, scorer: Scorer, query: QueryBatch, out: Candidates) -> None:
        if self._is_masked:
            self._mask.reserve_rows(len(query.eligible))
            mask = self._mask.array[: len(query.eligible)]
            product_ids = self.find_popular_matches()[0].astype(np.intp)
            mask[product_ids] = query.eligible[product_ids]
            try:
                scorer.score_queries(query._replace(eligible=mask), out)
            finally:
                mask[product_ids] = 0
            return
        products = self.view.products
        if (ranked_ids := scorer.get_ranked_ids()) is not None:
            ids = np.empty(out.ids.shape[1], np.int32)
            count = self._copy_matching_ids(products, self._rules, self.matches, ranked_ids, ids)
            query = query._replace(candidate_ids=ids[:count])
        scorer.score_queries(query, out)
        self._remove_mismatches(products, self._rules, self.matches, out)

    def _add_related_matches(self, query: QueryBatch, out: Candidates) -> Int32Array:
        """Return the candidates in `out`, then the matches related to `query`."""
        return self._join_ids(out.ids[0, : out.counts[0]], self._find_related_matches(query), out)

    def _add_popular_matches(self, ids: Int32Array, out: Candidates) -> Int32Array:
        return self._join_ids(ids, self.find_popular_matches()[0], out)

    def _join_ids(self, first: Int32Array, second: Int32Array, out: Candidates) -> Int32Array:
        """Return the distinct ids of `first` and then `second`, up to the width of `out`."""
        ids = np.empty(out.ids.shape[1], np.int32)
        return ids[: self._join_distinct_ids(self.view.products.marks, first, second, ids)]

    def _find_popular(
        self, matches: Int64Array, match_count: int, min_count: int
    ) -> tuple[Int32Array, bool]:
        return self.view.popularity_tiers.find_popular_products(
            self.view.products, self._rules.weights, matches, match_count, min_count
        )

    def _find_related_matches(self, query: QueryBatch) -> Int32Array:
        """Return the most popular matches in the categories of the newest items of `query`."""
        view = self.view
        seeds = query.cells["item"][-_RELATED_SEED_COUNT:]
        if not len(seeds):
            seeds = query.profile_cells["item"][:_RELATED_SEED_COUNT]
        if query.strategy not in _RELATED_STRATEGIES or self._has_one_category or not len(seeds):
            return _NO_PRODUCTS
        codes = np.empty(len(seeds), np.int64)
        self._find_leading_variants(view.products, seeds.astype(np.int64), codes)
        values: list[str | float | bool] = []
        for row in filter(None, view.items.get_rows(codes)):
            value = row.attributes.get(_RELATED_ATTRIBUTE, [])
            values += value if isinstance(value, list) else [value]
        if not values:
            return _NO_PRODUCTS
        related = self._related_matches
        np.copyto(related, self.matches)
        clauses = [Clause(_RELATED_ATTRIBUTE, tuple(values))]
        match_count = view.items.attributes.narrow_matches(clauses, view.items.n_codes, related)
        if not match_count:
            return _NO_PRODUCTS
        return self._find_popular(related, match_count, _MAX_RELATED_COUNT)[0][:_MAX_RELATED_COUNT]


def warm_up_filtering(view: CatalogView) -> None:
    """Run the kernels that only a large catalogue needs, on the scratch `view`."""
    for column in view.items.attributes.columns.values():
        column.merge_log()
    rules = view.placements[None].rules.arrays
    matches = np.zeros(count_words(view.items.n_codes), np.int64)
    _copy_matching_ids(view.products, rules, matches, _NO_PRODUCTS, _NO_PRODUCTS)
    _remove_mismatches(view.products, rules, matches, Candidates.allocate(1, 1))


def _slice_query(queries: QueryBatch, index: int) -> QueryBatch:
    ptr = queries.ptr[index : index + 2]
    query = queries._replace(ptr=ptr - ptr[0], cells=queries.cells[ptr[0] : ptr[1]])
    if not len(queries.profile_ptr):
        return query
    ptr = queries.profile_ptr[index : index + 2]
    cells = queries.profile_cells[ptr[0] : ptr[1]]
    return query._replace(profile_ptr=ptr - ptr[0], profile_cells=cells)


@inline
def _is_match(products: ProductIndex, rules: RuleArrays, matches: Int64Array, product: int) -> bool:
    return find_allowed_variant(products, rules, matches, to_int64(0), product) != 0


@inline
def _prefetch_variants(products: ProductIndex, rules: RuleArrays, ids: Int32Array) -> None:
    for product in ids:
        prefetch(products.first_group, product)
    for product in ids:
        group = products.first_group[product]
        prefetch(products.items, group)
        prefetch(products.links, group)
        prefetch(rules.weights, group)


@lean_kernel
def _copy_matching_ids(
    products: ProductIndex, rules: RuleArrays, matches: Int64Array, ids: Int32Array, out: Int32Array
) -> int:
    """Fill `out` with the first `ids` that have a variant in `matches`; return their count."""
    count = 0
    for start in range(0, len(ids), _PREFETCH_COUNT):
        batch = ids[start : start + _PREFETCH_COUNT]
        _prefetch_variants(products, rules, batch)
        for product in batch:
            if count == len(out):
                return count
            if _is_match(products, rules, matches, product):
                out[count] = product
                count += 1
    return count


@lean_kernel
def _remove_mismatches(
    products: ProductIndex, rules: RuleArrays, matches: Int64Array, candidates: Candidates
) -> None:
    """Keep those `candidates` of the first query that have a variant in `matches`."""
    _prefetch_variants(products, rules, candidates.ids[0, : candidates.counts[0]])
    count = 0
    for index in range(candidates.counts[0]):
        if _is_match(products, rules, matches, candidates.ids[0, index]):
            candidates.ids[0, count] = candidates.ids[0, index]
            candidates.scores[0, count] = candidates.scores[0, index]
            candidates.sources[0, count] = candidates.sources[0, index]
            count += 1
    candidates.counts[0] = count


@lean_kernel
def _join_distinct_ids(
    marks: Int32Array, first: Int32Array, second: Int32Array, out: Int32Array
) -> int:
    """Fill `out` with the distinct ids of `first`, then of `second`; return their count.

    `marks` is zeroed scratch.
    """
    count = 0
    for index in range(len(first) + min(len(second), len(out))):
        product = first[index] if index < len(first) else second[index - len(first)]
        if count < len(out) and not marks[product]:
            marks[product] = 1
            out[count] = product
            count += 1
    for product in out[:count]:
        marks[product] = 0
    return count


@lean_kernel
def _append_unscored_ids(marks: Int32Array, ids: Int32Array, candidates: Candidates) -> None:
    """Append the `ids` that the scorer omitted to the first query's `candidates`, with score 0."""
    count = candidates.counts[0]
    for product in candidates.ids[0, :count]:
        marks[product] = 1
    for product in ids:
        if not marks[product] and count < candidates.ids.shape[1]:
            candidates.ids[0, count] = product
            candidates.scores[0, count] = 0
            candidates.sources[0, count] = POPULAR
            count += 1
    for product in candidates.ids[0, :count]:
        marks[product] = 0
    candidates.counts[0] = count
