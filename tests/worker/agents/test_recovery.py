"""Restarts, rebalances, outages and damaged topics, one at a time."""

import time

import confluent_kafka
import pytest
from confluent_kafka.admin import AdminClient, NewPartitions

from tests.support.kafka import compact_eagerly, produce, read_latest_values, read_topic, wait_until
from tests.support.stream import (
    StreamFixture,
    find_session_id,
    keep_newest_lists,
    make_click,
    without_seq,
)
from tests.support.worker import WorkerPool, get_broken_program
from yoda_stream.demo.broker import LocalBroker
from yoda_stream.domain.types import Item
from yoda_stream.engine.sessions.frames import summarize_records
from yoda_stream.inputs.records.catalog import encode_item
from yoda_stream.settings import load_settings

pytestmark = pytest.mark.kafka


@pytest.fixture
def admin(broker):
    return AdminClient({"bootstrap.servers": broker.address})


def read_session_event_counts(stream):
    values = read_latest_values(stream.settings.broker, stream.names.sessions).values()
    return {entry.session_id: entry.n_events for entry in summarize_records(list(values))}


def wait_until_stalled(worker):
    wait_until(lambda: worker.get_metric("yoda_lists_total") and worker.get("/healthz")[0] == 503)


def list_restored_partitions(worker):
    return [line["partition"] for line in worker.find_log_records("partition restored")]


def test_crash_at_any_processing_stage_loses_no_event(stream, workers):
    workers.settings["worker__session_timeout_s"] = 2
    stream.publish_shop()
    item_ids = ["007", 7, "CAFÉ-CRÈME-250", 9007199254740993, "p1", "p2", "p3", "p4", "p5"]
    clicks = [make_click("s", item_id, second) for second, item_id in enumerate(item_ids)]
    worker = workers.start()
    stream.send_clicks(clicks[:4])
    stream.read_lists(4)
    assert worker.stop() == 0
    assert read_session_event_counts(stream) == {"s": 4}
    stream.send_clicks(clicks[4:5])

    assert workers.start(ready=False, program=get_broken_program("bug")).wait_exit(240) == 1
    for defect in ("no-delivery", "no-commit"):
        worker = workers.start(program=get_broken_program(defect), worker__stall_timeout_s=2)
        wait_until_stalled(worker)
        worker.kill()
    stream.send_clicks(clicks[5:])
    workers.start()
    stream.wait_committed()

    lists = stream.read_lists(9)
    assert [entry["seq"] for entry in lists][:6] == [0, 1, 2, 3, 4, 4]
    expected = stream.replay(clicks)
    assert [without_seq(f) for f in lists] == [without_seq(expected[f["seq"]]) for f in lists]
    assert read_session_event_counts(stream) == {"s": 9}


def test_paused_owner_is_fenced_after_rebalance(stream, workers):
    workers.settings["worker__session_timeout_s"] = 4
    ids = [find_session_id(0), find_session_id(1)]
    first = workers.start()
    stream.send_clicks([make_click(session_id, "a", 0) for session_id in ids])
    stream.wait_committed()
    second = workers.start()
    assert (sorted(list_restored_partitions(first)), list_restored_partitions(second)) == (
        [0, 1],
        [1],
    )
    wait_until(lambda: first.get_metric("yoda_active_sessions") == 1)

    # Partition 0 goes to the second worker and comes back, all while the first is frozen.
    first.freeze()
    stream.send_clicks([make_click(session_id, "b", 1) for session_id in ids])
    stream.wait_committed()
    assert second.stop() == 0
    first.resume()
    stream.send_clicks([make_click(session_id, "c", 2) for session_id in ids])
    stream.wait_committed()

    assert first.get_metric("yoda_fenced_total") == 1
    assert sorted(list_restored_partitions(first)) == [0, 0, 1, 1]
    sizes = [m.value() for m in read_topic(stream.settings.broker, stream.names.sessions)]
    assert sorted(entry.n_events for entry in summarize_records(sizes)) == [1, 1, 2, 2, 3, 3]


def test_fenced_owner_restores_its_partition(stream, workers):
    worker = workers.start()
    session_id = find_session_id(0)
    stream.send_clicks([make_click(session_id, "a", 0)])
    stream.wait_committed()
    config = {"bootstrap.servers": stream.settings.broker}
    other_producer = confluent_kafka.Producer(
        config | {"transactional.id": f"{stream.names.group}-0"}
    )
    other_producer.init_transactions(60)
    other_producer.begin_transaction()
    other_producer.produce(stream.names.sessions, None, session_id, partition=0)
    assert other_producer.flush(60) == 0

    stream.send_clicks([make_click(session_id, "b", 1)])
    stream.wait_committed()
    assert worker.get_metric("yoda_fenced_total") == 1
    assert read_session_event_counts(stream) == {session_id: 2}


def test_worker_is_not_ready_until_restored(stream, workers):
    worker = workers.start()
    stream.send_clicks([make_click(find_session_id(0), "a", 0)])
    stream.wait_committed()
    assert worker.stop() == 0
    # An open transaction keeps the end of partition 0's changelog out of reach.
    config = {"bootstrap.servers": stream.settings.broker, "transaction.timeout.ms": 400_000}
    blocker = confluent_kafka.Producer(config | {"transactional.id": stream.names.prefix + "x"})
    blocker.init_transactions(60)
    blocker.begin_transaction()
    blocker.produce(stream.names.sessions, None, find_session_id(0), partition=0)
    assert blocker.flush(60) == 0

    restoring = (503, "restoring partitions [0]\n")
    worker = workers.start(ready=False)
    wait_until(lambda: worker.get("/readyz") == restoring)
    assert worker.stop() == 0
    worker = workers.start(ready=False, worker__stall_timeout_s=2)
    wait_until(lambda: worker.get("/healthz")[0] == 503 and worker.get("/readyz") == restoring)
    blocker.abort_transaction(60)
    assert worker.wait_ready().get_metric("yoda_active_sessions") == 1


def test_catalog_ending_in_transaction_marker_loads_before_first_list(stream, workers):
    config = {"bootstrap.servers": stream.settings.broker}
    feed = confluent_kafka.Producer(config | {"transactional.id": stream.names.prefix + "feed"})
    feed.init_transactions(60)
    for item_id, end in [("KEPT", feed.commit_transaction), ("ABORTED", feed.abort_transaction)]:
        feed.begin_transaction()
        feed.produce(stream.names.catalog, encode_item(Item(item_id)), item_id)
        feed.flush(60)
        end(60)
    stream.send_clicks([make_click("s", "a", 0)])
    workers.start()
    assert [item["item_id"] for item in stream.read_lists(1)[0]["items"]] == ["KEPT"]


def test_catalog_with_offset_gaps_loads_before_first_list(stream, workers):
    broker = stream.settings.broker
    topic = stream.names.catalog
    stream.upsert_items([Item("GONE"), Item("KEPT", available=False)])
    produce(broker, topic, [("GONE", None)])
    compact_eagerly(broker, topic)

    def has_gaps():
        stream.upsert_items([Item("KEPT")])
        offsets = [message.offset() for message in read_topic(broker, topic)]
        return offsets[0] > 0 and len(offsets) <= offsets[-1] - offsets[0]

    wait_until(has_gaps)
    stream.send_clicks([make_click("s", "a", 0)])
    workers.start()
    assert [item["item_id"] for item in stream.read_lists(1)[0]["items"]] == ["KEPT"]


def test_sessions_end_on_their_own_partitions_clock(stream, workers):
    """Partition 1 is read long after it was written, and a device's clock says 2100."""
    backlogged_id = find_session_id(1)
    other = find_session_id(0)
    stream.send_clicks([make_click(backlogged_id, f"i{n}", 0, event_id=str(n)) for n in range(150)])
    stream.send_clicks(
        [make_click(f"{backlogged_id}-{n}", "a", 0) for n in range(20_000)], partition=1
    )
    stream.send_clicks([make_click(backlogged_id, "last", 0)])
    time.sleep(3)
    stream.send_clicks([make_click(other, "a", 0) | {"ts": 4_102_444_800_000}])
    worker = workers.start(sessions__idle_timeout_s=3)

    wait_until(
        lambda: (
            worker.get_metric("yoda_lists_total") and not worker.get_metric("yoda_active_sessions")
        )
    )
    assert worker.stop() == 0
    ended = summarize_records(
        [m.value() for m in read_topic(stream.settings.broker, stream.names.history)]
    )
    assert len(ended) == 20_002
    assert [entry.n_events for entry in ended if entry.session_id == backlogged_id] == [151]
    assert read_session_event_counts(stream) == {}


def test_at_the_live_limit_the_longest_idle_sessions_end_early(stream, workers):
    session_ids = [f"s{n}" for n in range(5000)]
    worker = workers.start(sessions__max_live=500)
    stream.send_clicks([make_click(name, "a", 0, event_id=name) for name in session_ids])
    stream.wait_committed()
    assert worker.get_metric("yoda_active_sessions") == 500
    assert worker.stop() == 0
    ended = summarize_records(
        [m.value() for m in read_topic(stream.settings.broker, stream.names.history)]
    )
    assert len(live := read_session_event_counts(stream)) == 500
    assert sorted([*live, *(entry.session_id for entry in ended)]) == sorted(session_ids)


def test_undelivered_lists_pause_fetching(stream, workers):
    stream.publish_shop()
    stream.send_clicks([make_click(f"s{n}", "p1", 0) for n in range(40_000)])
    long_timeouts = {"worker__shed_after_s": "inf", "worker__session_timeout_s": 600}
    worker = workers.start(
        program=get_broken_program("no-delivery"), worker__stall_timeout_s=2, **long_timeouts
    )
    wait_until_stalled(worker)
    before = worker.get_metric("yoda_lists_total")
    wait_until(lambda: worker.get_metric("yoda_stalled_seconds", partition="0") > 4)
    assert before == worker.get_metric("yoda_lists_total") < 15_000
    stream.send_clicks([make_click("later", "p1", 0)])
    wait_until(lambda: worker.get_metric("yoda_consumer_lag") == 40_001 - before)
    assert worker.stop() == 0
    assert read_session_event_counts(stream) == {}


def test_worker_reports_data_deleted_from_kafka(stream, workers, admin):
    worker = workers.start()
    session_id = find_session_id(0)
    stream.send_clicks([make_click(session_id, "a", 0)])
    stream.wait_committed()
    assert worker.stop() == 0
    stream.send_clicks([make_click(session_id, "b", second) for second in range(1, 10)])
    oldest_kept = confluent_kafka.TopicPartition(stream.names.clicks, 0, 8)
    admin.delete_records([oldest_kept])[oldest_kept].result(60)

    worker = workers.start()
    assert [entry["seq"] for entry in stream.read_lists(3)] == [0, 8, 9]
    assert (
        worker.find_log_records("records aged out")[0]["gap"]
        == worker.get_metric("yoda_aged_out_total")
        == 7
    )

    admin.delete_topics([stream.names.sessions])[stream.names.sessions].result(60)
    assert worker.wait_exit() == 1
    assert f"error: {stream.names.sessions} was deleted" in worker.output
    assert "Traceback" not in worker.output


def test_added_partitions_stop_the_worker(stream, workers, admin):
    names = stream.names

    def add_partitions(*topics):
        for future in admin.create_partitions([NewPartitions(t, 3) for t in topics]).values():
            future.result(60)

    worker = workers.start()
    add_partitions(names.clicks)
    assert worker.wait_exit() == 1
    assert f"error: {names.clicks} went from 2 partitions to 3" in worker.output

    worker = workers.start(ready=False)
    assert worker.wait_exit() == 1
    assert f"has 2 partitions and {names.clicks} has 3, but they must match" in worker.output

    add_partitions(names.recommendations, names.profiles, names.sessions, names.history)
    wait_until(lambda: len(admin.list_topics(names.history).topics[names.history].partitions) == 3)
    worker = workers.start(ready=False)
    assert worker.wait_exit() == 1
    assert f"error: {names.clicks} went from 2 partitions to 3" in worker.output


def test_worker_recovers_from_outage_without_restart(tmp_path):
    with LocalBroker() as broker:
        flags = {"broker": broker.address, "kafka__partitions": 2}
        stream = StreamFixture(load_settings(cache_dir=tmp_path, **flags))
        short_timeouts = {"kafka__request_timeout_s": 3, "worker__stall_timeout_s": 4}
        with WorkerPool(tmp_path, **flags, **short_timeouts) as workers:
            worker = workers.start()
            broker.pause()
            wait_until(lambda: worker.find_log_records("Kafka does not answer"))
            wait_until(lambda: worker.get("/healthz")[0] == 503)
            assert worker.get_metric("yoda_degraded") == 1
            broker.resume()

            stream.send_clicks([make_click("s", "a", 0)])
            assert keep_newest_lists(stream.read_lists(1))["s"]["trigger"] == "a"
            wait_until(lambda: worker.get("/healthz")[0] == 200)

            broker.pause()
            assert worker.stop() == 0
