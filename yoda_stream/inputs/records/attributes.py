"""Conversion of catalog cells into attribute values, including cells with several values."""

import functools
import math
import re
from collections.abc import Mapping
from datetime import date
from decimal import Decimal
from typing import Any

from yoda_stream.domain.types import AttributeValue
from yoda_stream.inputs.records.decoder import decode_embedded_json
from yoda_stream.inputs.records.values import is_safe_number
from yoda_stream.settings.filters import normalize_attribute_name

_CATEGORICAL_NAME = re.compile(
    r"title|brand|.*category\d*|(?:.*_)?(?:id|sku|code)|gtin|ean|upc|isbn|mpn"
)
_PLURAL_NAME = re.compile(
    r"(?:.*_)?(?:categories|collections|sizes|ids"
    r"|(?:tag|keyword|genre|colou?r|material|allergen)s?|labels)"
)
_FREE_TEXT_NAME = re.compile(r".*(?:title|name|description|body|html|text|link|url|image).*")
_PLURAL_SEPARATORS = ",;|"
_DEFAULT_SEPARATORS = "|"
_QUOTED_TEXT = r"""'[^']*'|"[^"]*\""""
_PYTHON_LIST = re.compile(rf"\[(?:{_QUOTED_TEXT})(?:, ?(?:{_QUOTED_TEXT}))*\]")
_POSTGRES_ARRAY = re.compile(r"\{[^{}:]*\}")
_POSTGRES_ELEMENT = re.compile(r'"[^"]*"|[^,{}]+')


class AttributeConverter:
    """Converts cells. `separators` maps an attribute to the characters between its values."""

    def __init__(self, separators: Mapping[str, str]) -> None:
        self._separators = separators
        self._get_pattern = functools.lru_cache(maxsize=4096)(self._compile_pattern)
        self.get_markers = functools.lru_cache(maxsize=4096)(self._build_markers)

    def convert_values(self, values: Mapping[str, Any]) -> dict[str, AttributeValue]:
        """Return the attributes for `values`, by name, without the empty and unnamed ones."""
        attributes = {}
        for name, value in values.items():
            if type(value) is str:
                value = value.strip()
                for marker in self.get_markers(name):
                    if marker in value:
                        value = self._convert_text(name, value)
                        break
            elif value is not None:
                value = _convert_typed(name, value)
            if name and value is not None and value != "":
                attributes[name] = value
        return attributes

    def _build_markers(self, name: str) -> tuple[str, ...]:
        """Return the characters without which a text is one value of the attribute `name`."""
        if name in self._separators or _PLURAL_NAME.fullmatch(name):
            return (*self._separators.get(name, ""), *_PLURAL_SEPARATORS, "[", "{")
        return (_DEFAULT_SEPARATORS, "[") if self._get_pattern(name) else ()

    def _convert_text(self, name: str, text: str) -> AttributeValue | None:
        pattern = self._get_pattern(name)
        if pattern and text[0] in "[{" and (elements := _parse_array(name, text)) is not None:
            return _convert_list(elements)
        if pattern and pattern.search(text):
            return split_values(text, pattern) or None
        if name in self._separators and _compile_default_pattern(name).search(text):
            return [text]  # As a string, a worker would split it at the default separators.
        return text

    def _compile_pattern(self, name: str) -> re.Pattern[str] | None:
        if name in self._separators:
            return compile_separators(self._separators[name]) if self._separators[name] else None
        is_free_text = _FREE_TEXT_NAME.fullmatch(name) and not _PLURAL_NAME.fullmatch(name)
        return None if is_free_text else _compile_default_pattern(name)


def compile_separators(characters: str) -> re.Pattern[str]:
    """Return a pattern that matches each of `characters`, unless a backslash precedes it."""
    return re.compile(rf"[{re.escape(characters)}](?<!\\.)")


def split_values(text: str, pattern: re.Pattern[str]) -> list[str]:
    """Return the non-empty parts of `text` between matches of `pattern`."""
    parts = (part.strip().replace("\\,", ",") for part in pattern.split(text))
    return list(filter(None, parts))


@functools.lru_cache(maxsize=4096)
def get_attribute_name(column_name: str) -> str:
    """Return the attribute name for `column_name`, or `""` for a column without a header."""
    return "" if column_name.startswith("\0") else normalize_attribute_name(column_name)


@functools.lru_cache(maxsize=4096)
def is_categorical(name: str) -> bool:
    """Return whether the attribute `name` stays text even if numeric, as a category id does."""
    return _CATEGORICAL_NAME.fullmatch(name) is not None


@functools.lru_cache(maxsize=4096)
def _compile_default_pattern(name: str) -> re.Pattern[str]:
    is_plural = _PLURAL_NAME.fullmatch(name)
    return compile_separators(_PLURAL_SEPARATORS if is_plural else _DEFAULT_SEPARATORS)


def _parse_array(name: str, text: str) -> list[Any] | None:
    """Parse `text` if it is an array as JSON, Python or PostgreSQL writes one."""
    if type(decoded := decode_embedded_json(text)) is list:
        return decoded
    if _PYTHON_LIST.fullmatch(text):
        return [element[1:-1] for element in re.findall(_QUOTED_TEXT, text)]
    if _PLURAL_NAME.fullmatch(name) and _POSTGRES_ARRAY.fullmatch(text):
        return [element.strip('" ') for element in _POSTGRES_ELEMENT.findall(text)]
    return None


def _convert_typed(name: str, value: Any) -> AttributeValue | None:
    if type(value) is bool:
        return value
    if type(value) is list:
        return _convert_list(value)
    if is_safe_number(value) and not is_categorical(name):
        return float(value)
    return _convert_to_text(value)


def _convert_list(elements: list[Any]) -> list[str] | None:
    return [text for element in elements if (text := _convert_to_text(element))] or None


def _convert_to_text(value: Any) -> str | None:
    if type(value) is float:
        return repr(value).removesuffix(".0") if math.isfinite(value) else None
    return str(value) if isinstance(value, str | int | Decimal | date) else None
