"""The sets of attribute values that the rules `same` and `cap` compare.

A set is one int64 handle: 0 if it is empty, the positive hash of its only value, or else the
negated offset of its record in a pool. A record is the hash of the whole set, the value count, and
the sorted hashes of the values.
"""

import numpy as np
from xxhash import xxh3_64_intdigest

from yoda_stream.domain.attributes import normalize_value
from yoda_stream.domain.types import AttributeValue
from yoda_stream.kernels.array_types import Int64Array
from yoda_stream.kernels.binary_search import find_lower_bound
from yoda_stream.kernels.growable_array import GrowableArray
from yoda_stream.kernels.jit import inline

_COUNT_FIELD = 1
_HEADER_LENGTH = 2


class ValueSetPool:
    """Owns the records of the sets that have several values."""

    def __init__(self) -> None:
        self.records = GrowableArray(np.zeros(1, np.int64))
        self.length = 1

    def store_values(self, value: AttributeValue | None, old_handle: int) -> int:
        """Return the handle of `value`, overwriting the record of `old_handle` if it fits there."""
        if not isinstance(value, list):
            return 0 if value is None else _hash_text(normalize_value(value))
        texts = sorted(set(map(normalize_value, value)))
        if len(texts) <= 1:
            return _hash_text(texts[0]) if texts else 0
        record = [_hash_text("\n".join(texts)), len(texts), *sorted(map(_hash_text, texts))]
        offset = -old_handle
        if offset <= 0 or self.records.array[offset + _COUNT_FIELD] < len(texts):
            offset = self.length
            self.length += len(record)
            self.records.reserve_rows(self.length)
        self.records.array[offset : offset + len(record)] = record
        return -offset


def _hash_text(text: str) -> int:
    """Return a positive 63-bit hash of `text`."""
    return xxh3_64_intdigest(text.encode()) >> 1 | 1


@inline
def get_set_hash(pool: Int64Array, handle: int) -> int:
    """Return the hash of the whole set `handle` of `pool`, or 0 if it is empty."""
    return handle if handle >= 0 else int(pool[-handle])


@inline
def count_values(pool: Int64Array, handle: int) -> int:
    """Return the number of values in the set `handle` of `pool`."""
    return min(handle, 1) if handle >= 0 else int(pool[_COUNT_FIELD - handle])


@inline
def get_value_hash(pool: Int64Array, handle: int, index: int) -> int:
    """Return the hash at `index` in the set `handle` of `pool`."""
    return handle if handle >= 0 else int(pool[_HEADER_LENGTH - handle + index])


@inline
def contains_value(pool: Int64Array, handle: int, value_hash: int) -> bool:
    """Return whether the set `handle` of `pool` contains `value_hash`."""
    if handle >= 0:
        return handle == value_hash
    start = _HEADER_LENGTH - handle
    hashes = pool[start : start + pool[_COUNT_FIELD - handle]]
    index = find_lower_bound(hashes, value_hash)
    return bool(index < len(hashes) and hashes[index] == value_hash)


@inline
def shares_value(pool: Int64Array, handle: int, other_handle: int) -> bool:
    """Return whether the sets `handle` and `other_handle` of `pool` intersect."""
    for index in range(count_values(pool, handle)):
        if contains_value(pool, other_handle, get_value_hash(pool, handle, index)):
            return True
    return False
