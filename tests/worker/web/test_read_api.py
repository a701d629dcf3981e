"""Two real workers on real Kafka. Only the first accepts events."""

import http.client
import json
from types import SimpleNamespace
from urllib.parse import quote

import jsonschema
import pytest

from tests.support.engine import get_item_ids, make_item
from tests.support.kafka import produce, wait_until
from tests.support.stream import StreamFixture, find_session_id
from tests.support.worker import WorkerPool
from yoda_stream.demo.broker import LocalBroker
from yoda_stream.inputs.records.catalog import encode_item
from yoda_stream.settings import load_settings

pytestmark = pytest.mark.kafka

READ_TOKEN = "r" * 16
WRITE_TOKEN = "w" * 16
SHOP_ORIGIN = "https://shop.example"
CATALOG = [
    make_item("007", title="Hand grinder", category="Grinders"),
    make_item("1042", title="Electric grinder", category="Grinders"),
    make_item("MUG-BLU", group_id="mug", title="Mug", category="Cups"),
    make_item("MUG-RED", group_id="mug", title="Mug", category="Cups"),
    make_item("SCALE-2", available=False, title="Scale"),
]
SETTINGS = 'include = ["title"]\n'


def send_request(worker, method, path, body=None, token=READ_TOKEN, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", worker.port, timeout=60)
    body = json.dumps(body) if isinstance(body, dict | list) else body
    connection.request(method, path, body, {"Authorization": f"Bearer {token}", **headers})
    with connection.getresponse() as response:
        body_json = json.loads(response.read() or "null")
    connection.close()
    return SimpleNamespace(status=response.status, json=body_json, headers=response.headers)


def get_list(worker, session_id, query=""):
    path = f"/v1/sessions/{quote(session_id, safe='')}/recommendations{query}"
    return send_request(worker, "GET", path).json


def count_owned_partitions(worker):
    return sum(sample.name == "yoda_consumer_lag" for sample in worker.scrape_samples())


def publish_events(shop, events):
    return send_request(shop.workers[0], "POST", "/v1/events", events, WRITE_TOKEN)


def wait_for_list(worker, session_id):
    def get_if_current():
        body_json = get_list(worker, session_id)
        return body_json.get("known_session") and not body_json["degraded"] and body_json

    return wait_until(get_if_current)


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    directory = tmp_path_factory.mktemp("shop")
    (config := directory / "yoda.toml").write_text(SETTINGS)
    with (
        LocalBroker() as broker,
        WorkerPool(
            directory,
            broker=broker.address,
            compaction__enabled=False,
            web__read_token=READ_TOKEN,
            web__write_token=WRITE_TOKEN,
            web__allowed_origins=[SHOP_ORIGIN],
            web__proxy_timeout_s=1,
        ) as pool,
    ):
        stream = StreamFixture(load_settings(broker=broker.address, kafka__partitions=2))
        rows = [(row.item_id, encode_item(row)) for row in CATALOG]
        produce(broker.address, stream.names.catalog, rows)
        workers = [
            pool.start("--config", config, ready=False, web__accept_events=accepts)
            for accepts in (True, False)
        ]
        for worker in workers:
            worker.wait_ready()
        wait_until(lambda: all(count_owned_partitions(worker) == 1 for worker in workers))
        yield SimpleNamespace(broker=broker, workers=workers, config=config, stream=stream)


def test_any_worker_returns_the_streamed_list(shop):
    sessions = [find_session_id(partition, prefix="a/{é} ?%2F") for partition in (0, 1)]
    events = [{"session_id": name, "item_id": "MUG-RED"} for name in sessions]
    receipt = publish_events(
        shop, [*events, {"session_id": "s"}, {**events[0], "type": "wishlist"}]
    )
    assert (receipt.status, receipt.json) == (
        202,
        {"accepted": 2, "skipped": 1, "rejected": [{"index": 2, "reason": "item_id is missing"}]},
    )
    for name in sessions:
        first, second = (wait_for_list(worker, name) for worker in shop.workers)
        assert first == second
        assert {entry["title"] for entry in first["items"]} == {"Hand grinder", "Electric grinder"}
        (sent,) = wait_until(
            lambda name=name: [m for m in shop.stream.read_lists(0) if m["session_id"] == name]
        )
        assert (sent["items"], sent["ts"]) == (first["items"], first["ts"])


def test_unknown_session_gets_popular_items(shop):
    body_json = get_list(shop.workers[0], "nobody", "?top=2&placement=home")
    assert (body_json["known_session"], body_json["trigger"], body_json["placement"]) == (
        False,
        None,
        "home",
    )
    assert [entry["source"] for entry in body_json["items"]] == ["popular"] * 2


def test_page_request_does_not_modify_its_session(shop):
    publish_events(shop, {"session_id": "page", "item_id": "007", "type": "cart"})
    page = {"session_id": "page", "placement": "cart", "on_screen": [1042], "explain": True}
    for worker in shop.workers:
        before = wait_for_list(worker, "page")
        body_json = send_request(worker, "POST", "/v1/recommendations", page).json
        assert (body_json["trigger"], get_item_ids(body_json)) == ("1042", ["MUG-BLU"])
        assert body_json["items"][0]["reason"].keys() == {
            "clicks",
            "clusters",
            "properties",
            "past_items",
        }
        assert get_list(worker, "page") == before


def test_filter_and_exclusions_apply_to_a_query_and_a_body(shop):
    worker = shop.workers[0]
    conditions = {"category": "grinders"}
    query = f"?filter={quote(json.dumps(conditions))}&exclude_items=007&exclude_items=mug"
    body = {"filter": conditions, "exclude_items": [1042]}

    assert get_item_ids(get_list(worker, "nobody", query)) == ["1042"]
    assert get_item_ids(send_request(worker, "POST", "/v1/recommendations", body).json) == ["007"]
    response = send_request(worker, "POST", "/v1/recommendations", {"filter": {"colour": "red"}})
    assert response.status == 400
    assert "'colour'" in response.json["error"]["message"]
    assert get_list(worker, "nobody", "?filter=size")["error"]["code"] == "invalid_request"


def test_rank_returns_every_item_once_with_unknown_ones_last(shop):
    publish_events(shop, {"session_id": "search", "item_id": "007"})
    body = {"session_id": "search", "items": ["zz", "MUG-BLU", "aa", 1042, "zz"]}
    for worker in shop.workers:
        wait_for_list(worker, "search")
        body_json = send_request(worker, "POST", "/v1/rank", body).json
        assert body_json["known_session"]
        assert get_item_ids(body_json) == ["1042", "MUG-BLU", "zz", "aa"]


def test_responses_match_openapi_document(shop):
    worker = shop.workers[0]
    description = send_request(worker, "GET", "/v1/openapi.json").json
    for path, body, token in [
        ("/v1/recommendations", {}, READ_TOKEN),
        ("/v1/recommendations", {"viewed": ["007"], "explain": True}, READ_TOKEN),
        ("/v1/recommendations", {}, WRITE_TOKEN),
        ("/v1/rank", {"items": ["007", 7], "explain": True}, READ_TOKEN),
        ("/v1/events", {"session_id": "described", "item_id": 7}, WRITE_TOKEN),
    ]:
        operation = description["paths"][path]["post"]
        response = send_request(worker, "POST", path, body, token)
        for body_json, part in [
            (body, operation["requestBody"]),
            (response.json, operation["responses"][str(response.status)]),
        ]:
            jsonschema.validate(
                body_json, description | part["content"]["application/json"]["schema"]
            )


@pytest.mark.parametrize(
    ("method", "path", "body", "token", "status", "expected_text"),
    [
        ("GET", "/v1/sessions/s/recommendations?top=0", None, READ_TOKEN, 400, "top"),
        ("GET", "/v1/sessions/s/recommendations?tpo=3", None, READ_TOKEN, 400, "tpo"),
        (
            "GET",
            "/v1/sessions/s/recommendations?placement=x",
            None,
            READ_TOKEN,
            400,
            "product, cart",
        ),
        ("GET", f"/v1/sessions/{'s' * 257}/recommendations", None, READ_TOKEN, 400, "256"),
        ("GET", "/v1/sessions/%FF%00/recommendations", None, WRITE_TOKEN, 401, "read token"),
        ("GET", "/v1/recommendations", None, READ_TOKEN, 405, "POST"),
        ("GET", "/v1/lists", None, READ_TOKEN, 404, "openapi"),
        ("POST", "/v1/recommendations", "{", READ_TOKEN, 400, "body"),
        ("POST", "/v1/recommendations", None, READ_TOKEN, 400, "body"),
        ("POST", "/v1/recommendations", b'{"viewed":["\xff"]}', READ_TOKEN, 400, "body"),
        ("POST", "/v1/recommendations", {"basket": "007"}, READ_TOKEN, 400, "basket"),
        ("POST", "/v1/recommendations", {"viewed": ["a"] * 101}, READ_TOKEN, 400, "100"),
        ("POST", "/v1/recommendations", " " * 270_000, READ_TOKEN, 413, "262,144"),
        ("POST", "/v1/events", {"session_id": "s", "item_id": "a"}, READ_TOKEN, 401, "write token"),
        ("POST", "/v1/rank", {}, READ_TOKEN, 400, "items"),
        ("POST", "/v1/rank", {"items": ["a"] * 1001}, READ_TOKEN, 400, "1000"),
        ("POST", "/v1/rank?top=1", {"items": ["a"]}, READ_TOKEN, 400, "no top"),
        ("POST", "/v1/events", {"item_id": "a"}, WRITE_TOKEN, 400, "session_id is missing"),
        ("POST", "/v1/events", "[" * 100_000, WRITE_TOKEN, 400, "JSON"),
        ("POST", "/v1/events", [{}] * 1001, WRITE_TOKEN, 400, "1,000"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_gets_a_json_error(shop, method, path, body, token, status, expected_text):
    response = send_request(shop.workers[0], method, path, body, token)
    assert response.status == status
    assert expected_text in response.json["error"]["message"]


def test_events_are_off_by_default(shop):
    response = send_request(
        shop.workers[1], "POST", "/v1/events", {"session_id": "s", "item_id": "a"}, WRITE_TOKEN
    )
    assert (response.status, response.json["error"]["code"]) == (403, "events_off")


def test_only_an_allowed_site_passes_a_browsers_preflight(shop):
    for origin, allowed in [(SHOP_ORIGIN, SHOP_ORIGIN), ("https://other.example", None)]:
        response = send_request(
            shop.workers[0], "OPTIONS", "/v1/recommendations", token="", Origin=origin
        )
        assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (204, allowed)


def test_only_valid_rule_edits_are_applied(shop):
    def get_recommended_ids(worker):
        return set(get_item_ids(send_request(worker, "POST", "/v1/recommendations", {}).json))

    shop.config.write_text(SETTINGS + 'rules.block.category = ["Grinders"]')
    wait_until(lambda: all(get_recommended_ids(worker) == {"MUG-BLU"} for worker in shop.workers))
    shop.config.write_text(SETTINGS + "rules.cap.category = 0")
    wait_until(lambda: shop.workers[0].find_log_records("new settings refused"))
    assert get_recommended_ids(shop.workers[0]) == {"MUG-BLU"}
    shop.config.write_text(SETTINGS)
    wait_until(lambda: all(len(get_recommended_ids(worker)) == 3 for worker in shop.workers))


def test_responses_are_degraded_during_an_outage(shop):
    first, second = shop.workers
    sessions = [find_session_id(partition, prefix="outage") for partition in (0, 1)]
    publish_events(shop, [{"session_id": name, "item_id": "007"} for name in sessions])
    before = [wait_for_list(first, name) for name in sessions]

    second.freeze()
    try:
        local_list, remote_list = sorted(
            (get_list(first, s) for s in sessions), key=lambda a: a["degraded"]
        )
    finally:
        second.resume()
    assert local_list in before
    assert (remote_list["degraded"], remote_list["known_session"], len(remote_list["items"])) == (
        True,
        False,
        3,
    )

    shop.broker.pause()
    try:
        wait_until(lambda: all(get_list(first, name)["degraded"] for name in sessions))
        assert [get_list(first, name)["items"] for name in sessions] == [a["items"] for a in before]
        assert publish_events(shop, {"session_id": "unheard", "item_id": "007"}).status == 503
    finally:
        shop.broker.resume()
    for worker in shop.workers:
        assert [wait_for_list(worker, name) for name in sessions] == before
