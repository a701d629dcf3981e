"""Weighted item lists in compressed sparse row form, and the accumulator that builds them."""

from typing import NamedTuple, Self

import numpy as np

from yoda_stream.kernels.array_types import Array, Float32Array, Int32Array, Int64Array, UInt8Array
from yoda_stream.kernels.jit import inline, kernel, lean_kernel
from yoda_stream.kernels.simd import Vector, minimum, sqrt
from yoda_stream.kernels.top_k import PADDING, argsort_descending, select_top_k

_MAX_CODE = 255
DECODED = ((np.arange(_MAX_CODE + 1) / _MAX_CODE) ** 4).astype(np.float32)
"""The weight of each one-byte code. A code is a fourth root, which keeps small weights apart."""
MAX_LIST_LENGTH = 256


class SparseLists(NamedTuple):
    """List k is `items[ptr[k]:ptr[k + 1]]`, by descending weight; `weights` are one-byte codes."""

    ptr: Int64Array
    items: Int32Array
    weights: UInt8Array

    @classmethod
    def empty(cls, list_count: int) -> Self:
        """Return `list_count` empty lists."""
        return cls(np.zeros(list_count + 1, np.int64), np.empty(0, np.int32), np.empty(0, np.uint8))


class SparseAccumulator(NamedTuple):
    """Scratch for summing weights over the few items, out of very many, that one list touches.

    Callers keep `slot_count`, which starts at 1 because slot 0 means no slot.
    """

    slots: Int32Array  # for each item: its slot, or 0
    items: Int32Array  # for each slot
    sums: Float32Array  # for each slot
    kept: Int32Array  # the slots that `rank_slots` selected, ascending
    best: Int32Array  # the same slots, by descending sum
    kept_sums: Float32Array
    ranks: Float32Array

    @classmethod
    def allocate(cls, item_count: int, max_slots: int) -> Self:
        """Return an empty accumulator for up to `max_slots` of `item_count` items."""
        max_slots += PADDING + 2
        return cls(
            np.zeros(item_count, np.int32),
            np.zeros(max_slots, np.int32),
            np.zeros(max_slots, np.float32),
            *np.zeros((2, MAX_LIST_LENGTH + PADDING), np.int32),
            *np.zeros((2, MAX_LIST_LENGTH + PADDING), np.float32),
        )


def encode_weights(weights: Array) -> UInt8Array:
    """Return the codes of `weights`, from 0 to 1. Even the smallest gets a code above 0."""
    return np.array(np.maximum(_MAX_CODE * np.sqrt(np.sqrt(weights)) + 0.5, 1), np.uint8)


@inline
def encode_weight(weight: float) -> np.uint8:
    """Return the code of `weight`, capped at 1."""
    return np.uint8(_MAX_CODE * np.sqrt(np.sqrt(min(weight, 1.0))) + 0.5)


@inline
def encode_lanes(weights: Vector) -> Vector:
    """Return the codes of `weights`, capped at 1, for `store_vector` to truncate."""
    return sqrt(sqrt(minimum(weights, 1))) * _MAX_CODE + 0.5


@inline
def decode_roots(roots: Vector) -> Vector:
    """Return the weights whose codes, divided by the largest code, are `roots`."""
    squares = roots * roots
    return squares * squares


@inline
def get_slot(accumulator: SparseAccumulator, slot_count: int, item: int) -> tuple[np.uint32, int]:
    """Return the slot of `item` in `accumulator`, which may be new, and the new `slot_count`."""
    index = np.uint32(item)  # Unsigned, so that numba adds no test for an index from the end.
    is_new = accumulator.slots[index] == 0  # Used as a number, as a branch would be unpredictable.
    slot = np.uint32(accumulator.slots[index] + slot_count * is_new)
    accumulator.slots[index] = slot
    accumulator.items[slot] = item
    return slot, slot_count + is_new


@inline
def add_weight(accumulator: SparseAccumulator, slot_count: int, item: int, weight: float) -> int:
    """Add `weight` to the sum of `item` in `accumulator`; return the new `slot_count`."""
    slot, slot_count = get_slot(accumulator, slot_count, item)
    accumulator.sums[slot] += np.float32(weight)
    return slot_count


@lean_kernel
def rank_slots(accumulator: SparseAccumulator, slot_count: int, limit: int) -> int:
    """Rank the `slot_count` slots of `accumulator`; return how many were put in its `best`.

    Those are the slots of up to `limit` positive sums, largest first.
    """
    count = select_top_k(accumulator.sums, slot_count, limit, accumulator.kept)
    for index in range(count):
        accumulator.kept_sums[index] = accumulator.sums[accumulator.kept[index]]
    argsort_descending(accumulator.kept_sums, count, accumulator.ranks, accumulator.best)
    for rank in range(count):
        accumulator.best[rank] = accumulator.kept[accumulator.best[rank]]
    return count


@inline
def clear_accumulator(accumulator: SparseAccumulator, slot_count: int) -> None:
    """Free the first `slot_count` slots of `accumulator`."""
    for slot in range(1, slot_count):
        accumulator.slots[np.uint32(accumulator.items[slot])] = 0
    for slot in range(slot_count):
        accumulator.sums[slot] = 0


@lean_kernel
def write_list(
    accumulator: SparseAccumulator,
    slot_count: int,
    limit: int,
    scale: float,
    lists: SparseLists,
    list_index: int,
) -> None:
    """Write the `limit` largest sums, times `scale`, to `lists` as list `list_index`.

    Earlier lists must be written already. The `slot_count` slots of `accumulator` are cleared.
    """
    start = lists.ptr[list_index]
    count = rank_slots(accumulator, slot_count, limit)
    for rank in range(count):
        slot = accumulator.best[rank]
        lists.items[start + rank] = accumulator.items[slot]
        lists.weights[start + rank] = encode_weight(scale * accumulator.sums[slot])
    lists.ptr[list_index + 1] = start + count
    clear_accumulator(accumulator, slot_count)


def build_single_list(items: Array, strengths: Array, limit: int) -> SparseLists:
    """Return one list of the first `limit` `items`, weighted by their fraction of `strengths`."""
    first_items = items[:limit].astype(np.int32)
    fractions = strengths[: len(first_items)] / strengths.sum(dtype=np.float64)
    return SparseLists(np.array([0, len(first_items)]), first_items, encode_weights(fractions))


def allocate_lists(list_count: int, limit: int) -> SparseLists:
    """Return room for `write_list` to write `list_count` lists of up to `limit` items."""
    size = list_count * limit
    return SparseLists(
        np.zeros(list_count + 1, np.int64), np.empty(size, np.int32), np.empty(size, np.uint8)
    )


def trim_lists(lists: SparseLists) -> SparseLists:
    """Return a view of `lists` without the unused room after the last list."""
    return SparseLists(lists.ptr, lists.items[: lists.ptr[-1]], lists.weights[: lists.ptr[-1]])


@kernel
def group_by(keys: Array, key_count: int) -> tuple[Int64Array, Int32Array]:
    """Counting-sort the integer `keys`, each below `key_count`, and return `(ptr, members)`.

    `members[ptr[k]:ptr[k + 1]]` are the indexes at which `keys` holds k, ascending.
    """
    ptr = np.zeros(key_count + 2, np.int64)
    for key in keys:
        ptr[key + 2] += 1
    for key in range(key_count):
        ptr[key + 2] += ptr[key + 1]
    members = np.empty(len(keys), np.int32)
    for index, key in enumerate(keys):
        members[ptr[key + 1]] = index
        ptr[key + 1] += 1
    return ptr[:-1], members
