"""The mutable serving state of a model: its tables, plus the items and trends since training."""

import math
from typing import Any

import numpy as np

from yoda_stream.kernels.array_types import Array, BoolArray, Int8Array, UInt8Array, UInt64Array
from yoda_stream.kernels.growable_array import GrowableArray
from yoda_stream.kernels.sparse_lists import SparseLists, build_single_list, encode_weights
from yoda_stream.models.content.flsh import HashTables
from yoda_stream.models.content.search import SearchScratch, build_content_index
from yoda_stream.models.item_stats import LATEST_COUNT, N_ITEM_STATS, RECENT_COUNT, SHORT_TERM_COUNT
from yoda_stream.models.model import Model
from yoda_stream.models.stored_lists import read_lists
from yoda_stream.models.trends import read_trends
from yoda_stream.models.yoda.item_attributes import NO_CATEGORY, NO_PRICE
from yoda_stream.models.yoda.schema import check_arrays
from yoda_stream.models.yoda.serving.classification import CellIndex, build_plane_weights
from yoda_stream.models.yoda.serving.cold_start import CACHE_SIZE, CACHE_WIDTH, ColdStartIndex
from yoda_stream.models.yoda.serving.tables import QueryScratch, ScoringTables
from yoda_stream.settings.yoda import YodaOptions

_POPULAR_LIST_LENGTH = 16
_TRENDING_LIST_LENGTH = 48
_LATEST_LIST_LENGTH = 48
_LATEST_RANK_OFFSET = 2  # An item's weight in that list is the inverse of its rank plus this.
# The model array behind each field of `ScoringTables` that has a row for every id.
_PER_ID_ARRAYS = {
    "item_stats": "traits",
    "item_embeddings": "directions",
    "properties": "properties",
    "learned_embeddings": "learned_embeddings",
    "factors": "factors",
    "outcome_stats": "outcome_stats",
    "prices": "prices",
    "one_off_categories": "one_off_categories",
}
# Added to the total popularity, so that the items of a very short history do not lead every list.
_POPULARITY_PSEUDOCOUNT = 10
_MAX_INDEXED_ADDITIONS = 30_000  # Older additions are not retrieved until the next compaction.
_TYPICAL_COLD_START_FRACTION = 0.12
_EXPLORATION_LOGIT = 1.3  # A bonus for cold-start items, which get no clicks unless recommended.
_UNCLICKED_PENALTY_EXPONENT = 2
_PRIOR_JITTER = 0.1
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2 ** 64 divided by the golden ratio.


class ServingState:
    """Owns the `tables` and the `scratch` with which kernels serve one model.

    Any method may replace these two attributes, so callers must read them again afterward.
    """

    def __init__(self, model: Model, options: YodaOptions) -> None:
        """Validate the arrays of `model`, which was trained with `options`, and index them."""
        check_arrays(model)
        arrays = model.arrays
        clicked_count = model.items.n_clicked
        cluster_count = len(arrays["cluster_sizes"])
        self._options = options
        self._clicked_count = clicked_count
        self._row_count = model.items.n_rows
        self._salt = np.uint64(model.info.data_end_ms % 2**63)
        popularity = np.append(model.items.popularity, _POPULARITY_PSEUDOCOUNT)
        self._popular = build_single_list(
            np.arange(clicked_count), popularity, _POPULAR_LIST_LENGTH
        )
        self._default_global_lists = _concatenate_lists(self._popular, self._popular)
        self._addition_count = 0
        self._is_index_stale = False
        self.revision = 0
        """It increases when the arrays grow, or the trends or the added items change."""

        # Arrays with a row for every id.
        self._id_count = 0
        self._per_id_tables = {
            "trend_rows": GrowableArray(np.zeros(0, np.int32)),
            **{field: GrowableArray(arrays[name]) for field, name in _PER_ID_ARRAYS.items()},
        }
        self._popularity_prior = GrowableArray(model.items.popularity.astype(np.float32))
        self._tie_breakers = GrowableArray(np.zeros(0, np.uint64))
        self._addition_numbers = GrowableArray(np.zeros(0, np.int64))
        """From 1, in order of addition, for each available item that was added; otherwise 0."""
        self._retrieval_slots = GrowableArray(np.zeros(0, np.int32))
        self._search_slots = GrowableArray(np.zeros(0, np.int32))

        self.tables = ScoringTables(
            fine=read_lists(model, "fine", clicked_count, clicked_count),
            channels=arrays["fine.channels"],
            affinities=arrays["fine.affinities"],
            cell_index=CellIndex(
                arrays["cell_pairs"], arrays["cell_clusters"], arrays["cell_means"]
            ),
            plane_weights=build_plane_weights(options.sequence, options.view_time),
            soft_classification=options.pped,
            broad=read_lists(model, "broad", cluster_count, clicked_count),
            broad_content=read_lists(model, "broad_content", cluster_count, clicked_count),
            global_lists=self._default_global_lists,
            trending=SparseLists.empty(0),
            latest=_build_latest_list(arrays["traits"]),
            **self._get_per_id_arrays(),
        )
        self.scratch = QueryScratch.allocate(0, cluster_count)
        clicked_ids = np.arange(clicked_count if options.flsh else 0)
        clicked_index = build_content_index(self.tables.properties, clicked_ids)
        empty_index = self._index_cold_start_items(clicked_ids[:0])
        self._cold_start = ColdStartIndex(
            hash_tables=(clicked_index, empty_index, empty_index),
            favorites=arrays["favourites"],
            popularity_prior=self._popularity_prior.array,
            scratch=SearchScratch.allocate(0),
            keys=np.zeros(CACHE_SIZE, np.int32),
            counts=np.zeros(CACHE_SIZE, np.int32),
            items=np.zeros(CACHE_SIZE * CACHE_WIDTH, np.int32),
            weights=np.zeros(CACHE_SIZE * CACHE_WIDTH, np.uint8),
        )
        self.reserve_ids(model.items.n_rows)

        unclicked_ids = clicked_count + np.flatnonzero(arrays["on_sale"][clicked_count:])
        self._assign_tie_breakers(unclicked_ids, unclicked_ids.astype(np.uint64))
        self._cold_start = self._cold_start._replace(
            hash_tables=(clicked_index, self._index_cold_start_items(unclicked_ids), empty_index)
        )

    def reserve_ids(self, id_count: int) -> None:
        """Give every per-id array a row for each id below `id_count`."""
        if id_count <= self._id_count:
            return
        growables = (
            *self._per_id_tables.values(),
            self._popularity_prior,
            self._tie_breakers,
            self._addition_numbers,
            self._retrieval_slots,
            self._search_slots,
        )
        for growable in growables:
            growable.reserve_rows(id_count)
        self.revision += 1
        self._id_count = min(len(growable.array) for growable in growables)
        self.tables = self.tables._replace(**self._get_per_id_arrays())
        retrieval = self.scratch.retrieval._replace(slots=self._retrieval_slots.array)
        self.scratch = self.scratch._replace(retrieval=retrieval)
        search = self._cold_start.scratch
        accumulator = search.accumulator._replace(slots=self._search_slots.array)
        self._cold_start = self._cold_start._replace(
            popularity_prior=self._popularity_prior.array,
            scratch=search._replace(accumulator=accumulator),
        )

    def add_items(
        self, ids: Array, properties: Int8Array, keys: UInt64Array, is_available: BoolArray
    ) -> None:
        """Add or replace the items `ids`, which are retrieved by `properties` if `is_available`.

        `keys` identify the items independently of their ids, and seed their tie-breaking.
        """
        self.remove_items(ids)
        self.tables.properties[ids] = properties
        self._assign_tie_breakers(ids, keys)
        numbers = self._addition_count + np.arange(1, len(ids) + 1)
        self._addition_numbers.array[ids] = numbers * is_available
        self._addition_count += len(ids)

    def remove_items(self, ids: Array) -> None:
        """Remove the items that were added under `ids`."""
        self.reserve_ids(int(ids.max(initial=0)) + 1)
        self.tables.properties[ids] = 0
        self.tables.prices[ids] = NO_PRICE
        self.tables.one_off_categories[ids] = NO_CATEGORY
        self._addition_numbers.array[ids] = 0
        self._is_index_stale = True
        self.revision += 1

    def set_trends(self, trends: Model | None, ids: Array) -> None:
        """Replace the current trends by `trends`, whose rows have the item `ids`."""
        global_lists = self._default_global_lists
        trending = SparseLists.empty(0)
        counts = np.zeros((0, N_ITEM_STATS - SHORT_TERM_COUNT), np.uint8)
        if trends and trends.items.n_rows:
            trending, counts, shop_wide = read_trends(trends)
            ids = ids[: len(counts)].astype(np.int32)
            trending = trending._replace(items=ids[trending.items])
            shop_wide = shop_wide._replace(items=ids[shop_wide.items])
            global_lists = _concatenate_lists(
                build_single_list(ids, trends.items.popularity, _TRENDING_LIST_LENGTH),
                shop_wide if len(shop_wide.items) else self._popular,
            )
        ids = ids[: len(counts)]
        self.reserve_ids(int(ids.max(initial=0)) + 1)
        tables = self.tables
        previous_ids = np.flatnonzero(tables.trend_rows)
        tables.trend_rows[previous_ids] = 0
        tables.item_stats[previous_ids, SHORT_TERM_COUNT:] = 0
        # In reverse, so that of two variants of one product the higher-ranked is written last.
        tables.trend_rows[ids[::-1]] = np.arange(len(ids), 0, -1)
        tables.item_stats[ids[::-1], SHORT_TERM_COUNT:] = counts[::-1]
        self.tables = tables._replace(global_lists=global_lists, trending=trending)
        self.revision += 1

    @property
    def has_trends(self) -> bool:
        """Whether any item trends."""
        return self.tables.global_lists is not self._default_global_lists

    def get_cold_start_index(self) -> ColdStartIndex:
        """Return the cold-start index, after rebuilding it if items were added or removed."""
        if self._is_index_stale:
            added_index = self._index_cold_start_items(self._find_newest_additions())
            clicked_index, unclicked_index, _ = self._cold_start.hash_tables
            self._cold_start = self._cold_start._replace(
                hash_tables=(clicked_index, unclicked_index, added_index)
            )
            self._cold_start.keys[:] = 0
            self._is_index_stale = False
        return self._cold_start

    def compute_cold_start_logits(self) -> tuple[float, float]:
        """Return the logit offsets of unclicked model rows and of items added after training.

        The total click probability of a group is bounded, so its offset falls as it grows. That of
        unclicked rows falls faster, since a large group of them is probably obsolete stock.
        """
        typical_count = _TYPICAL_COLD_START_FRACTION * self._clicked_count + 1
        _, unclicked_penalty, added_penalty = (
            math.log(typical_count / max(len(index.members) / len(index.bits), typical_count))
            for index in self.get_cold_start_index().hash_tables
        )
        return (
            _EXPLORATION_LOGIT + _UNCLICKED_PENALTY_EXPONENT * unclicked_penalty,
            _EXPLORATION_LOGIT + added_penalty,
        )

    def _find_newest_additions(self) -> Array:
        numbers = self._addition_numbers.array[self._row_count :]
        indexes = np.flatnonzero(numbers != 0)
        if (excess_count := len(indexes) - _MAX_INDEXED_ADDITIONS) > 0:
            indexes = indexes[np.argpartition(numbers[indexes], excess_count)[excess_count:]]
        return self._row_count + indexes

    def _get_per_id_arrays(self) -> dict[str, Any]:
        return {field: growable.array for field, growable in self._per_id_tables.items()}

    def _assign_tie_breakers(self, ids: Array, keys: UInt64Array) -> None:
        """Hash `keys` with the model's salt, so that equal matches rotate between models."""
        mixed = (keys ^ self._salt) * _HASH_MULTIPLIER
        hashes = (mixed ^ mixed >> np.uint64(32)) * _HASH_MULTIPLIER
        self._tie_breakers.array[ids] = hashes
        self._popularity_prior.array[ids] = 1 - _PRIOR_JITTER * hashes / 2.0**64

    def _index_cold_start_items(self, ids: Array) -> HashTables:
        if not (self._options.flsh and self._options.new_item_share):
            ids = ids[:0]
        order = np.argsort(self._tie_breakers.array[ids])
        return build_content_index(self.tables.properties, ids[order])


def _build_latest_list(item_stats: UInt8Array) -> SparseLists:
    """Return one list of the items with the highest recent counts in `item_stats`."""
    counts = item_stats[:, RECENT_COUNT].astype(np.int16) + item_stats[:, LATEST_COUNT]
    items = np.argsort(-counts, kind="stable")[:_LATEST_LIST_LENGTH].astype(np.int32)
    weights = encode_weights(1 / (_LATEST_RANK_OFFSET + np.arange(len(items))))
    return SparseLists(np.array([0, len(items)]), items, weights)


def _concatenate_lists(first: SparseLists, second: SparseLists) -> SparseLists:
    """Return the lists of `first`, followed by those of `second`."""
    return SparseLists(
        np.append(first.ptr, len(first.items) + second.ptr[1:]),
        np.append(first.items, second.items),
        np.append(first.weights, second.weights),
    )
