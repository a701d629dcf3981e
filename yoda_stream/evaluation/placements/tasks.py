"""The test cases of each strategy, and the baseline that it is compared with.

Functions take *annotated* clicks, as `annotate_clicks` returns them. A case is a row with the
columns of `_CASE_DEFAULTS`, `session`, `ts` and `target`, which is a product number.
"""

from collections.abc import Callable
from typing import NamedTuple

import polars as pl

from yoda_stream.common.clock import DAY_MS
from yoda_stream.domain.click_frame import IS_IMPRESSION, VISITOR_ID, is_session_start
from yoda_stream.evaluation.cases import ProductEncoder, find_next_value, shuffle_ties
from yoda_stream.evaluation.placements import baselines
from yoda_stream.settings.rules import Placement

_MIN_ORDER_LINES = 2
_MAX_ORDER_LINES = 20
_MIN_ORDER_COUNT = 100
_IS_PURCHASE = pl.col("type") == "purchase"
_SESSION = pl.col("session")
_PRODUCT = pl.col("product")
_CASE_DEFAULTS = {
    "basket": pl.lit([], pl.List(pl.String)),  # the request's item ids
    "on_screen": pl.lit([], pl.List(pl.String)),
    "context": pl.lit([], pl.List(pl.Int32)),  # the products of those, which no list may hold
    "past": pl.lit([], pl.List(pl.Int32)),  # the person's products, newest first
    "click_count": pl.lit(0, pl.UInt32),  # how many of the session's clicks precede the request
    "visitor_id": pl.lit(None, pl.String),
    "user_id": pl.lit(None, pl.String),
}


class Task(NamedTuple):
    """What a strategy has to predict."""

    description: str
    build_cases: Callable[[pl.DataFrame, pl.DataFrame], pl.DataFrame]
    """Takes the annotated training and test clicks, and may omit columns with a default."""
    baseline_name: str
    baseline: baselines.Baseline
    reads_profiles: bool = False


def annotate_clicks(
    clicks: pl.DataFrame, products: ProductEncoder, categories: dict[str, str], idle_ms: int
) -> pl.DataFrame:
    """Add `product`, `category`, `session` and `person` to `clicks`, and order them by session.

    Sessions are numbered by start time, and split at gaps over `idle_ms`. `products` and
    `categories` map item ids. Every click gets its session's `visitor_id` and last `user_id`.
    """
    clicks = shuffle_ties(clicks.filter(pl.col("consent") & ~IS_IMPRESSION))
    return (
        clicks.with_columns(
            product=products.encode_ids(clicks["item_id"].to_list()),
            category=pl.col("item_id").replace_strict(
                categories, default=None, return_dtype=pl.String
            ),
        )
        .sort("session_id", maintain_order=True)
        .with_columns(session=is_session_start("session_id", idle_ms).cum_sum())
        .sort(pl.col("ts").min().over(_SESSION), _SESSION, maintain_order=True)
        .with_columns(
            session=_SESSION.rle_id(),
            visitor_id=VISITOR_ID.first().over(_SESSION),
            user_id=pl.col("user_id").last(ignore_nulls=True).over(_SESSION),
        )
        .with_columns(person=pl.coalesce("u" + pl.col("user_id"), "v" + pl.col("visitor_id")))
    )


def choose_task(placement: Placement) -> Task:
    """Return the task of the strategy and objective of `placement`."""
    if placement.strategy == "next" and placement.get_objective() != "click":
        return _NEXT_PURCHASE_TASK
    return _TASKS[placement.strategy]


def complete_cases(cases: pl.DataFrame) -> pl.DataFrame:
    """Give `cases` the columns that their task omitted."""
    missing = {name: value for name, value in _CASE_DEFAULTS.items() if name not in cases}
    return cases.with_columns(**missing)


def _select_prefix_cases(test: pl.DataFrame, target: pl.Expr) -> pl.DataFrame:
    return test.select(
        "session",
        "ts",
        target=target.over(_SESSION),
        context=pl.concat_list(_PRODUCT),
        click_count=_PRODUCT.cum_count().over(_SESSION),
    ).drop_nulls("target")


def _build_next_click_cases(_: pl.DataFrame, test: pl.DataFrame) -> pl.DataFrame:
    return _select_prefix_cases(test, _PRODUCT.shift(-1))


def _build_next_purchase_cases(_: pl.DataFrame, test: pl.DataFrame) -> pl.DataFrame:
    return _select_prefix_cases(test, find_next_value("purchase", _PRODUCT))


def _build_basket_cases(_: pl.DataFrame, test: pl.DataFrame) -> pl.DataFrame:
    orders = _hide_one_line(test.filter(_IS_PURCHASE))
    if len(orders) >= _MIN_ORDER_COUNT:
        return orders
    return _hide_one_line(test.filter(pl.col("type") != "view"))


def _hide_one_line(lines: pl.DataFrame) -> pl.DataFrame:
    return (
        _shuffle_rows(lines.unique(["session", "product"], keep="first", maintain_order=True))
        .filter(pl.len().over(_SESSION).is_between(_MIN_ORDER_LINES, _MAX_ORDER_LINES))
        .group_by("session")
        .agg(
            pl.col("ts").min(),
            target=_PRODUCT.first(),
            context=_PRODUCT.slice(1),
            basket=pl.col("item_id").slice(1),
        )
        .sort("session")
    )


def _build_substitute_cases(_: pl.DataFrame, test: pl.DataFrame) -> pl.DataFrame:
    category = pl.col("category")
    is_case = (
        (_SESSION.shift(-1) == _SESSION)
        & (_PRODUCT.shift(-1) != _PRODUCT)
        & category.shift(-1).eq_missing(category)
    )
    return (
        test.filter(pl.col("type") == "view")
        .with_columns(
            target=_PRODUCT.shift(-1),
            context=pl.concat_list(_PRODUCT),
            on_screen=pl.concat_list("item_id"),
        )
        .filter(is_case)
        .select("session", "ts", "target", "context", "on_screen")
    )


def _build_trending_cases(training: pl.DataFrame, test: pl.DataFrame) -> pl.DataFrame:
    first_clicks = _select_new_sessions(training, test).filter(_SESSION.is_first_distinct())
    first_day = first_clicks.filter(pl.col("ts") < pl.col("ts").min() + DAY_MS)
    return first_day.select("session", "ts", target="product")


def _build_return_cases(training: pl.DataFrame, test: pl.DataFrame) -> pl.DataFrame:
    return _select_first_rows(_join_past(training, _select_new_sessions(training, test)))


def _build_repurchase_cases(training: pl.DataFrame, test: pl.DataFrame) -> pl.DataFrame:
    purchases = _select_new_sessions(training, test).filter(_IS_PURCHASE)
    lines = _join_past(training.filter(_IS_PURCHASE), purchases)
    return _select_first_rows(_shuffle_rows(lines.filter(_PRODUCT.is_in(pl.col("past")))))


def _select_new_sessions(training: pl.DataFrame, test: pl.DataFrame) -> pl.DataFrame:
    """Return the sessions of `test` that have no click in `training`."""
    keys = ["session_id", "item_id", "ts"]
    return test.join(test.join(training, keys, "semi"), "session", "anti", maintain_order="left")


def _join_past(training: pl.DataFrame, test: pl.DataFrame) -> pl.DataFrame:
    """Return the first `test` session of each person who has a `past` in `training`."""
    past = training.group_by("person").agg(past=_PRODUCT.reverse().unique(maintain_order=True))
    first_sessions = test.filter(_SESSION.min().over("person") == _SESSION)
    return first_sessions.join(past, "person", maintain_order="left")


def _select_first_rows(clicks: pl.DataFrame) -> pl.DataFrame:
    first_rows = clicks.filter(_SESSION.is_first_distinct()).sort("session")
    return first_rows.select("session", "ts", "past", "visitor_id", "user_id", target="product")


def _shuffle_rows(clicks: pl.DataFrame) -> pl.DataFrame:
    return clicks.sample(fraction=1, shuffle=True, seed=0)


_RETURN_DESCRIPTION = "the first click of each returning person's next session"
_NEXT_PURCHASE_TASK = Task(
    "the session's next purchase",
    _build_next_purchase_cases,
    "best sellers",
    baselines.list_best_sellers,
    reads_profiles=True,
)
_TASKS = {
    "next": Task(
        "the session's next click",
        _build_next_click_cases,
        "most clicked",
        baselines.list_most_clicked,
        reads_profiles=True,
    ),
    "bought_together": Task(
        f"one hidden line of each order or cart of {_MIN_ORDER_LINES} to {_MAX_ORDER_LINES}",
        _build_basket_cases,
        "item cosine",
        baselines.list_by_cosine,
    ),
    "similar": Task(
        "the next other product viewed, where it is in the same category",
        _build_substitute_cases,
        "most clicked in category",
        baselines.list_most_clicked_in_category,
    ),
    "trending": Task(
        "the first click of each session in the first 24 hours",
        _build_trending_cases,
        "most clicked",
        baselines.list_most_clicked,
    ),
    "for_you": Task(
        _RETURN_DESCRIPTION,
        _build_return_cases,
        "recent, then most clicked",
        baselines.list_recent_then_most_clicked,
        reads_profiles=True,
    ),
    "recently_viewed": Task(
        _RETURN_DESCRIPTION,
        _build_return_cases,
        "most clicked",
        baselines.list_most_clicked,
        reads_profiles=True,
    ),
    "buy_again": Task(
        "one repurchase in each returning buyer's next order",
        _build_repurchase_cases,
        "latest purchases",
        baselines.list_past,
        reads_profiles=True,
    ),
}
