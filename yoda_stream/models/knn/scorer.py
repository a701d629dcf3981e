"""`neighbours`: collaborative filtering as in Sarwar et al. 2000, section 3.2.

Each past session is a customer. A session is recommended the items of its nearest customers.
"""

from typing import Any

import numpy as np

from yoda_stream.errors import ModelError
from yoda_stream.kernels.accumulators import DenseAccumulator
from yoda_stream.kernels.array_types import (
    Array,
    Float32Array,
    Float64Array,
    Int32Array,
    Int64Array,
    RecordArray,
    UInt8Array,
    UInt32Array,
)
from yoda_stream.kernels.jit import lean_kernel
from yoda_stream.models.baskets import build_basket_matrix, compute_min_count
from yoda_stream.models.history import History
from yoda_stream.models.knn.search import (
    NeighborScratch,
    NeighborSpace,
    accumulate_rows,
    find_neighbors,
)
from yoda_stream.models.model import Model
from yoda_stream.models.scorer import (
    BROWSED_TOGETHER,
    Candidates,
    QueryBatch,
    Scorer,
    write_top_candidates,
)
from yoda_stream.settings.model import ModelSettings
from yoda_stream.settings.papers import NeighborsOptions

# Rules are mined for each list, so of each length only the best-supported antecedents are tried.
_MAX_ANTECEDENTS = 2000
# Items that a rule predicts rank above all others; frequency breaks ties in confidence.
_RULE_BASE_SCORE = 0.5
_CONFIDENCE_WEIGHT = 0.499
_FREQUENCY_WEIGHT = 0.001
# The SVD reduces an unrelated customer to rounding noise, which has no direction.
_MIN_NORM = 1e-4
_MIN_RELATIVE_SINGULAR_VALUE = 1e-4
_MIN_WEIGHT = 1e-6


class NeighborsScorer(Scorer):
    """Scores items by their frequency, or by association rules, among the nearest sessions."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._options = model.require_options(NeighborsOptions)
        self._space = _read_space(model)
        n_items = model.items.n_clicked
        n_customers = len(self._space.weights)
        self._scratch = NeighborScratch(
            dot_products=DenseAccumulator.allocate(n_customers),
            query_items=np.zeros(n_items, np.uint32),
            is_query_item=np.zeros(n_items, np.uint8),
            is_selected=np.zeros(n_customers, np.uint8),
        )
        self._accumulator = DenseAccumulator.allocate(n_items)
        self._neighbors = np.zeros(self._options.size, np.uint32)

    @classmethod
    def fit(cls, history: History, settings: ModelSettings) -> dict[str, Array]:
        """Index the newest sessions of `history` as `settings.neighbours` specifies."""
        options = settings.neighbours
        baskets = build_basket_matrix(history)[::-1][: options.max_sessions]
        buyers = baskets.tocsc()
        sizes = np.diff(baskets.indptr)
        weights = sizes**-0.5 if options.unit_length else np.ones(len(sizes))
        item_vectors = _fit_item_vectors(baskets, weights, options, settings.seed)
        customer_vectors = baskets @ item_vectors
        means = np.zeros(len(sizes))
        if item_vectors.size:
            norms = np.linalg.norm(customer_vectors, axis=1)
        else:
            if options.proximity == "pearson":
                means = sizes / baskets.shape[1]
            norms = np.sqrt(sizes * (1 - means))
        return {
            "basket_ptr": baskets.indptr.astype(np.int64),
            "baskets": baskets.indices.astype(np.uint32),
            "buyer_ptr": buyers.indptr.astype(np.int64),
            "buyers": buyers.indices.astype(np.uint32),
            "item_vectors": item_vectors,
            "customer_vectors": customer_vectors.T,
            "weights": weights.astype(np.float32),
            "means": means.astype(np.float32),
            "inverse_lengths": (1 / np.where(norms > _MIN_NORM, norms, np.inf)).astype(np.float32),
        }

    def _fill_candidates(self, queries: QueryBatch, out: Candidates) -> None:
        is_aggregate = self._options.neighbourhood == "aggregate"
        if self._options.generation == "most-frequent":
            _write_most_frequent(
                queries.ptr,
                queries.cells,
                self._space,
                is_aggregate,
                self._scratch,
                self._neighbors,
                self._accumulator,
                queries.eligible,
                queries.allows_repeats,
                out,
            )
            return
        for query in range(queries.n_queries):
            cells = queries.cells[queries.ptr[query] : queries.ptr[query + 1]]
            count = find_neighbors(self._space, cells, is_aggregate, self._scratch, self._neighbors)
            n_touched = self._score_rules(self._neighbors[:count], cells["item"]) if count else 0
            write_top_candidates(
                self._accumulator,
                n_touched,
                cells,
                queries.eligible,
                queries.allows_repeats,
                1.0,
                BROWSED_TOGETHER,
                out,
                query,
            )

    def _score_rules(self, neighbors: UInt32Array, query_items: Int32Array) -> int:
        """Score predicted items above `_RULE_BASE_SCORE`, and others below it by frequency."""
        options = self._options
        ptr = self._space.basket_ptr
        baskets = self._space.baskets
        rows = [baskets[ptr[customer] : ptr[customer + 1]] for customer in neighbors]
        items, columns, counts = np.unique(
            np.concatenate(rows), return_inverse=True, return_counts=True
        )
        min_count = compute_min_count(options.rule_support, len(rows))
        is_frequent = counts >= min_count
        neighbor_indexes = np.repeat(np.arange(len(rows)), [len(row) for row in rows])
        incidence = np.zeros((np.count_nonzero(is_frequent), len(rows)), np.float32)
        kept = is_frequent[columns]
        incidence[(np.cumsum(is_frequent) - 1)[columns[kept]], neighbor_indexes[kept]] = 1
        confidences = np.zeros(len(items))
        query_rows = np.flatnonzero(np.isin(items[is_frequent], query_items))
        confidences[is_frequent] = _compute_max_confidences(
            incidence, query_rows, min_count, options.rule_length
        )
        frequencies = counts / len(rows)
        rule_scores = (
            _RULE_BASE_SCORE + _CONFIDENCE_WEIGHT * confidences + _FREQUENCY_WEIGHT * frequencies
        )
        self._accumulator.scores[items] = np.where(
            confidences >= options.rule_confidence, rule_scores, _RULE_BASE_SCORE * frequencies
        )
        self._accumulator.touched[: len(items)] = items
        return len(items)


def _compute_max_confidences(
    incidence: Float32Array, query_rows: Int64Array, min_count: int, max_length: int
) -> Array:
    """For each row of `incidence` [item, neighbor], return the best rule from `query_rows`."""
    confidences = np.zeros(len(incidence))
    antecedents = query_rows[:, None]
    supporters = incidence[query_rows]
    for _ in range(max_length):
        if not len(antecedents):
            break
        joint_counts = (supporters @ incidence.T).astype(np.float64)
        joint_counts[joint_counts < min_count] = 0
        np.put_along_axis(joint_counts, antecedents, 0, axis=1)
        confidences = np.maximum(
            confidences, (joint_counts / supporters.sum(axis=1, keepdims=True)).max(axis=0)
        )
        parents, added = np.nonzero(
            joint_counts[:, query_rows] * (query_rows > antecedents[:, -1:])
        )
        kept = np.argsort(-joint_counts[parents, query_rows[added]], kind="stable")[
            :_MAX_ANTECEDENTS
        ]
        parents = parents[kept]
        added = query_rows[added[kept]]
        antecedents = np.column_stack([antecedents[parents], added])
        supporters = supporters[parents] * incidence[added]
    return confidences


def _fit_item_vectors(
    baskets: Any, weights: Float64Array, options: NeighborsOptions, seed: int
) -> Array:
    """Return the projection of a basket into the reduced space; without SVD it has no columns."""
    if options.representation == "original" or not baskets.nnz:
        return np.zeros((baskets.shape[1], 0), np.float32)
    from sklearn.utils.extmath import randomized_svd
    from threadpoolctl import threadpool_limits

    weighted = baskets.multiply(weights[:, None].astype(np.float32)).tocsr()
    rank = min(options.dimensions, *baskets.shape)
    # BLAS threads spin-wait on a busy machine, and sum in a nondeterministic order.
    with threadpool_limits(1):
        _, singular_values, components = randomized_svd(weighted, rank, random_state=seed)
    vectors: Array = components[
        singular_values > _MIN_RELATIVE_SINGULAR_VALUE * singular_values[0]
    ].T.astype(np.float32)
    # Centering is linear, so centering the item vectors turns Pearson into a cosine.
    if options.proximity == "pearson":
        vectors -= vectors.mean(axis=1, keepdims=True)
    return vectors


def _read_space(model: Model) -> NeighborSpace:
    n_items = model.items.n_clicked
    weights = model.require_array("weights", np.float32, (None,))
    n_customers = len(weights)
    if (weights < _MIN_WEIGHT).any():
        raise ModelError(
            f"model array 'weights' must be at least {_MIN_WEIGHT}, got {weights.min()}"
        )
    baskets = model.require_array("baskets", np.uint32, (None,), (0, n_items))
    item_vectors = model.require_array("item_vectors", np.float32, (n_items, None))
    return NeighborSpace(
        model.require_offsets("basket_ptr", n_customers, len(baskets)),
        baskets,
        model.require_offsets("buyer_ptr", n_items, len(baskets)),
        model.require_array("buyers", np.uint32, baskets.shape, (0, n_customers)),
        item_vectors,
        model.require_array("customer_vectors", np.float32, (item_vectors.shape[1], n_customers)),
        weights,
        model.require_array("means", np.float32, (n_customers,)),
        model.require_array("inverse_lengths", np.float32, (n_customers,)),
    )


@lean_kernel
def _write_most_frequent(
    ptr: Int64Array,
    cells: RecordArray,
    space: NeighborSpace,
    is_aggregate: bool,
    scratch: NeighborScratch,
    neighbors: UInt32Array,
    accumulator: DenseAccumulator,
    eligible: UInt8Array,
    allows_repeats: bool,
    out: Candidates,
) -> None:
    for query in range(len(ptr) - 1):
        query_cells = cells[ptr[query] : ptr[query + 1]]
        n_neighbors = find_neighbors(space, query_cells, is_aggregate, scratch, neighbors)
        n_touched = accumulate_rows(
            space.basket_ptr, space.baskets, neighbors[:n_neighbors], 1.0, accumulator, 0
        )
        scale = 1 / max(n_neighbors, 1)
        write_top_candidates(
            accumulator,
            n_touched,
            query_cells,
            eligible,
            allows_repeats,
            scale,
            BROWSED_TOGETHER,
            out,
            query,
        )
