"""Phases: the times during which an experiment ran with one definition.

Any change of its arms, weights or placements starts a new phase, and no report spans two. The field
names of these types are stored in the ledger, and must not change.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Self

import msgspec
import xxhash
from msgspec.structs import replace

from yoda_stream.common.clock import HOUR_MS
from yoda_stream.settings.experiments import Arm, Experiment

_RESUME_WINDOW_MS = HOUR_MS
"""An unchanged experiment that starts again within this time continues its phase."""


class ArmDefinition(msgspec.Struct, frozen=True, omit_defaults=True):
    """The settings of one arm."""

    name: str
    weight: float
    holdout: bool = False
    strategy: str | None = None
    objective: str | None = None
    model: str | None = None
    rules: str | None = None
    """A digest, since a list of blocked items may not fit in a record."""

    @classmethod
    def from_settings(cls, name: str, arm: Arm) -> Self:
        """Return the definition of `arm`, which is called `name`."""
        digest = None
        if rules := arm.rules.model_dump(exclude_defaults=True):
            text = json.dumps(rules, sort_keys=True, default=_convert_to_json)
            digest = xxhash.xxh3_64_hexdigest(text.encode())
        return cls(name, arm.weight, arm.holdout, arm.strategy, arm.objective, arm.model, digest)


class Definition(msgspec.Struct, frozen=True):
    """The settings of one experiment, in a form that is equal in every process."""

    arms: tuple[ArmDefinition, ...]
    placements: tuple[str, ...] | None = None

    @classmethod
    def from_settings(cls, experiment: Experiment) -> Self:
        """Return the definition of `experiment`."""
        arms = tuple(ArmDefinition.from_settings(*entry) for entry in experiment.arms.items())
        return cls(arms, tuple(sorted(set(experiment.placements or ()))) or None)

    @property
    def weights(self) -> list[float]:
        """The weight of each arm, the baseline first."""
        return [arm.weight for arm in self.arms]


class Phase(msgspec.Struct, frozen=True):
    """One definition of an experiment, and when it ran by the broker's clock."""

    name: str
    number: int
    """From 1, within the experiment."""
    definition: Definition
    start_ms: int
    stop_ms: int | None = None
    pauses: tuple[tuple[int, int], ...] = ()
    """The start and end of each time in between during which it did not run."""

    @property
    def key(self) -> str:
        """Identifies the phase in stored records."""
        return f"{self.name}/{self.number}"


def define_experiments(experiments: Mapping[str, Experiment]) -> dict[str, Definition]:
    """Return the definition of each of `experiments`, by name."""
    return {name: Definition.from_settings(experiment) for name, experiment in experiments.items()}


def get_running_definitions(phases: Sequence[Phase]) -> dict[str, Definition]:
    """Return by name the definitions of those `phases` that have not stopped."""
    return {phase.name: phase.definition for phase in phases if phase.stop_ms is None}


def apply_definitions(
    phases: Sequence[Phase], definitions: Mapping[str, Definition], time_ms: int
) -> tuple[Phase, ...]:
    """Return `phases`, oldest first, given that exactly `definitions` run from `time_ms` on."""
    updated = [
        replace(phase, stop_ms=time_ms)
        if phase.stop_ms is None and definitions.get(phase.name) != phase.definition
        else phase
        for phase in phases
    ]
    latest_indexes = {phase.name: index for index, phase in enumerate(updated)}
    for name, definition in definitions.items():
        if (index := latest_indexes.get(name)) is None:
            updated.append(Phase(name, 1, definition, time_ms))
            continue
        latest = updated[index]
        if latest.stop_ms is None:
            continue
        if latest.definition == definition and time_ms - latest.stop_ms < _RESUME_WINDOW_MS:
            pauses = (*latest.pauses, (latest.stop_ms, time_ms))
            updated[index] = replace(latest, stop_ms=None, pauses=pauses)
        else:
            updated.append(Phase(name, latest.number + 1, definition, time_ms))
    return tuple(updated)


def _convert_to_json(value: object) -> object:
    return sorted(value) if isinstance(value, frozenset | set) else str(value)
