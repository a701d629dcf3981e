"""The records on `clicks` that carry lookups to a profile's partition, and snapshots back."""

from collections.abc import Iterator, Sequence
from typing import Literal

import msgspec

LOOKUP_HEADER = "yoda-profile-lookup"
SNAPSHOT_HEADER = "yoda-profile-snapshot"
_TARGET_RECORD_BYTES = 64 * 1024


class _Envelope(msgspec.Struct):
    version: Literal[1]
    messages: list[bytes]


_encode_envelope = msgspec.json.Encoder().encode
_decode_envelope = msgspec.json.Decoder(_Envelope).decode


def encode_messages(messages: Sequence[bytes]) -> Iterator[bytes]:
    """Yield record values that hold `messages`, many to a record."""
    if len(messages) > 1 and sum(map(len, messages)) > _TARGET_RECORD_BYTES:
        middle = len(messages) // 2
        yield from encode_messages(messages[:middle])
        yield from encode_messages(messages[middle:])
    else:
        yield _encode_envelope(_Envelope(1, list(messages)))


def decode_messages(value: bytes | None) -> list[bytes]:
    """Return the messages in the record `value`, or raise `ValueError`."""
    return _decode_envelope(value or b"").messages
