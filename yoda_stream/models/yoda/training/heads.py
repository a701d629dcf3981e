"""Fits the aggregators on the newest sessions, replayed against tables without them."""

import itertools
from collections.abc import Iterator

import numpy as np

from yoda_stream.common.spill import IN_MEMORY, release_pages
from yoda_stream.common.tasks import TaskRunner
from yoda_stream.kernels.array_types import Float32Array, Int64Array
from yoda_stream.models.history import History
from yoda_stream.models.model import Model, ModelInfo
from yoda_stream.models.session_blocks import take_sessions
from yoda_stream.models.yoda.schema import (
    HEADS_SHAPE,
    Horizon,
    Target,
    create_blank_arrays,
    create_default_aggregator,
)
from yoda_stream.models.yoda.serving.state import ServingState
from yoda_stream.models.yoda.serving.tables import TRAINED_CANDIDATE_COUNT
from yoda_stream.models.yoda.training.blas import limit_blas_threads
from yoda_stream.models.yoda.training.catalog import CatalogTables
from yoda_stream.models.yoda.training.embeddings import LearnedEmbeddings
from yoda_stream.models.yoda.training.examples import ExampleCollector
from yoda_stream.models.yoda.training.optimizer import TrainingExamples, fit_aggregator
from yoda_stream.models.yoda.training.tables import TableBuilder
from yoda_stream.settings.yoda import YodaOptions

# The newest sessions are held out in consecutive folds, each with tables from all before it. One
# long fold would teach the aggregator that popularity is staler than it is in service.
_FOLD_FRACTION = 0.1
_MAX_FOLD_EVENTS = 120_000
_MAX_FOLDS = 3
_MAX_REFITTED_EVENTS = 1_700_000  # Over all folds, if there are several.
_MAX_QUERIES = 96_000  # An example takes 7.7 KB, and 3.5 KB more with a past.
_MAX_TREND_QUERIES = 24_000
# Past either count, the examples are spilled while the fold's tables are in memory.
_LARGE_EVENT_COUNT = 2_000_000
_LARGE_ITEM_COUNT = 200_000
_MAX_TREND_PERIODS = 48
_MIN_EXAMPLES = 200
_EPOCHS = 5
_FINE_TUNING_EPOCHS = 3


def find_splits(history: History) -> list[int]:
    """Return the sessions of `history` at which folds start and end; none if data is too scarce."""
    event_ptr = history.event_ptr
    event_count = len(history.events)
    if event_count < _MIN_EXAMPLES:
        return []
    fold_count = min(max(_MAX_REFITTED_EVENTS // event_count, 1), _MAX_FOLDS)
    fold_size = min(_FOLD_FRACTION * event_count, _MAX_FOLD_EVENTS)
    starts = event_count - fold_size * np.arange(fold_count + 1)
    splits: list[int] = np.unique(np.searchsorted(event_ptr, starts)).tolist()
    held_out_count = event_count - event_ptr[splits[0]]
    return splits if held_out_count >= _MIN_EXAMPLES else []


def iterate_folds(history: History, splits: list[int]) -> Iterator[tuple[History, int, Int64Array]]:
    """Yield each fold between `splits`: `history` up to its end, and its first session.

    The rows are renumbered by the sessions before the fold; the old row of each is yielded too.
    """
    for split, stop in itertools.pairwise(splits):
        known, old_rows = history.slice_sessions(0, stop).renumber_by_early_popularity(split)
        yield known, split, old_rows


@limit_blas_threads()
def fit_fold_heads(
    history: History,
    catalog: CatalogTables,
    fold_embeddings: list[LearnedEmbeddings],
    splits: list[int],
    options: YodaOptions,
    seed: int,
    runner: TaskRunner,
) -> Float32Array:
    """Return the aggregators (HEADS_SHAPE) for `options` and `seed`; `runner` builds the tables.

    `fold_embeddings` has those of each fold of `history` between `splits`, over the rows of
    `history` and `catalog`.
    """
    fold_count = len(splits) - 1
    held_out_count = len(history.events) - history.event_ptr[splits[0]]
    is_large = (
        len(history.events) > _LARGE_EVENT_COUNT or history.items.n_clicked > _LARGE_ITEM_COUNT
    )
    spill = history.spill if is_large else IN_MEMORY
    examples, trend_examples = (
        TrainingExamples.allocate(min(held_out_count, limit), TRAINED_CANDIDATE_COUNT, spill)
        for limit in (_MAX_QUERIES, _MAX_TREND_QUERIES)
    )
    rng = np.random.default_rng(seed)
    has_catalog = len(catalog.arrays["token_weights"]) > 0
    folds = zip(iterate_folds(history, splits), fold_embeddings, strict=True)
    for (known, split, old_rows), embeddings in folds:
        fold_catalog = history.spill.store_arrays(catalog.reorder_rows(old_rows))
        embeddings = history.spill.store_arrays(embeddings.renumber_rows(old_rows))
        state = _fit_fold_state(known, split, fold_catalog, embeddings, options, seed, runner)
        collector = ExampleCollector(known, split, state, options.order, has_catalog, rng)
        collector.collect_without_trends(_MAX_QUERIES // fold_count, examples)
        history.spill.release_all_pages()
        collector.collect_with_trends(
            _MAX_TREND_QUERIES // fold_count, _MAX_TREND_PERIODS // fold_count, trend_examples
        )
        del known, fold_catalog, embeddings, state, collector  # Frees them before the next step.
    del folds
    return fit_heads(examples, trend_examples, seed)


def _fit_fold_state(
    history: History,
    split: int,
    catalog: CatalogTables,
    embeddings: LearnedEmbeddings,
    options: YodaOptions,
    seed: int,
    runner: TaskRunner,
) -> ServingState:
    """Fit tables on the sessions of `history` before `split`, for replaying the rest."""
    # Items that are never clicked would bias the aggregator against all cold-start items.
    catalog.arrays["on_sale"][:] = 0
    persons = history.links.persons
    queried_sessions = np.flatnonzero(np.isin(persons, persons[split:], kind="table"))
    _, queried_events = take_sessions(history.event_ptr, history.events, queried_sessions)
    history.spill.release_all_pages()
    builder = TableBuilder(history.slice_sessions(0, split), options, seed, runner)
    arrays = create_blank_arrays(0) | catalog.arrays
    arrays |= builder.fit_tables(catalog, embeddings, queried_events["item"])
    del builder
    info = ModelInfo("yoda", "", 0, 0, 0, 0, {})
    state = ServingState(Model(info, history.items, arrays), options)
    history.spill.release_all_pages()
    return state


def fit_heads(
    examples: TrainingExamples, trend_examples: TrainingExamples, seed: int
) -> Float32Array:
    """Return an aggregator for each horizon and target, without and with trends (HEADS_SHAPE).

    Each starts from its parent, and stays equal to it if `examples` or `trend_examples` has too few
    for it. A purchase head's parent is its click head, the next visit's is the session's, and a
    trend head's is the head without trends. `seed` shuffles the examples.
    """
    heads = np.empty(HEADS_SHAPE, np.float32)
    heads[:] = create_default_aggregator()
    for horizon, target in itertools.product(Horizon, Target):
        is_purchase = target == Target.PURCHASE
        head = heads[horizon, target]
        head[:] = heads[horizon if is_purchase else Horizon.SESSION, Target.CLICK]
        for has_trends, source in enumerate((examples, trend_examples)):
            indexes = source.find_examples(horizon, target)
            if len(indexes) >= _MIN_EXAMPLES:
                is_fine_tuning = is_purchase or bool(has_trends)
                head[has_trends:] = fit_aggregator(
                    source,
                    indexes,
                    target,
                    head[0],
                    epochs=_FINE_TUNING_EPOCHS if is_fine_tuning else _EPOCHS,
                    is_fine_tuning=is_fine_tuning,
                    seed=seed,
                )
                release_pages(source.features)
    return heads
