"""PV voting: the items that a cluster browsed elect its favorite value of each property."""

import numpy as np

from yoda_stream.kernels.array_types import Float32Array, Int8Array, Int32Array
from yoda_stream.kernels.jit import inline, lean_kernel
from yoda_stream.kernels.simd import exceeds, load_vector, maximum, prefetch, store_vector, zeros
from yoda_stream.kernels.sparse_lists import DECODED, SparseLists
from yoda_stream.models.content.embedding import HIGHEST_TERM, N_PROPERTIES

_TERM_COUNT = 2 * HIGHEST_TERM + 1
_MAX_VOTERS = 16
_BANDWIDTH = 3.0  # Terms are fuzzy: a vote also supports the terms less than this far from it.
_BASELINE_SAMPLE_SIZE = 4096
_BASELINE_WEIGHT = 0.5  # At 1, every close vote would elect an extreme term.
_EPSILON = 1e-9


def vote_on_properties(
    browsed: SparseLists,
    properties: Int8Array,
    self_weight: float,
    clusters: Int32Array | None = None,
) -> Int8Array:
    """Return [cluster count, N_PROPERTIES]: the terms with most support above the catalog's.

    Each item in a cluster's `browsed` list votes for its `properties` with its weight. In fine
    cluster k, item k has the fraction `self_weight` of all votes. Only `clusters` vote, if given.
    """
    if clusters is None:
        clusters = np.arange(len(browsed.ptr) - 1, dtype=np.int32)
    sample = properties[:: len(properties) // _BASELINE_SAMPLE_SIZE + 1].astype(np.float32)
    terms = np.arange(-HIGHEST_TERM, HIGHEST_TERM + 1, dtype=np.float32)[:, None, None]
    support = np.maximum(1 - ((sample - terms) / _BANDWIDTH) ** 2, 0)
    baseline = (_BASELINE_WEIGHT * support.sum(axis=1) / max(len(sample), 1)).astype(np.float32)
    favorites = np.zeros((len(clusters), N_PROPERTIES), np.int8)
    votes = np.empty_like(baseline)
    _elect_terms(browsed, clusters, properties, self_weight, baseline, votes, favorites)
    return favorites


@inline
def _add_votes(properties: Int8Array, item: int, weight: float, votes: Float32Array) -> None:
    item_terms = load_vector(properties, item * N_PROPERTIES, N_PROPERTIES)
    for term_index in range(_TERM_COUNT):
        distance = (item_terms - (term_index - HIGHEST_TERM)) * (1 / _BANDWIDTH)
        support = maximum(distance * distance * -1 + 1, 0)
        offset = term_index * N_PROPERTIES
        store_vector(votes, offset, load_vector(votes, offset, N_PROPERTIES) + support * weight)


@lean_kernel
def _elect_terms(
    browsed: SparseLists,
    clusters: Int32Array,
    properties: Int8Array,
    self_weight: float,
    baseline: Float32Array,
    votes: Float32Array,
    favorites: Int8Array,
) -> None:
    """Write `favorites`. `baseline` and the scratch `votes` are [_TERM_COUNT, N_PROPERTIES]."""
    for index, cluster in enumerate(clusters):
        start = browsed.ptr[cluster]
        stop = min(browsed.ptr[cluster + 1], start + _MAX_VOTERS)
        total_weight = _EPSILON
        for entry in range(start, stop):
            total_weight += DECODED[browsed.weights[entry]]
            prefetch(properties, browsed.items[entry] * N_PROPERTIES)
        for offset in range(0, votes.size, N_PROPERTIES):
            store_vector(votes, offset, load_vector(baseline, offset, N_PROPERTIES) * -1)
        if self_weight:
            _add_votes(properties, cluster, self_weight if stop > start else 1.0, votes)
        for entry in range(start, stop):
            weight = (1 - self_weight) * DECODED[browsed.weights[entry]] / total_weight
            _add_votes(properties, browsed.items[entry], weight, votes)
        best_terms = zeros(N_PROPERTIES)
        best_lift = zeros(N_PROPERTIES)
        for term_index in range(_TERM_COUNT):  # An argmax in each lane.
            lift = load_vector(votes, term_index * N_PROPERTIES, N_PROPERTIES)
            best_terms -= exceeds(lift, best_lift) * (best_terms - (term_index - HIGHEST_TERM))
            best_lift = maximum(best_lift, lift)
        store_vector(favorites, index * N_PROPERTIES, best_terms)
