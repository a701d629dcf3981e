"""Erasing visitors from live sessions, history, outcomes and profiles."""

import asyncio
import enum
import functools
import time
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, replace

import msgspec
from aiokafka import AIOKafkaProducer, TopicPartition

from yoda_stream.common.clock import MINUTE_MS, get_epoch_ms
from yoda_stream.common.progress import log_step
from yoda_stream.kafka.admin.diagnostics import (
    compute_lifetime_ms,
    is_unlimited,
    list_visitor_topics,
)
from yoda_stream.kafka.admin.topics import TopicNames, describe_topics, ensure_topics
from yoda_stream.kafka.client.bulk_read import fetch_committed_offsets
from yoda_stream.kafka.client.bulk_write import write_all
from yoda_stream.kafka.client.factory import open_admin, open_producer
from yoda_stream.kafka.protocol.batch_header import BATCH_BYTES
from yoda_stream.kafka.protocol.headers import FORGET_HEADER, ForgetRequest
from yoda_stream.kafka.stores.erasure_log import ErasureLog
from yoda_stream.kafka.stores.history import IDLE_SEGMENT_MS, fetch_end_offsets
from yoda_stream.kafka.stores.outcomes import OutcomeStore
from yoda_stream.kafka.stores.profiles import write_profile_records
from yoda_stream.kafka.stores.subjects import SubjectFinder, Subjects
from yoda_stream.settings import Settings

_MAX_IDS_PER_REQUEST = 75  # Of each kind, so that ids of the maximum length fit in one message.
_CLEANER_DELAY_MS = 15 * MINUTE_MS  # The log cleaner runs every few minutes.
_POLL_INTERVAL_S = 0.1


@dataclass(frozen=True)
class ErasureResult:
    """What `erase_visitors` erased, and the requested ids that it did not find."""

    n_session_ids: int
    """The session ids found in any store."""
    n_records: int
    unconfirmed: list[int]
    """The partitions whose worker did not confirm in time."""
    unknown_sessions: list[str]
    unknown_visitors: list[str]
    unknown_users: list[str]


class NoDeadline(enum.StrEnum):
    """Why a topic has no time by which erased data is deleted."""

    NEVER = "kept for ever"
    UNKNOWN = "unknown, as the broker does not report its retention"


class _ErasureRequester:
    """Erases through the workers, whose next commit would overwrite a direct tombstone."""

    def __init__(
        self,
        producer: AIOKafkaProducer,
        fetch_committed: Callable[[], Awaitable[dict[TopicPartition, int]]],
        partitions: list[TopicPartition],
        wait_s: float,
    ) -> None:
        self._producer = producer
        self._fetch_committed = fetch_committed
        self._partitions = partitions
        self._wait_s = wait_s
        self.unconfirmed: list[int] = []

    async def request_erasure(
        self, session_ids: Collection[str], user_ids: Collection[str]
    ) -> None:
        """Request erasure of `session_ids` and `user_ids` on every partition.

        Returns once all earlier clicks and the request are committed, or after the timeout.
        """
        sessions = list(session_ids)
        users = list(user_ids)
        requests = [
            msgspec.json.encode(
                ForgetRequest(
                    *(ids[start : start + _MAX_IDS_PER_REQUEST] for ids in (sessions, users))
                )
            )
            for start in range(0, max(len(sessions), len(users), 1), _MAX_IDS_PER_REQUEST)
        ]
        records = [(b"", request) for request in requests]
        headers = [(FORGET_HEADER, b"1")]
        stop_offsets = {
            partition: await write_all(self._producer, partition, records, headers)
            for partition in self._partitions
        }
        deadline = time.monotonic() + (0 if self.unconfirmed else self._wait_s)
        while stop_offsets:
            committed = await self._fetch_committed()
            stop_offsets = {
                partition: stop
                for partition, stop in stop_offsets.items()
                if committed.get(partition, 0) < stop
            }
            if not stop_offsets or time.monotonic() > deadline:
                break
            await asyncio.sleep(_POLL_INTERVAL_S)
        self.unconfirmed = sorted(
            {*self.unconfirmed, *(partition.partition for partition in stop_offsets)}
        )


async def erase_visitors(
    settings: Settings,
    session_ids: Collection[str],
    user_ids: Collection[str],
    wait_s: float,
    visitor_ids: Collection[str] = (),
) -> ErasureResult:
    """Erase `session_ids`, and every session of `user_ids` and `visitor_ids`, under `settings`.

    Waits up to `wait_s` for the workers to confirm.
    """
    partition_count = await ensure_topics(settings, create=False)
    names = TopicNames.from_settings(settings)
    subjects = Subjects(set(session_ids), set(visitor_ids), set(user_ids))
    async with (
        SubjectFinder.open(settings, subjects) as finder,
        open_admin(settings) as admin,
        open_producer(settings, max_batch_size=BATCH_BYTES) as producer,
    ):
        end_offsets = await fetch_end_offsets(finder.consumer, names.clicks)
        fetch_committed = functools.partial(fetch_committed_offsets, admin, names.group)
        # Where no click has ever arrived, there is no live session, and may be no worker.
        requester = _ErasureRequester(
            producer,
            fetch_committed,
            list(end_offsets) if any(end_offsets.values()) else [],
            wait_s,
        )
        with log_step("waiting for the workers to save what they hold"):
            # The second round covers the clicks that were being forwarded during the first.
            for _ in range(2):
                await requester.request_erasure((), ())
        with log_step("finding the sessions"):
            await finder.resolve_session_ids()
        linked_subjects = replace(subjects, session_ids=finder.session_ids)
        erasure_log = ErasureLog(finder.consumer, names)
        await erasure_log.append_erasure(producer, linked_subjects, get_epoch_ms())
        with log_step("erasing live sessions"):
            await requester.request_erasure(finder.session_ids, subjects.user_ids)
        record_count = 0
        with log_step("erasing history"):
            for partition, records in (await finder.find_session_records()).items():
                if partition.topic == names.history:
                    await write_all(producer, partition, ((key, None) for key in records))
                    record_count += len(records)
        with log_step("erasing experiments' outcomes"):
            outcome_keys = await finder.find_outcome_records()
            await OutcomeStore(finder.consumer, names).erase_keys(producer, outcome_keys)
        if finder.has_profiles:
            with log_step("erasing profiles"):
                selector = finder.create_profile_selector(linked_subjects)
                # Until it has seen the tombstones, a worker may write copies of what they erase.
                await requester.request_erasure((), ())
                while keys := await selector.select_records():
                    tombstones = [(key, None) for key in keys]
                    await write_profile_records(
                        producer, names.profiles, partition_count, tombstones
                    )
                    await requester.request_erasure((), ())
    found = finder.found
    return ErasureResult(
        n_session_ids=len(found.session_ids),
        n_records=record_count,
        unconfirmed=requester.unconfirmed,
        unknown_sessions=sorted(subjects.session_ids - found.session_ids),
        unknown_visitors=sorted(subjects.visitor_ids - found.visitor_ids),
        unknown_users=sorted(subjects.user_ids - found.user_ids),
    )


async def compute_deletion_deadlines_ms(settings: Settings) -> dict[str, int | NoDeadline]:
    """Return the epoch time by which each topic of `settings` has deleted erased data."""
    async with open_admin(settings) as admin:
        topics = await describe_topics(admin, list_visitor_topics(settings))
    segment_roll_ms = IDLE_SEGMENT_MS + int(settings.compaction.interval_s * 1000)
    deadlines_ms: dict[str, int | NoDeadline] = {}
    for name in list_visitor_topics(settings):
        if (topic := topics.get(name)) is None:  # An optional one.
            continue
        if (wait_ms := compute_lifetime_ms(topic)) is None:
            deadlines_ms[name] = NoDeadline.NEVER if is_unlimited(topic) else NoDeadline.UNKNOWN
            continue
        if "compact" in topic.config["cleanup.policy"]:
            wait_ms += segment_roll_ms
        deadlines_ms[name] = get_epoch_ms() + wait_ms + _CLEANER_DELAY_MS
    return deadlines_ms
