"""The event times at which the stream had clicks, which an import must not add again."""

import numpy as np
from aiokafka import AIOKafkaConsumer

from yoda_stream.inputs.records.events import EventReader
from yoda_stream.kafka.admin.topics import TopicNames
from yoda_stream.kafka.client.bulk_read import fetch_committed_offsets, read_to_end
from yoda_stream.kafka.client.factory import open_admin
from yoda_stream.kafka.stores.history import fetch_end_offsets
from yoda_stream.kernels.array_types import BoolArray, Int64Array
from yoda_stream.settings import Settings


class StreamCoverage:
    """The event-time intervals in which the stream had clicks, merged across gaps up to `gap_ms`.

    A cutoff at the first live click would let one click with a wrong date block every import.
    """

    def __init__(self, gap_ms: int) -> None:
        self._gap_ms = gap_ms
        self._spans = np.empty((0, 2), np.int64)

    def add_spans(self, spans: list[tuple[int, int]]) -> None:
        """Add the (first, last) event times in `spans`."""
        if spans:
            joined = np.concatenate([self._spans, np.array(spans, np.int64)])
            starts, _ = joined.T
            starts, ends = joined[np.argsort(starts)].T
            ends = np.maximum.accumulate(ends)
            breaks = starts[1:] - ends[:-1] > self._gap_ms
            self._spans = np.column_stack([starts[np.r_[True, breaks]], ends[np.r_[breaks, True]]])

    def mask_covered_times(self, times: Int64Array, now_ms: int) -> BoolArray:
        """Return whether each of `times` (int64[n]) is in an interval, as of `now_ms`."""
        starts, ends = self._spans.T
        # An active stream will also deliver all later clicks.
        ends = np.where(ends + self._gap_ms >= now_ms, np.iinfo(np.int64).max, ends)
        return np.asarray(times <= np.r_[-1, ends][np.searchsorted(starts, times, "right")])


async def add_uncommitted_clicks(
    settings: Settings, consumer: AIOKafkaConsumer, coverage: StreamCoverage
) -> None:
    """Add to `coverage` the clicks that no worker of `settings` has committed, via `consumer`."""
    names = TopicNames.from_settings(settings)
    reader = EventReader()
    ends = await fetch_end_offsets(consumer, names.clicks)
    if not any(ends.values()):
        return
    async with open_admin(settings) as admin:
        committed = await fetch_committed_offsets(admin, names.group)
    for partition, end in ends.items():
        async for batch in read_to_end(consumer, partition, committed.get(partition), end):
            values = [record.value for record in batch]
            times = [record.timestamp for record in batch]
            clicks, *_ = reader.read_batch(values, times)
            coverage.add_spans([(click.ts, click.ts) for click in clicks])
