"""Maps keys to partitions as the Java client's default partitioner does."""

import numpy as np

from yoda_stream.kernels.array_types import Int64Array, UInt8Array
from yoda_stream.kernels.direct_call import create_direct_call
from yoda_stream.kernels.jit import lean_kernel
from yoda_stream.kernels.murmur2 import compute_partition

SPAN_START, SPAN_SIZE = range(2)
"""The rows of a span table, int64[2, n], which locates n byte strings in a buffer."""


def partition_session_ids(session_ids: list[str], n_partitions: int) -> Int64Array:
    """Return the partition (int64[n]) of each of `session_ids`, among `n_partitions`."""
    return partition_keys(list(map(str.encode, session_ids)), n_partitions)


class KeyPartitioner:
    """Maps one key at a time to a partition, with reused buffers."""

    def __init__(self) -> None:
        self._spans = np.zeros((2, 1), np.int64)
        self._partitions = np.zeros(1, np.int64)
        self._update_partitions = create_direct_call(update_partitions)

    def get_partition(self, key: bytes, n_partitions: int) -> int:
        """Return the partition of `key`, among `n_partitions`."""
        self._spans[SPAN_SIZE, 0] = len(key)
        text = np.frombuffer(key, np.uint8)
        self._update_partitions(text, self._spans, n_partitions, self._partitions)
        return int(self._partitions.item())


def partition_keys(keys: list[bytes], n_partitions: int) -> Int64Array:
    """Return the partition (int64[n]) of each of `keys`, among `n_partitions`."""
    spans = np.empty((2, len(keys)), np.int64)
    spans[SPAN_SIZE] = list(map(len, keys))
    spans[SPAN_START] = spans[SPAN_SIZE].cumsum() - spans[SPAN_SIZE]
    return partition_key_spans(np.frombuffer(b"".join(keys), np.uint8), spans, n_partitions)


def partition_key_spans(text: UInt8Array, spans: Int64Array, n_partitions: int) -> Int64Array:
    """Return the partition (int64[n]) of each key, among `n_partitions`.

    `spans` (int64[2, n]) locates the keys in `text` (uint8).
    """
    partitions = np.empty(spans.shape[1], np.int64)
    update_partitions(text, spans, n_partitions, partitions)
    return partitions


@lean_kernel
def update_partitions(
    text: UInt8Array, spans: Int64Array, n_partitions: int, partitions: Int64Array
) -> bool:
    """Store `partition_key_spans(text, spans, n_partitions)` in `partitions` (int64[n]).

    Returns whether any element changed.
    """
    has_changed = False
    for key in range(len(partitions)):
        start = spans[SPAN_START, key]
        stop = start + spans[SPAN_SIZE, key]
        partition = compute_partition(text, start, stop, n_partitions)
        has_changed |= partition != partitions[key]
        partitions[key] = partition
    return has_changed
