import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.arrays import SEED
from yoda_stream.models.yoda.schema import Horizon, Target
from yoda_stream.models.yoda.serving.aggregator import (
    BIAS_ROW,
    CONTEXT_ROW,
    N_HIDDEN,
    N_INPUTS,
    OUTPUT_ROW,
    PAST_ROW,
    add_gradient,
    apply_softmax,
    compute_logits,
)
from yoda_stream.models.yoda.serving.feature_layout import (
    N_CONTEXT,
    N_DENSE_FEATURES,
    N_FEATURES,
    N_PAST_FEATURES,
    ContextFeature,
)
from yoda_stream.models.yoda.training.optimizer import TrainingExamples, fit_aggregator

ROW_COUNT = 128
COUNT = st.integers(1, 100)


def make_example(seed):
    """Return random inputs. Unused rows and scratch are random too, as stale data would be."""
    rng = np.random.default_rng(seed)
    weights = rng.normal(0, 0.2, (N_INPUTS + 2, N_HIDDEN)).astype(np.float32)
    shapes = (
        (ROW_COUNT, N_FEATURES),
        (ROW_COUNT, N_PAST_FEATURES),
        N_CONTEXT,
        ROW_COUNT * N_HIDDEN,
        ROW_COUNT,
    )
    return weights, *(rng.random(shape, np.float32) for shape in shapes)


def compute_reference_logits(weights, features, past, context):
    inputs = np.column_stack([features, past, np.tile(context, (len(features), 1))]).astype(float)
    return np.maximum(inputs @ weights[:N_INPUTS] + weights[BIAS_ROW], 0) @ weights[OUTPUT_ROW]


def compute_reference_softmax(logits):
    powers = np.exp(logits - logits.max())
    return powers / powers.sum()


@given(COUNT, st.integers(0, 100), st.booleans(), SEED)
def test_forward_pass_matches_reference(count, session_item_count, has_past, seed):
    weights, features, past, context, hidden, logits = make_example(seed)
    features[session_item_count:, N_DENSE_FEATURES:] = 0
    weights[[0, seed % N_FEATURES, N_DENSE_FEATURES - 1]] = 0  # Unused features are skipped.
    flat_past = past.ravel()[: past.size * has_past]
    session_rows = min(session_item_count, count)
    compute_logits(
        weights, features.ravel(), flat_past, context, count, session_rows, hidden, logits
    )

    expected = compute_reference_logits(weights, features[:count], past[:count] * has_past, context)
    assert logits[:count] == pytest.approx(expected, abs=1e-4)


@given(COUNT, st.sampled_from([0, 1, 10, 1e4]), SEED)
def test_softmax_is_a_monotone_approximation(count, std, seed):
    logits = np.random.default_rng(seed).normal(0, std, ROW_COUNT).astype(np.float32)
    probabilities = logits.copy()
    apply_softmax(probabilities, count)

    assert probabilities[:count] == pytest.approx(
        compute_reference_softmax(logits[:count]), abs=0.002
    )
    assert probabilities[:count].sum() == pytest.approx(1, abs=1e-4)
    assert (np.diff(probabilities[np.argsort(logits[:count])]) >= 0).all()


@given(COUNT, st.booleans(), SEED)
def test_gradient_matches_finite_differences(count, has_past, seed):
    weights, features, past, context, hidden, scores = make_example(seed)
    rng = np.random.default_rng(seed)
    labels = (0.8 * rng.dirichlet(np.full(count, 0.1))).astype(np.float32)
    gradient = np.ones_like(weights)
    flat_past = past.ravel()[: past.size * has_past]
    add_gradient(
        weights, features.ravel(), flat_past, context, count, labels, hidden, scores, gradient
    )

    def compute_loss(perturbed):
        logits = compute_reference_logits(
            perturbed, features[:count], past[:count] * has_past, context
        )
        return -labels @ np.log(compute_reference_softmax(logits))

    blocks = slice(PAST_ROW), slice(PAST_ROW, CONTEXT_ROW), slice(CONTEXT_ROW, N_INPUTS)
    for rows in *blocks, BIAS_ROW, OUTPUT_ROW:
        step = np.zeros(weights.shape)
        step[rows] = rng.normal(0, 1e-8, step[rows].shape)
        slope = (compute_loss(weights + step) - compute_loss(weights - step)) / 2e-8
        assert ((gradient - 1) * step).sum() / 1e-8 == pytest.approx(slope, abs=0.03)


def test_training_learns_to_use_past_features_only_with_a_past():
    rng = np.random.default_rng(0)
    count = 3000
    examples = TrainingExamples.allocate(count, 8)
    has_past = rng.random(count) < 0.5
    examples.features[..., :4] = rng.integers(256, size=(count, 8, 4))
    examples.past_features[has_past, :, :4] = rng.integers(256, size=(has_past.sum(), 8, 4))
    examples.past_indexes[:] = np.arange(count)
    examples.context[:, ContextFeature.HAS_PAST] = 255 * has_past
    examples.candidate_counts[:] = 8
    examples.totals["example_count"] = count
    decisive = np.where(
        has_past[:, None], examples.past_features[..., 0], examples.features[..., 0]
    )
    targets = decisive.argmax(axis=1)
    examples.labels[Target.CLICK, np.arange(count), targets] = 1
    weights = fit_aggregator(
        examples,
        examples.find_examples(Horizon.SESSION, Target.CLICK)[300:],
        Target.CLICK,
        np.zeros((N_INPUTS + 2, N_HIDDEN), np.float32),
        epochs=10,
        is_fine_tuning=False,
        seed=0,
    )

    columns = examples.features, examples.past_features, examples.context
    held_out = zip(*(column[:300] / 255 for column in columns), strict=True)
    predictions = [compute_reference_logits(weights, *example).argmax() for example in held_out]
    assert np.mean(predictions == targets[:300]) > 0.85
    assert not weights[4:N_FEATURES].any(), "a constant input must have zero weights"
