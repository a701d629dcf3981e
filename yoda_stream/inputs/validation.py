"""Warnings about input that parses correctly but is probably misconfigured."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

import polars as pl

from yoda_stream.common.frame_buckets import copy_rows
from yoda_stream.domain.click_frame import is_session_start
from yoda_stream.domain.placeholders import PLACEHOLDERS
from yoda_stream.domain.types import DEFAULT_IDLE_MS, Item
from yoda_stream.inputs.records.outcomes import format_value
from yoda_stream.inputs.report import InputReport

SAMPLE_ROWS = 5000
_FLOAT_ID = r"^[0-9]+\.0$|^[0-9][.,][0-9]+[eE]\+[0-9]+$"
_PRODUCT_EVENT = re.compile(
    r"type '(add(ed)?.?to.?(cart|basket|bag)|transaction|order|buy|purchased|click|view.?item)'",
    re.IGNORECASE,
)
_MIN_SHARED_USER_SESSIONS = 20
_MAX_USER_FRACTION = 0.3
_MIN_CONTINUATION_FRACTION = 0.02


def validate_events(
    buckets: Iterable[pl.DataFrame], sample: pl.DataFrame, click_count: int, report: InputReport
) -> None:
    """Warn in `report` of unmapped types, corrupt ids, no consent and no sessions.

    `buckets` can be iterated repeatedly, and divides `click_count` clicks by session id. `sample`
    holds the oldest `SAMPLE_ROWS` of them.
    """
    _validate_event_types(buckets, click_count, report)
    if not click_count:
        return
    for name in ("session_id", "item_id", "user_id"):
        validate_ids(sample[name], report)
    _validate_users(sample, report)
    if not sample["consent"].any() and not any(clicks["consent"].any() for clicks in buckets):
        report.warnings.append(f"none of {click_count:,} events has consent, so none is learned")
    if _count_continuations(sample) > _MIN_CONTINUATION_FRACTION * sample.height:
        return
    continuation_count = sum(map(_count_continuations, buckets))
    if continuation_count <= _MIN_CONTINUATION_FRACTION * click_count:
        first_unique = pl.col("session_id").is_unique().arg_max()
        firsts = [
            clicks.select(pl.col("session_id", "ts").get(first_unique))
            for clicks in buckets
            if len(clicks)
        ]
        example = pl.concat(firsts).sort("ts")["session_id"][0]
        report.warnings.append(
            f"{click_count - continuation_count:,} sessions for {click_count:,} events: "
            f"one-click sessions, such as {format_value(example)}, "
            "have no co-occurrences; session_id must stay the same during a visit"
        )


def validate_item_ids(
    clicks: pl.DataFrame | Iterable[pl.DataFrame], items: Sequence[Item]
) -> list[str]:
    """Return a warning if `clicks`, one frame or several, have item ids that are not in `items`."""
    if not items:
        return []
    catalog_ids = pl.Series([item.item_id for item in items], dtype=pl.String)
    group_ids = pl.Series([item.group_id for item in items], dtype=pl.String)
    known_ids = pl.concat([catalog_ids, group_ids.drop_nulls()])
    click_count = 0
    unknown_count = 0
    unknown_ids = pl.Series(dtype=pl.String)
    for frame in [clicks] if isinstance(clicks, pl.DataFrame) else clicks:
        unknown = frame["item_id"].filter(~frame["item_id"].is_in(known_ids.implode()))
        click_count += len(frame)
        unknown_count += len(unknown)
        new_ids = copy_rows(unknown.unique(maintain_order=True).to_frame()).to_series()
        unknown_ids = pl.concat([unknown_ids, new_ids]).unique(maintain_order=True)
    if unknown_ids.is_empty():
        return []
    return [
        f"{unknown_count:,} of {click_count:,} events name {len(unknown_ids):,} item "
        f"ids that match no catalogue row, such as {format_value(unknown_ids[0])}; "
        f"the catalogue's look like {format_value(catalog_ids[0])}"
        + _suggest_id_attribute(unknown_ids, items)
    ]


def _suggest_id_attribute(unknown_ids: pl.Series, items: Sequence[Item]) -> str:
    """Return a clause naming the attribute of `items` that has most of `unknown_ids`, if any."""
    ids = set(unknown_ids.head(SAMPLE_ROWS))
    matches = {
        (name, value)
        for item in items
        for name, value in item.attributes.items()
        if type(value) is str and value in ids
    }
    for name, count in Counter(name for name, _ in matches).most_common(1):
        if 2 * count > len(ids):
            return (
                f"; they match its {format_value(name)}, so name that column in "
                "inputs.catalog.item_id, or in inputs.catalog.group_id if variants share it"
            )
    return ""


def _validate_event_types(
    buckets: Iterable[pl.DataFrame], click_count: int, report: InputReport
) -> None:
    counts = {skip.reason: n for skip, n in report.skipped.most_common() if skip.is_unmapped_type}
    if not counts:
        return
    n_unmapped = sum(counts.values())
    top_reason = next(iter(counts))
    if not click_count:
        report.warnings.append(
            f"no known event type in {n_unmapped:,} events, such as {top_reason}; "
            "map the shop's names to view, cart and purchase in inputs.events.types"
        )
    elif n_unmapped > click_count and not any("view" in clicks["type"] for clicks in buckets):
        report.warnings.append(
            f"no event is a view, and {n_unmapped:,} were skipped, such as "
            f"{top_reason}; map the shop's names in inputs.events.types"
        )
    elif reasons := list(filter(_PRODUCT_EVENT.fullmatch, counts)):
        n_product_events = sum(counts[reason] for reason in reasons)
        report.warnings.append(
            f"{n_product_events:,} skipped events look like product events, "
            f"such as {reasons[0]}; map the shop's names in inputs.events.types"
        )


def validate_ids(ids: pl.Series, report: InputReport) -> None:
    """Warn in `report` of floats and placeholders among `ids`, which is named as its field."""
    if len(float_ids := ids.filter(ids.str.contains(_FLOAT_ID))):
        report.warnings.append(
            f"{ids.name} {format_value(float_ids[0])} is kept unchanged, but looks like an id that "
            "a spreadsheet or a data frame converted to a float; export that column as text"
        )
    if len(placeholders := ids.filter(ids.is_in(list(PLACEHOLDERS)))):
        report.warnings.append(
            f"{ids.name} {format_value(placeholders[0])} counts as one id, but looks like a "
            "placeholder for a missing value"
        )


def _validate_users(clicks: pl.DataFrame, report: InputReport) -> None:
    sessions = clicks.select("session_id", "user_id").unique()
    counts = sessions["user_id"].drop_nulls().value_counts(sort=True)
    for user_id, count in counts.head(1).iter_rows():
        if count >= max(_MIN_SHARED_USER_SESSIONS, _MAX_USER_FRACTION * sessions.height):
            report.warnings.append(
                f"user_id {format_value(user_id)} has {count:,} of the first {sessions.height:,} "
                "sessions, which count as one person's; leave the user id of guests empty"
            )


def _count_continuations(clicks: pl.DataFrame) -> int:
    """Count the `clicks` that are not the first of their session."""
    grouped = clicks.select(pl.col("session_id").hash(), "ts").sort("session_id", "ts")
    return int(grouped.select((~is_session_start("session_id", DEFAULT_IDLE_MS)).sum()).item())
