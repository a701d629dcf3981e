"""Loads what the workers serve with into one engine: the model, trends, catalogue and profiles."""

from yoda_stream.common.clock import get_epoch_ms
from yoda_stream.common.progress import log, log_step
from yoda_stream.engine.engine import Engine
from yoda_stream.engine.profiles.tracker import ProfileMode
from yoda_stream.errors import BrokerError, ModelError
from yoda_stream.kafka.admin.topics import TopicNames, ensure_topics, has_topic
from yoda_stream.kafka.client.bulk_scan import open_scanner
from yoda_stream.kafka.client.factory import open_consumer
from yoda_stream.kafka.stores.catalog_reader import read_catalog_changes
from yoda_stream.kafka.stores.model_transfer import ModelReader
from yoda_stream.kafka.stores.profiles import read_profile_records
from yoda_stream.models.catalog import Catalog, CatalogBuilder
from yoda_stream.settings import Settings


async def load_live_engine(settings: Settings, with_profiles: bool) -> tuple[Engine, Catalog]:
    """Return an engine with the live state of `settings`, and its catalogue.

    It has no live session, and has all profiles if `with_profiles`.
    """
    await ensure_topics(settings, create=False)
    names = TopicNames.from_settings(settings)
    if with_profiles and not await has_topic(settings, names.profiles):
        raise BrokerError(f"{names.profiles} does not exist; run `yoda-stream topics create`")
    with log_step("loading the live model"):
        engine = await _create_engine(settings)
    async with open_consumer(settings) as consumer:
        with log_step("reading the catalogue"):
            builder = CatalogBuilder()
            async for changes in read_catalog_changes(consumer, names):
                engine.update_catalog(changes)
                builder.add_changes(changes)
        if with_profiles:
            engine.profiles.enable_mode(ProfileMode.LOCAL)
            engine.profiles.now_ms = get_epoch_ms()
            store = engine.profiles.store
            with log_step("reading profiles"):
                # Joins come last: until its tombstone is read, a record may be an erased one.
                join_keys = []
                async with open_scanner(settings, [names.profiles]) as scanner:
                    async for records in read_profile_records(consumer, scanner, names.profiles):
                        join_keys += store.apply_records(records)
                store.apply_records(store.build_joins(join_keys))
    return engine, builder.build_catalog()


async def _create_engine(settings: Settings) -> Engine:
    async with ModelReader.open(settings) as reader:
        registry = reader.registry
        if registry.live is None:
            raise ModelError("no model is live; run `yoda-stream compact --once`, or pass --model")
        model = await reader.download_model(registry.versions[registry.live].manifest)
        engine = Engine(settings, model, durable=False)
        is_fresh = get_epoch_ms() < registry.trends_stale_ms
        if registry.trends and is_fresh and settings.compaction.trends:
            try:
                engine.set_trends(await reader.download_model(registry.trends, trends=True))
            except ModelError as error:
                log.warning("warning: the trends cannot be read, and are not used: %s", error)
    return engine
