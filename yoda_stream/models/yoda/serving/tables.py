"""The tables that scoring reads, and the scratch buffers that it writes."""

from typing import NamedTuple, Self

import numpy as np

from yoda_stream.kernels.array_types import (
    Float32Array,
    Int8Array,
    Int32Array,
    RecordArray,
    UInt8Array,
    UInt64Array,
)
from yoda_stream.kernels.sparse_lists import MAX_LIST_LENGTH, SparseAccumulator, SparseLists
from yoda_stream.kernels.top_k import PADDING
from yoda_stream.models.content.embedding import N_PROPERTIES
from yoda_stream.models.item_stats import N_EMBEDDING_DIMENSIONS
from yoda_stream.models.yoda.serving.aggregator import N_HIDDEN, ROW_TILE
from yoda_stream.models.yoda.serving.classification import (
    CLUSTERS_PER_CELL,
    MAX_CLASSIFIED_CELLS,
    PLANES,
    CellIndex,
)
from yoda_stream.models.yoda.serving.feature_layout import (
    N_CONTEXT,
    N_FACTORS,
    N_FEATURES,
    N_LEARNED_DIMENSIONS,
    N_PAST_FEATURES,
)
from yoda_stream.models.yoda.serving.past_items import PastItems

MAX_SESSION_ITEMS = 48
"""This many of a session's newest items are candidates themselves."""
LEADING_ITEMS = 12
"""The wish-lists of this many of a session's newest items are merged."""
BROAD_CLUSTERS = 3
"""The wish-lists of this many broad clusters are merged."""
WISH_LIST_LENGTH = 96
TRAINED_CANDIDATE_COUNT = 96
"""The number of candidates in a training example."""
DISCARD_ROWS = 8
"""Leading feature rows, which absorb the writes for items that are not candidates."""
CANDIDATE_OFFSET = DISCARD_ROWS * N_FEATURES
"""The offset of the first candidate in `QueryScratch.features`."""
PAST_CANDIDATE_OFFSET = DISCARD_ROWS * N_PAST_FEATURES
"""The offset of the first candidate in `QueryScratch.past_features`."""
SESSION_EMBEDDING_SIZE = N_EMBEDDING_DIMENSIONS + N_PROPERTIES
CACHE_LINE_BYTES = 64
INT32_PER_CACHE_LINE = CACHE_LINE_BYTES // 4

# Indexes in `ScoringTables.global_lists`.
EMPTY_SESSION_LIST = 0
ACTIVE_SESSION_LIST = 1

_LISTS_PER_ITEM = 3
_LISTS_PER_CLUSTER = 2
_GLOBAL_LIST_COUNT = 3
_LEARNED_QUERY_COUNT = 4


class Query(NamedTuple):
    """One request for a list."""

    cells: RecordArray  # CELL: the live session's Feature Matrix
    profile: RecordArray  # PROFILE_CELL
    is_for_you: bool  # Predict the next visit, as if the live session had ended.
    eligible: UInt8Array  # 0 for each id that must not be a candidate
    allows_repeats: bool  # If False, neither the session's nor the profile's items are candidates.


class ScoringTables(NamedTuple):
    """A model's arrays, extended with the current trends and the items added after training."""

    fine: SparseLists  # one wish-list for each clicked row
    channels: UInt8Array  # [len(fine.items), CHANNELS], encoded
    affinities: UInt8Array  # [len(fine.items), N_AFFINITIES], encoded
    cell_index: CellIndex
    plane_weights: Float32Array  # [PLANES]; 0 disables a plane of the Feature Matrix
    soft_classification: bool  # False classifies a session by its newest cell alone
    broad: SparseLists  # the items that each broad cluster browsed
    broad_content: SparseLists  # the items that match each broad cluster's favorite PVs
    global_lists: SparseLists  # trending items, or popular ones without trends
    latest: SparseLists  # one list: the most popular items at the end of the history
    trending: SparseLists  # the items that recently followed each trending item
    # The rest have a row for every id.
    trend_rows: Int32Array  # 1 + the index of the id's list in `trending`, or 0
    item_stats: UInt8Array  # [id count, N_ITEM_STATS]
    item_embeddings: Int8Array  # [id count, N_EMBEDDING_DIMENSIONS]
    properties: Int8Array  # [id count, N_PROPERTIES]
    learned_embeddings: Int8Array  # [id count, N_LEARNED_DIMENSIONS]
    factors: Int8Array  # [id count, N_FACTORS]
    outcome_stats: UInt8Array  # [id count, N_OUTCOME_STATS]
    prices: Float32Array  # or NO_PRICE
    one_off_categories: UInt64Array  # NO_CATEGORY if it has none, or one that is bought again


class QueryScratch(NamedTuple):
    """Buffers for one query at a time. They keep its intermediate results until the next."""

    retrieval: SparseAccumulator  # by item id
    classification: SparseAccumulator  # by cluster
    lanes: Float32Array  # [PLANES]: moves values between scalars and a vector
    session_cells: Int32Array  # the indexes of the session's order-1 cells, newest first
    recency: Float32Array  # each leading item's weight by position
    interest: Float32Array  # its weight by hits, view time, carts and purchases
    clusters: Int32Array  # [BROAD_CLUSTERS], padded with NO_CLUSTER
    similarities: Float32Array  # [BROAD_CLUSTERS]
    memberships: Float32Array  # `similarities`, normalized to sum to 1
    session_embedding: Float32Array  # flat [2, SESSION_EMBEDDING_SIZE]: newest and older items
    learned_queries: Float32Array  # flat [_LEARNED_QUERY_COUNT, N_LEARNED_DIMENSIONS]
    past: PastItems
    past_means: Float32Array  # the mean vectors of the past's source items
    items: Int32Array  # the candidates
    features: Float32Array  # flat [DISCARD_ROWS + candidate count, N_FEATURES]
    past_features: Float32Array  # flat [DISCARD_ROWS + candidate count, N_PAST_FEATURES]
    context: Float32Array  # [N_CONTEXT]
    saved_context: Float32Array  # [N_CONTEXT]: kept while given candidates are scored
    hidden: Float32Array  # flat [candidate count, N_HIDDEN]
    scores: Float32Array  # each candidate's retrieval score, later its logit and probability

    @classmethod
    def allocate(cls, id_count: int, cluster_count: int) -> Self:
        """Allocate buffers for item ids below `id_count` and `cluster_count` broad clusters."""
        list_count = (
            _LISTS_PER_ITEM * LEADING_ITEMS
            + _LISTS_PER_CLUSTER * BROAD_CLUSTERS
            + _GLOBAL_LIST_COUNT
            + MAX_LIST_LENGTH  # The past's sources.
        )
        max_retrieved = list_count * WISH_LIST_LENGTH + MAX_LIST_LENGTH
        max_clusters = MAX_CLASSIFIED_CELLS * CLUSTERS_PER_CELL
        row_count = MAX_LIST_LENGTH + ROW_TILE + DISCARD_ROWS
        return cls(
            retrieval=SparseAccumulator.allocate(id_count, max_retrieved),
            classification=SparseAccumulator.allocate(cluster_count, max_clusters),
            lanes=allocate_aligned(PLANES),
            session_cells=np.zeros(MAX_SESSION_ITEMS, np.int32),
            recency=allocate_aligned(LEADING_ITEMS),
            interest=allocate_aligned(LEADING_ITEMS),
            clusters=np.zeros(BROAD_CLUSTERS, np.int32),
            similarities=allocate_aligned(BROAD_CLUSTERS),
            memberships=allocate_aligned(BROAD_CLUSTERS),
            session_embedding=allocate_aligned(2 * SESSION_EMBEDDING_SIZE),
            learned_queries=allocate_aligned(_LEARNED_QUERY_COUNT * N_LEARNED_DIMENSIONS),
            past=PastItems.allocate(),
            past_means=allocate_aligned(N_LEARNED_DIMENSIONS + 2 * N_PROPERTIES + N_FACTORS),
            items=np.zeros(MAX_LIST_LENGTH, np.int32),
            features=allocate_aligned(row_count * N_FEATURES),
            past_features=allocate_aligned(row_count * N_PAST_FEATURES),
            context=allocate_aligned(N_CONTEXT),
            saved_context=allocate_aligned(N_CONTEXT),
            hidden=allocate_aligned(row_count * N_HIDDEN),
            scores=allocate_aligned(MAX_LIST_LENGTH + PADDING),
        )


def allocate_aligned(size: int) -> Float32Array:
    """Return `size` zeros that start on a cache line, so that no vector load spans two."""
    padded = np.zeros(size + INT32_PER_CACHE_LINE, np.float32)
    start = -padded.ctypes.data % CACHE_LINE_BYTES // padded.itemsize
    return padded[start : start + size]
