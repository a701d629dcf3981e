"""Co-occurrence counting: for each item, the other items of the sessions that contain it."""

from typing import NamedTuple

import numpy as np

from yoda_stream.common.spill import IN_MEMORY, SpillDirectory, release_pages
from yoda_stream.domain.feature_matrix import VIEW, is_same_basket
from yoda_stream.kernels.array_types import (
    Array,
    Float32Array,
    Float64Array,
    Int32Array,
    Int64Array,
    RecordArray,
)
from yoda_stream.kernels.jit import inline, lean_kernel
from yoda_stream.kernels.simd import load_vector, prefetch, store_vector, sum_lanes, zeros
from yoda_stream.kernels.spans import expand_spans
from yoda_stream.kernels.sparse_lists import (
    DECODED,
    SparseAccumulator,
    SparseLists,
    allocate_lists,
    encode_weights,
    get_slot,
    group_by,
    trim_lists,
    write_list,
)
from yoda_stream.models.session_blocks import SessionBlock, iterate_blocks, take_sessions

# Channels: the weights that relate an item to another. The first five are counted directly.
NEXT = 0  # The other is the next click.
LATER = 1  # It is a later click, weighted by inverse distance.
TOGETHER = 2  # It is anywhere in the session.
EARLIER = 3  # It is an earlier click, weighted by inverse distance.
RECENT = 4  # A mix of LATER and TOGETHER that favors recent sessions.
TWO_HOPS = 5  # A random walk reaches it in two steps.
THREE_HOPS = 6
CONTENT = 7  # It matches the favorite PVs of the item's fine cluster.
CHANNELS = 8


def build_channel_vector(values: dict[int, float]) -> Float32Array:
    """Return [CHANNELS] with `values` by channel, and 0 elsewhere."""
    return np.array([values.get(channel, 0) for channel in range(CHANNELS)], np.float32)


SYMMETRIC_MIX = build_channel_vector({LATER: 0.25, TOGETHER: 0.5, EARLIER: 0.25})
FORWARD_MIX = build_channel_vector({NEXT: 0.4, LATER: 0.3, TOGETHER: 0.3})
CHANNEL_PRIORS = build_channel_vector({NEXT: 1, LATER: 1, TOGETHER: 0.5, EARLIER: 1, RECENT: 0.5})
"""Added to each channel's total, so that a single session does not yield a probability of 1."""

VISIT = np.dtype([("item", "<i4"), ("session", "<i4"), ("position", "<i4"), ("weight", "<f4")])

_MAX_GAP = 8  # Clicks further apart count only as being in the same session.
_MAX_REPEAT_WEIGHT = 2.0  # Of all of one session's visits to an item, in single visits.
_CONVERSION_WEIGHT = 2.0  # Of a cart or purchase event, relative to a view.
_SESSION_LENGTH_EXPONENT = -0.7  # A long session has many pairs, so each counts for less.
_RECENT_TOGETHER_WEIGHT = 0.5
_RECENT_LATER_WEIGHT = 2
_TRANSITION_LIST_LENGTH = 48
_POPULARITY_EXPONENT = -0.4
_VISIT_PREFETCH_DISTANCE = 16
_SESSION_PREFETCH_DISTANCE = 8
_PREFETCHED_LINES = 2  # On each side of a visit, for the rest of its session.
_VISITS_PER_CACHE_LINE = 4
_MIN_CHANNEL_TOTAL = 1e-9
_EPSILON = 1e-12


class CooccurrenceIndex(NamedTuple):
    """Sessions with an inverted index from each item to its visits."""

    event_ptr: Int64Array  # [session count + 1]: offsets into `visits`
    visits: RecordArray  # VISIT for each event; repeated visits have diminishing weights
    session_weights: Float32Array  # [session count, CHANNELS]
    gap_weights: Float32Array  # [2 * _MAX_GAP + 3, CHANNELS], by signed distance in clicks
    item_ptr: Int64Array  # [item count + 1]: offsets into `item_visits`
    item_visits: Int32Array  # indexes into `visits`


def build_cooccurrence_index(
    event_ptr: Int64Array,
    events: RecordArray,
    item_count: int,
    long_term_weights: Float64Array,
    short_term_weights: Float64Array,
    sequence: bool,
    spill: SpillDirectory = IN_MEMORY,
) -> CooccurrenceIndex:
    """Index the sessions `events[event_ptr[s]:event_ptr[s + 1]]` over `item_count` items.

    `short_term_weights` weights each session in the RECENT channel, and `long_term_weights` in
    the others. Unless `sequence`, the order of clicks is ignored. The index is kept in `spill`.
    """
    visits, session_weights, items = spill.concatenate_arrays(
        _index_block(block, item_count, long_term_weights, short_term_weights)
        for block in iterate_blocks(event_ptr, events)
    )
    gaps = np.arange(-_MAX_GAP - 1, _MAX_GAP + 2)
    proximity = np.where(sequence & (abs(gaps) <= _MAX_GAP), 1 / np.maximum(abs(gaps), 1), 0)
    gap_weights = np.zeros((len(gaps), CHANNELS), np.float32)
    gap_weights[:, NEXT] = np.where(gaps == 1, proximity, 0)
    gap_weights[:, LATER] = np.where(gaps > 0, proximity, 0)
    gap_weights[:, EARLIER] = np.where(gaps < 0, proximity, 0)
    gap_weights[:, TOGETHER] = 1
    gap_weights[:, RECENT] = _RECENT_TOGETHER_WEIGHT + gap_weights[:, LATER] * _RECENT_LATER_WEIGHT
    item_ptr, item_visits = spill.store_arrays(group_by(items, item_count))
    return CooccurrenceIndex(event_ptr, visits, session_weights, gap_weights, item_ptr, item_visits)


def _index_block(
    block: SessionBlock,
    item_count: int,
    long_term_weights: Float64Array,
    short_term_weights: Float64Array,
) -> tuple[Array, ...]:
    """Return the visits of `block`, the weights of its sessions, and the item of each visit."""
    visits = np.empty(len(block.events), VISIT)
    _write_visits(block.event_ptr, block.events, np.zeros(item_count, np.int32), visits)
    visits["session"] += block.sessions.start
    damping = np.diff(block.event_ptr) ** _SESSION_LENGTH_EXPONENT
    weights = np.zeros((len(damping), CHANNELS), np.float32)
    weights[:, [NEXT, LATER, EARLIER]] = long_term_weights[block.sessions, None]
    weights[:, TOGETHER] = long_term_weights[block.sessions] * damping
    weights[:, RECENT] = short_term_weights[block.sessions] * damping
    return visits, weights, visits["item"]


def extract_index(index: CooccurrenceIndex, items: Int32Array) -> CooccurrenceIndex:
    """Copy the part of `index` that the ascending `items` need: the sessions that contain them."""
    visit_counts = np.zeros(len(index.item_ptr), np.int64)
    visit_counts[items + 1] = np.diff(index.item_ptr)[items]
    item_visits = index.item_visits[expand_spans(index.item_ptr[items], visit_counts[items + 1])]
    visit_sessions = np.searchsorted(index.event_ptr, item_visits, side="right") - 1
    sessions, new_sessions = np.unique(visit_sessions, return_inverse=True)
    if len(sessions) == len(index.session_weights):
        return index
    event_ptr, visits = take_sessions(index.event_ptr, index.visits, sessions)
    visits["session"] = np.repeat(np.arange(len(sessions)), np.diff(event_ptr))
    offsets = event_ptr[new_sessions] - index.event_ptr[visit_sessions]
    session_weights = index.session_weights[sessions]
    release_pages(index.event_ptr, index.session_weights, index.item_visits)
    return index._replace(
        event_ptr=event_ptr,
        visits=visits,
        session_weights=session_weights,
        item_ptr=np.cumsum(visit_counts),
        item_visits=(item_visits + offsets).astype(np.int32),
    )


def build_direct_lists(
    index: CooccurrenceIndex, mix: Float32Array, limit: int, items: Int32Array | None = None
) -> SparseLists:
    """Return the top `limit` co-occurring items of each item in `index`, by the channel `mix`.

    If `items` is given, only those get a list.
    """
    item_count = len(index.item_ptr) - 1
    if items is None:
        items = np.arange(item_count, dtype=np.int32)
    lists = allocate_lists(len(items), limit)
    _write_direct_lists(index, items, mix, limit, *allocate_scratch(item_count), lists)
    return trim_lists(lists)


def build_transition_lists(
    index: CooccurrenceIndex, items: Int32Array, visit_counts: Int64Array
) -> SparseLists:
    """Return the random-walk transition probabilities of each of `items` in `index`.

    Items with high `visit_counts` are discounted, since every walk would otherwise end on them.
    """
    lists = build_direct_lists(index, SYMMETRIC_MIX, _TRANSITION_LIST_LENGTH, items)
    sources = np.repeat(np.arange(len(items)), np.diff(lists.ptr))
    weights = DECODED[lists.weights]
    discounted = weights * (visit_counts[lists.items] + 1.0) ** _POPULARITY_EXPONENT
    scale = np.bincount(sources, weights) / (np.bincount(sources, discounted) + _EPSILON)
    return lists._replace(weights=encode_weights(discounted * scale[sources]))


def allocate_scratch(item_count: int) -> tuple[SparseAccumulator, Float32Array]:
    """Return the accumulator and the counts that `count_channels` needs for `item_count` items."""
    accumulator = SparseAccumulator.allocate(item_count, item_count)
    return accumulator, np.zeros((item_count + 2, CHANNELS), np.float32)


@lean_kernel
def _write_visits(
    event_ptr: Int64Array, events: RecordArray, hits: Int32Array, visits: RecordArray
) -> None:
    for session in range(len(event_ptr) - 1):
        start = event_ptr[session]
        stop = event_ptr[session + 1]
        for index in range(start, stop):
            hits[events[index].item] += 1
        position = 0
        for index in range(start, stop):
            if index > start and not is_same_basket(events, index):
                position += 1
            visit = visits[index]
            visit.item = events[index].item
            visit.session = session
            visit.position = position
            weight = min(np.sqrt(hits[visit.item]), _MAX_REPEAT_WEIGHT) / hits[visit.item]
            visit.weight = weight * (1.0 if events[index].kind == VIEW else _CONVERSION_WEIGHT)
        for index in range(start, stop):
            hits[events[index].item] = 0


@lean_kernel
def count_channels(
    index: CooccurrenceIndex, item: int, accumulator: SparseAccumulator, counts: Float32Array
) -> int:
    """Give each item that co-occurs with `item` in `index` a slot; return the slot count.

    `accumulator` assigns the slots. `counts` [slot, CHANNELS] receives each one's fraction of the
    total of each directly counted channel. Both must be clear.
    """
    visits = index.visits
    slot_count = 1
    totals = load_vector(CHANNEL_PRIORS, 0, CHANNELS)
    for entry in range(index.item_ptr[item], index.item_ptr[item + 1]):
        _prefetch_visits(index, entry)
        visit = visits[index.item_visits[entry]]
        session = visit.session
        weights = load_vector(index.session_weights, session * CHANNELS, CHANNELS) * visit.weight
        for other_index in range(index.event_ptr[session], index.event_ptr[session + 1]):
            other = visits[other_index]
            if other.item != item:
                gap = min(max(other.position - visit.position, -_MAX_GAP - 1), _MAX_GAP + 1)
                gap_offset = (gap + _MAX_GAP + 1) * CHANNELS
                vote = load_vector(index.gap_weights, gap_offset, CHANNELS) * weights * other.weight
                slot, slot_count = get_slot(accumulator, slot_count, other.item)
                offset = slot * CHANNELS
                store_vector(counts, offset, load_vector(counts, offset, CHANNELS) + vote)
                totals += vote
    # No item has slot 0, so its row serves as scratch for the reciprocals.
    store_vector(counts, 0, totals)
    for channel in range(CHANNELS):
        counts[0, channel] = 1 / max(counts[0, channel], _MIN_CHANNEL_TOTAL)
    scale = load_vector(counts, 0, CHANNELS)
    for row_offset in range(CHANNELS, slot_count * CHANNELS, CHANNELS):
        store_vector(counts, row_offset, load_vector(counts, row_offset, CHANNELS) * scale)
    return slot_count


@inline
def _prefetch_visits(index: CooccurrenceIndex, entry: int) -> None:
    if entry + _VISIT_PREFETCH_DISTANCE < len(index.item_visits):
        visit = index.item_visits[entry + _VISIT_PREFETCH_DISTANCE]
        for line in range(-_PREFETCHED_LINES, _PREFETCHED_LINES + 1):
            prefetch(index.visits, visit + line * _VISITS_PER_CACHE_LINE)
        session = index.visits[index.item_visits[entry + _SESSION_PREFETCH_DISTANCE]].session
        prefetch(index.session_weights, session * CHANNELS)
        prefetch(index.event_ptr, session)


@inline
def mix_channels(
    counts: Float32Array, slot_count: int, mix: Float32Array, accumulator: SparseAccumulator
) -> None:
    """Set the first `slot_count` sums of `accumulator` to `counts` [slot, CHANNELS] @ `mix`."""
    for slot in range(1, slot_count):
        accumulator.sums[slot] = sum_lanes(
            load_vector(counts, slot * CHANNELS, CHANNELS) * load_vector(mix, 0, CHANNELS)
        )


@inline
def clear_counts(counts: Float32Array, slot_count: int) -> None:
    """Zero the first `slot_count` rows of `counts` [slot, CHANNELS]."""
    for slot in range(slot_count):
        store_vector(counts, slot * CHANNELS, zeros(CHANNELS))


@lean_kernel
def _write_direct_lists(
    index: CooccurrenceIndex,
    items: Int32Array,
    mix: Float32Array,
    limit: int,
    accumulator: SparseAccumulator,
    counts: Float32Array,
    lists: SparseLists,
) -> None:
    for list_index, item in enumerate(items):
        slot_count = count_channels(index, item, accumulator, counts)
        mix_channels(counts, slot_count, mix, accumulator)
        write_list(accumulator, slot_count, limit, 1.0, lists, list_index)
        clear_counts(counts, slot_count)
