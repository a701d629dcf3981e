"""What visits to an item lead to: carts, purchases, return visits and repeat purchases."""

from typing import NamedTuple

import numpy as np
import polars as pl
from scipy import sparse

from yoda_stream.domain.feature_matrix import CART, PURCHASE
from yoda_stream.kernels.array_types import (
    Array,
    Float32Array,
    Float64Array,
    Int32Array,
    Int64Array,
    RecordArray,
    UInt8Array,
    UInt64Array,
)
from yoda_stream.models.history import History
from yoda_stream.models.item_stats import (
    LOG_COUNT_SCALE,
    ItemCounts,
    count_sessions,
    quantize_columns,
)
from yoda_stream.models.session_blocks import select_events
from yoda_stream.models.yoda.item_attributes import NO_CATEGORY, NO_PRICE

# Pseudo-counts that smooth an item's or a category's rates toward the global ones.
_CONVERSION_PRIOR = 20
_RETURN_PRIOR = 10
_EXIT_PRIOR = 6
_NEWEST_DECAY_RATE = 400
_MIN_REPURCHASE_GAP_MS = 86_400_000  # A sooner order is usually a retry or a correction.
_MIN_REPURCHASE_RATE = 0.15


class OutcomeCounts(NamedTuple):
    """For each clicked item: counts over the sessions of some persons, and the oldest one's age."""

    carts: Array
    orders: Array
    persons: Array
    buyers: Array
    exits: Array
    newest_sessions: Array
    first_ages: Float64Array

    def add_counts(self, other: OutcomeCounts) -> None:
        """Add the counts `other`, which are of other persons."""
        for own, added in zip(self, other, strict=True):
            combine = np.maximum if own is self.first_ages else np.add
            combine(own, added, out=own)


def count_outcomes(
    event_ptr: Int64Array,
    events: RecordArray,
    persons: Int32Array,
    ages: Float64Array,
    record_matrix: sparse.csr_array,
) -> OutcomeCounts:
    """Count the sessions `events[event_ptr[s]:event_ptr[s + 1]]`, of `persons[s]` at `ages[s]`.

    `record_matrix` [person, item] marks the items of each person.
    """
    item_count = record_matrix.shape[1]

    def count_distinct(owners: Array, owned: RecordArray) -> Array:
        keys = np.sort(owners.astype(np.int64) * item_count + owned["item"])
        return np.bincount(keys[np.diff(keys, prepend=-1) != 0] % item_count, minlength=item_count)

    order_sessions, purchases = select_events(event_ptr, events, PURCHASE)
    first_ages = np.zeros(item_count)
    np.maximum.at(first_ages, events["item"], np.repeat(ages, np.diff(event_ptr)))
    newest_weights = np.exp(-_NEWEST_DECAY_RATE * ages)
    return OutcomeCounts(
        carts=count_distinct(*select_events(event_ptr, events, CART)),
        orders=count_distinct(order_sessions, purchases),
        persons=np.bincount(record_matrix.indices, minlength=item_count),
        buyers=count_distinct(persons[order_sessions], purchases),
        exits=np.bincount(events["item"][event_ptr[1:] - 1], minlength=item_count),
        newest_sessions=count_sessions(event_ptr, events, item_count, newest_weights),
        first_ages=first_ages,
    )


def compute_outcome_stats(
    counts: OutcomeCounts, item_counts: ItemCounts, prices: Float32Array
) -> UInt8Array:
    """Return the candidate features from CART_RATE to EXIT_RATE of each clicked item.

    `counts` and `item_counts` cover a whole history, and `prices` has an entry for each row.
    """
    visits = item_counts.sessions
    sorted_prices = np.sort(prices[prices != NO_PRICE])
    columns = (
        np.sqrt(_smooth_rate(counts.carts, visits, _CONVERSION_PRIOR)),
        np.sqrt(_smooth_rate(counts.orders, visits, _CONVERSION_PRIOR)),
        np.sqrt(_smooth_rate(visits - counts.persons, visits, _RETURN_PRIOR)),
        np.sqrt(_smooth_rate(counts.orders - counts.buyers, counts.orders, _RETURN_PRIOR)),
        np.searchsorted(sorted_prices, prices[: len(visits)]) / max(len(sorted_prices), 1),
        np.sqrt(counts.first_ages),
        np.log1p(counts.newest_sessions) / LOG_COUNT_SCALE,
        np.sqrt(_smooth_rate(counts.exits, item_counts.clicks, _EXIT_PRIOR)),
    )
    return quantize_columns(columns)


def find_repurchased_categories(history: History, categories: UInt64Array) -> UInt64Array:
    """Return the codes in `categories`, one for each row, that buyers in `history` buy again."""
    sessions, events = select_events(history.event_ptr, history.events, PURCHASE)
    codes, row_categories = np.unique(categories, return_inverse=True)
    purchases = pl.DataFrame(
        {
            "session": sessions,
            "person": history.links.persons[sessions],
            "category": row_categories[events["item"]],
            "ts": events["ts"],
        }
    )
    gap_ms = pl.col("ts").max().over("person", "category") - pl.col("ts")
    orders = purchases.with_columns(is_repeated=gap_ms >= _MIN_REPURCHASE_GAP_MS).unique(
        ["session", "category"], keep="first"
    )
    order_categories = orders["category"].to_numpy()
    rates = _smooth_rate(
        np.bincount(order_categories, orders["is_repeated"].to_numpy(), len(codes)),
        np.bincount(order_categories, minlength=len(codes)),
        _RETURN_PRIOR,
    )
    repurchased: UInt64Array = codes[(rates >= _MIN_REPURCHASE_RATE) & (codes != NO_CATEGORY)]
    return repurchased


def _smooth_rate(successes: Array, trials: Array, prior_count: int) -> Float64Array:
    global_rate = successes.sum() / max(trials.sum(), 1)
    rates: Float64Array = (successes + prior_count * global_rate) / (trials + prior_count)
    return rates
