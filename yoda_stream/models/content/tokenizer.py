"""Converts catalog attributes to tokens: attribute values that an item has to some degree."""

import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from yoda_stream.domain.types import Item
from yoda_stream.kernels.array_types import (
    Array,
    Float32Array,
    Int32Array,
    Int64Array,
    UInt64Array,
)
from yoda_stream.kernels.spans import expand_spans
from yoda_stream.kernels.sparse_lists import group_by
from yoda_stream.models.content.words import find_words
from yoda_stream.models.item_batch import FLAG, NUMBER, TAG, TEXT, AttributeTable, ItemBatch

Quantiles = dict[str, list[float]]
"""The distinct quantiles of each numeric attribute, in ascending order."""

_QUANTILE_COUNT = 8
_MAX_WORDS = 24
_MAX_SCANNED_CHARACTERS = 400
_MAX_WHOLE_VALUE_CHARACTERS = 120
_WORD_COUNT_EXPONENT = -0.25  # Each of an attribute's n words or tags has degree n ** this.
_DEGREES_BY_COUNT = np.array([0, *(n**_WORD_COUNT_EXPONENT for n in range(1, _MAX_WORDS + 1))])
_is_url = operator.methodcaller("startswith", ("http://", "https://"))


class Tokens(NamedTuple):
    """Item i has the tokens `tokens[ptr[i]:ptr[i + 1]]`, which are indexes into `names`."""

    ptr: Int64Array
    tokens: Int32Array
    degrees: Float32Array
    names: list[str]
    hashes: UInt64Array
    """The `hash_names` of `names`."""


class _ValueTokens(NamedTuple):
    """Entry n gives the value `values[n]` the token `names[tokens[n]]` to `degrees[n]`."""

    values: Array
    tokens: Array
    degrees: Array
    names: Array


def hash_names(names: Sequence[str]) -> UInt64Array:
    """Return the XXH3 hash of each of `names`."""
    hashes = map(xxhash.xxh3_64_intdigest, map(str.encode, names))
    return np.fromiter(hashes, np.uint64, len(names))


def compute_quantiles(batches: Iterable[ItemBatch]) -> Quantiles:
    """Return the quantiles of each numeric attribute of the items in `batches`."""
    values_by_field = defaultdict(list)
    for batch in batches:
        table = batch.attributes
        values = table.entry_values[table.value_kinds[table.entry_values] == NUMBER]
        for field, value in zip(
            table.value_fields[values].tolist(), table.values[values], strict=True
        ):
            values_by_field[table.fields[field]].append(float(value))
    probabilities = (np.arange(_QUANTILE_COUNT) + 0.5) / _QUANTILE_COUNT
    return {
        field: np.unique(np.quantile(values, probabilities, method="nearest")).tolist()
        for field, values in sorted(values_by_field.items())
    }


def tokenize_items(items: Sequence[Item | None], quantiles: Quantiles) -> Tokens:
    """Return the tokens of `items`. A numeric attribute absent from `quantiles` yields none.

    An item's tokens are ordered by field name, and tokens are numbered by first occurrence.
    """
    table = ItemBatch.from_items(items).attributes
    by_value = _tokenize_values(table, quantiles)
    value_ptr, members = group_by(by_value.values.astype(np.int32), len(table.values))

    entries = np.flatnonzero(table.tag_indexes < _MAX_WORDS)
    field_ranks = np.argsort(np.argsort(np.array(table.fields, object)))
    ranks = field_ranks[table.value_fields[table.entry_values[entries]]]
    keys = table.entry_items[entries].astype(np.int64) * len(field_ranks) + ranks
    entries = entries[np.argsort(keys, kind="stable")]
    values = table.entry_values[entries]
    lengths = np.diff(value_ptr)[values]
    sources = members[expand_spans(value_ptr[values], lengths)]
    tag_degrees = _DEGREES_BY_COUNT[np.minimum(table.tag_counts[entries], _MAX_WORDS)]
    degrees = by_value.degrees[sources] * np.repeat(tag_degrees, lengths)
    item_lengths = np.bincount(table.entry_items[entries], lengths, len(items))
    ptr = np.append(0, np.cumsum(item_lengths)).astype(np.int64)
    tokens, names, hashes = _number_tokens(by_value.tokens[sources], by_value.names)
    return Tokens(ptr, tokens, degrees.astype(np.float32), names, hashes)


def _number_tokens(tokens: Array, names: Array) -> tuple[Int32Array, list[str], UInt64Array]:
    """Renumber `tokens` by first occurrence, merging equal `names` and dropping unused ones."""
    hashes, representatives, distinct = np.unique(
        hash_names(names.tolist()), return_index=True, return_inverse=True
    )
    tokens = distinct[tokens]
    firsts = np.full(len(hashes), len(tokens))
    np.minimum.at(firsts, tokens, np.arange(len(tokens)))
    order = np.argsort(firsts)[: np.count_nonzero(firsts < len(tokens))]
    numbers = np.empty(len(hashes), np.int32)
    numbers[order] = np.arange(len(order))
    return numbers[tokens], names[representatives[order]].tolist(), hashes[order]


def _tokenize_values(table: AttributeTable, quantiles: Quantiles) -> _ValueTokens:
    parts = [*_tokenize_texts(table), *_tokenize_numbers(table, quantiles)]
    offsets = np.cumsum([0, *(len(part.names) for part in parts[:-1])])
    shifted = [
        part._replace(tokens=part.tokens + offset)
        for part, offset in zip(parts, offsets, strict=True)
    ]
    return _ValueTokens._make(map(np.concatenate, zip(*shifted, strict=True)))


def _tokenize_texts(table: AttributeTable) -> Iterator[_ValueTokens]:
    """Yield a token for each short text, tag and flag of `table`, then the texts' words."""
    fields = np.array(table.fields, object)
    indexes = np.flatnonzero(table.value_kinds == TEXT)
    indexes = indexes[
        ~np.fromiter(map(_is_url, table.values[indexes].tolist()), bool, len(indexes))
    ]
    texts = table.values[indexes].tolist()
    is_short = np.fromiter(map(len, texts), np.int64, len(texts)) <= _MAX_WHOLE_VALUE_CHARACTERS

    flags = np.flatnonzero(table.value_kinds == FLAG)
    labels = table.values.copy()
    labels[flags] = ["yes" if flag else "no" for flag in labels[flags]]
    whole = np.concatenate([indexes[is_short], flags, np.flatnonzero(table.value_kinds == TAG)])
    names = (fields + ": ")[table.value_fields[whole]] + labels[whole]
    yield _ValueTokens(whole, np.arange(len(whole)), np.ones(len(whole)), names)

    text_fields = table.value_fields[indexes]
    scanned = [text[:_MAX_SCANNED_CHARACTERS].casefold() for text in texts]
    words = find_words(scanned, text_fields, _MAX_WORDS)
    counts = np.bincount(words.texts, minlength=len(texts))
    is_split = ~is_short | (counts > 1) | (fields == "title")[text_fields]
    is_kept = is_split[words.texts]
    owners = words.texts[is_kept]
    names = (fields + " has: ")[words.groups] + np.array(words.names, object)
    degrees = _DEGREES_BY_COUNT[counts[owners]]
    yield _ValueTokens(indexes[owners], words.codes[is_kept], degrees, names)


def _tokenize_numbers(table: AttributeTable, quantiles: Quantiles) -> Iterator[_ValueTokens]:
    """Interpolate each number of `table` linearly between the two adjacent `quantiles`."""
    numbers = np.flatnonzero(table.value_kinds == NUMBER)
    ptr, members = group_by(table.value_fields[numbers], len(table.fields))
    for index, field in enumerate(table.fields):
        if field not in quantiles:
            continue
        indexes = numbers[members[ptr[index] : ptr[index + 1]]]
        values = table.values[indexes].astype(np.float64)
        bounds = np.array(quantiles[field], np.float64)
        insertions = np.searchsorted(bounds, values)
        lower = np.maximum(insertions - 1, 0)
        upper = np.minimum(insertions, len(bounds) - 1)
        widths = bounds[upper] - bounds[lower]
        upper_fractions = np.ones(len(values))
        np.divide(values - bounds[lower], widths, out=upper_fractions, where=widths > 0)
        fractions = np.append(1 - upper_fractions, upper_fractions)
        is_kept = fractions > 0
        yield _ValueTokens(
            np.append(indexes, indexes)[is_kept],
            np.append(lower, upper)[is_kept],
            np.sqrt(fractions[is_kept]),
            np.array([f"{field}: about {quantile:g}" for quantile in quantiles[field]], object),
        )
