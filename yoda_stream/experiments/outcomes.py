"""Outcomes: the few events that experiments and attribution count, and their stored form.

Outcomes are a set. Reading an event twice gives an equal row, which is counted once, so live
sessions, history and the `outcomes` topic may overlap.
"""

import collections
import operator
from collections.abc import Iterable, Sequence

import msgspec
import polars as pl

from yoda_stream.domain.click_frame import IS_IMPRESSION
from yoda_stream.domain.list_ids import decode_list_ids
from yoda_stream.domain.types import Item
from yoda_stream.errors import BrokerError
from yoda_stream.experiments.phases import Phase

FORMAT_VERSION = 1
_EVENT_SCHEMA = pl.Schema(
    {
        "visitor_id": pl.String(),
        "ts": pl.Int64(),
        "type": pl.String(),
        "item_id": pl.String(),
        "list_id": pl.String(),
        "occurrence": pl.Int64(),  # Tells apart the equal lines of one order.
        "revenue": pl.Float64(),  # Null unless it is a purchase line with a known price.
    }
)
OUTCOME_SCHEMA = pl.Schema({"session_id": pl.String(), **_EVENT_SCHEMA})
_Event = tuple[str, int, str, str | None, str | None, int | None, float | None]
"""A row of `_EVENT_SCHEMA`."""

IS_PURCHASE = pl.col("type") == "purchase"
LINE_HASH = pl.struct("session_id", "ts", "item_id", "occurrence").hash()
"""Identifies a purchase line, within one process."""


class OutcomeRecord(msgspec.Struct, gc=False):
    """Outcomes of one session, as the `outcomes` topic stores them."""

    format: int
    session_id: str
    user_ids: list[str]
    events: tuple[_Event, ...]

    @property
    def visitor_ids(self) -> set[str]:
        """The visitors of `events`."""
        return {visitor_id for visitor_id, *_ in self.events}


_encode_record = msgspec.json.Encoder().encode
_decode_record = msgspec.json.Decoder(OutcomeRecord).decode


def build_price_table(catalog: Iterable[Item]) -> pl.DataFrame:
    """Return the `item_id`, `catalog_price` and `product_id` of each item in `catalog`."""
    rows = []
    for item in catalog:
        price = item.attributes.get("price")
        is_valid = isinstance(price, int | float) and not isinstance(price, bool) and price >= 0
        rows.append((item.item_id, price if is_valid else None, item.group_id or item.item_id))
    schema = {"item_id": pl.String, "catalog_price": pl.Float64, "product_id": pl.String}
    return pl.DataFrame(rows, schema, orient="row")


def select_outcomes(events: pl.DataFrame, prices: pl.DataFrame) -> pl.DataFrame:
    """Return the purchase lines and the events that name a list, among `events` in time order.

    A line without a price takes it from `prices`, which comes from `build_price_table`.
    """
    return _to_outcomes(events.filter(IS_PURCHASE | pl.col("list_id").is_not_null()), prices)


def select_phase_outcomes(events: pl.DataFrame, prices: pl.DataFrame, phase: Phase) -> pl.DataFrame:
    """Like `select_outcomes` of `events` and `prices`, for the times and the lists of `phase`.

    The time of each session's first click is added, which enrolls its visitor.
    """
    ts = pl.col("ts")
    is_in_phase = ts >= phase.start_ms
    if phase.stop_ms is not None:
        is_in_phase &= ts < phase.stop_ms
    for start_ms, end_ms in phase.pauses:
        is_in_phase &= ~ts.is_between(start_ms, end_ms, "left")
    is_own_list = decode_list_ids(pl.col("list_id")).struct.field("experiment") == phase.name
    events = events.filter(is_in_phase).with_columns(list_id=pl.when(is_own_list).then("list_id"))
    first_clicks = (
        events.filter(~IS_IMPRESSION)
        .group_by("session_id", visitor_id=pl.coalesce("visitor_id", "session_id"))
        .agg(ts.min(), type=pl.lit("enrollment"))
    )
    return pl.concat([select_outcomes(events, prices), first_clicks], how="diagonal")


def encode_outcomes(outcomes: pl.DataFrame, user_ids: dict[str, set[str]]) -> list[bytes]:
    """Return a record value for each session in `outcomes`, with that session's `user_ids`."""
    events = collections.defaultdict(list)
    rows = outcomes.select(*_EVENT_SCHEMA).iter_rows()
    for session_id, row in zip(outcomes["session_id"].to_list(), rows, strict=True):
        events[session_id].append(row)
    return [
        _encode_record(
            OutcomeRecord(
                FORMAT_VERSION,
                session_id,
                sorted(user_ids.get(session_id, ())),
                tuple(session_rows),
            )
        )
        for session_id, session_rows in events.items()
    ]


def decode_record(value: bytes) -> OutcomeRecord:
    """Return the record in `value`; raise `BrokerError` if it is damaged or of a later format."""
    try:
        record = _decode_record(value)
    except msgspec.DecodeError as error:
        raise BrokerError(
            f"an outcome record cannot be read: {error}; if a later release wrote it, upgrade"
        ) from error
    if record.format > FORMAT_VERSION:
        raise BrokerError(
            f"an outcome record has format {record.format}, and this release reads up to"
            f" {FORMAT_VERSION}; upgrade yoda-stream"
        )
    return record


def decode_outcomes(values: Sequence[bytes]) -> pl.DataFrame:
    """Return the outcomes in the record `values`."""
    session_ids = []
    rows: list[_Event] = []
    for record in map(decode_record, values):
        session_ids += [record.session_id] * len(record.events)
        rows += record.events
    columns = [list(map(operator.itemgetter(index), rows)) for index in range(len(_EVENT_SCHEMA))]
    return pl.DataFrame([session_ids, *columns], OUTCOME_SCHEMA, orient="col")


def _to_outcomes(events: pl.DataFrame, prices: pl.DataFrame) -> pl.DataFrame:
    unit_price = pl.coalesce("price", "catalog_price")
    line_number = IS_PURCHASE.cum_sum().over("session_id", "ts", "item_id")
    return (
        events.join(prices, "item_id", "left", maintain_order="left")
        .with_columns(
            visitor_id=pl.coalesce("visitor_id", "session_id"),
            occurrence=pl.when(IS_PURCHASE).then(line_number),
            revenue=pl.when(IS_PURCHASE).then(unit_price * pl.col("quantity").fill_null(1)),
        )
        .select(*OUTCOME_SCHEMA)
        .cast(OUTCOME_SCHEMA)
    )
