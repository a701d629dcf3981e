"""The sparse parts of embedding training: composing item vectors, and their Adagrad updates."""

from typing import NamedTuple, Self

import numpy as np

from yoda_stream.kernels.array_types import Float32Array, Int32Array, Int64Array, RecordArray
from yoda_stream.kernels.jit import inline, lean_kernel
from yoda_stream.kernels.simd import Vector, load_vector, prefetch, store_vector, sum_lanes, zeros
from yoda_stream.models.yoda.serving.feature_layout import N_LEARNED_DIMENSIONS
from yoda_stream.models.yoda.serving.tables import INT32_PER_CACHE_LINE

WINDOW = 12
"""A query is the weighted mean of up to this many items before its target."""
CHUNK = np.dtype([("context", "<i8"), ("start", "<i8"), ("stop", "<i8")])
"""The targets `start` to `stop` of one person's sequence; their windows begin at `context`."""

_EPSILON = 1e-6
_PREFETCH_DISTANCE = 4


class Parameters(NamedTuple):
    """Item i is the sum of `values[rows[k]] * weights[k]` for k from `ptr[i]` to `ptr[i + 1]`."""

    ptr: Int64Array
    rows: Int32Array
    weights: Float32Array
    values: Float32Array  # [row count, N_LEARNED_DIMENSIONS]
    squared_gradients: Float32Array  # [row count]: Adagrad's accumulators


class Batch(NamedTuple):
    """Buffers for one step. The negatives take the first slots, and the chunks' items the rest."""

    # For each slot.
    items: Int32Array
    vectors: Float32Array  # of unit length
    norms: Float32Array  # before normalization
    gradients: Float32Array
    # For each example.
    target_slots: Int64Array
    window_weights: Float32Array  # [example count, WINDOW], newest first, padded with 0
    queries: Float32Array  # of unit length
    query_norms: Float32Array
    target_cosines: Float32Array

    @classmethod
    def allocate(cls, example_count: int, negative_count: int) -> Self:
        """Return buffers for `example_count` examples that share `negative_count` negatives."""
        slot_count = negative_count + example_count * (WINDOW + 1)
        return cls(
            items=np.zeros(slot_count, np.int32),
            vectors=np.zeros((slot_count, N_LEARNED_DIMENSIONS), np.float32),
            norms=np.zeros(slot_count, np.float32),
            gradients=np.zeros((slot_count, N_LEARNED_DIMENSIONS), np.float32),
            target_slots=np.zeros(example_count, np.int64),
            window_weights=np.zeros((example_count, WINDOW), np.float32),
            queries=np.zeros((example_count, N_LEARNED_DIMENSIONS), np.float32),
            query_norms=np.zeros(example_count, np.float32),
            target_cosines=np.zeros(example_count, np.float32),
        )


@inline
def _load_row(matrix: Float32Array, row: int) -> Vector:
    return load_vector(matrix, row * N_LEARNED_DIMENSIONS, N_LEARNED_DIMENSIONS)


@inline
def _store_row(matrix: Float32Array, row: int, vector: Vector) -> None:
    store_vector(matrix, row * N_LEARNED_DIMENSIONS, vector)


@inline
def _store_normalized(matrix: Float32Array, norms: Float32Array, row: int, vector: Vector) -> None:
    norms[row] = np.sqrt(sum_lanes(vector * vector) + _EPSILON)
    _store_row(matrix, row, vector * (1 / norms[row]))


@inline
def _backpropagate_normalization(gradient: Vector, unit_vector: Vector, norm: float) -> Vector:
    return (gradient - unit_vector * sum_lanes(gradient * unit_vector)) * (1 / norm)


@inline
def _prefetch_parameters(parameters: Parameters, items: Int32Array, slot: int) -> None:
    """Prefetch, for the `items` after `slot`, their offsets, then entries, then id rows."""
    if slot + 2 * _PREFETCH_DISTANCE < len(items):
        prefetch(parameters.ptr, items[slot + 2 * _PREFETCH_DISTANCE])
        item = items[slot + _PREFETCH_DISTANCE]
        prefetch(parameters.rows, parameters.ptr[item])
        prefetch(parameters.weights, parameters.ptr[item])
        prefetch(parameters.squared_gradients, item)
        for column in range(0, N_LEARNED_DIMENSIONS, INT32_PER_CACHE_LINE):
            prefetch(parameters.values, item * N_LEARNED_DIMENSIONS + column)


@lean_kernel
def compose_vectors(
    parameters: Parameters, items: Int32Array, vectors: Float32Array, norms: Float32Array
) -> None:
    """Write the unit `vectors` of `items` under `parameters`, and their original `norms`."""
    for slot, item in enumerate(items):
        _prefetch_parameters(parameters, items, slot)
        vector = zeros(N_LEARNED_DIMENSIONS)
        for entry in range(parameters.ptr[item], parameters.ptr[item + 1]):
            row = _load_row(parameters.values, parameters.rows[entry])
            vector += row * parameters.weights[entry]
        _store_normalized(vectors, norms, slot, vector)


@lean_kernel
def fill_batch(
    sequence: Int32Array,
    chunks: RecordArray,
    window_weights: Float32Array,
    slot_count: int,
    batch: Batch,
) -> tuple[int, int]:
    """Append the items of `chunks` (CHUNK) of `sequence` to the `slot_count` slots of `batch`.

    Each target that is absent from its window becomes an example, weighted by the next row of
    `window_weights` [example count, WINDOW]. Returns the example count and the new slot count.
    """
    example_count = 0
    for chunk_index in range(len(chunks)):
        chunk = chunks[chunk_index]
        for position in range(chunk.context, chunk.stop):
            batch.items[slot_count] = sequence[position]
            slot_count += 1
            if position < chunk.start:
                continue
            is_repeat = False
            for back in range(WINDOW):
                weight = np.float32(0)
                if position - 1 - back >= chunk.context:
                    is_repeat |= sequence[position - 1 - back] == sequence[position]
                    weight = window_weights[example_count, back]
                batch.window_weights[example_count, back] = weight
            if not is_repeat:
                batch.target_slots[example_count] = slot_count - 1
                example_count += 1
    return example_count, slot_count


@lean_kernel
def compute_queries(example_count: int, batch: Batch) -> None:
    """Write the queries and target cosines of the `example_count` examples of `batch`."""
    for example in range(example_count):
        target = batch.target_slots[example]
        query = zeros(N_LEARNED_DIMENSIONS)
        for back in range(WINDOW):
            weight = batch.window_weights[example, back]
            if weight == 0:
                break
            query += _load_row(batch.vectors, target - 1 - back) * weight
        _store_normalized(batch.queries, batch.query_norms, example, query)
        products = _load_row(batch.queries, example) * _load_row(batch.vectors, target)
        batch.target_cosines[example] = sum_lanes(products)


@lean_kernel
def add_example_gradients(
    query_gradients: Float32Array, cosine_gradients: Float32Array, batch: Batch
) -> None:
    """Add to `batch.gradients` those of each example's target and window.

    `query_gradients` come from the negatives, and `cosine_gradients` are those of the target
    cosines.
    """
    for example, cosine_gradient in enumerate(cosine_gradients):
        target = batch.target_slots[example]
        query = _load_row(batch.queries, example)
        target_gradient = _load_row(batch.gradients, target) + query * cosine_gradient
        _store_row(batch.gradients, target, target_gradient)
        gradient = _load_row(batch.vectors, target) * cosine_gradient
        gradient += _load_row(query_gradients, example)
        gradient = _backpropagate_normalization(gradient, query, batch.query_norms[example])
        for back in range(WINDOW):
            weight = batch.window_weights[example, back]
            if weight == 0:
                break
            slot = target - 1 - back
            _store_row(batch.gradients, slot, _load_row(batch.gradients, slot) + gradient * weight)


@lean_kernel
def apply_gradients(
    batch: Batch, slot_count: int, learning_rate: float, parameters: Parameters
) -> None:
    """Update `parameters` by row-wise Adagrad at `learning_rate`, for `slot_count` of `batch`."""
    for slot in range(slot_count):
        item = batch.items[slot]
        gradient = _backpropagate_normalization(
            _load_row(batch.gradients, slot), _load_row(batch.vectors, slot), batch.norms[slot]
        )
        mean_square = sum_lanes(gradient * gradient) / N_LEARNED_DIMENSIONS
        for entry in range(parameters.ptr[item], parameters.ptr[item + 1]):
            row = parameters.rows[entry]
            weight = parameters.weights[entry]
            parameters.squared_gradients[row] += weight * weight * mean_square
            step = learning_rate * weight / np.sqrt(parameters.squared_gradients[row])
            _store_row(parameters.values, row, _load_row(parameters.values, row) - gradient * step)
