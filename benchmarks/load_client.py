"""An open-loop client that sends clicks at a fixed rate, and times their lists.

A click's latency runs from when it was due to be sent until the client has read its list, so a
stall counts against every click that it holds up. Clicks fall due at most each millisecond.
"""

import asyncio
import gc
import sys
import time
from collections.abc import Callable

import numpy as np
import uvloop
from aiokafka import AIOKafkaClient, TopicPartition

from benchmarks.rig import BenchmarkDeployment, Records
from yoda_stream.kafka.client.cluster import LATEST, Cluster, ConnectionGroup
from yoda_stream.kafka.client.fetcher import Fetcher
from yoda_stream.kafka.client.producer import BatchProducer
from yoda_stream.kafka.protocol.partitioner import partition_keys
from yoda_stream.kernels.array_types import Array

_MAX_TICKS_PER_S = 1000


class LoadClient:
    """Each click gets one list, on the same partition and in order, which pairs them up."""

    def __init__(self, deployment: BenchmarkDeployment, clicks: Records) -> None:
        self._settings = deployment.stream.settings
        self._names = deployment.stream.names
        self._n_partitions = self._settings.kafka.partitions
        self._clicks = clicks
        self._n_sent = 0
        self._partitions = partition_keys([key for key, _ in clicks], self._n_partitions).tolist()

    def offer_load(
        self, rate: int, seconds: float, stop: Callable[[], bool] = lambda: False
    ) -> Array:
        """Return the latency of each click, in milliseconds."""
        gc.disable()
        try:
            return uvloop.run(self._offer_load(rate, seconds, stop))
        finally:
            gc.enable()

    async def _offer_load(self, rate: int, seconds: float, stop: Callable[[], bool]) -> Array:
        names = self._names
        numbers = range(self._n_partitions)
        client = AIOKafkaClient(bootstrap_servers=self._settings.broker)
        await client.bootstrap()
        cluster = Cluster(
            client, dict.fromkeys([names.clicks, names.recommendations], len(numbers))
        )
        await cluster.refresh_metadata()
        fetcher = Fetcher(cluster, ConnectionGroup.CLICKS)
        for number in numbers:
            partition = TopicPartition(names.recommendations, number)
            fetcher.assign_partition(partition, await cluster.fetch_offset(partition, LATEST))
        due: list[list[float]] = [[] for _ in numbers]
        read: list[list[float]] = [[] for _ in numbers]
        sending = asyncio.create_task(self._send_clicks(cluster, rate, seconds, stop, due))
        async with asyncio.timeout(seconds + 120):
            while not sending.done() or sum(map(len, read)) < sum(map(len, due)):
                for cursor in await fetcher.poll():
                    count = sum(batch.count for batch in cursor.take_batches(sys.maxsize))
                    read[cursor.partition.partition] += [time.monotonic()] * count
        await sending
        fetcher.close()
        await client.close()
        return 1000 * (np.concatenate(read) - np.concatenate(due))

    async def _send_clicks(
        self,
        cluster: Cluster,
        rate: int,
        seconds: float,
        stop: Callable[[], bool],
        due: list[list[float]],
    ) -> None:
        producer = BatchProducer(cluster, sys.exit, lambda _: None)
        started = time.monotonic() + 0.1
        ticks_per_s = min(rate, _MAX_TICKS_PER_S)
        clicks_per_tick = rate // ticks_per_s
        for tick in range(int(seconds * ticks_per_s)):
            if (early_s := (moment := started + tick / ticks_per_s) - time.monotonic()) > 0:
                # The loop's timers are good to a millisecond, so one may fire early.
                await asyncio.sleep(max(early_s, 0.001))
                moment = min(moment, time.monotonic())
            if tick % 500 == 0 and stop():
                break
            for index in range(self._n_sent, self._n_sent + clicks_per_tick):
                (key, value) = self._clicks[index]
                partition = self._partitions[index]
                producer.send_records(self._names.clicks, partition, [key], [value])
                due[partition].append(moment)
            self._n_sent += clicks_per_tick
        await producer.flush()
