"""`CommitTimer`: when a partition commits next."""

import asyncio
import time

_MAX_GROUPED_RECORDS = 32
_GROUP_PARTITIONS = 12
"""That many commits of `_MAX_GROUPED_RECORDS` each delay a click by a few milliseconds."""
_MAX_DEFERRALS = 4
_MAX_DEFERRED_RECORDS = 512
"""A transaction costs about as much CPU as 30 clicks do, so a larger one gains little."""
_TIMER_TOLERANCE_S = 0.005
"""The event loop's timers may fire early."""


class CommitTimer:
    """Fires every `interval_s` for `partition`, one of `partition_count`, and on request.

    Busy partitions commit at evenly spaced times, which keeps each pause short. Quiet ones commit
    in groups, which share their wake-ups and find the CPU's caches warm.
    """

    def __init__(self, interval_s: float, partition: int, partition_count: int) -> None:
        self._interval_s = interval_s
        self._own_phase_s = interval_s * partition / partition_count
        group_start = partition - partition % _GROUP_PARTITIONS
        self._group_phase_s = interval_s * group_start / partition_count
        self._is_requested = False
        self._is_due = asyncio.Event()
        self._had_records = False
        self._deferral_count = 0

    def request_commit(self) -> None:
        """Make the current or next `wait_until_due` return at once."""
        self._is_requested = True
        self._is_due.set()

    def compute_delay_s(self, record_count: int, now: float) -> float:
        """Return the time from `now` to the next commit, after an interval of `record_count`."""
        is_busy = record_count > _MAX_GROUPED_RECORDS
        phase_s = self._own_phase_s if is_busy else self._group_phase_s
        return _TIMER_TOLERANCE_S + (phase_s - now - _TIMER_TOLERANCE_S) % self._interval_s

    def defer_commit(self, record_count: int, uncommitted_count: int) -> bool:
        """Return whether a due commit of `uncommitted_count` records should wait one more interval.

        `record_count` of them came in the last interval. Only a light, steady flow is deferred: its
        first interval is committed at once, and so is the first without a record.
        """
        is_steady = self._had_records and record_count > 0
        self._had_records = record_count > 0
        is_deferred = (
            is_steady
            and uncommitted_count < _MAX_DEFERRED_RECORDS
            and self._deferral_count < _MAX_DEFERRALS
        )
        self._deferral_count = self._deferral_count + 1 if is_deferred else 0
        return is_deferred

    async def wait_until_due(self, record_count: int) -> bool:
        """Wait after an interval of `record_count` records; return whether that was cut short."""
        delay_s = self.compute_delay_s(record_count, time.monotonic())
        timer = asyncio.get_running_loop().call_later(delay_s, self._is_due.set)
        try:
            await self._is_due.wait()
        finally:
            timer.cancel()
        self._is_due.clear()
        is_requested = self._is_requested
        self._is_requested = False
        return is_requested
