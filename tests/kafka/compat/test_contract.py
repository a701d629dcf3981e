"""What `kafka/compat` assumes about aiokafka. A failure after an upgrade shows what changed."""

import ast
import asyncio
import inspect
import re
from pathlib import Path

import pytest
from aiokafka import AIOKafkaClient
from aiokafka.conn import AIOKafkaConnection
from aiokafka.consumer import fetcher
from aiokafka.protocol.metadata import MetadataRequest

from yoda_stream import kafka
from yoda_stream.kafka.admin.topics import TopicNames, ensure_topics
from yoda_stream.kafka.client import factory
from yoda_stream.kafka.compat import internals
from yoda_stream.kafka.compat.connection import BrokerConnection


def test_private_attributes_are_accessed_only_in_compat():
    accesses = [
        f"{path.name}: {ast.unparse(node)}"
        for path in Path(kafka.__file__).parent.rglob("*.py")
        if path.parent.name != "compat"
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute)
        and re.match("_[a-z]", node.attr)
        and node.attr not in ("_asdict", "_replace")  # Public methods of a named tuple.
        and ast.unparse(node.value) != "self"
    ]
    assert accesses == []


@pytest.mark.parametrize(
    ("library_class", "usage"),
    [
        (AIOKafkaClient, "self._metadata_update(self.cluster, topics)"),
        (AIOKafkaClient, "await create_conn("),
        (AIOKafkaConnection, "self._request_timeout"),
        (fetcher.PartitionRecords, "self._contains_abort_marker(next_batch)"),
        (fetcher.Fetcher, "MemoryRecords("),
        (fetcher.Fetcher, "async def fetched_records("),
    ],
)
def test_aiokafka_still_uses_each_patched_name(library_class, usage):
    assert usage in inspect.getsource(library_class)


def test_our_connection_has_every_method_that_a_client_uses():
    source = inspect.getsource(AIOKafkaClient)
    names = set(re.findall(r"(?:conn|_conns\[.*\])\.(\w+)", source))
    assert "connected" in names
    assert names <= set(dir(BrokerConnection))


@pytest.mark.kafka
async def test_private_client_operations_work_on_a_broker(kafka_settings):
    await ensure_topics(kafka_settings)
    names = TopicNames.from_settings(kafka_settings)
    async with factory.open_admin(kafka_settings) as admin:
        assert len((await internals.send_admin_request(admin, MetadataRequest([]))).brokers) == 1
    async with factory.open_producer(kafka_settings, request_timeout_ms=7000) as producer:
        assert internals.get_request_timeout_s(producer) == 7
        assert isinstance(producer._sender.sender_task, asyncio.Task)
    async with factory.open_consumer(kafka_settings, group_id=names.group) as consumer:
        assert await internals.fetch_partition_numbers(consumer, names.models) == {0}
        assert await internals.fetch_partition_numbers(consumer, "missing") is None
        assert isinstance(consumer._fetcher._fetch_task, asyncio.Task)
        consumer.subscribe([names.models])
        async with asyncio.timeout(60):
            while not consumer.assignment():
                await consumer.getmany(timeout_ms=50)
        assert await internals.confirm_membership(consumer)
