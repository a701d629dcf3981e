import functools
import os

import pytest

from tests.support.kafka import wait_until
from tests.support.stream import StreamFixture
from yoda_stream.domain.types import Item

pytestmark = pytest.mark.kafka

BLOCK_RULE = '[rules]\nblock_items = ["JUG"]\n'


def test_a_settings_edit_during_startup_is_loaded(kafka_settings, workers, tmp_path):
    config, edited = tmp_path / "yoda.toml", tmp_path / "edited.toml"
    edited.write_text(BLOCK_RULE)
    # A FIFO blocks the worker's first read, so the edit lands between it and any later read.
    os.mkfifo(config)
    worker = workers.start("--config", config, ready=False)
    with config.open("w"):
        edited.replace(config)
    worker.wait_ready()
    stream = StreamFixture(kafka_settings)
    stream.upsert_items([Item("007"), Item("MUG"), Item("JUG")])

    count_reloads = functools.partial(worker.get_metric, "yoda_settings_reloads_total")
    wait_until(lambda: count_reloads(outcome="applied"), 20)
    wait_until(lambda: stream.get_items_after("007").keys() == {"MUG"})
    assert count_reloads() == 1
