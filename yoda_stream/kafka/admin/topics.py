"""The topics of one namespace: their names, configuration, creation and validation."""

import asyncio
import contextlib
import logging
from dataclasses import dataclass
from typing import Self

from aiokafka import errors
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.protocol.metadata import MetadataRequest

from yoda_stream.common.clock import DAY_MS, MINUTE_MS
from yoda_stream.errors import BrokerError, SettingsError, YodaError
from yoda_stream.kafka.admin.creation import TopicRequest, create_topics
from yoda_stream.kafka.client.factory import open_admin
from yoda_stream.kafka.compat.internals import send_admin_request
from yoda_stream.settings import Settings

FULL_REPLICATION = 3
_ALL_TOPICS = "all"
_TOMBSTONE_MARGIN_MS = 30 * DAY_MS
_TRENDS_RETENTION_DAYS = 0.25
_SEGMENTS_PER_RETENTION = 4
_METADATA_POLL_INTERVAL_S = 0.02
_LAYOUT_KEYS = ("cleanup.policy", "message.timestamp.type", "retention.bytes", "retention.ms")
"""The topic settings that `find_layout_errors` reads."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TopicNames:
    """The topic and group names of one namespace.

    A namespace contains no dot, so `<namespace>.` is never a prefix of another's names.
    """

    prefix: str
    clicks: str
    recommendations: str
    sessions: str
    history: str
    catalog: str
    dead_letters: str
    models: str
    model_chunks: str
    trends: str
    outcomes: str
    profiles: str
    faust_id: str
    """Faust's application id, and so its consumer group."""

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        """Return the names for the namespace of `settings`."""
        prefix = f"{settings.namespace}."
        topics = "clicks recommendations sessions history catalog dead-letters models model-chunks"
        return cls(
            prefix,
            *(
                prefix + name
                for name in [*topics.split(), "trends", "outcomes", "profiles", "faust"]
            ),
        )

    @property
    def group(self) -> str:
        """The consumer group of the workers."""
        return f"{self.prefix}workers"

    @property
    def leader(self) -> str:
        """Faust elects as leader whoever is assigned this topic."""
        return f"{self.faust_id}-__assignor-__leader"


@dataclass(frozen=True)
class TopicSpec:
    """The required layout and configuration of a topic."""

    name: str
    per_session: bool
    """Its partitions match those of `clicks`; any other topic has one."""
    config: dict[str, str]
    limitation: str | None = None
    """What is lost without the topic, if it is optional: one that an upgrade may find missing."""

    @property
    def is_permanent(self) -> bool:
        """Whether the topic's records must never expire."""
        return self.config["cleanup.policy"] == "compact"


@dataclass(frozen=True)
class TopicState:
    """The actual layout and configuration of a topic."""

    n_partitions: int
    replication: int
    config: dict[str, str]
    """Lacks the settings that the provider does not report."""


def plan_topics(settings: Settings) -> list[TopicSpec]:
    """Return the topics that a deployment with `settings` requires."""
    names = TopicNames.from_settings(settings)
    kafka = settings.kafka
    history_ms = int(kafka.history_days * DAY_MS)
    # Latency and the ending of sessions follow the broker's clock, never a device's.
    append_time = {"message.timestamp.type": "LogAppendTime"}
    # Small segments let the cleaner keep up, which keeps a restore short.
    changelog = {"segment.ms": str(10 * MINUTE_MS), "segment.bytes": str(64 << 20)}
    # A deleted item's tombstone must outlive the history from which a model can learn the item.
    tombstones = {"delete.retention.ms": str(history_ms + _TOMBSTONE_MARGIN_MS)}
    return [
        TopicSpec(names.clicks, True, _build_retention_config(kafka.clicks_days) | append_time),
        TopicSpec(names.recommendations, True, _build_retention_config(kafka.lists_days)),
        TopicSpec(names.sessions, True, _build_log_compaction_config() | changelog | append_time),
        TopicSpec(
            names.history, True, _build_expiring_table_config(kafka.history_days) | append_time
        ),
        TopicSpec(names.catalog, False, _build_log_compaction_config() | tombstones),
        TopicSpec(names.dead_letters, False, _build_retention_config(kafka.clicks_days)),
        TopicSpec(names.models, False, _build_log_compaction_config() | append_time),
        TopicSpec(
            names.model_chunks,
            False,
            _build_log_compaction_config() | {"segment.bytes": str(256 << 20)},
        ),
        TopicSpec(names.trends, False, _build_retention_config(_TRENDS_RETENTION_DAYS)),
        TopicSpec(
            names.outcomes,
            False,
            _build_log_compaction_config() | {"segment.bytes": str(256 << 20)},
            limitation="the results of an experiment last only as long as history",
        ),
        TopicSpec(
            names.profiles,
            True,
            _build_expiring_table_config(settings.profile_days) | append_time,
            limitation="no profiles are kept (restart the workers after creating it)",
        ),
        TopicSpec(names.leader, False, _build_retention_config(1)),
    ]


def _build_retention_config(days: float) -> dict[str, str]:
    """Expire records after `days`. Kafka deletes whole segments, so `segment.ms` bounds the lag."""
    retention_ms = int(days * DAY_MS)
    return {
        "cleanup.policy": "delete",
        "retention.ms": str(retention_ms),
        "segment.ms": str(min(retention_ms // _SEGMENTS_PER_RETENTION, DAY_MS)),
    }


def _build_expiring_table_config(days: float) -> dict[str, str]:
    """Compact the topic, and expire its records after `days`."""
    policy = {"cleanup.policy": "compact,delete"}
    return _build_log_compaction_config() | _build_retention_config(days) | policy


def _build_log_compaction_config() -> dict[str, str]:
    return {
        "cleanup.policy": "compact",
        "max.compaction.lag.ms": str(DAY_MS),
        "delete.retention.ms": str(DAY_MS),
    }


async def ensure_topics(settings: Settings, create: bool = True, strict: bool = False) -> int:
    """Validate the topics of `settings`, and return the partition count of `clicks`.

    Missing topics are created if `create`, and are otherwise a `BrokerError`, as is a layout that
    would lose data. Unless `strict`, an optional topic that cannot be created is only a warning.
    """
    specs = plan_topics(settings)
    async with open_admin(settings) as admin:
        states = await describe_topics(admin, [spec.name for spec in specs])
        absent = [spec for spec in specs if spec.name not in states]
        missing = [spec for spec in absent if strict or not spec.limitation]
        if missing and not create:
            raise BrokerError(
                f"{missing[0].name} does not exist at {settings.broker};"
                " check the namespace, or run `yoda-stream topics create`"
            )
        # `clicks` goes first: another process may have created it with another partition count.
        for batch in filter(None, (missing[:1], missing[1:])):
            states |= await _create_topics(admin, settings, batch, states)
        optional = [spec for spec in absent if create and spec not in missing]
        for spec in optional:
            try:
                states |= await _create_topics(admin, settings, [spec], states)
            except BrokerError as error:
                log.warning("%s; until it exists, %s", error, spec.limitation)
    if layout_errors := find_layout_errors(settings, states):
        raise BrokerError("; ".join(layout_errors))
    return states[TopicNames.from_settings(settings).clicks].n_partitions


async def watch_layout(settings: Settings, interval_s: float = 10) -> None:
    """Check the topics of `settings` every `interval_s`, and raise on a layout error.

    Such an error appears when another client auto-creates a deleted topic.
    """
    names = [spec.name for spec in plan_topics(settings)]
    while True:
        await asyncio.sleep(interval_s)
        states = {}
        with contextlib.suppress(YodaError):  # The consumers report an outage.
            async with open_admin(settings) as admin:
                states = await describe_topics(admin, names, _LAYOUT_KEYS)
        if layout_errors := find_layout_errors(settings, states):
            raise BrokerError("; ".join(layout_errors))


async def describe_topics(
    admin: AIOKafkaAdminClient, names: list[str], config_keys: tuple[str, ...] = ()
) -> dict[str, TopicState]:
    """Describe the existing topics among `names` through `admin`.

    Returns the configuration of `config_keys`, or all of it by default.
    """
    # aiokafka's `describe_topics` would auto-create them with the wrong settings.
    metadata = await send_admin_request(
        admin, MetadataRequest(names, allow_auto_topic_creation=False)
    )
    partitions = {}
    for code, name, _, topic_partitions in metadata.topics:
        if code == errors.TopicAuthorizationFailedError.errno:
            raise errors.TopicAuthorizationFailedError(name)
        if topic_partitions:
            partitions[name] = topic_partitions
    states = {}
    configs = dict.fromkeys(config_keys)
    resources = [ConfigResource(ConfigResourceType.TOPIC, name, configs) for name in partitions]
    for response in await admin.describe_configs(resources):
        for code, _, _, name, entries in response.resources:
            if not code:
                (_, _, _, replicas, *_), *_ = partitions[name]
                config = {key: value for key, value, *_ in entries if value}
                states[name] = TopicState(len(partitions[name]), len(replicas), config)
            elif code != errors.UnknownTopicOrPartitionError.errno:
                raise errors.for_code(code)(f"reading the settings of {name}")
    return states


def find_layout_errors(settings: Settings, states: dict[str, TopicState]) -> list[str]:
    """List the differences between `states` and `settings` that lose data or split sessions."""
    names = TopicNames.from_settings(settings)
    clicks = states.get(names.clicks)
    layout_errors = []
    if clicks and clicks.config.get("message.timestamp.type") == "CreateTime":
        layout_errors.append(f"{names.clicks} needs message.timestamp.type=LogAppendTime")
    for spec in plan_topics(settings):
        if (topic := states.get(spec.name)) is None:
            continue
        if spec.per_session and clicks and topic.n_partitions != clicks.n_partitions:
            layout_errors.append(
                f"{spec.name} has {topic.n_partitions} partitions and {names.clicks} has"
                f" {clicks.n_partitions}, but they must match"
            )
        if not spec.per_session and topic.n_partitions != 1:
            layout_errors.append(
                f"{spec.name} has {topic.n_partitions} partitions, but must have 1"
            )
        policy = topic.config.get("cleanup.policy", spec.config["cleanup.policy"])
        has_retention_limit = any(
            topic.config.get(key) != "-1" for key in ("retention.ms", "retention.bytes")
        )
        if spec.is_permanent and "delete" in policy and has_retention_limit:
            layout_errors.append(f"{spec.name} expires data; set its cleanup.policy to compact")
        if "compact" in policy and "compact" not in spec.config["cleanup.policy"]:
            layout_errors.append(f"{spec.name} is compacted; set its cleanup.policy to delete")
    return layout_errors


def choose_replication_factor(settings: Settings, n_brokers: int) -> int:
    """Return the replication factor for `settings` on a cluster of `n_brokers`."""
    return settings.kafka.replication or min(FULL_REPLICATION, n_brokers)


def build_durability_config(replication: int) -> dict[str, str]:
    """Return the topic settings for `replication`. From 3, writes survive the loss of a broker."""
    return {"min.insync.replicas": "2" if replication >= FULL_REPLICATION else "1"}


def build_topic_requests(
    settings: Settings, n_partitions: int, replication: int
) -> list[TopicRequest]:
    """Return the topics of `settings` as created with `n_partitions` and `replication`."""
    prefix = TopicNames.from_settings(settings).prefix
    specs = {spec.name.removeprefix(prefix): spec for spec in plan_topics(settings)}
    overrides = settings.kafka.topic_config
    if unknown := overrides.keys() - specs.keys() - {_ALL_TOPICS}:
        raise SettingsError(
            f'setting "kafka.topic_config": unknown topic "{min(unknown)}";'
            f" expected {_ALL_TOPICS}, {', '.join(specs)}"
        )
    return [
        TopicRequest(
            spec.name,
            n_partitions if spec.per_session else 1,
            replication,
            spec.config | build_durability_config(replication),
            overrides.get(_ALL_TOPICS, {}) | overrides.get(short_name, {}),
        )
        for short_name, spec in specs.items()
    ]


async def _create_topics(
    admin: AIOKafkaAdminClient,
    settings: Settings,
    specs: list[TopicSpec],
    existing: dict[str, TopicState],
) -> dict[str, TopicState]:
    """Create `specs` with the partition count of the `existing` topics; return their states."""
    copartitioned = (
        existing[spec.name].n_partitions
        for spec in plan_topics(settings)
        if spec.per_session and spec.name in existing
    )
    n_partitions = next(copartitioned, settings.kafka.partitions)
    replication = choose_replication_factor(settings, await count_brokers(admin))
    names = {spec.name for spec in specs}
    topics = build_topic_requests(settings, n_partitions, replication)
    await create_topics(admin, [topic for topic in topics if topic.name in names])
    states: dict[str, TopicState] = {}
    async with asyncio.timeout(settings.kafka.request_timeout_s):
        while pending := names - states.keys():
            # A new topic's metadata reaches the brokers asynchronously.
            await asyncio.sleep(_METADATA_POLL_INTERVAL_S)
            states |= await describe_topics(admin, sorted(pending))
    return states


async def has_topic(settings: Settings, name: str) -> bool:
    """Return whether the optional topic `name` exists on the cluster of `settings`."""
    async with open_admin(settings) as admin:
        return name in await describe_topics(admin, [name], _LAYOUT_KEYS)


async def count_brokers(admin: AIOKafkaAdminClient) -> int:
    """Return the number of brokers in the cluster of `admin`."""
    return len((await admin.describe_cluster())["brokers"])
