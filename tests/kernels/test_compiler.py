"""What our pipeline assumes about numba's private API."""

import logging
import threading
from collections import namedtuple

import numba
import numpy as np
import pytest
from numba.extending import intrinsic

from yoda_stream.kernels.compiler.cache import KernelCache, lock_entry
from yoda_stream.kernels.compiler.entry_points import KernelDispatcher
from yoda_stream.kernels.compiler.introspection import get_intrinsic_definition
from yoda_stream.kernels.compiler.subroutines import Subroutine
from yoda_stream.kernels.jit import inline, kernel, lean_kernel
from yoda_stream.kernels.simd import load_vector, sum_lanes

Pair = namedtuple("Pair", "low high")


def add_one(value):
    return value + 1


def create_dispatcher(function, path, can_allocate=True):
    subroutine = Subroutine(function, {"_nrt": can_allocate})
    return KernelDispatcher(subroutine, KernelCache(lambda target: path), releases_gil=True)


@inline
def sum_prefix(values, count):
    return sum_lanes(load_vector(values, 0, count))


@lean_kernel
def scale_value(value, factor=2):
    return value * factor


@kernel
def check_positive(value):
    if value <= 0:
        raise ValueError("not positive", value)
    return np.full(2, value)


def test_cache_serves_a_second_dispatcher_and_replaces_a_damaged_file(tmp_path):
    path = tmp_path / "entry.pickle"

    def count_hits():
        dispatcher = create_dispatcher(add_one, path)
        assert dispatcher(1) == 2
        return dispatcher.stats.cache_hits.total()

    assert [count_hits(), count_hits()] == [0, 1]
    path.write_bytes(path.read_bytes()[:100])
    assert [count_hits(), count_hits()] == [0, 1]
    assert list(tmp_path.iterdir()) == [path]


def test_kernel_runs_if_its_cache_cannot_be_written(tmp_path, caplog):
    (tmp_path / "file").touch()
    with caplog.at_level(logging.WARNING):
        assert create_dispatcher(add_one, tmp_path / "file" / "entry.pickle")(1) == 2
    assert "cannot cache the kernel" in caplog.text


def test_entry_that_another_holder_compiles_is_loaded(tmp_path):
    path = tmp_path / "entry.pickle"
    create_dispatcher(add_one, compiled := tmp_path / "other.pickle")(1)
    dispatcher = create_dispatcher(add_one, path)
    thread = threading.Thread(target=dispatcher, args=[1])
    with lock_entry(path):
        thread.start()
        thread.join(0.2)
        assert thread.is_alive()
        compiled.rename(path)
    thread.join()
    assert dispatcher.stats.cache_hits.total() == 1


def test_callee_gets_literals_keywords_and_defaults(tmp_path):
    def combine(values):
        return sum_prefix(values, 4) + sum_prefix(values, 8) + scale_value(scale_value(1, factor=5))

    values = np.arange(8, dtype=np.float32)
    assert create_dispatcher(combine, tmp_path / "entry")(values) == 6 + 28 + 10
    assert numba.njit(combine)(values) == 6 + 28 + 10


def test_reassigned_and_constant_tuples_keep_their_values(tmp_path):
    def swap_repeatedly(pair, count):
        original = pair
        for _ in range(count):
            pair = Pair(pair.high, pair.low)
        return pair.low[0] * 10 + original.low[0]

    dispatcher = create_dispatcher(swap_repeatedly, tmp_path / "entry", can_allocate=False)
    pair = Pair(np.array([1]), np.array([2]))
    assert [dispatcher(pair, count) for count in range(3)] == [11, 21, 11]


def test_callee_allocates_and_raises_when_compiled_and_when_loaded(tmp_path):
    def double(value):
        return 2 * check_positive(value)

    for _ in range(2):
        dispatcher = create_dispatcher(double, tmp_path / "entry")
        assert dispatcher(3).tolist() == [6, 6]
        with pytest.raises(ValueError, match="'not positive', -3"):
            dispatcher(-3)


def test_lean_kernel_cannot_allocate():
    with pytest.raises(numba.core.errors.NumbaError, match="NRT required"):
        lean_kernel(lambda: np.zeros(1).sum())()


def test_definition_is_found_only_for_an_intrinsic():
    assert get_intrinsic_definition(intrinsic(add_one)) is add_one
    assert get_intrinsic_definition(add_one) is None


def test_bounds_check_reaches_inlined_callees(monkeypatch, tmp_path):
    @inline
    def read_element(values, index):
        return values[index]

    monkeypatch.setattr(numba.config, "BOUNDSCHECK", 1)
    dispatcher = create_dispatcher(lambda values: read_element(values, 2), tmp_path / "entry")
    with pytest.raises(IndexError):
        dispatcher(np.zeros(2))


def test_numba_is_left_unpatched_after_a_failed_compilation(tmp_path):
    with pytest.raises(numba.core.errors.TypingError):
        create_dispatcher(add_one, tmp_path / "entry")("text")
    assert "get_call_type" not in vars(numba.types.Function)
