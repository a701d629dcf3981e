"""Soft classification of a session by truncated PPED (projected pure Euclidean distance).

PPED is the distance between a session's Feature Matrix and a cluster's, over the session's cells
only. It is truncated at the session's norm, its distance to a cluster that shares no cell with it.
So only clusters that share a cell can score, and an inverted index finds them.
"""

from typing import NamedTuple

import numpy as np

from yoda_stream.domain.feature_matrix import NO_ITEM, VIEW
from yoda_stream.kernels.array_types import Float32Array, Int32Array, Int64Array, RecordArray
from yoda_stream.kernels.binary_search import find_lower_bound
from yoda_stream.kernels.jit import inline, lean_kernel
from yoda_stream.kernels.simd import load_vector, store_vector, sum_lanes
from yoda_stream.kernels.sparse_lists import SparseAccumulator, add_weight

# The planes of a Feature Matrix.
HITS = 0
SEQUENCE = 1
VIEW_TIME = 2
PLANES = 4  # The fourth is padding, always 0.
CLUSTERS_PER_CELL = 4
MAX_CLASSIFIED_CELLS = 24
"""Only this many of a session's newest cells are compared."""
NEUTRAL_ATTENTION = 0.5

_SEQUENCE_WEIGHT = 1.5
_VIEW_TIME_WEIGHT = 0.5
_CONVERSION_WEIGHT = 2.0
_TYPICAL_VIEW_MS = 20_000
_RECENCY_SCALE = 2
_EPSILON = 1e-9


class CellIndex(NamedTuple):
    """The clusters of each cell. Rows are the order-1 cells by item, then those of `pairs`."""

    pairs: Int64Array  # the sorted keys of the order-2 cells: previous << 32 | item
    clusters: Int32Array  # [cell count, CLUSTERS_PER_CELL], padded with NO_CLUSTER
    means: Float32Array  # [cell count, CLUSTERS_PER_CELL, PLANES]: each cluster's mean values


def build_plane_weights(sequence: bool, view_time: bool) -> Float32Array:
    """Return the weights [PLANES]; those of `sequence` and `view_time` are 0 unless enabled."""
    weights = np.zeros(PLANES, np.float32)
    weights[HITS] = 1
    weights[SEQUENCE] = _SEQUENCE_WEIGHT if sequence else 0
    weights[VIEW_TIME] = _VIEW_TIME_WEIGHT if view_time else 0
    return weights


@inline
def compute_decay(distance: float, scale: int) -> float:
    """Return a hyperbolic decay: 1 at `distance` 0, and one half at `scale`."""
    return scale / (scale + distance)


@inline
def compute_attention(cells: RecordArray, index: int) -> float:
    """Map the view time of `cells[index]` to 0..1; NEUTRAL_ATTENTION if typical or unknown."""
    view_ms = cells[index].view_ms
    return view_ms / (view_ms + _TYPICAL_VIEW_MS) if view_ms else NEUTRAL_ATTENTION


@inline
def get_event_weight(kinds: int) -> float:
    """Return the weight of a cell whose bit set of event kinds is `kinds`."""
    return 1.0 if kinds == 1 << VIEW else _CONVERSION_WEIGHT


@inline
def compute_cell_values(
    cells: RecordArray,
    index: int,
    newest_position: int,
    plane_weights: Float32Array,
    values: Float32Array,
) -> None:
    """Write the planes of `cells[index]`, times `plane_weights`, to `values` [PLANES].

    The SEQUENCE plane holds the cell's recency relative to `newest_position`.
    """
    cell = cells[index]
    values[HITS] = get_event_weight(cell.kinds) * cell.hits / (cell.hits + 1)
    values[SEQUENCE] = compute_decay(newest_position - cell.last, _RECENCY_SCALE)
    values[VIEW_TIME] = compute_attention(cells, index)
    store_vector(values, 0, load_vector(values, 0, PLANES) * load_vector(plane_weights, 0, PLANES))


@inline
def find_cell_row(cells: RecordArray, index: int, pairs: Int64Array, item_count: int) -> int:
    """Return the row of `cells[index]` in an index of `item_count` items and `pairs`, or -1."""
    cell = cells[index]
    if cell.previous == NO_ITEM:
        return int(cell.item) if cell.item < item_count else -1
    key = np.int64(cell.previous) << 32 | np.int64(cell.item)
    pair = find_lower_bound(pairs, int(key))
    return item_count + pair if pair < len(pairs) and pairs[pair] == key else -1


@lean_kernel
def classify_session(
    cells: RecordArray,
    cell_index: CellIndex,
    plane_weights: Float32Array,
    values: Float32Array,
    accumulator: SparseAccumulator,
) -> int:
    """Write each cluster's similarity to `cells` to `accumulator`; return the slot count.

    The similarity is (norm - truncated PPED) / norm, under `plane_weights`, for the clusters in
    `cell_index` that share a cell. `values` [PLANES] is scratch.
    """
    item_count = len(cell_index.clusters) - len(cell_index.pairs)
    slot_count = 1
    squared_norm = _EPSILON
    for index in range(max(len(cells) - MAX_CLASSIFIED_CELLS, 0), len(cells)):
        compute_cell_values(cells, index, cells[-1].last, plane_weights, values)
        planes = load_vector(values, 0, PLANES)
        squared_norm += sum_lanes(planes * planes)
        row = find_cell_row(cells, index, cell_index.pairs, item_count)
        if row < 0:
            continue
        for entry in range(CLUSTERS_PER_CELL):
            cluster = cell_index.clusters[row, entry]
            if cluster < 0:
                break
            mean = load_vector(cell_index.means, (row * CLUSTERS_PER_CELL + entry) * PLANES, PLANES)
            # |planes|^2 - |planes - mean|^2: the gain over a cluster without this cell.
            gain = sum_lanes((planes * 2 - mean) * mean)
            slot_count = add_weight(accumulator, slot_count, cluster, gain)
    for slot in range(1, slot_count):
        relative_gain = min(max(accumulator.sums[slot] / squared_norm, 0), 1)
        accumulator.sums[slot] = 1 - np.sqrt(1 - relative_gain)
    return slot_count
