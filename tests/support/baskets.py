"""Training and querying a scorer with plain lists of item ids."""

import numpy as np
import polars as pl
from hypothesis import strategies as st

from yoda_stream.domain.click_frame import complete_columns
from yoda_stream.domain.feature_matrix import EVENT, build_matrices
from yoda_stream.models.history import History
from yoda_stream.models.registry import fit_model, open_scorer
from yoda_stream.models.scorer import Candidates, QueryBatch
from yoda_stream.settings.model import ModelSettings

BASKET = st.sets(st.sampled_from("abcdefgh"), min_size=1, max_size=6).map(sorted)
BASKETS = st.lists(BASKET, min_size=1, max_size=25)


def make_basket_clicks(baskets):
    """Return one session for each of `baskets`, a minute apart, with clicks a second apart."""
    rows = [
        (f"s{session_index}", item, 1_700_000_000_000 + 60_000 * session_index + 1000 * index)
        for session_index, basket in enumerate(baskets)
        for index, item in enumerate(basket)
    ]
    schema = {"session_id": pl.String, "item_id": pl.String, "ts": pl.Int64}
    return (
        pl.DataFrame(rows, schema, orient="row")
        .sort("ts", maintain_order=True)
        .pipe(complete_columns)
    )


def train_scorer(baskets, algorithm, catalog=(), **options):
    """Return the scorer of `algorithm` with `options`, trained on `baskets` and `catalog`."""
    settings = ModelSettings(algorithm=algorithm, **{algorithm.replace("-", "_"): options})
    return open_scorer(
        fit_model(History.from_clicks(make_basket_clicks(baskets), catalog), settings)
    )


def score_basket(scorer, basket, allows_repeats=False):
    """Return the score of each item that `scorer` recommends for `basket`, best first.

    The basket's items are included only if `allows_repeats`.
    """
    ids = list(dict.fromkeys([*scorer.model.items.item_ids, *basket]))
    events = np.zeros(len(basket), EVENT)
    events["item"] = [ids.index(item) for item in basket]
    events["ts"] = range(len(basket))
    ptr, cells = build_matrices(np.array([0, len(basket)]), events, scorer.order)
    out = Candidates.allocate(1, len(ids))
    scorer.score_queries(QueryBatch(ptr, cells, np.ones(len(ids), np.uint8), allows_repeats), out)
    return {ids[out.ids[0, index]]: float(out.scores[0, index]) for index in range(out.counts[0])}
