import json
import urllib.request

import pytest

from tests.support.broadcast import make_single_item_model
from tests.support.kafka import wait_until
from tests.support.stream import make_click
from yoda_stream.domain.assignment import Assignment, assign_arms

pytestmark = pytest.mark.kafka

EXPERIMENT = """
[experiments.trial.arms]
control = {{}}
earlier = {{ model = "{version}" }}
holdout = {{ holdout = true }}
"""
ITEMS_BY_ARM = {"control": ["live"], "earlier": ["earlier"], "holdout": []}


def request_list(worker, **body):
    request = urllib.request.Request(f"{worker.url}/v1/recommendations", json.dumps(body).encode())
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return json.load(response)


def describe_list(message):
    arm = message.get("experiment", {}).get("arm")
    return arm, [item["item_id"] for item in message["items"]]


def test_experiment_starts_and_stops_with_the_settings_file(stream, workers, tmp_path):
    earlier_model = make_single_item_model("earlier")
    stream.publish_model(earlier_model)
    stream.publish_model(make_single_item_model("live"))
    (config := tmp_path / "yoda.toml").write_text("")
    worker = workers.start("--config", config)
    visitor_ids = [f"visitor {index}" for index in range(20)]
    arm_indexes = assign_arms(Assignment.from_weights("trial", [1, 1, 1]), visitor_ids)
    arms = [list(ITEMS_BY_ARM)[index] for index in arm_indexes]
    expected = [(arm, ITEMS_BY_ARM[arm]) for arm in arms]

    def request_lists(**fields):
        return [describe_list(request_list(worker, visitor_id=v, **fields)) for v in visitor_ids]

    config.write_text(EXPERIMENT.format(version=earlier_model.version))
    wait_until(lambda: request_lists(placement="product") == expected)
    assert request_lists(consent=False) == [(None, ["live"])] * len(arms)
    _, body = worker.get("/v1/sessions/new/recommendations?placement=product&visitor_id=visitor+0")
    assert describe_list(json.loads(body)) == expected[0]
    stream.send_clicks([make_click(f"s {v}", "seen", 0, visitor_id=v) for v in visitor_ids])
    lists = {message["session_id"]: message for message in stream.read_lists(len(arms))}
    assert [describe_list(lists[f"s {v}"]) for v in visitor_ids] == expected
    for arm in ITEMS_BY_ARM:
        labels = {"experiment": "trial", "arm": arm, "placement": "stream"}
        assert worker.get_metric("yoda_experiment_lists_total", **labels) == arms.count(arm) > 0

    config.write_text(EXPERIMENT.format(version="unknown"))
    wait_until(lambda: worker.find_log_records("an arm's model is unavailable"))
    assert worker.get_metric("yoda_experiment_missing_models") == 1

    config.write_text("")
    wait_until(lambda: request_lists() == [(None, ["live"])] * len(arms))
    assert "yoda_experiment_lists_total{" not in worker.get("/metrics")[1]
