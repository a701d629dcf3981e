"""Sets of small integers as arrays of int64 words."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from yoda_stream.kernels.array_types import Int64Array
from yoda_stream.kernels.jit import inline

WORD_BITS = 64
_WORD_SHIFT = 6


def _define_count_bits(_: Any, word: Any) -> Any:
    """Return the number of set bits in `word`."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.ctpop(values[0])

    return types.int64(types.int64), generate_code


count_bits: Any = intrinsic(_define_count_bits)


def count_words(bit_count: int) -> int:
    """Return the length of a bitmap that holds `bit_count` bits."""
    return -(-bit_count // WORD_BITS)


@inline
def _get_word_index(index: int) -> np.uint64:
    return np.uint64(index >> _WORD_SHIFT)  # Unsigned, so that numba emits no wraparound check.


@inline
def _get_mask(index: int) -> int:
    return 1 << (index & (WORD_BITS - 1))


@inline
def is_bit_set(bitmap: Int64Array, index: int) -> bool:
    """Return bit `index` of `bitmap`."""
    return bool(bitmap[_get_word_index(index)] & _get_mask(index))


@inline
def set_bit(bitmap: Int64Array, index: int) -> None:
    """Set bit `index` of `bitmap`."""
    bitmap[_get_word_index(index)] |= _get_mask(index)


@inline
def clear_bit(bitmap: Int64Array, index: int) -> None:
    """Clear bit `index` of `bitmap`."""
    bitmap[_get_word_index(index)] &= ~_get_mask(index)


@inline
def toggle_bit(bitmap: Int64Array, index: int) -> None:
    """Invert bit `index` of `bitmap`."""
    bitmap[_get_word_index(index)] ^= _get_mask(index)


@inline
def find_lowest_bit(word: int) -> int:
    """Return the index of the lowest set bit of `word`, which is not 0."""
    return int(count_bits((word & -word) - 1))
