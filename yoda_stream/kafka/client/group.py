"""The workers' consumer group: who owns each partition, and at which address."""

import asyncio
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec
from aiokafka import AIOKafkaConsumer, ConsumerRebalanceListener, TopicPartition
from aiokafka.coordinator.protocol import ConsumerProtocol

from yoda_stream.kafka.admin.topics import TopicNames
from yoda_stream.kafka.client.cluster import BACKOFF_S
from yoda_stream.kafka.client.factory import start_consumer
from yoda_stream.kafka.compat.internals import confirm_membership
from yoda_stream.settings import Settings

_PROTOCOL_VERSION = 0
_HEARTBEATS_PER_TIMEOUT = 4
_MAX_HEARTBEAT_INTERVAL_MS = 500


class MemberMetadata(msgspec.Struct):
    """The user data that a worker sends when it joins the group."""

    address: str
    partitions: list[int] = []
    round: int = 0
    """The round of the assignment that gave the worker `partitions`."""


class GroupAssignment(msgspec.Struct):
    """The user data that every worker receives with its assignment."""

    round: int = 0
    owners: list[str] = []
    """The address of each partition's owner."""
    handed_over: list[int] = []
    """Partitions that move away from a live worker, which is about to commit them."""


def assign_sticky(members: Mapping[str, MemberMetadata], n_partitions: int) -> dict[str, list[int]]:
    """Assign `n_partitions` evenly to `members`, moving as few partitions as possible."""
    unassigned = set(range(n_partitions))
    assignments = {}
    # Latest round first: a worker that missed a round reports partitions reassigned since.
    for name in sorted(members, key=lambda name: (-members[name].round, name)):
        assignments[name] = sorted(unassigned.intersection(members[name].partitions))
        unassigned -= set(assignments[name])
    min_quota, n_larger = divmod(n_partitions, len(members))
    largest_first = sorted(assignments, key=lambda name: -len(assignments[name]))
    quotas = {
        name: min_quota + 1 if rank < n_larger else min_quota
        for rank, name in enumerate(largest_first)
    }
    surplus = iter(
        sorted(unassigned.union(*(assignments[name][quotas[name] :] for name in assignments)))
    )
    for name, quota in quotas.items():
        kept = assignments[name][:quota]
        assignments[name] = sorted([*kept, *itertools.islice(surplus, quota - len(kept))])
    return assignments


class WorkerGroup(ConsumerRebalanceListener):  # type: ignore[misc]
    """The group membership of the worker at `address`, and the group's partition assignor.

    The consumer fetches nothing, and processing continues during a rebalance:
    `Changelog.init_transactions` fences a previous owner. `n_partitions` is that of the `clicks`
    topic of `settings`; `on_change` is called after each assignment.
    """

    name = "yoda-sticky"

    def __init__(
        self, settings: Settings, address: str, n_partitions: int, on_change: Callable[[], None]
    ) -> None:
        self.assignment = GroupAssignment()
        self.partitions: list[int] = []
        self._settings = settings
        self._names = TopicNames.from_settings(settings)
        self._address = address
        self._n_partitions = n_partitions
        self._on_change = on_change
        self._consumer: AIOKafkaConsumer = None
        self._is_stable = False

    async def run(self) -> None:
        """Join the group, and remain a member until `leave`."""
        timeout_ms = int(self._settings.worker.session_timeout_s * 1000)
        self._consumer = await start_consumer(
            self._settings,
            group_id=self._names.group,
            partition_assignment_strategy=[self],
            session_timeout_ms=timeout_ms,
            heartbeat_interval_ms=min(
                timeout_ms // _HEARTBEATS_PER_TIMEOUT, _MAX_HEARTBEAT_INTERVAL_MS
            ),
            # The response to a join comes only after the rebalance.
            request_timeout_ms=timeout_ms + int(self._settings.kafka.request_timeout_s * 1000),
            consumer_timeout_ms=60_000,
        )
        self._consumer.subscribe([self._names.clicks], listener=self)
        while True:  # Polling keeps the membership alive and raises the group's errors.
            await self._consumer.getmany(timeout_ms=5000)

    async def leave(self) -> None:
        """Leave the group."""
        if self._consumer:
            await self._consumer.stop()

    async def confirm_assignment(self) -> None:
        """Wait until the coordinator confirms the assignment, which may be stale after a pause."""
        while not (self._is_stable and await confirm_membership(self._consumer)):  # noqa: ASYNC110
            await asyncio.sleep(BACKOFF_S)

    def metadata(self, topics: Iterable[str]) -> Any:
        """Return this member's subscription to `topics`. Called by aiokafka."""
        member = MemberMetadata(self._address, self.partitions, self.assignment.round)
        return ConsumerProtocol.METADATA(
            _PROTOCOL_VERSION, list(topics), msgspec.json.encode(member)
        )

    def assign(self, _cluster: Any, member_metadata: Mapping[str, Any]) -> dict[str, Any]:
        """Assign partitions to the members in `member_metadata`. Called on the group leader."""
        members = {
            name: msgspec.json.decode(metadata.user_data, type=MemberMetadata)
            for name, metadata in member_metadata.items()
        }
        assignments = assign_sticky(members, self._n_partitions)
        assignment = GroupAssignment(
            max(member.round for member in members.values()) + 1, [""] * self._n_partitions
        )
        for name, partitions in assignments.items():
            assignment.handed_over += set(members[name].partitions) - set(partitions)
            for partition in partitions:
                assignment.owners[partition] = members[name].address
        encoded = msgspec.json.encode(assignment)
        return {
            name: ConsumerProtocol.ASSIGNMENT(
                _PROTOCOL_VERSION, [(self._names.clicks, partitions)], encoded
            )
            for name, partitions in assignments.items()
        }

    def on_assignment(self, assignment: Any) -> None:
        """Store the `assignment` received from the group leader."""
        self.assignment = msgspec.json.decode(assignment.user_data, type=GroupAssignment)
        self.partitions = [assigned.partition for assigned in assignment.partitions()]
        self._is_stable = True
        self._on_change()

    def on_partitions_assigned(self, assigned: set[TopicPartition]) -> None:
        """Pause the `assigned` partitions, which a `Fetcher` reads instead."""
        self._consumer.pause(*assigned)

    def on_partitions_revoked(self, _revoked: set[TopicPartition]) -> None:
        """Mark the assignment as unconfirmed until the rebalance ends."""
        self._is_stable = False
