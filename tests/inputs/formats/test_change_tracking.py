"""Debezium records whose meaning depends on the connector, or on earlier records."""

import base64
import json

import pytest

from yoda_stream.domain.types import Item
from yoda_stream.inputs.files.load import read_catalog
from yoda_stream.inputs.records.catalog import CatalogReader
from yoda_stream.inputs.records.change_tracker import ChangeTracker
from yoda_stream.inputs.records.outcomes import RecordError
from yoda_stream.settings.inputs import InputSettings

UNAVAILABLE = "__debezium_unavailable_value"
MUG = {"id": 7, "sku": "MUG", "title": "Mug"}
MUG_ITEM = Item("MUG", attributes={"title": "Mug", "id": "7"})


def create_tracker(**mapping):
    settings = InputSettings(catalog_format="debezium", catalog={"item_id": "sku"} | mapping)
    return ChangeTracker(CatalogReader(settings))


def send_record(tracker, key, value):
    return tracker.read_message(*(part and json.dumps(part).encode() for part in (key, value)))


def make_update(after):
    return {"op": "u", "before": None, "after": after}


@pytest.mark.parametrize(
    ("key", "deletion"),
    [
        ({"id": 7}, {"op": "d", "before": {"id": 7, "sku": "", "title": ""}, "after": None}),
        ({"id": 7}, {"op": "d", "before": {"id": 7, "sku": 0}, "after": None}),
        ({"id": 7}, {"op": "d", "before": MUG, "after": None}),
        (None, {"op": "d", "before": {"id": 7, "sku": None}, "after": None}),
        ({"schema": {"type": "struct"}, "payload": {"id": 7}}, None),
        ({"id": 7}, {"id": 7, "sku": "", "__deleted": "true"}),
        ({"id": 7, "__dbz__physicalTableIdentifier": "shard1"}, None),
        ({"id": 7}, {"id": 7, "__op": "d"}),
    ],
)
def test_delete_by_primary_key_finds_published_item(key, deletion):
    tracker = create_tracker()
    tracker.apply_changes([("MUG", MUG_ITEM), ("0", Item("0", attributes={"id": "8"}))])
    assert send_record(tracker, key, deletion) == [("MUG", None)]
    assert send_record(tracker, {"id": 7}, None) == []


def test_changed_item_id_deletes_old_item():
    tracker = create_tracker()
    send_record(tracker, {"id": 7}, make_update(MUG))
    deletion, (item_id, _) = send_record(tracker, {"id": 7}, make_update(MUG | {"sku": "CUP"}))
    assert (deletion, item_id) == (("MUG", None), "CUP")


def test_late_delete_of_old_primary_key_keeps_item():
    tracker = create_tracker()
    send_record(tracker, {"id": 7}, make_update(MUG))
    send_record(tracker, {"id": 8}, make_update(MUG | {"id": 8}))
    assert send_record(tracker, {"id": 7}, {"op": "d", "before": MUG}) == []


def test_delete_by_ignored_primary_key_names_setting():
    tracker = create_tracker(ignore=["id"])
    send_record(tracker, {"id": 7}, make_update(MUG))
    with pytest.raises(RecordError, match=r"inputs\.catalog\.ignore"):
        send_record(tracker, {"id": 7}, None)


def test_unavailable_placeholder_keeps_previous_values():
    tracker = create_tracker(available="data.stock", attributes={"brand": "data.brand"})
    row = MUG | {"tags": ["a", "b"], "data": '{"stock": 0, "brand": "Potto"}'}
    changes = send_record(tracker, {"id": 7}, make_update(row))
    attributes = MUG_ITEM.attributes | {"brand": "Potto", "tags": ["a", "b"]}
    assert changes == [("MUG", Item("MUG", False, None, attributes))]
    unchanged = {"title": UNAVAILABLE, "tags": [UNAVAILABLE], "data": UNAVAILABLE}
    assert send_record(tracker, {"id": 7}, make_update(row | unchanged)) == changes


def test_flattened_row_loses_metadata():
    row = MUG | {"__deleted": "false", "__table": "products"}
    assert send_record(create_tracker(), {"id": 7}, row) == [("MUG", MUG_ITEM)]


def test_canonical_reader_applies_flattened_delete():
    value = b'{"item_id": "MUG", "__deleted": "true"}'
    assert CatalogReader().read_message(None, value) == ("MUG", None)


@pytest.mark.parametrize("id_path", ["sku", "_id"])
@pytest.mark.parametrize("document_id", [{"$oid": "5f1e"}, "5f1e", 1004, {"$numberLong": "1004"}])
def test_mongodb_document_is_read_and_deleted(id_path, document_id):
    tracker = create_tracker(item_id=id_path, available="stock")
    document = {
        "_id": document_id,
        "sku": "MUG",
        "price": {"$numberDecimal": "9.50"},
        "stock": {"$numberLong": "0"},
    }
    key = {"id": json.dumps(document_id)}
    [(item_id, item)] = send_record(tracker, key, make_update(json.dumps(document)))
    assert (item.available, item.attributes["price"]) == (False, 9.5)
    assert send_record(tracker, key, {"op": "d", "before": None}) == [(item_id, None)]


def test_decimals_without_schema_leave_out_only_unknown_scales(save):
    def encode_decimal(number):
        return base64.b64encode(number.to_bytes(2, signed=True)).decode()

    rows = [
        {"item_id": "A", "price": encode_decimal(2000), "available": encode_decimal(500)},
        {
            "item_id": "B",
            "price": {"scale": 2, "value": encode_decimal(450)},
            "available": encode_decimal(0),
        },
    ]
    catalog = read_catalog(save(list(map(make_update, rows))), format="debezium")
    assert catalog.items == [Item("A"), Item("B", False, attributes={"price": 4.5})]
    [warning] = catalog.report.warnings
    assert "decimal.handling.mode" in warning


def test_json_after_registry_prefix_is_read():
    prefix = b"\0\0\0\0\x07"
    tracker = create_tracker()
    tracker.read_message(prefix + b'{"id":7}', prefix + json.dumps(make_update(MUG)).encode())
    assert tracker.read_message(prefix + b'{"id":7}', None) == [("MUG", None)]
