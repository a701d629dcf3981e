import asyncio
import time

import pytest

from tests.support.broadcast import write_history_file
from tests.support.kafka import compact_eagerly, read_latest_values, read_topic, wait_until
from tests.support.stream import StreamFixture, make_click
from yoda_stream.engine.sessions.frames import summarize_records
from yoda_stream.errors import BrokerError, InputError
from yoda_stream.kafka.client.factory import open_consumer
from yoda_stream.kafka.stores.history import roll_idle_segments

pytestmark = pytest.mark.kafka

HOUR = 3600


def read_retained_sessions(stream, topic):
    values = list(read_latest_values(stream.settings.broker, topic).values())
    return sorted((summary.session_id, summary.n_events) for summary in summarize_records(values))


def test_erasing_a_user_includes_clicks_before_login(kafka_settings, yoda, workers, tmp_path):
    stream = StreamFixture(kafka_settings)
    past = [make_click("old", "a", -9 * HOUR, user_id="ann"), make_click("phone", "a", -8 * HOUR)]
    yoda("import", write_history_file(tmp_path, [*past, make_click("bob", "a", -7 * HOUR)]))
    workers.start()
    visits = [
        make_click("phone", "a", 0),
        make_click("phone", "b", HOUR),
        make_click("bob", "a", HOUR),
    ]
    stream.send_clicks(
        [*visits, make_click("phone", "c", HOUR + 1, user_id="ann")], keyed=False, partition=0
    )
    stream.send_clicks([make_click("anonymous", "a", 0)])
    (tmp_path / "users.txt").write_text("\ufeffann\r\n\r\nnobody\r\n")

    report = yoda("forget", "--users-file", tmp_path / "users.txt", "--session", "anonymous")
    assert "session ids found: 3\nhistory records erased: 3\n" in report
    assert "user ids with nothing stored: 1 ('nobody')" in report
    assert "session ids with nothing" not in report
    assert report.splitlines()[-1].startswith("the last copy goes by 20")
    assert (
        read_retained_sessions(stream, stream.names.sessions)
        == read_retained_sessions(stream, stream.names.history)
        == [("bob", 1)]
    )
    stream.send_clicks([make_click("phone", "d", HOUR + 2)])
    wait_until(
        lambda: read_retained_sessions(stream, stream.names.sessions) == [("bob", 1), ("phone", 1)]
    )
    assert not read_topic(kafka_settings.broker, stream.names.dead_letters)


def test_erasure_without_a_worker_fails_after_erasing_history(kafka_settings, yoda, tmp_path):
    stream = StreamFixture(kafka_settings)
    yoda("import", write_history_file(tmp_path, [make_click("s", "a", -HOUR)]))
    stream.send_clicks([make_click("s", "b", 0)])
    with pytest.raises(BrokerError, match="no worker confirmed"):
        yoda("forget", "--session", "s", "--wait", 0)
    assert not read_retained_sessions(stream, stream.names.history)
    with pytest.raises(InputError, match="name whom to forget"):
        yoda("forget")


def test_an_erased_session_leaves_the_disk_though_no_clicks_come(kafka_settings, yoda, tmp_path):
    stream = StreamFixture(kafka_settings)
    yoda(
        "import",
        write_history_file(tmp_path, [make_click("s", "secret", 0), make_click("t", "other", 0)]),
    )
    yoda("forget", "--session", "s")
    compact_eagerly(kafka_settings.broker, stream.names.history)

    async def roll_segments():
        async with open_consumer(kafka_settings) as consumer:
            await roll_idle_segments(kafka_settings, consumer, int(time.time() * 1000) - 500)

    def is_gone():
        asyncio.run(roll_segments())
        messages = read_topic(kafka_settings.broker, stream.names.history)
        return not any(b"secret" in (message.value() or b"") for message in messages)

    wait_until(is_gone)
    assert read_retained_sessions(stream, stream.names.history) == [("t", 1)]
