import asyncio

import pytest
from confluent_kafka.admin import AdminClient, NewTopic

from tests.support.kafka import wait_until
from yoda_stream.demo.broker import find_free_port
from yoda_stream.errors import BrokerError
from yoda_stream.kafka.admin.diagnostics import check_cluster
from yoda_stream.kafka.admin.topics import (
    build_durability_config,
    choose_replication_factor,
    ensure_topics,
)
from yoda_stream.settings import Settings, load_settings

pytestmark = pytest.mark.kafka


@pytest.fixture
def create(broker, namespace):
    admin = AdminClient({"bootstrap.servers": broker.address, "log_level": 3})

    def create_topic(name, partitions, config=None):
        topic = NewTopic(f"{namespace}.{name}", partitions, 1, config=config or {})
        admin.create_topics([topic])[topic.topic].result(60)
        wait_until(lambda: topic.topic in admin.list_topics(timeout=60).topics)

    return create_topic


def test_created_topics_pass_doctor(yoda, namespace):
    assert f"{namespace}.clicks: 3 partitions" in yoda("topics", "create", "--partitions", 3)
    assert [line.split()[0] for line in yoda("doctor").splitlines()] == ["ok"] * 4
    with pytest.raises(BrokerError, match="already has 3 partitions"):
        yoda("topics", "create", "--partitions", 4)


async def test_concurrent_creation_uses_the_partition_count_of_clicks(kafka_settings, create):
    create("clicks", 3, {"message.timestamp.type": "LogAppendTime"})
    assert await asyncio.gather(*(ensure_topics(kafka_settings) for _ in range(3))) == [3, 3, 3]


@pytest.mark.parametrize("topic", ["models", "model-chunks", "catalog", "sessions"])
async def test_retention_limit_on_a_permanent_topic_is_rejected(kafka_settings, create, topic):
    create(topic, 1, {"cleanup.policy": "compact,delete"})
    with pytest.raises(BrokerError, match=f"{topic} expires data"):
        await ensure_topics(kafka_settings)


async def test_mismatched_partition_counts_are_refused(kafka_settings, create):
    create("clicks", 2)
    create("history", 3)
    with pytest.raises(BrokerError, match=r"history has 3 partitions and \w+.clicks has 2"):
        await ensure_topics(kafka_settings)


def test_the_doctor_names_each_fault(yoda, create, capsys):
    create("clicks", 2, {"retention.ms": "-1"})
    create("sessions", 2, {"cleanup.policy": "compact"})
    with pytest.raises(BrokerError, match="faults found"):
        yoda("doctor")
    report = capsys.readouterr().out
    assert "models does not exist" in report
    assert "clicks needs message.timestamp.type=LogAppendTime" in report
    assert "clicks keeps visitor data for ever" in report
    assert "sessions keeps visitor data for ever" in report


@pytest.mark.parametrize(
    ("topic", "config"),
    [
        ("history", {"cleanup.policy": "compact,delete", "retention.ms": "-1"}),
        ("history", {"cleanup.policy": "compact,delete", "retention.ms": str(2**63 - 1)}),
        ("history", {"cleanup.policy": "compact"}),
        ("sessions", {"cleanup.policy": "compact", "delete.retention.ms": str(2**63 - 1)}),
        ("recommendations", {"retention.ms": "-1"}),
        ("dead-letters", {"retention.ms": "-1"}),
    ],
)
async def test_the_doctor_reports_unlimited_retention(kafka_settings, create, topic, config):
    create(topic, 1, config | {"max.compaction.lag.ms": "86400000"})
    faults = [f.text async for f in check_cluster(kafka_settings) if f.level == "fault"]
    assert any(f"{topic} keeps visitor data for ever" in fault for fault in faults)


async def test_unreachable_broker_raises_a_one_line_error():
    with pytest.raises(BrokerError, match=r"^cannot reach Kafka at .*: nothing listens there$"):
        await ensure_topics(load_settings(broker=f"127.0.0.1:{find_free_port()}"))


def test_replication_factor_depends_on_broker_count():
    copies = [choose_replication_factor(Settings(), n_brokers) for n_brokers in (1, 2, 3, 9)]
    assert copies == [1, 2, 3, 3]
    assert [build_durability_config(n)["min.insync.replicas"] for n in copies] == [
        "1",
        "1",
        "2",
        "2",
    ]
