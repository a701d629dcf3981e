"""Synchronizes the catalog topic with a feed."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from aiokafka import TopicPartition

from yoda_stream.domain.types import Item
from yoda_stream.errors import InputError
from yoda_stream.inputs.records.catalog import CatalogReader, encode_item, make_publishable
from yoda_stream.inputs.records.outcomes import RecordError, format_value
from yoda_stream.kafka.admin.topics import TopicNames, ensure_topics
from yoda_stream.kafka.client.bulk_read import read_to_end
from yoda_stream.kafka.client.bulk_write import write_all
from yoda_stream.kafka.client.factory import open_consumer, open_producer
from yoda_stream.kafka.protocol.batch_header import BATCH_BYTES
from yoda_stream.kafka.stores.catalog_guard import FeedGuard
from yoda_stream.settings import Settings


@dataclass(frozen=True)
class PushResult:
    """The item counts of one `push_catalog` call."""

    published: int
    unchanged: int
    retired: int
    off_sale: int
    available_before: int

    def __str__(self) -> str:
        return (
            f"{self.published:,} published, {self.unchanged:,} unchanged, {self.retired:,} retired"
        )


async def push_catalog(
    settings: Settings,
    items: Sequence[Item],
    *,
    retire: bool = True,
    keep_ids: Collection[str] = (),
    force: bool = False,
    merge: bool = False,
    has_availability: bool = True,
    dry_run: bool = False,
) -> PushResult:
    """Publish the changed `items` to the catalog topic of `settings`.

    Validation precedes every write, and an interrupted push can be repeated.

    Args:
        retire: Retire the published items that are in neither `items` nor `keep_ids`.
        keep_ids: The ids of items that must not be retired.
        force: Skip `FeedGuard`, which otherwise raises `InputError` for a suspicious feed.
        merge: Keep the published value of each field that none of `items` has.
        has_availability: False if the feed lacks it; `merge` then keeps the published value.
        dry_run: Write nothing.
    """
    if not dry_run:
        await ensure_topics(settings)
    partition = TopicPartition(TopicNames.from_settings(settings).catalog, 0)
    unlisted = await _read_latest_values(settings, partition, may_be_missing=dry_run)
    reader = CatalogReader()
    guard = FeedGuard(settings)
    records: list[tuple[bytes, bytes | None]] = []
    merger = _ItemMerger(items, not has_availability) if merge else None
    for item in items:
        key = item.item_id.encode()
        value = encode_item(item)
        published_value = unlisted.pop(key, None)
        old: Item | None = item
        new = item
        if value != published_value:
            old = _decode_published_item(reader, key, published_value)
            new = _require_publishable(merger.merge_item(item, old) if merger and old else item)
            value = encode_item(new)
        guard.add_listed(old, new)
        if value != published_value:
            records.append((key, value))
    n_published = len(records)
    kept_keys = {item_id.encode() for item_id in keep_ids}
    for key, published_value in unlisted.items():
        is_retired = retire and key not in kept_keys
        guard.add_unlisted(_decode_published_item(reader, key, published_value), is_retired)
        if is_retired and (retirement := _encode_retirement(key)) != published_value:
            records.append((key, retirement))
    if not force:
        guard.check_feed()
    if not dry_run:
        async with open_producer(settings, max_batch_size=BATCH_BYTES) as producer:
            await write_all(producer, partition, records)
    return PushResult(
        published=n_published,
        unchanged=len(items) - n_published,
        retired=len(records) - n_published,
        off_sale=len(guard.off_sale_ids),
        available_before=guard.available_count,
    )


def _decode_published_item(reader: CatalogReader, key: bytes, value: bytes | None) -> Item | None:
    """Return the item in a record of the topic, or None if it is absent or unreadable."""
    try:
        return reader.read_message(key, value)[1] if value else None
    except RecordError:
        return None


def _require_publishable(item: Item) -> Item:
    try:
        return make_publishable(item)
    except RecordError as error:
        raise InputError(
            f"nothing was published: a worker would reject item {format_value(item.item_id)}, "
            f"including the published fields that it keeps: {error}"
        ) from error


def _encode_retirement(key: bytes) -> bytes | None:
    """Return a tombstone, or an unavailable row if a worker would parse `key` as JSON."""
    if key.startswith(b'{"'):
        return encode_item(Item(key.decode(errors="replace"), available=False))
    return None


class _ItemMerger:
    """Keeps published fields, so that a feed of only stock or prices erases no other field."""

    def __init__(self, items: Sequence[Item], keep_availability: bool) -> None:
        self._feed_attributes = {name for item in items for name in item.attributes}
        self._keep_groups = all(item.group_id is None for item in items)
        self._keep_availability = keep_availability

    def merge_item(self, item: Item, old: Item) -> Item:
        """Return `item` with the fields of its published row `old` that the feed lacks."""
        kept_attributes = {
            name: value
            for name, value in old.attributes.items()
            if name in item.attributes or name not in self._feed_attributes
        }
        return Item(
            item.item_id,
            item.available and (old.available or not self._keep_availability),
            old.group_id if self._keep_groups else item.group_id,
            kept_attributes | item.attributes,
        )


async def _read_latest_values(
    settings: Settings, partition: TopicPartition, may_be_missing: bool
) -> dict[bytes, bytes]:
    latest_values: dict[bytes, bytes] = {}
    async with open_consumer(settings) as consumer:
        if may_be_missing and partition.topic not in await consumer.topics():
            return latest_values
        async for records in read_to_end(consumer, partition):
            for record in records:
                if record.value:
                    latest_values[record.key] = record.value
                else:
                    latest_values.pop(record.key, None)
    return latest_values
