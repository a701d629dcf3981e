"""Functions as kernels call them: typed and lowered once for each signature, with no wrapper."""

import functools
import hashlib
from types import FunctionType
from typing import Any

from numba import types
from numba.core import compiler, datamodel, funcdesc, typed_passes
from numba.core.dispatcher import _FunctionCompiler  # type: ignore[attr-defined]
from numba.core.registry import cpu_target
from numba.core.typing import templates

from yoda_stream.kernels.compiler.libraries import SubroutineLibrary
from yoda_stream.kernels.compiler.lowering import KernelLowering

_NO_WRAPPERS = {"nopython": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_SYMBOL_DIGEST_LENGTH = 16


class _Flags(compiler.Flags):  # type: ignore[misc]
    """Compares quickly. numba does so for each overload that it tries for each operator."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Flags) and self._values == other._values

    def __hash__(self) -> int:
        return hash((self.nrt, self.forceinline))


def _mangle_name(name: str, argument_types: Any, *, abi_tags: Any = (), uid: Any = None) -> Any:
    """Return a short symbol. numba's spell out every type, in up to 20 KB."""
    digest = hashlib.sha256(repr((argument_types, abi_tags)).encode()).hexdigest()
    return funcdesc.default_mangler(name, (), abi_tags=[digest[:_SYMBOL_DIGEST_LENGTH]], uid=uid)


class _UnnamedPacker(datamodel.ArgPacker):  # type: ignore[misc]
    def assign_names(self, args: Any, names: Any) -> None:
        """Leave the parameters numbered. numba would name them all again at each call site."""


def _get_packer(argument_types: Any) -> Any:
    return _create_packer(tuple(argument_types))


@functools.cache
def _create_packer(argument_types: tuple[Any, ...]) -> Any:
    return _UnnamedPacker(cpu_target.target_context.data_model_manager, argument_types)


class _Compiler(_FunctionCompiler):  # type: ignore[misc]
    def _customize_flags(self, flags: Any) -> Any:
        flags.no_compile = True
        return _Flags(flags)


class _SubroutinePipeline(compiler.CompilerBase):  # type: ignore[misc]
    def define_pipelines(self) -> list[Any]:
        state = self.state
        state.targetctx = state.targetctx.subtarget(
            mangler=_mangle_name, get_arg_packer=_get_packer
        )
        state.library = SubroutineLibrary(state.targetctx.codegen(), state.func_id.func_qualname)
        pipeline = compiler.DefaultPassBuilder.define_nopython_pipeline(state)
        pipeline.passes = [
            (KernelLowering if step is typed_passes.NativeLowering else step, description)
            for step, description in pipeline.passes
            # That pass fuses array expressions, which allocate.
            if state.flags.nrt or step is not typed_passes.NopythonRewrites
        ]
        pipeline.finalize()
        return [pipeline]


class Subroutine:
    """Compiles `function` with the numba `options`, whatever those of its callers are."""

    def __init__(self, function: FunctionType, options: dict[str, Any]) -> None:
        self.function = function
        self._options = options
        self._results: dict[tuple[Any, ...], Any] = {}

    @functools.cached_property
    def numba_type(self) -> Any:
        """The type of a reference to the function in a kernel."""
        attributes = {"key": self.function, "subroutine": self}
        return types.Function(type("CallTemplate", (_CallTemplate,), attributes))

    @functools.cached_property
    def compiler(self) -> Any:
        """numba's compiler of the function."""
        options = self._options | _NO_WRAPPERS
        return _Compiler(self.function, cpu_target, options, {}, _SubroutinePipeline)

    def compile_signature(self, argument_types: tuple[Any, ...]) -> Any:
        """Return numba's `CompileResult` for `argument_types`."""
        if argument_types not in self._results:
            result = self.compiler.compile(argument_types, None)
            descriptor = result.fndesc
            result.target_context.insert_user_function(descriptor, descriptor, [result.library])
            # The rest refers to numba's IR, which every garbage collection would traverse.
            descriptor.typemap = descriptor.calltypes = None
            self._results[argument_types] = result._replace(type_annotation="", metadata=None)
        return self._results[argument_types]


class _CallTemplate(templates.AbstractTemplate):  # type: ignore[misc]
    """numba tries it with literal argument types only if it fails with their plain types."""

    subroutine: Subroutine

    def generic(self, args: tuple[Any, ...], kws: dict[str, Any]) -> Any:
        pysig, argument_types = self.subroutine.compiler.fold_argument_types(args, kws)
        result = self.subroutine.compile_signature(tuple(argument_types))
        return result.signature.replace(pysig=pysig)

    def get_impl_key(self, signature: Any) -> Any:
        return self.subroutine.compile_signature(signature.args).fndesc
