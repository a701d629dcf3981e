"""Settings of profiles."""

from typing import Annotated

from pydantic import Field

from yoda_stream.settings.base import Section


class ProfileSettings(Section):
    """Whether, and for how long, the ended sessions of visitors and users shape their lists."""

    enabled: bool = True
    """Keep a profile for each visitor and user who consents."""
    days: Annotated[float, Field(gt=0, le=36_500)] | None = None
    """How long a session stays in a profile; by default `kafka.history_days`."""
    max_stored: Annotated[int, Field(ge=1, le=100_000_000)] = 10_000_000
    """The maximum profiles in a worker's memory. Above it, long-inactive ones are evicted."""
