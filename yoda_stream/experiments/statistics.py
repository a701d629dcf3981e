"""Confidence sequences: intervals that hold at all times at once, however often one looks.

They are the asymptotic confidence sequences of Waudby-Smith, Arbour, Sinha, Kennedy and Ramdas
(arXiv:2103.06476): a normal interval whose critical value follows the normal mixture boundary.
Each is a score interval, so it is also defined for an arm in which nobody has bought.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import msgspec
import numpy as np

from yoda_stream.kernels.array_types import Array, Float64Array

ALPHA = 0.05
MISMATCH_ALPHA = 0.001
CAPPED_FRACTION = 0.01
MIN_EXPECTED_RESPONDERS = 10
"""In the smaller arm. With fewer, the normal approximation is too poor for an interval."""
MIN_TARGET_LIFT = 0.02
_MIXTURE_RESPONDERS = 150
"""1 / rho^2. The intervals are tightest at about eight times as many responders."""
_MIXTURE_VISITORS = 1000
_TRAFFIC_FACTORS = np.geomspace(1, 1e9, 1000)


class Estimate(msgspec.Struct, frozen=True):
    """A point estimate and its confidence sequence. What is unknown or unbounded is `None`."""

    estimate: float | None = None
    low: float | None = None
    high: float | None = None


class Moments(NamedTuple):
    """Sums over the visitors of an arm, for a metric that is `sum(y) / sum(x)`."""

    x: float
    y: float
    xx: float
    xy: float
    yy: float
    responders: float
    """The number of visitors whose `y` is positive: buyers, or those who clicked."""

    @classmethod
    def from_values(cls, values: Array, visitor_count: int) -> Self:
        """Return the moments of a mean over `visitor_count` visitors; all but `values` are 0."""
        total = float(values.sum())
        squares = float(np.square(values).sum())
        responders = int(np.count_nonzero(values))
        return cls(visitor_count, total, visitor_count, total, squares, responders)

    @classmethod
    def from_pairs(cls, numerators: Array, denominators: Array) -> Self:
        """Return the moments of a ratio, from each visitor's `numerators` and `denominators`."""
        y = numerators.astype(np.float64)
        x = denominators.astype(np.float64)
        return cls(*(float(terms.sum()) for terms in (x, y, x * x, x * y, y * y, y > 0)))

    def merge_with(self, other: Self) -> Self:
        """Return the moments of these visitors together with those of `other`."""
        return type(self)(*(left + right for left, right in zip(self, other, strict=True)))

    @property
    def dispersion(self) -> float:
        """The variance of `y` divided by `y`, by the delta method; 0 if `x` or `y` is 0."""
        if not (self.x and self.y):
            return 0
        ratio = self.y / self.x
        squared_residuals = self.yy - 2 * ratio * self.xy + ratio**2 * self.xx
        # Where all visitors have the same value, allow for one who does not.
        return max(squared_residuals, (self.y / self.responders) ** 2) / self.y


def compute_revenue_cap(revenues: Float64Array) -> float:
    """Return the value to which the top `CAPPED_FRACTION` of the buyers' `revenues` is lowered.

    One cap for all arms keeps them comparable. It lowers at least the highest of two or more.
    """
    if not len(revenues):
        return 0
    index = max(len(revenues) - 1 - math.ceil(CAPPED_FRACTION * len(revenues)), 0)
    return float(np.partition(revenues, index)[index])


def estimate_mean(arm: Moments, pooled: Moments, maximum: float = math.inf) -> Estimate:
    """Estimate the metric of `arm`, which cannot exceed `maximum`. `pooled` covers all arms."""
    if not arm.x:
        return Estimate()
    if not pooled.y:
        return Estimate(0, 0, None)
    critical_value = _compute_critical_value(arm.responders + 1, _MIXTURE_RESPONDERS, ALPHA)
    spread = critical_value**2 * max(arm.dispersion, pooled.dispersion)
    center = arm.y + spread / 2
    margin = math.sqrt(spread * arm.y + spread**2 / 4)
    high = min((center + margin) / arm.x, maximum)
    return Estimate(arm.y / arm.x, max(center - margin, 0) / arm.x, high)


def estimate_lift(arm: Moments, baseline: Moments, alpha: float = ALPHA) -> Estimate:
    """Estimate the relative lift of `arm` over `baseline`, with the error rate `alpha`.

    It is a Wilson interval for the arm's fraction of the two totals, transformed to a ratio.
    """
    if not (arm.x and baseline.x):
        return Estimate()

    def convert_to_lift(fraction: float) -> float | None:
        is_bounded = fraction < 1 and not math.isclose(fraction, 1)
        return max(fraction, 0) / (1 - fraction) * baseline.x / arm.x - 1 if is_bounded else None

    total = arm.y + baseline.y
    if not total:
        return Estimate()
    fraction = arm.y / total
    if _count_expected_responders(arm, baseline) < MIN_EXPECTED_RESPONDERS:
        return Estimate(convert_to_lift(fraction))
    responders = arm.responders + baseline.responders
    critical_value = _compute_critical_value(responders, _MIXTURE_RESPONDERS, alpha)
    spread = critical_value**2 * _estimate_dispersion(arm, baseline) / total
    center = (fraction + spread / 2) / (1 + spread)
    margin = math.sqrt(spread * fraction * (1 - fraction) + spread**2 / 4) / (1 + spread)
    return Estimate(*map(convert_to_lift, (fraction, center - margin, center + margin)))


def estimate_traffic_factor(arm: Moments, baseline: Moments, alpha: float) -> float | None:
    """Return the multiple of the present traffic at which a lift would show, at the rate `alpha`.

    That lift is the one of `arm` over `baseline` so far, and at least `MIN_TARGET_LIFT`. Returns
    `None` while either has no responder.
    """
    if not (arm.x and arm.y and baseline.x and baseline.y):
        return None
    log_ratio = abs(math.log(arm.y / arm.x * baseline.x / baseline.y))
    variance = _estimate_dispersion(arm, baseline) * (1 / arm.y + 1 / baseline.y)
    z_score = max(log_ratio, math.log1p(MIN_TARGET_LIFT)) / math.sqrt(variance)
    responders = arm.responders + baseline.responders
    min_factor = MIN_EXPECTED_RESPONDERS / _count_expected_responders(arm, baseline)
    for factor in _TRAFFIC_FACTORS[min_factor <= _TRAFFIC_FACTORS].tolist():
        critical_value = _compute_critical_value(factor * responders, _MIXTURE_RESPONDERS, alpha)
        if z_score * math.sqrt(factor) > critical_value:
            return float(factor)
    return None


def detect_ratio_mismatch(visitor_counts: Sequence[int], weights: Sequence[float]) -> bool:
    """Return whether an arm's `visitor_counts` is further from its `weights` than chance allows."""
    total = sum(visitor_counts)
    fractions = np.divide(weights, sum(weights))
    if total * fractions.min() < MIN_EXPECTED_RESPONDERS:
        return False
    z_scores = np.abs(np.subtract(visitor_counts, total * fractions))
    z_scores /= np.sqrt(total * fractions * (1 - fractions))
    alpha = MISMATCH_ALPHA / len(weights)
    return bool(z_scores.max() > _compute_critical_value(total, _MIXTURE_VISITORS, alpha))


def _compute_critical_value(sample_size: float, mixture_size: float, alpha: float) -> float:
    """Return the normal mixture boundary, in standard errors, with rho^2 = 1 / `mixture_size`."""
    information = sample_size / mixture_size
    return math.sqrt(2 * (1 + 1 / information) * math.log(math.sqrt(1 + information) / alpha))


def _count_expected_responders(arm: Moments, baseline: Moments) -> float:
    """Return the responders that the smaller arm would have if the two did not differ."""
    smaller_fraction = min(arm.x, baseline.x) / (arm.x + baseline.x)
    return (arm.responders + baseline.responders) * smaller_fraction


def _estimate_dispersion(arm: Moments, baseline: Moments) -> float:
    """Return the larger of the pooled dispersion and the one that fits each arm's own variance.

    The first holds if the arms do not differ, even where one is small; the second if they do.
    """
    separate = (arm.dispersion * baseline.y + baseline.dispersion * arm.y) / (arm.y + baseline.y)
    return max(arm.merge_with(baseline).dispersion, separate)
