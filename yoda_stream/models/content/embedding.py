"""Weights tokens and projects them onto fuzzy item properties.

Sampling bits from one-hot tokens would put nearly all items in one FLSH bucket, so tokens are
projected onto dense properties: the 64 bits of a token's hash give its sign in each one.
"""

import numpy as np

from yoda_stream.kernels.array_types import (
    Float32Array,
    Float64Array,
    Int8Array,
    Int32Array,
    Int64Array,
    UInt8Array,
)
from yoda_stream.kernels.jit import inline, lean_kernel
from yoda_stream.kernels.simd import load_vector, maximum, minimum, store_vector, sum_lanes, zeros
from yoda_stream.models.content.tokenizer import Tokens, hash_names

N_PROPERTIES = 64
HIGHEST_TERM = 7
"""Terms run from -7 (very low) through 0 (neutral) to 7 (very high)."""
SQUARED_NORM = 512.0
"""The squared norm of every item's term vector, before rounding."""
NO_TOKEN = -1

_BYTE_BITS = 8
_HASH_BYTES = N_PROPERTIES // _BYTE_BITS
_BYTE_VALUES = np.arange(256, dtype=np.uint8)[:, None]
_SIGNS_BY_BYTE = (2.0 * np.unpackbits(_BYTE_VALUES, axis=1) - 1).astype(np.float32)
# Pseudo-counts that smooth a field's retention rate, and a token's rate toward its field's.
_FIELD_PRIOR_RETAINED = 5
_FIELD_PRIOR_COUNT = 10
_TOKEN_PRIOR_COUNT = 20
_EPSILON = 1e-12


def fit_token_weights(
    tokens: Tokens,
    sources: Int32Array,
    targets: Int32Array,
    item_counts: Int64Array,
    row_count: int,
) -> Float32Array:
    """Weight each of `tokens` by how much more often than chance a transition retains it.

    `sources[n] -> targets[n]` are transitions between different items of `tokens`. `item_counts`
    of a catalog's `row_count` items have each token. A token that does not predict the target gets
    0. The retention rate of a rare token is smoothed toward that of its field.
    """
    source_counts, retained_counts, target_counts = np.zeros((3, len(tokens.names)))
    _count_transitions(
        tokens.ptr, tokens.tokens, sources, targets, source_counts, retained_counts, target_counts
    )
    base_rate = (target_counts + item_counts) / (len(sources) + row_count + 1)
    field_hashes = hash_names([name.partition(":")[0] for name in tokens.names])
    _, fields = np.unique(field_hashes, return_inverse=True)
    field_counts = np.bincount(fields, source_counts)
    field_retained = np.bincount(fields, retained_counts)
    field_rate = (field_retained + _FIELD_PRIOR_RETAINED) / (field_counts + _FIELD_PRIOR_COUNT)
    prior_retained = _TOKEN_PRIOR_COUNT * field_rate[fields]
    rate = (retained_counts + prior_retained) / (source_counts + _TOKEN_PRIOR_COUNT)
    weights: Float64Array = np.sqrt(rate * np.log(np.maximum(rate / base_rate, 1)))
    return weights.astype(np.float32)


@lean_kernel
def _count_transitions(
    ptr: Int64Array,
    tokens: Int32Array,
    sources: Int32Array,
    targets: Int32Array,
    source_counts: Float64Array,
    retained_counts: Float64Array,
    target_counts: Float64Array,
) -> None:
    """Count for each token the transitions whose source, both ends, or target has it."""
    for transition in range(len(sources)):
        target_tokens = tokens[ptr[targets[transition]] : ptr[targets[transition] + 1]]
        for token in target_tokens:
            target_counts[token] += 1
        for token in tokens[ptr[sources[transition]] : ptr[sources[transition] + 1]]:
            source_counts[token] += 1
            for target_token in target_tokens:
                retained_counts[token] += target_token == token  # Branch-free.


def select_top_tokens(tokens: Tokens, weights: Float32Array, limit: int) -> Int32Array:
    """Return [item count, `limit`]: each item's `tokens` by descending degree times `weights`.

    Rows are padded with NO_TOKEN.
    """
    top_tokens = np.full((len(tokens.ptr) - 1, limit), NO_TOKEN, np.int32)
    strengths = tokens.degrees * weights[tokens.tokens]
    _write_top_tokens(tokens.ptr, tokens.tokens, strengths, top_tokens)
    return top_tokens


@lean_kernel
def _write_top_tokens(
    ptr: Int64Array, tokens: Int32Array, strengths: Float32Array, top_tokens: Int32Array
) -> None:
    for item in range(len(top_tokens)):
        for rank in range(min(top_tokens.shape[1], ptr[item + 1] - ptr[item])):
            best = ptr[item]
            for entry in range(ptr[item], ptr[item + 1]):
                best = entry if strengths[entry] > strengths[best] else best
            top_tokens[item, rank] = tokens[best] if strengths[best] > 0 else NO_TOKEN
            strengths[best] = 0


def project_tokens(tokens: Tokens, weights: Float32Array) -> Int8Array:
    """Return the terms [item count, N_PROPERTIES] of `tokens`, given each token's `weights`.

    An item without a weighted token is neutral in every property.
    """
    terms = np.zeros((len(tokens.ptr) - 1, N_PROPERTIES), np.int8)
    hash_bytes = tokens.hashes.astype("<u8", copy=False).view(np.uint8)
    strengths = tokens.degrees * weights[tokens.tokens]
    sums = np.zeros(N_PROPERTIES, np.float32)
    _write_terms(tokens.ptr, tokens.tokens, strengths, hash_bytes, sums, terms)
    return terms


@lean_kernel
def _write_terms(
    ptr: Int64Array,
    tokens: Int32Array,
    strengths: Float32Array,
    hash_bytes: UInt8Array,
    sums: Float32Array,
    terms: Int8Array,
) -> None:
    for item in range(len(terms)):
        store_vector(sums, 0, zeros(N_PROPERTIES))
        for entry in range(ptr[item], ptr[item + 1]):
            for byte_index in range(_HASH_BYTES):
                byte = np.int64(hash_bytes[_HASH_BYTES * tokens[entry] + byte_index])
                signs = load_vector(_SIGNS_BY_BYTE, _BYTE_BITS * byte, _BYTE_BITS)
                offset = _BYTE_BITS * byte_index
                updated = load_vector(sums, offset, _BYTE_BITS) + signs * strengths[entry]
                store_vector(sums, offset, updated)
        values = load_vector(sums, 0, N_PROPERTIES)
        values *= np.sqrt(SQUARED_NORM / (sum_lanes(values * values) + _EPSILON))
        store_vector(sums, 0, maximum(minimum(values, HIGHEST_TERM), -HIGHEST_TERM))
        for index in range(N_PROPERTIES):
            terms[item, index] = round(sums[index])


@inline
def compute_match(properties: Int8Array, item: int, query_terms: Int8Array) -> float:
    """Return the similarity of row `item` of `properties` to `query_terms` [N_PROPERTIES].

    It is 1 for identical terms and 0 for orthogonal ones.
    """
    item_terms = load_vector(properties, item * N_PROPERTIES, N_PROPERTIES)
    difference = item_terms - load_vector(query_terms, 0, N_PROPERTIES)
    return float(max(1 - sum_lanes(difference * difference) / (2 * SQUARED_NORM), 0))
