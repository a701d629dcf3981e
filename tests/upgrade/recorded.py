"""Read what the release wrote, and load its records into a Kafka namespace."""

import asyncio
import base64
import gzip
import json
from pathlib import Path

import confluent_kafka
from aiokafka import AIOKafkaConsumer, TopicPartition
from confluent_kafka import admin

from tests.support.kafka import wait_until

RELEASE_DIRECTORY = Path(__file__).parent / "8d4ab96"
CATALOG_PATH = RELEASE_DIRECTORY / "catalog.jsonl"
ALGORITHMS = ["yoda", "yoda-paper", "neighbours", "rules", "popular"]
_TIMEOUT_S = 60
_LEADER_TOPIC = {"partition_count": 1, "config": {"retention.ms": "86400000"}, "records": []}
"""The release also creates this topic for Faust's leader election, and stores nothing in it."""


def read_json(relative_path):
    """Return the JSON fixture at `relative_path`, which may be gzipped."""
    path = RELEASE_DIRECTORY / relative_path
    content = path.read_bytes()
    return json.loads(gzip.decompress(content) if path.suffix == ".gz" else content)


def get_model_path(name):
    return RELEASE_DIRECTORY / "models" / f"{name}.safetensors"


def get_model_version(name):
    return read_json("expected/models.json.gz")[name]["info"]["version"]


def read_latest_values(topic):
    """Return the value of each key that log compaction would leave in the recorded `topic`."""
    records = read_json("kafka.json.gz")["topics"][topic]["records"]
    values = {_decode_bytes(record["key"]): _decode_bytes(record["value"]) for record in records}
    return {key: value for key, value in values.items() if value is not None}


def load_namespace(address, namespace):
    """Recreate the release's topics, records and group offsets in `namespace` at `address`."""
    recording = read_json("kafka.json.gz")
    topics = {f"{namespace}.{name}": topic for name, topic in recording["topics"].items()}
    topics[f"{namespace}.faust-__assignor-__leader"] = _LEADER_TOPIC
    _create_topics(address, topics)
    _produce_records(address, topics)
    asyncio.run(_commit_offsets(address, namespace, recording["group_offsets"]))


async def _commit_offsets(address, namespace, group_offsets):
    """This uses aiokafka because confluent-kafka appends a NUL byte to an offset's metadata."""
    offsets = {
        TopicPartition(f"{namespace}.clicks", entry["partition"]): (
            entry["offset"],
            entry["metadata"],
        )
        for entry in group_offsets
    }
    options = {"group_id": f"{namespace}.workers", "enable_auto_commit": False}
    async with AIOKafkaConsumer(bootstrap_servers=address, **options) as consumer:
        consumer.assign(list(offsets))
        await consumer.commit(offsets)


def _create_topics(address, topics):
    client = admin.AdminClient({"bootstrap.servers": address})
    requests = [
        admin.NewTopic(name, topic["partition_count"], 1, config=topic["config"])
        for name, topic in topics.items()
    ]
    for future in client.create_topics(requests).values():
        future.result(_TIMEOUT_S)
    wait_until(lambda: topics.keys() <= client.list_topics(timeout=_TIMEOUT_S).topics.keys())


def _produce_records(address, topics):
    """Records get the current time, since retention would delete them at their recorded one."""
    config = {"bootstrap.servers": address, "enable.idempotence": True, "log_level": 3}
    producer = confluent_kafka.Producer(config)
    errors = []
    for name, topic in topics.items():
        producer.list_topics(name, _TIMEOUT_S)
        for record in topic["records"]:
            producer.produce(
                name,
                key=_decode_bytes(record["key"]),
                value=_decode_bytes(record["value"]),
                partition=record["partition"],
                headers=[(key, _decode_bytes(value)) for key, value in record["headers"]],
                on_delivery=lambda error, _: errors.append(error),
            )
    assert producer.flush(_TIMEOUT_S) == 0
    assert not any(errors), errors


def _decode_bytes(text):
    return None if text is None else base64.b64decode(text)
