"""Each item's nearest neighbors, by learned embedding and by catalog tokens, through indexes."""

from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from yoda_stream.kernels.array_types import (
    BoolArray,
    Float32Array,
    Int32Array,
    Int64Array,
    UInt8Array,
)
from yoda_stream.kernels.jit import inline, lean_kernel
from yoda_stream.kernels.simd import prefetch
from yoda_stream.kernels.spans import expand_spans
from yoda_stream.kernels.sparse_lists import (
    SparseAccumulator,
    SparseLists,
    add_weight,
    allocate_lists,
    encode_weights,
    group_by,
    trim_lists,
    write_list,
)
from yoda_stream.kernels.top_k import PADDING, select_top_k
from yoda_stream.models.item_stats import UINT8_SCALE
from yoda_stream.models.yoda.serving.tables import INT32_PER_CACHE_LINE
from yoda_stream.models.yoda.training.clustering import fit_k_means, normalize_rows
from yoda_stream.models.yoda.training.embeddings import INVERSE_TEMPERATURE, POPULARITY_EXPONENT

_EMBEDDING_LIST_LENGTH = 48
_ITEMS_PER_CELL = 96
_MAX_CELLS = 1024
_PROBED_ITEM_COUNT = 1536
_MAX_PROBED_ITEMS = 8192
_QUERY_BLOCK_SIZE = 1024
_POPULARITY_PSEUDOCOUNT = 0.1
_LOGIT_SHIFT = 2 * INVERSE_TEMPERATURE  # Makes every logit positive, as `select_top_k` needs.
_MIN_TOTAL_ODDS = 1e-20
_TEXT_LIST_LENGTH = 32
_POSTING_DEPTH = 96  # A token retrieves this many of its items, the most popular.
_RESCORED_COUNT = 96
_COSINE_EXPONENT = 4
_TEXT_MASS_PRIOR = 0.05
_OFFSET_PREFETCH_DISTANCE = 16
_ROW_PREFETCH_DISTANCE = 8


class SparseRows(NamedTuple):
    """A compressed sparse matrix in the one set of dtypes that kernels are compiled for."""

    ptr: Int64Array
    indexes: Int32Array
    values: Float32Array

    @classmethod
    def from_matrix(cls, matrix: sparse.csr_array | sparse.csc_array) -> Self:
        """Return the rows of a CSR `matrix`, or the columns of a CSC one."""
        return cls(
            matrix.indptr.astype(np.int64),
            matrix.indices.astype(np.int32, copy=False),
            matrix.data.astype(np.float32, copy=False),
        )


class InvertedRows(NamedTuple):
    """A sparse matrix by row and by column."""

    rows: SparseRows
    postings: SparseRows


def select_top_columns(scores: Float32Array, limit: int) -> tuple[Int32Array, Float32Array]:
    """Return the columns and values [row count, `limit`] of each row's best positive `scores`.

    The last PADDING columns of `scores` are scratch. A short row is padded with value 0.
    """
    columns = np.zeros((len(scores), limit), np.int32)
    values = np.zeros((len(scores), limit), np.float32)
    _write_top_columns(scores, np.empty(limit + 1, np.int32), columns, values)
    return columns, values


@lean_kernel
def _write_top_columns(
    scores: Float32Array, selected: Int32Array, columns: Int32Array, values: Float32Array
) -> None:
    for row in range(len(scores)):
        count = select_top_k(scores[row], scores.shape[1] - PADDING, columns.shape[1], selected)
        for rank in range(count):
            columns[row, rank] = selected[rank]
            values[row, rank] = scores[row, selected[rank]]


def build_embedding_lists(
    embeddings: Float32Array, popularity: Float32Array, mask: BoolArray, mass: float, seed: int
) -> SparseLists:
    """Return the likeliest next items of each item that is True in `mask`, in no order.

    An inverted-file index, clustered with `seed`, limits the search of `embeddings` to the cells
    nearest an item's own. A list's weights sum to `mass`, and have `popularity` as their prior.
    """
    item_count = len(embeddings)
    labels = fit_k_means(embeddings, min(item_count // _ITEMS_PER_CELL + 1, _MAX_CELLS), seed)
    ptr, members = group_by(labels, int(labels.max()) + 1)
    cells = np.split(members, ptr[1:-1])
    centers = normalize_rows(np.array([embeddings[cell].sum(axis=0) for cell in cells]))
    sizes = np.diff(ptr)
    biases = _LOGIT_SHIFT + POPULARITY_EXPONENT * np.log(popularity + _POPULARITY_PSEUDOCOUNT)
    items = np.zeros((item_count, _EMBEDDING_LIST_LENGTH), np.int32)
    codes = np.zeros((item_count, _EMBEDDING_LIST_LENGTH), np.uint8)
    for cell, center in zip(cells, centers, strict=True):
        queries = cell[mask[cell]]
        if not len(queries):
            continue
        nearest = np.argsort(-(centers @ center))
        probe_count = np.searchsorted(np.cumsum(sizes[nearest]), _PROBED_ITEM_COUNT) + 1
        keys = np.concatenate([cells[index] for index in nearest[:probe_count]])[:_MAX_PROBED_ITEMS]
        key_vectors = embeddings[keys] * INVERSE_TEMPERATURE
        for start in range(0, len(queries), _QUERY_BLOCK_SIZE):
            block = queries[start : start + _QUERY_BLOCK_SIZE]
            logits = np.empty((len(block), len(keys) + PADDING), np.float32)
            np.add(embeddings[block] @ key_vectors.T, biases[keys], out=logits[:, :-PADDING])
            columns, best_logits = select_top_columns(logits, _EMBEDDING_LIST_LENGTH)
            items[block] = keys[columns]
            is_neighbor = (best_logits > 0) & (items[block] != block[:, None])
            odds = np.exp(best_logits - _LOGIT_SHIFT) * is_neighbor
            totals = np.maximum(odds.sum(axis=1, keepdims=True), _MIN_TOTAL_ODDS)
            codes[block] = encode_weights(odds * (mass / totals)) * is_neighbor
    is_filled = codes > 0
    list_ptr = np.append(0, np.cumsum(is_filled.sum(axis=1)))
    return SparseLists(list_ptr, items[is_filled], codes[is_filled])


def index_tokens(token_matrix: sparse.csr_array) -> InvertedRows:
    """Index `token_matrix`, which has a unit row for each item, the most popular first."""
    columns = token_matrix.tocsc()
    lengths = np.minimum(np.diff(columns.indptr), _POSTING_DEPTH)
    entries = expand_spans(columns.indptr[:-1], lengths)
    postings = SparseRows(
        np.append(0, np.cumsum(lengths)),
        columns.indices[entries].astype(np.int32),
        columns.data[entries].astype(np.float32),
    )
    return InvertedRows(SparseRows.from_matrix(token_matrix), postings)


def build_text_lists(
    tokens: InvertedRows, popularity: Float32Array, items: Int32Array
) -> SparseLists:
    """Return the best matches of each of `items`, by their cosine in `tokens` and `popularity`."""
    item_count = len(tokens.rows.ptr) - 1
    lists = allocate_lists(len(items), _TEXT_LIST_LENGTH)
    _write_text_lists(
        *tokens,
        popularity[:item_count] ** POPULARITY_EXPONENT,
        items,
        np.zeros(len(tokens.postings.ptr), np.float32),
        SparseAccumulator.allocate(item_count, item_count),
        lists,
    )
    return trim_lists(lists)


def compute_text_cosines(tokens: InvertedRows, lists: SparseLists, items: Int32Array) -> UInt8Array:
    """Return, for each entry of the `lists` of `items`, its cosine with that item in `tokens`."""
    cosines = np.zeros(len(lists.items), np.uint8)
    dense_row = np.zeros(len(tokens.postings.ptr), np.float32)
    if len(tokens.rows.indexes):
        _write_cosines(tokens.rows, lists, items, dense_row, cosines)
    return cosines


@inline
def _prefetch_row(tokens: SparseRows, item: int) -> None:
    start = tokens.ptr[item]
    prefetch(tokens.indexes, start)
    prefetch(tokens.indexes, start + INT32_PER_CACHE_LINE - 1)
    prefetch(tokens.values, start)
    prefetch(tokens.values, start + INT32_PER_CACHE_LINE - 1)


@inline
def _scatter_row(tokens: SparseRows, item: int, scale: float, dense_row: Float32Array) -> None:
    for entry in range(tokens.ptr[item], tokens.ptr[item + 1]):
        dense_row[tokens.indexes[entry]] = scale * tokens.values[entry]


@inline
def _multiply_row(tokens: SparseRows, item: int, dense_row: Float32Array) -> np.float32:
    product = np.float32(0)
    for entry in range(np.uint64(tokens.ptr[item]), np.uint64(tokens.ptr[item + 1])):
        product += dense_row[np.uint32(tokens.indexes[entry])] * tokens.values[entry]
    return product


@lean_kernel
def _write_text_lists(
    tokens: SparseRows,
    postings: SparseRows,
    priors: Float32Array,
    items: Int32Array,
    dense_row: Float32Array,
    accumulator: SparseAccumulator,
    lists: SparseLists,
) -> None:
    for index, item in enumerate(items):
        slot_count = 1
        for entry in range(tokens.ptr[item], tokens.ptr[item + 1]):
            token = tokens.indexes[entry]
            for posting in range(
                np.uint64(postings.ptr[token]), np.uint64(postings.ptr[token + 1])
            ):
                product = tokens.values[entry] * postings.values[posting]
                slot_count = add_weight(accumulator, slot_count, postings.indexes[posting], product)
        accumulator.sums[accumulator.slots[item]] = 0
        count = select_top_k(accumulator.sums, slot_count, _RESCORED_COUNT, accumulator.kept)
        for kept_slot in accumulator.kept[:count]:
            _prefetch_row(tokens, accumulator.items[kept_slot])
            prefetch(priors, accumulator.items[kept_slot])
        for slot in range(slot_count):
            accumulator.sums[slot] = 0
        _scatter_row(tokens, item, 1.0, dense_row)
        mass = _TEXT_MASS_PRIOR
        for kept_slot in accumulator.kept[:count]:
            other = accumulator.items[kept_slot]
            cosine = _multiply_row(tokens, other, dense_row)
            accumulator.sums[kept_slot] = cosine**_COSINE_EXPONENT * priors[other]
            mass += accumulator.sums[kept_slot]
        _scatter_row(tokens, item, 0.0, dense_row)
        write_list(accumulator, slot_count, _TEXT_LIST_LENGTH, 1 / mass, lists, index)


@lean_kernel
def _write_cosines(
    tokens: SparseRows,
    lists: SparseLists,
    items: Int32Array,
    dense_row: Float32Array,
    cosines: UInt8Array,
) -> None:
    for index, item in enumerate(items):
        _scatter_row(tokens, item, 1.0, dense_row)
        for entry in range(lists.ptr[index], lists.ptr[index + 1]):
            if entry + _OFFSET_PREFETCH_DISTANCE < len(lists.items):
                prefetch(tokens.ptr, lists.items[entry + _OFFSET_PREFETCH_DISTANCE])
                _prefetch_row(tokens, lists.items[entry + _ROW_PREFETCH_DISTANCE])
            cosine = _multiply_row(tokens, lists.items[entry], dense_row)
            cosines[entry] = np.uint8(UINT8_SCALE * min(float(cosine), 1.0))
        _scatter_row(tokens, item, 0.0, dense_row)
