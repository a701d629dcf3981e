"""Relates items through whole customer records: the items of all of a person's sessions."""

from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from yoda_stream.kernels.array_types import (
    Float32Array,
    Int8Array,
    Int32Array,
    Int64Array,
    RecordArray,
)
from yoda_stream.kernels.jit import lean_kernel
from yoda_stream.kernels.simd import prefetch
from yoda_stream.kernels.sparse_lists import (
    SparseAccumulator,
    SparseLists,
    add_weight,
    allocate_lists,
    encode_weights,
    trim_lists,
    write_list,
)
from yoda_stream.kernels.top_k import PADDING
from yoda_stream.models.item_stats import EMBEDDING_SCALE
from yoda_stream.models.yoda.serving.feature_layout import N_FACTORS
from yoda_stream.models.yoda.serving.tables import WISH_LIST_LENGTH
from yoda_stream.models.yoda.training.neighbors import InvertedRows, SparseRows, select_top_columns

_MAX_RECORD_LENGTH = 1000  # A longer record is a crawler's, and its pairs are too many to count.
_LENGTH_EXPONENT = -0.5  # Of a record's weight.
_MASS_PRIOR = 0.5
_PREFETCH_DISTANCE = 4
# The linear model is dense, so it covers the commonest items of long records only.
_MIN_LINEAR_RECORD_LENGTH = 20
_MIN_LINEAR_SUPPORT = 8
_MIN_LINEAR_ITEMS = 2 * N_FACTORS
_MAX_LINEAR_ITEMS = 4096
_MAX_LINEAR_RECORDS = 50_000
_RIDGE_FACTOR = 8  # An item's penalty is its own count plus this many times the mean count.
_SUBSPACE_ITERATIONS = 4
_SUBSPACE_OVERSAMPLING = 16


class LinearModel(NamedTuple):
    """An item-to-item ridge regression (EASE; Steck 2019), as a sparse and a low-rank part."""

    lists: SparseLists  # each item's largest positive coefficients, in no order
    factors: Int8Array  # [item count, N_FACTORS]


class Records(NamedTuple):
    """Boolean matrices [person, clicked item], without crawlers."""

    returning: sparse.csr_array
    """Of the persons with several sessions: one session adds nothing to the counts within it."""
    long: sparse.csr_array
    """Of the persons with enough items for the linear model."""


def build_record_matrix(
    event_ptr: Int64Array, events: RecordArray, persons: Int32Array, item_count: int
) -> sparse.csr_array:
    """Return the boolean matrix [person, `item_count`] of the items that each person has events on.

    Session s is `events[event_ptr[s]:event_ptr[s + 1]]`, and belongs to `persons[s]`.
    """
    coordinates = (np.repeat(persons, np.diff(event_ptr)), events["item"])
    shape = (int(persons.max(initial=-1)) + 1, item_count)
    return sparse.csr_array((np.ones(len(events), bool), coordinates), shape)


def select_records(matrix: sparse.csr_array, session_counts: Int64Array) -> Records:
    """Return the useful rows of the record `matrix`, whose persons have `session_counts`."""
    lengths = np.diff(matrix.indptr)
    is_plausible = lengths <= _MAX_RECORD_LENGTH
    return Records(
        returning=matrix[np.flatnonzero(is_plausible & (session_counts > 1))],
        long=matrix[np.flatnonzero(is_plausible & (lengths >= _MIN_LINEAR_RECORD_LENGTH))],
    )


def index_records(records: sparse.csr_array) -> InvertedRows:
    """Return the boolean `records` by person and by item, without values."""
    no_values = np.empty(0, np.float32)
    return InvertedRows._make(
        SparseRows(matrix.indptr.astype(np.int64), np.asarray(matrix.indices, np.int32), no_values)
        for matrix in (records, records.tocsc())
    )


def build_person_lists(records: InvertedRows, items: Int32Array) -> SparseLists:
    """Return P(other item | item) over `records`, for each of `items`."""
    item_count = len(records.postings.ptr) - 1
    lists = allocate_lists(len(items), WISH_LIST_LENGTH)
    _write_person_lists(*records, items, SparseAccumulator.allocate(item_count, item_count), lists)
    return trim_lists(lists)


@lean_kernel
def _write_person_lists(
    records: SparseRows,
    postings: SparseRows,
    items: Int32Array,
    accumulator: SparseAccumulator,
    lists: SparseLists,
) -> None:
    for index, item in enumerate(items):
        slot_count = 1
        mass = _MASS_PRIOR
        for entry in range(postings.ptr[item], postings.ptr[item + 1]):
            if entry + _PREFETCH_DISTANCE < len(postings.indexes):
                prefetch(records.indexes, records.ptr[postings.indexes[entry + _PREFETCH_DISTANCE]])
            person = postings.indexes[entry]
            record = records.indexes[records.ptr[person] : records.ptr[person + 1]]
            weight = len(record) ** _LENGTH_EXPONENT
            mass += weight
            for other in record:
                slot_count = add_weight(accumulator, slot_count, other, weight)
        accumulator.sums[accumulator.slots[item]] = 0
        write_list(accumulator, slot_count, WISH_LIST_LENGTH, 1 / mass, lists, index)


def fit_linear_model(records: sparse.csr_array, seed: int) -> LinearModel:
    """Regress each item of the long `records` on the others; `seed` starts the factorization."""
    item_count = records.shape[1]
    factors = np.zeros((item_count, N_FACTORS), np.int8)
    records = records[:: records.shape[0] // _MAX_LINEAR_RECORDS + 1]
    counts = np.bincount(records.indices, minlength=item_count)
    items = np.argsort(-counts, kind="stable")[:_MAX_LINEAR_ITEMS].astype(np.int32)
    items = np.sort(items[counts[items] >= _MIN_LINEAR_SUPPORT])
    if len(items) < _MIN_LINEAR_ITEMS:
        return LinearModel(SparseLists.empty(item_count), factors)

    weights = np.diff(records.indptr).astype(np.float32) ** _LENGTH_EXPONENT
    records = records[:, items].astype(np.float32)
    gram = (records.T @ (sparse.diags_array(weights) @ records)).toarray()
    diagonal = gram.diagonal().copy()
    penalties = diagonal + _RIDGE_FACTOR * diagonal.mean()
    factors[items] = _factorize_gram_matrix(gram, penalties.mean(), seed)
    np.fill_diagonal(gram, diagonal + penalties)
    inverse = linalg.inv(gram, assume_a="pos", overwrite_a=True, check_finite=False)
    coefficients = np.empty((len(items), len(items) + PADDING), np.float32)
    np.divide(inverse, -inverse.diagonal(), out=coefficients[:, :-PADDING])
    columns, values = select_top_columns(coefficients, WISH_LIST_LENGTH)
    is_filled = values > 0
    lengths = np.zeros(item_count + 1, np.int64)
    lengths[items + 1] = is_filled.sum(axis=1)
    codes = encode_weights(np.minimum(values[is_filled], 1))
    return LinearModel(SparseLists(np.cumsum(lengths), items[columns[is_filled]], codes), factors)


def _factorize_gram_matrix(gram: Float32Array, penalty: float, seed: int) -> Int8Array:
    """Return F such that F @ F.T is proportional to the low-rank part of ridge regression."""
    shape = (len(gram), N_FACTORS + _SUBSPACE_OVERSAMPLING)
    basis = np.random.default_rng(seed).standard_normal(shape, np.float32)
    for _ in range(_SUBSPACE_ITERATIONS):
        basis = np.linalg.qr(gram @ basis).Q
    eigenvalues, rotation = np.linalg.eigh(basis.T @ gram @ basis)
    largest = np.maximum(eigenvalues[-N_FACTORS:], 0)
    factors = basis @ rotation[:, -N_FACTORS:] * np.sqrt(largest / (largest + penalty))
    scale = EMBEDDING_SCALE / np.linalg.norm(factors, axis=1).max()
    return np.array(np.rint(factors * scale), np.int8)
