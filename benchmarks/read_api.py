"""The read API of a real worker under open-loop load, timed at the client."""

import json
from collections.abc import Sequence

import numpy as np

from benchmarks.harness import Measurement, Options, main
from benchmarks.http_load import encode_get, encode_post, send_load
from benchmarks.rig import generate_live_clicks, get_cpu_seconds, open_deployment
from tests.support.kafka import wait_until
from tests.support.worker import Worker
from yoda_stream.demo.broker import LocalBroker

RATE = 2000
_SECONDS = 5
_CONNECTIONS = 64
_N_CLICKS = 20_000


def _summarize_latencies(
    name: str, workers: Sequence[Worker], requests: Sequence[bytes], rate: int
) -> list[Measurement]:
    processes = [worker.process for worker in workers]
    before = get_cpu_seconds(*processes)
    result = send_load(workers[0].port, requests, rate * _SECONDS, _CONNECTIONS, rate)
    latencies = result.latencies_ms
    n_degraded = result.degraded_count
    capacity = len(latencies) / (get_cpu_seconds(*processes) - before)
    p90, p99 = np.percentile(latencies, [90, 99])
    is_target = rate == RATE
    return [
        Measurement(
            f"{name}: for a core's second",
            capacity,
            "requests",
            at_least=RATE if is_target else None,
        ),
        Measurement(f"  p90 at {rate:,}/s", p90, "ms", at_most=3.5 if is_target else None),
        Measurement("  p99", p99, "ms", at_most=50 if n_degraded else None),
        Measurement("  degraded", 100 * n_degraded / len(latencies), "%"),
    ]


def run_benchmark(options: Options) -> list[Measurement]:
    records = generate_live_clicks(_N_CLICKS)
    clicks = [json.loads(value) for _, value in records[::4]]
    gets = [encode_get(click["session_id"]) for click in clicks]
    explained = [encode_get(click["session_id"], "?explain=true") for click in clicks]
    posts = [
        encode_post(
            {"session_id": a["session_id"], "placement": "product", "on_screen": [b["item_id"]]}
        )
        for a, b in zip(clicks, reversed(clicks), strict=True)
    ]
    with LocalBroker() as broker, open_deployment(broker) as deployment:
        deployment.publish_shop()
        first = deployment.workers.start()
        deployment.send_records(records)
        wait_until(lambda: first.get_metric("yoda_events_total", outcome="accepted") == _N_CLICKS)
        measurements = _summarize_latencies("GET for a session", [first], gets, RATE)
        measurements += _summarize_latencies("POST for a page", [first], posts, RATE)
        measurements += _summarize_latencies("GET with explain", [first], explained, RATE // 10)

        second = deployment.workers.start(ready=False)
        measurements += _summarize_latencies("GET while a worker joins", [first], gets, RATE // 4)
        second.wait_ready()
        first.wait_ready()
        measurements += _summarize_latencies(
            "GET on two workers, half by proxy", [first, second], gets, RATE // 2
        )
        second.freeze()
        measurements += _summarize_latencies(
            "GET with the other worker frozen", [first], gets, RATE // 10
        )
        second.resume()
        broker.pause()
        try:
            measurements += _summarize_latencies(
                "GET with Kafka frozen", [first, second], gets, RATE // 4
            )
        finally:
            broker.resume()
    return measurements


if __name__ == "__main__":
    main(run_benchmark)
