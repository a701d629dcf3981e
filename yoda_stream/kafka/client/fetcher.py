"""Fetches committed records in bulk, from offsets that the caller manages."""

import asyncio
import functools
import itertools
import logging
import operator
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

import msgspec
from aiokafka import TopicPartition, errors

from yoda_stream.errors import BrokerError
from yoda_stream.kafka.client.cluster import (
    BACKOFF_S,
    EARLIEST,
    LATEST,
    Cluster,
    ConnectionGroup,
    format_partition,
    raise_for_error_code,
)
from yoda_stream.kafka.client.cursor import Cursor
from yoda_stream.kafka.client.fetch_session import FetchSession
from yoda_stream.kafka.client.pacing import FetchPacer
from yoda_stream.kafka.protocol.decompression import (
    FETCH_BUDGET_BYTES,
    RejectionHandler,
)
from yoda_stream.kafka.protocol.requests import (
    FetchLimits,
    FetchResponse,
)

_LONG_POLL = FetchLimits(wait_ms=250, min_bytes=1, max_bytes=512 << 10, partition_bytes=256 << 10)
_LONG_POLL_BY_GROUP = {
    # A newly assigned partition waits for the fetch in flight, but the catalog has only one.
    ConnectionGroup.CATALOG: _LONG_POLL._replace(wait_ms=1000),
    # The batch that a limit cuts off is fetched again, and those of a changelog are large.
    ConnectionGroup.RESTORE: _LONG_POLL._replace(max_bytes=1 << 20, partition_bytes=1 << 20),
}
_LINGER_BYTES = 64 << 10
"""A lingering fetch returns as soon as it has this much, so a backlog never waits."""
_COMPACTED_TOPIC_GROUPS = (ConnectionGroup.CATALOG, ConnectionGroup.RESTORE)
_STALE_REVISION = -1

# These keep loops over all partitions out of the interpreter.
_get_batches = operator.attrgetter("batches")
_get_end = operator.attrgetter("end")
_get_fetch_offset = operator.attrgetter("fetch_offset")

log = logging.getLogger(__name__)


@dataclass(eq=False, slots=True)
class _Leader:
    """The broker `node_id`, and by number the `cursors` of the partitions that it leads."""

    node_id: int
    topic: str
    pacer: FetchPacer
    session: FetchSession
    cursors: dict[int, Cursor] = field(default_factory=dict)
    """Without a session, the broker fills a response in this order."""
    is_busy: bool = False
    """Whether it has a fetch in flight, or is waiting to retry one."""


class _Fetch(msgspec.Struct, gc=False):
    """One request to `leader`. `cursors` and `offsets` are by partition number."""

    leader: _Leader
    request_time: float
    cursors: dict[int, Cursor]
    offsets: dict[int, int]


class Fetcher:
    """Fetches one topic from `cluster` on `connection_group`.

    At most one response for each broker is buffered, so a slow reader uses bounded memory. `on_gap`
    receives the number of offsets that expired before they were read. `linger_s` is the interval
    of a `FetchPacer`.
    """

    def __init__(
        self,
        cluster: Cluster,
        connection_group: ConnectionGroup,
        on_gap: Callable[[int], None] = lambda _: None,
        linger_s: float = 0,
    ) -> None:
        self._cluster = cluster
        self._connection_group = connection_group
        self._reads_compacted_topic = connection_group in _COMPACTED_TOPIC_GROUPS
        self._long_poll = _LONG_POLL_BY_GROUP.get(connection_group, _LONG_POLL)
        self._on_gap = on_gap
        self.on_rejection: RejectionHandler | None = None
        """Called for each batch that is skipped because it exceeds the decompression limits."""
        self.on_records: Callable[[list[Cursor]], bool] | None = None
        """Takes records from the ready cursors as a response arrives, without a task switch.

        If it takes them all and returns True, fetching continues and `poll` keeps waiting.
        """
        self._cursors: dict[int, Cursor] = {}
        """By partition number; those that received records last come last."""
        self._leaders: dict[int, _Leader] = {}
        self._grouped_revision = _STALE_REVISION
        self._linger_s = linger_s
        self._failure: Exception | None = None
        self._changed = asyncio.Event()

    def assign_partition(self, partition: TopicPartition, offset: int) -> Cursor:
        """Start reading `partition` at `offset`, and return its cursor."""
        cursor = self._cursors[partition.partition] = Cursor(partition, offset)
        self._grouped_revision = _STALE_REVISION
        self.interrupt_poll()
        return cursor

    def unassign_partition(self, cursor: Cursor) -> None:
        """Stop reading for `cursor`, which keeps its position and drops its buffered batches."""
        if self._is_assigned(cursor):
            del self._cursors[cursor.partition.partition]
            self._grouped_revision = _STALE_REVISION
            cursor.fetch_offset = cursor.position
            cursor.batches.clear()
            self.interrupt_poll()

    def interrupt_poll(self) -> None:
        """Make a waiting `poll` return."""
        self._changed.set()

    async def poll(self) -> list[Cursor]:
        """Return the cursors with buffered records; the list is empty after an empty fetch."""
        if self._failure:
            raise self._failure
        self._start_fetches()
        if not (ready := self._get_ready_cursors()):
            self._changed.clear()
            await self._changed.wait()
            ready = self._get_ready_cursors()
        return ready

    async def watch_end_offsets(self, interval_s: float = 1) -> None:
        """Every `interval_s`, refresh `end` of the cursors not fetched since, to expose lag."""
        while True:
            interval_start = time.monotonic()
            await asyncio.sleep(interval_s)
            for cursor in [
                cursor for cursor in self._cursors.values() if cursor.requested_at < interval_start
            ]:
                cursor.end = await self._cluster.fetch_offset(cursor.partition, LATEST)

    def close(self) -> None:
        """Stop reading. The responses to the fetches in flight are ignored."""
        self._cursors.clear()
        self._grouped_revision = _STALE_REVISION

    def _is_assigned(self, cursor: Cursor) -> bool:
        return self._cursors.get(cursor.partition.partition) is cursor

    def _get_ready_cursors(self) -> list[Cursor]:
        now = time.monotonic()
        buffered = filter(_get_batches, self._cursors.values())
        return [cursor for cursor in buffered if now < cursor.lease_end]

    def _group_cursors(self) -> None:
        self._grouped_revision = self._cluster.metadata_revision
        for leader in self._leaders.values():
            leader.cursors = {}  # A fetch in flight keeps the previous ones.
        for number, cursor in self._cursors.items():
            node_id = self._cluster.get_leader(cursor.partition)
            if node_id not in self._leaders:
                # A session would omit the empty responses by which a trailing gap is detected.
                session = FetchSession(is_enabled=not self._reads_compacted_topic)
                pacer = FetchPacer(self._linger_s)
                self._leaders[node_id] = _Leader(node_id, cursor.partition.topic, pacer, session)
            self._leaders[node_id].cursors[number] = cursor

    def _start_fetches(self) -> bool:
        """Fetch from each idle broker that has no ready cursor; return whether none is ready."""
        if self._grouped_revision != self._cluster.metadata_revision:
            self._group_cursors()
        is_drained = True
        now = time.monotonic()
        for leader in self._leaders.values():
            cursors = leader.cursors
            if any(map(_get_batches, cursors.values())):
                if any(cursor.batches and now < cursor.lease_end for cursor in cursors.values()):
                    is_drained = False
                    continue
                cursors = {number: each for number, each in cursors.items() if not each.batches}
            if cursors and not leader.is_busy:
                self._send_fetch(leader, cursors, now)
        return is_drained

    def _send_fetch(self, leader: _Leader, cursors: dict[int, Cursor], now: float) -> None:
        limits = self._long_poll
        if min(map(_get_end, cursors.values())) < 0:
            limits = limits._replace(wait_ms=0)
            leader.session.restart_session()  # Only a full response has every partition's end.
        elif linger_ms := leader.pacer.compute_linger_ms(now):
            limits = FetchLimits(linger_ms, _LINGER_BYTES, limits.max_bytes, limits.partition_bytes)
        offsets = dict(zip(cursors, map(_get_fetch_offset, cursors.values()), strict=True))
        request = leader.session.build_request(leader.topic, offsets, limits)
        on_result = functools.partial(self._handle_result, _Fetch(leader, now, cursors, offsets))
        leader.is_busy = True
        self._cluster.submit_request(leader.node_id, request, self._connection_group, on_result)

    def _handle_result(self, fetch: _Fetch, result: FetchResponse | Exception) -> None:
        leader = fetch.leader
        recovery = None
        try:
            if not self._cursors:
                leader.session.restart_session()
            elif isinstance(result, Exception):
                raise result
            elif result.error_code and leader.session.is_incremental:  # The broker evicted it.
                leader.session.restart_session()
            else:
                recovery = self._apply_response(fetch, result)
        except Exception as error:
            leader.session.restart_session()
            recovery = self._cluster.prepare_retry(error)
        if recovery:
            self._cluster.run_in_background(
                recovery, functools.partial(self._release_leader, leader)
            )
        else:
            self._release_leader(leader, None)

    def _release_leader(self, leader: _Leader, fatal_error: Exception | None) -> None:
        if fatal_error:
            self._failure = fatal_error
        else:
            leader.is_busy = False
            on_records = self.on_records
            if on_records and on_records(self._get_ready_cursors()) and self._start_fetches():
                return
        self.interrupt_poll()

    def _apply_response(
        self, fetch: _Fetch, response: FetchResponse
    ) -> Coroutine[Any, Any, None] | None:
        """Buffer the records in `response`; return what must run before the next fetch, if any."""
        leader = fetch.leader
        raise_for_error_code(response.error_code, leader.topic)
        leader.session.record_response(response)
        assigned = self._cursors
        request_time = fetch.request_time
        failed = {}
        behind = []
        budget_bytes = FETCH_BUDGET_BYTES
        record_count = 0
        has_data = False
        for number, code, end, aborted, data in response.partitions:
            cursor = fetch.cursors[number]
            offset = cursor.fetch_offset
            # Since the request, the cursor may have been unassigned or served by a new leader.
            if offset != fetch.offsets[number] or assigned.get(number) is not cursor:
                continue
            if code:
                failed[cursor] = code
                continue
            cursor.end = end
            cursor.requested_at = request_time
            if data and budget_bytes > 0:
                has_data = True
                budget_bytes = cursor.append_committed_batches(
                    data, aborted, budget_bytes, self.on_rejection
                )
                record_count += cursor.fetch_offset - offset
                if cursor.fetch_offset != offset:
                    assigned[number] = assigned.pop(number)
                    fetch.cursors[number] = fetch.cursors.pop(number)
            elif offset < end and self._reads_compacted_topic:
                behind.append(cursor)
        # A session's response omits the unchanged partitions, and a throttled one omits all.
        if response.session_id and not response.throttle_time_ms:
            for cursor in itertools.filterfalse(failed.__contains__, fetch.cursors.values()):
                cursor.requested_at = request_time
        leader.pacer.record_response(record_count, time.monotonic())
        if failed:
            return self._recover_partitions(failed)
        return self._skip_trailing_gaps(behind) if behind and not has_data else None

    async def _recover_partitions(self, failed: dict[Cursor, int]) -> None:
        try:
            for cursor, code in failed.items():
                if code == errors.OffsetOutOfRangeError.errno:
                    await self._skip_gap(cursor)
                else:
                    raise_for_error_code(code, format_partition(cursor.partition))
        except errors.KafkaError as error:
            await self._cluster.prepare_retry(error)

    async def _skip_trailing_gaps(self, cursors: list[Cursor]) -> None:
        """Move `cursors`, which fetched nothing, past offsets that log compaction has removed."""
        for cursor in cursors:
            if cursor.trailing_gap.record_empty_fetch(cursor.fetch_offset):
                cursor.fetch_offset = cursor.end
        await asyncio.sleep(BACKOFF_S)  # The broker does not delay such a response.

    async def _skip_gap(self, cursor: Cursor) -> None:
        earliest = await self._cluster.fetch_offset(cursor.partition, EARLIEST)
        location = format_partition(cursor.partition)
        gap = earliest - cursor.fetch_offset
        if gap < 0:
            raise BrokerError(
                f"{location} ends before our offset {cursor.fetch_offset}: it was recreated or lost"
                " data; restart, and if that fails again, reset the group's offsets to its end"
            )
        if gap and self._is_assigned(cursor):
            details = {"partition": location, "offset": cursor.fetch_offset, "gap": gap}
            log.error("records aged out unread; going on from the oldest left", extra=details)
            self._on_gap(gap)
            cursor.fetch_offset = earliest
