"""Converts the arrays of a `yoda` model from an earlier layout to the current one."""

import dataclasses

import numpy as np

from yoda_stream.errors import ModelError
from yoda_stream.kernels.array_types import Float32Array
from yoda_stream.models.model import Model
from yoda_stream.models.yoda.schema import LAYOUT_VERSION, create_blank_arrays
from yoda_stream.models.yoda.serving.aggregator import (
    BIAS_ROW,
    CONTEXT_ROW,
    N_HIDDEN,
    OUTPUT_ROW,
    WEIGHTS_SHAPE,
)
from yoda_stream.models.yoda.serving.feature_layout import (
    N_AFFINITIES,
    N_DENSE_FEATURES,
    N_FEATURES,
    CandidateFeature,
    ContextFeature,
)

_LAYOUT_2_ARRAYS = (
    "layout_version",
    "heads",
    "learned_embeddings",
    "factors",
    "outcome_stats",
    "prices",
    "one_off_categories",
    "repurchased_categories",
)
_LAYOUT_1_CONTEXT = (
    *range(ContextFeature.NEWEST_SHORT_TERM_COUNT),
    ContextFeature.PREVIOUS_ATTENTION,
    ContextFeature.PREVIOUS_RECENCY,
    *range(ContextFeature.PREVIOUS_REPETITION, ContextFeature.PREVIOUS_ATTENTION),
)
# For each row of an aggregator in layout 1, its row in the current layout.
_LAYOUT_1_ROWS = [
    *range(CandidateFeature.NEWEST_LEARNED),
    *range(N_DENSE_FEATURES, N_FEATURES),
    *(CONTEXT_ROW + feature for feature in _LAYOUT_1_CONTEXT),
    BIAS_ROW,
    OUTPUT_ROW,
]


def migrate_model(model: Model) -> Model:
    """Return `model` with arrays in the current layout; raise `ModelError` for a newer layout.

    Layout 1 stores no version. Its aggregators serve every strategy and objective, and the inputs
    that it lacks get zero weights, so a session without a profile keeps its list.
    """
    if "layout_version" in model.arrays:
        version = int(model.require_array("layout_version", np.int32, (1,))[0])
        if version != LAYOUT_VERSION:
            raise ModelError(
                f"model array 'layout_version' is {version}, but this release reads up to "
                f"{LAYOUT_VERSION}; upgrade yoda-stream"
            )
        return model
    blank_arrays = create_blank_arrays(model.items.n_rows, model.items.n_clicked)
    arrays = model.arrays | {name: blank_arrays[name] for name in _LAYOUT_2_ARRAYS}
    entry_count = len(model.require_array("fine.items", np.int32, (None,)))
    arrays["fine.affinities"] = np.zeros((entry_count, N_AFFINITIES), np.uint8)
    names = ("aggregator", "trend_aggregator")
    arrays["heads"][:] = [_read_layout_1_weights(model, name) for name in names]
    return dataclasses.replace(model, arrays=arrays)


def _read_layout_1_weights(model: Model, name: str) -> Float32Array:
    weights = np.zeros(WEIGHTS_SHAPE, np.float32)
    weights[_LAYOUT_1_ROWS] = model.require_array(name, np.float32, (len(_LAYOUT_1_ROWS), N_HIDDEN))
    return weights
