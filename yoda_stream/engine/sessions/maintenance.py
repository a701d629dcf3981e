"""Kernels that work on a whole partition of sessions: expiry, draining and erasure.

`items` is always the array of an `ItemTable`, which counts the events that use each item.
"""

from yoda_stream.engine.sessions.slot_table import (
    ENDED,
    ERASED,
    LIVE,
    UNIT_BYTES,
    SessionArrays,
    end_session,
    free_slot,
)
from yoda_stream.kernels.array_types import Int64Array, RecordArray, UInt8Array
from yoda_stream.kernels.binary_search import find_lower_bound
from yoda_stream.kernels.jit import lean_kernel
from yoda_stream.kernels.json_lines import find_line_end, hash_line
from yoda_stream.kernels.simd import prefetch

# In slots. A header must have arrived before its names can be prefetched.
_HEADER_PREFETCH_DISTANCE = 24
_NAMES_PREFETCH_DISTANCE = 8


@lean_kernel
def expire_sessions(store: SessionArrays, partition: int, before_ms: int, max_count: int) -> int:
    """End up to `max_count` sessions of `partition` in `store` idle since before `before_ms`.

    Return how many were ended.
    """
    for count in range(max_count):
        slot = store.partitions[partition].oldest
        if not slot or store.headers[slot].touched_ms >= before_ms:
            return count
        end_session(store, slot)
    return max_count


@lean_kernel
def list_changed_slots(
    store: SessionArrays, partition: int, are_live: bool, slots: Int64Array
) -> int:
    """Count the changed slots of `partition` in `store` that are live, or not if not `are_live`.

    Unless `slots` is empty it has that length, and receives them in order of first change.
    """
    count = 0
    slot = store.partitions[partition].last_changed
    while slot:
        header = store.headers[slot]
        if (header.state == LIVE) == are_live:
            count += 1
            if len(slots):
                slots[len(slots) - count] = slot
        slot = header.next_changed
    return count


@lean_kernel
def clear_changes(store: SessionArrays, items: RecordArray, partition: int) -> None:
    """Empty the change queue of `partition` in `store`, updating `items`.

    Live slots count as saved, and the others are freed.
    """
    slot = store.partitions[partition].last_changed
    store.partitions[partition].last_changed = 0
    while slot:
        header = store.headers[slot]
        if header.state == LIVE:
            header.is_changed = False
            header.is_saved = True
            header.overflow = 0
        else:
            free_slot(store, items, slot)
        slot = header.next_changed


@lean_kernel
def hash_lines(text: UInt8Array, seed: int, hashes: Int64Array) -> None:
    """Fill `hashes` with the hash from `seed` of each line of `text`."""
    offset = 0
    for index in range(len(hashes)):
        hashes[index] = hash_line(text, offset, seed)
        offset = find_line_end(text, offset)


@lean_kernel
def erase_sessions(
    store: SessionArrays,
    partition: int,
    session_hashes: Int64Array,
    user_hashes: Int64Array,
    slots: Int64Array,
) -> int:
    """Erase the matching sessions of `partition` in `store`, even ended ones; return their count.

    A session matches if its id is in `session_hashes` or a user id is in `user_hashes`, both
    sorted. `slots` (as long as `store.headers`) receives the erased slots.
    """
    if not len(session_hashes) and not len(user_hashes):
        return 0
    candidate_count = 0
    for slot in range(1, store.totals[0].slot_count):
        header = store.headers[slot]
        # Partitions interleave at random, so a branch here would be mispredicted.
        slots[candidate_count] = slot
        is_stored = (header.state == LIVE) | (header.state == ENDED)
        candidate_count += (header.partition == partition) & is_stored
    erased_count = 0
    for index in range(candidate_count):
        prefetch(store.headers, slots[min(index + _HEADER_PREFETCH_DISTANCE, candidate_count - 1)])
        upcoming_slot = slots[min(index + _NAMES_PREFETCH_DISTANCE, candidate_count - 1)]
        prefetch(store.data, store.headers[upcoming_slot].names_block * UNIT_BYTES)
        slot = slots[index]
        header = store.headers[slot]
        offset = header.names_block * UNIT_BYTES
        names_end = offset + header.names_bytes
        hashes = session_hashes
        is_match = False
        while offset < names_end:
            name_hash = hash_line(store.data, offset, store.totals[0].seed)
            hash_index = find_lower_bound(hashes, name_hash)
            is_match |= hash_index < len(hashes) and hashes[hash_index] == name_hash
            offset = find_line_end(store.data, offset)
            hashes = user_hashes
        if is_match:
            if header.state == LIVE:
                end_session(store, slot)
            header.state = ERASED
            slots[erased_count] = slot
            erased_count += 1
    return erased_count
