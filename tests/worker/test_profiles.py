"""Profiles on real Kafka: across workers, restarts, imports, erasure and an upgrade."""

import asyncio
import json
import urllib.error
import urllib.request

import pytest

from tests.support.broadcast import write_history_file
from tests.support.kafka import produce, read_latest_values, read_topic, wait_until
from tests.support.profiles import import_events
from tests.support.stream import (
    find_session_id,
    get_shop,
    keep_newest_lists,
    make_click,
    without_seq,
)
from tests.support.worker import WorkerPool, get_broken_program
from yoda_stream.kafka.stores.erasure import erase_visitors
from yoda_stream.settings.profiles import ProfileSettings

pytestmark = pytest.mark.kafka

ITEM_IDS = [item.item_id for item in get_shop().build_catalog() if item.available][::9]
HOUR_S = 3600
USER_TOKEN = "user-token-0123456789"
READ_TOKEN = "read-token-0123456789"
DEVICE = find_session_id(1, prefix="device")
PHONE = find_session_id(0, prefix="phone")
FIRST_USER = find_session_id(0, prefix="first-user")
SECOND_USER = find_session_id(1, prefix="second-user")


def make_visit(hour, item_index, partition=0, **fields):
    session_id = find_session_id(partition, prefix=f"visit{hour}-")
    return make_click(session_id, ITEM_IDS[item_index], hour * HOUR_S, **fields)


SHARED_DEVICE = [
    make_visit(0, 0, visitor_id=DEVICE),
    make_visit(1, 1, visitor_id=DEVICE, user_id=FIRST_USER),
    make_visit(2, 2, visitor_id=DEVICE),
    make_visit(3, 3, visitor_id=DEVICE, user_id=SECOND_USER),
    make_visit(4, 4, visitor_id=PHONE, user_id=FIRST_USER),
    make_visit(5, 5, visitor_id=DEVICE, consent=False),
]


def call_api(worker, path, body=None, token=USER_TOKEN, **headers):
    data = None if body is None else json.dumps(body).encode()
    headers["Authorization"] = f"Bearer {token}"
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(urllib.request.Request(worker.url + path, data, headers), timeout=30) as r:
            return r.status, json.load(r)
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)


def read_past(worker, **identity):
    """Return the indexes of the items in the profiles of `identity`; None while degraded."""
    body = {"placement": "recently_viewed", **identity}
    status, response = call_api(worker, "/v1/recommendations", body)
    assert status == 200, response
    indexes = [ITEM_IDS.index(item["item_id"]) for item in response["items"]]
    return None if response["degraded"] else indexes


def wait_for_shared_device(worker):
    identities = [
        ({"user_id": FIRST_USER}, [4, 1, 0]),
        ({"user_id": SECOND_USER}, [3, 2]),
        ({"user_id": SECOND_USER, "visitor_id": DEVICE}, [3, 2]),
        ({"visitor_id": DEVICE}, [2, 0]),
        ({"visitor_id": DEVICE, "consent": False}, []),
        ({"visitor_id": PHONE}, []),
    ]
    for identity, expected in identities:
        wait_until(lambda i=identity, e=expected: read_past(worker, **i) == e, what=identity)


def start_two_workers(workers, **settings):
    pair = [workers.start(web__proxy_timeout_s=10, **settings) for _ in range(2)]
    loaded = "yoda_profile_partitions_loaded"
    wait_until(lambda: [worker.get_metric(loaded) for worker in pair] == [1, 1])
    return pair


def assert_last_lists_equal_replay(stream, clicks, history):
    expected = keep_newest_lists(stream.replay(clicks, history=history))
    assert expected != keep_newest_lists(stream.replay(clicks))
    stream.wait_committed()
    lists = stream.read_lists(len(clicks))
    newest = keep_newest_lists(lists)
    for session_id, entry in expected.items():
        assert without_seq(newest[session_id]) == without_seq(entry)
    return lists


def test_imported_profiles_are_served_across_workers_until_erased(stream, workers):
    stream.publish_shop()
    for _ in range(2):
        import_events(stream.settings, SHARED_DEVICE)
    pair = start_two_workers(workers, web__user_token=USER_TOKEN, web__read_token=READ_TOKEN)
    for worker in pair:
        wait_for_shared_device(worker)
        path = f"/v1/users/{SECOND_USER}/recommendations?placement=recently_viewed"
        assert [item["item_id"] for item in call_api(worker, path)[1]["items"]] == ITEM_IDS[3:1:-1]
        assert call_api(worker, path, token=READ_TOKEN)[0] == 401
        assert call_api(worker, path, Origin="https://shop.example")[0] == 403
        for body, status in (({"user_id": FIRST_USER}, 401), ({"visitor_id": DEVICE}, 200)):
            assert call_api(worker, "/v1/recommendations", body, READ_TOKEN)[0] == status
    sessions, logins, joins = 5, 3, 2
    stored = read_latest_values(stream.settings.broker, stream.names.profiles)
    assert len(stored) == sessions + logins + joins

    clicks = [
        make_visit(10, 10, visitor_id=DEVICE),
        make_visit(11, 11, 1, visitor_id=DEVICE),
        make_visit(12, 12, 1, visitor_id="new-device"),
        make_visit(12, 13, 1, user_id=FIRST_USER) | {"ts": make_visit(12, 0)["ts"] + 1},
        make_visit(13, 14, visitor_id="other-device"),
    ]
    clicks[1]["ts"] = clicks[0]["ts"]  # Neither has ended when the other starts.
    stream.send_clicks(clicks)
    lists = assert_last_lists_equal_replay(stream, clicks, SHARED_DEVICE)
    remote, local, _, _, unknown = (
        [entry["seq"] for entry in lists if entry["session_id"] == click["session_id"]]
        for click in clicks
    )
    assert (len(remote), len(local), len(unknown)) == (2, 1, 1)
    assert remote[0] < remote[1]

    result = asyncio.run(erase_visitors(stream.settings, [], [FIRST_USER], 60))
    assert result.unconfirmed == result.unknown_users == []
    stored = read_latest_values(stream.settings.broker, stream.names.profiles)
    assert not any(FIRST_USER.encode() in key + value for key, value in stored.items())
    wait_until(lambda: read_past(pair[0], user_id=FIRST_USER) == [])
    wait_until(lambda: read_past(pair[0], visitor_id=DEVICE) == [2])
    assert read_past(pair[1], user_id=SECOND_USER) == [3, 2]


def test_streamed_sessions_enter_profiles_that_survive_a_kill(stream, workers):
    stream.publish_shop()
    first, second = start_two_workers(workers, sessions__idle_timeout_s=0.5)
    stream.send_clicks(SHARED_DEVICE[1:2])
    stream.wait_committed()
    stream.send_clicks(SHARED_DEVICE[3:4])
    stream.wait_committed()
    stream.send_clicks(SHARED_DEVICE[0:1] + SHARED_DEVICE[2:3] + SHARED_DEVICE[4:])
    wait_for_shared_device(first)
    first.kill()
    assert second.stop() == 0
    wait_for_shared_device(workers.start())


def test_profiles_are_built_from_history_without_erased_sessions(stream, workers):
    stream.publish_shop()
    erased = make_visit(6, 6, visitor_id=DEVICE)
    settings = stream.settings
    disabled = settings.model_copy(update={"profiles": ProfileSettings(enabled=False)})
    import_events(disabled, [*SHARED_DEVICE, erased])
    asyncio.run(erase_visitors(settings, [erased["session_id"]], [], 60))
    assert read_topic(settings.broker, stream.names.profiles) == []
    wait_for_shared_device(workers.start())


def test_lookup_deferred_by_a_load_is_answered_by_the_next_owner(stream, workers):
    stream.publish_shop()
    import_events(stream.settings, SHARED_DEVICE)
    stalled = workers.start(program=get_broken_program("no-profile-load"))
    clicks = [make_visit(10, 10, visitor_id=DEVICE)]
    stream.send_clicks(clicks)
    stream.wait_committed()
    assert len(stream.read_lists(1)) == 1
    assert read_past(stalled, visitor_id=DEVICE) is None
    assert stalled.stop() == 0
    workers.start()
    stream.read_lists(2)
    assert_last_lists_equal_replay(stream, clicks, SHARED_DEVICE)


def test_worker_serves_without_a_profiles_topic_that_it_may_not_create(
    secured, command, namespace, tmp_path
):
    plan = command("topics", "plan", "--principal", "User:yoda", kafka__replication=1)
    secured.apply_plan(plan)
    topic = f"{namespace}.profiles"
    secured.admin.delete_topics([topic])[topic].result(60)
    wait_until(lambda: topic not in secured.admin.list_topics(timeout=60).topics)
    login = secured.get_login_settings("PLAIN")
    command("import", write_history_file(tmp_path, SHARED_DEVICE), **login)
    assert f"{topic} does not exist, so no profiles are kept" in command("doctor", **login)
    with WorkerPool(tmp_path, namespace=namespace, compaction__enabled=False, **login) as workers:
        worker = workers.start()
        assert f"{topic} is missing and we may not create it" in worker.output
        click = make_visit(10, 10, visitor_id=DEVICE)
        produce(secured.broker.address, f"{namespace}.clicks", [(click["session_id"], click)])
        assert read_topic(secured.broker.address, f"{namespace}.recommendations", 1)
        assert read_past(worker, visitor_id=DEVICE) == []
        assert "session ids found: 2" in command("forget", "--user", FIRST_USER, **login)
