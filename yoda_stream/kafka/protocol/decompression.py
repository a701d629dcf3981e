"""Decompression of record batches, with a limit on the output size."""

import functools
import logging
import struct
import zlib
from collections.abc import Callable
from compression import zstd
from typing import Any

import cramjam
import numpy as np

from yoda_stream.errors import BrokerError

MAX_BATCH_BYTES = 32 << 20
MAX_BATCH_RECORDS = 500_000
FETCH_BUDGET_BYTES = 8 << 20
"""After decompressing this much of one fetch, a consumer drops the rest and fetches it again."""
_REJECTION_REASON = (
    f"the record batch does not decompress to at most {MAX_BATCH_BYTES >> 20} MiB and"
    f" {MAX_BATCH_RECORDS:,} records; lower the producer's batch.size"
)

_LZ4_MAX_RATIO = 255
_XERIAL_MAGIC = b"\x82SNAPPY\x00"
_XERIAL_HEADER_BYTES = 16
_XERIAL_BLOCK_SIZE = struct.Struct(">I")
_GZIP_WBITS = 16 + zlib.MAX_WBITS

log = logging.getLogger(__name__)

RejectionHandler = Callable[[str, int, int, str, bytes | None], None]
"""Takes the topic, partition, offset, reason and payload of rejected input."""


class BatchRejectedError(BrokerError):
    """A compressed batch exceeds a limit, or is not valid in its codec."""


def decompress_batch(codec_id: int, data: memoryview, record_count: int) -> bytes:
    """Decompress `data`, a batch's records in Kafka's codec `codec_id` (1 to 4).

    Raises `BatchRejectedError` past `MAX_BATCH_BYTES`, or if `record_count` is over its limit.
    """
    if record_count > MAX_BATCH_RECORDS:
        raise BatchRejectedError(_REJECTION_REASON)
    try:
        return _DECOMPRESSORS[codec_id](data)
    except (cramjam.DecompressionError, struct.error, zlib.error, zstd.ZstdError) as error:
        raise BatchRejectedError(_REJECTION_REASON) from error


def report_rejected_batch(
    topic: str, partition: int, offset: int, on_rejection: RejectionHandler | None
) -> None:
    """Log the skipped batch at `offset` in `partition` of `topic`, and call `on_rejection`."""
    details = {"topic": topic, "partition": partition, "offset": offset}
    log.error("record batch skipped", extra=details | {"reason": _REJECTION_REASON})
    if on_rejection:
        on_rejection(topic, partition, offset, _REJECTION_REASON, None)


def _decompress_frames(create_decompressor: Callable[[], Any], data: memoryview) -> bytes:
    frames = []
    remaining_bytes = MAX_BATCH_BYTES
    while data:
        decompressor = create_decompressor()
        frames.append(decompressor.decompress(data, remaining_bytes + 1))
        remaining_bytes -= len(frames[-1])
        if remaining_bytes < 0 or not decompressor.eof:
            raise BatchRejectedError(_REJECTION_REASON)
        data = decompressor.unused_data
    return b"".join(frames)


def _decompress_lz4(data: memoryview) -> bytes:
    output = np.empty(min(len(data) * _LZ4_MAX_RATIO, MAX_BATCH_BYTES), np.uint8).data
    return bytes(output[: cramjam.lz4.decompress_into(data, output)])


def _decompress_snappy(data: memoryview) -> bytes:
    """Java frames its blocks in the Xerial format; librdkafka writes one raw block."""
    is_framed = data[: len(_XERIAL_MAGIC)] == _XERIAL_MAGIC
    blocks = _split_xerial_blocks(data) if is_framed else [data]
    if sum(map(cramjam.snappy.decompress_raw_len, blocks)) > MAX_BATCH_BYTES:
        raise BatchRejectedError(_REJECTION_REASON)
    return b"".join(map(cramjam.snappy.decompress_raw, blocks))


def _split_xerial_blocks(data: memoryview) -> list[memoryview]:
    blocks = []
    stop = _XERIAL_HEADER_BYTES
    while stop < len(data):
        start = stop + _XERIAL_BLOCK_SIZE.size
        stop = start + _XERIAL_BLOCK_SIZE.unpack_from(data, stop)[0]
        blocks.append(data[start:stop])
    return blocks


_DECOMPRESSORS: dict[int, Callable[[memoryview], bytes]] = {
    1: functools.partial(_decompress_frames, lambda: zlib.decompressobj(_GZIP_WBITS)),
    2: _decompress_snappy,
    3: _decompress_lz4,
    4: functools.partial(_decompress_frames, zstd.ZstdDecompressor),
}
