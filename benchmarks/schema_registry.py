"""CPU for each framed click that `ingest` copies, beside the bare decode plus canonical ingest.

The bare decode is fastavro's, protobuf's or orjson's, without Confluent's slower deserializers.
"""

import asyncio
import functools
import io
import logging

import fastavro
import orjson
import uvloop

from benchmarks.harness import Measurement, Options, main, measure_cpu_seconds
from benchmarks.ingest import N_RECORDS, time_ingest
from tests.support.kafka import produce
from tests.support.schema_registry import (
    RegistryStandIn,
    build_avro_record,
    build_protobuf_classes,
    build_protobuf_fields,
)
from yoda_stream.demo.broker import LocalBroker
from yoda_stream.kafka.admin.topics import TopicNames, ensure_topics
from yoda_stream.settings import load_settings

_CLICK = {
    "session_id": "0b6f3a52-6c1d-4f0e-9a57-3d2e8c41b7a9",
    "item_id": "MUG-RED",
    "ts": 1_741_078_860_000,
    "type": "view",
    "user_id": "u1042",
    "event_id": "5e0c9d14-27b8-4a63-8f1b-c6a07e93d258",
}
_FIELD_TYPES = dict.fromkeys(_CLICK, "string")
_PREFIX_BYTES = 5
_REPEATS = 3


def build_cases(registry: RegistryStandIn) -> dict[str, tuple]:
    """Return, by format, a framed click and a function that decodes it with the library alone."""
    schema = build_avro_record("Click", **_FIELD_TYPES | {"ts": "long"})
    parsed_schema = fastavro.parse_schema(schema)
    fields = build_protobuf_fields(**_FIELD_TYPES | {"ts": "int64"})
    click_class = build_protobuf_classes(click=f'message_type {{name: "Click" {fields}}}')("Click")
    return {
        "Avro": (
            registry.encode_avro(schema, _CLICK),
            lambda data: fastavro.schemaless_reader(
                io.BytesIO(data[_PREFIX_BYTES:]), parsed_schema
            ),
        ),
        "Protobuf": (
            registry.encode_protobuf(click_class(**_CLICK)),
            lambda data: click_class.FromString(data[_PREFIX_BYTES + 1 :]),
        ),
        "JSON Schema": (
            registry.encode_json(_CLICK),
            lambda data: orjson.loads(data[_PREFIX_BYTES:]),
        ),
    }


def run_benchmark(_: Options) -> list[Measurement]:
    # A new broker has no group coordinator at first, which aiokafka reports as an error.
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
    with (
        RegistryStandIn() as registry,
        LocalBroker() as broker,
        asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner,
    ):
        load = functools.partial(load_settings, broker=broker.address)

        def measure_ingest(name: str, value: bytes, **overrides: object) -> float:
            # The one-partition topic of another namespace stands in for the shop's.
            runner.run(ensure_topics(shop := load(namespace=name)))
            topic = TopicNames.from_settings(shop).dead_letters
            produce(broker.address, topic, [(None, value)] * N_RECORDS)
            runs = (load(namespace=f"run{index}") for index in range(_REPEATS))
            return min(
                runner.run(time_ingest(settings.model_copy(update=overrides), topic))
                for settings in runs
            )

        canonical_s = measure_ingest("canonical", orjson.dumps(_CLICK))
        measurements = []
        for index, (format, (value, decode_value)) in enumerate(build_cases(registry).items()):
            ingest_s = measure_ingest(f"shop{index}", value, inputs=registry.build_settings())
            decode_s = measure_cpu_seconds(
                lambda value=value, decode_value=decode_value: all(
                    map(decode_value, [value] * N_RECORDS)
                )
            )
            measurements.append(
                Measurement(
                    f"Ingest {format}",
                    ingest_s / N_RECORDS * 1e6,
                    "us",
                    "bare decode and canonical ingest",
                    (decode_s + canonical_s) / N_RECORDS * 1e6,
                    at_most=2,
                )
            )
    return measurements


if __name__ == "__main__":
    main(run_benchmark)
