"""The studies of Sarwar et al. 2000, section 4.3, with `yoda` in the same tables."""

import contextlib
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from yoda_stream.common.progress import log_step
from yoda_stream.domain.click_frame import CLICK_SCHEMA
from yoda_stream.errors import InputError, ModelError
from yoda_stream.evaluation.user_holdout import UserHoldout
from yoda_stream.inputs.files.load import read_events
from yoda_stream.reproduction.study import Study
from yoda_stream.settings.inputs import InputSettings
from yoda_stream.settings.model import ModelSettings
from yoda_stream.settings.papers import NeighborsOptions, RulesOptions

DENSITIES = (20, 40, 60, 80, 100)
_TOP = 10
_TEST_CUSTOMERS = 1000
_SMALL_TEST_CUSTOMERS = 250
_SPACES = {"original": "original", "svd": "SVD"}
_YODA = ModelSettings(algorithm="yoda")
_POPULAR = ModelSettings(algorithm="popular")
_F1_LABEL = "F1@10 in %"


class StudyParameters(NamedTuple):
    """The paper's choices for one kind of data, and the levels to study."""

    size: int
    dimensions: int
    support: float
    sizes: Sequence[int]
    ranks: Sequence[int]


MOVIES = StudyParameters(
    size=90,
    dimensions=20,
    support=0.02,
    sizes=(10, 20, 30, 50, 70, 90, 120, 200),
    ranks=(5, 10, 20, 50, 100, 300),
)
PURCHASES = StudyParameters(
    size=200,
    dimensions=300,
    support=0.001,
    sizes=(10, 25, 50, 100, 200, 300),
    ranks=(20, 100, 300, 800),
)


def read_customers(path: Path, settings: InputSettings) -> pl.DataFrame:
    """Read events from `path` with `settings`, or MovieLens's `u.data`.

    If any event has a user id, the users are the customers; otherwise the sessions are.
    """
    clicks = _read_u_data(path) if path.name == "u.data" else read_events(path, settings).clicks
    user_clicks = clicks.drop_nulls("user_id").with_columns(session_id="user_id")
    return user_clicks if len(user_clicks) else clicks


def describe_clicks(clicks: pl.DataFrame) -> str:
    """Return the customer count, product count and sparsity of `clicks` as text."""
    n_customers = clicks["session_id"].n_unique()
    n_products = clicks["item_id"].n_unique()
    sparsity = 1 - clicks.n_unique(["session_id", "item_id"]) / (n_customers * n_products)
    return f"{n_customers:,} customers, {n_products:,} products, sparsity {sparsity:.4f}"


def _read_u_data(path: Path) -> pl.DataFrame:
    columns = {"session_id": pl.String, "item_id": pl.String, "rating": pl.Int8, "ts": pl.Int64}
    try:
        ratings = pl.read_csv(path, has_header=False, separator="\t", schema=columns)
    except (OSError, pl.exceptions.PolarsError) as error:
        raise InputError(f"{path}: not a file of user, item, rating and time with tabs") from error
    null_counts = ratings.select(pl.sum_horizontal(pl.all().is_null())).to_series()
    if len(incomplete_rows := null_counts.is_between(1, len(columns) - 1).arg_true()):
        raise InputError(
            f"{path}, line {incomplete_rows[0] + 1}: expected user, item, rating and time"
        )
    ratings = ratings.drop_nulls()
    if ratings.is_empty():
        raise InputError(f"{path}: the file holds no ratings")
    clicks = ratings.drop("rating").with_columns(
        pl.col("ts") * 1000, type=pl.lit("view"), consent=True
    )
    return pl.concat([pl.DataFrame(schema=CLICK_SCHEMA), clicks], how="diagonal_relaxed").sort(
        "ts", maintain_order=True
    )


def run_studies(
    clicks: pl.DataFrame, parameters: StudyParameters, seeds: Sequence[int]
) -> list[Study]:
    """Return the five studies on `clicks` with `parameters`, measured for each of `seeds`."""
    size = Study("Neighbourhood size", "neighbours", _F1_LABEL, from_zero=False)
    rank = Study("Dimensions", "dimensions of the SVD", _F1_LABEL, log_x=True, from_zero=False)
    generation = Study("Generation", "generation", _F1_LABEL)
    formation = Study("Neighbourhood type", "neighbourhood", _F1_LABEL)
    density = Study("Density", "% of training entries kept", _F1_LABEL)
    rules = _find_longest_rules(UserHoldout.split_clicks(clicks, (), seeds[0]), parameters.support)
    for seed in seeds:
        evaluator = _CachingEvaluator(clicks, parameters, seed)
        with log_step(f"size and dimensions, seed {seed}"):
            _vary_size(size, evaluator, parameters.sizes)
            _vary_dimensions(rank, evaluator, parameters.ranks)
        with log_step(f"generation and neighbourhood type, seed {seed}"):
            _vary_option(generation, evaluator, "generation", ("most-frequent", "rules"))
            _vary_option(formation, evaluator, "neighbourhood", ("centre", "aggregate"))
        with log_step(f"density, seed {seed}"):
            _vary_density(density, evaluator, rules)
    return [size, rank, generation, formation, density]


def _vary_size(study: Study, evaluator: _CachingEvaluator, sizes: Sequence[int]) -> None:
    for size in sizes:
        for space, name in _SPACES.items():
            f1 = evaluator.measure_neighbors("test", representation=space, size=size)
            study.add_measurement(name, size, f1)
        f1 = evaluator.measure_neighbors("validation", size=size)
        study.add_measurement("original, validation", size, f1)
        study.add_measurement("yoda", size, evaluator.measure_f1(_YODA, "test"))


def _vary_dimensions(study: Study, evaluator: _CachingEvaluator, ranks: Sequence[int]) -> None:
    for rank in ranks:
        for holdout, name in ("test", "SVD"), ("validation", "SVD, validation"):
            f1 = evaluator.measure_neighbors(holdout, representation="svd", dimensions=rank)
            study.add_measurement(name, rank, f1)
        study.add_measurement("original", rank, evaluator.measure_neighbors("test"))
        study.add_measurement("yoda", rank, evaluator.measure_f1(_YODA, "test"))


def _vary_option(
    study: Study, evaluator: _CachingEvaluator, option: str, values: Sequence[str]
) -> None:
    for value in values:
        for space, name in _SPACES.items():
            f1 = evaluator.measure_neighbors("small", representation=space, **{option: value})
            study.add_measurement(name, value, f1)
        study.add_measurement("yoda", value, evaluator.measure_f1(_YODA, "small"))


def _vary_density(study: Study, evaluator: _CachingEvaluator, rules: ModelSettings) -> None:
    rules_name = "rules" + (f", left side up to {rules.rules.length}" if rules.rules.length else "")
    for density in DENSITIES:
        holdout = f"{density}%" if density < 100 else "test"
        for space, name in _SPACES.items():
            f1 = evaluator.measure_neighbors(holdout, representation=space)
            study.add_measurement(name, density, f1)
        for name, settings in (rules_name, rules), ("popular", _POPULAR), ("yoda", _YODA):
            study.add_measurement(name, density, evaluator.measure_f1(settings, holdout))


def _find_longest_rules(holdout: UserHoldout, support: float) -> ModelSettings:
    """Return the settings with the longest antecedent that can be mined at `support`."""
    longest, *longer = (
        ModelSettings(algorithm="rules", rules=RulesOptions(support=support, length=length))
        for length in (1, 2, None)
    )
    with contextlib.suppress(ModelError):
        for settings in longer:
            holdout.sample_customers(1).evaluate_top_n((), settings, _TOP)
            longest = settings
    return longest


class _CachingEvaluator:
    """One seed's holdouts by name. Each F1 is measured once, however many studies use it."""

    def __init__(self, clicks: pl.DataFrame, parameters: StudyParameters, seed: int) -> None:
        self._parameters = parameters
        self._seed = seed
        test = UserHoldout.split_clicks(clicks, (), seed).sample_customers(_TEST_CUSTOMERS)
        self._holdouts: dict[str, UserHoldout] = {
            "test": test,
            "small": test.sample_customers(_SMALL_TEST_CUSTOMERS),
            "validation": UserHoldout.split_clicks(test.known, (), seed + 1).sample_customers(
                _TEST_CUSTOMERS
            ),
        }
        self._holdouts.update(
            (f"{level}%", test.subsample_known(level / 100, seed)) for level in DENSITIES
        )
        self.measure_f1 = functools.cache(self._compute_f1)

    def measure_neighbors(self, holdout: str, **overrides: Any) -> float:
        """Return the F1 in % of `neighbours` on `holdout`, with the options `overrides`."""
        defaults = {"size": self._parameters.size, "dimensions": self._parameters.dimensions}
        options = NeighborsOptions(**defaults | overrides)
        return self.measure_f1(ModelSettings(algorithm="neighbours", neighbours=options), holdout)

    def _compute_f1(self, settings: ModelSettings, holdout: str) -> float:
        seeded = settings.model_copy(update={"seed": self._seed})
        return 100 * self._holdouts[holdout].evaluate_top_n((), seeded, _TOP).metrics["f1"].mean
