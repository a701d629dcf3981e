"""The deployment files, validated by the programs that would read them."""

import json
import os
import secrets
import subprocess

import pytest
import yaml

from tests.support.kafka import wait_until
from tests.support.tools import DEPLOY, ROOT, find_tool, run_tool, start_tool
from yoda_stream.demo.broker import find_free_port
from yoda_stream.settings import load_settings

pytestmark = pytest.mark.extra


def compose(**variables):
    inherited = {name: text for name, text in os.environ.items() if name[:5] != "YODA_"}
    matches = run_tool(
        "docker-compose", "config", "--format=json", cwd=ROOT, env=inherited | variables
    )
    return json.loads(matches)["services"]


def test_promtool_validates_every_rule():
    run_tool("promtool", "check", "config", "--lint-fatal", DEPLOY / "prometheus/prometheus.yml")
    cases = list(ROOT.glob("tests/deploy/rules_*.yml"))
    run_tool("promtool", "test", "rules", *cases)
    tested = "".join(path.read_text() for path in cases)
    for group in yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"]:
        for rule in group["rules"]:
            assert f'alertname="{rule["alert"]}"' in tested
            assert rule["annotations"]["action"]


def test_compose_network_configuration_is_consistent():
    services = compose()
    assert {port["host_ip"] for s in services.values() for port in s.get("ports", [])} == {
        "127.0.0.1"
    }
    addresses = {
        f"{name}:{p['target']}" for name, s in services.items() for p in s.get("ports", [])
    }
    (job,) = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())["scrape_configs"]
    assert set(job["static_configs"][0]["targets"]) == {a for a in addresses if "worker" in a}

    provisioning = DEPLOY / "grafana/provisioning"
    sources = yaml.safe_load((provisioning / "datasources/prometheus.yml").read_text())
    assert sources["datasources"][0]["url"].removeprefix("http://") in addresses
    boards = yaml.safe_load((provisioning / "dashboards/yoda-stream.yml").read_text())
    mounted = {mount["target"]: mount["source"] for mount in services["grafana"]["volumes"]}
    assert mounted[boards["providers"][0]["options"]["path"]] == str(DEPLOY / "grafana/dashboards")

    broker = services["shop"]["environment"]["YODA_BROKER"]
    assert f"://{broker}" in services["kafka"]["environment"]["KAFKA_ADVERTISED_LISTENERS"]


@pytest.mark.parametrize("given", [{}, {"YODA_WEB__CONSOLE_TOKEN": "0123456789abcdef"}])
def test_compose_worker_settings_are_valid_without_a_builtin_token(given, monkeypatch):
    services = compose(**given)
    for name, text in services["worker-1"]["environment"].items():
        if text is not None:
            monkeypatch.setenv(name, text)
    settings = load_settings()
    assert settings.namespace == services["shop"]["command"][-1]
    assert (bool(settings.web.console_token), settings.web.read_token) == (bool(given), None)


@pytest.fixture
def kubectl(tmp_path):
    """A real API server with no nodes: it judges objects, and runs none."""
    store = f"http://127.0.0.1:{find_free_port()}"
    peers = find_free_port()
    port = find_free_port()
    key = tmp_path / "accounts.key"
    token = secrets.token_hex()
    run_tool("openssl", "genrsa", "-out", key, 2048)
    (tmp_path / "tokens").write_text(f"{token},tester,1,system:masters\n")
    client = [
        f"--server=https://127.0.0.1:{port}",
        f"--certificate-authority={tmp_path}/apiserver.crt",
        f"--token={token}",
        f"--kubeconfig={os.devnull}",
        f"--cache-dir={tmp_path}/cache",
    ]
    etcd = start_tool(
        "etcd",
        f"--data-dir={tmp_path}/etcd",
        f"--listen-client-urls={store}",
        f"--advertise-client-urls={store}",
        f"--listen-peer-urls=http://127.0.0.1:{peers}",
    )
    server = start_tool(
        "kube-apiserver",
        f"--etcd-servers={store}",
        f"--cert-dir={tmp_path}",
        f"--secure-port={port}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        "--service-cluster-ip-range=10.0.0.0/24",
        f"--token-auth-file={tmp_path}/tokens",
        "--service-account-issuer=tests",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
    )
    with etcd, server as process:

        def is_ready():
            assert process.poll() is None
            kubectl_options = [find_tool("kubectl"), *client, "get", "--raw=/readyz"]
            return subprocess.run(kubectl_options, capture_output=True).returncode == 0

        wait_until(is_ready, 120, "the API server")
        yield lambda *words, **options: run_tool("kubectl", *client, *words, **options)


def test_kubernetes_accepts_the_manifests_under_its_strictest_pod_security(kubectl):
    kubectl("create", "namespace", "shop")
    kubectl("label", "namespace", "shop", "pod-security.kubernetes.io/warn=restricted")
    apply = ["apply", "-n", "shop", "--validate=strict", "--warnings-as-errors"]
    stored = json.loads(kubectl(*apply, "-k", DEPLOY / "kubernetes", "-o", "json"))["items"]
    spec = {(each["kind"], each["metadata"]["name"]): each.get("spec") for each in stored}

    workers = spec["Deployment", "yoda-worker"]
    labels = workers["template"]["metadata"]["labels"]
    assert workers["replicas"] == 2
    assert spec["Service", "yoda-worker"]["selector"] == labels
    assert spec["PodDisruptionBudget", "yoda-worker"]["selector"]["matchLabels"] == labels
    assert spec["Deployment", "yoda-compaction"]["template"]["metadata"]["labels"] != labels

    stored = json.loads(kubectl(*apply, "-k", DEPLOY / "dask", "-o", "json"))["items"]
    spec = {(each["kind"], each["metadata"]["name"]): each.get("spec") for each in stored}
    pods = {name: value["template"] for (kind, name), value in spec.items() if kind == "Deployment"}
    service = spec["Service", "yoda-dask-scheduler"]
    assert service["selector"] == pods["yoda-dask-scheduler"]["metadata"]["labels"]
    for name in ("yoda-compaction", "yoda-dask-worker"):
        (container,) = pods[name]["spec"]["containers"]
        assert f"tcp://yoda-dask-scheduler:{service['ports'][0]['port']}" in str(container)
        assert {"name": "jobs", "mountPath": "/var/cache/yoda/models"} in container["volumeMounts"]

    manifests = kubectl("kustomize", DEPLOY / "kubernetes")
    for right, wrong in [("readinessProbe", "readyProbe"), ("Root: true", "Root: false")]:
        with pytest.raises(AssertionError, match=r"unknown field|violate PodSecurity"):
            kubectl(*apply, "--dry-run=server", "-f", "-", input=manifests.replace(right, wrong))
