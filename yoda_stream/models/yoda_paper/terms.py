"""The paper's item representation: a fuzzy term from 1 to `n_terms` for each property."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from yoda_stream.domain.types import Item
from yoda_stream.kernels.array_types import (
    Array,
    Int8Array,
)
from yoda_stream.models.content.tokenizer import tokenize_items

_DEGREES_BY_WORD = {"low": 0.25, "medium": 0.75, "high": 1.0}  # As in the paper's worked example.
_MIN_TOKEN_COUNT = 2


def to_terms(degrees: Array, n_terms: int) -> Int8Array:
    """Return the nearest of `n_terms` terms for each of `degrees`, which range from 0 to 1."""
    terms: Int8Array = np.rint(degrees * n_terms).clip(1, n_terms).astype(np.int8)
    return terms


def extract_catalog_terms(
    items: Sequence[Item | None], n_terms: int, max_properties: int
) -> tuple[list[str], Int8Array]:
    """Return up to `max_properties` property names, and `terms[item, property]` for `items`.

    Terms range from 1 to `n_terms`; a missing property is 1 (Low). Graded attributes come first,
    then membership of the most frequent categories, tags and words.
    """
    graded = dict(_extract_graded_attributes(items))
    properties = list(graded.items())[:max_properties]
    tokens = tokenize_items(items, {})
    token_rows = np.repeat(np.arange(len(items)), np.diff(tokens.ptr))
    counts = np.bincount(tokens.tokens, minlength=len(tokens.names))
    for token in np.argsort(-counts, kind="stable"):
        if len(properties) == max_properties or counts[token] < _MIN_TOKEN_COUNT:
            break
        if counts[token] < len(items) and tokens.names[token].partition(":")[0] not in graded:
            is_token = tokens.tokens == token
            properties.append(
                (tokens.names[token], (token_rows[is_token], tokens.degrees[is_token]))
            )
    terms = np.ones((len(items), len(properties)), np.int8)
    for column, (_, (rows, degrees)) in enumerate(properties):
        terms[rows, column] = to_terms(degrees, n_terms)
    return [name for name, _ in properties], terms


def _extract_graded_attributes(
    items: Sequence[Item | None],
) -> Iterator[tuple[str, tuple[Array, Array]]]:
    """Yield (field, (rows, degrees)). Numbers outside 0 to 1 are converted to quantiles."""
    fields: dict[str, dict[int, float]] = defaultdict(dict)
    text_fields = set()
    for row, item in enumerate(items):
        for field, value in item.attributes.items() if item else ():
            number = _DEGREES_BY_WORD.get(value.casefold()) if isinstance(value, str) else value
            if isinstance(number, int | float) and not isinstance(number, bool):
                fields[field][row] = number
            else:
                text_fields.add(field)
    for field in sorted(fields.keys() - text_fields):
        values = np.array(list(fields[field].values()))
        if values.min() < 0 or values.max() > 1:
            values = np.searchsorted(np.sort(values), values, "right") / len(values)
        yield field, (np.array(list(fields[field])), values)
