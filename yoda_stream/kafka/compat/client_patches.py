"""Behavior of Kafka's Java client that aiokafka's network client lacks.

The class itself is patched, because consumers, producers and Faust each construct their own.
"""

import logging
import random
import time
from collections.abc import Collection
from typing import Any

import aiokafka.client
from aiokafka import AIOKafkaClient, errors
from aiokafka.client import ConnectionGroup
from aiokafka.cluster import ClusterMetadata
from aiokafka.conn import CloseReason
from aiokafka.protocol.metadata import MetadataRequest

from yoda_stream.kafka.compat.connection import BrokerConnection, open_connection
from yoda_stream.kafka.compat.sasl_patches import patch_sasl

log = logging.getLogger(__name__)

_original_init = AIOKafkaClient.__init__


def patch_client() -> None:
    """Make every `AIOKafkaClient` rebootstrap, honor quotas and renew expiring SASL sessions.

    It also never auto-creates a topic.
    """
    patch_sasl()
    aiokafka.client.create_conn = open_connection
    AIOKafkaClient.__init__ = _init_client
    AIOKafkaClient.send = _send_request
    AIOKafkaClient._metadata_update = _update_metadata


def get_usable_connection(
    client: AIOKafkaClient, node_id: int | str, group: Any
) -> BrokerConnection | None:
    """Return the connection of `client` to `node_id` for `group`, unless one must be opened."""
    connection: BrokerConnection | None = client._conns.get((node_id, group))
    if connection is None or not connection.is_open:
        return None
    if time.monotonic() > connection.renewal_time:
        del client._conns[node_id, group]
        connection.close_when_idle()
        return None
    return connection


def _init_client(client: AIOKafkaClient, **options: Any) -> None:
    _original_init(client, **options)
    bootstrap = ClusterMetadata(bootstrap_servers=client._bootstrap_servers)
    client.cluster._bootstrap_brokers = bootstrap._bootstrap_brokers


async def _send_request(
    client: AIOKafkaClient,
    node_id: int | str,
    request: Any,
    *,
    group: Any = ConnectionGroup.DEFAULT,
) -> Any:
    """Send `request` to `node_id` on the connection for `group`, and return the response."""
    connection = get_usable_connection(client, node_id, group)
    connection = connection or await client._get_conn(node_id, group=group)
    if connection is None:
        raise errors.NodeNotReadyError(f"cannot connect to node {node_id}")
    return await connection.send(request)


async def _update_metadata(
    client: AIOKafkaClient, metadata: ClusterMetadata, topics: Collection[str] | None
) -> bool:
    """Load the `metadata` of `topics` (all if empty), and return whether a broker responded.

    If no known broker responds, the bootstrap servers are asked again (KIP-899).
    """
    request = MetadataRequest(list(topics) if topics else None, allow_auto_topic_creation=False)
    known_ids = list(client.cluster._brokers)
    random.shuffle(known_ids)
    for node_id in [*known_ids, *client.cluster._bootstrap_brokers]:
        try:
            response = await client.send(node_id, request)
        except errors.KafkaError as error:
            log.debug("no metadata from node %s: %r", node_id, error)
            continue
        if response.brokers:
            metadata.update_metadata(response)
            if metadata is client.cluster:
                _close_stale_connections(client)
            return True
    metadata.failed_update(None)
    return False


def _close_stale_connections(client: AIOKafkaClient) -> None:
    """Close bootstrap connections, and those to an address that is now another broker's."""
    for (node_id, _), connection in client._conns.items():
        broker = client.cluster.broker_metadata(node_id)
        has_moved = broker and (broker.host, broker.port) != (connection.host, connection.port)
        if has_moved or client.cluster.is_bootstrap(node_id):
            connection.close(reason=CloseReason.SHUTDOWN)
