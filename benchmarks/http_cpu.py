"""A real worker's CPU for an HTTP request, beside an aiohttp handler that computes nothing."""

import contextlib
import json
import statistics
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import Measurement, Options, main
from benchmarks.http_load import encode_get, encode_post, send_load
from benchmarks.request_cases import (
    EXPERIMENT_SETTINGS,
    TOP,
    UNKNOWN_ITEM_CASE,
    build_request_cases,
)
from benchmarks.rig import (
    BenchmarkDeployment,
    generate_live_clicks,
    get_cpu_seconds,
    get_shop,
    open_deployment,
)
from tests.support.kafka import wait_until
from tests.support.worker import http_get
from yoda_stream.demo.broker import LocalBroker, find_free_port

_CONNECTION_COUNT = 8
_CLICK_COUNT = 20_000
_ROUND_COUNT = 5
_SATURATED_COUNT = 8000
_LIGHT_RATE = 500
_LIGHT_COUNT = 1000
_CASE_COUNT = 2000
_USER_COUNT = 2000


class _Server(NamedTuple):
    port: int
    processes: Sequence[subprocess.Popen[bytes]]

    def measure_cpu_us(
        self, requests: Sequence[bytes], count: int, rate: int | None = None
    ) -> float:
        """Return the CPU time of `processes` for each of `count` `requests` at `rate`."""
        before = get_cpu_seconds(*self.processes)
        result = send_load(self.port, requests, count, _CONNECTION_COUNT, rate)
        assert not result.degraded_count
        return 1e6 * (get_cpu_seconds(*self.processes) - before) / count


@contextlib.contextmanager
def _start_aiohttp(payload_bytes: int) -> Iterator[_Server]:
    port = find_free_port()
    script = Path(__file__).parent / "peers/aiohttp_handler.py"
    with subprocess.Popen([sys.executable, script, str(port), str(payload_bytes)]) as process:
        try:
            wait_until(lambda: http_get(f"http://127.0.0.1:{port}/")[0])
            yield _Server(port, [process])
        finally:
            process.kill()


def _compare_servers(
    label: str, ours: _Server, peer: _Server, requests: Sequence[bytes], rate: int | None = None
) -> Measurement:
    """Return the medians of interleaved rounds of `requests` at `rate`, or saturated."""
    count = _LIGHT_COUNT if rate else _SATURATED_COUNT
    rounds = [
        [server.measure_cpu_us(requests, count, rate) for server in (ours, peer)]
        for _ in range(_ROUND_COUNT)
    ]
    our_us, peer_us = map(statistics.median, zip(*rounds, strict=True))
    return Measurement(label, our_us, "µs", "aiohttp", peer_us, at_most=None if rate else 1)


def _import_users(deployment: BenchmarkDeployment) -> list[str]:
    """Import one past session for each of some users, and return their ids."""
    clicks = get_shop().generate_history(_USER_COUNT, seed=2)
    clicks = clicks.with_columns(user_id="session_id")
    deployment.import_clicks(clicks)
    return clicks["user_id"].to_list()


def run_benchmark(options: Options) -> list[Measurement]:
    records = generate_live_clicks(_CLICK_COUNT)
    clicks = [json.loads(value) for _, value in records]
    session_ids = [click["session_id"] for click in clicks[::4]]
    gets = [encode_get(session_id, f"?top={TOP}") for session_id in session_ids]
    posts = [
        encode_post({"session_id": session_id, "on_screen": [click["item_id"]], "top": TOP})
        for session_id, click in zip(session_ids, reversed(clicks), strict=False)
    ]
    with LocalBroker() as broker, open_deployment(broker) as deployment:
        deployment.publish_shop()
        user_ids = _import_users(deployment)
        worker = deployment.workers.start(web__proxy_timeout_s=1, **EXPERIMENT_SETTINGS)
        deployment.send_records(records)
        wait_until(
            lambda: worker.get_metric("yoda_events_total", outcome="accepted") == _CLICK_COUNT
        )
        ours = _Server(worker.port, [worker.process])
        payload_bytes = send_load(worker.port, posts, len(posts), 1).body_bytes // len(posts)
        with _start_aiohttp(payload_bytes) as peer:
            rows = [
                _compare_servers(f"POST for a page, top {TOP}, saturated", ours, peer, posts),
                _compare_servers(f"  at {_LIGHT_RATE}/s", ours, peer, posts, _LIGHT_RATE),
                _compare_servers(f"GET for a session, top {TOP}, saturated", ours, peer, gets),
            ]
        for label, case in build_request_cases(session_ids, user_ids).items():
            count = len(case) if label == UNKNOWN_ITEM_CASE else _CASE_COUNT
            cpu_us = ours.measure_cpu_us(list(map(encode_post, case)), count)
            rows.append(Measurement(f"POST, saturated: {label}", cpu_us, "µs"))

        second = deployment.workers.start(web__proxy_timeout_s=1, **EXPERIMENT_SETTINGS)
        wait_until(lambda: not send_load(worker.port, posts, 100, 1).degraded_count)
        both = _Server(worker.port, [worker.process, second.process])
        cpu_us = both.measure_cpu_us(posts, _SATURATED_COUNT)
        return [*rows, Measurement("POST on two workers, half by proxy: both", cpu_us, "µs")]


if __name__ == "__main__":
    main(run_benchmark)
