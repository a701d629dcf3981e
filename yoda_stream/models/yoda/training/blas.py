"""Limits BLAS to one thread: the matrices are small, and sums must not depend on the core count."""

import contextlib
from collections.abc import Iterator

import scipy.linalg  # noqa: F401 (It loads SciPy's own BLAS, which the controller must find.)
from threadpoolctl import ThreadpoolController

_CONTROLLER = ThreadpoolController()


@contextlib.contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Apply the limit to this process. It decorates each task, which may run in another."""
    with _CONTROLLER.limit(limits=1):
        yield
