"""Finding the ids, attributes and values in rules that match no item."""

from functools import partial

import numpy as np

from yoda_stream.engine.catalog.change_queue import ChangeQueue, drain_codes
from yoda_stream.engine.catalog.item_table import NOT_IN_CATALOG, ItemTable
from yoda_stream.engine.catalog.rebuild_task import RebuildTask, Step
from yoda_stream.engine.catalog.rule_terms import RuleTerm, TermMatcher, extract_terms
from yoda_stream.kernels.array_types import Int64Array
from yoda_stream.settings import Settings

_BATCH_SIZE = 256


class RuleMonitor:
    """Stores one matching code of `items` for each term, and rescans when that item changes."""

    def __init__(self, items: ItemTable) -> None:
        self.unmatched: set[RuleTerm] = set()
        """The result of the last completed scan."""
        self.pending_codes: ChangeQueue = []
        self._items = items
        self._settings: Settings | None = None
        self._matcher = TermMatcher(())
        self._terms_by_code: dict[int, set[RuleTerm]] = {}

    def create_scan_task(self, settings: Settings) -> RebuildTask:
        """Return a task whose last step sets `unmatched` for the rules in `settings`."""
        return RebuildTask([partial(self._plan_scan, settings)])

    def _plan_scan(self, settings: Settings) -> list[Step]:
        changed_codes = drain_codes(self.pending_codes)
        if settings is not self._settings:
            self._settings = settings
            self._terms_by_code.clear()
            terms = set(extract_terms(settings))
            self._matcher = TermMatcher(terms)
            return self._plan_full_scan(terms, set(terms))
        stale_codes = changed_codes[np.isin(changed_codes, list(self._terms_by_code))].tolist()
        stale_terms = {term for code in stale_codes for term in self._terms_by_code.pop(code)}
        terms = self.unmatched | stale_terms
        return [
            partial(self._scan_items, changed_codes, terms),
            partial(self._plan_full_scan, terms, stale_terms),
        ]

    def _plan_full_scan(self, terms: set[RuleTerm], stale_terms: set[RuleTerm]) -> list[Step]:
        """Of the unmatched `terms`, only `stale_terms` can match an item that has not changed."""
        search_terms = terms & stale_terms

        def publish_result() -> None:
            self.unmatched = (terms - stale_terms) | search_terms

        codes = np.arange(1, self._items.n_codes if search_terms else 1)
        return [partial(self._scan_items, codes, search_terms), publish_result]

    def _scan_items(self, codes: Int64Array, terms: set[RuleTerm]) -> list[Step]:
        """Remove from `terms` those that a batch of `codes` matches; return the next batch."""
        if not terms or not len(codes):
            return []
        batch = codes[:_BATCH_SIZE]
        batch = batch[self._items.table["status"][batch] >= NOT_IN_CATALOG]
        item_ids = self._items.names[batch].tolist()
        rows = self._items.get_rows(batch)
        for code, item_id, row in zip(batch.tolist(), item_ids, rows, strict=True):
            if matches := terms.intersection(self._matcher.find_terms(item_id, row)):
                terms -= matches
                self._terms_by_code.setdefault(code, set()).update(matches)
        return [partial(self._scan_items, codes[_BATCH_SIZE:], terms)]
