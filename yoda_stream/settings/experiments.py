"""Settings of A/B experiments."""

import itertools
from collections.abc import Collection
from typing import Annotated, Self

from pydantic import Field, model_validator

from yoda_stream.settings.base import Section
from yoda_stream.settings.rules import Placement, PlacementName, Rules
from yoda_stream.settings.strategies import Objective, Strategy

STREAM_PLACEMENT = "stream"
"""The placement of lists on Kafka, and of requests that name none."""
MAX_ARMS = 10
Name = PlacementName
"""Experiments and arms are named like placements: without the dot that separates a list id."""


class Arm(Section):
    """One variant of an experiment. What it leaves unset is as in the placement."""

    weight: Annotated[float, Field(gt=0, le=1e9)] = 1
    """The arm's share of the visitors, relative to the other arms' weights."""
    strategy: Strategy | None = None
    """The strategy to use in place of the placement's."""
    objective: Objective | None = None
    """The objective to use in place of the placement's."""
    rules: Rules = Rules()
    """Rules that apply in addition to the placement's."""
    model: Annotated[str, Field(min_length=1)] | None = None
    """The model version to use in place of the live one. Pruning spares it."""
    holdout: bool = False
    """Serve empty lists, so that the shop shows its own recommendations, or none."""

    def apply_to(self, placement: Placement) -> Placement:
        """Return `placement` with this arm's strategy, objective and rules."""
        changes = {
            "strategy": self.strategy or placement.strategy,
            "objective": self.objective or placement.objective,
            "rules": placement.rules.merge_with(self.rules),
        }
        return placement.model_copy(update=changes)

    @model_validator(mode="after")
    def _check_holdout(self) -> Self:
        overrides = self.model_dump(exclude_defaults=True).keys() - {"weight", "holdout"}
        if self.holdout and overrides:
            raise ValueError(f"a holdout serves empty lists, so it takes no {min(overrides)}")
        return self


class Experiment(Section):
    """An A/B test that splits visitors among arms."""

    placements: Annotated[list[PlacementName], Field(min_length=1)] | None = None
    """The placements that it changes; by default all. `stream` names the lists on Kafka, and
    requests without a placement."""
    arms: Annotated[dict[Name, Arm], Field(min_length=2, max_length=MAX_ARMS)]
    """From 2 to 10 named arms. The first is the baseline."""

    @property
    def weights(self) -> list[float]:
        """The weight of each arm, the baseline first."""
        return [arm.weight for arm in self.arms.values()]

    def covers_placement(self, placement: str) -> bool:
        """Return whether the experiment changes the lists of `placement`."""
        return self.placements is None or placement in self.placements


Experiments = dict[Name, Experiment]


def check_experiments(experiments: Experiments, placements: Collection[str]) -> None:
    """Raise `ValueError` if `experiments` share a placement, or name one not in `placements`."""
    known = sorted({*placements, STREAM_PLACEMENT})
    for name, experiment in experiments.items():
        if unknown := set(experiment.placements or ()).difference(known):
            raise ValueError(
                f"experiment {name!r} names the unknown placement {min(unknown)!r};"
                f" expected one of {', '.join(known)}"
            )
    for placement, pair in itertools.product(known, itertools.combinations(experiments, 2)):
        if all(experiments[name].covers_placement(placement) for name in pair):
            raise ValueError(
                f"experiments {pair[0]!r} and {pair[1]!r} both change the placement"
                f" {placement!r}; give each its own `placements`"
            )
