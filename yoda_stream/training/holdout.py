"""The newest sessions of a `History`, as the clicks that the gate replays."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from yoda_stream.domain.click_frame import CLICK_SCHEMA, complete_columns
from yoda_stream.domain.feature_matrix import UNKNOWN_VIEW_MS
from yoda_stream.domain.types import EVENT_TYPES
from yoda_stream.kernels.array_types import Int64Array
from yoda_stream.models.history import History
from yoda_stream.models.persons import NO_USER
from yoda_stream.models.session_sorter import expand_ranges

_HOLDOUT_FRACTION = 0.1
_MAX_HOLDOUT_FRACTION = 0.5
_TARGET_CASES = 1000
_MAX_HOLDOUT_EVENTS = 30_000
_MAX_PAST_EVENTS = 300_000


@dataclass(frozen=True)
class Holdout:
    """Sessions to replay, and the earlier sessions of the same people, for their profiles."""

    clicks: pl.DataFrame
    past: pl.DataFrame

    @classmethod
    def from_history(cls, history: History, first_session: int) -> Self:
        """Return the sessions of `history` from the index `first_session` on."""
        visitors = pl.Series(history.visitors)
        users = pl.Series(history.users)
        tested_users = users[first_session:].filter(users[first_session:] != NO_USER)
        is_own_user = users.is_in(tested_users.implode())
        devices = pl.concat([visitors[first_session:], visitors.filter(is_own_user)])
        earlier = np.flatnonzero(visitors[:first_session].is_in(devices.implode()).to_numpy())
        lengths = history.event_ptr[earlier + 1] - history.event_ptr[earlier]
        earlier = earlier[np.cumsum(lengths[::-1])[::-1] <= _MAX_PAST_EVENTS]
        clicks = _build_click_frame(history, np.arange(first_session, history.n_sessions))
        past = _build_click_frame(history, earlier)
        history.release_pages()
        return cls(clicks, past)


def find_holdout_start(history: History) -> int:
    """Return the index of the first session of `history` to hold out.

    That is `_HOLDOUT_FRACTION` of the events, extended to `_TARGET_CASES` cases within the limits.
    """
    event_count = len(history.events)

    def find_tail_start(fraction: float) -> int:
        tail_count = min(math.ceil(fraction * event_count), _MAX_HOLDOUT_EVENTS)
        return int(history.event_ptr.searchsorted(event_count - tail_count))

    earliest = find_tail_start(_MAX_HOLDOUT_FRACTION)
    later_case_counts = np.cumsum(count_cases(history, earliest)[::-1])
    target_start = history.n_sessions - 1 - int(later_case_counts.searchsorted(_TARGET_CASES))
    return max(min(find_tail_start(_HOLDOUT_FRACTION), target_start), earliest)


def find_first_session_after(history: History, time_ms: int, first_session: int) -> int:
    """Return the first session of `history`, from `first_session`, that starts after `time_ms`."""
    start_times = history.events["ts"][history.event_ptr[first_session:-1]]
    return first_session + int(start_times.searchsorted(time_ms, "right"))


def count_cases(history: History, first_session: int) -> Int64Array:
    """Return the clicks that have a successor in each session of `history` from `first_session`."""
    return np.diff(history.event_ptr[first_session:]) - 1


def _build_click_frame(history: History, sessions: Int64Array) -> pl.DataFrame:
    """Return the clicks of `sessions` in time order. Indexes and hashes stand for the ids."""
    lengths = history.event_ptr[sessions + 1] - history.event_ptr[sessions]
    events = history.events[expand_ranges(history.event_ptr[sessions], lengths)]
    event_sessions = np.repeat(sessions, lengths)
    clicks = pl.DataFrame(
        {
            "session_id": event_sessions,
            "visitor_id": history.visitors[event_sessions],
            "user_id": history.users[event_sessions],
            "item_id": history.items.item_ids.series.gather(events["item"].copy()),
            "ts": events["ts"].copy(),
            "type": pl.Series(EVENT_TYPES, dtype=CLICK_SCHEMA["type"]).gather(
                events["kind"].copy()
            ),
            "view_ms": events["view_ms"].copy(),
        }
    ).with_columns(
        pl.col("user_id").replace(NO_USER, None), pl.col("view_ms").replace(UNKNOWN_VIEW_MS, None)
    )
    return complete_columns(clicks).sort("ts", maintain_order=True)
