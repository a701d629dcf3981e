"""The kernel that replays held-out sessions, and stores their queries as labeled examples."""

from typing import NamedTuple

import numpy as np

from yoda_stream.domain.feature_matrix import CART, PURCHASE, VIEW, add_event, is_same_basket
from yoda_stream.kernels.array_types import (
    BoolArray,
    Float32Array,
    Int32Array,
    Int64Array,
    RecordArray,
    UInt8Array,
)
from yoda_stream.kernels.jit import inline, lean_kernel
from yoda_stream.kernels.simd import Vector, load_vector, minimum, store_vector
from yoda_stream.models.item_stats import UINT8_SCALE
from yoda_stream.models.persons import SessionLinks, build_profile
from yoda_stream.models.yoda.schema import Horizon, Target
from yoda_stream.models.yoda.serving.cold_start import ColdStartIndex
from yoda_stream.models.yoda.serving.feature_layout import N_CONTEXT, N_FEATURES, N_PAST_FEATURES
from yoda_stream.models.yoda.serving.features import compute_features
from yoda_stream.models.yoda.serving.tables import (
    CANDIDATE_OFFSET,
    PAST_CANDIDATE_OFFSET,
    Query,
    QueryScratch,
    ScoringTables,
)
from yoda_stream.models.yoda.training.optimizer import TrainingExamples

_CART_LABEL = 0.5  # Relative to a purchase. Carts are commoner, and say much the same.
_ONLY_VIEWED = 1 << VIEW


class Replay(NamedTuple):
    """A history whose sessions from `first_session` on are held out."""

    event_ptr: Int64Array
    events: RecordArray  # Profiles are built from these.
    links: SessionLinks
    first_session: int
    order: int  # of the Feature Matrices
    cells: RecordArray  # CELL scratch for the longest session
    profile: RecordArray  # PROFILE_CELL scratch


class Scenario(NamedTuple):
    """The held-out events under one assignment of ids to model rows."""

    row_ids: Int64Array
    events: RecordArray
    eligible: UInt8Array


@lean_kernel
def collect_examples(
    replay: Replay,
    scenario: Scenario,
    is_target: BoolArray,
    allows_repeats: bool,
    tables: ScoringTables,
    cold_start: ColdStartIndex,
    scratch: QueryScratch,
    examples: TrainingExamples,
) -> None:
    """Append to `examples` the query before each event of `scenario` that is True in `is_target`.

    Before a session's first event, that is a query for the next visit, if `replay` has a profile.
    `allows_repeats` is as in `Query`, and `tables`, `cold_start` and `scratch` are as in
    `compute_features`.
    """
    limit = examples.features.shape[1]
    base = replay.event_ptr[replay.first_session]
    for session in range(replay.first_session, len(replay.event_ptr) - 1):
        start = replay.event_ptr[session] - base
        events = scenario.events[start : replay.event_ptr[session + 1] - base]
        if not _has_target(is_target[start : start + len(events)]):
            continue
        size = build_profile(session, replay.event_ptr, replay.events, replay.links, replay.profile)
        profile = replay.profile[:size]
        for index in range(size):
            profile[index].item = scenario.row_ids[profile[index].item]
        cell_count = 0
        for index in range(len(events)):
            if index:
                cell_count = add_event(replay.cells, cell_count, events, index - 1, replay.order)
            is_full = examples.totals[0].example_count == len(examples.features)
            if is_full or not is_target[start + index] or not (index or size):
                continue
            cells = replay.cells[:cell_count]
            query = Query(cells, profile, index == 0, scenario.eligible, allows_repeats)
            count = compute_features(query, scratch.items[:0], limit, tables, cold_start, scratch)
            _append_example(query, events[index:], scratch.items[:count], scratch, examples)


@inline
def _has_target(is_target: BoolArray) -> bool:
    has_target = False
    for value in is_target:
        has_target |= value
    return has_target


@inline
def _add_label(item: int, weight: float, candidates: Int32Array, labels: Float32Array) -> None:
    for row, candidate in enumerate(candidates):
        if candidate == item:
            labels[row] += weight


@inline
def _normalize_labels(labels: Float32Array, total_weight: float) -> bool:
    """Limit the sum of `labels`, retrieved or not, to 1; return whether any is positive."""
    is_labeled = False
    for row in range(len(labels)):
        labels[row] /= max(total_weight, 1)
        is_labeled |= labels[row] > 0
    return is_labeled


@inline
def _write_click_labels(events: RecordArray, candidates: Int32Array, labels: Float32Array) -> bool:
    """Label the items of `events` by 1 / position ** 2. Order lines share a position."""
    position = 1
    total_weight = 0.0
    for index in range(len(events)):
        if index and not is_same_basket(events, index):
            position += 1
        total_weight += 1 / position**2
        _add_label(events[index].item, 1 / position**2, candidates, labels)
    return _normalize_labels(labels, total_weight)


@inline
def _write_purchase_labels(
    cells: RecordArray, events: RecordArray, candidates: Int32Array, labels: Float32Array
) -> bool:
    """Label the items that `events` cart or buy, unless `cells` has carted or bought them."""
    total_weight = 0.0
    for index in range(len(events)):
        event = events[index]
        if event.kind != CART and event.kind != PURCHASE:
            continue
        is_decided = False
        for cell_index in range(len(cells)):
            cell = cells[cell_index]
            is_decided |= cell.item == event.item and cell.kinds != _ONLY_VIEWED
        if not is_decided:
            weight = _CART_LABEL if event.kind == CART else 1.0
            total_weight += weight
            _add_label(event.item, weight, candidates, labels)
    return _normalize_labels(labels, total_weight)


@inline
def _quantize_inputs(values: Vector) -> Vector:
    return minimum(values, 1) * UINT8_SCALE + 0.5


@inline
def _append_example(
    query: Query,
    later_events: RecordArray,
    candidates: Int32Array,
    scratch: QueryScratch,
    examples: TrainingExamples,
) -> None:
    """Append `query`, whose features are in `scratch`, if `later_events` label a candidate."""
    totals = examples.totals[0]
    example = totals.example_count
    clicks = later_events[: len(later_events) if query.is_for_you else 1]
    click_labels = examples.labels[Target.CLICK.value, example]
    purchase_labels = examples.labels[Target.PURCHASE.value, example]
    has_click = _write_click_labels(clicks, candidates, click_labels)
    has_purchase = _write_purchase_labels(query.cells, later_events, candidates, purchase_labels)
    if not (has_click or has_purchase):
        return  # Its labels are still 0, so the next example can take its index.
    features = examples.features[example]
    for offset in range(0, len(candidates) * N_FEATURES, N_FEATURES):
        values = load_vector(scratch.features, CANDIDATE_OFFSET + offset, N_FEATURES)
        store_vector(features, offset, _quantize_inputs(values))
    if scratch.past.totals[0].item_count:
        past_features = examples.past_features[totals.past_count]
        for offset in range(0, len(candidates) * N_PAST_FEATURES, N_PAST_FEATURES):
            past = load_vector(
                scratch.past_features, PAST_CANDIDATE_OFFSET + offset, N_PAST_FEATURES
            )
            store_vector(past_features, offset, _quantize_inputs(past))
        examples.past_indexes[example] = totals.past_count
        totals.past_count += 1
    context = load_vector(scratch.context, 0, N_CONTEXT)
    store_vector(examples.context[example], 0, _quantize_inputs(context))
    examples.candidate_counts[example] = len(candidates)
    horizon = Horizon.NEXT_VISIT if query.is_for_you else Horizon.SESSION
    examples.horizons[example] = np.uint8(horizon.value)
    totals.example_count += 1
