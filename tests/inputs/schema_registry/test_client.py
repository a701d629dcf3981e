"""A registry's failures are told apart from a record's, and reveal no password."""

import base64
import sys

import pytest

from tests.support.schema_registry import PASSWORD, USERNAME, build_protobuf_classes
from yoda_stream.errors import SettingsError
from yoda_stream.inputs.records.outcomes import RegistryError
from yoda_stream.inputs.schema_registry.client import fetch_schemas
from yoda_stream.settings import load_settings
from yoda_stream.settings.inputs import SchemaRegistrySettings


def test_password_file_is_read_for_each_fetch(registry, tmp_path):
    registry.encode_avro("string", "a")
    path = tmp_path / "password"
    settings = SchemaRegistrySettings(url=registry.url, username=USERNAME, password_file=path)
    with pytest.raises(RegistryError, match="No such file"):
        fetch_schemas(settings, [1])
    path.write_text("outdated")
    with pytest.raises(RegistryError, match=r"401; check inputs\.schema_registry") as raised:
        fetch_schemas(settings, [1])
    assert base64.b64encode(b"yoda:outdated").decode() not in str(raised.value)
    path.write_text(f"{PASSWORD}\r\n")
    assert list(fetch_schemas(settings, [1, 2])) == [1]


def test_wrong_path_is_not_an_unknown_schema(registry):
    settings = registry.build_settings().schema_registry
    with pytest.raises(RegistryError, match="HTTP status 404"):
        fetch_schemas(settings.model_copy(update={"url": f"{registry.url}/api"}), [1])


def test_registry_without_descriptors_is_named(registry):
    get_message_class = build_protobuf_classes(empty='message_type { name: "Empty" }')
    registry.encode_protobuf(get_message_class("Empty")())
    registry.serves_descriptors = False
    with pytest.raises(RegistryError, match="format=serialized"):
        fetch_schemas(registry.build_settings().schema_registry, [1])


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("url", "https://yoda:s3cret@localhost", "not in the URL"),
        ("url", "localhost:8081", "http:// or https://"),
        ("password", "s3cret", "a login needs username"),
    ],
)
def test_invalid_setting_reveals_no_password(name, value, message):
    with pytest.raises(SettingsError, match=message) as raised:
        load_settings(**{f"inputs__schema_registry__{name}": value})
    assert "s3cret" not in str(raised.value)


def test_missing_library_names_the_extra(monkeypatch):
    package = "yoda_stream.inputs.schema_registry"
    monkeypatch.delattr(f"{package}.avro")
    monkeypatch.setitem(sys.modules, f"{package}.avro", None)
    monkeypatch.delitem(sys.modules, f"{package}.decoder")
    with pytest.raises(SettingsError, match=r"pip install 'yoda-stream\[registry\]'"):
        __import__(f"{package}.decoder")
