"""Builds the per-item lists, in one task for each range of items.

An item's list does not depend on its range, so a model is the same on any runner.
"""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from yoda_stream.common.progress import log_fractions
from yoda_stream.common.spill import SpillDirectory
from yoda_stream.common.tasks import Shared, TaskRunner
from yoda_stream.kernels.array_types import Array, Float32Array, Int8Array, Int32Array
from yoda_stream.kernels.sparse_lists import SparseLists
from yoda_stream.models.content.flsh import HashTables
from yoda_stream.models.content.search import build_content_lists
from yoda_stream.models.cooccurrence import CooccurrenceIndex, build_transition_lists, extract_index
from yoda_stream.models.session_blocks import split_evenly
from yoda_stream.models.stored_lists import take_lists, to_named_arrays
from yoda_stream.models.yoda.serving.feature_layout import Affinity
from yoda_stream.models.yoda.training.fine_clusters import HEAD_ROW_COUNT, build_fine_lists
from yoda_stream.models.yoda.training.neighbors import (
    InvertedRows,
    build_text_lists,
    compute_text_cosines,
)
from yoda_stream.models.yoda.training.records import build_person_lists
from yoda_stream.models.yoda.training.voting import vote_on_properties
from yoda_stream.settings.yoda import YodaOptions

# A cost is a number of visits to items.
_ITEM_COST = 60
_MAX_RANGE_COST = 1_000_000
_MIN_RANGES_PER_WORKER = 4
_SELF_VOTE_WEIGHT = 0.7
_CONTENT_LIST_LENGTH = 32


class WishListSources(NamedTuple):
    """What the wish-lists are merged from. Each table covers all clicked items."""

    cooccurrences: CooccurrenceIndex
    transitions: SparseLists
    properties: Int8Array
    content_index: HashTables
    popularity: Float32Array
    tokens: InvertedRows
    records: InvertedRows
    learned_lists: SparseLists
    linear_lists: SparseLists
    options: YodaOptions


def build_transitions(
    index: CooccurrenceIndex, runner: TaskRunner, spill: SpillDirectory
) -> SparseLists:
    """Return the transition list of each item of `index`, built on `runner` and kept in `spill`."""
    items = np.arange(len(index.item_ptr) - 1, dtype=np.int32)
    task = functools.partial(
        _build_transition_range, runner.share_value(index), runner.is_distributed
    )
    parts = runner.map(task, _plan_ranges(index, items, runner))
    lengths, targets, weights = spill.concatenate_arrays(parts)
    return SparseLists(np.append(0, np.cumsum(lengths)), targets, weights)


def build_wish_lists(
    sources: WishListSources, items: Int32Array, runner: TaskRunner, spill: SpillDirectory
) -> dict[str, Array]:
    """Return the arrays `fine.*` and `favourites` from `sources`, empty except for `items`.

    `items` is ascending. The ranges are built on `runner`, and appended to files in `spill`.
    """
    shared = runner.share_value((sources, items))
    task = functools.partial(_build_wish_list_range, shared, runner.is_distributed)
    ranges = _plan_ranges(sources.cooccurrences, items, runner)
    parts: Iterable[tuple[Array, ...]] = runner.map(task, ranges)
    lengths, targets, weights, channels, affinities, item_favorites = spill.concatenate_arrays(
        log_fractions(parts, len(ranges), "building wish-lists")
    )
    item_count = len(sources.transitions.ptr) - 1
    ptr = np.zeros(item_count + 1, np.int64)
    ptr[items + 1] = lengths
    favorites = np.zeros((item_count, item_favorites.shape[1]), np.int8)
    favorites[items] = item_favorites
    return {
        **to_named_arrays("fine", SparseLists(np.cumsum(ptr), targets, weights)),
        "fine.channels": channels,
        "fine.affinities": affinities,
        "favourites": favorites,
    }


def _plan_ranges(index: CooccurrenceIndex, items: Int32Array, runner: TaskRunner) -> list[slice]:
    """Return slices of `items` that have a similar cost in `index`."""
    costs = np.append(0, np.cumsum(np.diff(index.item_ptr)[items] + _ITEM_COST))
    min_count = _MIN_RANGES_PER_WORKER * runner.worker_count if runner.executor else 1
    return split_evenly(costs, max(costs[-1] // _MAX_RANGE_COST + 1, min_count))


def _build_transition_range(
    shared_index: Shared[CooccurrenceIndex], extracts_index: bool, item_range: slice
) -> tuple[Array, ...]:
    index = shared_index.load()
    items = np.arange(item_range.start, item_range.stop, dtype=np.int32)
    visit_counts = np.diff(index.item_ptr)
    if extracts_index:
        index = extract_index(index, items)
    lists = build_transition_lists(index, items, visit_counts)
    return np.diff(lists.ptr), lists.items, lists.weights


def _build_wish_list_range(
    shared: Shared[tuple[WishListSources, Int32Array]], extracts_index: bool, item_range: slice
) -> tuple[Array, ...]:
    sources, all_items = shared.load()
    items = all_items[item_range]
    index = extract_index(sources.cooccurrences, items) if extracts_index else sources.cooccurrences
    self_weight = _SELF_VOTE_WEIGHT if sources.options.voting else 1.0
    favorites = vote_on_properties(sources.transitions, sources.properties, self_weight, items)
    text_lists = build_text_lists(sources.tokens, sources.popularity, items)
    # In the long tail, text matches replace the costlier search, which skips neutral terms.
    is_searched = (items < HEAD_ROW_COUNT) | (np.diff(text_lists.ptr) == 0)
    content_lists = build_content_lists(
        sources.content_index,
        sources.properties,
        sources.popularity,
        favorites * is_searched[:, None],
        _CONTENT_LIST_LENGTH,
    )
    affinity_lists = {
        Affinity.LEARNED: take_lists(sources.learned_lists, items),
        Affinity.TEXT: text_lists,
        Affinity.PERSON: build_person_lists(sources.records, items),
        Affinity.LINEAR: take_lists(sources.linear_lists, items),
    }
    ordered_lists = tuple(affinity_lists[channel] for channel in Affinity)
    lists, channels, affinities = build_fine_lists(
        index, sources.transitions, content_lists, ordered_lists, items
    )
    affinities[:, Affinity.TEXT] = compute_text_cosines(sources.tokens, lists, items)
    return np.diff(lists.ptr), lists.items, lists.weights, channels, affinities, favorites
