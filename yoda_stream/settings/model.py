"""Training settings."""

from typing import Literal

from pydantic import NonNegativeInt

from yoda_stream.settings.base import Section
from yoda_stream.settings.papers import NeighborsOptions, RulesOptions, YodaPaperOptions
from yoda_stream.settings.yoda import YodaOptions

Algorithm = Literal["yoda", "yoda-paper", "neighbours", "rules", "popular"]


class ModelSettings(Section):
    """The algorithm to train, and the options of each algorithm."""

    algorithm: Algorithm = "yoda"
    """The algorithm that `train` and compaction fit."""
    seed: NonNegativeInt = 0
    """The random seed for training."""
    yoda: YodaOptions = YodaOptions()
    yoda_paper: YodaPaperOptions = YodaPaperOptions()
    neighbours: NeighborsOptions = NeighborsOptions()
    rules: RulesOptions = RulesOptions()

    def get_algorithm_options(self) -> dict[str, int | float | bool | str | None]:
        """Return the options of the selected algorithm, which are stored in its models."""
        section: Section | None = getattr(self, self.algorithm.replace("-", "_"), None)
        return section.model_dump() if section else {}
