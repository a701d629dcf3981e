"""Answers a subject access request from live sessions, history, profiles and outcomes."""

from collections.abc import Collection, Iterator
from typing import Any

import polars as pl

from yoda_stream.engine.profiles import entries
from yoda_stream.engine.sessions.frames import decode_sessions, summarize_records
from yoda_stream.experiments.outcomes import decode_outcomes, decode_record
from yoda_stream.kafka.admin.topics import TopicNames, ensure_topics
from yoda_stream.kafka.stores.subjects import SubjectFinder, Subjects
from yoda_stream.settings import Settings

type ExportLine = dict[str, Any]

_EVENT_FIELDS = ("ts", "type", "item_id", "view_ms", "price", "quantity", "list_id")
_SHARED_SESSION_NOTE = "another user also logged in, and the events cannot be told apart"


async def export_subjects(settings: Settings, subjects: Subjects) -> list[ExportLine]:
    """Return an object for each record about `subjects` in the topics of `settings`.

    A user's export holds no other user's id or events, even under a session id that they share.
    """
    await ensure_topics(settings, create=False)
    names = TopicNames.from_settings(settings)
    lines: list[ExportLine] = []
    async with SubjectFinder.open(settings, subjects) as finder:
        await finder.resolve_session_ids()
        for partition, records in (await finder.find_session_records()).items():
            store = "history" if partition.topic == names.history else "sessions"
            for key, value in records.items():
                lines += _describe_session(store, key, value, subjects)
        for key, value in (await finder.find_outcome_records()).items():
            lines += _describe_outcomes(key, value, subjects)
        profile_records = await finder.find_profile_records(subjects)
    return lines + [_describe_entry(key, value) for key, value in profile_records.items()]


def _describe_session(
    store: str, key: bytes, value: bytes, subjects: Subjects
) -> Iterator[ExportLine]:
    for session in summarize_records([value]):
        events = decode_sessions([(key, value)], with_impressions=True).select(_EVENT_FIELDS)
        line = {"store": store, "session_id": session.session_id, "visitor_id": session.visitor_id}
        yield from _attach_events(line, [session.visitor_id], session.user_ids, events, subjects)


def _describe_outcomes(key: bytes, value: bytes, subjects: Subjects) -> Iterator[ExportLine]:
    record = decode_record(value)
    phase, _, _ = key.decode().rpartition("/")
    line = {"store": "outcomes", "phase": phase, "session_id": record.session_id}
    events = decode_outcomes([value]).drop("session_id")
    return _attach_events(line, record.visitor_ids, record.user_ids, events, subjects)


def _attach_events(
    line: ExportLine,
    visitor_ids: Collection[str],
    user_ids: Collection[str],
    events: pl.DataFrame,
    subjects: Subjects,
) -> Iterator[ExportLine]:
    """Yield `line` with as much of `user_ids` and `events` as `subjects` may see, if any."""
    is_requested_whole = line["session_id"] in subjects.session_ids or any(
        visitor_id in subjects.visitor_ids for visitor_id in visitor_ids
    )
    if is_requested_whole or subjects.user_ids.issuperset(user_ids):
        rows = [
            {name: value for name, value in row.items() if value not in (None, "")}
            for row in events.iter_rows(named=True)
        ]
        yield line | {"user_ids": list(user_ids), "events": rows}
    elif own_ids := subjects.user_ids.intersection(user_ids):
        yield line | {"user_ids": sorted(own_ids), "withheld": _SHARED_SESSION_NOTE}


def _describe_entry(key: bytes, value: bytes) -> ExportLine:
    id_field = "user_id" if key[0] == entries.USER else "visitor_id"
    line: ExportLine = {
        "store": "profiles",
        id_field: entries.decode_id(key[1 : -entries.ID_BYTES]),
    }
    try:
        entry, size = entries.decode_entry(value)
        items = [item._asdict() for item in entry.decode_items()]
    except ValueError:
        return line | {"withheld": "the record is damaged"}
    if entry.owner != entries.NO_USER:
        line["user_id"] = entries.decode_id(entry.owner)
    if session_id := value[size:].decode(errors="replace"):
        line["session_id"] = session_id
    return line | {
        "is_login": entry.is_login,
        "ts": entry.ts,
        "stored_ms": entry.stored_ms,
        "items": items,
    }
