"""`similar`: the items that are viewed with one item and resemble it."""

from typing import NamedTuple, override

import numpy as np

from yoda_stream.kernels.accumulators import pack_key, sort_top_keys, unpack_id, unpack_score
from yoda_stream.kernels.array_types import (
    Array,
    Float32Array,
    Int8Array,
    Int32Array,
    Int64Array,
    RecordArray,
    UInt8Array,
)
from yoda_stream.kernels.jit import inline, lean_kernel
from yoda_stream.kernels.sparse_lists import DECODED, SparseLists, group_by
from yoda_stream.limits import MAX_RANKED_ITEMS
from yoda_stream.models.content.embedding import N_PROPERTIES, compute_match
from yoda_stream.models.history import History
from yoda_stream.models.scorer import CONTENT, Candidates, QueryBatch, Scorer
from yoda_stream.models.stored_lists import read_lists, to_named_arrays
from yoda_stream.models.strategies.categories import NO_CATEGORY, CategoryScorer
from yoda_stream.models.strategies.statistics import select_row_tops
from yoda_stream.settings.model import ModelSettings

_MEMBER_LIST_LENGTH = 32
_MEMBER_WEIGHT = 0.02  # On a category member's popularity, against the algorithm's scores.
_PRIOR_POPULARITY = 0.01
_MIN_EVIDENCE = 1e-6
_MATCH_OFFSET = 0.25
_MATCH_EXPONENT = 3
_OTHER_CATEGORY_WEIGHT = 1e-9  # Ranks such items after every candidate of the same category.
_NO_PROPERTIES = np.zeros((0, N_PROPERTIES), np.int8)


class _Scratch(NamedTuple):
    """The candidates of one query."""

    ids: Int32Array
    evidence: Float32Array
    sources: UInt8Array
    keys: Int64Array


class SubstituteScorer(CategoryScorer):
    """Reranks the algorithm's next clicks and the category's most popular items by resemblance."""

    def __init__(self, algorithm: Scorer) -> None:
        super().__init__(algorithm)
        self._members = SparseLists.empty(self._category_count)
        if self._has_arrays("categories"):
            row_count = self.model.items.n_rows
            self._members = read_lists(
                self.model, "categories.members", self._category_count, row_count
            )
        size = MAX_RANKED_ITEMS + _MEMBER_LIST_LENGTH
        dtypes = (np.int32, np.float32, np.uint8, np.int64)
        self._scratch = _Scratch._make(np.zeros(size, dtype) for dtype in dtypes)

    @classmethod
    @override
    def fit(cls, history: History, settings: ModelSettings) -> dict[str, Array]:
        arrays = cls._fit_categories(history)
        categories = arrays["categories.rows"]
        popularity = history.items.popularity + _PRIOR_POPULARITY
        fractions = popularity / np.bincount(categories, popularity)[categories]
        fractions[categories == NO_CATEGORY] = 0
        ptr, rows = group_by(categories, len(arrays["categories.hashes"]))
        members = select_row_tops(ptr, rows, fractions[rows], _MEMBER_LIST_LENGTH)
        return arrays | to_named_arrays("categories.members", members)

    @override
    def _fill_candidates(self, queries: QueryBatch, out: Candidates) -> None:
        self._algorithm.score_queries(self._to_next_queries(queries), out)
        properties = self._algorithm.get_item_properties()
        _rerank_substitutes(
            queries.ptr,
            queries.cells,
            self._get_categories(len(queries.eligible)),
            self._members,
            _NO_PROPERTIES if properties is None else properties,
            queries.eligible,
            self._scratch,
            out,
        )


@lean_kernel
def _rerank_substitutes(
    ptr: Int64Array,
    cells: RecordArray,
    categories: Int32Array,
    members: SparseLists,
    properties: Int8Array,
    eligible: UInt8Array,
    scratch: _Scratch,
    out: Candidates,
) -> None:
    """Replace the candidates in `out` by the substitutes for the last item of each query.

    `categories` is int32[id], and `members` has a list for each category. `properties` is
    int8[id, N_PROPERTIES], or has no rows. A query without cells keeps its candidates.
    """
    for query in range(len(ptr) - 1):
        if ptr[query] == ptr[query + 1]:
            continue
        target = cells[ptr[query + 1] - 1].item
        category = categories[target]
        count = min(out.counts[query], len(scratch.ids))
        for index in range(count):
            scratch.ids[index] = out.ids[query, index]
            scratch.evidence[index] = out.scores[query, index]
            scratch.sources[index] = out.sources[query, index]
        for entry in range(members.ptr[category], members.ptr[category + 1]):
            item = members.items[entry]
            if item != target and eligible[item] and count < len(scratch.ids):
                weight = _MEMBER_WEIGHT * DECODED[members.weights[entry]]
                count = _add_evidence(scratch, count, item, weight)
        total = 0.0
        for index in range(count):
            item = scratch.ids[index]
            score = scratch.evidence[index] + _MIN_EVIDENCE
            if len(properties):
                match = compute_match(properties, item, properties[target])
                score *= (_MATCH_OFFSET + match) ** _MATCH_EXPONENT
            if category != NO_CATEGORY and categories[item] != category:
                score *= _OTHER_CATEGORY_WEIGHT
            scratch.keys[index] = pack_key(score, index)
            total += score
        out.counts[query] = sort_top_keys(scratch.keys, count, out.ids.shape[1])
        for rank in range(out.counts[query]):
            index = unpack_id(scratch.keys[rank])
            out.ids[query, rank] = scratch.ids[index]
            out.scores[query, rank] = min(unpack_score(scratch.keys[rank]) / total, 1)
            out.sources[query, rank] = scratch.sources[index]


@inline
def _add_evidence(scratch: _Scratch, count: int, item: int, weight: float) -> int:
    """Add `weight` to `item` among the `count` candidates; return their new count."""
    for index in range(count):
        if scratch.ids[index] == item:
            scratch.evidence[index] += weight
            return count
    scratch.ids[count] = item
    scratch.evidence[count] = weight
    scratch.sources[count] = CONTENT
    return count + 1
