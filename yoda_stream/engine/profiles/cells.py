"""`ProfileCells`: the profiles of a batch of queries, from snapshots to what a scorer reads."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from yoda_stream.domain.profile import MAX_PROFILE_CELLS, PROFILE_CELL
from yoda_stream.engine.catalog.view import CatalogView
from yoda_stream.engine.profiles import snapshots
from yoda_stream.engine.profiles.entries import ITEM_PREFIX_BYTES, MAX_RUN_BYTES, decode_run
from yoda_stream.engine.sessions.store import MAX_BATCH_SIZE, SessionStore
from yoda_stream.kernels.array_types import BoolArray, Int64Array, RecordArray
from yoda_stream.kernels.direct_call import create_direct_call
from yoda_stream.kernels.packed import PackedBytes

_NO_RESETS = np.zeros(MAX_BATCH_SIZE, bool)
_ALL_INDEXES = np.arange(MAX_BATCH_SIZE)


class ProfileBatch(NamedTuple):
    """The values of `QueryBatch.profile_ptr` and `QueryBatch.profile_cells`."""

    ptr: Int64Array
    cells: RecordArray


NO_PROFILES = ProfileBatch(np.empty(0, np.int64), np.empty(0, PROFILE_CELL))


class Replies(NamedTuple):
    """Valid or empty replies, and the index of the query that each is for, in ascending order."""

    packed: PackedBytes
    queries: Int64Array

    @classmethod
    def from_values(cls, replies: Sequence[bytes], queries: Sequence[int] | Int64Array) -> Replies:
        """Return `replies`, which are for `queries`."""
        return cls(PackedBytes.from_values(replies), np.asarray(queries, np.int64))


NO_REPLIES = Replies.from_values([], [])


class ProfileCells:
    """Reads and updates the snapshots of `sessions`, up to `MAX_BATCH_SIZE` at a time."""

    def __init__(self, sessions: SessionStore) -> None:
        self._sessions = sessions
        self._runs = PackedBytes.allocate(MAX_BATCH_SIZE + 1, MAX_RUN_BYTES)
        self.run_bytes = 0
        """The size of the loaded profiles; 0 if all are empty."""
        self._offsets = np.zeros(MAX_BATCH_SIZE + 1, np.int64)
        self._cells = np.empty(MAX_BATCH_SIZE * MAX_PROFILE_CELLS, PROFILE_CELL)
        self._id_offsets = np.empty(MAX_RUN_BYTES // ITEM_PREFIX_BYTES, np.int64)
        self._codes = np.empty_like(self._id_offsets)
        self._update_snapshots = create_direct_call(snapshots.update_snapshots)
        self._write_cells = create_direct_call(snapshots.write_cells)

    def load_snapshots(
        self, slots: Int64Array, replies: Replies = NO_REPLIES, resets: BoolArray = _NO_RESETS
    ) -> None:
        """Load a query's profile from each of `slots`, after applying `resets` and `replies`.

        See `snapshots.update_snapshots`.
        """
        if reply_count := len(replies.queries):
            self._sessions.reserve_capacity(reply_count, reply_count * MAX_RUN_BYTES)
        self.run_bytes = self._update_snapshots(
            self._sessions.store, slots, resets, *replies, self._runs
        )

    def build_batch(
        self, view: CatalogView, times_ms: Int64Array, indexes: Int64Array | None = None
    ) -> ProfileBatch:
        """Return the loaded profiles as products of `view`, aged to each query's `times_ms`.

        `indexes` selects some of the profiles. The result is valid until the next call.
        """
        if not self.run_bytes:
            return NO_PROFILES
        offsets = self._offsets[: len(times_ms) + 1]
        cell_count = self._write_cells(
            self._runs,
            _ALL_INDEXES if indexes is None else indexes,
            times_ms.copy(),
            view.items.index,
            view.products.links,
            offsets,
            self._cells,
            self._id_offsets,
            self._codes,
        )
        return ProfileBatch(offsets, self._cells[:cell_count]) if cell_count else NO_PROFILES

    def list_item_ids(self) -> list[str]:
        """Return the item ids of the loaded profiles, latest first."""
        run = self._runs.data[: self.run_bytes].tobytes()
        return [item.item_id for entry in decode_run(run) for item in entry.decode_items()]
