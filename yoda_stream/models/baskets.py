"""Sessions as sets of items: the binary customer-product matrix of Sarwar et al."""

import math
from typing import Any

import numpy as np

from yoda_stream.models.history import History

_MIN_BASKET_COUNT = 2  # A single basket is no evidence for a rule.


def build_basket_matrix(history: History) -> Any:
    """Return `history` as a float32 SciPy CSR array of ones, [n_sessions, n_clicked]."""
    from scipy import sparse

    matrix = sparse.csr_array(
        (np.ones(len(history.events), np.float32), history.events["item"], history.event_ptr),
        shape=(history.n_sessions, history.items.n_clicked),
        copy=True,
    )
    matrix.sum_duplicates()
    matrix.data[:] = 1
    return matrix


def compute_min_count(support: float, n_baskets: int) -> int:
    """Return the basket count that equals the fraction `support` of `n_baskets`, at least 2."""
    return max(math.ceil(round(support * n_baskets, 6)), _MIN_BASKET_COUNT)
