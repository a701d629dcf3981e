"""The interface between the engine and an algorithm.

Both sides identify products by *id*. An id below `model.items.n_rows` is that row of the model. A
larger id is an item that is absent from the model, and may appear in any query.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Self

import msgspec
import numpy as np

from yoda_stream.common.tasks import SERIAL_RUNNER, TaskRunner
from yoda_stream.domain.profile import PROFILE_CELL
from yoda_stream.domain.types import Item
from yoda_stream.kernels.accumulators import DenseAccumulator, pack_key, sort_top_keys, unpack_id
from yoda_stream.kernels.array_types import (
    Array,
    Float32Array,
    Int8Array,
    Int32Array,
    Int64Array,
    RecordArray,
    UInt8Array,
)
from yoda_stream.kernels.growable_array import GrowableArray
from yoda_stream.kernels.jit import lean_kernel
from yoda_stream.models.history import History
from yoda_stream.models.model import Model
from yoda_stream.settings.model import ModelSettings
from yoda_stream.settings.strategies import Objective, Strategy

SOURCES = (
    "session",
    "browsed_together",
    "cluster",
    "content",
    "popular",
    "past_visit",
    "bought_together",
    "trending",
    "pinned",
    "boosted",
)
(
    SESSION,
    BROWSED_TOGETHER,
    CLUSTER,
    CONTENT,
    POPULAR,
    PAST_VISIT,
    BOUGHT_TOGETHER,
    TRENDING,
    PINNED,
    BOOSTED,
) = range(len(SOURCES))
REPORTED_CLUSTERS = 3
NO_CLUSTER = -1
NO_CANDIDATE_IDS = np.empty(0, np.int32)


class QueryBatch(NamedTuple):
    """The input of a scorer: one query for each list to produce."""

    ptr: Int64Array
    """[n_queries + 1]. The Feature Matrix of query q is `cells[ptr[q]:ptr[q + 1]]`, maybe empty."""
    cells: RecordArray
    """`CELL` records that hold product ids. No two cells of a query have the same segment."""
    eligible: UInt8Array
    """One entry for every id in use. Ids marked 0 are not recommended."""
    allows_repeats: bool
    """Whether the items in a query's `cells` may be recommended for that query."""
    profile_ptr: Int64Array = np.empty(0, np.int64)
    """[n_queries + 1] offsets into `profile_cells`, or empty if no query has a profile."""
    profile_cells: RecordArray = np.empty(0, PROFILE_CELL)
    """`PROFILE_CELL` records that hold product ids. A scorer may ignore them."""
    candidate_ids: Int32Array = NO_CANDIDATE_IDS
    """If not empty, the batch has one query, and only these ids are scored."""
    strategy: Strategy = "next"
    """An algorithm that does not implement it answers as for `next`."""
    objective: Objective = "click"
    """A scorer that does not implement it ranks by its own default."""

    @property
    def n_queries(self) -> int:
        return len(self.ptr) - 1


class Candidates(NamedTuple):
    """The output of a scorer: `counts[q]` distinct ids for query q, best first."""

    counts: Int32Array  # [n_queries]
    ids: Int32Array  # [n_queries, width]
    scores: Float32Array  # [n_queries, width], from 0 to 1, non-increasing along a row
    sources: UInt8Array  # [n_queries, width], indexes into SOURCES
    clusters: Int32Array  # [n_queries, REPORTED_CLUSTERS], best first, padded with NO_CLUSTER
    similarities: Float32Array  # [n_queries, REPORTED_CLUSTERS], from 0 to 1

    @classmethod
    def allocate(cls, n_queries: int, width: int) -> Self:
        """Return empty lists for `n_queries` queries, each with a capacity of `width` ids."""
        return cls(
            counts=np.zeros(n_queries, np.int32),
            ids=np.zeros((n_queries, width), np.int32),
            scores=np.zeros((n_queries, width), np.float32),
            sources=np.zeros((n_queries, width), np.uint8),
            clusters=np.full((n_queries, REPORTED_CLUSTERS), NO_CLUSTER, np.int32),
            similarities=np.zeros((n_queries, REPORTED_CLUSTERS), np.float32),
        )


class Reason(msgspec.Struct):
    """The evidence for one recommended item. Each list is ordered strongest first."""

    clicks: list[tuple[int, float]] = []
    """The ids of the session items that contributed, each with its fraction of the score."""
    clusters: list[tuple[int, float]] = []
    """The clusters that contributed, each with its fraction of the score."""
    properties: list[str] = []
    """Property values that match the session's favorites, such as `brand: Pourvex`."""
    past_items: list[tuple[int, float]] = []
    """The ids of the items from earlier visits that contributed, each with its fraction."""


class ClusterSummary(msgspec.Struct):
    """A cluster's size, favorite property values and wish-list ids."""

    id: int
    n_sessions: int
    favorites: list[str]
    wish_list: list[int]


class FitPlan(NamedTuple):
    """Where a model is fitted, and which work may be skipped. An algorithm may ignore it."""

    runner: TaskRunner = SERIAL_RUNNER
    query_items: Int32Array | None = None
    """If given, the model need only serve sessions and profiles of these rows."""
    heads: Float32Array | None = None
    """If given, the array `heads` of a model of nearly the same history, to reuse."""


class Scorer(ABC):
    """One algorithm, serving one model.

    Subclasses implement `fit` and `_fill_candidates`; the other hooks have neutral defaults. The
    constructor raises `ModelError` for any array that a kernel could not safely read. It may run
    in a thread; all other calls come from one thread.
    """

    order = 1
    """The length of the longest segment in the Feature Matrices that the scorer reads."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.strategy_scorers: dict[Strategy, Scorer] = {}
        """The scorers of the strategies that the algorithm does not serve; see `open_scorer`."""
        self._candidate_mask = GrowableArray(np.zeros(1, np.uint8))  # All zero between calls.

    def get_strategy_scorer(self, strategy: Strategy) -> Scorer:
        """Return the scorer that serves `strategy`, which may be this one."""
        return self.strategy_scorers.get(strategy, self)

    @classmethod
    @abstractmethod
    def fit(cls, history: History, settings: ModelSettings) -> dict[str, Array]:
        """Return the model arrays for `history`, which may be empty, under `settings`.

        The result is deterministic.
        """

    @classmethod
    def fit_with_plan(
        cls, history: History, settings: ModelSettings, plan: FitPlan
    ) -> dict[str, Array]:
        """Return `fit(history, settings)`. An algorithm overrides this to follow `plan`."""
        return cls.fit(history, settings)

    def score_queries(self, queries: QueryBatch, out: Candidates) -> None:
        """Write the candidates for `queries` to the first rows of `out`, a reusable buffer.

        A list may be short, and may omit `queries.candidate_ids` for which the algorithm has no
        evidence. The engine backfills it.
        """
        if not len(queries.candidate_ids):
            self._fill_candidates(queries, out)
            return
        if queries.n_queries != 1:
            raise ValueError(f"candidate_ids requires 1 query, got {queries.n_queries}")
        self._candidate_mask.reserve_rows(len(queries.eligible))
        mask = self._candidate_mask.array[: len(queries.eligible)]
        ids = queries.candidate_ids.astype(np.intp)
        mask[ids] = queries.eligible[ids]
        try:
            self._fill_candidates(queries._replace(eligible=mask), out)
        finally:
            mask[ids] = 0

    @abstractmethod
    def _fill_candidates(self, queries: QueryBatch, out: Candidates) -> None:
        """Implement `score_queries`; `queries.eligible` is already limited to `candidate_ids`."""

    def reserve_ids(self, n_ids: int) -> None:  # noqa: B027
        """Allocate capacity for ids below `n_ids`, so that no later call has to."""

    def add_items(self, ids: Int32Array, items: Sequence[Item]) -> None:  # noqa: B027
        """Register new or changed catalog `items`, whose `ids` are beyond the model's rows."""

    def remove_items(self, ids: Int32Array) -> None:  # noqa: B027
        """Unregister the items added under `ids`, which may then be reused for other items."""

    def set_trends(self, trends: Model | None, ids: Int32Array) -> None:  # noqa: B027
        """Use `trends` from now on; `ids` holds the id of each row of `trends`."""

    def get_ranked_ids(self) -> Int32Array | None:
        """Return every id that the scorer can list, best first, if no query changes that."""
        return None

    def get_item_properties(self) -> Int8Array | None:
        """Return the content embedding of each id, [n_ids, N_PROPERTIES], if there is one."""
        return None

    def explain_items(self, query: QueryBatch, ids: Sequence[int]) -> list[Reason]:
        """Return the reason for recommending each of `ids` for `query`, a batch of one."""
        return [Reason() for _ in ids]

    def classify_session(self, cells: RecordArray) -> list[tuple[int, float]]:
        """Return (cluster, similarity) pairs for the Feature Matrix `cells`, best first."""
        return []

    def summarize_clusters(self) -> list[ClusterSummary]:
        """Return a summary of each cluster, if the algorithm has clusters."""
        return []


@lean_kernel
def write_top_candidates(
    accumulator: DenseAccumulator,
    n_touched: int,
    cells: RecordArray,
    eligible: UInt8Array,
    allows_repeats: bool,
    scale: float,
    source: int,
    out: Candidates,
    query: int,
) -> None:
    """Write the best of the `n_touched` ids of `accumulator` to row `query` of `out`.

    Ids that are 0 in `eligible` (uint8[n_ids]) are omitted, and so are the items in `cells`
    (CELL[]) unless `allows_repeats`. Scores are multiplied by `scale` and labeled with `source`.
    Leaves `accumulator` cleared.
    """
    scores = accumulator.scores
    if not allows_repeats:
        for index in range(len(cells)):
            if cells[index].item < len(scores):
                scores[cells[index].item] = 0
    n_keys = 0
    for item in accumulator.touched[:n_touched]:
        # Branch-free, as the condition is unpredictable: a rejected key is overwritten.
        accumulator.keys[n_keys] = pack_key(scores[item], item)
        n_keys += int((scores[item] > 0) & (eligible[item] != 0))
    out.counts[query] = sort_top_keys(accumulator.keys, n_keys, out.ids.shape[1])
    for rank in range(out.counts[query]):
        item = unpack_id(accumulator.keys[rank])
        out.ids[query, rank] = item
        out.sources[query, rank] = source
        out.scores[query, rank] = min(scores[item] * scale, 1)
    for item in accumulator.touched[:n_touched]:
        scores[item] = 0
    for rank in range(out.clusters.shape[1]):
        out.clusters[query, rank] = NO_CLUSTER
