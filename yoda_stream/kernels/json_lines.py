"""Strings as lines of JSON in a byte array, which kernels can compare, hash and copy to output."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from yoda_stream.kernels.array_types import Int64Array, UInt8Array
from yoda_stream.kernels.intrinsics import copy_bytes, to_int64
from yoda_stream.kernels.jit import inline, lean_kernel

NEWLINE = ord("\n")
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D
_HASH_SHIFT = 29

_encode_lines = msgspec.json.Encoder().encode_lines
decode_lines = msgspec.json.Decoder(str).decode_lines


def encode_lines(values: Sequence[Any]) -> UInt8Array:
    """Return each of `values` as one line of JSON, end to end."""
    return np.frombuffer(_encode_lines(values), np.uint8)


def gather_lines(text: UInt8Array, starts: Int64Array) -> UInt8Array:
    """Return the lines of `text` that begin at the distinct offsets `starts`, end to end."""
    output = np.empty(len(text), np.uint8)
    return output[: _copy_lines(text, starts, output)]


@inline
def find_line_end(text: UInt8Array, offset: int) -> int:
    """Return the offset after the first newline in `text` from `offset` on."""
    while text[offset] != NEWLINE:
        offset += 1
    return offset + 1


@lean_kernel
def _copy_lines(text: UInt8Array, starts: Int64Array, output: UInt8Array) -> int:
    write_offset = 0
    for start in starts:
        size = find_line_end(text, start) - start
        copy_bytes(output, write_offset, text, start, size)
        write_offset += size
    return write_offset


@inline
def compare_lines(text: UInt8Array, offset: int, other_text: UInt8Array, other_offset: int) -> int:
    """Compare the line of `text` at `offset` with that of `other_text` at `other_offset`.

    Return a negative number, zero or a positive number as the first sorts before, with or after.
    """
    while text[offset] == other_text[other_offset] and text[offset] != NEWLINE:
        offset += 1
        other_offset += 1
    return int(to_int64(text[offset]) - to_int64(other_text[other_offset]))


@inline
def hash_line(text: UInt8Array, offset: int, seed: int) -> int:
    """Return a 63-bit hash, from `seed`, of the line of `text` at `offset`."""
    state = seed
    while text[offset] != NEWLINE:
        state = (state ^ text[offset]) * _HASH_MULTIPLIER
        state ^= state >> _HASH_SHIFT
        offset += 1
    return state
