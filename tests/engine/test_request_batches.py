"""Requests in batches, and the events that their pages imply, against a plain reference."""

import copy
import functools
import json
import random

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.engine import START_MS, EngineFixture
from tests.support.stream import get_shop, train_shop_model
from yoda_stream.domain.feature_matrix import (
    CART,
    CELL,
    EVENT,
    UNKNOWN_VIEW_MS,
    VIEW,
    build_matrix,
)
from yoda_stream.domain.types import EVENT_TYPES, Click
from yoda_stream.engine.catalog.view import ON_SCREEN
from yoda_stream.engine.profiles.tracker import ProfileMode
from yoda_stream.engine.requests import RecommendRequest
from yoda_stream.errors import InputError
from yoda_stream.limits import MAX_SESSION_EVENTS

ITEM_IDS = st.sampled_from("abcde")
PAGE_LISTS = st.lists(ITEM_IDS, max_size=4)


def list_missing_events(events, viewed, basket, on_screen):
    """Return the item id and kind of each page event that the pairs `events` lack."""
    clicked = [item_id for item_id, _ in events]
    views = [each for each in list(dict.fromkeys(viewed[::-1]))[::-1] if each not in clicked]
    if (latest := (clicked + views)[-1:]) and latest[0] in viewed and latest != viewed[-1:]:
        views.append(viewed[-1])
    missing = [(item_id, VIEW) for item_id in views]
    missing += [(each, CART) for each in dict.fromkeys(basket) if (each, CART) not in events]
    shown = list(dict.fromkeys(on_screen))[::-1]
    if shown and (missing or clicked[-len(shown) :] != shown):
        missing += [(item_id, VIEW) for item_id in shown]
    return missing


@functools.cache
def get_empty_engine():
    return EngineFixture()


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(ITEM_IDS, st.sampled_from([VIEW, CART])), max_size=5),
    PAGE_LISTS,
    PAGE_LISTS,
    PAGE_LISTS,
)
@example([("a", VIEW)] + [("b", VIEW)] * (MAX_SESSION_EVENTS - 1), ["a"], [], ["c"])
@example([("a", VIEW)] + [("b", VIEW)] * (MAX_SESSION_EVENTS - 1), [], [], ["b"])
def test_page_adds_the_events_that_the_session_lacks(stored, viewed, basket, on_screen):
    engine = get_empty_engine()
    session_id = f"s{engine.sent_count}"
    clicks = [
        Click(session_id, item_id, START_MS + index, EVENT_TYPES[kind])
        for index, (item_id, kind) in enumerate(stored)
    ]
    engine.send_clicks(clicks)
    response = engine.recommend(session_id, None, on_screen, basket, viewed)

    dropped_count = len(stored) + len(viewed + basket + on_screen) - MAX_SESSION_EVENTS
    retained = stored[max(dropped_count, 0) :]
    missing = list_missing_events(retained, viewed, basket, on_screen)
    pairs = retained + missing if missing else stored
    codes = engine.catalog.items.find_codes([item_id for item_id, _ in pairs])
    rows = [(ts, codes[ts], UNKNOWN_VIEW_MS, kind) for ts, (_, kind) in enumerate(pairs)]
    expected = np.zeros(len(pairs), CELL)
    expected = expected[: build_matrix(expected, np.array(rows, EVENT), 1)]
    snapshots = engine.sessions.snapshots
    cells = snapshots.cells[: snapshots.rows[0]["cells_end"]].copy()
    marked_ids = engine.catalog.items.names[cells["item"][cells["kinds"] & ON_SCREEN != 0]]
    cells["kinds"] &= ~ON_SCREEN
    assert cells.tolist() == expected.tolist()
    assert set(marked_ids) == set(on_screen or [item_id for item_id, _ in pairs[-1:]])
    assert response["trigger"] == (pairs[-1][0] if pairs else None)
    assert response["ts"] == (clicks[-1].ts if clicks else None)


def test_a_batch_equals_its_requests_one_at_a_time():
    experiments = {"trial": {"placements": ["product"], "arms": {"a": {}, "b": {"holdout": True}}}}
    catalog = get_shop().build_catalog()
    engine = EngineFixture(train_shop_model(), catalog, experiments=experiments)
    engine.profiles.enable_mode(ProfileMode.LOCAL)
    history = get_shop().generate_history(20, seed=1)
    engine.profiles.add_history(history.with_columns(visitor_id="session_id"))
    visitor_ids = history["session_id"].unique(maintain_order=True).to_list()
    generator = random.Random(0)

    def draw_item_ids():
        item_ids = [item.item_id for item in generator.sample(catalog, 3)]
        return generator.sample([*item_ids, f"new{generator.random()}"], generator.randrange(3))

    for index, visitor_id in enumerate(visitor_ids):
        for item_id in draw_item_ids():
            engine.send_click(f"s{index}", item_id, visitor_id=visitor_id)
    rare_fields = [{"explain": True}, {"top": 0}, {"top": 3}, {"consent": False}, *[{}] * 12]
    requests = [
        RecommendRequest(
            generator.choice([None, *(f"s{index}" for index in range(len(visitor_ids)))]),
            generator.choice([None, *engine.settings.placements]),
            draw_item_ids(),
            draw_item_ids(),
            draw_item_ids(),
            visitor_id=generator.choice([None, generator.choice(visitor_ids)]),
            now_ms=START_MS,
            **generator.choice(rare_fields),
        )
        for _ in range(400)
    ]
    requests += [copy.replace(requests[0], top=None, explain=False)] * 300

    results = engine.serve_requests(requests, START_MS)

    for request, result in zip(requests, results, strict=True):
        if request.top == 0:
            assert isinstance(result, InputError)
        else:
            assert json.loads(result) == engine.serve_request(request)


def test_list_id_differs_between_visitors_and_between_lists():
    engine = EngineFixture(train_shop_model())
    requests = [{}, {"session_id": "a"}, {"visitor_id": "a"}, {"top": 3}, {"viewed": ["new"]}]
    list_ids = [engine.recommend(**fields)["list_id"] for fields in requests * 2]
    assert len(set(list_ids)) == len(requests)
