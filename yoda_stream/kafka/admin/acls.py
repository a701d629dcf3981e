"""The ACLs that a secured cluster must grant, and checking for them."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from aiokafka import errors
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.protocol.group import HeartbeatRequest

from yoda_stream.errors import BrokerError
from yoda_stream.kafka.admin.topics import TopicNames, plan_topics
from yoda_stream.kafka.client.factory import fetch_api_versions, open_producer
from yoda_stream.kafka.compat.internals import send_admin_request
from yoda_stream.kafka.compat.metadata_request import AuthorizedOperationsRequest
from yoda_stream.kafka.protocol.api_versions import AUTHORIZED_OPERATIONS
from yoda_stream.settings import Settings

# Each operation's bit in `topic_authorized_operations`.
_OPERATION_BITS = {"Read": 3, "Write": 4, "DescribeConfigs": 10}
_OPERATIONS_OMITTED = -(2**31)
_NAMESPACE_TOPIC_OPERATIONS = ("Read", "Write", "DescribeConfigs")


@dataclass(frozen=True)
class Acl:
    """Permission for `operations` on the resources that match `name` and `pattern`."""

    resource: Literal["topic", "group", "transactional-id"]
    name: str
    pattern: Literal["prefixed", "literal"]
    operations: tuple[str, ...]


def plan_acls(settings: Settings) -> list[Acl]:
    """Return the ACLs that a deployment with `settings` requires."""
    prefix = TopicNames.from_settings(settings).prefix
    return [
        Acl("topic", prefix, "prefixed", _NAMESPACE_TOPIC_OPERATIONS),
        Acl("group", prefix, "prefixed", ("Read",)),
        Acl("transactional-id", prefix, "prefixed", ("Write",)),
        *(Acl("topic", topic, "literal", ("Read",)) for topic in _list_source_topics(settings)),
    ]


class AclReport(NamedTuple):
    """The result of `find_missing_acls`."""

    missing: list[str]
    has_topic_acls: bool
    """False if the broker does not report the permitted operations on topics."""


async def find_missing_acls(admin: AIOKafkaAdminClient, settings: Settings) -> AclReport:
    """Describe each ACL that `settings` requires and the user of `admin` lacks.

    Writes to no topic and joins no group.
    """
    names = TopicNames.from_settings(settings)
    missing, has_topic_acls = await _find_missing_topic_acls(admin, settings)
    for group in (names.group, names.faust_id):
        # Kafka checks the ACL before it looks up the member.
        response = await send_admin_request(admin, HeartbeatRequest(group, -1, "doctor"))
        if response.error_code == errors.GroupAuthorizationFailedError.errno:
            missing.append(f"no right to Read group {group}")
    try:
        # A separate id, since using a worker's id would fence that worker.
        async with open_producer(settings, transactional_id=f"{names.prefix}doctor"):
            pass
    except BrokerError as error:
        if not isinstance(error.__cause__, errors.TransactionalIdAuthorizationFailed):
            raise
        missing.append(f"no right to Write transactional ids that start with {names.prefix}")
    return AclReport(missing, has_topic_acls)


async def _find_missing_topic_acls(admin: AIOKafkaAdminClient, settings: Settings) -> AclReport:
    if AUTHORIZED_OPERATIONS.find_version(await fetch_api_versions(admin)) is None:
        return AclReport([], False)
    required: dict[str, tuple[str, ...]] = {
        spec.name: _NAMESPACE_TOPIC_OPERATIONS for spec in plan_topics(settings)
    }
    required |= dict.fromkeys(_list_source_topics(settings), ("Read",))
    missing = []
    has_topic_acls = True
    metadata = await send_admin_request(admin, AuthorizedOperationsRequest(list(required)))
    for code, topic, _, _, granted_bits in metadata.topics:
        if code == errors.TopicAuthorizationFailedError.errno:
            missing += _describe_missing_operations(f"topic {topic}", required[topic], 0)
        elif not code and granted_bits == _OPERATIONS_OMITTED:
            has_topic_acls = False
        elif not code:
            missing += _describe_missing_operations(f"topic {topic}", required[topic], granted_bits)
    return AclReport(missing, has_topic_acls)


def _list_source_topics(settings: Settings) -> list[str]:
    return [*settings.inputs.topics, *filter(None, [settings.inputs.catalog_topic])]


def _describe_missing_operations(
    resource: str, operations: tuple[str, ...], granted_bits: int
) -> list[str]:
    denied = [
        operation for operation in operations if not granted_bits >> _OPERATION_BITS[operation] & 1
    ]
    return [f"no right to {', '.join(denied)} {resource}"] if denied else []
