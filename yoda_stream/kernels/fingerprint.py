"""Digests of everything that numba compiles into a kernel.

numba freezes the globals that a function reads, and links in the functions that it calls. The
digest follows those same references, so it does not depend on how a name was imported, and an
edit changes the digests of only the kernels that it reaches.
"""

import enum
import functools
import hashlib
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

import numpy as np

from yoda_stream.kernels.compiler.introspection import get_intrinsic_definition

_LIBRARIES = {"numba", "numpy", *sys.stdlib_module_names}
"""Packages whose versions, which are part of every cache key, stand for their code."""


def compute_digest(*parts: object) -> str:
    """Return the SHA-256 of the representations of `parts`, in hexadecimal."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@functools.cache
def fingerprint_function(function: FunctionType) -> str:
    """Return a digest of `function` and of all that it references, which must not be recursive.

    Comments, docstrings, line numbers and the names of local variables are not part of it.
    """
    names = sorted(set(_iterate_names(function.__code__)))
    namespace = function.__globals__
    referenced = [namespace[name] for name in names if name in namespace]
    closure = [cell.cell_contents for cell in function.__closure__ or ()]
    values = (*referenced, *closure, function.__defaults__)
    return compute_digest(
        function.__module__,
        function.__qualname__,
        _describe_code(function.__code__),
        [_describe_value(value, names) for value in values],
    )


@functools.cache
def fingerprint_file(path: str) -> str:
    """Return a digest of the content of the file at `path`."""
    return compute_digest(Path(path).read_bytes())


def _iterate_names(code: CodeType) -> Iterator[str]:
    """Yield the global and attribute names in `code` and in the functions nested in it."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_names(constant)


def _describe_code(code: CodeType) -> object:
    has_docstring = code.co_flags & inspect.CO_HAS_DOCSTRING
    constants = code.co_consts[1:] if has_docstring else code.co_consts
    described = [_describe_code(each) if isinstance(each, CodeType) else each for each in constants]
    return code.co_code, code.co_exceptiontable, code.co_names, described


def _describe_value(value: object, names: list[str]) -> object:
    """Return a description of `value` whose representation is the same in every process.

    `names` are the attributes that the referring function may read.
    """
    if (definition := get_intrinsic_definition(value)) is not None:
        return definition.__qualname__, fingerprint_file(definition.__code__.co_filename)
    if hasattr(value, "py_func"):
        value = value.py_func
    match value:
        case FunctionType() if value.__module__.partition(".")[0] not in _LIBRARIES:
            return fingerprint_function(value)
        case ModuleType() if value.__name__.partition(".")[0] not in _LIBRARIES:
            attributes = [vars(value)[name] for name in names if name in vars(value)]
            return [_describe_value(attribute, names) for attribute in attributes]
        case enum.EnumType():
            return list(value)
        case type():
            return value.__module__, value.__qualname__, getattr(value, "_fields", None)
        case ModuleType() | FunctionType():
            return value.__name__
        case np.ndarray():
            return value.dtype, value.shape, value.tobytes()
        case tuple():
            return [_describe_value(each, names) for each in (type(value), *value)]
    return value
