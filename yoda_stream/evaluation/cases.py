"""Test cases: each click that has a successor in its session, with that successor as target."""

from collections.abc import Iterable

import numpy as np
import polars as pl

from yoda_stream.domain.click_frame import is_session_start
from yoda_stream.domain.types import Item
from yoda_stream.kernels.array_types import Int32Array

NO_TARGET = -1
END_OF_TIME_MS = 2**62
ALL_TIME = 0, END_OF_TIME_MS


class ProductEncoder(dict[str, int]):
    """Maps item ids to product numbers, assigned on first use. Variants share a number.

    An item whose id is a group id, and that names no group itself, has that group's number.
    """

    def __init__(self, catalog: Iterable[Item]) -> None:
        groups: dict[str, int] = {}
        self.n_products = 0
        ungrouped_ids = []
        for item in catalog:
            if item.group_id is None:
                ungrouped_ids.append(item.item_id)
            elif item.group_id in groups:
                self[item.item_id] = groups[item.group_id]
            else:
                groups[item.group_id] = self[item.item_id]
        self.update(groups | self)
        self.encode_ids(ungrouped_ids)

    def __missing__(self, item_id: str) -> int:
        self[item_id] = self.n_products
        self.n_products += 1
        return self[item_id]

    def encode_ids(self, item_ids: Iterable[str]) -> Int32Array:
        """Return the product number of each of `item_ids`."""
        return np.fromiter(map(self.__getitem__, item_ids), np.int32)


def shuffle_ties(clicks: pl.DataFrame) -> pl.DataFrame:
    """Order the `clicks` of a session that share a time by a hash, with purchases last.

    Files often sort such rows by item, which would leak the target.
    """
    tie_row = pl.col("row").min().over("session_id", "ts")
    item_hash = pl.struct("session_id", "item_id", "ts").hash()
    order = tie_row, pl.col("type") == "purchase", item_hash, "type"
    return clicks.with_row_index("row").sort(*order, maintain_order=True).drop("row")


def find_next_value(event_type: str, value: pl.Expr) -> pl.Expr:
    """Return an expression for `value` at the next later click of `event_type`, or null."""
    return pl.when(pl.col("type") == event_type).then(value).shift(-1).backward_fill()


def build_cases(
    clicks: pl.DataFrame,
    products: ProductEncoder,
    idle_ms: int,
    scored_ms: tuple[int, int] = ALL_TIME,
    keeps_whole_sessions: bool = False,
) -> pl.DataFrame:
    """Return the `clicks` that are cases or precede one, in serving order, with extra columns.

    A case is a click in the half-open interval `scored_ms` that has a successor. Sessions split at
    gaps over `idle_ms`. If `keeps_whole_sessions`, all clicks in that interval are returned, as
    profiles need. Products are numbered by `products`. The extra columns are:

        session, product: Their numbers.
        length: The session's clicks so far.
        scored: Whether the click is in `scored_ms`.
        target, target_id: The next click's product, or NO_TARGET if this is no case; its item.
        repeat: Whether the session already contains that product.
        cart_target, purchase_target: The product of a case's next such event; NO_TARGET if there
            is none, or if it is on screen or already carted or bought.
    """
    clicks = shuffle_ties(clicks.filter("consent"))
    key = pl.col("session_id")
    session = pl.col("session")
    product = pl.col("product")
    is_case = (session == session.shift(-1)) & pl.col("scored")
    is_needed = pl.col("scored") if keeps_whole_sessions else pl.col("target") != NO_TARGET
    return (
        clicks.with_row_index("row")
        .with_columns(
            product=products.encode_ids(clicks["item_id"].to_list()),
            scored=pl.col("ts").is_between(*scored_ms, "left"),
        )
        .sort(pl.col("row").min().over(key), "row")
        .with_columns(session=is_session_start("session_id", idle_ms).cum_sum())
        .with_columns(
            chosen_row=pl.when(pl.col("type") != "view").then("row").min().over(session, product)
        )
        .with_columns(
            length=pl.col("row").cum_count().over(session),
            target=pl.when(is_case).then(product.shift(-1)).otherwise(NO_TARGET),
            target_id=pl.col("item_id").shift(-1),
            repeat=~pl.struct(session, product).is_first_distinct().shift(-1, fill_value=True),
            cart_target=_find_outcome_target("cart"),
            purchase_target=_find_outcome_target("purchase"),
        )
        .filter(is_needed.cum_max(reverse=True).over(session))
        .sort("row")
        .drop("row", "chosen_row")
    )


def _find_outcome_target(event_type: str) -> pl.Expr:
    target = find_next_value(event_type, pl.col("product"))
    is_open = (
        pl.col("scored")
        & (find_next_value(event_type, pl.col("session")) == pl.col("session"))
        & (find_next_value(event_type, pl.col("chosen_row")) > pl.col("row"))
        & (target != pl.col("product"))
    )
    return pl.when(is_open).then(target).otherwise(NO_TARGET)
