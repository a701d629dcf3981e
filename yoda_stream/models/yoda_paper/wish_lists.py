"""Cluster wish-lists by the formulas of Shahabi et al. 2001, section 4.2, unrepaired.

Fuzzy terms are numbered from 1 (Low) to `n_terms` (High), and term t stands for t / n_terms.
`terms[item, property]` is int8, and lower rows are more popular items.
"""

from typing import NamedTuple, Self

import numpy as np

from yoda_stream.kernels.array_types import (
    Array,
    Float32Array,
    Float64Array,
    Int8Array,
    Int64Array,
)
from yoda_stream.models.content.fagin import MAXIMUM, run_a0
from yoda_stream.models.content.flsh import HashTables, index_items, sample_bits

_N_TABLES = 4
_BUCKET_SIZE = 16
_MAX_BITS = 12


def vote_by_mode(terms: Int8Array, browse_list: Array, n_terms: int) -> Array:
    """Return each property's mode in the rows `browse_list` of `terms`.

    Terms range from 1 to `n_terms`; ties go to the higher term.
    """
    browsed = terms[browse_list]
    counts = [np.count_nonzero(browsed == term, axis=0) for term in range(n_terms, 0, -1)]
    favorites: Array = n_terms - np.argmax(counts, axis=0)
    return favorites


def compute_group_grades(terms: Int8Array, favorites: Array, n_terms: int) -> Array:
    """Return E[f, item]: f times the item's highest of `terms` among properties favored at f.

    `favorites` holds a term from 1 to `n_terms` for each property. An item's preference value is
    the maximum of its column.
    """
    products = [
        favorite * terms[:, favorites == favorite].max(axis=1).astype(np.float32)
        for favorite in np.unique(favorites).tolist()
    ]
    grades: Float32Array = np.array(products) / np.float32(n_terms**2)
    return grades


def select_top_by_a0(grades: Float32Array, limit: int) -> tuple[Array, Array]:
    """Return the `limit` columns of `grades` with the highest maxima, and those maxima.

    Ties go to the lower column.
    """
    n_items = grades.shape[1]
    orders = np.argsort(-grades, axis=1, kind="stable").astype(np.int32)
    access_counts = np.zeros(n_items, np.int32)
    seen_items = np.zeros(n_items, np.int32)
    maxima = np.zeros(n_items, np.float32)
    n_seen = run_a0(orders, grades, n_items, limit, MAXIMUM, access_counts, seen_items, maxima)
    best = np.lexsort((seen_items[:n_seen], -maxima[:n_seen]))[:limit]
    return seen_items[best], maxima[best]


class BucketIndex(NamedTuple):
    """FLSH tables, with the centroid of each non-empty bucket."""

    tables: HashTables
    nonempty_buckets: Int64Array
    centroids: Float64Array

    @classmethod
    def build(cls, terms: Int8Array, n_terms: int, seed: int) -> Self:
        """Hash the rows of `terms`, from 1 to `n_terms`, on bits sampled with `seed`."""
        n_bits = min(max(len(terms) // _BUCKET_SIZE, 2).bit_length() - 1, _MAX_BITS)
        bits = sample_bits(_N_TABLES, n_bits, terms.shape[1], range(1, n_terms), seed)
        tables = index_items(bits, terms, np.arange(len(terms), dtype=np.int32))
        sizes = np.diff(tables.ptr)
        nonempty_buckets = np.flatnonzero(sizes)
        sums = [
            np.add.reduceat(column[tables.members], tables.ptr[nonempty_buckets], dtype=np.int64)
            for column in np.ascontiguousarray(terms.T)
        ]
        return cls(tables, nonempty_buckets, np.transpose(sums) / sizes[nonempty_buckets, None])

    def fetch_items(self, favorites: Array, limit: int) -> Array:
        """Return the items of the best buckets for `favorites`, until there are `limit` or more.

        Buckets are ranked by the paper's D, in which w(f) > d * w(f - 1) for d properties.
        """
        weights = (len(favorites) + 1.0) ** (favorites - favorites.max())
        matches = self.centroids @ (weights * favorites)
        ptr = self.tables.ptr
        members = self.tables.members
        item_set: set[int] = set()
        for _ in range(len(self.nonempty_buckets)):
            best_index = matches.argmax()
            bucket = self.nonempty_buckets[best_index]
            matches[best_index] = 0
            item_set.update(members[ptr[bucket] : ptr[bucket + 1]][:limit].tolist())
            if len(item_set) >= limit:
                break
        return np.sort(np.fromiter(item_set, np.int32, len(item_set)))


def build_wish_list(
    terms: Int8Array,
    buckets: BucketIndex,
    favorites: Array,
    n_terms: int,
    cut_off: int,
    n_fetched: int,
) -> tuple[Array, Array]:
    """Return the best `cut_off` items for `favorites`, and their preference values.

    Only the `n_fetched` or more rows of `terms` (from 1 to `n_terms`) that `buckets` yields are
    graded.
    """
    fetched = buckets.fetch_items(favorites, n_fetched)
    best, preferences = select_top_by_a0(
        compute_group_grades(terms[fetched], favorites, n_terms), cut_off
    )
    return fetched[best], preferences
