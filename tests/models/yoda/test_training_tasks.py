"""Training on a history that exceeds the sample, the blocks and the ranges of one task."""

import dataclasses
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from yoda_stream.common.spill import SpillDirectory
from yoda_stream.common.tasks import TaskRunner
from yoda_stream.demo.shop import Shop
from yoda_stream.kernels.sparse_lists import DECODED
from yoda_stream.models import session_blocks
from yoda_stream.models.cooccurrence import CONTENT
from yoda_stream.models.history import History
from yoda_stream.models.registry import fit_model, open_scorer
from yoda_stream.models.serialization import load_model, save_model
from yoda_stream.models.stored_lists import read_lists, take_lists
from yoda_stream.models.yoda.schema import create_default_aggregator
from yoda_stream.models.yoda.serving.feature_layout import Affinity
from yoda_stream.models.yoda.training import event_counts, heads, item_ranges, sample
from yoda_stream.models.yoda.training.tables import TableBuilder
from yoda_stream.settings.model import ModelSettings

SAMPLE_EVENTS = 2500
MAX_ARGUMENT_BYTES = 10_000


class RerunningExecutor(ThreadPoolExecutor):
    """Pickles arguments and results as a cluster does, and runs each task a second time."""

    def submit(self, function, *args):
        task = pickle.dumps((function, args))
        assert len(task) < MAX_ARGUMENT_BYTES

        def run_task():
            function, args = pickle.loads(task)
            function(*args)
            return pickle.loads(pickle.dumps(function(*args)))

        return super().submit(run_task)


@pytest.fixture(scope="module", autouse=True)
def use_small_limits():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sample, "MAX_SAMPLE_EVENTS", SAMPLE_EVENTS)
        patch.setattr(heads, "_LARGE_EVENT_COUNT", SAMPLE_EVENTS)
        patch.setattr(session_blocks, "_BLOCK_EVENTS", 1000)
        patch.setattr(event_counts, "_EVENTS_PER_TASK", 2000)
        yield


@pytest.fixture(scope="module")
def history():
    shop = Shop(600)
    return History.from_clicks(shop.generate_history(1200), shop.build_catalog())


@pytest.fixture(scope="module")
def model(history, use_small_limits):
    return fit_model(history, ModelSettings())


def assert_same_arrays(actual, expected, names):
    for name in names:
        np.testing.assert_array_equal(actual.arrays[name], expected.arrays[name], name, strict=True)


def test_threads_and_spilling_give_the_same_model_file(history, model, tmp_path):
    spill = SpillDirectory(tmp_path, min_bytes=1000)
    spilled = dataclasses.replace(spill.store_arrays(history), spill=spill)
    with TaskRunner.open_threads(3) as runner:
        actual = fit_model(spilled, ModelSettings(), runner)
    save_model(dataclasses.replace(actual, info=model.info), tmp_path / "actual")
    save_model(model, tmp_path / "expected")

    assert (tmp_path / "actual").read_bytes() == (tmp_path / "expected").read_bytes()
    open_scorer(load_model(tmp_path / "actual"))


def test_pickled_and_rerun_tasks_give_the_same_model(history, model, tmp_path):
    with RerunningExecutor(2) as executor:
        actual = fit_model(history, ModelSettings(), TaskRunner(executor, 2, tmp_path))

    assert actual.arrays.keys() == model.arrays.keys()
    assert_same_arrays(actual, model, model.arrays)


def test_counts_do_not_depend_on_blocks_or_person_ranges(history, model, monkeypatch):
    monkeypatch.setattr(session_blocks, "_BLOCK_EVENTS", len(history.events) + 1)
    monkeypatch.setattr(event_counts, "_EVENTS_PER_TASK", len(history.events))
    expected = fit_model(history, ModelSettings())

    assert_same_arrays(model, expected, expected.arrays)


def test_items_outside_the_sample_have_lists_and_embeddings(history, model):
    rows = np.setdiff1d(history.events["item"], history.events["item"][-SAMPLE_EVENTS:])

    assert len(rows) > 10
    assert np.diff(model.arrays["fine.ptr"])[rows].all()
    assert model.arrays["learned_embeddings"][rows].any(axis=1).all()
    assert not np.array_equal(model.arrays["heads"][0, 0, 0], create_default_aggregator())
    assert model.info.n_events == len(history.events)


def test_aggregator_is_fitted_against_tables_of_all_earlier_events(history, monkeypatch):
    event_counts_by_fold = []

    def create_builder(earlier, *arguments):
        event_counts_by_fold.append(len(earlier.events))
        return TableBuilder(earlier, *arguments)

    monkeypatch.setattr(heads, "TableBuilder", create_builder)
    fit_model(history, ModelSettings())

    assert min(event_counts_by_fold) > 0.69 * len(history.events) > SAMPLE_EVENTS


def test_embedding_neighbors_weigh_at_most_the_share_of_the_sample(history, model):
    weights = DECODED[model.arrays["fine.affinities"][:, Affinity.LEARNED]]
    totals = np.add.reduceat(weights, model.arrays["fine.ptr"][:-1])

    assert 0 < totals.max() < SAMPLE_EVENTS / len(history.events)


def test_query_items_limit_the_lists_and_given_heads_are_kept(history, model):
    items = np.array([40, 3, 40, 7], np.int32)
    limited = fit_model(history, ModelSettings(), query_items=items)
    reused = fit_model(history, ModelSettings(), heads=limited.arrays["heads"] + 1)

    row_count = history.items.n_clicked
    actual, expected = (read_lists(each, "fine", row_count, row_count) for each in (limited, model))
    assert np.flatnonzero(np.diff(actual.ptr)).tolist() == [3, 7, 40]
    np.testing.assert_equal(take_lists(actual, items), take_lists(expected, items))
    assert_same_arrays(limited, model, ["heads"])
    assert np.array_equal(reused.arrays["heads"], model.arrays["heads"] + 1)
    open_scorer(limited)


def test_tail_items_with_text_matches_skip_the_content_search(history, monkeypatch):
    monkeypatch.setattr(item_ranges, "HEAD_ROW_COUNT", 100)
    arrays = fit_model(history, ModelSettings(yoda={"learned_aggregator": False})).arrays

    head, tail = np.split(arrays["fine.channels"][:, CONTENT], [arrays["fine.ptr"][100]])
    assert head.any()
    assert not tail.any()
    assert arrays["favourites"][100:].any(axis=1).all()
