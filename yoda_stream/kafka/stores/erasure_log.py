"""The keyed hashes of erased ids, by which `import` drops those people's earlier events.

They and their key are records of the `models` topic, which never expires and always exists. The
model registry skips them.
"""

import contextlib
import hashlib
import itertools
import secrets
import uuid
from collections.abc import Callable, Iterable, Iterator

import msgspec
import polars as pl
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition

from yoda_stream.domain.click_frame import CLICK_SCHEMA, VISITOR_ID
from yoda_stream.errors import BrokerError
from yoda_stream.kafka.admin.topics import TopicNames
from yoda_stream.kafka.client.bulk_read import read_to_end
from yoda_stream.kafka.client.bulk_write import write_all
from yoda_stream.kafka.stores.model_log import FORMAT_VERSION
from yoda_stream.kafka.stores.subjects import Subjects

_RECORD_KEY_PREFIX = b"erasure/"
_SECRET_BYTES = 32
_DIGEST_BYTES = 16
_HASHES_PER_RECORD = 5000
_NOT_ERASED_MS = -(2**62)
_HAS_USER = pl.col("user_id").is_not_null()


class _Record(msgspec.Struct, tag_field="action", kw_only=True):
    format: int = FORMAT_VERSION


class _KeyRecord(_Record, tag="erasure-key"):
    """The key of the hashes. If commands race to write one, the first counts."""

    key: bytes


class _ErasureRecord(_Record, tag="erasure"):
    erased_ms: int
    hashes: list[bytes]


_decode_record = msgspec.json.Decoder(_KeyRecord | _ErasureRecord).decode


class ErasureLog:
    """The erasures recorded in the topics `names`, read with `consumer`."""

    def __init__(self, consumer: AIOKafkaConsumer, names: TopicNames) -> None:
        self._consumer = consumer
        self._partition = TopicPartition(names.models, 0)
        self._key = b""
        self._times_ms: dict[bytes, int] = {}

    async def append_erasure(
        self, producer: AIOKafkaProducer, subjects: Subjects, erased_ms: int
    ) -> None:
        """Record with `producer` that `subjects` were erased at `erased_ms`."""
        await self.read_records()
        if not self._key:
            await self._write_records(producer, [_KeyRecord(secrets.token_bytes(_SECRET_BYTES))])
            await self.read_records()
        hashes = sorted(
            self._hash_ids("session", subjects.session_ids)
            + self._hash_ids("visitor", subjects.visitor_ids)
            + self._hash_ids("user", subjects.user_ids)
        )
        groups = itertools.batched(hashes, _HASHES_PER_RECORD, strict=False)
        await self._write_records(
            producer, (_ErasureRecord(erased_ms, list(group)) for group in groups)
        )

    def find_logins(self, iterate_pieces: Callable[[], Iterable[pl.DataFrame]]) -> pl.DataFrame:
        """Return the users' clicks on every device of an erased user, for `remove_erased`.

        `iterate_pieces` yields all clicks, in frames. Call `read_records` first.
        """

        def iterate_logins() -> Iterator[pl.DataFrame]:
            pieces = iterate_pieces() if self._times_ms else ()
            for clicks in itertools.chain([CLICK_SCHEMA.to_frame()], pieces):
                logins = clicks.filter("consent", _HAS_USER)
                yield logins.select("ts", "user_id", visitor_id=VISITOR_ID)

        def add_erasure_times(logins: pl.DataFrame) -> pl.DataFrame:
            return logins.with_columns(next_user=self._find_times_ms("user", logins["user_id"]))

        devices = pl.concat(
            add_erasure_times(logins).filter(pl.col("next_user") > _NOT_ERASED_MS)["visitor_id"]
            for logins in iterate_logins()
        )
        is_on_device = pl.col("visitor_id").is_in(devices.implode())
        logins = pl.concat(logins.filter(is_on_device) for logins in iterate_logins())
        return add_erasure_times(logins).drop("user_id").sort("ts", -pl.col("next_user"))

    def remove_erased(self, clicks: pl.DataFrame, logins: pl.DataFrame) -> pl.DataFrame:
        """Return `clicks`, whole sessions in time order, without those that an erasure covers.

        It covers the events up to its time under every session id of the person, and a user's
        anonymous events before their `logins`, from `find_logins`, on a device.
        """
        if not self._times_ms:
            return clicks
        ids = clicks.select("ts", "session_id", "user_id", visitor_id=VISITOR_ID).join_asof(
            logins, on="ts", by="visitor_id", strategy="forward", check_sortedness=False
        )
        times_ms = ids.with_columns(
            session=self._find_times_ms("session", ids["session_id"]),
            visitor=self._find_times_ms("visitor", ids["visitor_id"]),
            user=self._find_times_ms("user", ids["user_id"]),
            # A table may have its user id only as the session id.
            session_as_user=self._find_times_ms("user", ids["session_id"]),
        ).with_columns(
            user=pl.when(_HAS_USER).then("user").otherwise("next_user"),
            session_as_user=pl.when(~_HAS_USER.any().over("session_id")).then("session_as_user"),
        )
        erased_ms = pl.max_horizontal("session", "visitor", "user", "session_as_user")
        is_kept = pl.col("ts") > erased_ms.max().over("session_id")
        return clicks.filter(times_ms.select(is_kept).to_series())

    def _find_times_ms(self, kind: str, ids: pl.Series) -> pl.Series:
        """Return when each of `ids` of `kind` was last erased, or `_NOT_ERASED_MS`."""
        distinct_ids = ids.drop_nulls().unique().to_list()
        times_ms = {
            identifier: self._times_ms[digest]
            for identifier, digest in zip(
                distinct_ids, self._hash_ids(kind, distinct_ids), strict=True
            )
            if digest in self._times_ms
        }
        return ids.replace_strict(
            pl.Series(list(times_ms), dtype=pl.String),
            pl.Series(list(times_ms.values()), dtype=pl.Int64),
            default=_NOT_ERASED_MS,
            return_dtype=pl.Int64,
        )

    def _hash_ids(self, kind: str, ids: Iterable[str]) -> list[bytes]:
        person = kind.encode()
        return [
            hashlib.blake2b(
                identifier.encode(), digest_size=_DIGEST_BYTES, key=self._key, person=person
            ).digest()
            for identifier in ids
        ]

    async def read_records(self) -> None:
        """Load the erasures recorded so far."""
        async for batch in read_to_end(self._consumer, self._partition):
            for message in batch:
                if message.value and (message.key or b"").startswith(_RECORD_KEY_PREFIX):
                    self._apply_record(message.value, message.offset)

    def _apply_record(self, value: bytes, offset: int) -> None:
        record = None
        with contextlib.suppress(msgspec.DecodeError):
            record = _decode_record(value)
        if record is None or record.format > FORMAT_VERSION:
            raise BrokerError(
                f"{self._partition.topic} offset {offset}: an erasure record cannot be read;"
                " if a later release wrote it, upgrade yoda-stream"
            )
        if isinstance(record, _KeyRecord):
            self._key = self._key or record.key
        else:
            self._times_ms.update(dict.fromkeys(record.hashes, record.erased_ms))

    async def _write_records(self, producer: AIOKafkaProducer, records: Iterable[_Record]) -> None:
        pairs = (
            (_RECORD_KEY_PREFIX + uuid.uuid4().hex.encode(), msgspec.json.encode(record))
            for record in records
        )
        await write_all(producer, self._partition, pairs)
