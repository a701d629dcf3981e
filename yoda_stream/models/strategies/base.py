"""The base class of the scorers that serve one strategy beside an algorithm."""

import weakref
from typing import override

from yoda_stream.kernels.array_types import Array
from yoda_stream.models.history import History
from yoda_stream.models.scorer import Scorer
from yoda_stream.settings.model import ModelSettings


class StrategyScorer(Scorer):
    """Serves one strategy from the model of `algorithm`.

    The arrays that `fit` returns are optional in a model, so a subclass must serve without them.
    """

    def __init__(self, algorithm: Scorer) -> None:
        super().__init__(algorithm.model)
        # `algorithm` owns this scorer, and a cycle would delay freeing a replaced model.
        self._algorithm: Scorer = weakref.proxy(algorithm)

    @classmethod
    @override
    def fit(cls, history: History, settings: ModelSettings) -> dict[str, Array]:
        return {}

    def _has_arrays(self, group: str) -> bool:
        """Return whether the model has any array whose name is `group`, a dot and a suffix."""
        return any(name.startswith(f"{group}.") for name in self.model.arrays)
