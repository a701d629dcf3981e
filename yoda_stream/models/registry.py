"""Looking up, training and opening algorithms by name."""

import dataclasses
import importlib

import msgspec

from yoda_stream.common.clock import get_epoch_ms
from yoda_stream.common.tasks import SERIAL_RUNNER, TaskRunner
from yoda_stream.errors import ModelError
from yoda_stream.kernels.array_types import Array, Float32Array, Int32Array
from yoda_stream.models.history import History
from yoda_stream.models.model import Model
from yoda_stream.models.scorer import FitPlan, Scorer
from yoda_stream.models.serialization import build_versioned_model
from yoda_stream.models.strategies.base import StrategyScorer
from yoda_stream.models.strategies.buy_again import BuyAgainScorer
from yoda_stream.models.strategies.complements.scorer import ComplementScorer
from yoda_stream.models.strategies.past_session import PastSessionScorer
from yoda_stream.models.strategies.recently_viewed import RecentlyViewedScorer
from yoda_stream.models.strategies.substitutes import SubstituteScorer
from yoda_stream.models.strategies.trending import TrendingScorer
from yoda_stream.settings.model import ModelSettings
from yoda_stream.settings.strategies import Strategy

# Imported on demand, so that a worker loads only the algorithm that it serves.
_SCORER_PATHS = {
    "yoda": "yoda.scorer.YodaScorer",
    "yoda-paper": "yoda_paper.scorer.YodaPaperScorer",
    "neighbours": "knn.scorer.NeighborsScorer",
    "rules": "association_rules.scorer.AssociationRulesScorer",
    "popular": "popular.PopularScorer",
}
_PROFILE_ALGORITHMS = ("yoda",)
_STRATEGY_SCORERS: dict[Strategy, type[StrategyScorer]] = {
    "bought_together": ComplementScorer,
    "similar": SubstituteScorer,
    "buy_again": BuyAgainScorer,
    "recently_viewed": RecentlyViewedScorer,
    "trending": TrendingScorer,
}


def get_scorer_class(algorithm: str) -> type[Scorer]:
    """Import and return the scorer class of `algorithm`."""
    if algorithm not in _SCORER_PATHS:
        raise ModelError(f"unknown algorithm {algorithm!r}; choose from {', '.join(_SCORER_PATHS)}")
    module, name = _SCORER_PATHS[algorithm].rsplit(".", 1)
    scorer_class: type[Scorer] = getattr(
        importlib.import_module(f"yoda_stream.models.{module}"), name
    )
    return scorer_class


def open_scorer(model: Model) -> Scorer:
    """Validate the arrays of `model` and return its scorer, which owns those of the strategies."""
    scorer = get_scorer_class(model.info.algorithm)(model)
    for strategy, scorer_class in _STRATEGY_SCORERS.items():
        scorer.strategy_scorers[strategy] = scorer_class(scorer)
    if model.info.algorithm not in _PROFILE_ALGORITHMS:
        scorer.strategy_scorers["for_you"] = PastSessionScorer(scorer)
    return scorer


def fit_model(
    history: History,
    settings: ModelSettings,
    runner: TaskRunner = SERIAL_RUNNER,
    *,
    query_items: Int32Array | None = None,
    heads: Float32Array | None = None,
) -> Model:
    """Train the algorithm that `settings` selects, and the strategies, on `history`.

    `runner` runs the steps, and does not affect the result. `query_items` and `heads` are as in
    `FitPlan`; with `query_items`, the strategies are not trained.
    """
    strategy_task = None
    if query_items is None:
        _ = history.links  # Computed once here, and not in each task.
        strategy_task = runner.submit(_fit_strategies, history, settings)
    plan = FitPlan(runner, query_items, heads)
    arrays = get_scorer_class(settings.algorithm).fit_with_plan(history, settings, plan)
    if strategy_task:
        arrays |= strategy_task.result()
    history.spill.release_all_pages()
    return build_versioned_model(
        settings.algorithm,
        settings.get_algorithm_options(),
        history,
        arrays,
        get_epoch_ms(),
    )


def _fit_strategies(history: History, settings: ModelSettings) -> dict[str, Array]:
    arrays: dict[str, Array] = {}
    for scorer_class in _STRATEGY_SCORERS.values():
        arrays |= scorer_class.fit(history, settings)
    return history.spill.store_arrays(arrays)


def create_blank_model() -> Model:
    """Return the model served before any training: it uses only the session and the catalog."""
    model = fit_model(History.empty(), ModelSettings())
    return dataclasses.replace(model, info=msgspec.structs.replace(model.info, version="none"))
