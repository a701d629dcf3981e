"""Transfers models through Kafka: compressed chunks under its message limit, then a manifest."""

import asyncio
import contextlib
import math
import tempfile
import uuid
from collections.abc import AsyncIterator, Iterable
from compression import zstd
from pathlib import Path
from typing import IO, Self

import msgspec
import xxhash
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, ConsumerRecord, TopicPartition

from yoda_stream.errors import ModelError, SettingsError
from yoda_stream.kafka.admin.topics import TopicNames
from yoda_stream.kafka.client.bulk_read import read_to_end
from yoda_stream.kafka.client.bulk_write import write_all
from yoda_stream.kafka.client.factory import open_consumer, open_producer
from yoda_stream.kafka.stores.model_log import (
    CleanupRecord,
    Manifest,
    ModelLogRecord,
    ModelRegistryState,
    PublishRecord,
    ResultsRecord,
    TrendsRecord,
    UploadRecord,
    apply_record,
)
from yoda_stream.models.model import Model, ModelInfo
from yoda_stream.models.serialization import load_model
from yoda_stream.settings import Settings

CHUNK_BYTES = 512 * 1024
"""Before compression."""


class ModelReader:
    """Reads the model log with `log_consumer`, and model files with `chunk_consumer`.

    `settings` gives the topics. Calls must not overlap.
    """

    def __init__(
        self, settings: Settings, log_consumer: AIOKafkaConsumer, chunk_consumer: AIOKafkaConsumer
    ) -> None:
        self.registry = ModelRegistryState()
        self._settings = settings
        self._names = TopicNames.from_settings(settings)
        self._log_consumer = log_consumer
        self._chunk_consumer = chunk_consumer
        self._next_offset: int | None = None

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, settings: Settings, long_poll: bool = False) -> AsyncIterator[Self]:
        """Yield a reader for `settings` with a current registry. `long_poll` slows idle fetches."""
        options = {"fetch_max_wait_ms": 1000} if long_poll else {}
        # Fetching a chunk at a time keeps a worker's event loop iterations short.
        async with (
            open_consumer(settings, **options) as log_consumer,
            open_consumer(settings, max_partition_fetch_bytes=CHUNK_BYTES) as chunk_consumer,
        ):
            reader = cls(settings, log_consumer, chunk_consumer)
            await reader.read_to_end()
            yield reader

    async def read_to_end(self) -> ModelRegistryState:
        """Apply all new records of the model log, and return the registry."""
        partition = TopicPartition(self._names.models, 0)
        async for batch in read_to_end(self._log_consumer, partition, self._next_offset):
            self._apply_records(batch)
        return self.registry

    async def poll_records(self, timeout_s: float) -> None:
        """Apply the next records that arrive within `timeout_s`, if any."""
        for batch in (await self._log_consumer.getmany(timeout_ms=int(timeout_s * 1000))).values():
            self._apply_records(batch)

    async def download_model(
        self, manifest: Manifest, trends: bool = False, is_pageable: bool = False
    ) -> Model:
        """Download and verify the model in `manifest`, from the trends topic if `trends`.

        The temporary file is unlinked, so a crash leaves nothing on disk. `is_pageable` is as in
        `load_model`.
        """
        with tempfile.TemporaryFile(dir=create_scratch_directory(self._settings)) as file:
            await self._download_chunks(manifest, file, trends)
            path = Path(f"/dev/fd/{file.fileno()}")
            try:
                model = await asyncio.to_thread(load_model, path, is_pageable)
            except ModelError as error:
                raise ModelError(str(error).removeprefix(f"{path}: ")) from error
        if model.version != manifest.version:
            raise ModelError(f"the file holds version {model.version}, not {manifest.version}")
        return model

    async def _download_chunks(self, manifest: Manifest, file: IO[bytes], trends: bool) -> None:
        partition = TopicPartition(self._names.trends if trends else self._names.model_chunks, 0)
        end = (await self._chunk_consumer.end_offsets([partition]))[partition]
        if not 0 <= manifest.start_offset < manifest.stop_offset <= end:
            raise ModelError(f"the chunks are missing from {partition.topic}")
        digest = xxhash.xxh3_128()
        index = 0

        def write_chunk(chunk: bytes) -> None:
            if manifest.compressed_bytes is not None:
                chunk = zstd.ZstdDecompressor().decompress(chunk, CHUNK_BYTES)
            digest.update(chunk)
            file.write(chunk)

        try:
            async for batch in read_to_end(
                self._chunk_consumer, partition, manifest.start_offset, manifest.stop_offset
            ):
                for record in batch:
                    if record.key == _format_chunk_key(manifest.upload, index) and record.value:
                        await asyncio.to_thread(write_chunk, record.value)
                        index += 1
        except zstd.ZstdError as error:
            raise ModelError(f"chunk {index} cannot be decompressed: {error}") from error
        finally:
            self._chunk_consumer.unsubscribe()
        file.flush()
        if file.tell() != manifest.n_bytes:
            raise ModelError(
                f"only {file.tell():,} of the file's {manifest.n_bytes:,} bytes are there"
            )
        if digest.hexdigest() != manifest.checksum:
            raise ModelError(f"the chunks do not match their checksum {manifest.checksum}")

    def _apply_records(self, batch: list[ConsumerRecord]) -> None:
        for record in batch:
            self.registry = apply_record(self.registry, record.value, record.timestamp)
            self._next_offset = record.offset + 1


class ModelWriter:
    """Appends to the model log of `settings` with `producer`; `reader` follows the result."""

    def __init__(self, settings: Settings, reader: ModelReader, producer: AIOKafkaProducer) -> None:
        self.reader = reader
        self._names = TopicNames.from_settings(settings)
        self._producer = producer

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, settings: Settings) -> AsyncIterator[Self]:
        """Yield a writer for `settings`."""
        async with ModelReader.open(settings) as reader, open_producer(settings) as producer:
            yield cls(settings, reader, producer)

    async def append_record(self, record: ModelLogRecord) -> ModelRegistryState:
        """Append `record`, and return the registry after it."""
        # Log compaction must keep every record except old trends and results.
        match record:
            case TrendsRecord():
                key = "trends"
            case ResultsRecord(phase):
                key = f"results/{phase}"
            case _:
                key = uuid.uuid4().hex
        await self._write_records(self._names.models, [(key.encode(), msgspec.json.encode(record))])
        return await self.reader.read_to_end()

    async def publish_model(
        self, path: Path, info: ModelInfo, volume: int, revision: int | None = None
    ) -> bool:
        """Publish the model file at `path`, described by `info` and trained on `volume` events.

        `revision` is the registry revision that training started from, or None for a manual
        publication. Returns False if another compaction published first.
        """
        upload = uuid.uuid4().hex
        n_chunks = math.ceil(path.stat().st_size / CHUNK_BYTES)  # noqa: ASYNC240
        await self.append_record(UploadRecord(upload, n_chunks))
        manifest = await self._upload_chunks(self._names.model_chunks, upload, path, info)
        registry = await self.append_record(PublishRecord(manifest, volume, revision))
        await self._delete_unused_chunks(registry)
        return any(entry.manifest == manifest for entry in registry.versions.values())

    async def publish_trends(
        self, path: Path, info: ModelInfo, fresh_ms: int
    ) -> ModelRegistryState:
        """Publish the trends file at `path`, described by `info` and valid for `fresh_ms`.

        Returns the registry. The trends topic expires its chunks, so they need no cleanup.
        """
        manifest = await self._upload_chunks(self._names.trends, uuid.uuid4().hex, path, info)
        return await self.append_record(TrendsRecord(manifest, fresh_ms))

    async def _upload_chunks(
        self, topic: str, upload: str, path: Path, info: ModelInfo
    ) -> Manifest:
        digest = xxhash.xxh3_128()
        stop_offsets: list[int] = []
        compressed_bytes = 0
        with path.open("rb") as file:
            while chunk := file.read(CHUNK_BYTES):
                digest.update(chunk)
                frame = zstd.compress(chunk)
                compressed_bytes += len(frame)
                key = _format_chunk_key(upload, len(stop_offsets))
                stop_offsets.append(await self._write_records(topic, [(key, frame)]))
            offsets = stop_offsets[0] - 1, stop_offsets[-1]
            return Manifest(
                upload, *offsets, file.tell(), digest.hexdigest(), info, compressed_bytes
            )

    async def _delete_unused_chunks(self, registry: ModelRegistryState) -> None:
        # A record that this release cannot read might still reference these uploads.
        if not registry.garbage or registry.has_newer_format:
            return
        for upload in registry.garbage:
            n_chunks, _ = registry.uploads[upload]
            keys = (_format_chunk_key(upload, index) for index in range(n_chunks))
            await self._write_records(self._names.model_chunks, ((key, None) for key in keys))
        await self.append_record(CleanupRecord(sorted(registry.garbage)))

    async def _write_records(
        self, topic: str, records: Iterable[tuple[bytes, bytes | None]]
    ) -> int:
        return await write_all(self._producer, TopicPartition(topic, 0), records)


def create_scratch_directory(settings: Settings) -> Path:
    """Create and return the directory for temporary model files under `settings.cache_dir`."""
    directory = settings.cache_dir / "models"
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SettingsError(f'setting "cache_dir": {directory}: {error.strerror}') from error
    return directory


def _format_chunk_key(upload: str, index: int) -> bytes:
    return f"{upload}/{index}".encode()
