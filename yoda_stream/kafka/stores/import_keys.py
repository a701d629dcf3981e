"""Compares the history keys of an import with those of earlier imports."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import polars as pl

from yoda_stream.common.clock import HOUR_MS, MINUTE_MS
from yoda_stream.common.frame_buckets import FrameBuckets, hash_buckets
from yoda_stream.common.spill import SpillDirectory
from yoda_stream.engine.sessions.record_format import ORIGIN_SEPARATOR

_KEY_PATTERN = (
    rf"(?s)\A(?<session_id>.*)\|(?<first_ms>-?\d+)\|(?<last_ms>-?\d+)(?:{ORIGIN_SEPARATOR}\w+)?\z"
)
_SCHEMA = pl.Schema(
    {
        "key": pl.String(),
        "session_id": pl.String(),
        "first_ms": pl.Int64(),
        "last_ms": pl.Int64(),
        "is_set": pl.Boolean(),
    }
)
_KEYS_PER_RANGE = 300_000
_ZONE_STEP_MS = 15 * MINUTE_MS
_MAX_ZONE_SHIFT_MS = 14 * HOUR_MS
_ZONE_INVARIANTS = (
    pl.col("session_id"),
    (pl.col("last_ms") - pl.col("first_ms")).alias("length_ms"),
    (pl.col("first_ms") % _ZONE_STEP_MS).alias("phase_ms"),
)


class KeyComparison(NamedTuple):
    """The session counts of an import."""

    session_count: int
    renewed_count: int
    """Those that an earlier import wrote too."""
    replaced_count: int
    """Those of earlier imports that are the same sessions in another time zone."""


def parse_keys(keys: Sequence[bytes]) -> pl.DataFrame:
    """Return the history `keys` as `key`, `session_id`, `first_ms` and `last_ms`."""
    texts = pl.Series("key", [key.decode(errors="replace") for key in keys], pl.String)
    fields = texts.str.extract_groups(_KEY_PATTERN).struct.unnest()
    return fields.cast({"first_ms": pl.Int64, "last_ms": pl.Int64}).insert_column(0, texts)


class ImportKeys:
    """The keys of earlier imports and of this one, grouped by session id in `spill`."""

    def __init__(self, spill: SpillDirectory) -> None:
        self._stored = FrameBuckets(spill, _SCHEMA)
        self._new = FrameBuckets(spill, _SCHEMA)

    def add_stored(self, keys: pl.DataFrame, has_value: Sequence[bool]) -> None:
        """Add the parsed `keys` from history in offset order; a tombstone has no `has_value`."""
        keys = keys.with_columns(is_set=pl.Series(has_value, dtype=pl.Boolean)).drop_nulls()
        self._stored.append(keys, hash_buckets(keys["session_id"]))

    def add_new(self, keys: pl.DataFrame, has_events: Sequence[bool]) -> None:
        """Add the parsed `keys` of this import; a record of impressions has no `has_events`."""
        keys = keys.with_columns(is_set=pl.Series(has_events, dtype=pl.Boolean))
        self._new.append(keys, hash_buckets(keys["session_id"]))

    def compare_keys(self) -> KeyComparison:
        """Count this import's sessions, and those that it renews or replaces.

        One time-shifted match may be chance, so most new sessions of a nonzero length need one.
        """
        session_count = 0
        renewed_count = 0
        copy_count = 0
        vote_balance = 0
        for new, stored in self._iterate_ranges():
            sessions = _select_sessions(new.filter("is_set"))
            session_count += len(sessions)
            renewed_count += len(sessions.join(stored, on="key", how="semi"))
            matches = _match_time_shifts(new, stored)
            copy_count += len(_select_sessions(stored.join(matches, on="key", how="semi")))
            voters = new.join(stored, on="key", how="anti").filter(
                pl.col("last_ms") > pl.col("first_ms")
            )
            matched_count = len(voters.filter(pl.col("key").is_in(matches["key_new"].implode())))
            vote_balance += matched_count - (len(voters) - matched_count)
        return KeyComparison(session_count, renewed_count, copy_count if vote_balance > 0 else 0)

    def iterate_shifted_copies(self) -> Iterator[list[bytes]]:
        """Yield, in groups, the stored keys that `KeyComparison.replaced_count` is about."""
        for new, stored in self._iterate_ranges():
            keys = _match_time_shifts(new, stored)["key"].unique().sort()
            yield keys.cast(pl.Binary).to_list()

    def _iterate_ranges(self) -> Iterator[tuple[pl.DataFrame, pl.DataFrame]]:
        """Yield the new keys and the current stored keys of each range of buckets."""
        larger = max(self._new, self._stored, key=lambda buckets: buckets.row_counts.sum())
        for buckets in larger.plan_ranges(_KEYS_PER_RANGE):
            stored = self._stored.read_range(buckets).unique("key", keep="last").filter("is_set")
            yield self._new.read_range(buckets), stored


def _select_sessions(keys: pl.DataFrame) -> pl.DataFrame:
    """Return one of `keys` for each session. A long order's extra records lie in its time span."""
    previous_end_ms = pl.col("last_ms").cum_max().shift().over("session_id")
    return keys.sort("first_ms", -pl.col("last_ms"), "key").filter(
        (pl.col("first_ms") > previous_end_ms).fill_null(True)
    )


def _match_time_shifts(new: pl.DataFrame, stored: pl.DataFrame) -> pl.DataFrame:
    """Pair each `key` that is only in `stored` with any `key_new` only in `new` that it equals.

    Two keys are equal here if they differ only by a possible offset between time zones.
    """
    stored_only, new_only = (
        keys.join(other_keys, on="key", how="anti").select("key", "first_ms", *_ZONE_INVARIANTS)
        for keys, other_keys in ((stored, new), (new, stored))
    )
    return stored_only.join(
        new_only, on=["session_id", "length_ms", "phase_ms"], suffix="_new"
    ).filter((pl.col("first_ms") - pl.col("first_ms_new")).abs() <= _MAX_ZONE_SHIFT_MS)
