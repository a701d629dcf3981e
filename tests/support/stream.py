"""A namespace's streams as a shop sees them, and what `replay` says that they should hold."""

import asyncio
import contextlib
import functools
import json
import os
import uuid

import confluent_kafka
import pytest
from aiokafka.partitioner import murmur2

from tests.support.broadcast import publish_unchecked, save_to_directory
from tests.support.forking import ForkedProcess
from tests.support.kafka import TopicReader, produce, wait_until
from yoda_stream.demo.shop import Shop
from yoda_stream.inputs.records.catalog import encode_item
from yoda_stream.kafka.admin.topics import TopicNames, ensure_topics
from yoda_stream.kafka.stores.model_log import PinRecord
from yoda_stream.kafka.stores.model_transfer import ModelWriter
from yoda_stream.models.history import History
from yoda_stream.models.registry import fit_model
from yoda_stream.settings.model import ModelSettings

JAVA = {"partitioner": "murmur2_random"}
START_MS = 1_741_078_800_000


@functools.cache
def get_shop():
    return Shop(300, seed=1)


@functools.cache
def train_shop_model(seed=0):
    """Return a model of that shop."""
    history = History.from_clicks(
        get_shop().generate_history(1500, seed=seed), get_shop().build_catalog()
    )
    return fit_model(history, ModelSettings())


def make_click(session_id, item_id, second, **fields):
    return {"session_id": session_id, "item_id": item_id, "ts": START_MS + 1000 * second, **fields}


def get_partition(session_id, partition_count):
    return (murmur2(session_id.encode()) & 0x7FFFFFFF) % partition_count


def find_session_id(partition, partition_count=2, prefix="s"):
    """Return a session id that hashes to `partition`."""
    ids = (f"{prefix}{number}" for number in range(1000))
    return next(name for name in ids if get_partition(name, partition_count) == partition)


def keep_newest_lists(lists):
    """Return what a consumer keeps: each session's list of highest `seq`."""
    return {entry["session_id"]: entry for entry in sorted(lists, key=lambda entry: entry["seq"])}


def without_seq(entry):
    """Return `entry` without `seq`, and without `list_id`, which is derived from it."""
    return {name: value for name, value in entry.items() if name not in ("seq", "list_id")}


def _fetch_end_offset(consumer, partition):
    def fetch_watermarks():
        with contextlib.suppress(confluent_kafka.KafkaException):  # A new one has no leader yet.
            return consumer.get_watermark_offsets(partition, 60)

    return wait_until(fetch_watermarks, what=f"the end of {partition}")[1]


class StreamFixture:
    def __init__(self, settings):
        self.settings = settings
        self.names = TopicNames.from_settings(settings)
        self._partition_count = asyncio.run(ensure_topics(settings))

    def upsert_items(self, items):
        records = [(item.item_id, encode_item(item)) for item in items]
        produce(self.settings.broker, self.names.catalog, records)

    def publish_model(self, model):
        path = save_to_directory(model, self.settings.cache_dir)
        asyncio.run(publish_unchecked(self.settings, path, model.info))

    def pin_model(self, model):
        async def append_pin():
            async with ModelWriter.open(self.settings) as writer:
                await writer.append_record(PinRecord(model.version))

        asyncio.run(append_pin())

    def publish_shop(self):
        self.upsert_items(get_shop().build_catalog())
        self.publish_model(train_shop_model())

    def replay(self, clicks, *flags, model=None, history=()):
        """Return the lists that the `replay` command makes of these clicks in that shop."""
        directory = self.settings.cache_dir
        events = directory / "events.jsonl"
        catalog = directory / "catalog.jsonl"
        events.write_text("\n".join(map(json.dumps, clicks)))
        catalog.write_bytes(b"\n".join(map(encode_item, get_shop().build_catalog())))
        files = [
            events,
            "--model",
            save_to_directory(model or train_shop_model(), directory),
            "--catalog",
            catalog,
        ]
        if history:
            files += ["--history", directory / "history.jsonl"]
            files[-1].write_text("\n".join(map(json.dumps, history)))
        lists, log = (directory / f"{uuid.uuid4().hex}.{kind}" for kind in ("jsonl", "log"))
        process = ForkedProcess("yoda_stream", ["replay", *files, *flags], os.environ, lists, log)
        assert process.wait() == 0, log.read_text()
        return [json.loads(line) for line in lists.read_bytes().splitlines()]

    def count_offsets(self, topic):
        """Return how many offsets a topic has used."""
        with self._open_consumer(self.names.group) as consumer:
            return sum(_fetch_end_offset(consumer, p) for p in self._list_partitions(topic))

    def wait_committed(self, group=None, timeout_s=180):
        """Wait until the workers have committed all that is on `clicks`, forwards included."""
        partitions = self._list_partitions(self.names.clicks)
        with self._open_consumer(group or self.names.group) as consumer:

            def is_done():
                offsets = [max(entry.offset, 0) for entry in consumer.committed(partitions, 60)]
                return offsets == [_fetch_end_offset(consumer, p) for p in partitions]

            wait_until(is_done, timeout_s, "the workers to commit")

    def _list_partitions(self, topic):
        return [confluent_kafka.TopicPartition(topic, n) for n in range(self._partition_count)]

    def _open_consumer(self, group):
        config = {"bootstrap.servers": self.settings.broker, "group.id": group, "log_level": 2}
        return contextlib.closing(confluent_kafka.Consumer(config))

    def send_clicks(self, clicks, config=JAVA, keyed=True, partition=-1):
        records = ((entry["session_id"] if keyed else None, entry) for entry in clicks)
        produce(self.settings.broker, self.names.clicks, records, partition, config)

    def get_items_after(self, item_id, partition=0):
        """Click it in a new session, and return the source of each item in its list."""
        session_id = find_session_id(partition, self._partition_count, uuid.uuid4().hex)
        self.send_clicks([make_click(session_id, item_id, 0)])

        def find_list(messages):
            return next((m.value() for m in messages if m.key().decode() == session_id), None)

        with TopicReader(self.settings.broker, self.names.recommendations) as reader:
            entry = json.loads(find_list(reader.read_until(find_list)))
        return {item["item_id"]: item["source"] for item in entry["items"]}

    def read_lists(self, at_least):
        """Return all lists, in each session's order, once so many have a `seq` of their own."""
        seen = set()
        read_count = 0

        def is_enough(messages):
            nonlocal read_count
            seen.update((m.key(), json.loads(m.value())["seq"]) for m in messages[read_count:])
            read_count = len(messages)
            return len(seen) >= at_least

        with TopicReader(self.settings.broker, self.names.recommendations) as reader:
            reader.read_to_end()
            return [json.loads(message.value()) for message in reader.read_until(is_enough)]


@pytest.fixture
def stream(kafka_settings):
    return StreamFixture(kafka_settings)
