"""Finds the stored records of data subjects, for `forget` and `export`."""

import collections
import contextlib
from collections.abc import AsyncIterator, Collection
from dataclasses import dataclass, field
from typing import Self

from aiokafka import AIOKafkaConsumer, TopicPartition

from yoda_stream.engine.profiles.entries import decode_entry
from yoda_stream.engine.sessions.frames import SessionSummary, summarize_records
from yoda_stream.experiments.outcomes import decode_record
from yoda_stream.kafka.admin.topics import TopicNames, has_topic
from yoda_stream.kafka.client.bulk_read import list_partitions
from yoda_stream.kafka.client.bulk_scan import (
    PartitionScanner,
    encode_patterns,
    fetch_offset_range,
    open_scanner,
)
from yoda_stream.kafka.client.factory import open_consumer
from yoda_stream.kafka.protocol.headers import IMPORT_HEADER
from yoda_stream.kafka.protocol.record_batches import RecordTable
from yoda_stream.kafka.stores.history import get_session_id
from yoda_stream.kafka.stores.profile_selector import ProfileSelector
from yoda_stream.settings import Settings


@dataclass(frozen=True)
class Subjects:
    """The ids of the people whom a request is about."""

    session_ids: set[str] = field(default_factory=set)
    visitor_ids: set[str] = field(default_factory=set)
    user_ids: set[str] = field(default_factory=set)


class SubjectFinder:
    """Searches the topics `names` for `subjects` with `scanner`; `optional_topics` exist.

    Only records whose bytes contain one of the ids are decoded. `consumer` looks up offsets.
    """

    def __init__(
        self,
        consumer: AIOKafkaConsumer,
        scanner: PartitionScanner,
        names: TopicNames,
        optional_topics: Collection[str],
        subjects: Subjects,
    ) -> None:
        self.consumer = consumer
        self.session_ids = set(subjects.session_ids)
        """The requested session ids, and those that the searches so far link to `subjects`."""
        self.found = Subjects()
        """The ids in the matching records so far."""
        self.has_profiles = names.profiles in optional_topics
        self._has_outcomes = names.outcomes in optional_topics
        self._scanner = scanner
        self._names = names
        self._subjects = subjects

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, settings: Settings, subjects: Subjects) -> AsyncIterator[Self]:
        """Yield a finder of `subjects` in the topics of `settings`."""
        names = TopicNames.from_settings(settings)
        optional = names.outcomes, names.profiles
        existing = [name for name in optional if await has_topic(settings, name)]
        async with (
            open_consumer(settings) as consumer,
            open_scanner(settings, [names.sessions, names.history, *existing]) as scanner,
        ):
            yield cls(consumer, scanner, names, existing, subjects)

    async def resolve_session_ids(self) -> None:
        """Add the sessions of the visitors and users to `session_ids`.

        Profiles and outcomes may know sessions that history no longer has. Only profiles know the
        anonymous sessions that joined a user.
        """
        subjects = self._subjects
        if not subjects.visitor_ids and not subjects.user_ids:
            return
        await self.find_profile_records(Subjects(set(), subjects.visitor_ids, subjects.user_ids))
        await self.find_outcome_records()
        await self.find_session_records()

    async def find_profile_records(self, subjects: Subjects) -> dict[bytes, bytes]:
        """Return the profile records of `subjects` by key."""
        if not self.has_profiles:
            return {}
        selector = self.create_profile_selector(subjects)
        records = await selector.select_records()
        self.found.user_ids.update(selector.matched_user_ids)
        self.found.visitor_ids.update(selector.matched_visitor_ids)
        for value in records.values():
            with contextlib.suppress(ValueError):  # A damaged record names no session.
                _, size = decode_entry(value)
                if session_id := value[size:].decode():
                    self._add_match(session_id, (), ())
        return records

    def create_profile_selector(self, subjects: Subjects) -> ProfileSelector:
        """Return a selector of the profile records of `subjects`."""
        return ProfileSelector(
            self.consumer,
            self._scanner,
            self._names.profiles,
            subjects.session_ids,
            subjects.visitor_ids,
            subjects.user_ids,
        )

    async def find_outcome_records(self) -> dict[bytes, bytes]:
        """Return the matching records of the outcomes topic by key."""
        if not self._has_outcomes:
            return {}
        partition = TopicPartition(self._names.outcomes, 0)
        patterns = self._collect_patterns()
        selected: dict[bytes, bytes] = {}
        # A key holds no id, so only a second search finds the tombstones of the first's matches.
        for _ in range(2):
            async for records in self._search_partition(partition, patterns):
                for key, value in records.get_pairs():
                    if key and not value:
                        selected.pop(key, None)
                    elif key and value:
                        record = decode_record(value)
                        if self._match_ids(record.session_id, record.visitor_ids, record.user_ids):
                            selected[key] = value
            patterns = self._collect_patterns() | set(selected)
        return selected

    async def find_session_records(self) -> dict[TopicPartition, dict[bytes, bytes]]:
        """Return the matching records of the sessions and history topics, by partition and key.

        Replaced and deleted records count for the ids: they too link a person to a session id.
        The result is exact for the `session_ids` known at the call, so resolve those first.
        Live sessions are read first, so a session that ends meanwhile is not missed.
        """
        selected: dict[TopicPartition, dict[bytes, bytes]] = collections.defaultdict(dict)
        for topic in (self._names.sessions, self._names.history):
            for partition in await list_partitions(self.consumer, topic):
                async for records in self._search_partition(partition, self._collect_patterns()):
                    self._select_sessions(records, topic, selected[partition])
        return selected

    def _collect_patterns(self) -> set[bytes]:
        """Return the byte strings of the ids. Keys, and so tombstones, hold session ids as text."""
        person_ids = self._subjects.visitor_ids | self._subjects.user_ids
        return encode_patterns(person_ids) | encode_patterns(self.session_ids, as_text=True)

    async def _search_partition(
        self, partition: TopicPartition, patterns: set[bytes]
    ) -> AsyncIterator[RecordTable]:
        start, stop = await fetch_offset_range(self.consumer, partition)
        async for records in self._scanner.search_records(partition, start, stop, patterns):
            yield records

    def _select_sessions(
        self, records: RecordTable, topic: str, selected: dict[bytes, bytes]
    ) -> None:
        """Apply the matching `records` of `topic`, and their tombstones, to `selected`."""
        pairs = records.get_pairs()
        imported_indexes = {index for index, _ in records.find_headers(IMPORT_HEADER[0])}
        values = {index: value for index, (_, value) in enumerate(pairs) if value}
        summaries = summarize_records(list(values.values()))
        if len(summaries) < len(values):  # A damaged record matches by its key alone.
            values = {index: value for index, value in values.items() if summarize_records([value])}
        matching_indexes = {
            index
            for index, session in zip(values, summaries, strict=True)
            if self._match_session(session, index in imported_indexes)
        }
        for index, (key, value) in enumerate(pairs):
            if not key:
                continue
            if value is None:
                selected.pop(key, None)
            elif index in matching_indexes or (
                topic == self._names.history
                and get_session_id(key).decode(errors="replace") in self.session_ids
            ):
                selected[key] = value

    def _match_session(self, session: SessionSummary, is_imported: bool) -> bool:
        user_ids = session.user_ids
        # An imported table may have its user id only as the session id.
        is_user_id = not user_ids and session.session_id in self._subjects.user_ids
        if is_user_id and is_imported:
            user_ids = (session.session_id,)
        return self._match_ids(session.session_id, (session.visitor_id,), user_ids)

    def _match_ids(
        self, session_id: str, visitor_ids: Collection[str], user_ids: Collection[str]
    ) -> bool:
        """Return whether a record with these ids matches, and note them if it does."""
        is_match = (
            session_id in self.session_ids
            or not self._subjects.visitor_ids.isdisjoint(visitor_ids)
            or not self._subjects.user_ids.isdisjoint(user_ids)
        )
        if is_match:
            self._add_match(session_id, visitor_ids, user_ids)
        return is_match

    def _add_match(
        self, session_id: str, visitor_ids: Collection[str], user_ids: Collection[str]
    ) -> None:
        self.session_ids.add(session_id)
        self.found.session_ids.add(session_id)
        self.found.visitor_ids.update(visitor_ids)
        self.found.user_ids.update(user_ids)
