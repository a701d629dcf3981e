"""Level-wise mining of association rules with one consequent, by sparse matrix products.

Antecedents form a tree. Node `i` below `n_items` is the antecedent `{i}`. Entry `j` of `children`
is node `n_items + j`: its parent's items plus one item with a higher row.
"""

from typing import Any

import numpy as np

from yoda_stream.kernels.array_types import (
    Array,
    Int32Array,
)

_COUNTS_PER_CHUNK = 4_000_000
_COUNTS_PER_RULE = 200  # Long baskets can make even a few rules costly to count.
_TOLERANCE = 1e-9


class RuleLimitError(Exception):
    """Mining would exceed the limit on rules or on counting work."""


def mine_rules(
    baskets: Any, min_count: int, min_confidence: float, max_length: int | None, limit: int
) -> dict[str, Array]:
    """Return the rules that hold in at least `min_count` rows of the CSR array `baskets`.

    Each has at least `min_confidence`, and at most `max_length` antecedent items unless that is
    `None`. An antecedent is not extended by an item that all its baskets contain, since that only
    repeats rules with the same confidence. Raises `RuleLimitError` once rules and antecedents
    together exceed `limit`.
    """
    baskets = baskets.multiply(baskets.sum(axis=0) >= min_count).tocsr()
    baskets.eliminate_zeros()
    buyers = baskets.T.tocsr()
    sizes = np.diff(baskets.indptr)
    antecedents = np.arange(baskets.shape[1], dtype=np.int32)[:, None]
    costs = buyers @ sizes.astype(np.float64)
    cost_per_basket = costs / np.diff(buyers.indptr).clip(1)
    count_budget = _COUNTS_PER_RULE * limit + costs.sum()
    empty = np.empty(0, np.int32)
    levels: list[tuple[Array, ...]] = [(empty, empty, empty, empty, empty)]
    while len(antecedents):
        count_budget -= costs.sum()
        if count_budget < 0:
            raise RuleLimitError
        extended = []
        extended_costs = []
        chunk_starts = np.flatnonzero(np.diff(np.cumsum(costs) // _COUNTS_PER_CHUNK)) + 1
        for chunk in np.split(antecedents, chunk_starts):
            node, item, joint_count, support = _count_extensions(baskets, buyers, chunk, min_count)
            is_rule = joint_count >= min_confidence * support - _TOLERANCE
            is_extended = (
                (item > chunk[node, -1]) & (joint_count < support) & (chunk.shape[1] != max_length)
            )
            limit -= int(is_rule.sum() + is_extended.sum())
            if limit < 0:
                raise RuleLimitError
            levels.append(
                (
                    np.bincount(node[is_rule], minlength=len(chunk)),
                    item[is_rule],
                    (joint_count / support)[is_rule].astype(np.float32),
                    np.bincount(node[is_extended], minlength=len(chunk)),
                    item[is_extended],
                )
            )
            extended.append(np.column_stack([chunk[node[is_extended]], item[is_extended]]))
            extended_costs.append(joint_count[is_extended] * cost_per_basket[item[is_extended]])
        antecedents = np.concatenate(extended)
        costs = np.concatenate(extended_costs)
    n_rules, items, confidences, n_children, children = map(
        np.concatenate, zip(*levels, strict=True)
    )
    return {
        "rule_ptr": np.cumulative_sum(n_rules, dtype=np.int64, include_initial=True),
        "rule_items": items.astype(np.int32),
        "confidences": confidences.astype(np.float32),
        "child_ptr": np.cumulative_sum(n_children, dtype=np.int64, include_initial=True),
        "children": children.astype(np.int32),
    }


def _count_extensions(
    baskets: Any, buyers: Any, antecedents: Int32Array, min_count: int
) -> tuple[Array, Array, Array, Array]:
    """Return antecedent index, added item, joint basket count, and antecedent basket count."""
    supporters = buyers[antecedents[:, 0]]
    for column in antecedents.T[1:]:
        supporters = supporters.multiply(buyers[column])
    counts = (supporters @ baskets).tocoo()
    is_frequent = counts.data >= min_count
    node = counts.row[is_frequent]
    item = counts.col[is_frequent]
    joint_count = counts.data[is_frequent]
    is_new = (antecedents[node] != item[:, None]).all(axis=1)
    return node[is_new], item[is_new], joint_count[is_new], np.diff(supporters.indptr)[node[is_new]]
