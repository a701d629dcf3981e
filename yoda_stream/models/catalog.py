"""A catalog for training, in about 100 bytes an item and with no Python object for an item.

Items are stored in compressed blocks. The few fields that training reads by name are also columns.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self, overload

import cramjam
import msgspec
import numpy as np
import polars as pl

from yoda_stream.domain.types import Item
from yoda_stream.kernels.array_types import Array, BoolArray, Float32Array, Int32Array, UInt64Array
from yoda_stream.models.item_batch import ItemBatch, encode_row
from yoda_stream.models.yoda.item_attributes import (
    NO_CATEGORY,
    NO_PRICE,
    hash_categories,
    read_prices,
)

_BLOCK_SIZE = 4096
_COMPRESSION_LEVEL = 1
_NO_ITEM = -1
_MIN_COMPACTED_COUNT = 1 << 18
_COLUMNS = pl.Schema(
    {
        "item_id": pl.String,
        "group_id": pl.String,
        "position": pl.Int32,  # the block's index times _BLOCK_SIZE, plus the index in the block
        "price": pl.Float32,
        "category_hash": pl.UInt64,
        "available": pl.Boolean,
    }
)

_split_items = msgspec.msgpack.Decoder(list[msgspec.Raw]).decode


def _read_blocks(
    blocks: Sequence[bytes], positions: Int32Array
) -> Iterator[tuple[Array, ItemBatch]]:
    """Yield indexes into `positions` and their items in `blocks`, about a block at a time."""
    order = np.argsort(positions, kind="stable").astype(np.int32)
    bounds = np.searchsorted(positions[order], np.arange(len(blocks) + 1) * _BLOCK_SIZE)
    rows: list[msgspec.Raw] = []
    for block, (start, stop) in zip(blocks, itertools.pairwise(bounds), strict=True):
        if start < stop:
            stored = _split_items(bytes(cramjam.zstd.decompress(block)))
            selected = map(
                stored.__getitem__, (positions[order[start:stop]] % _BLOCK_SIZE).tolist()
            )
            # A copy does not keep a block of mostly unselected items in memory.
            rows += (
                selected if 2 * (stop - start) > len(stored) else map(msgspec.Raw.copy, selected)
            )
        if rows and (2 * len(rows) > _BLOCK_SIZE or stop == len(order)):
            yield order[stop - len(rows) : stop], ItemBatch(rows)
            rows = []


@dataclass(frozen=True, eq=False)
class CatalogRows:
    """For each row of a model, the catalog item of its leading variant, if it has one."""

    blocks: Sequence[bytes]
    positions: Int32Array
    prices: Float32Array
    """Each row's price, or NO_PRICE."""
    category_hashes: UInt64Array
    """The hash of each row's category, or NO_CATEGORY."""
    is_available: BoolArray

    @classmethod
    def empty(cls, row_count: int = 0) -> Self:
        """Return `row_count` rows without an item."""
        return cls(
            [],
            np.full(row_count, _NO_ITEM, np.int32),
            np.full(row_count, NO_PRICE, np.float32),
            np.full(row_count, NO_CATEGORY, np.uint64),
            np.zeros(row_count, bool),
        )

    def __len__(self) -> int:
        return len(self.positions)

    def __iter__(self) -> Iterator[Item | None]:
        """Decode all items at once; `read_batches` needs less memory."""
        items: list[Item | None] = [None] * len(self)
        for rows, batch in self.read_batches():
            for row, item in zip(rows.tolist(), batch, strict=True):
                items[row] = item
        return iter(items)

    def take_rows(self, rows: Array | slice) -> Self:
        """Return the selection `rows`, in that order."""
        return replace(
            self,
            positions=self.positions[rows],
            prices=self.prices[rows],
            category_hashes=self.category_hashes[rows],
            is_available=self.is_available[rows],
        )

    def read_batches(self) -> Iterator[tuple[Array, ItemBatch]]:
        """Yield the rows that have an item, with their items, in batches and in no fixed order."""
        return _read_blocks(self.blocks, self.positions)


class Catalog(Sequence[Item]):
    """Items with distinct ids, in the order of their last change. Indexing decompresses a block."""

    def __init__(self, columns: pl.DataFrame, blocks: Sequence[bytes]) -> None:
        self._columns = columns
        self._blocks = blocks

    @classmethod
    def from_items(cls, items: Iterable[Item]) -> Catalog:
        """Return the catalog of `items`, which may be one already. The last of equal ids wins."""
        if isinstance(items, Catalog):
            return items
        builder = CatalogBuilder()
        builder.add_changes((item.item_id, item) for item in items)
        return builder.build_catalog()

    @property
    def ids(self) -> pl.DataFrame:
        """The `item_id` and `group_id` of each item."""
        return self._columns.select("item_id", "group_id")

    def __len__(self) -> int:
        return len(self._columns)

    def __iter__(self) -> Iterator[Item]:
        batches = _read_blocks(self._blocks, self._columns["position"].to_numpy())
        return itertools.chain.from_iterable(items for _, items in batches)

    @overload
    def __getitem__(self, index: int) -> Item: ...
    @overload
    def __getitem__(self, index: slice) -> list[Item]: ...
    def __getitem__(self, index: int | slice) -> Item | list[Item]:
        if isinstance(index, slice):
            items = list(Catalog(self._columns[index].sort("position"), self._blocks))
            return items[::-1] if (index.step or 1) < 0 else items
        (item,) = Catalog(self._columns[range(len(self))[index]], self._blocks)
        return item

    def select_rows(self, item_ids: pl.Series) -> CatalogRows:
        """Return a row for each of `item_ids`."""
        rows = item_ids.to_frame("item_id").join(
            self._columns.drop("group_id"), on="item_id", how="left", maintain_order="left"
        )
        return CatalogRows(
            self._blocks,
            rows["position"].fill_null(_NO_ITEM).to_numpy(writable=True),
            rows["price"].fill_null(NO_PRICE).to_numpy(writable=True),
            rows["category_hash"].fill_null(int(NO_CATEGORY)).to_numpy(writable=True),
            rows["available"].fill_null(False).to_numpy(writable=True),
        )


class CatalogBuilder:
    """Reduces a log of changes to a `Catalog`, in memory that follows the number of items."""

    def __init__(self) -> None:
        self._frames = [_COLUMNS.to_frame()]
        self._blocks: list[bytes] = []
        self._pending: dict[str, Item | None] = {}
        self._stored_count = 0
        self._compaction_count = _MIN_COMPACTED_COUNT

    def add_changes(self, changes: Iterable[tuple[str, Item | None]]) -> None:
        """Apply `changes`: pairs of an item id and its new row, or `None` to delete the item."""
        for item_id, item in changes:
            self._pending[item_id] = item
            if len(self._pending) == _BLOCK_SIZE:
                self._write_block()
                if self._stored_count >= self._compaction_count:
                    self._compact_blocks()

    def build_catalog(self) -> Catalog:
        """Return the items that the changes so far leave."""
        self._write_block()
        columns = pl.concat(self._frames).filter(
            pl.col("item_id").is_last_distinct(), pl.col("position") != _NO_ITEM
        )
        return Catalog(columns.rechunk(), list(self._blocks))

    def _write_block(self) -> None:
        if not self._pending:
            return
        items = list(self._pending.values())
        batch = ItemBatch.from_items(items)
        positions = len(self._blocks) * _BLOCK_SIZE + np.arange(len(items))
        positions[[item is None for item in items]] = _NO_ITEM
        columns = {
            "item_id": list(self._pending),
            "group_id": [item and item.group_id for item in items],
            "position": positions,
            "price": read_prices(batch),
            "category_hash": hash_categories(batch),
            "available": batch.is_available,
        }
        self._frames.append(pl.DataFrame(columns, _COLUMNS))
        block = encode_row(list(map(msgspec.Raw, batch.rows)))
        self._blocks.append(bytes(cramjam.zstd.compress(block, _COMPRESSION_LEVEL)))
        self._stored_count += len(items)
        self._pending = {}

    def _compact_blocks(self) -> None:
        """Rewrite the blocks if most of their items were replaced or deleted."""
        catalog = self.build_catalog()
        if 2 * len(catalog) < self._stored_count:
            self._frames = [_COLUMNS.to_frame()]
            self._blocks = []
            self._stored_count = 0
            self.add_changes((item.item_id, item) for item in catalog)
        self._compaction_count = max(2 * self._stored_count, _MIN_COMPACTED_COUNT)
