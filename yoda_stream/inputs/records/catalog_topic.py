"""Reads the messages of the catalog topic in batches.

A record that `CatalogReader` would not change is used as decoded, after checks that take a whole
column at a time. `CatalogReader` reads all others.
"""

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import msgspec

from yoda_stream.domain.placeholders import PLACEHOLDERS
from yoda_stream.domain.types import AttributeValue, Item
from yoda_stream.inputs.records.attributes import (
    AttributeConverter,
    get_attribute_name,
    is_categorical,
)
from yoda_stream.inputs.records.catalog import NO_GROUP_IDS, CatalogReader, ItemChange
from yoda_stream.inputs.records.outcomes import RecordError
from yoda_stream.inputs.records.values import is_safe_number
from yoda_stream.limits import MAX_ID_LENGTH, MAX_MESSAGE_BYTES

_FIELD_TYPES: dict[str, set[type]] = {
    "item_id": {str},
    "group_id": {str},
    "available": {bool},
    "price": {float},
    **{name: {str, float, bool, list} for name in ("title", "category", "brand")},
}
_ABSENT_GROUP_IDS = NO_GROUP_IDS | PLACEHOLDERS

_decode_flat_record = msgspec.json.Decoder(dict[str, AttributeValue]).decode


class CatalogTopicReader:
    """Gives the results of `CatalogReader().read_message`, several times as fast."""

    def __init__(self) -> None:
        self._reader = CatalogReader()
        self._converter = AttributeConverter({})
        self._is_plain_name = functools.lru_cache(maxsize=4096)(self._check_name)

    def read_messages(
        self, messages: Sequence[tuple[bytes | None, bytes | None]]
    ) -> tuple[list[ItemChange], dict[int, RecordError]]:
        """Return the changes in the (key, value) `messages`, and the errors by message index."""
        records = _decode_records([value or b"" for _, value in messages])
        for index in self._find_irregular_records(records):
            records[index] = {}
        changes: list[ItemChange] = []
        errors = {}
        for index, record in enumerate(records):
            if item_id := record.pop("item_id", None):
                is_available = record.pop("available", True)
                group_id = record.pop("group_id", None)
                changes.append((item_id, Item(item_id, is_available, group_id, record)))
                continue
            try:
                changes.append(self._reader.read_message(*messages[index]))
            except RecordError as error:
                errors[index] = error
        return changes, errors

    def _find_irregular_records(self, records: list[dict[str, Any]]) -> list[int]:
        indexes_by_names = defaultdict(list)
        for index, names in enumerate(map(tuple, records)):
            indexes_by_names[names].append(index)
        irregular: list[int] = []
        for names, indexes in indexes_by_names.items():
            if not all(map(self._is_plain_name, names)):
                irregular += indexes
                continue
            columns = zip(*map(dict.values, map(records.__getitem__, indexes)), strict=True)
            for name, values in zip(names, columns, strict=True):
                if not self._are_plain_values(name, values):
                    pairs = zip(indexes, values, strict=True)
                    irregular += (
                        i for i, value in pairs if not self._are_plain_values(name, (value,))
                    )
        return irregular

    def _check_name(self, name: str) -> bool:
        """Return whether a key `name` is read under that name. Debezium's flags start with `__`."""
        is_special = not name or name.startswith("__") or self._reader.aliases.is_known(name)
        return name in _FIELD_TYPES or (not is_special and get_attribute_name(name) == name)

    def _are_plain_values(self, name: str, values: tuple[Any, ...]) -> bool:
        """Return whether `values` of the key `name` have one type, and are read as they are."""
        value_type, *other_types = set(map(type, values))
        if other_types or value_type not in _FIELD_TYPES.get(name, (value_type,)):
            return False
        if value_type is float:
            return not is_categorical(name) and is_safe_number(max(map(abs, values)))
        if value_type is list:
            return all(values) and all(itertools.chain.from_iterable(values))
        if value_type is bool:
            return True
        if name in ("item_id", "group_id"):
            is_absent = name == "group_id" and not _ABSENT_GROUP_IDS.isdisjoint(values)
            return all(values) and max(map(len, values)) <= MAX_ID_LENGTH and not is_absent
        text = "".join(values)
        has_marker = any(marker in text for marker in self._converter.get_markers(name))
        return all(values) and tuple(map(str.strip, values)) == values and not has_marker


def _decode_records(values: list[bytes]) -> list[dict[str, Any]]:
    """Return the record in each of `values` if it has only attribute values, or else `{}`."""
    if max(map(len, values), default=0) <= MAX_MESSAGE_BYTES:
        with contextlib.suppress(ValueError):
            return list(map(_decode_flat_record, values))
    return list(map(_try_decode, values))


def _try_decode(value: bytes) -> dict[str, Any]:
    try:
        return _decode_flat_record(value) if len(value) <= MAX_MESSAGE_BYTES else {}
    except ValueError:
        return {}
