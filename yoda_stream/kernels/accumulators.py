"""Summing scores by id and selecting the top ids. Ties go to the lower id."""

from typing import NamedTuple, Self

import numpy as np

from yoda_stream.kernels.array_types import Float32Array, Int64Array, UInt32Array
from yoda_stream.kernels.jit import inline, lean_kernel

_MAX_ID = 2**31 - 1


class DenseAccumulator(NamedTuple):
    """Scratch space for one query at a time. `scores` is all 0 between queries."""

    scores: Float32Array  # [n_ids]
    touched: UInt32Array  # [n_ids + 1]: the ids whose score is not 0, and a spare slot
    keys: Int64Array  # [n_ids]: a heap of keys from `pack_key`

    @classmethod
    def allocate(cls, n_ids: int) -> Self:
        """Return a cleared accumulator for ids below `n_ids`."""
        return cls(
            np.zeros(n_ids, np.float32), np.zeros(n_ids + 1, np.uint32), np.zeros(n_ids, np.int64)
        )


@inline
def mark_touched(accumulator: DenseAccumulator, n_touched: int, id_: int) -> int:
    """Record `id_` in `accumulator` before its score increases; return the new `n_touched`."""
    # Branch-free, as the condition is unpredictable: a repeated id is overwritten.
    accumulator.touched[n_touched] = id_
    return n_touched + int(accumulator.scores[id_] == 0)


@inline
def pack_key(score: float, id_: int) -> int:
    """Return an int64 that holds `id_` and sorts like `score`: positive floats sort as bits."""
    return int(np.int64(np.float32(score).view(np.int32)) << 32 | _MAX_ID - np.int64(id_))


@inline
def unpack_id(key: int) -> int:
    """Return the id in `key`, a result of `pack_key`."""
    return _MAX_ID - (key & _MAX_ID)


@inline
def unpack_score(key: int) -> float:
    """Return the score in `key`, a result of `pack_key`."""
    return float(np.int32(key >> 32).view(np.float32))


@inline
def _sift_down(heap: Int64Array, size: int, index: int, key: int) -> None:
    while 2 * index + 1 < size:
        child = 2 * index + 1
        child += child + 1 < size and heap[child + 1] < heap[child]  # Avoids a branch.
        if heap[child] >= key:
            break
        heap[index] = heap[child]
        index = child
    heap[index] = key


@lean_kernel
def sort_top_keys(keys: Int64Array, n_keys: int, limit: int) -> int:
    """Move the `limit` largest of the first `n_keys` `keys` to the front, in descending order.

    Returns their count.
    """
    size = min(limit, n_keys)
    for index in range(size // 2 - 1, -1, -1):
        _sift_down(keys, size, index, keys[index])
    for index in range(size, n_keys):
        if keys[index] > keys[0]:
            _sift_down(keys, size, 0, keys[index])
    for last in range(size - 1, 0, -1):
        minimum = keys[0]
        _sift_down(keys, last, 0, keys[last])
        keys[last] = minimum
    return size
