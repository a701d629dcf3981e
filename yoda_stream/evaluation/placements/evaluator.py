"""Serves a placement's test cases as read requests, and scores the lists."""

import itertools
import time
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import polars as pl

from yoda_stream.common.progress import log_step
from yoda_stream.domain.click_frame import to_clicks
from yoda_stream.domain.types import Item
from yoda_stream.engine.engine import Engine
from yoda_stream.engine.profiles.tracker import ProfileMode
from yoda_stream.engine.requests import RecommendRequest
from yoda_stream.engine.warm_up import warm_up_engine
from yoda_stream.errors import InputError, SettingsError
from yoda_stream.evaluation.cases import ProductEncoder
from yoda_stream.evaluation.metrics import compute_next_click_metrics, compute_popularity_bias
from yoda_stream.evaluation.placements.tasks import annotate_clicks, choose_task, complete_cases
from yoda_stream.evaluation.report import AlgorithmResult, Evaluation
from yoda_stream.evaluation.splits import Split
from yoda_stream.models.history import History
from yoda_stream.models.model import Model
from yoda_stream.models.offline import build_history, train_model
from yoda_stream.settings import Settings

_MAX_CASES = 10_000
_MICROSECONDS_PER_SECOND = 1e6


def evaluate_placement(
    name: str, split: Split, catalog: Sequence[Item], configurations: Sequence[Settings]
) -> Evaluation:
    """Test the placement `name` on `split` and `catalog`, under each of `configurations`.

    The configurations differ only in their algorithm. The task's baseline is the last result.
    """
    settings = configurations[0]
    if name not in settings.placements:
        choices = ", ".join(settings.placements)
        raise SettingsError(f"unknown placement {name!r}; choose from {choices}")
    evaluator = _PlacementEvaluator(name, split, catalog, settings)
    history = build_history(split.training, catalog, settings)
    results = [evaluator.evaluate_algorithm(history, other) for other in configurations]
    cases = evaluator.cases
    return Evaluation(
        mode="split",
        group_by="session",
        split=split.description,
        top=evaluator.top,
        exclude=settings.placements[name].exclude or settings.exclude,
        n_training_events=len(split.training),
        n_sessions=cases["session"].n_unique(),
        n_cases=len(cases),
        results=[*results, evaluator.evaluate_baseline()],
        placement=name,
        task=evaluator.task.description,
        same_category=evaluator.compute_same_category([[target] for target in cases["target"]]),
    )


class _PlacementEvaluator:
    def __init__(
        self, name: str, split: Split, catalog: Sequence[Item], settings: Settings
    ) -> None:
        placement = settings.placements[name]
        self.task = choose_task(placement)
        self.top = placement.top or settings.top
        self._name = name
        self._split = split
        self._catalog = catalog
        self._products = products = ProductEncoder(catalog)
        categories = {
            item.item_id: str(item.attributes["category"])
            for item in catalog
            if "category" in item.attributes
        }
        self._categories = {products[item_id]: value for item_id, value in categories.items()}
        idle_ms = settings.sessions.idle_ms
        self._training = annotate_clicks(split.training, products, categories, idle_ms)
        self._test = annotate_clicks(split.test, products, categories, idle_ms)
        cases = self.task.build_cases(self._training, self._test)
        cases = cases.filter(pl.col("ts").is_between(*split.scored_ms, "left"))
        if cases.is_empty():
            raise InputError(
                f"split {split.description}, there is no case for the placement {name!r},"
                f" which predicts {self.task.description}; try an earlier --since"
            )
        cases = complete_cases(cases.gather_every(-(len(cases) // -_MAX_CASES)))
        to_category = pl.element().replace_strict(
            self._categories, default=None, return_dtype=pl.String
        )
        self.cases = cases.with_columns(categories=pl.col("context").list.eval(to_category))

    def evaluate_algorithm(self, history: History, settings: Settings) -> AlgorithmResult:
        """Train the algorithm of `settings` on `history`, and score its lists."""
        algorithm = settings.model.algorithm
        started = time.perf_counter()
        with log_step(f"{algorithm}: training on {len(history.events):,} events"):
            model = train_model(history, settings)
        training_s = time.perf_counter() - started
        with log_step(f"{algorithm}: serving {len(self.cases):,} requests"):
            engine = self._start_engine(model, settings)
            started = time.thread_time()
            lists = [
                self._request_list(engine, index, case)
                for index, case in enumerate(self.cases.iter_rows(named=True))
            ]
        return self._build_result(algorithm, lists, training_s, time.thread_time() - started)

    def evaluate_baseline(self) -> AlgorithmResult:
        """Score the task's baseline, which obeys stock but no rules."""
        products = self._products
        unavailable = {products[item.item_id] for item in self._catalog if not item.available}
        unavailable -= {products[item.item_id] for item in self._catalog if item.available}
        started = time.thread_time()
        lists = []
        rankings = self.task.baseline(self._training, self.cases)
        for ranking, context in zip(rankings, self.cases["context"].to_list(), strict=True):
            available = itertools.filterfalse(unavailable.__contains__, ranking)
            lists.append(_take_distinct(available, context, self.top))
        return self._build_result(self.task.baseline_name, lists, 0, time.thread_time() - started)

    def compute_same_category(self, lists: Sequence[Sequence[int]]) -> float | None:
        """Return the fraction of the products in `lists` that share a category with their case."""
        matches = [
            self._categories.get(product, "") in categories
            for products, categories in zip(lists, self.cases["categories"].to_list(), strict=True)
            if any(categories)
            for product in products
        ]
        return float(np.mean(matches)) if matches else None

    def _start_engine(self, model: Model, settings: Settings) -> Engine:
        """Return an engine in which each case's earlier clicks are a session named by its index."""
        engine = Engine(settings.model_copy(update={"experiments": {}}), model, durable=False)
        engine.update_catalog([(item.item_id, item) for item in self._catalog])
        warm_up_engine(engine)
        if self.task.reads_profiles:
            engine.profiles.enable_mode(ProfileMode.LOCAL)
            engine.profiles.add_history(self._split.training)
        test = self._test.with_columns(position=pl.col("product").cum_count().over("session"))
        prefixes = (
            self.cases.select("session", "click_count")
            .with_row_index("case")
            .filter(pl.col("click_count") > 0)
            .join(test, "session", maintain_order="left_right")
            .filter(pl.col("position") <= pl.col("click_count"))
            .with_columns(session_id="case " + pl.col("case").cast(pl.String))
        )
        rows = np.arange(len(prefixes))
        zeros = np.zeros_like(rows)
        engine.recommend_item_ids(to_clicks(prefixes), zeros, rows, zeros)
        return engine

    def _request_list(self, engine: Engine, index: int, case: dict[str, Any]) -> list[int]:
        engine.profiles.now_ms = case["ts"]
        request = RecommendRequest(
            session_id=f"case {index}",
            placement=self._name,
            on_screen=case["on_screen"],
            basket=case["basket"],
            visitor_id=case["visitor_id"],
            user_id=case["user_id"],
            now_ms=case["ts"],
        )
        return [self._products[item["item_id"]] for item in engine.serve_request(request)["items"]]

    def _build_result(
        self, name: str, lists: list[list[int]], training_s: float, serving_s: float
    ) -> AlgorithmResult:
        targets = self.cases["target"].to_numpy()
        ranks = [
            products.index(target) + 1 if target in products else 0
            for products, target in zip(lists, targets.tolist(), strict=True)
        ]
        listed = np.fromiter(itertools.chain.from_iterable(lists), np.int64)
        product_count = self._products.n_products
        popularity = np.bincount(self._training["product"].to_numpy(), minlength=product_count)
        return AlgorithmResult(
            algorithm=name,
            metrics=compute_next_click_metrics(
                np.array(ranks, np.int32), self.cases["session"].to_numpy()
            ),
            coverage=len(np.unique(listed)) / product_count,
            popularity_bias=compute_popularity_bias(popularity[listed], popularity[targets]),
            training_s=training_s,
            list_us=_MICROSECONDS_PER_SECOND * serving_s / len(lists),
            same_category=self.compute_same_category(lists),
        )


def _take_distinct(ranking: Iterable[int], excluded: Sequence[int], count: int) -> list[int]:
    """Return the first `count` distinct products of `ranking` that are not `excluded`."""
    products: list[int] = []
    for product in ranking:
        if product not in excluded and product not in products:
            products.append(product)
            if len(products) == count:
                break
    return products
