"""From session snapshots, which hold item codes, to scorer queries, which hold product ids."""

import numpy as np

from yoda_stream.domain.feature_matrix import CELL, NO_ITEM, VIEW
from yoda_stream.engine.catalog.view import ON_SCREEN
from yoda_stream.engine.sessions.updates import SNAPSHOT, Snapshots
from yoda_stream.kernels.array_types import Int32Array, Int64Array, RecordArray
from yoda_stream.kernels.jit import inline, lean_kernel


@lean_kernel
def write_queries(
    snapshots: Snapshots,
    is_marked: bool,
    links: RecordArray,
    marks: Int32Array,
    offsets: Int64Array,
    cells: RecordArray,
) -> int:
    """Translate snapshot cells to product ids, merging those of variants; return the cell count.

    Args:
        snapshots: The input.
        is_marked: Whether its cells on screen are marked `ON_SCREEN`. If not, each trigger's is.
        links: LINK[code].
        marks: int32[product], scratch that is zero before and after the call.
        offsets: int64[query_count + 1], receives the boundaries of the queries in `cells`.
        cells: CELL[capacity], the output.
    """
    start = 0
    cell_count = 0
    for query in range(len(offsets) - 1):
        stop = snapshots.rows[query].cells_end
        for index in range(start, stop):
            cells[cell_count] = snapshots.cells[index]
            cell = cells[cell_count]
            cell.kinds &= ~ON_SCREEN
            cell.item = links[cell.item].product
            if cell.previous != NO_ITEM:
                cell.previous = links[cell.previous].product
            cell_count += 1
            if marks[cell.item]:
                cell_count -= _merge_last_cell(cells, offsets[query], cell_count - 1)
            marks[cells[cell_count - 1].item] = 1
        for index in range(offsets[query], cell_count):
            marks[cells[index].item] = 0
        if stop > start and not is_marked:
            snapshots.cells[stop - 1].kinds |= ON_SCREEN
        offsets[query + 1] = cell_count
        start = stop
    return cell_count


def build_item_snapshots(codes: Int64Array) -> Snapshots:
    """Return for each of the item `codes` the snapshot of a session with one view of it."""
    snapshots = Snapshots(np.zeros(len(codes), SNAPSHOT), np.zeros(len(codes), CELL))
    snapshots.rows["trigger"] = codes
    snapshots.rows["cells_end"] = np.arange(1, len(codes) + 1)
    snapshots.cells["item"] = codes
    snapshots.cells["previous"] = NO_ITEM
    snapshots.cells["hits"] = 1
    snapshots.cells["kinds"] = 1 << VIEW
    return snapshots


@inline
def _merge_last_cell(cells: RecordArray, first: int, last: int) -> int:
    """Merge an earlier cell of the same segment into `cells[last]`; return the cells removed."""
    cell = cells[last]
    for index in range(first, last):
        earlier = cells[index]
        if earlier.item == cell.item and earlier.previous == cell.previous:
            cell.hits += earlier.hits
            cell.view_ms += earlier.view_ms
            cell.position_sum += earlier.position_sum
            cell.kinds |= earlier.kinds
            cell.first = min(cell.first, earlier.first)
            for later in range(index, last):
                cells[later] = cells[later + 1]
            return 1
    return 0
