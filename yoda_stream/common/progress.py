"""Progress of long jobs, reported through logging so that each caller chooses the output."""

import contextlib
import logging
import time
from collections.abc import Iterable, Iterator, Sized

log = logging.getLogger("yoda_stream.common.progress")
_LOG_INTERVAL_S = 5.0


@contextlib.contextmanager
def log_step(name: str) -> Iterator[None]:
    """Log `name` and the duration of the enclosed step when it completes."""
    start_time = time.monotonic()
    yield
    log.info("%s: %.1f s", name, time.monotonic() - start_time)


def log_row_counts[Part: Sized](parts: Iterable[Part], label: str) -> Iterator[Part]:
    """Yield `parts`, and every few seconds log `label` with their total length so far."""
    row_count = 0
    for part, is_due in _mark_intervals(parts):
        row_count += len(part)
        if is_due:
            log.info("%s: %s", label, f"{row_count:,}")
        yield part


def log_fractions[Part](parts: Iterable[Part], part_count: int, label: str) -> Iterator[Part]:
    """Yield `parts`, and every few seconds log `label` with the percentage of `part_count`."""
    for done_count, (part, is_due) in enumerate(_mark_intervals(parts), 1):
        if is_due:
            log.info("%s: %d%%", label, 100 * done_count // part_count)
        yield part


def _mark_intervals[Part](parts: Iterable[Part]) -> Iterator[tuple[Part, bool]]:
    last_log_time = time.monotonic()
    for part in parts:
        is_due = time.monotonic() - last_log_time >= _LOG_INTERVAL_S
        if is_due:
            last_log_time = time.monotonic()
        yield part, is_due


@contextlib.contextmanager
def suppress_progress() -> Iterator[None]:
    """Hide the progress, but not the warnings, of a job that is itself one of many steps."""
    level = log.level
    log.setLevel(logging.WARNING)
    try:
        yield
    finally:
        log.setLevel(level)


def show_progress() -> None:
    """Print progress and warnings on standard error, as plain lines."""
    logging.basicConfig(format="%(message)s")
    logging.getLogger("yoda_stream").setLevel(logging.INFO)
