"""Splits texts into words: runs of two or more letters, and alphanumeric codes such as `x200`.

The words are the matches of the regular expression `[^\\W\\d_]{2,}|\\w*\\d\\w+`.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from yoda_stream.kernels.array_types import Array, Int32Array, Int64Array, UInt8Array, UInt32Array
from yoda_stream.kernels.jit import lean_kernel
from yoda_stream.kernels.spans import intern_spans

_SEPARATOR, _UNDERSCORE, _DIGIT, _LETTER = range(4)
_CODE_POINT_COUNT = 0x110000
_ENCODING = "utf-32-le"
_CHARACTER_BYTES = 4
_MIN_WORD_LENGTH = 2


class Words(NamedTuple):
    """The distinct words of each text, ordered by text and then by position."""

    texts: Int64Array
    """For each occurrence, the index of its text."""
    codes: Int32Array
    """For each occurrence, an index into `names` and `groups`."""
    names: list[str]
    groups: Array


def find_words(texts: Sequence[str], groups: Array, limit: int) -> Words:
    """Return the distinct ones among the first `limit` words of each of `texts`.

    Equal words share a code if their texts have equal integer `groups`.
    """
    encoded = "".join(texts).encode(_ENCODING)
    characters = np.frombuffer(encoded, np.uint32)
    lengths = np.fromiter(map(len, texts), np.int64, len(texts))
    classes = _classify_characters(int(characters.max(initial=0)).bit_length())
    spans = np.empty((3, np.minimum(lengths // _MIN_WORD_LENGTH, limit).sum()), np.int64)
    count = _find_word_spans(characters, lengths, classes, limit, *spans)
    owners, starts, stops = spans[:, :count]
    data = np.frombuffer(encoded, np.uint8)
    words = intern_spans(data, _CHARACTER_BYTES * starts, _CHARACTER_BYTES * stops, groups[owners])
    no_bytes = np.zeros(count, np.int64)
    kept = intern_spans(data, no_bytes, no_bytes, owners * count + words.codes).firsts
    text = words.data.tobytes().decode(_ENCODING)
    bounds = (words.ptr // _CHARACTER_BYTES).tolist()
    names = [text[start:stop] for start, stop in itertools.pairwise(bounds)]
    return Words(owners[kept], words.codes[kept], names, groups[owners[words.firsts]])


@functools.cache
def _classify_characters(bit_count: int) -> UInt8Array:
    """Return the class of each code point that has up to `bit_count` bits."""
    characters = np.arange(min(1 << bit_count, _CODE_POINT_COUNT), dtype=np.uint32).view("U1")
    classes = np.where(np.strings.isalnum(characters), _LETTER, _SEPARATOR).astype(np.uint8)
    classes[np.strings.isdecimal(characters)] = _DIGIT
    classes[characters == "_"] = _UNDERSCORE
    return classes


@lean_kernel
def _find_word_spans(
    characters: UInt32Array,
    lengths: Int64Array,
    classes: UInt8Array,
    limit: int,
    owners: Int64Array,
    starts: Int64Array,
    stops: Int64Array,
) -> int:
    """Write the text index and the bounds of up to `limit` words a text; return their count."""
    count = 0
    text_stop = 0
    for text in range(len(lengths)):
        start = text_stop
        text_stop += lengths[text]
        max_count = count + limit
        while start < text_stop and count < max_count:
            stop = start
            while stop < text_stop and classes[characters[stop]] == _LETTER:
                stop += 1
            is_word = stop - start >= _MIN_WORD_LENGTH
            if not is_word:
                first_digit = text_stop
                while stop < text_stop and classes[characters[stop]] != _SEPARATOR:
                    if classes[characters[stop]] == _DIGIT:
                        first_digit = min(first_digit, stop)
                    stop += 1
                is_word = first_digit < stop - 1
            if is_word:
                owners[count] = text
                starts[count] = start
                stops[count] = stop
                count += 1
            start = stop if is_word else start + 1
    return count
