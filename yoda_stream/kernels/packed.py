"""Byte strings end to end in one array, and the little-endian integers within them."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from yoda_stream.kernels.array_types import Int64Array, UInt8Array
from yoda_stream.kernels.intrinsics import to_int64
from yoda_stream.kernels.jit import inline

_BYTE_BITS = 8
_BYTE_MASK = 0xFF


class PackedBytes(NamedTuple):
    """String i is `data[offsets[i]:offsets[i + 1]]`."""

    data: UInt8Array
    offsets: Int64Array

    @classmethod
    def from_values(cls, values: Sequence[bytes]) -> Self:
        """Return a writable copy of `values`."""
        offsets = np.array([0, *itertools.accumulate(map(len, values))], np.int64)
        return cls(np.frombuffer(bytearray().join(values), np.uint8), offsets)

    @classmethod
    def allocate(cls, count: int, max_bytes: int) -> Self:
        """Return room for `count` strings of up to `max_bytes` each."""
        return cls(np.empty(count * max_bytes, np.uint8), np.zeros(count + 1, np.int64))

    def list_values(self, count: int) -> list[bytes]:
        """Return copies of the first `count` strings."""
        offsets = self.offsets[: count + 1].tolist()
        data = self.data[: offsets[-1]].tobytes()
        return [data[start:stop] for start, stop in itertools.pairwise(offsets)]


@inline
def read_integer(data: UInt8Array, offset: int, byte_count: int) -> int:
    """Return the `byte_count` bytes of `data` at `offset`: signed if 8, and else unsigned."""
    value = 0
    for index in range(byte_count):
        value |= to_int64(data[offset + index]) << _BYTE_BITS * index
    return value


@inline
def write_integer(data: UInt8Array, offset: int, byte_count: int, value: int) -> None:
    """Store `value` in the `byte_count` bytes of `data` at `offset`."""
    for index in range(byte_count):
        data[offset + index] = value >> _BYTE_BITS * index & _BYTE_MASK
