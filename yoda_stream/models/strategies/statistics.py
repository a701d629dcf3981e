"""Steps that the training of several strategies shares."""

import numpy as np

from yoda_stream.kernels.accumulators import pack_key, sort_top_keys, unpack_id, unpack_score
from yoda_stream.kernels.array_types import Array, Float32Array, Int32Array, Int64Array
from yoda_stream.kernels.jit import lean_kernel
from yoda_stream.kernels.sparse_lists import SparseLists, encode_weight, trim_lists
from yoda_stream.models.history import History
from yoda_stream.models.session_blocks import iterate_blocks

_NOW_QUANTILE = 0.999  # A few client clocks run fast, and must not age all other sessions.


def compute_session_ages_ms(history: History) -> Int64Array:
    """Return the time from the end of each session to the end of `history`, which has one."""
    blocks = iterate_blocks(history.event_ptr, history.events)
    end_times = np.concatenate([block.events["ts"][block.event_ptr[1:] - 1] for block in blocks])
    now_ms = int(np.quantile(end_times, _NOW_QUANTILE, method="higher"))
    ages_ms: Int64Array = np.maximum(now_ms - end_times, 0)
    return ages_ms


def select_row_tops(ptr: Array, items: Array, weights: Array, limit: int) -> SparseLists:
    """Return the `limit` largest entries of each row of a CSR matrix, omitting zeros.

    Row r has `items[ptr[r]:ptr[r + 1]]`, with `weights` from 0 to 1. Ties go to the lower item.
    """
    lengths = np.diff(ptr)
    capacity = int(np.minimum(lengths, limit).sum())
    lists = SparseLists(
        np.zeros(len(ptr), np.int64), np.empty(capacity, np.int32), np.empty(capacity, np.uint8)
    )
    keys = np.empty(lengths.max(initial=0), np.int64)
    _write_row_tops(
        ptr.astype(np.int64), items.astype(np.int32), weights.astype(np.float32), limit, keys, lists
    )
    return trim_lists(lists)


@lean_kernel
def _write_row_tops(
    ptr: Int64Array,
    items: Int32Array,
    weights: Float32Array,
    limit: int,
    keys: Int64Array,
    lists: SparseLists,
) -> None:
    for row in range(len(ptr) - 1):
        key_count = 0
        for entry in range(ptr[row], ptr[row + 1]):
            if weights[entry] > 0:
                keys[key_count] = pack_key(weights[entry], items[entry])
                key_count += 1
        start = lists.ptr[row]
        count = sort_top_keys(keys, key_count, limit)
        for rank in range(count):
            lists.items[start + rank] = unpack_id(keys[rank])
            lists.weights[start + rank] = encode_weight(unpack_score(keys[rank])) or 1
        lists.ptr[row + 1] = start + count
