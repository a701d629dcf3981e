"""`ProfileExchange`: sends lookups, snapshots and entries to the partitions that they are for."""

import collections
from collections.abc import Sequence

import numpy as np

from yoda_stream.engine.profiles.entries import ProfileRecord
from yoda_stream.engine.profiles.lookups import INVALID_LOOKUP, partition_lookups
from yoda_stream.engine.profiles.store import group_records
from yoda_stream.engine.profiles.tracker import ProfileTracker
from yoda_stream.kafka.admin.topics import TopicNames
from yoda_stream.kafka.client.producer import BatchProducer
from yoda_stream.kafka.protocol.profile_messages import (
    LOOKUP_HEADER,
    SNAPSHOT_HEADER,
    encode_messages,
)


class ProfileExchange:
    """Queues records of `tracker` on `producer`, for the topics `names`.

    Each commit flushes `producer` first, so they are delivered at least once. A repeat is harmless.
    """

    def __init__(self, tracker: ProfileTracker, producer: BatchProducer, names: TopicNames) -> None:
        self._tracker = tracker
        self._producer = producer
        self._names = names

    def send_lookups(self) -> None:
        """Send the tracker's `remote_lookups` to the partitions of their profiles."""
        if lookups := self._tracker.remote_lookups:
            self._send_messages(LOOKUP_HEADER, lookups)
            lookups.clear()

    def answer_lookups(self, lookups: Sequence[bytes], now_ms: int) -> None:
        """Send a snapshot as of `now_ms` to the session of each of `lookups` that finds entries."""
        store = self._tracker.store
        partitions = partition_lookups(lookups, store.partition_count)
        valid = [lookups[index] for index in np.flatnonzero(partitions != INVALID_LOOKUP).tolist()]
        replies = store.answer_lookups(valid, np.full(len(valid), now_ms))
        self._send_messages(SNAPSHOT_HEADER, list(filter(None, replies)))

    def send_entries(self, records: Sequence[ProfileRecord]) -> None:
        """Send `records` to the profiles topic, outside any transaction."""
        for partition, group in group_records(records, self._tracker.store.partition_count).items():
            keys, values = zip(*group, strict=True)
            self._producer.send_records(self._names.profiles, partition, keys, values)

    def _send_messages(self, header: str, messages: Sequence[bytes]) -> None:
        partition_count = self._tracker.store.partition_count
        partitions = partition_lookups(messages, partition_count, header == SNAPSHOT_HEADER)
        groups = collections.defaultdict(list)
        for partition, message in zip(partitions.tolist(), messages, strict=True):
            groups[partition].append(message)
        for partition, group in groups.items():
            values = list(encode_messages(group))
            keys = [b""] * len(values)
            headers = [[(header, b"1")]] * len(values)
            self._producer.send_records(self._names.clicks, partition, keys, values, headers)
