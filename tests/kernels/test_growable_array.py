import mmap

import numpy as np
import pytest

from yoda_stream.domain.feature_matrix import EVENT
from yoda_stream.kernels import growable_array
from yoda_stream.kernels.growable_array import GrowableArray

LARGE_ROW_COUNT = 200_000


@pytest.mark.parametrize("dtype", [np.int64, object, EVENT])
@pytest.mark.parametrize("row_shape", [(), (3,), (0,)])
def test_growth_appends_zeros_to_the_content(dtype, row_shape):
    initial = np.ones((2, *row_shape), dtype)
    growable = GrowableArray(initial)
    for row_count in (3, 100, LARGE_ROW_COUNT, 2 * LARGE_ROW_COUNT):
        assert growable.reserve_rows(row_count)
        assert not growable.reserve_rows(row_count)
        expected = np.zeros_like(growable.array)
        expected[:2] = initial
        assert len(expected) >= row_count
        assert np.array_equal(growable.array, expected)


@pytest.mark.parametrize("dtype", [np.int64, object])
@pytest.mark.parametrize("row_count", [10, LARGE_ROW_COUNT])
def test_view_stays_readable_after_growth(dtype, row_count):
    growable = GrowableArray(np.arange(row_count).astype(dtype))
    view = growable.array[1:]
    growable.reserve_rows(4 * LARGE_ROW_COUNT)
    del growable
    assert np.array_equal(view, np.arange(1, row_count))


def test_unshared_object_array_is_resized_in_place():
    growable = GrowableArray(np.zeros(10, object))
    identity = id(growable.array)
    growable.reserve_rows(LARGE_ROW_COUNT)
    assert id(growable.array) == identity


def test_large_array_grows_without_moving():
    growable = GrowableArray(np.zeros(LARGE_ROW_COUNT))
    address = growable.array.ctypes.data
    growable.reserve_rows(100 * LARGE_ROW_COUNT)
    assert growable.array.ctypes.data == address


def test_array_grows_when_overcommit_is_refused(monkeypatch):
    monkeypatch.setattr(growable_array, "_PHYSICAL_MEMORY_BYTES", mmap.PAGESIZE << 48)
    growable = GrowableArray(np.ones(LARGE_ROW_COUNT))
    growable.reserve_rows(5 * LARGE_ROW_COUNT)
    assert growable.array.sum() == LARGE_ROW_COUNT
