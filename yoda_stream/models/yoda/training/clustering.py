"""Broad clusters: k-means over session Feature Matrices, projected onto the item embeddings."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from yoda_stream.domain.feature_matrix import NO_ITEM
from yoda_stream.kernels.array_types import (
    Array,
    Float32Array,
    Float64Array,
    Int32Array,
    Int64Array,
    RecordArray,
)
from yoda_stream.kernels.jit import inline, lean_kernel
from yoda_stream.kernels.simd import Vector, load_vector, prefetch, store_vector, sum_lanes, zeros
from yoda_stream.kernels.sparse_lists import (
    DECODED,
    SparseAccumulator,
    SparseLists,
    add_weight,
    allocate_lists,
    trim_lists,
    write_list,
)
from yoda_stream.models.item_stats import N_EMBEDDING_DIMENSIONS
from yoda_stream.models.scorer import NO_CLUSTER
from yoda_stream.models.yoda.serving.classification import (
    CLUSTERS_PER_CELL,
    PLANES,
    CellIndex,
    compute_cell_values,
    find_cell_row,
)

_SAMPLES_PER_CENTER = 24
_ASSIGNMENT_CHUNK_SIZE = 256
_BLOCK_ROWS = 16_384
_PROPAGATION_STEPS = 3
_PREFETCH_DISTANCE = 12
_SELF_LOOP_WEIGHT = np.float32(0.2)
# Longer sessions are down-weighted, so that one cannot put its items into a cluster's wish-list.
_MAX_UNDAMPED_CELLS = 8
_MIN_NORM = 1e-12
_EPSILON = 1e-9


class BroadClusters(NamedTuple):
    """Each cluster's mean Feature Matrix, wish-list and session count."""

    cell_index: CellIndex
    browsed: SparseLists
    sizes: Int32Array


def embed_items(transitions: SparseLists, seed: int) -> Float32Array:
    """Return unit vectors [item count, N_EMBEDDING_DIMENSIONS] that are close for co-browsed items.

    They start as random vectors from `seed`, and are averaged along `transitions`.
    """
    item_count = len(transitions.ptr) - 1
    rng = np.random.default_rng(seed)
    embeddings = rng.standard_normal((item_count, N_EMBEDDING_DIMENSIONS), np.float32)
    averaged = np.empty_like(embeddings)
    for _ in range(_PROPAGATION_STEPS):
        _average_neighbors(transitions, embeddings, averaged)
        embeddings, averaged = averaged, embeddings
    return embeddings


@inline
def _normalize_vector(vector: Vector) -> Vector:
    return vector * (1 / max(np.sqrt(sum_lanes(vector * vector)), _MIN_NORM))


@lean_kernel
def _average_neighbors(
    transitions: SparseLists, embeddings: Float32Array, out: Float32Array
) -> None:
    """Write to `out` each row of `embeddings`, mixed with the mean of its `transitions`."""
    width = N_EMBEDDING_DIMENSIONS
    last_entry = len(transitions.items) - 1
    for item in range(len(embeddings)):
        total = zeros(N_EMBEDDING_DIMENSIONS)
        for entry in range(transitions.ptr[item], transitions.ptr[item + 1]):
            upcoming = transitions.items[min(entry + _PREFETCH_DISTANCE, last_entry)] * width
            for offset in (0, width // 2, width - 1):  # A row may span three cache lines.
                prefetch(embeddings, upcoming + offset)
            row = load_vector(embeddings, transitions.items[entry] * width, N_EMBEDDING_DIMENSIONS)
            total += row * DECODED[transitions.weights[entry]]
        own = _normalize_vector(load_vector(embeddings, item * width, N_EMBEDDING_DIMENSIONS))
        mixed = _normalize_vector(total) + own * _SELF_LOOP_WEIGHT
        store_vector(out, item * width, _normalize_vector(mixed))


def iterate_row_blocks(row_count: int) -> Iterator[slice]:
    """Yield slices that cover `row_count` rows, short enough that temporary arrays stay small."""
    for start in range(0, row_count, _BLOCK_ROWS):
        yield slice(start, min(start + _BLOCK_ROWS, row_count))


def fit_k_means(
    points: Float32Array, cluster_count: int, seed: int, iteration_count: int = 4
) -> Int32Array:
    """Label `points` with up to `cluster_count` consecutive labels from 0.

    The centers are fitted in `iteration_count` iterations, on a sample drawn with `seed`.
    """
    rng = np.random.default_rng(seed)
    sample = points[rng.permutation(len(points))[: _SAMPLES_PER_CENTER * cluster_count]]
    centers = sample[:cluster_count]
    for _ in range(iteration_count):
        labels = _assign_labels(sample, centers)
        ones = np.ones(len(labels), np.float32)
        membership = sparse.csr_array((ones, (labels, np.arange(len(labels)))))
        centers = (membership @ sample) / membership.sum(axis=1)[:, None]
    return _assign_labels(points, centers)


def cluster_sessions(
    cell_ptr: Int64Array,
    cells: RecordArray,
    session_weights: Float64Array,
    item_embeddings: Float32Array,
    plane_weights: Float32Array,
    max_clusters: int,
    list_length: int,
    seed: int,
) -> BroadClusters:
    """Cluster the sessions whose Feature Matrices are `cells[cell_ptr[s]:cell_ptr[s + 1]]`.

    Args:
        session_weights: each session's weight in the means and wish-lists.
        item_embeddings: [item count, dimension count], the space in which sessions are compared.
        plane_weights: [PLANES].
        max_clusters: the k of k-means. Empty clusters are dropped.
        list_length: the maximum length of a wish-list.
        seed: for k-means.
    """
    item_count = len(item_embeddings)
    is_pair = cells["previous"] != NO_ITEM
    pair_cells = cells[is_pair]
    pair_keys, pair_counts = np.unique(
        pair_cells["previous"].astype(np.int64) << 32 | pair_cells["item"], return_counts=True
    )
    pairs = pair_keys[pair_counts > 1]
    rows = np.empty(len(cells), np.int32)
    values = np.zeros((len(cells), PLANES), np.float32)
    _encode_cells(cell_ptr, cells, pairs, item_count, plane_weights, rows, values)

    session_items = sparse.csr_array(
        (np.where(is_pair, 0, values.sum(axis=1)), cells["item"], cell_ptr),
        (len(session_weights), item_count),
    )
    labels = fit_k_means(normalize_rows(session_items @ item_embeddings), max_clusters, seed)
    cluster_count = int(labels.max()) + 1

    # An entry is a distinct (row, cluster) pair.
    lengths = np.diff(cell_ptr)
    is_indexed = rows >= 0
    damping = np.sqrt(np.maximum(lengths / _MAX_UNDAMPED_CELLS, 1))
    weights = np.repeat(session_weights / damping, lengths)[is_indexed]
    entry_keys, entries = np.unique(
        rows[is_indexed].astype(np.int64) * cluster_count + np.repeat(labels, lengths)[is_indexed],
        return_inverse=True,
    )
    entry_rows, entry_clusters = np.divmod(entry_keys, cluster_count)
    support = np.bincount(entries, weights)
    sums = np.column_stack(
        [np.bincount(entries, weights * plane) for plane in values[is_indexed].T]
    )
    means = sums / np.bincount(labels, session_weights)[entry_clusters, None]
    cell_index = _build_cell_index(pairs, item_count, entry_rows, entry_clusters, support, means)

    is_item = entry_rows < item_count
    item_support = sparse.csr_array(
        (support[is_item], (entry_clusters[is_item], entry_rows[is_item])),
        (cluster_count, item_count),
    )
    browsed = allocate_lists(cluster_count, list_length)
    _write_normalized_lists(
        item_support.indptr.astype(np.int64),
        item_support.indices.astype(np.int32),
        item_support.data,
        list_length,
        SparseAccumulator.allocate(item_count, item_count),
        browsed,
    )
    return BroadClusters(cell_index, trim_lists(browsed), np.bincount(labels).astype(np.int32))


def normalize_rows(vectors: Float32Array) -> Float32Array:
    """Return `vectors` with each nonzero row scaled to unit length."""
    norms = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))[:, None]
    normalized: Float32Array = vectors / np.maximum(norms, _MIN_NORM)
    return normalized


def _assign_labels(points: Float32Array, centers: Float32Array) -> Int32Array:
    """Label `points` by their nearest center, skipping the `centers` that get no point."""
    # The nearest center maximizes point . center - |center|^2 / 2.
    bias = -0.5 * np.einsum("ij,ij->i", centers, centers)
    weights = np.column_stack([centers, bias]).T
    nearest: list[Array] = []
    for block in iterate_row_blocks(len(points)):
        padded = np.column_stack([points[block], np.ones(block.stop - block.start, np.float32)])
        nearest += (
            (padded[start : start + _ASSIGNMENT_CHUNK_SIZE] @ weights).argmax(axis=1)
            for start in range(0, len(padded), _ASSIGNMENT_CHUNK_SIZE)
        )
    _, labels = np.unique(np.concatenate(nearest), return_inverse=True)
    return labels.astype(np.int32)


def _build_cell_index(
    pairs: Int64Array,
    item_count: int,
    rows: Int64Array,
    clusters: Int64Array,
    support: Array,
    means: Array,
) -> CellIndex:
    """Index, for each of the sorted `rows`, the `clusters` with the highest `support`."""
    ranks = np.arange(len(rows)) - np.searchsorted(rows, rows)
    is_kept = ranks < CLUSTERS_PER_CELL
    kept = np.lexsort((-support, rows))[is_kept]
    shape = (item_count + len(pairs), CLUSTERS_PER_CELL)
    index = CellIndex(
        pairs, np.full(shape, NO_CLUSTER, np.int32), np.zeros((*shape, PLANES), np.float32)
    )
    index.clusters[rows[kept], ranks[is_kept]] = clusters[kept]
    index.means[rows[kept], ranks[is_kept]] = means[kept]
    return index


@lean_kernel
def _encode_cells(
    cell_ptr: Int64Array,
    cells: RecordArray,
    pairs: Int64Array,
    item_count: int,
    plane_weights: Float32Array,
    rows: Int32Array,
    values: Float32Array,
) -> None:
    """Write each cell's index row, or -1, to `rows`, and its planes to `values` [cell, PLANES]."""
    for session in range(len(cell_ptr) - 1):
        for index in range(cell_ptr[session], cell_ptr[session + 1]):
            newest_position = cells[cell_ptr[session + 1] - 1].last
            compute_cell_values(cells, index, newest_position, plane_weights, values[index])
            rows[index] = find_cell_row(cells, index, pairs, item_count)


@lean_kernel
def _write_normalized_lists(
    ptr: Int64Array,
    items: Int32Array,
    weights: Float64Array,
    limit: int,
    accumulator: SparseAccumulator,
    lists: SparseLists,
) -> None:
    for cluster in range(len(ptr) - 1):
        slot_count = 1
        total_weight = _EPSILON
        for entry in range(ptr[cluster], ptr[cluster + 1]):
            slot_count = add_weight(accumulator, slot_count, items[entry], weights[entry])
            total_weight += weights[entry]
        write_list(accumulator, slot_count, limit, 1 / total_weight, lists, cluster)
