import json

import polars as pl
import pytest

import yoda_stream
from yoda_stream.common.clock import DAY_MS, MINUTE_MS
from yoda_stream.demo.shop import Shop
from yoda_stream.domain.click_frame import from_clicks
from yoda_stream.domain.types import Click
from yoda_stream.evaluation.replay import rank_cases
from yoda_stream.evaluation.runner import EvaluationOptions, run_evaluation
from yoda_stream.settings import Settings

START_MS = 1_700_000_000_000
TEST_MS = START_MS + 10 * DAY_MS


def make_session(name, start_ms, events, **identity):
    """Each of `events` is an item id, with `:cart` or `:purchase` unless it is a view."""
    return [
        Click(name, item_id, start_ms + index, event_type or "view", **identity)
        for index, event in enumerate(events.split())
        for item_id, _, event_type in [event.partition(":")]
    ]


def evaluate_baseline(*sessions, mode="split", **settings):
    """Return the cases and hit rate of each segment; `top` and `next` are the popular items."""
    crowd = [make_session(f"crowd{index}", START_MS + 9 * DAY_MS, "top") for index in range(9)]
    crowd += [make_session(f"few{index}", START_MS + 9 * DAY_MS, "next") for index in range(6)]
    clicks = from_clicks([click for session in (*crowd, *sessions) for click in session])
    options = EvaluationOptions(
        ["recently_viewed"], mode, since_ms=TEST_MS, until_ms=TEST_MS + 5 * DAY_MS
    )
    evaluation = run_evaluation(
        clicks.sort("ts", maintain_order=True), None, [], Settings(top=2, **settings), options
    )
    return {
        name: (segment.n_cases, segment.metrics["hr"].mean)
        for name, segment in evaluation["recently_viewed"].breakdown.items()
    }


@pytest.mark.parametrize("mode", ["split", "stream"])
def test_segments_match_hand_computed_values(mode):
    segments = evaluate_baseline(
        make_session("old", START_MS, "a", visitor_id="ann"),
        make_session("stock", START_MS, "b c"),
        make_session("back", TEST_MS, "b a c", visitor_id="ann"),
        make_session("again", TEST_MS + DAY_MS, "c", visitor_id="ann"),
        make_session("stranger", TEST_MS, "a top"),
        mode=mode,
    )

    assert segments["returning visitor"] == (2, 1 / 2)
    assert segments["target new to the visitor"] == (2, 1 / 2)
    assert segments["home page, returning visitor"] == (2, 1 / 2)


def test_next_cart_and_purchase_skip_items_on_screen_or_in_the_cart():
    segments = evaluate_baseline(
        make_session("stock", START_MS, "a b c"),
        make_session("buyer", TEST_MS, "a b a:cart c a:purchase"),
    )

    assert segments["next cart"] == segments["next purchase"] == (1, 1)


@pytest.mark.parametrize(
    ("past_ms", "past_identity", "settings", "is_readable"),
    [
        (START_MS, {"user_id": "ann", "visitor_id": "phone"}, {}, True),
        (START_MS, {"user_id": "bob", "visitor_id": "tablet"}, {}, False),
        (START_MS, {"user_id": "ann", "consent": False}, {}, False),
        (START_MS, {"user_id": "ann"}, {"profiles": {"days": 5}}, False),
        (START_MS, {"user_id": "ann"}, {"profiles": {"enabled": False}}, False),
        (TEST_MS - MINUTE_MS, {"user_id": "ann"}, {}, False),  # It has not ended yet.
        (TEST_MS + DAY_MS, {"user_id": "ann"}, {}, False),
    ],
)
def test_only_a_past_that_a_worker_would_read_counts(past_ms, past_identity, settings, is_readable):
    segments = evaluate_baseline(
        make_session("stock", START_MS, "a b"),
        make_session("other", past_ms, "a", **past_identity),
        make_session("test", TEST_MS, "b a", user_id="ann", visitor_id="tablet"),
        **settings,
    )

    assert segments["new target"] == (1, is_readable)
    assert ("returning visitor" in segments) == is_readable


def test_ranks_match_replay_with_history():
    visitor_id = (pl.col("session_id").rank("dense") % 60).cast(pl.String)
    clicks = Shop(200).generate_history(600, span_ms=9 * DAY_MS).with_columns(visitor_id=visitor_id)
    clicks = clicks.filter(pl.col("type") == "view").unique(
        ["session_id", "ts"], maintain_order=True
    )
    start_ms = pl.col("ts").min().over("session_id") - pl.col("ts").min()
    past = clicks.filter(start_ms < 6 * DAY_MS)
    test = clicks.filter(start_ms > 7 * DAY_MS)
    model = yoda_stream.train(past).model
    messages = yoda_stream.Recommender(model, history=past).replay(test)
    targets = test.select(pl.col("item_id").shift(-1).over("session_id")).to_series()

    expected = []
    for message, target in zip(messages, targets, strict=True):
        item_ids = [item["item_id"] for item in json.loads(message)["items"]]
        if target is not None:
            expected.append(item_ids.index(target) + 1 if target in item_ids else 0)
    assert rank_cases(model, test, [], Settings(), past)["rank"].to_list() == expected
    assert rank_cases(model, test, [], Settings())["rank"].to_list() != expected
