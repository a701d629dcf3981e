"""A direct call gives the result of numba's dispatcher, whatever the earlier calls were."""

import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numba
import numpy as np
import pytest

from yoda_stream.kernels.direct_call import create_direct_call
from yoda_stream.kernels.jit import lean_kernel

ROW = np.dtype([("count", "i2"), ("total", "i8")])


class Table(NamedTuple):
    is_enabled: bool
    is_negated: bool
    scale: float
    rows: np.ndarray
    matrices: tuple[np.ndarray, np.ndarray]


@lean_kernel
def sum_arguments(table, values, offset):
    if offset == -2:
        raise IndexError("offset is -2")
    total = offset + table.rows[-1].total + table.matrices[0][-1, 0] + table.matrices[1][0, -1]
    for index in range(len(values)):
        total += values[index]
    table.rows[0].count += 1
    return np.int64(table.is_enabled * total * table.scale * (-1 if table.is_negated else 1))


@lean_kernel
def is_first_positive(values):
    return values[0] > 0


@lean_kernel
def get_first_value(values):
    return values[0]


def build_table(random):
    rows = np.zeros(random.integers(1, 5), ROW)
    rows["total"] = random.integers(100)
    matrices = tuple(random.integers(100, size=random.integers(1, 4, 2)) for _ in range(2))
    return Table(bool(random.random() < 0.9), bool(random.random() < 0.5), 1.5, rows, matrices)


def test_result_equals_the_dispatcher_for_changing_arguments_and_types():
    random = np.random.default_rng(0)
    call = create_direct_call(sum_arguments)
    table = build_table(random)
    for _ in range(500):
        if random.random() < 0.3:
            table = build_table(random)
        values = random.integers(100, size=random.integers(6))
        values = [values, values[::2], values.astype(np.float64)][random.integers(3)]
        offset = [-1, 2**40, np.int64(3)][random.integers(3)]
        previous_count = table.rows["count"][0]
        assert call(table, values, offset) == sum_arguments(table, values, offset)
        assert table.rows["count"][0] == previous_count + 2


def test_repeated_call_bypasses_the_dispatcher():
    call = create_direct_call(is_first_positive)
    results = [call(np.array([value])) for value in (1, 1, -1)]
    assert results == [True, True, False]
    assert [type(result) for result in results] == [bool, int, int]


def test_errors_are_raised_and_leave_the_call_usable():
    table = build_table(np.random.default_rng(1))
    values = np.arange(3)
    call = create_direct_call(sum_arguments)
    expected = call(table, values, 0)
    with pytest.raises(IndexError, match="offset is -2"):
        call(table, values, -2)
    with pytest.raises(OverflowError):
        call(table, values, 2**70)
    with pytest.raises(TypeError, match="not enough arguments"):
        call(table, values)
    read_only_rows = np.frombuffer(table.rows.tobytes(), ROW)
    with pytest.raises(numba.TypingError):
        call(table._replace(matrices=(read_only_rows, read_only_rows)), values, 0)
    assert call(table, values, 0) == expected


def test_float_result_is_refused():
    with pytest.raises(TypeError, match="must return int, bool or None, not float64"):
        create_direct_call(get_first_value)(np.ones(1))


def test_only_the_latest_tuple_is_kept_alive():
    random = np.random.default_rng(2)
    call = create_direct_call(sum_arguments)
    references = []
    for _ in range(3):
        table = build_table(random)
        references.append(weakref.ref(table.rows))
        call(table, np.arange(3), 0)
    del table
    assert [reference() is None for reference in references] == [True, True, False]
    del call
    assert references[-1]() is None


def test_threads_can_share_a_call():
    call = create_direct_call(sum_arguments)

    def count_mismatches(seed):
        table = build_table(np.random.default_rng(seed))
        values = np.arange(1000 + seed)
        expected = sum_arguments(table, values, seed)
        return sum(call(table, values, seed) != expected for _ in range(2000))

    with ThreadPoolExecutor(3) as executor:
        assert list(executor.map(count_mismatches, range(3))) == [0, 0, 0]
