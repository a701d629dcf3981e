"""Kernels as Python calls them: machine code for each signature, cached on disk."""

import contextlib
import gc
import os
from collections.abc import Iterator
from typing import Any

from numba.core import registry

from yoda_stream.kernels.compiler.cache import KernelCache, lock_entry
from yoda_stream.kernels.compiler.call_types import memoize_call_types
from yoda_stream.kernels.compiler.libraries import EntryPointLibrary
from yoda_stream.kernels.compiler.parallel import report_cache_miss
from yoda_stream.kernels.compiler.subroutines import Subroutine


class KernelDispatcher(registry.CPUDispatcher):  # type: ignore[misc]
    """Calls `subroutine` from Python, through `cache`. Kernels call `subroutine` itself."""

    def __init__(self, subroutine: Subroutine, cache: KernelCache, releases_gil: bool) -> None:
        super().__init__(subroutine.function, targetoptions={"nopython": True})
        self._subroutine = subroutine
        self._cache = cache
        self._releases_gil = releases_gil
        self._compiler.compile = self._compile_entry_point

    @property
    def _numba_type_(self) -> Any:
        return self._subroutine.numba_type

    def compile(self, signature: Any) -> Any:
        """Load or compile the machine code of `signature`, and return its entry point."""
        path = self._cache.get_path(signature, self.targetctx)
        if path.exists():
            return super().compile(signature)
        with lock_entry(path), _suspend_garbage_collection():
            if os.access(path.parent, os.W_OK) and not path.exists():
                report_cache_miss()
            return super().compile(signature)

    def _compilation_chain_init_hook(self) -> None:
        """Skip the search for numba's extensions, which compiling does but loading needs not."""

    def _compile_entry_point(self, argument_types: tuple[Any, ...], return_type: None) -> Any:
        with memoize_call_types():
            body = self._subroutine.compile_signature(tuple(argument_types))
        descriptor = body.fndesc
        context = body.target_context.subtarget(environment=body.environment, fndesc=descriptor)
        library = EntryPointLibrary(context.codegen(), descriptor.llvm_func_name)
        library.enable_object_caching()
        library.add_linking_library(body.library)
        with context.push_code_library(library):
            context.create_cpython_wrapper(
                library, descriptor, body.environment, body.call_helper, self._releases_gil
            )
        entry_point = context.get_executable(library, descriptor, body.environment)
        result = body._replace(library=library, entry_point=entry_point)
        for environment in result._find_referenced_environments():
            library.codegen.set_env(environment.env_name, environment)
        return result


@contextlib.contextmanager
def _suspend_garbage_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
