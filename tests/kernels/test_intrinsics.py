import numba
import numpy as np
import pytest

from yoda_stream.kernels.intrinsics import copy_bytes


def copy_within(array, target_offset, source_offset, byte_count):
    copy_bytes(array, target_offset, array, source_offset, byte_count)


def test_overlapping_ranges_are_copied_whole():
    array = np.arange(4, dtype=np.int16)
    numba.njit(copy_within)(array, 2, 0, 6)
    assert array.tolist() == [0, 0, 1, 2]


def test_range_outside_an_array_raises_under_bounds_checking(monkeypatch):
    monkeypatch.setattr(numba.config, "BOUNDSCHECK", 1)
    checked_copy = numba.njit(copy_within)
    array = np.zeros(8, np.int16)[2:6]
    checked_copy(array, 0, 0, 8)
    for arguments in [(1, 0, 8), (0, 1, 8), (-1, 0, 1), (9, 0, 0)]:
        with pytest.raises(IndexError, match="a byte range is out of bounds"):
            checked_copy(array, *arguments)
