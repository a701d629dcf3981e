"""Phase I of the paper: Feature Matrices (FMs) over concepts, their clusters, and PPED.

The paper only names the FM, so this is a reconstruction. A cell holds hits, mean position as a
fraction of the session, and view time in minutes. A cluster's FM is the mean of its members' FMs.
"""

from typing import NamedTuple, Self

import numpy as np

from yoda_stream.common.clock import MINUTE_MS
from yoda_stream.domain.feature_matrix import CELL, NO_ITEM
from yoda_stream.kernels.array_types import (
    Array,
    Float32Array,
    Float64Array,
    Int32Array,
    Int64Array,
    RecordArray,
)
from yoda_stream.kernels.jit import lean_kernel
from yoda_stream.models.yoda.serving.classification import find_cell_row

N_PLANES = 3
_HITS, _POSITION, _VIEW_MINUTES = range(N_PLANES)
_MIN_SPREAD = 1e-12
_KMEANS_SAMPLE_SIZE = 50_000


class Concepts(NamedTuple):
    """The rows of an FM: the concepts, followed by the two-concept segments in `pairs`."""

    concept_by_item: Int32Array  # [n_items]
    n_concepts: int
    pairs: Int64Array  # sorted: previous << 32 | concept


class SparseMatrices(NamedTuple):
    """FMs in CSR form: slice s has `values[ptr[s]:ptr[s + 1]]` at `keys[ptr[s]:ptr[s + 1]]`.

    For sessions, a slice is a session and a key is an FM row, or -1 if no cluster has that segment.
    For clusters, a slice is an FM row and a key is a cluster.
    """

    ptr: Int64Array
    keys: Int32Array
    values: Float32Array  # [n, N_PLANES]

    @classmethod
    def from_sessions(
        cls, cell_ptr: Int64Array, cells: RecordArray, concepts: Concepts, slots_by_row: Int32Array
    ) -> Self:
        """Merge the item-level `cells`, delimited by `cell_ptr`, into FMs over `concepts`.

        `slots_by_row` is zeroed scratch space with one entry for each FM row.
        """
        size = cell_ptr[-1] - cell_ptr[0]
        ptr = np.zeros(len(cell_ptr), np.int64)
        keys = np.empty(size, np.int32)
        values = np.zeros((size, N_PLANES), np.float32)
        _merge_cells(cell_ptr, cells, concepts, np.empty(1, CELL), slots_by_row, ptr, keys, values)
        return cls(ptr, keys[: ptr[-1]], values[: ptr[-1]])


def find_concepts(cells: RecordArray, concept_by_item: Int32Array) -> Concepts:
    """Return the FM rows that `cells` need, given the concept of each item, `concept_by_item`."""
    paired = cells[cells["previous"] != NO_ITEM]
    previous = concept_by_item[paired["previous"]]
    last = concept_by_item[paired["item"]]
    pairs = np.unique(previous.astype(np.int64) << 32 | last)
    return Concepts(concept_by_item, int(concept_by_item.max(initial=-1)) + 1, pairs)


@lean_kernel
def _merge_cells(
    cell_ptr: Int64Array,
    cells: RecordArray,
    concepts: Concepts,
    segment: RecordArray,
    slots_by_row: Int32Array,
    ptr: Int64Array,
    keys: Int32Array,
    values: Float32Array,
) -> None:
    concept_by_item = concepts.concept_by_item
    n_slots = 0
    for session in range(len(cell_ptr) - 1):
        for index in range(cell_ptr[session], cell_ptr[session + 1]):
            cell = cells[index]
            row = -1
            if max(cell.item, cell.previous) < len(concept_by_item):
                segment[0].item = concept_by_item[cell.item]
                segment[0].previous = (
                    NO_ITEM if cell.previous < 0 else concept_by_item[cell.previous]
                )
                row = find_cell_row(segment, 0, concepts.pairs, concepts.n_concepts)
            if row < 0 or not slots_by_row[row]:
                keys[n_slots] = row
                n_slots += 1
                if row >= 0:
                    slots_by_row[row] = n_slots
            slot = (n_slots if row < 0 else slots_by_row[row]) - 1
            values[slot, _HITS] += cell.hits
            values[slot, _POSITION] += cell.position_sum + cell.hits
            values[slot, _VIEW_MINUTES] += cell.view_ms / MINUTE_MS
        for slot in range(ptr[session], n_slots):
            values[slot, _POSITION] /= values[slot, _HITS] * (
                cells[cell_ptr[session + 1] - 1].last + 1
            )
            if keys[slot] >= 0:
                slots_by_row[keys[slot]] = 0
        ptr[session + 1] = n_slots


def label_sessions(sessions: SparseMatrices, n_rows: int, n_clusters: int, seed: int) -> Array:
    """Return a k-means label for each of `sessions`, FMs of `n_rows` rows, using `seed`.

    The FMs are normalized and projected on their top `n_clusters` singular vectors. On raw sparse
    FMs, k-means finds one huge cluster and a few crawlers.
    """
    import warnings

    from scipy import sparse
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.preprocessing import normalize
    from sklearn.utils.extmath import randomized_svd
    from threadpoolctl import threadpool_limits

    n_sessions = len(sessions.ptr) - 1
    shape = n_sessions, n_rows
    planes = [
        sparse.csr_array((plane, sessions.keys, sessions.ptr), shape) for plane in sessions.values.T
    ]
    matrices = normalize(sparse.hstack(planes, "csr"))
    sample = np.random.default_rng(seed).permutation(n_sessions)[:_KMEANS_SAMPLE_SIZE]
    # Threads would sum in varying order. Fewer distinct sessions than clusters is not an error.
    with (
        threadpool_limits(1),
        warnings.catch_warnings(action="ignore", category=ConvergenceWarning),
    ):
        _, _, components = randomized_svd(matrices[sample], n_clusters, random_state=seed)
        points = normalize(matrices @ components.T)
        k_means = KMeans(min(n_clusters, len(sample)), n_init=3, random_state=seed)
        labels: Int64Array = k_means.fit(points[sample]).predict(points)
    return np.unique(labels, return_inverse=True)[1]


def compute_cluster_means(
    sessions: SparseMatrices, labels: Int64Array, n_rows: int
) -> SparseMatrices:
    """Return the mean FM, of `n_rows` rows, of the `sessions` in each cluster of `labels`."""
    sizes = np.bincount(labels, minlength=1)
    members = np.repeat(labels, np.diff(sessions.ptr))
    entries, entry_indexes = np.unique(
        sessions.keys.astype(np.int64) * len(sizes) + members, return_inverse=True
    )
    rows, clusters = np.divmod(entries, len(sizes))
    sums = np.column_stack([np.bincount(entry_indexes, plane) for plane in sessions.values.T])
    means = (sums / sizes[clusters, None]).astype(np.float32)
    return SparseMatrices(
        np.searchsorted(rows, np.arange(n_rows + 1)), clusters.astype(np.int32), means
    )


def compute_pped(sessions: SparseMatrices, clusters: SparseMatrices, n_clusters: int) -> Array:
    """Return the distance from each of `sessions` to each of the `n_clusters` `clusters`.

    Only the cells that are present in the session count.
    """
    squares = np.zeros((len(sessions.ptr) - 1, n_clusters))
    _add_squared_distances(sessions, clusters, squares)
    distances: Array = np.sqrt(squares.clip(0))
    return distances


@lean_kernel
def _add_squared_distances(
    sessions: SparseMatrices, clusters: SparseMatrices, squares: Float64Array
) -> None:
    for session in range(len(squares)):
        norm = 0.0
        for index in range(sessions.ptr[session], sessions.ptr[session + 1]):
            row = sessions.keys[index]
            for plane in range(N_PLANES):
                value = np.float64(sessions.values[index, plane])
                norm += value * value
                if row < 0:
                    continue
                for entry in range(clusters.ptr[row], clusters.ptr[row + 1]):
                    mean = clusters.values[entry, plane]
                    squares[session, clusters.keys[entry]] += mean * (mean - 2 * value)
        for cluster in range(squares.shape[1]):
            squares[session, cluster] += norm


def fuzzify_similarities(similarities: Float64Array, n_terms: int) -> Array:
    """Map each row of `similarities` to terms from 1 to `n_terms`, its maximum to the highest.

    0 stays 0. The paper does not specify this step; on a fixed scale all clusters would get the
    same term.
    """
    highest = similarities.max(axis=1, keepdims=True, initial=0)
    spread = highest - similarities.min(axis=1, keepdims=True, initial=np.inf)
    relative_gaps = (highest - similarities) / np.maximum(spread, _MIN_SPREAD)
    terms: Array = np.rint(n_terms - (n_terms - 1) * relative_gaps) * (similarities > 0)
    return terms
