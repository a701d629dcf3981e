"""Decoding of Protobuf into the values that the field mapping reads."""

import base64
import functools
import io
import operator
from collections.abc import Callable, Container, Mapping
from datetime import date
from typing import Any

from confluent_kafka.schema_registry.common.protobuf import _init_pool, _is_builtin
from confluent_kafka.schema_registry.common.serde import SchemaId
from google.protobuf import descriptor_pb2, json_format, message_factory, wrappers_pb2
from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.descriptor_pool import DescriptorPool

from yoda_stream.inputs.formats.debezium import scale_decimal
from yoda_stream.inputs.records.decoder import Decoder, Record
from yoda_stream.inputs.records.values import normalize_name, shorten_float32

Converter = Callable[[Any], Any]
_ROOT_FILE = "yoda/root.proto"
_FIRST_MESSAGE_INDEX = b"\0"
_NANOS_SCALE = 9
_NON_NUMERIC_TYPES = (FieldDescriptor.CPPTYPE_BOOL, FieldDescriptor.CPPTYPE_ENUM)
_CONVERTER_BY_SCALAR_TYPE: dict[int, Converter] = {
    FieldDescriptor.TYPE_BYTES: lambda data: base64.b64encode(data).decode(),
    FieldDescriptor.TYPE_FLOAT: shorten_float32,
}
_CONVERTER_BY_MESSAGE_NAME: dict[str, Converter] = {
    "google.protobuf.Timestamp": operator.methodcaller("ToMilliseconds"),
    "google.protobuf.Duration": operator.methodcaller("ToMilliseconds"),
    "google.protobuf.Struct": json_format.MessageToDict,
    "google.protobuf.Value": json_format.MessageToDict,
    "google.protobuf.ListValue": json_format.MessageToDict,
    "google.type.Date": lambda value: (
        date(value.year, value.month, value.day) if value.year and value.day else None
    ),
    "google.type.Money": lambda money: money.units + scale_decimal(money.nanos, _NANOS_SCALE),
    "confluent.type.Decimal": lambda number: scale_decimal(
        int.from_bytes(number.value, signed=True), number.scale
    ),
}


def compile_decoder(
    schema_text: str, references: Mapping[str, str], zero_fields: Container[str] | None
) -> Decoder:
    """Return a decoder of payloads, each of which starts with its message indexes.

    Args:
        schema_text: The writer's `FileDescriptorProto`, in base64.
        references: The same for each imported file, by name, dependencies first.
        zero_fields: proto3 cannot tell an unset number from 0. It is read as 0 in the fields with
            these normalized names, and as missing in others. With `None`, it is always 0.
    """
    pool = DescriptorPool()
    _init_pool(pool)
    for name, text in references.items():
        if not _is_builtin(name):
            pool.Add(_parse_file(name, text))
    pool.Add(root_file := _parse_file(_ROOT_FILE, schema_text))
    messages = pool.FindFileByName(_ROOT_FILE).message_types_by_name
    compiler = _ConverterCompiler(zero_fields)

    @functools.lru_cache(maxsize=256)
    def compile_message(first_index: int, *nested_indexes: int) -> Decoder:
        descriptor = messages[root_file.message_type[first_index].name]
        for index in nested_indexes:
            descriptor = descriptor.nested_types[index]
        parse_message = message_factory.GetMessageClass(descriptor).FromString
        convert_message = compiler.compile_message(descriptor)
        return lambda data: convert_message(parse_message(data))

    def decode_payload(payload: bytes) -> Any:
        if payload.startswith(_FIRST_MESSAGE_INDEX):
            return compile_message(0)(payload[1:])
        stream = io.BytesIO(payload)
        return compile_message(*SchemaId._read_index_array(stream))(stream.read())

    return decode_payload


def _parse_file(name: str, text: str) -> descriptor_pb2.FileDescriptorProto:
    file = descriptor_pb2.FileDescriptorProto.FromString(base64.b64decode(text))
    file.name = name
    return file


class _ConverterCompiler:
    """Compiles converters from messages to records, with `zero_fields` as in `compile_decoder`.

    `json_format.MessageToDict` is several times slower, and writes numbers and times as text.
    """

    def __init__(self, zero_fields: Container[str] | None) -> None:
        self._zero_fields = zero_fields
        self._converters = dict(_CONVERTER_BY_MESSAGE_NAME)

    def compile_message(self, descriptor: Descriptor) -> Converter:
        if known_converter := self._converters.get(descriptor.full_name):
            return known_converter
        if descriptor.file.name == wrappers_pb2.DESCRIPTOR.name:
            convert_value = self._compile_value(descriptor.fields_by_name["value"])
            return lambda wrapper: convert_value(wrapper.value) if convert_value else wrapper.value
        fields: dict[FieldDescriptor, tuple[str, Converter | None]] = {}
        defaults: Record = {}

        def convert_message(message: Any) -> Record:
            record = defaults.copy()
            for field, value in message.ListFields():
                if entry := fields.get(field):  # Extensions are omitted.
                    name, convert_field = entry
                    record[name] = convert_field(value) if convert_field else value
            return record

        self._converters[descriptor.full_name] = convert_message  # A field may have this type.
        for field in descriptor.fields:
            converter = self._compile_field(field)
            fields[field] = field.name, converter
            if self._has_default(field):
                default = field.default_value
                defaults[field.name] = converter(default) if converter else default
        return convert_message

    def _has_default(self, field: FieldDescriptor) -> bool:
        """Return whether `field` has a value when it is not on the wire."""
        if field.has_default_value:
            return True
        if field.is_repeated or field.has_presence:
            return False
        if field.cpp_type == FieldDescriptor.CPPTYPE_STRING:
            return False
        if field.cpp_type in _NON_NUMERIC_TYPES or self._zero_fields is None:
            return True
        return normalize_name(field.name) in self._zero_fields

    def _compile_field(self, field: FieldDescriptor) -> Converter | None:
        if field.message_type and field.message_type.GetOptions().map_entry:
            convert_entry = self._compile_value(field.message_type.fields_by_name["value"])
            return lambda entries: {
                str(key): convert_entry(value) if convert_entry else value
                for key, value in entries.items()
            }
        convert_value = self._compile_value(field)
        if not field.is_repeated:
            return convert_value
        return (lambda values: list(map(convert_value, values))) if convert_value else list

    def _compile_value(self, field: FieldDescriptor) -> Converter | None:
        """Return the converter of one value of `field`, or `None` if it needs no conversion."""
        if field.message_type:
            return self.compile_message(field.message_type)
        if field.enum_type:
            names = {value.number: value.name for value in reversed(field.enum_type.values)}
            return lambda number: names.get(number, number)
        return _CONVERTER_BY_SCALAR_TYPE.get(field.type)
