"""Imports past clicks as history, except those that the stream has also delivered.

Memory does not grow with the input: sessions are encoded a piece at a time, spilled to disk, and
written in order of their start, which lets a compaction skip the oldest.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition

from yoda_stream.common.clock import DAY_MS, get_epoch_ms
from yoda_stream.common.frame_buckets import BUCKET_COUNT, FrameBuckets
from yoda_stream.common.progress import log_step
from yoda_stream.common.spill import SpillDirectory
from yoda_stream.engine.profiles.builder import SessionEntries
from yoda_stream.engine.profiles.entries import compute_entry_id
from yoda_stream.engine.sessions.frames import encode_sessions, summarize_records
from yoda_stream.engine.sessions.record_format import RECORD_HEADER
from yoda_stream.inputs.files.event_store import EventStore
from yoda_stream.kafka.admin.topics import TopicNames, describe_topics, ensure_topics, has_topic
from yoda_stream.kafka.client.bulk_read import list_partitions
from yoda_stream.kafka.client.bulk_scan import fetch_offset_range, open_scanner
from yoda_stream.kafka.client.bulk_write import write_all
from yoda_stream.kafka.client.factory import open_admin, open_consumer, open_producer
from yoda_stream.kafka.protocol.batch_header import BATCH_BYTES
from yoda_stream.kafka.protocol.headers import IMPORT_HEADER, SEEDED_HEADER
from yoda_stream.kafka.protocol.partitioner import partition_keys
from yoda_stream.kafka.protocol.record_batches import Headers, RecordTable
from yoda_stream.kafka.stores.erasure_log import ErasureLog
from yoda_stream.kafka.stores.history import get_session_id
from yoda_stream.kafka.stores.import_keys import ImportKeys, parse_keys
from yoda_stream.kafka.stores.profiles import erase_entries, write_profile_records
from yoda_stream.kafka.stores.stream_coverage import StreamCoverage, add_uncommitted_clicks
from yoda_stream.kernels.array_types import Int64Array
from yoda_stream.settings import Settings

_EVENT_COUNT_OFFSET = RECORD_HEADER.fields["event_count"][1]  # type: ignore[index]
_RECORD_SCHEMA = pl.Schema({"key": pl.Binary(), "value": pl.Binary(), "first_ms": pl.Int64()})
_SESSIONS_PER_RANGE = 50_000
_TIME_SAMPLE_STEP = 1000


@dataclass(frozen=True)
class ImportResult:
    """The event and session counts of one `import_clicks` call."""

    n_events: int
    n_overlapping: int
    n_erased: int
    """The events left out because `forget` has erased their person since."""
    n_sessions: int
    n_renewed: int
    n_replaced: int
    expiry_ms: int | None
    """From when Kafka may delete the sessions; `None` if the topic has no time limit."""


class _SortedRecords:
    """History records in `spill`, sorted by their start. `sample_ms` is a sample of such times."""

    def __init__(self, spill: SpillDirectory, sample_ms: Int64Array) -> None:
        self._buckets = FrameBuckets(spill, _RECORD_SCHEMA)
        self._bounds_ms = np.quantile(sample_ms, np.arange(1, BUCKET_COUNT) / BUCKET_COUNT)

    def add_records(self, records: Sequence[tuple[bytes, bytes]], first_ms: pl.Series) -> None:
        """Add `records`, whose sessions start at `first_ms`."""
        columns = [[key for key, _ in records], [value for _, value in records], first_ms]
        buckets = pl.Series(self._bounds_ms.searchsorted(first_ms.to_numpy()))
        self._buckets.append(pl.DataFrame(columns, _RECORD_SCHEMA, orient="col"), buckets)

    def __iter__(self) -> Iterator[list[tuple[bytes, bytes]]]:
        for buckets in self._buckets.plan_ranges(_SESSIONS_PER_RANGE):
            frame = self._buckets.read_range(buckets).sort("first_ms", maintain_order=True)
            for part in frame.iter_slices(_SESSIONS_PER_RANGE):
                yield list(zip(part["key"].to_list(), part["value"].to_list(), strict=True))


async def import_clicks(settings: Settings, clicks: pl.DataFrame | EventStore) -> ImportResult:
    """Write `clicks`, which are in time order, to the history and profiles topics of `settings`.

    Sessions imported before are rewritten, which restarts their retention.
    """

    def iterate_pieces() -> Iterator[pl.DataFrame]:
        return iter([clicks]) if isinstance(clicks, pl.DataFrame) else clicks.iterate_buckets()

    partition_count = await ensure_topics(settings)
    names = TopicNames.from_settings(settings)
    spill = SpillDirectory.from_cache_directory(settings.cache_dir)
    samples = (piece["ts"].gather_every(_TIME_SAMPLE_STEP) for piece in iterate_pieces())
    sample_ms = np.concatenate([[get_epoch_ms()], *samples])
    coverage = StreamCoverage(settings.sessions.idle_ms)
    keys = ImportKeys(spill)
    async with open_consumer(settings) as consumer:
        await (erasures := ErasureLog(consumer, names)).read_records()
        with log_step("looking for live events"):
            await add_uncommitted_clicks(settings, consumer, coverage)
            # A record is appended after its events, within the clock skew of a device.
            since_ms = max(int(sample_ms.min()) - DAY_MS, 0)
            await _scan_sessions(settings, consumer, since_ms, coverage, keys)
    scanned_ms = get_epoch_ms()
    logins = erasures.find_logins(iterate_pieces)
    records = _SortedRecords(spill, sample_ms)
    consented_count = 0
    kept_count = 0
    event_count = 0
    for piece in iterate_pieces():
        consented = piece.filter("consent")
        kept = erasures.remove_erased(consented, logins)
        past = kept.filter(~coverage.mask_covered_times(kept["ts"].to_numpy(), scanned_ms))
        consented_count += len(consented)
        kept_count += len(kept)
        event_count += len(past)
        with log_step(f"grouping events into sessions, {event_count:,} so far"):
            encoded = encode_sessions(past, settings.sessions.idle_ms)
            parsed = parse_keys([key for key, _ in encoded])
            keys.add_new(parsed, [value[_EVENT_COUNT_OFFSET] > 0 for _, value in encoded])
            records.add_records(encoded, parsed["first_ms"])
    comparison = keys.compare_keys()
    expiry_ms = await _fetch_expiry_ms(settings)
    iterate_outdated = keys.iterate_shifted_copies if comparison.replaced_count else list
    options = {"max_batch_size": BATCH_BYTES, "compression_type": "zstd"}
    headers = [IMPORT_HEADER]
    async with open_producer(settings, **options) as producer:
        if settings.profiles.enabled and await has_topic(settings, names.profiles):
            with log_step(f"adding the sessions to {names.profiles}"):
                await _erase_profile_entries(settings, producer, iterate_outdated)
                await _seed_profiles(producer, names.profiles, partition_count, records)
            headers.append((SEEDED_HEADER, b"1"))
        with log_step(f"writing {comparison.session_count:,} sessions to {names.history}"):
            for outdated in iterate_outdated():
                tombstones = [(key, None) for key in outdated]
                await _write_history(producer, names.history, partition_count, tombstones, headers)
            for group in records:
                await _write_history(producer, names.history, partition_count, group, headers)
    return ImportResult(
        n_events=event_count,
        n_overlapping=kept_count - event_count,
        n_erased=consented_count - kept_count,
        n_sessions=comparison.session_count,
        n_renewed=comparison.renewed_count,
        n_replaced=comparison.replaced_count,
        expiry_ms=expiry_ms,
    )


async def _scan_sessions(
    settings: Settings,
    consumer: AIOKafkaConsumer,
    since_ms: int,
    coverage: StreamCoverage,
    keys: ImportKeys,
) -> None:
    """Add the sessions written since `since_ms` to `coverage`, or to `keys` if they are imported.

    Live sessions are read first, so that one that ends meanwhile is not missed.
    """

    def add_records(records: RecordTable, is_history: bool) -> None:
        imported = {index for index, _ in records.find_headers(IMPORT_HEADER[0])}
        streamed_values = []
        has_value = {}
        for index, (key, value) in enumerate(records.get_pairs()):
            if value and index not in imported:
                streamed_values.append(value)
            elif key and is_history:
                has_value[key] = bool(value)
        summaries = summarize_records(streamed_values)
        coverage.add_spans([(session.first_ts, session.last_ts) for session in summaries])
        keys.add_stored(parse_keys(list(has_value)), list(has_value.values()))

    names = TopicNames.from_settings(settings)
    topics = names.sessions, names.history
    async with open_scanner(settings, topics) as scanner:
        for topic in topics:
            for partition in await list_partitions(consumer, topic):
                start, stop = await fetch_offset_range(consumer, partition, since_ms)
                async for records in scanner.read_tables(partition, start, stop):
                    add_records(records, topic == names.history)


async def _erase_profile_entries(
    settings: Settings,
    producer: AIOKafkaProducer,
    iterate_keys: Callable[[], Iterable[list[bytes]]],
) -> None:
    """Erase the entries of the sessions whose history keys `iterate_keys` yields."""
    ids = bytearray()
    for keys in iterate_keys():
        ids += b"".join(map(compute_entry_id, keys))
    if ids:
        topic = TopicNames.from_settings(settings).profiles
        async with open_consumer(settings) as consumer:
            await erase_entries(consumer, producer, topic, np.sort(np.frombuffer(ids, np.int64)))


async def _seed_profiles(
    producer: AIOKafkaProducer, topic: str, partition_count: int, records: _SortedRecords
) -> None:
    """Add `records` to the profiles `topic`, in which they age from now; all logins come first."""
    now_ms = get_epoch_ms()
    for build_records in (SessionEntries.build_logins, SessionEntries.build_entries):
        for group in records:
            profile_records = build_records(SessionEntries(group), now_ms)
            await write_profile_records(producer, topic, partition_count, profile_records)


async def _write_history(
    producer: AIOKafkaProducer,
    topic: str,
    partition_count: int,
    records: Sequence[tuple[bytes, bytes | None]],
    headers: Headers,
) -> None:
    partitions = partition_keys([get_session_id(key) for key, _ in records], partition_count)
    for partition in np.unique(partitions).tolist():
        rows = np.flatnonzero(partitions == partition).tolist()
        selected = map(records.__getitem__, rows)
        await write_all(producer, TopicPartition(topic, partition), selected, headers)


async def _fetch_expiry_ms(settings: Settings) -> int | None:
    """Return when a record appended now passes the history topic's `retention.ms`, if ever."""
    topic = TopicNames.from_settings(settings).history
    async with open_admin(settings) as admin:
        config = (await describe_topics(admin, [topic]))[topic].config
    retention_ms = int(config.get("retention.ms", -1))
    if retention_ms < 0 or "delete" not in config.get("cleanup.policy", "delete"):
        return None
    return get_epoch_ms() + retention_ms
