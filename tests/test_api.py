"""The Python API, `train` and `replay`."""

import json
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

import yoda_stream
from tests.support.engine import START_MS, get_item_ids, make_item
from yoda_stream.cli import app

FORMATS = Path(__file__).parent / "inputs" / "formats"
EVENTS = FORMATS / "events" / "canonical.jsonl"
CATALOG = FORMATS / "catalog" / "canonical.csv"
POPULAR = yoda_stream.load_settings(model__algorithm="popular")


def run_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.fixture
def recommender():
    return yoda_stream.train(EVENTS, CATALOG, POPULAR)


def test_replay_prints_a_message_for_each_accepted_event_in_time_order(tmp_path):
    model = tmp_path / "shop.yoda"
    version = run_cli("train", EVENTS, "--catalog", CATALOG, "--out", model).strip()
    output = run_cli("replay", EVENTS, "--model", model, "--catalog", CATALOG, "--top", 3)
    messages = list(map(json.loads, output.splitlines()))
    expected = pl.read_ndjson(FORMATS / "expected-events.jsonl")
    assert [(m["ts"], m["trigger"]) for m in messages] == expected["ts", "item_id"].rows()
    assert [m["seq"] for m in messages] == list(range(13))
    for message in messages:
        assert (message["model"], len(message["items"])) == (version, 3)
        assert not {"SCALE-2", message["trigger"]} & set(get_item_ids(message))

    loaded = yoda_stream.load(model, CATALOG, yoda_stream.Settings(top=3))
    assert list(loaded.feed_many(expected.iter_rows(named=True))) == messages
    assert list(map(json.loads, loaded.replay(expected))) == messages


def test_session_that_starts_with_an_unknown_item_gets_relevant_lists():
    pairs = [("007", "1042"), ("MUG", "KETTLE"), ("MUG", "KETTLE"), ("DRIP", "FILTER")] * 10
    rows = [
        (index, name, START_MS + 9000 * index + i)
        for index, p in enumerate(pairs)
        for i, name in enumerate(p)
    ]
    trained = yoda_stream.train(pl.DataFrame(rows, ["session_id", "item_id", "ts"], orient="row"))
    assert len(trained.feed({"session_id": "s", "item_id": "NEW-1"})["items"]) == 6
    assert get_item_ids(trained.feed({"session_id": "s", "item_id": "007"}))[0] == "1042"
    reason = trained.recommend("s", explain=True)["items"][0]["reason"]
    assert reason["clicks"][0]["item_id"] == "007"


@pytest.mark.parametrize("out", ["no such directory/shop.yoda", ".", EVENTS])
def test_train_rejects_an_invalid_output_path(out):
    with pytest.raises(yoda_stream.YodaError, match="--out"):
        run_cli("train", EVENTS, "--out", out)


def test_feed_accepts_native_python_values(recommender):
    timestamp = datetime(2025, 3, 4, 9, tzinfo=UTC)
    event = {"session_id": np.int64(1), "item_id": 1042, "ts": timestamp, "event_id": "e"}
    message = recommender.feed(event)
    assert (message["session_id"], message["trigger"], message["ts"]) == ("1", "1042", START_MS)
    assert recommender.feed(event) is None
    assert recommender.feed({"session_id": "1", "item_id": "007", "type": "wishlist"}) is None
    assert recommender.feed(yoda_stream.Click("1", "007", START_MS + 1))["trigger"] == "007"


@pytest.mark.parametrize(
    "invalid_event",
    [
        {"session_id": "s"},
        {"session_id": "s", "item_id": object()},
        {"session_id": "s", "item_id": "\ud800"},
        yoda_stream.Click("s", "", START_MS),
        "007",
    ],
)
def test_events_before_an_invalid_event_are_processed(recommender, invalid_event):
    lists = recommender.feed_many([{"session_id": "s", "item_id": "007"}, invalid_event])
    assert next(lists)["trigger"] == "007"
    with pytest.raises(yoda_stream.YodaError, match=r"events\[1\]"):
        next(lists)
    assert recommender.recommend("s")["trigger"] == "007"


def test_an_open_replay_shares_no_session_with_feed():
    settings = yoda_stream.load_settings(model__algorithm="popular", sessions__max_live=1)
    recommender = yoda_stream.train(EVENTS, CATALOG, settings)
    recommender.feed({"session_id": "fed", "item_id": "007"})
    recommender.update_catalog(deleted=["1042"])
    messages = recommender.replay(pl.DataFrame({"session_id": ["fed", "s"], "item_id": "MUG"}))
    assert "1042" not in get_item_ids(json.loads(next(messages)))
    assert recommender.recommend("fed")["trigger"] == "007"
    assert not recommender.recommend("s")["known_session"]


def test_update_catalog_changes_the_eligible_items(recommender):
    rows = [{"item_id": "007", "available": False}, make_item("SCALE-2")]
    recommender.update_catalog(rows, deleted=["1042"])
    item_ids = set(get_item_ids(recommender.recommend()))
    assert item_ids & {"007", "1042", "SCALE-2"} == {"SCALE-2"}


def test_recommend_takes_a_filter_and_exclusions(recommender):
    rows = [{"item_id": item_id, "size": ["M", item_id]} for item_id in "abc"]
    recommender.update_catalog(rows)
    response = recommender.recommend(
        filter={"size": {"not": "a"}, "Size": "m"}, exclude_items=["b"]
    )
    assert get_item_ids(response) == ["c"]


def test_items_deleted_by_a_catalog_file_are_excluded(tmp_path):
    changes = [("c", "a"), ("c", "b"), ("c", "c"), ("d", "b"), ("d", "gone")]
    rows = ({"op": op, "before": {"item_id": i}, "after": {"item_id": i}} for op, i in changes)
    (feed := tmp_path / "changes.jsonl").write_text("\n".join(map(json.dumps, rows)))
    events = pl.DataFrame({"session_id": "s", "item_id": ["a", "b", "c", "gone"]})
    settings = yoda_stream.Settings(model=POPULAR.model, inputs={"catalog_format": "debezium"})
    assert set(get_item_ids(yoda_stream.train(events, feed, settings).recommend())) == {"a", "c"}


def test_nothing_is_trained_without_consent():
    events = pl.DataFrame({"session_id": ["s"], "item_id": ["a"], "consent": [False]})
    with pytest.raises(yoda_stream.YodaError, match="consent"):
        yoda_stream.train(events, settings=POPULAR)


def test_package_import_defers_large_dependencies():
    code = "import sys, yoda_stream; assert not {'numpy', 'polars', 'pydantic'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[1])
    assert all(hasattr(yoda_stream, name) for name in yoda_stream.__all__)


def test_rank_returns_every_item_once_with_unknown_ones_last(recommender):
    first, second = get_item_ids(recommender.recommend(top=2))
    response = recommender.rank(["unknown", second, first, second], viewed=[first])
    assert get_item_ids(response) == [first, second, "unknown"]
