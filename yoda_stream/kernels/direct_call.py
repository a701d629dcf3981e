"""Calling a kernel without numba's dispatcher, which infers the type of every array at each call.

That inference takes longer than a whole list. Here the arguments are compared with those of an
earlier call, and unboxed into a *frame*: one 64-bit word for each parameter of the machine code.
A tuple that is the same object as in the previous call is already in the frame, and is skipped.
"""

import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numba
import numpy as np
from numba import types

from yoda_stream.kernels.array_types import Int64Array, RecordArray
from yoda_stream.kernels.intrinsics import to_int64
from yoda_stream.kernels.jit import gil_kernel, inline
from yoda_stream.kernels.numba_abi import (
    WORD_BYTES,
    call_native,
    count_array_words,
    get_native_function,
    load_word,
    unbox_array,
    view_record,
)
from yoda_stream.kernels.trampolines import (
    FIRST_PARAMETER_WORD,
    KERNEL_WORD,
    TRAMPOLINE_WORD,
    compile_method,
    compile_trampoline,
)

_TUPLE, _ARRAY, _INTEGER, _FLOAT, _BOOLEAN = range(5)
_NODE = np.dtype(
    [
        ("address", "i8"),  # of the object in the latest call
        ("python_type", "i8"),  # its address, as is `dtype`
        ("dtype", "i8"),
        ("kind", "i2"),
        ("parent", "i2"),
        ("index", "i2"),  # in the parent tuple
        ("next_sibling", "i2"),
        ("size", "i2"),  # the length of a tuple, or the dimensions of an array
        ("flags", "i2"),  # those that an array must have
        ("word", "i4"),  # its offset in the frame
    ]
)
"""One argument, or one member of a tuple, in preorder. Node 0 is the tuple of all arguments."""
_NODE_BYTES = _NODE.itemsize
_INTEGER_WORD = np.dtype([("value", "i8")])
_FLOAT_WORD = np.dtype([("value", "f8")])

# From the stable binary interfaces of CPython and of NumPy (`PyArrayObject_fields`).
_TYPE_OFFSET = object.__basicsize__ - WORD_BYTES
_DATA_OFFSET, _NDIM_OFFSET, _DTYPE_OFFSET, _FLAGS_OFFSET = (
    object.__basicsize__ + WORD_BYTES * field_index for field_index in (0, 1, 5, 6)
)
_LAYOUT_FLAGS = {"A": 0, "C": 0x1, "F": 0x2}
_ALIGNED_FLAG = 0x100
_WRITEABLE_FLAG = 0x400
_EQUAL = 2  # `Py_EQ`
_TAKES_TUPLE = 1  # `METH_VARARGS`


def _declare_function(name: str, result_type: Any, parameter_count: int = 1) -> Any:
    return types.ExternalFunction(name, result_type(*[types.int64] * parameter_count))


_get_tuple_size = _declare_function("PyTuple_Size", types.int64)
_get_tuple_item = _declare_function("PyTuple_GetItem", types.int64, 2)
_get_list_size = _declare_function("PyList_Size", types.int64)
_get_list_item = _declare_function("PyList_GetItem", types.int64, 2)
_call_object = _declare_function("PyObject_CallObject", types.int64, 2)
_set_list_item = _declare_function("PyList_SetItem", types.int32, 3)
_add_reference = _declare_function("Py_IncRef", types.void)
_compare_objects = _declare_function("PyObject_RichCompareBool", types.int32, 3)
_read_integer = _declare_function("PyLong_AsLongLong", types.int64)
_read_float = _declare_function("PyFloat_AsDouble", types.float64)
_read_boolean = _declare_function("PyObject_IsTrue", types.int32)
_get_error = _declare_function("PyErr_Occurred", types.int64, 0)
_clear_error = _declare_function("PyErr_Clear", types.void, 0)


class _MethodDefinition(ctypes.Structure):
    """CPython's `PyMethodDef`."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("docstring", ctypes.c_char_p),
    )


_METHOD = _MethodDefinition(
    b"call_kernel", ctypes.cast(ctypes.pythonapi.PyObject_CallObject, ctypes.c_void_p), _TAKES_TUPLE
)
"""Its `self` is a `_BindingList`. It calls that, until `_call_kernel` is loaded at first use."""
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_METHOD))  # Functions read it even at shutdown.
_create_builtin = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


def create_direct_call[Function: Callable[..., Any]](kernel: Function) -> Function:
    """Return a function that calls the lean `kernel` in a fraction of a microsecond.

    It takes positional arrays, numbers and tuples of these. `kernel` must return an `int`, a
    `bool` or `None`, all of which the function may return as an `int`. It keeps its latest tuple
    arguments alive, so store it in the object that owns them.
    """
    return cast(Function, _create_builtin(ctypes.addressof(_METHOD), _BindingList(kernel), None))


class _Binding(NamedTuple):
    """What a call with arguments of certain types needs."""

    nodes: RecordArray  # _NODE[]
    frame: Int64Array
    held_tuples: list[object]  # for each argument that is a tuple, the one in the frame
    referents: list[object]  # the types and dtypes whose addresses are in `nodes`


_NODES, _FRAME, _HELD_TUPLES, _ = range(len(_Binding._fields))


class _BindingList(list[_Binding]):
    """The bindings of `kernel`. It is called with the arguments that match none of them."""

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self._keys: set[object] = set()

    def __call__(self, *arguments: Any) -> Any:
        result = self._kernel(*arguments)
        signature = tuple(map(numba.typeof, arguments))
        address, parameter_types, result_type = get_native_function(self._kernel, signature)
        if result_type not in (types.int64, types.boolean, types.none):
            raise TypeError(f"kernel must return int, bool or None, not {result_type}")
        tree = _ArgumentTree(arguments, signature)
        key = signature, *tree.referents
        if key not in self._keys:
            self._keys.add(key)
            frame = np.zeros(tree.word_count, np.int64)
            frame[KERNEL_WORD] = address
            frame[TRAMPOLINE_WORD] = compile_trampoline(parameter_types)
            rows = [tuple(node.get(name, 0) for name in _NODE.names or ()) for node in tree.nodes]
            nodes = np.array(rows, _NODE)
            self.append(_Binding(nodes, frame, [None] * len(arguments), tree.referents))
        method_address, _, _ = get_native_function(_call_kernel, (types.int64, types.int64))
        _METHOD.function = compile_method(method_address)
        return result


class _ArgumentTree:
    """The fields of the `nodes` of `arguments`, which have the numba types `signature`."""

    def __init__(self, arguments: tuple[Any, ...], signature: tuple[Any, ...]) -> None:
        self.nodes: list[dict[str, int]] = []
        self.referents: list[object] = []
        self.word_count = FIRST_PARAMETER_WORD
        self._add_node(arguments, types.Tuple(signature), 0, 0)

    def _add_node(self, value: Any, numba_type: Any, parent: int, index: int) -> None:
        node_index = len(self.nodes)
        node = {"python_type": id(type(value)), "parent": parent, "index": index}
        node["word"] = self.word_count
        self.nodes.append(node)
        self.referents.append(type(value))
        match numba_type:
            case types.BaseTuple():
                node |= {"kind": _TUPLE, "size": len(value)}
                for member_index, member in enumerate(value):
                    self._add_node(member, numba_type[member_index], node_index, member_index)
            case types.Array(layout=layout, aligned=is_aligned, mutable=is_mutable):
                flags = _LAYOUT_FLAGS[layout] | _WRITEABLE_FLAG * is_mutable
                node["flags"] = flags | _ALIGNED_FLAG * (is_aligned and value.flags.aligned)
                node |= {"kind": _ARRAY, "size": value.ndim, "dtype": id(value.dtype)}
                self.referents.append(value.dtype)
                self.word_count += count_array_words(value.ndim)
            case _:
                node["kind"] = _get_scalar_kind(numba_type)
                self.word_count += 1
        node["next_sibling"] = len(self.nodes)


def _get_scalar_kind(numba_type: Any) -> int:
    match numba_type:
        case types.Integer(signed=True):
            return _INTEGER
        case types.Float(bitwidth=64):
            return _FLOAT
        case types.Boolean():
            return _BOOLEAN
    raise TypeError(f"a direct call cannot take an argument of type {numba_type}")


@gil_kernel
def _call_kernel(bindings: int, arguments: int) -> int:
    """Call the `_BindingList` `bindings` with the tuple `arguments`; all are object addresses."""
    for index in range(_get_list_size(bindings)):
        binding = _get_list_item(bindings, index)
        nodes = load_word(_get_tuple_item(binding, _NODES) + _DATA_OFFSET)
        frame = load_word(_get_tuple_item(binding, _FRAME) + _DATA_OFFSET)
        if _unbox_arguments(nodes, frame, _get_tuple_item(binding, _HELD_TUPLES), arguments):
            return int(call_native(load_word(frame + WORD_BYTES * TRAMPOLINE_WORD), frame))
    return int(_call_object(bindings, arguments))


@inline
def _get_node(nodes: int, index: int) -> Any:
    return view_record(nodes + index * _NODE_BYTES, _NODE)


@inline
def _unbox_arguments(nodes: int, frame: int, held_tuples: int, arguments: int) -> bool:
    """Write `arguments` to the words at `frame`; return whether they have the types of `nodes`."""
    root = view_record(nodes, _NODE)
    if not _unbox_node(root, arguments, frame):
        return False
    first = to_int64(1)
    while first < root.next_sibling:
        argument = _get_node(nodes, first)
        address = _get_tuple_item(arguments, to_int64(argument.index))
        if argument.kind == _TUPLE and argument.address == address:
            first = to_int64(argument.next_sibling)
            continue
        for index in range(first, argument.next_sibling):
            node = _get_node(nodes, index)
            parent = _get_node(nodes, to_int64(node.parent))
            member = _get_tuple_item(parent.address, to_int64(node.index))
            if not _unbox_node(node, member, frame):
                argument.address = 0
                return False
        first = to_int64(argument.next_sibling)
        if argument.kind == _TUPLE:
            _add_reference(address)  # So that no other object gets this address.
            _set_list_item(held_tuples, to_int64(argument.index), address)
            if root.address != arguments:  # Freeing the previous tuple let another thread call.
                return False
    return True


@inline
def _unbox_node(node: Any, address: int, frame: int) -> bool:
    """Write the object at `address` to `frame`; return whether it has the type of `node`."""
    if load_word(address + _TYPE_OFFSET) != node.python_type:
        return False
    node.address = address
    if node.kind == _TUPLE:
        return bool(_get_tuple_size(address) == node.size)
    word = frame + WORD_BYTES * node.word
    if node.kind == _ARRAY:
        is_match: bool = np.int32(load_word(address + _NDIM_OFFSET)) == node.size
        is_match &= load_word(address + _FLAGS_OFFSET) & node.flags == node.flags
        dtype = load_word(address + _DTYPE_OFFSET)
        if not (is_match and _compare_objects(dtype, node.dtype, to_int64(_EQUAL)) == 1):
            return False
        unbox_array(address, word)
    elif node.kind == _FLOAT:
        view_record(word, _FLOAT_WORD).value = _read_float(address)
    elif node.kind == _BOOLEAN:
        view_record(word, _INTEGER_WORD).value = _read_boolean(address)
    else:
        value = _read_integer(address)
        view_record(word, _INTEGER_WORD).value = value
        if value == -1 and _get_error():  # It has more than 64 bits.
            _clear_error()
            return False
    return True
