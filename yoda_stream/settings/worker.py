"""Settings of the worker process."""

import contextlib
import ipaddress
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, field_validator, model_validator

from yoda_stream.settings.base import Section


class WorkerSettings(Section):
    """Batching, group membership, commits, load shedding and logging."""

    advertise: Annotated[str, Field(pattern=r"^([\w.-]+|\[[\da-fA-F:.]+\])(:\d{1,5})?$")] | None = (
        None
    )
    """The `HOST` or `HOST:PORT` advertised to other workers; by default, the listen address."""
    commit_interval_s: Annotated[float, Field(ge=0.05)] = 1
    """The interval between commits; under a light, steady load, five times this."""
    linger_s: Annotated[float, Field(ge=0, le=0.1)] = 0.003
    """The interval between batches, while more than one click arrives in it; 0 never waits."""
    session_timeout_s: Annotated[float, Field(ge=1, le=1800)] = 10
    """The consumer group's session timeout. Brokers require at least 6 by default."""
    shed_after_s: PositiveFloat = 5
    """The lag above which a batch yields only each session's newest list; `inf` disables this."""
    stall_timeout_s: Annotated[float, Field(ge=1)] = 30
    """How long a partition may make no progress before `/healthz` fails."""
    dead_letter_payloads: bool = False
    """Include the rejected record in its dead letter. It may contain visitor data."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The minimum severity to log."""

    @field_validator("advertise", mode="before")
    @classmethod
    def _bracket_ipv6_address(cls, value: Any) -> Any:
        if isinstance(value, str):
            with contextlib.suppress(ValueError):
                return f"[{ipaddress.IPv6Address(value)}]"
        return value

    @model_validator(mode="after")
    def _check_intervals(self) -> Self:
        if self.commit_interval_s * 2 > min(self.session_timeout_s, self.stall_timeout_s):
            raise ValueError(
                "commit_interval_s must be at most half of each timeout (session_timeout_s and "
                f"stall_timeout_s), not {self.commit_interval_s:g}"
            )
        return self
