"""Fits a model's tables from sessions and the catalog: properties, clusters and wish-lists."""

import numpy as np
from scipy import sparse

from yoda_stream.common.tasks import TaskRunner
from yoda_stream.kernels.array_types import Array, Float64Array, Int8Array, Int32Array
from yoda_stream.kernels.sparse_lists import SparseLists
from yoda_stream.models.content.search import build_content_index
from yoda_stream.models.cooccurrence import build_cooccurrence_index
from yoda_stream.models.history import History
from yoda_stream.models.yoda.training.blas import limit_blas_threads
from yoda_stream.models.yoda.training.broad_tables import ClusterInputs, fit_broad_tables
from yoda_stream.models.yoda.training.catalog import CatalogTables
from yoda_stream.models.yoda.training.embeddings import LearnedEmbeddings, quantize_embeddings
from yoda_stream.models.yoda.training.event_counts import count_events
from yoda_stream.models.yoda.training.fine_clusters import HEAD_ROW_COUNT
from yoda_stream.models.yoda.training.item_ranges import (
    WishListSources,
    build_transitions,
    build_wish_lists,
)
from yoda_stream.models.yoda.training.neighbors import build_embedding_lists, index_tokens
from yoda_stream.models.yoda.training.records import (
    LinearModel,
    Records,
    fit_linear_model,
    index_records,
)
from yoda_stream.settings.yoda import YodaOptions

# Exponential decay rates of a session's weight, over the whole history.
_LONG_TERM_DECAY = 0.7
_SHORT_TERM_DECAY = 10.0
_MAX_CLUSTERED_SESSIONS = 400_000
_MAX_CLUSTERED_EVENTS = 3_000_000
_EMBEDDING_PRIOR_EVENTS = 3000  # Embeddings from fewer events are mostly their initial noise.


class TableBuilder:
    """Fits the tables of one history in two steps, between which the caller may submit other tasks.

    Results between the steps are kept in the history's spill directory.
    """

    def __init__(
        self, history: History, options: YodaOptions, seed: int, runner: TaskRunner
    ) -> None:
        """Count and index the events of `history`, which has some, for `options` and `seed`."""
        self._history = history
        self._options = options
        self._seed = seed
        self._runner = runner
        # Age is the rank among sessions, so neither the clock nor an outlier timestamp matters.
        ages = np.linspace(1, 0, history.n_sessions) * options.recency
        self._counts = history.spill.store_arrays(count_events(history, ages, runner))
        session_weights = np.exp(-_LONG_TERM_DECAY * ages)
        self._index = build_cooccurrence_index(
            history.event_ptr,
            history.events,
            history.items.n_clicked,
            session_weights,
            np.exp(-_SHORT_TERM_DECAY * ages),
            options.sequence,
            history.spill,
        )
        self._recent_weights: Float64Array = session_weights[-_MAX_CLUSTERED_SESSIONS:].copy()

    def fit_tables(
        self, catalog: CatalogTables, embeddings: LearnedEmbeddings, query_items: Array | None
    ) -> dict[str, Array]:
        """Return the arrays that depend on clicks, given `catalog` and `embeddings`.

        If `query_items` is given, only those rows get a wish-list.
        """
        history = self._history
        options = self._options
        runner = self._runner
        store_arrays = history.spill.store_arrays
        history.spill.release_all_pages()
        transitions = build_transitions(self._index, runner, history.spill)
        history.spill.release_all_pages()
        rows = np.arange(history.items.n_clicked, dtype=np.int32)
        items = rows if query_items is None else rows[np.isin(rows, query_items, kind="table")]
        token_matrix = _take_leading_rows(catalog.token_matrix, len(rows))
        records = self._counts.records
        index = self._index
        if not options.fine_clusters:
            records = Records(records.returning[:0], records.long[:0])
            index = index._replace(session_weights=np.zeros_like(index.session_weights))
        learned_items = items[(items < HEAD_ROW_COUNT) & options.fine_clusters]
        # Co-occurrences that were counted on more events than the embeddings saw outweigh them.
        confidence = embeddings.event_count / (len(history.events) + _EMBEDDING_PRIOR_EVENTS)
        learned_inputs = (embeddings, token_matrix, history.items.popularity, learned_items)
        learned = runner.submit(_fit_learned_tables, *learned_inputs, confidence, self._seed)
        cluster_inputs = self._get_cluster_inputs(transitions, catalog.arrays["properties"])
        broad = runner.submit(fit_broad_tables, cluster_inputs, options, self._seed)
        linear = runner.submit(_fit_linear_tables, records.long, self._seed)
        tokens = store_arrays(index_tokens(token_matrix))
        returning_records = store_arrays(index_records(records.returning))

        learned_embeddings, learned_lists = store_arrays(learned.result())
        linear_lists, factors = store_arrays(linear.result())
        arrays = store_arrays(broad.result())
        del learned, linear, broad  # They hold the results in memory.
        properties = arrays["properties"]
        sources = WishListSources(
            cooccurrences=index,
            transitions=transitions,
            properties=properties,
            content_index=build_content_index(properties, rows if options.flsh else rows[:0]),
            popularity=history.items.popularity,
            tokens=tokens,
            records=returning_records,
            learned_lists=learned_lists,
            linear_lists=linear_lists,
            options=options,
        )
        history.spill.release_all_pages()
        return arrays | {
            **build_wish_lists(sources, items, runner, history.spill),
            "traits": self._counts.item_stats,
            "outcome_stats": self._counts.outcome_stats,
            "learned_embeddings": learned_embeddings,
            "factors": factors,
        }

    def _get_cluster_inputs(self, transitions: SparseLists, properties: Int8Array) -> ClusterInputs:
        history = self._history
        first_session = max(
            history.n_sessions - len(self._recent_weights),
            int(np.searchsorted(history.event_ptr, len(history.events) - _MAX_CLUSTERED_EVENTS)),
        )
        recent = history.slice_sessions(first_session, history.n_sessions)
        return ClusterInputs(
            event_ptr=recent.event_ptr,
            events=recent.events,
            session_weights=self._recent_weights[-recent.n_sessions :],
            transitions=transitions,
            properties=properties,
            popularity=history.items.popularity,
        )


def _take_leading_rows(matrix: sparse.csr_array, row_count: int) -> sparse.csr_array:
    return matrix if matrix.shape[0] == row_count else matrix[:row_count]


@limit_blas_threads()
def _fit_learned_tables(
    embeddings: LearnedEmbeddings,
    token_matrix: sparse.csr_array,
    popularity: Array,
    items: Int32Array,
    confidence: float,
    seed: int,
) -> tuple[Int8Array, SparseLists]:
    """Return the quantized embeddings of all clicked rows, and the lists of `items`.

    The weights of each list sum to `confidence`.
    """
    rows = embeddings.rows
    mask = np.isin(rows, items, kind="table")
    lists = build_embedding_lists(embeddings.vectors, popularity[rows], mask, confidence, seed)
    lengths = np.zeros(token_matrix.shape[0] + 1, np.int64)
    lengths[rows + 1] = np.diff(lists.ptr)
    lists = SparseLists(np.cumsum(lengths), rows[lists.items], lists.weights)
    return quantize_embeddings(embeddings, token_matrix), lists


@limit_blas_threads()
def _fit_linear_tables(records: sparse.csr_array, seed: int) -> LinearModel:
    return fit_linear_model(records, seed)
