"""Resolution of catalog records that depend on earlier ones, as Debezium's change events do."""

from collections.abc import Iterable
from typing import Any

import msgspec

from yoda_stream.domain.types import Item
from yoda_stream.inputs.formats import debezium
from yoda_stream.inputs.records.catalog import CatalogReader, ItemChange, make_publishable
from yoda_stream.inputs.records.decoder import Record
from yoda_stream.inputs.records.outcomes import RecordError

KeyFields = tuple[str, ...]
"""The names of the item fields that hold a table's primary key."""
_MAX_INDEXES = 8
_encode = msgspec.msgpack.Encoder().encode
_decode_item = msgspec.msgpack.Decoder(Item).decode


class ChangeTracker:
    """Converts the records of `reader`'s format into publishable changes, in their order.

    For Debezium it keeps each item's latest state. A delete may name only the row's primary key,
    which the item holds as attributes, and an update may omit unchanged values.
    """

    def __init__(self, reader: CatalogReader) -> None:
        self.reader = reader
        self.is_stateful = reader.format == "debezium"
        self._encoded_items: dict[str, bytes] = {}
        self._indexes: dict[KeyFields, dict[bytes, str]] = {}
        """For each set of key fields, the item id by the encoded values of those fields."""

    def read_message(self, key: bytes | None, value: bytes | None) -> list[ItemChange]:
        """Return the changes in a message's `key` and `value`, or raise `RecordError`."""
        return self.read_change(*self.reader.decode_message(key, value))

    def read_change(self, key: Any, record: Record | None) -> list[ItemChange]:
        """Return the changes in a decoded `key` and `record`, or raise `RecordError`.

        There is none for the deletion of an unknown row, and two if a row's item id changes.
        """
        if not self.is_stateful:
            item_id, item = self.reader.read_change(key, record)
            return [(item_id, item and make_publishable(item))]
        row, is_deleted = debezium.parse_change_event(record)
        key = debezium.parse_key(key)
        changes = self._read_deletion(key, row or {}) if is_deleted else self._read_row(key, row)
        self.apply_changes(changes)
        return changes

    def apply_changes(self, changes: Iterable[ItemChange]) -> None:
        """Record `changes` as the latest state, such as those already on the catalog topic."""
        for item_id, item in changes:
            if self._indexes and (previous := self._get_item(item_id)):
                for fields, index in self._indexes.items():
                    if index.get(values := _encode_fields(previous, fields)) == item_id:
                        del index[values]
            if item is None:
                self._encoded_items.pop(item_id, None)
                continue
            self._encoded_items[item_id] = _encode(item)
            for fields, index in self._indexes.items():
                index[_encode_fields(item, fields)] = item_id

    def _read_row(self, key: Any, row: Any) -> list[ItemChange]:
        reader = self.reader
        row = reader.aliases.rename_fields(row)
        previous_id = self._find_by_key(key)
        if omitted_columns := debezium.find_unavailable_columns(row):
            previous = self._get_item(previous_id or reader.find_item_id(row))
            row = reader.restore_columns(row, omitted_columns, previous)
        item = make_publishable(reader.read_row(row, reader.decimal_mark or "."))
        if previous_id in (None, item.item_id):
            return [(item.item_id, item)]
        return [(previous_id, None), (item.item_id, item)]

    def _read_deletion(self, key: Any, before: Record) -> list[ItemChange]:
        reader = self.reader
        if item_id := self._find_by_key(key):
            return [(item_id, None)]
        if type(key) is dict and (item_id := reader.find_item_id(key)):
            return [(item_id, None)]
        # Postgres fills the columns outside the replica identity with "", 0 or false.
        known_columns = {name: value for name, value in before.items() if value}
        key_item = reader.read_key(key) if type(key) is dict else None
        if item_id := reader.find_item_id(known_columns if key else before):
            current = self._get_item(item_id)
            # The item's current row has another primary key, so it outlives this one.
            is_replaced = current and key_item and _has_other_key(current, key_item)
            return [] if is_replaced else [(item_id, None)]
        if key is not None and type(key) is not dict:
            return [(reader.parse_item_id(key), None)]
        if key_item:
            return []
        if key is None and (item_id := self._find_by_key(known_columns)):
            return [(item_id, None)]
        raise RecordError(
            "the delete names no item; keep the primary key out of inputs.catalog.ignore, "
            "or give the table REPLICA IDENTITY FULL"
        )

    def _find_by_key(self, key: Any) -> str | None:
        """Return the id of the item whose attributes hold the primary key `key`, if any."""
        if type(key) is not dict:
            return None
        # MongoDB's key names the document's `_id` as `id`.
        is_document_key = key.keys() == {"id"}
        document_match = is_document_key and self._find_by_key({debezium.DOCUMENT_ID: key["id"]})
        if document_match:
            return document_match
        if not (key_item := self.reader.read_key(key)):
            return None
        fields = _get_key_fields(key_item)
        if fields not in self._indexes:
            if len(self._indexes) >= _MAX_INDEXES:
                self._indexes.clear()
            items = map(_decode_item, self._encoded_items.values())
            self._indexes[fields] = {_encode_fields(item, fields): item.item_id for item in items}
        return self._indexes[fields].get(_encode_fields(key_item, fields))

    def _get_item(self, item_id: str | None) -> Item | None:
        encoded = self._encoded_items.get(item_id or "")
        return _decode_item(encoded) if encoded else None


def _get_key_fields(key_item: Item) -> KeyFields:
    return (*sorted(key_item.attributes), *(["group_id"] if key_item.group_id else []))


def _encode_fields(item: Item, fields: KeyFields) -> bytes:
    return _encode(
        [item.group_id if name == "group_id" else item.attributes.get(name) for name in fields]
    )


def _has_other_key(item: Item, key_item: Item) -> bool:
    attributes = key_item.attributes.items()
    return any(item.attributes.get(name, value) != value for name, value in attributes)
