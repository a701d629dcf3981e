"""Reduces a query to the items that `similar` and `bought_together` are about."""

from yoda_stream.domain.feature_matrix import CART, NO_ITEM, PURCHASE, VIEW
from yoda_stream.kernels.array_types import Int64Array, RecordArray
from yoda_stream.kernels.jit import inline, lean_kernel

IN_REQUEST = 1 << 7
"""A bit of a cell's `kinds`: the request lists its item in `basket` or `on_screen`."""
_BASKET_MASKS = (IN_REQUEST, 1 << CART, 1 << PURCHASE)  # In order of precedence.


@lean_kernel
def keep_context_cells(offsets: Int64Array, cells: RecordArray, uses_basket: bool) -> int:
    """Reduce each query to its context items, in place; return the new cell count.

    The remaining cells of a query are sorted by id and otherwise equal, so they hold no order.

    Args:
        offsets: int64[query_count + 1], the boundaries of the queries in `cells`.
        cells: CELL[cell_count].
        uses_basket: Whether to keep the items of the request, or else those in the cart, or else
            those purchased. If there are none, or if this is false, the trigger is kept.
    """
    start = 0
    cell_count = 0
    for query in range(len(offsets) - 1):
        stop = offsets[query + 1]
        mask = _choose_basket_mask(cells[start:stop]) if uses_basket else 0
        for index in range(start, stop):
            is_context = cells[index].kinds & mask != 0 if mask else index == stop - 1
            if is_context and cells[index].previous == NO_ITEM:
                _insert_item(cells[offsets[query] : cell_count + 1], cells[index].item)
                cell_count += 1
        offsets[query + 1] = cell_count
        start = stop
    return cell_count


@inline
def _choose_basket_mask(cells: RecordArray) -> int:
    kinds = 0
    for index in range(len(cells)):
        kinds |= cells[index].kinds
    for mask in _BASKET_MASKS:
        if kinds & mask:
            return mask
    return 0


@inline
def _insert_item(cells: RecordArray, item: int) -> None:
    """Insert a single view of `item` into the sorted `cells`, whose last element is unused."""
    cell = cells[len(cells) - 1]
    cell.previous = NO_ITEM
    cell.view_ms = 0
    cell.position_sum = 0
    cell.hits = 1
    cell.first = 0
    cell.last = 0
    cell.kinds = 1 << VIEW
    index = len(cells) - 1
    while index and cells[index - 1].item > item:
        cells[index].item = cells[index - 1].item
        index -= 1
    cells[index].item = item
