"""Explains recommendations and clusters from the scoring tables and a query's scratch."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from yoda_stream.domain.feature_matrix import NO_ITEM
from yoda_stream.kernels.array_types import Int32Array, RecordArray
from yoda_stream.kernels.sparse_lists import DECODED, clear_accumulator
from yoda_stream.models.scorer import ClusterSummary, Reason
from yoda_stream.models.yoda.serving.classification import classify_session
from yoda_stream.models.yoda.serving.cold_start import get_cached_span
from yoda_stream.models.yoda.serving.source_lists import (
    SourceList,
    compute_repeat_score,
    compute_revisit_score,
    get_cluster_lists,
    get_item_lists,
    get_past_list,
    get_source_list,
)
from yoda_stream.models.yoda.serving.state import ServingState
from yoda_stream.models.yoda.serving.tables import LEADING_ITEMS, MAX_SESSION_ITEMS, Query

TokenGetter = Callable[[int], Sequence[str]]
"""Returns the names of the top tokens of an item id."""
_Contributions = dict[int, dict[int, float]]
"""For each candidate, the retrieval score from each contributor: an item or a cluster."""
_Source = tuple[_Contributions, int, SourceList]
"""Where to add the entries of a list, its contributor, and the list."""

_SUMMARY_ITEM_COUNT = 12
_SUMMARY_TOKEN_COUNT = 4


def explain_items(
    query: Query, state: ServingState, get_tokens: TokenGetter, ids: Sequence[int]
) -> list[Reason]:
    """Split the retrieval score of each of `ids` among the items and clusters of `query`.

    `query` must be the last one scored with `state`. `get_tokens` supplies the property values.
    """
    tables = state.tables
    scratch = state.scratch
    cold_start = state.get_cold_start_index()
    live_items = query.cells["item"][query.cells["previous"] == NO_ITEM][::-1].tolist()
    past_items = scratch.past.rows["item"][: scratch.past.totals["item_count"][0]].tolist()
    session_items = (past_items if query.is_for_you else live_items)[:MAX_SESSION_ITEMS]
    leading_items = session_items[:LEADING_ITEMS]
    by_item: _Contributions = {item: defaultdict(float) for item in ids}
    by_cluster: _Contributions = {item: defaultdict(float) for item in ids}
    own_scores = [(item, compute_repeat_score(rank)) for rank, item in enumerate(session_items)]
    sources: list[_Source] = []
    for rank, item in enumerate(leading_items):
        span = get_cached_span(cold_start, item)
        recency = scratch.recency.item(rank)
        item_lists = get_item_lists(tables, cold_start, span, item, rank, recency, query.is_for_you)
        sources += [(by_item, item, source) for source in item_lists]
    if query.is_for_you or len(query.profile):
        past = scratch.past
        max_score = past.totals["max_score"].item(0)
        for item, score in zip(past_items, past.scores.tolist(), strict=False):
            own_scores.append((item, compute_revisit_score(score, max_score)))
        rows = past.sources[: past.totals["source_count"].item(0)].tolist()
        for row, weight in zip(rows, past.source_weights.tolist(), strict=False):
            source = get_past_list(tables, past_items[row], weight, query.is_for_you)
            sources.append((by_item, past_items[row], source))
    memberships = scratch.memberships.tolist()
    for cluster, membership in zip(scratch.clusters.tolist(), memberships, strict=True):
        cluster_lists = get_cluster_lists(tables, cluster, membership)
        sources += [(by_cluster, cluster, source) for source in cluster_lists]
    for item, score in own_scores:
        if item in by_item:
            by_item[item][item] += score
    _add_contributions(sources, ids)

    leading_tokens = {item: get_tokens(item) for item in leading_items}
    all_tokens = set().union(*leading_tokens.values())
    reasons = []
    for item in ids:
        total_score = sum(by_item[item].values()) + sum(by_cluster[item].values()) or 1.0
        session_tokens = all_tokens
        if item in leading_tokens:
            others = [tokens for other, tokens in leading_tokens.items() if other != item]
            session_tokens = set().union(*others)
        fractions = _rank_fractions(by_item[item], total_score)
        reasons.append(
            Reason(
                clicks=[pair for pair in fractions if pair[0] in live_items],
                past_items=[pair for pair in fractions if pair[0] not in live_items],
                clusters=_rank_fractions(by_cluster[item], total_score),
                properties=[token for token in get_tokens(item) if token in session_tokens],
            )
        )
    return reasons


def compute_similarities(cells: RecordArray, state: ServingState) -> list[tuple[int, float]]:
    """Return (cluster, similarity) for `cells` and the broad clusters of `state`, best first."""
    tables = state.tables
    accumulator = state.scratch.classification
    slot_count = classify_session(
        cells, tables.cell_index, tables.plane_weights, state.scratch.lanes, accumulator
    )
    clusters = accumulator.items[1:slot_count].tolist()
    similarities = accumulator.sums[1:slot_count].tolist()
    clear_accumulator(accumulator, slot_count)
    return _rank_fractions(dict(zip(clusters, similarities, strict=True)), 1)


def summarize_clusters(
    sizes: Int32Array, state: ServingState, get_tokens: TokenGetter
) -> list[ClusterSummary]:
    """Summarize the broad clusters of `state`, whose session counts are `sizes`.

    Favorite PVs are projections without names, so `get_tokens` of their best matches names them.
    """
    summaries = []
    for cluster, size in enumerate(sizes.tolist()):
        browsed = _decode_entries(get_source_list(state.tables.broad, cluster, 1))
        wish_list = [item for item, _ in browsed[:_SUMMARY_ITEM_COUNT]]
        matches = _decode_entries(get_source_list(state.tables.broad_content, cluster, 1))
        votes: dict[str, float] = defaultdict(float)
        for item, weight in matches:
            for token in get_tokens(item):
                votes[token] += weight
        favorites = sorted(votes, key=lambda token: -votes[token])[:_SUMMARY_TOKEN_COUNT]
        summaries.append(ClusterSummary(cluster, size, favorites, wish_list))
    return summaries


def _add_contributions(sources: Sequence[_Source], ids: Sequence[int]) -> None:
    """Add the entries for `ids` in the list of each of `sources` to its contributions."""
    if not ids:
        return
    lists = [source for _, _, source in sources]
    spans = [slice(*source.span) for source in lists]
    items = np.concatenate([each.items[span] for each, span in zip(lists, spans, strict=True)])
    codes = np.concatenate([each.weights[span] for each, span in zip(lists, spans, strict=True)])
    sorted_ids = np.array(sorted(ids), items.dtype)
    (entries,) = (sorted_ids.take(sorted_ids.searchsorted(items), mode="clip") == items).nonzero()
    ends = np.array([span.stop - span.start for span in spans]).cumsum()
    for index, item, weight in zip(
        ends.searchsorted(entries, "right").tolist(),
        items[entries].tolist(),
        DECODED[codes[entries]].tolist(),
        strict=True,
    ):
        contributions, contributor, source = sources[index]
        contributions[item][contributor] += weight * float(source.scale)


def _decode_entries(source: SourceList) -> list[tuple[int, float]]:
    """Return the items of `source` with their scaled weights."""
    entries = slice(*source.span)
    weights = DECODED[source.weights[entries]].astype(float) * float(source.scale)
    return list(zip(source.items[entries].tolist(), weights.tolist(), strict=True))


def _rank_fractions(weights: dict[int, float], total: float) -> list[tuple[int, float]]:
    """Return the keys of the positive `weights` with their fraction of `total`, largest first."""
    keys = sorted(weights, key=weights.__getitem__, reverse=True)
    return [(key, weights[key] / total) for key in keys if weights[key] > 0]
