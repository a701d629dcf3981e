"""Accuracy metrics, with confidence intervals that allow for correlation within a session."""

import math

import numpy as np

from yoda_stream.evaluation.report import Estimate
from yoda_stream.kernels.array_types import (
    Array,
    Float64Array,
    Int32Array,
    Int64Array,
)

_Z_95 = 1.959964
_MIN_VARIANCE = 1e-18


def estimate_mean(values: Float64Array, sessions: Array) -> Estimate:
    """Return the mean of `values`, from 0 to 1, with a Wilson interval.

    `sessions` holds the session of each value. The effective sample size is the number of
    independent trials that would vary as much as the session totals do.
    """
    mean = float(values.mean())
    residuals = np.bincount(np.unique(sessions, return_inverse=True)[1], values - mean)
    n_sessions = len(residuals)
    variance = float(residuals @ residuals) * n_sessions / max(n_sessions - 1, 1) / len(values) ** 2
    n_effective = mean * (1 - mean) / variance if variance > _MIN_VARIANCE else n_sessions
    center = (mean + _Z_95**2 / (2 * n_effective)) / (1 + _Z_95**2 / n_effective)
    half_width = (
        _Z_95
        * math.sqrt(mean * (1 - mean) / n_effective + _Z_95**2 / (4 * n_effective * n_effective))
        / (1 + _Z_95**2 / n_effective)
    )
    return Estimate(
        mean, max(min(center - half_width, mean), 0.0), min(max(center + half_width, mean), 1.0)
    )


def compute_next_click_metrics(ranks: Int32Array, sessions: Array) -> dict[str, Estimate]:
    """Return HR, MRR and NDCG for 1-based `ranks` (0 is a miss), clustered by `sessions`."""
    is_hit = ranks > 0
    positions = np.maximum(ranks, 1).astype(np.float64)
    gains = {
        "hr": is_hit.astype(np.float64),
        "mrr": is_hit / positions,
        "ndcg": is_hit / np.log2(positions + 1),
    }
    return {name: estimate_mean(values, sessions) for name, values in gains.items()}


def compute_top_n_metrics(
    hits: Float64Array, n_hidden: Int64Array, top: int
) -> dict[str, Estimate]:
    """Return precision, recall and F1, averaged over customers as in Sarwar et al.

    `hits` and `n_hidden` hold each customer's counts. A short list still counts as `top` items.
    """
    ratios = {"precision": hits / top, "recall": hits / n_hidden, "f1": 2 * hits / (top + n_hidden)}
    return {name: estimate_mean(values, np.arange(len(hits))) for name, values in ratios.items()}


def compute_popularity_bias(recommended: Array, targets: Array) -> float | None:
    """Return the mean of the popularities `recommended` over that of `targets`, if defined."""
    return (
        float(recommended.mean() / targets.mean()) if len(recommended) and targets.any() else None
    )
