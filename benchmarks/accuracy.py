"""Every figure of docs/accuracy.md. Ablations and the day of news need `--full`."""

from dataclasses import replace
from pathlib import Path

import msgspec
import polars as pl

from benchmarks.datasets import (
    DataSet,
    build_protocol_settings,
    compute_hit_rate,
    compute_reciprocal_rank,
)
from benchmarks.harness import Measurement, Options, main
from yoda_stream.demo.shop import Shop
from yoda_stream.evaluation.evaluate import evaluate

# HR@20 and MRR@20: the best published, and what we aim at.
PUBLISHED_AND_TARGETS = {
    "diginetica": ((55.93, 19.65), (57.8, 21.1)),
    "yoochoose_1_64": ((72.64, 32.61), (72.8, 33.6)),
    "tmall": ((48.48, 21.45), (53.5, 23.8)),
}
STAGES = "view_time sequence broad_clusters fine_clusters content learned_aggregator".split()  # noqa: SIM905
_NEW = ~pl.col("repeat")


def measure_accuracy(label: str, cases: pl.DataFrame) -> list[Measurement]:
    return [
        Measurement(f"{label}: HR@20", compute_hit_rate(cases), "%"),
        Measurement(f"{label}: MRR@20", compute_reciprocal_rank(cases), "%"),
    ]


def evaluate_published_split(name: str, data: DataSet, full: bool) -> list[Measurement]:
    cases = data.rank_test_cases(build_protocol_settings())
    (published, targets) = PUBLISHED_AND_TARGETS[name]
    accuracy = measure_accuracy(f"{name}, {len(cases):,} cases", cases)
    measurements = [
        replace(row, at_least=target) for row, target in zip(accuracy, targets, strict=True)
    ]
    measurements += measure_accuracy("  targets new to the session", cases.filter(_NEW))
    like_for_like = replace(data, catalog=[]).rank_test_cases(
        build_protocol_settings(recency=False)
    )
    measurements += [
        replace(row, beside="best published", reference=figure)
        for row, figure in zip(
            measure_accuracy("  no catalogue or session order", like_for_like),
            published,
            strict=True,
        )
    ]
    for stage in STAGES if full else ():
        measurements += measure_accuracy(
            f"  without {stage}", data.rank_test_cases(build_protocol_settings(**{stage: False}))
        )
    return measurements


def ablate_view_time(data: DataSet) -> list[Measurement]:
    return measure_accuracy(
        "rsc15_100k", data.rank_test_cases(build_protocol_settings())
    ) + measure_accuracy(
        "  without view_time", data.rank_test_cases(build_protocol_settings(view_time=False))
    )


def ablate_event_types() -> list[Measurement]:
    shop = Shop()
    data = DataSet.split_by_time(shop.generate_history(60_000), shop.build_catalog())
    # Baskets keep a type of their own, or the order of their lines would give the next away.
    as_view = pl.col("type").replace("cart", "view")
    ablated = replace(data, training=data.training.with_columns(as_view))
    ablated = replace(ablated, test=data.test.with_columns(as_view))
    is_not_purchase = pl.col("type") != "purchase"
    without_purchases = replace(data, training=data.training.filter(is_not_purchase))
    return [
        *measure_accuracy("Generated shop", data.rank_test_cases(build_protocol_settings())),
        *measure_accuracy(
            "  carts read as views", ablated.rank_test_cases(build_protocol_settings())
        ),
        *measure_accuracy(
            "  trained without purchases",
            without_purchases.rank_test_cases(build_protocol_settings()),
        ),
        *measure_accuracy(
            "  without view_time", data.rank_test_cases(build_protocol_settings(view_time=False))
        ),
    ]


def _evaluate_cold_start(data: DataSet, **yoda: object) -> tuple[float, float]:
    """Return HR@20 on hidden targets that are new to the session, and on those not hidden."""
    data, hidden = data.hide_items(0.1)
    cases = data.rank_test_cases(build_protocol_settings(**yoda))
    is_hidden = pl.col("target_id").is_in(hidden)
    return compute_hit_rate(cases.filter(is_hidden & _NEW)), compute_hit_rate(
        cases.remove(is_hidden)
    )


def evaluate_cold_start_by_category(data: DataSet) -> list[Measurement]:
    (hidden, others) = _evaluate_cold_start(data)
    (ablated, baseline) = _evaluate_cold_start(data, content=False)
    return [
        Measurement("diginetica, a tenth of items hidden: HR@20 on them", hidden, "%", at_least=20),
        Measurement("  on the others", others, "%", at_least=round(baseline - 1, 2)),
        Measurement("  without content: on them", ablated, "%"),
        Measurement("  without content: on the others", baseline, "%"),
    ]


def evaluate_cold_start_by_title(directory: Path) -> list[Measurement]:
    data = DataSet.read(directory)
    products = [item for item in data.catalog if item.attributes["is_product"]]
    is_purchase = (pl.col("type") == "purchase") & pl.col("item_id").is_in(
        [i.item_id for i in products]
    )
    data = DataSet(data.training.filter(is_purchase), data.test.filter(is_purchase), products)
    measurements = []
    for fields in ("title", "price"), ("title",), ("price",), ():
        catalog = [
            msgspec.structs.replace(
                item, attributes={k: v for k, v in item.attributes.items() if k in fields}
            )
            for item in products
        ]
        hidden, others = _evaluate_cold_start(replace(data, catalog=catalog))
        label = f"online_retail, a tenth hidden, by {' and '.join(fields) or 'nothing'}"
        measurements += [
            Measurement(f"{label}: HR@20 on them", hidden, "%"),
            Measurement("  on the others", others, "%"),
        ]
    return measurements


def evaluate_streamed_day(directory: Path) -> list[Measurement]:
    events = directory / "events.parquet"
    since = "2017-10-10T03:00Z"
    day = evaluate(
        events, algorithms=["yoda"], mode="stream", since=since, settings=build_protocol_settings()
    )
    hr, mrr = (100 * day["yoda"].metrics[name].mean for name in ("hr", "mrr"))
    label = f"globo, streamed, {day.n_cases:,} cases"
    return [
        Measurement(f"{label}: HR@20", hr, "%", at_least=71),
        Measurement(f"{label}: MRR@20", mrr, "%"),
    ]


def run_benchmark(options: Options) -> list[Measurement]:
    measurements = ablate_event_types()
    if directory := options.data:
        for name in PUBLISHED_AND_TARGETS:
            measurements += evaluate_published_split(
                name, DataSet.read(directory / name), options.full
            )
        measurements += ablate_view_time(DataSet.read(directory / "rsc15_100k"))
        measurements += evaluate_cold_start_by_category(DataSet.read(directory / "diginetica"))
        measurements += evaluate_cold_start_by_title(directory / "online_retail")
        measurements += evaluate_streamed_day(directory / "globo") if options.full else []
    return measurements


if __name__ == "__main__":
    main(run_benchmark)
