"""`trending`: the items that are clicked most above their usual rate."""

from typing import override

import numpy as np

from yoda_stream.common.clock import DAY_MS
from yoda_stream.kernels.array_types import Array, Float64Array, Int32Array
from yoda_stream.models.history import History
from yoda_stream.models.item_stats import count_sessions
from yoda_stream.models.model import Model
from yoda_stream.models.popular import write_ranked_items
from yoda_stream.models.scorer import TRENDING, Candidates, QueryBatch, Scorer
from yoda_stream.models.strategies.base import StrategyScorer
from yoda_stream.models.strategies.statistics import compute_session_ages_ms
from yoda_stream.settings.model import ModelSettings

_DECAY_MS = DAY_MS
_MAX_ITEMS = 10_000
_MIN_COUNT = 1.5  # One session, however recent, is no trend.
_GROWTH_EXPONENT = 2


class TrendingScorer(StrategyScorer):
    """Lists the items that rose in the trends, then those that rose in the model's last days."""

    def __init__(self, algorithm: Scorer) -> None:
        super().__init__(algorithm)
        model = self.model
        self._model_ids = np.empty(0, np.int32)
        self._model_scores = np.empty(0, np.float32)
        if self._has_arrays("trending"):
            bounds = (0, model.items.n_rows)
            self._model_ids = model.require_array("trending.items", np.int32, (None,), bounds)
            shape = self._model_ids.shape
            self._model_scores = model.require_array("trending.scores", np.float32, shape, (0, 2))
        self._total_popularity = model.items.popularity.sum(dtype=np.float64)
        self.set_trends(None, np.empty(0, np.int32))

    @classmethod
    @override
    def fit(cls, history: History, settings: ModelSettings) -> dict[str, Array]:
        if not history.n_sessions:
            return {}
        ages_ms = compute_session_ages_ms(history)
        popularity = history.items.popularity
        counts = count_sessions(
            history.event_ptr, history.events, len(popularity), np.exp(-ages_ms / _DECAY_MS)
        )
        rows = np.flatnonzero(counts >= _MIN_COUNT)
        usual_fractions = popularity[rows] / popularity.sum(dtype=np.float64)
        scores = _score_growth(counts[rows] / counts.sum(), usual_fractions)
        order = np.argsort(-scores, kind="stable")[:_MAX_ITEMS]
        return {
            "trending.items": rows[order].astype(np.int32),
            "trending.scores": scores[order].astype(np.float32),
        }

    @override
    def set_trends(self, trends: Model | None, ids: Int32Array) -> None:
        counts = trends.items.popularity if trends else np.empty(0, np.float32)
        ids = ids[: len(counts)][counts > 0]
        counts = counts[counts > 0].astype(np.float64)
        usual_fractions = np.zeros(len(ids))
        is_clicked = ids < self.model.items.n_clicked
        popularity = self.model.items.popularity[ids[is_clicked]]
        usual_fractions[is_clicked] = popularity / self._total_popularity
        scores = _score_growth(counts / counts.sum(), usual_fractions)
        order = np.argsort(-scores, kind="stable")
        all_ids = np.concatenate([ids[order], self._model_ids], dtype=np.int32)
        all_scores = np.concatenate([scores[order], self._model_scores], dtype=np.float32)
        first_indexes = np.sort(np.unique(all_ids, return_index=True)[1])
        self._ranked_ids = all_ids[first_indexes]
        self._scores = np.minimum.accumulate(all_scores[first_indexes])

    @override
    def get_ranked_ids(self) -> Int32Array:
        return self._ranked_ids

    @override
    def _fill_candidates(self, queries: QueryBatch, out: Candidates) -> None:
        write_ranked_items(queries, self._ranked_ids, self._scores, TRENDING, out)


def _score_growth(fractions: Array, usual_fractions: Array) -> Float64Array:
    """Discount each item's current `fractions` of traffic by its `usual_fractions`.

    A new item keeps its whole fraction, a steady one a quarter, and a falling one less.
    """
    scores: Float64Array = (
        fractions * (fractions / (fractions + usual_fractions)) ** _GROWTH_EXPONENT
    )
    return scores
