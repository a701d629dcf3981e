"""A Faust channel that delivers whole fetches to an agent; a topic delivers single events."""

from typing import Any, Protocol, Self

import faust

from yoda_stream.kafka.client.producer import BatchProducer


class Pollable(Protocol):
    """A source of record batches."""

    async def poll(self) -> list[Any]:
        """Wait for records and return them; the list may be empty."""


class BatchChannel(faust.Channel[Any]):
    """A channel of `app` that yields each poll of `source`, and waits while `producer` is full.

    Nothing is queued, so a rebalance of Faust's own group has nothing to drop.
    """

    def __init__(self, app: faust.App, source: Pollable, producer: BatchProducer) -> None:
        super().__init__(app)
        self._source = source
        self._producer = producer

    def clone(self, **_: Any) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Any]:  # type: ignore[override]
        while self._producer.is_full:
            await self._producer.wait_for_delivery()
        return await self._source.poll()
