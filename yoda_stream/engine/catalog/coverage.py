"""The fraction of a model's training traffic that went to products with a catalogue row."""

import numpy as np

from yoda_stream.kernels.array_types import BoolArray, Float32Array, Int32Array

_MIN_COVERED_FRACTION = 0.8
_WEIGHT_SCALE = 1024  # Integer weights give every worker the same sum, in any order of updates.


class CatalogCoverage:
    """Tracks coverage of `popularity`, the traffic of each row of the model."""

    def __init__(self, popularity: Float32Array) -> None:
        self._weights = (popularity * _WEIGHT_SCALE).astype(np.int64)
        self._is_covered = np.zeros(len(popularity), bool)
        self._total_weight = int(self._weights.sum())
        self._covered_weight = 0

    @property
    def is_sufficient(self) -> bool:
        """Whether the catalogue covers the traffic; false for a model without traffic."""
        return self._covered_weight >= _MIN_COVERED_FRACTION * self._total_weight > 0

    def record_rows(self, rows: Int32Array, is_covered: BoolArray) -> None:
        """Record `is_covered`: whether each of the distinct model `rows` has, or had, a row."""
        changes = is_covered.astype(np.int64) - self._is_covered[rows]
        self._covered_weight += int(self._weights[rows] @ changes)
        self._is_covered[rows] = is_covered
