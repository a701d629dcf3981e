"""The benchmark generator of Shahabi et al. 2001, section 5.1, which the paper gives in outline.

Each item is rated highest by one cluster, and those items are that cluster's browse-list.
"""

import numpy as np
import polars as pl

from yoda_stream.domain.click_frame import from_clicks
from yoda_stream.domain.types import Click, Item
from yoda_stream.evaluation.user_holdout import UserHoldout
from yoda_stream.kernels.array_types import Array

N_CLUSTERS = 18
N_TERMS = 10
_MIN_LIST_LENGTH = 25
_MAX_LIST_LENGTH = 30
_NOISE_PROBABILITY = 0.3


class SyntheticBenchmark:
    """Random items, clusters and users, generated as the paper outlines."""

    def __init__(self, n_items: int, n_properties: int, seed: int) -> None:
        random = np.random.default_rng(seed)
        self._random = random
        self.favorites = random.integers(1, N_TERMS + 1, (N_CLUSTERS, n_properties), np.int8)
        self._item_clusters = random.permutation(n_items) % N_CLUSTERS
        self._ratings = random.integers(1, N_TERMS + 1, n_items)
        # The higher an item's rating, the more of its cluster's favorite values it has.
        shape = n_items, n_properties
        is_favorite = random.integers(N_TERMS, size=shape, dtype=np.int8) < self._ratings[:, None]
        others = random.integers(1, N_TERMS + 1, shape, np.int8)
        self.terms = np.where(is_favorite, self.favorites[self._item_clusters], others)

    def build_catalog(self) -> list[Item]:
        """Return the items, with their terms as attributes from 0 to 1."""
        return [
            Item(
                str(item), attributes={f"p{index}": degree for index, degree in enumerate(degrees)}
            )
            for item, degrees in enumerate((self.terms / N_TERMS).tolist())
        ]

    def generate_users(self, n_users: int) -> UserHoldout:
        """Return `n_users` users. One browse-list is known; the new items of another are hidden."""
        known, expected = (self._generate_browse_lists(n_users) for _ in range(2))
        return UserHoldout(
            known, expected.join(known, ["session_id", "item_id"], "anti", maintain_order="left")
        )

    def compute_oracle_f1(self, users: UserHoldout, top: int) -> float:
        """Return the F1 at `top` on `users` of an oracle that knows all clusters and ratings."""
        lists = [
            np.argsort(-self._compute_weights(cluster), kind="stable")
            for cluster in range(N_CLUSTERS)
        ]
        known, hidden = (
            dict(table.group_by("session_id").agg(pl.col("item_id").cast(int)).iter_rows())
            for table in (users.known, users.hidden)
        )
        scores = []
        for user, hidden_items in hidden.items():
            ranked = lists[int(user) % N_CLUSTERS][: top + _MAX_LIST_LENGTH].tolist()
            recommended = [item for item in ranked if item not in known[user]][:top]
            scores.append(2 * len(set(recommended) & set(hidden_items)) / (top + len(hidden_items)))
        return float(np.mean(scores))

    def _compute_weights(self, cluster: int) -> Array:
        weights: Array = self._ratings * (self._item_clusters == cluster)
        return weights

    def _generate_browse_lists(self, n_users: int) -> pl.DataFrame:
        random = self._random
        clicks: list[Click] = []
        items_by_cluster = [
            np.flatnonzero(self._item_clusters == cluster) for cluster in range(N_CLUSTERS)
        ]
        for user in range(n_users):
            items = items_by_cluster[user % N_CLUSTERS]
            length = random.integers(_MIN_LIST_LENGTH, _MAX_LIST_LENGTH + 1)
            ratings = self._ratings[items]
            chosen = random.choice(items, length, False, ratings / ratings.sum())
            is_noise = random.random(length) < _NOISE_PROBABILITY
            chosen[is_noise] = random.integers(len(self._item_clusters), size=is_noise.sum())
            for item in dict.fromkeys(chosen.tolist()):
                clicks.append(Click(str(user), str(item), 1000 * len(clicks)))
        return from_clicks(clicks)
