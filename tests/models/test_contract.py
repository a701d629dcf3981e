"""The contract of every algorithm, tested mostly through the engine."""

import dataclasses
import functools
import json
from typing import get_args

import msgspec
import numpy as np
import pytest

from tests.support.baskets import make_basket_clicks
from yoda_stream.demo.shop import Shop
from yoda_stream.domain.click_frame import to_clicks
from yoda_stream.domain.feature_matrix import EVENT, build_matrices
from yoda_stream.domain.profile import PROFILE_CELL
from yoda_stream.domain.types import Click, Item
from yoda_stream.engine.engine import Engine
from yoda_stream.engine.requests import RecommendRequest
from yoda_stream.errors import ModelError
from yoda_stream.models.history import History
from yoda_stream.models.registry import fit_model, open_scorer
from yoda_stream.models.scorer import Candidates, QueryBatch
from yoda_stream.models.serialization import load_model, save_model
from yoda_stream.settings import Settings
from yoda_stream.settings.model import Algorithm, ModelSettings

SHOP = Shop(120)
CATALOG = [msgspec.structs.replace(item, group_id=None) for item in SHOP.build_catalog()]
IDS = [item.item_id for item in CATALOG]
CLICKS = to_clicks(SHOP.generate_history(40, seed=1))
CONFIGURATIONS = {
    **{name: {"algorithm": name} for name in get_args(Algorithm)},
    "yoda-paper, other options": {
        "algorithm": "yoda-paper",
        "yoda_paper": {"order": 2, "clusters": 2, "cut_off": 5},
    },
    "neighbours, other options": {
        "algorithm": "neighbours",
        "neighbours": {
            "representation": "svd",
            "proximity": "pearson",
            "neighbourhood": "aggregate",
            "generation": "rules",
            "size": 10,
        },
    },
}


@pytest.fixture(params=CONFIGURATIONS)
def configuration(request):
    return request.param


def train_model(configuration, clicks, catalog=()):
    return fit_model(
        History.from_clicks(clicks, catalog), ModelSettings(**CONFIGURATIONS[configuration])
    )


@functools.cache
def get_shop_model(configuration):
    return train_model(configuration, SHOP.generate_history(600), CATALOG)


def create_engine(model, catalog=CATALOG, **settings):
    engine = Engine(Settings(**settings), model, durable=False)
    engine.update_catalog([(item.item_id, item) for item in catalog])
    return engine


def send_clicks(engine, clicks, first=0):
    rows = first + np.arange(len(clicks))
    times = np.array([click.ts for click in clicks])
    return engine.process_clicks(clicks, 0 * rows, rows, rows, times)


def recommend_lists(engine, clicks):
    return [
        [item["item_id"] for item in json.loads(message)["items"]]
        for message in send_clicks(engine, clicks)
    ]


def make_session_clicks(item_ids):
    return [Click("s", item_id, 1000 * index) for index, item_id in enumerate(item_ids)]


@pytest.mark.parametrize("top", [1, 10, 100])
def test_lists_hold_top_distinct_items_in_score_order(configuration, top):
    for message in send_clicks(create_engine(get_shop_model(configuration), top=top), CLICKS):
        items = json.loads(message)["items"]
        scores = [item["score"] for item in items]
        assert len({item["item_id"] for item in items}) == len(items) == top
        assert scores == sorted(scores, reverse=True)
        assert 0 <= scores[-1] <= scores[0] <= 1


def test_unknown_items_get_full_lists_of_known_items(configuration):
    recommended = recommend_lists(
        create_engine(get_shop_model(configuration), exclude="seen"),
        make_session_clicks(["x", "p3", "y"]),
    )

    assert [len(set(ids) & set(IDS)) for ids in recommended] == [10, 10, 10]


def test_empty_session_gets_a_full_list(configuration):
    assert (
        len(
            create_engine(get_shop_model(configuration)).serve_request(RecommendRequest("nobody"))[
                "items"
            ]
        )
        == 10
    )


def test_long_session_gets_full_lists(configuration):
    clicks = make_session_clicks(
        [IDS[index % 100] if index % 3 else f"x{index}" for index in range(700)]
    )

    assert {
        len(ids) for ids in recommend_lists(create_engine(get_shop_model(configuration)), clicks)
    } == {10}


def test_filters_apply_before_truncation(configuration):
    catalog = [msgspec.structs.replace(i, available=n % 2 == 0) for n, i in enumerate(CATALOG)]
    allowed = {i.item_id for i in catalog if i.available and i.attributes["brand"] != "Altavo"}
    engine = create_engine(
        get_shop_model(configuration),
        catalog,
        top=20,
        exclude="seen",
        rules={"block": {"brand": ["Altavo"]}},
    )

    for n_seen, ids in enumerate(recommend_lists(engine, make_session_clicks(IDS)), 1):
        remaining = allowed - set(IDS[:n_seen])
        assert set(ids) <= remaining
        assert len(ids) == min(20, len(remaining))


def test_training_is_deterministic(configuration):
    first = get_shop_model(configuration).arrays
    second = train_model(configuration, SHOP.generate_history(600), CATALOG).arrays

    assert first.keys() == second.keys()
    assert all(np.array_equal(first[name], second[name]) for name in first)


def test_lists_do_not_depend_on_batch_size(configuration):
    engine = create_engine(get_shop_model(configuration))
    one_by_one = [send_clicks(engine, [click], row)[0] for row, click in enumerate(CLICKS)]

    assert one_by_one == send_clicks(create_engine(get_shop_model(configuration)), CLICKS)


def test_saved_model_serves_the_same_lists(configuration, tmp_path):
    save_model(get_shop_model(configuration), tmp_path / "model.yoda")
    loaded = load_model(tmp_path / "model.yoda")

    assert send_clicks(create_engine(loaded), CLICKS) == send_clicks(
        create_engine(get_shop_model(configuration)), CLICKS
    )


def test_missing_or_out_of_bounds_array_is_rejected(configuration):
    model = get_shop_model(configuration)
    for name, array in model.arrays.items():
        others = {
            other: other_array for other, other_array in model.arrays.items() if other != name
        }
        with pytest.raises(ModelError):
            open_scorer(dataclasses.replace(model, arrays=others))
        if array.size and array.dtype in (np.int32, np.uint32) and not name.endswith("sizes"):
            out_of_bounds = {**others, name: np.full_like(array, 2**30)}
            with pytest.raises(ModelError):
                open_scorer(dataclasses.replace(model, arrays=out_of_bounds))


@pytest.mark.parametrize("baskets", [[], [["p1"]], [["p1", "p2"]] * 3])
@pytest.mark.parametrize("catalog", [[], CATALOG[:30]], ids=["no catalog", "catalog"])
def test_minimal_history_gives_a_servable_model(configuration, baskets, catalog):
    known = {item.item_id for item in catalog}.union(*baskets) - {"p1"}
    (ids,) = recommend_lists(
        create_engine(train_model(configuration, make_basket_clicks(baskets), catalog), catalog),
        make_session_clicks(["p1"]),
    )

    assert set(ids) <= known
    assert len(ids) == min(10, len(known))


@pytest.mark.parametrize("configuration", [name for name in CONFIGURATIONS if name != "popular"])
@pytest.mark.parametrize("has_catalog", [False, True])
def test_disjoint_item_groups_never_recommend_each_other(configuration, has_catalog):
    random = np.random.default_rng(0)
    baskets = [[f"{'ab'[n % 2]}{i}" for i in random.permutation(6)[:4]] for n in range(200)]
    catalog = [Item(f"{g}{i}", attributes={"category": g}) for g in "ab" for i in range(6)]
    catalog = catalog if has_catalog else []
    model = train_model(configuration, make_basket_clicks(baskets), catalog)

    for group in "ab":
        recommended = recommend_lists(
            create_engine(model, catalog, top=3), make_session_clicks([f"{group}0", f"{group}1"])
        )
        assert {item[0] for ids in recommended for item in ids} == {group}


def test_explaining_a_list_does_not_change_it(configuration):
    engine = create_engine(get_shop_model(configuration))
    *_, sent = recommend_lists(engine, make_session_clicks(["p3", "p4"]))

    assert [
        item["item_id"]
        for item in engine.serve_request(RecommendRequest("s", explain=True))["items"]
    ] == sent


def make_query(scorer, item_rows):
    events = np.zeros(len(item_rows), EVENT)
    events["item"] = item_rows
    ptr, cells = build_matrices(np.array([0, len(events)]), events, scorer.order)
    eligible = np.ones(scorer.model.items.n_rows, np.uint8)
    return QueryBatch(ptr, cells, eligible, allows_repeats=False)


def score_query(scorer, query):
    out = Candidates.allocate(1, len(query.eligible))
    scorer.score_queries(query, out)
    return out.ids[0, : out.counts[0]].tolist()


def test_only_eligible_candidate_ids_are_scored(configuration):
    scorer = open_scorer(get_shop_model(configuration))
    query = make_query(scorer, [3, 4])
    best, _, ineligible, fourth, *_ = score_query(scorer, query)
    query.eligible[ineligible] = 0
    candidate_ids = np.array([fourth, ineligible, best, best, 3], np.int32)

    assert sorted(score_query(scorer, query._replace(candidate_ids=candidate_ids))) == sorted(
        [best, fourth]
    )
    assert np.flatnonzero(query.eligible == 0).tolist() == [ineligible], "the mask is not modified"


def test_candidate_ids_require_a_single_query():
    scorer = open_scorer(get_shop_model("popular"))
    queries = make_query(scorer, [3])._replace(
        ptr=np.array([0, 1, 1]), candidate_ids=np.array([1], np.int32)
    )

    with pytest.raises(ValueError, match="candidate_ids requires 1 query, got 2"):
        scorer.score_queries(queries, Candidates.allocate(2, 1))


def test_empty_profile_does_not_change_a_list(configuration):
    scorer = open_scorer(get_shop_model(configuration))
    query = make_query(scorer, [3, 4])
    with_profile = query._replace(
        profile_ptr=np.zeros(2, np.int64), profile_cells=np.empty(0, PROFILE_CELL)
    )

    assert score_query(scorer, with_profile) == score_query(scorer, query)
