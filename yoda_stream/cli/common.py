"""What the commands that talk to Kafka share."""

import logging
import time
from pathlib import Path
from typing import Any

from yoda_stream.common.progress import show_progress
from yoda_stream.settings import Settings, load_settings


def load_command_settings(config: Path | None, **flags: Any) -> Settings:
    """Load the settings from `config` and `flags`, and log progress but not aiokafka's retries."""
    show_progress()
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
    return load_settings(config, **flags)


def format_utc(epoch_ms: float) -> str:
    """Format `epoch_ms` as an ISO 8601 time in UTC, to the minute."""
    return time.strftime("%Y-%m-%dT%H:%MZ", time.gmtime(epoch_ms / 1000))
