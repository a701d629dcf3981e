"""`evaluate` with a placement."""

import json

import polars as pl
import pytest

import yoda_stream
from tests.support.engine import START_MS
from tests.support.printer_shop import CATALOG, generate_clicks
from yoda_stream.common.clock import DAY_MS
from yoda_stream.domain.click_frame import from_clicks
from yoda_stream.domain.types import Click
from yoda_stream.errors import InputError, SettingsError

CATALOG_FRAME = pl.DataFrame([{"item_id": item.item_id, **item.attributes} for item in CATALOG])


def evaluate_placement(placement, clicks, **settings):
    settings = yoda_stream.Settings(top=1, model={"algorithm": "popular"}, **settings)
    return yoda_stream.evaluate(clicks, CATALOG_FRAME, placement=placement, settings=settings)


def get_hit_rates(evaluation):
    return {result.algorithm: result.metrics["hr"].mean for result in evaluation.results}


def generate_weekly_orders():
    """Each user views and buys their own ink every week. In the last, they are the test period."""
    return from_clicks(
        [
            Click(f"{week}-{user}", f"ink-{user % 5}", start_ms + step, kind, user_id=f"u{user}")
            for week in range(10)
            for user in range(20)
            for start_ms in [START_MS + 7 * week * DAY_MS + 10 * user]
            for step, kind in enumerate(["view", "purchase"])
        ]
    )


def test_cart_is_tested_on_hidden_order_lines():
    evaluation = evaluate_placement("cart", generate_clicks())
    ours, baseline = evaluation.results
    assert (evaluation.placement, baseline.algorithm) == ("cart", "item cosine")
    assert evaluation.n_cases == evaluation.n_sessions > 20
    assert ours.metrics["hr"].mean > 0.7
    assert baseline.metrics["hr"].mean > 0.7
    assert ours.same_category == evaluation.same_category == 0


def test_similar_is_tested_on_views_within_a_category():
    evaluation = evaluate_placement("similar", generate_clicks())
    assert [result.same_category for result in evaluation.results] == [1, 1]
    assert evaluation.same_category == 1


@pytest.mark.parametrize(
    ("placement", "expected"),
    [
        ("buy_again", {"popular": 1, "latest purchases": 1}),
        ("recently_viewed", {"popular": 1, "most clicked": 0.2}),
        ("trending", {"popular": 0.2, "most clicked": 0.2}),
    ],
)
def test_each_returning_user_is_one_case(placement, expected):
    evaluation = evaluate_placement(placement, generate_weekly_orders())
    assert evaluation.n_cases == 20
    assert get_hit_rates(evaluation) == pytest.approx(expected)


def test_objective_chooses_the_target_and_the_request_follows_the_clicks():
    placements = {"product": {"objective": "purchase", "exclude": "none"}}
    clicks = generate_weekly_orders()
    settings = yoda_stream.Settings(top=1, placements=placements)
    evaluation = yoda_stream.evaluate(clicks, placement="product", settings=settings)
    assert evaluation.task == "the session's next purchase"
    assert get_hit_rates(evaluation)["yoda"] == 1


def test_placement_without_cases_or_with_another_mode_is_refused():
    with pytest.raises(InputError, match="no case for the placement 'buy_again'"):
        evaluate_placement("buy_again", generate_clicks())
    with pytest.raises(SettingsError, match="unknown placement 'basket'; choose from product"):
        evaluate_placement("basket", generate_clicks())
    with pytest.raises(SettingsError, match="got mode stream"):
        yoda_stream.evaluate(generate_clicks(), placement="cart", mode="stream")


def test_command_prints_the_task_and_the_baseline(command, tmp_path):
    generate_weekly_orders().write_parquet(path := tmp_path / "events.parquet")
    arguments = ["evaluate", path, "--placement", "home", "--algorithm", "popular"]
    text = command(*arguments)
    assert text.startswith("Placement home, predicting the first click")
    evaluation = json.loads(command(*arguments, "--json"))
    assert evaluation["results"][-1]["metrics"]["hr"]["mean"] == 1
