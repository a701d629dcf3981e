"""Builds a `History` from the session records on Kafka."""

import functools
from collections.abc import Iterable, Iterator

import numpy as np
import polars as pl

from yoda_stream.common.progress import log_row_counts
from yoda_stream.common.spill import SpillDirectory
from yoda_stream.common.tasks import SERIAL_RUNNER, TaskRunner
from yoda_stream.domain.types import Item
from yoda_stream.engine.sessions.frames import STREAM_SOURCE, drop_copies
from yoda_stream.engine.sessions.record_columns import SessionColumns
from yoda_stream.kafka.stores.history_ranges import OffsetSelection, TimeRanges, read_selection
from yoda_stream.limits import MAX_SESSION_EVENTS
from yoda_stream.models.history import History
from yoda_stream.models.session_sorter import IDENTITY_COLUMNS, SortedSessions, sort_sessions
from yoda_stream.settings import Settings

_CONTENT = ("key", "ts", "item", "kind")


def read_history(
    settings: Settings,
    parts: list[OffsetSelection],
    excluded: TimeRanges,
    catalog: Iterable[Item],
    runner: TaskRunner,
    spill: SpillDirectory,
) -> History:
    """Return the events of the records `parts`, each click once.

    Args:
        settings: The Kafka to read, and the session timeout.
        parts: The records, in one task's worth each.
        excluded: The times whose events are left out.
        catalog: The catalog items.
        runner: Reads and decodes the parts.
        spill: Where the events are stored.
    """
    if not parts:
        return History.empty()
    decoded = runner.map(functools.partial(read_selection, settings), parts)
    sessions = sort_records(decoded, excluded, settings.sessions.idle_ms, spill, runner)
    return History.from_sessions(sessions, catalog, spill)


def sort_records(
    decoded: Iterable[SessionColumns],
    excluded: TimeRanges,
    idle_ms: int,
    spill: SpillDirectory,
    runner: TaskRunner = SERIAL_RUNNER,
) -> SortedSessions:
    """Sort the clicks of `decoded` outside `excluded`, each once.

    `idle_ms`, `spill` and `runner` are as in `sort_sessions`.
    """
    frames = log_row_counts(_build_event_frames(decoded, excluded), "events read")
    return sort_sessions(frames, idle_ms, MAX_SESSION_EVENTS, spill, _order_without_copies, runner)


def _build_event_frames(
    decoded: Iterable[SessionColumns], excluded: TimeRanges
) -> Iterator[pl.DataFrame]:
    """Yield the events of `decoded` outside `excluded`, with their record's number and ids.

    Ids are hashed here and not in the tasks, since Polars' hash may differ between machines.
    """
    is_excluded = [pl.col("ts").is_between(*bounds, "left") for bounds in excluded]
    record_count = 0
    for sessions, events in decoded:
        numbers = pl.int_range(record_count, record_count + len(sessions), dtype=pl.Int32)
        record_count += len(sessions)
        records = sessions.select("is_imported", record=numbers, **IDENTITY_COLUMNS)
        indexes = np.repeat(np.arange(len(sessions)), sessions["event_count"].to_numpy())
        yield events.hstack(records[indexes]).remove(pl.any_horizontal(False, *is_excluded))


def _order_without_copies(events: pl.DataFrame) -> pl.DataFrame:
    """Sort `events` by key and time, and drop the copies that other records hold of a click."""
    events = events.sort("key", "ts", "source_position", maintain_order=True)
    key, ts, record = map(pl.col, ("key", "ts", "record"))
    is_tied = ((key == key.shift()) & (ts == ts.shift())).fill_null(False)
    ties = events.select(group=(~is_tied).cum_sum(), is_mixed=is_tied & (record != record.shift()))
    is_suspect = ties["group"].is_in(ties["group"].filter(ties["is_mixed"]).implode())
    if not is_suspect.any():
        return events
    source = pl.when("is_imported").then(record).otherwise(STREAM_SOURCE)
    suspects = events.with_row_index("row").filter(is_suspect).with_columns(source=source)
    originals = drop_copies(suspects.sort("source", "record", "row"), _CONTENT)
    return events.filter((~is_suspect).scatter(originals["row"], True))
