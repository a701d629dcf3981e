"""SASL behavior that aiokafka's connections lack: session expiry, and rejected tokens."""

import math
import time
from typing import Any

from aiokafka import errors
from aiokafka.conn import AIOKafkaConnection, OAuthAuthenticator

_USABLE_SESSION_FRACTION = 0.85
"""The Java client reauthenticates after 85% to 95% of the session lifetime (KIP-368)."""

_original_handshake = AIOKafkaConnection._do_sasl_handshake
_original_oauth_step = OAuthAuthenticator.step


def patch_sasl() -> None:
    """Give every connection a `renewal_time`, and make a rejected token fail its login.

    `renewal_time` is the monotonic time after which the connection must be replaced.
    """
    AIOKafkaConnection.renewal_time = math.inf
    AIOKafkaConnection._do_sasl_handshake = _authenticate_connection
    OAuthAuthenticator.step = _step_oauth_exchange


async def _authenticate_connection(connection: AIOKafkaConnection) -> None:
    """Log in on `connection`, and keep the session lifetime, which aiokafka discards."""

    async def send_request(request: Any) -> Any:
        send_time = time.monotonic()
        response = await AIOKafkaConnection.send(connection, request)
        if (lifetime_ms := getattr(response, "session_lifetime_ms", 0)) > 0:
            connection.renewal_time = send_time + _USABLE_SESSION_FRACTION * lifetime_ms / 1000
        return response

    connection.send = send_request
    try:
        await _original_handshake(connection)
    finally:
        del connection.send


async def _step_oauth_exchange(authenticator: OAuthAuthenticator, challenge: bytes | None) -> Any:
    """A nonempty `challenge` is the broker's rejection (RFC 7628), which aiokafka ignores."""
    if challenge:
        raise errors.SaslAuthenticationFailed(challenge.decode(errors="replace"))
    return await _original_oauth_step(authenticator, challenge)
