"""Says in one sentence what the estimates of an experiment show."""

from collections.abc import Sequence

from yoda_stream.experiments.report import METRIC_LABELS, ArmReport, Metric
from yoda_stream.experiments.statistics import Estimate


def find_winner(arms: Sequence[ArmReport], metric: Metric) -> ArmReport | None:
    """Return the best of `arms` that beats the baseline in `metric`, or it if it beats all."""
    baseline, *others = arms
    if better := [arm for arm in others if _is_better(arm.lift[metric])]:
        return max(better, key=lambda arm: arm.lift[metric].low or 0)
    return baseline if all(_is_worse(arm.lift[metric]) for arm in others) else None


def is_decided(lift: Estimate) -> bool:
    """Return whether the interval of `lift` excludes 0."""
    return _is_better(lift) or _is_worse(lift)


def write_conclusion(arms: Sequence[ArmReport], metric: Metric, has_mismatch: bool) -> str:
    """Return the conclusion about `metric` in `arms`; with `has_mismatch` there is none."""
    baseline, *others = arms
    label = METRIC_LABELS[metric]
    if has_mismatch:
        return (
            "Nothing can be concluded: the arms' visitor counts do not match their weights"
            " (a sample ratio mismatch), so check that every arm's clicks are tracked alike."
        )
    if all(arm.lift[metric].low is None for arm in others):
        return "Nothing can be concluded yet: there are too few buyers to compare the arms."
    winner = find_winner(arms, metric)
    if winner and winner is not baseline:
        lift = winner.lift[metric]
        return f"{winner.name} beats {baseline.name}: its {label} is {_describe_range(lift)}."
    ranges = "; ".join(f"in {arm.name} it is {_describe_range(arm.lift[metric])}" for arm in others)
    if winner:
        return f"{baseline.name} has the highest {label}: {ranges}."
    return f"No arm has been shown to beat {baseline.name} in {label}: {ranges}."


def _is_better(lift: Estimate) -> bool:
    return lift.low is not None and lift.low > 0


def _is_worse(lift: Estimate) -> bool:
    return lift.high is not None and lift.high < 0


def _describe_range(lift: Estimate) -> str:
    if lift.low is None:
        return "not known yet"
    if lift.high is None:
        return f"at least {_describe_change(lift.low)}"
    if lift.low > 0:
        return f"{lift.low:.1%} to {lift.high:.1%} higher"
    if lift.high < 0:
        return f"{-lift.high:.1%} to {-lift.low:.1%} lower"
    return f"between {_describe_change(lift.low)} and {_describe_change(lift.high)}"


def _describe_change(lift: float) -> str:
    return f"{abs(lift):.1%} {'lower' if lift < 0 else 'higher'}"
