"""Counts all events of a history, in one task for each range of persons."""

import functools
from typing import NamedTuple

import numpy as np
from scipy import sparse

from yoda_stream.common.tasks import Shared, TaskRunner
from yoda_stream.kernels.array_types import (
    Float64Array,
    Int32Array,
    Int64Array,
    RecordArray,
    UInt8Array,
)
from yoda_stream.models.history import History
from yoda_stream.models.item_stats import ItemCounts, compute_item_stats, count_items
from yoda_stream.models.session_blocks import split_evenly, take_sessions
from yoda_stream.models.yoda.training.outcomes import (
    OutcomeCounts,
    compute_outcome_stats,
    count_outcomes,
)
from yoda_stream.models.yoda.training.records import Records, build_record_matrix, select_records

# It must not depend on the runner, since it sets the order of floating-point sums.
_EVENTS_PER_TASK = 2_000_000


class EventCounts(NamedTuple):
    """The statistics of each clicked item, and the customer records."""

    item_stats: UInt8Array
    outcome_stats: UInt8Array
    records: Records


class _Sessions(NamedTuple):
    event_ptr: Int64Array
    events: RecordArray
    persons: Int32Array
    ages: Float64Array
    item_count: int


def count_events(history: History, ages: Float64Array, runner: TaskRunner) -> EventCounts:
    """Count `history` on `runner`. `ages` runs from 1 for its first session to 0 for its last."""
    persons = history.links.persons
    event_counts = np.bincount(persons, np.diff(history.event_ptr))
    task_count = -(-len(history.events) // _EVENTS_PER_TASK)
    ranges = split_evenly(np.append(0, np.cumsum(event_counts)), task_count)
    sessions = _Sessions(history.event_ptr, history.events, persons, ages, history.items.n_clicked)
    results = runner.map(
        functools.partial(_count_person_range, runner.share_value(sessions)), ranges
    )
    item_counts, outcome_counts, first_records = next(results)
    records = [first_records]
    for more_items, more_outcomes, more_records in results:
        item_counts.add_counts(more_items)
        outcome_counts.add_counts(more_outcomes)
        records.append(more_records)
    return EventCounts(
        compute_item_stats(item_counts),
        compute_outcome_stats(outcome_counts, item_counts, history.catalog.prices),
        Records(*(sparse.vstack(parts, "csr") for parts in zip(*records, strict=True))),
    )


def _count_person_range(
    shared_sessions: Shared[_Sessions], person_range: slice
) -> tuple[ItemCounts, OutcomeCounts, Records]:
    event_ptr, events, persons, ages, item_count = shared_sessions.load()
    sessions = np.flatnonzero((persons >= person_range.start) & (persons < person_range.stop))
    event_ptr, events = take_sessions(event_ptr, events, sessions)
    persons = persons[sessions] - np.int32(person_range.start)
    ages = ages[sessions]
    matrix = build_record_matrix(event_ptr, events, persons, item_count)
    return (
        count_items(event_ptr, events, item_count, ages),
        count_outcomes(event_ptr, events, persons, ages, matrix),
        select_records(matrix, np.bincount(persons)),
    )
