"""The order of a task's steps, and its cleanup."""

from contextlib import ExitStack
from functools import partial

import pytest

from tests.support.engine import START_MS, EngineFixture, make_popular_model
from yoda_stream.domain.types import Click
from yoda_stream.engine.catalog.rebuild_task import RebuildTask
from yoda_stream.models.popular import PopularScorer


def test_returned_steps_run_before_queued_steps():
    calls = []
    first, second, third = (partial(calls.append, number) for number in (1, 2, 3))
    RebuildTask([lambda: [first, second], third]).run_to_completion()
    assert calls == [1, 2, 3]


def test_failed_step_closes_the_task():
    calls = []
    cleanup = ExitStack()
    cleanup.callback(calls.append, "cleanup")
    task = RebuildTask([partial(int, "invalid"), partial(calls.append, "step")], cleanup=cleanup)
    with pytest.raises(ValueError, match="invalid"):
        task.run_step()
    assert not task.run_step()
    assert calls == ["cleanup"]


def test_closed_rebuild_has_no_lasting_effect():
    model = make_popular_model(["a"])
    engine = EngineFixture(model)
    task = engine.catalog.create_model_rebuild(PopularScorer(make_popular_model(["b"])))
    assert task.run_step()
    task.close()
    for start in range(0, 10_000, 500):
        item_ids = map(str, range(start, start + 500))
        engine.send_clicks([Click("s", item_id, START_MS) for item_id in item_ids])
    assert engine.model is model
    assert engine.catalog.items.n_codes < 5000  # An open rebuild would suspend collection.
