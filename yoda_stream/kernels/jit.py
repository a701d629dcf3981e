"""The decorators that compile kernels, and where their machine code is cached."""

import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numba
import numpy as np

from yoda_stream.kernels.compiler.cache import KernelCache, get_user_cache_directory
from yoda_stream.kernels.compiler.entry_points import KernelDispatcher
from yoda_stream.kernels.compiler.subroutines import Subroutine
from yoda_stream.kernels.fingerprint import compute_digest, fingerprint_function
from yoda_stream.settings import load_settings

# No reassociation: a sum must not depend on how the compiler unrolled its loop.
_FASTMATH_FLAGS = ("nsz", "contract")
_ARITHMETIC_OPTIONS = {"error_model": "numpy", "fastmath": set(_FASTMATH_FLAGS)}
_PIPELINE_VERSION = 1
"""Increase it with any change to `kernels/compiler` that makes cached machine code wrong."""
_COMPILER = (
    sys.implementation.cache_tag,
    np.__version__,
    numba.__version__,
    numba.config.BOUNDSCHECK,
    _FASTMATH_FLAGS,
    _PIPELINE_VERSION,
)
_DIGEST_LENGTH = 24


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function`, which Python or other kernels call. It checks no bounds."""
    return cast(Function, _create_dispatcher(function, can_allocate=True, releases_gil=True))


def lean_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function`, which allocates and returns no arrays, without reference counting."""
    return cast(Function, _create_dispatcher(function, can_allocate=False, releases_gil=True))


def gil_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` as a `lean_kernel` that holds the GIL, so that it may call CPython."""
    return cast(Function, _create_dispatcher(function, can_allocate=False, releases_gil=False))


def inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function`, a small step of a kernel that must not allocate, into its callers.

    Called from Python, it is interpreted.
    """
    subroutine = _create_subroutine(function, can_allocate=False, is_inlined=True)
    vars(function)["_numba_type_"] = subroutine.numba_type
    return function


def _create_subroutine(function: Any, can_allocate: bool, is_inlined: bool) -> Subroutine:
    options = {"_nrt": can_allocate, "forceinline": is_inlined}
    return Subroutine(function, options | _ARITHMETIC_OPTIONS)


def _create_dispatcher(function: Any, can_allocate: bool, releases_gil: bool) -> KernelDispatcher:
    def locate_entry(target: object) -> Path:
        fingerprint = fingerprint_function(function)
        digest = compute_digest(_COMPILER, can_allocate, releases_gil, fingerprint, target)
        # Files are named by their content, so every installation can share them.
        return _get_cache_directory() / f"{function.__name__}-{digest[:_DIGEST_LENGTH]}.pickle"

    subroutine = _create_subroutine(function, can_allocate, is_inlined=False)
    return KernelDispatcher(subroutine, KernelCache(locate_entry), releases_gil)


@functools.cache
def _get_cache_directory() -> Path:
    """Return the first that is writable of `$NUMBA_CACHE_DIR`, the user's cache and `cache_dir`."""
    preferred = Path(numba.config.CACHE_DIR or get_user_cache_directory())
    existing = next(path for path in (preferred, *preferred.parents) if os.path.exists(path))  # noqa: PTH110
    root = preferred if os.access(existing, os.W_OK) else load_settings().cache_dir / "kernels"
    return root / "yoda_stream"
