"""Listing the people who have a profile, and their lists, many at a time."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from yoda_stream.engine.engine import Engine
from yoda_stream.engine.profiles.entries import USER, VISITOR
from yoda_stream.engine.profiles.lookups import Person
from yoda_stream.engine.requests import RecommendRequest
from yoda_stream.engine.sessions.store import MAX_BATCH_SIZE
from yoda_stream.kernels.array_types import Int64Array

LIST_SCHEMA = pl.Schema(
    {"person": pl.Int64, "rank": pl.Int64, "item_id": pl.String, "score": pl.Float32}
)


def list_people(engine: Engine) -> list[Person]:
    """Return each user with a profile in `engine`, then each visitor who never logged in."""
    store = engine.profiles.store
    now_ms = engine.profiles.now_ms
    users = [Person(user_id=user_id) for user_id in store.list_ids(USER, now_ms)]
    return users + [Person(visitor_id) for visitor_id in store.list_ids(VISITOR, now_ms)]


def recommend_for_people(
    engine: Engine,
    people: Sequence[Person],
    request: RecommendRequest,
    times_ms: Int64Array | None = None,
) -> Iterator[pl.DataFrame]:
    """Yield the lists of `engine` for `people`, who have no session, in frames of `LIST_SCHEMA`.

    `person` is an index into `people`, and `rank` starts at 1. Each list equals the answer to
    `request`, which names no session or page, with that person's ids. With `times_ms`, each
    profile is read as it was at that time.
    """
    start = 0
    for batch in itertools.batched(people, MAX_BATCH_SIZE, strict=False):
        batch_times_ms = None if times_ms is None else times_ms[start : start + len(batch)]
        counts, entries = engine.rank_people(batch, request, batch_times_ms)
        rows, ranks = np.nonzero(np.arange(entries.shape[1]) < counts[: len(batch), None])
        listed = entries[rows, ranks]
        item_ids = engine.catalog.items.names[listed["code"]].tolist()
        columns = [start + rows, ranks + 1, item_ids, listed["score"].copy()]
        yield pl.DataFrame(dict(zip(LIST_SCHEMA, columns, strict=True)), LIST_SCHEMA)
        start += len(batch)
