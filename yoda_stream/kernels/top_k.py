"""Selecting and sorting the best of a few hundred scores, without unpredictable branches."""

import numpy as np

from yoda_stream.kernels.array_types import Float32Array, Int32Array
from yoda_stream.kernels.jit import inline, lean_kernel
from yoda_stream.kernels.simd import exceeds, load_vector, store_vector, sum_lanes, zeros

PADDING = 32
"""Spare entries that every `scores` and `ranks` array needs past its last score."""

_INFINITY_BITS = 0x7F800000


@inline
def _count_above(scores: Float32Array, score_count: int, threshold: np.float32) -> int:
    counts = zeros(PADDING)
    for start in range(0, score_count, PADDING):
        counts += exceeds(load_vector(scores, start, PADDING), threshold)
    return int(sum_lanes(counts))


@inline
def _reinterpret_as_float(bits: int) -> np.float32:
    return np.int32(bits).view(np.float32)


@lean_kernel
def select_top_k(scores: Float32Array, score_count: int, limit: int, selected: Int32Array) -> int:
    """Write the indexes of the `limit` best positive `scores[:score_count]`; return their count.

    They go to `selected` (int32[limit + 1]) in ascending order. Ties go to the lower index.
    """
    store_vector(scores, score_count, zeros(PADDING))
    low_bits = 0
    high_bits = 0
    above_count = _count_above(scores, score_count, np.float32(0))
    if above_count > limit:
        # Positive floats order as their bits do, so bisecting the bits ends in 31 steps.
        high_bits = _INFINITY_BITS
        above_count = 0
        while high_bits - low_bits > 1 and above_count != limit:
            middle_bits = (low_bits + high_bits) >> 1
            count = _count_above(scores, score_count, _reinterpret_as_float(middle_bits))
            if count > limit:
                low_bits = middle_bits
            else:
                high_bits = middle_bits
                above_count = count
    threshold = _reinterpret_as_float(high_bits)
    remaining_ties = limit - above_count if high_bits else 0
    selected_count = 0
    for index in range(score_count):
        # Writing every index and adding the comparison avoids an unpredictable branch.
        selected[np.uint64(selected_count)] = index
        selected_count += scores[index] > threshold
        if remaining_ties and scores[index] == threshold:
            remaining_ties -= 1
            selected_count += 1
    return selected_count


@lean_kernel
def argsort_descending(
    scores: Float32Array, score_count: int, ranks: Float32Array, order: Int32Array
) -> None:
    """Write to `order` the indexes of `scores[:score_count]`, best first and stably.

    `ranks` is scratch. Counting the higher scores of each is quadratic, yet up to a few hundred
    scores it is faster than a comparison sort.
    """
    for start in range(0, score_count, PADDING):
        negated = load_vector(scores, start, PADDING) * -1
        higher_counts = zeros(PADDING)
        for index in range(score_count):
            higher_counts += exceeds(negated, -scores[index])
        store_vector(ranks, start, higher_counts)
    for index in range(score_count):
        order[index] = 0
    for index in range(score_count):  # Meanwhile `order` counts the ties at each rank.
        rank = np.uint32(ranks[index])
        ranks[index] = rank + order[rank]
        order[rank] += 1
    for index in range(score_count):
        order[np.uint32(ranks[index])] = index
