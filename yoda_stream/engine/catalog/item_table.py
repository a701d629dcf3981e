"""Item codes: a small integer for each item id, which outlives models, and its catalogue row.

A variant group has a code too. Code 0 stands for no item. An item whose id is a group id, and
that names no group itself, is that group's *parent*: a member that is never listed.
"""

import secrets
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from yoda_stream.domain.types import Item
from yoda_stream.engine.catalog.attribute_index import AttributeIndex
from yoda_stream.engine.catalog.change_queue import merge_codes
from yoda_stream.kernels.array_types import (
    Array,
    BoolArray,
    Int32Array,
    Int64Array,
    RecordArray,
    UInt8Array,
)
from yoda_stream.kernels.block_allocator import BlockAllocator, resize_block
from yoda_stream.kernels.direct_call import create_direct_call
from yoda_stream.kernels.growable_array import GrowableArray
from yoda_stream.kernels.intrinsics import copy_bytes, to_int64
from yoda_stream.kernels.jit import inline, lean_kernel
from yoda_stream.kernels.json_lines import compare_lines, encode_lines, find_line_end, hash_line
from yoda_stream.kernels.simd import prefetch
from yoda_stream.models.item_batch import ItemBatch, decode_row, encode_row

FREE, GROUP, DELETED, NOT_IN_CATALOG, AVAILABLE, UNAVAILABLE = range(6)
TEXT_UNIT = 16
ITEM = np.dtype(
    [
        ("text_block", "i4"),  # the id as a line of JSON
        ("text_bytes", "i4"),
        ("uses", "i4"),  # reference count: session events and trends
        ("group", "i4"),
        ("first_member", "i4"),  # of a group; an item with no group is its own only member
        ("next_member", "i4"),
        ("hash", "i8"),
        ("status", "i4"),
        ("next_in_bucket", "i4"),
        ("previous_member", "i8"),  # 8 bytes wide, to keep `hash` aligned in every row
    ]
)
_BUCKET_COUNT = 1 << 20
_OVERLAPPED_LOOKUPS = 64
_COLLECTION_INTERVAL = 512
_COLLECTION_WINDOW = 8 * _COLLECTION_INTERVAL


class ItemHashIndex(NamedTuple):
    """The arrays that a kernel needs to find the code of an id."""

    table: RecordArray  # ITEM[code]
    text: UInt8Array
    buckets: Int32Array  # [_BUCKET_COUNT]: the first code of each hash chain
    seed: int


class ItemTable:
    """Maps ids to codes, and stores each code's status, variant group and catalogue row.

    `on_change` is called with the codes that are added, updated or freed. Adding a code may
    rebind `table`, `names` and `text.data`.
    """

    def __init__(self, on_change: Callable[[Int64Array], None] = lambda _: None) -> None:
        self.n_codes = 1
        self._table = GrowableArray(np.zeros(1, ITEM))
        self.table: RecordArray = self._table.array
        self.text = BlockAllocator(TEXT_UNIT)
        self.max_text_bytes = 0
        self.attributes = AttributeIndex()
        # Object arrays, unlike lists, are not traversed by the garbage collector.
        self._names = GrowableArray(np.zeros(1, object))
        self._rows = GrowableArray(np.zeros(1, object))
        self._buckets = np.zeros(_BUCKET_COUNT, np.int32)
        self._seed = secrets.randbits(62)  # Visitors choose ids, and must not choose buckets.
        self.index = self._bind_index()
        """The hash index, valid until a code is added."""
        self._free_codes: list[int] = []
        self._deleted_hashes = np.zeros(0, np.int64)
        """The sorted hashes of deleted ids whose codes were freed. A later model may name them."""
        self._added_since_collection = 0
        self._collection_cursor = 0
        self._on_change = on_change
        self._find_codes = create_direct_call(_find_codes)

    @property
    def names(self) -> Array:
        """The id of each code, as an object array."""
        return self._names.array

    @property
    def is_collection_due(self) -> bool:
        """Whether `free_unused_codes` has work to do."""
        return self._added_since_collection >= _COLLECTION_INTERVAL

    def find_codes(self, ids: Sequence[str], are_groups: bool = False) -> Int64Array:
        """Return the code of each of `ids`, or 0. They are group ids if `are_groups`."""
        codes = np.empty(len(ids), np.int64)
        self._find_codes(self.index, encode_lines(ids), np.empty_like(codes), are_groups, codes)
        return codes

    def intern_ids(self, ids: Sequence[str]) -> Int64Array:
        """Return the code of each of the item `ids`, allocating codes for new ones."""
        return self._intern_ids(ids, NOT_IN_CATALOG)

    def get_rows(self, codes: Int64Array) -> list[Item | None]:
        """Return the catalogue row of each of `codes`, or `None` if it has none."""
        return [decode_row(row) if row else None for row in self._rows.array[codes].tolist()]

    def get_batch(self, codes: Int64Array) -> ItemBatch:
        """Return the catalogue rows of `codes`, which all have one."""
        return ItemBatch(self._rows.array[codes].tolist())

    def update_rows(self, changes: Sequence[tuple[str, Item | None]]) -> None:
        """Apply `changes`: pairs of an item id and its new row, or `None` to delete the item."""
        latest = dict(changes)
        item_ids = list(latest)
        codes = self.intern_ids(item_ids)
        rows = list(latest.values())
        encoded_rows = np.array([row and encode_row(row) for row in rows], object)
        self.attributes.update_items(codes, self._rows.array[codes], encoded_rows)
        self._rows.array[codes] = encoded_rows
        self.table["status"][codes] = [
            DELETED if row is None else AVAILABLE if row.available else UNAVAILABLE for row in rows
        ]
        group_ids = {index: row.group_id for index, row in enumerate(rows) if row and row.group_id}
        groups = np.zeros(len(rows), np.int64)
        groups[list(group_ids)] = self._intern_ids(list(group_ids.values()), GROUP)
        changed_codes = merge_codes(codes, groups, self.table["group"][codes])
        _assign_groups(self.table, codes, groups)
        own_groups = self.find_codes(item_ids, are_groups=True)
        changed_groups = changed_codes[self.table["status"][changed_codes] == GROUP]
        parent_groups = merge_codes(changed_groups, own_groups[own_groups > 0])
        parents = self._link_parents(parent_groups)
        changed_codes = merge_codes(changed_codes, parent_groups, parents)
        self._on_change(changed_codes[changed_codes > 0])
        self._added_since_collection += int(np.count_nonzero(~encoded_rows.astype(bool)))

    def free_unused_codes(self, model_positions: Sequence[Int32Array]) -> None:
        """Scan for unreferenced codes and free them, at a faster rate than codes are added.

        `model_positions` has an array for each model, which is non-zero at the codes that it uses.
        """
        while self.is_collection_due:
            self._added_since_collection -= _COLLECTION_INTERVAL
            start = self._collection_cursor if self._collection_cursor < self.n_codes else 0
            stop = min(start + _COLLECTION_WINDOW, self.n_codes)
            self._collection_cursor = stop
            window = self.table[start:stop]
            is_unused = (window["uses"] == 0) & (window["group"] == 0)
            for positions in model_positions:
                is_unused &= positions[start:stop] == 0
            is_unknown = is_unused & (window["status"] == NOT_IN_CATALOG)
            is_deleted = is_unused & (window["status"] == DELETED)
            is_empty_group = (window["status"] == GROUP) & (window["first_member"] == 0)
            self._record_deleted(window["hash"][is_deleted])
            self._release_codes(start + np.flatnonzero(is_unknown | is_deleted | is_empty_group))

    def reset_collection_counter(self) -> None:
        """Skip collection for the codes added so far, as a model or the catalogue holds them."""
        self._added_since_collection = min(self._added_since_collection, _COLLECTION_INTERVAL)

    def warm_up(self) -> None:
        """Compile the kernel that only a collection calls."""
        self._release_codes(np.empty(0, np.int64))

    def _bind_index(self) -> ItemHashIndex:
        return ItemHashIndex(self.table, self.text.data, self._buckets, self._seed)

    def _link_parents(self, groups: Int64Array) -> Int64Array:
        """Make each parent a member of its one of `groups` while that has variants; return them."""
        if not len(groups):
            return groups
        parents = self.intern_ids(self.names[groups].tolist())
        rows = self.get_rows(parents)
        is_parent = np.array([row is None or row.group_id is None for row in rows])
        first_members = self.table["first_member"][groups]
        is_alone = (first_members == parents) & (self.table["next_member"][parents] == 0)
        has_variants = (first_members != 0) & ~is_alone
        has_row = np.array([row is not None for row in rows])
        is_available = np.array([bool(row and row.available) for row in rows])
        statuses = self.table["status"]
        statuses[parents[has_variants & ~has_row]] = DELETED
        statuses[parents[is_parent & has_row]] = UNAVAILABLE
        statuses[parents[is_parent & is_available & ~has_variants]] = AVAILABLE
        _assign_groups(self.table, parents[is_parent], np.where(has_variants, groups, 0)[is_parent])
        return parents

    def _record_deleted(self, hashes: Int64Array) -> None:
        new_hashes = np.sort(hashes[~self._was_deleted(hashes)])
        if len(new_hashes):
            indices = np.searchsorted(self._deleted_hashes, new_hashes)
            self._deleted_hashes = np.insert(self._deleted_hashes, indices, new_hashes)

    def _was_deleted(self, hashes: Int64Array) -> BoolArray:
        deleted = self._deleted_hashes
        return np.asarray(deleted.searchsorted(hashes) < deleted.searchsorted(hashes, "right"))

    def _intern_ids(self, ids: Sequence[str], status: int) -> Int64Array:
        codes = self.find_codes(ids, status == GROUP)
        (missing_indices,) = (codes == 0).nonzero()
        if len(missing_indices):
            new_ids = list(map(ids.__getitem__, missing_indices.tolist()))
            new_codes = self._allocate_codes(list(dict.fromkeys(new_ids)), status)
            if len(new_codes) < len(new_ids):
                new_codes = self.find_codes(new_ids, status == GROUP)
            codes[missing_indices] = new_codes
        return codes

    def _allocate_codes(self, ids: list[str], status: int) -> Int64Array:
        text = encode_lines(ids)
        reused_codes = [self._free_codes.pop() for _ in range(min(len(ids), len(self._free_codes)))]
        first_new_code = self.n_codes
        self.n_codes += len(ids) - len(reused_codes)
        for array in (self._table, self._names, self._rows):
            array.reserve_rows(self.n_codes)
        self.table = self._table.array
        codes = np.append(np.array(reused_codes, np.int64), np.arange(first_new_code, self.n_codes))
        self.names[codes] = np.array(ids, object)
        self.text.reserve_blocks(len(ids), len(text))
        self.index = self._bind_index()
        max_bytes = _insert_ids(self.index, self.text.allocator_state, codes, text, status)
        self.max_text_bytes = max(self.max_text_bytes, max_bytes)
        if status == NOT_IN_CATALOG and len(self._deleted_hashes):
            self.table["status"][codes[self._was_deleted(self.table["hash"][codes])]] = DELETED
        self._added_since_collection += len(ids)
        self._on_change(codes)
        return codes

    def _release_codes(self, codes: Int64Array) -> None:
        self.names[codes] = None
        _remove_ids(self.index, self.text.allocator_state, codes)
        self._free_codes += codes.tolist()
        self._on_change(codes)


@inline
def _compute_bucket(index: ItemHashIndex, text: UInt8Array, offset: int) -> int:
    return hash_line(text, offset, index.seed) & (_BUCKET_COUNT - 1)


@inline
def find_code(index: ItemHashIndex, text: UInt8Array, offset: int, is_group: bool) -> int:
    """Return the code in `index` of the id at `offset` of `text` (uint8 JSON lines), or 0.

    Item ids and group ids are separate namespaces; `is_group` selects one.
    """
    first_code = to_int64(index.buckets[_compute_bucket(index, text, offset)])
    return _search_chain(index, first_code, text, offset, is_group)


@inline
def find_many_codes(
    index: ItemHashIndex, text: UInt8Array, offsets: Int64Array, are_groups: bool, codes: Int64Array
) -> None:
    """Fill `codes` with `find_code` in `index` of `text` at `offsets`, with `are_groups`.

    A lookup misses the cache three times in a row. Short loops overlap the misses of many.
    """
    for start in range(0, len(offsets), _OVERLAPPED_LOOKUPS):
        stop = min(start + _OVERLAPPED_LOOKUPS, len(offsets))
        for line in range(start, stop):
            codes[line] = _compute_bucket(index, text, offsets[line])
            prefetch(index.buckets, codes[line])
        for line in range(start, stop):
            codes[line] = index.buckets[codes[line]]
            prefetch(index.text, index.table[codes[line]].text_block * TEXT_UNIT)
        for line in range(start, stop):
            codes[line] = _search_chain(index, codes[line], text, offsets[line], are_groups)


@inline
def _search_chain(
    index: ItemHashIndex, code: int, text: UInt8Array, offset: int, is_group: bool
) -> int:
    while code:
        item = index.table[code]
        is_equal = compare_lines(text, offset, index.text, item.text_block * TEXT_UNIT) == 0
        if is_equal and (item.status == GROUP) == is_group:
            break
        code = item.next_in_bucket
    return code


@lean_kernel
def _find_codes(
    index: ItemHashIndex, text: UInt8Array, offsets: Int64Array, are_groups: bool, codes: Int64Array
) -> None:
    offset = 0
    for line in range(len(codes)):
        offsets[line] = offset
        offset = find_line_end(text, offset)
    find_many_codes(index, text, offsets, are_groups, codes)


@lean_kernel
def _insert_ids(
    index: ItemHashIndex, allocator_state: Array, codes: Int64Array, text: UInt8Array, status: int
) -> int:
    """Store a line of `text` under each of `codes`; return the size of the longest."""
    offset = 0
    max_size = 0
    for code in codes:
        item = index.table[code]
        size = find_line_end(text, offset) - offset
        item.text_block = resize_block(index.text, allocator_state, 0, 0, size)
        item.text_bytes = size
        copy_bytes(index.text, item.text_block * TEXT_UNIT, text, offset, size)
        item.hash = hash_line(text, offset, status)
        item.status = status
        item.first_member = 0 if status == GROUP else code
        bucket = _compute_bucket(index, text, offset)
        item.next_in_bucket = index.buckets[bucket]
        index.buckets[bucket] = code
        max_size = max(max_size, size)
        offset += size
    return max_size


@lean_kernel
def _remove_ids(index: ItemHashIndex, allocator_state: Array, codes: Int64Array) -> None:
    table = index.table
    for code in codes:
        item = table[code]
        bucket = _compute_bucket(index, index.text, item.text_block * TEXT_UNIT)
        previous = index.buckets[bucket]
        if previous == code:
            index.buckets[bucket] = item.next_in_bucket
        else:
            while table[previous].next_in_bucket != code:
                previous = table[previous].next_in_bucket
            table[previous].next_in_bucket = item.next_in_bucket
        resize_block(index.text, allocator_state, item.text_block, item.text_bytes, 0)
        item.status = FREE
        item.first_member = 0


@lean_kernel
def _assign_groups(table: RecordArray, codes: Int64Array, groups: Int64Array) -> None:
    """Move each of `codes` to the member list of its element of `groups`; 0 means no group."""
    for index in range(len(codes)):
        code = codes[index]
        group = groups[index]
        item = table[code]
        if item.group == group:
            continue
        if item.previous_member:
            table[item.previous_member].next_member = item.next_member
        else:
            table[item.group or code].first_member = item.next_member
        if item.next_member:
            table[item.next_member].previous_member = item.previous_member
        new_group = table[group or code]
        if new_group.first_member:
            table[new_group.first_member].previous_member = code
        item.previous_member = 0
        item.group = group
        item.next_member = new_group.first_member
        new_group.first_member = code
