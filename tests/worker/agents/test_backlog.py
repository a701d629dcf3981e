"""A worker that starts on a backlog from an unkeyed producer."""

import collections

import pytest

from tests.support.kafka import read_latest_values, wait_until
from tests.support.stream import keep_newest_lists, make_click
from yoda_stream.engine.sessions.frames import decode_sessions

pytestmark = pytest.mark.kafka


def test_backlog_of_unkeyed_clicks_reaches_history_whole(stream, workers):
    stream.publish_shop()
    steps = [(0, "view"), (90, "view"), *[(200, "purchase")] * 5]
    backlog = [
        make_click(f"visitor-{visitor}", f"p{index % 4}", 3600 * hour + second, type=kind)
        for hour in range(2)
        for visitor in range(30)
        for index, (second, kind) in enumerate(steps)
    ]
    current = [make_click(f"visitor-{visitor}", "p9", 7200, type="view") for visitor in range(30)]
    stream.send_clicks(backlog, {"sticky.partitioning.linger.ms": 0}, keyed=False)
    stream.send_clicks(current)
    worker = workers.start()
    stream.wait_committed()
    assert {
        message["trigger"] for message in keep_newest_lists(stream.read_lists(30)).values()
    } == {"p9"}
    assert worker.stop() == 0

    workers.start(sessions__idle_timeout_s=0.1)
    wait_until(lambda: not read_latest_values(stream.settings.broker, stream.names.sessions))
    history = read_latest_values(stream.settings.broker, stream.names.history)
    stored = decode_sessions(history.items()).select("session_id", "item_id", "ts", "type").rows()
    sent = [tuple(event.values()) for event in backlog + current]
    assert collections.Counter(stored) == collections.Counter(sent)
