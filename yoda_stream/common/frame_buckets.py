"""Rows spilled to disk in numbered buckets, for grouping or sorting more than fits in memory."""

import io

import numpy as np
import polars as pl

from yoda_stream.common.spill import SpillDirectory

BUCKET_COUNT = 256
_BUCKET = "__bucket"
_MAX_PENDING_ROWS = 250_000


def hash_buckets(keys: pl.Series) -> pl.Series:
    """Return the bucket of each of `keys`. It is stable within one version of Polars."""
    return keys.hash() % BUCKET_COUNT


def copy_rows(frame: pl.DataFrame) -> pl.DataFrame:
    """Return a copy of `frame`. Selected strings otherwise keep their whole source in memory."""
    return pl.read_ipc_stream(
        frame.write_ipc_stream(None, compat_level=pl.CompatLevel.oldest()).getvalue()
    )


class FrameBuckets:
    """`BUCKET_COUNT` buckets of rows with `schema`, stored in `spill`."""

    def __init__(self, spill: SpillDirectory, schema: pl.Schema) -> None:
        self._file = spill.create_file()
        self._empty = pl.Schema({**schema, _BUCKET: pl.UInt32()}).to_frame()
        self._pending: list[pl.DataFrame] = []
        self._spans: list[list[tuple[int, int]]] = [[] for _ in range(BUCKET_COUNT)]
        self.row_counts = np.zeros(BUCKET_COUNT, np.int64)

    def append(self, frame: pl.DataFrame, buckets: pl.Series) -> None:
        """Add each row of `frame` to the end of its bucket in `buckets`."""
        buckets = buckets.cast(pl.UInt32).alias(_BUCKET)
        self.row_counts += np.bincount(buckets.to_numpy(), minlength=BUCKET_COUNT)
        self._pending.append(frame.with_columns(buckets))
        if sum(map(len, self._pending)) > _MAX_PENDING_ROWS:
            self._write_pending()

    def plan_ranges(self, max_rows: int) -> list[range]:
        """Split all buckets into ranges of at most `max_rows` rows, or else of a single bucket."""
        ranges = []
        start = 0
        for bucket in range(1, BUCKET_COUNT):
            if self.row_counts[start : bucket + 1].sum() > max_rows:
                ranges.append(range(start, bucket))
                start = bucket
        return [*ranges, range(start, BUCKET_COUNT)]

    def read_range(self, buckets: range) -> pl.DataFrame:
        """Return the rows of `buckets`. Those of one bucket keep their order."""
        stored = [
            pl.read_ipc_stream(self._file.read_bytes(*span))
            for bucket in buckets
            for span in self._spans[bucket]
        ]
        is_in_range = pl.col(_BUCKET).is_between(buckets.start, buckets.stop, "left")
        pending = [frame.filter(is_in_range) for frame in self._pending]
        return pl.concat([self._empty, *stored, *pending], rechunk=True).drop(_BUCKET)

    def _write_pending(self) -> None:
        rows = pl.concat(self._pending)
        self._pending = []
        for (bucket,), part in rows.partition_by(_BUCKET, as_dict=True).items():
            part.write_ipc_stream(buffer := io.BytesIO(), compression="lz4")
            self._spans[bucket].append((self._file.append(buffer.getvalue()), buffer.tell()))
