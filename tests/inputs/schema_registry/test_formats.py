"""Records from Confluent's serializers are read through the field mapping."""

import json
import random
import uuid
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest
from confluent_kafka.schema_registry import Schema, SchemaReference

from tests.support.schema_registry import (
    build_avro_record,
    build_protobuf_classes,
    build_protobuf_fields,
)
from yoda_stream.domain.types import Click, Item
from yoda_stream.inputs.records.events import EventReader, encode_click
from yoda_stream.inputs.schema_registry.decoder import create_event_decoder
from yoda_stream.inputs.topic_sample import TopicRecord, read_sampled_catalog
from yoda_stream.limits import MAX_MESSAGE_BYTES

NOW_MS = 1_741_078_860_000
NOW = datetime.fromtimestamp(NOW_MS / 1000, UTC)
BROKER_MS = NOW_MS + 5000
CLICK_SCHEMA = build_avro_record("Click", session_id="string", item_id="string", ts="long")
CLICK_FIELDS = {"session_id": "s1", "item_id": "007", "ts": NOW_MS}
CLICK = Click(**CLICK_FIELDS)
DECIMAL = {"type": "bytes", "logicalType": "decimal", "precision": 10, "scale": 2}
LINE_FIELDS = build_protobuf_fields(sku="int64", price="google.type.Money", count="int32")
EVENT_FIELDS = build_protobuf_fields(
    session_id="string",
    ts="google.protobuf.Timestamp",
    type="shop.Kind",
    lines=["shop.Line"],
    user_id="int64",
    visitor_id="google.protobuf.StringValue",
    context="google.protobuf.Struct",
    parent="shop.Envelope.Event",
)
PRODUCT_FIELDS = build_protobuf_fields(
    item_id="string",
    available="bool",
    stock="int32",
    price="confluent.type.Decimal",
    weight="float",
    tags=["string"],
    names=["shop.Product.NamesEntry"],
)
get_message_class = build_protobuf_classes(
    line=f"""dependency: "google/type/money.proto" message_type {{ name: "Line" {LINE_FIELDS} }}
        enum_type {{ name: "Kind" value {{ name: "VIEW" number: 0 }}
                                  value {{ name: "PURCHASE" number: 1 }} }}""",
    event=f"""dependency: ["line.proto", "google/protobuf/timestamp.proto",
            "google/protobuf/wrappers.proto", "google/protobuf/struct.proto"]
        message_type {{ name: "Other" }}
        message_type {{ name: "Envelope" nested_type {{ name: "Event" {EVENT_FIELDS} }} }}""",
    product=f"""dependency: "confluent/type/decimal.proto"
        message_type {{ name: "Product" {PRODUCT_FIELDS}
            nested_type {{ name: "NamesEntry" options {{ map_entry: true }}
                {build_protobuf_fields(key="string", value="string")} }} }}""",
)


def read_events(registry, values, **inputs):
    settings = registry.build_settings(**inputs)
    decoder = create_event_decoder(settings)
    decoder.load_schemas(decoder.find_missing_prefixes(values))
    reader = EventReader(settings, framed_decoder=decoder.decode_message)
    return reader.read_batch(values, [BROKER_MS] * len(values))


def read_items(registry, messages, **inputs):
    records = [TopicRecord("", key, value, BROKER_MS) for key, value in messages]
    catalog = read_sampled_catalog("products", records, registry.build_settings(**inputs), None)
    assert not catalog.report.rejected, catalog.report.format_problems()
    return catalog.items


def test_topic_mixes_formats_and_schema_versions(registry):
    evolved = build_avro_record(
        "Click", ts="long", user_id=["null", "string"], item_id="long", session_id="string"
    )
    values = [
        registry.encode_avro(CLICK_SCHEMA, CLICK_FIELDS),
        registry.encode_avro(evolved, CLICK_FIELDS | {"item_id": 7, "user_id": "u1"}),
        registry.encode_avro(evolved, CLICK_FIELDS | {"item_id": 7, "user_id": None}),
        registry.encode_json(CLICK_FIELDS),
        registry.encode_json(CLICK_FIELDS | {"user_id": "NA"}),
        encode_click(CLICK),
        registry.encode_avro(CLICK_SCHEMA, CLICK_FIELDS | {"ts": 0}),
    ]
    assert read_events(registry, values).clicks == [
        CLICK,
        Click("s1", "7", NOW_MS, user_id="u1"),
        Click("s1", "7", NOW_MS),
        *[CLICK] * 3,
        Click("s1", "007", BROKER_MS),
    ]


@pytest.mark.parametrize(
    ("logical_type", "value"),
    [
        ("timestamp-millis", NOW),
        ("timestamp-micros", NOW),
        ("timestamp-nanos", NOW_MS * 10**6),
        ("local-timestamp-millis", NOW_MS + 3_600_000),
    ],
)
def test_avro_timestamps(registry, logical_type, value):
    timestamp = ["null", {"type": "long", "logicalType": logical_type}]
    schema = build_avro_record("Click", session_id="string", item_id="string", ts=timestamp)
    message = registry.encode_avro(schema, CLICK_FIELDS | {"ts": value})
    assert read_events(registry, [message], time_zone="Europe/Paris").clicks == [CLICK]


def test_avro_logical_types_become_attributes(registry):
    item_id = uuid.UUID(int=7)
    schema = build_avro_record(
        "Product",
        item_id={"type": "string", "logicalType": "uuid"},
        group_id={"type": "fixed", "name": "Id", "size": 16, "logicalType": "uuid"},
        price=DECIMAL,
        weight=["null", "float"],
        released={"type": "int", "logicalType": "date"},
        sizes={"type": "array", "items": {"type": "enum", "name": "Size", "symbols": ["S", "M"]}},
        digest="bytes",
    )
    row = {"item_id": item_id, "group_id": item_id.bytes, "price": Decimal("19.99")}
    row |= {"weight": 0.3, "released": date(2025, 3, 4), "sizes": ["S", "M"], "digest": b"\xff"}
    attributes = {"price": 19.99, "weight": 0.3, "released": "2025-03-04", "sizes": ["S", "M"]}
    assert read_items(registry, [(None, registry.encode_avro(schema, row))]) == [
        Item(str(item_id), True, str(item_id), attributes | {"digest": "/w=="})
    ]


def test_avro_union_of_references_that_share_a_reference(registry):
    def register_schema(name, schema, *references):
        registry.client.register_schema(name, Schema(json.dumps(schema), "AVRO", list(references)))
        return SchemaReference(f"shop.{name}", name, 1)

    line = register_schema("Line", build_avro_record("Line", sku="string"))
    view = register_schema("View", build_avro_record("View", visit="string", line="Line"), line)
    lines = {"type": "array", "items": "shop.Line"}
    order = register_schema("Order", build_avro_record("Order", visit="string", lines=lines), line)
    union = Schema('["shop.View", "shop.Order"]', "AVRO", [view, order])
    values = [
        registry.encode_avro(union, {"visit": "s1", "line": {"sku": "a"}}),
        registry.encode_avro(union, {"visit": "s1", "lines": [{"sku": "b"}, {"sku": "c"}]}),
    ]
    mapping = {"session_id": "visit", "item_id": ["line.sku", "lines[].sku"]}
    batch = read_events(registry, values, events=mapping)
    assert [click.item_id for click in batch.clicks] == ["a", "b", "c"]


def test_debezium_avro_deletes_by_primary_key(registry):
    variable_decimal = build_avro_record("VariableScaleDecimal", scale="int", value="bytes")
    row_schema = build_avro_record(
        "Value", id="int", sku="string", title="string", price=DECIMAL, weight=variable_decimal
    )
    envelope = build_avro_record(
        "Envelope", before=["null", row_schema], after=["null", "Value"], op="string"
    )

    def encode_change(row_id, operation, **columns):
        row = {"id": row_id, "sku": "", "title": "", "price": Decimal(0)}
        row |= {"weight": {"scale": 1, "value": b"\x0f"}} | columns
        change = {"before": None, "after": None, "before" if operation == "d" else "after": row}
        key = registry.encode_avro(build_avro_record("Key", id="int"), {"id": row_id})
        return key, registry.encode_avro(envelope, change | {"op": operation})

    tombstone_key, _ = encode_change(3, "d")
    messages = [
        *(encode_change(index, "r", sku=f"p{index}", title="Mug") for index in (1, 2, 3)),
        encode_change(1, "u", sku="p1", title="__debezium_unavailable_value", price=Decimal("4.5")),
        encode_change(2, "d"),
        (tombstone_key, None),
    ]
    items = read_items(registry, messages, catalog_format="debezium", catalog={"item_id": "sku"})
    assert [item.item_id for item in items] == ["p1"]
    assert items[0].attributes == {"id": "1", "title": "Mug", "price": 4.5, "weight": 1.5}


def test_primitive_avro_key_deletes_item(registry):
    key = registry.encode_avro("string", "a")
    messages = [(key, b'{"item_id": "a"}'), (bytes(8), b'{"item_id": "b"}'), (key, None)]
    assert [item.item_id for item in read_items(registry, messages)] == ["b"]


def test_protobuf_nested_message_with_references(registry):
    event_class = get_message_class("Envelope.Event")
    line = {"sku": 7, "price": {"units": 4, "nanos": 500_000_000}, "count": 2}
    order = event_class(session_id="s1", ts=NOW, type="PURCHASE", lines=[line], user_id=9)
    order.visitor_id.value = "v1"
    order.context["list"] = "home"
    order.parent.session_id = "s0"
    view = event_class(session_id="s1", lines=[{"sku": 0}])
    mapping = {"item_id": "lines[].sku", "price": "lines[].price", "quantity": "lines[].count"}
    values = list(map(registry.encode_protobuf, (order, view)))
    batch = read_events(registry, values, events=mapping | {"list_id": "context.list"})
    details = {"visitor_id": "v1", "price": 4.5, "quantity": 2, "list_id": "home"}
    assert batch.clicks == [
        Click("s1", "7", NOW_MS, "purchase", "9", **details),
        Click("s1", "0", BROKER_MS),
    ]


@pytest.mark.parametrize("available_path", ["available", "stock"])
def test_protobuf_default_value_is_out_of_stock(registry, available_path):
    product_class = get_message_class("Product")
    details = {"price": {"value": b"\x07\xcf", "scale": 2}, "names": {"en": "Mug"}, "weight": 0.3}
    products = [
        product_class(item_id="a", available=True, stock=3, tags=["x", "y"], **details),
        product_class(item_id="b", available=False, stock=0),
    ]
    messages = [(None, registry.encode_protobuf(product)) for product in products]
    mapping = {"available": available_path, "attributes": {"title": "names.en"}}
    first, second = read_items(registry, messages, catalog=mapping)
    assert (first.available, second.available) == (True, False)
    expected = {"price": 19.99, "title": "Mug", "weight": 0.3, "tags": ["x", "y"]}
    assert {name: first.attributes[name] for name in expected} == expected


def test_invalid_record_is_rejected_alone(registry):
    valid = registry.encode_avro(CLICK_SCHEMA, CLICK_FIELDS)
    node = registry.encode_avro(build_avro_record("Node", next=["null", "Node"]), {"next": None})
    invalid_id = registry.client.register_schema("invalid", Schema('"no.Such"', "AVRO"))
    reasons = {
        valid[:-3]: "does not fit schema 1",
        valid + b"x": "does not fit schema 1",
        node[:-1] + b"\x02" * 200_000 + b"\0": "does not fit schema 2",
        b"\0\0\0\1\0" + valid[5:]: "schema id is not in the registry",
        b"\0" + invalid_id.to_bytes(4): f"schema {invalid_id} cannot be read",
        registry.encode_avro("string", "text"): "not a single value",
        valid + bytes(MAX_MESSAGE_BYTES): "over 262,144 bytes",
        b"\0\0": "the record is binary",
    }
    batch = read_events(registry, [*reasons, valid])
    assert batch.clicks == [CLICK]
    for (_, rejection), reason in zip(batch.dropped, reasons.values(), strict=True):
        assert reason in rejection.reason


def test_each_corrupt_payload_has_an_outcome(registry):
    event = get_message_class("Envelope.Event")(session_id="s1", ts=NOW, lines=[{"sku": 7}])
    generator = random.Random(0)
    values = []
    for value in registry.encode_avro(CLICK_SCHEMA, CLICK_FIELDS), registry.encode_protobuf(event):
        for _ in range(2000):
            corrupt = bytearray(value)
            corrupt[generator.randrange(5, len(value))] = generator.randrange(256)
            values.append(bytes(corrupt))
    batch = read_events(registry, values, events={"item_id": ["item_id", "lines[].sku"]})
    assert {*batch.message_indices, *dict(batch.dropped)} == set(range(len(values)))
