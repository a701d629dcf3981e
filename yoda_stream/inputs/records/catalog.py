"""Conversion of catalog records of any format into items, and their encoding on the topic."""

import functools
import re
from typing import Any

import msgspec
from msgspec.structs import replace

from yoda_stream.domain.placeholders import PLACEHOLDERS
from yoda_stream.domain.types import AttributeValue, Item
from yoda_stream.inputs.formats import debezium, product_feeds
from yoda_stream.inputs.formats.presets import CATALOG_PRESETS, resolve_mapping
from yoda_stream.inputs.records.attributes import AttributeConverter, get_attribute_name
from yoda_stream.inputs.records.availability import AvailabilityParser
from yoda_stream.inputs.records.decoder import (
    Decoder,
    Record,
    check_size,
    decode_json,
    decode_json_object,
    require_record,
)
from yoda_stream.inputs.records.field_paths import ColumnAliases, MappedField
from yoda_stream.inputs.records.framing import get_prefix
from yoda_stream.inputs.records.outcomes import RecordError
from yoda_stream.inputs.records.values import is_placeholder, is_safe_number, parse_id, parse_number
from yoda_stream.limits import MAX_MESSAGE_BYTES
from yoda_stream.settings.inputs import InputSettings

ItemChange = tuple[str, Item | None]
"""An item's id and its new state, which is `None` for a deletion."""

NO_GROUP_IDS = frozenset({"0", "0.0", "-1"})
"""Databases and shop platforms write these as the parent of a product that has none."""
_WORD = re.compile(r"(?!A...$)(?:[A-Z]?[a-z]+|[A-Z]+)")
"""A word may be valid base64 too. `A` and three more characters is a small quantity."""
_UNKNOWN_SCALE_WARNING = (
    "prices are left out, because they are decimals in base64 with no schema to give their scale; "
    "set the connector's decimal.handling.mode to string"
)
_RESERVED_FIELDS = ("item_id", "available", "group_id")
_encode_json = msgspec.json.Encoder().encode


def encode_item(item: Item) -> bytes:
    """Return `item` as the flat JSON value of the catalog topic, whose key is the item id."""
    group = {} if item.group_id is None else {"group_id": item.group_id}
    return _encode_json(
        {"item_id": item.item_id, "available": item.available, **group} | item.attributes
    )


class CatalogReader:
    """Converts each catalog record independently. By default it reads canonical JSON.

    Its methods raise `RecordError` for an invalid record.

    Args:
        settings: The format, field mapping and decimal mark.
        format: Overrides `settings.catalog_format`.
        framed_decoder: Decodes keys and values in Confluent's framing. Others are text or JSON.
    """

    def __init__(
        self,
        settings: InputSettings | None = None,
        format: str | None = None,
        framed_decoder: Decoder | None = None,
    ) -> None:
        settings = settings or InputSettings()
        self.format = format or settings.catalog_format
        self.decimal_mark = settings.decimal_mark
        self.has_availability = False
        """Whether any record so far had a value for `available`."""
        self.warnings: set[str] = set()
        """The causes of values that were left out of accepted records."""
        self._framed_decoder = framed_decoder
        self._is_feed = self.format in product_feeds.FORMATS
        mapping = resolve_mapping(self.format, CATALOG_PRESETS, settings.catalog)
        self.availability = AvailabilityParser(mapping.availability_words)
        self._converter = AttributeConverter(mapping.separators)
        self.id_field = MappedField("item_id", mapping.item_id)
        self._available = MappedField("available", mapping.available)
        self._group_id = MappedField("group_id", mapping.group_id)
        self._requires_available = bool(settings.catalog.available)
        attributes = {name: MappedField(name, paths) for name, paths in mapping.attributes.items()}
        fields = [self.id_field, self._available, self._group_id, *attributes.values()]
        self.aliases = ColumnAliases(fields)
        self.price_field = attributes["price"]
        self._excluded_names = {*_RESERVED_FIELDS, *mapping.ignore}
        self._attribute_fields = [
            (name, field.only_key, field)
            for name, field in attributes.items()
            if name not in self._excluded_names
        ]
        self._fields = fields
        self._mapped_paths = {path.text for field in fields for path in field.paths}
        self._mapped_roots = {path.root for field in fields for path in field.paths}

    def read_message(self, key: bytes | None, value: bytes | None) -> ItemChange:
        """Return the change in a message. An empty `value` deletes the item that `key` names."""
        return self.read_change(*self.decode_message(key, value))

    def decode_message(self, key: bytes | None, value: bytes | None) -> tuple[Any, Record | None]:
        """Return a message's decoded `key` and `value`. An empty one is `None`."""
        record = None
        if value and self._framed_decoder and get_prefix(value):
            record = require_record(self._framed_decoder(value))
        elif value:
            record = decode_json_object(value)
        if key and self._framed_decoder and get_prefix(key):
            try:
                return self._framed_decoder(key), record
            except RecordError:
                if record is None:
                    raise
                return None, record  # A binary integer key also starts with a zero byte.
        return None if key is None else self._decode_key(key), record

    def read_change(self, key: Any, record: Record | None, id_only: bool = False) -> ItemChange:
        """Return the change in a decoded `key` and `record`; with `id_only`, without the item."""
        is_deleted = record is None or debezium.is_flattened_deletion(record)
        if self.format == "debezium":
            record, is_deleted = debezium.parse_change_event(record)
        record = self.aliases.rename_fields(record or {})
        if not (is_deleted or id_only):
            item = self.read_row(record, self.decimal_mark or ".")
            return item.item_id, item
        item_id = self.id_field.get_value(record)
        if is_deleted and item_id is None:
            key = debezium.parse_key(key)
            item_id = self.find_item_id(key) if type(key) is dict else key
        return self.parse_item_id(item_id), None

    def read_row(self, row: Record, decimal_mark: str | None) -> Item:
        """Return the item in `row`, whose keys `aliases` has already resolved.

        `decimal_mark` disambiguates the price.
        """
        item = Item(
            self.parse_item_id(self.id_field.get_value(row)),
            self._parse_available(self._available.get_value(row)),
            self._read_group_id(row),
            {},
        )
        columns = product_feeds.collect_values(row) if self._is_feed else row
        price = self._read_attributes(columns, item)
        if self.format == "meta" and product_feeds.is_withdrawn(item):
            item.available = False
        if self._is_feed and product_feeds.is_expired(item):
            item.available = False
        try:
            if price is not None:
                item.attributes["price"] = _parse_price(price, decimal_mark)
        except RecordError:
            if self._try_decode_unscaled(price) is not None:
                self.warnings.add(_UNKNOWN_SCALE_WARNING)
            elif item.available:  # Rejecting an unavailable item's row would leave it in lists.
                raise
        return item

    def read_key(self, key: Record) -> Item | None:
        """Return an item with only the fields that the primary key columns `key` are read into.

        Returns `None` if a column is not kept as an attribute or as the group id.
        """
        if debezium.DOCUMENT_ID not in key:
            key = self.aliases.rename_fields(key)
        item = Item("", group_id=self._read_group_id(key), attributes={})
        self._read_attributes(key, item)
        field_count = len(item.attributes) + (1 if item.group_id else 0)
        is_id_in_key = self.id_field.get_value(key) is not None
        return item if 0 < len(key) <= field_count and not is_id_in_key else None

    def find_item_id(self, row: Record) -> str | None:
        """Return the item id in `row`, or `None` if it has no valid one."""
        try:
            return self.parse_item_id(self.id_field.get_value(self.aliases.rename_fields(row)))
        except RecordError:
            return None

    def restore_columns(self, row: Record, columns: list[str], previous: Item | None) -> Record:
        """Return `row` with the values of `previous`, if any, in place of those in `columns`."""
        values = decode_json_object(encode_item(previous)) if previous else {}
        restored = row | {column: values.get(get_attribute_name(column)) for column in columns}
        for field in self._fields:
            for path in field.paths:
                if path.root in columns:
                    restored[path.text] = values.get(field.name)
        return restored

    def is_mapped(self, column_name: str) -> bool:
        """Return whether a path of the mapping reads `column_name`."""
        return column_name in self._mapped_paths

    def _read_group_id(self, row: Record) -> str | None:
        value = self._group_id.get_value(row)
        if value is None or is_placeholder(value):
            return None
        group_id = parse_id(value, "group_id")
        return None if group_id in NO_GROUP_IDS else group_id

    def _read_attributes(self, row: Record, item: Item) -> Any:
        """Set the attributes of `item` from `row`, except the price, which is returned unparsed."""
        values = {
            name: row.get(key) if key else field.get_value(row)
            for name, key, field in self._attribute_fields
        }
        if not self._mapped_paths.issuperset(row):
            self._add_unmapped_values(row, values)
        price = values.pop("price", None)
        item.attributes = self._converter.convert_values(values)
        return None if type(price) is str and (not price or price in PLACEHOLDERS) else price

    def _add_unmapped_values(self, row: Record, values: Record) -> None:
        for column_name, value in row.items():
            if column_name in self._mapped_paths:
                continue
            # A string that a path continues into holds JSON, which is not an attribute.
            if column_name not in self._mapped_roots or type(value) is not str:
                name = get_attribute_name(column_name)
                if name not in self._excluded_names:
                    values.setdefault(name, value)

    def _try_decode_unscaled(self, value: Any) -> int | None:
        return debezium.try_decode_unscaled(value) if self.format == "debezium" else None

    def _decode_key(self, key: bytes) -> Any:
        try:
            is_debezium_json = self.format == "debezium" and key.startswith((b'"', b"{", b"\0"))
            if is_debezium_json or key.startswith(b'{"'):
                return decode_json(key)
            return key.decode()
        except RecordError, UnicodeDecodeError:
            return None

    def parse_item_id(self, value: Any) -> str:
        """Return `value` as an item id."""
        if value is None:
            raise RecordError(f"{self.id_field.format_label()} is missing")
        return parse_id(value, "item_id")

    def _parse_available(self, value: Any) -> bool:
        if value is None:
            if self._requires_available:
                raise RecordError(f"{self._available.format_label()} is missing")
            return True
        self.has_availability = True
        if type(value) is bool:
            return value
        if (is_available := self.availability.try_parse(str(value))) is not None:
            return is_available
        quantity = self._try_decode_unscaled(value)
        if quantity is not None and not _WORD.fullmatch(value):
            return quantity > 0
        reason = (
            "available must be true, false, in_stock, out_of_stock or a count; "
            "add other words to inputs.catalog.availability_words"
        )
        raise RecordError(reason, value)


_TOPIC_READER = CatalogReader()


def make_publishable(item: Item) -> Item:
    """Return `item` in a form whose record on the catalog topic a worker accepts.

    Raises `RecordError` if there is none and `item` is available. An unavailable item loses the
    offending attributes instead, because rejecting its row would leave it in lists.
    """
    try:
        _check_record(item)
    except RecordError:
        if item.available:
            raise
    else:
        return item
    attributes: dict[str, AttributeValue] = {}
    remaining_bytes = MAX_MESSAGE_BYTES - len(encode_item(replace(item, attributes={})))
    for name, value in sorted(item.attributes.items(), key=lambda pair: len(_encode_json(pair))):
        remaining_bytes -= len(_encode_json({name: value}))
        if remaining_bytes >= 0 and not _is_field_alias(name):
            attributes[name] = value
    return replace(item, attributes=attributes)


def _check_record(item: Item) -> None:
    """Raise `RecordError` if a worker would reject the record of `item`."""
    value = encode_item(item)
    check_size(value)
    if any(map(_is_field_alias, item.attributes)):
        _TOPIC_READER.read_message(None, value)


@functools.lru_cache(maxsize=4096)
def _is_field_alias(name: str) -> bool:
    """Return whether a worker may read the attribute `name` as a field, such as `price_(€)`."""
    return _TOPIC_READER.aliases.is_known(name) and not _TOPIC_READER.aliases.is_exact(name)


def _parse_price(value: Any, decimal_mark: str | None) -> float:
    """Text must meet the same bound as a JSON number, which is its form on the catalog topic."""
    if type(value) is float and is_safe_number(value):
        return value
    price = parse_number(value, "price", decimal_mark)
    if not is_safe_number(price):
        raise RecordError("price must be a number of magnitude below 2^53", value)
    return price
