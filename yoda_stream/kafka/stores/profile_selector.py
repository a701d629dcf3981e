"""Finds the records of the profiles topic that are about some people."""

import collections
from collections.abc import Collection, Iterable

from aiokafka import AIOKafkaConsumer, TopicPartition

from yoda_stream.engine.profiles import entries
from yoda_stream.engine.profiles.entries import ID_BYTES, NO_USER, USER, VISITOR
from yoda_stream.kafka.client.bulk_read import list_partitions
from yoda_stream.kafka.client.bulk_scan import PartitionScanner, fetch_offset_range


class ProfileSelector:
    """Searches the profiles `topic` with `scanner`; `consumer` looks up its offsets.

    It finds the profiles of `visitor_ids` and `user_ids`, the users' logins and sessions on their
    devices with the anonymous entries that these joined, the sessions `session_ids`, and every
    copy of all those.
    """

    def __init__(
        self,
        consumer: AIOKafkaConsumer,
        scanner: PartitionScanner,
        topic: str,
        session_ids: Iterable[str] = (),
        visitor_ids: Iterable[str] = (),
        user_ids: Collection[str] = (),
    ) -> None:
        self.matched_user_ids: set[str] = set()
        """Those of `user_ids` that a record names."""
        self.matched_visitor_ids: set[str] = set()
        """Those of `visitor_ids` that have a record."""
        self._consumer = consumer
        self._scanner = scanner
        self._topic = topic
        self._session_ids = set(map(str.encode, session_ids))
        self._users = {entries.encode_id(user_id): user_id for user_id in user_ids}
        self._profile_keys = {
            entries.build_profile_key(VISITOR, name): name for name in visitor_ids
        }
        self._entry_ids: set[bytes] = set()
        self._user_devices: set[bytes] = set()
        self._positions: dict[TopicPartition, int] = {}

    async def select_records(self) -> dict[bytes, bytes]:
        """Return the matching records by key. A later call reads only what was written since."""
        ranges = {}
        for partition in await list_partitions(self._consumer, self._topic):
            first, stop = await fetch_offset_range(self._consumer, partition)
            ranges[partition] = self._positions.get(partition, first), stop
            self._positions[partition] = stop
        # A match may link to records that were passed already, so search until no link is new.
        while True:
            patterns = self._collect_patterns()
            selected = await self._search_ranges(ranges, patterns)
            if patterns == self._collect_patterns():
                return selected

    def _collect_patterns(self) -> set[bytes]:
        """Return byte strings of which every matching record, and its tombstone, contains one."""
        return {
            *self._users,
            *self._profile_keys,
            *self._user_devices,
            *self._session_ids,
            *self._entry_ids,
        } - {b""}

    async def _search_ranges(
        self, ranges: dict[TopicPartition, tuple[int, int]], patterns: set[bytes]
    ) -> dict[bytes, bytes]:
        selected: dict[bytes, bytes] = {}
        device_records: dict[bytes, bytes] = {}
        for partition, (start, stop) in ranges.items():
            async for records in self._scanner.search_records(partition, start, stop, patterns):
                for key, value in records.get_pairs():
                    if not key:
                        continue
                    if not value:
                        selected.pop(key, None)
                        device_records.pop(key, None)
                        continue
                    if self._follow_links(key, value):
                        selected[key] = value
                    if key[:-ID_BYTES] in self._user_devices:
                        device_records[key] = value
        return selected | self._select_joined(device_records)

    def _follow_links(self, key: bytes, value: bytes) -> bool:
        """Return whether the record matches, and note what it links to."""
        try:
            entry, size = entries.decode_entry(value)
        except ValueError:
            return key[:-ID_BYTES] in self._profile_keys or key[1:-ID_BYTES] in self._users
        profile_key = key[:-ID_BYTES]
        session_id = value[size:]
        user = profile_key[1:] if key[0] == USER else entry.owner
        if profile_key in self._profile_keys:
            self.matched_visitor_ids.add(self._profile_keys[profile_key])
        if user in self._users:
            self.matched_user_ids.add(self._users[user])
            if entry.is_login:
                self._user_devices.add(profile_key)
        elif profile_key in self._profile_keys:
            if entry.is_login:  # The session itself is in the user's profile.
                self._session_ids.add(session_id)
        elif session_id not in self._session_ids and entry.entry_id not in self._entry_ids:
            return False
        self._entry_ids.add(entry.entry_id)
        return True

    def _select_joined(self, device_records: dict[bytes, bytes]) -> dict[bytes, bytes]:
        """Return the anonymous records whose next login is one of the users'.

        No worker may have copied them yet, and without that login they would join the next one.
        """
        entries_by_device = collections.defaultdict(list)
        for key, value in device_records.items():
            entries_by_device[key[:-ID_BYTES]].append((entries.decode_entry(value)[0], key))
        joined = {}
        for device_entries in entries_by_device.values():
            next_user = None
            for entry, key in sorted(device_entries, key=lambda pair: -pair[0].ts):
                if entry.is_login:
                    next_user = entry.owner
                elif entry.owner == NO_USER and next_user in self._users:
                    joined[key] = device_records[key]
        return joined
