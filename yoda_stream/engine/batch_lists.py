"""The table that `batch` writes: a list for each person or each item, with included fields."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence

import msgspec
import polars as pl

from yoda_stream.domain.types import Item
from yoda_stream.engine.engine import Engine
from yoda_stream.engine.item_pages import ITEM_LIST_SCHEMA, recommend_for_items
from yoda_stream.engine.profiles.lookups import Person
from yoda_stream.engine.profiles.people import LIST_SCHEMA, list_people, recommend_for_people
from yoda_stream.engine.requests import RecommendRequest

ITEM_STRATEGIES = ("similar", "bought_together", "trending")
"""The strategies that get a list for each item, rather than for each person."""
_FRAMES_PER_CHUNK = 64
_SCORE_DECIMALS = 6


def select_people(engine: Engine, ids: Collection[str] | None) -> tuple[dict[str, Person], int]:
    """Return the people of `engine` by id, or those with `ids`; and how many have no profile.

    Where a user and a visitor have the same id, it means the user.
    """
    people: dict[str, Person] = {}
    for person in list_people(engine):
        people.setdefault(person.user_id or person.visitor_id or "", person)
    if ids is None:
        return people, 0
    selected = {name: people.get(name) or Person(user_id=name) for name in sorted(ids)}
    return selected, len(selected.keys() - people.keys())


def build_person_lists(
    engine: Engine, people: dict[str, Person], request: RecommendRequest, catalog: Sequence[Item]
) -> Iterator[pl.DataFrame]:
    """Yield chunks of the answers of `engine` to `request` for `people`, with `catalog` fields."""
    ids = pl.Series("user_id", list(people), pl.String)
    frames = recommend_for_people(engine, list(people.values()), request)
    for chunk in _build_chunks(frames, LIST_SCHEMA, catalog, engine.settings.include):
        yield chunk.select(ids.gather(chunk["person"]), pl.exclude("person"))


def build_item_lists(
    engine: Engine, item_ids: Sequence[str], request: RecommendRequest, catalog: Sequence[Item]
) -> Iterator[pl.DataFrame]:
    """Yield chunks of the answers of `engine` to `request` on the page of each of `item_ids`.

    The included fields come from `catalog`.
    """
    frames = recommend_for_items(engine, item_ids, request)
    return _build_chunks(frames, ITEM_LIST_SCHEMA, catalog, engine.settings.include)


def _build_chunks(
    frames: Iterable[pl.DataFrame], schema: pl.Schema, catalog: Sequence[Item], include: list[str]
) -> Iterator[pl.DataFrame]:
    """Join `frames` into at least one chunk of `schema`, with the `include` fields of `catalog`."""
    items = {item.item_id: item for item in catalog if include}
    reserved_names = {*schema, "user_id"}
    fields = pl.DataFrame({"item_id": list(items)}, {"item_id": pl.String}).with_columns(
        _build_field_column(name, items.values()).alias(
            f"item_{name}" if name in reserved_names else name
        )
        for name in dict.fromkeys(include)
    )
    frames = itertools.chain([schema.to_frame()], frames)
    for group in itertools.batched(frames, _FRAMES_PER_CHUNK, strict=False):
        yield (
            pl.concat(group)
            .with_columns(pl.col("score").cast(pl.Float64).round(_SCORE_DECIMALS))
            .join(fields, "item_id", "left", maintain_order="left")
        )


def _build_field_column(name: str, items: Iterable[Item]) -> pl.Series:
    """Return the field `name` of `items`. Lists, and values of mixed types, become JSON text."""
    values = [item.group_id if name == "group_id" else item.attributes.get(name) for item in items]
    types = {type(value) for value in values if value is not None}
    if types and (types <= {int, float} or types == {bool}):
        return pl.Series(values, strict=False)
    texts = [
        value if value is None or isinstance(value, str) else msgspec.json.encode(value).decode()
        for value in values
    ]
    return pl.Series(texts, dtype=pl.String)
