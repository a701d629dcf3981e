"""The logging of long-running commands: one JSON object per line, with rate-limited warnings."""

import logging
import sys
from dataclasses import dataclass
from datetime import UTC, datetime

import msgspec

from yoda_stream.common import progress
from yoda_stream.errors import YodaError

_MAX_RECORDS_PER_WINDOW = 3
_WINDOW_S = 60
_STANDARD_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime"}


class JsonFormatter(logging.Formatter):
    """Formats a record as a JSON object, with the keys of its `extra` as fields."""

    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        line |= {key: value for key, value in vars(record).items() if key not in _STANDARD_FIELDS}
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return msgspec.json.encode(line, enc_hook=str).decode()


@dataclass
class _RateWindow:
    start_time: float
    count: int = 0


class RateLimitFilter(logging.Filter):
    """Passes a few warnings a minute per call site; the next one counts the `suppressed`."""

    def __init__(self) -> None:
        super().__init__()
        self._windows: dict[tuple[str, int], _RateWindow] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        call_site = record.pathname, record.lineno
        window = self._windows.get(call_site)
        if window is None or record.created - window.start_time >= _WINDOW_S:
            if window and window.count > _MAX_RECORDS_PER_WINDOW:
                record.suppressed = window.count - _MAX_RECORDS_PER_WINDOW
            window = self._windows[call_site] = _RateWindow(record.created)
        window.count += 1
        return window.count <= _MAX_RECORDS_PER_WINDOW


def _is_not_duplicate(record: logging.LogRecord) -> bool:
    """Drop Faust's crash logs and aiokafka's bootstrap errors, which our error line repeats."""
    is_reported = record.exc_info and isinstance(record.exc_info[1], YodaError)
    return not is_reported and record.funcName != "bootstrap"


def configure_json_logging(level: str) -> None:
    """Write JSON logs to standard error, from `level` up for this package."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(JsonFormatter())
    handler.addFilter(_is_not_duplicate)
    handler.addFilter(RateLimitFilter())
    logging.basicConfig(handlers=[handler], level=logging.ERROR, force=True)
    logging.captureWarnings(True)
    logging.getLogger("yoda_stream").setLevel(level.upper())
    if level == "debug":
        logging.getLogger().setLevel(logging.INFO)
    else:
        progress.log.setLevel(logging.WARNING)  # A compaction has twenty steps and one outcome.
        # aiokafka reports each routine rebalance as an error, and raises the real ones.
        logging.getLogger("aiokafka.consumer").setLevel(logging.CRITICAL)
