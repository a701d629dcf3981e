"""The interface of a request that a `BrokerConnection` sends, and the protocol's primitives."""

import functools
import struct
from typing import Any, Protocol

from yoda_stream.kafka.protocol.api_versions import Api

Buffer = bytes | bytearray | memoryview

INT16 = struct.Struct(">h")
INT32 = struct.Struct(">i")


class RawRequest(Protocol):
    """A request that can be encoded in each version of `api`."""

    api: Api

    def encode(self, version: int) -> bytes:
        """Return the body in `version`."""

    def decode(self, body: bytes, version: int) -> Any:
        """Return the response in `body`, which has `version`."""


def encode_string(text: str) -> bytes:
    """Encode `text` as a Kafka protocol string."""
    encoded = text.encode()
    return INT16.pack(len(encoded)) + encoded


encode_name = functools.cache(encode_string)
"""`encode_string` for the few names of topics, groups and transactional ids."""


def read_topic_header(body: bytes, position: int) -> tuple[str, int, int]:
    """Return the topic name at `position` of `body`, its partition count, and their end."""
    (name_size,) = INT16.unpack_from(body, position)
    name_start = position + INT16.size
    name_stop = name_start + name_size
    (partition_count,) = INT32.unpack_from(body, name_stop)
    return body[name_start:name_stop].decode(), partition_count, name_stop + INT32.size
