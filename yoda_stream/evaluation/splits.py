"""Splitting clicks into training and test sets."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime

import polars as pl

from yoda_stream.common.progress import log
from yoda_stream.errors import InputError
from yoda_stream.evaluation.cases import ALL_TIME, END_OF_TIME_MS

SPLIT_COLUMN = "split"
IS_TEST_ROW = pl.col(SPLIT_COLUMN) == "test"
_TEST_FRACTION = 0.1
MAX_TEST_EVENTS = 200_000  # Bounds the run time, and resolves half a point of HR.
_MIN_TEST_EVENTS = 2


@dataclass(frozen=True)
class Split:
    """Training clicks, test clicks, and the time interval in which cases are scored."""

    training: pl.DataFrame
    test: pl.DataFrame
    """Whole sessions. Clicks outside `scored_ms` serve only as context and as targets."""
    description: str
    select_training: Callable[[pl.DataFrame], pl.DataFrame]
    """Returns the training clicks of any part of the input."""
    scored_ms: tuple[int, int] = ALL_TIME


def compute_default_cutoff_ms(clicks: pl.DataFrame, until_ms: int | None) -> int:
    """Return the time at which the newest tenth of the `clicks` before `until_ms` starts.

    The fraction is of events, not of time, because real logs end in outliers with wrong clocks.
    """
    n_events = clicks["ts"].search_sorted(until_ms or END_OF_TIME_MS, "left")
    if until_ms and not n_events:
        return until_ms
    return int(clicks["ts"][n_events - compute_test_event_count(n_events)])


def compute_test_event_count(event_count: int) -> int:
    """Return how many of `event_count` events are tested by default."""
    fraction_count = max(int(_TEST_FRACTION * event_count), _MIN_TEST_EVENTS)
    return min(fraction_count, MAX_TEST_EVENTS, event_count)


def split_by_time(clicks: pl.DataFrame, since_ms: int, until_ms: int | None) -> Split:
    """Train on `clicks` before `since_ms`; test on sessions active from then to `until_ms`."""

    def select_training(part: pl.DataFrame) -> pl.DataFrame:
        return part.filter(pl.col("ts") < since_ms)

    training = select_training(clicks)
    if training.is_empty():
        raise InputError(
            f"no event is older than {format_time(since_ms)}, so there is nothing to train on"
        )
    scored_ms = since_ms, until_ms or END_OF_TIME_MS
    active = clicks.filter(pl.col("ts").is_between(*scored_ms, "left"))
    if active.is_empty():
        first_ms = clicks["ts"][0]
        last_ms = clicks["ts"][-1]
        raise InputError(
            f"no event is in the range to test; they run from {format_time(first_ms)}"
            f" to {format_time(last_ms)}"
        )
    test = clicks.join(active, on="session_id", how="semi", maintain_order="left")
    span = f"from {format_time(since_ms)}" + (f" to {format_time(until_ms)}" if until_ms else " on")
    return Split(training, test, f"by time, tested {span}", select_training, scored_ms)


def has_published_split(clicks: pl.DataFrame) -> bool:
    """Return whether `clicks` has a `split` column of train, test and optionally validation.

    Any other value means that the column has another purpose, such as the arm of an A/B test.
    """
    if SPLIT_COLUMN not in clicks.columns:
        return False
    values = set(clicks[SPLIT_COLUMN].unique().cast(pl.String))
    return values - {"valid", "validation"} == {"train", "test"}


def split_by_column(clicks: pl.DataFrame) -> Split:
    """Test on the `clicks` whose `split` is `test`, and train on the others."""

    def select_training(part: pl.DataFrame) -> pl.DataFrame:
        return part.filter(~IS_TEST_ROW)

    test = clicks.filter(IS_TEST_ROW)
    return Split(select_training(clicks), test, "by the `split` column", select_training)


def split_by_test_file(clicks: pl.DataFrame, test: pl.DataFrame) -> Split:
    """Test on `test`, and train on the `clicks` that are not in it: they may be the whole log."""

    def select_training(part: pl.DataFrame) -> pl.DataFrame:
        return part.join(test, ["session_id", "item_id", "ts"], "anti", maintain_order="left")

    training = select_training(clicks)
    if training.is_empty():
        raise InputError("every event is also a test event, so there is nothing to train on")
    if n_shared := len(clicks) - len(training):
        log.warning("%s test events were also among the events; not training on them", n_shared)
    return Split(training, test, "by a separate test file", select_training)


def group_by_user(clicks: pl.DataFrame) -> pl.DataFrame:
    """Merge each user's sessions in `clicks`, including clicks before login, into one."""
    user = pl.col("user_id")
    session_user = pl.coalesce(user.forward_fill(), user.backward_fill()).over("session_id")
    return clicks.with_columns(
        session_id=pl.coalesce("u" + session_user, "s" + pl.col("session_id")),
        event_id=pl.lit(None, pl.String),  # They are unique only within the old sessions.
    )


def format_time(epoch_ms: int) -> str:
    """Format `epoch_ms` as a UTC date and time."""
    return datetime.fromtimestamp(epoch_ms / 1000, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
