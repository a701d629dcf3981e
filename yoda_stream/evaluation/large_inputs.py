"""Splits events that are on disk, and loads only those that the test needs."""

import polars as pl

from yoda_stream.common.frame_buckets import copy_rows
from yoda_stream.domain.click_frame import IS_IMPRESSION, VISITOR_ID
from yoda_stream.evaluation import splits
from yoda_stream.evaluation.cases import END_OF_TIME_MS
from yoda_stream.inputs.files.event_store import EventStore


def split_stored_events(
    events: EventStore, test: pl.DataFrame | None, since_ms: int | None, until_ms: int | None
) -> splits.Split:
    """Split `events` by `test`, by their `split` column, or by `since_ms` and `until_ms`.

    The result's `training` has only the past of the tested people.
    """
    if test is not None:
        return splits.split_by_test_file(_collect_related_clicks(events, test), test)
    if since_ms is None and until_ms is None:
        labels = pl.concat(clicks.select(splits.SPLIT_COLUMN).unique() for clicks in events)
        if splits.has_published_split(labels):
            tested = events.collect_clicks(splits.IS_TEST_ROW & ~IS_IMPRESSION)
            return splits.split_by_column(_collect_related_clicks(events, tested))
    end_ms = until_ms or END_OF_TIME_MS
    since_ms = since_ms or _compute_cutoff_ms(events, end_ms)
    is_tested = pl.col("ts").is_between(since_ms, end_ms, "left") & ~IS_IMPRESSION
    clicks = _collect_related_clicks(events, events.collect_clicks(is_tested))
    return splits.split_by_time(clicks, since_ms, until_ms)


def _compute_cutoff_ms(events: EventStore, until_ms: int) -> int:
    """Return `compute_default_cutoff_ms` of `events` and `until_ms`."""
    newest_times = pl.Series(dtype=pl.Int64)
    event_count = 0
    for clicks in events:
        times = clicks["ts"].filter(clicks["ts"] < until_ms)
        event_count += len(times)
        newest_times = pl.concat([newest_times, times]).top_k(splits.MAX_TEST_EVENTS)
    if not event_count:
        return until_ms
    return int(newest_times.sort()[-splits.compute_test_event_count(event_count)])


def _collect_related_clicks(events: EventStore, tested: pl.DataFrame) -> pl.DataFrame:
    """Return the sessions in `events` of the people in `tested`, which their profiles may hold.

    The oldest and the newest of the other clicks are included, so that a split sees the time span.
    """
    is_own_user = pl.col("user_id").is_in(tested["user_id"].drop_nulls().implode())
    is_own_session = pl.col("session_id").is_in(tested["session_id"].implode())
    visitor_ids = [tested.select(VISITOR_ID).to_series()]
    for clicks in events:
        related = clicks.filter(is_own_user | is_own_session)
        visitor_ids.append(copy_rows(related.select(VISITOR_ID.unique())).to_series())
    is_own_visitor = VISITOR_ID.is_in(pl.concat(visitor_ids).implode())
    is_related = pl.col("session_id").is_in(pl.col("session_id").filter(is_own_visitor).implode())
    is_other = ~is_related & ~IS_IMPRESSION
    is_extreme = is_other & ((is_other.cum_sum() == 1) | (is_other.cum_sum() == is_other.sum()))
    return events.collect_clicks((is_related & ~IS_IMPRESSION) | is_extreme)
