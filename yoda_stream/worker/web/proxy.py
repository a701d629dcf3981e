"""Forwarding of an HTTP request, for one hop, to another worker."""

import asyncio
from collections import Counter

from yoda_stream.worker.session_router import SessionRouter
from yoda_stream.worker.web.client import HttpClient
from yoda_stream.worker.web.messages import Request

HOP_HEADER = b"yoda-hop"
"""Set on a forwarded request, which is never forwarded again."""
_CIRCUIT_BREAKER_FAILURES = 3


class OwnerProxy:
    """Forwards requests to the workers that `router` names."""

    def __init__(self, router: SessionRouter) -> None:
        self._router = router
        self._client = HttpClient()
        self._consecutive_failures = Counter[str]()
        self._probed_addresses: set[str] = set()

    async def forward_to_owner(
        self, request: Request, session_id: str, timeout_s: float
    ) -> bytes | None:
        """Send `request` to the owner of `session_id`, and return the response body.

        Return `None` if no other worker owns the session, or it does not succeed in `timeout_s`.
        """
        owner = self._router.get_remote_owner(session_id)
        if not owner or HOP_HEADER in request.headers:
            return None
        return await self.call_owner(request, owner, timeout_s)

    async def call_owner(self, request: Request, owner: str, timeout_s: float) -> bytes | None:
        """Call `forward_request` with the same arguments, unless `owner` is unresponsive."""
        # Each timeout costs a connection, so an unresponsive owner gets one request at a time.
        is_unresponsive = self._consecutive_failures[owner] >= _CIRCUIT_BREAKER_FAILURES
        if is_unresponsive:
            if owner in self._probed_addresses:
                return None
            self._probed_addresses.add(owner)
        try:
            return await self.forward_request(request, owner, timeout_s)
        finally:
            if is_unresponsive:
                self._probed_addresses.discard(owner)

    async def forward_request(
        self, request: Request, address: str, timeout_s: float
    ) -> bytes | None:
        """Send `request` to the worker at `address`, and return the response body.

        Return `None` unless the worker responds with status 200 within `timeout_s`.
        """
        # The parser has checked that the target and the header value hold no line break.
        headers = b"%b: 1\r\nAuthorization: %b\r\n" % (
            HOP_HEADER,
            request.headers.get(b"authorization", b""),
        )
        try:
            async with asyncio.timeout(timeout_s):
                status, body = await self._client.send_request(
                    address, request.method, request.target, headers, request.body
                )
        except OSError:  # Includes `TimeoutError`.
            self._consecutive_failures[address] += 1
            return None
        self._consecutive_failures.pop(address, None)
        return body if status == 200 else None
