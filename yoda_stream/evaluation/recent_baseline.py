"""The `recently_viewed` baseline: a person's items, newest first, then the most popular ones."""

from collections.abc import Iterable
from typing import override

import msgspec

from yoda_stream.domain.types import Item
from yoda_stream.engine.requests import RecommendRequest
from yoda_stream.evaluation.cases import NO_TARGET
from yoda_stream.evaluation.replay import HOME_PLACEMENT, ReplayEvaluator
from yoda_stream.evaluation.report import AlgorithmResult
from yoda_stream.kernels.array_types import Int64Array
from yoda_stream.limits import MAX_TOP
from yoda_stream.models.model import Model
from yoda_stream.settings import Settings
from yoda_stream.settings.rules import Placement

RECENTLY_VIEWED = "recently_viewed"
PADDING_ALGORITHM = "popular"


class RecentlyViewedEvaluator(ReplayEvaluator):
    """Serves the strategy `recently_viewed`, and pads its lists from a `popular` model."""

    @override
    def start_engine(self, model: Model, catalog: Iterable[Item], settings: Settings) -> None:
        home = settings.placements[HOME_PLACEMENT].model_copy(update={"strategy": RECENTLY_VIEWED})
        overrides = {RECENTLY_VIEWED: Placement(strategy="recently_viewed"), HOME_PLACEMENT: home}
        placements = settings.placements | overrides
        super().start_engine(model, catalog, settings.model_copy(update={"placements": placements}))
        # Where all seen items are excluded, only the padding is left.
        self._placement = None if settings.exclude == "seen" else RECENTLY_VIEWED

    @override
    def build_result(self, training_s: float) -> AlgorithmResult:
        return msgspec.structs.replace(super().build_result(training_s), algorithm=RECENTLY_VIEWED)

    @override
    def _serve_clicks(self, rows: Int64Array) -> list[list[str]]:
        lists = super()._serve_clicks(rows)
        if self.engine.settings.exclude == "none":
            return self._pad_lists(lists, [NO_TARGET] * len(lists))
        return self._pad_lists(lists, self._cases["product"].gather(rows).to_list())

    @override
    def _serve_home_pages(self, rows: Int64Array) -> list[list[str]]:
        return self._pad_lists(super()._serve_home_pages(rows), [NO_TARGET] * len(rows))

    def _pad_lists(self, lists: list[list[str]], excluded_products: list[int]) -> list[list[str]]:
        top = self.engine.settings.top
        response = self.engine.serve_request(RecommendRequest(top=min(top + 1, MAX_TOP)))
        padding = {self._products[item["item_id"]]: item["item_id"] for item in response["items"]}
        padded_lists = []
        for item_ids, excluded in zip(lists, excluded_products, strict=True):
            taken = {excluded, *map(self._products.__getitem__, item_ids)}
            others = [item_id for product, item_id in padding.items() if product not in taken]
            padded_lists.append((item_ids + others)[:top])
        return padded_lists
