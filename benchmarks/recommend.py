"""One call of the Python API's `recommend` or `rank`, beside the scorer's time for a list."""

import functools
from collections.abc import Sequence

import polars as pl

from benchmarks.datasets import DataSet, build_protocol_settings
from benchmarks.harness import Measurement, Options, main, measure_cpu_seconds
from benchmarks.request_cases import (
    EXPERIMENT_SETTINGS,
    TOP,
    UNKNOWN_ITEM_CASE,
    Fields,
    build_request_cases,
)
from benchmarks.rig import get_shop, get_shop_model
from benchmarks.scoring import measure_list_us
from yoda_stream import Recommender, Settings
from yoda_stream.domain.click_frame import to_clicks
from yoda_stream.models.model import Model

_SESSION_COUNT = 2000
_ROUND_COUNT = 5
_TARGET_RATIO = 2.5


def _measure_call_us(recommender: Recommender, requests: Sequence[Fields], repeats: int) -> float:
    function = recommender.rank if "items" in requests[0] else recommender.recommend
    calls = [functools.partial(function, **fields) for fields in requests]

    def call_all() -> None:
        for call in calls:
            call()

    return 1e6 * measure_cpu_seconds(call_all, repeats) / len(calls)


def _feed_sessions(recommender: Recommender, clicks: pl.DataFrame) -> list[str]:
    """Feed each session of `clicks` but its last click, as `scoring` does; return their ids."""
    clicks = clicks.remove(pl.col("session_id").is_last_distinct())
    for _ in recommender.feed_many(to_clicks(clicks)):
        pass
    return clicks["session_id"].unique(maintain_order=True).to_list()


def _compare_with_scorer(name: str, model: Model, data: DataSet) -> list[Measurement]:
    first_ids = data.test["session_id"].unique(maintain_order=True).head(_SESSION_COUNT)
    clicks = data.test.filter(pl.col("session_id").is_in(first_ids.implode()))
    data = DataSet(data.training, clicks, data.catalog)
    recommender = Recommender(model, data.catalog, Settings(top=TOP))
    session_ids = _feed_sessions(recommender, clicks)
    item_ids = clicks.group_by("session_id").agg(pl.col("item_id").last())
    next_items = dict(item_ids.iter_rows())
    cases: dict[str, list[Fields]] = {
        f"`recommend` for a session, {name}": [{"session_id": each} for each in session_ids],
        "  with an item on screen": [
            {"session_id": each, "on_screen": [next_items[each]]} for each in session_ids
        ],
    }
    rows = []
    for label, requests in cases.items():
        rounds = [
            (_measure_call_us(recommender, requests, 1), measure_list_us(model, data, 1))
            for _ in range(_ROUND_COUNT)
        ]
        call_us, scorer_us = map(min, zip(*rounds, strict=True))
        rows.append(Measurement(label, call_us, "µs", "scorer", scorer_us, at_most=_TARGET_RATIO))
    return rows


def _measure_cases() -> list[Measurement]:
    shop = get_shop()
    history = shop.generate_history(_SESSION_COUNT, seed=2).with_columns(user_id="session_id")
    settings = Settings(**EXPERIMENT_SETTINGS)
    recommender = Recommender(get_shop_model(), shop.build_catalog(), settings, history)
    session_ids = _feed_sessions(recommender, shop.generate_history(_SESSION_COUNT, seed=1))
    cases = build_request_cases(session_ids, history["user_id"].to_list())
    return [
        Measurement(
            f"One call: {label}",
            _measure_call_us(recommender, requests, 1 if label == UNKNOWN_ITEM_CASE else 3),
            "µs",
        )
        for label, requests in cases.items()
    ]


def run_benchmark(options: Options) -> list[Measurement]:
    clicks = get_shop().generate_history(_SESSION_COUNT, seed=1)
    shop_data = DataSet(clicks.clear(), clicks, get_shop().build_catalog())
    rows = _compare_with_scorer("generated shop", get_shop_model(), shop_data)
    if options.data:
        data = DataSet.read(options.data / "diginetica")
        rows += _compare_with_scorer("Diginetica", data.fit(build_protocol_settings()), data)
    return rows + _measure_cases()


if __name__ == "__main__":
    main(run_benchmark)
