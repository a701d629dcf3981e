"""The public data sets, split for training and testing."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl

from yoda_stream.domain.types import Item
from yoda_stream.evaluation.replay import rank_cases
from yoda_stream.evaluation.splits import SPLIT_COLUMN, compute_default_cutoff_ms, split_by_time
from yoda_stream.inputs.files.load import read_catalog, read_events
from yoda_stream.models.history import History
from yoda_stream.models.model import Model
from yoda_stream.models.registry import fit_model
from yoda_stream.settings import Settings

TOP = 20


def build_protocol_settings(**yoda: object) -> Settings:
    """Return the settings of the literature: a top 20 that may repeat the session's items."""
    return Settings(top=TOP, exclude="none", model={"yoda": yoda})


@dataclass(frozen=True)
class DataSet:
    training: pl.DataFrame
    test: pl.DataFrame
    catalog: list[Item]

    @classmethod
    def split_by_time(cls, clicks: pl.DataFrame, catalog: list[Item]) -> Self:
        split = split_by_time(clicks, compute_default_cutoff_ms(clicks, None), None)
        return cls(split.training, split.test, catalog)

    @classmethod
    def read(cls, directory: Path) -> Self:
        """Use the published split if there is one."""
        clicks = read_events(directory / "events.parquet", extra_columns=[SPLIT_COLUMN]).clicks
        catalog = read_catalog(directory / "items.parquet").items
        if SPLIT_COLUMN not in clicks.columns:
            return cls.split_by_time(clicks, catalog)
        parts = clicks.partition_by(SPLIT_COLUMN, as_dict=True, include_key=False)
        return cls(parts["train",], parts["test",], catalog)

    def to_validation_split(self) -> Self:
        """Test on the newest training sessions instead, cleaned as the published tests are."""
        sessions = self.training["session_id"].unique(maintain_order=True)
        newest = pl.col("session_id").is_in(
            sessions[-self.test["session_id"].n_unique() :].implode()
        )
        training = self.training.remove(newest)
        known = pl.col("item_id").is_in(training["item_id"].unique().implode())
        return replace(self, training=training, test=self.training.filter(newest & known))

    def hide_items(self, fraction: float, seed: int = 0) -> tuple[Self, list[str]]:
        """Take a random share of the items out of training, and leave them in the catalogue."""
        items = self.training["item_id"].unique().sort()
        hidden = items.filter(np.random.default_rng(seed).random(len(items)) < fraction).to_list()
        return replace(self, training=self.training.remove(pl.col("item_id").is_in(hidden))), hidden

    def fit(self, settings: Settings) -> Model:
        history = History.from_clicks(self.training, self.catalog, settings.sessions.idle_ms)
        return fit_model(history, settings.model)

    def rank_test_cases(self, settings: Settings) -> pl.DataFrame:
        """Train, then serve the test sessions through the engine."""
        return rank_cases(self.fit(settings), self.test, self.catalog, settings)


def compute_hit_rate(cases: pl.DataFrame) -> float:
    return cases.select(100 * (pl.col("rank") > 0).mean()).item()


def compute_reciprocal_rank(cases: pl.DataFrame) -> float:
    rank = pl.col("rank")
    return cases.select(pl.when(rank > 0).then(100 / rank).otherwise(0).mean()).item()
