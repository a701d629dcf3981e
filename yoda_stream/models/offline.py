"""Training outside a compaction, as `train`, `evaluate` and the Python API do it."""

from collections.abc import Iterable

import polars as pl

from yoda_stream.common.spill import SpillDirectory
from yoda_stream.common.tasks import TaskRunner
from yoda_stream.domain.types import Item
from yoda_stream.models.history import History
from yoda_stream.models.model import Model
from yoda_stream.models.registry import fit_model
from yoda_stream.settings import Settings


def build_history(
    clicks: pl.DataFrame | Iterable[pl.DataFrame], catalog: Iterable[Item], settings: Settings
) -> History:
    """Group `clicks` into sessions over `catalog`, with the disk and threads of `settings`."""
    spill = SpillDirectory.from_cache_directory(settings.cache_dir)
    with TaskRunner.open_threads(settings.compaction.offline_threads) as runner:
        return History.from_clicks(
            clicks, catalog, settings.sessions.idle_ms, spill=spill, runner=runner
        )


def train_model(history: History, settings: Settings) -> Model:
    """Train the algorithm of `settings` on `history`, with the threads of `settings`."""
    with TaskRunner.open_threads(settings.compaction.offline_threads) as runner:
        return fit_model(history, settings.model, runner)
