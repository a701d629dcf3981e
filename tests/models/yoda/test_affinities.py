import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from tests.support.arrays import SEED
from tests.support.baskets import make_basket_clicks
from yoda_stream.kernels.sparse_lists import DECODED
from yoda_stream.models.history import History
from yoda_stream.models.yoda.serving.feature_layout import N_LEARNED_DIMENSIONS
from yoda_stream.models.yoda.training.clustering import normalize_rows
from yoda_stream.models.yoda.training.embedding_kernels import CHUNK, WINDOW, Batch, fill_batch
from yoda_stream.models.yoda.training.embeddings import (
    INVERSE_TEMPERATURE,
    EmbeddingTrainer,
    compute_gradients,
)
from yoda_stream.models.yoda.training.neighbors import (
    build_embedding_lists,
    build_text_lists,
    compute_text_cosines,
    index_tokens,
)
from yoda_stream.models.yoda.training.records import (
    build_person_lists,
    fit_linear_model,
    index_records,
)

NEGATIVE_COUNT = 8


def to_dense(lists, values=None):
    count = len(lists.ptr) - 1
    dense = np.zeros((count, count))
    rows = np.repeat(range(count), np.diff(lists.ptr))
    dense[rows, lists.items] = DECODED[lists.weights] if values is None else values
    return dense


def make_binary_matrix(seed, row_count, column_count, density):
    rng = np.random.default_rng(seed)
    return (rng.random((row_count, column_count)) < density).astype(np.float32)


@given(st.lists(st.integers(0, 30), min_size=2, max_size=16), SEED)
def test_embedding_gradient_matches_finite_differences(items, seed):
    rng = np.random.default_rng(seed)
    batch = Batch.allocate(len(items), NEGATIVE_COUNT)
    weights = rng.uniform(0.2, 1, (len(items), WINDOW)).astype(np.float32)
    chunks = np.array([(0, 1, len(items))], CHUNK)
    example_count, slot_count = fill_batch(np.int32(items), chunks, weights, NEGATIVE_COUNT, batch)
    vectors = normalize_rows(rng.normal(size=(slot_count, N_LEARNED_DIMENSIONS)))
    batch.vectors[:slot_count] = vectors
    compute_gradients(batch, example_count, NEGATIVE_COUNT, slot_count)
    targets = [n for n in range(1, len(items)) if items[n] not in items[max(n - WINDOW, 0) : n]]

    def compute_loss(perturbed):
        negatives, sequence = np.split(perturbed, [NEGATIVE_COUNT])
        loss = 0
        for example, target in enumerate(targets):
            window = sequence[:target][::-1][:WINDOW]
            query = weights[example, : len(window)] @ window
            keys = np.vstack([sequence[target], negatives])
            logits = float(INVERSE_TEMPERATURE) * keys @ query / np.linalg.norm(query)
            loss += np.log(np.exp(logits).sum()) - logits[0]
        return loss

    step = rng.normal(0, 1e-7, vectors.shape)
    slope = (compute_loss(vectors + step) - compute_loss(vectors - step)) / 2e-7
    assert example_count == len(targets)
    assert (batch.gradients[:slot_count] * step).sum() / 1e-7 == pytest.approx(slope, abs=0.01)


def test_embeddings_group_the_items_of_similar_sessions():
    rng = np.random.default_rng(0)
    sessions = [[f"{n % 10}-{item}" for item in rng.permutation(12)[:4]] for n in range(1500)]
    history = History.from_clicks(make_basket_clicks(sessions))
    item_count = history.items.n_rows
    trainer = EmbeddingTrainer(sparse.csr_array((item_count, 0), dtype=np.float32), seed=0)
    embeddings = trainer.fit_embeddings(history, np.arange(item_count)).vectors

    groups = np.array([item_id[0] for item_id in history.items.item_ids])
    nearest = np.argsort(-embeddings @ embeddings.T, axis=1)[:, :12]
    assert (groups[nearest] == groups[:, None]).mean() > 0.99


def test_embedding_index_finds_the_exact_nearest_neighbors():
    rng = np.random.default_rng(0)
    centers = rng.normal(size=(80, N_LEARNED_DIMENSIONS))
    points = centers.repeat(50, axis=0) + 0.7 * rng.normal(size=(4000, N_LEARNED_DIMENSIONS))
    embeddings = normalize_rows(points.astype(np.float32))
    mask = np.arange(len(points)) % 10 == 0
    lists = build_embedding_lists(embeddings, np.ones(len(points), np.float32), mask, 1.0, seed=0)

    weights = to_dense(lists)
    exact = np.argsort(-embeddings[mask] @ embeddings.T, axis=1)[:, 1:11]
    assert (np.take_along_axis(weights[mask], exact, axis=1) > 0).mean() > 0.95
    assert weights[mask].sum(axis=1) == pytest.approx(1, abs=0.02)
    assert not weights[~mask].any()
    assert not weights.diagonal().any()


@given(SEED)
def test_text_lists_hold_every_match_with_its_cosine(seed):
    tokens = normalize_rows(make_binary_matrix(seed, 20, 12, 0.2))
    index = index_tokens(sparse.csr_array(tokens))
    items = np.arange(20, dtype=np.int32)
    lists = build_text_lists(index, np.ones(20, np.float32), items)

    expected = tokens @ tokens.T * (1 - np.eye(20))
    cosines = to_dense(lists, compute_text_cosines(index, lists, items) / 255)
    assert cosines == pytest.approx(expected, abs=0.005)


@given(SEED)
def test_person_lists_match_reference(seed):
    records = make_binary_matrix(seed, 15, 10, 0.3)
    lists = build_person_lists(
        index_records(sparse.csr_array(records)), np.arange(10, dtype=np.int32)
    )

    weighted = records / np.sqrt(np.maximum(records.sum(axis=1, keepdims=True), 1))
    expected = weighted.T @ records / (weighted.sum(axis=0)[:, None] + 0.5) * (1 - np.eye(10))
    assert to_dense(lists) == pytest.approx(expected, rel=0.02)


def test_linear_model_matches_a_ridge_regression_for_each_item():
    records = make_binary_matrix(0, 300, 70, 0.6)
    records[:, 1] = records[:, 0]
    model = fit_linear_model(sparse.csr_array(records), seed=0)

    gram = records.T @ (records / np.sqrt(records.sum(axis=1, keepdims=True)))
    penalized = gram + np.diag(gram.diagonal() + 8 * gram.diagonal().mean())
    expected = np.linalg.solve(penalized[1:, 1:], gram[1:, 0])
    assert to_dense(model.lists)[1:, 0] == pytest.approx(expected, rel=0.03)
    assert (model.factors[1:].astype(int) @ model.factors[0]).argmax() == 0
