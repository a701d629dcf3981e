"""Settings of retraining and trends."""

import os
from typing import Annotated, Self

from pydantic import AwareDatetime, Field, PositiveFloat, PositiveInt, model_validator

from yoda_stream.settings.base import Section

Interval = Annotated[float, Field(gt=0, le=1e12)]
_MAX_DEFAULT_THREADS = 4


class TimeRange(Section):
    """A half-open time interval."""

    start: AwareDatetime
    """The inclusive start, with a time zone, such as `2025-11-28T00:00:00Z`."""
    end: AwareDatetime
    """The exclusive end."""

    @property
    def bounds_ms(self) -> tuple[int, int]:
        """`start` and `end` in epoch milliseconds."""
        return int(self.start.timestamp() * 1000), int(self.end.timestamp() * 1000)

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.end <= self.start:
            raise ValueError(
                f"the end must come after the start: start={self.start}, end={self.end}"
            )
        return self


class CompactionSettings(Section):
    """The schedule and resource limits of retraining and trend refreshes."""

    enabled: bool = True
    """Whether a worker may become the leader, which retrains. `compact` ignores this setting."""
    interval_s: Interval = 3600
    """The interval between compactions."""
    young_interval_s: Interval = 30
    """The interval while there is no model. After the first model, it grows to `interval_s`."""
    timeout_s: PositiveFloat = 3000
    """The time after which a training process is killed; `inf` disables the timeout."""
    memory_mb: Annotated[int, Field(ge=768)] = 2048
    """The memory above which a training process is killed."""
    max_events: PositiveInt = 20_000_000
    """A compaction trains on the newest sessions, by event time, up to this many events."""
    threads: Annotated[int, Field(ge=1, le=256)] | None = None
    """Training threads: by default 1 in a compaction, and up to 4 in `train` and `evaluate`."""
    dask_scheduler: Annotated[str, Field(pattern=r"^((tcp|tls)://)?[^\s/@]+:\d+$")] | None = None
    """A Dask scheduler, such as `tcp://dask:8786`, whose workers run a compaction's tasks."""
    exclude: tuple[TimeRange, ...] = ()
    """Time ranges to exclude from training, such as a sale: a list of `start` and `end`."""
    trends: bool = True
    """Refresh trends between compactions, and use them when serving."""
    trends_interval_s: Interval = 300
    """The interval between trend refreshes. Trends older than six intervals are ignored."""
    experiments_interval_s: Interval = 600
    """The interval at which experiments' outcomes are stored and the console's reports computed."""
    metrics_port: Annotated[int, Field(ge=1, le=65535)] = 9464
    """The port on `web.host` where `compact` serves `/metrics`."""

    @property
    def offline_threads(self) -> int:
        """The threads of `train` and `evaluate`, which share their cores with no worker."""
        return self.threads or min(os.process_cpu_count() or 1, _MAX_DEFAULT_THREADS)

    def compute_delay_ms(self, elapsed_ms: int | None) -> int:
        """Return the delay after a compaction, for workers and streaming evaluation alike.

        `elapsed_ms` is the time from the installation's first model to that compaction, or `None`
        while there is no model. Waiting half of it gives each model about 50% more data.
        """
        delay_s = max(self.young_interval_s, (elapsed_ms or 0) / 1000 / 2)
        return int(1000 * min(delay_s, self.interval_s))
