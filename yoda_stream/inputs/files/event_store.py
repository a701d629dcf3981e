"""The events of an input, deduplicated and with valid times, in memory or spilled in buckets."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np
import polars as pl

from yoda_stream.common.clock import DAY_MS, get_epoch_ms
from yoda_stream.common.frame_buckets import FrameBuckets, copy_rows, hash_buckets
from yoda_stream.common.spill import SpillDirectory
from yoda_stream.domain.click_frame import CLICK_SCHEMA, IS_IMPRESSION
from yoda_stream.errors import InputError
from yoda_stream.inputs.records.outcomes import Skip, format_value
from yoda_stream.inputs.records.times import EARLIEST_MS
from yoda_stream.inputs.report import InputReport
from yoda_stream.inputs.validation import SAMPLE_ROWS, validate_events
from yoda_stream.kernels.array_types import Int64Array

MAX_BUCKET_ROWS = 400_000
_SPREADSHEET_SERIAL_RANGE_MS = (36_526_000, 73_051_000)
"""The spreadsheet serial dates of 2000 and 2100, misread as epoch seconds."""
_SYNTHETIC_START_MS = 1_577_836_800_000
"""2020-01-01, the base of the timestamps assigned to a file that has none."""
_ROW = "\0input_row"
_PREVIOUS_TS = "\0previous_ts"
"""For a row without a valid time, the last valid time before it in the input."""
_INTERNAL_SCHEMA = {_ROW: pl.Int64(), _PREVIOUS_TS: pl.Int64()}


class EventStore:
    """Merges `frames`, which hold an input's clicks in input order, and completes `report`.

    With `spill`, a large input goes to disk, and each of `extra_columns` is text, or null if the
    input lacks it. Without, there is one bucket, with the columns of `frames`.
    """

    def __init__(
        self,
        frames: Iterable[pl.DataFrame],
        report: InputReport,
        spill: SpillDirectory | None = None,
        extra_columns: Sequence[str] = (),
    ) -> None:
        self.report = report
        self._is_valid = pl.col("ts").is_between(EARLIEST_MS, get_epoch_ms() + DAY_MS)
        self._row_count = 0
        self._first_valid_ms: int | None = None
        self._frames = [pl.Schema({**CLICK_SCHEMA, **_INTERNAL_SCHEMA}).to_frame()]
        self._buckets: FrameBuckets | None = None
        schema: dict[str, pl.DataType] = {
            **CLICK_SCHEMA,
            **dict.fromkeys(extra_columns, pl.String()),
            **_INTERNAL_SCHEMA,
        }
        for frame in self._number_rows(frames):
            self._frames.append(frame if spill is None else _conform_columns(frame, schema))
            if spill is not None and self._row_count > MAX_BUCKET_ROWS:
                self._buckets = self._buckets or FrameBuckets(spill, pl.Schema(schema))
                for stored in self._frames:
                    stored = _conform_columns(stored, schema)
                    self._buckets.append(stored, hash_buckets(stored["session_id"]))
                self._frames = []
        self._only_bucket: pl.DataFrame | None = None
        self._complete_report()

    @property
    def is_spilled(self) -> bool:
        """Whether the events are on disk."""
        return self._buckets is not None

    def iterate_buckets(self) -> Iterator[pl.DataFrame]:
        """Yield frames in time order, each with all events of its session ids, impressions too."""
        return (bucket.drop(_ROW) for bucket in self._iterate_merged())

    def __iter__(self) -> Iterator[pl.DataFrame]:
        """Yield the frames of `iterate_buckets` without their impressions."""
        return (bucket.filter(~IS_IMPRESSION) for bucket in self.iterate_buckets())

    def collect_clicks(self, condition: pl.Expr = ~IS_IMPRESSION) -> pl.DataFrame:
        """Return the events that meet `condition`, in time order and then input order."""
        if self._only_bucket is not None:
            return self._only_bucket.filter(condition).drop(_ROW)
        parts = [copy_rows(bucket.filter(condition)) for bucket in self._iterate_merged()]
        return pl.concat(parts).sort("ts", _ROW).drop(_ROW)

    def _number_rows(self, frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        last_valid_ms = None
        for frame in frames:
            previous_ms = pl.when(self._is_valid).then("ts").forward_fill()
            rows = pl.int_range(self._row_count, self._row_count + len(frame), dtype=pl.Int64)
            valid_times = frame.select(pl.col("ts").filter(self._is_valid)).to_series()
            if len(valid_times) == len(frame):
                previous_ms = pl.lit(None, pl.Int64)
            elif last_valid_ms:
                previous_ms = previous_ms.fill_null(last_valid_ms)
            if len(valid_times):
                self._first_valid_ms = self._first_valid_ms or valid_times[0]
                last_valid_ms = valid_times[-1]
            self._row_count += len(frame)
            yield frame.with_columns(rows.alias(_ROW), previous_ms.alias(_PREVIOUS_TS))

    def _iterate_unique(self) -> Iterator[pl.DataFrame]:
        """Yield the buckets without repeated event ids. A session's events are in input order."""
        if self._buckets is None:
            yield _drop_duplicates(pl.concat(self._frames, how="diagonal_relaxed"))
            return
        for bucket_range in self._buckets.plan_ranges(MAX_BUCKET_ROWS):
            yield _drop_duplicates(self._buckets.read_range(bucket_range))

    def _iterate_merged(self) -> Iterator[pl.DataFrame]:
        if self._only_bucket is not None:
            return iter([self._only_bucket])
        return map(self._order_by_time, self._iterate_unique())

    def _order_by_time(self, clicks: pl.DataFrame) -> pl.DataFrame:
        """Sort `clicks`, after replacing missing or implausible times: a file has no broker's."""
        if self._first_valid_ms is None:
            clicks = clicks.with_columns(ts=self._synthetic_times[clicks[_ROW].to_numpy()])
        elif not clicks.select(self._is_valid.all()).item():
            valid_ms = pl.when(self._is_valid).then("ts")
            session_ms = valid_ms.forward_fill().backward_fill().over("session_id")
            clicks = clicks.with_columns(
                ts=pl.coalesce(session_ms, _PREVIOUS_TS, self._first_valid_ms)
            )
        if not (clicks["ts"].is_sorted() and clicks[_ROW].is_sorted()):
            clicks = clicks.sort("ts", _ROW)
        return clicks.drop(_PREVIOUS_TS)

    @cached_property
    def _synthetic_times(self) -> Int64Array:
        """For each row of an input without a valid time, a time that keeps only the order."""
        times = np.full(self._row_count, np.iinfo(np.int64).max)
        for clicks in self._iterate_unique():
            times[clicks[_ROW].to_numpy()] = clicks["ts"].to_numpy()
        if len(times) and all(
            clicks["ts"].is_between(*_SPREADSHEET_SERIAL_RANGE_MS).all()
            for clicks in self._iterate_unique()
        ):
            raise InputError(
                f"{self.report.source}: times such as {times[0] / 1000:g} look like a spreadsheet's"
                " day numbers; format that column as yyyy-mm-dd hh:mm:ss and save it again"
            )
        times[np.argsort(times, kind="stable")] = np.arange(1, len(times) + 1)
        times += _SYNTHETIC_START_MS
        return times

    def _complete_report(self) -> None:
        report = self.report
        unique_count = 0
        click_count = 0
        invalid_count = 0
        first_invalid_rows: list[tuple[int, str]] = []
        samples: list[pl.DataFrame] = []
        for clicks in self._iterate_unique():
            invalid = clicks.select(_ROW, "session_id", "ts").remove(self._is_valid)
            invalid_count += len(invalid)
            first_invalid_rows += invalid.bottom_k(1, by=_ROW).drop("ts").rows()
            merged = self._order_by_time(clicks)
            product_clicks = merged.filter(~IS_IMPRESSION)
            unique_count += len(merged)
            click_count += len(product_clicks)
            samples.append(product_clicks.head(SAMPLE_ROWS))
            if self._buckets is None:
                self._only_bucket = merged
                self._frames = []
            else:
                samples = [copy_rows(pl.concat(samples).sort("ts", _ROW).head(SAMPLE_ROWS))]
        if duplicate_count := self._row_count - unique_count:
            report.add_outcome("", Skip("repeated event_id"), duplicate_count)
        if invalid_count and self._first_valid_ms is None:
            report.warnings.append(
                "no event has a time between 1980 and today, so only their order is used; "
                "if the times are in another field, name it in inputs.events.ts"
            )
        elif invalid_count:
            _, session_id = min(first_invalid_rows)
            report.warnings.append(
                f"{invalid_count:,} events have no time between 1980 and today, such as one of "
                f"session {format_value(session_id)}; each takes the time of an adjacent event"
            )
        report.accepted = unique_count
        validate_events(self, samples[0], click_count, report)


def _conform_columns(frame: pl.DataFrame, schema: dict[str, pl.DataType]) -> pl.DataFrame:
    return frame.select(
        (pl.col(name) if name in frame else pl.lit(None)).cast(dtype, strict=False).alias(name)
        for name, dtype in schema.items()
    )


def _drop_duplicates(clicks: pl.DataFrame) -> pl.DataFrame:
    event_ids = clicks["event_id"].drop_nulls()
    if event_ids.hash().n_unique() == len(event_ids):
        return clicks
    is_first = pl.struct("session_id", "event_id").is_first_distinct()
    return clicks.filter(is_first | pl.col("event_id").is_null())
