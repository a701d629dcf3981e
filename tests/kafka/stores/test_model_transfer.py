import asyncio
import dataclasses

import numpy as np
import pytest

from tests.support.broadcast import get_live_model, make_single_item_model, save_to_directory
from tests.support.kafka import read_latest_values
from yoda_stream.errors import ModelError
from yoda_stream.kafka.admin.topics import TopicNames, ensure_topics
from yoda_stream.kafka.stores.model_log import KEPT_NEWEST
from yoda_stream.kafka.stores.model_transfer import CHUNK_BYTES, ModelReader, ModelWriter

pytestmark = pytest.mark.kafka


def get_version_states(listing):
    return {row.split()[0]: " ".join(row.split()[5:]) for row in listing.splitlines()[1:]}


def test_model_larger_than_a_message_round_trips(yoda, tmp_path):
    model = make_single_item_model("a", 9 * CHUNK_BYTES)
    assert yoda("models", "publish", save_to_directory(model, tmp_path)) == f"{model.version}\n"
    yoda("models", "export", model.version, "--out", tmp_path / "back")
    assert (tmp_path / "back").read_bytes() == save_to_directory(model, tmp_path).read_bytes()
    assert not list((tmp_path / "models").iterdir())


def test_chunks_are_compressed(kafka_settings, yoda, tmp_path):
    model = make_single_item_model("a")
    arrays = {"padding": np.zeros(4 * CHUNK_BYTES, np.uint8)}
    yoda(
        "models", "publish", save_to_directory(dataclasses.replace(model, arrays=arrays), tmp_path)
    )
    topic = TopicNames.from_settings(kafka_settings).model_chunks
    assert sum(map(len, read_latest_values(kafka_settings.broker, topic).values())) < CHUNK_BYTES
    assert get_live_model(kafka_settings).arrays["padding"].shape == (4 * CHUNK_BYTES,)


def test_version_commands_change_the_live_model(yoda, tmp_path):
    def publish_model(item_id):
        return yoda(
            "models", "publish", save_to_directory(make_single_item_model(item_id), tmp_path)
        ).strip()

    a = publish_model("a")
    with pytest.raises(ModelError, match="no earlier version"):
        yoda("models", "rollback")
    b = publish_model("b")
    assert yoda("models", "rollback") == f"live: {a} (pinned)\n"
    c = publish_model("c")
    assert get_version_states(yoda("models", "list")) == {a: "live, pinned", b: "", c: ""}
    assert yoda("models", "unpin") == f"live: {c}\n"
    assert yoda("models", "pin", b) == f"live: {b} (pinned)\n"
    with pytest.raises(ModelError, match="there is no version z"):
        yoda("models", "pin", "z")


def test_a_damaged_file_is_not_published(yoda, tmp_path):
    path = save_to_directory(make_single_item_model("a"), tmp_path)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ModelError, match="not a whole"):
        yoda("models", "publish", path)


def test_two_namespaces_share_a_broker(yoda, namespace, tmp_path):
    ours = yoda("models", "publish", save_to_directory(make_single_item_model("a"), tmp_path))
    yoda(
        "models",
        "publish",
        save_to_directory(make_single_item_model("b"), tmp_path),
        namespace=f"{namespace}-b",
    )
    assert get_version_states(yoda("models", "list")) == {ours.strip(): "live"}


async def test_concurrent_publication_has_one_winner(kafka_settings, tmp_path):
    await ensure_topics(kafka_settings)
    models = [make_single_item_model(item_id, 20 * CHUNK_BYTES) for item_id in "ab"]

    async def run_leader(model):
        async with ModelWriter.open(kafka_settings) as writer:
            return await writer.publish_model(
                save_to_directory(model, tmp_path), model.info, 1, revision=0
            )

    won = await asyncio.gather(*map(run_leader, models))
    assert sorted(won) == [False, True]
    async with ModelReader.open(kafka_settings) as reader:
        (entry,) = reader.registry.versions.values()
        assert (await reader.download_model(entry.manifest)).info == models[won.index(True)].info
    chunks = read_latest_values(
        kafka_settings.broker, TopicNames.from_settings(kafka_settings).model_chunks
    )
    assert {key.decode().split("/")[0] for key in chunks} == {entry.manifest.upload}


async def test_pruning_deletes_the_chunks_of_old_versions_only(kafka_settings, tmp_path):
    await ensure_topics(kafka_settings)
    models = [make_single_item_model(f"item-{n}") for n in range(KEPT_NEWEST + 4)]
    async with ModelWriter.open(kafka_settings) as writer:
        for model in models:
            await writer.publish_model(save_to_directory(model, tmp_path), model.info, 1)
        versions = writer.reader.registry.versions
        assert KEPT_NEWEST < len(versions) < len(models)
        for version, entry in versions.items():
            assert (await writer.reader.download_model(entry.manifest)).version == version
    chunks = read_latest_values(
        kafka_settings.broker, TopicNames.from_settings(kafka_settings).model_chunks
    )
    assert len(chunks) == len(versions)
