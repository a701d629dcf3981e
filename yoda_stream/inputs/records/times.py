"""Parsing of numeric and textual timestamps into epoch milliseconds."""

import contextlib
import functools
import re
import zoneinfo
from datetime import UTC, date, datetime, timedelta, tzinfo
from decimal import Decimal
from typing import NamedTuple

from yoda_stream.common.clock import MINUTE_MS
from yoda_stream.inputs.records.outcomes import RecordError
from yoda_stream.settings.inputs import InputSettings


class EpochUnit(NamedTuple):
    """A number below `limit` is `number * multiplier // divisor` epoch milliseconds."""

    limit: int
    multiplier: int
    divisor: int


SECONDS = EpochUnit(limit=10**11, multiplier=1000, divisor=1)
MILLISECONDS = EpochUnit(limit=10**14, multiplier=1, divisor=1)
MICROSECONDS = EpochUnit(limit=10**17, multiplier=1, divisor=1000)
NANOSECONDS = EpochUnit(limit=2**63, multiplier=1, divisor=10**6)
EPOCH_UNITS = (SECONDS, MILLISECONDS, MICROSECONDS, NANOSECONDS)
"""The unit of a number is the first whose limit is above it."""

EARLIEST_MS = 315_532_800_000
"""1980-01-01. An earlier timestamp comes from a clock that was never set."""
MAX_AHEAD_MS = 5 * MINUTE_MS
"""The maximum tolerated skew of a device's clock ahead of the broker's."""
MISSING_TIMESTAMP = -(2**62)

ELAPSED_MS_SUFFIX = ":%Q"
"""Ends a `time_format` whose last part is milliseconds to add to the time before it."""

_DATE_AND_NUMBER = re.compile(r"\d{4}-?\d\d-?\d\d:\d+")
_DATE_AND_NUMBER_REASON = (
    "ts is a date and a number; set inputs.time_format to %Y-%m-%d:%Q if the number is "
    "milliseconds to add, or to %Y-%m-%d:%H%M%S if it is a time of day"
)
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)
_TEXT_LENGTH_LIMIT = 80
_MIN_SIGNIFICANT_DIGITS = 8
_DATE_DIGITS = len("YYYYMMDD")
_NUMBER = re.compile(r"-?\d{1,19}(?:[.,]\d+)?(?:[eE]\+?\d\d?)?", re.ASCII)
_GROUPED_NUMBER = re.compile(
    r"(?P<digits>\d{1,3}(?P<separator>[,.'\s])\d{3}(?:(?P=separator)\d{3}){2,5})(?:[.,]0+)?"
)
_COMPACT_DATE = re.compile(r"(?:19|20)\d\d[01]\d[0-3]\d(?:[0-2]\d[0-5]\d[0-5]\d)?")
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY = r"\d\d?(?:st|nd|rd|th|\.)?"
_UNAMBIGUOUS_DATE = re.compile(
    rf"\d{{4}}[-/.]\d\d?[-/.]\d\d?(?!\d)|(?:[a-z]+,? )?"
    rf"(?:{_DAY}[ /-]{_MONTH},?[ /-](?:\d\d){{1,2}}|{_MONTH} +{_DAY},? \d{{4}})(?![\d:])",
    re.IGNORECASE,
)
_INVALID_REASON = (
    "ts must be ISO 8601 (2025-03-04T09:00:00Z) or epoch seconds, milliseconds or microseconds; "
    "for day/month/year in a file or a source topic, set inputs.time_format"
)


class TimeReader:
    """Parses timestamps with the `time_format` and `time_zone` of `settings`."""

    def __init__(self, settings: InputSettings) -> None:
        self.time_format = settings.time_format
        self.time_zone: tzinfo = (
            UTC if settings.time_zone == "UTC" else zoneinfo.ZoneInfo(settings.time_zone)
        )

    def parse_timestamp(self, value: object) -> int:
        """Return `value` (a number, text or date) in epoch milliseconds, or raise `RecordError`."""
        if type(value) is int:
            return _convert_to_ms(value)
        if type(value) is str and len(value) < _TEXT_LENGTH_LIMIT:
            value = self._parse_text(value.strip())
        elif type(value) is float:
            value = Decimal(repr(value))
        elif type(value) is date:
            value = datetime(value.year, value.month, value.day)
        if isinstance(value, datetime):
            aware = value if value.tzinfo else value.replace(tzinfo=self.time_zone)
            return (aware - _EPOCH) // _MILLISECOND
        if type(value) is int or (isinstance(value, Decimal) and value.is_finite()):
            return _convert_to_ms(value)
        raise RecordError(_INVALID_REASON, value)

    def _parse_text(self, text: str) -> datetime | Decimal | int:
        if self.time_format:
            with contextlib.suppress(ValueError, OverflowError, re.error):
                return _parse_with_format(text, self.time_format)
        if _DATE_AND_NUMBER.fullmatch(text):
            raise RecordError(_DATE_AND_NUMBER_REASON, text)
        if _NUMBER.fullmatch(text):
            if not _COMPACT_DATE.fullmatch(text):
                return int(text) if text.isdigit() else _parse_decimal(text)
            text = f"{text[:_DATE_DIGITS]}T{text[_DATE_DIGITS:] or '00'}"
        try:
            return datetime.fromisoformat(text.replace(" UTC", "Z"))
        except ValueError:
            pass
        if grouped := _GROUPED_NUMBER.fullmatch(text):
            return int(grouped["digits"].replace(grouped["separator"], ""))
        if _UNAMBIGUOUS_DATE.match(text):
            with contextlib.suppress(ValueError, ArithmeticError):
                return _parse_free_form(text)
        raise RecordError(_INVALID_REASON, text)


def _parse_with_format(text: str, time_format: str) -> datetime:
    if not time_format.endswith(ELAPSED_MS_SUFFIX):
        return datetime.strptime(text, time_format)
    start_text, _, elapsed_ms = text.rpartition(":")
    start = _parse_start_time(start_text, time_format.removesuffix(ELAPSED_MS_SUFFIX))
    return start + int(elapsed_ms) * _MILLISECOND


_parse_start_time = functools.lru_cache(maxsize=1024)(datetime.strptime)


def _parse_decimal(text: str) -> Decimal:
    number = Decimal(text.replace(",", "."))
    if "e" in text.lower() and len(number.as_tuple().digits) < _MIN_SIGNIFICANT_DIGITS:
        raise RecordError("ts was rounded by a spreadsheet; export that column as text", text)
    return number


def _parse_free_form(text: str) -> datetime:
    from dateutil import parser  # Rarely needed, and slow to import.

    def resolve_offset(name: str | None, offset: int | None) -> int | None:
        if name and offset is None:
            raise ValueError(f"time zone {name!r} is ambiguous")  # As CST and IST are.
        return offset

    # dateutil would interpret GMT+1 as POSIX does, as one hour behind UTC.
    text = re.sub(r"(?:GMT|UTC)(?=[+-])| \(.*\)$", "", text)
    parsed: datetime = parser.parse(text, tzinfos=resolve_offset)
    parsed.utcoffset()  # dateutil validates an offset only when it is used.
    return parsed


def _convert_to_ms(number: int | Decimal) -> int:
    if number < 0:
        return 0
    for limit, multiplier, divisor in EPOCH_UNITS:
        if number < limit:
            return int(number * multiplier // divisor)
    raise RecordError(_INVALID_REASON, number)
