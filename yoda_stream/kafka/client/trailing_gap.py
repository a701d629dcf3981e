"""Detects that log compaction has removed the last offsets of a partition.

A broker answers a fetch from such a gap with no batch, so the reader's position never reaches the
end. Tiered storage answers a slow read in the same way, so a worker never applies this to
`clicks` or to a source topic. Apache Kafka does not tier compacted topics.
"""

import time

MIN_DURATION_S = 3
_MIN_RESPONSES = 5


class TrailingGapDetector:
    """Counts the successful fetches that return nothing from one offset before the end."""

    def __init__(self) -> None:
        self._offset = -1
        self._start_time = 0.0
        self._response_count = 0

    def record_empty_fetch(self, offset: int) -> bool:
        """Record an empty response for `offset`, and return whether the gap is confirmed."""
        now = time.monotonic()
        if offset != self._offset:
            self._offset = offset
            self._start_time = now
            self._response_count = 0
        self._response_count += 1
        return self._response_count >= _MIN_RESPONSES and now - self._start_time >= MIN_DURATION_S
