"""32-bit MurmurHash3 (x86) of strings that are stored as lines of JSON."""

import numpy as np

from yoda_stream.kernels.array_types import UInt8Array
from yoda_stream.kernels.intrinsics import to_int64
from yoda_stream.kernels.jit import inline

_WORD_MASK = 0xFFFFFFFF
_WORD_BYTES = 4
_WORD_MULTIPLIERS = (0xCC9E2D51, 0x1B873593)
_STATE_MULTIPLIER = 5
_STATE_INCREMENT = 0xE6546B64
_FINAL_MULTIPLIERS = (0x85EBCA6B, 0xC2B2AE35)
_QUOTE, _BACKSLASH, _UNICODE_ESCAPE = b'"\\u'
_UNESCAPED = np.frombuffer(bytes.maketrans(b"bfnrt", b"\b\f\n\r\t"), np.uint8)
_HEX_VALUES = np.frombuffer(bytes.maketrans(b"0123456789abcdef", bytes(range(16))), np.uint8)


@inline
def hash_json_string(text: UInt8Array, offset: int, seed: int) -> int:
    """Return the hash, from the 32-bit `seed`, of the UTF-8 bytes of a string.

    The string's JSON form, as `encode_lines` writes it, starts at `offset` of `text`. The rotation
    and shift widths are MurmurHash3's.
    """
    state = to_int64(seed)
    word = 0
    size = 0
    offset += 1
    while text[offset] != _QUOTE:
        byte = text[offset]
        if byte == _BACKSLASH:
            offset += 1
            byte = _UNESCAPED[text[offset]]
            if byte == _UNICODE_ESCAPE:  # Only control characters are written as \u00XX.
                offset += len("00XX")
                byte = _HEX_VALUES[text[offset - 1]] * 16 + _HEX_VALUES[text[offset]]
        offset += 1
        word |= to_int64(byte) << 8 * (size % _WORD_BYTES)
        size += 1
        if size % _WORD_BYTES == 0:
            state = _rotate_left(state ^ _scramble_word(word), 13)
            state = (state * _STATE_MULTIPLIER + _STATE_INCREMENT) & _WORD_MASK
            word = 0
    return mix_word(state ^ _scramble_word(word) ^ size)


@inline
def mix_word(word: int) -> int:
    """Return the finalizer of the 32-bit `word`: a bijection in which every bit affects all."""
    word = (word ^ word >> 16) * _FINAL_MULTIPLIERS[0] & _WORD_MASK
    word = (word ^ word >> 13) * _FINAL_MULTIPLIERS[1] & _WORD_MASK
    return word ^ word >> 16


@inline
def _scramble_word(word: int) -> int:
    return (
        _rotate_left(word * _WORD_MULTIPLIERS[0] & _WORD_MASK, 15) * _WORD_MULTIPLIERS[1]
        & _WORD_MASK
    )


@inline
def _rotate_left(word: int, bits: int) -> int:
    return (word << bits | word >> 32 - bits) & _WORD_MASK
