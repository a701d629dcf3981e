"""Splits a batch of session snapshots by experiment arm, and ranks one arm's."""

from collections.abc import Iterator

import numpy as np

from yoda_stream.domain.assignment import Assignment, hash_visitor, select_arm
from yoda_stream.domain.feature_matrix import NO_ITEM
from yoda_stream.engine.arm_router import Treatment
from yoda_stream.engine.profiles.cells import NO_PROFILES, ProfileBatch
from yoda_stream.engine.ranking import PageContext, Ranker
from yoda_stream.engine.sessions.slot_table import SCRATCH_PARTITION, UNIT_BYTES
from yoda_stream.engine.sessions.store import MAX_BATCH_SIZE, SessionStore
from yoda_stream.engine.sessions.updates import Snapshots
from yoda_stream.kernels.array_types import Int64Array, RecordArray, UInt8Array
from yoda_stream.kernels.direct_call import create_direct_call
from yoda_stream.kernels.jit import lean_kernel

_NO_ARM = -1
_SEVERAL_ARMS = -2
_ALL_INDEXES = np.arange(MAX_BATCH_SIZE)


class SnapshotSplitter:
    """Rewrites the snapshots of `sessions` to hold one arm's at a time."""

    def __init__(self, sessions: SessionStore) -> None:
        self._sessions = sessions
        self._batch = Snapshots.allocate(MAX_BATCH_SIZE)
        self._assign_snapshots = create_direct_call(_assign_snapshots)
        self._gather_snapshots = create_direct_call(_gather_snapshots)

    def iterate_arms(
        self, assignment: Assignment, snapshot_count: int
    ) -> Iterator[tuple[int | None, Int64Array]]:
        """Yield each arm of `assignment` among the first `snapshot_count`, and its row indexes.

        The arm is `None` for clicks without consent. Before each is yielded, its rows become the
        first snapshots.
        """
        snapshots = self._sessions.snapshots
        store = self._sessions.store
        arms = np.empty(snapshot_count, np.int64)
        arm = self._assign_snapshots(snapshots.rows, store.headers, store.data, assignment, arms)
        if arm != _SEVERAL_ARMS:
            yield None if arm == _NO_ARM else arm, _ALL_INDEXES[:snapshot_count]
            return
        self._gather_snapshots(snapshots, _ALL_INDEXES[:snapshot_count], True, self._batch)
        for arm in set(arms.tolist()):
            indexes = (arms == arm).nonzero()[0]
            self._gather_snapshots(self._batch, indexes, True, snapshots)
            yield None if arm == _NO_ARM else arm, indexes


def rank_treatment(
    ranker: Ranker,
    sessions: SessionStore,
    list_count: int,
    treatment: Treatment,
    top: int | None = None,
    page: PageContext | None = None,
    profiles: ProfileBatch = NO_PROFILES,
) -> None:
    """Fill the lists of `ranker` for the first `list_count` snapshots of `sessions`.

    `top` overrides the placement of `treatment`; see `Ranker` for `page` and `profiles`.
    """
    view, placement, _, is_holdout = treatment
    if is_holdout:
        ranker.clear_lists(list_count)
        return
    snapshots = sessions.snapshots
    if view.scorer.order < sessions.order:  # Another arm's model reads pairs of items.
        _gather_snapshots(snapshots, _ALL_INDEXES[:list_count], False, snapshots)
    ranker.rank_snapshots(
        snapshots, list_count, view, placement, top or placement.top, page, profiles
    )


@lean_kernel
def _assign_snapshots(
    rows: RecordArray,
    headers: RecordArray,
    data: UInt8Array,
    assignment: Assignment,
    arms: Int64Array,
) -> int:
    """Fill `arms` with the arm of the visitor of each of `rows` (SNAPSHOT), or `_NO_ARM`.

    Return the value that all have, or `_SEVERAL_ARMS`.
    """
    is_mixed = False
    for index in range(len(arms)):
        header = headers[rows[index].slot]
        id_block = header.visitor_block if rows[index].has_visitor_id else header.names_block
        if header.partition == SCRATCH_PARTITION:
            arms[index] = _NO_ARM
        else:
            arms[index] = select_arm(assignment, hash_visitor(data, id_block * UNIT_BYTES))
        is_mixed |= arms[index] != arms[0]
    return _SEVERAL_ARMS if is_mixed else int(arms[0])


@lean_kernel
def _gather_snapshots(
    source: Snapshots, indexes: Int64Array, keeps_pairs: bool, target: Snapshots
) -> None:
    """Copy the rows `indexes` of `source`, ascending, to the start of `target`.

    Cells of two items are copied only if `keeps_pairs`. If `indexes` has no gaps, `target` may be
    `source`.
    """
    cell_count = 0
    stop = 0
    previous_index = -1
    for target_index in range(len(indexes)):
        index = indexes[target_index]
        start = stop if index == previous_index + 1 else source.rows[index - 1].cells_end
        stop = source.rows[index].cells_end
        for cell_index in range(start, stop):
            if keeps_pairs or source.cells[cell_index].previous == NO_ITEM:
                target.cells[cell_count] = source.cells[cell_index]
                cell_count += 1
        target.rows[target_index] = source.rows[index]
        target.rows[target_index].cells_end = cell_count
        previous_index = index
