"""Replaying test clicks through the engine, and recording the rank of each next click."""

import gc
import itertools
import time
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import polars as pl

from yoda_stream.domain.click_frame import to_clicks
from yoda_stream.domain.types import Item
from yoda_stream.engine.engine import Engine
from yoda_stream.engine.profiles.people import recommend_for_people
from yoda_stream.engine.profiles.tracker import ProfileMode
from yoda_stream.engine.requests import RecommendRequest
from yoda_stream.engine.warm_up import warm_up_lists, warm_up_scorer
from yoda_stream.evaluation.cases import END_OF_TIME_MS, NO_TARGET, ProductEncoder, build_cases
from yoda_stream.evaluation.metrics import compute_next_click_metrics
from yoda_stream.evaluation.report import AlgorithmResult, SampleCase, SegmentResult
from yoda_stream.evaluation.returning import VisitorPasts, select_past_clicks
from yoda_stream.kernels.array_types import Int32Array, Int64Array
from yoda_stream.models.catalog import Catalog
from yoda_stream.models.model import Model
from yoda_stream.models.registry import open_scorer
from yoda_stream.settings import Settings
from yoda_stream.settings.rules import Rules

HOME_PLACEMENT = "home"
_CLICKS_PER_BATCH = 4096
_ITEMS_PER_BATCH = 16_384
_N_SAMPLES = 3
_MAX_SAMPLE_CLICKS = 5
_LENGTH = pl.col("length")
_SEGMENTS = {
    "repeat target": pl.col("repeat"),
    "new target": ~pl.col("repeat"),
    "target unseen in training": pl.col("popularity") == 0,
    "after 1 click": _LENGTH == 1,
    "after 2-4 clicks": _LENGTH.is_between(2, 4),
    "after 5-9 clicks": _LENGTH.is_between(5, 9),
    "after 10+ clicks": _LENGTH >= 10,
    "returning visitor": pl.col("returning"),
    "target new to the visitor": ~pl.col("repeat") & ~pl.col("in_past"),
}
_HOME_SEGMENT = "home page, returning visitor"
_OUTCOME_TARGETS = {"next cart": "cart_target", "next purchase": "purchase_target"}
_NOT_A_CASE = -1


def rank_cases(
    model: Model,
    clicks: pl.DataFrame,
    catalog: Sequence[Item],
    settings: Settings,
    past: pl.DataFrame | None = None,
) -> pl.DataFrame:
    """Serve `clicks` with `model`, `catalog` and `settings`; return a row for each test case.

    `rank` is the 1-based rank of the next click in the list, or 0 for a miss. `session` numbers the
    sessions, and `repeat` marks targets that the session already contains. The row order is the
    same for any model. With the other clicks `past`, lists read profiles.
    """
    products = ProductEncoder(catalog)
    has_profiles = past is not None
    cases = build_cases(
        clicks, products, settings.sessions.idle_ms, keeps_whole_sessions=has_profiles
    )
    evaluator = ReplayEvaluator(cases, products, past)
    evaluator.start_engine(model, _strip_unread_attributes(catalog, model, settings), settings)
    evaluator.replay_until()
    ranked_cases = evaluator.get_ranked_cases()
    del evaluator
    gc.collect()  # An engine has reference cycles, and the caller may start another.
    return ranked_cases


def _strip_unread_attributes(
    catalog: Sequence[Item], model: Model, settings: Settings
) -> Iterator[Item]:
    """Yield `catalog`; the items of `model` keep attributes only if `settings` read them."""
    placements = settings.placements.values()
    rule_sets = [settings.rules, *(placement.rules for placement in placements)]
    if any(rules != Rules() for rules in rule_sets) or any(
        placement.filter for placement in placements
    ):
        yield from catalog
        return
    catalog = Catalog.from_items(catalog)
    is_known = catalog.ids["item_id"].is_in(model.items.item_ids.series.implode())
    for item, has_row in zip(catalog, is_known, strict=True):
        yield Item(item.item_id, item.available, item.group_id) if has_row else item


class ReplayEvaluator:
    """Replays the rows `cases` of `build_cases` through one engine, and accumulates the metrics.

    Profiles hold the sessions of `past` and of `cases`, each from when a worker would have ended
    it. Without `past` there are none. `products` numbered the cases.
    """

    engine: Engine

    def __init__(
        self, cases: pl.DataFrame, products: ProductEncoder, past: pl.DataFrame | None = None
    ) -> None:
        self._past = None if past is None else select_past_clicks(past, cases)
        self._visitor_pasts = VisitorPasts(cases, products)
        self._placement: str | None = None
        self._other_ranks = {
            name: np.full(len(cases), _NOT_A_CASE, np.int32)
            for name in (_HOME_SEGMENT, *_OUTCOME_TARGETS)
        }
        self._cases = cases
        self._products = products
        self._times = cases["ts"].to_numpy()
        self._targets = cases["target"].to_numpy()
        self._ranks = np.zeros(len(cases), np.int32)
        self._target_popularity = np.zeros(len(cases), np.float32)
        self._covered_products: set[int] = set()
        self._n_served = 0
        self._n_recommended = 0
        self._recommended_popularity = 0.0
        self._cpu_s = 0.0
        self._sample_lists: dict[int, list[str]] = {row: [] for row in _choose_sample_rows(cases)}

    @property
    def next_ms(self) -> int | None:
        """The time of the next click to serve, if any is left."""
        return int(self._times[self._n_served]) if self._n_served < len(self._times) else None

    def start_engine(self, model: Model, catalog: Iterable[Item], settings: Settings) -> None:
        """Create and warm up the engine with `model`, `catalog` and `settings`."""
        self.engine = Engine(settings.model_copy(update={"experiments": {}}), model, durable=False)
        for items in itertools.batched(catalog, _ITEMS_PER_BATCH, strict=False):
            self.engine.update_catalog([(item.item_id, item) for item in items])
        warm_up_lists(self.engine.settings)
        warm_up_scorer(self.engine.scorer)
        if self._past is not None:
            self.engine.profiles.enable_mode(ProfileMode.REPLAY)
            self.engine.profiles.add_history(self._past, is_concurrent=True)
        self._load_popularity(model)

    def swap_model(self, model: Model) -> None:
        """Serve the remaining clicks with `model`, keeping the sessions."""
        self.engine.catalog.create_model_rebuild(open_scorer(model)).run_to_completion()
        self._load_popularity(model)

    def replay_until(self, before_ms: int = END_OF_TIME_MS) -> None:
        """Serve the remaining clicks whose time is before `before_ms`."""
        stop = int(np.searchsorted(self._times, before_ms))
        for start in range(self._n_served, stop, _CLICKS_PER_BATCH):
            self._n_served = min(start + _CLICKS_PER_BATCH, stop)
            rows = np.arange(start, self._n_served)
            lists = self._serve_clicks(rows)
            self.engine.profiles.expire_sessions(0, int(self._times[rows[-1]]))
            scored = rows[self._targets[rows] != NO_TARGET]
            self._record_lists(scored, [lists[row] for row in (scored - start).tolist()])
            if self.engine.profiles.mode != ProfileMode.OFF:
                self._visitor_pasts.record_rows(self.engine, rows)
                self._record_home_pages(rows)

    def get_ranked_cases(self) -> pl.DataFrame:
        """Return the cases with their ranks, as `rank_cases` describes them."""
        cases = self._cases.with_columns(
            rank=self._ranks,
            popularity=self._target_popularity,
            returning=self._visitor_pasts.is_returning,
            in_past=self._visitor_pasts.is_target_in_past,
        )
        columns = "session", "rank", "length", "repeat", "popularity", "target_id"
        return cases.filter(pl.col("target") != NO_TARGET).select(*columns, "returning", "in_past")

    def build_result(self, training_s: float) -> AlgorithmResult:
        """Return the metrics of the replay, with `training_s` as the training time."""
        ranked = self.get_ranked_cases()
        segments = {name: ranked.filter(condition) for name, condition in _SEGMENTS.items()}
        for name, ranks in self._other_ranks.items():
            segments[name] = self._cases.select("session", rank=ranks).filter(ranks != _NOT_A_CASE)
        unbiased_popularity = float(ranked["popularity"].to_numpy().mean()) * self._n_recommended
        return AlgorithmResult(
            algorithm=self.engine.model.info.algorithm,
            metrics=_compute_segment_result(ranked).metrics,
            coverage=len(self._covered_products) / self._products.n_products,
            popularity_bias=self._recommended_popularity / unbiased_popularity
            if unbiased_popularity
            else None,
            training_s=training_s,
            list_us=1e6 * self._cpu_s / self._n_served,
            breakdown={
                name: _compute_segment_result(cases)
                for name, cases in segments.items()
                if len(cases)
            },
            samples=[self._build_sample(row) for row in self._sample_lists],
        )

    def _serve_clicks(self, rows: Int64Array) -> list[list[str]]:
        clicks = to_clicks(self._cases[rows])
        started = time.thread_time()
        lists = self.engine.recommend_item_ids(
            clicks, np.zeros_like(rows), rows, self._times[rows], self._placement
        )
        self._cpu_s += time.thread_time() - started
        return [item_ids or [] for item_ids in lists]

    def _serve_home_pages(self, rows: Int64Array) -> list[list[str]]:
        """Return the home page that the person of each of `rows` had just before that click."""
        times_ms = self._times[rows]
        request = RecommendRequest(
            placement=HOME_PLACEMENT, top=self.engine.settings.top, now_ms=int(times_ms[0])
        )
        people = self._visitor_pasts.list_people(rows)
        lists: list[list[str]] = [[] for _ in people]
        for frame in recommend_for_people(self.engine, people, request, times_ms):
            for person, item_id in frame.select("person", "item_id").iter_rows():
                lists[person].append(item_id)
        return lists

    def _record_home_pages(self, rows: Int64Array) -> None:
        is_first_click = self._cases[rows].select((_LENGTH == 1) & pl.col("scored")).to_series()
        rows = rows[is_first_click.to_numpy() & self._visitor_pasts.is_returning[rows]]
        if len(rows):
            lists = self._serve_home_pages(rows)
            recommended = self._products.encode_ids(itertools.chain.from_iterable(lists))
            targets = self._cases["product"].to_numpy()[rows]
            self._other_ranks[_HOME_SEGMENT][rows] = _find_ranks(lists, recommended, targets)

    def _load_popularity(self, model: Model) -> None:
        products = self._products.encode_ids(model.items.item_ids)
        self._popularity = np.zeros(self._products.n_products, np.float32)
        self._popularity[products] = model.items.popularity[model.items.get_rows()]

    def _record_lists(self, rows: Int64Array, lists: list[list[str]]) -> None:
        recommended = self._products.encode_ids(itertools.chain.from_iterable(lists))
        # Trends can list products that were not numbered when the model was swapped in.
        n_new_products = self._products.n_products - len(self._popularity)
        self._popularity = np.pad(self._popularity, (0, n_new_products))
        self._ranks[rows] = _find_ranks(lists, recommended, self._targets[rows])
        for name, column in _OUTCOME_TARGETS.items():
            targets = self._cases[column].to_numpy()[rows]
            ranks = _find_ranks(lists, recommended, targets)
            self._other_ranks[name][rows] = np.where(targets == NO_TARGET, _NOT_A_CASE, ranks)
        self._target_popularity[rows] = self._popularity[self._targets[rows]]
        self._covered_products.update(recommended.tolist())
        self._n_recommended += len(recommended)
        self._recommended_popularity += float(self._popularity[recommended].sum(dtype=np.float64))
        for index in np.flatnonzero(np.isin(rows, list(self._sample_lists))):
            self._sample_lists[int(rows[index])] = lists[index]

    def _build_sample(self, row: int) -> SampleCase:
        case = self._cases.row(row, named=True)
        clicked = self._cases[: row + 1].filter(session=case["session"])["item_id"].to_list()
        return SampleCase(
            clicked=self._get_titles(clicked[-_MAX_SAMPLE_CLICKS:]),
            next_click=self._get_titles([case["target_id"]])[0],
            rank=int(self._ranks[row]),
            listed=self._get_titles(self._sample_lists[row]),
        )

    def _get_titles(self, item_ids: list[str]) -> list[str]:
        rows = zip(item_ids, self.engine.get_catalog_rows(item_ids), strict=True)
        return [str(item.attributes.get("title", id_)) if item else id_ for id_, item in rows]


def _find_ranks(lists: list[list[str]], recommended: Int32Array, targets: Int32Array) -> Int32Array:
    """Return the 1-based rank, or 0, of each of `targets` in `lists`, of products `recommended`."""
    sizes = np.fromiter(map(len, lists), np.int64, len(lists))
    list_indexes = np.repeat(np.arange(len(lists)), sizes)
    hits = np.flatnonzero(recommended == targets[list_indexes])
    ranks = np.zeros(len(lists), np.int32)
    ranks[list_indexes[hits]] = hits - (np.cumsum(sizes) - sizes)[list_indexes[hits]] + 1
    return ranks


def _choose_sample_rows(cases: pl.DataFrame) -> list[int]:
    """Return evenly spaced cases with a new target, which are the same for every algorithm."""
    rows = np.flatnonzero((cases["target"] != NO_TARGET) & ~cases["repeat"])
    return [int(chunk[len(chunk) // 2]) for chunk in np.array_split(rows, _N_SAMPLES) if len(chunk)]


def _compute_segment_result(cases: pl.DataFrame) -> SegmentResult:
    return SegmentResult(
        len(cases),
        compute_next_click_metrics(cases["rank"].to_numpy(), cases["session"].to_numpy()),
    )
