"""Explains the items of a list, and describes a session for the console."""

from typing import Any

from yoda_stream.domain.feature_matrix import NO_ITEM, UNKNOWN_VIEW_MS
from yoda_stream.domain.types import EVENT_TYPES
from yoda_stream.engine.catalog.view import CatalogView
from yoda_stream.engine.profiles.cells import ProfileCells
from yoda_stream.engine.ranking import Ranker
from yoda_stream.engine.responses import Explanation
from yoda_stream.kernels.array_types import Array, RecordArray

_FRACTION_SCALE = 10_000


def explain_list(ranker: Ranker, profiles: ProfileCells) -> list[Explanation]:
    """Return the reason for each item in the only list of `ranker`, which read `profiles`."""
    selector = ranker.selector
    view = selector.view
    entries = ranker.lists.entries[0, : ranker.lists.counts[0]]
    scorer = view.scorer.get_strategy_scorer(selector.placement.strategy)
    reasons = scorer.explain_items(ranker.queries, entries["product"].tolist())
    weights = selector.compute_boosts(entries["code"]).tolist()
    cells = selector.snapshots.cells[: selector.snapshots.rows[0]["cells_end"]]
    item_ids = _map_products_to_item_ids(view, cells["item"])
    if len(ranker.queries.profile_cells):
        past_codes = view.items.find_codes(profiles.list_item_ids()[::-1])
        item_ids = _map_products_to_item_ids(view, past_codes) | item_ids
    explanations = []
    for reason, weight in zip(reasons, weights, strict=True):
        explanation = Explanation(
            clicks=[
                {"item_id": item_ids[product], "share": _round_number(share)}
                for product, share in reason.clicks
            ],
            past_items=[
                {"item_id": item_ids[product], "share": _round_number(share)}
                for product, share in reason.past_items
                if product in item_ids
            ],
            clusters=[
                {"id": int(cluster), "share": _round_number(share)}
                for cluster, share in reason.clusters
            ],
            properties=reason.properties,
        )
        if weight != 1:
            explanation["boost"] = _round_number(weight)
        explanations.append(explanation)
    return explanations


def describe_session(view: CatalogView, events: RecordArray, cells: RecordArray) -> dict[str, Any]:
    """Return the clicks, Feature Matrix and clusters under `view` of a session with `events`.

    `cells` (CELL) is its query.
    """
    item_ids = _map_products_to_item_ids(view, events["item"])
    clicks = events[["item", "ts", "kind", "view_ms"]].tolist()
    return {
        "clicks": [
            {
                "item_id": view.items.names[code],
                "ts": ts,
                "type": EVENT_TYPES[kind],
                "view_ms": None if view_ms == UNKNOWN_VIEW_MS else view_ms,
            }
            for code, ts, kind, view_ms in clicks
        ],
        "feature_matrix": [
            {
                "segment": [
                    item_ids[product]
                    for product in (cell["previous"], cell["item"])
                    if product != NO_ITEM
                ],
                "hits": int(cell["hits"]),
                "sequence": float(1 + cell["position_sum"] / cell["hits"]),
                "view_ms": int(cell["view_ms"]),
            }
            for cell in cells
        ],
        "clusters": [
            {"id": int(cluster), "similarity": float(similarity)}
            for cluster, similarity in view.scorer.classify_session(cells)
        ],
    }


def _round_number(number: float) -> float:
    """Round `number` to four decimals, several times faster than `round(number, 4)`."""
    return round(float(number) * _FRACTION_SCALE) / _FRACTION_SCALE


def _map_products_to_item_ids(view: CatalogView, codes: Array) -> dict[int, str]:
    """Map the product of each of the item `codes` to the id of its last variant among them."""
    products = view.get_product_ids(codes)
    item_ids = view.items.names[codes]
    return dict(zip(products.tolist(), item_ids.tolist(), strict=True))
