"""Evaluating filters on all items at once, through an inverted index of every attribute."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from yoda_stream.domain.attributes import normalize_texts, normalize_value, parse_numeric_text
from yoda_stream.domain.types import Item
from yoda_stream.engine.catalog.attribute_column import NUMBER_LIMIT, AttributeColumn
from yoda_stream.kernels.array_types import Array, Float64Array, Int64Array
from yoda_stream.kernels.bitmaps import WORD_BITS, clear_bit, count_bits
from yoda_stream.kernels.jit import lean_kernel
from yoda_stream.kernels.sparse_lists import group_by
from yoda_stream.limits import MAX_FILTER_VALUE_LENGTH
from yoda_stream.models.item_batch import NUMBER, AttributeTable, ItemBatch, decode_row, encode_row
from yoda_stream.settings.filters import Clause

_HASH_OFFSET = 2.0**64
"""Moves a signed 64-bit hash above `NUMBER_LIMIT`. A key keeps about 52 bits of the hash."""
_EMPTY_COLUMN = AttributeColumn()
_NUMBER_STARTS = frozenset("-0123456789")


class AttributeIndex:
    """Maps attribute values to item codes, in about 12 bytes for each value of each item."""

    def __init__(self) -> None:
        self.columns: dict[str, AttributeColumn] = {}
        """By name, the attributes that at least one item has."""
        self._clause_bits = np.zeros(0, np.int64)
        self._scratch_bits = np.zeros(0, np.int64)

    def update_items(self, codes: Int64Array, old_rows: Array, new_rows: Array) -> None:
        """Replace `old_rows` with `new_rows` for the distinct `codes`.

        Both are object arrays of the results of `encode_row`, or of a false value for no row.
        """
        removed = defaultdict[str, list[int]](list)
        added_rows = new_rows.copy()
        had_row = old_rows.astype(bool)
        is_changed = old_rows != new_rows
        for index in np.flatnonzero(had_row & is_changed).tolist():
            added_rows[index], names = _subtract_row(new_rows[index], old_rows[index])
            for name in names:
                removed[name].append(codes[index])
        is_added = added_rows.astype(bool) & is_changed
        added = ItemBatch(added_rows[is_added].tolist()).attributes
        for name, removed_codes in removed.items():
            column = self.columns[name]
            column.remove_codes(removed_codes)
            column.item_count -= len(removed_codes)
            if not column.item_count:
                del self.columns[name]
        self._add_values(codes[is_added], added)
        changed_columns = filter(None, map(self.columns.get, [*added.fields, *removed]))
        # Merging one column a call bounds the pause. Columns grow together during a load.
        if due_columns := [column for column in changed_columns if column.is_merge_due]:
            max(due_columns, key=AttributeColumn.get_log_fraction).merge_log()

    def narrow_matches(
        self, clauses: Sequence[Clause], code_count: int, matches: Int64Array
    ) -> int:
        """Clear the codes that fail any of `clauses` in `matches`; return how many remain.

        `matches` is a bitmap of `count_words(code_count)` words. `clauses` is not empty.
        """
        if len(self._clause_bits) != len(matches):
            self._clause_bits = np.empty_like(matches)
            self._scratch_bits = np.empty_like(matches)
        bits = self._clause_bits
        match_count = 0
        for clause in clauses:
            starts, stops = _get_key_intervals(clause)
            column = self.columns.get(clause.name, _EMPTY_COLUMN)
            column.write_matches(np.array(starts), np.array(stops), bits, self._scratch_bits)
            match_count = _intersect_bitmaps(matches, bits, clause.is_negated, code_count)
            if not match_count:
                break
        return match_count

    def _add_values(self, codes: Int64Array, table: AttributeTable) -> None:
        """Add the values in `table`, whose items have `codes`."""
        value_keys = _compute_keys(table)
        ptr, members = group_by(table.value_fields[table.entry_values], len(table.fields))
        for name, (start, stop) in zip(table.fields, itertools.pairwise(ptr), strict=True):
            if name not in self.columns:
                self.columns[name] = AttributeColumn()
            column = self.columns[name]
            entries = members[start:stop]
            item_count = np.count_nonzero(table.tag_indexes[entries] == 0)
            column.item_count += int(item_count)
            all_keys = value_keys.take(table.entry_values[entries], axis=1)
            has_key = ~np.isnan(all_keys)
            keys = all_keys[has_key]
            key_codes = np.broadcast_to(codes[table.entry_items[entries]], all_keys.shape)[has_key]
            if item_count < len(entries):  # The tags of a list may have equal keys.
                order = np.lexsort((keys, key_codes))
                is_new = (np.diff(key_codes[order], prepend=-1) != 0) | (
                    np.diff(keys[order], prepend=np.inf) != 0
                )
                keys = keys[order[is_new]]
                key_codes = key_codes[order[is_new]]
                column.has_number_lists |= not np.diff(key_codes[keys < NUMBER_LIMIT]).all()
            column.add_entries(keys, key_codes)


def _subtract_row(new_row: bytes | None, old_row: bytes) -> tuple[bytes, list[str]]:
    """Return `new_row` without the values that `old_row` has, and the names of its other ones."""
    values = decode_row(new_row).attributes if new_row else {}
    removed_names = []
    for name, old_value in decode_row(old_row).attributes.items():
        value = values.get(name)
        if value == old_value and type(value) is type(old_value):
            del values[name]
        elif old_value != []:
            removed_names.append(name)
    return encode_row(Item("", attributes=values)), removed_names


def _compute_keys(table: AttributeTable) -> Float64Array:
    """Return [2, value count]: the `_get_keys` of each value of `table`, padded with NaN."""
    keys = np.full((2, len(table.values)), np.nan)
    equality_keys, _ = keys
    is_number = table.value_kinds == NUMBER
    equality_keys[is_number] = table.values[is_number]
    indexes = np.flatnonzero(~is_number)
    texts = list(map(str, table.values[indexes]))
    is_short = np.fromiter(map(len, texts), np.int64, len(texts)) <= MAX_FILTER_VALUE_LENGTH
    indexes = indexes[is_short]
    texts = normalize_texts(itertools.compress(texts, is_short.tolist()))
    equality_keys[indexes] = np.fromiter(map(hash, texts), np.int64, len(texts)) + _HASH_OFFSET
    for index in indexes[[text[:1] in _NUMBER_STARTS for text in texts]].tolist():
        value_keys = _get_keys(table.values[index])
        keys[: len(value_keys), index] = value_keys
    return keys


@functools.lru_cache(maxsize=8192, typed=True)
def _get_keys(value: str | float | bool) -> tuple[float, ...]:
    """Return the key that equality compares for `value`, then any that only a range matches."""
    text = normalize_value(value)
    number = parse_numeric_text(text)
    if number is not None and normalize_value(number) == text:
        return (number,)
    text_key = hash(text) + _HASH_OFFSET
    # `007` is within a range that holds 7, but does not equal 7: it takes the adjacent float.
    return (text_key,) if number is None else (text_key, math.nextafter(number, math.inf))


def _get_key_intervals(clause: Clause) -> tuple[list[float], list[float]]:
    """Return the inclusive starts and exclusive ends of the keys that `clause` names."""
    if clause.bounds is None:
        keys = sorted({_get_keys(value)[0] for value in clause.values})
        return keys, [math.nextafter(key, math.inf) for key in keys]
    minimum, maximum = (
        float(min(max(bound, -NUMBER_LIMIT), NUMBER_LIMIT)) for bound in clause.bounds
    )
    return [minimum], [math.nextafter(maximum, math.inf, steps=2)]


@lean_kernel
def _intersect_bitmaps(
    out: Int64Array, other: Int64Array, negates_other: bool, bit_count: int
) -> int:
    """AND `other`, inverted if `negates_other`, into `out`; return the number of set bits.

    Bits from `bit_count` on are cleared.
    """
    for index in range(bit_count, len(out) * WORD_BITS):
        clear_bit(out, index)
    inversion = -1 if negates_other else 0
    set_count = 0
    for index in range(len(out)):
        word = out[index] & (other[index] ^ inversion)
        out[index] = word
        set_count += count_bits(word)
    return set_count
