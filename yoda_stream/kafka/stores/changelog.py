"""One partition's durable state: its sessions and its offset, written in one transaction."""

import logging
from collections.abc import AsyncIterator, Mapping
from typing import Any

import msgspec
from aiokafka import TopicPartition
from aiokafka.client import CoordinationType
from aiokafka.protocol.commit import OffsetFetchRequest

from yoda_stream.kafka.admin.topics import TopicNames
from yoda_stream.kafka.client.cluster import (
    EARLIEST,
    LATEST,
    Cluster,
    Coordinator,
    format_partition,
)
from yoda_stream.kafka.client.partition_reader import read_partition
from yoda_stream.kafka.client.transactions import Pairs, TransactionalProducer
from yoda_stream.kafka.protocol.record_batches import RecordTable

log = logging.getLogger(__name__)


class ProfileProgress(msgspec.Struct):
    """The work on a partition's profiles that its next owner must resume."""

    seed_stop: int = 0
    """History before this offset is still to be added to profiles."""
    joined_offset: int = 0
    """The joins that the profiles topic causes before this offset have been written."""
    lookups_offset: int | None = None
    """The offset in `clicks` of the first lookup that awaits the load of the profiles."""


class OffsetMetadata(msgspec.Struct):
    """Committed with the group's offset. After a manual offset reset the defaults apply."""

    partitions: int | None = None
    clock_ms: int = 0
    forwards: dict[int, tuple[int, int]] = {}
    """The source position and append time of the latest click forwarded from each partition."""
    profiles: ProfileProgress | None = None
    """`None` if the committing worker kept no profiles."""


class Changelog:
    """The state of `partition` in the topics `names`, accessed through `cluster`."""

    def __init__(self, cluster: Cluster, names: TopicNames, partition: int) -> None:
        self._cluster = cluster
        self._producer = TransactionalProducer(cluster, f"{names.group}-{partition}")
        self._group = names.group
        self._group_coordinator = Coordinator(CoordinationType.GROUP, names.group)
        self._clicks = TopicPartition(names.clicks, partition)
        self._sessions = TopicPartition(names.sessions, partition)
        self._profiles_topic = names.profiles
        self._history = TopicPartition(names.history, partition)

    async def init_transactions(self) -> tuple[int, OffsetMetadata]:
        """Fence every previous owner; return the first unapplied click's offset and its metadata.

        The broker responds only after ending any transaction that they left open.
        """
        await self._producer.init_transactions()
        # aiokafka's `committed` reports a coordinator that is still loading as "no offset".
        response = await self._cluster.send_with_retry(
            self._group_coordinator,
            OffsetFetchRequest(self._group, [(self._clicks.topic, [self._clicks.partition])]),
            _get_offset_fetch_error_codes,
        )
        ((_, partitions),) = response.topics
        ((_, offset, metadata, _),) = partitions
        if offset < 0:
            offset = await self._cluster.fetch_offset(self._clicks, EARLIEST)
        return offset, self._decode_metadata(metadata, offset)

    def _decode_metadata(self, text: str | None, offset: int) -> OffsetMetadata:
        """Decode the metadata `text` of `offset`. Another tool's counts as a manual reset."""
        if not text:
            return OffsetMetadata()
        try:
            return msgspec.json.decode(text, type=OffsetMetadata)
        except msgspec.DecodeError as error:
            partition = format_partition(self._clicks)
            log.warning(
                "invalid offset metadata; treating the offset as reset manually",
                extra={"partition": partition, "offset": offset, "cause": str(error)},
            )
            return OffsetMetadata()

    async def read_records(self) -> AsyncIterator[RecordTable]:
        """Yield every committed session record, oldest first, in steps of a few milliseconds."""
        end = await self._cluster.fetch_offset(self._sessions, LATEST)
        async for records in read_partition(self._cluster, self._sessions, end):
            yield records

    async def commit_transaction(
        self,
        sessions: Pairs,
        ended_sessions: Pairs,
        offset: int,
        metadata: OffsetMetadata,
        profile_records: Mapping[int, Pairs] | None = None,
    ) -> None:
        """Atomically write `sessions` and `ended_sessions`, and commit `offset` with `metadata`.

        The transaction includes `profile_records`, by partition of the profiles topic.
        Raises one of `FENCING_ERRORS` if this producer has been fenced.
        """
        writes = {self._sessions: sessions, self._history: ended_sessions}
        for partition, records in (profile_records or {}).items():
            writes[TopicPartition(self._profiles_topic, partition)] = records
        await self._producer.write_records(writes)
        await self._producer.write_offset(
            self._group, self._clicks, offset, msgspec.json.encode(metadata).decode()
        )
        await self._producer.commit_transaction()


def _get_offset_fetch_error_codes(response: Any) -> list[int]:
    codes = [code for _, partitions in response.topics for *_, code in partitions]
    return [response.error_code, *codes]
