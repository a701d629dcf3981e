import numba
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from tests.support.arrays import SEED
from yoda_stream.kernels import simd
from yoda_stream.kernels.simd import load_vector, store_vector

# Eighths of small numbers are exact in float32, in whatever order they are summed.
NUMBERS = arrays(np.float32, 200, elements=st.integers(-99, 99).map(lambda eighths: eighths / 8))


@numba.njit
def apply_operations(numbers, offset, output):
    a = load_vector(numbers, offset, 8)
    b = load_vector(numbers, offset + 8, 8)
    store_vector(output, 0, a + b)
    store_vector(output, 8, a - b)
    store_vector(output, 16, a * b)
    store_vector(output, 24, (a + 1) * 0.5 - offset)
    store_vector(output, 32, simd.maximum(a, b))
    store_vector(output, 40, simd.minimum(a, 1))
    store_vector(output, 48, simd.exceeds(a, b))
    store_vector(output, 56, simd.sqrt(a * a) + simd.zeros(8))


@numba.njit
def sum_vectors(numbers, output):
    a = load_vector(numbers, 0, 8)
    b = load_vector(numbers, 8, 32)
    c = load_vector(numbers, 40, 64)
    store_vector(output, 0, simd.sum_four_vectors(a, b, c, load_vector(numbers, 104, 32)))
    return (
        simd.sum_lanes(load_vector(numbers, 0, 4)),
        simd.sum_lanes(a),
        simd.sum_lanes(b),
        simd.sum_lanes(c),
    )


@numba.njit
def convert_bytes(signed, unsigned, floats):
    simd.prefetch(signed, 2**40)
    store_vector(floats, 0, load_vector(signed, 1, 8))
    store_vector(floats, 8, load_vector(unsigned, 1, 8))
    store_vector(signed, 1, load_vector(floats, 0, 8) * 0.75)
    store_vector(unsigned, 1, load_vector(floats, 8, 8) * 0.75)


@given(NUMBERS, st.integers(0, 40))
def test_each_operation_equals_numpy_at_any_offset(numbers, offset):
    output = np.zeros((8, 8), np.float32)
    apply_operations(numbers, offset, output)

    a, b = numbers[offset : offset + 16].reshape(2, 8)
    simple = [a + b, a - b, a * b, (a + 1) * 0.5 - offset]
    assert np.array_equal(output, [*simple, np.maximum(a, b), np.minimum(a, 1), a > b, abs(a)])


@given(NUMBERS)
def test_lane_sums_equal_numpy_sums(numbers):
    output = np.zeros(4, np.float32)
    totals = sum_vectors(numbers, output)

    sums = [part.sum() for part in np.split(numbers, [8, 40, 104, 136])[:4]]
    assert output.tolist() == sums
    assert totals == (numbers[:4].sum(), *sums[:3])


@given(SEED)
def test_byte_vectors_round_trip_within_their_lanes(seed):
    random = np.random.default_rng(seed)
    signed = random.integers(-128, 128, 10, np.int8)
    unsigned = random.integers(0, 256, 10, np.uint8)
    before = np.array([signed, unsigned])
    floats = np.zeros((2, 8), np.float32)
    convert_bytes(signed, unsigned, floats)

    assert np.array_equal(floats, before[:, 1:9])
    assert np.array_equal([signed, unsigned], np.trunc(before * [1, *[0.75] * 8, 1]))
