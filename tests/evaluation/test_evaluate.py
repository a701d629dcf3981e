import json

import msgspec
import numpy as np
import polars as pl
import pytest

from tests.support.baskets import make_basket_clicks
from yoda_stream.common.clock import HOUR_MS
from yoda_stream.demo.shop import DEFAULT_END_MS, Shop
from yoda_stream.domain.click_frame import to_clicks
from yoda_stream.engine.engine import Engine
from yoda_stream.errors import YodaError
from yoda_stream.evaluation import streaming
from yoda_stream.evaluation.evaluate import evaluate
from yoda_stream.evaluation.replay import ReplayEvaluator, rank_cases
from yoda_stream.evaluation.report import SampleCase
from yoda_stream.evaluation.runner import EvaluationOptions, run_evaluation
from yoda_stream.evaluation.user_holdout import UserHoldout
from yoda_stream.inputs.files import event_store
from yoda_stream.models.history import History
from yoda_stream.models.registry import fit_model
from yoda_stream.settings import Settings
from yoda_stream.settings.model import ModelSettings

SHOP = Shop(200)
CATALOG = SHOP.build_catalog()
CLICKS = SHOP.generate_history(1500, span_ms=6 * HOUR_MS)


def evaluate_clicks(clicks=CLICKS, test=None, settings=None, **options):
    options = EvaluationOptions(options.pop("algorithms", ["neighbours"]), **options)
    return run_evaluation(clicks, test, CATALOG, settings or Settings(), options)


@pytest.fixture
def command(command, tmp_path, monkeypatch):
    CLICKS.write_parquet(tmp_path / "events.parquet")
    rows = [{"item_id": item.item_id, **item.attributes} for item in CATALOG]
    pl.DataFrame(rows).write_csv(tmp_path / "items.csv")
    monkeypatch.chdir(tmp_path)
    return lambda arguments: command("evaluate", *arguments.split())


def test_ranks_match_the_engine_messages():
    model = fit_model(History.from_clicks(CLICKS), ModelSettings(algorithm="neighbours"))
    test = SHOP.generate_history(100, seed=1).filter(pl.col("type") != "purchase")
    clicks = to_clicks(test)
    rows = np.arange(len(test))
    messages = Engine(Settings(), model).process_clicks(
        clicks, 0 * rows, rows, rows, test["ts"].to_numpy()
    )

    expected = []
    for row, (click, message) in enumerate(zip(clicks, messages, strict=True)):
        later = [
            other.item_id for other in clicks[row + 1 :] if other.session_id == click.session_id
        ]
        recommended = [item["item_id"] for item in json.loads(message)["items"]]
        expected += [
            recommended.index(item) + 1 if item in recommended else 0 for item in later[:1]
        ]
    assert rank_cases(model, test, [], Settings())["rank"].to_list() == expected
    assert 0 < np.count_nonzero(expected) < len(expected)


def test_results_match_hand_computed_values():
    training = make_basket_clicks([["a", "b"], ["a", "b"], ["a", "c"], ["d"]])
    test = make_basket_clicks([["a", "b"], ["a", "c", "a"], ["a", "new"]])
    test = test.with_columns(pl.col("ts") + HOUR_MS, session_id="test" + pl.col("session_id"))
    result = run_evaluation(training, test, [], Settings(top=2), EvaluationOptions(["neighbours"]))[
        "neighbours"
    ]

    assert result.metrics["hr"].mean == 3 / 4
    assert result.metrics["mrr"].mean == (1 + 1 / 2 + 1) / 4
    assert result.coverage == 3 / 5
    assert result.samples[1] == SampleCase(clicked=["a"], next_click="c", rank=2, listed=["b", "c"])
    assert {
        name: (segment.n_cases, segment.metrics["hr"].mean)
        for name, segment in result.breakdown.items()
    } == {
        "repeat target": (1, 1),
        "new target": (3, 2 / 3),
        "target unseen in training": (1, 0),
        "after 1 click": (3, 2 / 3),
        "after 2-4 clicks": (1, 1),
        "target new to the visitor": (3, 2 / 3),
    }


@pytest.mark.parametrize("split", ["time", "column", "file"])
def test_no_split_leaks_test_events_into_training(split):
    # Each pair occurs in one session only, so only a leak could predict it.
    clicks = make_basket_clicks([[f"a{n}", f"b{n}"] for n in range(100)])
    is_test = pl.int_range(pl.len()) >= 150
    labeled = clicks.with_columns(
        split=pl.when(is_test).then(pl.lit("test")).otherwise(pl.lit("train"))
    )
    evaluation = evaluate_clicks(
        labeled if split == "column" else clicks, clicks[160:] if split == "file" else None
    )

    assert evaluation.n_cases == {"time": 10, "column": 25, "file": 20}[split]
    assert evaluation.n_training_events == 200 - 2 * evaluation.n_cases
    assert evaluation["neighbours"].metrics["hr"].mean == 0


def test_configured_rules_apply():
    titles = {item.attributes["title"] for item in CATALOG if item.attributes["brand"] == "Altavo"}
    blocked = evaluate_clicks(settings=Settings(rules={"block": {"brand": ["Altavo"]}}))[
        "neighbours"
    ]

    assert blocked.metrics["hr"].mean < evaluate_clicks()["neighbours"].metrics["hr"].mean
    assert blocked.samples
    assert not titles & {title for sample in blocked.samples for title in sample.listed}


def test_stream_mode_retrains_on_schedule_from_past_events_only(monkeypatch):
    since_ms = DEFAULT_END_MS - 3 * HOUR_MS
    served = []
    replay_until = ReplayEvaluator.replay_until

    def record_replay(evaluator, before_ms):
        served.append(
            (evaluator.next_ms, evaluator.engine.model.info, evaluator.engine.catalog.trends)
        )
        replay_until(evaluator, before_ms)

    monkeypatch.setattr(ReplayEvaluator, "replay_until", record_replay)
    monkeypatch.setattr(streaming, "TREND_WINDOW_MS", HOUR_MS // 6)
    evaluate_clicks(mode="stream", since_ms=since_ms, until_ms=since_ms + 2 * HOUR_MS + 600_000)

    steps = served[1:]
    assert len({model.data_end_ms for _, model, _ in steps}) == 3
    assert len(steps) == 26
    for now_ms, model, trends in steps:
        assert now_ms - HOUR_MS - 60_000 < model.data_end_ms < now_ms
        assert now_ms - 360_000 < trends.info.data_end_ms < now_ms


def test_stream_mode_learns_items_that_split_mode_cannot():
    clicks = make_basket_clicks([["old", "older"]] * 200 + [["new", "newer"]] * 240)
    since_ms = clicks["ts"][400]
    settings = Settings(compaction={"trends": False})
    split, streamed = (
        evaluate_clicks(clicks, None, settings, mode=mode, since_ms=since_ms)
        for mode in ("split", "stream")
    )

    assert split.n_cases == streamed.n_cases == 240
    assert split["neighbours"].metrics["hr"].mean == 0
    assert streamed["neighbours"].metrics["hr"].mean == 180 / 240


def test_stream_mode_scores_an_item_known_only_to_trends():
    clicks = make_basket_clicks([["a", "b"]] * 200 + [["a", "sale"]] * 60 + [["a", "b"]] * 20)
    since_ms = clicks["ts"][520]
    excluded = {"start": (since_ms - HOUR_MS) // 1000, "end": since_ms // 1000}
    settings = Settings(compaction={"exclude": [excluded]})
    options = EvaluationOptions(["yoda"], "stream", since_ms=since_ms)
    result = run_evaluation(clicks, None, [], settings, options)["yoda"]

    assert "sale" in result.samples[0].listed
    assert result.metrics["hr"].mean == 1


def test_grouping_by_user_carries_clicks_across_sessions():
    clicks = make_basket_clicks([[item] for _ in range(50) for item in "ab"]).with_columns(
        user_id=(pl.int_range(pl.len()) // 2).cast(pl.String), ts=pl.col("ts") * 100
    )
    evaluation = evaluate_clicks(clicks.with_columns(pl.col("ts") - 168 * 10**12), group_by="user")

    assert (evaluation.n_cases, evaluation["neighbours"].metrics["hr"].mean) == (5, 1)


def test_the_papers_protocol_hides_a_fifth_of_each_customers_products():
    groups = [[f"{group}{item}" for item in range(10)] for group in "ab"]
    clicks = make_basket_clicks([*groups * 30, ["a0", "a0"]])
    holdout = UserHoldout.split_clicks(clicks, [], seed=0)
    result = evaluate_clicks(clicks, settings=Settings(top=4), mode="papers")["neighbours"]

    assert holdout.hidden["session_id"].value_counts()["count"].to_list() == [2] * 60
    assert holdout.known.join(holdout.hidden, ["session_id", "item_id"]).is_empty()
    assert not holdout.hidden.equals(UserHoldout.split_clicks(clicks, [], seed=1).hidden)
    assert [value.mean for value in result.metrics.values()] == pytest.approx([1 / 2, 1, 2 / 3])


def test_long_customer_record_is_never_recommended_its_known_products():
    clicks = make_basket_clicks([[str(item) for item in range(300)]] * 20).with_columns(
        pl.col("ts") // 1000
    )
    result = run_evaluation(clicks, None, [], Settings(), EvaluationOptions(["yoda"], "papers"))[
        "yoda"
    ]

    assert result.metrics["precision"].mean == 1


def test_command_reports_results_as_text_with_a_plot(command, tmp_path):
    text = command("events.parquet --catalog items.csv --plot result.svg")

    for expected in ("yoda", "neighbours", "popular", "NDCG@10", "Popularity bias", "new target"):
        assert expected in text
    assert any(item.attributes["title"] in text for item in CATALOG)
    assert "<svg" in (tmp_path / "result.svg").read_text()


def test_command_json_equals_the_python_result(command):
    printed = json.loads(command("events.parquet --algorithm rules --top 20 --json"))
    returned = evaluate(CLICKS, algorithms=["rules"], settings=Settings(top=20))

    assert printed["results"][0]["metrics"] == msgspec.to_builtins(returned["rules"].metrics)
    assert printed["top"] == 20


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--algorithm oracle", "unknown algorithm 'oracle'"),
        ("--mode live", "unknown mode"),
        ("--group-by city", "cannot group by"),
        ("--since yesterday", "since: 'yesterday' is not a time"),
        ("--since 2001-01-01", "nothing to train on"),
        ("--since 2090-01-01", "no event is in the range to test; they run from 2025"),
        ("--until 2001-01-01", "no event is older than 2001"),
        ("--since 2025-03-04 --until 2025-03-03", "later than"),
        ("--test events.parquet", "every event is also a test event"),
        ("--test events.parquet --mode stream", "a test file goes only with"),
        ("--plot result.docx", "must end in"),
        ("--plot missing/result.png", "no such directory"),
    ],
)
def test_invalid_option_raises_a_clear_error(command, arguments, message):
    with pytest.raises(YodaError, match=message):
        command(f"events.parquet {arguments}")


@pytest.mark.parametrize("split", ["time", "range", "column", "file"])
def test_events_on_disk_give_the_result_of_events_in_memory(split, tmp_path, monkeypatch):
    number = pl.col("session_id").rank("dense")
    clicks = CLICKS.with_columns(
        visitor_id=(number % 900).cast(pl.String),
        user_id=pl.when(number % 3 == 0).then(number % 400).cast(pl.String),
    )
    is_test = pl.col("ts").min().over("session_id") > DEFAULT_END_MS - HOUR_MS // 2
    options = {
        "range": {"since": DEFAULT_END_MS - 2 * HOUR_MS, "until": DEFAULT_END_MS - HOUR_MS},
        "file": {"test": clicks.filter(is_test)},
    }.get(split, {})
    if split == "column":
        clicks = clicks.with_columns(split=is_test.replace_strict({True: "test", False: "train"}))

    def evaluate_without_times():
        settings = Settings(cache_dir=tmp_path)
        evaluation = evaluate(clicks, algorithms=["recently_viewed"], settings=settings, **options)
        (result,) = evaluation.results
        return msgspec.structs.replace(evaluation, results=[]), result.metrics, result.breakdown

    expected = evaluate_without_times()
    monkeypatch.setattr(event_store, "MAX_BUCKET_ROWS", 2000)
    assert evaluate_without_times() == expected
