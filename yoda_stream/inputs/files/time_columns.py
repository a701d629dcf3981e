"""Vectorized timestamp parsing, for the values where it is certain to agree with `TimeReader`."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from datetime import UTC, tzinfo

import polars as pl

from yoda_stream.inputs.records.times import (
    ELAPSED_MS_SUFFIX,
    EPOCH_UNITS,
    MILLISECONDS,
    MISSING_TIMESTAMP,
    TimeReader,
)

ColumnParser = Callable[[pl.Expr], pl.Expr]
_N_SAMPLES = 50
_DATE_WIDTHS = [8, 14]
"""The widths of `YYYYMMDD` and `YYYYMMDDhhmmss`, which must not be parsed as numbers."""
_MAX_INT64_WIDTH = 18
_EPOCH_MS_WIDTH = 13
_FOUR_DIGIT_YEARS = (1000, 9999)
_FRACTIONAL = r"^1[0-9]{9}([0-9]{3})?\.[0-9]{1,9}$"
_SECONDS = r":[0-5][0-9](?:\.[0-9]{1,9})?"
_OFFSET = r"[+-](?:0[0-9]|1[0-4])(?::?[0-5][0-9])?"
_YEAR_FIRST = re.compile(rf"\d{{4}}([-/])\d\d\1\d\d([T ])\d\d:\d\d({_SECONDS})?(Z| UTC|{_OFFSET}|)")
_NUMERIC_PATTERN = re.compile(r"(?:%[dmYHMS]|[-/.:, T])+")


def parse_timestamps(values: pl.Series, reader: TimeReader) -> pl.Series:
    """Return `values` as Int64 epoch milliseconds, with null where `reader` must parse one."""
    if not reader.time_format and (fixed_width_ms := _parse_fixed_width(values)) is not None:
        return fixed_width_ms
    if values.dtype == pl.Float64 and not reader.time_format:
        values = values.cast(pl.String)
    timestamps = pl.repeat(None, len(values), dtype=pl.Int64, eager=True)
    timestamps = timestamps.scatter(values.is_null().arg_true(), MISSING_TIMESTAMP)
    for parser in _select_parsers(values, reader):
        # polars may lack a zone that Python has, or reject a pattern.
        with contextlib.suppress(pl.exceptions.PolarsError):
            if timestamps.null_count() == len(timestamps):
                timestamps = values.to_frame().select(parser(pl.first())).to_series()
            elif timestamps.null_count():
                null_indices = timestamps.is_null().arg_true()
                parsed = values.gather(null_indices).to_frame().select(parser(pl.first()))
                timestamps.scatter(null_indices, parsed.to_series())
    return timestamps


def _select_parsers(values: pl.Series, reader: TimeReader) -> Iterator[ColumnParser]:
    zone = reader.time_zone
    if isinstance(values.dtype, pl.Datetime):
        yield functools.partial(_convert_to_epoch_ms, zone=UTC if values.dtype.time_zone else zone)
    elif values.dtype.is_integer():
        yield _parse_integers
    elif values.dtype == pl.String and reader.time_format:
        pattern = reader.time_format.removesuffix(ELAPSED_MS_SUFFIX)
        if _NUMERIC_PATTERN.fullmatch(pattern) and "%Y" in pattern:
            if pattern == reader.time_format:
                yield functools.partial(_parse_with_pattern, pattern=pattern, zone=zone)
            elif zone is UTC:
                yield functools.partial(_parse_with_elapsed_ms, pattern=pattern)
    elif values.dtype == pl.String:
        samples = values.drop_nulls().gather_every(len(values) // _N_SAMPLES + 1)
        matches = filter(None, map(_YEAR_FIRST.fullmatch, samples))
        yield from dict(_build_year_first_parser(match, zone) for match in matches).values()
        yield _parse_digits
        yield _parse_fractional


def _build_year_first_parser(sample: re.Match[str], zone: tzinfo) -> tuple[str, ColumnParser]:
    """Return the `strptime` pattern of `sample`, and a parser of timestamps in that layout."""
    date_separator, time_separator, seconds, suffix = sample.groups()
    has_offset = suffix.startswith(("+", "-"))
    regex = f"^[12][0-9]{{3}}{date_separator}[0-9]{{2}}{date_separator}[0-9]{{2}}"
    regex += f"{time_separator}[0-9]{{2}}:[0-9]{{2}}"
    regex += (_SECONDS if seconds else "") + (_OFFSET if has_offset else suffix) + "$"
    pattern = f"%Y{date_separator}%m{date_separator}%d{time_separator}%H:%M"
    pattern += (":%S%.f" if seconds else "") + ("%#z" if has_offset else suffix)

    def parse_column(values: pl.Expr) -> pl.Expr:
        matching = pl.when(values.str.contains(regex)).then(values)
        datetimes = matching.str.to_datetime(pattern, strict=False, cache=False)
        return _convert_to_epoch_ms(datetimes, UTC if suffix else zone)

    return pattern, parse_column


def _parse_with_pattern(values: pl.Expr, pattern: str, zone: tzinfo) -> pl.Expr:
    """polars is more lenient than `strptime`, so accept only values that round-trip."""
    datetimes = values.str.to_datetime(pattern, strict=False)
    is_exact = (datetimes.dt.strftime(pattern) == values) & datetimes.dt.year().is_between(
        *_FOUR_DIGIT_YEARS
    )
    return pl.when(is_exact).then(_convert_to_epoch_ms(datetimes, zone))


def _parse_with_elapsed_ms(values: pl.Expr, pattern: str) -> pl.Expr:
    """Parse `values` that are a UTC time in `pattern`, a colon, and milliseconds to add."""
    parts = values.str.extract_groups(r"^(?<start>.*):(?<elapsed_ms>[0-9]{1,12})$").struct
    start_ms = _parse_with_pattern(parts.field("start"), pattern, UTC)
    return start_ms + parts.field("elapsed_ms").cast(pl.Int64)


def _convert_to_epoch_ms(datetimes: pl.Expr, zone: tzinfo) -> pl.Expr:
    if zone is not UTC:
        datetimes = datetimes.dt.replace_time_zone(
            str(zone), ambiguous="earliest", non_existent="null"
        )
    return datetimes.dt.epoch("ms")


def _parse_fractional(values: pl.Expr) -> pl.Expr:
    """Parse epoch seconds or milliseconds that have a fractional part."""
    digits = values.str.replace(".", "", literal=True)
    digits = digits.str.pad_end(_EPOCH_MS_WIDTH, "0").str.head(_EPOCH_MS_WIDTH)
    return pl.when(values.str.contains(_FRACTIONAL)).then(digits.cast(pl.Int64, strict=False))


def _parse_fixed_width(values: pl.Series) -> pl.Series | None:
    """Parse `values` if all are numbers of one width, and so of one unit; else return `None`."""
    if values.dtype != pl.String or values.is_empty() or not (values[0] or "").isdigit():
        return None
    width = len(values[0])
    if width in _DATE_WIDTHS or width > _MAX_INT64_WIDTH or (values.str.len_bytes() != width).any():
        return None
    numbers = values.cast(pl.Int64, strict=False)
    if numbers.has_nulls() or (numbers < 10 ** (width - 1)).any():
        return None
    unit = next(unit for unit in EPOCH_UNITS if 10**width <= unit.limit)
    return numbers if unit is MILLISECONDS else numbers * unit.multiplier // unit.divisor


def _parse_integers(values: pl.Expr) -> pl.Expr:
    number = values.cast(pl.Int64, strict=False)
    *coarser_units, finest_unit = EPOCH_UNITS
    result = number * finest_unit.multiplier // finest_unit.divisor
    for limit, multiplier, divisor in reversed(coarser_units):
        result = pl.when(number < limit).then(number * multiplier // divisor).otherwise(result)
    return pl.when(number >= 0).then(result)


def _parse_digits(values: pl.Expr) -> pl.Expr:
    is_number = ~values.str.len_bytes().is_in(_DATE_WIDTHS) & ~values.str.starts_with("+")
    return pl.when(is_number).then(_parse_integers(values))
