import logging

import numpy as np
import orjson

from yoda_stream.common.clock import get_epoch_ms
from yoda_stream.common.json_logging import JsonFormatter, RateLimitFilter
from yoda_stream.common.metrics import Metrics


def test_latency_histogram_observes_batches():
    metrics = Metrics()
    now_ms = get_epoch_ms()
    metrics.latency.observe_since(np.full(2500, now_ms - 100_000))
    metrics.latency.observe_since(np.array([now_ms + 60_000, now_ms - 400_000]))

    def get_bucket_count(bound):
        return metrics.registry.get_sample_value("yoda_latency_seconds_bucket", {"le": bound})

    assert [get_bucket_count(le) for le in ("0.001", "30.0", "300.0", "+Inf")] == [1, 1, 2501, 2502]
    assert metrics.registry.get_sample_value("yoda_latency_seconds_sum") >= 250_400


def make_record(created, level=logging.WARNING, **fields):
    return logging.makeLogRecord({"msg": "no", "levelno": level, "created": created, **fields})


def test_rate_limit_counts_suppressed_warnings():
    rate_limit = RateLimitFilter()
    assert sum(rate_limit.filter(make_record(second / 100)) for second in range(1000)) == 3
    assert rate_limit.filter(make_record(11, lineno=7))
    assert rate_limit.filter(make_record(11, logging.INFO))
    assert rate_limit.filter(later := make_record(61))
    assert later.suppressed == 997


def test_log_line_is_one_json_object_for_any_text():
    line = JsonFormatter().format(make_record(0, levelname="WARNING", reason='a\n"b"', offset=7))
    assert "\n" not in line
    expected = {"level": "warning", "message": "no", "reason": 'a\n"b"', "offset": 7}
    assert orjson.loads(line).items() >= expected.items()
