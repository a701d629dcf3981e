"""CPU for each record that the `ingest` agent copies, beside parsing it and the bare transport.

Both drain the same backlog of the sample shop's events, on real Kafka, in this process.
"""

import asyncio
import functools
import itertools
import logging
import time

import orjson
import uvloop
from aiokafka import AIOKafkaClient, TopicPartition

from benchmarks.harness import Measurement, Options, main
from tests.support.formats import EVENT_FILES, read_lines
from tests.support.kafka import produce
from yoda_stream.demo.broker import LocalBroker
from yoda_stream.engine.engine import Engine
from yoda_stream.kafka.admin.topics import TopicNames, ensure_topics
from yoda_stream.kafka.client.factory import build_connection_options, open_consumer, open_producer
from yoda_stream.kafka.client.sampling import read_latest_records
from yoda_stream.kafka.client.source_consumer import BATCH_RECORDS, SourceConsumer
from yoda_stream.kafka.protocol.batch_header import BATCH_BYTES
from yoda_stream.kafka.protocol.partitioner import partition_session_ids
from yoda_stream.settings import Settings, load_settings
from yoda_stream.worker.agents.ingest import TopicIngestor
from yoda_stream.worker.context import WorkerContext

N_RECORDS = 60_000
_CLICK = b"x" * 170


async def time_ingest(settings: Settings, topic: str) -> float:
    n_partitions = await ensure_topics(settings)
    client = AIOKafkaClient(**build_connection_options(settings))
    await client.bootstrap()
    context = WorkerContext(settings, Engine(settings), client, n_partitions)
    await context.cluster.refresh_metadata()
    partition_session_ids([""], n_partitions)
    ingestor = TopicIngestor(context)
    source = SourceConsumer(settings, topic, context.producer.flush)
    await source.start(0)
    if settings.inputs.schema_registry.url:  # A schema is fetched once in a worker's life.
        await ingestor.ingest_events(await read_latest_records(settings, topic, 1))
    started = time.process_time()
    remaining_count = N_RECORDS
    while remaining_count:
        await ingestor.ingest_events(records := await source.poll())
        source.mark_handled()
        remaining_count -= len(records)
    await source.commit()
    seconds = time.process_time() - started
    assert ingestor.counts[topic, "accepted"] and not ingestor.counts[topic, "rejected"]
    await source.stop()
    await client.close()
    return seconds


async def time_bare_client(settings: Settings, topic: str) -> float:
    """Fetch each record, parse it, and send on fixed bytes of a click's size, in batches."""
    clicks = TopicNames.from_settings(settings).clicks
    async with (
        open_consumer(settings) as consumer,
        open_producer(settings, max_batch_size=BATCH_BYTES) as producer,
    ):
        consumer.assign([TopicPartition(topic, 0)])
        started = time.process_time()
        remaining_count = N_RECORDS
        while remaining_count:
            fetched = await consumer.getmany(timeout_ms=1000, max_records=BATCH_RECORDS)
            for records in fetched.values():
                batch = producer.create_batch()
                for record in records:
                    orjson.loads(record.value)
                    batch.append(key=_CLICK[:36], value=_CLICK, timestamp=None)
                await producer.send_batch(batch, clicks, partition=0)
                remaining_count -= len(records)
        await producer.flush()
        return time.process_time() - started


def run_benchmark(_: Options) -> list[Measurement]:
    # A new broker has no group coordinator at first, which aiokafka reports as an error.
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
    measurements = []
    with LocalBroker() as broker, asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        load = functools.partial(load_settings, broker=broker.address)
        for name, (format, _) in EVENT_FILES.items():
            if not name.endswith(".jsonl"):
                continue
            # The one-partition topic of another namespace stands in for the shop's.
            runner.run(ensure_topics(shop := load(namespace=format)))
            topic = TopicNames.from_settings(shop).dead_letters
            settings = load(inputs__format=format)
            values = itertools.islice(itertools.cycle(read_lines(f"events/{name}")), N_RECORDS)
            produce(broker.address, topic, ((None, value) for value in values))
            ingest_us = runner.run(time_ingest(settings, topic)) / N_RECORDS * 1e6
            bare_us = runner.run(time_bare_client(settings, topic)) / N_RECORDS * 1e6
            measurements.append(
                Measurement(
                    f"Ingest {format}", ingest_us, "us", "orjson and aiokafka", bare_us, at_most=3
                )
            )
    return measurements


if __name__ == "__main__":
    main(run_benchmark)
