import pytest

from tests.support.schema_registry import RegistryStandIn
from yoda_stream.inputs.schema_registry import decoder


@pytest.fixture
def registry(monkeypatch):
    monkeypatch.setattr(decoder, "_REPLICATION_DELAY_S", 0)
    with RegistryStandIn() as stand_in:
        yield stand_in
