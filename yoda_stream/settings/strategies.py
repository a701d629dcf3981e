"""The names of the ranking strategies and objectives, which placements and arms choose from."""

from typing import Literal

Strategy = Literal[
    "next", "for_you", "bought_together", "similar", "buy_again", "recently_viewed", "trending"
]
Objective = Literal["click", "purchase", "revenue"]
UNPADDED_STRATEGIES = ("buy_again", "recently_viewed")
"""Their lists hold only the person's own items: no backfill, and no general pins."""
