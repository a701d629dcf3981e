"""The steps from a batch of clicks to its messages.

At light load a batch is one click and runs with cold CPU caches. Every Python call, NumPy
operation and new tuple on its way then costs microseconds, so there are few of them.
"""

from collections.abc import Iterator

import numpy as np

from yoda_stream.engine.arm_router import ArmRouter, Split, Treatment
from yoda_stream.engine.arm_snapshots import SnapshotSplitter, rank_treatment
from yoda_stream.engine.catalog.manager import DEFAULT_VIEW_KEY, CatalogManager
from yoda_stream.engine.click_parser import ClickBatch
from yoda_stream.engine.online_metrics import OnlineMetrics
from yoda_stream.engine.profiles.cells import NO_PROFILES
from yoda_stream.engine.profiles.tracker import ProfileMode, ProfileTracker
from yoda_stream.engine.ranking import Ranker
from yoda_stream.engine.serializer import JsonSerializer
from yoda_stream.engine.sessions.store import MAX_BATCH_SIZE, SessionStore
from yoda_stream.kernels.array_types import Int64Array


class ClickPipeline:
    """Applies clicks to `sessions` and `profiles`, and ranks their snapshots with `ranker`.

    `arm_router` chooses among the views of `catalog`.
    """

    def __init__(
        self,
        catalog: CatalogManager,
        sessions: SessionStore,
        profiles: ProfileTracker,
        ranker: Ranker,
        arm_router: ArmRouter,
    ) -> None:
        self.serializer = JsonSerializer()
        self.online_metrics = OnlineMetrics()
        self._catalog = catalog
        self._sessions = sessions
        self._profiles = profiles
        self._ranker = ranker
        self._arm_router = arm_router
        self._splitter = SnapshotSplitter(sessions)
        self._snapshot_times_ms = sessions.snapshots.rows["ts"]

    def apply_clicks(
        self,
        clicks: ClickBatch,
        partitions: Int64Array,
        source_positions: Int64Array,
        arrival_times_ms: Int64Array,
        emit_all: bool = True,
    ) -> Iterator[Int64Array]:
        """Apply `clicks`; after taking each batch of snapshots, yield their click indices.

        See `Engine.process_batch` for `partitions`, `source_positions`, `arrival_times_ms` and
        `emit_all`.
        """
        rows = clicks.rows
        click_count = len(rows)
        if not click_count == len(partitions) == len(source_positions) == len(arrival_times_ms):
            raise ValueError(
                "partitions, source_positions and arrival_times_ms have lengths "
                f"{len(partitions)}, {len(source_positions)} and {len(arrival_times_ms)}; "
                f"expected {click_count}"
            )
        sessions = self._sessions
        effects = sessions.click_effects
        slots = None if emit_all else np.zeros(click_count, np.int64)
        for start in range(0, click_count, MAX_BATCH_SIZE):
            list_count = sessions.apply_clicks(
                clicks, partitions, source_positions, arrival_times_ms, start, emit_all
            )
            if self._profiles.mode is not ProfileMode.OFF:
                self._profiles.track_clicks(rows, partitions, arrival_times_ms, start, list_count)
            if slots is not None:
                slots[effects.indexes[:list_count]] = effects.slots[:list_count]
            elif list_count:
                yield effects.indexes[:list_count]
        if slots is not None:
            yield from self.snapshot_last_occurrences(slots)

    def snapshot_last_occurrences(self, slots: Int64Array) -> Iterator[Int64Array]:
        """Snapshot the distinct non-zero `slots`; after each batch, yield their last indices."""
        last_indices = np.sort(len(slots) - 1 - np.unique(slots[::-1], return_index=True)[1])
        last_indices = last_indices[slots[last_indices] > 0]
        for start in range(0, len(last_indices), MAX_BATCH_SIZE):
            indices = last_indices[start : start + MAX_BATCH_SIZE]
            self._sessions.snapshot_slots(slots[indices])
            self._profiles.cells.load_snapshots(slots[indices])
            yield indices

    def serialize_snapshots(
        self,
        seqs: Int64Array,
        indices: Int64Array,
        treatment: Treatment | None = None,
        batch_indexes: Int64Array | None = None,
    ) -> Int64Array:
        """Write a message for each snapshot, with `seqs[indices]`; return the end offsets.

        By default `treatment` is that of the stream, or of each snapshot's arm. See
        `rank_snapshots` for `batch_indexes`.
        """
        route = treatment or self._arm_router.get_route(None)
        if isinstance(route, Split):
            return self._serialize_arms(seqs, indices, route)
        self.rank_snapshots(len(indices), route, batch_indexes)
        ranker = self._ranker
        return self.serializer.write_messages(
            self._sessions, route.view, ranker.candidates, ranker.lists, seqs, indices, route.label
        )

    def rank_snapshots(
        self, list_count: int, treatment: Treatment, batch_indexes: Int64Array | None = None
    ) -> None:
        """Rank `list_count` snapshots by `treatment`: a batch, or those of its `batch_indexes`."""
        view = treatment.view
        if view.pending_codes:
            view.apply_pending_changes()
        profiles = NO_PROFILES
        cells = self._profiles.cells
        if cells.run_bytes and self._profiles.mode is not ProfileMode.OFF:
            profiles = cells.build_batch(view, self._snapshot_times_ms[:list_count], batch_indexes)
        rank_treatment(self._ranker, self._sessions, list_count, treatment, None, None, profiles)
        if view is self._catalog.views[DEFAULT_VIEW_KEY] and not treatment.is_holdout:
            self.online_metrics.record_lists(self._sessions, view, self._ranker.lists, list_count)

    def _serialize_arms(self, seqs: Int64Array, indices: Int64Array, split: Split) -> Int64Array:
        groups = []
        for arm, batch_indexes in self._splitter.iterate_arms(split.assignment, len(indices)):
            treatment = self._arm_router.get_arm_treatment(None, arm)
            self._arm_router.count_lists(treatment.label, len(batch_indexes))
            if len(batch_indexes) == len(indices):
                return self.serialize_snapshots(seqs, indices, treatment)
            ends = self.serialize_snapshots(seqs, indices[batch_indexes], treatment, batch_indexes)
            groups.append(self.serializer.copy_group(batch_indexes, ends))
        return self.serializer.merge_groups(groups, len(indices))
