"""The checks of `doctor`, and how long a topic's configuration retains a record."""

from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Literal, NamedTuple

from yoda_stream.errors import BrokerError
from yoda_stream.kafka.admin.acls import find_missing_acls
from yoda_stream.kafka.admin.topics import (
    TopicNames,
    TopicSpec,
    TopicState,
    choose_replication_factor,
    count_brokers,
    describe_topics,
    find_layout_errors,
    plan_topics,
)
from yoda_stream.kafka.client.factory import build_connection_options, open_admin
from yoda_stream.kafka.stores.model_transfer import CHUNK_BYTES
from yoda_stream.settings import Settings

_UNLIMITED_MS = 2**63 // 10**6
"""Redpanda's maximum duration, which fits 64 bits in nanoseconds. Kafka's is greater."""
_MIN_MESSAGE_BYTES = CHUNK_BYTES + 1024
"""A model chunk, with room for its key and the batch header."""
_TIME_LIMITS = {
    "delete": ("retention.ms", "segment.ms"),
    "compact": ("max.compaction.lag.ms", "delete.retention.ms"),
}
"""The topic settings that bound how long each cleanup policy keeps a record."""


class Finding(NamedTuple):
    """The result of one check."""

    level: Literal["ok", "warning", "fault"]
    subject: str
    text: str


async def check_cluster(settings: Settings) -> AsyncIterator[Finding]:
    """Yield findings on the login, ACLs, topics, retention and replication for `settings`."""
    names = [spec.name for spec in plan_topics(settings)]
    async with open_admin(settings) as admin:
        n_brokers = await count_brokers(admin)
        protocol = build_connection_options(settings)["security_protocol"]
        yield Finding("ok", "login", f"{protocol} to {settings.broker}; brokers: {n_brokers}")
        if settings.kafka.sasl_mechanism == "PLAIN" and not settings.kafka.uses_tls:
            yield Finding("warning", "login", "the password travels in the clear; set kafka.tls")
        if settings.kafka.uses_tokens and not settings.kafka.uses_tls:
            yield Finding("warning", "login", "the token travels in the clear; set kafka.tls")
        missing, has_topic_acls = await find_missing_acls(admin, settings)
        for message in missing:
            yield Finding("fault", "rights", message)
        if missing:
            raise BrokerError("rights are missing; `yoda-stream topics plan` prints them all")
        if has_topic_acls:
            yield Finding("ok", "rights", "all that `topics plan` asks for")
        else:
            yield Finding("warning", "rights", "the broker does not report those on topics")
        states = await describe_topics(admin, names)
    absent_specs = [spec for spec in plan_topics(settings) if spec.name not in states]
    absent = [f"{spec.name} does not exist" for spec in absent_specs if not spec.limitation]
    for spec in absent_specs:
        if spec.limitation:
            yield Finding("warning", "topics", f"{spec.name} does not exist, so {spec.limitation}")
    layout_errors = sorted(
        {*absent, *find_layout_errors(settings, states), *_find_config_errors(settings, states)}
    )
    n_partitions = max((topic.n_partitions for topic in states.values()), default=0)
    for finding in [
        *_build_findings(
            "topics", layout_errors, f"all {len(states)} exist; partitions: {n_partitions}"
        ),
        *_build_findings(
            "retention", _find_retention_errors(settings, states), "no visitor data stays for ever"
        ),
    ]:
        yield finding
    if unreported := _list_unreported_keys(settings, states):
        yield Finding(
            "warning", "topics", f"not checked, as the broker omits them: {', '.join(unreported)}"
        )
    replication = choose_replication_factor(settings, n_brokers)
    if under_replicated := [
        name for name, topic in states.items() if topic.replication < replication
    ]:
        yield Finding(
            "warning", "replication", f"under {replication} copies of {', '.join(under_replicated)}"
        )


def list_visitor_topics(settings: Settings) -> list[str]:
    """Return the topics of `settings` that hold visitor data."""
    names = TopicNames.from_settings(settings)
    return [
        names.clicks,
        names.recommendations,
        names.dead_letters,
        names.sessions,
        names.history,
        names.outcomes,
        names.profiles,
    ]


def compute_lifetime_ms(topic: TopicState) -> int | None:
    """Return how long `topic` may retain a record, or None without a reported limit.

    The time counts from the write or, on a compacted topic, from the tombstone.
    """
    policy = topic.config.get("cleanup.policy", "")
    bounds = [_UNLIMITED_MS]
    if "delete" in policy:
        # A segment stays until its newest record has expired.
        bounds.append(sum(_get_duration_ms(topic, key) for key in _TIME_LIMITS["delete"]))
    if "compact" in policy:
        bounds.append(_get_duration_ms(topic, "max.compaction.lag.ms"))
    return min(bounds) if min(bounds) < _UNLIMITED_MS else None


def is_unlimited(topic: TopicState) -> bool:
    """Return whether `topic` retains records for ever, whatever its unreported settings are."""
    strictest = {key: "0" for keys in _TIME_LIMITS.values() for key in keys}
    strictest["cleanup.policy"] = ",".join(_TIME_LIMITS)
    return compute_lifetime_ms(replace(topic, config=strictest | topic.config)) is None


def _get_duration_ms(topic: TopicState, key: str) -> int:
    """Return the setting `key` of `topic`, or `_UNLIMITED_MS` if it is disabled or unreported."""
    duration_ms = int(topic.config.get(key, _UNLIMITED_MS))
    return duration_ms if 0 <= duration_ms < _UNLIMITED_MS else _UNLIMITED_MS


def _list_unreported_keys(settings: Settings, states: dict[str, TopicState]) -> list[str]:
    """Return the planned topic settings of `settings` that are absent from `states`."""
    specs = [spec for spec in plan_topics(settings) if spec.name in states]
    return sorted(
        {key for spec in specs for key in spec.config if key not in states[spec.name].config}
    )


def _build_findings(subject: str, messages: list[str], ok_message: str) -> list[Finding]:
    findings = [Finding("fault", subject, message) for message in messages]
    return findings or [Finding("ok", subject, ok_message)]


def _find_config_errors(settings: Settings, states: dict[str, TopicState]) -> list[str]:
    names = TopicNames.from_settings(settings)
    messages = []
    for spec in plan_topics(settings):
        if (topic := states.get(spec.name)) is None:
            continue
        for key in ("cleanup.policy", "message.timestamp.type"):
            expected = spec.config.get(key)
            actual = topic.config.get(key)
            if expected and actual and set(expected.split(",")) != set(actual.split(",")):
                messages.append(f"{spec.name} needs {key}={expected}")
        carries_chunks = spec.name in (names.model_chunks, names.trends)
        max_message_bytes = int(topic.config.get("max.message.bytes", _MIN_MESSAGE_BYTES))
        if carries_chunks and max_message_bytes < _MIN_MESSAGE_BYTES:
            messages.append(f"{spec.name} needs max.message.bytes of {_MIN_MESSAGE_BYTES} or more")
    return messages


def _find_unlimited_settings(spec: TopicSpec, topic: TopicState) -> list[str]:
    """Return the settings of `topic` that disable a deletion which `spec` relies on.

    Log compaction removes only replaced and erased records, so it does not substitute for expiry.
    """
    policies = spec.config["cleanup.policy"].split(",")
    keys = [key for policy in policies for key in _TIME_LIMITS[policy]]
    unlimited = [
        key for key in keys if key in topic.config and _get_duration_ms(topic, key) == _UNLIMITED_MS
    ]
    actual_policies = topic.config.get("cleanup.policy", policies)
    if any(policy not in actual_policies for policy in policies):
        unlimited.append("cleanup.policy")
    return unlimited


def _find_retention_errors(settings: Settings, states: dict[str, TopicState]) -> list[str]:
    names = TopicNames.from_settings(settings)
    messages = [
        f"{spec.name} keeps visitor data for ever; set its {key} to {spec.config[key]}"
        for spec in plan_topics(settings)
        if spec.name in list_visitor_topics(settings) and spec.name in states
        for key in _find_unlimited_settings(spec, states[spec.name])
    ]
    if names.catalog in states and names.history in states:
        history_ms = int(states[names.history].config.get("retention.ms", 0))
        if _get_duration_ms(states[names.catalog], "delete.retention.ms") < history_ms:
            messages.append(
                f"{names.catalog} drops its tombstones before history ends, so deleted items"
                f" could return; raise its delete.retention.ms above {history_ms}"
            )
    return messages
