"""The request versions that we can send, and their negotiation with a broker."""

from collections.abc import Mapping
from typing import NamedTuple

from yoda_stream.errors import BrokerError

BrokerVersions = Mapping[int, tuple[int, int]]
"""The lowest and highest version that a broker accepts, by API key."""


class Api(NamedTuple):
    """A request type, and the range of its versions that have the fields we rely on."""

    name: str
    key: int
    min_version: int
    max_version: int

    def find_version(self, versions: BrokerVersions) -> int | None:
        """Return the highest version that is also in the broker's `versions`, if any."""
        if self.key not in versions:
            return None
        lowest, highest = versions[self.key]
        version = min(highest, self.max_version)
        return version if version >= max(lowest, self.min_version) else None


PRODUCE = Api("Produce", 0, 5, 7)
FETCH = Api("Fetch", 1, 5, 11)
ADD_PARTITIONS_TO_TXN = Api("AddPartitionsToTxn", 24, 0, 0)
ADD_OFFSETS_TO_TXN = Api("AddOffsetsToTxn", 25, 0, 0)
END_TXN = Api("EndTxn", 26, 0, 0)
TXN_OFFSET_COMMIT = Api("TxnOffsetCommit", 28, 0, 0)
AUTHORIZED_OPERATIONS = Api("Metadata", 3, 8, 8)
"""Optional: only `doctor` sends it."""
REQUIRED_APIS = (
    PRODUCE,
    FETCH,
    Api("ListOffsets", 2, 2, 3),
    Api("Metadata", 3, 4, 5),
    Api("OffsetCommit", 8, 2, 3),
    Api("OffsetFetch", 9, 2, 3),
    Api("FindCoordinator", 10, 1, 1),
    Api("JoinGroup", 11, 1, 5),
    Api("Heartbeat", 12, 0, 1),
    Api("LeaveGroup", 13, 0, 1),
    Api("SyncGroup", 14, 0, 3),
    Api("InitProducerId", 22, 0, 0),
    ADD_PARTITIONS_TO_TXN,
    ADD_OFFSETS_TO_TXN,
    END_TXN,
    TXN_OFFSET_COMMIT,
    Api("DescribeConfigs", 32, 0, 2),
)


def build_version_error(versions: BrokerVersions, apis: list[Api], broker: str) -> BrokerError:
    """Return the error for `broker`, whose `versions` include none of ours for any of `apis`."""
    descriptions = [
        f"{api.name} {_format_range(api.min_version, api.max_version)}"
        f" (it has {_format_range(*versions[api.key])})"
        if api.key in versions
        else api.name
        for api in apis
    ]
    return BrokerError(f"{broker} lacks requests that we need: {', '.join(descriptions)}")


def _format_range(lowest: int, highest: int) -> str:
    return f"v{lowest}" if lowest == highest else f"v{lowest} to v{highest}"
