"""What the engine's profiles hold for each test click, as of that click's time."""

import numpy as np
import polars as pl

from yoda_stream.domain.click_frame import VISITOR_ID
from yoda_stream.engine.engine import Engine
from yoda_stream.engine.profiles.entries import decode_run
from yoda_stream.engine.profiles.lookups import Person, build_lookups
from yoda_stream.evaluation.cases import ProductEncoder
from yoda_stream.kernels.array_types import Int64Array

_CLICK_KEY = ("session_id", "item_id", "ts")


def select_past_clicks(clicks: pl.DataFrame, cases: pl.DataFrame) -> pl.DataFrame:
    """Return the `clicks` that are not in `cases`, and could reach a profile that those read."""
    is_own_user = pl.col("user_id").is_in(cases["user_id"].drop_nulls().implode())
    visitor_ids = pl.concat(
        [cases.select(VISITOR_ID), clicks.filter(is_own_user).select(VISITOR_ID)]
    ).to_series()
    related = clicks.filter(VISITOR_ID.is_in(visitor_ids.implode()))
    return clicks.join(related, "session_id", "semi", maintain_order="left").join(
        cases, _CLICK_KEY, "anti", maintain_order="left"
    )


class VisitorPasts:
    """Follows the products in the profiles of the rows of `cases`, numbered by `products`."""

    def __init__(self, cases: pl.DataFrame, products: ProductEncoder) -> None:
        self.is_returning = np.zeros(len(cases), bool)
        """Whether each row's list could read a profile."""
        self.is_target_in_past = np.zeros(len(cases), bool)
        self._products = products
        self._times_ms = cases["ts"].to_numpy()
        self._targets = cases["target"].to_numpy()
        user_id = pl.when("user_trusted").then("user_id").forward_fill().over("session")
        visitor_id = pl.col("visitor_id").forward_fill().over("session")
        self._identities = cases.select(
            "session", visitor_id=pl.coalesce(visitor_id, "session_id"), user_id=user_id
        )
        # A session takes a snapshot at its first click, and when its ids change.
        snapshot_row = pl.col("row").min().over("session", "visitor_id", "user_id")
        identities = self._identities.with_row_index("row")
        self._snapshot_rows = identities.select(snapshot_row).to_series().to_numpy()
        self._pasts: dict[int, set[int]] = {}

    def list_people(self, rows: Int64Array) -> list[Person]:
        """Return the person of each of `rows`."""
        return list(map(Person._make, self._identities[rows].drop("session").iter_rows()))

    def record_rows(self, engine: Engine, rows: Int64Array) -> None:
        """Fill the arrays at `rows`, which `engine` has just served."""
        snapshot_rows = self._snapshot_rows[rows]
        new_rows = rows[snapshot_rows == rows]
        lookups = [
            (row, lookup)
            for row, person in zip(new_rows.tolist(), self.list_people(new_rows), strict=True)
            for lookup in build_lookups(*person)
        ]
        replies = engine.profiles.store.answer_lookups(
            [lookup for _, lookup in lookups],
            self._times_ms[[row for row, _ in lookups]],
            hides_later_entries=True,
        )
        for (row, lookup), reply in zip(lookups, replies, strict=True):
            for entry in decode_run(reply[len(lookup) :]):
                self._pasts.setdefault(row, set()).update(
                    self._products[item.item_id] for item in entry.decode_items()
                )
        pasts = [self._pasts.get(row, ()) for row in snapshot_rows.tolist()]
        self.is_returning[rows] = list(map(bool, pasts))
        self.is_target_in_past[rows] = [
            target in past for target, past in zip(self._targets[rows].tolist(), pasts, strict=True)
        ]
