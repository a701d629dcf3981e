"""The worker's HTTP server: its listening socket, connection limit, timeouts and shutdown."""

import asyncio
import resource
import time

from yoda_stream.worker.web.connection import Connection, ConnectionTable
from yoda_stream.worker.web.router import Router

_MAX_CONNECTIONS = 10_000
_BACKLOG = 1024
_SWEEP_INTERVAL_S = 1
_SHUTDOWN_POLL_INTERVAL_S = 0.01


class HttpServer:
    """Serves `router` on `host` and `port`.

    Its connections may use half of the file descriptor limit; Kafka, proxied requests and
    trainers use the rest.
    """

    def __init__(self, router: Router, host: str, port: int) -> None:
        self._router = router
        self._address = host, port
        descriptor_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._table = ConnectionTable(min(descriptor_limit // 2, _MAX_CONNECTIONS))
        self._listener: asyncio.Server | None = None

    async def start(self) -> int:
        """Listen, and return the port."""
        self._listener = await asyncio.get_running_loop().create_server(
            lambda: Connection(self._router, self._table), *self._address, backlog=_BACKLOG
        )
        self._abort_expired()
        return int(self._listener.sockets[0].getsockname()[1])

    async def stop(self) -> None:
        """Stop listening, answer the requests that have arrived, and close every connection."""
        if self._listener:
            self._listener.close()
        while connections := list(self._table.connections):
            for connection in connections:
                connection.close_after_responses()
            await asyncio.sleep(_SHUTDOWN_POLL_INTERVAL_S)
        self._listener = None

    def _abort_expired(self) -> None:
        self._table.refresh_date()
        now = time.monotonic()
        for connection in [each for each in self._table.connections if each.deadline < now]:
            connection.abort()
        if self._listener:
            asyncio.get_running_loop().call_later(_SWEEP_INTERVAL_S, self._abort_expired)
