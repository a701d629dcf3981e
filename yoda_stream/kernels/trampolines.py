"""Small functions in LLVM's assembly that adapt one calling convention to another."""

import functools
from collections.abc import Sequence

import llvmlite.binding as llvm

from yoda_stream.kernels.numba_abi import WORD_BYTES

KERNEL_WORD, TRAMPOLINE_WORD, FIRST_PARAMETER_WORD = range(3)
"""The layout of a frame: the addresses of a kernel and of its trampoline, then its parameters."""

_engines: list[object] = []
"""They own the machine code."""


@functools.cache
def compile_trampoline(parameter_types: Sequence[str]) -> int:
    """Return the address of a function that calls the kernel of a frame with its parameters.

    These have the LLVM `parameter_types`. It copies the frame before it releases the GIL.
    """
    words = list(enumerate(parameter_types, FIRST_PARAMETER_WORD))
    word_count = FIRST_PARAMETER_WORD + len(words)
    loads = "".join(
        f"%p{word} = getelementptr i64, ptr %copy, i64 {word}\n"
        f"%v{word} = load {name}, ptr %p{word}\n"
        for word, name in [(KERNEL_WORD, "ptr"), *words]
    )
    values = "".join(f", {name} %v{word}" for word, name in words)
    return _compile_function(f"""
        declare ptr @memcpy(ptr, ptr, i64)
        declare ptr @PyEval_SaveThread()
        declare void @PyEval_RestoreThread(ptr)
        define i32 @function(ptr %result, ptr %exception, ptr %frame) {{
            %copy = alloca i64, i64 {word_count}
            call ptr @memcpy(ptr %copy, ptr %frame, i64 {WORD_BYTES * word_count})
            %thread = call ptr @PyEval_SaveThread()
            {loads}
            %status = call i32 %v{KERNEL_WORD}(ptr %result, ptr %exception{values})
            call void @PyEval_RestoreThread(ptr %thread)
            ret i32 %status
        }}""")


@functools.cache
def compile_method(kernel_address: int) -> int:
    """Return the address of a `PyCFunction` that calls the kernel at `kernel_address`.

    That takes and returns the addresses of Python objects, and raises nothing itself.
    """
    return _compile_function(f"""
        define i64 @function(i64 %self, i64 %arguments) {{
            %result = alloca i64
            %exception = alloca ptr
            %kernel = inttoptr i64 {kernel_address} to ptr
            call i32 %kernel(ptr %result, ptr %exception, i64 %self, i64 %arguments)
            %object = load i64, ptr %result
            ret i64 %object
        }}""")


def _compile_function(assembly: str) -> int:
    machine = llvm.Target.from_default_triple().create_target_machine(opt=0, jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(assembly), machine)
    _engines.append(engine)
    address: int = engine.get_function_address("function")
    return address
