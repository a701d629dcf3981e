"""Scores complements by summing the lists of a basket's items and of their categories."""

from collections.abc import Sequence
from typing import NamedTuple, override

import numpy as np

from yoda_stream.common.progress import log_step
from yoda_stream.kernels.accumulators import DenseAccumulator, mark_touched
from yoda_stream.kernels.array_types import (
    Array,
    Float32Array,
    Int32Array,
    Int64Array,
    RecordArray,
    UInt8Array,
)
from yoda_stream.kernels.jit import inline, lean_kernel
from yoda_stream.kernels.sparse_lists import DECODED, SparseLists
from yoda_stream.models.history import History
from yoda_stream.models.scorer import (
    BOUGHT_TOGETHER,
    BROWSED_TOGETHER,
    POPULAR,
    Candidates,
    QueryBatch,
    Reason,
    Scorer,
    write_top_candidates,
)
from yoda_stream.models.session_blocks import iterate_blocks
from yoda_stream.models.stored_lists import read_lists, to_named_arrays
from yoda_stream.models.strategies.categories import CategoryScorer
from yoda_stream.models.yoda.item_attributes import NO_PRICE
from yoda_stream.settings.model import ModelSettings

# Weights are raised to this power, so that one strong link outranks several weak ones.
_EXPONENT = 1.75
_SHARPENED = np.maximum(DECODED**_EXPONENT, np.finfo(np.float32).eps ** 2).astype(np.float32)
_MIN_FACTOR = 1e-9  # Keeps every product of weights above 0, as `mark_touched` requires.
_MAX_PRICE_RATIO = 100  # A price counts as within this factor of the median.
_NO_VALUES = np.empty(0, np.float32)


class _ComplementTables(NamedTuple):
    by_item: SparseLists  # a list for each model row
    by_category: SparseLists
    prior_weights: Float32Array  # [row]: the weight of its category's list, from 0 to 1
    # The factors of `by_category`, which give the weight of any item beyond its lists:
    related: SparseLists  # a list of categories for each category
    demand: UInt8Array  # [row]: its encoded weight within its category
    observed: SparseLists  # for each row, the items that most often shared a basket with it


def create_empty_arrays() -> dict[str, Array]:
    """Return the arrays with which a model of no items has complement tables."""
    arrays: dict[str, Array] = {
        "complements.prior_weights": np.zeros(0, np.float32),
        "complements.demand": np.zeros(0, np.uint8),
        "complements.prices": np.zeros(0, np.float32),
    }
    # Category 0 stands for none, so it always has a list.
    list_counts = {"by_item": 0, "observed": 0, "by_category": 1, "related": 1}
    for name, list_count in list_counts.items():
        arrays |= to_named_arrays(f"complements.{name}", SparseLists.empty(list_count))
    return arrays


class ComplementScorer(CategoryScorer):
    """Scores complements of a query's items. A model without these tables uses its algorithm."""

    def __init__(self, algorithm: Scorer) -> None:
        super().__init__(algorithm)
        self._tables: _ComplementTables | None = None
        if self._has_arrays("complements"):
            model = self.model
            row_count = model.items.n_rows
            category_count = self._category_count
            self._tables = _ComplementTables(
                read_lists(model, "complements.by_item", row_count, row_count),
                read_lists(model, "complements.by_category", category_count, row_count),
                model.require_array("complements.prior_weights", np.float32, (row_count,), (0, 2)),
                read_lists(model, "complements.related", category_count, category_count),
                model.require_array("complements.demand", np.uint8, (row_count,)),
                read_lists(model, "complements.observed", row_count, row_count),
            )
            bounds = (0, _MAX_PRICE_RATIO + 1)
            prices = model.require_array("complements.prices", np.float32, (row_count,), bounds)
            self._revenue_values: Array = np.maximum(prices, 1 / _MAX_PRICE_RATIO) ** _EXPONENT
            self._accumulator = DenseAccumulator.allocate(row_count)
            self._category_scores = np.zeros(category_count, np.float32)

    @classmethod
    @override
    def fit(cls, history: History, settings: ModelSettings) -> dict[str, Array]:
        blocks = iterate_blocks(history.event_ptr, history.events)
        if not any(block.events["kind"].any() for block in blocks):  # There are only views.
            return {}
        # Serving does not need SciPy.
        from yoda_stream.models.strategies.complements.training import fit_complements

        with log_step("finding complements"):
            arrays = fit_complements(history, cls._fit_categories(history)["categories.rows"])
        return arrays and arrays | {
            "complements.prices": _compute_price_ratios(history.catalog.prices)
        }

    @override
    def _fill_candidates(self, queries: QueryBatch, out: Candidates) -> None:
        if self._tables is None:
            self._algorithm.score_queries(self._to_next_queries(queries), out)
            return
        _write_complements(
            queries.ptr,
            queries.cells,
            self._tables,
            self._get_categories(len(queries.eligible)),
            self._revenue_values if queries.objective == "revenue" else _NO_VALUES,
            queries.eligible,
            queries.candidate_ids,
            self._accumulator,
            self._category_scores,
            out,
        )

    @override
    def explain_items(self, query: QueryBatch, ids: Sequence[int]) -> list[Reason]:
        if self._tables is None:
            return super().explain_items(query, ids)
        by_item, by_category, prior_weights, *_ = self._tables
        categories = self._get_categories(len(query.eligible))
        basket = query.cells["item"].tolist()
        scores = np.zeros((len(ids), len(basket)))
        for column, item in enumerate(basket):
            scores[:, column] = _find_weights(by_category, categories[item], ids)
            if item < len(prior_weights):
                scores[:, column] *= prior_weights[item] ** _EXPONENT
                scores[:, column] += _find_weights(by_item, item, ids)
        return [
            Reason(
                clicks=[
                    (basket[column], row[column] / row.sum())
                    for column in np.argsort(-row, kind="stable")[: np.count_nonzero(row)]
                ]
            )
            for row in scores
        ]


def _find_weights(lists: SparseLists, list_index: int, ids: Sequence[int]) -> list[float]:
    span = slice(lists.ptr[list_index], lists.ptr[list_index + 1])
    weights = dict(zip(lists.items[span].tolist(), _SHARPENED[lists.weights[span]], strict=True))
    return [weights.get(item, 0) for item in ids]


def _compute_price_ratios(prices: Float32Array) -> Float32Array:
    """Return each of `prices` over their median; 1 for NO_PRICE."""
    is_known = prices != NO_PRICE
    ratios = np.ones(len(prices), np.float32)
    if is_known.any():
        ratios[is_known] = np.minimum(
            prices[is_known] / np.median(prices[is_known]), _MAX_PRICE_RATIO
        )
    return ratios


@lean_kernel
def _write_complements(
    ptr: Int64Array,
    cells: RecordArray,
    tables: _ComplementTables,
    categories: Int32Array,
    values: Float32Array,
    eligible: UInt8Array,
    candidate_ids: Int32Array,
    accumulator: DenseAccumulator,
    category_scores: Float32Array,
    out: Candidates,
) -> None:
    """Write to `out` the complements of each basket `cells[ptr[q]:ptr[q + 1]]`.

    `categories` is int32[id]. `values` is float32[row], a factor on each score, or else empty.
    `candidate_ids` are scored even if no list has them. `category_scores` is zeroed scratch.
    """
    for query in range(len(ptr) - 1):
        basket = cells[ptr[query] : ptr[query + 1]]
        count = 0
        for index in range(len(basket)):
            item = basket[index].item
            if item < len(tables.prior_weights):
                count = _add_list(accumulator, count, tables.by_item, item, 1.0)
            factor = _get_prior_factor(tables, item)
            count = _add_list(accumulator, count, tables.by_category, categories[item], factor)
        if len(candidate_ids):
            count = _add_unlisted_candidates(
                basket, tables, categories, candidate_ids, category_scores, accumulator, count
            )
        total = _MIN_FACTOR
        for row in accumulator.touched[:count]:
            if len(values):
                accumulator.scores[row] *= values[row]
            total += accumulator.scores[row]
        write_top_candidates(
            accumulator, count, basket, eligible, False, 1 / total, POPULAR, out, query
        )
        _label_members(basket, tables.by_item, BROWSED_TOGETHER, accumulator.scores, out, query)
        _label_members(basket, tables.observed, BOUGHT_TOGETHER, accumulator.scores, out, query)


@inline
def _label_members(
    basket: RecordArray,
    lists: SparseLists,
    source: int,
    flags: Float32Array,
    out: Candidates,
    query: int,
) -> None:
    """Give `source` to the candidates in the `lists` of `basket`. `flags` is zeroed scratch."""
    _set_member_flags(basket, lists, flags, 1.0)
    for rank in range(out.counts[query]):
        if flags[out.ids[query, rank]]:
            out.sources[query, rank] = source
    _set_member_flags(basket, lists, flags, 0.0)


@inline
def _set_member_flags(
    basket: RecordArray, lists: SparseLists, flags: Float32Array, value: float
) -> None:
    for index in range(len(basket)):
        item = basket[index].item
        if item < len(flags):
            for entry in range(lists.ptr[item], lists.ptr[item + 1]):
                flags[lists.items[entry]] = value


@inline
def _get_prior_factor(tables: _ComplementTables, item: int) -> float:
    if item >= len(tables.prior_weights):
        return 1.0
    return float(max(tables.prior_weights[item] ** _EXPONENT, _MIN_FACTOR))


@inline
def _add_unlisted_candidates(
    basket: RecordArray,
    tables: _ComplementTables,
    categories: Int32Array,
    candidate_ids: Int32Array,
    category_scores: Float32Array,
    accumulator: DenseAccumulator,
    touched_count: int,
) -> int:
    """Score by category the `candidate_ids` that have no score; return the new `touched_count`."""
    related = tables.related
    for index in range(len(basket)):
        category = categories[basket[index].item]
        factor = _get_prior_factor(tables, basket[index].item)
        for entry in range(related.ptr[category], related.ptr[category + 1]):
            category_scores[related.items[entry]] += factor * _SHARPENED[related.weights[entry]]
    for item in candidate_ids:
        if item < len(tables.demand) and category_scores[categories[item]]:
            touched_count = mark_touched(accumulator, touched_count, item)
            if not accumulator.scores[item]:
                score = category_scores[categories[item]] * _SHARPENED[tables.demand[item]]
                accumulator.scores[item] = score
    for index in range(len(basket)):
        category = categories[basket[index].item]
        for entry in range(related.ptr[category], related.ptr[category + 1]):
            category_scores[related.items[entry]] = 0
    return touched_count


@inline
def _add_list(
    accumulator: DenseAccumulator,
    touched_count: int,
    lists: SparseLists,
    list_index: int,
    factor: float,
) -> int:
    for entry in range(lists.ptr[list_index], lists.ptr[list_index + 1]):
        touched_count = mark_touched(accumulator, touched_count, lists.items[entry])
        accumulator.scores[lists.items[entry]] += factor * _SHARPENED[lists.weights[entry]]
    return touched_count
