"""An inverted index of one attribute, from numeric keys to item codes.

Entries are sorted by key, so a value or a range is one span of them. A *checkpoint* is the XOR of
the bits of all codes before one entry. The XOR of two checkpoints is therefore the bitmap of the
span between them, at a cost that does not depend on the span's length. Changes go to a log, which
a query replays until it is merged.
"""

import math
from array import array
from collections.abc import Sequence

import numpy as np

from yoda_stream.kernels.array_types import Array, BoolArray, Float64Array, Int32Array, Int64Array
from yoda_stream.kernels.binary_search import find_lower_bound
from yoda_stream.kernels.bitmaps import WORD_BITS, clear_bit, count_words, set_bit, toggle_bit
from yoda_stream.kernels.jit import inline, lean_kernel

NUMBER_LIMIT = 2.0**53
"""A key of smaller magnitude is a number, and a greater key is the hash of a text."""
_REMOVAL = math.nan
"""The key of a log entry that removes all earlier entries of its code."""
_MAX_REPLAYED_ENTRIES = 4096
_MAX_LOG_FRACTION = 0.25
_CHECKPOINTS_PER_CATALOG = 32
_MIN_CHECKPOINT_INTERVAL = 512


class AttributeColumn:
    """The keys of one attribute for all items."""

    def __init__(self) -> None:
        self.item_count = 0
        """The number of items that have the attribute."""
        self.has_number_lists = False
        """Whether an item has had several numbers, whose bits would cancel in a range's XOR."""
        self._keys = np.zeros(0, np.float64)
        self._codes = np.zeros(0, np.int32)
        self._checkpoint_offsets = np.zeros(1, np.int64)
        self._checkpoints = np.zeros((1, 0), np.int64)
        self._log_keys = array("d")
        self._log_codes = array("i")

    @property
    def is_merge_due(self) -> bool:
        """Whether the log is long enough for `merge_log` to take amortized constant time."""
        return len(self._log_keys) > _MAX_REPLAYED_ENTRIES + _MAX_LOG_FRACTION * len(self._keys)

    def get_log_fraction(self) -> float:
        """Return the length of the log, relative to that of the sorted entries."""
        return len(self._log_keys) / (1 + len(self._keys))

    def add_entries(self, keys: Array, codes: Array) -> None:
        """Add each of `keys` for its element of `codes`. The pairs must be new and distinct."""
        self._log_keys.frombytes(keys.astype(np.float64).tobytes())
        self._log_codes.frombytes(codes.astype(np.int32).tobytes())

    def remove_codes(self, codes: Sequence[int]) -> None:
        """Remove all entries of `codes`."""
        self.add_entries(np.full(len(codes), _REMOVAL), np.array(codes))

    def write_matches(
        self, starts: Float64Array, stops: Float64Array, out: Int64Array, scratch: Int64Array
    ) -> None:
        """Set `out` to the bitmap of the codes that have a key in any interval.

        Args:
            starts: The inclusive start of each interval, ascending. Intervals are disjoint.
            stops: The exclusive end of each interval.
            out: A bitmap that covers every code.
            scratch: A bitmap of the same size.
        """
        if len(self._log_keys) > _MAX_REPLAYED_ENTRIES:
            self.merge_log()
        _write_matches(
            self._keys,
            self._codes,
            self._checkpoint_offsets,
            self._checkpoints,
            self.has_number_lists,
            starts,
            stops,
            out,
            scratch,
        )
        if self._log_keys:
            log_keys = np.frombuffer(self._log_keys, np.float64)
            _replay_log(log_keys, np.frombuffer(self._log_codes, np.int32), starts, stops, out)

    def merge_log(self) -> None:
        """Apply the log to the sorted entries, and rebuild the checkpoints."""
        log_keys = np.array(self._log_keys, np.float64)
        log_codes = np.array(self._log_codes, np.int32)
        self._log_keys = array("d")
        self._log_codes = array("i")
        code_count = 1 + int(max(self._codes.max(initial=0), log_codes.max(initial=0)))
        last_removals = np.zeros(code_count, np.int32)
        removal_indices = np.flatnonzero(np.isnan(log_keys))
        np.maximum.at(last_removals, log_codes[removal_indices], removal_indices + 1)
        additions = np.flatnonzero(last_removals[log_codes] <= np.arange(len(log_codes)))
        additions = additions[np.argsort(log_keys[additions])]
        keys = np.empty(len(self._keys) + len(additions), np.float64)
        codes = np.empty(len(keys), np.int32)
        entry_count = _merge_entries(
            self._keys,
            self._codes,
            last_removals > 0,
            log_keys[additions],
            log_codes[additions],
            keys,
            codes,
        )
        self._keys = keys[:entry_count]
        self._codes = codes[:entry_count]
        self._checkpoint_offsets = _choose_checkpoint_offsets(self._keys, code_count)
        shape = (len(self._checkpoint_offsets), count_words(code_count))
        self._checkpoints = np.zeros(shape, np.int64)
        _fill_checkpoints(self._codes, self._checkpoint_offsets, self._checkpoints)


def _choose_checkpoint_offsets(keys: Float64Array, code_count: int) -> Int64Array:
    """Return 0, the ends of each long run of equal `keys`, and regular offsets among numbers."""
    interval = max(code_count // _CHECKPOINTS_PER_CATALOG, _MIN_CHECKPOINT_INTERVAL)
    samples = keys[:: interval // 4]
    frequent_keys = samples[1:][samples[1:] == samples[:-1]]
    return np.unique(
        np.concatenate(
            [
                np.arange(0, keys.searchsorted(NUMBER_LIMIT) + 1, interval),
                keys.searchsorted(frequent_keys),
                keys.searchsorted(frequent_keys, "right"),
            ]
        )
    )


@lean_kernel
def _merge_entries(
    old_keys: Float64Array,
    old_codes: Int32Array,
    is_removed: BoolArray,
    new_keys: Float64Array,
    new_codes: Int32Array,
    keys: Float64Array,
    codes: Int32Array,
) -> int:
    """Merge sorted old and new entries into `keys` and `codes`; return their count.

    An old entry is dropped if `is_removed` (bool[code]) is set for its code.
    """
    count = 0
    new_index = 0
    for old_index in range(len(old_keys) + 1):
        next_key = old_keys[old_index] if old_index < len(old_keys) else np.inf
        while new_index < len(new_keys) and new_keys[new_index] <= next_key:
            keys[count] = new_keys[new_index]
            codes[count] = new_codes[new_index]
            new_index += 1
            count += 1
        if old_index < len(old_keys) and not is_removed[old_codes[old_index]]:
            keys[count] = next_key
            codes[count] = old_codes[old_index]
            count += 1
    return count


@inline
def _toggle_between(codes: Int32Array, offset: int, other_offset: int, bitmap: Int64Array) -> None:
    for code in codes[min(offset, other_offset) : max(offset, other_offset)]:
        toggle_bit(bitmap, code)


@lean_kernel
def _fill_checkpoints(codes: Int32Array, offsets: Int64Array, checkpoints: Int64Array) -> None:
    for index in range(1, len(offsets)):
        for word in range(checkpoints.shape[1]):
            checkpoints[index, word] = checkpoints[index - 1, word]
        _toggle_between(codes, offsets[index - 1], offsets[index], checkpoints[index])


@inline
def _find_nearest(offsets: Int64Array, offset: int) -> int:
    index = min(find_lower_bound(offsets, offset), len(offsets) - 1)
    if index and offset - offsets[index - 1] < offsets[index] - offset:
        return index - 1
    return index


@lean_kernel
def _write_matches(
    keys: Float64Array,
    codes: Int32Array,
    offsets: Int64Array,
    checkpoints: Int64Array,
    has_number_lists: bool,
    starts: Float64Array,
    stops: Float64Array,
    out: Int64Array,
    scratch: Int64Array,
) -> None:
    for word in range(len(out)):  # Unlike a slice assignment, this compiles to memset.
        out[word] = 0
    word_count = checkpoints.shape[1]
    for interval in range(len(starts)):
        start = find_lower_bound(keys, starts[interval])
        stop = find_lower_bound(keys, stops[interval])
        first = _find_nearest(offsets, start)
        last = _find_nearest(offsets, stop)
        toggle_count = abs(start - offsets[first]) + abs(stop - offsets[last])
        is_short = stop - start <= toggle_count + word_count // WORD_BITS
        if is_short or (has_number_lists and keys[start] != keys[stop - 1]):
            for code in codes[start:stop]:
                set_bit(out, code)
            continue
        span_bits = scratch if interval else out
        first_bits = checkpoints[first]
        last_bits = checkpoints[last]
        for word in range(word_count):
            span_bits[word] = first_bits[word] ^ last_bits[word]
        _toggle_between(codes, offsets[first], start, span_bits)
        _toggle_between(codes, offsets[last], stop, span_bits)
        if interval:
            for word in range(word_count):
                out[word] |= scratch[word]


@lean_kernel
def _replay_log(
    keys: Float64Array,
    codes: Int32Array,
    starts: Float64Array,
    stops: Float64Array,
    out: Int64Array,
) -> None:
    for index in range(len(keys)):
        key = keys[index]
        if np.isnan(key):
            clear_bit(out, codes[index])
            continue
        interval = find_lower_bound(stops, key)
        if interval < len(stops) and stops[interval] == key:
            interval += 1
        if interval < len(stops) and starts[interval] <= key:
            set_bit(out, codes[index])
