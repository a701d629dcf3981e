"""The engine: applies batches of clicks and serializes their lists. It has no I/O or clock."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from yoda_stream.domain.types import Click, Item
from yoda_stream.engine.arm_router import ArmRouter
from yoda_stream.engine.catalog.manager import DEFAULT_VIEW_KEY, CatalogManager
from yoda_stream.engine.catalog.view import CatalogView
from yoda_stream.engine.click_parser import ClickBatch, ClickParser
from yoda_stream.engine.click_pipeline import ClickPipeline
from yoda_stream.engine.online_metrics import LIST_COUNTS, ModelMetrics
from yoda_stream.engine.profiles.lookups import Person
from yoda_stream.engine.profiles.tracker import ProfileTracker
from yoda_stream.engine.ranking import Ranker
from yoda_stream.engine.request_handler import RequestHandler
from yoda_stream.engine.requests import RecommendRequest
from yoda_stream.engine.responses import Recommendations
from yoda_stream.engine.selection import ListBatch
from yoda_stream.engine.sessions.restore import restore_sessions
from yoda_stream.engine.sessions.slot_table import OUTCOMES
from yoda_stream.engine.sessions.store import SessionStore
from yoda_stream.errors import InputError
from yoda_stream.kernels.array_types import Int64Array, UInt8Array
from yoda_stream.kernels.packed import PackedBytes
from yoda_stream.models.model import Model
from yoda_stream.models.registry import create_blank_model, open_scorer
from yoda_stream.models.scorer import Scorer
from yoda_stream.settings import Settings

type MessageCallback = Callable[[Int64Array, UInt8Array, Int64Array], None]
"""Takes click indices, a buffer of their concatenated messages, and each message's end offset."""


@dataclass(frozen=True)
class EngineCounters:
    """Totals since the engine was created."""

    accepted: int
    """Clicks that were not duplicates; this includes `late` and `without_consent`."""
    duplicates: int
    late: int
    without_consent: int
    evicted: int
    """Sessions that ended early, at a limit."""
    lists: int
    unknown_triggers: int
    """Lists whose trigger the model has no row for."""
    listed_items: int
    fallback_items: int
    """Listed items whose source is `popular`."""


class Engine:
    """Computes lists from `sessions`, `profiles` and `catalog`. Call it from one thread.

    Args:
        settings: The initial settings.
        model: The initial model; by default an empty one.
        durable: Whether ended sessions are retained until `sessions.drain_changes`.
    """

    def __init__(self, settings: Settings, model: Model | None = None, durable: bool = True):
        scorer = open_scorer(model or create_blank_model())
        self.catalog = CatalogManager(scorer, settings, self._activate_model)
        self.sessions = SessionStore(settings.sessions, self.catalog.items, durable)
        self.profiles = ProfileTracker(settings, self.sessions)
        self.ranker = Ranker()
        self.arm_router = ArmRouter(self.catalog)
        self._parser = ClickParser()
        self._pipeline = ClickPipeline(
            self.catalog, self.sessions, self.profiles, self.ranker, self.arm_router
        )
        self._online_metrics = self._pipeline.online_metrics
        self._request_handler = RequestHandler(
            self.sessions, self.profiles, self.ranker, self.arm_router
        )
        self._activate_model(DEFAULT_VIEW_KEY)

    @property
    def view(self) -> CatalogView:
        """The default catalogue view."""
        return self.catalog.views[DEFAULT_VIEW_KEY]

    @property
    def settings(self) -> Settings:
        """The settings of the default view."""
        return self.view.settings

    @property
    def scorer(self) -> Scorer:
        """The scorer of the default view."""
        return self.view.scorer

    @property
    def model(self) -> Model:
        """The model of the default view."""
        return self.scorer.model

    def process_batch(
        self,
        clicks: ClickBatch,
        partitions: Int64Array,
        source_positions: Int64Array,
        seqs: Int64Array,
        arrival_times_ms: Int64Array,
        on_messages: MessageCallback,
        emit_all: bool = True,
    ) -> None:
        """Apply `clicks`, and serialize a message for each one that is not a duplicate.

        Args:
            clicks: The clicks, in order. The four arrays have one element for each.
            partitions: The partition of the click's session.
            source_positions: Where Kafka first received the click, as one integer. It orders clicks
                of equal timestamp, and identifies a click without an event id.
            seqs: The `seq` field of the click's message.
            arrival_times_ms: When the click arrived.
            on_messages: Called for up to `MAX_BATCH_SIZE` messages at a time. Its arguments are
                overwritten after it returns, and it must not call the engine.
            emit_all: If false, only the last click of each session gets a message.
        """
        if len(seqs) != len(clicks.rows):
            raise ValueError(f"seqs has length {len(seqs)}; expected {len(clicks.rows)}")
        pipeline = self._pipeline
        for indices in pipeline.apply_clicks(
            clicks, partitions, source_positions, arrival_times_ms, emit_all
        ):
            ends = pipeline.serialize_snapshots(seqs, indices)
            on_messages(indices, pipeline.serializer.buffer, ends)
        self._release_temporaries()

    def process_replies(
        self,
        replies: Sequence[bytes],
        partitions: Int64Array,
        seqs: Int64Array,
        on_messages: MessageCallback,
    ) -> None:
        """Serialize a new list for each live session that one of the attached `replies` is for.

        See `process_batch` for `partitions`, `seqs` and `on_messages`.
        """
        slots = self.profiles.find_reply_slots(replies, partitions)
        pipeline = self._pipeline
        for indices in pipeline.snapshot_last_occurrences(slots):
            ends = pipeline.serialize_snapshots(seqs, indices)
            on_messages(indices, pipeline.serializer.buffer, ends)
        self._release_temporaries()

    def process_clicks(
        self,
        clicks: Sequence[Click],
        partitions: Int64Array,
        source_positions: Int64Array,
        seqs: Int64Array,
        arrival_times_ms: Int64Array,
        emit_all: bool = True,
    ) -> list[bytes | None]:
        """Apply `clicks`, and return the message for each, or `None` where there is none.

        See `process_batch` for `partitions`, `source_positions`, `seqs`, `arrival_times_ms` and
        `emit_all`.
        """
        messages: list[bytes | None] = [None] * len(clicks)

        def collect_messages(indices: Int64Array, _: UInt8Array, ends: Int64Array) -> None:
            values = self._pipeline.serializer.split_messages(ends)
            for index, message in zip(indices.tolist(), values, strict=True):
                messages[index] = message

        batch = self._parser.parse_clicks(clicks)
        self.process_batch(
            batch, partitions, source_positions, seqs, arrival_times_ms, collect_messages, emit_all
        )
        return messages

    def recommend_item_ids(
        self,
        clicks: Sequence[Click],
        partitions: Int64Array,
        source_positions: Int64Array,
        arrival_times_ms: Int64Array,
        placement: str | None = None,
    ) -> list[list[str] | None]:
        """Apply `clicks`, and return the item ids of each one's list, or `None` for a duplicate.

        The lists are those of `placement`, or of the stream; experiments do not apply. See
        `process_batch` for `partitions`, `source_positions` and `arrival_times_ms`.
        """
        results: list[list[str] | None] = [None] * len(clicks)
        batch = self._parser.parse_clicks(clicks)
        treatment = self.arm_router.get_default_treatment(placement)
        pipeline = self._pipeline
        for indices in pipeline.apply_clicks(batch, partitions, source_positions, arrival_times_ms):
            pipeline.rank_snapshots(len(indices), treatment)
            counts, entries = self.ranker.lists
            codes = entries["code"][: len(indices), : self.settings.top]
            id_lists = self.catalog.items.names[codes].tolist()
            for index, ids, count in zip(indices.tolist(), id_lists, counts.tolist(), strict=False):
                results[index] = ids[:count]
        self._release_temporaries()
        return results

    def serve_request(self, request: RecommendRequest) -> Recommendations:
        """Return the list for `request`, without changing any session."""
        try:
            return self._request_handler.serve_request(self.view, request)
        finally:
            self._release_temporaries()

    def serve_requests(
        self, requests: Sequence[RecommendRequest], now_ms: int
    ) -> list[bytes | InputError]:
        """Return for each of `requests`, at `now_ms`, its list as JSON or why it is invalid."""
        try:
            return self._request_handler.serve_requests(self.view, requests, now_ms)
        finally:
            self._release_temporaries()

    def list_remote_lookups(self, request: RecommendRequest) -> list[tuple[int, bytes]]:
        """Return the partition and lookup of each profile of `request` that is not held here."""
        return self._request_handler.profiles.list_remote_lookups(request)

    def rank_people(
        self,
        people: Sequence[Person],
        request: RecommendRequest,
        times_ms: Int64Array | None = None,
    ) -> ListBatch:
        """Return the lists of up to `MAX_BATCH_SIZE` `people`, with the options of `request`.

        With `times_ms`, each profile is read as it was at that time. The next call to the engine
        overwrites the lists.
        """
        return self._request_handler.rank_people(self.view, people, request, times_ms)

    def rank_item_pages(self, item_ids: Sequence[str], request: RecommendRequest) -> ListBatch:
        """Return a list for each of up to `MAX_BATCH_SIZE` `item_ids`, valid until the next call.

        Each is the list of `request`, without its session and page, with that item on screen.
        """
        try:
            return self._request_handler.rank_item_pages(self.view, item_ids, request)
        finally:
            self._release_temporaries()

    def inspect_session(self, session_id: str) -> dict[str, Any] | None:
        """Return the clicks, Feature Matrix, clusters and list of `session_id`, if it is live."""
        try:
            return self._request_handler.inspect_session(self.view, session_id)
        finally:
            self._release_temporaries()

    def restore_sessions(self, partition: int, values: PackedBytes) -> None:
        """Load the `values` of session records into `partition`, and register their items."""
        restore_sessions(self.sessions, self.catalog.items, partition, values)
        self.catalog.apply_pending_changes()
        self._release_temporaries()

    def update_catalog(self, changes: Sequence[tuple[str, Item | None]]) -> None:
        """Apply `changes`: pairs of an item id and its new row, or `None` to delete the item."""
        self.catalog.update_items(changes)

    def set_trends(self, trends: Model | None) -> None:
        """Serve with `trends`; `None` removes the current trends."""
        self.catalog.set_trends(trends)

    def get_catalog_rows(self, item_ids: Sequence[str]) -> list[Item | None]:
        """Return the catalogue row of each of `item_ids`, or `None` if it has none."""
        return self.catalog.items.get_rows(self.catalog.items.find_codes(item_ids))

    def get_counters(self) -> EngineCounters:
        """Return the totals of clicks and lists."""
        click_counts = {name: int(self.sessions.totals[name]) for name in OUTCOMES}
        list_counts = {name: self._online_metrics.counters[name].item() for name in LIST_COUNTS}
        return EngineCounters(**click_counts, **list_counts)

    def get_online_metrics(self) -> dict[str, ModelMetrics]:
        """Return the online metrics of the most recent models, by version."""
        return self._online_metrics.group_by_model()

    def compute_coverage(self) -> float:
        """Return the fraction of eligible products that the current model has recommended."""
        return self._online_metrics.compute_coverage(self.view)

    def _release_temporaries(self) -> None:
        self.sessions.clear_scratch()
        self.catalog.free_unused_codes()

    def _activate_model(self, view_key: str) -> None:
        self.sessions.set_order(max(view.scorer.order for view in self.catalog.views.values()))
        # Whoever replaced a model then frees it, which takes too long for the next batch to do.
        self.ranker.selector.rebind_view(self.view)
        self.arm_router.refresh_routes()
        if view_key == DEFAULT_VIEW_KEY:
            self._online_metrics.set_model(self.model.version)
