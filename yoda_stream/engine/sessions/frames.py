"""Records of the sessions and history topics, to and from frames of clicks."""

import collections
import operator
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from yoda_stream.domain.click_frame import CLICK_SCHEMA, IS_IMPRESSION, complete_columns, to_clicks
from yoda_stream.domain.feature_matrix import UNKNOWN_VIEW_MS
from yoda_stream.domain.types import CLICK_TYPES
from yoda_stream.engine.catalog.item_table import ItemTable
from yoda_stream.engine.click_parser import ClickParser
from yoda_stream.engine.sessions import record_decoder, record_format
from yoda_stream.engine.sessions.store import END_OF_TIME_MS, MAX_BATCH_SIZE, Record, SessionStore
from yoda_stream.kernels.array_types import BoolArray, Int64Array, RecordArray
from yoda_stream.settings.sessions import SessionSettings

_RECORDS_PER_CHUNK = 20_000
_CLICKS_PER_CHUNK = 256 * MAX_BATCH_SIZE
_IMPORT_KEY = re.compile(rb"\|-?\d+\|-?\d+(@part\d+)?\Z")
"""The end of a history key that has no source position."""
STREAM_SOURCE = -1
_CONTENT = ("session_id", "ts", "item_id", "type")
_OCCURRENCE_LIMIT = 2**32
"""An imported click's `dedup_key` is negative if it repeats the `_CONTENT` of an earlier one.

The negation is then its row number times this, plus its occurrence number, from 2.
"""


class SessionSummary(NamedTuple):
    """What one record says about its session, without the events."""

    session_id: str
    user_ids: tuple[str, ...]
    """Everyone who logged in during the session, the latest last."""
    first_ts: int
    last_ts: int
    n_events: int
    """0 if the record has only impressions."""
    visitor_id: str


def summarize_records(values: list[bytes]) -> list[SessionSummary]:
    """Return a summary of each of the record `values` that is not damaged."""
    decoded = record_decoder.decode_records(values)
    fields = ["name_count", "first_ts", "last_ts", "event_count", "visitor_bytes"]
    rows = decoded.headers[fields].tolist()
    visitor_ids = iter(decoded.visitor_ids)
    summaries = []
    start = 0
    for name_count, first_ts, last_ts, event_count, visitor_bytes in rows:
        session_id = decoded.names[start]
        user_ids = tuple(decoded.names[start + 1 : start + name_count])
        visitor_id = next(visitor_ids) if visitor_bytes else session_id
        summaries.append(
            SessionSummary(session_id, user_ids, first_ts, last_ts, event_count, visitor_id)
        )
        start += name_count
    return summaries


def encode_sessions(clicks: pl.DataFrame, idle_ms: int) -> list[tuple[bytes, bytes]]:
    """Return the history records that a worker with timeout `idle_ms` would write for `clicks`."""
    settings = SessionSettings.model_construct(
        idle_timeout_s=idle_ms / 1000, max_live=len(clicks) + 1, max_live_events=len(clicks) + 1
    )
    items = ItemTable()
    items.intern_ids(clicks["item_id"].unique().to_list())  # Far faster than a batch at a time.
    sessions = SessionStore(settings, items, durable=True)
    partition = 0
    repeat_keys = _compute_repeat_keys(clicks)
    records = []
    for offset in range(0, len(clicks), _CLICKS_PER_CHUNK):
        chunk = clicks.slice(offset, _CLICKS_PER_CHUNK)
        batch = ClickParser().parse_clicks(to_clicks(chunk))
        rows = batch.rows
        chunk_keys = repeat_keys[offset : offset + len(rows)]
        np.copyto(rows["dedup_key"], chunk_keys, where=chunk_keys != 0)
        times_ms = chunk["ts"].to_numpy(writable=True)
        source_positions = np.arange(offset, offset + len(rows))
        partitions = np.full(len(rows), partition, np.int64)
        for start in range(0, len(rows), MAX_BATCH_SIZE):
            sessions.apply_clicks(
                batch, partitions, source_positions, times_ms, start, snapshots=False
            )
        sessions.expire_idle(partition, int(times_ms[-1]), len(clicks))
        records += sessions.drain_changes(partition).ended
    sessions.expire_idle(partition, END_OF_TIME_MS, len(clicks))
    records += sessions.drain_changes(partition).ended
    return _remove_source_positions(records)


def _compute_repeat_keys(clicks: pl.DataFrame) -> Int64Array:
    """Return the `dedup_key` of each of `clicks` that repeats an earlier line, and 0 for others.

    Identical lines may end up in different records, where only this tells them from copies.
    """
    keys = np.zeros(len(clicks), np.int64)
    repeats = (
        clicks.with_row_index("row")
        .filter(pl.struct(_CONTENT).hash().is_duplicated(), "consent", ~IS_IMPRESSION)
        .filter(
            pl.col("event_id").is_null() | pl.struct("session_id", "event_id").is_first_distinct()
        )
        .select(
            pl.col("row").cast(pl.Int64), occurrence=pl.col("row").rank("ordinal").over(_CONTENT)
        )
        .filter(pl.col("occurrence") > 1)
    )
    rows = repeats["row"].to_numpy()
    keys[rows] = -(rows * _OCCURRENCE_LIMIT + repeats["occurrence"].to_numpy())
    return keys


def _remove_source_positions(records: list[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    """Remove source positions from keys: they are row numbers, which may differ between imports.

    Where a long order's records would then share a key, all but the last get an index instead.
    """
    separator = record_format.ORIGIN_SEPARATOR.encode()
    groups = collections.defaultdict(list)
    for key, value in records:
        prefix, _, position = key.rpartition(separator)
        groups[prefix].append((int(position), value))
    return [
        (b"%s%spart%d" % (prefix, separator, index) if index else prefix, value)
        for prefix, group in groups.items()
        for index, (_, value) in enumerate(sorted(group, reverse=True))
    ]


def decode_sessions(records: Iterable[Record], with_impressions: bool = False) -> pl.DataFrame:
    """Return a frame of the clicks in `records`, each click once. Tombstones are skipped.

    Each click has its record's visitor id and last user id. If `with_impressions` is true, there
    is also an impression for each session id and list id.
    """
    streamed: list[bytes] = []
    imported: list[bytes] = []
    for key, value in records:
        if value:
            (imported if _IMPORT_KEY.search(key) else streamed).append(value)
    session_frames = []
    event_frames = []
    impression_frames = []
    for values in (streamed, imported):
        for start in range(0, max(len(values), 1), _RECORDS_PER_CHUNK):
            decoded = record_decoder.decode_records(values[start : start + _RECORDS_PER_CHUNK])
            sessions = build_session_frame(
                decoded.headers,
                pl.Series(decoded.names, dtype=pl.String),
                pl.Series(decoded.visitor_ids, dtype=pl.String),
            )
            session_frames.append(sessions.with_columns(is_imported=values is imported))
            event_frames.append(_build_event_frame(decoded))
            if with_impressions:
                impression_frames.append(_build_impression_frame(decoded, sessions))
    clicks = complete_columns(_merge_copies(pl.concat(session_frames), pl.concat(event_frames)))
    if not with_impressions:
        return clicks
    impressions = (
        pl.concat(impression_frames)
        .sort("ts", maintain_order=True)
        .unique(["session_id", "list_id"], keep="first", maintain_order=True)
    )
    return pl.concat([impressions, clicks]).sort("ts", maintain_order=True)


def _merge_copies(sessions: pl.DataFrame, events: pl.DataFrame) -> pl.DataFrame:
    """Return `events` with the ids of their `sessions`, in time order and without copies."""
    session_indexes = np.repeat(np.arange(len(sessions)), sessions["event_count"].to_numpy())
    sessions = sessions.select(
        pl.exclude("event_count", "is_imported"),
        source=pl.when("is_imported").then(pl.int_range(pl.len())).otherwise(STREAM_SOURCE),
        has_many_records=pl.col("session_id").is_duplicated(),
    )
    clicks = sessions[session_indexes].hstack(events)
    repeated = drop_copies(clicks.filter("has_many_records"), _CONTENT)
    merged = pl.concat([clicks.filter(~pl.col("has_many_records")), repeated])
    return merged.sort("ts", "source_position", maintain_order=True)


def drop_copies(clicks: pl.DataFrame, content: Sequence[str]) -> pl.DataFrame:
    """Keep the first copy of each of `clicks`. `content` names its session, time, item and type.

    Workers' copies of a click share its `dedup_key`, and have the `source` STREAM_SOURCE. Each
    imported record is a source of its own, whose clicks are matched by `content` and occurrence.
    """
    session, ts, *_ = content
    is_repeat = pl.col("dedup_key") < 0
    occurrence = (
        pl.when(is_repeat)
        .then(-pl.col("dedup_key") % _OCCURRENCE_LIMIT)
        .otherwise(pl.col("source_position").rank("ordinal").over("source", *content))
    )
    return (
        clicks.unique(["source", session, ts, "dedup_key"], maintain_order=True)
        .with_columns(occurrence=occurrence)
        .unique([*content, "occurrence"], keep="first", maintain_order=True)
        .drop("occurrence")
    )


def _spread_values(values: pl.Series, has_value: BoolArray) -> pl.Series:
    """Return a series with `values` where `has_value` is true, and null elsewhere."""
    indexes = pl.Series(np.cumsum(has_value) - 1).set(pl.Series(~has_value), None)
    return values.gather(indexes)


def build_session_frame(
    headers: RecordArray, names: pl.Series, visitor_ids: pl.Series
) -> pl.DataFrame:
    """Return each record's ids and event count, from `headers`, `names` and `visitor_ids`."""
    name_counts = headers["name_count"].astype(np.int64)
    name_ends = np.cumsum(name_counts)
    is_anonymous = name_counts == 1
    return pl.DataFrame(
        {
            "session_id": names.gather(name_ends - name_counts),
            "user_id": names.gather(name_ends - 1).set(pl.Series(is_anonymous), None),
            "user_trusted": is_anonymous | (headers["untrusted_users"] & 1 == 0),
            "visitor_id": _spread_values(visitor_ids, headers["visitor_bytes"] != 0),
            "event_count": headers["event_count"].astype(np.int64),
        }
    )


def _build_event_frame(decoded: record_decoder.DecodedSessions) -> pl.DataFrame:
    events = decoded.events
    types = pl.Series(CLICK_TYPES, dtype=CLICK_SCHEMA["type"])
    view_ms = events["view_ms"].astype(np.int64)
    columns = {
        "item_id": pl.Series(decoded.item_ids, dtype=pl.String),
        "type": types.gather(events["kind"].copy()),
        "view_ms": pl.Series(view_ms).set(pl.Series(view_ms == UNKNOWN_VIEW_MS), None),
        **{name: pl.Series(events[name].copy()) for name in ("ts", "source_position", "dedup_key")},
    }
    has_detail = events["detail_bytes"] != 0
    for name in record_decoder.EventDetail.__struct_fields__:
        values = list(map(operator.attrgetter(name), decoded.details))
        columns[name] = _spread_values(pl.Series(values, dtype=CLICK_SCHEMA[name]), has_detail)
    return pl.DataFrame(columns)


def _build_impression_frame(
    decoded: record_decoder.DecodedSessions, sessions: pl.DataFrame
) -> pl.DataFrame:
    session_indexes = np.repeat(np.arange(len(sessions)), decoded.headers["impression_count"])
    impressions = sessions[session_indexes].with_columns(
        item_id=pl.lit(""),
        ts=pl.Series(decoded.impression_times_ms),
        type=pl.lit("impression"),
        list_id=pl.Series(decoded.impression_list_ids, dtype=pl.String),
    )
    return complete_columns(impressions)
