"""From session snapshots to lists: the steps around a scorer, and the buffers that they reuse."""

import msgspec
import numpy as np

from yoda_stream.domain.feature_matrix import CELL
from yoda_stream.engine.catalog.view import CatalogView, ResolvedPlacement
from yoda_stream.engine.item_order import find_scorable_products, order_items
from yoda_stream.engine.list_selector import ListSelector, SelectionOptions
from yoda_stream.engine.profiles.cells import NO_PROFILES, ProfileBatch
from yoda_stream.engine.queries import write_queries
from yoda_stream.engine.selection import ListBatch
from yoda_stream.engine.sessions.store import MAX_BATCH_SIZE
from yoda_stream.engine.sessions.updates import Snapshots
from yoda_stream.kernels.array_types import Int64Array
from yoda_stream.kernels.direct_call import create_direct_call
from yoda_stream.limits import MAX_RANKED_ITEMS, MAX_SESSION_EVENTS, MAX_TOP
from yoda_stream.models.scorer import NO_CANDIDATE_IDS, NO_CLUSTER, Candidates, QueryBatch
from yoda_stream.models.strategies.context import keep_context_cells

DEFAULT_CANDIDATE_COUNT = 96
_WIDE_CANDIDATE_COUNT = 256
_HEAD_LENGTH = DEFAULT_CANDIDATE_COUNT // 2
_CONTEXT_STRATEGIES = ("bought_together", "similar")


class PageContext(msgspec.Struct, frozen=True, gc=False):
    """What read requests add to their snapshots."""

    options: SelectionOptions
    is_marked: bool = False
    """Whether the snapshots' cells on screen are marked. If not, each trigger is on screen."""
    ranked_codes: Int64Array | None = None
    """If given, the list is exactly these distinct items, reordered."""


class Ranker:
    """Ranks snapshots. Its latest results are in `queries`, `candidates` and `lists`."""

    def __init__(self) -> None:
        self._offsets = np.zeros(MAX_BATCH_SIZE + 1, np.int64)
        self._cells = np.empty(MAX_BATCH_SIZE * 2 * MAX_SESSION_EVENTS, CELL)
        self._default_candidates = Candidates.allocate(MAX_BATCH_SIZE, DEFAULT_CANDIDATE_COUNT)
        self._wide_candidates = Candidates.allocate(MAX_BATCH_SIZE, _WIDE_CANDIDATE_COUNT)
        self.queries = QueryBatch(self._offsets[:1], self._cells[:0], np.empty(0, np.uint8), False)
        self.selector = ListSelector()
        self.candidates = self._default_candidates
        self._top_lists = ListBatch.allocate(MAX_BATCH_SIZE, MAX_TOP)
        self._ranked_candidates = Candidates.allocate(1, MAX_RANKED_ITEMS)
        self._ranked_list = ListBatch.allocate(1, MAX_RANKED_ITEMS)
        self.lists = self._top_lists
        self._find_scorable_products = create_direct_call(find_scorable_products)
        self._keep_context_cells = create_direct_call(keep_context_cells)
        self._order_items = create_direct_call(order_items)
        self._write_queries = create_direct_call(write_queries)

    def rank_snapshots(
        self,
        snapshots: Snapshots,
        list_count: int,
        view: CatalogView,
        placement: ResolvedPlacement,
        top: int,
        page: PageContext | None = None,
        profiles: ProfileBatch = NO_PROFILES,
    ) -> None:
        """Fill `lists` with up to `top` items each.

        They are for the first `list_count` of `snapshots`, in `placement` of `view`. `page` applies
        to every snapshot, and `profiles` has the profile of each, or of none. The snapshots' cells
        of the items on screen are marked.
        """
        selector = self.selector
        selector.prepare_batch(
            snapshots, list_count, view, placement, page.options if page else None
        )
        products = view.products
        offsets = self._offsets[: list_count + 1]
        strategy = placement.strategy
        uses_basket = strategy == "bought_together"
        is_marked = page is not None and page.is_marked
        cell_count = self._write_queries(
            snapshots, is_marked, products.links, products.marks, offsets, self._cells
        )
        if strategy in _CONTEXT_STRATEGIES:
            cell_count = self._keep_context_cells(offsets, self._cells, uses_basket)
        queries = QueryBatch(
            offsets,
            self._cells[:cell_count],
            placement.rules.eligible,
            placement.allows_repeats,
            profiles.ptr,
            profiles.cells,
            NO_CANDIDATE_IDS,
            strategy,
            placement.objective,
        )
        self.queries = queries
        if page and page.ranked_codes is not None:
            self._rank_given_items(view, placement, page.ranked_codes)
            return
        scorer = view.scorer.get_strategy_scorer(strategy)
        self.lists = self._top_lists
        # The order of candidates depends on their number, so a rank always uses the same width,
        # whatever `top` is: a shorter list is then a prefix of a longer one. `cap` and `same`
        # rules reject many candidates, so with them every rank uses the wide buffer.
        head_length = 0 if len(placement.rules.arrays.limits) else min(top, _HEAD_LENGTH)
        if head_length:
            self.candidates = self._default_candidates
            selector.fill_lists(scorer, queries, self.candidates, 0, head_length, self.lists)
        if top > head_length:
            self.candidates = self._wide_candidates
            selector.fill_lists(scorer, queries, self.candidates, head_length, top, self.lists)

    def clear_lists(self, list_count: int) -> None:
        """Make the first `list_count` of `lists` empty, and without clusters."""
        self.candidates = self._default_candidates
        self.lists = self._top_lists
        self.candidates.clusters[:list_count] = NO_CLUSTER
        self.lists.counts[:list_count] = 0

    def _rank_given_items(
        self, view: CatalogView, placement: ResolvedPlacement, codes: Int64Array
    ) -> None:
        self.candidates = candidates = self._ranked_candidates
        self.lists = self._ranked_list
        weights = placement.rules.arrays.weights
        product_ids = np.empty(len(codes), np.int32)
        if count := self._find_scorable_products(view.products, weights, codes, product_ids):
            queries = self.queries._replace(allows_repeats=True, candidate_ids=product_ids[:count])
            self.queries = queries
            view.scorer.get_strategy_scorer(placement.strategy).score_queries(queries, candidates)
            self.selector.apply_boosts(candidates, adds_items=False)
        else:
            candidates.counts[:] = 0
            candidates.clusters[:] = NO_CLUSTER
        keys = np.empty_like(codes)
        row_count = view.model_row_count
        self._order_items(view.products, weights, row_count, codes, candidates, keys, self.lists)
