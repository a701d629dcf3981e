"""numba's calling convention, which is private. `tests/kernels/test_direct_call.py` checks it."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

WORD_BYTES = 8
_LEADING_PARAMETERS = 2
"""Compiled code takes pointers to its result and to an exception before its own parameters."""
_ARRAY_HEADER_WORDS = 5
_WORD = ir.IntType(64)

unbox_array: Any = types.ExternalFunction(
    "numba_adapt_ndarray", types.int32(types.int64, types.int64)
)
"""Takes the address of an `ndarray`, and one to which it writes `count_array_words` words."""


def count_array_words(ndim: int) -> int:
    """Return the number of parameters of compiled code for an array of `ndim` dimensions."""
    return _ARRAY_HEADER_WORDS + 2 * ndim  # Its shape and its strides.


def get_native_function(kernel: Any, signature: Any) -> tuple[int, tuple[str, ...], Any]:
    """Return the address of `kernel` for `signature`, its LLVM parameters and its result type."""
    kernel.compile(signature)
    compiled = kernel.overloads[signature]
    result_type = types.unliteral(compiled.signature.return_type)
    function_type = compiled.target_context.call_conv.get_function_type(result_type, signature)
    parameter_types = tuple(
        "ptr" if isinstance(each, ir.PointerType) else str(each)
        for each in function_type.args[_LEADING_PARAMETERS:]
    )
    address = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
    return address, parameter_types, result_type


def _define_call_native(_: Any, address: Any, frame: Any) -> Any:
    """Call the code at `address`, which follows numba's convention, with the integer `frame`.

    Return the address of its int64 result as a Python object; or set its exception, and return 0.
    """

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        convention = context.call_conv
        python_api = context.get_python_api(builder)
        function_type = convention.get_function_type(types.int64, [frame])
        function = builder.inttoptr(values[0], function_type.as_pointer())
        status, result = convention.call_function(
            builder, function, types.int64, [frame], values[1:]
        )
        boxed = cgutils.alloca_once_value(builder, _WORD(0))
        with builder.if_else(status.is_error, likely=False) as (on_error, on_success):
            with on_error:
                convention.raise_error(builder, python_api, status)
            with on_success:
                builder.store(builder.ptrtoint(python_api.long_from_longlong(result), _WORD), boxed)
        return builder.load(boxed)

    return types.int64(types.int64, frame), generate_code


def _define_view_record(_: Any, address: Any, dtype: Any) -> Any:
    """Return the record of the structured `dtype` that is at `address`."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(dtype.dtype))

    return dtype.dtype(types.int64, dtype), generate_code


def _define_load_word(_: Any, address: Any) -> Any:
    """Return the int64 at `address`."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(builder.inttoptr(values[0], _WORD.as_pointer()))

    return types.int64(types.int64), generate_code


call_native: Any = intrinsic(_define_call_native)
view_record: Any = intrinsic(_define_view_record)
load_word: Any = intrinsic(_define_load_word)
