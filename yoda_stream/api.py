"""The Python API: train or load a recommender, feed it events and request lists, without Kafka."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import orjson
import polars as pl

from yoda_stream.common.clock import get_epoch_ms
from yoda_stream.common.progress import log, log_step
from yoda_stream.common.spill import SpillDirectory
from yoda_stream.domain.types import Click, Item
from yoda_stream.engine.engine import Engine
from yoda_stream.engine.profiles.tracker import ProfileMode
from yoda_stream.engine.replay import replay_clicks
from yoda_stream.engine.requests import RecommendRequest
from yoda_stream.engine.responses import Recommendations
from yoda_stream.engine.warm_up import (
    list_replay_tasks,
    warm_up_algorithm,
    warm_up_lists,
    warm_up_scorer,
)
from yoda_stream.errors import InputError
from yoda_stream.evaluation.evaluate import evaluate
from yoda_stream.evaluation.report import Evaluation
from yoda_stream.inputs.files.event_store import EventStore
from yoda_stream.inputs.files.sources import Source, load_clicks, load_event_store, load_items
from yoda_stream.inputs.records.catalog import CatalogReader, encode_item
from yoda_stream.inputs.records.events import EventReader
from yoda_stream.inputs.records.outcomes import Rejection
from yoda_stream.inputs.validation import validate_item_ids
from yoda_stream.kernels.compiler.parallel import compile_ahead
from yoda_stream.models.catalog import Catalog
from yoda_stream.models.model import Model
from yoda_stream.models.offline import build_history, train_model
from yoda_stream.models.serialization import load_model, save_model
from yoda_stream.settings import Settings, load_settings

__all__ = [
    "Click",
    "Evaluation",
    "Item",
    "Recommendations",
    "Recommender",
    "Settings",
    "evaluate",
    "load",
    "load_settings",
    "train",
]

Event = Click | Mapping[str, Any]
_FEED_BATCH_SIZE = 1024
_PARTITION = 0


def train(
    events: Source, catalog: Source | None = None, settings: Settings | None = None
) -> Recommender:
    """Train a recommender on `events` and `catalog` with `settings`.

    Each source is a file, a directory or a polars frame.
    """
    settings = settings or Settings()
    spill = SpillDirectory.from_cache_directory(settings.cache_dir)
    clicks = load_event_store(events, settings.inputs, spill)
    items = Catalog.from_items(load_items(catalog, settings.inputs))
    _warn_of_unknown_items(clicks, items)
    with log_step("group the events into sessions"):
        history = build_history(clicks, items, settings)
    del clicks
    if not history.n_sessions:
        raise InputError("no event has consent, so there is nothing to learn from")
    with compile_ahead(list_replay_tasks([settings.model.algorithm])):
        model = train_model(history, settings)
    del history
    return Recommender(model, items, settings)


def load(
    path: Path | str,
    catalog: Source | None = None,
    settings: Settings | None = None,
    history: Source | None = None,
) -> Recommender:
    """Load the model file at `path`, to serve with `settings`.

    Availability and item attributes come from `catalog`, not from the model. The events in
    `history` become the profiles of returning visitors and users.
    """
    settings = settings or Settings()
    return Recommender(
        load_model(Path(path)), load_items(catalog, settings.inputs), settings, history
    )


class Recommender:
    """Serves `model` with the catalogue `items` and `settings`, as one worker does.

    It holds the live sessions, and profiles, which start from the events in `history`.
    Use it from one thread.
    """

    def __init__(
        self,
        model: Model,
        items: Sequence[Item] = (),
        settings: Settings | None = None,
        history: Source | None = None,
    ) -> None:
        self.model = model
        self.settings = settings or Settings()
        self._initial_items = items if isinstance(items, Catalog) else list(items)
        self._event_reader = EventReader(self.settings.inputs)
        self._canonical_reader = EventReader()
        self._history = None if history is None else load_clicks(history, self.settings.inputs)
        self._fed_count = 0
        self._expiry_time_ms = 0

    @cached_property
    def _catalog(self) -> dict[str, Item | None]:
        return {item.item_id: item for item in self._initial_items}

    @cached_property
    def _engine(self) -> Engine:
        return self._create_engine(ProfileMode.LOCAL)

    def _create_engine(self, mode: ProfileMode) -> Engine:
        with compile_ahead([partial(warm_up_algorithm, self.model.info.algorithm)]):
            engine = Engine(self.settings, self.model, durable=False)
            warm_up_lists(self.settings)
            warm_up_scorer(engine.scorer)
        engine.update_catalog(list(self._catalog.items()))
        engine.profiles.enable_mode(mode)
        if self._history is not None:
            engine.profiles.add_history(self._history)
        return engine

    def save(self, path: Path | str) -> None:
        """Write the model to the file at `path`."""
        save_model(self.model, Path(path))

    def feed(self, event: Event) -> Recommendations | None:
        """Apply `event` and return its session's list; `None` if it is skipped or a duplicate.

        An event that cannot be read raises `InputError`, and changes nothing.
        """
        lists = self._apply_clicks(self._read_event(event))
        return lists[-1] if lists else None

    def feed_many(self, events: Iterable[Event]) -> Iterator[Recommendations]:
        """Yield a list for each of `events` that `feed` would accept, reading ahead in batches.

        Before an `InputError`, every earlier event has been applied and answered.
        """
        for batch in itertools.batched(enumerate(events), _FEED_BATCH_SIZE, strict=False):
            clicks: list[Click] = []
            for index, event in batch:
                try:
                    clicks += self._read_event(event)
                except InputError as error:
                    yield from self._apply_clicks(clicks)
                    raise InputError(f"events[{index}]: {error}") from None
            yield from self._apply_clicks(clicks)

    def replay(self, events: Source) -> Iterator[bytes]:
        """Yield the JSON message for each event in `events`, a file or frame, in time order.

        The replay shares no session with `feed`, and uses the catalogue as of this call.
        """
        clicks = load_clicks(events, self.settings.inputs)
        _warn_of_unknown_items(clicks, list(filter(None, self._catalog.values())))
        engine = self._create_engine(ProfileMode.REPLAY)
        return itertools.chain.from_iterable(replay_clicks(engine, clicks))

    def recommend(
        self,
        session_id: str | None = None,
        *,
        placement: str | None = None,
        on_screen: Sequence[str] = (),
        basket: Sequence[str] = (),
        viewed: Sequence[str] = (),
        top: int | None = None,
        explain: bool = False,
        visitor_id: str | None = None,
        user_id: str | None = None,
        filter: Mapping[str, Any] | None = None,
        exclude_items: Sequence[str] = (),
        consent: bool = True,
    ) -> Recommendations:
        """Return a list for a session, a page context or both, without storing any event.

        Args:
            session_id: The session whose fed events to use.
            placement: The name of a placement in the settings.
            on_screen: The ids of the items that the page shows, the main one first.
            basket: The ids of the items in the basket.
            viewed: The ids of recently viewed items, oldest first.
            top: The length of the list; by default the placement's.
            explain: Whether to add a `reason` to each item.
            visitor_id: The device whose profile and arm to use; by default the session's.
            user_id: The user whose profile to use.
            filter: Conditions by attribute, such as `{"size": ["M"], "price": {"max": 30}}`.
            exclude_items: Item or group ids to leave out, with their variants.
            consent: If false, the list uses no profile and is in no experiment.
        """
        request = RecommendRequest(
            session_id,
            placement,
            on_screen,
            basket,
            viewed,
            top,
            explain,
            filter,
            exclude_items,
            self._expire_sessions(),
            visitor_id,
            user_id,
            consent,
        )
        return self._engine.serve_request(request)

    def rank(
        self,
        items: Sequence[str],
        session_id: str | None = None,
        *,
        placement: str | None = None,
        on_screen: Sequence[str] = (),
        basket: Sequence[str] = (),
        viewed: Sequence[str] = (),
        explain: bool = False,
        visitor_id: str | None = None,
        user_id: str | None = None,
        consent: bool = True,
    ) -> Recommendations:
        """Return all of `items`, such as a search result, once each and best first.

        Unknown ids keep their relative order, at the end. See `recommend` for `session_id`,
        `placement`, `on_screen`, `basket`, `viewed`, `explain`, `visitor_id`, `user_id` and
        `consent`.
        """
        self._expire_sessions()
        request = RecommendRequest(
            session_id,
            placement,
            on_screen,
            basket,
            viewed,
            explain=explain,
            visitor_id=visitor_id,
            user_id=user_id,
            consent=consent,
            items=items,
        )
        return self._engine.serve_request(request)

    def update_catalog(
        self, items: Iterable[Item | Mapping[str, Any]] = (), deleted: Iterable[str] = ()
    ) -> None:
        """Add or replace the rows `items`, and delete the ids `deleted`.

        An invalid row raises `InputError`, and nothing is changed.
        """
        if isinstance(deleted, str):
            raise InputError(f"deleted must be a list of item ids, not the string {deleted!r:.80}")
        reader = CatalogReader(self.settings.inputs)
        canonical_reader = CatalogReader()
        changes = [
            canonical_reader.read_message(None, encode_item(row))
            if isinstance(row, Item)
            else reader.read_change(None, dict(row))
            for row in items
        ]
        changes += [(canonical_reader.parse_item_id(item_id), None) for item_id in deleted]
        self._engine.update_catalog(changes)
        self._catalog.update(changes)

    def _read_event(self, event: Event) -> list[Click]:
        now_ms = get_epoch_ms()
        reader = self._canonical_reader if isinstance(event, Click) else self._event_reader
        try:
            value = _encode_json(event)
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"the event cannot be written as JSON: {error}") from None
        clicks, _, outcomes = reader.read_batch([value], [now_ms])
        for _, outcome in outcomes:
            if isinstance(outcome, Rejection):
                raise InputError(outcome.reason + (f": {outcome.value}" if outcome.value else ""))
        return clicks

    def _apply_clicks(self, clicks: list[Click]) -> list[Recommendations]:
        now_ms = self._expire_sessions()
        seqs = np.arange(self._fed_count, self._fed_count + len(clicks))
        self._fed_count += len(clicks)
        partitions = np.array([_PARTITION] * len(clicks), np.int64)
        arrival_times_ms = np.array([now_ms] * len(clicks), np.int64)
        messages = self._engine.process_clicks(clicks, partitions, seqs, seqs, arrival_times_ms)
        return [orjson.loads(message) for message in messages if message]

    def _expire_sessions(self) -> int:
        """Expire idle sessions by the local clock (a worker uses the broker's); return the time."""
        now_ms = get_epoch_ms()
        if now_ms != self._expiry_time_ms:
            self._expiry_time_ms = now_ms
            self._engine.profiles.expire_sessions(_PARTITION, now_ms)
        return now_ms


def _convert_to_builtin(value: object) -> object:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"unsupported value of type {type(value).__name__}")


_encode_json = msgspec.json.Encoder(enc_hook=_convert_to_builtin).encode


def _warn_of_unknown_items(clicks: pl.DataFrame | EventStore, items: Sequence[Item]) -> None:
    for warning in validate_item_ids(clicks, items):
        log.warning("warning: %s", warning)
