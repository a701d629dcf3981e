"""The fields of a list, as the output topic, the read API and the Python API return it."""

from typing import NotRequired, TypedDict


class ClusterMatch(TypedDict):
    id: int
    similarity: float


class ClickShare(TypedDict):
    item_id: str
    share: float


class ClusterShare(TypedDict):
    id: int
    share: float


class Explanation(TypedDict):
    clicks: list[ClickShare]
    past_items: list[ClickShare]
    clusters: list[ClusterShare]
    properties: list[str]
    boost: NotRequired[float]


class ListedItem(TypedDict):
    """It also has the catalogue fields that the setting `include` names."""

    item_id: str
    score: float
    source: str
    reason: NotRequired[Explanation]


class ExperimentArm(TypedDict):
    name: str
    arm: str


class Recommendations(TypedDict):
    """A message of the output topic; or the answer to a read, which has the last two instead."""

    schema: int
    session_id: str | None
    ts: int | None
    trigger: str | None
    list_id: str
    experiment: NotRequired[ExperimentArm]
    model: str
    clusters: list[ClusterMatch]
    items: list[ListedItem]
    seq: NotRequired[int]
    placement: NotRequired[str | None]
    known_session: NotRequired[bool]
