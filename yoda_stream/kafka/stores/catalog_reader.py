"""Reads the whole catalog topic."""

from collections.abc import AsyncIterator

from aiokafka import AIOKafkaConsumer, TopicPartition

from yoda_stream.inputs.records.catalog import ItemChange
from yoda_stream.inputs.records.catalog_topic import CatalogTopicReader
from yoda_stream.kafka.admin.topics import TopicNames
from yoda_stream.kafka.client.bulk_read import read_to_end
from yoda_stream.models.catalog import Catalog, CatalogBuilder


async def read_catalog(consumer: AIOKafkaConsumer, names: TopicNames) -> Catalog:
    """Return the current items of the catalog topic in `names`, read with `consumer`."""
    builder = CatalogBuilder()
    async for changes in read_catalog_changes(consumer, names):
        builder.add_changes(changes)
    return builder.build_catalog()


async def read_catalog_changes(
    consumer: AIOKafkaConsumer, names: TopicNames
) -> AsyncIterator[list[ItemChange]]:
    """Yield the changes on the catalog topic in `names` in batches, read with `consumer`."""
    reader = CatalogTopicReader()
    async for batch in read_to_end(consumer, TopicPartition(names.catalog, 0)):
        # The workers report the errors.
        changes, _ = reader.read_messages([(record.key, record.value) for record in batch])
        yield changes
