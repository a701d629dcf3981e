"""A generated shop, for the demo, the tests and the benchmarks.

A shopper prefers one collection, one brand and one price level, and views matching products for
longer. The last such product determines the next view; a cart event leads to that product's
accessory, and a purchase to its follow-up. So view times, carts and purchases are all predictive.
"""

import itertools
from collections.abc import Iterator

import numpy as np
import polars as pl

from yoda_stream.common.clock import DAY_MS
from yoda_stream.demo.products import N_ALTERNATIVES, N_BRANDS, ProductGenerator
from yoda_stream.domain.click_frame import complete_columns
from yoda_stream.domain.feature_matrix import CART, PURCHASE, VIEW
from yoda_stream.domain.types import EVENT_TYPES, Click, Item
from yoda_stream.kernels.array_types import Array

DEFAULT_END_MS = 1_741_078_800_000
_SESSIONS_PER_BLOCK = 200_000
_MAX_STEPS = 40
_TYPICAL_VISIT_MS = 90_000
_SHOPPERS_PER_ITEM = 50
_MAX_SHOPPERS = 1_000_000
_SHOPPERS_PER_ACCOUNT = 3

_BRAND_WEIGHT = 1.2
_PRICE_WEIGHT = 0.7
_AFFINITY_NOISE = 0.7
_LIKE_THRESHOLD = -0.5
_CART_PROBABILITY = 0.18
_CHECKOUT_PROBABILITY = 0.2
_CONTINUE_PROBABILITY = 0.81
_NEAREST_PROBABILITY = 0.35
_MOVE_PROBABILITIES = (0.42, 0.26, 0.08, 0.08, 0.16)
"""Of an alternative, the same collection, the favorite, the current interest, and any product."""

_LIKED_VIEW_MS = 25_000
_OTHER_VIEW_MS = 4_000
_CART_MS = 3_000
_CHECKOUT_MS = 20_000
_VIEW_TIME_SIGMA = 0.5


class Shop:
    """Generates `n_items` items, `p0`, `p1`, ..., and their traffic, all determined by `seed`."""

    def __init__(self, n_items: int = 2000, seed: int = 0) -> None:
        self.seed = seed
        self.products = products = ProductGenerator(n_items, seed)
        self._item_ids = "p" + pl.int_range(n_items, eager=True).cast(pl.String)
        rng = np.random.default_rng([seed, 1])
        n_shoppers = min(_SHOPPERS_PER_ITEM * n_items, _MAX_SHOPPERS)
        self._collections = products.collection[
            products.sample_products(rng, np.full(n_shoppers, -1))
        ]
        self._brands = rng.integers(N_BRANDS, size=n_shoppers)
        self._price_levels = rng.normal(size=n_shoppers)

    def build_catalog(self) -> list[Item]:
        """Return a catalogue row for each item."""
        return self.products.build_catalog()

    def generate_history(
        self,
        n_sessions: int,
        end_ms: int = DEFAULT_END_MS,
        span_ms: int = 7 * DAY_MS,
        seed: int = 0,
    ) -> pl.DataFrame:
        """Return the clicks of `n_sessions` sessions, over the `span_ms` up to `end_ms`.

        A session has about 6 clicks. Another `seed` gives other sessions, under other ids.
        """
        rng = np.random.default_rng([self.seed, 2, seed])
        blocks = []
        for first in range(0, max(n_sessions, 1), _SESSIONS_PER_BLOCK):
            sessions = np.arange(first, min(first + _SESSIONS_PER_BLOCK, n_sessions))
            ends = end_ms - span_ms + span_ms * (sessions + 1.0) / max(n_sessions, 1)
            visits = self._simulate_visits(rng, sessions, ends.astype(np.int64))
            duration = pl.col("elapsed").max().over("session")
            blocks.append(visits.with_columns(ts=pl.col("ts") - duration).drop("elapsed"))
        return self._to_click_frame(pl.concat(blocks).sort("ts", maintain_order=True), f"s{seed}-")

    def create_live_shoppers(self, n_shoppers: int = 50, seed: int = 0) -> LiveShoppers:
        """Return endless sessions drawn from `seed`, about `n_shoppers` of them at a time."""
        prefix = f"live{seed}-"
        return LiveShoppers(self._generate_live_clicks(n_shoppers, seed, prefix), prefix)

    def _generate_live_clicks(self, n_shoppers: int, seed: int, prefix: str) -> Iterator[Click]:
        rng = np.random.default_rng([self.seed, 3, seed])
        block_size = max(n_shoppers, 1000)
        pending_frames = []
        for first in itertools.count(0, block_size):
            sessions = np.arange(first, first + block_size)
            starts = sessions * _TYPICAL_VISIT_MS // n_shoppers
            pending_frames.append(self._simulate_visits(rng, sessions, starts))
            events = pl.concat(pending_frames).sort("ts", maintain_order=True)
            is_due = pl.col("ts") <= starts[-1]
            pending_frames = [events.filter(~is_due)]
            yield from itertools.starmap(
                Click, self._to_click_frame(events.filter(is_due), prefix).iter_rows()
            )

    def _simulate_visits(
        self, rng: np.random.Generator, sessions: Array, starts: Array
    ) -> pl.DataFrame:
        shoppers = rng.integers(len(self._collections), size=len(sessions))
        preferences = (
            self._collections[shoppers],
            self._brands[shoppers],
            self._price_levels[shoppers],
        )
        steps = zip(
            *_VisitSimulator(self.products, rng, *preferences).simulate_steps(), strict=True
        )
        visit, item, kind, elapsed, view_ms = map(np.concatenate, steps)
        return pl.DataFrame(
            {
                "session": sessions[visit].astype(np.int32),
                "shopper": shoppers[visit].astype(np.int32),
                "item": item.astype(np.int32),
                "kind": kind.astype(np.uint8),
                "ts": starts[visit] + elapsed,
                "elapsed": elapsed,
                "view_ms": view_ms.astype(np.int32),
            }
        )

    def _to_click_frame(self, events: pl.DataFrame, prefix: str) -> pl.DataFrame:
        shopper = pl.col("shopper")
        types = pl.Series(EVENT_TYPES, dtype=pl.Enum(EVENT_TYPES))
        clicks = events.select(
            session_id=prefix + pl.col("session").cast(pl.String),
            item_id=self._item_ids.gather(events["item"]),
            ts="ts",
            type=types.gather(events["kind"]),
            user_id=pl.when(shopper % _SHOPPERS_PER_ACCOUNT == 0).then(
                "u" + shopper.cast(pl.String)
            ),
            view_ms=pl.when(pl.col("kind") == VIEW).then(pl.col("view_ms").cast(pl.Int64)),
        )
        return complete_columns(clicks)


class LiveShoppers:
    """The interleaved `clicks` of sessions whose ids start with `prefix`, at the caller's pace."""

    def __init__(self, clicks: Iterator[Click], prefix: str) -> None:
        self._prefix = prefix
        self._clicks = clicks
        self._event_counter = itertools.count()

    def is_own_session(self, session_id: str) -> bool:
        """Return whether `session_id` belongs to one of these shoppers."""
        return session_id.startswith(self._prefix)

    def generate_clicks(self, count: int, now_ms: int) -> list[Click]:
        """Return the next `count` clicks, with the time `now_ms` and an event id each."""
        clicks = list(itertools.islice(self._clicks, count))
        for click in clicks:
            click.ts = now_ms
            click.event_id = f"{click.session_id}-{next(self._event_counter)}"
        return clicks


_Step = tuple[Array, Array, Array, Array, Array]


class _VisitSimulator:
    """Advances many visits a step at a time. `visits` indexes those in a step."""

    def __init__(
        self,
        products: ProductGenerator,
        rng: np.random.Generator,
        collections: Array,
        brands: Array,
        price_levels: Array,
    ) -> None:
        self.products = products
        self.rng = rng
        self.brands = brands
        self.price_levels = price_levels
        self.interest = products.sample_products(rng, collections)
        self.favorite = self.interest.copy()
        self.cart = np.full((len(collections), 2), -1)
        self.elapsed = np.zeros(len(collections), np.int64)

    def simulate_steps(self) -> Iterator[_Step]:
        """Yield columns of events: visit, item, kind, time since the visit began, view time."""
        visits = np.arange(len(self.interest))
        product = self.interest.copy()
        for _ in range(_MAX_STEPS):
            is_liked = (
                self._compute_affinity(visits, product)
                + self.rng.normal(0, _AFFINITY_NOISE, len(visits))
                > _LIKE_THRESHOLD
            )
            yield self._record_event(
                visits, product, VIEW, np.where(is_liked, _LIKED_VIEW_MS, _OTHER_VIEW_MS)
            )
            self.interest[visits[is_liked]] = self.favorite[visits[is_liked]] = product[is_liked]

            is_added = (
                is_liked
                & self._sample_bernoulli(visits, _CART_PROBABILITY)
                & (self.cart[visits, 1] < 0)
            )
            is_added &= self.cart[visits, 0] != product
            yield self._add_to_cart(visits[is_added], product[is_added])
            yield from self._check_out(
                visits[
                    (self.cart[visits, 0] >= 0)
                    & self._sample_bernoulli(visits, _CHECKOUT_PROBABILITY)
                ]
            )

            visits = visits[self._sample_bernoulli(visits, _CONTINUE_PROBABILITY)]
            if not len(visits):
                return
            product = self._choose_next_product(visits)

    def _choose_next_product(self, visits: Array) -> Array:
        products = self.products
        interest = self.interest[visits]
        first_sample, second_sample = (
            products.sample_products(self.rng, products.collection[interest]) for _ in range(2)
        )
        nearest = self.rng.geometric(_NEAREST_PROBABILITY, len(visits)) % N_ALTERNATIVES
        moves = (
            products.alternatives[interest, nearest],
            np.where(
                self._compute_affinity(visits, first_sample)
                > self._compute_affinity(visits, second_sample),
                first_sample,
                second_sample,
            ),
            np.where(self.favorite[visits] < 0, first_sample, self.favorite[visits]),
            interest,
            products.sample_products(self.rng, np.full(len(visits), -1)),
        )
        move = self.rng.choice(len(moves), len(visits), p=_MOVE_PROBABILITIES)
        chosen: Array = np.choose(move, moves)
        return chosen

    def _add_to_cart(self, visits: Array, product: Array) -> _Step:
        self.cart[visits, (self.cart[visits, 0] >= 0).astype(np.intp)] = product
        self.interest[visits] = self.products.accessory[product]
        return self._record_event(visits, product, CART, _CART_MS)

    def _check_out(self, visits: Array) -> Iterator[_Step]:
        started_ms = self.elapsed[visits]
        for line in self.cart[visits].T:
            self.elapsed[visits] = started_ms  # The lines of one basket share a time.
            yield self._record_event(visits[line >= 0], line[line >= 0], PURCHASE, 0)
        self.elapsed[visits] = started_ms + _CHECKOUT_MS
        self.interest[visits] = self.products.follow_up[self.cart[visits, 0]]
        self.cart[visits] = self.favorite[visits] = -1

    def _record_event(
        self, visits: Array, product: Array, kind: int, typical_ms: Array | int
    ) -> _Step:
        prefers_second_variant = self.brands[visits] % 2 == 1
        item = np.where(prefers_second_variant, self.products.second_variant[product], product)
        view_ms = (typical_ms * self.rng.lognormal(0, _VIEW_TIME_SIGMA, len(visits))).astype(
            np.int64
        )
        started_ms = self.elapsed[visits]
        self.elapsed[visits] += view_ms
        return visits, item, np.full(len(visits), kind), started_ms, view_ms

    def _compute_affinity(self, visits: Array, product: Array) -> Array:
        price_gap = np.abs(self.products.price_level[product] - self.price_levels[visits])
        affinity: Array = (
            _BRAND_WEIGHT * (self.products.brand[product] == self.brands[visits])
            - _PRICE_WEIGHT * price_gap
        )
        return affinity

    def _sample_bernoulli(self, visits: Array, probability: float) -> Array:
        return self.rng.random(len(visits)) < probability
