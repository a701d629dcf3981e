"""The arrays of a `yoda` model, and the checks that make them safe for kernels to read."""

from enum import IntEnum
from typing import NamedTuple

import msgspec
import numpy as np

from yoda_stream.errors import ModelError
from yoda_stream.kernels.array_types import Array, Float32Array, UInt8Array
from yoda_stream.kernels.sparse_lists import SparseLists
from yoda_stream.models.content.embedding import HIGHEST_TERM, N_PROPERTIES, NO_TOKEN
from yoda_stream.models.content.tokenizer import Quantiles
from yoda_stream.models.cooccurrence import CHANNELS
from yoda_stream.models.item_stats import N_EMBEDDING_DIMENSIONS, N_ITEM_STATS
from yoda_stream.models.model import Model
from yoda_stream.models.scorer import NO_CLUSTER
from yoda_stream.models.stored_lists import to_named_arrays
from yoda_stream.models.yoda.item_attributes import MAX_PRICE
from yoda_stream.models.yoda.serving.aggregator import OUTPUT_ROW, WEIGHTS_SHAPE
from yoda_stream.models.yoda.serving.classification import CLUSTERS_PER_CELL, PLANES
from yoda_stream.models.yoda.serving.feature_layout import (
    N_AFFINITIES,
    N_FACTORS,
    N_LEARNED_DIMENSIONS,
    N_OUTCOME_STATS,
    CandidateFeature,
)

LAYOUT_VERSION = 2
TOKENS_PER_ITEM = 4


class Horizon(IntEnum):
    """The first axis of the array `heads`: what an aggregator predicts."""

    SESSION = 0
    NEXT_VISIT = 1


class Target(IntEnum):
    """The second axis of `heads`. Its third is 0 without trends, and 1 with them."""

    CLICK = 0
    PURCHASE = 1


HEADS_SHAPE = (len(Horizon), len(Target), 2, *WEIGHTS_SHAPE)

_TERM_BOUNDS = (-HIGHEST_TERM, HIGHEST_TERM + 1)
_CELL_MEAN_BOUNDS = (0, 16)
_TOKEN_WEIGHT_BOUNDS = (0, 100)
_AGGREGATOR_BOUNDS = (-10_000, 10_000)
# The weights of the default aggregator's only hidden unit, by row.
_DEFAULT_WEIGHTS = {
    CandidateFeature.RETRIEVAL_SCORE: 3,
    CandidateFeature.RECENT_COUNT: 0.3,
    CandidateFeature.SHORT_TERM_COUNT: 0.5,
    CandidateFeature.NEWEST_PROPERTY_SIMILARITY: 0.1,
    OUTPUT_ROW: 3,
}


class Vocabulary(msgspec.Struct):
    """With the array `token_weights`, what is needed to embed an item added after training."""

    quantiles: Quantiles = {}
    token_names: list[str] = []


class _ArraySpec(NamedTuple):
    dtype: type[np.generic]
    shape: tuple[int, ...]
    bounds: tuple[int, int] | None = None


def _build_specs(
    row_count: int,
    clicked_count: int = 0,
    cluster_count: int = 0,
    pair_count: int = 0,
    token_count: int = 0,
    repurchased_count: int = 0,
) -> dict[str, _ArraySpec]:
    """Return the specification of each dense array, by its name in the model format."""
    cell_shape = (clicked_count + pair_count, CLUSTERS_PER_CELL)
    return {
        "cluster_sizes": _ArraySpec(np.int32, (cluster_count,)),
        "cell_pairs": _ArraySpec(np.int64, (pair_count,)),
        "cell_clusters": _ArraySpec(np.int32, cell_shape, (NO_CLUSTER, cluster_count)),
        "cell_means": _ArraySpec(np.float32, (*cell_shape, PLANES), _CELL_MEAN_BOUNDS),
        # Item statistics and item embeddings.
        "traits": _ArraySpec(np.uint8, (clicked_count, N_ITEM_STATS)),
        "directions": _ArraySpec(np.int8, (clicked_count, N_EMBEDDING_DIMENSIONS)),
        "favourites": _ArraySpec(np.int8, (clicked_count, N_PROPERTIES), _TERM_BOUNDS),
        "properties": _ArraySpec(np.int8, (row_count, N_PROPERTIES), _TERM_BOUNDS),
        "on_sale": _ArraySpec(np.uint8, (row_count,)),
        "item_tokens": _ArraySpec(np.int32, (row_count, TOKENS_PER_ITEM), (NO_TOKEN, token_count)),
        "token_weights": _ArraySpec(np.float32, (token_count,), _TOKEN_WEIGHT_BOUNDS),
        "learned_embeddings": _ArraySpec(np.int8, (clicked_count, N_LEARNED_DIMENSIONS)),
        "factors": _ArraySpec(np.int8, (clicked_count, N_FACTORS)),
        "outcome_stats": _ArraySpec(np.uint8, (clicked_count, N_OUTCOME_STATS)),
        "prices": _ArraySpec(np.float32, (row_count,), (0, 2 * MAX_PRICE)),
        "one_off_categories": _ArraySpec(np.uint64, (row_count,)),
        "repurchased_categories": _ArraySpec(np.uint64, (repurchased_count,)),
        "heads": _ArraySpec(np.float32, HEADS_SHAPE, _AGGREGATOR_BOUNDS),
    }


def check_arrays(model: Model) -> None:
    """Raise `ModelError` if a dense array of `model` has the wrong dtype, shape or range."""
    specs = _build_specs(
        model.items.n_rows,
        model.items.n_clicked,
        cluster_count=len(model.require_array("cluster_sizes", np.int32, (None,))),
        pair_count=len(model.require_array("cell_pairs", np.int64, (None,))),
        token_count=len(model.require_array("token_weights", np.float32, (None,))),
        repurchased_count=len(model.require_array("repurchased_categories", np.uint64, (None,))),
    )
    for name, spec in specs.items():
        model.require_array(name, *spec)
    entry_count = len(model.require_array("fine.items", np.int32, (None,)))
    model.require_array("fine.channels", np.uint8, (entry_count, CHANNELS))
    model.require_array("fine.affinities", np.uint8, (entry_count, N_AFFINITIES))


def encode_vocabulary(vocabulary: Vocabulary) -> UInt8Array:
    """Return `vocabulary` as the bytes of its JSON."""
    return np.frombuffer(bytearray(msgspec.json.encode(vocabulary)), np.uint8)


def read_vocabulary(model: Model) -> Vocabulary:
    """Decode the vocabulary of `model`; raise `ModelError` if it is invalid."""
    encoded = model.require_array("vocabulary", np.uint8, (None,))
    try:
        vocabulary = msgspec.json.decode(encoded.data, type=Vocabulary)
    except msgspec.DecodeError as error:
        raise ModelError(f"model array 'vocabulary' cannot be read: {error}") from error
    token_count = len(model.arrays["token_weights"])
    if len(vocabulary.token_names) != token_count:
        raise ModelError(
            f"model array 'vocabulary' has {len(vocabulary.token_names)} token names, "
            f"but 'token_weights' has {token_count} entries"
        )
    for field, quantiles in vocabulary.quantiles.items():
        if not quantiles:
            raise ModelError(f"model array 'vocabulary' has no quantiles for attribute {field!r}")
    return vocabulary


def create_default_aggregator() -> Float32Array:
    """Return the weights for a model with too few examples: mostly the retrieval score."""
    weights = np.zeros(WEIGHTS_SHAPE, np.float32)
    for row, weight in _DEFAULT_WEIGHTS.items():
        weights[row, 0] = weight
    return weights


def create_blank_arrays(row_count: int, clicked_count: int = 0) -> dict[str, Array]:
    """Return the neutral arrays of a model of `row_count` items, `clicked_count` with clicks."""
    specs = _build_specs(row_count, clicked_count)
    arrays: dict[str, Array] = {
        name: np.zeros(spec.shape, spec.dtype) for name, spec in specs.items()
    }
    arrays["heads"][:] = create_default_aggregator()
    arrays["item_tokens"][:] = NO_TOKEN
    for name in ("fine", "broad", "broad_content"):
        arrays |= to_named_arrays(name, SparseLists.empty(0))
    return arrays | {
        "fine.channels": np.zeros((0, CHANNELS), np.uint8),
        "vocabulary": encode_vocabulary(Vocabulary()),
        "fine.affinities": np.zeros((0, N_AFFINITIES), np.uint8),
        "layout_version": np.array([LAYOUT_VERSION], np.int32),
    }
