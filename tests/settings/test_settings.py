"""Loading and validation of settings."""

import os
from pathlib import Path

import pytest

from yoda_stream.errors import SettingsError
from yoda_stream.settings import Settings, load_settings


@pytest.fixture(autouse=True)
def isolate_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("YODA_")]:
        monkeypatch.delenv(name)


def write_file(text, name="yoda.toml", encoding="utf-8"):
    Path(name).write_text(text, encoding)
    return Path(name)


def get_error_message(path=None, **flags):
    with pytest.raises(SettingsError) as raised:
        load_settings(path, **flags)
    assert "\n" not in str(raised.value)
    return str(raised.value)


def test_defaults_apply_without_configuration():
    assert load_settings() == Settings()


def test_precedence_is_flags_then_environment_then_file(monkeypatch):
    write_file("top = 1\n[model]\nseed = 1\nalgorithm = 'rules'\nyoda.order = 2")
    monkeypatch.setenv("YODA_TOP", "2")
    monkeypatch.setenv("YODA_MODEL__SEED", "2")
    settings = load_settings(top=3, model__algorithm=None, model__yoda__flsh=False)

    assert (settings.top, settings.model.seed, settings.model.algorithm) == (3, 2, "rules")
    assert (settings.model.yoda.order, settings.model.yoda.flsh) == (2, False)


def test_explicit_file_replaces_default_file(monkeypatch):
    write_file("top = 1\nexclude = 'seen'")
    monkeypatch.setenv("YODA_CONFIG", str(write_file("top = 2", "named.toml")))

    assert load_settings() == Settings(top=2)
    assert load_settings(write_file("top = 3", "given.toml")) == Settings(top=3)


def test_file_with_byte_order_mark_is_read():
    assert load_settings(write_file("top = 4\r\n", encoding="utf-8-sig")).top == 4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("topp = 3", 'unknown setting "topp"; did you mean "top"?'),
        ("[sesions]\nmax_live = 3", 'unknown setting "sesions"; did you mean "sessions"?'),
        ("[model.yoda]\nflhs = false", 'did you mean "model.yoda.flsh"?'),
        ("top = 0", 'setting "top": Input should be greater than or equal to 1'),
        ("top = 101", 'setting "top": Input should be less than or equal to 100'),
        ("top = 'ten'", 'setting "top": Input should be a valid integer'),
        ("exclude = 'all'", "'none', 'current' or 'seen'"),
        ("model = 'yoda'", 'setting "model"'),
        ("model.algorithm = 'gru'", "'yoda', 'yoda-paper', 'neighbours', 'rules' or 'popular'"),
        ("model.yoda.new_item_share = nan", 'setting "model.yoda.new_item_share"'),
        ("namespace = 'my shop'", 'setting "namespace"'),
        ("broker = 'localhost'", 'setting "broker": expected HOST:PORT'),
        ("broker = 'a:9092,b:99999'", 'setting "broker": expected HOST:PORT'),
        ("top = 3\nexclude = seen", "yoda.toml: Invalid value (at line 2, column 11)"),
    ],
)
def test_invalid_file_setting_is_reported_with_cause(text, message):
    write_file(text)

    assert message in get_error_message()


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("YODA_TOP", "many", 'setting "top"'),
        ("YODA_MODEL__SEAD", "1", 'did you mean "model.seed"?'),
        ("YODA_NAMESPCE", "staging", "did you mean YODA_NAMESPACE?"),
        ("YODA_KAFKA_PASSWORD", "secret", "did you mean YODA_KAFKA__PASSWORD?"),
        ("YODA_INCLUDE", "[title", "include"),
    ],
)
def test_invalid_environment_variable_is_reported(monkeypatch, name, value, message):
    monkeypatch.setenv(name, value)

    assert message in get_error_message()


def test_all_errors_are_reported_together():
    message = get_error_message(top=0, web__prot=1)

    assert 'setting "top"' in message
    assert 'did you mean "web.port"?' in message


def test_a_file_that_cannot_be_read_is_named():
    assert get_error_message(Path("absent.toml")) == "absent.toml: No such file or directory"
    assert get_error_message(write_file("top = 3", "wide.toml", "utf-16")).startswith("wide.toml: ")


def test_password_is_never_exposed():
    login = {"kafka__sasl_mechanism": "PLAIN", "kafka__username": "shop"}

    assert "hunter2" not in get_error_message(kafka__pasword="hunter2")
    assert "hunter2" not in get_error_message(kafka__password=["hunter2"])
    settings = load_settings(kafka__password="hunter2", **login)
    assert "hunter2" not in repr(settings) + settings.model_dump_json()


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("fd00:10:244::5", "[fd00:10:244::5]"),
        ("[fd00::5]:7000", "[fd00::5]:7000"),
        ("10.0.0.5:7000", "10.0.0.5:7000"),
    ],
)
def test_only_a_bare_ipv6_advertised_address_gains_brackets(value, expected):
    assert load_settings(worker__advertise=value).worker.advertise == expected


def test_kubernetes_service_variables_are_ignored(monkeypatch):
    for service in ("YODA", "YODA_STREAM", "YODA_WEB", "YODA_WORKER", "YODA_KAFKA"):
        monkeypatch.setenv(f"{service}_SERVICE_HOST", "10.0.0.1")
        monkeypatch.setenv(f"{service}_SERVICE_PORT", "6066")
        monkeypatch.setenv(f"{service}_PORT", "tcp://10.0.0.1:6066")
        monkeypatch.setenv(f"{service}_PORT_6066_TCP_PORT", "6066")

    assert load_settings().web.port == Settings().web.port


def test_the_path_may_be_a_string():
    write_file("top = 4")
    assert load_settings("yoda.toml").top == 4
    assert "missing.toml" in get_error_message("missing.toml")


@pytest.mark.parametrize("name", ["interval_s", "young_interval_s", "trends_interval_s"])
def test_infinite_compaction_interval_is_rejected(name):
    assert f"compaction.{name}" in get_error_message(write_file(f"compaction.{name} = inf"))


def test_infinite_request_timeout_is_rejected():
    assert "kafka.request_timeout_s" in get_error_message(
        write_file("kafka.request_timeout_s = inf")
    )
