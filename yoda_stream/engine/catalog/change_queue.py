"""Queues of the item codes that have changed since a subscriber last read them."""

import numpy as np

from yoda_stream.kernels.array_types import Array, Int64Array

type ChangeQueue = list[Int64Array]


def merge_codes(*arrays: Array) -> Int64Array:
    """Return the distinct codes in `arrays`, ascending. Sorting is faster than `np.unique`."""
    codes = np.concatenate([np.empty(0, np.int64), *arrays])
    codes.sort()
    return np.append(codes[:1], codes[1:][codes[1:] != codes[:-1]])


def drain_codes(queue: ChangeQueue) -> Int64Array:
    """Empty `queue`, and return its distinct codes in ascending order."""
    codes = merge_codes(*queue)
    queue.clear()
    return codes
