"""`buy_again`: past purchases, ranked by how likely and how due a repurchase is."""

from typing import override

import numpy as np

from yoda_stream.common.clock import DAY_MS, HOUR_MS
from yoda_stream.domain.feature_matrix import PURCHASE
from yoda_stream.domain.profile import MAX_PROFILE_CELLS
from yoda_stream.kernels.accumulators import pack_key, sort_top_keys, unpack_id, unpack_score
from yoda_stream.kernels.array_types import Array, Float32Array, Int64Array, RecordArray, UInt8Array
from yoda_stream.kernels.jit import inline, lean_kernel
from yoda_stream.models.history import History
from yoda_stream.models.scorer import NO_CLUSTER, PAST_VISIT, Candidates, QueryBatch, Scorer
from yoda_stream.models.session_blocks import select_events
from yoda_stream.models.strategies.base import StrategyScorer
from yoda_stream.settings.model import ModelSettings

_SECOND_MS = 1000
_MIN_GAP_S = 6 * HOUR_MS // _SECOND_MS  # Closer orders are one purchase, such as a retried payment.
_MAX_INTERVAL_S = 2**31
_UNKNOWN_INTERVAL = 0
_DEFAULT_INTERVAL_S = 30 * DAY_MS // _SECOND_MS
_DEFAULT_RATE = 0.2
_SHOP_PRIOR_PURCHASES = 5  # The weight of the shop's repurchase rate, against an item's own.
_ITEM_PRIOR_PURCHASES = 3  # The weight of an item's rate, against the person's own.
_MIN_RATE = 0.02  # A purchase that is repeated more rarely is never due.
# In repurchase intervals since the latest purchase:
_EARLIEST_DUE = 0.15
_HALF_DUE = 0.3
_HALF_ABANDONED = 6.0


class BuyAgainScorer(StrategyScorer):
    """Lists the purchases in a query's profile, except those known not to be due."""

    def __init__(self, algorithm: Scorer) -> None:
        super().__init__(algorithm)
        self._keys = np.zeros(MAX_PROFILE_CELLS, np.int64)
        self._rates = np.empty(0, np.float32)
        self._intervals_s = np.empty(0, np.float32)
        if self._has_arrays("repurchase"):
            model = self.model
            shape = (model.items.n_clicked,)
            self._rates = model.require_array("repurchase.rates", np.float32, shape, (0, 1))
            self._intervals_s = model.require_array(
                "repurchase.intervals_s", np.float32, shape, (0, _MAX_INTERVAL_S)
            )

    @classmethod
    @override
    def fit(cls, history: History, settings: ModelSettings) -> dict[str, Array]:
        sessions, purchases = select_events(history.event_ptr, history.events, PURCHASE)
        if not len(purchases):
            return {}
        persons = history.links.persons[sessions]
        order = np.lexsort((purchases["ts"], persons, purchases["item"]))
        items = purchases["item"][order]
        gaps_s = np.diff(purchases["ts"][order]) / _SECOND_MS
        is_same = (np.diff(items) == 0) & (np.diff(persons[order]) == 0)
        is_repeat = is_same & (gaps_s >= _MIN_GAP_S)
        if not is_repeat.any():
            return {}
        item_count = history.items.n_clicked
        repeated_items = items[1:][is_repeat]
        repeat_counts = np.bincount(repeated_items, minlength=item_count)
        buyer_counts = np.bincount(items[np.append(True, ~is_same)], minlength=item_count)
        purchase_counts = buyer_counts + repeat_counts
        shop_rate = repeat_counts.sum() / purchase_counts.sum()
        rates = (repeat_counts + _SHOP_PRIOR_PURCHASES * shop_rate) / (
            purchase_counts + _SHOP_PRIOR_PURCHASES
        )
        log_gaps = np.log(np.minimum(gaps_s[is_repeat], _MAX_INTERVAL_S // 2))
        log_sums = np.bincount(repeated_items, log_gaps, item_count)
        intervals_s = np.exp(log_sums / np.maximum(repeat_counts, 1))
        intervals_s[repeat_counts == 0] = _UNKNOWN_INTERVAL
        return {
            "repurchase.rates": rates.astype(np.float32),
            "repurchase.intervals_s": intervals_s.astype(np.float32),
        }

    @override
    def _fill_candidates(self, queries: QueryBatch, out: Candidates) -> None:
        out.counts[: queries.n_queries] = 0
        out.clusters[: queries.n_queries] = NO_CLUSTER
        _write_due_items(
            queries.profile_ptr,
            queries.profile_cells,
            self._rates,
            self._intervals_s,
            queries.eligible,
            self._keys,
            out,
        )


@lean_kernel
def _write_due_items(
    profile_ptr: Int64Array,
    profile_cells: RecordArray,
    rates: Float32Array,
    intervals_s: Float32Array,
    eligible: UInt8Array,
    keys: Int64Array,
    out: Candidates,
) -> None:
    """Write to `out` the due purchases of each profile.

    `rates` and `intervals_s` are float32[row], for any number of leading rows. `keys` is scratch.
    """
    for query in range(len(profile_ptr) - 1):
        cells = profile_cells[profile_ptr[query] : profile_ptr[query + 1]]
        key_count = 0
        for index in range(min(len(cells), len(keys))):
            item = cells[index].item
            if eligible[item] and _is_latest_purchase(cells, index):
                rate = rates[item] if item < len(rates) else _DEFAULT_RATE
                interval_s = intervals_s[item] if item < len(rates) else _UNKNOWN_INTERVAL
                score = _score_repurchase(cells[index:], rate, interval_s)
                if score > 0:
                    keys[key_count] = pack_key(score, item)
                    key_count += 1
        out.counts[query] = sort_top_keys(keys, key_count, out.ids.shape[1])
        for rank in range(out.counts[query]):
            out.ids[query, rank] = unpack_id(keys[rank])
            out.scores[query, rank] = unpack_score(keys[rank])
            out.sources[query, rank] = PAST_VISIT


@inline
def _is_purchase_of(cells: RecordArray, index: int, item: int) -> bool:
    return bool(cells[index].item == item and cells[index].kinds & 1 << PURCHASE)


@inline
def _is_latest_purchase(cells: RecordArray, index: int) -> bool:
    item = cells[index].item
    if not _is_purchase_of(cells, index, item):
        return False
    for newer_index in range(index):  # noqa: SIM110 (numba has no generator expressions.)
        if _is_purchase_of(cells, newer_index, item):
            return False
    return True


@inline
def _score_repurchase(cells: RecordArray, rate: float, interval_s: float) -> float:
    """Score the latest purchase `cells[0]` of an item with that `rate` and `interval_s`.

    The other `cells` are older. The score is from 0, for an item that is not due, to 1.
    """
    age_s = cells[0].age_s
    oldest_age_s = age_s
    repeat_count = 0
    for index in range(1, len(cells)):
        is_earlier = cells[index].age_s - oldest_age_s >= _MIN_GAP_S
        if is_earlier and _is_purchase_of(cells, index, cells[0].item):
            oldest_age_s = cells[index].age_s
            repeat_count += 1
    rate = (repeat_count + _ITEM_PRIOR_PURCHASES * rate) / (repeat_count + _ITEM_PRIOR_PURCHASES)
    if repeat_count:
        own_interval_s = (oldest_age_s - age_s) / repeat_count
        item_ratio = interval_s / own_interval_s if interval_s != _UNKNOWN_INTERVAL else 1.0
        interval_s = own_interval_s * item_ratio ** (1 / (repeat_count + 1))
    if interval_s == _UNKNOWN_INTERVAL:
        elapsed = max(age_s / _DEFAULT_INTERVAL_S, _EARLIEST_DUE)
    else:
        elapsed = age_s / interval_s
    if rate < _MIN_RATE or elapsed < _EARLIEST_DUE:
        return 0.0
    due = elapsed**2 / (elapsed**2 + _HALF_DUE**2)
    return float(rate * due / (1 + (elapsed / _HALF_ABANDONED) ** 2))
