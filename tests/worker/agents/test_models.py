import asyncio
import dataclasses

import numpy as np
import pytest

from tests.support.broadcast import make_single_item_model, publish_unchecked, save_to_directory
from tests.support.kafka import wait_until
from tests.support.stream import StreamFixture, make_click
from yoda_stream.kafka.stores.model_transfer import ModelWriter
from yoda_stream.models import serialization
from yoda_stream.models.history import History
from yoda_stream.models.trends import fit_trends

pytestmark = pytest.mark.kafka


def wait_until_serving(model, *workers):
    for worker in workers:
        wait_until(lambda w=worker: w.get_metric("yoda_model_info", version=model.version))


def test_live_model_selection_applies_to_every_worker(yoda, workers, tmp_path):
    a, b, c = map(make_single_item_model, "abc")
    for model in (a, b):
        yoda("models", "publish", save_to_directory(model, tmp_path))
    first = workers.start()
    assert first.get_metric("yoda_model_info", version=b.version)  # Loaded before it was ready.
    yoda("models", "rollback")
    wait_until_serving(a, first)
    yoda("models", "publish", save_to_directory(c, tmp_path))
    second = workers.start()
    for worker in (first, second):
        assert worker.get_metric("yoda_model_info", version=a.version)
        assert worker.get_metric("yoda_model_pinned") == 1
    yoda("models", "unpin")
    wait_until_serving(c, first, second)
    yoda("models", "pin", b.version)
    wait_until_serving(b, first, second)


def test_invalid_model_does_not_replace_the_serving_model(kafka_settings, workers, tmp_path):
    stream = StreamFixture(kafka_settings)
    good = make_single_item_model("good")

    def publish_file(model, corrupt_bytes=bytes):
        path = save_to_directory(model, tmp_path)
        path.write_bytes(corrupt_bytes(path.read_bytes()))
        asyncio.run(publish_unchecked(kafka_settings, path, model.info))

    publish_file(good)
    worker = workers.start()
    publish_file(make_single_item_model("truncated"), lambda data: data[:-3])
    wait_until(lambda: worker.get_metric("yoda_model_loads_total", outcome="refused") == 1)
    publish_file(make_single_item_model("corrupt"), lambda data: data[:-1] + b"?")
    wait_until(lambda: worker.get_metric("yoda_model_loads_total", outcome="refused") == 2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(serialization, "FORMAT_VERSION", serialization.FORMAT_VERSION + 1)
        publish_file(make_single_item_model("newer"))
    wait_until(lambda: worker.get_metric("yoda_model_loads_total", outcome="refused") == 3)
    out_of_bounds = make_single_item_model("out of bounds")
    items = dataclasses.replace(
        out_of_bounds.items, item_ids=["a", "b"], variant_rows=np.int32([9])
    )
    publish_file(dataclasses.replace(out_of_bounds, items=items))
    wait_until(lambda: worker.get_metric("yoda_model_loads_total", outcome="refused") == 4)

    reasons = " ".join(line["reason"] for line in worker.find_log_records("model refused"))
    assert all(word in reasons for word in ("not a whole", "checksum", "upgrade"))
    stream.send_clicks([make_click("s", "other", 0)])
    (served,) = stream.read_lists(1)
    assert (served["model"], served["items"][0]["item_id"]) == (good.version, "good")
    assert workers.start().get_metric("yoda_model_info", version=good.version)


def test_trends_apply_under_a_pin_until_stale(kafka_settings, yoda, workers, tmp_path):
    yoda("models", "publish", save_to_directory(make_single_item_model("a"), tmp_path))
    yoda("models", "pin", "live")
    worker = workers.start()
    trends = fit_trends(History.empty(), 0)

    async def publish_file(fresh_ms):
        async with ModelWriter.open(kafka_settings) as writer:
            await writer.publish_trends(save_to_directory(trends, tmp_path), trends.info, fresh_ms)

    asyncio.run(publish_file(600_000))
    wait_until(lambda: worker.get_metric("yoda_trends_age_seconds") > 0)
    assert workers.start(compaction__trends=False).get_metric("yoda_trends_age_seconds") == -1
    asyncio.run(publish_file(2000))
    wait_until(lambda: worker.get_metric("yoda_trends_age_seconds") == -1)
