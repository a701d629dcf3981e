"""`yoda-paper`: Yoda as Shahabi et al. 2001 describe it, without the improvements in `yoda`."""

from collections.abc import Sequence

import numpy as np

from yoda_stream.domain.feature_matrix import build_matrices
from yoda_stream.errors import ModelError
from yoda_stream.kernels.accumulators import DenseAccumulator, mark_touched
from yoda_stream.kernels.array_types import (
    Array,
    Float32Array,
    Float64Array,
    Int32Array,
    Int64Array,
    RecordArray,
    UInt8Array,
)
from yoda_stream.kernels.jit import lean_kernel
from yoda_stream.models.history import History
from yoda_stream.models.model import Model
from yoda_stream.models.scorer import (
    CLUSTER,
    NO_CLUSTER,
    REPORTED_CLUSTERS,
    Candidates,
    ClusterSummary,
    QueryBatch,
    Reason,
    Scorer,
    write_top_candidates,
)
from yoda_stream.models.yoda_paper import clustering
from yoda_stream.models.yoda_paper.clustering import N_PLANES, Concepts, SparseMatrices
from yoda_stream.models.yoda_paper.terms import extract_catalog_terms, to_terms
from yoda_stream.models.yoda_paper.wish_lists import BucketIndex, build_wish_list, vote_by_mode
from yoda_stream.settings.model import ModelSettings
from yoda_stream.settings.papers import YodaPaperOptions

_DISTANCE_QUANTILE = 0.99
_DISTANCE_SAMPLE_SIZE = 10_000
_REPORTED_FAVORITES = 5
# A few identical sessions are all at distance 0, which would leave no similarity.
_MIN_DEFAULT_DISTANCE = 2
_EPSILON = 1e-12


class YodaPaperScorer(Scorer):
    """Classifies a session softly, and aggregates the wish-lists of the similar clusters."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._options = model.require_options(YodaPaperOptions)
        self.order = self._options.order
        n_items = model.items.n_rows
        self._sizes = model.require_array("sizes", np.int64, (None,))
        n_clusters = len(self._sizes)
        concept_by_item = model.require_array("concepts", np.int32, (n_items,), (0, n_items))
        pairs = model.require_array("pairs", np.int64, (None,))
        self._concepts = Concepts(concept_by_item, int(concept_by_item.max(initial=-1)) + 1, pairs)
        self._slots_by_row = np.zeros(self._concepts.n_concepts + len(pairs), np.int32)
        clusters = model.require_array("mean_clusters", np.int32, (None,), (0, n_clusters))
        self._means = SparseMatrices(
            model.require_offsets("mean_ptr", len(self._slots_by_row), len(clusters)),
            clusters,
            model.require_array("means", np.float32, (len(clusters), N_PLANES)),
        )
        self._max_distance = float(model.require_array("max_distance", np.float64, (1,))[0])
        self._wish_lists = model.require_array("wishes", np.int32, (n_clusters, None), (0, n_items))
        self._preferences = model.require_array(
            "preferences", np.float32, self._wish_lists.shape, (0, 2)
        )
        names = model.require_array("property_names", np.uint8, (None,)).tobytes()
        self._property_names = names.decode(errors="replace").split("\0")
        self._favorites = model.require_array(
            "favourites", np.int8, (n_clusters, len(self._property_names))
        )
        self._accumulator = DenseAccumulator.allocate(n_items)

    @classmethod
    def fit(cls, history: History, settings: ModelSettings) -> dict[str, Array]:
        """Cluster the sessions of `history` and vote on wish-lists, per `settings.yoda_paper`."""
        options = settings.yoda_paper
        cell_ptr, cells = build_matrices(history.event_ptr, history.events, options.order)
        concepts = clustering.find_concepts(cells, _assign_concepts(history, options.concept))
        n_rows = concepts.n_concepts + len(concepts.pairs)
        sessions = SparseMatrices.from_sessions(
            cell_ptr, cells, concepts, np.zeros(n_rows, np.int32)
        )
        labels = np.empty(0, np.int64)
        if history.n_sessions:
            labels = clustering.label_sessions(sessions, n_rows, options.clusters, settings.seed)
        means = clustering.compute_cluster_means(sessions, labels, n_rows)
        sizes = np.bincount(labels)
        newest = sessions._replace(ptr=sessions.ptr[-_DISTANCE_SAMPLE_SIZE:])
        distances = clustering.compute_pped(newest, means, len(sizes))
        distance_quantile = np.quantile(distances, _DISTANCE_QUANTILE) if distances.size else 0
        return {
            "sizes": sizes.astype(np.int64),
            "concepts": concepts.concept_by_item,
            "pairs": concepts.pairs,
            "mean_ptr": means.ptr.astype(np.int64),
            "mean_clusters": means.keys,
            "means": means.values,
            "max_distance": np.array(
                [options.max_distance or max(distance_quantile, _MIN_DEFAULT_DISTANCE)], np.float64
            ),
            **_build_wish_lists(history, labels, options, settings.seed),
        }

    def _fill_candidates(self, queries: QueryBatch, out: Candidates) -> None:
        similarities = self._compute_similarities(queries.ptr, queries.cells)
        terms = (
            clustering.fuzzify_similarities(similarities, self._options.terms) / self._options.terms
        )
        _aggregate_wish_lists(
            queries.ptr,
            queries.cells,
            terms,
            self._wish_lists,
            self._preferences,
            self._accumulator,
            queries.eligible,
            queries.allows_repeats,
            out,
        )
        best = np.argsort(-similarities, axis=1, kind="stable")[:, :REPORTED_CLUSTERS]
        top_similarities = np.take_along_axis(similarities, best, axis=1)
        out.clusters[: len(best), : best.shape[1]] = np.where(
            top_similarities > 0, best, NO_CLUSTER
        )
        out.similarities[: len(best), : best.shape[1]] = top_similarities

    def classify_session(self, cells: RecordArray) -> list[tuple[int, float]]:
        """Return (cluster, similarity) pairs for the Feature Matrix `cells`, best first."""
        return _rank_positive_values(
            self._compute_similarities(np.array([0, len(cells)]), cells)[0]
        )

    def explain_items(self, query: QueryBatch, ids: Sequence[int]) -> list[Reason]:
        """Return the clusters whose wish-lists contribute each of `ids` to `query`."""
        similarities = self._compute_similarities(query.ptr, query.cells)
        terms = (
            clustering.fuzzify_similarities(similarities, self._options.terms)[0]
            / self._options.terms
        )
        products = (
            terms * (self._preferences * (self._wish_lists == id_)).sum(axis=1) for id_ in ids
        )
        return [
            Reason(clusters=_rank_positive_values(product)[:REPORTED_CLUSTERS])
            for product in products
        ]

    def summarize_clusters(self) -> list[ClusterSummary]:
        """Return each cluster's size, favorite properties and wish-list."""
        return [
            ClusterSummary(cluster, int(size), self._format_favorites(cluster), items.tolist())
            for cluster, (size, items) in enumerate(zip(self._sizes, self._wish_lists, strict=True))
        ]

    def _format_favorites(self, cluster: int) -> list[str]:
        favored = _rank_positive_values(self._favorites[cluster] - 1.0)[:_REPORTED_FAVORITES]
        n_terms = self._options.terms
        return [
            f"{self._property_names[index]} ({excess + 1:g} of {n_terms})"
            for index, excess in favored
        ]

    def _compute_similarities(self, ptr: Int64Array, cells: RecordArray) -> Array:
        """Return (MaxDistance - TPPED) / MaxDistance; 0 for a session with no cells."""
        sessions = SparseMatrices.from_sessions(ptr, cells, self._concepts, self._slots_by_row)
        distances = clustering.compute_pped(sessions, self._means, len(self._sizes))
        similarities: Array = (1 - distances / max(self._max_distance, _EPSILON)).clip(0, 1)
        return similarities * (np.diff(ptr) > 0)[:, None]


def _rank_positive_values(values: Array) -> list[tuple[int, float]]:
    order = np.argsort(-values, kind="stable")[: np.count_nonzero(values > 0)]
    return list(zip(order.tolist(), values[order].tolist(), strict=True))


def _assign_concepts(history: History, attribute: str | None) -> Array:
    """Number the attribute's values. An item without one is a concept of its own."""
    values = [item.attributes.get(attribute or "") if item else None for item in history.catalog]
    if attribute and history.n_sessions and all(value is None for value in values):
        raise ModelError(f"model.yoda_paper.concept: no catalogue item has {attribute!r}")
    numbers: dict[int | str, int] = {}
    keys = (row if value is None else str(value) for row, value in enumerate(values))
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int32)


def _build_wish_lists(
    history: History, labels: Int64Array, options: YodaPaperOptions, seed: int
) -> dict[str, Array]:
    n_items = history.items.n_rows
    n_terms = options.terms
    items = history.events["item"]
    members = np.repeat(labels, np.diff(history.event_ptr))
    browsed = np.split(items[np.argsort(members)], np.cumsum(np.bincount(members)))[:-1]
    names, terms = extract_catalog_terms(list(history.catalog), n_terms, options.properties)
    if not names:
        # The paper assumes a catalog. Its benchmark derives properties from clusters, as here.
        hits = np.bincount(items, minlength=n_items).clip(1)
        hit_terms = [
            to_terms(np.bincount(cluster_items, minlength=n_items) / hits, n_terms)
            for cluster_items in browsed
        ]
        terms = np.column_stack(hit_terms or [np.ones(n_items, np.int8)])
        names = [f"browsed by cluster {cluster}" for cluster in range(terms.shape[1])]
    favorites = np.zeros((len(browsed), len(names)), np.int8)
    wish_lists = np.zeros((len(browsed), min(options.cut_off, n_items)), np.int32)
    preferences = np.zeros(wish_lists.shape, np.float32)
    buckets = BucketIndex.build(terms, n_terms, seed)
    for cluster, cluster_items in enumerate(browsed):
        favorites[cluster] = voted = vote_by_mode(terms, np.unique(cluster_items), n_terms)
        wish_lists[cluster], preferences[cluster] = build_wish_list(
            terms, buckets, voted, n_terms, options.cut_off, options.fetch * options.cut_off
        )
    joined = "\0".join(name.replace("\0", " ") for name in names)
    return {
        "property_names": np.frombuffer(joined.encode(), np.uint8),
        "favourites": favorites,
        "wishes": wish_lists,
        "preferences": preferences,
    }


@lean_kernel
def _aggregate_wish_lists(
    ptr: Int64Array,
    cells: RecordArray,
    weights: Float64Array,
    wish_lists: Int32Array,
    preferences: Float32Array,
    accumulator: DenseAccumulator,
    eligible: UInt8Array,
    allows_repeats: bool,
    out: Candidates,
) -> None:
    """Score each item by the maximum over clusters of the cluster's weight times preference."""
    for query in range(len(ptr) - 1):
        n_touched = 0
        for cluster in range(len(wish_lists)):
            for rank in range(wish_lists.shape[1]):
                item = wish_lists[cluster, rank]
                product = np.float32(weights[query, cluster] * preferences[cluster, rank])
                if product > accumulator.scores[item]:
                    n_touched = mark_touched(accumulator, n_touched, item)
                    accumulator.scores[item] = product
        query_cells = cells[ptr[query] : ptr[query + 1]]
        write_top_candidates(
            accumulator, n_touched, query_cells, eligible, allows_repeats, 1.0, CLUSTER, out, query
        )
