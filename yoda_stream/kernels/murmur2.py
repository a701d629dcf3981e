"""MurmurHash2, as the default partitioner of Kafka's Java client uses it."""

from yoda_stream.kernels.array_types import UInt8Array
from yoda_stream.kernels.jit import inline

_SEED = 0x9747B28C
_MULTIPLIER = 0x5BD1E995
_WORD_MASK = 0xFFFFFFFF
_POSITIVE_MASK = 0x7FFFFFFF
_WORD_BYTES = 4


@inline
def compute_partition(text: UInt8Array, start: int, stop: int, partition_count: int) -> int:
    """Return the partition, among `partition_count`, of the key `text[start:stop]`.

    The shift widths are MurmurHash2's.
    """
    state = _SEED ^ (stop - start)
    while start < stop:
        size = min(stop - start, _WORD_BYTES)
        word = 0
        for byte in range(size):
            word |= text[start + byte] << 8 * byte
        if size == _WORD_BYTES:
            word = word * _MULTIPLIER & _WORD_MASK
            word = (word ^ word >> 24) * _MULTIPLIER & _WORD_MASK
            state = state * _MULTIPLIER & _WORD_MASK ^ word
        else:
            state = (state ^ word) * _MULTIPLIER & _WORD_MASK
        start += size
    state = (state ^ state >> 13) * _MULTIPLIER & _WORD_MASK
    return ((state ^ state >> 15) & _POSITIVE_MASK) % partition_count
