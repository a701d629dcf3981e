"""The readiness and liveness of a worker."""

import asyncio

from yoda_stream.worker.partitions import PartitionManager

_DEGRADED_TIMEOUT_S = 1.5
_OUTAGE_TIMEOUT_S = 3


class HealthState:
    """Derives the worker's health from its startup gates and the progress of `partitions`.

    A partition without progress for `stall_timeout_s` fails the liveness check.
    """

    def __init__(self, partitions: PartitionManager, stall_timeout_s: float) -> None:
        self._partitions = partitions
        self._stall_timeout_s = stall_timeout_s
        self._startup_gates: dict[str, asyncio.Event] = {}

    @property
    def is_ready(self) -> bool:
        """Whether the readiness check passes."""
        return self.get_readiness_fault() is None

    @property
    def is_degraded(self) -> bool:
        """Whether sessions may be missing or stale: during a restore or a Kafka outage."""
        return not self.is_ready or self._partitions.has_overdue_fetch(_DEGRADED_TIMEOUT_S)

    @property
    def is_loading(self) -> bool:
        """Whether a startup gate is not yet set."""
        return not all(gate.is_set() for gate in self._startup_gates.values())

    def add_startup_gate(self, name: str) -> asyncio.Event:
        """Keep the worker out of its group, and not ready, until the returned event is set.

        `name` says in the readiness fault what is being loaded.
        """
        return self._startup_gates.setdefault(name, asyncio.Event())

    async def wait_for_startup_gates(self) -> None:
        """Return when every startup gate is set."""
        for gate in self._startup_gates.values():
            await gate.wait()

    def get_readiness_fault(self) -> str | None:
        """Return why the worker is not ready, or `None` if it is."""
        if self._partitions.is_closing:
            return "stopping"
        if loading := [name for name, gate in self._startup_gates.items() if not gate.is_set()]:
            return f"loading the {' and the '.join(loading)}"
        if not self._partitions.has_joined_group:
            return "joining the group"
        if restoring := self._partitions.list_restoring():
            return f"restoring partitions {restoring}"
        return None

    def get_liveness_fault(self) -> str | None:
        """Return why the worker should be restarted, or `None` if it is healthy."""
        timeout_s = self._stall_timeout_s
        if stalled := self._partitions.list_stalled(timeout_s):
            return f"no progress with Kafka on partitions {stalled} for over {timeout_s:g} s"
        return None

    def get_fault(self) -> str | None:
        """Return why the worker is not processing clicks now, or `None` if it is."""
        if self._partitions.has_overdue_fetch(_OUTAGE_TIMEOUT_S):
            return "Kafka does not answer"
        return self.get_readiness_fault() or self.get_liveness_fault()
