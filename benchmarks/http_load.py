"""An HTTP load generator. A general client would cost more than the server that it times."""

import asyncio
import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import uvloop


@dataclass
class LoadResult:
    latencies_ms: list[float] = field(default_factory=list)
    """From when each request was due, so waits for a free connection are included."""
    degraded_count: int = 0
    body_bytes: int = 0


def encode_get(session_id: str, query: str = "") -> bytes:
    line = f"GET /v1/sessions/{session_id}/recommendations{query} HTTP/1.1"
    return f"{line}\r\nHost: localhost\r\nAccept: */*\r\n\r\n".encode()


def encode_post(fields: Mapping[str, object]) -> bytes:
    """Return a request for a page with `fields`; for a ranking, if they include `items`."""
    body = json.dumps(fields)
    line = f"POST /v1/{'rank' if 'items' in fields else 'recommendations'} HTTP/1.1"
    headers = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    return f"{line}\r\n{headers}\r\n\r\n{body}".encode()


def send_load(
    port: int, requests: Sequence[bytes], count: int, connection_count: int, rate: int | None = None
) -> LoadResult:
    """Send `count` of `requests`, cyclically, to `port` over `connection_count` connections.

    They are due at `rate` a second. Without one, each connection sends as soon as it is answered.
    """
    return uvloop.run(_send_load(port, requests, count, connection_count, rate))


async def _send_load(
    port: int, requests: Sequence[bytes], count: int, connection_count: int, rate: int | None
) -> LoadResult:
    due: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()
    result = LoadResult()

    async def send_requests(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            while True:
                since, request = await due.get()
                writer.write(request)
                head = await reader.readuntil(b"\r\n\r\n")
                length = int(head.partition(b"Content-Length: ")[2].partition(b"\r")[0])
                body = await reader.readexactly(length)
                assert head.startswith(b"HTTP/1.1 200"), head + body
                result.degraded_count += body.endswith(b'"degraded":true}')
                result.body_bytes += length
                result.latencies_ms.append(1e3 * (time.perf_counter() - since))
                due.task_done()
        finally:
            writer.close()

    streams = [await asyncio.open_connection("127.0.0.1", port) for _ in range(connection_count)]
    async with asyncio.TaskGroup() as group:
        senders = [group.create_task(send_requests(*pair)) for pair in streams]
        started = time.perf_counter()
        for number in range(count):
            if rate and (early_s := started + number / rate - time.perf_counter()) > 0:
                await asyncio.sleep(max(early_s, 0.001))  # The loop's timers are no finer.
            due.put_nowait((time.perf_counter(), requests[number % len(requests)]))
        await due.join()
        for sender in senders:
            sender.cancel()
    return result
