"""Accuracy for returning visitors, objectives, baskets and whole records, through the engine."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.clickstream import OBJECTIVES, TOP, replay_clickstream, split_clickstream
from benchmarks.datasets import DataSet
from benchmarks.harness import Measurement, Options, main
from yoda_stream.engine.engine import Engine
from yoda_stream.engine.profiles.lookups import Person
from yoda_stream.engine.profiles.people import recommend_for_people
from yoda_stream.engine.profiles.tracker import ProfileMode
from yoda_stream.engine.requests import RecommendRequest
from yoda_stream.evaluation.replay import rank_cases
from yoda_stream.evaluation.user_holdout import UserHoldout
from yoda_stream.inputs.files.load import read_events
from yoda_stream.settings import Settings
from yoda_stream.settings.model import ModelSettings

# The target HR@10 and NDCG@10.
LEAVE_ONE_OUT_TARGETS = {"amazon_beauty": (12.5, 7.4), "amazon_sports": (7.8, 4.6)}
# The best of Sarwar et al.'s algorithms on each set, as docs/papers.md measures them.
SARWAR_BASELINES = {
    "ml100k": {
        "algorithm": "neighbours",
        "neighbours": {"representation": "svd", "dimensions": 20, "size": 90},
    },
    "online_retail": {"algorithm": "rules", "rules": {"support": 0.001, "length": 1}},
}
_SARWAR_SEEDS = (0, 1, 2)
_SARWAR_CUSTOMERS = 1000
_START_MS = 1_500_000_000_000


def measure_clickstream(data: DataSet) -> list[Measurement]:
    """Return HR@10 on the clickstream `data`, by segment and by objective."""
    cases = replay_clickstream(data)

    def measure_hit_rate(
        label: str, selected: pl.DataFrame, target: float | None = None
    ) -> Measurement:
        hit_rate = 100 * selected["is_hit"].mean()
        return Measurement(f"{label}, {len(selected):,} cases", hit_rate, "%", at_least=target)

    clicks = cases.filter(task="click", list="click")
    home = cases.filter(task="home", list="home")
    baseline = measure_hit_rate(
        "  recently viewed", cases.filter(task="home", list="recently_viewed")
    )
    measurements = [
        measure_hit_rate("rees46_electronics: HR@10 of the next click", clicks, 54.5),
        measure_hit_rate("  returning visitors", clicks.filter("is_returning"), 58),
        measure_hit_rate("  items new to the visitor", clicks.filter("is_new"), 43.2),
        measure_hit_rate("  home page", home, max(82, round(baseline.value + 3, 1))),
        baseline,
        measure_hit_rate("  home page, items new to the visitor", home.filter("is_new")),
    ]
    for name in OBJECTIVES:
        purchases = cases.filter(task="purchase", list=name)
        revenue = 100 * purchases.filter("is_hit")["price"].sum() / purchases["price"].sum()
        measurements += [
            measure_hit_rate(
                f"Objective {name}: next purchase", purchases, 52.9 if name == "purchase" else None
            ),
            Measurement("  weighted by its price", revenue, "%"),
            measure_hit_rate("  next click", cases.filter(task="click", list=name)),
        ]
    return measurements


def measure_leave_one_out(data: DataSet, is_validation: bool = False) -> tuple[float, float]:
    """Return HR@10 and NDCG@10 of each user's test item in `data`, given all earlier ones.

    As in the literature, a user is one sequence without times, and seen items are excluded. The
    item before the test item is never trained on; it is the target if `is_validation`.
    """
    position = pl.int_range(pl.len()).over("session_id")
    clicks = pl.concat([data.training, data.test]).with_columns(
        ts=_START_MS + 1000 * position,
        remaining=pl.len().over("session_id") - 1 - position,
        type=pl.lit("view", data.training.schema["type"]),
        user_id=pl.lit(None, pl.String),
    )
    clicks = clicks.sort("ts", maintain_order=True)
    settings = Settings(top=TOP, exclude="seen")
    model = replace(data, training=clicks.filter(pl.col("remaining") > 1)).fit(settings)
    served = clicks.filter(pl.col("remaining") >= int(is_validation)).drop("remaining")
    cases = rank_cases(model, served, data.catalog, settings)
    ranks = cases.filter(pl.col("length") == pl.col("length").max().over("session"))["rank"]
    gains = 1 / np.log2(ranks.filter(ranks > 0).to_numpy() + 1)
    return 100 * len(gains) / len(ranks), 100 * gains.sum() / len(ranks)


def measure_next_basket(data: DataSet) -> float:
    """Return the mean Recall@10 of `home` on each user's test basket in `data`."""
    settings = Settings.model_validate({"top": TOP, "profiles": {"days": 1000}})
    engine = Engine(settings, data.fit(settings), durable=False)
    engine.profiles.enable_mode(ProfileMode.LOCAL)
    engine.profiles.add_history(data.training)
    engine.profiles.now_ms = data.test["ts"].min()
    users = data.test.select("user_id").unique(maintain_order=True).with_row_index("person")
    people = [Person(user_id=user_id) for user_id in users["user_id"]]
    lists = pl.concat(recommend_for_people(engine, people, RecommendRequest(placement="home")))
    lines = data.test.join(users.cast({"person": pl.Int64}), "user_id")
    lines = lines.join(lists, ["person", "item_id"], "left")
    return 100 * lines.group_by("person").agg(pl.col("rank").is_not_null().mean())["rank"].mean()


def measure_whole_records(directory: Path, is_validation: bool = False) -> Measurement:
    """Return F1@10 under Sarwar's protocol on the set in `directory`, beside its best baseline."""
    clicks = read_events(directory / "events.parquet").clicks
    customers = clicks.drop_nulls("user_id").with_columns(session_id="user_id")
    baseline = SARWAR_BASELINES[directory.name]
    scores = []
    for seed in _SARWAR_SEEDS:
        holdout = UserHoldout.split_clicks(customers, (), seed)
        if is_validation:
            holdout = UserHoldout.split_clicks(holdout.known, (), seed + 1)
        holdout = holdout.sample_customers(_SARWAR_CUSTOMERS)
        models = (ModelSettings(seed=seed), ModelSettings(seed=seed, **baseline))
        scores.append(
            [holdout.evaluate_top_n((), model, TOP).metrics["f1"].mean for model in models]
        )
    ours, theirs = 100 * np.mean(scores, axis=0)
    label = f"{directory.name}, {customers['user_id'].n_unique():,} whole records: F1@10"
    return Measurement(label, ours, "%", baseline["algorithm"], theirs, at_least=1)


def run_benchmark(options: Options) -> list[Measurement]:
    if not (directory := options.data):
        return []
    measurements = measure_clickstream(
        split_clickstream(DataSet.read(directory / "rees46_electronics"))
    )
    for name, (hit_rate_target, ndcg_target) in LEAVE_ONE_OUT_TARGETS.items():
        hit_rate, ndcg = measure_leave_one_out(DataSet.read(directory / name))
        measurements += [
            Measurement(f"{name}: HR@10", hit_rate, "%", at_least=hit_rate_target),
            Measurement("  NDCG@10", ndcg, "%", at_least=ndcg_target),
        ]
    recall = measure_next_basket(DataSet.read(directory / "tafeng"))
    measurements.append(
        Measurement("tafeng: Recall@10 of the next basket", recall, "%", at_least=16.5)
    )
    return measurements + [measure_whole_records(directory / name) for name in SARWAR_BASELINES]


if __name__ == "__main__":
    main(run_benchmark)
