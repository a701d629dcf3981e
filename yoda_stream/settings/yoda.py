"""Settings of the default algorithm."""

from typing import Annotated

from pydantic import Field

from yoda_stream.settings.base import Section


class YodaOptions(Section):
    """Options of `yoda`. Each flag enables one component, for ablation."""

    order: Annotated[int, Field(ge=1, le=2)] = 1
    """The length of the longest sequence of items that has a Feature Matrix cell."""
    new_item_share: Annotated[float, Field(ge=0, le=1)] = 0.35
    """The maximum fraction of a list, to the nearest item, for cold-start items (no clicks)."""
    view_time: bool = True
    """Weight items by their view time."""
    sequence: bool = True
    """Use the order of a session's clicks."""
    recency: bool = True
    """Give recent sessions more weight in training."""
    broad_clusters: bool = True
    """Cluster sessions by k-means, and merge the wish-lists of the nearest clusters."""
    pped: bool = True
    """Use soft classification by PPED over the whole session; if off, use the last click only."""
    fine_clusters: bool = True
    """Give each item a wish-list of the items that co-occur with it in sessions."""
    content: bool = True
    """Give items fuzzy properties, from the catalogue or else from co-occurrence."""
    voting: bool = True
    """Derive a cluster's preferred properties by PV voting; if off, use the item's properties."""
    flsh: bool = True
    """Retrieve items that match a cluster's preferred properties through FLSH."""
    learned_aggregator: bool = True
    """Train the wish-list aggregator on recent sessions; if off, use fixed weights."""
