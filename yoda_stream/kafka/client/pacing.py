"""Decides how long a broker collects records before it answers a fetch.

A batch has a fixed cost of many times one click's. Above one record for each interval, fetching
once an interval therefore saves CPU; below that rate it would only add latency.
"""

_RATE_WINDOW_S = 0.1


class FetchPacer:
    """Spaces the responses of one broker `interval_s` apart while its records arrive faster."""

    def __init__(self, interval_s: float) -> None:
        self._interval_s = interval_s
        self._records_per_s = 0.0
        self._response_time = 0.0

    def record_response(self, record_count: int, now: float) -> None:
        """Record a response with `record_count` records at the monotonic time `now`."""
        decay = max(0, 1 - (now - self._response_time) / _RATE_WINDOW_S)
        self._records_per_s = self._records_per_s * decay + record_count / _RATE_WINDOW_S
        self._response_time = now

    def compute_linger_ms(self, now: float) -> int:
        """Return how long a fetch sent at the monotonic time `now` should collect records, or 0."""
        if self._records_per_s * self._interval_s <= 1:
            return 0
        return max(0, round(1000 * (self._response_time + self._interval_s - now)))
