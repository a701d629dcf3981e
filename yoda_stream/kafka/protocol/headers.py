"""The headers that distinguish internal records on `clicks` and `history`."""

import struct

import msgspec

FORWARD_HEADER = "yoda-forward"
FORWARD = struct.Struct(">qq")
"""The value of `FORWARD_HEADER`: the click's source position and its first append time."""

FORGET_HEADER = "yoda-forget"

IMPORT_HEADER = ("yoda-import", b"1")
"""Marks a history record that `import` wrote."""
SEEDED_HEADER = "yoda-seeded"
"""Marks a history record that `import` has also added to profiles."""


class ForgetRequest(msgspec.Struct, forbid_unknown_fields=True):
    """Requests erasure of these visitors from the live sessions of one partition."""

    session_ids: list[str] = []
    user_ids: list[str] = []
