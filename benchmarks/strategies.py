"""Each strategy's accuracy on its own task, and its cost with a million items."""

import copy
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.datasets import DataSet
from benchmarks.harness import Measurement, Options, main, measure_cpu_seconds
from yoda_stream.common.clock import DAY_MS
from yoda_stream.demo.shop import Shop
from yoda_stream.domain.click_frame import to_clicks
from yoda_stream.engine.engine import Engine
from yoda_stream.engine.item_pages import recommend_for_items
from yoda_stream.engine.profiles.tracker import ProfileMode
from yoda_stream.engine.requests import RecommendRequest
from yoda_stream.engine.warm_up import warm_up_engine
from yoda_stream.evaluation.evaluate import evaluate
from yoda_stream.evaluation.report import Evaluation
from yoda_stream.inputs.files.load import read_events
from yoda_stream.limits import MAX_RANKED_ITEMS
from yoda_stream.models.history import History
from yoda_stream.models.registry import fit_model
from yoda_stream.settings import Settings

_ITEM_COUNT = 1_000_000
_SESSION_COUNT = 100_000
_REQUEST_COUNT = 300
_SESSIONS_PER_PROFILE = 20
_BASKET_SIZE = 5
_RANKED_COUNT = 200
_RANK_CASE_COUNT = 3000
_TRAINING_FRACTION = 0.9
_BASKET_RATIOS = {"online_retail": 1.25, "rees46_electronics": 1}
_SETTINGS = Settings(profiles={"days": 1000})


def compare_with_baseline(label: str, evaluation: Evaluation) -> Measurement:
    ours, baseline = evaluation.results
    return Measurement(
        f"{label}, {evaluation.n_cases:,} cases: HR@10",
        100 * ours.metrics["hr"].mean,
        "%",
        baseline.algorithm,
        100 * baseline.metrics["hr"].mean,
    )


def evaluate_placement(directory: Path, placement: str, since_ms: int | None = None) -> Evaluation:
    events = directory / "events.parquet"
    catalog = directory / "items.parquet"
    # The other strategies give the same lists under every algorithm, and `popular` trains fastest.
    algorithm = "yoda" if placement == "similar" else "popular"
    return evaluate(
        events,
        catalog,
        algorithms=[algorithm],
        placement=placement,
        since=since_ms,
        settings=_SETTINGS,
    )


def measure_complements(directory: Path) -> list[Measurement]:
    """Test on the last tenth of the orders in `directory`."""
    purchases = read_events(directory / "events.parquet").clicks.filter(type="purchase")
    order_times = purchases.group_by("session_id").agg(pl.col("ts").min())["ts"].sort()
    since_ms = order_times[int(_TRAINING_FRACTION * len(order_times))]
    evaluation = evaluate_placement(directory, "cart", since_ms)
    accuracy = compare_with_baseline(f"{directory.name}, cart", evaluation)
    rows = [replace(accuracy, at_least=_BASKET_RATIOS[directory.name])]
    if (same_category := evaluation.results[0].same_category) is not None:
        reference = 100 * evaluation.same_category
        label = "  in a category of the basket"
        rows.append(Measurement(label, 100 * same_category, "%", "real orders", reference))
    return rows


def measure_category_ranking(data: DataSet) -> list[Measurement]:
    """Rank the category of each new click in the test sessions of `data`, most popular first."""
    model = data.fit(_SETTINGS)
    engine = Engine(_SETTINGS, model, durable=False)
    engine.update_catalog([(item.item_id, item) for item in data.catalog])
    categories = {item.item_id: item.attributes["category"] for item in data.catalog}
    members: dict[object, list[str]] = {}
    for item_id in model.items.item_ids:
        members.setdefault(categories[item_id], []).append(item_id)
    sessions = data.test.group_by("session_id", maintain_order=True).agg("item_id")["item_id"]
    cases = [
        (item_ids[:index][-_BASKET_SIZE:], item_ids[index])
        for item_ids in sessions.to_list()
        for index in range(1, len(item_ids))
        if item_ids[index] not in item_ids[:index]
    ]
    cases = cases[:: len(cases) // _RANK_CASE_COUNT + 1]
    ranks = np.full((2, len(cases)), np.inf)
    for index, (viewed, target) in enumerate(cases):
        items = members[categories[target]][:MAX_RANKED_ITEMS]
        response = engine.serve_request(RecommendRequest(viewed=viewed, items=items))
        if target in items:
            ranked = [item["item_id"] for item in response["items"]]
            ranks[:, index] = ranked.index(target) + 1, items.index(target) + 1
    label = f"rank, a new item within its category, {len(cases):,} cases"
    metrics = {"HR@10": (ranks <= _SETTINGS.top).mean(axis=1), "MRR": (1 / ranks).mean(axis=1)}
    return [
        Measurement(f"{label}: {name}", 100 * ours, "%", "popularity", 100 * popular, at_least=1)
        for name, (ours, popular) in metrics.items()
    ]


def measure_accuracy(data: Path) -> list[Measurement]:
    rees46 = data / "rees46_electronics"
    rows = [row for name in _BASKET_RATIOS for row in measure_complements(data / name)]
    for directory, placement in (
        (rees46, "similar"),
        (rees46, "trending"),
        (data / "online_retail", "buy_again"),
    ):
        evaluation = evaluate_placement(directory, placement)
        rows.append(compare_with_baseline(f"{directory.name}, {placement}", evaluation))
    return rows + measure_category_ranking(DataSet.read(rees46))


def measure_costs() -> list[Measurement]:
    """Time requests for live sessions of returning users, in the engine."""
    shop = Shop(_ITEM_COUNT)
    catalog = shop.build_catalog()
    clicks = shop.generate_history(_SESSION_COUNT)
    engine = Engine(
        _SETTINGS, fit_model(History.from_clicks(clicks, catalog), _SETTINGS.model), False
    )
    engine.update_catalog([(item.item_id, item) for item in catalog])
    warm_up_engine(engine)
    number = pl.col("session_id").rank("dense")
    as_user = (number % _REQUEST_COUNT).cast(pl.String)
    past = clicks.with_columns(user_id=as_user, visitor_id=as_user)
    engine.profiles.enable_mode(ProfileMode.LOCAL)
    engine.profiles.add_history(past.filter(number <= _REQUEST_COUNT * _SESSIONS_PER_PROFILE))
    live = shop.generate_history(_REQUEST_COUNT, span_ms=DAY_MS // 100, seed=1)
    live = live.with_columns(session_id=as_user, user_id=as_user, visitor_id=as_user)
    rows = np.arange(len(live))
    engine.recommend_item_ids(
        to_clicks(live), np.zeros_like(rows), rows, live["ts"].to_numpy(writable=True)
    )

    random = np.random.default_rng(0)
    clicked_ids = clicks["item_id"]

    def sample_items(count: int) -> list[str]:
        return clicked_ids[random.integers(len(clicked_ids), size=count)].to_list()

    pages = [
        RecommendRequest(str(session), "product", on_screen=sample_items(1))
        for session in range(_REQUEST_COUNT)
    ]

    def time_requests(requests: list[RecommendRequest]) -> float:
        def serve_requests() -> None:
            for request in requests:
                engine.serve_request(request)

        return 1e6 * measure_cpu_seconds(serve_requests, 7) / len(requests)

    next_us = time_requests(pages)
    variants = {
        name: [copy.replace(page, placement=name) for page in pages]
        for name in _SETTINGS.placements.keys() - {"product", "cart"}
    }
    variants[f"cart of {_BASKET_SIZE}"] = [
        copy.replace(page, placement="cart", on_screen=(), basket=sample_items(_BASKET_SIZE))
        for page in pages
    ]
    measurements = [
        Measurement(f"A million items: {name}", time_requests(requests), "µs", "next", next_us, 2)
        for name, requests in sorted(variants.items())
    ]
    all_ids = engine.model.items.item_ids
    ranked = [
        copy.replace(
            page, items=[all_ids[row] for row in random.integers(len(all_ids), size=_RANKED_COUNT)]
        )
        for page in pages
    ]
    label = f"A million items: rank {_RANKED_COUNT}"
    measurements.append(Measurement(label, time_requests(ranked), "µs", "next", next_us, 3))
    item_ids = all_ids[:: len(all_ids) // 20_000]
    for name in ("similar", "bought_together"):
        started = time.process_time()
        list(recommend_for_items(engine, item_ids, RecommendRequest(placement=name)))
        rate = len(item_ids) / (time.process_time() - started)
        measurements.append(Measurement(f"A million items: {name} in bulk", rate, "items/s"))
    return measurements


def run_benchmark(options: Options) -> list[Measurement]:
    return (measure_accuracy(options.data) if options.data else []) + measure_costs()


if __name__ == "__main__":
    main(run_benchmark)
