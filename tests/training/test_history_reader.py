"""From records on Kafka to a `History`, against the reader that decodes every record."""

import confluent_kafka
import numpy as np
import polars as pl
import pytest

from tests.support.kafka import create_topic, produce
from yoda_stream.common.clock import DAY_MS, get_epoch_ms
from yoda_stream.common.spill import SpillDirectory
from yoda_stream.common.tasks import SERIAL_RUNNER
from yoda_stream.demo.shop import Shop
from yoda_stream.domain.click_frame import from_clicks
from yoda_stream.domain.types import DEFAULT_IDLE_MS, Click
from yoda_stream.engine.sessions.frames import decode_sessions, encode_sessions
from yoda_stream.errors import InputError
from yoda_stream.kafka.admin.topics import TopicNames
from yoda_stream.kafka.stores.history_ranges import scan_range
from yoda_stream.models.history import History
from yoda_stream.training import selection
from yoda_stream.training.history_reader import read_history
from yoda_stream.training.selection import RecordSelector

pytestmark = pytest.mark.kafka

END_MS = 1_750_000_000_000


@pytest.fixture(scope="module")
def clicks():
    return Shop(200, 0).generate_history(3000, end_ms=END_MS, span_ms=10 * DAY_MS)


@pytest.fixture
def topics(kafka_settings, monkeypatch):
    """Rounds and tasks are small, so that a record and its tombstone fall in different ones."""
    monkeypatch.setattr(selection, "_MIN_SCANNED_OFFSETS", 50)
    monkeypatch.setattr(selection, "_MAX_SCANNED_OFFSETS", 700)
    monkeypatch.setattr(selection, "_MAX_TASK_EVENTS", 3000)
    names = TopicNames.from_settings(kafka_settings)
    for topic in (names.sessions, names.history):  # Unlike ours, they keep a producer's timestamps.
        create_topic(kafka_settings.broker, topic, 2)
    produce(kafka_settings.broker, names.sessions, [(b"", None)])  # Waits for its leader.
    return names


def read_newest(settings, max_events=10**6, excluded=(), fraction=1.0):
    spill = SpillDirectory(settings.cache_dir / "spill", min_bytes=1)
    selector = RecordSelector(settings, SERIAL_RUNNER, spill, excluded)
    selected = selector.select_newest(max_events, fraction)
    return read_history(settings, selected.parts, excluded, (), SERIAL_RUNNER, spill), selected


def assert_same_history(actual, expected_clicks):
    expected = History.from_clicks(expected_clicks)
    assert actual.items.item_ids == expected.items.item_ids
    for name in ("event_ptr", "events", "visitors", "users"):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name))


def get_last_ms(record):
    key, _ = record
    return int(key.rsplit(b"|", 1)[1])


def test_erased_replaced_repeated_and_damaged_records(kafka_settings, topics, clicks):
    odd_clicks = [
        Click('q"\\\n@1', "é\0\u2028", END_MS, "purchase", user_id="ü", visitor_id="v", price=2.0)
    ] * 2
    records = encode_sessions(pl.concat([clicks, from_clicks(odd_clicks)]), DEFAULT_IDLE_MS)
    renamed = encode_sessions(
        clicks.with_columns(item_id="new-" + pl.col("item_id")), DEFAULT_IDLE_MS
    )
    changes = [
        *records,
        *((key, None) for key, _ in records[:900:3]),
        *records[:90:9],  # Imported again after an erasure.
        *renamed[1000:1200],
        *((key + b"@7", value) for key, value in records[1500:1600]),  # A worker's copies.
    ]
    damaged = [(b"junk", b"\x01junk"), (b"text", b"text"), (b"cut", records[0][1][:-2] + b"\n")]
    produce(kafka_settings.broker, topics.history, [*changes, (b"", None), *damaged])
    live = [(b"ended", records[2000][1]), (b"ended", None), (b"a", records[3][1])]
    live += [(b"b", records[2001][1])]
    produce(kafka_settings.broker, topics.sessions, live)
    excluded = (END_MS - 5 * DAY_MS, END_MS - 4 * DAY_MS)

    history, selected = read_newest(kafka_settings, excluded=(excluded,))

    expected = decode_sessions(dict(live + changes).items())
    assert_same_history(history, expected.remove(pl.col("ts").is_between(*excluded, "left")))
    assert selected.omitted_event_count == 0


@pytest.mark.parametrize("fraction", [1.0, 0.5])
def test_newest_events_are_kept_when_old_ones_are_written_last(
    kafka_settings, topics, clicks, fraction
):
    records = sorted(encode_sessions(clicks, DEFAULT_IDLE_MS), key=get_last_ms, reverse=True)
    produce(kafka_settings.broker, topics.history, [*records, *records, (records[0][0], None)])

    history, selected = read_newest(kafka_settings, 2000, fraction=fraction)

    assert 2000 * fraction - 100 < len(history.events) <= 2000 * fraction
    assert_same_history(history, decode_sessions(records[1 : history.n_sessions + 1]))
    assert len(history.events) + selected.omitted_event_count == len(decode_sessions(records[1:]))
    assert not selected.is_estimate


def test_records_written_before_the_newest_events_are_not_read(
    kafka_settings, topics, clicks, monkeypatch
):
    # As a worker writes them, each when its session ends, here in days that are retained.
    age_ms = get_epoch_ms() - END_MS - DEFAULT_IDLE_MS
    recent = clicks.with_columns(pl.col("ts") + age_ms)
    records = sorted(encode_sessions(recent, DEFAULT_IDLE_MS), key=get_last_ms)
    config = {"bootstrap.servers": kafka_settings.broker, "batch.num.messages": 10}
    producer = confluent_kafka.Producer(config)
    for record in records:
        key, value = record
        producer.produce(
            topics.history, value, key, timestamp=get_last_ms(record) + DEFAULT_IDLE_MS
        )
    assert producer.flush(90) == 0
    del producer
    scanned_counts = []

    def count_scanned_records(*arguments):
        scanned_counts.append(len(scanned := scan_range(*arguments)))
        return scanned

    monkeypatch.setattr(selection, "scan_range", count_scanned_records)
    history, selected = read_newest(kafka_settings, len(clicks) // 10)

    assert_same_history(history, decode_sessions(records[-history.n_sessions :]))
    assert sum(scanned_counts) < 2 * history.n_sessions
    assert selected.is_estimate
    assert len(history.events) + selected.omitted_event_count == pytest.approx(len(clicks), rel=0.2)


def test_a_record_of_a_later_release_stops_the_reading(kafka_settings, topics):
    produce(kafka_settings.broker, topics.history, [(b"s|1|2", b"\x09" + bytes(60))])
    with pytest.raises(InputError, match="upgrade yoda-stream"):
        read_newest(kafka_settings)
