"""Fits the aggregator to training examples with Adam."""

from typing import NamedTuple, Self

import numpy as np

from yoda_stream.common.spill import IN_MEMORY, SpillDirectory
from yoda_stream.kernels.array_types import (
    Array,
    BoolArray,
    Float32Array,
    Int32Array,
    Int64Array,
    RecordArray,
    UInt8Array,
)
from yoda_stream.kernels.jit import lean_kernel
from yoda_stream.kernels.simd import load_vector, store_vector
from yoda_stream.kernels.top_k import PADDING
from yoda_stream.models.item_stats import UINT8_SCALE
from yoda_stream.models.yoda.schema import Horizon, Target
from yoda_stream.models.yoda.serving.aggregator import (
    BIAS_ROW,
    CONTEXT_ROW,
    N_HIDDEN,
    N_INPUTS,
    OUTPUT_ROW,
    PAST_ROW,
    ROW_TILE,
    add_gradient,
)
from yoda_stream.models.yoda.serving.feature_layout import (
    N_CONTEXT,
    N_FEATURES,
    N_PAST_FEATURES,
    ContextFeature,
)

_BATCH_SIZE = 64
_EXTRA_STEPS = 150
_LEARNING_RATE = 0.005
_FIRST_MOMENT_RATE = 0.1  # 1 - beta1
_SECOND_MOMENT_RATE = 0.01  # 1 - beta2
_EPSILON = 1e-6
_WEIGHT_DECAY = 12  # Divided by the root of the example count, so that small sets get more.
_INITIAL_WEIGHT_STD = 0.1
_MIN_INPUT_STD = 0.08
_STATISTICS_SAMPLE_SIZE = 1000
_STD_SAMPLE_STRIDE = 3
_HAS_PAST_ROW = CONTEXT_ROW + ContextFeature.HAS_PAST
_PAST_ROWS = slice(PAST_ROW, CONTEXT_ROW)


class TrainingExamples(NamedTuple):
    """Queries with a target among their candidates. Inputs are times UINT8_SCALE."""

    features: UInt8Array  # [capacity, max candidates, N_FEATURES]
    past_features: UInt8Array  # [capacity, max candidates, N_PAST_FEATURES]
    past_indexes: Int32Array  # into `past_features`, which only examples with a past fill
    context: UInt8Array  # [capacity, N_CONTEXT]
    candidate_counts: Int32Array
    horizons: UInt8Array  # `Horizon`
    labels: Float32Array  # [len(Target), capacity, max candidates]; a row sums to at most 1
    totals: RecordArray  # one record: how many examples and past indexes are in use

    @classmethod
    def allocate(
        cls, capacity: int, max_candidates: int, spill: SpillDirectory = IN_MEMORY
    ) -> Self:
        """Return room in `spill` for `capacity` examples of up to `max_candidates` candidates."""
        return cls(
            features=spill.create_array((capacity, max_candidates, N_FEATURES), np.uint8),
            past_features=np.zeros((capacity, max_candidates, N_PAST_FEATURES), np.uint8),
            past_indexes=np.zeros(capacity, np.int32),
            context=np.zeros((capacity, N_CONTEXT), np.uint8),
            candidate_counts=np.zeros(capacity, np.int32),
            horizons=np.zeros(capacity, np.uint8),
            labels=np.zeros((len(Target), capacity, max_candidates), np.float32),
            totals=np.zeros(1, [("example_count", "<i8"), ("past_count", "<i8")]),
        )

    def find_examples(self, horizon: Horizon, target: Target) -> Int64Array:
        """Return the indexes of the examples for `horizon` that have a label for `target`."""
        count = self.totals["example_count"][0]
        is_labeled = self.labels[target, :count].any(axis=1)
        return np.flatnonzero((self.horizons[:count] == horizon) & is_labeled)


class _GradientScratch(NamedTuple):
    """The buffers of `add_gradient`."""

    features: Float32Array
    past_features: Float32Array
    context: Float32Array
    hidden: Float32Array
    scores: Float32Array


def fit_aggregator(
    examples: TrainingExamples,
    indexes: Int64Array,
    target: Target,
    initial_weights: Float32Array,
    *,
    epochs: float,
    is_fine_tuning: bool,
    seed: int,
) -> Float32Array:
    """Return the weights after `epochs` passes over the `indexes` of `examples`, for `target`.

    Weights decay toward `initial_weights` if `is_fine_tuning`, and otherwise toward 0. `seed`
    shuffles the examples, and initializes the hidden units whose output weight is 0.
    """
    rng = np.random.default_rng(seed)
    mean, std, is_varying = _compute_input_statistics(examples, indexes)
    # Standardized inputs converge faster. The transform is folded into the weights at the end.
    weights = initial_weights.copy()
    _shift_inputs(weights, mean)
    weights[:N_INPUTS] *= std[:, None]
    prior = weights.copy() if is_fine_tuning else np.zeros_like(weights)
    # A constant input gets no gradient signal, so it must not get a random weight.
    row_mask = np.ones((len(weights), 1), np.float32)
    row_mask[:N_INPUTS][~is_varying] = 0
    is_unused = initial_weights[OUTPUT_ROW] == 0
    noise = rng.normal(0, _INITIAL_WEIGHT_STD, weights.shape) * row_mask
    weights[:, is_unused] += noise[:, is_unused].astype(np.float32)

    example_count = len(indexes)
    row_count = examples.features.shape[1] + ROW_TILE
    scratch = _GradientScratch(
        features=np.zeros(row_count * N_FEATURES, np.float32),
        past_features=np.zeros(row_count * N_PAST_FEATURES, np.float32),
        context=np.zeros(N_CONTEXT, np.float32),
        hidden=np.zeros(row_count * N_HIDDEN, np.float32),
        scores=np.zeros(row_count + PADDING, np.float32),
    )
    scale = np.reciprocal(std * np.float32(UINT8_SCALE))
    shift = -mean / std
    gradient, first_moment, second_moment = np.zeros((3, *weights.shape), np.float32)
    step_count = int(epochs * example_count / _BATCH_SIZE) + _EXTRA_STEPS
    sample_count = step_count * _BATCH_SIZE
    passes = [rng.permutation(indexes) for _ in range(sample_count // example_count + 1)]
    batches = np.concatenate(passes)[:sample_count].reshape(step_count, _BATCH_SIZE)
    decay = _WEIGHT_DECAY / example_count**0.5
    labels = examples.labels[target]
    for step, batch in enumerate(batches):
        gradient[:] = 0
        _add_batch_gradient(weights, examples, labels, batch, scale, shift, scratch, gradient)
        first_moment += _FIRST_MOMENT_RATE * (gradient - first_moment)
        # A plain mean during the first steps replaces Adam's bias correction.
        moment_rate = max(_SECOND_MOMENT_RATE, 1 / (step + 1))
        second_moment += moment_rate * (gradient * gradient - second_moment)
        learning_rate = _LEARNING_RATE * (1 - step / step_count)
        update = first_moment / (np.sqrt(second_moment) + _EPSILON) + decay * (weights - prior)
        weights -= learning_rate * row_mask * update

    weights[:N_INPUTS] /= std[:, None]
    _shift_inputs(weights, -mean)
    return weights


def _shift_inputs(weights: Float32Array, offsets: Float32Array) -> None:
    """Adjust `weights` in place for inputs from which `offsets` are subtracted.

    Past features are skipped without a past, so the input HAS_PAST absorbs their offsets.
    """
    shared_offsets = offsets.copy()
    shared_offsets[_PAST_ROWS] = 0
    weights[_HAS_PAST_ROW] += offsets[_PAST_ROWS] @ weights[_PAST_ROWS]
    weights[BIAS_ROW] += shared_offsets @ weights[:N_INPUTS]


def _sample_rows(features: UInt8Array, indexes: Array, counts: Int32Array) -> UInt8Array:
    """Return the first `counts` rows of some `indexes` of `features`; a zero row if none."""
    if not len(indexes):
        return np.zeros((1, features.shape[2]), np.uint8)
    stride = len(indexes) // _STATISTICS_SAMPLE_SIZE + 1
    return features[indexes[::stride]][np.arange(features.shape[1]) < counts[::stride, None]]


def _compute_input_statistics(
    examples: TrainingExamples, indexes: Int64Array
) -> tuple[Float32Array, Float32Array, BoolArray]:
    """Estimate each input's mean and standard deviation, and whether it varies in `indexes`."""
    context = examples.context[indexes]
    with_past = indexes[context[:, ContextFeature.HAS_PAST] > 0]
    counts = examples.candidate_counts
    samples = (
        _sample_rows(examples.features, indexes, counts[indexes]),
        _sample_rows(examples.past_features, examples.past_indexes[with_past], counts[with_past]),
        context,
    )
    mean = np.concatenate([sample.mean(axis=0, dtype=np.float64) for sample in samples])
    std = np.concatenate([sample[::_STD_SAMPLE_STRIDE].std(axis=0) for sample in samples])
    return (
        (mean / UINT8_SCALE).astype(np.float32),
        np.maximum(std / UINT8_SCALE, _MIN_INPUT_STD).astype(np.float32),
        np.concatenate([np.ptp(sample, axis=0) > 0 for sample in samples]),
    )


@lean_kernel
def _add_batch_gradient(
    weights: Float32Array,
    examples: TrainingExamples,
    labels: Float32Array,
    batch: Int64Array,
    scale: Float32Array,
    shift: Float32Array,
    scratch: _GradientScratch,
    gradient: Float32Array,
) -> None:
    """Add the gradient of the examples `batch`, standardized by `scale` and `shift` [N_INPUTS]."""
    features, past_features, context, hidden, scores = scratch
    for example in batch:
        count = examples.candidate_counts[example]
        quantized = examples.features[example]
        for offset in range(0, count * N_FEATURES, N_FEATURES):
            values = load_vector(quantized, offset, N_FEATURES) * load_vector(scale, 0, N_FEATURES)
            store_vector(features, offset, values + load_vector(shift, 0, N_FEATURES))
        has_past = examples.context[example, ContextFeature.HAS_PAST.value] > 0
        past_size = count * N_PAST_FEATURES if has_past else 0
        quantized_past = examples.past_features[examples.past_indexes[example]]
        for offset in range(0, past_size, N_PAST_FEATURES):
            past = load_vector(quantized_past, offset, N_PAST_FEATURES)
            past *= load_vector(scale, PAST_ROW, N_PAST_FEATURES)
            store_vector(
                past_features, offset, past + load_vector(shift, PAST_ROW, N_PAST_FEATURES)
            )
        quantized_context = load_vector(examples.context[example], 0, N_CONTEXT)
        scaled_context = quantized_context * load_vector(scale, CONTEXT_ROW, N_CONTEXT)
        store_vector(context, 0, scaled_context + load_vector(shift, CONTEXT_ROW, N_CONTEXT))
        add_gradient(
            weights,
            features,
            past_features[: len(past_features) if has_past else 0],  # Tiles read past `count`.
            context,
            count,
            labels[example],
            hidden,
            scores,
            gradient,
        )
