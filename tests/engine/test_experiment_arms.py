"""List ids, and the lists of experiment arms."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.baskets import train_scorer
from tests.support.engine import START_MS, EngineFixture, get_item_ids, make_popular_model
from tests.support.list_ids import encode_list_id
from yoda_stream.domain.assignment import Assignment, assign_arms
from yoda_stream.domain.types import Click
from yoda_stream.engine.arm_router import get_view_key
from yoda_stream.engine.list_json import ListLabel
from yoda_stream.errors import InputError
from yoda_stream.models.registry import open_scorer

MODEL = make_popular_model(list("abcdef"))
OTHER_MODEL = make_popular_model(list("fedcba"))
ARMS = {
    "control": {},
    "blocked": {"rules": {"block_items": ["b"]}},
    "recent": {"strategy": "recently_viewed"},
    "other": {"model": OTHER_MODEL.version},
    "holdout": {"holdout": True},
}
ASSIGNMENT = Assignment.from_weights("trial", [1] * len(ARMS))
VISITOR_IDS = [f"v{index}é" for index in range(40)]
ARM_BY_VISITOR = {
    visitor_id: list(ARMS)[arm]
    for visitor_id, arm in zip(VISITOR_IDS, assign_arms(ASSIGNMENT, VISITOR_IDS), strict=True)
}
VISITOR_BY_ARM = {arm: visitor_id for visitor_id, arm in ARM_BY_VISITOR.items()}
ITEMS_BY_ARM = {"control": "bcdef", "blocked": "cdef", "other": "fedcb", "holdout": ""}
CLICKS = st.builds(
    Click,
    st.sampled_from(VISITOR_IDS[:6]),
    st.sampled_from("abcdef"),
    st.just(START_MS),
    consent=st.sampled_from([True, True, False]),
    visitor_id=st.none() | st.sampled_from(VISITOR_IDS),
)


def add_arm_model(engine, scorer):
    key = get_view_key(scorer.model.version)
    engine.catalog.create_model_rebuild(scorer, key).run_to_completion()


def create_engine(**experiment):
    engine = EngineFixture(MODEL, experiments={"trial": {"arms": ARMS, **experiment}})
    add_arm_model(engine, open_scorer(OTHER_MODEL))
    return engine


def test_list_id_depends_only_on_session_and_seq():
    clicks = [Click(session_id, "a", START_MS) for session_id in ("s", 'é"', "s")]
    messages = EngineFixture(MODEL).send_clicks(clicks)
    expected = [encode_list_id("stream.", c.session_id, seq) for seq, c in enumerate(clicks)]
    assert [message["list_id"] for message in messages] == expected
    assert len(set(expected)) == 3
    assert not any("experiment" in message for message in messages)


def test_list_id_of_a_response_changes_with_its_content():
    engine = EngineFixture(MODEL)
    first, repeated, other = (engine.recommend("s", "product", [name]) for name in "aab")
    assert re.fullmatch(r"product\.[0-9a-f]{16}", first["list_id"])
    assert first["list_id"] == repeated["list_id"] != other["list_id"]


@pytest.mark.parametrize("arm", ITEMS_BY_ARM)
def test_stream_and_requests_serve_the_visitors_arm(arm):
    engine = create_engine()
    visitor_id = VISITOR_BY_ARM[arm]
    lists = [
        engine.send_click("s", "a", visitor_id=visitor_id),
        engine.send_click(visitor_id, "a"),
        engine.recommend("s", explain=True),
        engine.recommend(visitor_id),
        engine.recommend(on_screen=["a"], visitor_id=visitor_id),
    ]
    for message in lists:
        assert message["experiment"] == {"name": "trial", "arm": arm}
        assert message["list_id"].startswith(f"stream.trial.{arm}.")
        assert "".join(get_item_ids(message)) == ITEMS_BY_ARM[arm]
        assert message["model"] == (OTHER_MODEL if arm == "other" else MODEL).version
    assert engine.arm_router.get_list_counts()[ListLabel("stream", "trial", arm)] == len(lists)
    assert get_item_ids(engine.inspect_session("s")["list"]) == list("bcdef")


def test_holdout_ranks_items_in_the_given_order():
    engine = create_engine()
    orders = [
        get_item_ids(engine.recommend(visitor_id=VISITOR_BY_ARM[arm], items=list("cfac")))
        for arm in ("holdout", "control", "other")
    ]
    assert orders == [list("cfa"), list("acf"), list("fca")]
    messages = engine.send_clicks([Click(VISITOR_BY_ARM["holdout"], "a", START_MS)] * 3)
    assert [message["items"] for message in messages] == [[], [], []]


def test_arm_replaces_the_strategy_of_its_placement():
    engine = create_engine()
    visitor_id = VISITOR_BY_ARM["recent"]
    for item_id in "fca":
        message = engine.send_click(visitor_id, item_id)
    assert get_item_ids(message) == ["c", "f"]


@settings(max_examples=25)
@given(st.lists(CLICKS, min_size=2, max_size=30))
def test_batch_gives_the_lists_of_its_single_clicks_in_order(clicks):
    engine = create_engine()
    expected = [message for click in clicks for message in engine.send_clicks([click])]
    assert create_engine().send_clicks(clicks) == expected


def test_unknown_or_unconsenting_visitor_gets_the_baseline_unlabeled():
    arms = {"blocked": ARMS["blocked"], "holdout": {"holdout": True, "weight": 1e9}}
    engine = EngineFixture(MODEL, experiments={"trial": {"arms": arms}})
    for message in [
        engine.send_click("s", "a", consent=False),
        engine.recommend("not live", on_screen=["a"]),
        engine.recommend(on_screen=["a"], visitor_id="v", consent=False),
    ]:
        assert ("experiment" in message, get_item_ids(message)) == (False, list("cdef"))
        assert re.fullmatch(r"stream\.[0-9a-f]{16}", message["list_id"])
    with pytest.raises(InputError, match="visitor_id"):
        engine.recommend(visitor_id="")


def test_experiment_changes_only_its_placements_until_it_stops():
    engine = create_engine(placements=["product"])
    visitor_id = VISITOR_BY_ARM["other"]
    assert "experiment" not in engine.send_click(visitor_id, "a")
    assert get_item_ids(engine.recommend(visitor_id, "product")) == list("fedcb")
    assert {label.placement for label in engine.arm_router.get_list_counts()} == {"product"}

    engine.apply_settings(top=2, experiments={"trial": {"arms": ARMS}})
    assert get_item_ids(engine.send_click(visitor_id, "a")) == ["f", "e"]
    engine.apply_settings()
    assert "experiment" not in engine.recommend(visitor_id, "product")
    assert engine.arm_router.get_list_counts() == {}


def test_arm_whose_model_is_missing_gets_the_usual_list_unlabeled():
    engine = create_engine()
    engine.catalog.remove_view(get_view_key(OTHER_MODEL.version))
    message = engine.send_click(VISITOR_BY_ARM["other"], "a")
    assert ("experiment" in message, get_item_ids(message)) == (False, list("bcdef"))
    assert engine.arm_router.list_missing_models() == {OTHER_MODEL.version}


def test_models_of_different_matrix_order_each_serve_as_they_do_alone():
    baskets = [list("abcd"), list("bdfe"), list("acef"), list("dcba")] * 3
    scorers = [
        train_scorer(baskets, "neighbours"),
        train_scorer(baskets, "yoda-paper", order=2),
    ]
    assert [scorer.order for scorer in scorers] == [1, 2]
    arms = {"first": {}, "second": {"model": scorers[1].model.version}}
    engine = EngineFixture(scorers[0].model, experiments={"trial": {"arms": arms}})
    add_arm_model(engine, scorers[1])
    clicks = [Click(name, item_id, START_MS) for item_id in "abac" for name in VISITOR_IDS[:9]]
    alone = {
        arm: EngineFixture(scorer.model).send_clicks(clicks)
        for arm, scorer in zip(arms, scorers, strict=True)
    }
    messages = engine.send_clicks(clicks)
    assert {message["experiment"]["arm"] for message in messages} == arms.keys()
    for index, message in enumerate(messages):
        assert message["items"] == alone[message["experiment"]["arm"]][index]["items"]
