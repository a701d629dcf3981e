"""Settings of the algorithms that follow the two papers."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from yoda_stream.settings.base import Section

Fraction = Annotated[float, Field(gt=0, le=1)]


class YodaPaperOptions(Section):
    """Options of `yoda-paper`, the algorithm as published."""

    clusters: Annotated[int, Field(ge=1, le=1000)] = 18
    """K, the number of clusters."""
    cut_off: Annotated[int, Field(ge=1, le=10_000)] = 150
    """N, the length of a cluster's wish-list."""
    terms: Annotated[int, Field(ge=2, le=20)] = 10
    """The number of fuzzy terms from Low to High."""
    properties: Annotated[int, Field(ge=1, le=1000)] = 128
    """The maximum number of properties to extract from the catalogue."""
    concept: str | None = None
    """An attribute, such as `category`, whose values index the Feature Matrix instead of items."""
    order: Annotated[int, Field(ge=1, le=2)] = 1
    """The length of the longest sequence of concepts that has a Feature Matrix cell."""
    max_distance: Annotated[float, Field(gt=0, le=1e9)] | None = None
    """MaxDistance, where PPED is truncated; by default, the 99th percentile in training."""
    fetch: Annotated[int, Field(ge=1, le=1000)] = 4
    """FLSH probes buckets until it has retrieved `fetch` times `cut_off` items."""


class NeighborsOptions(Section):
    """Options of `neighbours`, session-based k-nearest neighbors."""

    representation: Literal["original", "svd"] = "original"
    """Compare sessions as sets of items, or by their truncated SVD."""
    dimensions: Annotated[int, Field(ge=1, le=1000)] = 20
    """The rank of that SVD."""
    unit_length: bool = True
    """Normalize sessions to unit length, so that long ones do not dominate the SVD or centroid."""
    proximity: Literal["cosine", "pearson"] = "cosine"
    """The similarity measure between sessions. A neighbour must have a positive similarity."""
    neighbourhood: Literal["centre", "aggregate"] = "centre"
    """Take the nearest sessions, or grow the neighbourhood around its running centroid."""
    size: Annotated[int, Field(ge=1, le=1000)] = 90
    """The number of sessions in a neighbourhood."""
    generation: Literal["most-frequent", "rules"] = "most-frequent"
    """Rank items by how many neighbours have them, or by rules mined among the neighbours."""
    rule_support: Fraction = 0.1
    """The minimum support of such a rule, as a fraction of the neighbours."""
    rule_confidence: Fraction = 0.2
    """The minimum confidence of such a rule."""
    rule_length: Annotated[int, Field(ge=1, le=10)] = 2
    """The maximum number of items in the antecedent of such a rule."""
    max_sessions: PositiveInt = 500_000
    """The number of most recent sessions to keep, which bounds the scoring time."""


class RulesOptions(Section):
    """Options of `rules`, association rule mining."""

    support: Fraction | None = None
    """The minimum support of a rule, as a fraction of sessions; at least two sessions.

    A value that yields too many rules is rejected. By default, it is raised until they fit.
    """
    confidence: Fraction = 0.2
    """The minimum confidence of a rule."""
    length: PositiveInt | None = None
    """The maximum number of items in the antecedent of a rule; by default, unlimited."""
