"""Creates topics, and adapts their settings to what the provider accepts."""

import dataclasses
import logging
from dataclasses import dataclass

from aiokafka import errors
from aiokafka.admin import AIOKafkaAdminClient, NewTopic

from yoda_stream.common.clock import DAY_MS, MINUTE_MS
from yoda_stream.errors import BrokerError

_SUCCESS_CODES = (errors.NoError.errno, errors.TopicAlreadyExistsError.errno)
_CONFIG_ERROR_CODES = (
    errors.InvalidConfigurationError.errno,
    errors.InvalidRequestError.errno,
    errors.PolicyViolationError.errno,
)
_PROVIDER_MINIMUMS = {"max.compaction.lag.ms": 7 * DAY_MS, "segment.ms": 240 * MINUTE_MS}
"""The highest minimums that Confluent Cloud and MSK Express publish."""
_OPTIONAL_KEYS = ("min.insync.replicas", "segment.bytes", "segment.ms")
"""A provider that refuses these manages them itself. Retention and erasure rely on the others."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TopicRequest:
    """A topic to create, with our `defaults` and the user's `overrides` of its settings."""

    name: str
    n_partitions: int
    replication: int
    defaults: dict[str, str]
    overrides: dict[str, str]

    @property
    def config(self) -> dict[str, str]:
        """The settings to send. An empty override leaves a setting to the broker."""
        return {key: value for key, value in (self.defaults | self.overrides).items() if value}


async def create_topics(admin: AIOKafkaAdminClient, topics: list[TopicRequest]) -> None:
    """Create `topics` through `admin`, and adapt the defaults of those that the broker refuses."""
    responses = await _send_request(admin, topics)
    for topic in topics:
        code, message = responses[topic.name]
        if code in _CONFIG_ERROR_CODES:
            adapted = await _adapt_defaults(admin, topic, message)
            code, message = (await _send_request(admin, [adapted]))[topic.name]
        if code == errors.TopicAuthorizationFailedError.errno:
            raise BrokerError(
                f"{topic.name} is missing and we may not create it;"
                " `yoda-stream topics plan` prints what to ask for"
            )
        if code not in _SUCCESS_CODES:
            raise BrokerError(f"cannot create {topic.name}: {message}")


async def _adapt_defaults(
    admin: AIOKafkaAdminClient, topic: TopicRequest, message: str
) -> TopicRequest:
    """Return `topic` with defaults that the broker accepts, found by validating each one.

    Raises `BrokerError`, with the broker's `message`, if a required setting has no accepted value.
    """

    async def is_accepted(config: dict[str, str]) -> bool:
        candidate = dataclasses.replace(topic, defaults=config)
        code, _ = (await _send_request(admin, [candidate], validate_only=True))[topic.name]
        return code in _SUCCESS_CODES

    accepted = {"cleanup.policy": topic.defaults["cleanup.policy"]}
    if not await is_accepted(accepted):
        raise BrokerError(
            f"cannot create {topic.name}: {message};"
            " see kafka.topic_config, kafka.replication and kafka.partitions"
        )
    refused = []
    for key, value in topic.defaults.items():
        minimum = _PROVIDER_MINIMUMS.get(key)
        if await is_accepted(accepted | {key: value}):
            accepted[key] = value
        elif minimum and int(value) < minimum and await is_accepted(accepted | {key: str(minimum)}):
            accepted[key] = str(minimum)
            log.warning("%s: the broker refuses %s=%s; using %s", topic.name, key, value, minimum)
        elif key in _OPTIONAL_KEYS:
            log.warning("%s: the broker refuses %s=%s; using its default", topic.name, key, value)
        else:
            refused.append(f"{key}={value}")
    if refused:
        raise BrokerError(
            f"cannot create {topic.name}: the broker refuses {' and '.join(refused)} ({message});"
            ' in kafka.topic_config, give another value, or "" for the broker\'s default'
        )
    return dataclasses.replace(topic, defaults=accepted)


async def _send_request(
    admin: AIOKafkaAdminClient, topics: list[TopicRequest], validate_only: bool = False
) -> dict[str, tuple[int, str]]:
    """Return the error code and message of each of `topics`, by name."""
    new_topics = [
        NewTopic(topic.name, topic.n_partitions, topic.replication, topic_configs=topic.config)
        for topic in topics
    ]
    response = await admin.create_topics(new_topics, validate_only=validate_only)
    return {
        name: (code, " ".join((message or errors.for_code(code).message).split()))
        for name, code, message in response.topic_errors
    }
