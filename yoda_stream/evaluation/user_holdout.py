"""The papers' protocol: hold out a fifth of each customer's products, and request a top N."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from yoda_stream.common.progress import suppress_progress
from yoda_stream.domain.feature_matrix import build_matrices
from yoda_stream.domain.types import Item
from yoda_stream.errors import InputError
from yoda_stream.evaluation.cases import ProductEncoder, shuffle_ties
from yoda_stream.evaluation.metrics import compute_popularity_bias, compute_top_n_metrics
from yoda_stream.evaluation.record_profiles import ProfileRecommender, spread_over_orders
from yoda_stream.evaluation.report import AlgorithmResult
from yoda_stream.kernels.array_types import Int32Array
from yoda_stream.models.history import History, build_event_array
from yoda_stream.models.model import Model
from yoda_stream.models.registry import fit_model, open_scorer
from yoda_stream.models.scorer import Candidates, QueryBatch, Scorer
from yoda_stream.settings.model import ModelSettings

_HIDDEN_FRACTION = 0.2
_MAX_CUSTOMER_EVENTS = 10_000
_PADDING_ROW = -1


@dataclass(frozen=True)
class UserHoldout:
    """Tables of clicks with a row for each customer and product. A customer is a `session_id`."""

    known: pl.DataFrame
    hidden: pl.DataFrame

    @classmethod
    def split_clicks(cls, clicks: pl.DataFrame, catalog: Sequence[Item], seed: int) -> Self:
        """Randomly hide products in `clicks`, using `seed`; variants in `catalog` count once."""
        clicks = shuffle_ties(clicks.filter("consent"))
        product = ProductEncoder(catalog).encode_ids(clicks["item_id"].to_list())
        pairs = clicks.filter(pl.struct("session_id", product=product).is_last_distinct())
        random_rank = pl.struct("session_id", "item_id").hash(seed).rank("ordinal")
        n_hidden = (
            pl.when(pl.len() > 1)
            .then((pl.len() * _HIDDEN_FRACTION).round().clip(1, None))
            .otherwise(0)
        )
        is_hidden = pairs.select((random_rank <= n_hidden).over("session_id")).to_series()
        if not is_hidden.any():
            raise InputError("no customer has two products, so there is nothing to hide")
        return cls(pairs.filter(~is_hidden), pairs.filter(is_hidden))

    def subsample_known(self, density: float, seed: int) -> Self:
        """Keep a random fraction `density` of the known rows, drawn with `seed`."""
        is_kept = np.random.default_rng(seed).random(len(self.known)) < density
        return type(self)(self.known.filter(is_kept), self.hidden)

    def sample_customers(self, n_customers: int) -> Self:
        """Test only `n_customers` customers. All customers remain in the training rows."""
        is_sampled = pl.col("session_id").hash().rank("dense") <= n_customers
        return type(self)(self.known, self.hidden.filter(is_sampled))

    def evaluate_top_n(
        self, catalog: Sequence[Item], settings: ModelSettings, top: int, as_session: bool = False
    ) -> AlgorithmResult:
        """Train on the known rows with `catalog` and `settings`; score lists of `top` items.

        `yoda` reads a record as a profile unless `as_session`, and other algorithms as one session.
        """
        is_profile = settings.algorithm == "yoda" and not as_session
        training = spread_over_orders(self.known, settings.seed) if is_profile else self.known
        started = time.perf_counter()
        with suppress_progress():
            if is_profile:
                history = History.from_clicks(training, catalog)
            else:
                history = History.from_clicks(training, catalog, None, _MAX_CUSTOMER_EVENTS)
            model = fit_model(history, settings)
        training_s = time.perf_counter() - started

        items = model.items
        rows = pl.DataFrame({"item_id": items.item_ids.series, "row": items.get_rows()})
        customers = (
            self.hidden.select("session_id").unique(maintain_order=True).with_row_index("customer")
        )
        known, hidden = (
            table.join(customers, "session_id", maintain_order="left")
            .join(rows, "item_id", "left", maintain_order="left")
            .sort("customer", maintain_order=True)
            for table in (self.known, self.hidden)
        )
        if is_profile:
            user_ids = customers["session_id"].to_list()
            lists, list_us = _recommend_from_profiles(model, training, user_ids, rows, top)
        else:
            lists, list_us = _recommend_rows(open_scorer(model), known, len(customers), top)
        target_customers = hidden["customer"].to_numpy()
        targets = hidden["row"].fill_null(items.n_rows).to_numpy()
        hits = np.bincount(
            target_customers, (lists[target_customers] == targets[:, None]).any(axis=1)
        )
        recommended = lists[lists != _PADDING_ROW]
        popularity = np.append(items.popularity, 0)
        return AlgorithmResult(
            algorithm=settings.algorithm,
            metrics=compute_top_n_metrics(hits, np.bincount(target_customers), top),
            coverage=len(np.unique(recommended)) / items.n_rows,
            popularity_bias=compute_popularity_bias(popularity[recommended], popularity[targets]),
            training_s=training_s,
            list_us=list_us,
        )


def _recommend_from_profiles(
    model: Model, orders: pl.DataFrame, user_ids: list[str], rows: pl.DataFrame, top: int
) -> tuple[Int32Array, float]:
    """Return the `top` rows of `model` for each of `user_ids`, and the CPU µs per list.

    The profiles come from `orders`, and `rows` has the row of each item id.
    """
    recommender = ProfileRecommender(model, orders)
    recommender.recommend_new_items(user_ids[:1], top)  # Excludes compilation from timing.
    started = time.thread_time()
    entries = recommender.recommend_new_items(user_ids, top)
    list_us = 1e6 * (time.thread_time() - started) / len(user_ids)
    entries = entries.join(rows, "item_id")
    lists = np.full((len(user_ids), top), _PADDING_ROW, np.int32)
    lists[entries["person"], entries["rank"] - 1] = entries["row"]
    return lists, list_us


def _recommend_rows(
    scorer: Scorer, known: pl.DataFrame, n_customers: int, top: int
) -> tuple[Int32Array, float]:
    """Return each customer's `top` rows that are not in `known`, and the CPU µs per list.

    Short lists are backfilled with popular rows, as in the engine, and then with `_PADDING_ROW`.
    """
    known = known.drop_nulls("row")
    newest = known.filter(
        pl.col("customer").ne_missing(pl.col("customer").shift(-_MAX_CUSTOMER_EVENTS))
    )
    event_ptr = np.searchsorted(newest["customer"].to_numpy(), np.arange(n_customers + 1))
    ptr, cells = build_matrices(event_ptr, build_event_array(newest, newest["row"]), scorer.order)
    eligible = np.ones(scorer.model.items.n_rows, np.uint8)
    out = Candidates.allocate(n_customers, top)
    queries = QueryBatch(ptr, cells, eligible, allows_repeats=False)
    scorer.score_queries(queries._replace(ptr=ptr[:2]), out)  # Excludes compilation from timing.
    started = time.thread_time()
    scorer.score_queries(queries, out)
    list_us = 1e6 * (time.thread_time() - started) / n_customers

    starts = np.searchsorted(known["customer"], np.arange(n_customers + 1))
    rows = known["row"].to_numpy()
    for customer in np.flatnonzero((np.diff(starts) > _MAX_CUSTOMER_EVENTS) | (out.counts < top)):
        known_rows = rows[starts[customer] : starts[customer + 1]]
        if (
            len(known_rows) > _MAX_CUSTOMER_EVENTS
        ):  # The Feature Matrix omits the oldest known items.
            eligible[known_rows] = 0
            customer_out = Candidates._make(array[customer : customer + 1] for array in out)
            scorer.score_queries(queries._replace(ptr=ptr[customer : customer + 2]), customer_out)
            eligible[known_rows] = 1
        recommended = out.ids[customer, : out.counts[customer]]
        popular = np.arange(min(len(known_rows) + top, len(eligible)))
        backfilled = [
            *recommended,
            *np.setdiff1d(popular, np.append(known_rows, recommended)),
            *[_PADDING_ROW] * top,
        ]
        out.ids[customer] = backfilled[:top]
    return out.ids, list_us
