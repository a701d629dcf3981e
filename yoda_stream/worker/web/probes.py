"""`/healthz`, `/readyz` and `/metrics`. They expose no visitor data and need no token."""

from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from yoda_stream.common.metrics import Metrics
from yoda_stream.worker.health import HealthState
from yoda_stream.worker.web.messages import Request, Response, format_headers
from yoda_stream.worker.web.router import Router

_TEXT_HEADERS = format_headers({"Content-Type": "text/plain; charset=utf-8"})
_METRICS_HEADERS = format_headers({"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})


def add_routes(router: Router, health: HealthState, metrics: Metrics) -> None:
    """Add to `router` the routes that report `health` and `metrics`."""

    def get_liveness(_: Request) -> Response:
        return _build_probe_response(health.get_liveness_fault())

    def get_readiness(_: Request) -> Response:
        return _build_probe_response(health.get_readiness_fault())

    def get_metrics(_: Request) -> Response:
        return Response(200, generate_latest(metrics.registry), _METRICS_HEADERS)

    router.add_route("GET", "/healthz", None, get_liveness)
    router.add_route("GET", "/readyz", None, get_readiness)
    router.add_route("GET", "/metrics", None, get_metrics)


def _build_probe_response(fault: str | None) -> Response:
    return Response(503 if fault else 200, f"{fault or 'ok'}\n".encode(), _TEXT_HEADERS)
