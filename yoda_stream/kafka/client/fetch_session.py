"""Incremental fetch sessions (KIP-227), in which only the partitions that changed are named.

The cost of a fetch then does not grow with the number of partitions. A broker may decline or evict
a session, and before Fetch v7 has none; every fetch is then a full one.
"""

from yoda_stream.kafka.protocol.requests import (
    NO_SESSION,
    FetchLimits,
    FetchResponse,
    RawFetchRequest,
)

_INITIAL_EPOCH = 0
_MAX_EPOCH = 2**31 - 1


class FetchSession:
    """The session with one broker; unless `is_enabled`, it asks for none."""

    def __init__(self, is_enabled: bool) -> None:
        self._is_enabled = is_enabled
        self._id = 0
        self._epoch = _INITIAL_EPOCH
        self._offsets: dict[int, int] = {}

    @property
    def is_incremental(self) -> bool:
        """Whether the request in flight, or else the next one, continues a session."""
        return self._epoch != _INITIAL_EPOCH

    def build_request(
        self, topic: str, offsets: dict[int, int], limits: FetchLimits
    ) -> RawFetchRequest:
        """Return the request that fetches `topic` from `offsets`, by partition, within `limits`."""
        if not self._is_enabled:
            return RawFetchRequest(topic, offsets, limits, NO_SESSION)
        previous_offsets = self._offsets
        self._offsets = offsets
        if self.is_incremental and offsets.keys() == previous_offsets.keys():
            offsets = dict(offsets.items() - previous_offsets.items())
        else:
            self._epoch = _INITIAL_EPOCH
        return RawFetchRequest(topic, offsets, limits, (self._id, self._epoch))

    def record_response(self, response: FetchResponse) -> None:
        """Continue the session that `response`, which has no error, names; if any."""
        self._id = response.session_id
        self._epoch = self._epoch % _MAX_EPOCH + 1 if self._id else _INITIAL_EPOCH

    def restart_session(self) -> None:
        """Make the next request a full one, which also closes the current session."""
        self._epoch = _INITIAL_EPOCH
