"""`rules`: association rules as in Sarwar et al. 2000, section 3.1."""

from typing import NamedTuple

import numpy as np

from yoda_stream.common.progress import log
from yoda_stream.errors import ModelError
from yoda_stream.kernels.accumulators import DenseAccumulator, mark_touched
from yoda_stream.kernels.array_types import (
    Array,
    Float32Array,
    Int32Array,
    Int64Array,
    RecordArray,
    UInt8Array,
)
from yoda_stream.kernels.jit import lean_kernel
from yoda_stream.models.association_rules.mining import RuleLimitError, mine_rules
from yoda_stream.models.baskets import build_basket_matrix, compute_min_count
from yoda_stream.models.history import History
from yoda_stream.models.model import Model
from yoda_stream.models.scorer import (
    BROWSED_TOGETHER,
    Candidates,
    QueryBatch,
    Scorer,
    write_top_candidates,
)
from yoda_stream.settings.model import ModelSettings

MAX_RULES = 20_000_000
_DEFAULT_MAX_RULES = 1_000_000
_DEFAULT_MIN_SUPPORT = 2e-5


class _RuleTree(NamedTuple):
    rule_ptr: Int64Array
    rule_items: Int32Array
    confidences: Float32Array
    child_ptr: Int64Array
    children: Int32Array


class AssociationRulesScorer(Scorer):
    """Scores an item by the top confidence among rules whose antecedent the session contains."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        n_items = model.items.n_clicked
        children = model.require_array("children", np.int32, (None,), (0, n_items))
        rule_items = model.require_array("rule_items", np.int32, (None,), (0, n_items))
        n_nodes = n_items + len(children)
        self._tree = _RuleTree(
            model.require_offsets("rule_ptr", n_nodes, len(rule_items)),
            rule_items,
            model.require_array("confidences", np.float32, rule_items.shape, (0, 2)),
            model.require_offsets("child_ptr", n_nodes, len(children)),
            children,
        )
        self._scratch = (
            DenseAccumulator.allocate(n_items),
            np.zeros(n_items, np.uint8),
            np.zeros(n_nodes, np.int32),
        )

    @classmethod
    def fit(cls, history: History, settings: ModelSettings) -> dict[str, Array]:
        """Mine `history` under `settings.rules`. An unset support doubles until the rules fit."""
        options = settings.rules
        baskets = build_basket_matrix(history)
        min_count = compute_min_count(options.support or _DEFAULT_MIN_SUPPORT, history.n_sessions)
        limit = MAX_RULES if options.support else _DEFAULT_MAX_RULES
        while True:
            try:
                arrays = mine_rules(baskets, min_count, options.confidence, options.length, limit)
            except RuleLimitError:
                if options.support:
                    raise ModelError(
                        f"model.rules.support = {options.support:g} is {min_count} of"
                        f" {history.n_sessions:,} sessions, which gives too many rules to mine;"
                        " raise it, unset it, or lower model.rules.length"
                    ) from None
                min_count *= 2
            else:
                n_rules = len(arrays["rule_items"])
                log.info("%s rules, each from %d or more sessions", f"{n_rules:,}", min_count)
                return arrays

    def _fill_candidates(self, queries: QueryBatch, out: Candidates) -> None:
        _apply_rules(
            queries.ptr,
            queries.cells,
            self._tree,
            *self._scratch,
            queries.eligible,
            queries.allows_repeats,
            out,
        )


@lean_kernel
def _apply_rules(
    ptr: Int64Array,
    cells: RecordArray,
    tree: _RuleTree,
    accumulator: DenseAccumulator,
    is_query_item: UInt8Array,
    nodes: Int32Array,
    eligible: UInt8Array,
    allows_repeats: bool,
    out: Candidates,
) -> None:
    """For each query, traverse breadth-first the nodes of `tree` whose items it contains."""
    for query in range(len(ptr) - 1):
        query_cells = cells[ptr[query] : ptr[query + 1]]
        n_query_items = 0
        for index in range(len(query_cells)):
            query_item = query_cells[index].item
            if query_item < len(is_query_item) and not is_query_item[query_item]:
                nodes[n_query_items] = query_item
                is_query_item[query_item] = 1
                n_query_items += 1
        n_nodes = n_query_items
        n_visited = 0
        n_touched = 0
        while n_visited < n_nodes:
            node = nodes[n_visited]
            n_visited += 1
            for rule in range(tree.rule_ptr[node], tree.rule_ptr[node + 1]):
                item = tree.rule_items[rule]
                if tree.confidences[rule] > accumulator.scores[item]:
                    n_touched = mark_touched(accumulator, n_touched, item)
                    accumulator.scores[item] = tree.confidences[rule]
            for child in range(tree.child_ptr[node], tree.child_ptr[node + 1]):
                if is_query_item[tree.children[child]]:
                    nodes[n_nodes] = len(is_query_item) + child
                    n_nodes += 1
        for item in nodes[:n_query_items]:
            is_query_item[item] = 0
        write_top_candidates(
            accumulator,
            n_touched,
            query_cells,
            eligible,
            allows_repeats,
            1.0,
            BROWSED_TOGETHER,
            out,
            query,
        )
