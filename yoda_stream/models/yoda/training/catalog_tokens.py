"""The tokens that several catalog items share, in compressed batches.

Most distinct tokens are whole titles that occur once, so no name is kept until it is counted.
"""

from collections.abc import Iterator
from typing import NamedTuple, Self

import cramjam
import msgspec
import numpy as np

from yoda_stream.kernels.array_types import Array, Int32Array, Int64Array, UInt64Array
from yoda_stream.models.catalog import CatalogRows
from yoda_stream.models.content.embedding import NO_TOKEN
from yoda_stream.models.content.tokenizer import Quantiles, Tokens, tokenize_items

_COMPRESSION_LEVEL = 1
_ENTRY_BITS = 32
_NO_POSITION = np.iinfo(np.int64).max


class _TokenBatch(NamedTuple):
    """The `Tokens` of the model rows `rows`; `bytes` fields are compressed."""

    rows: Array
    ptr: Int64Array
    tokens: bytes
    degrees: bytes
    numbers: Int32Array  # [the batch's token]: its index in `CatalogTokens.names`, or NO_TOKEN


class _DistinctTokens(NamedTuple):
    """The distinct tokens of one batch; `bytes` fields are compressed."""

    names: bytes
    hashes: UInt64Array
    counts: Int32Array
    first_positions: bytes  # int64: the row, above the entry's index in the batch


class CatalogTokens(NamedTuple):
    """Tokens in order of their first occurrence in the rows of a model, and the rows' entries."""

    names: list[str]
    hashes: UInt64Array
    item_counts: Int64Array
    batches: list[_TokenBatch]

    def take_tokens(self, indexes: Int64Array) -> Self:
        """Return only the tokens at `indexes`."""
        # The extra entry maps NO_TOKEN, which is -1, to itself.
        numbers = np.full(len(self.names) + 1, NO_TOKEN, np.int32)
        numbers[indexes] = np.arange(len(indexes))
        return type(self)(
            [self.names[index] for index in indexes.tolist()],
            self.hashes[indexes],
            self.item_counts[indexes],
            [batch._replace(numbers=numbers[batch.numbers]) for batch in self.batches],
        )

    def count_row_tokens(self, row_count: int) -> Int32Array:
        """Return the number of tokens, shared or not, in each of `row_count` rows."""
        counts = np.zeros(row_count, np.int32)
        for batch in self.batches:
            counts[batch.rows] = np.diff(batch.ptr)
        return counts

    def read_batches(self) -> Iterator[tuple[Array, Tokens]]:
        """Yield the rows that have an item, with their tokens, in batches and in no fixed order."""
        for batch in self.batches:
            tokens = batch.numbers[_decompress_array(batch.tokens, np.int32)]
            is_kept = tokens != NO_TOKEN
            ptr = np.append(0, np.cumsum(is_kept))[batch.ptr]
            degrees = _decompress_array(batch.degrees, np.float32)[is_kept]
            yield batch.rows, Tokens(ptr, tokens[is_kept], degrees, self.names, self.hashes)


def find_shared_tokens(catalog: CatalogRows, quantiles: Quantiles) -> CatalogTokens:
    """Tokenize `catalog` with `quantiles`, and keep the tokens that occur more than once."""
    batches = []
    distinct = []
    for rows, items in catalog.read_batches():
        tokens = tokenize_items(items, quantiles)
        entries = (_compress_array(tokens.tokens), _compress_array(tokens.degrees))
        batches.append(_TokenBatch(rows, tokens.ptr, *entries, np.zeros(0, np.int32)))
        distinct.append(_count_tokens(rows, tokens))

    hashes = _find_repeated_hashes(distinct)
    counts = np.zeros(len(hashes), np.int64)
    first_positions = np.full(len(hashes), _NO_POSITION)
    names = np.empty(len(hashes), object)
    if not len(hashes):
        return CatalogTokens([], hashes, counts, [])
    for index, part in enumerate(distinct):
        numbers = np.searchsorted(hashes[:-1], part.hashes).astype(np.int32)
        is_shared = hashes[numbers] == part.hashes
        batches[index] = batches[index]._replace(numbers=np.where(is_shared, numbers, NO_TOKEN))
        numbers = numbers[is_shared]
        counts[numbers] += part.counts[is_shared]
        positions = _decompress_array(part.first_positions, np.int64)[is_shared]
        np.minimum.at(first_positions, numbers, positions)
        part_names = msgspec.msgpack.decode(_decompress_array(part.names, np.uint8).data)
        names[numbers] = np.array(part_names, object)[is_shared]
    return CatalogTokens(names.tolist(), hashes, counts, batches).take_tokens(
        np.argsort(first_positions)
    )


def _count_tokens(rows: Array, tokens: Tokens) -> _DistinctTokens:
    positions = np.repeat(rows.astype(np.int64) << _ENTRY_BITS, np.diff(tokens.ptr))
    positions += np.arange(len(positions))
    first_positions = np.full(len(tokens.names), _NO_POSITION)
    np.minimum.at(first_positions, tokens.tokens, positions)
    return _DistinctTokens(
        _compress_array(np.frombuffer(msgspec.msgpack.encode(tokens.names), np.uint8)),
        tokens.hashes,
        np.bincount(tokens.tokens).astype(np.int32),
        _compress_array(first_positions),
    )


def _find_repeated_hashes(parts: list[_DistinctTokens]) -> UInt64Array:
    """Return, sorted, the hashes of the tokens that occur more than once in all `parts`."""
    repeats = (part.hashes[part.counts > 1] for part in parts)
    merged = np.concatenate([np.zeros(0, np.uint64), *(part.hashes for part in parts), *repeats])
    merged.sort()
    return np.unique(merged[1:][merged[1:] == merged[:-1]])


def _compress_array(array: Array) -> bytes:
    return bytes(cramjam.zstd.compress(array.tobytes(), _COMPRESSION_LEVEL))


def _decompress_array(data: bytes, dtype: type[np.generic]) -> Array:
    return np.frombuffer(bytes(cramjam.zstd.decompress(data)), dtype)
