import polars as pl
from hypothesis import given
from hypothesis import strategies as st

from yoda_stream.common import frame_buckets
from yoda_stream.common.frame_buckets import BUCKET_COUNT, FrameBuckets
from yoda_stream.common.spill import SpillDirectory

SCHEMA = pl.Schema({"bucket": pl.Int64(), "text": pl.String()})
ROWS = st.tuples(st.sampled_from([0, 1, 7, BUCKET_COUNT - 1]), st.none() | st.text(max_size=20))


def test_ranges_return_every_row_in_the_order_of_its_bucket(monkeypatch, tmp_path):
    monkeypatch.setattr(frame_buckets, "_MAX_PENDING_ROWS", 5)

    @given(st.lists(st.lists(ROWS, max_size=6), max_size=5), st.integers(1, 12))
    def check_ranges(pieces, max_rows):
        buckets = FrameBuckets(SpillDirectory(tmp_path, min_bytes=0), SCHEMA)
        for rows in pieces:
            frame = pl.DataFrame(rows, SCHEMA, orient="row")
            buckets.append(frame, frame["bucket"])
        frames = [
            buckets.read_range(bucket_range) for bucket_range in buckets.plan_ranges(max_rows)
        ]
        assert all(len(frame) <= max_rows or frame["bucket"].n_unique() == 1 for frame in frames)
        actual = [
            row for frame in frames for row in frame.sort("bucket", maintain_order=True).rows()
        ]
        assert actual == sorted((row for rows in pieces for row in rows), key=lambda row: row[0])

    check_ranges()
