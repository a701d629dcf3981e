"""Log messages during waits that may be long."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterator

REPORT_INTERVAL_S = 5

log = logging.getLogger(__name__)


async def report_until_done(get_activity: Callable[[], str | None]) -> None:
    """Every `REPORT_INTERVAL_S`, log the result of `get_activity`, until that is None."""
    start_time = time.monotonic()
    while True:
        await asyncio.sleep(REPORT_INTERVAL_S)
        if (activity := get_activity()) is None:
            return
        log.warning("still %s after %.0f s", activity, time.monotonic() - start_time)


@contextlib.contextmanager
def report_wait(activity: str) -> Iterator[None]:
    """Log `activity` periodically while the block awaits."""
    task = asyncio.create_task(report_until_done(lambda: activity))
    try:
        yield
    finally:
        task.cancel()
