"""`popular`: the baseline that recommends the same most popular items to everyone."""

import numpy as np

from yoda_stream.kernels.array_types import (
    Array,
    Float32Array,
    Int32Array,
    Int64Array,
    RecordArray,
    UInt8Array,
)
from yoda_stream.kernels.jit import lean_kernel
from yoda_stream.models.history import History
from yoda_stream.models.model import Model
from yoda_stream.models.scorer import NO_CLUSTER, POPULAR, Candidates, QueryBatch, Scorer
from yoda_stream.settings.model import ModelSettings


class PopularScorer(Scorer):
    """Ranks items by their popularity in the trends if there are any, or else in the model."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.set_trends(None, np.empty(0, np.int32))

    @classmethod
    def fit(cls, history: History, settings: ModelSettings) -> dict[str, Array]:
        """Return no arrays for any `history` and `settings`: rows are in order of popularity."""
        return {}

    def set_trends(self, trends: Model | None, ids: Int32Array) -> None:
        """Rank by `trends`, whose rows have `ids`, or by the model if `trends` is `None`."""
        items = (trends or self.model).items
        popularity = items.popularity[: items.n_clicked]
        ranked_ids = np.arange(len(popularity)) if trends is None else ids[: len(popularity)]
        first_indexes = np.sort(np.unique(ranked_ids, return_index=True)[1])
        self._ranked_ids = ranked_ids[first_indexes].astype(np.int32)
        self._scores = (popularity / popularity.sum(dtype=np.float64))[first_indexes].astype(
            np.float32
        )

    def _fill_candidates(self, queries: QueryBatch, out: Candidates) -> None:
        write_ranked_items(queries, self._ranked_ids, self._scores, POPULAR, out)


def write_ranked_items(
    queries: QueryBatch, ranked_ids: Int32Array, scores: Float32Array, source: int, out: Candidates
) -> None:
    """Write to `out` the first `ranked_ids` that each of `queries` allows.

    They get their `scores`, and the label `source`.
    """
    _write_ranked_items(
        queries.ptr,
        queries.cells,
        ranked_ids,
        scores,
        source,
        queries.eligible,
        queries.allows_repeats,
        out,
    )


@lean_kernel
def _write_ranked_items(
    ptr: Int64Array,
    cells: RecordArray,
    ranked_ids: Int32Array,
    scores: Float32Array,
    source: int,
    eligible: UInt8Array,
    allows_repeats: bool,
    out: Candidates,
) -> None:
    for query in range(len(ptr) - 1):
        count = 0
        for rank in range(len(ranked_ids)):
            item = ranked_ids[rank]
            is_allowed = eligible[item] != 0
            if not allows_repeats:
                for index in range(ptr[query], ptr[query + 1]):
                    is_allowed &= cells[index].item != item
            if is_allowed:
                out.ids[query, count] = item
                out.scores[query, count] = scores[rank]
                out.sources[query, count] = source
                count += 1
                if count == out.ids.shape[1]:
                    break
        out.counts[query] = count
        out.clusters[query, :] = NO_CLUSTER
