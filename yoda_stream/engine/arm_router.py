"""Chooses the experiment arm that serves a list, and counts the lists of each arm."""

from collections import Counter
from typing import NamedTuple

from yoda_stream.domain.assignment import Assignment
from yoda_stream.engine.catalog.manager import DEFAULT_VIEW_KEY, CatalogManager
from yoda_stream.engine.catalog.view import CatalogView, ResolvedPlacement
from yoda_stream.engine.list_json import ListLabel
from yoda_stream.settings import Settings
from yoda_stream.settings.experiments import STREAM_PLACEMENT, Arm


class Treatment(NamedTuple):
    """How a list is computed and labeled."""

    view: CatalogView
    placement: ResolvedPlacement
    label: ListLabel
    is_holdout: bool = False


class Split(NamedTuple):
    """The experiment that runs in one placement."""

    assignment: Assignment
    arms: list[tuple[ListLabel, Arm]]


def get_view_key(version: str) -> str:
    """Return the key of the view that serves the model `version` to the arms that name it."""
    return f"model {version}"


class ArmRouter:
    """Follows the experiments in the settings of the default view of `catalog`."""

    def __init__(self, catalog: CatalogManager) -> None:
        self._catalog = catalog
        self._view: CatalogView | None = None
        self._settings: Settings | None = None
        self._splits: dict[str | None, Split] = {}
        self._default_treatments: dict[str | None, Treatment] = {}
        self._list_counts = Counter[ListLabel]()

    def get_route(self, placement: str | None) -> Split | Treatment:
        """Return the experiment that runs in `placement`, or else its default treatment."""
        if self._catalog.views[DEFAULT_VIEW_KEY] is not self._view:
            self.refresh_routes()
        return self._splits.get(placement) or self._default_treatments[placement]

    def get_default_treatment(self, placement: str | None) -> Treatment:
        """Return the treatment of `placement` outside any experiment."""
        self.refresh_routes()
        return self._default_treatments[placement]

    def get_arm_treatment(self, placement: str | None, arm_index: int | None) -> Treatment:
        """Return the treatment of the arm `arm_index` of the experiment in `placement`.

        `None`, for a visitor who is in no arm, gives the baseline without its label. An arm whose
        model is not loaded gets the default treatment.
        """
        label, arm = self._splits[placement].arms[arm_index or 0]
        view = self._find_view(arm.model)
        if view is None:
            return self.get_default_treatment(placement)
        resolved = view.arm_placements[placement][arm_index or 0]
        if arm_index is None:
            label = ListLabel(label.placement)
        return Treatment(view, resolved, label, arm.holdout)

    def count_lists(self, label: ListLabel, list_count: int) -> None:
        """Count `list_count` lists with `label`, if it is that of an arm."""
        if label.experiment:
            self._list_counts[label] += list_count

    def get_list_counts(self) -> dict[ListLabel, int]:
        """Return the number of lists served by each arm and placement that is now running."""
        self.refresh_routes()
        return dict(self._list_counts)

    def list_arm_models(self) -> set[str]:
        """Return the model versions that the running arms name."""
        experiments = self._catalog.views[DEFAULT_VIEW_KEY].settings.experiments.values()
        return {arm.model for each in experiments for arm in each.arms.values() if arm.model}

    def list_missing_models(self) -> set[str]:
        """Return those of `list_arm_models` that no view serves."""
        return {version for version in self.list_arm_models() if not self._find_view(version)}

    def _find_view(self, version: str | None) -> CatalogView | None:
        views = self._catalog.views
        if version is None or version == views[DEFAULT_VIEW_KEY].scorer.model.version:
            return views[DEFAULT_VIEW_KEY]
        return views.get(get_view_key(version))

    def refresh_routes(self) -> None:
        """Follow the current default view, and drop every reference to the previous one."""
        view = self._catalog.views[DEFAULT_VIEW_KEY]
        if view is self._view:
            return
        self._view = view
        self._default_treatments = {
            name: Treatment(view, resolved, ListLabel(name or STREAM_PLACEMENT))
            for name, resolved in view.placements.items()
        }
        if view.settings is self._settings:
            return
        self._settings = view.settings
        self._splits = {}
        for name, experiment in view.settings.experiments.items():
            assignment = Assignment.from_weights(name, experiment.weights)
            for placement in view.placements:
                placement_name = placement or STREAM_PLACEMENT
                if experiment.covers_placement(placement_name):
                    labels = [ListLabel(placement_name, name, arm) for arm in experiment.arms]
                    arms = list(zip(labels, experiment.arms.values(), strict=True))
                    self._splits[placement] = Split(assignment, arms)
        labels = [label for split in self._splits.values() for label, _ in split.arms]
        self._list_counts = Counter({label: self._list_counts[label] for label in labels})
