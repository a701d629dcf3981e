"""Which past a list reads, seen through the cells that the scorer receives."""

import collections
import copy
import random

import polars as pl
import pytest

from tests.support.engine import MINUTE_MS, START_MS, get_item_ids, make_popular_model
from tests.support.stream import get_shop, train_shop_model
from yoda_stream.api import Recommender
from yoda_stream.common.clock import DAY_MS, HOUR_MS
from yoda_stream.domain.click_frame import from_clicks
from yoda_stream.domain.types import Click
from yoda_stream.engine import replay
from yoda_stream.engine.engine import Engine
from yoda_stream.engine.profiles.lookups import Person
from yoda_stream.engine.profiles.people import list_people, recommend_for_people
from yoda_stream.engine.profiles.tracker import ProfileMode
from yoda_stream.engine.requests import RecommendRequest
from yoda_stream.settings import Settings

ITEM_IDS = list("abcdefgh")
MODEL = make_popular_model(ITEM_IDS)


class RecordingEngine(Engine):
    """Keeps the profile cells of every query, with item ids in place of products."""

    def __init__(self, history=(), mode=ProfileMode.REPLAY, **settings):
        super().__init__(Settings(**settings), MODEL, durable=False)
        self.profiles.enable_mode(mode)
        self.profiles.add_history(from_clicks(history))
        self.profiles_read = []
        score_queries = self.scorer.score_queries

        def record_queries(queries, out):
            for query in range(queries.n_queries):
                span = queries.profile_ptr[query : query + 2] if len(queries.profile_ptr) else [0]
                cells = queries.profile_cells[slice(*span)].tolist()
                item_ids = MODEL.items.item_ids
                self.profiles_read.append([(item_ids[item], *rest) for item, *rest in cells])
            score_queries(queries, out)

        self.scorer.score_queries = record_queries

    def replay_pasts(self, clicks):
        self.profiles_read.clear()
        list(replay.replay_clicks(self, from_clicks(clicks)))
        return ["".join(cell[0] for cell in cells) for cells in self.profiles_read]

    def read_past(self, **fields):
        self.serve_request(RecommendRequest(**fields))
        return "".join(cell[0] for cell in self.profiles_read[-1])


def make_visit(hour, item_id, visitor_id="device", user_id=None, **fields):
    ts = START_MS + int(hour * HOUR_MS)
    return Click(f"s{int(hour)}", item_id, ts, user_id=user_id, visitor_id=visitor_id, **fields)


SHARED_DEVICE = [
    make_visit(0, "a"),
    make_visit(1, "b", user_id="user-1"),
    make_visit(2, "c"),
    make_visit(3, "d", user_id="user-2"),
    make_visit(4, "e", "phone", user_id="user-1"),
    make_visit(5, "f", "tablet"),
]


def test_cells_hold_counts_types_and_ages_newest_first():
    engine = RecordingEngine(
        [
            make_visit(0, "a"),
            make_visit(1, "b"),
            make_visit(1.1, "c"),
            make_visit(1.2, "unknown"),
            make_visit(1.25, "b", type="cart"),
        ]
    )
    engine.replay_pasts([make_visit(2, "h")])
    assert engine.profiles_read == [
        [("b", 2700, 0, 2, 3), ("c", 2700, 0, 1, 1), ("a", 7200, 1, 1, 1)]
    ]


def test_replayed_sessions_read_only_their_own_past():
    assert RecordingEngine().replay_pasts(SHARED_DEVICE) == ["", "a", "a", "c", "ba", ""]


def test_requests_read_only_their_own_past():
    engine = RecordingEngine(SHARED_DEVICE, ProfileMode.LOCAL)
    assert engine.read_past(visitor_id="device") == "ca"
    assert engine.read_past(user_id="user-1") == "eba"
    assert engine.read_past(user_id="user-2") == "dc"
    assert engine.read_past(visitor_id="device", user_id="user-2") == "dc"
    assert engine.read_past(visitor_id="tablet", user_id="user-2") == "fdc"
    assert engine.read_past(visitor_id="phone") == ""
    assert engine.read_past(user_id="user-1", consent=False) == ""
    assert list_people(engine) == [Person(None, "user-1"), Person(None, "user-2"), Person("tablet")]


def test_login_replaces_the_snapshot_from_that_click_on():
    users = [None, "user-1", None, "user-2", "user-1"]
    clicks = [make_visit(9 + index / 60, "h", user_id=user) for index, user in enumerate(users)]
    pasts = RecordingEngine(SHARED_DEVICE).replay_pasts(
        [*clicks, make_visit(11, "g", None, "user-1")]
    )
    assert pasts == ["ca", "eba", "eba", "dc", "eba", "hheba"]


def test_untrusted_user_id_unlocks_only_its_own_sessions_on_the_device():
    clicks = [
        make_visit(9, "g", user_id="user-1", user_trusted=False),
        make_visit(10, "h", "phone", user_id="user-1", user_trusted=False),
        make_visit(11, "h", user_id="user-1", user_trusted=False),
        make_visit(12, "h"),
        make_visit(13, "h", "laptop", user_id="user-1"),
    ]
    assert RecordingEngine(SHARED_DEVICE).replay_pasts(clicks) == ["a", "", "ga", "ca", "eba"]


def test_click_without_consent_reads_and_writes_no_profile():
    history = [make_visit(0, "a"), make_visit(1, "b", consent=False)]
    clicks = [make_visit(2, "c", consent=False), make_visit(3, "d")]
    assert RecordingEngine(history).replay_pasts(clicks) == ["", "a"]


def test_entries_expire_by_the_newest_event():
    clicks = [make_visit(0, "a"), make_visit(30, "b"), make_visit(50, "c")]
    assert RecordingEngine(profiles={"days": 2}).replay_pasts(clicks) == ["", "a", "b"]
    engine = RecordingEngine(clicks, ProfileMode.LOCAL, kafka={"history_days": 1})
    assert engine.read_past(visitor_id="device") == "cb"


def test_disabled_profiles_are_not_read():
    engine = RecordingEngine(SHARED_DEVICE, profiles={"enabled": False})
    assert engine.replay_pasts([make_visit(9, "a"), make_visit(10, "b")]) == ["", ""]
    assert engine.read_past(user_id="user-1") == ""


@pytest.mark.parametrize("batch_size", [1, 7, 8192])
def test_replay_matches_reference_at_any_batch_size(batch_size, monkeypatch):
    generator = random.Random(batch_size)
    idle_ms = Settings().sessions.idle_ms
    clicks = []
    expected = []
    sessions = collections.defaultdict(dict)
    snapshots = {}
    for step in range(600):
        ts = START_MS + step * MINUTE_MS
        visitor_id = f"v{generator.randrange(12)}"
        session_id = f"{visitor_id}-{generator.randrange(2)}"
        visits = sessions[visitor_id].setdefault(session_id, [])
        if not visits or ts - visits[-1][-1].ts > idle_ms:
            every_visit = [visit for group in sessions[visitor_id].values() for visit in group]
            ended = [visit for visit in every_visit if ts - visit[-1].ts > idle_ms]
            snapshots[session_id] = "".join(
                "".join(dict.fromkeys(click.item_id for click in reversed(visit)))
                for visit in sorted(ended, key=lambda visit: -visit[-1].ts)
            )
            visits.append([])
        clicks.append(Click(session_id, generator.choice(ITEM_IDS), ts, visitor_id=visitor_id))
        visits[-1].append(clicks[-1])
        expected.append(snapshots[session_id])
    monkeypatch.setattr(replay, "_BATCH_SIZE", batch_size)
    assert RecordingEngine().replay_pasts(clicks) == expected


def test_feed_adds_a_session_when_it_ends():
    recommender = Recommender(MODEL, history=from_clicks([Click("device", "g", START_MS)]))
    recommender.feed(Click("device", "h", START_MS + DAY_MS))
    recommender.feed(Click("device", "f", START_MS + 2 * DAY_MS))
    response = recommender.recommend(visitor_id="device", placement="recently_viewed")
    assert get_item_ids(response) == ["h", "g"]


def test_lists_of_many_people_equal_their_requests():
    history = get_shop().generate_history(600, seed=5)
    engine = Engine(Settings(), train_shop_model(), durable=False)
    engine.profiles.enable_mode(ProfileMode.LOCAL)
    engine.profiles.add_history(history)
    people = list_people(engine)
    assert len(people) > 256
    request = RecommendRequest(placement="home", top=5)
    lists = pl.concat(recommend_for_people(engine, people, request))
    expected = [
        (index, rank, item_id)
        for index, person in enumerate(people)
        for response in [engine.serve_request(copy.replace(request, **person._asdict()))]
        for rank, item_id in enumerate(get_item_ids(response), 1)
    ]
    assert lists.select("person", "rank", "item_id").rows() == expected
