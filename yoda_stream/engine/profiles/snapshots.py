"""Kernels for the snapshot that a session holds: a run of entries, saved as its attachment."""

import numpy as np

from yoda_stream.domain.profile import MAX_PROFILE_CELLS
from yoda_stream.engine.catalog.item_table import ItemHashIndex, find_many_codes
from yoda_stream.engine.profiles import entries
from yoda_stream.engine.profiles.entries import HEADER_BYTES, ITEM_PREFIX_BYTES, MAX_RUN_BYTES, USER
from yoda_stream.engine.profiles.lookups import INVALID_LOOKUP, find_lines, find_lookup_end
from yoda_stream.engine.sessions.attachments import replace_attachment
from yoda_stream.engine.sessions.identity import has_identity, is_user_trusted
from yoda_stream.engine.sessions.slot_table import (
    CURRENT_VISIT,
    UNIT_BYTES,
    SessionArrays,
    compute_bucket,
    find_session,
)
from yoda_stream.kernels.array_types import BoolArray, Int64Array, RecordArray, UInt8Array
from yoda_stream.kernels.intrinsics import copy_bytes, to_int64
from yoda_stream.kernels.jit import inline, lean_kernel
from yoda_stream.kernels.json_lines import find_line_end
from yoda_stream.kernels.packed import PackedBytes

_SECOND_MS = 1000
_MAX_AGE_S = np.iinfo(np.int32).max


@lean_kernel
def find_reply_slots(
    sessions: SessionArrays, replies: PackedBytes, partitions: Int64Array, slots: Int64Array
) -> None:
    """Fill `slots` with the live session in `sessions` that each of `replies` is for.

    It is 0 if the reply is damaged, or the session in `partitions` now has another identity.
    """
    for index in range(len(slots)):
        reply = replies.data[replies.offsets[index] : replies.offsets[index + 1]]
        slots[index] = 0
        run_start = find_lookup_end(reply)
        if run_start == INVALID_LOOKUP or not entries.is_valid_run(reply, run_start, len(reply)):
            continue
        visitor, user, session = find_lines(reply)
        bucket = compute_bucket(sessions, reply, session)
        slot = find_session(sessions, bucket, partitions[index], reply, session, CURRENT_VISIT)
        if not slot or not sessions.headers[slot].event_count:
            continue
        is_unlocked = reply[0] != USER or is_user_trusted(sessions, slot)
        if is_unlocked and has_identity(sessions, slot, reply, visitor, user):
            slots[index] = slot


@lean_kernel
def update_snapshots(
    sessions: SessionArrays,
    slots: Int64Array,
    resets: BoolArray,
    replies: PackedBytes,
    reply_queries: Int64Array,
    runs: PackedBytes,
) -> int:
    """Merge `replies` into the snapshots at `slots` of `sessions` in order; copy each to `runs`.

    Args:
        slots: int64[query_count]. For slot 0, the result starts empty and is not saved.
        resets: bool[query_count], whether to discard the snapshot first.
        replies: Valid replies, or empty strings.
        reply_queries: int64[reply_count], ascending: the index in `slots` of each reply.
        runs: The output, with `MAX_RUN_BYTES` for each query and for one more.

    Returns:
        The total size of `runs`.
    """
    start = 0
    reply_index = 0
    for query in range(len(slots)):
        header = sessions.headers[slots[query]]
        size = to_int64(header.attachment_bytes)
        attachment = header.attachment_block * UNIT_BYTES
        is_changed = size != 0 and (
            resets[query]
            or size > MAX_RUN_BYTES
            or not entries.is_valid_run(sessions.data, attachment, attachment + size)
        )
        if is_changed:
            size = 0
        if size:
            copy_bytes(runs.data, start, sessions.data, attachment, size)
        while reply_index < len(reply_queries) and reply_queries[reply_index] == query:
            reply = replies.data[replies.offsets[reply_index] : replies.offsets[reply_index + 1]]
            reply_index += 1
            if len(reply):
                old_run = runs.data[start : start + size]
                merged = runs.data[start + size :]
                size = entries.merge_runs(old_run, reply[find_lookup_end(reply) :], merged)
                copy_bytes(runs.data, start, merged, 0, size)
                is_changed = True
        if is_changed and slots[query]:
            replace_attachment(sessions, slots[query], runs.data[start : start + size])
        start += size
        runs.offsets[query + 1] = start
    return start


@inline
def _list_item_ids(data: UInt8Array, entry: int, run_stop: int, id_offsets: Int64Array) -> int:
    """Fill `id_offsets` with those of the item ids of `data[entry:run_stop]`; return the count."""
    id_count = 0
    while entry < run_stop:
        item = find_line_end(data, entry + HEADER_BYTES)
        for _ in range(entries.get_item_count(data, entry)):
            id_offsets[id_count] = item + ITEM_PREFIX_BYTES
            item = find_line_end(data, id_offsets[id_count])
            id_count += 1
        entry = item
    return id_count


@lean_kernel
def write_cells(
    runs: PackedBytes,
    run_indexes: Int64Array,
    times_ms: Int64Array,
    item_index: ItemHashIndex,
    links: RecordArray,
    offsets: Int64Array,
    cells: RecordArray,
    id_offsets: Int64Array,
    codes: Int64Array,
) -> int:
    """Translate `runs` to `cells` (PROFILE_CELL) of product ids; return the cell count.

    An item that neither the model nor the catalogue has is omitted.

    Args:
        run_indexes: int64[query_count], the run of each query.
        times_ms: int64[query_count], the event time of each query.
        item_index: With `links` (LINK[code]), maps item ids to products.
        offsets: int64[query_count + 1], receives the boundaries of the queries in `cells`.
        id_offsets: Scratch with an element for each item of a run, as is `codes`.
    """
    data = runs.data
    cell_count = 0
    for query in range(len(times_ms)):
        max_count = cell_count + MAX_PROFILE_CELLS
        entry = runs.offsets[run_indexes[query]]
        run_stop = runs.offsets[run_indexes[query] + 1]
        id_count = _list_item_ids(data, entry, run_stop, id_offsets)
        find_many_codes(item_index, data, id_offsets[:id_count], False, codes)
        id_index = 0
        sessions_back = 0
        while entry < run_stop:
            age_s = (times_ms[query] - entries.get_entry_ts(data, entry)) // _SECOND_MS
            for _ in range(entries.get_item_count(data, entry)):
                code = codes[id_index]
                item = id_offsets[id_index] - ITEM_PREFIX_BYTES
                id_index += 1
                if code and links[code].rank and cell_count < max_count:
                    cell = cells[cell_count]
                    cell.item = links[code].product
                    cell.age_s = min(max(age_s, 0), _MAX_AGE_S)
                    cell.sessions_back = sessions_back
                    cell.hits = data[item]
                    cell.kinds = data[item + 1]
                    cell_count += 1
            entry += entries.get_entry_size(data, entry)
            sessions_back += 1
        offsets[query + 1] = cell_count
    return cell_count
