"""The binary form of a session, in the sessions and history topics. `+` marks version 2.

    version             uint8
    event_count         uint8    0 in version 2 if it has only impressions
    names_bytes         uint16
    first_ts            int64    the time of its first event, even if that is no longer kept
    touched_ms          int64    the broker's time of its latest click
  + visit               uint8
  + has_skew            uint8
  + visitor_bytes       uint16
  + impressions_bytes   uint16
  + untrusted_users     uint32   bit k is set if the k-th user id from the last is untrusted
  + attachment_bytes    uint32
    events              event_count times: ts, source_position, dedup_key int64; view_ms int32;
                        kind uint8; + skew uint8; + detail_bytes uint16
    names               the session id, then each user id, each as a line of JSON
  + visitor id          a line of JSON, unless it is the session id
  + details             the line `[price,quantity,list_id]` of each event with `detail_bytes`
  + impressions         two lines of JSON for each: its list id and its time
  + attachment          opaque; only in the sessions topic
    item ids            event_count lines of JSON

Numbers are little-endian. A session that needs nothing of version 2 is written as version 1.
"""

import numpy as np

from yoda_stream.kernels.intrinsics import to_int64
from yoda_stream.kernels.jit import inline

BASE_VERSION = 1
VERSION = 2
RECORD_HEADER = np.dtype(
    [
        ("version", "u1"),
        ("event_count", "u1"),
        ("names_bytes", "<u2"),
        ("first_ts", "<i8"),
        ("touched_ms", "<i8"),
        ("visit", "u1"),
        ("has_skew", "u1"),
        ("visitor_bytes", "<u2"),
        ("impressions_bytes", "<u2"),
        ("untrusted_users", "<u4"),
        ("attachment_bytes", "<u4"),
        # The rest are not stored.
        ("blocks_offset", "<i8"),  # of the visitor id in `DecodedSessions.data`
        ("impression_count", "<i4"),
        ("last_ts", "<i8"),
        ("last_source_position", "<i8"),
        ("name_count", "<i4"),
    ]
)
RECORD_HEADER_BYTES = 20
EVENT_BYTES = 29
"""Both sizes are those of `BASE_VERSION`."""
_EXTENDED_HEADER_BYTES = 34
_EXTENDED_EVENT_BYTES = 32
VISIT_SEPARATOR = b"\xff"
"""In a key of the sessions topic, it precedes `visit`. No UTF-8 session id contains it."""
ORIGIN_SEPARATOR = "@"
"""In a key of the history topic, it precedes the source position of the last event."""


@inline
def get_field_sizes(version: int) -> tuple[int, int]:
    """Return the bytes of a record header and of an event in `version`."""
    if version == VERSION:
        return to_int64(_EXTENDED_HEADER_BYTES), to_int64(_EXTENDED_EVENT_BYTES)
    return to_int64(RECORD_HEADER_BYTES), to_int64(EVENT_BYTES)
