"""The memory layout of live sessions, and the kernels that allocate, find and end them.

A session is a *slot*: a header and three blocks of one heap, for its events, its *names* (the
session id and then each user id, as lines of JSON) and the list last sent to it. Its Feature
Matrix is in a second array, at `order` times the index of its events. Slot 0 means no session.

Optional blocks hold its visitor id, its impressions, its attachment and each event's detail. A
slot that has only impressions has no events.
"""

from typing import Any, NamedTuple

import numpy as np

from yoda_stream.kernels.array_types import Int32Array, Int64Array, RecordArray, UInt8Array
from yoda_stream.kernels.block_allocator import resize_block
from yoda_stream.kernels.intrinsics import copy_bytes, to_int64
from yoda_stream.kernels.jit import inline, lean_kernel
from yoda_stream.kernels.json_lines import compare_lines, hash_line

SESSION_EVENT = np.dtype(
    [
        ("ts", "<i8"),
        ("source_position", "<i8"),  # the partition and offset at which Kafka first received it
        ("dedup_key", "<i8"),  # a hash of its event id, or else its source position
        ("view_ms", "<i4"),
        ("kind", "u1"),
        ("skew", "u1"),
        ("detail_bytes", "<u2"),  # of its detail, as `CLICK_ROW` defines it; 0 if it has none
        ("item", "<i4"),
        ("detail_block", "<i4"),
    ],
    align=True,
)
UNIT_BYTES = SESSION_EVENT.itemsize
LIST_ENTRY_BYTES = np.dtype(np.int32).itemsize

NO_SKEW, SKEW_SUSPECTED, SKEW_ACTIVE, SKEW_PAST = range(4)
"""An event's `skew`: on time, a lone late view, in a slow clock's current run, or in a past one."""
CURRENT_VISIT = 0
MAX_VISITS = 8
"""The live slots of one session id: its current visit, and earlier ones that get late clicks."""

UNUSED, LIVE, ENDED, ERASED = range(4)
HEADER = np.dtype(
    [
        ("first_ts", "i8"),  # of its first event, even if that is no longer kept
        ("touched_ms", "i8"),  # the broker's time of its latest click
        ("bucket", "i4"),
        ("next", "i4"),  # in its bucket, or in the free list
        ("older", "i4"),  # in its partition's LRU list
        ("newer", "i4"),
        ("next_changed", "i4"),
        ("events_block", "i4"),
        ("names_block", "i4"),
        ("names_bytes", "i4"),
        ("list_block", "i4"),
        ("overflow", "i4"),  # the undrained slot of purchases past its event limit, or 0
        ("visitor_block", "i4"),  # a line of JSON
        ("impressions_block", "i4"),  # two lines of JSON for each: the list id and the time
        ("attachment_block", "i4"),
        ("attachment_bytes", "i4"),
        ("untrusted_users", "u4"),  # bit k is set if the k-th user id from the last is untrusted
        ("visitor_bytes", "u2"),  # 0 if the visitor id is the session id
        ("impressions_bytes", "u2"),
        ("partition", "i2"),
        ("event_count", "i2"),
        ("cell_count", "i2"),  # 0 while its Feature Matrix is out of date
        ("list_model", "i2"),
        ("list_length", "i1"),
        ("state", "i1"),
        ("is_changed", "i1"),
        ("is_saved", "i1"),  # whether the changelog holds it
        ("visit", "i1"),  # its index among the slots of its session id
        ("has_skew", "i1"),  # whether an event of its session id may have a `skew`
    ]
)

TRUST_BITS = 32
"""The user ids of a session, from the last, whose trust is recorded. Earlier ones are untrusted."""
ALL_UNTRUSTED = 2**TRUST_BITS - 1

MAX_PARTITIONS = 2**15 - 1
SCRATCH_PARTITION = MAX_PARTITIONS
"""Holds the slots that are freed at the end of a call, and never saved."""
ANY_PARTITION = -1
PARTITION = np.dtype([("oldest", "i4"), ("newest", "i4"), ("last_changed", "i4"), ("n_live", "i4")])

OUTCOMES = ("accepted", "duplicates", "late", "without_consent", "evicted")
IMPRESSION_OUTCOMES = ("impressions", "dropped_impressions")
_PARAMETERS = ("idle_ms", "max_live", "max_live_events", "is_durable", "order", "seed")
_SIZES = ("slot_count", "first_free_slot", "partition_count", "n_live", "n_live_events")
TOTALS = np.dtype([(name, "i8") for name in _PARAMETERS + _SIZES + OUTCOMES + IMPRESSION_OUTCOMES])


class SessionArrays(NamedTuple):
    """All the state of a `SessionStore`, as kernels take it."""

    totals: RecordArray  # TOTALS[1]
    partitions: RecordArray  # PARTITION[MAX_PARTITIONS + 1]
    buckets: Int32Array  # a power of two of them: the first slot of each hash chain
    headers: RecordArray  # HEADER for each slot
    data: UInt8Array  # the heap
    allocator_state: Int64Array
    events: RecordArray  # the heap as SESSION_EVENT
    cells: RecordArray  # CELL[order * len(events)]
    context: RecordArray  # SESSION_EVENT[MAX_VISITS * MAX_SESSION_EVENTS], for `gather_context`


@inline
def compute_bucket(store: SessionArrays, text: UInt8Array, offset: int) -> int:
    """Return the bucket in `store` of the session id that is the line of `text` at `offset`."""
    return hash_line(text, offset, store.totals[0].seed) & (len(store.buckets) - 1)


@inline
def find_session(
    store: SessionArrays, bucket: int, partition: int, text: UInt8Array, offset: int, visit: int
) -> int:
    """Return the live slot in `bucket` of `store` with this `partition` and `visit`, or 0.

    Its session id is the line of `text` at `offset`.
    """
    slot: int = store.buckets[bucket]
    while slot:
        header = store.headers[slot]
        is_in_partition = partition == ANY_PARTITION or partition == header.partition
        if (
            header.visit == visit
            and is_in_partition
            and compare_lines(text, offset, store.data, header.names_block * UNIT_BYTES) == 0
        ):
            break
        slot = header.next
    return slot


@inline
def get_last_event(store: SessionArrays, slot: int) -> Any:
    """Return the newest SESSION_EVENT of `slot` in `store`, which must have one."""
    header = store.headers[slot]
    return store.events[header.events_block + header.event_count - 1]


@inline
def allocate_slot(
    store: SessionArrays, partition: int, text: UInt8Array, start: int, stop: int
) -> int:
    """Return an empty slot of `store` in `partition`, named by `text` from `start` to `stop`."""
    totals = store.totals[0]
    slot: int = totals.first_free_slot
    if slot:
        totals.first_free_slot = store.headers[slot].next
    else:
        slot = totals.slot_count
        totals.slot_count += 1
    header = store.headers[slot]
    header.partition = partition
    header.state = ERASED
    header.visit = CURRENT_VISIT
    header.has_skew = False
    header.overflow = 0
    header.untrusted_users = 0
    header.names_bytes = stop - start
    header.names_block = resize_block(store.data, store.allocator_state, 0, 0, stop - start)
    copy_bytes(store.data, header.names_block * UNIT_BYTES, text, start, stop - start)
    return slot


@lean_kernel
def copy_to_block(store: SessionArrays, source: UInt8Array, start: int, byte_count: int) -> int:
    """Return a new block of `store` with `byte_count` bytes of `source` from `start`."""
    block = resize_block(store.data, store.allocator_state, 0, 0, byte_count)
    copy_bytes(store.data, block * UNIT_BYTES, source, start, byte_count)
    return block


@inline
def free_block(store: SessionArrays, block: int, byte_count: int) -> None:
    """Free `block` of `store`, unless its `byte_count` is 0."""
    if byte_count:
        resize_block(store.data, store.allocator_state, block, to_int64(byte_count), 0)


@inline
def release_event(store: SessionArrays, items: RecordArray, index: int) -> None:
    """Free the detail of the event at `index` in `store`, and release its reference in `items`."""
    event = store.events[index]
    items[event.item].uses -= 1
    free_block(store, event.detail_block, event.detail_bytes)


@inline
def free_slot(store: SessionArrays, items: RecordArray, slot: int) -> None:
    """Free `slot` of `store` and its blocks, and release its references in the table `items`."""
    header = store.headers[slot]
    totals = store.totals[0]
    for index in range(header.events_block, header.events_block + header.event_count):
        release_event(store, items, index)
    events_bytes = header.event_count * UNIT_BYTES
    list_bytes = header.list_length * LIST_ENTRY_BYTES
    resize_block(store.data, store.allocator_state, header.events_block, events_bytes, 0)
    resize_block(store.data, store.allocator_state, header.names_block, header.names_bytes, 0)
    resize_block(store.data, store.allocator_state, header.list_block, list_bytes, 0)
    free_block(store, header.visitor_block, header.visitor_bytes)
    free_block(store, header.impressions_block, header.impressions_bytes)
    free_block(store, header.attachment_block, header.attachment_bytes)
    header.visitor_bytes = 0
    header.impressions_bytes = 0
    header.attachment_bytes = 0
    header.event_count = 0
    header.cell_count = 0
    header.list_length = 0
    header.is_changed = False
    header.is_saved = False
    header.state = UNUSED
    header.next = totals.first_free_slot
    totals.first_free_slot = slot


@inline
def mark_changed(store: SessionArrays, slot: int) -> None:
    """Queue `slot` of `store` for the next drain; without a changelog, only to be freed."""
    header = store.headers[slot]
    is_durable = store.totals[0].is_durable
    if not header.is_changed and (is_durable or header.state != LIVE):
        partition = store.partitions[header.partition if is_durable else SCRATCH_PARTITION]
        header.is_changed = True
        header.next_changed = partition.last_changed
        partition.last_changed = slot


@inline
def append_to_lru(store: SessionArrays, slot: int) -> None:
    """Make `slot` of `store` the newest in its partition's LRU list."""
    header = store.headers[slot]
    partition = store.partitions[header.partition]
    header.older = partition.newest
    header.newer = 0
    if partition.newest:
        store.headers[partition.newest].newer = slot
    else:
        partition.oldest = slot
    partition.newest = slot


@inline
def remove_from_lru(store: SessionArrays, slot: int) -> None:
    """Unlink `slot` of `store` from its partition's LRU list."""
    header = store.headers[slot]
    partition = store.partitions[header.partition]
    if header.older:
        store.headers[header.older].newer = header.newer
    else:
        partition.oldest = header.newer
    if header.newer:
        store.headers[header.newer].older = header.older
    else:
        partition.newest = header.older


@inline
def activate_session(store: SessionArrays, slot: int, bucket: int) -> None:
    """Make `slot` of `store` live, in the hash chain of `bucket`."""
    header = store.headers[slot]
    totals = store.totals[0]
    header.state = LIVE
    header.bucket = bucket
    header.next = store.buckets[bucket]
    store.buckets[bucket] = slot
    append_to_lru(store, slot)
    store.partitions[header.partition].n_live += 1
    totals.n_live += 1
    totals.n_live_events += header.event_count
    totals.partition_count = max(totals.partition_count, header.partition + 1)


@inline
def deactivate_session(store: SessionArrays, slot: int) -> None:
    """Undo `activate_session` for `slot` of `store`, which keeps its content until it is freed."""
    header = store.headers[slot]
    totals = store.totals[0]
    previous_slot = store.buckets[header.bucket]
    if previous_slot == slot:
        store.buckets[header.bucket] = header.next
    else:
        while store.headers[previous_slot].next != slot:
            previous_slot = store.headers[previous_slot].next
        store.headers[previous_slot].next = header.next
    remove_from_lru(store, slot)
    header.state = ENDED
    store.partitions[header.partition].n_live -= 1
    totals.n_live -= 1
    totals.n_live_events -= header.event_count


@inline
def end_session(store: SessionArrays, slot: int) -> None:
    """End the live `slot` of `store`, and queue it for the history topic."""
    deactivate_session(store, slot)
    mark_changed(store, slot)


@inline
def evict_over_limit(store: SessionArrays, protected_slot: int) -> None:
    """End the longest-idle sessions of `store`, but not `protected_slot`, until the rest fit."""
    totals = store.totals[0]
    while totals.n_live > totals.max_live or totals.n_live_events > totals.max_live_events:
        oldest_slot = 0
        for partition in range(totals.partition_count):
            slot = store.partitions[partition].oldest
            if slot == protected_slot:
                slot = store.headers[slot].newer
            if slot and (
                not oldest_slot
                or store.headers[slot].touched_ms < store.headers[oldest_slot].touched_ms
            ):
                oldest_slot = slot
        end_session(store, oldest_slot)
        totals.evicted += 1
