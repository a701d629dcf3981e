"""Applies a placement's rules, and a request's filter and exclusions, around a scorer."""

import difflib
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from yoda_stream.engine.boosts import apply_boosts
from yoda_stream.engine.catalog.item_table import ItemHashIndex, find_code
from yoda_stream.engine.catalog.view import CatalogView, ResolvedPlacement
from yoda_stream.engine.eligibility import TRIGGER_TIME, Constraints, find_first_active_conditions
from yoda_stream.engine.filtering import FilteredScoring
from yoda_stream.engine.selection import ListBatch, select_items
from yoda_stream.engine.sessions.updates import Snapshots
from yoda_stream.errors import InputError
from yoda_stream.kernels.array_types import Float32Array, Int32Array, RecordArray, UInt8Array
from yoda_stream.kernels.direct_call import create_direct_call
from yoda_stream.kernels.intrinsics import to_int64
from yoda_stream.kernels.jit import lean_kernel
from yoda_stream.kernels.json_lines import encode_lines, find_line_end
from yoda_stream.models.scorer import PINNED, Candidates, QueryBatch, Scorer
from yoda_stream.settings.filters import Clause, parse_filter
from yoda_stream.settings.strategies import UNPADDED_STRATEGIES

_NO_FILTER = np.empty(0, np.int64)
_NO_OFFSETS = np.empty(0, np.int64)
_NO_PRODUCTS = np.empty(0, np.int32)
_UNCONSTRAINED = {
    is_padded: Constraints(_NO_FILTER, _NO_PRODUCTS, _NO_PRODUCTS, is_padded, TRIGGER_TIME)
    for is_padded in (False, True)
}


class SelectionOptions(msgspec.Struct, frozen=True, gc=False):
    """What a request adds to its placement."""

    clauses: Sequence[Clause] = ()
    excluded_ids: Sequence[str] = ()
    now_ms: int | None = None
    """The time that pins are compared with; by default that of each list's trigger."""


def parse_request_filter(view: CatalogView, conditions: Mapping[str, Any] | None) -> list[Clause]:
    """Return the clauses of `conditions`; raise `InputError` if `view` cannot evaluate them."""
    if conditions is None:
        return []
    try:
        clauses = parse_filter(conditions)
    except ValueError as error:
        raise InputError(f"filter: {error}") from None
    known_names = view.items.attributes.columns
    for clause in clauses:
        if clause.name not in known_names:
            similar_names = difflib.get_close_matches(clause.name, known_names, n=1)
            hint = f"; did you mean {similar_names[0]!r}?" if similar_names else ""
            raise InputError(
                f"filter: no catalogue item has the attribute {clause.name!r:.80}{hint}"
            )
    return clauses


class ListSelector:
    """`prepare_batch` fixes the lists that the other methods then work on."""

    def __init__(self) -> None:
        self._filtering = FilteredScoring()
        self._call_select_items = create_direct_call(select_items)
        self._call_find_products = create_direct_call(_find_products)
        self._call_apply_boosts = create_direct_call(apply_boosts)

    def rebind_view(self, view: CatalogView) -> None:
        """Refer to `view` in place of the view of the latest batch, which is complete."""
        self.view = self._filtering.view = view

    def prepare_batch(
        self,
        snapshots: Snapshots,
        list_count: int,
        view: CatalogView,
        placement: ResolvedPlacement,
        options: SelectionOptions | None,
    ) -> None:
        """Prepare for the first `list_count` of `snapshots`, in `placement` of `view`.

        `options` apply to every list.
        """
        self.snapshots = snapshots
        self._list_count = list_count
        self.view = view
        self.placement = placement
        self._is_padded = placement.strategy not in UNPADDED_STRATEGIES
        clauses = placement.clauses
        excluded_ids = placement.excluded_ids
        now_ms = TRIGGER_TIME
        if options is not None:
            if options.clauses or len(options.excluded_ids):
                clauses = [*clauses, *options.clauses]
                excluded_ids = [*excluded_ids, *options.excluded_ids]
            now_ms = TRIGGER_TIME if options.now_ms is None else options.now_ms
        self.clauses = clauses
        # Only pins depend on the time.
        if not (clauses or excluded_ids or len(placement.rules.arrays.promotions)):
            self.constraints = _UNCONSTRAINED[self._is_padded]
            return
        matches = _NO_FILTER
        if clauses:
            self._filtering.select_matches(view, placement, clauses)
            matches = self._filtering.matches
        excluded_products = self._find_products(excluded_ids) if excluded_ids else _NO_PRODUCTS
        self.constraints = Constraints(
            matches, excluded_products, _NO_PRODUCTS, self._is_padded, now_ms
        )

    def fill_lists(
        self,
        scorer: Scorer,
        queries: QueryBatch,
        candidates: Candidates,
        start: int,
        stop: int,
        out: ListBatch,
    ) -> None:
        """Fill ranks `start` to `stop` of `out` from pins and `candidates`, then by backfill.

        `candidates` first receives those of `scorer` for `queries`, filtered and boosted.
        """
        self._queries = queries
        constraints = self.constraints
        is_filtered = len(constraints.matches) > 0
        if is_filtered or len(constraints.excluded_products):
            self._score_restricted(scorer, candidates)
        else:
            scorer.score_queries(queries, candidates)
        if self.placement.rules.has_boosts and queries.strategy != "recently_viewed":
            self.apply_boosts(candidates, adds_items=self._is_padded)
        if is_filtered and self._is_padded:
            self._select_padded_matches(candidates, start, stop, out)
        else:
            self._select_items(candidates, constraints, start, stop, out)

    def apply_boosts(self, candidates: Candidates, adds_items: bool) -> None:
        """Reorder `candidates` by the placement's boosts; with `adds_items`, add boosted ids."""
        rules = self.placement.rules
        if rules.has_boosts:
            self._call_apply_boosts(
                self.snapshots,
                self._list_count,
                candidates,
                self.view.products,
                rules.arrays,
                rules.conditions.boosts.array,
                rules.conditions.boost_masks,
                self.constraints.matches,
                adds_items,
            )

    def _select_padded_matches(
        self, candidates: Candidates, start: int, stop: int, out: ListBatch
    ) -> None:
        """Select under a filter, with backfill from its most popular matches."""
        constraints = self.constraints._replace(uses_rule_backfill=False)
        is_complete = True
        if self._may_run_out(candidates, stop):
            self._filtering.extend_candidates()
            product_ids, is_complete = self._filtering.find_popular_matches()
            constraints = constraints._replace(backfill_products=product_ids)
        self._select_items(candidates, constraints, start, stop, out)
        if is_complete:
            return
        # A pin ends a list that ran out, so it may hide that the list is short.
        last_sources = out.entries["source"][: self._list_count, stop - 1].tolist()
        if min(out.counts[: self._list_count].tolist()) < stop or PINNED in last_sources:
            product_ids, is_complete = self._filtering.find_more_matches()
            # Under a cap, the rules' backfill could scan the whole catalogue for one list.
            scans_rules = not is_complete and not self.placement.rules.rules.cap
            constraints = constraints._replace(
                backfill_products=product_ids, uses_rule_backfill=scans_rules
            )
            self._select_items(candidates, constraints, start, stop, out)

    def compute_boosts(self, codes: Int32Array) -> Float32Array:
        """Return the product of the boosts that each of `codes` has in the first list."""
        rules = self.placement.rules
        weights: Float32Array = rules.arrays.weights[codes]
        if len(masks := rules.conditions.boost_masks):
            is_active = masks & self.get_active_conditions() != 0
            weights *= rules.conditions.boosts.array[codes][:, is_active].prod(axis=1)
        return weights

    def get_active_conditions(self) -> int:
        """Return the mask of the conditional rules that apply to the first list."""
        return find_first_active_conditions(self.placement.rules.arrays, self.snapshots)

    def _select_items(
        self,
        candidates: Candidates,
        constraints: Constraints,
        start: int,
        stop: int,
        out: ListBatch,
    ) -> None:
        queries = self._queries
        self._call_select_items(
            self.snapshots,
            self._list_count,
            candidates,
            self.view.products,
            self.placement.rules.arrays,
            constraints,
            _NO_OFFSETS if queries.allows_repeats else queries.profile_ptr,
            queries.profile_cells,
            self.placement.excluded_kinds,
            start,
            stop,
            out,
        )

    def _find_products(self, ids: Sequence[str]) -> Int32Array:
        """Return the products of those item and group `ids` that the view knows."""
        view = self.view
        product_ids = np.empty(2 * len(ids), np.int32)
        text = encode_lines(ids)
        count = self._call_find_products(view.items.index, view.products.links, text, product_ids)
        return product_ids[:count]

    def _may_run_out(self, candidates: Candidates, top: int) -> bool:
        """Return False only if `candidates` surely fill a list of `top` without backfill."""
        rules = self.placement.rules.arrays
        if self._list_count > 1 or len(rules.limits) or len(rules.conditions):
            return True
        rejected_count = self.snapshots.rows["cells_end"].item(0) + len(rules.promotions)
        rejected_count += len(self.constraints.excluded_products)
        if not self._queries.allows_repeats:
            rejected_count += len(self._queries.profile_cells)
        return bool(candidates.counts.item(0) < top + rejected_count)

    def _score_restricted(self, scorer: Scorer, out: Candidates) -> None:
        """Score only the products that pass the filter and are not excluded."""
        queries = self._queries
        excluded_products = self.constraints.excluded_products
        # A copy of the mask would take time in proportion to the catalogue.
        was_eligible = queries.eligible[excluded_products]
        queries.eligible[excluded_products] = 0
        try:
            if len(self.constraints.matches):
                self._filtering.score_queries(scorer, queries, out)
            else:
                scorer.score_queries(queries, out)
        finally:
            queries.eligible[excluded_products] = was_eligible


@lean_kernel
def _find_products(
    item_index: ItemHashIndex, links: RecordArray, text: UInt8Array, product_ids: Int32Array
) -> int:
    """Fill `product_ids` for the item and group ids in `text`; return the count.

    `text` has lines of JSON, and `product_ids` room for two products for each. `links` is
    LINK[code]. An id that `item_index` lacks is skipped.
    """
    count = 0
    offset = to_int64(0)
    while offset < len(text):
        group = find_code(item_index, text, offset, True)
        member = to_int64(item_index.table[group].first_member)
        for code in (to_int64(find_code(item_index, text, offset, False)), member):
            if code:
                product_ids[count] = links[code].product
                count += 1
        offset = find_line_end(text, offset)
    return count
