"""Fine clusters: each item's wish-list, from co-occurrence, random walks, content and affinity."""

from typing import NamedTuple

import numpy as np

from yoda_stream.kernels.array_types import Float32Array, Int32Array, UInt8Array
from yoda_stream.kernels.jit import inline, lean_kernel
from yoda_stream.kernels.simd import load_vector, prefetch, store_vector, zeros
from yoda_stream.kernels.sparse_lists import (
    DECODED,
    SparseAccumulator,
    SparseLists,
    add_weight,
    allocate_lists,
    clear_accumulator,
    encode_lanes,
    encode_weight,
    get_slot,
    rank_slots,
    trim_lists,
)
from yoda_stream.models.cooccurrence import (
    CHANNELS,
    CONTENT,
    RECENT,
    SYMMETRIC_MIX,
    THREE_HOPS,
    TWO_HOPS,
    CooccurrenceIndex,
    allocate_scratch,
    build_channel_vector,
    clear_counts,
    count_channels,
    mix_channels,
)
from yoda_stream.models.yoda.serving.feature_layout import N_AFFINITIES, Affinity
from yoda_stream.models.yoda.serving.tables import INT32_PER_CACHE_LINE, WISH_LIST_LENGTH

HEAD_ROW_COUNT = 150_000
"""Later rows are the long tail. They get few queries, so their lists take less time and space."""

_BEAM_WIDTH = 32
_TAIL_BEAM_WIDTH = 8
_TAIL_LIST_LENGTH = 64
_CHANNEL_WEIGHTS = dict.fromkeys(range(CHANNELS), 1.0) | {RECENT: 0.5, CONTENT: 0.5}
_WISH_LIST_MIX = build_channel_vector(_CHANNEL_WEIGHTS) / sum(_CHANNEL_WEIGHTS.values())
_AFFINITY_WEIGHTS = {
    Affinity.LEARNED: 2,
    Affinity.TEXT: 0.7,
    Affinity.PERSON: 1,
    Affinity.LINEAR: 3,
}
_AFFINITY_MIX = np.array([_AFFINITY_WEIGHTS[channel] for channel in Affinity], np.float32) / sum(
    _CHANNEL_WEIGHTS.values()
)
_EPSILON = 1e-9

AffinityLists = tuple[SparseLists, ...]
"""For each `Affinity`, a list for each item that gets a wish-list."""


class FineLists(NamedTuple):
    """Each item's wish-list, and the encoded weights of its entries by channel."""

    lists: SparseLists
    channels: UInt8Array  # [entry count, CHANNELS]
    affinities: UInt8Array  # [entry count, N_AFFINITIES]


def build_fine_lists(
    index: CooccurrenceIndex,
    transitions: SparseLists,
    content_lists: SparseLists,
    affinity_lists: AffinityLists,
    items: Int32Array,
) -> FineLists:
    """Return the wish-list of each of `items`.

    It merges the co-occurrences in `index`, random walks along `transitions`, and the lists at the
    item's own index in `content_lists` and `affinity_lists`.
    """
    item_count = len(index.item_ptr) - 1
    out = FineLists(
        lists=allocate_lists(len(items), WISH_LIST_LENGTH),
        channels=np.empty((len(items) * WISH_LIST_LENGTH, CHANNELS), np.uint8),
        affinities=np.empty((len(items) * WISH_LIST_LENGTH, N_AFFINITIES), np.uint8),
    )
    accumulator, counts = allocate_scratch(item_count)
    affinities = np.zeros((len(counts), N_AFFINITIES), np.float32)
    _write_fine_lists(
        index,
        transitions,
        content_lists,
        affinity_lists,
        items,
        accumulator,
        counts,
        affinities,
        out,
    )
    entry_count = out.lists.ptr[-1]
    return FineLists(
        trim_lists(out.lists), out.channels[:entry_count], out.affinities[:entry_count]
    )


@inline
def _add_affinities(
    affinity_lists: AffinityLists,
    list_index: int,
    accumulator: SparseAccumulator,
    slot_count: int,
    affinities: Float32Array,
) -> int:
    """Add the lists `list_index` to the sums and `affinities`; return the new `slot_count`."""
    for channel, lists in enumerate(affinity_lists):
        mass = np.float32(0)
        for entry in range(lists.ptr[list_index], lists.ptr[list_index + 1]):
            mass += DECODED[lists.weights[entry]]
        scale = _AFFINITY_MIX[channel] / max(mass, 1)
        for entry in range(lists.ptr[list_index], lists.ptr[list_index + 1]):
            slot, slot_count = get_slot(accumulator, slot_count, lists.items[entry])
            affinities[slot, channel] = DECODED[lists.weights[entry]]
            accumulator.sums[slot] += scale * affinities[slot, channel]
    return slot_count


@lean_kernel
def _advance_walk(
    transitions: SparseLists,
    accumulator: SparseAccumulator,
    slot_count: int,
    counts: Float32Array,
    channel: int,
    beam_width: int,
) -> int:
    """Replace the accumulator's sums by one step from the largest; return the new `slot_count`.

    Up to `beam_width` are followed. The normalized result also goes to `counts[:, channel]`.
    """
    beam_size = rank_slots(accumulator, slot_count, beam_width)
    for rank in range(beam_size):
        accumulator.kept_sums[rank] = accumulator.sums[accumulator.best[rank]]
        start = transitions.ptr[accumulator.items[accumulator.best[rank]]]
        prefetch(transitions.items, start)
        prefetch(transitions.items, start + INT32_PER_CACHE_LINE)
        prefetch(transitions.weights, start)
    accumulator.sums[:slot_count] = 0
    total_weight = _EPSILON
    for rank in range(beam_size):
        source = accumulator.items[accumulator.best[rank]]
        weight = accumulator.kept_sums[rank]
        total_weight += weight
        stop = np.uint64(transitions.ptr[source + 1])
        for entry in range(np.uint64(transitions.ptr[source]), stop):
            step_weight = weight * DECODED[transitions.weights[entry]]
            slot_count = add_weight(accumulator, slot_count, transitions.items[entry], step_weight)
    scale = np.float32(1 / total_weight)
    for slot in range(1, slot_count):
        counts[slot, channel] = accumulator.sums[slot] * scale
    return slot_count


@lean_kernel
def _write_fine_lists(
    index: CooccurrenceIndex,
    transitions: SparseLists,
    content_lists: SparseLists,
    affinity_lists: AffinityLists,
    items: Int32Array,
    accumulator: SparseAccumulator,
    counts: Float32Array,
    affinities: Float32Array,
    out: FineLists,
) -> None:
    lists = out.lists
    for list_index, item in enumerate(items):
        is_head = item < HEAD_ROW_COUNT
        width = _BEAM_WIDTH if is_head else _TAIL_BEAM_WIDTH
        slot_count = count_channels(index, item, accumulator, counts)
        mix_channels(counts, slot_count, SYMMETRIC_MIX, accumulator)
        slot_count = _advance_walk(transitions, accumulator, slot_count, counts, TWO_HOPS, width)
        slot_count = _advance_walk(transitions, accumulator, slot_count, counts, THREE_HOPS, width)
        for entry in range(content_lists.ptr[list_index], content_lists.ptr[list_index + 1]):
            slot, slot_count = get_slot(accumulator, slot_count, content_lists.items[entry])
            counts[slot, CONTENT] = DECODED[content_lists.weights[entry]]
        mix_channels(counts, slot_count, _WISH_LIST_MIX, accumulator)
        slot_count = _add_affinities(
            affinity_lists, list_index, accumulator, slot_count, affinities
        )
        accumulator.sums[accumulator.slots[item]] = 0
        start = lists.ptr[list_index]
        limit = WISH_LIST_LENGTH if is_head else _TAIL_LIST_LENGTH
        length = rank_slots(accumulator, slot_count, limit)
        for rank in range(length):
            slot = accumulator.best[rank]
            lists.items[start + rank] = accumulator.items[slot]
            lists.weights[start + rank] = encode_weight(accumulator.sums[slot])
            encoded = encode_lanes(load_vector(counts, slot * CHANNELS, CHANNELS))
            store_vector(out.channels, (start + rank) * CHANNELS, encoded)
            codes = encode_lanes(load_vector(affinities, slot * N_AFFINITIES, N_AFFINITIES))
            store_vector(out.affinities, (start + rank) * N_AFFINITIES, codes)
        for used_slot in range(slot_count):
            store_vector(affinities, used_slot * N_AFFINITIES, zeros(N_AFFINITIES))
        lists.ptr[list_index + 1] = start + length
        clear_accumulator(accumulator, slot_count)
        clear_counts(counts, slot_count)
