"""Debezium change events."""

import base64
import json
from decimal import Decimal

import pytest

from tests.support.formats import read_objects
from yoda_stream.inputs.records.catalog import CatalogReader
from yoda_stream.inputs.records.outcomes import RecordError


def encode_with_schema(payload, fields=()):
    schema = {"type": "struct", "fields": [{"field": "after", "fields": list(fields)}]}
    return json.dumps({"schema": schema, "payload": payload}).encode()


@pytest.mark.parametrize("price", ["49.90", "129.00", "-1.28", "0.00"])
def test_debezium_decimals_are_decoded_with_schema(price):
    unscaled = int(Decimal(price) * 100)
    encoded = base64.b64encode(unscaled.to_bytes(2, signed=True)).decode()
    after = {"item_id": "007", "price": encoded, "weight": {"scale": 2, "value": encoded}}
    fields = [
        {
            "field": "price",
            "name": "org.apache.kafka.connect.data.Decimal",
            "parameters": {"scale": "2"},
        },
        {"field": "weight", "name": "io.debezium.data.VariableScaleDecimal"},
    ]
    reader = CatalogReader(format="debezium")
    _, item = reader.read_message(None, encode_with_schema({"op": "c", "after": after}, fields))
    assert item.attributes == {"price": float(price), "weight": float(price)}
    _, item = reader.read_message(None, json.dumps({"op": "c", "after": after}).encode())
    assert item.attributes == {"weight": float(price)}  # Only the schema has the price's scale.


def test_debezium_deletes_by_row_or_by_key():
    reader = CatalogReader(format="debezium")
    key = encode_with_schema({"item_id": 7})
    assert reader.read_message(None, encode_with_schema({"op": "d", "before": {"item_id": 7}})) == (
        "7",
        None,
    )
    assert reader.read_message(key, encode_with_schema({"op": "d", "before": None})) == ("7", None)
    assert (
        reader.read_message(key, encode_with_schema(None))
        == reader.read_message(key, None)
        == ("7", None)
    )


def test_debezium_truncate_is_rejected():
    reader = CatalogReader(format="debezium")
    with pytest.raises(RecordError, match="truncate"):
        reader.read_message(None, encode_with_schema({"op": "t"}))


def test_canonical_reader_rejects_change_event():
    change = read_objects("catalog/debezium.jsonl")[0]
    with pytest.raises(RecordError, match="item_id is missing"):
        CatalogReader().read_message(b"007", json.dumps(change["value"]).encode())


def test_tombstone_key_with_braces_is_not_decoded_as_json():
    assert CatalogReader().read_message(b"{007}", None) == ("{007}", None)
