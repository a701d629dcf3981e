"""The demo's experiment: the trained model against `popular`, on the stream."""

from pathlib import Path

import polars as pl

from yoda_stream.domain.types import Item
from yoda_stream.kafka.stores.model_transfer import ModelWriter
from yoda_stream.models.history import History
from yoda_stream.models.registry import fit_model
from yoda_stream.models.serialization import save_model
from yoda_stream.settings import Settings
from yoda_stream.settings.model import Algorithm, ModelSettings

BASELINE_ARM: Algorithm = "popular"
_SETTINGS = """[experiments.demo]
placements = ["stream"]

[experiments.demo.arms]
{baseline} = {{ model = "{version}" }}
{algorithm} = {{}}
"""


class DemoExperiment:
    """Publishes the baseline to the cluster of `settings`, with its files in `directory`."""

    def __init__(self, settings: Settings, directory: Path) -> None:
        self.settings_path = directory / "yoda.toml"
        """The worker's settings file, which is empty until the experiment starts."""
        self.baseline_version: str | None = None
        self._settings = settings
        self._model_path = directory / "baseline.model"
        self.settings_path.touch()

    async def publish_baseline(self, clicks: pl.DataFrame, catalog: list[Item]) -> None:
        """Publish `popular`, fitted to `clicks` and `catalog`, as a first compaction would."""
        history = History.from_clicks(clicks, catalog, self._settings.sessions.idle_ms)
        model = fit_model(history, ModelSettings(algorithm=BASELINE_ARM))
        save_model(model, self._model_path)
        async with ModelWriter.open(self._settings) as writer:
            revision = writer.reader.registry.revision
            await writer.publish_model(self._model_path, model.info, len(clicks), revision)
        self.baseline_version = model.version

    def start_experiment(self) -> None:
        """Add the experiment to the worker's settings file, if the baseline is published."""
        if self.baseline_version:
            algorithm = self._settings.model.algorithm
            self.settings_path.write_text(
                _SETTINGS.format(
                    baseline=BASELINE_ARM, version=self.baseline_version, algorithm=algorithm
                )
            )
