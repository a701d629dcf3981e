import json
from typing import get_args

import numpy as np
import pytest

from tests.support.baskets import make_basket_clicks
from tests.support.broadcast import get_live_model, write_history_file
from tests.support.kafka import wait_until
from tests.support.stream import StreamFixture, keep_newest_lists, make_click, without_seq
from yoda_stream.settings.model import Algorithm


@pytest.mark.kafka
def test_broadcast_model_of_each_algorithm_serves_the_same_list_as_replay(
    kafka_settings, workers, yoda, tmp_path
):
    random = np.random.default_rng(0)
    baskets = [[f"{n % 4}-{item}" for item in random.permutation(8)[:4]] for n in range(200)]
    yoda("import", write_history_file(tmp_path, make_basket_clicks(baskets)))
    stream = StreamFixture(kafka_settings)
    worker = workers.start()

    for number, algorithm in enumerate(get_args(Algorithm), 1):
        assert yoda("compact", "--once", model__algorithm=algorithm).startswith("published")
        info = get_live_model(kafka_settings).info
        wait_until(
            lambda n=number: worker.get_metric("yoda_model_loads_total", outcome="adopted") >= n,
            300,
        )
        clicks = [
            make_click(algorithm, "2-0", 2 * number),
            make_click(algorithm, "2-1", 2 * number + 1),
        ]
        stream.send_clicks(clicks)
        served = keep_newest_lists(stream.read_lists(2 * number))[algorithm]

        yoda("models", "export", info.version, "--out", model := tmp_path / "exported.yoda")
        replayed = yoda(
            "replay", write_history_file(tmp_path, clicks), "--model", model
        ).splitlines()
        assert info.algorithm == algorithm
        assert without_seq(served) == without_seq(json.loads(replayed[-1]))
        assert algorithm == "popular" or served["items"][0]["item_id"].startswith("2-")
