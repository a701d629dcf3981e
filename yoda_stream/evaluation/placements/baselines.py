"""Simple rankings to compare a strategy with. `tasks` describes their clicks and cases."""

import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import polars as pl
from scipy import sparse

from yoda_stream.common.clock import DAY_MS
from yoda_stream.limits import MAX_SESSION_EVENTS

type Baseline = Callable[[pl.DataFrame, pl.DataFrame], Iterator[Iterable[int]]]
"""Takes the training clicks and the cases; yields each case's products, best first.

A ranking may repeat products, and may be far longer than a list.
"""

_WINDOW_MS = 90 * DAY_MS
_IS_PURCHASE = pl.col("type") == "purchase"


def list_most_clicked(training: pl.DataFrame, cases: pl.DataFrame) -> Iterator[Iterable[int]]:
    """Yield for each of `cases` the products by their sessions in `training`."""
    return itertools.repeat(_rank_products(training)["product"].to_list(), len(cases))


def list_best_sellers(training: pl.DataFrame, cases: pl.DataFrame) -> Iterator[Iterable[int]]:
    """Yield for each of `cases` the products by their orders in `training`."""
    return list_most_clicked(training.filter(_IS_PURCHASE), cases)


def list_most_clicked_in_category(
    training: pl.DataFrame, cases: pl.DataFrame
) -> Iterator[Iterable[int]]:
    """Yield for each of `cases` its category's products, by their sessions in `training`."""
    groups = _rank_products(training).group_by("category").agg("product")
    rankings = dict(groups.iter_rows())
    return (rankings.get(categories[0], []) for categories in cases["categories"].to_list())


def list_past(training: pl.DataFrame, cases: pl.DataFrame) -> Iterator[Iterable[int]]:
    """Yield for each of `cases` the person's products in `training`, newest first."""
    return iter(cases["past"].to_list())


def list_recent_then_most_clicked(
    training: pl.DataFrame, cases: pl.DataFrame
) -> Iterator[Iterable[int]]:
    """Yield `list_past`, then `list_most_clicked`, of `training` for each of `cases`."""
    rankings = list_past(training, cases), list_most_clicked(training, cases)
    return map(itertools.chain, *rankings, strict=True)


def list_by_cosine(training: pl.DataFrame, cases: pl.DataFrame) -> Iterator[Iterable[int]]:
    """Yield for each of `cases` the products by summed cosine to its basket, then best sellers.

    Cosines are over the orders in `training`, or its carts if it has no orders. As in training, an
    order keeps its last `MAX_SESSION_EVENTS` lines: longer ones would blur every cosine.
    """
    lines = training.filter(_IS_PURCHASE)
    if lines.is_empty():
        lines = training.filter(pl.col("type") == "cart")
    is_kept = pl.col("product").cum_count(reverse=True).over("session") <= MAX_SESSION_EVENTS
    lines = _select_window(lines.filter(is_kept)).unique(["session", "product"])
    best_sellers = _rank_products(lines)["product"].to_list()
    products, columns = np.unique(lines["product"].to_numpy(), return_inverse=True)
    sessions, rows = np.unique(lines["session"].to_numpy(), return_inverse=True)
    weights = np.bincount(columns)[columns] ** -0.5
    by_order = sparse.csr_array((weights, (rows, columns)), (len(sessions), len(products)))
    by_product = by_order.T.tocsr()
    for basket in cases["context"].to_list():
        order_weights = by_product[np.flatnonzero(np.isin(products, basket))].sum(axis=0)
        orders = np.flatnonzero(order_weights)
        scores = order_weights[orders] @ by_order[orders]
        scored = np.flatnonzero(scores)
        ranking = products[scored[np.argsort(-scores[scored], kind="stable")]]
        yield itertools.chain(ranking.tolist(), best_sellers)


def _select_window(clicks: pl.DataFrame) -> pl.DataFrame:
    return clicks.filter(pl.col("ts") >= pl.col("ts").max() - _WINDOW_MS)


def _rank_products(clicks: pl.DataFrame) -> pl.DataFrame:
    """Return `product` and `category`, by descending session count in the last 90 days."""
    return (
        _select_window(clicks)
        .group_by("product")
        .agg(pl.col("category").first(), session_count=pl.col("session").n_unique())
        .sort("session_count", "product", descending=[True, False])
    )
