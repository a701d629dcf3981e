"""`SessionStore`: applies clicks to live sessions, and returns the changes as records."""

import secrets
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from yoda_stream.domain.feature_matrix import CELL
from yoda_stream.engine.catalog.item_table import ItemTable
from yoda_stream.engine.click_parser import ClickBatch
from yoda_stream.engine.sessions import (
    attachments,
    maintenance,
    slot_table,
    updates,
)
from yoda_stream.engine.sessions.event_storage import MAX_LINE_BYTES, MAX_NAMES_BYTES
from yoda_stream.engine.sessions.identity import ClickEffects
from yoda_stream.engine.sessions.impressions import MAX_IMPRESSIONS_BYTES
from yoda_stream.engine.sessions.record_encoder import RecordEncoder
from yoda_stream.engine.sessions.slot_table import (
    ANY_PARTITION,
    CURRENT_VISIT,
    ENDED,
    ERASED,
    LIST_ENTRY_BYTES,
    MAX_PARTITIONS,
    SCRATCH_PARTITION,
    SESSION_EVENT,
    UNIT_BYTES,
    SessionArrays,
)
from yoda_stream.engine.sessions.updates import Snapshots
from yoda_stream.kernels.array_types import Int64Array, RecordArray
from yoda_stream.kernels.block_allocator import BlockAllocator
from yoda_stream.kernels.direct_call import create_direct_call
from yoda_stream.kernels.growable_array import GrowableArray
from yoda_stream.kernels.json_lines import decode_lines, encode_lines, gather_lines
from yoda_stream.limits import MAX_SESSION_EVENTS, MAX_TOP
from yoda_stream.settings.sessions import SessionSettings

MAX_BATCH_SIZE = 256
"""The most clicks that one kernel call takes; their candidates then stay in the cache."""
SESSIONS_PER_STEP = 2500
"""The number of sessions that can be expired or dropped in a few milliseconds."""
END_OF_TIME_MS = np.iinfo(np.int64).max
Record = tuple[bytes, bytes | None]

_MAX_LIST_BYTES = LIST_ENTRY_BYTES * MAX_TOP
# A click grows a session and its overflow slot; an impression grows only the impressions.
_MAX_SLOT_BYTES = MAX_SESSION_EVENTS * UNIT_BYTES + MAX_NAMES_BYTES + 2 * MAX_LINE_BYTES
_MAX_BYTES_PER_CLICK = _MAX_LIST_BYTES + max(
    2 * _MAX_SLOT_BYTES, MAX_IMPRESSIONS_BYTES + MAX_NAMES_BYTES + MAX_LINE_BYTES
)
_BLOCKS_PER_SESSION = 6
_SPARE_SESSIONS = 64
_SPARE_BYTES = _SPARE_SESSIONS * _MAX_BYTES_PER_CLICK
"""Reserved beyond each request, so that the small requests that follow it need no check."""
_ALL_SESSIONS = 2**31
_NO_SLOTS = np.empty(0, np.int64)
_MAX_BUCKETS = 1 << 22


class SessionChanges(NamedTuple):
    """The records to produce for one partition."""

    sessions: list[Record]
    """For the sessions topic, in order; a value of `None` is a tombstone."""
    ended: list[tuple[bytes, bytes]]
    """For the history topic."""


class SessionStore:
    """The live sessions of all owned partitions, within the limits of `settings`.

    Events name items by their codes in `items`. Only if `durable` are changes kept for
    `drain_changes`. Any call that adds sessions may rebind `store`.
    """

    def __init__(self, settings: SessionSettings, items: ItemTable, durable: bool) -> None:
        self._items = items
        self._heap = BlockAllocator(UNIT_BYTES)
        self._headers = GrowableArray(np.zeros(1, slot_table.HEADER))
        self._cells = GrowableArray(np.zeros(updates.MAX_MATRIX_ORDER, CELL))
        self._encoder = RecordEncoder(items)
        self._spare_sessions = 0
        self._spare_bytes = 0
        self.snapshots = Snapshots.allocate(MAX_BATCH_SIZE)
        self.click_effects = ClickEffects.allocate(MAX_BATCH_SIZE)
        """Those of the latest `apply_clicks`."""
        bucket_count = min(1 << settings.max_live.bit_length(), _MAX_BUCKETS)
        self.store = SessionArrays(
            totals=np.zeros(1, slot_table.TOTALS),
            partitions=np.zeros(MAX_PARTITIONS + 1, slot_table.PARTITION),
            buckets=np.zeros(bucket_count, np.int32),
            headers=self._headers.array,
            data=self._heap.data,
            allocator_state=self._heap.allocator_state,
            events=self._heap.data.view(SESSION_EVENT),
            cells=self._cells.array,
            context=np.zeros(slot_table.MAX_VISITS * MAX_SESSION_EVENTS, SESSION_EVENT),
        )
        self.totals = self.store.totals[0]
        self.totals["idle_ms"] = settings.idle_ms
        self.totals["is_durable"] = durable
        self.totals["max_live"] = settings.max_live
        self.totals["max_live_events"] = settings.max_live_events
        self.order = 1
        """That of the Feature Matrices."""
        self.totals["order"] = self.order
        self.totals["slot_count"] = 1
        # Visitors choose session ids, and must not be able to choose buckets.
        self.totals["seed"] = secrets.randbits(63)
        self._slot_count = self.store.totals["slot_count"]
        self._live_count = self.store.totals["n_live"]
        self._last_changed = self.store.partitions["last_changed"]
        self._idle_ms = settings.idle_ms
        self._find_current_slot = create_direct_call(attachments.find_current_slot)
        self._apply_clicks = create_direct_call(updates.apply_clicks)
        self._snapshot_slots = create_direct_call(updates.snapshot_slots)
        self._expire_sessions = create_direct_call(maintenance.expire_sessions)
        self._clear_changes = create_direct_call(maintenance.clear_changes)
        self._list_slots = create_direct_call(maintenance.list_changed_slots)

    @property
    def session_count(self) -> int:
        """The number of live sessions."""
        return int(self._live_count.item())

    def set_order(self, order: int) -> None:
        """Keep Feature Matrices of `order`; each is rebuilt when it is next read."""
        if order != self.order:
            self.order = order
            self.totals["order"] = order
            self.store.headers["cell_count"] = 0
            self._cells = GrowableArray(np.zeros(0, CELL))
            self._refresh_arrays()

    def apply_clicks(
        self,
        clicks: ClickBatch,
        partitions: Int64Array,
        source_positions: Int64Array,
        clocks_ms: Int64Array,
        start: int,
        snapshots: bool,
    ) -> int:
        """Apply up to `MAX_BATCH_SIZE` `clicks` from index `start`; return how many get a list.

        `partitions`, `source_positions` and the broker's `clocks_ms` have an entry for each click.
        `click_effects` receives an element for each click that gets a list, and so does the
        attribute `snapshots` if the parameter is true.
        """
        rows, names = clicks
        stop = min(start + MAX_BATCH_SIZE, len(rows))
        self.reserve_capacity(stop - start, (stop - start) * _MAX_BYTES_PER_CLICK + 2 * len(names))
        while (
            list_count := self._apply_clicks(
                self.store,
                self._items.index,
                rows,
                names,
                partitions,
                source_positions,
                clocks_ms,
                start,
                stop,
                self.snapshots,
                snapshots,
                self.click_effects,
            )
        ) == updates.UNKNOWN_ITEM:
            unknown_offsets = rows["item_offset"][start:stop][rows["item"][start:stop] == 0]
            self._items.intern_ids(decode_lines(gather_lines(names, unknown_offsets).data))
        if list_count == updates.INVALID_PARTITION:
            validate_partition(int(partitions.min()))
            validate_partition(int(partitions.max()))
        return list_count

    def snapshot_slots(self, slots: Int64Array) -> None:
        """Write a row of `snapshots` for each of `slots`."""
        self.reserve_capacity(len(slots), len(slots) * _MAX_LIST_BYTES)
        self._snapshot_slots(self.store, slots, self.snapshots)

    def get_events(self, session_id: str) -> RecordArray:
        """Return a copy of the events that lists for `session_id` read; empty if not live."""
        count = updates.load_context(self.store, encode_lines([session_id]))
        return self.store.context[:count].copy()

    def find_slot(self, session_id: str, partition: int = ANY_PARTITION) -> int:
        """Return the slot of the current visit of `session_id` in `partition`; 0 if not live."""
        return self._find_current_slot(self.store, partition, encode_lines([session_id]))

    def get_visitor_id(self, session_id: str) -> str | None:
        """Return the visitor id of `session_id`; `None` if it is not live."""
        slot = self.find_slot(session_id)
        headers = self.store.headers
        if not (byte_count := headers["visitor_bytes"].item(slot)):
            return session_id if slot else None
        start = headers["visitor_block"].item(slot) * UNIT_BYTES
        return decode_lines(self.store.data[start : start + byte_count].data)[0]

    def list_recent(self, partitions: Iterable[int], limit: int) -> list[tuple[str, int, int]]:
        """Return the `limit` latest sessions of `partitions`: id, event count and broker time."""
        headers = self.store.headers
        slots: list[int] = []
        for partition in partitions:
            slot = self.store.partitions["newest"][validate_partition(partition)]
            max_length = len(slots) + limit
            while slot and len(slots) < max_length:
                if headers["visit"][slot] == CURRENT_VISIT and headers["event_count"][slot]:
                    slots.append(slot)
                slot = headers["older"][slot]
        slots.sort(key=lambda slot: -headers["touched_ms"][slot])
        recent = self._encoder.encode_slots(self.store, np.array(slots[:limit], np.int64))
        event_counts = recent.headers["event_count"].tolist()
        touched_ms = recent.headers["touched_ms"].tolist()
        return list(zip(recent.session_ids, event_counts, touched_ms, strict=True))

    def clear_scratch(self) -> None:
        """Free the slots that are never saved, such as those of clicks without consent."""
        if self._last_changed.item(SCRATCH_PARTITION):
            self._clear_changes(self.store, self._items.table, SCRATCH_PARTITION)

    def expire_idle(self, partition: int, now_ms: int, max_count: int = SESSIONS_PER_STEP) -> int:
        """End up to `max_count` sessions of `partition` idle at `now_ms`; return the count."""
        count = self.end_idle(partition, now_ms, max_count)
        self.clear_scratch()
        return count

    def end_idle(self, partition: int, now_ms: int, max_count: int = _ALL_SESSIONS) -> int:
        """Do `expire_idle` with `partition`, `now_ms` and `max_count`, but free no slot."""
        partition = validate_partition(partition)
        return self._expire_sessions(self.store, partition, now_ms - self._idle_ms, max_count)

    def encode_history(self, slots: Int64Array) -> list[tuple[bytes, bytes]]:
        """Return the history record of each of the ended `slots`."""
        encoded = self._encoder.encode_slots(self.store, slots)
        return list(zip(encoded.build_history_keys(), encoded.values, strict=True))

    def take_ended_records(self) -> list[tuple[bytes, bytes]]:
        """If not durable, return once the history record of each session not yet freed."""
        if not self._last_changed.item(SCRATCH_PARTITION):
            return []
        slots = self._list_changed_slots(SCRATCH_PARTITION, are_live=False)
        slots = slots[self.store.headers["state"][slots] == ENDED]
        records = self.encode_history(slots)
        self.store.headers["state"][slots] = ERASED
        return records

    def drain_changes(self, partition: int) -> SessionChanges:
        """Return the changes of `partition` since the last call, which then count as saved."""
        changes = SessionChanges([], [])
        if not self._last_changed.item(validate_partition(partition)):
            return changes
        removed_slots = self._list_changed_slots(partition, are_live=False)
        if len(removed_slots):
            removed = self._encoder.encode_slots(self.store, removed_slots)
            headers = self.store.headers[removed_slots]
            # Tombstones come first, since a new session may have started under the same key.
            keys = zip(removed.build_session_keys(), headers["is_saved"].tolist(), strict=True)
            changes.sessions.extend([(key, None) for key, is_saved in keys if is_saved])
            ended_flags = (headers["state"] == ENDED).tolist()
            records = zip(removed.build_history_keys(), removed.values, ended_flags, strict=True)
            changes.ended.extend([(key, value) for key, value, is_ended in records if is_ended])
        live = self._encoder.encode_slots(
            self.store, self._list_changed_slots(partition, are_live=True)
        )
        changes.sessions.extend(zip(live.build_session_keys(), live.values, strict=True))
        self._clear_changes(self.store, self._items.table, partition)
        return changes

    def drop_partition(self, partition: int, max_count: int = _ALL_SESSIONS) -> int:
        """Discard undrained changes and up to `max_count` sessions of `partition`; count them."""
        partition = validate_partition(partition)
        count = self._expire_sessions(self.store, partition, END_OF_TIME_MS, max_count)
        self._clear_changes(self.store, self._items.table, partition)
        self.clear_scratch()
        return count

    def erase_sessions(
        self, partition: int, session_ids: Iterable[str] = (), user_ids: Iterable[str] = ()
    ) -> list[str]:
        """Erase the sessions of `partition` with any of `session_ids` or `user_ids`.

        They get tombstones and no history records. Return their ids.
        """
        slots = np.empty(len(self.store.headers), np.int64)
        count = maintenance.erase_sessions(
            self.store,
            validate_partition(partition),
            self._hash_ids(list(session_ids)),
            self._hash_ids(list(user_ids)),
            slots,
        )
        erased_ids = self._encoder.encode_slots(self.store, slots[:count]).session_ids
        self.clear_scratch()
        return list(dict.fromkeys(erased_ids))

    def _hash_ids(self, ids: list[str]) -> Int64Array:
        hashes = np.empty(len(ids), np.int64)
        maintenance.hash_lines(encode_lines(ids), self.totals["seed"], hashes)
        return np.sort(hashes)

    def _list_changed_slots(self, partition: int, are_live: bool) -> Int64Array:
        """Return them in order of first change, so that a restore keeps the LRU order."""
        if not (count := self._list_slots(self.store, partition, are_live, _NO_SLOTS)):
            return _NO_SLOTS
        slots = np.empty(count, np.int64)
        self._list_slots(self.store, partition, are_live, slots)
        return slots

    def reserve_capacity(self, session_count: int, byte_count: int) -> None:
        """Make room for `session_count` more sessions, whose blocks have `byte_count` in total."""
        self._spare_sessions -= session_count
        self._spare_bytes -= byte_count
        if self._spare_sessions >= 0 and self._spare_bytes >= 0:
            return
        self._spare_sessions = _SPARE_SESSIONS
        self._spare_bytes = _SPARE_BYTES
        session_count += _SPARE_SESSIONS
        byte_count += _SPARE_BYTES
        has_new_headers = self._headers.reserve_rows(self._slot_count.item() + session_count)
        has_new_heap = self._heap.reserve_blocks(_BLOCKS_PER_SESSION * session_count, byte_count)
        if has_new_headers or has_new_heap:
            self._refresh_arrays()

    def _refresh_arrays(self) -> None:
        """Size the cells to the heap, and point `store` at the current arrays."""
        events = self._heap.data.view(SESSION_EVENT)
        self._cells.reserve_rows(self.order * len(events))
        self.store = self.store._replace(
            headers=self._headers.array,
            data=self._heap.data,
            events=events,
            cells=self._cells.array,
        )


def validate_partition(partition: int) -> int:
    """Return `partition` as an `int`, or raise `ValueError` if it is out of range."""
    if not 0 <= partition < MAX_PARTITIONS:
        raise ValueError(f"partition must be from 0 to {MAX_PARTITIONS - 1}, not {partition}")
    return int(partition)
