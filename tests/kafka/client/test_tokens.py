"""OAUTHBEARER on real Kafka with a local issuer, and MSK IAM as far as it runs without AWS."""

import asyncio
import base64
import sys
import threading
import time
import urllib.parse

import pytest

from tests.support.broadcast import write_history_file
from tests.support.kafka import create_topic, produce, read_topic, wait_until
from tests.support.stream import make_click
from tests.support.token_issuer import CLIENT_SECRET
from tests.support.worker import WorkerPool
from yoda_stream.demo.broker import find_free_port
from yoda_stream.errors import BrokerError, SettingsError
from yoda_stream.kafka.client import tokens
from yoda_stream.kafka.client.factory import build_connection_options
from yoda_stream.settings import load_settings

MSK_LOGIN = {"kafka__sasl_mechanism": "AWS_MSK_IAM", "kafka__aws_region": "eu-west-1"}


@pytest.fixture(autouse=True)
def static_aws_credentials(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "FAKEKEYID")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "fake-secret")


@pytest.mark.kafka
def test_every_client_outlives_its_tokens(secured, command, namespace, tmp_path):
    source_topic = f"shop-{namespace}"
    address = secured.broker.address
    create_topic(address, source_topic)
    login = secured.get_login_settings("OAUTHBEARER") | {
        "kafka__oauth__scope": "lifetime-4",
        "inputs__topics": source_topic,
    }
    secured.apply_plan(command("topics", "plan", kafka__replication=1, **login))
    command("import", write_history_file(tmp_path, [make_click("old", "lid", 0)]), **login)
    with WorkerPool(tmp_path, namespace=namespace, model__algorithm="popular", **login) as workers:
        worker = workers.start(compaction__trends=False, worker__log_level="debug")
        # This needs Faust's leader election and the trainer.
        wait_until(lambda: worker.get_metric("yoda_model_loads_total", outcome="adopted"))
        expiry_time = max(secured.issuer.expiry_times[-3:])
        wait_until(lambda: time.time() > expiry_time + 1)
        produce(address, source_topic, [("s", make_click("s", "mug", 9))])
        (served,) = read_topic(address, f"{namespace}.recommendations", 1)
        assert b'"lid"' in served.value()
        read_topic(address, f"{namespace}.sessions", 1)
        output = worker.output
    # The broker closes a connection that sends a request after its token has expired.
    assert "KafkaConnectionError" not in output
    assert not [secret for secret in [CLIENT_SECRET, *secured.issuer.tokens] if secret in output]


@pytest.mark.kafka
def test_commands_share_a_token_from_a_secret_file(secured, command, tmp_path):
    login = secured.get_login_settings("OAUTHBEARER")
    login["kafka__oauth__client_secret_file"] = path = tmp_path / "secret"
    path.write_text(login.pop("kafka__oauth__client_secret") + "\r\n", encoding="utf-8-sig")
    secured.apply_plan(command("topics", "plan", kafka__replication=1, **login))
    token_count = len(secured.issuer.tokens)
    assert [line.split()[0] for line in command("doctor", **login).splitlines()] == ["ok"] * 4
    assert len(secured.issuer.tokens) == token_count + 1


@pytest.mark.kafka
@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("client_secret", "wrong", r"no token for yoda from \S+: HTTP 401 \(invalid_client\)$"),
        ("audience", "other", "refused the OAUTHBEARER token: .*invalid_token"),
        ("token_url", "http://127.0.0.1:{port}/", "no token for yoda from .*Connection refused"),
    ],
)
def test_a_failed_oauth_login_names_its_cause(secured, command, name, value, cause):
    change = {f"kafka__oauth__{name}": value.format(port=find_free_port())}
    with pytest.raises(BrokerError, match=cause):
        command("doctor", **secured.get_login_settings("OAUTHBEARER") | change)


async def test_a_valid_token_is_used_while_the_issuer_is_down(monkeypatch, caplog):
    now = 0
    responses = [tokens.Token("first", 100), None, None, tokens.Token("second", 100)]
    may_respond = threading.Event()

    def fetch_token():
        assert now == 0 or may_respond.wait(60)
        if token := responses.pop(0):
            return token
        raise tokens.TokenError("issuer down")

    monkeypatch.setattr(tokens, "time", type("Clock", (), {"time": lambda: now}))
    provider = tokens.TokenProvider(fetch_token, {})
    assert await provider.token() == "first"
    now = 60
    assert await provider.token() == "first"
    may_respond.set()
    await asyncio.to_thread(wait_until, lambda: "issuer down" in caplog.text)
    now = 95
    for _ in range(2):  # The second call is within the retry delay, and sends no request.
        with pytest.raises(tokens.TokenError, match="issuer down"):
            await provider.token()
    now = 97
    assert await provider.token() == "second"


async def test_msk_iam_sends_a_presigned_url_over_tls():
    options = build_connection_options(load_settings(**MSK_LOGIN))
    assert (options["security_protocol"], options["sasl_mechanism"]) == ("SASL_SSL", "OAUTHBEARER")
    token = await options["sasl_oauth_token_provider"].token()
    url = urllib.parse.urlsplit(base64.urlsafe_b64decode(token + "==").decode())
    query = dict(urllib.parse.parse_qsl(url.query))
    assert query["Action"] == "kafka-cluster:Connect"
    key_id, _, *scope = query["X-Amz-Credential"].split("/")
    assert (key_id, scope) == ("FAKEKEYID", ["eu-west-1", "kafka-cluster", "aws4_request"])


@pytest.mark.kafka
def test_a_broker_without_iam_refuses_the_msk_token(secured, command):
    login = secured.get_login_settings("tls") | MSK_LOGIN
    login["broker"] = secured.broker.get_listener_address("LOGIN")
    with pytest.raises(BrokerError, match="refused the AWS_MSK_IAM token"):
        command("doctor", **login)


def test_msk_iam_without_its_extra_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "aws_msk_iam_sasl_signer.MSKAuthTokenProvider", None)
    with pytest.raises(SettingsError, match=r"pip install 'yoda-stream\[aws\]'"):
        build_connection_options(load_settings(**MSK_LOGIN))


@pytest.mark.parametrize(
    ("kafka", "message"),
    [
        ({"sasl_mechanism": "OAUTHBEARER"}, "oauth.token_url"),
        ({"sasl_mechanism": "AWS_MSK_IAM"}, "aws_region"),
        ({"sasl_mechanism": "AWS_MSK_IAM", "username": "a"}, "takes no username"),
        ({"oauth": {"token_url": "https://issuer.example"}}, "needs token_url, client_id"),
        ({"oauth": {"token_url": "http://issuer.example"}}, "expected an https"),
        ({"oauth": {"token_url": "https://a:b@issuer.example"}}, "not in the URL"),
    ],
)
def test_an_incomplete_token_login_is_rejected(kafka, message):
    with pytest.raises(SettingsError, match=message):
        load_settings(kafka=kafka)
