"""Compiles or loads the kernels before serving, so that no click or request waits for numba.

Each task runs on scratch state of its own, so any process can run it: see `compile_ahead`.
"""

import copy
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from yoda_stream.domain.feature_matrix import CELL
from yoda_stream.domain.types import Click, Item
from yoda_stream.engine.engine import Engine
from yoda_stream.engine.filtering import warm_up_filtering
from yoda_stream.engine.profiles.lookups import Person
from yoda_stream.engine.profiles.tracker import ProfileMode
from yoda_stream.engine.profiles.warm_up import warm_up_tracker
from yoda_stream.engine.requests import RecommendRequest
from yoda_stream.kernels.compiler.parallel import Task, compile_ahead
from yoda_stream.kernels.latest_records import LatestRecords
from yoda_stream.models.history import History
from yoda_stream.models.model import Model
from yoda_stream.models.registry import fit_model, open_scorer
from yoda_stream.models.scorer import Candidates, QueryBatch, Scorer
from yoda_stream.models.strategies.complements import scorer as complements
from yoda_stream.settings import Settings
from yoda_stream.settings.model import Algorithm, ModelSettings

_ID = "warm-up"
"""The id of the scratch session, item and visitor."""
_ITEM = Item(_ID, group_id="all", attributes={"category": "any"})
_BOOST_RULES = {"conditional": [{"when": {"price": 1}, "boost": {"category": {"any": 2}}}]}


def warm_up_engine(engine: Engine) -> None:
    """Run every kernel that `engine` needs once. Its state is unchanged."""
    tasks = list_serving_tasks([engine.settings.model.algorithm])
    with compile_ahead(tasks[::-1]):
        for task in tasks:
            task()
        _serve_placements(engine)


def list_serving_tasks(algorithms: Sequence[Algorithm], extra: Sequence[Task] = ()) -> list[Task]:
    """Return `extra` and the tasks that run the kernels of an engine with any of `algorithms`.

    The first and the last take longest, so processes that start at either end finish together.
    """
    # An engine serves a blank model of the default algorithm until it has a trained one.
    distinct_algorithms = dict.fromkeys((ModelSettings().algorithm, *algorithms))
    return [
        warm_up_lists,
        _warm_up_requests,
        _warm_up_filters,
        _warm_up_persistence,
        _warm_up_profiles,
        _warm_up_experiments,
        *extra,
        *[functools.partial(warm_up_algorithm, each) for each in reversed(distinct_algorithms)],
    ]


def list_replay_tasks(algorithms: Sequence[Algorithm]) -> list[Task]:
    """Return the tasks that run the kernels with which `algorithms` answer a replay's clicks.

    The first algorithm comes last: the process that trains it has already typed most of its code.
    """
    scoring_tasks = [functools.partial(warm_up_algorithm, each) for each in reversed(algorithms)]
    return [
        warm_up_lists,
        _warm_up_profiles,
        *scoring_tasks[:-1],
        _warm_up_requests,
        *scoring_tasks[-1:],
    ]


def warm_up_lists(settings: Settings | None = None) -> None:
    """Run the kernels that turn a click into a list under `settings`, less the algorithm's."""
    engine = Engine(settings or Settings(), _fit_empty_model("popular"), durable=False)
    engine.update_catalog([(_ID, _ITEM)])
    engine.profiles.enable_mode(ProfileMode.REPLAY)
    zeros = np.zeros(1, np.int64)
    engine.recommend_item_ids([Click(_ID, _ID, 0, visitor_id=_ID)], zeros, zeros, zeros)


def warm_up_algorithm(algorithm: str) -> None:
    """Run the kernels with which `algorithm` scores and classifies a session, and adds an item."""
    scorer = open_scorer(_fit_empty_model(algorithm))
    warm_up_scorer(scorer)
    ids = np.zeros(1, np.int32)
    scorer.add_items(ids, [_ITEM])
    query = QueryBatch(np.zeros(2, np.int64), np.zeros(0, CELL), np.ones(1, np.uint8), False)
    scorer.score_queries(query._replace(candidate_ids=ids), Candidates.allocate(1, 1))
    scorer.classify_session(query.cells)


def warm_up_scorer(scorer: Scorer) -> None:
    """Score an empty query with `scorer`."""
    eligible = np.ones(scorer.model.items.n_rows, np.uint8)
    empty_query = QueryBatch(np.zeros(2, np.int64), np.zeros(0, CELL), eligible, False)
    scorer.score_queries(empty_query, Candidates.allocate(1, 1))


def _warm_up_requests() -> None:
    engine = _create_scratch_engine(rules=_BOOST_RULES, include=["category"])
    engine.serve_request(RecommendRequest())
    _send_clicks(engine, Click(_ID, "unlisted", 0))
    _send_clicks(engine, Click(_ID, _ID, 1), emit_all=False)
    for placement in engine.view.placements:
        engine.serve_request(RecommendRequest(_ID, placement))
    engine.serve_request(RecommendRequest(_ID, items=[_ID]))
    engine.inspect_session(_ID)


def _warm_up_filters() -> None:
    engine = _create_scratch_engine(rules=_BOOST_RULES)
    engine.serve_request(RecommendRequest(viewed=[_ID], explain=True, filter={"category": "any"}))
    engine.serve_request(RecommendRequest(exclude_items=[_ID]))
    warm_up_filtering(engine.view)
    engine.catalog.items.warm_up()


def _warm_up_persistence() -> None:
    engine = _create_scratch_engine()
    _send_clicks(engine, Click(_ID, _ID, 0))
    changelog = LatestRecords.from_pairs(engine.sessions.drain_changes(0).sessions)
    engine.restore_sessions(0, next(changelog.iterate_values(1)))
    engine.sessions.erase_sessions(0)
    engine.sessions.drop_partition(0)


def _warm_up_profiles() -> None:
    engine = _create_scratch_engine()
    warm_up_tracker(engine.profiles, _ID)
    engine.rank_people([Person(user_id=_ID)], RecommendRequest())


def _warm_up_experiments() -> None:
    """Serve a batch that spans two arms, and a request."""
    engine = _create_scratch_engine(experiments={_ID: {"arms": {"first": {}, "second": {}}}})
    _send_clicks(engine, Click(_ID, _ID, 0), Click(_ID, _ID, 0, consent=False))
    engine.serve_request(RecommendRequest(_ID))


def _serve_placements(engine: Engine) -> None:
    """Run the kernels that only the model and the settings of `engine` reach."""
    unused_ids = np.array([engine.model.items.n_rows], np.int32)  # The product id of code 0.
    engine.scorer.add_items(unused_ids, [_ITEM])
    engine.scorer.remove_items(unused_ids)
    viewed = engine.model.items.item_ids[:1] or [_ID]
    replies = warm_up_tracker(_create_scratch_engine().profiles, viewed[0])
    returning = RecommendRequest(explain=True, visitor_id=_ID, remote_replies=replies)
    for placement in engine.view.placements:
        engine.serve_request(RecommendRequest(placement=placement, viewed=viewed, explain=True))
        engine.serve_request(copy.replace(returning, placement=placement))
    engine.serve_request(RecommendRequest(viewed=viewed, items=viewed))


@functools.cache
def _fit_empty_model(algorithm: str) -> Model:
    return fit_model(History.empty(), ModelSettings.model_validate({"algorithm": algorithm}))


def _create_scratch_engine(**settings: Any) -> Engine:
    model = _fit_empty_model("popular")
    model = dataclasses.replace(model, arrays=model.arrays | complements.create_empty_arrays())
    engine = Engine(Settings.model_validate(settings), model)
    engine.update_catalog([(_ID, _ITEM)])
    return engine


def _send_clicks(engine: Engine, *clicks: Click, emit_all: bool = True) -> None:
    zeros = np.zeros(len(clicks), np.int64)
    engine.process_clicks(clicks, zeros, zeros, zeros, zeros, emit_all)
