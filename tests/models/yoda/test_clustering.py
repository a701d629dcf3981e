import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.arrays import (
    N_ITEMS,
    SEED,
    SESSIONS,
    assert_coded,
    compute_reference_planes,
    concatenate_sessions,
    make_views,
    unpack_lists,
)
from yoda_stream.domain.feature_matrix import NO_ITEM, build_matrices
from yoda_stream.models import cooccurrence
from yoda_stream.models.yoda.serving.classification import build_plane_weights
from yoda_stream.models.yoda.training import clustering

PLANE_WEIGHTS = build_plane_weights(sequence=True, view_time=True)


def make_disjoint_groups(session_count=200):
    """Items 0 to 9 and items 10 to 19 never share a session."""
    rng = np.random.default_rng(0)
    sessions = [make_views(10 * (n % 2) + rng.permutation(10)[:4]) for n in range(session_count)]
    ones = np.ones(session_count)
    index = cooccurrence.build_cooccurrence_index(
        *concatenate_sessions(sessions), 20, ones, ones, True
    )
    items = np.arange(20, dtype=np.int32)
    transitions = cooccurrence.build_transition_lists(index, items, np.diff(index.item_ptr))
    return sessions, clustering.embed_items(transitions, seed=0)


@given(st.integers(1, 20), st.integers(1, 8), SEED)
def test_k_means_assigns_each_point_to_its_nearest_center(point_count, cluster_count, seed):
    points = np.random.default_rng(seed).integers(-3, 4, (point_count, 2)).astype(np.float32)
    labels = clustering.fit_k_means(points, cluster_count, seed, iteration_count=30)

    assert set(labels.tolist()) == set(range(labels.max() + 1)) <= set(range(cluster_count))
    centers = [points[labels == label].mean(axis=0) for label in range(labels.max() + 1)]
    distances = np.linalg.norm(points[:, None] - centers, axis=2)
    assert distances[range(point_count), labels] == pytest.approx(distances.min(axis=1), abs=1e-4)


@given(SESSIONS, st.sampled_from([1, 2]), SEED)
def test_cluster_matrix_is_the_weighted_mean_of_its_sessions(sessions, order, seed):
    session_weights = np.random.default_rng(seed).uniform(0.1, 1, len(sessions))
    ptr, cells = build_matrices(*concatenate_sessions(sessions), order)
    embeddings = np.eye(N_ITEMS, dtype=np.float32)
    result = clustering.cluster_sessions(
        ptr, cells, session_weights, embeddings, PLANE_WEIGHTS, 1, N_ITEMS, seed
    )

    matrices = [
        compute_reference_planes(session_cells, PLANE_WEIGHTS)
        for session_cells in np.split(cells, ptr[1:-1])
    ]
    weights = session_weights / np.sqrt(np.maximum(np.diff(ptr) / 8, 1))
    visits = [segment for matrix in matrices for segment in matrix]
    pairs = sorted({cell for cell in visits if cell[0] != NO_ITEM and visits.count(cell) > 1})
    assert [divmod(key, 2**32) for key in result.cell_index.pairs.tolist()] == pairs
    for row, segment in enumerate([(NO_ITEM, item) for item in range(N_ITEMS)] + pairs):
        planes = [matrix.get(segment, 0 * PLANE_WEIGHTS) for matrix in matrices]
        assert result.cell_index.means[row, 0] == pytest.approx(
            weights @ planes / session_weights.sum(), 1e-4
        )
        assert (result.cell_index.clusters[row, 0] == 0) == (segment in visits)

    support = weights @ [
        [(NO_ITEM, item) in matrix for item in range(N_ITEMS)] for matrix in matrices
    ]
    (browsed,) = unpack_lists(result.browsed)
    assert set(browsed) == set(np.flatnonzero(support))
    assert_coded(list(browsed.values()), support[list(browsed)] / support.sum())


def test_co_browsed_items_have_similar_embeddings():
    _, embeddings = make_disjoint_groups()
    cosines = embeddings @ embeddings.T

    assert min(cosines[:10, :10].min(), cosines[10:, 10:].min()) > cosines[:10, 10:].max() + 0.3


def test_disjoint_item_groups_share_no_cluster():
    sessions, embeddings = make_disjoint_groups()
    matrices = build_matrices(*concatenate_sessions(sessions), 1)
    ones = np.ones(len(sessions))
    result = clustering.cluster_sessions(*matrices, ones, embeddings, PLANE_WEIGHTS, 12, 20, seed=0)

    groups = [{item // 10 for item in browsed} for browsed in unpack_lists(result.browsed)]
    assert result.sizes.sum() == len(sessions)
    assert {len(group) for group in groups} == {1}
    for item, clusters in enumerate(result.cell_index.clusters):
        assert set().union(*(groups[cluster] for cluster in clusters[clusters >= 0])) == {
            item // 10
        }
