"""Figures 3 and 4 of Shahabi et al. 2001: Yoda against basic nearest neighbor (BNN)."""

from collections.abc import Iterator, Sequence

from yoda_stream.common.progress import log_step
from yoda_stream.domain.types import Item
from yoda_stream.evaluation.report import AlgorithmResult
from yoda_stream.evaluation.user_holdout import UserHoldout
from yoda_stream.reproduction.study import Study
from yoda_stream.reproduction.synthetic import N_CLUSTERS, N_TERMS, SyntheticBenchmark
from yoda_stream.settings.model import ModelSettings
from yoda_stream.settings.papers import NeighborsOptions, YodaPaperOptions

USERS = (500, 1000, 2000, 3000, 4000)
ITEMS = (1000, 2500, 5000, 10_000, 20_000, 50_000)
CUT_OFFS = (50, 100, 150, 200, 250)
_DEFAULT_ITEMS = 5000
_DEFAULT_CUT_OFF = 150


def reproduce_figures(seeds: Sequence[int]) -> list[Study]:
    """Return figures 3a, 3b, 4a and 4b, measured once for each of `seeds`."""
    time_by_users = Study("Figure 3a", "users, S", "µs a user")
    f1_by_items = Study("Figure 3b", "items, M", "F1 in %", log_x=True)
    f1_by_cut_off = Study("Figure 4a", "cut-off, N", "F1 in %")
    time_by_cut_off = Study("Figure 4b", "cut-off, N", "µs a user")
    for seed in seeds:
        with log_step(f"figures 3 and 4, seed {seed}"):
            _vary_users(time_by_users, seed)
            _vary_items(f1_by_items, seed)
            _vary_cut_off(f1_by_cut_off, time_by_cut_off, seed)
    return [time_by_users, f1_by_items, f1_by_cut_off, time_by_cut_off]


def _vary_users(time_study: Study, seed: int) -> None:
    benchmark = SyntheticBenchmark(_DEFAULT_ITEMS, n_properties=10, seed=seed)
    catalog = benchmark.build_catalog()
    for n_users in USERS:
        users = benchmark.generate_users(n_users)
        for name, result in _compare_algorithms(users, catalog, _DEFAULT_CUT_OFF, seed):
            time_study.add_measurement(name, n_users, result.list_us)


def _vary_items(f1_study: Study, seed: int) -> None:
    for n_items in ITEMS:
        benchmark = SyntheticBenchmark(n_items, n_properties=10, seed=seed)
        users = benchmark.generate_users(n_users=500)
        for name, result in _compare_algorithms(
            users, benchmark.build_catalog(), _DEFAULT_CUT_OFF, seed
        ):
            f1_study.add_measurement(name, n_items, 100 * result.metrics["f1"].mean)
        for name, f1 in _measure_references(benchmark, users, _DEFAULT_CUT_OFF, seed):
            f1_study.add_measurement(name, n_items, 100 * f1)


def _vary_cut_off(f1_study: Study, time_study: Study, seed: int) -> None:
    benchmark = SyntheticBenchmark(_DEFAULT_ITEMS, n_properties=5, seed=seed)
    users = benchmark.generate_users(n_users=1000)
    for cut_off in CUT_OFFS:
        for name, result in _compare_algorithms(users, benchmark.build_catalog(), cut_off, seed):
            f1_study.add_measurement(name, cut_off, 100 * result.metrics["f1"].mean)
            time_study.add_measurement(name, cut_off, result.list_us)
        for name, f1 in _measure_references(benchmark, users, cut_off, seed):
            f1_study.add_measurement(name, cut_off, 100 * f1)


def _measure_references(
    benchmark: SyntheticBenchmark, users: UserHoldout, cut_off: int, seed: int
) -> Iterator[tuple[str, float]]:
    """Yield the name and F1 of the series that the paper lacks: `yoda` and the oracle."""
    catalog = benchmark.build_catalog()
    result = users.evaluate_top_n(catalog, ModelSettings(seed=seed), cut_off, as_session=True)
    yield "yoda", result.metrics["f1"].mean
    yield "ceiling", benchmark.compute_oracle_f1(users, cut_off)


def _compare_algorithms(
    users: UserHoldout, catalog: list[Item], cut_off: int, seed: int
) -> Iterator[tuple[str, AlgorithmResult]]:
    paper_options = YodaPaperOptions(clusters=N_CLUSTERS, terms=N_TERMS, cut_off=cut_off)
    # The paper states no neighborhood size. Yoda is given K, so BNN is given the cluster size.
    neighbor_options = NeighborsOptions(size=users.known["session_id"].n_unique() // N_CLUSTERS)
    for name, settings in (
        ("yoda-paper", ModelSettings(algorithm="yoda-paper", yoda_paper=paper_options, seed=seed)),
        ("BNN", ModelSettings(algorithm="neighbours", neighbours=neighbor_options)),
    ):
        yield name, users.evaluate_top_n(catalog, settings, cut_off)
