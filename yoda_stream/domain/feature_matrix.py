"""A session's sparse Feature Matrix (FM): hits, sequence and view time for each segment.

An FM is a run of cells, the most recently visited last. Cells hold forward positions, so a new
click touches only its own cells; readers turn positions into recency.
"""

import numpy as np

from yoda_stream.kernels.array_types import Int64Array, RecordArray
from yoda_stream.kernels.jit import inline, kernel, lean_kernel

VIEW, CART, PURCHASE = range(3)
NO_ITEM = -1
UNKNOWN_VIEW_MS = -1
VIEW_TIME_CAP_MS = 300_000  # Beyond this the visitor has left the screen.

# Kernels accept any record type that has these fields.
EVENT = np.dtype([("ts", "<i8"), ("item", "<i4"), ("view_ms", "<i4"), ("kind", "u1")])

CELL = np.dtype(
    [
        ("item", "<i4"),
        ("previous", "<i4"),  # NO_ITEM in an order-1 cell, else the item visited just before
        ("view_ms", "<i4"),  # summed over hits
        ("position_sum", "<i4"),
        ("hits", "<i2"),
        ("first", "<i2"),  # positions count from 0; the lines of one basket share one
        ("last", "<i2"),
        ("kinds", "<i2"),  # bit k is set once an event of kind k has hit the cell
    ]
)


@inline
def is_same_basket(events: RecordArray, index: int) -> bool:
    """Return whether `events[index]` and its predecessor are lines of one order, so unordered."""
    event = events[index]
    previous = events[index - 1]
    return bool(event.ts == previous.ts and event.kind == previous.kind == PURCHASE)


@inline
def _add_hit(
    cells: RecordArray,
    cell_count: int,
    item: int,
    previous: int,
    position: int,
    kind: int,
    view_ms: int,
) -> int:
    """Count a hit on the segment (`previous`, `item`), move its cell last, and return the count."""
    index = cell_count - 1
    while index >= 0 and (cells[index].item != item or cells[index].previous != previous):
        index -= 1
    hits = 1
    first_position = position
    position_sum = position
    kinds = 1 << kind
    if index < 0:
        cell_count += 1
    else:
        old_cell = cells[index]
        hits = old_cell.hits + 1
        first_position = old_cell.first
        kinds = old_cell.kinds | kinds
        position_sum += old_cell.position_sum
        view_ms += old_cell.view_ms
        for later_index in range(index + 1, cell_count):
            cells[later_index - 1] = cells[later_index]
    cell = cells[cell_count - 1]
    cell.item = item
    cell.previous = previous
    cell.view_ms = view_ms
    cell.position_sum = position_sum
    cell.hits = hits
    cell.first = first_position
    cell.last = position
    cell.kinds = kinds
    return cell_count


@lean_kernel
def add_event(
    cells: RecordArray, cell_count: int, events: RecordArray, index: int, order: int
) -> int:
    """Update the FM of `events[:index]` in place with `events[index]`; return its new cell count.

    `cells` (CELL) holds `cell_count` cells and needs room for `order` more. `events` has the fields
    of EVENT. The newest event's order-1 cell comes last.
    """
    event = events[index]
    view_ms = min(max(event.view_ms, 0), VIEW_TIME_CAP_MS)
    position = 0
    if index > 0:
        previous = events[index - 1]
        position = cells[cell_count - 1].last
        if previous.view_ms == UNKNOWN_VIEW_MS:
            gap_ms = min(event.ts - previous.ts, VIEW_TIME_CAP_MS)
            cells[cell_count - 1].view_ms += gap_ms
            if cell_count >= 2 and cells[cell_count - 2].previous != NO_ITEM:
                pair_cell = cells[cell_count - 2]
                if pair_cell.item == previous.item and pair_cell.last == position:
                    pair_cell.view_ms += gap_ms
        if not is_same_basket(events, index):
            position += 1
            if order == 2:
                cell_count = _add_hit(
                    cells, cell_count, event.item, previous.item, position, event.kind, view_ms
                )
    return _add_hit(cells, cell_count, event.item, NO_ITEM, position, event.kind, view_ms)


@lean_kernel
def build_matrix(cells: RecordArray, events: RecordArray, order: int) -> int:
    """Fill `cells` (CELL[order * len(events)]) with the FM of `events`; return its cell count.

    `order` is the longest segment, 1 or 2 items.
    """
    cell_count = 0
    for index in range(len(events)):
        cell_count = add_event(cells, cell_count, events, index, order)
    return cell_count


@kernel
def build_matrices(
    event_ptr: Int64Array, events: RecordArray, order: int
) -> tuple[Int64Array, RecordArray]:
    """Return `(cell_ptr, cells)`: the FM of `order` of each session in `events` (EVENT).

    Session s is `events[event_ptr[s]:event_ptr[s + 1]]`, by the offsets in `event_ptr`.
    """
    cell_ptr = np.zeros(len(event_ptr), np.int64)
    cells = np.empty(order * len(events), CELL)
    for session in range(len(event_ptr) - 1):
        session_events = events[event_ptr[session] : event_ptr[session + 1]]
        start = cell_ptr[session]
        cell_ptr[session + 1] = start + build_matrix(cells[start:], session_events, order)
    return cell_ptr, cells[: cell_ptr[-1]]
