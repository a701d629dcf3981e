"""Collects the aggregator's training examples by replaying held-out sessions."""

import contextlib
from collections.abc import Iterator

import numpy as np

from yoda_stream.common.clock import MINUTE_MS
from yoda_stream.common.spill import release_pages
from yoda_stream.domain.feature_matrix import CELL, PURCHASE
from yoda_stream.domain.profile import MAX_PROFILE_CELLS, PROFILE_CELL
from yoda_stream.kernels.array_types import BoolArray, Int64Array, RecordArray
from yoda_stream.models.history import History
from yoda_stream.models.trends import TREND_WINDOW_MS, compute_trends
from yoda_stream.models.yoda.serving.state import ServingState
from yoda_stream.models.yoda.training.optimizer import TrainingExamples
from yoda_stream.models.yoda.training.replay import Replay, Scenario, collect_examples

_MAX_EXAMPLES_PER_SESSION = 30  # In expectation. It limits the influence of a crawler.
_MAX_VISIT_FRACTION = 0.4  # Of a limited number of queries, those before a first click.
# Cold start is simulated in this fraction of sessions or periods, for this fraction of items.
_COLD_START_SESSION_FRACTION = 0.3
_COLD_START_ITEM_FRACTION = 0.1
_QUERIES_PER_STEP = 8192
_TREND_PERIOD_MS = 5 * MINUTE_MS


class ExampleCollector:
    """Replays held-out sessions against tables that were fitted without them."""

    def __init__(
        self,
        history: History,
        split: int,
        state: ServingState,
        order: int,
        has_catalog: bool,
        rng: np.random.Generator,
    ) -> None:
        """Hold out the sessions of `history` from index `split` on; `state` has the earlier ones.

        `order` is that of the Feature Matrices. Unless `has_catalog`, simulated cold-start items
        have no properties. `rng` draws every sample.
        """
        self._history = history
        self._state = state
        self._has_catalog = has_catalog
        self._rng = rng
        held_out = history.slice_sessions(split, history.n_sessions)
        self._lengths = np.diff(held_out.event_ptr)
        self._replay = Replay(
            event_ptr=history.event_ptr,
            events=history.events,
            links=history.links,
            first_session=split,
            order=order,
            cells=np.empty(order * self._lengths.max(), CELL),
            profile=np.empty(MAX_PROFILE_CELLS, PROFILE_CELL),
        )
        self._baseline = Scenario(
            row_ids=np.arange(history.items.n_rows),
            events=_shuffle_baskets(held_out.events, self._lengths),
            eligible=np.ones(history.items.n_rows, np.uint8),
        )
        probabilities = np.repeat(_MAX_EXAMPLES_PER_SESSION / self._lengths, self._lengths)
        starts = held_out.event_ptr[:-1]
        self._is_click_target = rng.random(len(probabilities)) < probabilities
        self._is_click_target[starts] = False
        self._is_visit_target = np.zeros(len(probabilities), bool)
        self._is_visit_target[starts] = history.links.previous_of_person[split:] >= 0

    def collect_without_trends(self, max_queries: int, examples: TrainingExamples) -> None:
        """Replay about `max_queries` queries from all held-out sessions into `examples`."""
        is_target = self._sample_targets(np.ones(len(self._baseline.events), bool), max_queries)
        fraction = _COLD_START_SESSION_FRACTION if self._has_catalog else 0
        is_cold_start = np.repeat(self._rng.random(len(self._lengths)) < fraction, self._lengths)
        self._replay_events(self._baseline, is_target & ~is_cold_start, examples)
        if is_cold_start.any():
            with self._simulate_cold_start() as scenario:
                self._replay_events(scenario, is_target & is_cold_start, examples)

    def collect_with_trends(
        self, max_queries: int, max_periods: int, examples: TrainingExamples
    ) -> None:
        """Replay about `max_queries` queries from `max_periods` periods into `examples`.

        Each period has the trends as they stood at its start.
        """
        timestamps = self._baseline.events["ts"]
        # A list is computed at the click before its target, or else at the start of the visit.
        query_ms = np.where(self._is_visit_target, timestamps, np.roll(timestamps, 1))
        event_periods = query_ms // _TREND_PERIOD_MS
        is_query = self._is_click_target | self._is_visit_target
        periods, sizes = np.unique(event_periods[is_query], return_counts=True)
        if not len(periods):
            return
        sample_size = min(max_periods, len(periods))
        sample = self._rng.choice(periods, sample_size, replace=False, p=sizes / sizes.sum())
        is_target = self._sample_targets(np.isin(event_periods, sample), max_queries)
        recent = self._history.slice_since(periods[0] * _TREND_PERIOD_MS - TREND_WINDOW_MS)

        def replay_periods(scenario: Scenario, selected: Int64Array) -> None:
            for period in selected:
                trends, rows = compute_trends(recent, period * _TREND_PERIOD_MS)
                self._state.set_trends(trends, scenario.row_ids[rows])
                self._replay_events(scenario, is_target & (event_periods == period), examples)

        cold_start_count = int(_COLD_START_SESSION_FRACTION * sample_size)
        replay_periods(self._baseline, sample[cold_start_count:])
        with self._simulate_cold_start() as scenario:
            replay_periods(scenario, sample[:cold_start_count])

    def _sample_targets(self, mask: BoolArray, max_count: int) -> BoolArray:
        """Select about `max_count` target events within `mask`, with priority for visits."""
        draws = self._rng.random(len(mask))
        visits = mask & self._is_visit_target
        visits &= draws * visits.sum() < _MAX_VISIT_FRACTION * max_count
        clicks = mask & self._is_click_target
        clicks &= draws * clicks.sum() < max_count - visits.sum()
        return visits | clicks

    @contextlib.contextmanager
    def _simulate_cold_start(self) -> Iterator[Scenario]:
        """Give a random sample of clicked items new ids, as if they were added after training.

        Without cold-start items in the examples, content matches and trends get too little weight.
        """
        items = self._history.items
        rows = np.flatnonzero(self._rng.random(items.n_clicked) < _COLD_START_ITEM_FRACTION)
        new_ids = items.n_rows + np.arange(len(rows))
        row_ids = self._baseline.row_ids.copy()
        row_ids[rows] = new_ids
        events = self._baseline.events.copy()
        events["item"] = row_ids[events["item"]]
        eligible = np.ones(items.n_rows + len(rows), np.uint8)
        eligible[rows] = 0
        properties = self._state.tables.properties[rows]
        if not self._has_catalog:
            properties[:] = 0
        self._state.add_items(new_ids, properties, rows.astype(np.uint64), np.ones(len(rows), bool))
        yield Scenario(row_ids, events, eligible)
        self._state.remove_items(new_ids)

    def _replay_events(
        self, scenario: Scenario, is_target: BoolArray, examples: TrainingExamples
    ) -> None:
        state = self._state
        cold_start = state.get_cold_start_index()
        targets = np.flatnonzero(is_target)
        for start in range(0, len(targets), _QUERIES_PER_STEP):
            is_in_step = np.zeros_like(is_target)
            is_in_step[targets[start : start + _QUERIES_PER_STEP]] = True
            collect_examples(
                self._replay,
                scenario,
                is_in_step,
                True,
                state.tables,
                cold_start,
                state.scratch,
                examples,
            )
            release_pages(examples.features, self._replay.events)


def _shuffle_baskets(events: RecordArray, session_lengths: Int64Array) -> RecordArray:
    """Shuffle the lines of each basket, so that the aggregator cannot learn their file order."""
    sessions = np.repeat(np.arange(len(session_lengths)), session_lengths)
    is_purchase = events["kind"] == PURCHASE
    is_simultaneous = (np.diff(events["ts"]) == 0) & (np.diff(sessions) == 0)
    continues_basket = is_purchase[1:] & is_purchase[:-1] & is_simultaneous
    baskets = np.append(0, np.cumsum(~continues_basket))
    return events[np.lexsort((np.random.default_rng(0).random(len(events)), baskets))]
