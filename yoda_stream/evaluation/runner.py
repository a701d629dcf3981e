"""Running one evaluation: split the clicks, and test each algorithm on the same cases."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import polars as pl

from yoda_stream.common.clock import DAY_MS
from yoda_stream.common.progress import log, log_step
from yoda_stream.domain.types import Item
from yoda_stream.engine.warm_up import list_replay_tasks
from yoda_stream.errors import InputError, SettingsError
from yoda_stream.evaluation import splits
from yoda_stream.evaluation.cases import NO_TARGET, ProductEncoder, build_cases
from yoda_stream.evaluation.large_inputs import split_stored_events
from yoda_stream.evaluation.placements.evaluator import evaluate_placement
from yoda_stream.evaluation.recent_baseline import (
    PADDING_ALGORITHM,
    RECENTLY_VIEWED,
    RecentlyViewedEvaluator,
)
from yoda_stream.evaluation.replay import ReplayEvaluator
from yoda_stream.evaluation.report import Evaluation
from yoda_stream.evaluation.streaming import replay_with_retraining
from yoda_stream.evaluation.user_holdout import UserHoldout
from yoda_stream.inputs.files.event_store import EventStore
from yoda_stream.kernels.compiler.parallel import compile_ahead
from yoda_stream.models.history import History
from yoda_stream.models.offline import build_history, train_model
from yoda_stream.models.registry import get_scorer_class
from yoda_stream.settings import Settings

_BASELINES = "neighbours", "popular"
_MAX_TIED_FRACTION = 0.5
_DEFAULT_STREAM_DURATION_MS = DAY_MS
_MAX_CUSTOMERS = 50_000
_NEVER_IDLE_S = 1e12


@dataclass(frozen=True)
class EvaluationOptions:
    """The options of `yoda-stream evaluate` that are not settings."""

    algorithms: Sequence[str] = ()
    mode: str = "split"
    group_by: str = "session"
    since_ms: int | None = None
    until_ms: int | None = None
    has_test_file: bool = False
    placement: str | None = None

    def __post_init__(self) -> None:
        for algorithm in self.algorithms:
            if algorithm != RECENTLY_VIEWED or not self.replays_clicks:
                get_scorer_class(algorithm)
        if self.mode not in ("split", "stream", "papers"):
            raise SettingsError(f"unknown mode {self.mode!r}; choose split, stream or papers")
        if self.group_by not in ("session", "user"):
            raise SettingsError(f"cannot group by {self.group_by!r}; choose session or user")
        if self.has_test_file and (self.mode != "split" or self.has_time_range):
            raise SettingsError("a test file goes only with the mode split, without since or until")
        if self.placement is not None and (self.mode, self.group_by) != ("split", "session"):
            raise SettingsError(
                "a placement goes only with the mode split, grouped by session;"
                f" got mode {self.mode} and group_by {self.group_by}"
            )
        if self.mode == "papers" and self.has_time_range:
            raise SettingsError("the mode papers splits at random, so it takes no since or until")
        if self.since_ms and self.until_ms and self.until_ms <= self.since_ms:
            raise SettingsError(
                f"until ({splits.format_time(self.until_ms)}) must be later than"
                f" since ({splits.format_time(self.since_ms)})"
            )

    @property
    def replays_clicks(self) -> bool:
        """Whether the test is of the stream's lists."""
        return self.mode != "papers" and self.placement is None

    @property
    def needs_all_clicks(self) -> bool:
        """Whether the test reads the training clicks too, so that they must be in memory."""
        return self.mode != "split" or self.group_by == "user" or self.placement is not None

    @property
    def has_time_range(self) -> bool:
        return self.since_ms is not None or self.until_ms is not None


def run_evaluation(
    events: pl.DataFrame | EventStore,
    test: pl.DataFrame | None,
    catalog: Sequence[Item],
    settings: Settings,
    options: EvaluationOptions,
) -> Evaluation:
    """Evaluate the algorithms in `options` with `catalog` and `settings`.

    The test cases come from `test`, or from a split of `events` if `test` is `None`.
    """
    baselines = [*_BASELINES] if options.placement is None else []
    if options.replays_clicks:
        baselines.append(RECENTLY_VIEWED)
    names = dict.fromkeys(options.algorithms or (settings.model.algorithm, *baselines))
    if isinstance(events, EventStore) and (options.needs_all_clicks or not events.is_spilled):
        events = events.collect_clicks()
    if options.group_by == "user":
        assert isinstance(events, pl.DataFrame)
        events = splits.group_by_user(events)
        test = None if test is None else splits.group_by_user(test)
        sessions = settings.sessions.model_copy(update={"idle_timeout_s": _NEVER_IDLE_S})
        settings = settings.model_copy(update={"sessions": sessions})
    configurations = [
        _replace_algorithm(settings, PADDING_ALGORITHM if name == RECENTLY_VIEWED else name)
        for name in names
    ]
    named_configurations = dict(zip(names, configurations, strict=True))
    # Other cores compile the serving kernels while this one compiles those of training.
    with compile_ahead(list_replay_tasks([each.model.algorithm for each in configurations])):
        if isinstance(events, EventStore):
            split = split_stored_events(events, test, options.since_ms, options.until_ms)
        elif options.mode == "papers":
            return _evaluate_user_holdout(events, catalog, configurations, options.group_by)
        else:
            split = _split_clicks(events, test, options)
        if options.placement is not None:
            return evaluate_placement(options.placement, split, catalog, configurations)
        return _evaluate_next_click(events, split, catalog, settings, named_configurations, options)


def _evaluate_next_click(
    events: pl.DataFrame | EventStore,
    split: splits.Split,
    catalog: Sequence[Item],
    settings: Settings,
    configurations: dict[str, Settings],
    options: EvaluationOptions,
) -> Evaluation:
    products = ProductEncoder(catalog)
    # A user's joined sessions never end, so they never reach a profile.
    has_profiles = settings.profiles.enabled and options.group_by == "session"
    cases = build_cases(
        split.test, products, settings.sessions.idle_ms, split.scored_ms, has_profiles
    )
    scored_cases = cases.filter(pl.col("target") != NO_TARGET)
    _check_cases(cases.join(scored_cases, "session", "semi", maintain_order="left"), split)
    training_count = len(split.training)
    if options.mode == "split":
        started = time.perf_counter()
        with log_step("group the events into sessions"):
            history, training_count = _build_training_history(events, split, catalog, settings)
        grouping_s = time.perf_counter() - started
    results = []
    for name, configuration in configurations.items():
        evaluator_class = RecentlyViewedEvaluator if name == RECENTLY_VIEWED else ReplayEvaluator
        evaluator = evaluator_class(cases, products, split.training if has_profiles else None)
        if options.mode == "stream":
            since_ms, _ = split.scored_ms
            assert isinstance(events, pl.DataFrame)
            training_s = replay_with_retraining(evaluator, events, catalog, configuration, since_ms)
        else:
            started = time.perf_counter()
            with log_step(f"{name}: training on {training_count:,} events"):
                model = train_model(history, configuration)
            training_s = grouping_s + time.perf_counter() - started
            with log_step(f"{name}: serving {len(cases):,} test clicks"):
                evaluator.start_engine(model, catalog, configuration)
                evaluator.replay_until()
            del model
        results.append(evaluator.build_result(training_s))
        del evaluator  # Its engine holds the model.
    return Evaluation(
        mode=options.mode,
        group_by=options.group_by,
        split=split.description,
        top=settings.top,
        exclude=settings.exclude,
        n_training_events=training_count,
        n_sessions=scored_cases["session"].n_unique(),
        n_cases=len(scored_cases),
        results=results,
    )


def _build_training_history(
    events: pl.DataFrame | EventStore,
    split: splits.Split,
    catalog: Sequence[Item],
    settings: Settings,
) -> tuple[History, int]:
    """Return the history of the training part of `events`, and the number of its clicks."""
    click_counts = []

    def select_training(parts: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        for clicks in map(split.select_training, parts):
            click_counts.append(len(clicks))
            yield clicks

    parts = select_training(events if isinstance(events, EventStore) else [events])
    history = build_history(parts, catalog, settings)
    return history, sum(click_counts)


def _replace_algorithm(settings: Settings, algorithm: str) -> Settings:
    model = settings.model.model_copy(update={"algorithm": algorithm})
    return settings.model_copy(update={"model": model})


def _split_clicks(
    clicks: pl.DataFrame, test: pl.DataFrame | None, options: EvaluationOptions
) -> splits.Split:
    if test is not None:
        return splits.split_by_test_file(clicks, test)
    if (
        options.mode == "split"
        and not options.has_time_range
        and splits.has_published_split(clicks)
    ):
        return splits.split_by_column(clicks)
    since_ms = options.since_ms
    until_ms = options.until_ms
    if since_ms is None:
        since_ms = splits.compute_default_cutoff_ms(clicks, until_ms)
    if until_ms is None and options.mode == "stream":
        until_ms = since_ms + _DEFAULT_STREAM_DURATION_MS
    return splits.split_by_time(clicks, since_ms, until_ms)


def _check_cases(cases: pl.DataFrame, split: splits.Split) -> None:
    if cases.is_empty():
        raise InputError(
            f"split {split.description}, no test session has a second click to predict;"
            " try an earlier --since, or --group-by user"
        )
    is_tied = (pl.col("ts").diff().over("session") == 0) & (pl.col("type") != "purchase")
    if cases.select(is_tied.mean() > _MAX_TIED_FRACTION).item():
        log.warning(
            "warning: most test clicks have the time of the one before, so they are tested in a"
            " random order; lines of a basket need the type purchase"
        )


def _evaluate_user_holdout(
    clicks: pl.DataFrame, catalog: Sequence[Item], configurations: list[Settings], group_by: str
) -> Evaluation:
    top = configurations[0].top
    seed = configurations[0].model.seed
    holdout = UserHoldout.split_clicks(clicks, catalog, seed).sample_customers(_MAX_CUSTOMERS)
    results = []
    for configuration in configurations:
        with log_step(f"{configuration.model.algorithm}: training and listing"):
            results.append(holdout.evaluate_top_n(catalog, configuration.model, top))
    return Evaluation(
        mode="papers",
        group_by=group_by,
        split="80/20 within each customer",
        top=top,
        exclude="seen",
        n_training_events=len(holdout.known),
        n_sessions=holdout.hidden["session_id"].n_unique(),
        n_cases=len(holdout.hidden),
        results=results,
    )
