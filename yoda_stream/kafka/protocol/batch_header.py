"""The header of a Kafka record batch (format 2). Importing this does not load numba."""

import struct

from yoda_stream.kafka.protocol.decompression import (
    MAX_BATCH_BYTES,
    BatchRejectedError,
    decompress_batch,
)

HEADER = struct.Struct(">qiibIhiqqqhii")
LENGTH_END = 12
FORMAT = 2
CODEC_BITS = 0x07
BATCH_BYTES = 512 << 10
"""The size limit of the batches that we produce: half of a broker's default message limit."""
SEQUENCE_MODULUS = 2**31
"""A producer's sequence numbers wrap around at this value."""

_PREFIX = struct.Struct(">8xi4xb")
"""The length and the format, which older formats store at the same offsets."""
_ATTRIBUTES_AND_COUNT = struct.Struct(">21xh34xi")


def measure_batch(data: memoryview) -> tuple[int, int]:
    """Return the stored size and the decompressed size of the first batch in `data`.

    The latter is 0 for an uncompressed batch, and over `MAX_BATCH_BYTES` for a rejected one.
    """
    length, batch_format = _PREFIX.unpack_from(data)
    stop = LENGTH_END + length
    if batch_format != FORMAT:
        return stop, 0
    attributes, record_count = _ATTRIBUTES_AND_COUNT.unpack_from(data)
    if not (attributes & CODEC_BITS and record_count):
        return stop, 0
    try:
        body = decompress_batch(attributes & CODEC_BITS, data[HEADER.size : stop], record_count)
    except BatchRejectedError:
        return stop, MAX_BATCH_BYTES + 1
    return stop, len(body)
