"""The `evaluate` entry point of the Python API and the command line."""

import contextlib
from collections.abc import Sequence
from datetime import datetime

from yoda_stream.common.progress import log
from yoda_stream.common.spill import SpillDirectory
from yoda_stream.errors import SettingsError
from yoda_stream.evaluation.report import Evaluation
from yoda_stream.evaluation.runner import EvaluationOptions, run_evaluation
from yoda_stream.evaluation.splits import SPLIT_COLUMN
from yoda_stream.inputs.files.sources import Source, load_clicks, load_event_store, load_items
from yoda_stream.inputs.records.outcomes import RecordError, format_value
from yoda_stream.inputs.records.times import EARLIEST_MS, TimeReader
from yoda_stream.inputs.validation import validate_item_ids
from yoda_stream.settings import Settings

Time = datetime | str | int
_LATEST_MS = 10**14


def evaluate(
    events: Source,
    catalog: Source | None = None,
    *,
    test: Source | None = None,
    algorithms: Sequence[str] = (),
    mode: str = "split",
    group_by: str = "session",
    since: Time | None = None,
    until: Time | None = None,
    placement: str | None = None,
    settings: Settings | None = None,
) -> Evaluation:
    """Compare algorithms on files or polars frames, as `yoda-stream evaluate` does.

    Args:
        events: The clicks to train on and, without `test`, to split.
        catalog: The catalog items.
        test: Separate test clicks.
        algorithms: The algorithms; by default the configured one and three baselines.
        mode: `split`, `stream` or `papers`.
        group_by: `session` or `user`.
        since: The start of the test period.
        until: The end of the test period.
        placement: A placement to test on its strategy's own task, beside a simple baseline.
        settings: The settings; by default the built-in defaults.
    """
    settings = settings or Settings()
    names = [algorithms] if isinstance(algorithms, str) else algorithms
    options = EvaluationOptions(
        algorithms=names,
        mode=mode,
        group_by=group_by,
        since_ms=_parse_time_ms("since", since, settings),
        until_ms=_parse_time_ms("until", until, settings),
        has_test_file=test is not None,
        placement=placement,
    )
    spill = SpillDirectory.from_cache_directory(settings.cache_dir)
    clicks = load_event_store(events, settings.inputs, spill, [SPLIT_COLUMN])
    test_clicks = None if test is None else load_clicks(test, settings.inputs)
    items = load_items(catalog, settings.inputs)
    for warning in validate_item_ids(clicks, items):
        log.warning("warning: %s", warning)
    return run_evaluation(clicks, test_clicks, items, settings, options)


def _parse_time_ms(name: str, value: Time | None, settings: Settings) -> int | None:
    if value is None:
        return None
    with contextlib.suppress(RecordError):
        if (
            EARLIEST_MS
            <= (epoch_ms := TimeReader(settings.inputs).parse_timestamp(value))
            < _LATEST_MS
        ):
            return epoch_ms
    raise SettingsError(f"{name}: {format_value(value)} is not a time such as 2025-03-04T09:00:00Z")
