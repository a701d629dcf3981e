"""The result types of an evaluation, which are also the schema of `evaluate --json`."""

import msgspec


class Estimate(msgspec.Struct, frozen=True):
    """A mean from 0 to 1, with its 95% confidence interval."""

    mean: float
    low: float
    high: float


class SegmentResult(msgspec.Struct, frozen=True):
    """The metrics of one subset of the test cases."""

    n_cases: int
    metrics: dict[str, Estimate]


class SampleCase(msgspec.Struct, frozen=True):
    """One test case. Items are given by catalog title, or by id if they have none."""

    clicked: list[str]
    next_click: str
    rank: int
    """The 1-based rank of the next click in the list; 0 for a miss."""
    listed: list[str]


class AlgorithmResult(msgspec.Struct, frozen=True):
    """The metrics of one algorithm."""

    algorithm: str
    metrics: dict[str, Estimate]
    """`hr`, `mrr` and `ndcg`; under the papers' protocol `precision`, `recall` and `f1`."""
    coverage: float
    """The fraction of all known products that appeared in any list."""
    popularity_bias: float | None
    """Mean popularity of listed products over that of the targets; 1 is no bias."""
    training_s: float
    """The wall time to train one model."""
    list_us: float
    """CPU time for one list."""
    breakdown: dict[str, SegmentResult] = {}
    samples: list[SampleCase] = []
    same_category: float | None = None
    """For a placement, the fraction of listed products in a category of the request's items."""


class Evaluation(msgspec.Struct, frozen=True):
    """The method and the results of one evaluation. Index it by algorithm name."""

    mode: str
    group_by: str
    split: str
    """A description of the train/test split."""
    top: int
    exclude: str
    n_training_events: int
    n_sessions: int
    """Tested sessions, or users if grouped by them."""
    n_cases: int
    results: list[AlgorithmResult]
    placement: str | None = None
    task: str | None = None
    """What `placement` had to predict."""
    same_category: float | None = None
    """As in `AlgorithmResult`, for the targets."""

    def __getitem__(self, algorithm: str) -> AlgorithmResult:
        return {result.algorithm: result for result in self.results}[algorithm]
