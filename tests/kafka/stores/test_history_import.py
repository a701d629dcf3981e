import asyncio
import re
import struct
import time
from datetime import datetime

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.broadcast import write_history_file
from tests.support.kafka import read_latest_values, read_topic
from tests.support.stream import StreamFixture, get_partition, make_click
from yoda_stream.common.spill import SpillDirectory
from yoda_stream.demo.shop import Shop
from yoda_stream.engine.sessions.frames import decode_sessions
from yoda_stream.errors import InputError
from yoda_stream.inputs.files import event_store
from yoda_stream.inputs.report import InputReport
from yoda_stream.kafka.stores import history_import
from yoda_stream.kafka.stores.import_keys import ImportKeys, parse_keys
from yoda_stream.kafka.stores.stream_coverage import StreamCoverage

HOUR = 3600


def read_stored_sessions(stream):
    messages = read_topic(stream.settings.broker, stream.names.history)
    return decode_sessions((m.key(), m.value()) for m in messages)["item_id"].to_list()


@given(st.lists(st.lists(st.tuples(st.integers(0, 90), st.integers(0, 9)), max_size=4), max_size=4))
def test_coverage_joins_spans_across_short_gaps(batches):
    coverage = StreamCoverage(5)
    spans = []
    for batch in batches:
        coverage.add_spans(added := [(start, start + length) for start, length in batch])
        spans += added
    spans += [(end, start) for _, end in spans for start, _ in spans if start - end <= 5]
    expected = [any(start <= time <= end for start, end in spans) for time in range(100)]
    assert coverage.mask_covered_times(np.arange(100), now_ms=1000).tolist() == expected


def test_active_stream_covers_later_times():
    coverage = StreamCoverage(5)
    coverage.add_spans([(10, 20)])
    assert coverage.mask_covered_times(np.array([9, 99]), now_ms=22).tolist() == [False, True]


@pytest.mark.kafka
def test_import_writes_each_session_once_to_its_partition(kafka_settings, yoda, tmp_path):
    stream = StreamFixture(kafka_settings)
    clicks = [make_click(f"a|{n}", "mug", n, consent=n > 0) for n in range(20)]
    (tmp_path / "catalog.csv").write_text("item_id,title\nmug,Mug\n")
    words = "import", write_history_file(tmp_path, clicks), "--catalog", tmp_path / "catalog.csv"
    assert "19 events in 19 sessions, of which 0 were there" in yoda(*words)
    messages = read_topic(kafka_settings.broker, stream.names.history)
    assert "of which 19 were there" in yoda(*words)
    partitions = [(m.key().decode().rsplit("|", 2)[0], m.partition()) for m in messages]
    assert sorted(partitions) == sorted(
        (f"a|{n}", get_partition(f"a|{n}", 2)) for n in range(1, 20)
    )
    assert len(read_topic(kafka_settings.broker, stream.names.catalog)) == 1
    assert not read_topic(kafka_settings.broker, stream.names.recommendations)


@pytest.mark.kafka
def test_repeated_import_extends_the_printed_expiry(kafka_settings, yoda, tmp_path):
    stream = StreamFixture(kafka_settings)
    path = write_history_file(tmp_path, [make_click("s", "mug", 0)])
    yoda("import", path)
    renewed_s = time.time()
    # The retention of the existing topic applies, not a later `kafka.history_days`.
    output = yoda("import", path, kafka__history_days=10)

    first, second = read_topic(kafka_settings.broker, stream.names.history)
    assert (second.key(), second.value()) == (first.key(), first.value())
    assert second.timestamp()[1] >= int(1000 * renewed_s)
    assert read_stored_sessions(stream) == ["mug"]
    expiry = datetime.fromisoformat(re.search(r"expire at (\S+Z)", output)[1])
    assert expiry.timestamp() == pytest.approx(renewed_s + 30 * 24 * HOUR, abs=300)


@pytest.mark.kafka
def test_events_overlapping_the_stream_are_skipped(kafka_settings, yoda, workers, tmp_path):
    stream = StreamFixture(kafka_settings)
    worker = workers.start()
    stray = make_click("wrong clock", "stray", -1000 * HOUR)
    served = [make_click("s", "both-1", 10), make_click("t", "both-2", 20)]
    stream.send_clicks([stray, *served])
    stream.read_lists(3)
    assert worker.stop() == 0
    waiting = make_click("u", "both-3", 9 * HOUR)
    stream.send_clicks([waiting])
    renamed = make_click("id of the export", "both-2", 20)
    only_here = [make_click("s", "before", 0), make_click("v", "outage", 5 * HOUR)]
    report = yoda("import", write_history_file(tmp_path, [*only_here, served[0], renamed, waiting]))
    assert "3 events skipped" in report
    assert read_stored_sessions(stream) == ["before", "outage"]
    with pytest.raises(InputError, match="all 2 events overlap live events"):
        yoda("import", write_history_file(tmp_path, served))


@pytest.mark.kafka
def test_the_same_file_in_another_time_zone_replaces_its_first_reading(
    kafka_settings, yoda, tmp_path
):
    def write_shifted_file(hours):
        visits = [
            make_click(f"s{n}", "mug", hours * HOUR + n + delay)
            for n in range(5)
            for delay in (0, 9)
        ]
        return write_history_file(tmp_path, [*visits, make_click("lone", "mug", hours * HOUR)])

    yoda("import", write_shifted_file(0))
    assert "6 sessions replace copies" in yoda("import", write_shifted_file(1))
    assert (
        len(read_latest_values(kafka_settings.broker, StreamFixture(kafka_settings).names.history))
        == 6
    )
    assert "replace" not in yoda("import", write_shifted_file(1))


@pytest.mark.parametrize(
    ("new_keys", "replaced_count"),
    [
        ([b"lone|900000|900000"], 0),
        ([b"a|900000|900005", b"b|0|7", b"c|0|9"], 0),
        ([b"a|86400000|86400005"], 0),
        ([b"deleted|900000|900005"], 0),
        ([b"a|900000|900005", b"lone|900000|900000"], 2),
    ],
)
def test_shifted_copies_need_a_majority_of_matches(new_keys, replaced_count):
    keys = ImportKeys(SpillDirectory())
    stored_keys = [b"lone|0|0", b"a|0|5", b"deleted|0|5", b"deleted|0|5", b"no key"]
    keys.add_stored(parse_keys(stored_keys), [True, True, True, False, False])
    keys.add_new(parse_keys(new_keys), [True] * len(new_keys))
    assert keys.compare_keys() == (len(new_keys), 0, replaced_count)


@pytest.mark.kafka
def test_pieces_are_written_in_order_of_session_start(kafka_settings, monkeypatch):
    monkeypatch.setattr(history_import, "_SESSIONS_PER_RANGE", 40)
    monkeypatch.setattr(history_import, "_TIME_SAMPLE_STEP", 10)
    clicks = Shop(50).generate_history(300)
    monkeypatch.setattr(event_store, "MAX_BUCKET_ROWS", len(clicks) // 3)
    store = event_store.EventStore([clicks], InputReport("clicks", "canonical"), SpillDirectory())
    result = asyncio.run(history_import.import_clicks(kafka_settings, store))
    assert result.n_events == len(clicks)

    messages = read_topic(kafka_settings.broker, StreamFixture(kafka_settings).names.history)
    for partition in range(2):
        keys = [message.key() for message in messages if message.partition() == partition]
        assert parse_keys(keys)["first_ms"].is_sorted()
    stored = decode_sessions((message.key(), message.value()) for message in messages)
    columns = "session_id", "ts", "item_id"
    assert sorted(stored.select(columns).rows()) == sorted(clicks.select(columns).rows())
    again = asyncio.run(history_import.import_clicks(kafka_settings, clicks))
    assert again.n_renewed == again.n_sessions == result.n_sessions == len(messages)


@pytest.mark.kafka
def test_long_order_is_one_session_and_keeps_each_line_once(kafka_settings, yoda, tmp_path):
    stream = StreamFixture(kafka_settings)
    lines = [make_click("s", f"i{n % 3}", 1 + n // 300, type="purchase") for n in range(450)]
    # 0.1.0 kept the last 200 lines, each with its row number as source position and dedup key.
    kept = list(enumerate(lines))[-200:]
    first_ms, last_ms = lines[0]["ts"], lines[-1]["ts"]
    old_value = b"".join(
        [
            struct.pack("<BBHqq", 1, len(kept), 4, first_ms, last_ms),
            *(struct.pack("<qqqiB", line["ts"], row, row, -1, 2) for row, line in kept),
            b'"s"\n',
            *(b'"%s"\n' % line["item_id"].encode() for _, line in kept),
        ]
    )
    old_record = b"s|%d|%d" % (first_ms, last_ms), old_value
    impression = make_click("t", "", 0, type="impression", list_id="shown")
    path = write_history_file(tmp_path, [impression, *lines, make_click("s", "view", 3)])

    assert "452 events in 1 sessions, of which 0 were there" in yoda("import", path)
    assert "452 events in 1 sessions, of which 1 were there" in yoda("import", path)
    records = [
        (m.key(), m.value()) for m in read_topic(kafka_settings.broker, stream.names.history)
    ]
    stored = decode_sessions([old_record, *records], with_impressions=True)
    expected = ["", "view", *(line["item_id"] for line in lines)]
    assert sorted(stored["item_id"]) == sorted(expected)
