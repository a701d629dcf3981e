"""Construction of the components that a worker's agents and web routes share."""

from collections.abc import Awaitable, Callable

from yoda_stream.common.metrics import Metrics
from yoda_stream.engine.engine import Engine
from yoda_stream.engine.profiles.tracker import ProfileMode
from yoda_stream.kafka.admin.topics import TopicNames, plan_topics
from yoda_stream.kafka.client.cluster import Cluster
from yoda_stream.kafka.client.producer import BatchProducer
from yoda_stream.kafka.client.types import NetworkClient
from yoda_stream.kafka.stores.model_log import ModelRegistryState
from yoda_stream.settings import Settings
from yoda_stream.worker.dead_letters import DeadLetterProducer
from yoda_stream.worker.health import HealthState
from yoda_stream.worker.partitions import PartitionManager
from yoda_stream.worker.rebuild_runner import RebuildRunner
from yoda_stream.worker.session_router import SessionRouter, get_advertised_address
from yoda_stream.worker.skipped_events import SkippedEventCounter
from yoda_stream.worker.task_supervisor import TaskSupervisor


class WorkerContext:
    """Builds and holds the components of one worker. It has no behavior of its own.

    Args:
        settings: The settings at startup.
        engine: Holds the sessions and the model.
        client: The Kafka client whose connections all components use.
        partition_count: The number of partitions of the `clicks` topic.
    """

    def __init__(
        self, settings: Settings, engine: Engine, client: NetworkClient, partition_count: int
    ) -> None:
        self.settings = settings
        self.engine = engine
        self.partition_count = partition_count
        self.topics = TopicNames.from_settings(settings)
        self.registry = ModelRegistryState()
        """The ledger, as far as the `models` agent has read it."""
        self.settings_listeners: list[Callable[[Settings], Awaitable[None]]] = []
        """Called with reloaded settings, once they are in force."""
        self.metrics = Metrics()
        self.supervisor = TaskSupervisor()
        self.skipped_events = SkippedEventCounter()
        partition_counts = {
            plan.name: partition_count if plan.per_session else 1
            for plan in plan_topics(settings)
            if not plan.limitation
        }
        if engine.profiles.mode == ProfileMode.PARTITIONED:
            partition_counts[self.topics.profiles] = partition_count
        self.cluster = Cluster(client, partition_counts)
        self.producer = BatchProducer(
            self.cluster, self.supervisor.fail_worker, self.metrics.latency.observe_since
        )
        self.dead_letters = DeadLetterProducer(
            self.producer,
            self.topics.dead_letters,
            self.metrics.dead_letters,
            settings.worker.dead_letter_payloads,
        )
        address = get_advertised_address(settings)
        self.partitions = PartitionManager(
            settings,
            engine,
            self.metrics,
            self.cluster,
            self.producer,
            self.supervisor,
            address,
            partition_count,
        )
        self.health = HealthState(self.partitions, settings.worker.stall_timeout_s)
        self.router = SessionRouter(self.partitions, self.producer, self.topics.clicks, address)
        self.rebuilds = RebuildRunner(self.partitions)
