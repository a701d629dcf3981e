"""Settings of live sessions."""

from typing import Annotated

from pydantic import Field

from yoda_stream.limits import MAX_SESSION_EVENTS
from yoda_stream.settings.base import Section


class SessionSettings(Section):
    """The idle timeout and the capacity of the session store."""

    idle_timeout_s: Annotated[float, Field(ge=0.001, le=1e12)] = 1800
    """A longer gap between two clicks starts a new session, and a session idle this long ends."""
    max_live: Annotated[int, Field(ge=1, le=100_000_000)] = 1_000_000
    """The maximum live sessions per worker. Above it, the least recently active one ends early."""
    max_live_events: Annotated[int, Field(ge=MAX_SESSION_EVENTS, le=200_000_000)] = 10_000_000
    """The maximum events in a worker's live sessions, enforced in the same way as `max_live`."""

    @property
    def idle_ms(self) -> int:
        """`idle_timeout_s` in milliseconds."""
        return round(self.idle_timeout_s * 1000)
