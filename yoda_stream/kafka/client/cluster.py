"""Routes the worker's requests to partition leaders and coordinators.

aiokafka supplies the connections, metadata and record codec. Its consumer and producer are not
used: they cost several microseconds a record, and retry silently where a worker must report an
outage or a deleted topic.
"""

import asyncio
import enum
import functools
import logging
import math
import time
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, NamedTuple

from aiokafka import AIOKafkaClient, TopicPartition, errors
from aiokafka.client import CoordinationType
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.protocol.offset import OffsetRequest

from yoda_stream.errors import BrokerError
from yoda_stream.kafka.client.waiting import REPORT_INTERVAL_S
from yoda_stream.kafka.compat.client_patches import get_usable_connection
from yoda_stream.kafka.compat.connection import ResultCallback
from yoda_stream.kafka.protocol.raw_request import RawRequest

EARLIEST = -2
LATEST = -1
BACKOFF_S = 0.1
_BUSY_BACKOFF_S = 0.02
_CONSUMER_REPLICA_ID = -1
_READ_UNCOMMITTED = 0
_NO_LEADER = -1
_TRANSIENT_ERRORS = (
    errors.BrokerNotAvailableError,
    errors.ReplicaNotAvailableError,
    errors.StaleLeaderEpochCodeError,
    errors.UnknownError,
)
"""These occur during leader changes, but aiokafka marks them as fatal or lacks their codes."""
_CONNECTION_ERRORS = (
    errors.KafkaConnectionError,
    errors.NodeNotReadyError,
    errors.RequestTimedOutError,
)

log = logging.getLogger(__name__)


class Coordinator(NamedTuple):
    """Identifies the coordinator of a consumer group or of a transactional id."""

    kind: CoordinationType
    key: str


class _ListedOffset(NamedTuple):
    error_code: int
    offset: int


class ConnectionGroup(enum.StrEnum):
    """Selects a connection. A broker serves each in order, so each task has a separate one."""

    CLICKS = enum.auto()
    CATALOG = enum.auto()
    PROFILES = enum.auto()
    RESTORE = enum.auto()
    SEND = enum.auto()
    COMMIT = enum.auto()


def raise_for_error_code(code: int, location: object) -> None:
    """Raise the Kafka error for a nonzero `code`, with `location` as its message."""
    if code:
        raise errors.for_code(code)(location)


def format_partition(partition: TopicPartition) -> str:
    """Format `partition` as `topic[number]`."""
    return f"{partition.topic}[{partition.partition}]"


class Cluster:
    """Sends requests through `client`. `topics` maps each topic to its required partition count."""

    def __init__(self, client: AIOKafkaClient, topics: dict[str, int]) -> None:
        self._client = client
        self._topics = topics
        self._coordinators: dict[Coordinator, int] = {}
        self._refreshed_at = -math.inf
        self._tasks: set[asyncio.Task[Any]] = set()
        self.get_leader = functools.cache(self._find_leader)
        """Return a partition's leader, or -1, for which a request raises a retriable error."""
        self.metadata_revision = 0
        """It increases whenever a leader may have changed."""
        client.cluster.add_listener(self._invalidate_leaders)

    def submit_request(
        self,
        broker: int,
        request: RawRequest,
        connection_group: ConnectionGroup,
        on_result: ResultCallback,
    ) -> None:
        """Do `send_request` with `broker`, `request` and `connection_group`, then call `on_result`.

        On an open connection this needs no task or future.
        """
        if connection := get_usable_connection(self._client, broker, connection_group):
            connection.submit_request(request, on_result)
        else:
            self.run_in_background(self.send_request(broker, request, connection_group), on_result)

    def run_in_background(
        self, coroutine: Coroutine[Any, Any, Any], on_result: ResultCallback
    ) -> None:
        """Run `coroutine` in a task, and pass its result or its exception to `on_result`."""

        def finish_task(task: asyncio.Task[Any]) -> None:
            self._tasks.remove(task)
            if not task.cancelled():
                on_result(task.exception() or task.result())

        self._tasks.add(task := asyncio.create_task(coroutine))
        task.add_done_callback(finish_task)

    async def send_request(
        self, broker: int, request: Any, connection_group: ConnectionGroup
    ) -> Any:
        """Send `request` once to `broker` on `connection_group`, and return the response."""
        if broker < 0:
            raise errors.LeaderNotAvailableError
        return await self._client.send(broker, request, group=connection_group)

    async def send_with_retry(
        self,
        destination: TopicPartition | Coordinator,
        request: Any,
        get_error_codes: Callable[[Any], Iterable[int]] = lambda response: [response.error_code],
    ) -> Any:
        """Send `request` to the leader or coordinator `destination` until it succeeds.

        `get_error_codes` extracts a response's error codes. A fatal error is raised.
        """
        location = (
            format_partition(destination)
            if isinstance(destination, TopicPartition)
            else destination.key
        )
        start_time = time.monotonic()
        while True:
            try:
                response = await self.send_request(
                    await self._find_broker(destination), request, ConnectionGroup.COMMIT
                )
                for code in get_error_codes(response):
                    raise_for_error_code(code, location)
            except errors.ConcurrentTransactions:  # The previous one is still completing.
                await asyncio.sleep(_BUSY_BACKOFF_S)
            except errors.KafkaError as error:
                self._coordinators.pop(destination, None)
                if time.monotonic() - start_time > REPORT_INTERVAL_S:
                    name = request.api.name if hasattr(request, "api") else type(request).__name__
                    details = {"request": name, "cause": str(error)}
                    log.warning("a request to Kafka keeps failing; retrying", extra=details)
                await self.prepare_retry(error)
            else:
                return response

    async def fetch_offset(self, partition: TopicPartition, timestamp: int) -> int:
        """Return the offset of `partition` at `timestamp`, which is `EARLIEST` or `LATEST`.

        `LATEST` includes open transactions.
        """
        partitions = [(partition.partition, timestamp)]
        request = OffsetRequest(
            _CONSUMER_REPLICA_ID, _READ_UNCOMMITTED, [(partition.topic, partitions)]
        )
        response = await self.send_with_retry(
            partition, request, lambda response: [_parse_offset_response(response).error_code]
        )
        return _parse_offset_response(response).offset

    async def prepare_retry(self, error: Exception) -> None:
        """Back off and refresh the metadata if `error` is retriable; otherwise raise it."""
        if not (getattr(error, "retriable", False) or isinstance(error, _TRANSIENT_ERRORS)):
            raise error
        if isinstance(error, _CONNECTION_ERRORS):
            log.warning("Kafka does not answer; retrying", extra={"cause": str(error)})
        elif isinstance(error, errors.NotEnoughReplicasError | errors.UnknownError):
            log.warning("Kafka refuses for now; retrying", extra={"cause": str(error)})
        await asyncio.sleep(BACKOFF_S)
        if time.monotonic() - self._refreshed_at > BACKOFF_S:
            await self.refresh_metadata()

    async def refresh_metadata(self) -> bool:
        """Refresh the partition leaders, and return whether a broker responded."""
        self._refreshed_at = time.monotonic()
        request = MetadataRequest(list(self._topics), allow_auto_topic_creation=False)
        try:
            response = await self._client.send(self._client.get_random_node(), request)
        except errors.KafkaError:
            return False
        self._client.cluster.update_metadata(response)
        return True

    async def watch_topics(self, interval_s: float = 2) -> None:
        """Check every `interval_s`, and raise `BrokerError` once a topic is deleted or resized.

        One broker's metadata may be stale, so two consecutive checks must agree.
        """
        previous_error = None
        while True:
            await asyncio.sleep(interval_s)
            error = self._find_topic_error() if await self.refresh_metadata() else None
            if error and error == previous_error:
                raise BrokerError(error)
            previous_error = error

    def _invalidate_leaders(self, _metadata: object) -> None:
        self.get_leader.cache_clear()
        self.metadata_revision += 1

    def _find_leader(self, partition: TopicPartition) -> int:
        leader: int | None = self._client.cluster.leader_for_partition(partition)
        return _NO_LEADER if leader is None else leader

    def _find_topic_error(self) -> str | None:
        for topic, expected in self._topics.items():
            partitions = self._client.cluster.partitions_for_topic(topic)
            if not partitions:
                return (
                    f"{topic} was deleted, or we may no longer see it;"
                    " a restart creates it anew, empty, where that is permitted"
                )
            if len(partitions) != expected:
                return format_resize_error(topic, expected, len(partitions))
        return None

    async def _find_broker(self, destination: TopicPartition | Coordinator) -> int:
        if isinstance(destination, TopicPartition):
            return self.get_leader(destination)
        if (broker := self._coordinators.get(destination)) is None:
            broker = await self._client.coordinator_lookup(*destination)
            self._coordinators[destination] = broker
        return broker


def _parse_offset_response(response: Any) -> _ListedOffset:
    """Return the result for the only partition in a ListOffsets `response`."""
    ((_, partitions),) = response.topics
    ((_, error_code, *_, offset),) = partitions
    return _ListedOffset(error_code, offset)


def format_resize_error(topic: str, old_count: int, new_count: int) -> str:
    """Return the error message for `topic` going from `old_count` to `new_count` partitions."""
    return (
        f"{topic} went from {old_count} partitions to {new_count}, which would split sessions;"
        " the count is fixed, so move to a new namespace"
    )
