"""`BatchRanker`: runs `rank_queries` on a serving state, with the policy that a batch asks for."""

from yoda_stream.kernels.array_types import Float32Array
from yoda_stream.kernels.direct_call import create_direct_call
from yoda_stream.models.scorer import Candidates, QueryBatch
from yoda_stream.models.yoda.schema import Horizon, Target
from yoda_stream.models.yoda.serving.ranking import RankingPolicy, rank_queries
from yoda_stream.models.yoda.serving.state import ServingState
from yoda_stream.models.yoda.serving.tables import allocate_aligned


class BatchRanker:
    """Ranks from `state`, and keeps each policy until that changes.

    Args:
        heads: The aggregator's weights, by horizon, target and whether there are trends.
        default_price: The price of an item that has none.
        cold_start_fraction: The quota of cold-start items.
        model_row_count: The first id that was added after training.
    """

    def __init__(
        self,
        state: ServingState,
        heads: Float32Array,
        default_price: float,
        cold_start_fraction: float,
        model_row_count: int,
    ) -> None:
        self._state = state
        self._heads = allocate_aligned(heads.size).reshape(heads.shape)
        self._heads[:] = heads
        self._default_price = default_price
        self._cold_start_fraction = cold_start_fraction
        self._model_row_count = model_row_count
        self._policies: dict[tuple[object, ...], RankingPolicy] = {}
        self._cold_start = state.get_cold_start_index()
        self._revision = state.revision
        self._rank_queries = create_direct_call(rank_queries)

    def rank_batch(self, queries: QueryBatch, out: Candidates) -> None:
        """Write to `out` what `rank_queries` gives for `queries`."""
        state = self._state
        key = queries.strategy, queries.objective, queries.allows_repeats
        policy = self._policies.get(key)
        if (
            not policy
            or policy.eligible is not queries.eligible
            or state.revision != self._revision
        ):
            state.reserve_ids(len(queries.eligible))
            if state.revision != self._revision:
                self._revision = state.revision
                self._cold_start = state.get_cold_start_index()
                self._policies.clear()
            policy = self._policies.get(key) or self._build_policy(queries)
            policy = policy._replace(eligible=queries.eligible)
            self._policies[key] = policy
        self._rank_queries(
            queries.ptr,
            queries.cells,
            queries.profile_ptr,
            queries.profile_cells,
            queries.candidate_ids,
            policy,
            state.tables,
            self._cold_start,
            state.scratch,
            out,
        )

    def _build_policy(self, queries: QueryBatch) -> RankingPolicy:
        target = Target.CLICK if queries.objective == "click" else Target.PURCHASE
        trend_index = int(self._state.has_trends)
        unclicked_logit, added_logit = self._state.compute_cold_start_logits()
        return RankingPolicy(
            next_weights=self._heads[Horizon.SESSION, target, trend_index],
            for_you_weights=self._heads[Horizon.NEXT_VISIT, target, trend_index],
            is_for_you=queries.strategy == "for_you",
            eligible=queries.eligible,
            allows_repeats=queries.allows_repeats,
            is_weighted_by_price=queries.objective == "revenue",
            default_price=self._default_price,
            cold_start_fraction=self._cold_start_fraction,
            unclicked_logit=unclicked_logit,
            added_logit=added_logit,
            model_row_count=self._model_row_count,
        )
