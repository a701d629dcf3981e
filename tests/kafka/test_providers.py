"""Older brokers and the limits of managed providers, on real Kafka."""

import asyncio
from pathlib import Path

import pytest
from aiokafka import TopicPartition

from tests.support import protocol_proxy
from tests.support.broadcast import write_history_file
from tests.support.kafka import create_topic, produce, read_topic, wait_until
from tests.support.protocol_proxy import FETCH, METADATA, PRODUCE, ProtocolProxy
from tests.support.stream import StreamFixture, make_click
from tests.support.worker import WorkerPool
from yoda_stream.common.clock import DAY_MS
from yoda_stream.demo.broker import LocalBroker
from yoda_stream.errors import BrokerError, SettingsError
from yoda_stream.kafka.admin.topics import TopicNames, describe_topics, ensure_topics
from yoda_stream.kafka.client import trailing_gap
from yoda_stream.kafka.client.bulk_read import read_to_end
from yoda_stream.kafka.client.cluster import Cluster
from yoda_stream.kafka.client.factory import connect_client, open_admin, open_consumer
from yoda_stream.kafka.stores.changelog import Changelog, OffsetMetadata
from yoda_stream.settings import load_settings

pytestmark = pytest.mark.kafka

KAFKA_3_LOCK_FILE = Path(protocol_proxy.__file__).with_name("kafka-3.lock")


@pytest.fixture
def proxy(broker):
    with ProtocolProxy(broker.address) as server:
        yield server


def fetch_config(settings, short_name):
    async def describe_topic():
        async with open_admin(settings) as admin:
            (state,) = (
                await describe_topics(admin, [f"{settings.namespace}.{short_name}"])
            ).values()
        return state.config

    return asyncio.run(describe_topic())


def check_restart(workers, settings):
    """Ingest a catalog and serve a session across a restart of one of `workers`."""
    stream = StreamFixture(settings)
    products = f"shop-{settings.namespace}"
    create_topic(settings.broker, products)
    produce(settings.broker, products, [(name, {"item_id": name}) for name in ["mug", "lid"]])
    for count, item_id in enumerate(["mug", "lid"], 1):
        worker = workers.start(inputs__catalog_topic=products)
        read_topic(settings.broker, stream.names.catalog, 2)
        stream.send_clicks([make_click("s", item_id, count)])
        assert len(stream.read_lists(count)) == count
        assert worker.stop() == 0
    assert sum(line["records"] for line in worker.find_log_records("partition restored")) == 1
    assert [item["item_id"] for item in stream.read_lists(2)[-1]["items"]] == ["mug"]


def test_a_worker_and_doctor_run_on_kafka_3(command, namespace, tmp_path):
    with LocalBroker(lock_file=KAFKA_3_LOCK_FILE) as broker:
        flags = {"broker": broker.address, "namespace": namespace, "kafka__partitions": 2}
        with WorkerPool(tmp_path, compaction__enabled=False, **flags) as workers:
            check_restart(workers, load_settings(**flags))
        assert [line.split()[0] for line in command("doctor", **flags).splitlines()] == ["ok"] * 4


def test_a_worker_negotiates_the_versions_of_event_hubs(proxy, kafka_settings, workers, command):
    proxy.max_versions = {PRODUCE: 5, FETCH: 6, METADATA: 5}
    workers.settings["broker"] = proxy.address
    check_restart(workers, kafka_settings)
    assert "warning rights: the broker does not report" in command("doctor", broker=proxy.address)
    used = {request for request in proxy.requests if request[0] in proxy.max_versions}
    assert used == set(proxy.max_versions.items())


def test_missing_requests_are_named_in_one_line(proxy, workers, command):
    proxy.max_versions = {FETCH: 4} | dict.fromkeys(protocol_proxy.TRANSACTION_APIS, -1)
    expected = (
        f"Kafka at {proxy.address} lacks requests that we need: Fetch v5 to v11 (it has v4),"
        " AddPartitionsToTxn, AddOffsetsToTxn, EndTxn, TxnOffsetCommit"
    )
    with pytest.raises(BrokerError) as error:
        command("doctor", broker=proxy.address)
    assert str(error.value) == expected
    worker = workers.start(ready=False, broker=proxy.address)
    assert worker.wait_exit() == 1
    assert worker.output.splitlines()[-1] == f"error: {expected}"


def test_a_blocked_start_is_logged_with_its_cause(proxy, workers):
    proxy.dropped_apis = {FETCH}
    worker = workers.start(ready=False, broker=proxy.address)
    wait_until(lambda: worker.find_log_records("still loading the catalogue"))
    assert "closed" in worker.find_log_records("Kafka does not answer")[0]["cause"]
    proxy.dropped_apis = set()
    worker.wait_ready()


def test_overrides_reach_the_plan_and_new_topics(yoda, kafka_settings, tmp_path):
    path = tmp_path / "yoda.toml"
    path.write_text(
        "[kafka.topic_config]\n"
        'all = { segment.ms = 7200000, "min.insync.replicas" = "" }\n'
        'sessions = { "segment.ms" = "3600000", "segment.bytes" = "", preallocate = false }\n'
    )
    plan = yoda("topics", "plan", "--config", path)
    assert "min.insync.replicas" not in plan
    assert "--config preallocate=false" in plan
    yoda("topics", "create", "--config", path)
    assert fetch_config(kafka_settings, "clicks")["segment.ms"] == "7200000"
    config = fetch_config(kafka_settings, "sessions")
    assert (config["segment.ms"], config["segment.bytes"]) == ("3600000", str(1 << 30))


@pytest.mark.parametrize(
    ("overrides", "error_type", "message"),
    [
        (
            {"click": {"segment.ms": 1}},
            SettingsError,
            'unknown topic "click"; expected all, clicks',
        ),
        ({"all": {"cleanup.policy": "delete"}}, SettingsError, "cleanup.policy cannot be"),
        ({"clicks": {"segment.msec": 1}}, BrokerError, r"segment\.msec.*kafka\.topic_config"),
    ],
)
def test_an_invalid_override_is_named(yoda, overrides, error_type, message):
    with pytest.raises(error_type, match=message):
        yoda("topics", "create", kafka__topic_config=overrides)


def test_defaults_adapt_to_the_limits_of_msk_express(proxy, command, kafka_settings, caplog):
    def accepts_config(key, value):
        if key == "max.compaction.lag.ms":
            return int(value) >= 7 * DAY_MS
        return key not in ("segment.ms", "segment.bytes", "min.insync.replicas")

    proxy.accepts_config = accepts_config
    command("topics", "create", broker=proxy.address)
    config = fetch_config(kafka_settings, "sessions")
    assert config["max.compaction.lag.ms"] == str(7 * DAY_MS)
    assert (config["cleanup.policy"], config["segment.bytes"]) == ("compact", str(1 << 30))
    assert f"refuses max.compaction.lag.ms={DAY_MS}; using {7 * DAY_MS}" in caplog.text
    assert "fault" not in command("doctor", broker=proxy.address)


def test_a_setting_that_bounds_erasure_is_omitted_only_on_request(proxy, command):
    refused = ["max.compaction.lag.ms", "delete.retention.ms"]
    proxy.accepts_config = lambda key, _: key not in refused
    with pytest.raises(BrokerError, match=r"refuses max.compaction.lag.ms=\d+ and delete.ret"):
        command("topics", "create", broker=proxy.address)
    overrides = {"all": dict.fromkeys(refused, "")}
    assert "models: ready" in command(
        "topics", "create", broker=proxy.address, kafka__topic_config=overrides
    )


def test_unreported_settings_are_a_warning(proxy, command, kafka_settings, tmp_path):
    command("topics", "create", broker=proxy.address)
    proxy.hidden_configs = set(fetch_config(kafka_settings, "clicks"))
    history = write_history_file(tmp_path, [make_click("old", "lid", 0)])
    command("import", history, broker=proxy.address)
    report = command("doctor", broker=proxy.address)
    assert "warning topics: not checked, as the broker omits them: cleanup.policy, " in report


async def test_reading_ends_when_the_last_marker_is_removed(proxy, kafka_settings, monkeypatch):
    monkeypatch.setattr(trailing_gap, "MIN_DURATION_S", 0.3)
    settings = kafka_settings.model_copy(update={"broker": proxy.address})
    names = TopicNames.from_settings(settings)
    await ensure_topics(settings)
    client = await connect_client(settings)
    changelog = Changelog(Cluster(client, {names.sessions: 2, names.clicks: 2}), names, 0)
    await changelog.init_transactions()
    await changelog.commit_transaction([(b"key", b"value")], [], 0, OffsetMetadata())
    await changelog.init_transactions()
    proxy.removes_trailing_markers = True
    async with asyncio.timeout(50), open_consumer(settings) as consumer:
        tables = changelog.read_records()
        assert [table.get_pairs() async for table in tables] == [[(b"key", b"value")]]
        batches = read_to_end(consumer, TopicPartition(names.sessions, 0))
        assert [record.value async for batch in batches for record in batch] == [b"value"]
    await client.close()
