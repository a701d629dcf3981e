"""The tables of the broad clusters, fitted in one task on the newest sessions."""

from typing import NamedTuple

import numpy as np

from yoda_stream.domain.feature_matrix import build_matrices
from yoda_stream.kernels.array_types import (
    Array,
    Float32Array,
    Float64Array,
    Int8Array,
    Int64Array,
    RecordArray,
)
from yoda_stream.kernels.sparse_lists import SparseLists
from yoda_stream.models.content.embedding import HIGHEST_TERM, N_PROPERTIES, SQUARED_NORM
from yoda_stream.models.content.search import build_content_index, build_content_lists
from yoda_stream.models.item_stats import EMBEDDING_SCALE, N_EMBEDDING_DIMENSIONS
from yoda_stream.models.scorer import NO_CLUSTER
from yoda_stream.models.stored_lists import to_named_arrays
from yoda_stream.models.yoda.serving.classification import (
    CLUSTERS_PER_CELL,
    PLANES,
    CellIndex,
    build_plane_weights,
)
from yoda_stream.models.yoda.training.blas import limit_blas_threads
from yoda_stream.models.yoda.training.clustering import (
    BroadClusters,
    cluster_sessions,
    embed_items,
    iterate_row_blocks,
)
from yoda_stream.models.yoda.training.voting import vote_on_properties
from yoda_stream.settings.yoda import YodaOptions

_SESSIONS_PER_CLUSTER = 90
_MAX_CLUSTERS = 2048
_LIST_LENGTH = 40
_CONTENT_LIST_LENGTH = 8


class ClusterInputs(NamedTuple):
    """The sessions to cluster, and the tables of all items."""

    event_ptr: Int64Array
    events: RecordArray
    session_weights: Float64Array
    transitions: SparseLists
    properties: Int8Array
    popularity: Float32Array


@limit_blas_threads()
def fit_broad_tables(inputs: ClusterInputs, options: YodaOptions, seed: int) -> dict[str, Array]:
    """Return the arrays of the broad clusters of `inputs`, for `options` and `seed`.

    They include `directions`, and `properties`, which come from those if the catalog has none.
    """
    embeddings = embed_items(inputs.transitions, seed)
    if options.broad_clusters:
        clusters = _fit_clusters(inputs, embeddings, options, seed)
    else:
        clusters = _create_empty_clusters(len(embeddings))
    properties = inputs.properties
    if options.content and not properties.any():
        properties = _derive_properties(embeddings, len(properties))
    favorites = vote_on_properties(clusters.browsed, properties, 0.0)
    if not options.voting:
        favorites[:] = 0
    content_index = build_content_index(properties, np.arange(len(embeddings) * options.flsh))
    content_lists = build_content_lists(
        content_index, properties, inputs.popularity, favorites, _CONTENT_LIST_LENGTH
    )
    embeddings *= EMBEDDING_SCALE
    return {
        "properties": properties,
        "directions": np.rint(embeddings, out=embeddings).astype(np.int8),
        "cell_pairs": clusters.cell_index.pairs,
        "cell_clusters": clusters.cell_index.clusters,
        "cell_means": clusters.cell_index.means,
        "cluster_sizes": clusters.sizes,
        **to_named_arrays("broad", clusters.browsed),
        **to_named_arrays("broad_content", content_lists),
    }


def _fit_clusters(
    inputs: ClusterInputs, item_embeddings: Float32Array, options: YodaOptions, seed: int
) -> BroadClusters:
    session_count = len(inputs.session_weights)
    cluster_count = max(session_count // _SESSIONS_PER_CLUSTER, int(session_count**0.5))
    return cluster_sessions(
        *build_matrices(inputs.event_ptr, inputs.events, options.order),
        inputs.session_weights,
        item_embeddings,
        build_plane_weights(options.sequence, options.view_time),
        min(cluster_count, _MAX_CLUSTERS),
        _LIST_LENGTH,
        seed,
    )


def _create_empty_clusters(item_count: int) -> BroadClusters:
    cell_index = CellIndex(
        pairs=np.zeros(0, np.int64),
        clusters=np.full((item_count, CLUSTERS_PER_CELL), NO_CLUSTER, np.int32),
        means=np.zeros((item_count, CLUSTERS_PER_CELL, PLANES), np.float32),
    )
    return BroadClusters(cell_index, SparseLists.empty(0), np.zeros(0, np.int32))


def _derive_properties(item_embeddings: Float32Array, row_count: int) -> Int8Array:
    """Tile `item_embeddings` as the properties of `row_count` rows that have no catalog data."""
    tile_count = N_PROPERTIES // N_EMBEDDING_DIMENSIONS
    properties = np.zeros((row_count, N_PROPERTIES), np.int8)
    for block in iterate_row_blocks(len(item_embeddings)):
        terms = np.rint(item_embeddings[block] * np.sqrt(SQUARED_NORM / tile_count))
        properties[block] = np.tile(terms.clip(-HIGHEST_TERM, HIGHEST_TERM), tile_count)
    return properties
