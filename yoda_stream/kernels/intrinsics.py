"""Scalar operations for kernels that numba lacks: raw copies and loads, and integer widening."""

from typing import Any

import numba
import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

INT64_BYTES = 8


def _define_copy_bytes(
    _: Any, target: Any, target_offset: Any, source: Any, source_offset: Any, byte_count: Any
) -> Any:
    """Copy `byte_count` bytes from `source` at `source_offset` to `target` at `target_offset`.

    The arrays are contiguous and of any dtype. Offsets are in bytes, and the ranges may overlap.
    With `NUMBA_BOUNDSCHECK=1`, a range outside its array raises `IndexError`.
    """

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        target_value, target_start, source_value, source_start, size = values

        def get_address(array_type: Any, value: Any, start: Any) -> Any:
            array = context.make_array(array_type)(context, builder, value)
            if numba.config.BOUNDSCHECK:
                array_bytes = builder.mul(array.nitems, array.itemsize)
                _emit_range_check(context, builder, start, size, array_bytes)
            return builder.gep(builder.bitcast(array.data, cgutils.voidptr_t), [start])

        target_address = get_address(target, target_value, target_start)
        source_address = get_address(source, source_value, source_start)
        cgutils.raw_memmove(builder, target_address, source_address, size, 1)

    return types.void(target, types.int64, source, types.int64, types.int64), generate_code


def _define_load_int64(_: Any, data: Any, offset: Any) -> Any:
    """Return as an int64 the 8 bytes at `offset` of `data`, a contiguous uint8 array."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data_value, start = values
        array = context.make_array(data)(context, builder, data_value)
        word_type = context.get_value_type(types.int64)
        if numba.config.BOUNDSCHECK:
            _emit_range_check(context, builder, start, word_type(INT64_BYTES), array.nitems)
        address = builder.bitcast(builder.gep(array.data, [start]), word_type.as_pointer())
        return builder.load(address, align=1, typ=word_type)

    return types.int64(data, types.int64), generate_code


def _emit_range_check(context: Any, builder: Any, start: Any, size: Any, array_bytes: Any) -> None:
    # Compared as unsigned, a negative `start` or `size` is out of range too.
    is_outside = builder.or_(
        builder.icmp_unsigned(">", start, array_bytes),
        builder.icmp_unsigned(">", size, builder.sub(array_bytes, start)),
    )
    with builder.if_then(is_outside, likely=False):
        context.call_conv.return_user_exc(builder, IndexError, ("a byte range is out of bounds",))


copy_bytes: Any = intrinsic(_define_copy_bytes)
load_int64: Any = intrinsic(_define_load_int64)
to_int64: Any = np.int64
"""Widens an integer in a kernel. numba compiles a function again for each width it is given."""
