"""Real Prometheus scrapes a real worker, and answers every query that we ship."""

import asyncio
import json
import math
import re
import urllib.parse

import pytest
import yaml

from tests.support.kafka import create_topic, produce, wait_until
from tests.support.stream import get_shop
from tests.support.tools import DEPLOY, start_tool
from tests.support.worker import http_get
from yoda_stream.demo.broker import find_free_port
from yoda_stream.kafka.stores.history_import import import_clicks

pytestmark = [pytest.mark.extra, pytest.mark.kafka]

SELECTOR = re.compile(r"\b(?:up|job\w*:[\w:]+|yoda_\w+)\b(?:\{[^}]*\})?")


class Prometheus:
    """The shipped configuration, but with our own target and at a faster pace."""

    def __init__(self, directory, target):
        config = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())
        config["global"] = {"scrape_interval": "2s", "evaluation_interval": "1s"}
        config["rule_files"] = [str(DEPLOY / "prometheus" / name) for name in config["rule_files"]]
        config["scrape_configs"][0]["static_configs"] = [{"targets": [target]}]
        (directory / "prometheus.yml").write_text(yaml.safe_dump(config))
        self._address = f"127.0.0.1:{find_free_port()}"
        self.running = start_tool(
            "prometheus",
            f"--config.file={directory}/prometheus.yml",
            f"--storage.tsdb.path={directory}/series",
            f"--web.listen-address={self._address}",
        )

    def request_path(self, name, **query):
        status, body = http_get(
            f"http://{self._address}/api/v1/{name}?{urllib.parse.urlencode(query)}"
        )
        assert status == 200, f"{query}: {body}"
        return json.loads(body)["data"]

    def query_values(self, query):
        matches = (
            float(series["value"][1])
            for series in self.request_path("query", query=query)["result"]
        )
        return list(filter(math.isfinite, matches))

    def list_rules(self):
        return [rule for group in self.request_path("rules")["groups"] for rule in group["rules"]]


def dashboard_queries():
    board = json.loads((DEPLOY / "grafana/dashboards/yoda-stream.json").read_text())
    queries = [target["expr"] for panel in board["panels"] for target in panel.get("targets", [])]
    jobs = re.fullmatch(r"label_values\((\w+), job\)", board["templating"]["list"][1]["query"])[1]
    return [
        query.replace("$job", "yoda-stream").replace("$__rate_interval", "1m")
        for query in (jobs, *queries)
    ]


def test_prometheus_evaluates_every_query_against_a_real_worker(stream, workers, tmp_path):
    broker = stream.settings.broker
    tracked = f"{stream.settings.namespace}-tracker"
    create_topic(broker, tracked)
    stream.upsert_items(get_shop().build_catalog())
    asyncio.run(import_clicks(stream.settings, get_shop().generate_history(1000)))
    worker = workers.start(
        inputs__topics=tracked,
        compaction__enabled=True,
        compaction__trends_interval_s=15,
        experiments={"trial": {"arms": {"control": {}, "treatment": {}}}},
        ready=False,
    )
    prometheus = Prometheus(tmp_path, f"127.0.0.1:{worker.port}")
    shoppers = get_shop().create_live_shoppers(20, 3)

    def send_traffic():
        clicks = [
            {"session_id": c.session_id, "item_id": c.item_id}
            for c in shoppers.generate_clicks(40, 0)
        ]
        produce(broker, tracked, [(None, click) for click in clicks])

    with prometheus.running:
        worker.wait_ready()
        wait_until(lambda: worker.find_log_records("model adopted"), 240, "a model")
        rules = prometheus.list_rules()
        unanswered = {*dashboard_queries()}
        # An alert that is quiet must be so for a reason other than a misspelt name or label.
        unanswered |= {selector for rule in rules for selector in SELECTOR.findall(rule["query"])}
        unanswered |= {rule["name"] for rule in rules if rule["type"] == "recording"}
        assert len(unanswered) > 50

        def is_all_answered():
            send_traffic()
            unanswered.difference_update([q for q in unanswered if prometheus.query_values(q)])
            return not unanswered

        wait_until(is_all_answered, 90, unanswered)
        assert (
            0.1
            < prometheus.query_values("job:yoda_hits:rate5m / job:yoda_judged_lists:rate5m")[0]
            < 1
        )
        assert {rule["health"] for rule in prometheus.list_rules()} == {"ok"}
        assert {line["level"] for line in map(json.loads, worker.output.splitlines())} == {"info"}

        assert not worker.find_log_records("clustering")

        def get_firing_alerts():
            # Latency depends on how busy this machine is.
            names = {
                alert["labels"]["alertname"]
                for alert in prometheus.request_path("alerts")["alerts"]
            }
            return names - {"YodaLatencyHigh"}

        wait_until(lambda: not get_firing_alerts(), 30, "no alert")
        produce(broker, tracked, [(None, b"not JSON")] * 200)
        assert wait_until(get_firing_alerts, 30, "an alert") == {"YodaDeadLetters"}
        assert len(worker.find_log_records("record rejected")) == 3
