"""A stand-in for Schema Registry on loopback, and Confluent's serializers that write to it."""

import base64
import http.server
import json
import threading
import urllib.parse
import uuid

from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.common.protobuf import _init_pool
from confluent_kafka.schema_registry.json_schema import JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import descriptor_pb2, message_factory, text_format
from google.protobuf.descriptor_pool import DescriptorPool

from yoda_stream.demo.broker import HOST
from yoda_stream.settings.inputs import InputSettings

USERNAME = "yoda"
PASSWORD = "s3cret:of/the+registry"
_AUTHORIZATION = "Basic " + base64.b64encode(f"{USERNAME}:{PASSWORD}".encode()).decode()
_TOPIC_NAMING = {"subject.name.strategy.type": "TOPIC"}


class _RegistryHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self._handle_request(None)

    def do_POST(self):
        self._handle_request(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    def _handle_request(self, body):
        if self.server.is_down:
            return  # The connection closes without a response.
        url = urllib.parse.urlsplit(self.path)
        authorization = self.headers["Authorization"]
        if authorization != _AUTHORIZATION:
            status = 401
            content = {"error_code": 401, "message": f"refused {authorization}"}
        else:
            segments = list(map(urllib.parse.unquote, url.path.split("/")[1:]))
            status, content = self.server.route_request(segments, body)
        is_serialized = "format=serialized" in url.query and self.server.serves_descriptors
        if content.get("schemaType") == "PROTOBUF" and not (body or is_serialized):
            content = content | {"schema": 'syntax = "proto3";'}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass


class RegistryStandIn(http.server.ThreadingHTTPServer):
    """Serves at `url` within a `with` block, with basic authentication."""

    def __init__(self):
        super().__init__((HOST, 0), _RegistryHandler)
        self.url = f"http://{HOST}:{self.server_address[1]}"
        self.is_down = False
        self.serves_descriptors = True
        self._schemas = []
        self._versions_by_subject = {}
        self.client = SchemaRegistryClient(
            {"url": self.url, "basic.auth.user.info": f"{USERNAME}:{PASSWORD}"}
        )

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.client.close()
        self.shutdown()
        self.server_close()

    def route_request(self, segments, body):
        match segments:
            case ["schemas", "ids" | "guids" as kind, key]:
                for schema in self._schemas:
                    if str(schema[kind.removesuffix("s")]) == key:
                        return 200, schema
                return 404, {"error_code": 40403, "message": "Schema not found"}
            case ["subjects", subject] | ["subjects", subject, "versions"]:
                return 200, self._register_schema(subject, body)
            case ["subjects", subject, "versions", version]:
                return 200, self._versions_by_subject[subject][int(version) - 1]
        return 404, {"error_code": 404, "message": "HTTP 404 Not Found"}

    def _register_schema(self, subject, body):
        versions = self._versions_by_subject.setdefault(subject, [])
        for schema in versions:
            if schema["schema"] == body["schema"]:
                return schema
        identity = {"id": len(self._schemas) + 1, "guid": str(uuid.uuid4())}
        versions.append(body | identity | {"subject": subject, "version": len(versions) + 1})
        self._schemas.append(versions[-1])
        return versions[-1]

    def build_settings(self, **inputs):
        """Return input settings for this registry, with the other settings in `inputs`."""
        registry = {"url": self.url, "username": USERNAME, "password": PASSWORD}
        return InputSettings(schema_registry=registry, **inputs)

    def encode_avro(self, schema, value, headers=None, config=None):
        """Return `value` from Confluent's serializer. `schema` is a `Schema` or parsed JSON."""
        schema = json.dumps(schema) if isinstance(schema, dict | list | str) else schema
        serializer = AvroSerializer(self.client, schema, conf=_TOPIC_NAMING | (config or {}))
        return serializer(value, SerializationContext("shop", MessageField.VALUE, headers))

    def encode_protobuf(self, message):
        serializer = ProtobufSerializer(type(message), self.client, _TOPIC_NAMING)
        return serializer(message, SerializationContext("shop", MessageField.VALUE))

    def encode_json(self, value):
        schema = json.dumps({"title": "Record", "type": "object"})
        serializer = JSONSerializer(schema, self.client, conf=_TOPIC_NAMING)
        return serializer(value, SerializationContext("shop", MessageField.VALUE))


def build_avro_record(record_name, /, **field_types):
    fields = [{"name": name, "type": field_type} for name, field_type in field_types.items()]
    return {"type": "record", "name": record_name, "namespace": "shop", "fields": fields}


def build_protobuf_fields(**field_types):
    """Return `FieldDescriptorProto`s as text. A type in a list is that of a repeated field."""
    fields = []
    for number, (name, field_type) in enumerate(field_types.items(), 1):
        label = "LABEL_REPEATED" if isinstance(field_type, list) else "LABEL_OPTIONAL"
        (type_name,) = field_type if isinstance(field_type, list) else [field_type]
        is_named = "." in type_name
        type_text = f'type_name: ".{type_name}"' if is_named else f"type: TYPE_{type_name.upper()}"
        fields.append(f'field {{ name: "{name}" number: {number} label: {label} {type_text} }}')
    return " ".join(fields)


def build_protobuf_classes(**file_texts):
    """Return a lookup of classes by name. Each text is a `FileDescriptorProto` of package shop."""
    pool = DescriptorPool()
    _init_pool(pool)
    for name, text in file_texts.items():
        header = f'name: "{name}.proto" package: "shop" syntax: "proto3" '
        pool.Add(text_format.Parse(header + text, descriptor_pb2.FileDescriptorProto()))
    return lambda name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"shop.{name}"))
