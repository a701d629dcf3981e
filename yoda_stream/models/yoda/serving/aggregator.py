"""The learned aggregator: one hidden layer, and a softmax over a session's candidates.

Its weights are one float32 array of WEIGHTS_SHAPE: a row for each candidate feature, past
feature and context feature, then the bias and the output weights.
"""

import numba
import numpy as np
from llvmlite.binding import get_host_cpu_features

from yoda_stream.kernels.array_types import Float32Array
from yoda_stream.kernels.jit import inline, lean_kernel
from yoda_stream.kernels.simd import (
    exceeds,
    load_vector,
    maximum,
    store_vector,
    sum_four_vectors,
    sum_lanes,
    zeros,
)
from yoda_stream.models.yoda.serving.feature_layout import (
    N_CONTEXT,
    N_DENSE_FEATURES,
    N_FEATURES,
    N_PAST_FEATURES,
)

PAST_ROW = N_FEATURES
CONTEXT_ROW = PAST_ROW + N_PAST_FEATURES
N_INPUTS = CONTEXT_ROW + N_CONTEXT
N_HIDDEN = 32
BIAS_ROW = N_INPUTS
OUTPUT_ROW = N_INPUTS + 1
WEIGHTS_SHAPE = (OUTPUT_ROW + 1, N_HIDDEN)
ROW_TILE = 6
"""The row count of feature and hidden arrays must be rounded up to a multiple of this."""

# 6 x 16 sums and their inputs just fit the registers of AVX2. Results do not depend on the tile.
_HAS_AVX512 = numba.config.CPU_NAME is None and get_host_cpu_features().get("avx512f")
_COLUMN_TILE = 32 if _HAS_AVX512 else 16
_MASK_BITS = 64  # At least N_DENSE_FEATURES.
_LOGIT_TILE = 4
_SOFTMAX_LANES = 8
_PADDING_LOGIT = -1e30
_MIN_EXPONENT = -40
_EXP_SQUARINGS = 10
_EXP_STEP = 2.0**-_EXP_SQUARINGS


@inline
def _multiply_add(
    left: Float32Array,
    row_stride: int,
    depth_stride: int,
    row_count: int,
    depth: int,
    right: Float32Array,
    out: Float32Array,
    skipped_steps: int,
) -> None:
    """Compute `out[r] += sum(left[r, d] * right[d] for d in range(depth))`, on rows of N_HIDDEN.

    `left` is flat, and its strides let one routine serve the forward and the backward pass. The
    ROW_TILE sums are separate variables so that they stay in registers. The step d is omitted if
    bit d of `skipped_steps` is set.
    """
    for row in range(0, row_count, ROW_TILE):
        for column in range(0, N_HIDDEN, _COLUMN_TILE):
            offset = row * N_HIDDEN + column
            sum0 = load_vector(out, offset, _COLUMN_TILE)
            sum1 = load_vector(out, offset + N_HIDDEN, _COLUMN_TILE)
            sum2 = load_vector(out, offset + 2 * N_HIDDEN, _COLUMN_TILE)
            sum3 = load_vector(out, offset + 3 * N_HIDDEN, _COLUMN_TILE)
            sum4 = load_vector(out, offset + 4 * N_HIDDEN, _COLUMN_TILE)
            sum5 = load_vector(out, offset + 5 * N_HIDDEN, _COLUMN_TILE)
            for step in range(depth):
                if skipped_steps >> step % _MASK_BITS & 1:
                    continue
                weights = load_vector(right, step * N_HIDDEN + column, _COLUMN_TILE)
                left_offset = row * row_stride + step * depth_stride
                sum0 += weights * left[np.uint64(left_offset)]
                sum1 += weights * left[np.uint64(left_offset + row_stride)]
                sum2 += weights * left[np.uint64(left_offset + 2 * row_stride)]
                sum3 += weights * left[np.uint64(left_offset + 3 * row_stride)]
                sum4 += weights * left[np.uint64(left_offset + 4 * row_stride)]
                sum5 += weights * left[np.uint64(left_offset + 5 * row_stride)]
            store_vector(out, offset, sum0)
            store_vector(out, offset + N_HIDDEN, sum1)
            store_vector(out, offset + 2 * N_HIDDEN, sum2)
            store_vector(out, offset + 3 * N_HIDDEN, sum3)
            store_vector(out, offset + 4 * N_HIDDEN, sum4)
            store_vector(out, offset + 5 * N_HIDDEN, sum5)


@inline
def _find_unused_features(weights: Float32Array) -> int:
    """Return a bit for each dense feature whose `weights` are all 0, as it never varied."""
    mask = 0
    for feature in range(N_DENSE_FEATURES):
        row = load_vector(weights, feature * N_HIDDEN, N_HIDDEN)
        mask |= int(sum_lanes(row * row) == 0) << feature
    return mask


@lean_kernel
def compute_logits(
    weights: Float32Array,
    features: Float32Array,
    past_features: Float32Array,
    context: Float32Array,
    candidate_count: int,
    session_item_count: int,
    hidden: Float32Array,
    logits: Float32Array,
) -> None:
    """Run the forward pass for `candidate_count` candidates.

    Args:
        weights: WEIGHTS_SHAPE.
        features: flat [row count, N_FEATURES].
        past_features: flat [row count, N_PAST_FEATURES], or empty if there is no past.
        context: [N_CONTEXT].
        session_item_count: only this many leading rows may have cell features.
        hidden: flat [row count, N_HIDDEN], receives the pre-activations.
        logits: [row count], receives the result.
    """
    bias = load_vector(weights, BIAS_ROW * N_HIDDEN, N_HIDDEN)
    for index in range(N_CONTEXT):
        bias += load_vector(weights, (CONTEXT_ROW + index) * N_HIDDEN, N_HIDDEN) * context[index]
    for row in range(candidate_count + ROW_TILE - 1):
        store_vector(hidden, row * N_HIDDEN, bias)
    unused = _find_unused_features(weights)
    _multiply_add(
        features, N_FEATURES, 1, candidate_count, N_DENSE_FEATURES, weights, hidden, unused
    )
    _multiply_add(
        features[N_DENSE_FEATURES:],
        N_FEATURES,
        1,
        session_item_count,
        N_FEATURES - N_DENSE_FEATURES,
        weights[N_DENSE_FEATURES:],
        hidden,
        0,
    )
    if len(past_features):
        past_weights = weights[PAST_ROW:]
        _multiply_add(
            past_features,
            N_PAST_FEATURES,
            1,
            candidate_count,
            N_PAST_FEATURES,
            past_weights,
            hidden,
            0,
        )
    output_weights = load_vector(weights, OUTPUT_ROW * N_HIDDEN, N_HIDDEN)
    for row in range(0, candidate_count, _LOGIT_TILE):
        offset = row * N_HIDDEN
        sums = sum_four_vectors(
            maximum(load_vector(hidden, offset, N_HIDDEN), 0) * output_weights,
            maximum(load_vector(hidden, offset + N_HIDDEN, N_HIDDEN), 0) * output_weights,
            maximum(load_vector(hidden, offset + 2 * N_HIDDEN, N_HIDDEN), 0) * output_weights,
            maximum(load_vector(hidden, offset + 3 * N_HIDDEN, N_HIDDEN), 0) * output_weights,
        )
        store_vector(logits, row, sums)


@lean_kernel
def apply_softmax(logits: Float32Array, count: int) -> None:
    """Convert the first `count` `logits` to probabilities, overwriting up to 8 more entries."""
    max_logit = np.float32(_PADDING_LOGIT)
    for row in range(count):
        max_logit = max(max_logit, logits[row])
    store_vector(logits, count, zeros(_SOFTMAX_LANES) + _PADDING_LOGIT)
    sums = zeros(_SOFTMAX_LANES)
    for row in range(0, count, _SOFTMAX_LANES):
        # exp(x) is approximated by (1 + x / 1024) ** 1024, which is monotone and vectorizes.
        exponents = maximum(load_vector(logits, row, _SOFTMAX_LANES) - max_logit, _MIN_EXPONENT)
        powers = exponents * _EXP_STEP + 1
        for _ in range(_EXP_SQUARINGS):
            powers *= powers
        store_vector(logits, row, powers)
        sums += powers
    scale = 1 / sum_lanes(sums)
    for row in range(0, count, _SOFTMAX_LANES):
        store_vector(logits, row, load_vector(logits, row, _SOFTMAX_LANES) * scale)


@lean_kernel
def add_gradient(
    weights: Float32Array,
    features: Float32Array,
    past_features: Float32Array,
    context: Float32Array,
    candidate_count: int,
    labels: Float32Array,
    hidden: Float32Array,
    scores: Float32Array,
    gradient: Float32Array,
) -> None:
    """Add to `gradient` (WEIGHTS_SHAPE) that of each candidate's cross-entropy times its label.

    `weights`, `features`, `past_features`, `context` and `candidate_count` are as in
    `compute_logits`. `labels` is [candidate count]. `hidden` and `scores` [row count] are scratch.
    """
    compute_logits(
        weights, features, past_features, context, candidate_count, candidate_count, hidden, scores
    )
    apply_softmax(scores, candidate_count)
    total_label = np.float32(0)
    for row in range(candidate_count):
        total_label += labels[row]
    for row in range(candidate_count):
        scores[row] = total_label * scores[row] - labels[row]  # The gradient of the logit.
    output_weights = load_vector(weights, OUTPUT_ROW * N_HIDDEN, N_HIDDEN)
    output_gradient = load_vector(gradient, OUTPUT_ROW * N_HIDDEN, N_HIDDEN)
    bias_gradient = zeros(N_HIDDEN)
    for row in range(candidate_count):
        preactivations = load_vector(hidden, row * N_HIDDEN, N_HIDDEN)
        output_gradient += maximum(preactivations, 0) * scores[row]
        hidden_gradient = exceeds(preactivations, 0) * output_weights * scores[row]
        store_vector(hidden, row * N_HIDDEN, hidden_gradient)
        bias_gradient += hidden_gradient
    _multiply_add(features, 1, N_FEATURES, N_FEATURES, candidate_count, hidden, gradient, 0)
    if len(past_features):
        past_gradient = gradient[PAST_ROW:]
        _multiply_add(
            past_features,
            1,
            N_PAST_FEATURES,
            N_PAST_FEATURES,
            candidate_count,
            hidden,
            past_gradient,
            0,
        )
    for index in range(N_CONTEXT + 1):  # The bias row follows the context rows.
        offset = (CONTEXT_ROW + index) * N_HIDDEN
        value = context[index] if index < N_CONTEXT else 1
        updated = load_vector(gradient, offset, N_HIDDEN) + bias_gradient * value
        store_vector(gradient, offset, updated)
    store_vector(gradient, OUTPUT_ROW * N_HIDDEN, output_gradient)
