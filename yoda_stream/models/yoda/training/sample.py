"""The parts of a history on which the embeddings and the aggregator are fitted."""

import dataclasses
from typing import NamedTuple

import numpy as np

from yoda_stream.common.spill import IN_MEMORY
from yoda_stream.kernels.array_types import Array, Int32Array
from yoda_stream.models.history import History
from yoda_stream.models.model import ItemIds, ItemIndex

MAX_SAMPLE_EVENTS = 2_000_000


class Sample(NamedTuple):
    """The newest sessions of a history, over rows of its own."""

    history: History
    first_session: int
    """The index of its first session in the whole history."""
    rows: Int32Array
    """For each of its rows, ascending, the row in the whole history."""


def select_sample(history: History) -> Sample:
    """Return up to MAX_SAMPLE_EVENTS of `history`, with only the rows that they name.

    What is derived from the sample stays in memory, as its size is bounded.
    """
    start = int(np.searchsorted(history.event_ptr, len(history.events) - MAX_SAMPLE_EVENTS))
    recent = dataclasses.replace(history.slice_sessions(start, history.n_sessions), spill=IN_MEMORY)
    rows = np.arange(history.items.n_clicked, dtype=np.int32)
    if start:
        events = recent.events.copy()
        is_sampled = np.bincount(events["item"], minlength=len(rows)) > 0
        events["item"] = (np.cumsum(is_sampled) - 1)[events["item"]]
        recent = dataclasses.replace(recent, events=events)
        rows = rows[is_sampled]
    return Sample(_take_rows(recent, rows), start, rows)


def drop_unclicked_rows(history: History) -> History:
    """Return `history` without its unclicked rows, which come last, and without variants."""
    return _take_rows(history, np.arange(history.items.n_clicked))


def _take_rows(history: History, rows: Array) -> History:
    items = history.items
    item_ids = ItemIds(items.item_ids.series.gather(rows))
    return dataclasses.replace(
        history,
        items=ItemIndex(item_ids, np.empty(0, np.int32), items.popularity[rows]),
        # Only the catalog's columns are read.
        catalog=dataclasses.replace(history.catalog.take_rows(rows), blocks=[]),
    )
