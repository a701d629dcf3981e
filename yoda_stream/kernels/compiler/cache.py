"""Machine code on disk: one file for each kernel and signature, shared by concurrent processes."""

import contextlib
import fcntl
import functools
import importlib
import logging
import pickle
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from numba.core import caching, compiler, serialize
from numba.core.runtime import rtsys

from yoda_stream.kernels.compiler.introspection import describe_type

_LOCK_POLL_S = 0.02
_LOCK_TIMEOUT_S = 60
"""After this long, the process that holds the lock is taken to be suspended."""

_log = logging.getLogger(__name__)


def get_user_cache_directory() -> Path:
    """Return the directory of numba's own cache for this user."""
    return Path(caching.AppDirs("numba", False).user_cache_dir)


class KernelCache(caching.NullCache):  # type: ignore[misc]
    """The cache of one kernel. Its files are never checked for staleness.

    `locate` is given a description of the argument types and the processor, and returns the path
    of the file for them.
    """

    def __init__(self, locate: Callable[[object], Path]) -> None:
        self._locate = locate

    def get_path(self, signature: Any, context: Any) -> Path:
        """Return the file for `signature` on the processor of the target `context`."""
        argument_types = [describe_type(each) for each in getattr(signature, "args", signature)]
        return self._locate((argument_types, context.codegen().magic_tuple()))

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Return the `CompileResult` of `signature`, or None if its file is missing or damaged."""
        try:
            payload = pickle.loads(self.get_path(signature, context).read_bytes())
        except OSError, EOFError, pickle.UnpicklingError:
            return None
        _register_runtime_symbols(context)
        return compiler.CompileResult._rebuild(context, *payload)

    def save_overload(self, signature: Any, result: Any) -> None:
        """Write `result`, the `CompileResult` of `signature`, atomically."""
        if result.library.has_dynamic_globals:  # It holds addresses of this process.
            return
        path = self.get_path(signature, result.target_context)
        partial_path = path.with_suffix(f".{uuid.uuid4().hex}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            partial_path.write_bytes(serialize.dumps(result._reduce()))
            partial_path.replace(path)
        except OSError as error:
            _log.warning("warning: cannot cache the kernel %s: %s", path, error.strerror)


@functools.cache
def _register_runtime_symbols(context: Any) -> None:
    """Do the part of `context.refresh` that machine code needs. The rest takes half a second."""
    rtsys.initialize(context)
    importlib.import_module("numba.cpython.hashing")


@contextlib.contextmanager
def lock_entry(path: Path) -> Iterator[None]:
    """Wait for any other process that is compiling the entry at `path`, and make others wait.

    The lock only saves work, so the block also runs if it cannot be taken.
    """
    lock_path = path.with_suffix(".lock")
    with contextlib.ExitStack() as exit_stack:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            _wait_for_lock(exit_stack.enter_context(lock_path.open("ab")))
            exit_stack.callback(lock_path.unlink, missing_ok=True)
        yield


def _wait_for_lock(file: IO[bytes]) -> None:
    deadline = time.monotonic() + _LOCK_TIMEOUT_S
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        time.sleep(_LOCK_POLL_S)
