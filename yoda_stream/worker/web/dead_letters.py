"""The latest records of the `dead-letters` topic, for the console."""

import asyncio
import contextlib
import logging
from typing import Any

import msgspec

from yoda_stream.errors import BrokerError
from yoda_stream.kafka.client.cluster import EARLIEST, LATEST, Cluster, ConnectionGroup
from yoda_stream.kafka.client.fetcher import Fetcher
from yoda_stream.kafka.client.types import KafkaError, TopicPartition
from yoda_stream.kafka.protocol.record_batches import RecordTable
from yoda_stream.worker.dead_letters import DeadLetter
from yoda_stream.worker.task_supervisor import TaskSupervisor

_RECORD_COUNT = 6
_REFRESH_WAIT_S = 0.25

log = logging.getLogger(__name__)


class DeadLetterReader:
    """Reads `topic` from `cluster` on demand, in at most one task of `supervisor` at a time."""

    def __init__(self, cluster: Cluster, topic: str, supervisor: TaskSupervisor) -> None:
        self._cluster = cluster
        self._supervisor = supervisor
        self._partition = TopicPartition(topic, 0)
        self._offsets: range | None = None
        self._summary: dict[str, Any] | None = None
        self._refresh_task: asyncio.Task[None] | None = None

    async def get_summary(self) -> dict[str, Any] | None:
        """Return the topic's record `count` and its `latest` records, newest first.

        If Kafka is slow, return the previous result, which is `None` before the first read.
        """
        if not self._refresh_task or self._refresh_task.done():
            self._refresh_task = self._supervisor.spawn_task(self._refresh_summary())
        await asyncio.wait([self._refresh_task], timeout=_REFRESH_WAIT_S)
        return self._summary

    async def _refresh_summary(self) -> None:
        cluster = self._cluster
        try:
            start = await cluster.fetch_offset(self._partition, EARLIEST)
            offsets = range(start, await cluster.fetch_offset(self._partition, LATEST))
            if offsets != self._offsets:
                letters = await self._read_letters(offsets[-_RECORD_COUNT:])
                self._summary = {"count": len(offsets), "latest": msgspec.to_builtins(letters)}
                self._offsets = offsets
        except (KafkaError, BrokerError) as error:
            log.warning("cannot read the dead letters", extra={"cause": str(error)})
            self._offsets = self._summary = None

    async def _read_letters(self, offsets: range) -> list[DeadLetter]:
        """Return the records at `offsets`, newest first and without their payloads."""
        letters = []
        with contextlib.closing(Fetcher(self._cluster, ConnectionGroup.RESTORE)) as fetcher:
            cursor = fetcher.assign_partition(self._partition, offsets.start)
            while cursor.position < offsets.stop:
                await fetcher.poll()
                if batches := cursor.take_batches(_RECORD_COUNT):
                    for _, value in RecordTable.from_batches(batches).get_pairs():
                        with contextlib.suppress(ValueError):  # Another producer's record.
                            letter = msgspec.json.decode(value or b"", type=DeadLetter)
                            letters.append(msgspec.structs.replace(letter, payload=None))
        return letters[::-1][:_RECORD_COUNT]
