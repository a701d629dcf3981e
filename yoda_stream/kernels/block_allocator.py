"""A heap of variable-size blocks that kernels allocate from, with a free list per size class."""

import numpy as np

from yoda_stream.kernels.array_types import Int64Array, UInt8Array
from yoda_stream.kernels.growable_array import GrowableArray
from yoda_stream.kernels.intrinsics import copy_bytes
from yoda_stream.kernels.jit import inline

# Indexes into `allocator_state`.
_FIRST_UNUSED_UNIT = 0
_UNIT_BYTES = 1
_FREE_LISTS = 2

_SIZE_CLASS_COUNT = 32
_LINK_BYTES = 8
"""A free block starts with the int64 address of the next free block of its size class."""


class BlockAllocator:
    """Blocks of a power of two of units of `unit_bytes`, addressed by unit; 0 is no block.

    Kernels pass `data` and `allocator_state` to `resize_block`.
    """

    def __init__(self, unit_bytes: int) -> None:
        self._unit_bytes = unit_bytes
        self._units = GrowableArray(np.zeros((1, unit_bytes), np.uint8))
        self.data: UInt8Array = self._units.array.reshape(-1)
        self.allocator_state: Int64Array = np.zeros(_FREE_LISTS + _SIZE_CLASS_COUNT, np.int64)
        self.allocator_state[_FIRST_UNUSED_UNIT] = 1
        self.allocator_state[_UNIT_BYTES] = unit_bytes

    def reserve_blocks(self, block_count: int, byte_count: int) -> bool:
        """Make room for `block_count` new blocks of `byte_count` bytes in total.

        Return whether the heap grew, which rebinds `data`.
        """
        # Rounding up to a power of two at most doubles a block.
        new_units = block_count + 2 * byte_count // self._unit_bytes
        if not self._units.reserve_rows(self.allocator_state.item(_FIRST_UNUSED_UNIT) + new_units):
            return False
        self.data = self._units.array.reshape(-1)
        return True


@inline
def _get_size_class(byte_count: int, unit_bytes: int) -> int:
    """Return log2 of the units that hold `byte_count`, or -1 for no bytes."""
    size_class = 0 if byte_count else -1
    block_bytes = unit_bytes
    while block_bytes < byte_count:
        block_bytes *= 2
        size_class += 1
    return size_class


@inline
def resize_block(
    data: UInt8Array, allocator_state: Int64Array, block: int, old_bytes: int, new_bytes: int
) -> int:
    """Return a block of `new_bytes` that starts with the content of `block`, of `old_bytes`.

    `data` and `allocator_state` belong to a `BlockAllocator`. A size of 0 is no block, so this
    also allocates and frees.
    """
    unit_bytes = allocator_state[_UNIT_BYTES]
    old_class = _get_size_class(old_bytes, unit_bytes)
    new_class = _get_size_class(new_bytes, unit_bytes)
    if old_class == new_class:
        return block
    new_block = 0
    if new_class >= 0:
        free_list = _FREE_LISTS + new_class
        new_block = allocator_state[free_list]
        if new_block:
            link_offset = _LINK_BYTES * free_list
            copy_bytes(allocator_state, link_offset, data, new_block * unit_bytes, _LINK_BYTES)
        else:
            new_block = allocator_state[_FIRST_UNUSED_UNIT]
            allocator_state[_FIRST_UNUSED_UNIT] += 1 << new_class
        kept_bytes = min(old_bytes, new_bytes)
        copy_bytes(data, new_block * unit_bytes, data, block * unit_bytes, kept_bytes)
    if old_class >= 0:
        free_list = _FREE_LISTS + old_class
        copy_bytes(data, block * unit_bytes, allocator_state, _LINK_BYTES * free_list, _LINK_BYTES)
        allocator_state[free_list] = block
    return new_block
