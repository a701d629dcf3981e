"""Which profiles a read request uses."""

from collections.abc import Mapping, Sequence

import numpy as np

from yoda_stream.engine.profiles.cells import NO_REPLIES, Replies
from yoda_stream.engine.profiles.lookups import Person, build_lookups, partition_lookups
from yoda_stream.engine.profiles.tracker import ProfileMode, ProfileTracker
from yoda_stream.engine.requests import RecommendRequest
from yoda_stream.engine.sessions.store import SessionStore
from yoda_stream.kernels.array_types import Int64Array


class RequestProfiles:
    """Loads the `cells` of `tracker` for requests, which may name a live one of `sessions`."""

    def __init__(self, tracker: ProfileTracker, sessions: SessionStore) -> None:
        self._tracker = tracker
        self._sessions = sessions

    def list_remote_lookups(self, request: RecommendRequest) -> list[tuple[int, bytes]]:
        """Return the partition and lookup of each profile of `request` that is not held here."""
        tracker = self._tracker
        person = request.get_person()
        if not person or tracker.mode != ProfileMode.PARTITIONED or tracker.is_loaded.all():
            return []
        slot = 0 if request.session_id is None else self._sessions.find_slot(request.session_id)
        if self._reads_snapshot(request, slot):
            return []
        lookups = build_lookups(*person)
        partitions = partition_lookups(lookups, tracker.store.partition_count).tolist()
        pairs = zip(partitions, lookups, strict=True)
        return [pair for pair in pairs if not tracker.is_loaded[pair[0]]]

    def load_requests(self, requests: Sequence[RecommendRequest], slots: Int64Array) -> None:
        """Load for each of `requests` its session's snapshot, or else its person's profiles.

        `slots` (int64[n]) has the live session of each, or 0. Only the last request may have
        `remote_replies`.
        """
        people = {}
        skipped_indexes = []
        for index, request in enumerate(requests):
            person = request.get_person()
            if not request.consent:
                skipped_indexes.append(index)
            elif person and not self._reads_snapshot(request, slots[index]):
                skipped_indexes.append(index)
                people[index] = person
        if self._tracker.mode == ProfileMode.OFF:
            slots = np.zeros_like(slots)
        elif skipped_indexes:
            slots = slots.copy()
            slots[skipped_indexes] = 0
        replies = self._read_replies(people, requests[-1].remote_replies) if people else NO_REPLIES
        self._tracker.cells.load_snapshots(slots, replies)

    def load_people(self, people: Sequence[Person], times_ms: Int64Array | None) -> None:
        """Load the profiles of `people`; with `times_ms` (int64[n]), as they were at that time."""
        replies = self._read_replies(dict(enumerate(people)), (), times_ms)
        self._tracker.cells.load_snapshots(np.zeros(len(people), np.int64), replies)

    def _read_replies(
        self,
        people: Mapping[int, Person],
        remote_replies: Sequence[bytes],
        times_ms: Int64Array | None = None,
    ) -> Replies:
        """Return the replies for `people`, by query; `remote_replies` are for the last."""
        tracker = self._tracker
        lookups: list[bytes] = []
        queries: list[int] = []
        for query, person in people.items():
            lookups += build_lookups(*person)
            queries += [query] * (len(lookups) - len(queries))
        if times_ms is None:
            replies = tracker.store.answer_lookups(lookups, np.full(len(lookups), tracker.now_ms))
        else:
            replies = tracker.store.answer_lookups(
                lookups, times_ms[queries], hides_later_entries=True
            )
        if not tracker.is_loaded.all():
            partitions = partition_lookups(lookups, tracker.store.partition_count)
            for index in np.flatnonzero(~tracker.is_loaded[partitions]).tolist():
                replies[index] = b""
        replies += remote_replies
        queries += queries[-1:] * len(remote_replies)
        return Replies.from_values(replies, queries)

    def _reads_snapshot(self, request: RecommendRequest, slot: int) -> bool:
        """Return whether `slot` is live, and `request` says no more about its person than it."""
        if not slot or request.user_id is not None or self._tracker.mode == ProfileMode.OFF:
            return False
        header = self._sessions.store.headers[slot]
        knows_visitor = header["visitor_bytes"] or request.visitor_id == request.session_id
        return bool(header["event_count"] and knows_visitor)
