"""Short float32 vectors for kernels, which LLVM maps to the processor's SIMD registers.

numba vectorises long loops by itself, but not the 8- to 32-wide rows that scoring is made of.
Offsets count elements from the start of a contiguous array, whatever its shape. Vectors support
`+`, `-` and `*` with one another and with a number on the right. All of it is for kernels only.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

Vector = Any
_Typing = Callable[..., Any]
_FLOAT = ir.FloatType()
_INT = ir.IntType(32)
_PREFETCH_OPTIONS = (0, 3, 1)
"""The operands of `llvm.prefetch`: for reading, into every cache level, as data."""
_intrinsic: Callable[[_Typing], _Typing] = intrinsic(prefer_literal=True)


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, count: int) -> None:
        self.count = count
        super().__init__(f"Lanes{count}")

    def get_llvm_type(self, element: Any) -> Any:
        return ir.VectorType(element, self.count)


class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, lanes: _VectorType) -> None:
        super().__init__(manager, lanes, lanes.get_llvm_type(_FLOAT))


register_model(_VectorType)(_VectorModel)


def _get_address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, args[0])
    return builder.gep(array.data, [context.cast(builder, args[1], signature.args[1], types.intp)])


def _broadcast_scalar(
    context: Any, builder: Any, value: Any, value_type: Any, lanes: _VectorType
) -> Any:
    if isinstance(value_type, _VectorType):
        return value
    number = context.cast(builder, value, value_type, types.float32)
    first = builder.insert_element(lanes.get_llvm_type(_FLOAT)(ir.Undefined), number, _INT(0))
    return builder.shuffle_vector(first, first, lanes.get_llvm_type(_INT)(None))


@_intrinsic
def load_vector(_: Any, array: Any, offset: Any, count: Any) -> Any:
    """Read `count` (a constant) values from `array` (float32, int8 or uint8) at `offset`."""
    if not isinstance(count, types.IntegerLiteral):
        return None
    lanes = _VectorType(count.literal_value)

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        storage_type = lanes.get_llvm_type(context.get_data_type(array.dtype))
        address = builder.bitcast(
            _get_address(context, builder, signature, args), storage_type.as_pointer()
        )
        values = builder.load(address, align=1)
        if array.dtype == types.float32:
            return values
        convert = builder.sitofp if array.dtype.signed else builder.uitofp
        return convert(values, lanes.get_llvm_type(_FLOAT))

    return lanes(array, offset, count), generate_code


@_intrinsic
def store_vector(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Write `vector` to `array` at `offset`: as float32, or truncated to bytes."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        storage_type = vector.get_llvm_type(context.get_data_type(array.dtype))
        values = args[-1]
        if array.dtype != types.float32:
            values = builder.trunc(builder.fptosi(values, vector.get_llvm_type(_INT)), storage_type)
        address = builder.bitcast(
            _get_address(context, builder, signature, args), storage_type.as_pointer()
        )
        builder.store(values, address, align=1)

    return types.none(array, offset, vector), generate_code


@_intrinsic
def add_to_array(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Add `vector` to the float32 `array` at `offset`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer_type = vector.get_llvm_type(_FLOAT).as_pointer()
        address = builder.bitcast(_get_address(context, builder, signature, args), pointer_type)
        sums = builder.fadd(builder.load(address, align=1), args[-1], flags=["contract"])
        builder.store(sums, address, align=1)

    return types.none(array, offset, vector), generate_code


@_intrinsic
def zeros(_: Any, count: Any) -> Any:
    """Return a vector of `count` (a constant) zeros."""
    if not isinstance(count, types.IntegerLiteral):
        return None
    lanes = _VectorType(count.literal_value)
    return lanes(count), lambda *_: lanes.get_llvm_type(_FLOAT)(None)


@_intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Start loading the cache line of `array` at `offset`. Any offset is safe."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.bitcast(
            _get_address(context, builder, signature, args), cgutils.voidptr_t
        )
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT, _INT, _INT])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [address, *map(_INT, _PREFETCH_OPTIONS)])

    return types.none(array, offset), generate_code


@_intrinsic
def sqrt(_: Any, vector: Any) -> Any:
    """Return the square root of each lane of `vector`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        function_type = ir.FunctionType(args[0].type, [args[0].type])
        name = f"llvm.sqrt.v{vector.count}f32"
        return builder.call(
            cgutils.get_or_insert_function(builder.module, function_type, name), args
        )

    return vector(vector), generate_code


def _shuffle_lanes(builder: Any, first: Any, second: Any, lanes: Iterable[int]) -> Any:
    indexes = list(lanes)
    return builder.shuffle_vector(first, second, ir.VectorType(_INT, len(indexes))(indexes))


def _fold_halves(builder: Any, values: Any, lane_count: int) -> Any:
    """Add halves together until `lane_count` are left: the same order on every processor."""
    while (half := values.type.count // 2) >= lane_count:
        low, high = (
            _shuffle_lanes(builder, values, values, range(start, start + half))
            for start in (0, half)
        )
        values = builder.fadd(low, high, flags=["contract"])
    return values


@_intrinsic
def sum_lanes(_: Any, vector: Any) -> Any:
    """Return the float32 sum of the lanes of `vector`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.extract_element(_fold_halves(builder, args[0], 1), _INT(0))

    return types.float32(vector), generate_code


@_intrinsic
def sum_four_vectors(_: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Return the sums of `a`, `b`, `c` and `d` as a vector, in half the steps of `sum_lanes`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def add_adjacent_lanes(first: Any, second: Any) -> Any:
            even = 0, 2, 8, 10, 4, 6, 12, 14
            odd = (lane + 1 for lane in even)
            return builder.fadd(
                *(_shuffle_lanes(builder, first, second, lanes) for lanes in (even, odd))
            )

        eight_lane_sums = [_fold_halves(builder, values, 8) for values in args]
        mixed = add_adjacent_lanes(
            add_adjacent_lanes(*eight_lane_sums[:2]), add_adjacent_lanes(*eight_lane_sums[2:])
        )
        return _fold_halves(builder, mixed, 4)

    return _VectorType(4)(a, b, c, d), generate_code


def _define_binary_intrinsic(combine: Callable[[Any, Any, Any], Any]) -> _Typing:
    def resolve_types(_: Any, left: Any, right: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return combine(
                builder, args[0], _broadcast_scalar(context, builder, args[1], right, left)
            )

        return left(left, right), generate_code

    return _intrinsic(resolve_types)


maximum = _define_binary_intrinsic(
    lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b)
)
minimum = _define_binary_intrinsic(
    lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b)
)
exceeds = _define_binary_intrinsic(
    lambda builder, a, b: builder.uitofp(builder.fcmp_ordered(">", a, b), a.type)
)
"""1 in each lane where the first is greater, else 0."""


def _define_operator(instruction: str, symbol: Any) -> None:
    def resolve_type(left: Any, right: Any) -> Any:
        return left if isinstance(left, _VectorType) else None

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        left, right = signature.args
        operand = _broadcast_scalar(context, builder, args[1], right, left)
        return getattr(builder, instruction)(args[0], operand, flags=["contract"])

    type_callable(symbol)(lambda _: resolve_type)
    lower_builtin(symbol, _VectorType, types.Any)(generate_code)


_define_operator("fadd", operator.add)
_define_operator("fadd", operator.iadd)
_define_operator("fsub", operator.sub)
_define_operator("fsub", operator.isub)
_define_operator("fmul", operator.mul)
_define_operator("fmul", operator.imul)
