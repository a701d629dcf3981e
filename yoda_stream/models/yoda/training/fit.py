"""Trains a `yoda` model: tables and aggregators on all events, and embeddings on a sample."""

import itertools

import numpy as np
from scipy import sparse

from yoda_stream.common.progress import log_step
from yoda_stream.common.tasks import SERIAL_RUNNER
from yoda_stream.kernels.array_types import Array
from yoda_stream.models.history import History
from yoda_stream.models.scorer import FitPlan
from yoda_stream.models.yoda.schema import create_blank_arrays
from yoda_stream.models.yoda.training.blas import limit_blas_threads
from yoda_stream.models.yoda.training.catalog import embed_catalog
from yoda_stream.models.yoda.training.embeddings import EmbeddingTrainer, LearnedEmbeddings
from yoda_stream.models.yoda.training.heads import find_splits, fit_fold_heads, iterate_folds
from yoda_stream.models.yoda.training.sample import Sample, drop_unclicked_rows, select_sample
from yoda_stream.models.yoda.training.tables import TableBuilder
from yoda_stream.settings.yoda import YodaOptions


@limit_blas_threads()
def fit_yoda(history: History, options: YodaOptions, seed: int, plan: FitPlan) -> dict[str, Array]:
    """Return the model arrays for `history` under `options` and `plan`, deterministic in `seed`.

    Each long task is submitted before a step of many short ones, which keep other workers busy.
    """
    runner = plan.runner
    spill = history.spill
    if not history.items.n_clicked:
        return create_blank_arrays(history.items.n_rows) | embed_catalog(history, options).arrays

    with log_step("reading the catalogue's properties"):
        catalog = spill.store_arrays(embed_catalog(history, options))
    with log_step(f"learning item embeddings, and counting {len(history.events):,} events"):
        sample = spill.store_arrays(select_sample(history))
        splits = find_splits(history) if options.learned_aggregator and plan.heads is None else []
        spill.release_all_pages()
        embedding_task = runner.submit(_fit_embeddings, sample, catalog.token_matrix, splits, seed)
        builder = TableBuilder(history, options, seed, runner)
        *fold_embeddings, embeddings = spill.store_arrays(embedding_task.result())
        del embedding_task, sample  # A future holds its result in memory.
    with log_step("fitting the aggregator, clusters and wish-lists"):
        spill.release_all_pages()
        heads_task = None
        if splits:
            heads_task = runner.submit(
                fit_fold_heads,
                drop_unclicked_rows(history),
                catalog,
                fold_embeddings,
                splits,
                options,
                seed,
                # A task that waited for other tasks on local threads could starve them.
                runner if runner.is_distributed else SERIAL_RUNNER,
            )
        del fold_embeddings
        arrays = create_blank_arrays(0) | catalog.arrays
        arrays |= builder.fit_tables(catalog, embeddings, plan.query_items)
        heads = heads_task.result() if heads_task else plan.heads
    return arrays if heads is None else arrays | {"heads": heads}


@limit_blas_threads()
def _fit_embeddings(
    sample: Sample, token_matrix: sparse.csr_array, splits: list[int], seed: int
) -> list[LearnedEmbeddings]:
    """Return the embeddings before each fold between `splits`, and then those of the sample.

    `token_matrix`, `splits` and the rows of the results are those of the whole history.
    """
    history, first_session, rows = sample
    trainer = EmbeddingTrainer(token_matrix[rows], seed)
    prefixes = (
        (known.slice_sessions(0, split), old_rows)
        for known, split, old_rows in iterate_folds(
            history, [each - first_session for each in splits]
        )
    )
    results = []
    for prefix, old_rows in itertools.chain(prefixes, [(history, np.arange(len(rows)))]):
        embeddings = trainer.fit_embeddings(prefix, old_rows)
        results.append(embeddings._replace(rows=rows[old_rows[embeddings.rows]]))
    return results
