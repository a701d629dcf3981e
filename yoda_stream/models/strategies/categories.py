"""The base class of the scorers that relate items to one another, knowing their categories."""

from collections.abc import Sequence
from typing import override

import numpy as np

from yoda_stream.domain.types import Item
from yoda_stream.kernels.array_types import Array, Int32Array
from yoda_stream.kernels.growable_array import GrowableArray
from yoda_stream.models.history import History
from yoda_stream.models.scorer import QueryBatch, Reason, Scorer
from yoda_stream.models.strategies.base import StrategyScorer
from yoda_stream.models.yoda import item_attributes

NO_CATEGORY = 0
_HASH_BYTES = 8


class CategoryScorer(StrategyScorer):
    """Numbers the values of the `category` attribute, for model rows and for added items."""

    def __init__(self, algorithm: Scorer) -> None:
        super().__init__(algorithm)
        model = self.model
        hashes = np.empty((0, _HASH_BYTES), np.uint8)
        rows = np.zeros(0, np.int32)
        if self._has_arrays("categories"):
            hashes = model.require_array("categories.hashes", np.uint8, (None, _HASH_BYTES))
            shape = (model.items.n_rows,)
            rows = model.require_array("categories.rows", np.int32, shape, (0, len(hashes)))
        self._category_count = max(len(hashes), NO_CATEGORY + 1)
        keys: list[int] = hashes.view("<u8").ravel().tolist()
        self._category_indexes = {key: index for index, key in enumerate(keys)}
        self._categories = GrowableArray(rows)

    @override
    def reserve_ids(self, n_ids: int) -> None:
        self._categories.reserve_rows(n_ids)

    @override
    def add_items(self, ids: Int32Array, items: Sequence[Item]) -> None:
        hashes = item_attributes.hash_categories(items)
        hashes, indexes = np.unique(hashes, return_inverse=True)
        numbers = [self._category_indexes.get(key, NO_CATEGORY) for key in hashes.tolist()]
        categories = self._get_categories(int(ids.max(initial=0)) + 1)
        categories[ids] = np.array(numbers, np.int32)[indexes]

    @override
    def remove_items(self, ids: Int32Array) -> None:
        self._get_categories(int(ids.max(initial=0)) + 1)[ids] = NO_CATEGORY

    @override
    def explain_items(self, query: QueryBatch, ids: Sequence[int]) -> list[Reason]:
        return self._algorithm.explain_items(self._to_next_queries(query), ids)

    def _get_categories(self, id_count: int) -> Int32Array:
        """Return the category of each id, for at least `id_count` ids."""
        self.reserve_ids(id_count)
        return self._categories.array

    @staticmethod
    def _to_next_queries(queries: QueryBatch) -> QueryBatch:
        """Return the queries that ask the algorithm what follows the items of `queries`."""
        return QueryBatch(
            queries.ptr,
            queries.cells,
            queries.eligible,
            allows_repeats=False,
            candidate_ids=queries.candidate_ids,
            objective=queries.objective,
        )

    @staticmethod
    def _fit_categories(history: History) -> dict[str, Array]:
        row_hashes = history.catalog.category_hashes
        hashes = np.union1d(row_hashes, item_attributes.NO_CATEGORY)  # That one sorts first.
        return {
            "categories.rows": np.searchsorted(hashes, row_hashes).astype(np.int32),
            "categories.hashes": hashes.astype("<u8").view(np.uint8).reshape(-1, _HASH_BYTES),
        }
