"""The features that compare a candidate's learned embedding with those of the query's items."""

import numpy as np

from yoda_stream.kernels.array_types import RecordArray
from yoda_stream.kernels.jit import inline
from yoda_stream.kernels.simd import (
    Vector,
    load_vector,
    maximum,
    minimum,
    store_vector,
    sum_four_vectors,
    sum_lanes,
    zeros,
)
from yoda_stream.models.item_stats import EMBEDDING_SCALE
from yoda_stream.models.yoda.serving.feature_layout import (
    N_FEATURES,
    N_LEARNED_DIMENSIONS,
    CandidateFeature,
    ContextFeature,
)
from yoda_stream.models.yoda.serving.retrieval import count_steps_back
from yoda_stream.models.yoda.serving.session_features import HALF_BLOCK
from yoda_stream.models.yoda.serving.tables import CANDIDATE_OFFSET, QueryScratch, ScoringTables

# The offsets of the rows of `QueryScratch.learned_queries`.
_NEWEST = 0
_OLDER = N_LEARNED_DIMENSIONS
_OVERALL = 2 * N_LEARNED_DIMENSIONS
_PREVIOUS = 3 * N_LEARNED_DIMENSIONS
_PAST_WEIGHT = 0.7  # In the overall query, relative to the newest item.
_EPSILON = 1e-9


@inline
def load_embedding(tables: ScoringTables, item: int) -> Vector:
    """Return the learned embedding of `item` in `tables`: zero, or of length EMBEDDING_SCALE."""
    return load_vector(tables.learned_embeddings, item * N_LEARNED_DIMENSIONS, N_LEARNED_DIMENSIONS)


@inline
def normalize_query(vector: Vector, key_length: float) -> Vector:
    """Scale `vector` so that its dot product with one of length `key_length` is their cosine."""
    return vector * (1 / (key_length * np.sqrt(sum_lanes(vector * vector) + _EPSILON)))


@inline
def write_learned_queries(
    cells: RecordArray, leading_count: int, tables: ScoringTables, scratch: QueryScratch
) -> None:
    """Combine the embeddings in `tables` of `leading_count` items of `cells` in `scratch`.

    The past's features, if there is a past, must be written already.
    """
    newest = zeros(N_LEARNED_DIMENSIONS)
    older = zeros(N_LEARNED_DIMENSIONS)
    previous = zeros(N_LEARNED_DIMENSIONS)
    for rank in range(leading_count):
        index = scratch.session_cells[rank]
        embedding = load_embedding(tables, cells[index].item)
        if count_steps_back(cells, index, tables) == 0:
            newest += embedding
        else:
            older += embedding * scratch.recency[rank]
        if rank == 1:
            previous = embedding
    overall = newest + older
    if scratch.context[ContextFeature.HAS_PAST]:
        past = load_vector(scratch.past_means, 0, N_LEARNED_DIMENSIONS)
        overall += past * (_PAST_WEIGHT * EMBEDDING_SCALE**2)
    newest = normalize_query(newest, EMBEDDING_SCALE)
    older = normalize_query(older, EMBEDDING_SCALE)
    store_vector(scratch.learned_queries, _NEWEST, newest)
    store_vector(scratch.learned_queries, _OLDER, older)
    store_vector(scratch.learned_queries, _OVERALL, normalize_query(overall, EMBEDDING_SCALE))
    store_vector(scratch.learned_queries, _PREVIOUS, normalize_query(previous, EMBEDDING_SCALE))
    coherence = sum_lanes(newest * older) * EMBEDDING_SCALE**2
    scratch.context[ContextFeature.COHERENCE] = max(coherence, 0)


@inline
def write_learned_similarities(
    candidate_count: int, tables: ScoringTables, scratch: QueryScratch
) -> None:
    """Write the cosines of `candidate_count` candidates with the queries in `scratch`."""
    queries = scratch.learned_queries
    sums = zeros(HALF_BLOCK)
    for row in range(candidate_count):
        embedding = load_embedding(tables, scratch.items[row])
        cosines = sum_four_vectors(
            embedding * load_vector(queries, _NEWEST, N_LEARNED_DIMENSIONS),
            embedding * load_vector(queries, _OLDER, N_LEARNED_DIMENSIONS),
            embedding * load_vector(queries, _OVERALL, N_LEARNED_DIMENSIONS),
            embedding * load_vector(queries, _PREVIOUS, N_LEARNED_DIMENSIONS),
        )
        clipped = minimum(maximum(cosines, 0), 1)
        offset = CANDIDATE_OFFSET + row * N_FEATURES + CandidateFeature.NEWEST_LEARNED_SIMILARITY
        store_vector(scratch.features, offset, clipped)
        sums += clipped
    means = sums * (1 / max(candidate_count, 1))
    store_vector(scratch.context, ContextFeature.MEAN_NEWEST_LEARNED_SIMILARITY, means)
