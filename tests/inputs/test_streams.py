"""The schemas in `streams/` match the records on the topics."""

import asyncio
import base64
import io
import itertools
import json
import struct
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft7Validator

from tests.support.broadcast import save_to_directory
from tests.support.experiments import run_experiments_job, write_history
from tests.support.kafka import produce, read_topic
from tests.support.stream import get_shop, make_click, train_shop_model
from yoda_stream.common.clock import get_epoch_ms
from yoda_stream.domain.types import Click
from yoda_stream.engine.profiles.lookups import build_lookups
from yoda_stream.inputs.records.catalog import CatalogReader, encode_item
from yoda_stream.inputs.records.events import EventReader
from yoda_stream.kafka.admin.topics import TopicNames, plan_topics
from yoda_stream.kafka.client.bulk_write import write_all
from yoda_stream.kafka.client.factory import open_producer
from yoda_stream.kafka.client.types import TopicPartition
from yoda_stream.kafka.protocol.profile_messages import SNAPSHOT_HEADER, encode_messages
from yoda_stream.kafka.stores import model_log
from yoda_stream.kafka.stores.model_transfer import ModelWriter
from yoda_stream.settings import Settings

STREAMS = Path(__file__).parents[2] / "streams"
API = yaml.safe_load((STREAMS / "asyncapi.yaml").read_text())
MESSAGES_BY_HEADER = {"yoda-forget": "forget", SNAPSHOT_HEADER: "profileMessages"}
HEADER = struct.Struct("<BBHqq")
EVENT = struct.Struct("<qqqiB")
HEADER_EXTENSION = struct.Struct("<BBHHII")
EVENT_EXTENSION = struct.Struct("<BH")


def load_json(path):
    return json.loads((STREAMS / path).read_text())


def forbid_extra_fields(schema):
    """Forbid the fields that a schema does not describe, so that a new one fails here."""
    return schema if "oneOf" in schema else schema | {"additionalProperties": False}


def decode_session(value):
    """Decode `value` from the schema's description alone, without the package's codec."""
    stream = io.BytesIO(value)

    def read_struct(layout):
        return layout.unpack(stream.read(layout.size))

    def read_extension(layout):
        return layout.unpack(stream.read(layout.size) if version == 2 else bytes(layout.size))

    def read_lines(byte_count):
        return list(map(json.loads, stream.read(byte_count).splitlines()))

    version, n_events, names_bytes, first_ts, touched_ms = read_struct(HEADER)
    *_, visitor_bytes, impressions_bytes, untrusted, attachment_bytes = read_extension(
        HEADER_EXTENSION
    )
    rows = [(*read_struct(EVENT), *read_extension(EVENT_EXTENSION)) for _ in range(n_events)]
    session_id, *user_ids = read_lines(names_bytes)
    session = {"version": version, "first_ts": first_ts, "touched_ms": touched_ms}
    session |= {"session_id": session_id, "user_ids": user_ids, "untrusted_users": untrusted}
    if visitor_bytes:
        (session["visitor_id"],) = read_lines(visitor_bytes)
    session["events"] = []
    for *row, _, detail_bytes in rows:
        event = dict(zip(("ts", "origin", "identity", "view_ms", "kind"), row, strict=True))
        if detail_bytes:
            (event["detail"],) = read_lines(detail_bytes)
        session["events"].append(event)
    impressions = itertools.batched(read_lines(impressions_bytes), 2, strict=True)
    session["impressions"] = list(map(list, impressions))
    stream.read(attachment_bytes)
    for event, item_id in zip(session["events"], read_lines(-1), strict=True):
        event["item_id"] = item_id
    return session


def encode_base64(value):
    return base64.b64encode(value).decode()


def get_message_name(record):
    """Return the name of the message that a header of `record` marks it as, if any."""
    return MESSAGES_BY_HEADER.get(next(iter(dict(record.headers() or ())), None))


def validate_records(message_name, records):
    """Return the values of these records, which must all be that message."""
    message = API["components"]["messages"][message_name]
    path = message["payload"]["$ref"]
    decode = {
        "schemas/session.json": decode_session,
        "schemas/chunk.json": encode_base64,
        "schemas/profile-entry.json": encode_base64,
    }.get(path, json.loads)
    values = [decode(record.value()) for record in records if record.value()]
    assert values, f"no record is a {message_name}"
    schema = load_json(path) if message_name == "item" else forbid_extra_fields(load_json(path))
    for value in values:
        Draft7Validator(schema).validate(value)
    if bindings := message.get("bindings"):
        for record in records:
            Draft7Validator(bindings["kafka"]["key"]).validate(record.key().decode())
    return values


def test_every_topic_is_described():
    settings = Settings()
    addresses = {c["address"].format(namespace="yoda") for c in API["channels"].values()}
    assert addresses == {plan.name for plan in plan_topics(settings)} - {
        TopicNames.from_settings(settings).leader
    }


@pytest.mark.parametrize("name", API["components"]["messages"])
def test_each_example_matches_its_schema(name):
    path = API["components"]["messages"][name]["payload"]["$ref"]
    Draft7Validator.check_schema(schema := load_json(path))
    Draft7Validator(schema).validate(load_json(path.replace("schemas", "examples")))
    assert not Draft7Validator(schema).is_valid({})


def test_input_examples_are_parsed_unchanged():
    event = load_json("examples/click.json")
    row = load_json("examples/item.json")
    assert EventReader().read_message(json.dumps(event).encode(), None) == [Click(**event)]
    assert (
        json.loads(encode_item(CatalogReader().read_message(None, json.dumps(row).encode())[1]))
        == row
    )
    assert tuple(load_json("schemas/click.json")["properties"]) == Click.__struct_fields__


async def write_empty_snapshot(settings):
    """A single worker holds every profile, and so writes none itself."""
    partition = TopicPartition(TopicNames.from_settings(settings).clicks, 0)
    records = [(b"", value) for value in encode_messages(build_lookups("v", None))]
    async with open_producer(settings) as producer:
        await write_all(producer, partition, records, [(SNAPSHOT_HEADER, b"1")])


async def write_each_model_log_record(settings):
    model = train_shop_model()
    path = save_to_directory(model, settings.cache_dir)
    async with ModelWriter.open(settings) as writer:
        await writer.publish_model(path, model.info, model.info.n_events)
        await writer.publish_trends(path, model.info, 0)
        for record in [
            model_log.RejectionRecord("it is worse", 1),
            model_log.PinRecord(model.version),
            model_log.RollbackRecord(),
            model_log.UnpinRecord(),
            model_log.CleanupRecord([]),
        ]:
            await writer.append_record(record)


@pytest.mark.kafka
def test_produced_records_match_their_schemas(stream, workers, yoda, shop_topic):
    address = stream.settings.broker
    tracker = shop_topic()
    first, second = (row.item_id for row in get_shop().build_catalog()[:2])
    stream.upsert_items(get_shop().build_catalog())
    asyncio.run(write_each_model_log_record(stream.settings))
    workers.start(
        inputs__topics=tracker,
        include=["title"],
        worker__dead_letter_payloads=True,
        experiments={"trial": {"arms": {"first": {}, "second": {}}}},
    )
    events = [
        make_click("é\n1", first, 0, user_id="u9", view_ms=5200),
        make_click("é\n1", second, 1, type="purchase", price=19.99, visitor_id="v"),
        make_click("é\n1", "", 2, type="impression", list_id="shown"),
        make_click("é\n1", first, 4000),  # It ends the visit before it.
        make_click("private", first, 0, consent=False),
        {"session_id": "no item"},
    ]
    produce(address, tracker, [(None, event) for event in events], 0)
    stream.read_lists(4)
    stream.wait_committed()
    asyncio.run(write_empty_snapshot(stream.settings))
    yoda("forget", "--session", "nobody")
    write_history(stream.settings, [Click("buyer", first, get_epoch_ms(), "purchase")])
    run_experiments_job(stream.settings)

    values_by_message = {}
    for channel in API["channels"].values():
        topic = channel["address"].format(namespace=stream.settings.namespace)
        records = read_topic(address, topic, 1)
        for name in channel["messages"]:
            marked_name = name if name in MESSAGES_BY_HEADER.values() else None
            matching_records = [r for r in records if get_message_name(r) == marked_name]
            values_by_message[name] = validate_records(name, matching_records)
    assert values_by_message.keys() == API["components"]["messages"].keys()
    assert len({record["action"] for record in values_by_message["ledgerRecord"]}) == 12
    (ended,) = (entry for entry in values_by_message["endedSession"] if entry["user_ids"])
    assert (ended["session_id"], ended["user_ids"]) == ("é\n1", ["u9"])
    assert (ended["visitor_id"], ended["untrusted_users"]) == ("v", 1)
    assert [list_id for list_id, _ in ended["impressions"]] == ["shown"]
    assert ended["events"][1]["detail"] == [19.99, None, None]
    assert [(e["item_id"], e["view_ms"], e["kind"]) for e in ended["events"]] == [
        (first, 5200, 0),
        (second, -1, 2),
    ]
    assert json.loads(base64.b64decode(values_by_message["deadLetter"][0]["payload"])) == events[-1]
    assert all(
        entry["title"] for message in values_by_message["list"] for entry in message["items"]
    )
