"""Small models, and helpers that publish them to Kafka."""

import asyncio
import uuid

import numpy as np
import polars as pl

from yoda_stream.domain.click_frame import from_clicks
from yoda_stream.domain.types import Click
from yoda_stream.kafka.stores.model_transfer import ModelReader, ModelWriter
from yoda_stream.models.history import History
from yoda_stream.models.serialization import build_versioned_model, save_model


def make_single_item_model(item_id, padding_bytes=0, algorithm="popular"):
    """Return an `algorithm` model of the one item `item_id`, enlarged by `padding_bytes`."""
    history = History.from_clicks(from_clicks([Click("s", item_id, 1_700_000_000_000)]))
    padding = np.frombuffer(np.random.default_rng(0).bytes(padding_bytes), np.uint8)
    return build_versioned_model(algorithm, {}, history, {"padding": padding}, 1_700_000_000_000)


def save_to_directory(model, output_directory):
    save_model(model, path := output_directory / f"{model.version}.model")
    return path


async def publish_unchecked(settings, path, info):
    """Publish the file at `path` with `info` to `settings`, without validating it."""
    async with ModelWriter.open(settings) as writer:
        assert await writer.publish_model(path, info, info.n_events)


def get_live_model(settings):
    async def download_live_model():
        async with ModelReader.open(settings) as reader:
            return await reader.download_model(
                reader.registry.versions[reader.registry.live].manifest
            )

    return asyncio.run(download_live_model())


def write_history_file(output_directory, clicks):
    """Write `clicks`, a frame or a list of dicts, to a Parquet file in `output_directory`."""
    pl.DataFrame(clicks).write_parquet(path := output_directory / f"{uuid.uuid4().hex}.parquet")
    return path
