"""An array that grows without a long copy and without freeing memory that a view still uses."""

import contextlib
import math
import mmap
import os

import numpy as np

from yoda_stream.kernels.array_types import Array

_MAX_SPARE_BYTES = 1 << 20
_MIN_MAPPED_BYTES = 1 << 20
"""A smaller array grows by copying, which takes well under a millisecond."""
_PHYSICAL_MEMORY_BYTES = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
_MAP_FLAGS = mmap.MAP_PRIVATE | mmap.MAP_NORESERVE


class GrowableArray:
    """Owns `array`, which starts as a copy of `initial` and grows along its first axis.

    Growth rebinds `array`. An older reference or view keeps its memory alive, but may no longer
    share it with `array`: read `array` again whenever `reserve_rows` returns True.

    A large array lies at the start of a reservation of address space, whose pages take memory
    only once they are written, so it grows without moving.
    """

    def __init__(self, initial: Array) -> None:
        self.array = initial
        self._storage: Array | None = None
        self._move_to_new_storage(len(initial))

    def reserve_rows(self, row_count: int) -> bool:
        """Extend `array` with zeros to at least `row_count` rows; return whether it grew."""
        if row_count <= len(self.array):
            return False
        row_count += min(row_count // 2, _MAX_SPARE_BYTES // self._get_row_bytes())
        if self._storage is not None and row_count <= len(self._storage):
            self.array = self._storage[:row_count]
            return True
        if not (self.array.dtype.hasobject and self._resize_in_place(row_count)):
            self._move_to_new_storage(row_count)
        return True

    def _resize_in_place(self, row_count: int) -> bool:
        """Resize an array of objects, which cannot lie in a memory map, unless it is shared."""
        array = self.array
        del self.array  # NumPy would count this reference as another user's.
        with contextlib.suppress(ValueError):
            array.resize((row_count, *array.shape[1:]))
        self.array = array
        return len(array) == row_count

    def _get_row_bytes(self) -> int:
        return max(self.array.itemsize * math.prod(self.array.shape[1:]), 1)

    def _move_to_new_storage(self, row_count: int) -> None:
        previous = self.array
        row_bytes = self._get_row_bytes()
        if previous.dtype.hasobject or row_count * row_bytes < _MIN_MAPPED_BYTES:
            self.array = np.zeros((row_count, *previous.shape[1:]), previous.dtype)
        else:
            mapping = _reserve_address_space(2 * row_count * row_bytes)
            shape = (len(mapping) // row_bytes, *previous.shape[1:])
            elements = np.frombuffer(mapping, previous.dtype, math.prod(shape))
            self._storage = elements.reshape(shape)
            self.array = self._storage[:row_count]
        self.array[: len(previous)] = previous


def _reserve_address_space(min_bytes: int) -> mmap.mmap:
    """Map as many zeroed bytes as the machine has, or `min_bytes` if overcommit is refused."""
    try:
        return mmap.mmap(-1, max(min_bytes, _PHYSICAL_MEMORY_BYTES), _MAP_FLAGS)
    except OSError:
        return mmap.mmap(-1, min_bytes, _MAP_FLAGS)
