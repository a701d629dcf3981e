"""The keys, end offsets and log segments of the session topics."""

from aiokafka import AIOKafkaConsumer, TopicPartition

from yoda_stream.common.clock import HOUR_MS
from yoda_stream.kafka.admin.topics import TopicNames, has_topic
from yoda_stream.kafka.client.bulk_read import list_partitions
from yoda_stream.kafka.client.bulk_write import write_all
from yoda_stream.kafka.client.factory import open_producer
from yoda_stream.settings import Settings

IDLE_SEGMENT_MS = HOUR_MS


def get_session_id(history_key: bytes) -> bytes:
    """Return the session id in `history_key`, which is `<session id>|<first>|<last>`."""
    session_id, *_ = history_key.rsplit(b"|", 2)
    return session_id


async def fetch_end_offsets(consumer: AIOKafkaConsumer, *topics: str) -> dict[TopicPartition, int]:
    """Return the end offset of every partition of `topics`, leaving `consumer` unassigned."""
    partitions = [
        partition for topic in topics for partition in await list_partitions(consumer, topic)
    ]
    consumer.assign(partitions)
    try:
        return dict(await consumer.end_offsets(partitions))
    finally:
        consumer.unsubscribe()


async def roll_idle_segments(
    settings: Settings, consumer: AIOKafkaConsumer, before_ms: int
) -> None:
    """Write an empty-key tombstone to each session partition with no write since `before_ms`.

    Log compaction cleans only closed segments, and only a write closes one, so an idle partition
    would keep deleted sessions despite `max.compaction.lag.ms`. `consumer` looks up the offsets in
    the topics of `settings`.
    """
    names = TopicNames.from_settings(settings)
    topics = [names.sessions, names.history]
    topics += [name for name in (names.outcomes, names.profiles) if await has_topic(settings, name)]
    ends = await fetch_end_offsets(consumer, *topics)
    recent_records = await consumer.offsets_for_times(
        {partition: before_ms for partition, end in ends.items() if end}
    )
    if idle_partitions := [
        partition for partition, record in recent_records.items() if record is None
    ]:
        async with open_producer(settings) as producer:
            for partition in idle_partitions:
                await write_all(producer, partition, [(b"", None)])
