"""Reporting of rejected records on the `dead-letters` topic."""

import logging

import msgspec
from prometheus_client import Counter

from yoda_stream.common.clock import get_epoch_ms
from yoda_stream.kafka.client.producer import BatchProducer
from yoda_stream.limits import MAX_MESSAGE_BYTES

_SCHEMA_VERSION = 1

log = logging.getLogger(__name__)


class DeadLetter(msgspec.Struct, omit_defaults=True):
    """A record of `dead-letters`: the position of a rejected record, and the reason."""

    schema: int
    topic: str
    partition: int
    offset: int
    ts: int
    """The time of the rejection, in epoch milliseconds."""
    reason: str
    payload: bytes | None = None


class DeadLetterProducer:
    """Queues dead letters for `topic` on `producer`, logs them, and counts them in `counter`.

    A letter contains the rejected record's value only if `includes_payloads` is true.
    """

    def __init__(
        self, producer: BatchProducer, topic: str, counter: Counter, includes_payloads: bool
    ) -> None:
        self._producer = producer
        self._topic = topic
        self._counter = counter
        self._includes_payloads = includes_payloads

    def send_dead_letter(
        self, topic: str, partition: int, offset: int, reason: str, payload: bytes | None
    ) -> None:
        """Report that `payload`, at `offset` of `partition` of `topic`, failed for `reason`."""
        letter = DeadLetter(_SCHEMA_VERSION, topic, partition, offset, get_epoch_ms(), reason)
        self._counter.inc()
        details = {"topic": topic, "partition": partition, "offset": offset, "reason": reason}
        log.warning("record rejected", extra=details)
        if payload and self._includes_payloads:
            letter.payload = payload[:MAX_MESSAGE_BYTES]
        self._producer.send_records(self._topic, 0, [None], [msgspec.json.encode(letter)])
