"""Commands and a worker on a Kafka namespace that the release wrote."""

import json
import uuid
from urllib.parse import quote

import pytest
import safetensors.numpy

import yoda_stream
from tests.support.kafka import produce, read_topic, wait_until
from tests.support.worker import WorkerPool
from tests.upgrade import public_names
from tests.upgrade.recorded import (
    RELEASE_DIRECTORY,
    get_model_path,
    get_model_version,
    load_namespace,
    read_json,
    read_latest_values,
)

pytestmark = pytest.mark.kafka

SESSION_WITH_EVENT_IDS = 'café "1"|x'
INCLUDED_FIELDS = ["title", "category", "brand", "price"]
CENTURY_S = 100 * 365 * 86_400


@pytest.fixture(scope="module")
def worker_namespace(broker):
    namespace = f"upgrade-{uuid.uuid4().hex[:10]}"
    load_namespace(broker.address, namespace)
    return namespace


@pytest.fixture(scope="module")
def worker(broker, worker_namespace, tmp_path_factory):
    """A worker whose idle timeout keeps the recorded sessions live, however old they are."""
    directory = tmp_path_factory.mktemp("upgrade")
    config_path = directory / "yoda.toml"
    config_path.write_text(f"include = {json.dumps(INCLUDED_FIELDS)}\n")
    with WorkerPool(directory, broker=broker.address, namespace=worker_namespace) as workers:
        arguments = ["--config", config_path, "--no-compaction"]
        worker = workers.start(*arguments, sessions__idle_timeout_s=CENTURY_S)
        yield worker
        print(worker.output)


def get_json(worker, path):
    status, body = worker.get(path)
    assert status == 200, body
    return json.loads(body)


def get_session_clicks(worker, session_id):
    return get_json(worker, f"/console/api/session?id={quote(session_id)}")["session"]["clicks"]


def parse_model_table(text):
    """Return the version, algorithm and event count of each row that `models list` prints."""
    header, *lines = text.splitlines()
    event_column_start = header.index("EVENTS")
    return [(*line.split()[:2], line[event_column_start:].split()[0]) for line in lines]


def test_worker_restores_every_live_session(worker):
    live_clicks = read_json("expected/sessions.json.gz")["live_clicks"]
    assert worker.get_metric("yoda_active_sessions") == len(live_clicks)
    for session_id, expected_clicks in live_clicks.items():
        clicks = get_session_clicks(worker, session_id)
        for click, expected in zip(clicks, expected_clicks, strict=True):
            assert click.items() >= expected.items()


def test_worker_resumes_at_the_committed_offsets(worker, broker, worker_namespace):
    """The release applied this click, so its event id makes it a duplicate."""
    last_click = get_session_clicks(worker, SESSION_WITH_EVENT_IDS)[-1]
    click = last_click | {"session_id": SESSION_WITH_EVENT_IDS, "event_id": "odd2"}
    records = [(SESSION_WITH_EVENT_IDS, click)]
    topic = f"{worker_namespace}.clicks"
    produce(broker.address, topic, records, config={"partitioner": "murmur2_random"})
    wait_until(lambda: worker.get_metric("yoda_events_total"))
    assert worker.get_metric("yoda_events_total", outcome="duplicate") == 1
    assert worker.get_metric("yoda_events_total") == 1
    assert len(read_topic(broker.address, f"{worker_namespace}.dead-letters")) == 1


def test_worker_serves_the_pinned_model(worker):
    response = get_json(worker, "/v1/sessions/s3-29/recommendations")
    assert response["model"] == get_model_version("yoda")
    assert response["known_session"]
    assert len(response["items"]) == 10
    assert worker.get_metric("yoda_model_pinned") == 1


def test_worker_builds_profiles_from_the_history(worker):
    events = read_json("expected/sessions.json.gz")["history"]["events"]
    catalog = {key.decode(): json.loads(row) for key, row in read_latest_values("catalog").items()}
    last_event = max(
        (event for event in events if event["user_id"]),
        key=lambda event: (catalog.get(event["item_id"], {}).get("available", False), event["ts"]),
    )
    path = f"/v1/users/{quote(last_event['user_id'])}/recommendations?placement=recently_viewed"
    items = wait_until(lambda: get_json(worker, path)["items"])
    assert last_event["item_id"] in [item["item_id"] for item in items]


def test_worker_follows_the_trends(worker):
    assert worker.get_metric("yoda_trends_age_seconds") != -1
    assert worker.get_metric("yoda_model_loads_total", outcome="refused") == 0


def test_worker_serves_the_catalog_fields(worker):
    catalog = {key.decode(): json.loads(row) for key, row in read_latest_values("catalog").items()}
    items = get_json(worker, "/v1/sessions/s3-29/recommendations?top=20")["items"]
    assert len(items) == 20
    for item in items:
        row = catalog[item["item_id"]]
        assert row["available"]
        assert [item[name] for name in INCLUDED_FIELDS] == [row[name] for name in INCLUDED_FIELDS]


def test_public_names_still_exist(worker):
    current_names = {
        "commands": public_names.list_command_names(),
        "settings": public_names.list_setting_names(),
        "python": [name for name in yoda_stream.__all__ if hasattr(yoda_stream, name)],
        "metrics": public_names.list_metric_names(worker.get("/metrics")[1]),
        "openapi": public_names.list_openapi_names(get_json(worker, "/v1/openapi.json")),
    }
    missing_names = [
        f"{kind}: {name}"
        for kind, names in read_json("expected/public-names.json").items()
        for name in set(names) - set(current_names[kind])
    ]
    assert missing_names == []


def test_ledger_lists_the_same_versions(yoda, worker_namespace):
    output = yoda("models", "list", namespace=worker_namespace)
    expected = (RELEASE_DIRECTORY / "expected/models-list.txt").read_text()
    assert parse_model_table(output) == parse_model_table(expected)
    pinned_versions = [line.split()[0] for line in output.splitlines() if "pinned" in line]
    assert pinned_versions == [get_model_version("yoda")]


def test_model_chunks_export_as_the_published_file(yoda, worker_namespace, tmp_path):
    yoda("models", "export", "live", "--out", tmp_path / "model", namespace=worker_namespace)
    exported_arrays = safetensors.numpy.load_file(tmp_path / "model")
    for key, expected in safetensors.numpy.load_file(get_model_path("yoda")).items():
        assert exported_arrays[key].tobytes() == expected.tobytes(), key


def test_compaction_trains_on_every_stored_event(yoda, broker, namespace, tmp_path):
    load_namespace(broker.address, namespace)
    # The gate refuses a model with far fewer events than the live one, so pin the smallest.
    expected_table = (RELEASE_DIRECTORY / "expected/models-list.txt").read_text()
    first_version = parse_model_table(expected_table)[0][0]
    yoda("models", "pin", first_version)
    outcome, version, *_ = yoda("compact", "--once", model__algorithm="popular").split()
    assert outcome == "published"
    yoda("models", "export", version.rstrip(":"), "--out", tmp_path / "model")
    stored = read_json("expected/sessions.json.gz")
    event_count = len(stored["sessions"]["events"]) + len(stored["history"]["events"])
    assert yoda_stream.load(tmp_path / "model").model.info.n_events == event_count
