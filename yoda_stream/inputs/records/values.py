"""Parsers of ids, flags, numbers and durations, shared by every format and container."""

import functools
import math
import re
import unicodedata
from decimal import Decimal
from typing import Any

import numpy as np

from yoda_stream.domain.placeholders import PLACEHOLDERS
from yoda_stream.domain.types import MAX_VIEW_MS
from yoda_stream.inputs.records.outcomes import RecordError
from yoda_stream.limits import MAX_ID_LENGTH

_EXACT_FLOAT_LIMIT = 2**53
_NUMBER_LENGTH_LIMIT = 50
_TRUE_WORDS = {"true", "t", "yes", "y", "1", "1.0", "on", "granted", "wahr", "vrai", "verdadero"}
_FALSE_WORDS = {"false", "f", "no", "n", "0", "0.0", "off", "denied", "falsch", "faux", "falso"}
_FLAG_BY_WORD = dict.fromkeys(_TRUE_WORDS, True) | dict.fromkeys(_FALSE_WORDS, False)
_CURRENCY = r"(?:[A-Z]{0,2}[$£¥円元\u20a0-\u20c0]|[A-Z]{3}|(?:kr|Fr|Rs|Ft|zł|Kč|lei|Euro)\.?)"
_AMOUNT = re.compile(
    # Four alphanumeric characters, such as ABC1, are more likely a base64-encoded decimal.
    rf"(?!(?=.*[A-Z])\w{{4}}$)"
    rf"{_CURRENCY}?\s*(-?[.,]?\d(?:[\d.,'\u2019\s]*\d)?)(?:[.,]-)?\s*{_CURRENCY}?"
)
_UNAMBIGUOUS_NUMBER = re.compile(r"\+?[0-9]{1,15}(?:\.[0-9]{1,2})?")
_SCIENTIFIC_NUMBER = re.compile(r"-?\d(?:[.,]\d+)?[eE][+-]\d\d?")
_DIGIT_SPACING = re.compile(r"['\u2019\s]")
_PATTERN_BY_DECIMAL_MARK = {
    ".": re.compile(r"-?(?:\d*|[1-9]\d{0,2}(?:,\d\d)*(?:,\d{3})+)(?:\.\d+)?"),
    ",": re.compile(r"-?(?:\d*|[1-9]\d{0,2}(?:\.\d{3})+)(?:,\d+)?"),
}


@functools.lru_cache(maxsize=4096)
def normalize_name(name: str) -> str:
    """Return `name` in the form that `Session ID`, `sessionId` and `session_id` all share."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def parse_id(value: object, field_name: str) -> str:
    """Return `value` as an id: a string unchanged, or an integer as its digits.

    Raises a `RecordError` that names `field_name` for anything else.
    """
    if type(value) is str:
        text = value
    elif type(value) is int:
        text = str(value)
    elif isinstance(value, float | Decimal) and math.isfinite(value) and value == int(value):
        if isinstance(value, float) and abs(value) >= _EXACT_FLOAT_LIMIT:
            reason = f"{field_name} is a float too large to be exact; send it as text"
            raise RecordError(reason, value)
        text = str(int(value))
    else:
        raise RecordError(f"{field_name} must be text or a whole number", value)
    if not 0 < len(text) <= MAX_ID_LENGTH:
        raise RecordError(f"{field_name} must have 1 to {MAX_ID_LENGTH} characters", text)
    return text


def is_placeholder(value: object) -> bool:
    """Return whether `value` is text that stands for a missing value, such as `NA`."""
    return type(value) is str and value in PLACEHOLDERS


def try_parse_flag(value: object) -> bool | None:
    """Return `value` as a boolean, or `None` if it is not a known word for true or false."""
    word = unicodedata.normalize("NFKC", str(value)).strip().rstrip(".").casefold()
    return _FLAG_BY_WORD.get(word)


def parse_flag(value: object, field_name: str) -> bool:
    """Return `value` as a boolean, or raise a `RecordError` that names `field_name`."""
    if (flag := try_parse_flag(value)) is None:
        raise RecordError(f"{field_name} must be true or false", value)
    return flag


def parse_number_variants(text: str) -> dict[str, float]:
    """Return the value of `text` under each decimal mark that is valid for it.

    A currency before or after the number is ignored.
    """
    if len(text) >= _NUMBER_LENGTH_LIMIT:
        return {}
    text = unicodedata.normalize("NFKC", text).strip()
    if _SCIENTIFIC_NUMBER.fullmatch(text):
        return {"," if "," in text else ".": float(text.replace(",", "."))}
    if not (amount := _AMOUNT.fullmatch(text)):
        return {}
    digits = _DIGIT_SPACING.sub("", amount[1])
    return {
        decimal_mark: float(
            digits.replace("," if decimal_mark == "." else ".", "").replace(",", ".")
        )
        for decimal_mark, pattern in _PATTERN_BY_DECIMAL_MARK.items()
        if pattern.fullmatch(digits)
    }


def is_safe_number(value: Any) -> bool:
    """Return whether `value` is a number whose integer part a float represents exactly."""
    return type(value) in (int, float, Decimal) and abs(value) < _EXACT_FLOAT_LIMIT


def parse_number(value: Any, field_name: str, decimal_mark: str | None = None) -> float:
    """Return `value` as a float, or raise a `RecordError` that names `field_name`.

    `decimal_mark` only disambiguates text such as `1,299`.
    """
    if type(value) is str:
        if _UNAMBIGUOUS_NUMBER.fullmatch(value):
            return float(value)
        variants = parse_number_variants(value)
        if decimal_mark in variants:
            return variants[decimal_mark]
        if len(set(variants.values())) > 1:
            reason = f"{field_name} may have a decimal or a thousands mark; set inputs.decimal_mark"
            raise RecordError(reason, value)
        if variants:
            return next(iter(variants.values()))
    elif is_safe_number(value):
        return float(value)
    raise RecordError(f"{field_name} must be a number", value)


def shorten_float32(value: float) -> float:
    """Return the shortest decimal that rounds to the 32-bit `value`: 19.99, not 19.9899997."""
    return value if value.is_integer() else float(str(np.float32(value)))


def parse_duration_ms(value: object, field_name: str) -> int:
    """Return `value` as whole milliseconds, or raise a `RecordError` that names `field_name`."""
    if type(value) is str and (variants := parse_number_variants(value.removesuffix("ms"))):
        value = max(variants.values())  # In milliseconds, `1,200` has a thousands separator.
    if not 0 <= (duration_ms := parse_number(value, field_name)) <= MAX_VIEW_MS:
        raise RecordError(f"{field_name} must be from 0 to {MAX_VIEW_MS:,} milliseconds", value)
    return int(duration_ms)
