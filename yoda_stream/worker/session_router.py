"""Routing of sessions to their partition and to the worker that owns it."""

import collections
import socket
import uuid
from collections.abc import Sequence

from yoda_stream.domain.types import Click
from yoda_stream.errors import SettingsError
from yoda_stream.inputs.records.events import encode_click
from yoda_stream.kafka.client.producer import BatchProducer
from yoda_stream.kafka.protocol.partitioner import KeyPartitioner, partition_keys
from yoda_stream.kafka.protocol.record_batches import Headers
from yoda_stream.kernels.array_types import Array
from yoda_stream.settings import Settings
from yoda_stream.worker.partitions import PartitionManager


class SessionRouter:
    """Finds a session's owner among `partitions`, and sends its clicks to `clicks_topic`.

    `address` is this worker's advertised address. Records are queued on `producer`.
    """

    def __init__(
        self, partitions: PartitionManager, producer: BatchProducer, clicks_topic: str, address: str
    ) -> None:
        self.address = address
        self._partitions = partitions
        self._producer = producer
        self._clicks_topic = clicks_topic
        self._partitioner = KeyPartitioner()

    def list_peers(self) -> list[str]:
        """Return the sorted addresses of the other workers that own a partition."""
        return sorted(set(self._partitions.owner_addresses) - {self.address, ""})

    def get_remote_owner(self, session_id: str) -> str | None:
        """Return the address of the owner of `session_id`; `None` if unknown or this worker."""
        return self.get_partition_owner(self._get_partition(session_id))

    def get_partition_owner(self, partition: int) -> str | None:
        """Return the address of the owner of `partition`; `None` if unknown or this worker."""
        addresses = self._partitions.owner_addresses
        owner = addresses[partition] if addresses else None
        return owner if owner and owner != self.address else None

    def is_local(self, session_id: str) -> bool:
        """Return whether this worker owns the partition of `session_id` and has restored it."""
        return self._partitions.is_serving(self._get_partition(session_id))

    def publish_clicks(self, clicks: list[Click]) -> None:
        """Queue `clicks` for their sessions' partitions; the producer's `flush` awaits delivery."""
        for click in clicks:  # A retry may deliver a click twice; its id deduplicates it.
            click.event_id = click.event_id or uuid.uuid4().hex
        keys = [click.session_id.encode() for click in clicks]
        values = list(map(encode_click, clicks))
        partitions = partition_keys(keys, self._partitions.partition_count)
        self.send_to_partitions(partitions, keys, values)

    def send_to_partitions(
        self,
        partitions: Array,
        keys: Sequence[bytes | None],
        values: Sequence[bytes | None],
        headers: list[Headers] | None = None,
    ) -> None:
        """Queue a click record for each row of `partitions`, `keys`, `values` and `headers`."""
        rows_by_partition = collections.defaultdict(list)
        for row, partition in enumerate(partitions.tolist()):
            rows_by_partition[partition].append(row)
        for partition, rows in rows_by_partition.items():
            self._producer.send_records(
                self._clicks_topic,
                partition,
                [keys[row] for row in rows],
                [values[row] for row in rows],
                headers and [headers[row] for row in rows],
            )

    def _get_partition(self, session_id: str) -> int:
        return self._partitioner.get_partition(
            session_id.encode(), self._partitions.partition_count
        )


def get_advertised_address(settings: Settings) -> str:
    """Return the `host:port` at which other workers reach a worker with these `settings`."""
    host = settings.web.host
    if settings.worker.advertise:
        host = settings.worker.advertise
    elif host in ("0.0.0.0", "::"):
        try:
            host = socket.gethostbyname(socket.gethostname())
        except OSError as error:
            cause = f"this machine's name has no address ({error.strerror})"
            raise SettingsError(f'setting "worker.advertise" is needed: {cause}') from error
    elif ":" in host:
        host = f"[{host}]"
    has_port = ":" in host.rpartition("]")[2]
    return host if has_port else f"{host}:{settings.web.port}"
