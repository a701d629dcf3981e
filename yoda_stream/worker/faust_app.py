"""The Faust app that runs a worker's agents, web server and leader election."""

import logging
import os
from collections.abc import Iterable
from typing import cast

import mode
from faust.app import BootStrategy

from yoda_stream.errors import SettingsError
from yoda_stream.kafka.admin.topics import TopicNames
from yoda_stream.kafka.client.factory import build_faust_credentials
from yoda_stream.settings import Settings
from yoda_stream.worker.faust_compat import StatelessApp
from yoda_stream.worker.web.access import AccessControl
from yoda_stream.worker.web.router import Router
from yoda_stream.worker.web.server import HttpServer

_HEARTBEATS_PER_SESSION_TIMEOUT = 4


class _WorkerBootStrategy(BootStrategy):
    def server(self) -> Iterable[mode.ServiceT]:
        """Return the services to start. Faust uses Kafka only to elect the leader, and last."""
        services = [cast(WorkerApp, self.app).http_service, *self.agents()]
        if self.app.conf.topic_disable_leader:
            return services
        return [*services, *self.kafka_consumer(), *self.kafka_conductor(), *self.tables()]


class _HttpService(mode.Service):
    logger = logging.getLogger("faust.web")

    def __init__(self, server: HttpServer) -> None:
        super().__init__()
        self._server = server

    async def on_start(self) -> None:
        await self._server.start()

    async def on_stop(self) -> None:
        await self._server.stop()


class WorkerApp(StatelessApp):
    """A Faust app built from `settings`, with no tables. Its HTTP server serves `routes`.

    It takes part in the leader election only if `is_leader_candidate` is true.
    """

    BootStrategy = _WorkerBootStrategy
    logger = logging.getLogger("faust.app")

    def __init__(self, settings: Settings, *, is_leader_candidate: bool) -> None:
        timeout_s = settings.worker.session_timeout_s
        super().__init__(
            TopicNames.from_settings(settings).faust_id,
            broker=[f"kafka://{server}" for server in settings.broker.split(",")],
            broker_credentials=build_faust_credentials(settings),
            broker_client_id=settings.namespace,
            broker_session_timeout=timeout_s,
            broker_rebalance_timeout=timeout_s,
            broker_heartbeat_interval=timeout_s / _HEARTBEATS_PER_SESSION_TIMEOUT,
            broker_request_timeout=timeout_s + settings.kafka.request_timeout_s,
            topic_allow_declare=False,
            topic_disable_leader=not is_leader_candidate,
            agent_supervisor=mode.CrashingSupervisor,
            web_enabled=False,
            web_bind=settings.web.host,
            web_port=settings.web.port,
        )
        self.finalize()
        self.routes = Router(AccessControl(settings.web))
        self.http_service = _HttpService(
            HttpServer(self.routes, settings.web.host, settings.web.port)
        )

    async def run_until_stopped(self) -> None:
        """Start the app, and raise the error that crashes an agent or a service."""
        try:
            await self.start()
        except OSError as error:
            address = f"{self.conf.web_bind}:{self.conf.web_port}"
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise SettingsError(f"cannot listen on {address}: {cause}; see --web-port") from error
        await self.wait_until_stopped()
        if self.crash_reason:
            raise self.crash_reason

    def is_leader(self) -> bool:
        """Return whether this worker is the elected leader."""
        return not self.conf.topic_disable_leader and super().is_leader()
