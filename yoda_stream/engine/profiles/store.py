"""`ProfileStore`: the profiles of some partitions, as a view of the records applied to it."""

import collections
import itertools
import logging
import secrets
from collections.abc import Iterator, Sequence

import numpy as np

from yoda_stream.common.clock import DAY_MS
from yoda_stream.engine.profiles import entries, lookups, updates
from yoda_stream.engine.profiles.entries import ID_BYTES, MAX_RUN_BYTES, NO_USER, ProfileRecord
from yoda_stream.engine.profiles.table import (
    MAX_NODE_BYTES,
    PARTITION,
    TOTALS,
    UNIT_BYTES,
    ProfileTable,
)
from yoda_stream.errors import InputError
from yoda_stream.kernels.array_types import Int64Array, UInt8Array
from yoda_stream.kernels.direct_call import create_direct_call
from yoda_stream.kernels.growable_array import GrowableArray
from yoda_stream.kernels.json_lines import decode_lines
from yoda_stream.kernels.output_buffer import OutputBuffer
from yoda_stream.kernels.packed import PackedBytes
from yoda_stream.settings import Settings

_MAX_BUCKETS_PER_PARTITION = 1 << 22
_RECORDS_PER_CALL = 1024
_EXPIRY_STEP_BUCKETS = 256
_DROP_STEP_BUCKETS = 16_384
_LATEST_MS = np.iinfo(np.int64).max

log = logging.getLogger(__name__)


def partition_records(records: Sequence[ProfileRecord], partition_count: int) -> Int64Array:
    """Return the partition (int64[n]) of each of `records`, among `partition_count`."""
    partitions = np.empty(len(records), np.int64)
    keys = PackedBytes.from_values([key for key, _ in records])
    updates.write_key_partitions(keys, partition_count, partitions)
    return partitions


def group_records(
    records: Sequence[ProfileRecord], partition_count: int
) -> dict[int, list[ProfileRecord]]:
    """Return `records`, in order, by their partition among `partition_count`."""
    groups = collections.defaultdict(list)
    partitions = partition_records(records, partition_count).tolist()
    for partition, record in zip(partitions, records, strict=True):
        groups[partition].append(record)
    return groups


class ProfileStore:
    """Holds profiles in `partition_count` partitions, within the limits of `settings`."""

    def __init__(self, settings: Settings, partition_count: int = 1) -> None:
        self.partition_count = partition_count
        self.retention_ms = round(settings.profile_days * DAY_MS)
        max_count = settings.profiles.max_stored
        self._buckets_per_partition = min(max_count, _MAX_BUCKETS_PER_PARTITION)
        buckets = GrowableArray(np.zeros(0, np.uint32))  # Its pages take memory only once written.
        buckets.reserve_rows(partition_count * self._buckets_per_partition)
        self._heap = GrowableArray(np.zeros(UNIT_BYTES, np.uint8))
        self._output = OutputBuffer()
        self._write_replies = create_direct_call(lookups.write_replies)
        self._apply_records = create_direct_call(updates.apply_records)
        self._expire_entries = create_direct_call(updates.expire_entries)
        self._copy_run = create_direct_call(updates.copy_run)
        self._expiry_offsets = [0] * partition_count
        self._table = ProfileTable(
            totals=np.zeros(1, TOTALS),
            partitions=np.zeros(partition_count, PARTITION),
            buckets=buckets.array,
            data=self._heap.array,
            free_blocks=np.zeros(MAX_NODE_BYTES // UNIT_BYTES, np.uint32),
            scratch=np.zeros(MAX_RUN_BYTES, np.uint8),
        )
        self._totals = self._table.totals[0]
        self._used_units = self._table.totals["used_units"]
        self._last_buckets = self._table.partitions["last_bucket"]
        # Visitors choose ids, and must not be able to choose buckets.
        self._totals["seed"] = secrets.randbits(63)
        self._totals["partition_count"] = partition_count
        self._totals["buckets_per_partition"] = self._buckets_per_partition
        self._totals["retention_ms"] = self.retention_ms
        self._totals["max_count"] = max_count
        self._totals["used_units"] = 1

    @property
    def profile_count(self) -> int:
        """The number of profiles."""
        return int(self._totals["profile_count"])

    @property
    def heap_bytes(self) -> int:
        """The size of the heap, with its free blocks."""
        used_units: int = self._used_units.item()
        return used_units * UNIT_BYTES

    def apply_records(self, records: Sequence[ProfileRecord]) -> list[bytes]:
        """Apply `records` in order; return the keys to pass to `build_joins`.

        A damaged record is logged and omitted. One of a later format raises `InputError`.
        """
        join_keys = []
        for batch in itertools.batched(records, _RECORDS_PER_CALL, strict=False):
            keys = [key for key, _ in batch]
            values = [value or b"" for _, value in batch]
            outcomes = np.empty(len(batch), np.uint8)
            self._reserve_bytes(len(batch) * MAX_NODE_BYTES)
            packed_keys = PackedBytes.from_values(keys)
            packed_values = PackedBytes.from_values(values)
            if not self._apply_records(self._table, packed_keys, packed_values, outcomes):
                continue
            join_keys += [keys[index] for index in np.flatnonzero(outcomes == updates.MAY_JOIN)]
            if damaged := [values[index] for index in np.flatnonzero(outcomes == updates.DAMAGED)]:
                _report_damaged(damaged)
        return join_keys

    def build_joins(self, record_keys: Sequence[bytes]) -> list[ProfileRecord]:
        """Return records that copy anonymous entries to the user who next logged in on the device.

        Only a pair of an entry and a login is considered of which one is in `record_keys`. The
        copy ages from the later of the two.
        """
        new_keys = set(record_keys)
        joins: list[ProfileRecord] = []
        for device in dict.fromkeys(key[:-ID_BYTES] for key in record_keys):
            login = None
            for entry in entries.decode_run(self.read_run(device)):
                if entry.is_login:
                    login = entry
                elif (
                    login
                    and entry.owner == NO_USER
                    and login.stored_ms - entry.stored_ms < self.retention_ms
                    and not new_keys.isdisjoint((device + entry.entry_id, device + login.entry_id))
                ):
                    copy = entry._replace(stored_ms=max(entry.stored_ms, login.stored_ms))
                    key = b"%c%s%s" % (entries.USER, login.owner, entry.entry_id)
                    joins.append((key, copy.encode()))
        return joins

    def apply_with_joins(self, records: Sequence[ProfileRecord]) -> None:
        """Apply `records` and the joins that they cause, in a store that holds every partition."""
        if join_keys := self.apply_records(records):
            self.apply_records(self.build_joins(join_keys))

    def read_run(self, profile_key: bytes) -> bytes:
        """Return all entries of the profile with `profile_key`, whoever may read them."""
        size = self._copy_run(self._table, np.frombuffer(profile_key, np.uint8))
        return self._table.scratch[:size].tobytes()

    def answer_lookups(
        self, requests: Sequence[bytes], times_ms: Int64Array, hides_later_entries: bool = False
    ) -> list[bytes]:
        """Return the reply to each of the valid lookups `requests`; empty if it finds no entry.

        See `lookups.write_replies` for `times_ms` and `hides_later_entries`.
        """
        replies = []
        for start in range(0, len(requests), _RECORDS_PER_CALL):
            batch = slice(start, start + _RECORDS_PER_CALL)
            packed = PackedBytes.from_values(requests[batch])
            ends = np.empty(len(packed.offsets) - 1, np.int64)
            self._output.reserve_bytes(len(packed.data) + len(ends) * MAX_RUN_BYTES)
            self.write_replies(
                packed, times_ms[batch], hides_later_entries, self._output.data, ends
            )
            replies += self._output.split_records(ends)
        return replies

    def write_replies(
        self,
        requests: PackedBytes,
        times_ms: Int64Array,
        hides_later_entries: bool,
        output: UInt8Array,
        ends: Int64Array,
    ) -> int:
        """Answer the valid lookups `requests`, and return the size of the replies.

        See `lookups.write_replies` for `times_ms`, `hides_later_entries`, `output` and `ends`.
        """
        return self._write_replies(
            self._table, requests, times_ms, hides_later_entries, output, ends
        )

    def list_ids(self, kind: int, now_ms: int) -> list[str]:
        """Return the sorted ids of the profiles of `kind` that have not expired at `now_ms`.

        A device on which a user logged in is omitted.
        """
        output = np.empty(self.heap_bytes, np.uint8)
        size = updates.write_person_ids(self._table, kind, now_ms - self.retention_ms, output)
        return sorted(decode_lines(output[:size].data))

    def expire_entries(self, partition: int, now_ms: int) -> None:
        """Free the entries expired at `now_ms` in the next small part of `partition`."""
        start = self._expiry_offsets[partition]
        stop = self._expire_buckets(
            partition, start, _EXPIRY_STEP_BUCKETS, now_ms - self.retention_ms
        )
        self._expiry_offsets[partition] = stop % self._count_buckets(partition)

    def drop_partition(self, partition: int) -> Iterator[None]:
        """Remove the profiles of `partition`, yielding after every few milliseconds of work."""
        for start in range(0, self._count_buckets(partition), _DROP_STEP_BUCKETS):
            self._expire_buckets(partition, start, _DROP_STEP_BUCKETS, _LATEST_MS)
            yield

    def _count_buckets(self, partition: int) -> int:
        last_bucket: int = self._last_buckets.item(partition)
        return last_bucket + 1

    def _expire_buckets(self, partition: int, start: int, count: int, cutoff_ms: int) -> int:
        """Expire `count` buckets of `partition` from its `start`; return the index after them."""
        first_bucket = partition * self._buckets_per_partition
        stop = min(start + count, self._count_buckets(partition))
        self._reserve_bytes(_EXPIRY_STEP_BUCKETS * MAX_NODE_BYTES)
        self._expire_entries(self._table, first_bucket + start, first_bucket + stop, cutoff_ms)
        return stop

    def _reserve_bytes(self, byte_count: int) -> None:
        if self._heap.reserve_rows(self.heap_bytes + byte_count):
            self._table = self._table._replace(data=self._heap.array)


def _report_damaged(values: list[bytes]) -> None:
    # Text starts with a printable character, and is not a later format.
    versions = [value[0] for value in values if value and value[0] < ord(" ")]
    if (version := max(versions, default=0)) > entries.VERSION:
        raise InputError(
            f"a profile record has format {version}, and this release reads up to"
            f" {entries.VERSION}; upgrade yoda-stream"
        )
    log.warning("left out %d damaged profile records", len(values))
