"""Lists for many item pages at once, such as the `similar` widget of every product."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from yoda_stream.engine.engine import Engine
from yoda_stream.engine.requests import RecommendRequest
from yoda_stream.engine.sessions.store import MAX_BATCH_SIZE

ITEM_LIST_SCHEMA = pl.Schema(
    {"trigger": pl.String, "rank": pl.Int64, "item_id": pl.String, "score": pl.Float32}
)


def recommend_for_items(
    engine: Engine, item_ids: Sequence[str], request: RecommendRequest
) -> Iterator[pl.DataFrame]:
    """Yield the lists of `engine` for `item_ids`, in frames of `ITEM_LIST_SCHEMA`.

    Each list is that of `request`, without its session and page, and with the item `trigger` on
    screen. `rank` starts at 1.
    """
    for batch in itertools.batched(item_ids, MAX_BATCH_SIZE, strict=False):
        counts, entries = engine.rank_item_pages(batch, request)
        rows, ranks = np.nonzero(np.arange(entries.shape[1]) < counts[: len(batch), None])
        listed = entries[rows, ranks]
        listed_ids = engine.catalog.items.names[listed["code"]].tolist()
        columns = [pl.Series(batch).gather(rows), ranks + 1, listed_ids, listed["score"].copy()]
        yield pl.DataFrame(dict(zip(ITEM_LIST_SCHEMA, columns, strict=True)), ITEM_LIST_SCHEMA)
