"""Real workers on real Kafka, without faults."""

import base64
import collections
import json
import socket

import confluent_kafka
import msgspec
import pytest

from tests.support.kafka import produce, read_latest_values, read_topic, wait_until
from tests.support.stream import (
    JAVA,
    find_session_id,
    get_partition,
    get_shop,
    keep_newest_lists,
    make_click,
    train_shop_model,
    without_seq,
)
from yoda_stream.domain.click_frame import to_clicks
from yoda_stream.domain.types import Item
from yoda_stream.kafka.protocol.headers import FORGET_HEADER, FORWARD_HEADER
from yoda_stream.limits import MAX_MESSAGE_BYTES

pytestmark = pytest.mark.kafka


def generate_clicks(n_sessions, seed):
    return msgspec.to_builtins(to_clicks(get_shop().generate_history(n_sessions, seed=seed)))


def group_by_session(lists):
    sessions = collections.defaultdict(list)
    for entry in lists:
        sessions[entry["session_id"]].append(without_seq(entry))
    return sessions


def send_raw_record(stream, partition, value, headers):
    producer = confluent_kafka.Producer({"bootstrap.servers": stream.settings.broker})
    producer.produce(stream.names.clicks, value, partition=partition, headers=headers)
    assert producer.flush(60) == 0


def test_lists_equal_replay_for_every_compression_codec(stream, workers):
    stream.publish_shop()
    worker = workers.start(worker__shed_after_s="inf")
    # No user returns: in `replay` an earlier session would have ended, and here it has not.
    clicks = [click | {"user_id": None} for click in generate_clicks(300, seed=5)]
    codecs = ["none", "gzip", "snappy", "lz4", "zstd"]
    chunk_size = len(clicks) // len(codecs) + 1
    for index, codec in enumerate(codecs):
        stream.send_clicks(
            clicks[index * chunk_size : (index + 1) * chunk_size],
            JAVA | {"compression.type": codec},
        )

    lists = stream.read_lists(len(clicks))
    assert group_by_session(lists) == group_by_session(stream.replay(clicks))
    assert all(len(entry["items"]) == 10 for entry in lists)
    triggers = read_topic(stream.settings.broker, stream.names.clicks)
    assert {(entry["session_id"], entry["seq"]) for entry in lists} == {
        (message.key().decode(), message.offset()) for message in triggers
    }

    stream.wait_committed()
    version = train_shop_model().version
    assert worker.get_metric("yoda_events_total") == len(clicks)
    assert worker.get_metric("yoda_events_total", outcome="accepted") == len(clicks)
    assert worker.get_metric("yoda_latency_seconds_bucket", le="300.0") == len(clicks)
    assert worker.get_metric("yoda_active_sessions") == 300
    assert worker.get_metric("yoda_consumer_lag") == 0
    assert worker.get_metric("yoda_model_info", version=version) == 1
    assert 0 < worker.get_metric("yoda_hits_total") < worker.get_metric("yoda_judged_lists_total")
    assert worker.stop() == 0
    assert {json.loads(line)["level"] for line in worker.output.splitlines()} == {"info"}


def test_session_stays_on_one_partition_for_any_partitioner(stream, workers):
    stream.publish_shop()
    worker = workers.start(worker__shed_after_s="inf")
    clicks = [make_click(f"s{n % 40}", f"p{n * 7 % 300}", n) for n in range(600)]
    stream.send_clicks(clicks[0::3], config={})  # librdkafka's own partitioner
    stream.send_clicks(clicks[1::3], JAVA)
    stream.send_clicks(clicks[2::3], {"sticky.partitioning.linger.ms": 0}, keyed=False)

    lists = stream.read_lists(len(clicks))
    assert worker.get_metric("yoda_events_total", outcome="forwarded") > 100
    assert group_by_session(keep_newest_lists(lists).values()) == group_by_session(
        keep_newest_lists(stream.replay(clicks)).values()
    )
    seqs = collections.defaultdict(list)
    for message in read_topic(stream.settings.broker, stream.names.recommendations):
        assert message.partition() == get_partition(message.key().decode(), 2)
        seqs[message.key()].append(json.loads(message.value())["seq"])
    assert all(entry == sorted(set(entry)) and len(entry) == 15 for entry in seqs.values())


def test_slow_path_clicks_give_the_same_lists_as_replay(stream, workers):
    stream.publish_shop()
    workers.start(worker__shed_after_s="inf")
    session_ids = ["plain", "café", 'a"b\\c', "tab\t!", "7"]
    extras = [{}, {"page": "home"}, {"type": "cart"}, {"user_id": 9}, {"item_id": "CRÈME"}, {}]
    clicks = [make_click(session_ids[n % 5], f"p{n}", n) | extras[n % 6] for n in range(90)]
    stream.send_clicks(clicks, keyed=False, partition=0)

    assert group_by_session(stream.read_lists(len(clicks))) == group_by_session(
        stream.replay(clicks)
    )
    for message in read_topic(stream.settings.broker, stream.names.recommendations):
        session_id = json.loads(message.value())["session_id"]
        assert (message.key().decode(), message.partition()) == (
            session_id,
            get_partition(session_id, 2),
        )


def test_model_swap_under_load_loses_no_session_state(stream, workers):
    stream.publish_shop()
    worker = workers.start(worker__shed_after_s="inf")
    old = train_shop_model()
    new = train_shop_model(seed=1)
    clicks = []

    def send_more_clicks():
        new_clicks = [
            make_click(f"s{n % 150}", f"p{n * 7 % 293}", n // 150)
            for n in range(len(clicks), len(clicks) + 300)
        ]
        stream.send_clicks(new_clicks)
        clicks.extend(new_clicks)

    send_more_clicks()
    stream.read_lists(len(clicks))
    stream.publish_model(new)
    wait_until(
        lambda: send_more_clicks() or worker.get_metric("yoda_model_info", version=new.version)
    )
    send_more_clicks()

    lists = stream.read_lists(len(clicks))
    assert len(lists) == len(clicks)
    expected = {
        (entry["session_id"], entry["ts"], entry["model"]): without_seq(entry)
        for model in (old, new)
        for entry in stream.replay(clicks, model=model)
    }
    assert {entry["model"] for entry in lists} == {old.version, new.version}
    for entry in lists:
        assert without_seq(entry) == expected[entry["session_id"], entry["ts"], entry["model"]]


def test_new_installation_applies_updates_without_restart(
    kafka_settings, workers, request, tmp_path
):
    (config := tmp_path / "yoda.toml").write_text("")
    worker = workers.start("--config", config)
    stream = request.getfixturevalue("stream")

    def get_recommended_ids():
        return stream.get_items_after("007").keys()

    assert not get_recommended_ids()
    assert stream.read_lists(1)[0]["model"] == "none"
    stream.upsert_items([Item("007"), Item("MUG"), Item("SCALE-2")])
    wait_until(lambda: get_recommended_ids() == {"MUG", "SCALE-2"})
    stream.upsert_items([Item("SCALE-2", available=False)])
    wait_until(lambda: get_recommended_ids() == {"MUG"})
    produce(kafka_settings.broker, stream.names.catalog, [("X", "{"), ("MUG", None)])
    stream.upsert_items([Item("SCALE-2"), Item("JUG")])
    wait_until(lambda: get_recommended_ids() == {"SCALE-2", "JUG"})
    (letter,) = read_topic(kafka_settings.broker, stream.names.dead_letters, at_least=1)
    assert json.loads(letter.value())["topic"] == stream.names.catalog

    config.write_text('[rules]\nblock_items = ["JUG"]\n')
    wait_until(lambda: get_recommended_ids() == {"SCALE-2"})
    config.write_text("[rules]\nblock_itemz = []\n")
    wait_until(lambda: worker.find_log_records("new settings refused"))
    assert get_recommended_ids() == {"SCALE-2"}


@pytest.mark.parametrize("with_payloads", [False, True])
def test_invalid_events_become_dead_letters(stream, workers, with_payloads):
    worker = workers.start(worker__dead_letter_payloads=with_payloads)
    session_id = find_session_id(0)
    bad = [
        b"secret, not JSON",
        json.dumps({"session_id": "secret"}).encode(),
        json.dumps(make_click("secret" * 50, "i", 0)).encode(),
        b'{"session_id": "secret", "item_id": "\xff", "ts": 1741078800000}',
        b'{"session_id": "secret", "item_id": ' + b"[" * 100_000,
        json.dumps(make_click("secret", "i", 0, pad="x" * MAX_MESSAGE_BYTES)).encode(),
    ]
    values = [
        *bad,
        None,
        make_click(session_id, "i", 0, type="page"),
        make_click(session_id, "i", 1),
    ]
    produce(stream.settings.broker, stream.names.clicks, [(b"k", v) for v in values], partition=0)

    assert [entry["seq"] for entry in stream.read_lists(1)] == [len(values) - 1]
    messages = read_topic(stream.settings.broker, stream.names.dead_letters, len(bad))
    letters = [json.loads(message.value()) for message in messages]
    positions = [(letter["topic"], letter["partition"], letter["offset"]) for letter in letters]
    assert positions == [(stream.names.clicks, 0, offset) for offset in range(len(bad))]
    assert "item_id is missing" in letters[1]["reason"]
    payloads = [base64.b64decode(letter.pop("payload", "")) for letter in letters]
    assert payloads == [value[:MAX_MESSAGE_BYTES] if with_payloads else b"" for value in bad]
    assert "secret" not in json.dumps(letters) + worker.output
    assert worker.get_metric("yoda_events_total", outcome="rejected") == len(bad)
    assert worker.get_metric("yoda_events_total", outcome="skipped") == 2
    assert len(worker.find_log_records("record rejected")) == 3


def test_repeated_forward_does_not_restore_an_erased_session(stream, workers):
    broker = stream.settings.broker
    names = stream.names
    erased_id = find_session_id(0, prefix="gone")
    returning_id = find_session_id(0, prefix="back")
    worker = workers.start()
    stream.send_clicks(
        [make_click(erased_id, "a", 0, user_id="u1"), make_click(returning_id, "a", 0)], partition=1
    )
    stream.wait_committed()
    assert worker.stop() == 0
    forward = next(m for m in read_topic(broker, names.clicks) if m.partition() == 0)
    assert dict(forward.headers()).keys() == {FORWARD_HEADER}

    request = json.dumps({"session_ids": [returning_id], "user_ids": ["u1"]})
    send_raw_record(stream, 0, request, [(FORGET_HEADER, b"1")])
    send_raw_record(stream, 0, "{", [(FORGET_HEADER, b"1")])
    send_raw_record(stream, 0, forward.value(), forward.headers())
    send_raw_record(
        stream, 0, json.dumps(make_click(returning_id, "b", 1)), [("traceparent", b"00-1")]
    )
    worker = workers.start(sessions__idle_timeout_s=5)
    stream.wait_committed()

    assert worker.get_metric("yoda_events_total", outcome="duplicate") == 1
    assert worker.get_metric("yoda_dead_letters_total") == 1
    (ended,) = read_topic(broker, names.history, at_least=1)
    later = make_click(returning_id, "b", 1)["ts"]
    assert ended.key().decode().startswith(f"{returning_id}|{later}|{later}@")
    assert read_latest_values(broker, names.sessions) == {}


def test_load_shedding_skips_only_lists(stream, workers):
    stream.publish_shop()
    clicks = [make_click("crawler", f"p{n * 7 % 300}", n) for n in range(15_000)]
    stream.send_clicks(clicks)
    worker = workers.start(worker__shed_after_s=0.1)
    stream.wait_committed()

    lists = stream.read_lists(1)
    assert worker.get_metric("yoda_events_total", outcome="accepted") == len(clicks)
    assert len(lists) < 1000
    assert without_seq(lists[-1]) == without_seq(stream.replay(clicks[-200:])[-1])
    (state,) = read_latest_values(stream.settings.broker, stream.names.sessions).values()
    assert len(state) < 20_000


def test_startup_failure_prints_one_error_line(kafka_settings, workers):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        worker = workers.start(ready=False, web__port=port)
        assert worker.wait_exit() == 1
    assert worker.output.startswith(f"error: cannot listen on 127.0.0.1:{port}: Address already")

    worker = workers.start(ready=False, broker=f"127.0.0.1:{port}")
    assert worker.wait_exit() == 1
    assert (
        worker.output == f"error: cannot reach Kafka at 127.0.0.1:{port}: nothing listens there\n"
    )
