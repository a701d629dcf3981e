"""`neighbours` beside scikit-learn and `yoda`, and FLSH beside an exact scan."""

from pathlib import Path

import numpy as np
from sklearn.neighbors import NearestNeighbors
from threadpoolctl import threadpool_limits

from benchmarks.harness import Measurement, Options, main, measure_cpu_seconds
from yoda_stream.domain.feature_matrix import build_matrices
from yoda_stream.evaluation.evaluate import evaluate
from yoda_stream.inputs.files.load import read_events
from yoda_stream.models.baskets import build_basket_matrix
from yoda_stream.models.history import History
from yoda_stream.models.registry import fit_model, open_scorer
from yoda_stream.models.scorer import Candidates, QueryBatch
from yoda_stream.reproduction.flsh_recall import SEARCHES, SIZES
from yoda_stream.settings import Settings
from yoda_stream.settings.model import ModelSettings

TOP = 10


def compare_with_scikit_learn(directory: Path) -> list[Measurement]:
    """Fit, then list the most frequent items of each customer's 90 nearest by cosine."""
    clicks = read_events(directory / "events.parquet").clicks
    history = History.from_clicks(clicks, idle_ms=None, max_events=10_000)
    settings = ModelSettings(algorithm="neighbours")
    baskets = build_basket_matrix(history)
    dense = baskets.toarray()

    def run_ours() -> np.ndarray:
        out = Candidates.allocate(history.n_sessions, TOP)
        ptr, cells = build_matrices(history.event_ptr, history.events, 1)
        eligible = np.ones(history.items.n_rows, np.uint8)
        queries = QueryBatch(ptr, cells, eligible, allows_repeats=False)
        open_scorer(fit_model(history, settings)).score_queries(queries, out)
        return out.ids

    def run_scikit_learn(matrix: object) -> np.ndarray:
        nearest = NearestNeighbors(n_neighbors=settings.neighbours.size, metric="cosine")
        counts = nearest.fit(matrix).kneighbors_graph().astype(np.float32) @ dense
        # Ties go to the more popular item, as ours do.
        sort_keys = np.linspace(0, 0.5, dense.shape[1], dtype=np.float32) - counts * (1 - dense)
        return np.argpartition(sort_keys, TOP)[:, :TOP]

    overlap = (run_ours()[:, :, None] == run_scikit_learn(dense)[:, None, :]).any(axis=2).mean()
    best = min(
        measure_cpu_seconds(lambda form=form: run_scikit_learn(form), 5)
        for form in (dense, baskets)
    )
    label = "neighbours, MovieLens: fit and 943 lists"
    return [
        Measurement(
            label,
            1e3 * measure_cpu_seconds(run_ours, 5),
            "ms",
            "scikit-learn",
            1e3 * best,
            at_most=1,
        ),
        Measurement("  listed items that both agree on", 100 * overlap, "%"),
    ]


def compare_with_yoda(directory: Path) -> list[Measurement]:
    others = ["neighbours", "rules", "yoda-paper", "popular"]
    evaluation = evaluate(
        directory / "events.parquet",
        directory / "items.parquet",
        algorithms=["yoda", *others],
        settings=Settings(top=20, exclude="none"),
    )
    return [
        Measurement(
            f"{name}, Diginetica: a top 20 from the engine",
            evaluation[name].list_us,
            "us",
            "yoda",
            evaluation["yoda"].list_us,
            at_most=50 if name == "neighbours" else None,
        )
        for name in others
    ]


def compare_with_exact_scan() -> list[Measurement]:
    measurements = []
    for name, search in SEARCHES.items():
        recall, flsh_us, scan_us = search(SIZES[-1], 0)
        label = f"FLSH at {SIZES[-1]:,} items, {name}"
        measurements.append(Measurement(label, flsh_us, "us", "exact scan", scan_us, at_most=0.2))
        measurements.append(Measurement("  its recall", 100 * recall, "%", at_least=90))
    return measurements


def run_benchmark(options: Options) -> list[Measurement]:
    with threadpool_limits(1):
        measurements = compare_with_exact_scan()
        if options.data:
            measurements += compare_with_scikit_learn(options.data / "ml100k")
            measurements += compare_with_yoda(options.data / "diginetica")
    return measurements


if __name__ == "__main__":
    main(run_benchmark)
