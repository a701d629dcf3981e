"""Applying boosts to a scorer's candidates."""

from yoda_stream.engine.catalog.products import ProductIndex
from yoda_stream.engine.catalog.promotions import UNPINNED
from yoda_stream.engine.catalog.rules import RuleArrays
from yoda_stream.engine.eligibility import (
    find_active_conditions,
    find_allowed_variant,
    resolve_promotions,
)
from yoda_stream.engine.sessions.updates import Snapshots
from yoda_stream.kernels.array_types import Float32Array, Int64Array
from yoda_stream.kernels.intrinsics import to_int64
from yoda_stream.kernels.jit import inline, lean_kernel
from yoda_stream.models.scorer import BOOSTED, Candidates
from yoda_stream.settings.rules import MAX_BOOST

_MIN_BEST_SCORE = 0.01
_MAX_BEST_SCORE = 0.999
_PROMOTED_ODDS_FRACTION = 2 / MAX_BOOST
"""A promoted item has at least this fraction of the best odds, so the largest boost ranks first."""


@inline
def _multiply_odds(score: float, weight: float) -> float:
    return score * weight / (1 - score + score * weight)


@inline
def _compute_boost(
    rules: RuleArrays, boosts: Float32Array, boost_masks: Int64Array, active_mask: int, code: int
) -> float:
    """Return the weight of `code` under `rules`, times its `boosts` whose mask is active."""
    weight: float = rules.weights[code]
    for column in range(len(boost_masks)):
        if boost_masks[column] & active_mask:
            weight *= boosts[code, column]
    return weight


@inline
def _insert_candidate(
    candidates: Candidates, query: int, rank: int, product: int, score: float, source: int
) -> None:
    """Insert `product` among the first `rank` candidates of `query`, overwriting the next one."""
    ids = candidates.ids[query]
    scores = candidates.scores[query]
    sources = candidates.sources[query]
    while rank and scores[rank - 1] < score:
        ids[rank] = ids[rank - 1]
        scores[rank] = scores[rank - 1]
        sources[rank] = sources[rank - 1]
        rank -= 1
    ids[rank] = product
    scores[rank] = score
    sources[rank] = source


@lean_kernel
def apply_boosts(
    snapshots: Snapshots,
    list_count: int,
    candidates: Candidates,
    products: ProductIndex,
    rules: RuleArrays,
    boosts: Float32Array,
    boost_masks: Int64Array,
    matches: Int64Array,
    adds_items: bool,
) -> None:
    """Multiply each candidate's odds by its weight, which keeps scores in 0-1, and sort again.

    Args:
        snapshots: The sessions, one for each list.
        list_count: The number of lists.
        candidates: Updated in place.
        products: The variants of each product.
        rules: The placement's rules.
        boosts: float32[code, column], the weights under conditional rules.
        boost_masks: int64[column], the condition mask of each column of `boosts`.
        matches: A bitmap of the codes that pass the filter; empty if there is none.
        adds_items: Whether an item boosted by id is added if it is not a candidate.
    """
    marks = products.marks
    promotions = rules.promotions
    width = candidates.ids.shape[1]
    for query in range(list_count):
        active_mask = find_active_conditions(rules, snapshots, query)
        resolve_promotions(products, rules, matches, active_mask, to_int64(0))
        for index in range(len(promotions) - 1, -1, -1):  # Of two variants, the stronger wins.
            if promotions[index].variant and promotions[index].position == UNPINNED:
                marks[products.links[promotions[index].variant].product] = promotions[index].variant

        count = candidates.counts[query]
        best_score = candidates.scores[query, 0] if count else 0
        best_score = min(max(best_score, _MIN_BEST_SCORE), _MAX_BEST_SCORE)
        min_promoted_score = _multiply_odds(best_score, _PROMOTED_ODDS_FRACTION)
        for index in range(count):
            product = candidates.ids[query, index]
            score = candidates.scores[query, index]
            code = rules.default_variants[product]
            if marks[product]:
                code = marks[product]
                marks[product] = 0
                score = max(score, min_promoted_score)
            elif len(matches):
                code = find_allowed_variant(products, rules, matches, active_mask, product)
            weight = _compute_boost(rules, boosts, boost_masks, active_mask, code)
            if weight != 1 and weight != 0:
                score = _multiply_odds(score, weight)
            source = candidates.sources[query, index]
            _insert_candidate(candidates, query, index, product, score, source)

        for index in range(len(promotions)):
            product = products.links[promotions[index].variant].product
            code = marks[product]
            marks[product] = 0
            if code and adds_items:
                weight = _compute_boost(rules, boosts, boost_masks, active_mask, code)
                score = _multiply_odds(min_promoted_score, weight)
                if count < width or candidates.scores[query, width - 1] < score:
                    count = min(count + 1, width)
                    _insert_candidate(candidates, query, count - 1, product, score, BOOSTED)
        candidates.counts[query] = count
