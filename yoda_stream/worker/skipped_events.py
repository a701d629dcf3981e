"""Counts of the events that a worker skipped, for the console."""

import msgspec

from yoda_stream.common.clock import get_epoch_ms

_MAX_ENTRIES = 50


class SkipCount(msgspec.Struct):
    """The number of events of one topic that were skipped for one reason."""

    topic: str
    reason: str
    count: int = 0
    ts: int = 0
    """The time of the latest skip, in epoch milliseconds."""


class SkippedEventCounter:
    """Counts skipped events by topic and reason, evicting the least recently updated entry."""

    def __init__(self) -> None:
        self._entries: dict[tuple[str, str], SkipCount] = {}

    def record_skip(self, topic: str, reason: str) -> None:
        """Count an event of `topic` that was skipped for `reason`."""
        entry = self._entries.pop((topic, reason), None) or SkipCount(topic, reason)
        entry.count += 1
        entry.ts = get_epoch_ms()
        self._entries[topic, reason] = entry
        if len(self._entries) > _MAX_ENTRIES:
            del self._entries[next(iter(self._entries))]

    def list_counts(self) -> list[SkipCount]:
        """Return the entries, least recently updated first."""
        return list(self._entries.values())
