import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.arrays import (
    N_ITEMS,
    SEED,
    SESSION,
    compute_reference_planes,
    concatenate_sessions,
    make_views,
)
from yoda_stream.domain.feature_matrix import NO_ITEM, build_matrices
from yoda_stream.kernels.sparse_lists import SparseAccumulator
from yoda_stream.models.yoda.serving.classification import (
    CLUSTERS_PER_CELL,
    MAX_CLASSIFIED_CELLS,
    PLANES,
    CellIndex,
    build_plane_weights,
    classify_session,
)

N_CLUSTERS = 7
PAIRS = [(previous, item) for previous in range(0, N_ITEMS, 2) for item in range(N_ITEMS - 1)]
# The last item is absent from the training data.
SEGMENTS = [(NO_ITEM, item) for item in range(N_ITEMS - 1)] + PAIRS
ALL_PLANES = build_plane_weights(sequence=True, view_time=True)


def build_cell_index(matrices):
    """Index `matrices`, each cluster's dictionary from segment to planes."""
    shape = len(SEGMENTS), CLUSTERS_PER_CELL
    pairs = np.array([previous << 32 | item for previous, item in PAIRS])
    index = CellIndex(pairs, np.full(shape, -1, np.int32), np.zeros((*shape, PLANES), np.float32))
    for row, segment in enumerate(SEGMENTS):
        clusters = [cluster for cluster, matrix in enumerate(matrices) if segment in matrix]
        for entry, cluster in enumerate(clusters):
            index.clusters[row, entry] = cluster
            index.means[row, entry] = matrices[cluster][segment]
    return index


def compute_similarities(cells, matrices, weights=ALL_PLANES):
    accumulator = SparseAccumulator.allocate(N_CLUSTERS, N_CLUSTERS)
    similarities = np.zeros(len(matrices))
    slot_count = classify_session(
        cells, build_cell_index(matrices), weights, np.zeros(PLANES, np.float32), accumulator
    )
    similarities[accumulator.items[1:slot_count]] = accumulator.sums[1:slot_count]
    return similarities


@given(SESSION, st.sampled_from([1, 2]), st.booleans(), st.booleans(), SEED)
def test_similarity_matches_normalized_truncated_pped(events, order, sequence, view_time, seed):
    rng = np.random.default_rng(seed)
    weights = build_plane_weights(sequence, view_time)
    matrices = [{} for _ in range(N_CLUSTERS)]
    for segment in SEGMENTS:
        for cluster in rng.permutation(N_CLUSTERS)[: rng.integers(CLUSTERS_PER_CELL + 1)]:
            matrices[cluster][segment] = 2 * rng.random(PLANES) * weights
    cells = build_matrices(*concatenate_sessions([events]), order)[1]
    session_planes = dict(
        list(compute_reference_planes(cells, weights).items())[-MAX_CLASSIFIED_CELLS:]
    )

    def compute_pped(matrix):
        return np.linalg.norm(
            [planes - matrix.get(cell, 0) for cell, planes in session_planes.items()]
        )

    expected = [
        1 - min(compute_pped(matrix), compute_pped({})) / compute_pped({}) for matrix in matrices
    ]
    assert compute_similarities(cells, matrices, weights) == pytest.approx(expected, abs=1e-4)


def test_cells_absent_from_the_session_add_no_distance():
    cells = build_matrices(*concatenate_sessions([make_views([0, 1])]), 1)[1]
    identical = compute_reference_planes(cells, ALL_PLANES)
    disjoint = {(NO_ITEM, 2): ALL_PLANES}

    assert compute_similarities(
        cells, [identical, identical | disjoint, disjoint]
    ) == pytest.approx([1, 1, 0], abs=1e-3)


def test_empty_session_has_zero_similarity():
    cells = build_matrices(*concatenate_sessions([make_views([0])]), 1)[1]

    assert not compute_similarities(cells[:0], [compute_reference_planes(cells, ALL_PLANES)]).any()
