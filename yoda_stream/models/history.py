"""Past sessions as arrays: the training input of every algorithm."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from yoda_stream.common.spill import IN_MEMORY, SpillDirectory, release_pages
from yoda_stream.common.tasks import SERIAL_RUNNER, TaskRunner
from yoda_stream.domain.click_frame import CLICK_SCHEMA
from yoda_stream.domain.feature_matrix import EVENT
from yoda_stream.domain.types import DEFAULT_IDLE_MS, Item
from yoda_stream.kernels.array_types import Int64Array, RecordArray, UInt64Array
from yoda_stream.limits import MAX_SESSION_EVENTS
from yoda_stream.models.catalog import Catalog, CatalogRows
from yoda_stream.models.item_stats import count_sessions
from yoda_stream.models.model import ItemIds, ItemIndex
from yoda_stream.models.persons import SessionLinks, link_sessions
from yoda_stream.models.session_sorter import (
    CHUNK_EVENTS,
    IDENTITY_COLUMNS,
    POPULARITY_DECAY,
    VALUE_COLUMNS,
    WEIGHT_SCALE,
    SortedSessions,
    renumber_items,
    sort_sessions,
)


@dataclass(frozen=True)
class History:
    """Sessions in order of their first event, over products numbered as the model's rows."""

    items: ItemIndex
    catalog: CatalogRows
    """For each row, the catalog entry of its leading variant."""
    event_ptr: Int64Array
    """Session s is `events[event_ptr[s]:event_ptr[s + 1]]`, in time order."""
    events: RecordArray
    visitors: UInt64Array
    """For each session, the hash of its visitor id."""
    users: UInt64Array
    """For each session, the hash of its last user id, or NO_USER."""
    spill: SpillDirectory = IN_MEMORY
    """Where these arrays are if they are large, and where training puts its own."""

    @property
    def n_sessions(self) -> int:
        return len(self.event_ptr) - 1

    @cached_property
    def end_ms(self) -> int:
        end_ms = 0
        for start in range(0, len(self.events), CHUNK_EVENTS):
            end_ms = int(self.events["ts"][start : start + CHUNK_EVENTS].max(initial=end_ms))
            release_pages(self.events)
        return end_ms

    @cached_property
    def links(self) -> SessionLinks:
        """Which sessions belong to one person."""
        return link_sessions(self.visitors, self.users)

    @classmethod
    def empty(cls) -> Self:
        """Return a history with no sessions and no items."""
        items = ItemIndex(ItemIds(), np.empty(0, np.int32), np.empty(0, np.float32))
        no_hashes = np.empty(0, np.uint64)
        return cls(
            items,
            CatalogRows.empty(),
            np.zeros(1, np.int64),
            np.empty(0, EVENT),
            no_hashes,
            no_hashes,
        )

    @classmethod
    def from_clicks(
        cls,
        clicks: pl.DataFrame | Iterable[pl.DataFrame],
        catalog: Iterable[Item] = (),
        idle_ms: int | None = DEFAULT_IDLE_MS,
        max_events: int = MAX_SESSION_EVENTS,
        spill: SpillDirectory = IN_MEMORY,
        runner: TaskRunner = SERIAL_RUNNER,
    ) -> Self:
        """Group clicks into sessions.

        Args:
            clicks: A click frame, or an iterable of them. Each frame is reduced to the training
                columns before the next is read. A session may span frames.
            catalog: The catalog items, which define variant groups.
            idle_ms: A longer gap starts a new session; `None` never splits a session id.
            max_events: The number of newest events kept for each session. Popularity also counts
                the earlier ones.
            spill: Where large arrays are stored.
            runner: Reads the clicks and the catalog side by side, and sorts the clicks.
        """
        catalog_task = runner.submit(Catalog.from_items, catalog)
        frames = runner.prefetch_values(select_training_columns(clicks))
        sessions = sort_sessions(frames, idle_ms, max_events, spill, runner=runner)
        return cls.from_sessions(sessions, catalog_task.result(), spill)

    @classmethod
    def from_sessions(
        cls, sessions: SortedSessions, catalog: Iterable[Item], spill: SpillDirectory
    ) -> Self:
        """Take over the arrays of `sessions`, in `spill`, and number its items and `catalog`'s."""
        catalog = Catalog.from_items(catalog)
        variants = _number_products(sessions.items, catalog.ids)
        rows = sessions.items.join(variants, on="item_id", maintain_order="left")["row"]
        renumber_items(sessions.events, rows.to_numpy().astype(np.int32), sessions.events)
        leading = variants.filter(pl.col("row").is_first_distinct())
        others = variants.filter(~pl.col("row").is_first_distinct())
        items = ItemIndex(
            item_ids=ItemIds(pl.concat([leading["item_id"], others["item_id"]], rechunk=True)),
            variant_rows=others["row"].to_numpy().astype(np.int32),
            popularity=leading["popularity"].to_numpy().astype(np.float32),
        )
        return cls(
            items=items,
            catalog=catalog.select_rows(leading["item_id"]),
            event_ptr=sessions.event_ptr,
            events=sessions.events,
            visitors=sessions.visitors,
            users=sessions.users,
            spill=spill,
        )

    def release_pages(self) -> None:
        """Drop the spilled arrays from resident memory, until they are next read."""
        release_pages(self.event_ptr, self.events, self.visitors, self.users)

    def slice_sessions(self, start: int, stop: int) -> Self:
        """Return the sessions from index `start` up to `stop`, with the same item rows."""
        ptr = self.event_ptr[start : stop + 1]
        events = self.events[ptr[0] : ptr[-1]]
        return replace(
            self,
            event_ptr=ptr - ptr[0],
            events=events,
            visitors=self.visitors[start:stop],
            users=self.users[start:stop],
        )

    def slice_since(self, start_ms: int) -> Self:
        """Return the sessions from the first one whose last event is not before `start_ms`."""
        is_active = self.events["ts"][self.event_ptr[1:] - 1] >= start_ms
        return self.slice_sessions(int(np.append(is_active, True).argmax()), self.n_sessions)

    def renumber_by_early_popularity(self, n_early_sessions: int) -> tuple[Self, Int64Array]:
        """Renumber the rows by popularity in the first `n_early_sessions` sessions only.

        Also returns the old index of each new row. Row order would otherwise leak later sessions.
        """
        early = self.slice_sessions(0, n_early_sessions)
        n_rows = self.items.n_rows
        weights = np.exp(-POPULARITY_DECAY * np.linspace(1, 0, n_early_sessions))
        popularity = count_sessions(early.event_ptr, early.events, n_rows, weights)
        old_rows = np.argsort(-popularity, kind="stable")
        new_rows = np.argsort(old_rows).astype(np.int32)
        events = self.spill.create_array(len(self.events), EVENT)
        renumber_items(self.events, new_rows, events)
        ids = self.items.item_ids.series
        items = ItemIndex(
            ItemIds(pl.concat([ids.gather(old_rows), ids[n_rows:]])),
            new_rows[self.items.variant_rows],
            popularity[old_rows].astype(np.float32),
        )
        catalog = self.catalog.take_rows(old_rows)
        return replace(self, items=items, catalog=catalog, events=events), old_rows


def build_event_array(clicks: pl.DataFrame, rows: pl.Series) -> RecordArray:
    """Return `clicks` as `EVENT` records; `rows` holds the model row of each click's item."""
    events = np.empty(len(clicks), EVENT)
    events["item"] = rows.to_numpy()
    for column in clicks.select(**VALUE_COLUMNS):
        events[column.name] = column.to_numpy()
    return events


def select_training_columns(
    clicks: pl.DataFrame | Iterable[pl.DataFrame],
) -> Iterator[pl.DataFrame]:
    """Yield the consenting `clicks` as `sort_sessions` takes them."""
    frames = clicks.iter_slices(CHUNK_EVENTS) if isinstance(clicks, pl.DataFrame) else clicks
    for frame in itertools.chain([CLICK_SCHEMA.to_frame()], frames):  # `clicks` may be empty.
        consenting = frame.lazy().filter("consent")
        yield consenting.select("item_id", **IDENTITY_COLUMNS, **VALUE_COLUMNS).collect()


def _number_products(weights: pl.DataFrame, catalog_ids: pl.DataFrame) -> pl.DataFrame:
    """Give each item id its product's row: most popular product first, leading variant first."""
    group_ids = catalog_ids["group_id"].drop_nulls()
    groups = catalog_ids.lazy().rename({"group_id": "group"})
    own_group = pl.when(pl.col("item_id").is_in(group_ids.implode())).then("item_id")
    product = pl.coalesce("g" + pl.coalesce("group", own_group), "i" + pl.col("item_id"))
    return (
        weights.lazy()
        .join(groups, on="item_id", how="full", coalesce=True)
        .with_columns(pl.col("weight").fill_null(0), product=product)
        .with_columns(popularity=pl.col("weight").sum().over("product") / WEIGHT_SCALE)
        .sort(["popularity", "product", "weight", "item_id"], descending=[True, False, True, False])
        .select("item_id", "popularity", row=pl.col("product").rle_id())
        .collect()
    )
