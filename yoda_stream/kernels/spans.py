"""Spans of a byte array: numbering the distinct ones, and expanding them into indexes."""

import secrets
from typing import NamedTuple

import numpy as np

from yoda_stream.kernels.array_types import Array, Int32Array, Int64Array, UInt8Array
from yoda_stream.kernels.intrinsics import INT64_BYTES, copy_bytes, load_int64, to_int64
from yoda_stream.kernels.jit import inline, lean_kernel

_HASH_MULTIPLIER = 0x2545F4914F6CDD1D
_HASH_SHIFT = 29
_BYTE_BITS = 8
_HALF_BITS = 32
_HALF_MASK = (1 << _HALF_BITS) - 1
_LAST_BYTE_SHIFT = _BYTE_BITS * (INT64_BYTES - 1)
_LOW_BYTES_MASK = (1 << _LAST_BYTE_SHIFT) - 1
_HASH_SEED = secrets.randbits(62)  # Whoever chooses the spans must not choose their slots.


class DistinctSpans(NamedTuple):
    """The distinct spans, numbered in order of their first occurrence."""

    codes: Int32Array  # [span]: its number
    firsts: Int32Array  # [number]: the index of its first occurrence
    ptr: Int64Array  # number n is `data[ptr[n]:ptr[n + 1]]`
    data: UInt8Array


def intern_spans(data: UInt8Array, starts: Array, stops: Array, groups: Array) -> DistinctSpans:
    """Number the spans of the read-only `data` from `starts` up to `stops`.

    Two spans get one number if their bytes and their integer `groups` are equal.
    """
    starts, stops, groups = (
        np.require(array, np.int64, ["C", "W"]) for array in (starts, stops, groups)
    )
    spans = DistinctSpans(
        codes=np.empty(len(starts), np.int32),
        firsts=np.empty(len(starts), np.int32),
        ptr=np.zeros(len(starts) + 1, np.int64),
        data=np.empty((stops - starts).sum(), np.uint8),
    )
    slots = np.zeros(2 << len(starts).bit_length(), np.int32)
    count = _intern_spans(data, starts, stops, groups, _HASH_SEED, slots, spans)
    ptr = spans.ptr[: count + 1]
    return DistinctSpans(spans.codes, spans.firsts[:count], ptr, spans.data[: ptr[-1]])


def expand_spans(starts: Array, lengths: Array) -> Int64Array:
    """Return the indexes in the spans that have `starts` and `lengths`, end to end."""
    indexes: Int64Array = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
    return indexes + np.arange(len(indexes))


@inline
def _load_tail(data: UInt8Array, start: int, stop: int) -> int:
    """Return the last up to 8 bytes of `data[start:stop]` as one integer."""
    size = min(stop - start, INT64_BYTES)
    if size and stop >= INT64_BYTES:
        return int(load_int64(data, stop - INT64_BYTES) >> _BYTE_BITS * (INT64_BYTES - size))
    word = 0
    for index in range(stop - size, stop):
        word = word >> _BYTE_BITS & _LOW_BYTES_MASK | to_int64(data[index]) << _LAST_BYTE_SHIFT
    return word >> _BYTE_BITS * (INT64_BYTES - max(size, 1))


@inline
def _mix_word(state: int, word: int) -> int:
    """Mix a half at a time: a difference in the top bit alone would not depend on the seed."""
    state = (state ^ word & _HALF_MASK) * _HASH_MULTIPLIER
    state = (state ^ state >> _HASH_SHIFT ^ word >> _HALF_BITS & _HALF_MASK) * _HASH_MULTIPLIER
    return state ^ state >> _HASH_SHIFT


@inline
def _hash_span(data: UInt8Array, start: int, stop: int, state: int) -> int:
    for offset in range(start, stop - INT64_BYTES, INT64_BYTES):
        state = _mix_word(state, load_int64(data, offset))
    return (_mix_word(state, _load_tail(data, start, stop)) ^ stop - start) * _HASH_MULTIPLIER


@inline
def _are_equal(data: UInt8Array, start: int, other_start: int, size: int) -> bool:
    difference = _load_tail(data, start, start + size)
    difference ^= _load_tail(data, other_start, other_start + size)
    for offset in range(0, size - INT64_BYTES, INT64_BYTES):
        difference |= load_int64(data, start + offset) ^ load_int64(data, other_start + offset)
    return difference == 0


@lean_kernel
def _intern_spans(
    data: UInt8Array,
    starts: Int64Array,
    stops: Int64Array,
    groups: Int64Array,
    seed: int,
    slots: Int32Array,
    spans: DistinctSpans,
) -> int:
    """Fill `spans`; return their count. `slots` is a zeroed hash table of `code + 1`."""
    count = 0
    mask = len(slots) - 1
    for index in range(len(starts)):
        start = starts[index]
        size = stops[index] - start
        state = _hash_span(data, start, start + size, (seed ^ groups[index]) * _HASH_MULTIPLIER)
        slot = state >> _HASH_SHIFT & mask
        while slots[slot]:
            first = spans.firsts[slots[slot] - 1]
            is_similar = groups[first] == groups[index] and stops[first] - starts[first] == size
            if is_similar and _are_equal(data, start, starts[first], size):
                break
            slot = slot + 1 & mask
        if not slots[slot]:
            copy_bytes(spans.data, spans.ptr[count], data, start, size)
            spans.ptr[count + 1] = spans.ptr[count] + size
            spans.firsts[count] = index
            count += 1
            slots[slot] = count
        spans.codes[index] = slots[slot] - 1
    return count
