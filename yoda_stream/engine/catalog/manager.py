"""The owner of the item table, its views, their rebuilds and the trends."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np

from yoda_stream.domain.types import Item
from yoda_stream.engine.catalog.change_queue import ChangeQueue
from yoda_stream.engine.catalog.item_table import ItemTable
from yoda_stream.engine.catalog.rebuild_task import RebuildTask, Step
from yoda_stream.engine.catalog.rule_monitor import RuleMonitor
from yoda_stream.engine.catalog.view import CatalogView
from yoda_stream.kernels.array_types import Int32Array, Int64Array
from yoda_stream.models.model import Model
from yoda_stream.models.scorer import Scorer
from yoda_stream.settings import Settings

DEFAULT_VIEW_KEY = "default"
_UPDATE_BATCH_SIZE = 16_384

type _ScorerGetter = Callable[[], dict[str, Scorer]]
"""Returns the scorer of each view that a rebuild drafts, by view key."""


class CatalogManager:
    """Keeps every `CatalogView` consistent with one `ItemTable`.

    A rebuild prepares a *draft* view beside the serving view of the same key, and replaces it in
    its last step.

    Args:
        scorer: The scorer of the default view.
        settings: The settings of the default view.
        on_model_swap: Called with the view key when a view is added or removed, or changes scorer.
    """

    def __init__(
        self, scorer: Scorer, settings: Settings, on_model_swap: Callable[[str], None]
    ) -> None:
        self.items = ItemTable(self._publish_changes)
        self.views: dict[str, CatalogView] = {}
        """The serving views, by view key."""
        self.trends: Model | None = None
        self._on_model_swap = on_model_swap
        self._drafts: set[CatalogView] = set()
        self._change_queues: dict[CatalogView | RuleMonitor, ChangeQueue] = {}
        self._trend_codes: Int64Array = np.zeros(0, np.int64)
        self._trend_products: dict[str, Int32Array] = {}
        view = CatalogView(self.items, scorer, settings, self._is_scorer_updater)
        RebuildTask(self._plan_build(view)).run_to_completion()
        self.views[DEFAULT_VIEW_KEY] = view
        self._activate_scorer(DEFAULT_VIEW_KEY)

    def update_items(self, changes: Sequence[tuple[str, Item | None]]) -> None:
        """Apply `changes`: pairs of an item id and its new row, or `None` to delete the item."""
        for start in range(0, len(changes), _UPDATE_BATCH_SIZE):
            self.items.update_rows(changes[start : start + _UPDATE_BATCH_SIZE])
            self.apply_pending_changes()
            self.free_unused_codes()
        self.items.reset_collection_counter()
        for view_key, view in self.views.items():
            products = view.get_product_ids(self._trend_codes)
            if not np.array_equal(products, self._trend_products[view_key]):
                self._bind_trends(view_key)

    def set_trends(self, trends: Model | None) -> None:
        """Give `trends` to the scorer of every view; `None` removes the current trends."""
        item_ids = trends.items.item_ids[: trends.items.n_rows] if trends else []
        codes = self.items.intern_ids(item_ids)
        np.add.at(self.items.table["uses"], codes, 1)
        np.add.at(self.items.table["uses"], self._trend_codes, -1)
        self.trends = trends
        self._trend_codes = codes
        self.apply_pending_changes()
        for view_key in self.views:
            self._bind_trends(view_key)

    def apply_pending_changes(self) -> None:
        """Bring every serving view up to date with the item table."""
        for view in self.views.values():
            view.apply_pending_changes()

    def free_unused_codes(self) -> None:
        """Free unreferenced item codes if a collection is due and no rebuild is running."""
        if self.items.is_collection_due and not self._drafts:
            self.apply_pending_changes()
            views = self.views.values()
            self.items.free_unused_codes([view.products.links["position"] for view in views])
            self.apply_pending_changes()

    def create_rule_monitor(self) -> RuleMonitor:
        """Return a monitor of the items. Changes queue up for it until its next scan."""
        monitor = RuleMonitor(self.items)
        self._subscribe(monitor)
        return monitor

    def create_model_rebuild(self, scorer: Scorer, view_key: str = DEFAULT_VIEW_KEY) -> RebuildTask:
        """Return a task whose last step makes the view `view_key` serve with `scorer`.

        A view that does not exist yet is added, with the settings of the default view.
        """
        return self._create_rebuild(lambda: {view_key: scorer}, None)

    def create_settings_rebuild(self, settings: Settings) -> RebuildTask:
        """Return a task whose last step makes every view serve with `settings`.

        It applies `top`, `exclude`, `include`, `rules`, `placements` and `experiments`.
        """
        return self._create_rebuild(
            lambda: {view_key: view.scorer for view_key, view in self.views.items()}, settings
        )

    def remove_view(self, view_key: str) -> None:
        """Stop serving and updating the view `view_key`, which is not the default one."""
        del self._change_queues[self.views.pop(view_key)]
        del self._trend_products[view_key]
        self._on_model_swap(view_key)

    def _create_rebuild(self, get_scorers: _ScorerGetter, settings: Settings | None) -> RebuildTask:
        cleanup = ExitStack()
        first_step = partial(self._start_drafts, get_scorers, settings, cleanup)
        return RebuildTask([first_step], self.apply_pending_changes, cleanup)

    def _start_drafts(
        self, get_scorers: _ScorerGetter, settings: Settings | None, cleanup: ExitStack
    ) -> list[Step]:
        base_views = dict(self.views)
        draft_settings = settings or base_views[DEFAULT_VIEW_KEY].settings
        drafts = {
            view_key: CatalogView(self.items, scorer, draft_settings, self._is_scorer_updater)
            for view_key, scorer in get_scorers().items()
        }
        for draft in drafts.values():
            self._drafts.add(draft)
            cleanup.callback(self._discard_draft, draft)

        def finish_drafts() -> list[Step]:
            if self.views != base_views:  # Another rebuild finished first: start from it.
                cleanup.close()
                return self._start_drafts(get_scorers, settings, cleanup)
            for view_key, draft in drafts.items():
                self._promote_draft(view_key, draft)
            return []

        steps = [step for draft in drafts.values() for step in self._plan_build(draft)]
        return [*steps, finish_drafts]

    def _plan_build(self, view: CatalogView) -> list[Step]:
        # The full refresh covers the codes that the import interns, so those are not queued.
        return [view.plan_model_import, partial(self._subscribe, view), view.plan_full_refresh]

    def _promote_draft(self, view_key: str, draft: CatalogView) -> None:
        if previous := self.views.get(view_key):
            previous.apply_pending_changes()
        draft.apply_pending_changes()
        if previous:
            del self._change_queues[previous]
        self._drafts.remove(draft)
        self.views[view_key] = draft
        if previous is None or draft.scorer is not previous.scorer:
            self._activate_scorer(view_key)
            self._on_model_swap(view_key)

    def _discard_draft(self, draft: CatalogView) -> None:
        if draft in self._drafts:
            self._drafts.remove(draft)
            self._change_queues.pop(draft, None)

    def _is_scorer_updater(self, view: CatalogView) -> bool:
        """Of the views that share a scorer, only the first serving one sends it catalogue rows."""
        sharing = (other for other in self.views.values() if other.scorer is view.scorer)
        return next(sharing, view) is view

    def _subscribe(self, subscriber: CatalogView | RuleMonitor) -> None:
        self._change_queues[subscriber] = subscriber.pending_codes

    def _publish_changes(self, codes: Int64Array) -> None:
        for queue in self._change_queues.values():
            queue.append(codes)

    def _activate_scorer(self, view_key: str) -> None:
        self.items.reset_collection_counter()
        self._bind_trends(view_key)

    def _bind_trends(self, view_key: str) -> None:
        view = self.views[view_key]
        self._trend_products[view_key] = view.get_product_ids(self._trend_codes)
        for scorer in (view.scorer, *view.scorer.strategy_scorers.values()):
            scorer.set_trends(self.trends, self._trend_products[view_key])
