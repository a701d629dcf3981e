"""Serves a customer's whole record, which has no order, as the profile of a returning user."""

import polars as pl

from yoda_stream.common.clock import DAY_MS
from yoda_stream.engine.engine import Engine
from yoda_stream.engine.profiles.lookups import Person
from yoda_stream.engine.profiles.people import LIST_SCHEMA, recommend_for_people
from yoda_stream.engine.profiles.tracker import ProfileMode
from yoda_stream.engine.requests import RecommendRequest
from yoda_stream.limits import MAX_TOP
from yoda_stream.models.model import Model
from yoda_stream.settings import Settings

_ORDER_COUNT = 5
_PLACEMENT = "home"
_SETTINGS = Settings.model_validate(
    {"placements": {_PLACEMENT: {"exclude": "seen"}}, "profiles": {"days": 2 * _ORDER_COUNT}}
)


def spread_over_orders(records: pl.DataFrame, seed: int) -> pl.DataFrame:
    """Deal each customer's clicks in `records` at random, by `seed`, into orders a day apart.

    A customer is a `session_id` in `records`, and a `user_id` in the result. Predicting a
    customer's next order is then the papers' task: to complete a record from a random part of it.
    """
    # A different hash from the one that hid products, or the two draws would be correlated.
    draw = pl.struct("item_id", "session_id", salt=pl.lit(seed)).hash().rank("ordinal") - 1
    days_back = (draw * _ORDER_COUNT // pl.len()).over("session_id").cast(pl.Int64)
    return (
        records.with_columns(
            ts=(_ORDER_COUNT - days_back) * DAY_MS,
            type=pl.lit("purchase", records.schema["type"]),
            user_id="session_id",
            user_trusted=pl.lit(True),
            visitor_id=pl.lit(None, pl.String),
            view_ms=pl.lit(None, pl.Int64),
        )
    ).sort("ts", maintain_order=True)


class ProfileRecommender:
    """Serves `model` with the profiles of `orders`, a result of `spread_over_orders`."""

    def __init__(self, model: Model, orders: pl.DataFrame) -> None:
        self._orders = orders
        self._engine = Engine(_SETTINGS, model, durable=False)
        self._engine.profiles.enable_mode(ProfileMode.LOCAL)
        self._engine.profiles.add_history(orders)
        self._engine.profiles.now_ms += DAY_MS

    def recommend_new_items(self, user_ids: list[str], top: int) -> pl.DataFrame:
        """Return up to `top` items that each of `user_ids` lacks, in a frame of `LIST_SCHEMA`.

        A profile holds only the newest part of a long record, so longer lists are filtered.
        """
        people = [Person(user_id=user_id) for user_id in user_ids]
        request = RecommendRequest(placement=_PLACEMENT, top=MAX_TOP)
        lists = pl.concat(
            [LIST_SCHEMA.to_frame(), *recommend_for_people(self._engine, people, request)]
        )
        return (
            lists.with_columns(user_id=pl.Series(user_ids, dtype=pl.String).gather(lists["person"]))
            .join(self._orders, ["user_id", "item_id"], "anti", maintain_order="left")
            .with_columns(rank=pl.int_range(1, pl.len() + 1).over("person"))
            .filter(pl.col("rank") <= top)
            .select(LIST_SCHEMA.names())
        )
