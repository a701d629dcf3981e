"""Replaying a frame of past clicks through an engine."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from yoda_stream.domain.click_frame import to_clicks
from yoda_stream.engine.engine import Engine

_BATCH_SIZE = 8192


def replay_clicks(
    engine: Engine, clicks: pl.DataFrame, partition: int = 0
) -> Iterator[list[bytes]]:
    """Yield batches of the messages that `engine` computes for `clicks`, which are in time order.

    A message's `seq` is its click's row number. The sessions use `partition`, which is left empty.
    """
    sessions = engine.sessions
    try:
        for start in range(0, len(clicks), _BATCH_SIZE):
            batch = clicks.slice(start, _BATCH_SIZE)
            row_numbers = np.arange(start, start + len(batch))
            times_ms = batch["ts"].to_numpy(writable=True)
            partitions = np.full_like(row_numbers, partition)
            messages = engine.process_clicks(
                to_clicks(batch), partitions, row_numbers, row_numbers, times_ms
            )
            engine.profiles.expire_sessions(partition, int(times_ms[-1]))
            yield list(filter(None, messages))
    finally:
        sessions.drop_partition(partition)
