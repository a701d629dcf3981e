"""The `Scorer` implementation of the `yoda` algorithm."""

from collections.abc import Sequence
from typing import override

import numpy as np
import xxhash
from pydantic import ValidationError

from yoda_stream.domain.types import Item
from yoda_stream.errors import ModelError
from yoda_stream.kernels.array_types import Array, Float32Array, Int8Array, Int32Array, RecordArray
from yoda_stream.kernels.growable_array import GrowableArray
from yoda_stream.models.content.embedding import (
    NO_TOKEN,
    project_tokens,
    select_top_tokens,
)
from yoda_stream.models.content.tokenizer import tokenize_items
from yoda_stream.models.history import History
from yoda_stream.models.item_batch import ItemBatch
from yoda_stream.models.model import Model
from yoda_stream.models.scorer import (
    Candidates,
    ClusterSummary,
    FitPlan,
    QueryBatch,
    Reason,
    Scorer,
)
from yoda_stream.models.yoda.item_attributes import (
    NO_PRICE,
    hash_categories,
    read_prices,
    select_one_off_categories,
)
from yoda_stream.models.yoda.migration import migrate_model
from yoda_stream.models.yoda.schema import (
    TOKENS_PER_ITEM,
    create_blank_arrays,
    read_vocabulary,
)
from yoda_stream.models.yoda.serving import explanation
from yoda_stream.models.yoda.serving.batch_ranker import BatchRanker
from yoda_stream.models.yoda.serving.given_ids import GivenIdRanker
from yoda_stream.models.yoda.serving.state import ServingState
from yoda_stream.models.yoda.serving.tables import Query
from yoda_stream.settings.model import ModelSettings
from yoda_stream.settings.yoda import YodaOptions

# A token that is absent from the vocabulary has weight 1 in the fields that usually group products.
# In other fields it has 0, or _UNTRAINED_TOKEN_WEIGHT if the vocabulary is empty.
_GROUPING_PREFIXES = ("category: ", "brand: ")
_UNTRAINED_TOKEN_WEIGHT = 0.5


class YodaScorer(Scorer):
    """Retrieves candidates from cluster wish-lists, and ranks them with the aggregator."""

    def __init__(self, model: Model) -> None:
        """Validate `model` and build its serving state."""
        super().__init__(model)
        try:
            self._options = YodaOptions.model_validate(model.info.options)
        except ValidationError as error:
            raise ModelError(
                f"the model's options are not those of this release's yoda: {model.info.options}"
            ) from error
        self.order = self._options.order
        migrated = migrate_model(model)
        self._arrays = migrated.arrays
        self._state = ServingState(migrated, self._options)
        prices = self._arrays["prices"]
        self._default_price = float(np.median(prices[prices != NO_PRICE])) if prices.any() else 1.0
        self._ranker = BatchRanker(
            self._state,
            self._arrays["heads"],
            self._default_price,
            float(self._options.new_item_share),
            model.items.n_rows,
        )
        self._given_id_ranker = GivenIdRanker(self._ranker, self._state, self._default_price)
        self._first_candidate = Candidates.allocate(1, 1)
        self._vocabulary = read_vocabulary(model)
        weights: list[float] = model.arrays["token_weights"].tolist()
        self._token_weights = dict(zip(self._vocabulary.token_names, weights, strict=True))
        self._added_tokens = GrowableArray(np.zeros((0, TOKENS_PER_ITEM), object))
        """By id minus the row count, the names of an added item's top tokens, padded with 0."""

    @classmethod
    @override
    def fit(cls, history: History, settings: ModelSettings) -> dict[str, Array]:
        return cls.fit_with_plan(history, settings, FitPlan())

    @classmethod
    @override
    def fit_with_plan(
        cls, history: History, settings: ModelSettings, plan: FitPlan
    ) -> dict[str, Array]:
        if not history.items.n_rows:
            return create_blank_arrays(0)
        from yoda_stream.models.yoda.training.fit import fit_yoda  # Serving does not need SciPy.

        return fit_yoda(history, settings.yoda, settings.seed, plan)

    @override
    def score_queries(self, queries: QueryBatch, out: Candidates) -> None:
        if not len(queries.candidate_ids):
            self._ranker.rank_batch(queries, out)
        elif queries.n_queries == 1:
            self._given_id_ranker.rank_ids(queries, _get_profile(queries), out)
        else:
            raise ValueError(f"candidate_ids requires 1 query, got {queries.n_queries}")

    @override
    def _fill_candidates(self, queries: QueryBatch, out: Candidates) -> None:
        self._ranker.rank_batch(queries, out)

    @override
    def reserve_ids(self, n_ids: int) -> None:
        self._state.reserve_ids(n_ids)

    @override
    def add_items(self, ids: Int32Array, items: Sequence[Item]) -> None:
        items = ItemBatch.from_items(items)
        if self._options.content:
            self._add_item_content(ids, items)
        self._state.reserve_ids(int(ids.max(initial=0)) + 1)
        tables = self._state.tables
        tables.prices[ids] = read_prices(items)
        repurchased = self._arrays["repurchased_categories"]
        tables.one_off_categories[ids] = select_one_off_categories(
            hash_categories(items), repurchased
        )

    def _add_item_content(self, ids: Int32Array, items: ItemBatch) -> None:
        tokens = tokenize_items(items, self._vocabulary.quantiles)
        weights = self._get_token_weights(tokens.names)
        keys = np.fromiter(map(xxhash.xxh3_64_intdigest, items.encode_ids()), np.uint64, len(ids))
        self._state.add_items(ids, project_tokens(tokens, weights), keys, items.is_available)
        names = np.array([*tokens.names, 0], object)  # NO_TOKEN selects the last.
        self._set_added_tokens(ids, names[select_top_tokens(tokens, weights, TOKENS_PER_ITEM)])

    def _set_added_tokens(self, ids: Int32Array, names: Array | int) -> None:
        indexes = ids - self.model.items.n_rows
        self._added_tokens.reserve_rows(int(indexes.max(initial=0)) + 1)
        self._added_tokens.array[indexes] = names

    @override
    def remove_items(self, ids: Int32Array) -> None:
        self._state.remove_items(ids)
        self._set_added_tokens(ids, 0)

    @override
    def set_trends(self, trends: Model | None, ids: Int32Array) -> None:
        self._state.set_trends(trends, ids)

    @override
    def explain_items(self, query: QueryBatch, ids: Sequence[int]) -> list[Reason]:
        query = query._replace(candidate_ids=query.candidate_ids[:0])
        self._fill_candidates(query, self._first_candidate)  # Leaves the query in the scratch.
        profile = _get_profile(query)
        is_for_you = query.strategy == "for_you" if len(query.cells) else len(profile) > 0
        return explanation.explain_items(
            Query(query.cells, profile, is_for_you, query.eligible, query.allows_repeats),
            self._state,
            self._get_item_tokens,
            ids,
        )

    @override
    def get_item_properties(self) -> Int8Array:
        return self._state.tables.properties

    @override
    def classify_session(self, cells: RecordArray) -> list[tuple[int, float]]:
        return explanation.compute_similarities(cells, self._state)

    @override
    def summarize_clusters(self) -> list[ClusterSummary]:
        sizes = self.model.arrays["cluster_sizes"]
        return explanation.summarize_clusters(sizes, self._state, self._get_item_tokens)

    def _get_token_weights(self, names: Sequence[str]) -> Float32Array:
        defaults = [1.0 if name.startswith(_GROUPING_PREFIXES) else 0.0 for name in names]
        if not self._token_weights:
            # Without counts, a flag matches half the catalogue, and a whole title only its item.
            for index, name in enumerate(names):
                if not (name.startswith("title: ") or name.endswith((": yes", ": no"))):
                    defaults[index] = defaults[index] or _UNTRAINED_TOKEN_WEIGHT
        weights = map(self._token_weights.get, names, defaults, strict=True)
        return np.fromiter(weights, np.float32, len(names))

    def _get_item_tokens(self, item: int) -> Sequence[str]:
        if (index := item - self.model.items.n_rows) >= 0:
            return tuple(filter(None, self._added_tokens.array[index : index + 1].flat))
        indexes = self.model.arrays["item_tokens"][item].tolist()
        return _get_token_names(indexes, self._vocabulary.token_names)


def _get_profile(query: QueryBatch) -> RecordArray:
    """Return the profile cells of `query`, a batch of one."""
    start, stop = query.profile_ptr[:2] if len(query.profile_ptr) else (0, 0)
    return query.profile_cells[start:stop]


def _get_token_names(indexes: Sequence[int], names: Sequence[str]) -> list[str]:
    return [names[index] for index in indexes if index != NO_TOKEN]
