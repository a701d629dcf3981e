"""The parts of a model that come from the catalog: properties, tokens, prices and categories."""

from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from yoda_stream.kernels.array_types import Array, Float32Array, Int32Array, Int64Array
from yoda_stream.kernels.spans import expand_spans
from yoda_stream.models.catalog import CatalogRows
from yoda_stream.models.content.embedding import (
    N_PROPERTIES,
    NO_TOKEN,
    fit_token_weights,
    project_tokens,
    select_top_tokens,
)
from yoda_stream.models.content.tokenizer import Tokens, compute_quantiles
from yoda_stream.models.history import History
from yoda_stream.models.yoda.item_attributes import select_one_off_categories
from yoda_stream.models.yoda.schema import TOKENS_PER_ITEM, Vocabulary, encode_vocabulary
from yoda_stream.models.yoda.training.catalog_tokens import CatalogTokens, find_shared_tokens
from yoda_stream.models.yoda.training.outcomes import find_repurchased_categories
from yoda_stream.settings.yoda import YodaOptions

_MAX_TOKEN_TRANSITIONS = 200_000
_MAX_SCANNED_EVENTS = 4_000_000
_QUANTILE_SAMPLE_SIZE = 50_000
_PER_ROW_ARRAYS = ("properties", "on_sale", "item_tokens", "prices", "one_off_categories")


class CatalogTables(NamedTuple):
    """What training derives from the catalog."""

    arrays: dict[str, Array]
    """The arrays that the model stores."""
    token_matrix: sparse.csr_array
    """[clicked row count, token count], float32: weighted tokens, of unit length or empty."""

    def reorder_rows(self, old_rows: Int64Array) -> Self:
        """Return the tables in which row r is what row `old_rows[r]` is here.

        `old_rows` may omit rows, and has those without clicks last.
        """
        reordered = {name: self.arrays[name][old_rows] for name in _PER_ROW_ARRAYS}
        clicked_rows = old_rows[old_rows < self.token_matrix.shape[0]]
        return type(self)(self.arrays | reordered, self.token_matrix[clicked_rows])


def embed_catalog(history: History, options: YodaOptions) -> CatalogTables:
    """Return the tables for the catalog of `history`; without tokens unless `options.content`."""
    row_count = len(history.catalog)
    catalog = history.catalog if options.content else CatalogRows.empty(row_count)
    sample = catalog.take_rows(slice(None, None, row_count // _QUANTILE_SAMPLE_SIZE + 1))
    quantiles = compute_quantiles(batch for _, batch in sample.read_batches())
    shared = find_shared_tokens(catalog, quantiles)
    weights = _fit_weights(history, shared)
    shared = shared.take_tokens(np.flatnonzero(weights))
    weights = weights[weights != 0]

    properties = np.zeros((row_count, N_PROPERTIES), np.int8)
    item_tokens = np.full((row_count, TOKENS_PER_ITEM), NO_TOKEN, np.int32)
    # The root of a token's inverse document frequency.
    scales = (weights * np.sqrt(np.log1p(row_count / shared.item_counts))).astype(np.float32)
    matrix = _TokenMatrixBuilder(
        shared.count_row_tokens(row_count)[: history.items.n_clicked], scales
    )
    for rows, tokens in shared.read_batches():
        properties[rows] = project_tokens(tokens, weights)
        item_tokens[rows] = select_top_tokens(tokens, weights, TOKENS_PER_ITEM)
        matrix.add_rows(rows, tokens)
    categories = history.catalog.category_hashes
    repurchased = find_repurchased_categories(history, categories)
    arrays: dict[str, Array] = {
        "properties": properties,
        "on_sale": catalog.is_available.astype(np.uint8),
        "item_tokens": item_tokens,
        "token_weights": weights,
        "vocabulary": encode_vocabulary(Vocabulary(quantiles, shared.names)),
        "prices": history.catalog.prices,
        "one_off_categories": select_one_off_categories(categories, repurchased),
        "repurchased_categories": repurchased,
    }
    return CatalogTables(arrays, matrix.build_matrix())


def _fit_weights(history: History, shared: CatalogTokens) -> Float32Array:
    """Return the weight of each token of `shared`, from the newest transitions of `history`."""
    if not shared.names:
        return np.zeros(0, np.float32)
    ends = _list_transitions(history)
    is_needed = np.zeros(len(history.catalog), bool)
    is_needed[ends] = True
    # The rows are renumbered in the order read. Those without an item share the empty row 0.
    numbers = np.zeros(len(history.catalog), np.int32)
    lengths = [np.zeros(1, np.int64)]
    entries = [np.zeros(0, np.int32)]
    for rows, batch in shared.read_batches():
        indexes = np.flatnonzero(is_needed[rows])
        numbers[rows[indexes]] = sum(map(len, lengths)) + np.arange(len(indexes))
        lengths.append(np.diff(batch.ptr)[indexes])
        entries.append(batch.tokens[expand_spans(batch.ptr[indexes], lengths[-1])])
    ptr = np.append(0, np.cumsum(np.concatenate(lengths)))
    no_degrees = np.zeros(0, np.float32)
    tokens = Tokens(ptr, np.concatenate(entries), no_degrees, shared.names, shared.hashes)
    sources, targets = numbers[ends]
    return fit_token_weights(tokens, sources, targets, shared.item_counts, len(numbers))


def _list_transitions(history: History) -> Int32Array:
    """Return [2, count]: the sources and targets of the newest transitions between two items."""
    start = np.searchsorted(history.event_ptr, len(history.events) - _MAX_SCANNED_EVENTS)
    recent = history.slice_sessions(int(start), history.n_sessions)
    items = recent.events["item"]
    is_transition = items[1:] != items[:-1]
    is_transition[recent.event_ptr[1:-1] - 1] = False
    transitions = np.flatnonzero(is_transition)[-_MAX_TOKEN_TRANSITIONS:]
    return np.stack([items[transitions], items[transitions + 1]])


class _TokenMatrixBuilder:
    """Fills a matrix in place, from batches of rows in any order.

    Row r has at most `max_lengths[r]` tokens, and token t is weighted by `scales[t]`.
    """

    def __init__(self, max_lengths: Int32Array, scales: Float32Array) -> None:
        self._scales = scales
        self._ptr = np.append(0, np.cumsum(max_lengths))
        self._tokens = np.zeros(self._ptr[-1], np.int32)
        self._values = np.zeros(self._ptr[-1], np.float32)

    def add_rows(self, rows: Array, tokens: Tokens) -> None:
        """Store `tokens` as `rows`, except for the rows beyond the matrix."""
        is_stored = rows < len(self._ptr) - 1
        values = tokens.degrees * self._scales[tokens.tokens]
        shape = (len(rows), len(self._scales))
        batch = sparse.csr_array((values, tokens.tokens, tokens.ptr), shape)[is_stored]
        batch.sum_duplicates()
        lengths = np.diff(batch.indptr)
        norms = np.sqrt((batch * batch).sum(axis=1))
        entries = expand_spans(self._ptr[rows[is_stored]], lengths)
        self._tokens[entries] = batch.indices
        self._values[entries] = batch.data / np.repeat(norms, lengths)

    def build_matrix(self) -> sparse.csr_array:
        """Return the matrix, with rows of unit length or empty."""
        ptr = self._ptr.astype(sparse.get_index_dtype(maxval=len(self._values)))
        shape = (len(ptr) - 1, len(self._scales))
        matrix = sparse.csr_array((self._values, self._tokens, ptr), shape)
        matrix.eliminate_zeros()
        return matrix
