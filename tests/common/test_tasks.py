"""Tasks run in order of submission, and share large arguments through files."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from yoda_stream.common.spill import SpillDirectory
from yoda_stream.common.tasks import TaskRunner
from yoda_stream.domain.feature_matrix import EVENT


@pytest.mark.parametrize("thread_count", [1, 3])
def test_map_yields_results_in_order_and_submits_lazily(thread_count):
    arguments = iter(range(-100, 0))
    with TaskRunner.open_threads(thread_count) as runner:
        results = runner.map(abs, arguments)
        assert next(results) == 100
        assert arguments.__length_hint__() >= 100 - 2 * thread_count
        assert list(results) == list(range(99, 0, -1))


@pytest.mark.parametrize("thread_count", [1, 3])
def test_task_error_reaches_the_caller(thread_count):
    with TaskRunner.open_threads(thread_count) as runner, pytest.raises(ValueError, match="seven"):
        list(runner.map(int, ["1", "seven"]))


@pytest.mark.parametrize("thread_count", [1, 3])
def test_prefetching_keeps_the_order_and_reads_one_value_ahead(thread_count):
    source = iter(range(100))
    with TaskRunner.open_threads(thread_count) as runner:
        values = runner.prefetch_values(source)
        assert next(values) == 0
        assert source.__length_hint__() >= 98
        assert list(values) == list(range(1, 100))


def test_a_distributed_runner_keeps_single_steps_in_this_process(tmp_path):
    with ThreadPoolExecutor(1) as executor:
        runner = TaskRunner(executor, 1, tmp_path)
        assert runner.submit(threading.get_ident).result() == threading.get_ident()
        assert threading.get_ident() not in runner.map(lambda _: threading.get_ident(), range(2))


def test_shared_value_pickles_as_the_path_of_a_private_file(tmp_path):
    events = SpillDirectory(tmp_path).create_array(100_000, EVENT)
    events["item"] = np.arange(len(events))
    arrays = [events[3:], events["item"], np.arange(6).reshape(2, 3).T, np.empty((0, 4))]
    handle = pickle.dumps(TaskRunner(shared_directory=tmp_path).share_value(arrays))
    assert len(handle) < 1000
    for actual, expected in zip(pickle.loads(handle).load(), arrays, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
        assert actual.flags.writeable
    assert [path.stat().st_mode & 0o777 for path in tmp_path.iterdir()] == [0o600]
