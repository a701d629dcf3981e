"""Scheduling of the engine's long rebuilds between batches of clicks."""

import asyncio
import contextlib
import time

from yoda_stream.engine.catalog.rebuild_task import RebuildTask
from yoda_stream.worker.partitions import PartitionManager


class RebuildRunner:
    """Runs one rebuild at a time, on half of the loop's time while `partitions` has any."""

    def __init__(self, partitions: PartitionManager) -> None:
        self._partitions = partitions
        self._lock = asyncio.Lock()

    async def run_incrementally(self, task: RebuildTask) -> None:
        """Run `task` to completion, yielding to the event loop after each step."""
        async with self._lock:
            start_time = time.monotonic()
            with contextlib.closing(task):
                while task.run_step():
                    # A click takes several loop iterations, and must not wait for a step in each.
                    step_s = time.monotonic() - start_time
                    await asyncio.sleep(step_s if self._partitions.list_owned() else 0)
                    start_time = time.monotonic()
