"""Kernels for the zigzag varints and length-prefixed fields of Kafka records."""

import numpy as np

from yoda_stream.kernels.array_types import UInt8Array
from yoda_stream.kernels.intrinsics import to_int64
from yoda_stream.kernels.jit import inline

MALFORMED = -2
"""Returned for input that overruns its bounds. It is never a valid size, as null is -1."""

_PAYLOAD_BITS = 7
_PAYLOAD_MASK = 0x7F
_CONTINUATION_BIT = 0x80
_MAX_BITS = 64


@inline
def read_varint(data: UInt8Array, position: int, stop: int) -> tuple[int, int]:
    """Return the varint in `data` at `position` and its end, reading no further than `stop`."""
    bits = 0
    shift = 0
    while position < stop and shift < _MAX_BITS:
        byte = to_int64(data[np.uint64(position)])
        bits |= (byte & _PAYLOAD_MASK) << shift
        position += 1
        shift += _PAYLOAD_BITS
        if byte < _CONTINUATION_BIT:
            return (bits >> 1) ^ -(bits & 1), position
    return MALFORMED, stop


@inline
def read_field(data: UInt8Array, position: int, stop: int) -> tuple[int, int, int]:
    """Return the start, size and end of the field in `data` at `position`, bounded by `stop`."""
    size, start = read_varint(data, position, stop)
    if not -1 <= size <= stop - start:
        return stop, MALFORMED, stop
    return start, size, start + max(size, 0)


@inline
def write_varint(output: UInt8Array, position: int, number: int) -> int:
    """Write the non-negative `number` to `output` at `position`, and return its end."""
    bits = number << 1
    while bits >= _CONTINUATION_BIT:
        output[position] = bits & _PAYLOAD_MASK | _CONTINUATION_BIT
        position += 1
        bits >>= _PAYLOAD_BITS
    output[position] = bits
    return position + 1


@inline
def measure_varint(number: int) -> int:
    """Return the encoded size of the non-negative `number`, in bytes."""
    size = 1
    bits = number << 1
    while bits >= _CONTINUATION_BIT:
        size += 1
        bits >>= _PAYLOAD_BITS
    return size
