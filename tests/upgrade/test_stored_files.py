"""The release's model files, session records and messages, opened without Kafka."""

import base64
import json
import statistics
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import safetensors.numpy

import yoda_stream
from tests.upgrade.recorded import (
    ALGORITHMS,
    CATALOG_PATH,
    RELEASE_DIRECTORY,
    get_model_path,
    read_json,
    read_latest_values,
)
from yoda_stream.engine.sessions.frames import decode_sessions, summarize_records
from yoda_stream.models.serialization import load_model, save_model

SCHEMA_DIRECTORY = Path(__file__).parents[2] / "streams" / "schemas"
MIN_LIST_OVERLAP = 0.9
"""The mean fraction of a recorded top 5 that the same model must still put in its top 10."""


def select_fields(mapping, names):
    return {name: mapping[name] for name in names}


@pytest.mark.parametrize("name", [*ALGORITHMS, "trends"])
def test_model_file_keeps_its_metadata(name):
    expected = read_json("expected/models.json.gz")[name]
    model = load_model(get_model_path(name))
    assert {field: getattr(model.info, field) for field in expected["info"]} == expected["info"]
    assert model.items.item_ids == expected["item_ids"]


@pytest.mark.parametrize("name", [*ALGORITHMS, "trends"])
def test_model_file_keeps_every_array_when_saved_again(name, tmp_path):
    save_model(load_model(get_model_path(name)), tmp_path / "model")
    saved_arrays = safetensors.numpy.load_file(tmp_path / "model")
    for key, expected in safetensors.numpy.load_file(get_model_path(name)).items():
        np.testing.assert_array_equal(saved_arrays[key], expected, err_msg=key, strict=True)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_model_still_recommends_the_recorded_items(algorithm):
    recommender = yoda_stream.load(get_model_path(algorithm), CATALOG_PATH)
    messages = map(json.loads, recommender.replay(RELEASE_DIRECTORY / "replay-events.csv"))
    stable_fields = ["session_id", "seq", "ts", "trigger", "model"]
    overlaps = []
    expected_messages = read_json("expected/replay.json.gz")[algorithm]
    for message, expected in zip(messages, expected_messages, strict=True):
        assert message.keys() >= expected.keys()
        assert select_fields(message, stable_fields) == select_fields(expected, stable_fields)
        item_ids = {item["item_id"] for item in message["items"]}
        assert len(item_ids) == 10
        overlaps += [item["item_id"] in item_ids for item in expected["items"]]
    assert statistics.fmean(overlaps) >= MIN_LIST_OVERLAP


@pytest.mark.parametrize("topic", ["sessions", "history"])
def test_session_records_keep_every_event(topic):
    expected = read_json("expected/sessions.json.gz")[topic]["events"]
    events = decode_sessions(read_latest_values(topic).items())
    assert events.select(list(expected[0])).to_dicts() == expected


@pytest.mark.parametrize("topic", ["sessions", "history"])
def test_session_records_keep_their_users_and_times(topic):
    expected = read_json("expected/sessions.json.gz")[topic]["summaries"]
    summaries = summarize_records(list(read_latest_values(topic).values()))
    actual = [{field: getattr(summary, field) for field in expected[0]} for summary in summaries]
    assert json.loads(json.dumps(actual)) == expected


@pytest.mark.parametrize(
    ("topic", "schema_name"),
    [
        ("recommendations", "list"),
        ("dead-letters", "dead-letter"),
        ("catalog", "item"),
        ("models", "ledger-record"),
    ],
)
def test_messages_match_the_current_schema(topic, schema_name):
    schema = json.loads((SCHEMA_DIRECTORY / f"{schema_name}.json").read_text())
    records = read_json("kafka.json.gz")["topics"][topic]["records"]
    values = [base64.b64decode(record["value"]) for record in records if record["value"]]
    assert values
    validator = jsonschema.Draft7Validator(schema)
    for value in values:
        validator.validate(json.loads(value))
