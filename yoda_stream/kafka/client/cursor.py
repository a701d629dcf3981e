"""`Cursor`: the read position of one partition, and its fetched batches."""

import collections
import math
import operator
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from aiokafka import TopicPartition

from yoda_stream.errors import BrokerError
from yoda_stream.kafka.client.cluster import format_partition
from yoda_stream.kafka.client.trailing_gap import TrailingGapDetector
from yoda_stream.kafka.protocol.decompression import (
    MAX_BATCH_BYTES,
    RejectionHandler,
    report_rejected_batch,
)
from yoda_stream.kafka.protocol.raw_request import Buffer
from yoda_stream.kafka.protocol.record_batches import RecordBatch, RecordTable, read_batches
from yoda_stream.kafka.protocol.requests import AbortedTransaction

_ABORT_MARKER_KEY = bytes(4)
_get_first_offset = operator.attrgetter("first_offset")


@dataclass(eq=False, slots=True)
class Cursor:
    """The read position and buffered batches of one partition."""

    partition: TopicPartition
    fetch_offset: int
    max_batch_records: int = 128
    """A larger batch is split."""
    batches: collections.deque[RecordBatch] = field(default_factory=collections.deque)
    """Fetched and not yet taken."""
    end: int = -1
    """The last stable offset, as of `requested_at` or later; -1 until known."""
    requested_at: float = field(default_factory=time.monotonic)
    """The monotonic send time of the latest successful fetch."""
    lease_end: float = math.inf
    """After this monotonic time, `poll` omits the cursor until the lease is renewed."""
    trailing_gap: TrailingGapDetector = field(default_factory=TrailingGapDetector)

    @property
    def position(self) -> int:
        """The next offset to consume. Advances past markers, aborted records and gaps."""
        return self.batches[0].position if self.batches else self.fetch_offset

    @property
    def caught_up(self) -> bool:
        """Whether `position` has reached the last stable offset."""
        return 0 <= self.end <= self.position

    def take_batches(self, record_count: int) -> list[RecordBatch]:
        """Remove and return whole batches until they hold at least `record_count` records."""
        batches = []
        while self.batches and record_count > 0:
            batches.append(batch := self.batches.popleft())
            record_count -= batch.count
        return batches

    def append_committed_batches(
        self,
        data: Buffer,
        aborted: Sequence[AbortedTransaction],
        budget_bytes: int,
        on_rejection: RejectionHandler | None,
    ) -> int:
        """Buffer the batches in `data`, except those of the `aborted` transactions.

        Stops after decompressing `budget_bytes`, and returns the remaining budget.
        """
        upcoming = sorted(aborted, key=_get_first_offset, reverse=True) if aborted else []
        aborted_producers: set[int | None] = set()
        try:
            for batch, stop, producer, is_marker in read_batches(self.partition.partition, data):
                while upcoming and upcoming[-1].first_offset < stop:
                    aborted_producers.add(upcoming.pop().producer_id)
                if is_marker:
                    if aborted_producers and any(
                        key == _ABORT_MARKER_KEY
                        for key, _ in RecordTable.from_batches([batch]).get_pairs()
                    ):
                        aborted_producers.discard(producer)
                elif batch.is_rejected and producer not in aborted_producers:
                    topic = self.partition.topic
                    report_rejected_batch(topic, batch.partition, batch.base_offset, on_rejection)
                elif batch.count and producer not in aborted_producers:
                    # Batches arrive whole, and may be too large for one event loop iteration.
                    if batch.position < self.fetch_offset or batch.count > self.max_batch_records:
                        self.batches += batch.split(self.max_batch_records, self.fetch_offset)
                    else:
                        self.batches.append(batch)
                self.fetch_offset = max(self.fetch_offset, stop)
                budget_bytes -= MAX_BATCH_BYTES if batch.is_rejected else len(batch.body)
                if budget_bytes <= 0:
                    break
        except BrokerError as error:
            raise BrokerError(f"{format_partition(self.partition)}: {error}") from error
        return budget_bytes
