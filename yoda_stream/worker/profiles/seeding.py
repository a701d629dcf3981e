"""Building profiles from the sessions that reached history while profiles were not kept."""

from collections.abc import AsyncIterator

import numpy as np

from yoda_stream.engine.profiles.builder import SessionEntries
from yoda_stream.engine.profiles.entries import ProfileRecord
from yoda_stream.kafka.client.cluster import LATEST, Cluster
from yoda_stream.kafka.client.partition_reader import read_partition
from yoda_stream.kafka.client.types import TopicPartition
from yoda_stream.kafka.protocol.headers import SEEDED_HEADER
from yoda_stream.kafka.protocol.record_batches import OFFSET, TIME_MS, VALUE_SIZE


async def build_seed_records(
    cluster: Cluster, partition: TopicPartition, stop: int
) -> AsyncIterator[list[ProfileRecord]]:
    """Yield the profile records of the history `partition` in `cluster`, up to offset `stop`.

    Each ages from the time that its session was appended. Erased sessions are omitted, and so are
    those that an import has already added.
    """
    tombstone_offsets: dict[bytes | None, int] = {}
    has_sessions = False
    end = await cluster.fetch_offset(partition, LATEST)
    async for records in read_partition(cluster, partition, end):
        is_tombstone = records.table[VALUE_SIZE] < 0
        unseeded_count = len(is_tombstone) - len(records.find_headers(SEEDED_HEADER))
        has_sessions |= unseeded_count > 0
        if is_tombstone.any():
            tombstones = records._replace(table=records.table[:, is_tombstone])
            offsets = tombstones.table[OFFSET].tolist()
            keys = [key for key, _ in tombstones.get_pairs()]
            tombstone_offsets.update(zip(keys, offsets, strict=True))
    if not has_sessions:
        return
    for build_records in (SessionEntries.build_logins, SessionEntries.build_entries):
        async for records in read_partition(cluster, partition, stop):
            seeded = {index for index, _ in records.find_headers(SEEDED_HEADER)}
            offsets = records.table[OFFSET].tolist()
            sessions = {
                index: (key, value)
                for index, (key, value) in enumerate(records.get_pairs())
                if key
                and value
                and index not in seeded
                and tombstone_offsets.get(key, -1) < offsets[index] < stop
            }
            entries = SessionEntries(list(sessions.values()))
            indexes = np.array(list(sessions), np.int64)[entries.valid_indexes]
            yield build_records(entries, records.table[TIME_MS, indexes])
