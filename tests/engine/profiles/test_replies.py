"""Lookups and replies between two engines that each hold one partition."""

import json
import random

import numpy as np
import pytest

from tests.support.engine import START_MS, EngineFixture, make_popular_model
from tests.support.stream import find_session_id
from yoda_stream.common.clock import HOUR_MS
from yoda_stream.engine.profiles.tracker import ProfileMode
from yoda_stream.engine.sessions.store import END_OF_TIME_MS

MODEL = make_popular_model(list("abcd"))
LOCAL_ID = find_session_id(0, prefix="local")
REMOTE_ID = find_session_id(1, prefix="remote")
PARTITIONS = np.zeros(1, np.int64)


def create_engine(partition):
    engine = EngineFixture(MODEL)
    engine.profiles.enable_mode(ProfileMode.PARTITIONED, 2)
    engine.profiles.is_loaded[partition] = True
    return engine


def read_past(engine, session_id):
    items = engine.recommend(session_id, "recently_viewed")["items"]
    return "".join(item["item_id"] for item in items if item["item_id"] != "d")


@pytest.fixture
def engine():
    return create_engine(0)


@pytest.fixture
def reply(engine):
    """The reply that another engine has for the login of session `s` of `engine`."""
    owner = create_engine(1)
    owner.send_click("past", "b", partition=1, user_id=REMOTE_ID)
    owner.sessions.expire_idle(1, END_OF_TIME_MS)
    ended = owner.sessions.drain_changes(1).ended
    owner.profiles.store.apply_records(owner.profiles.drain_records(1, ended, START_MS))
    engine.send_click("s", "d", visitor_id=LOCAL_ID, user_id=REMOTE_ID)
    (reply,) = owner.profiles.store.answer_lookups(
        engine.profiles.remote_lookups, np.array([START_MS])
    )
    return reply


def test_reply_triggers_a_list_and_is_saved_with_the_session(engine, reply):
    messages = []
    engine.profiles.attach_replies([reply], PARTITIONS)
    engine.process_replies(
        [reply],
        PARTITIONS,
        np.array([7]),
        lambda _, text, ends: messages.append(json.loads(text[: ends[0]].tobytes())),
    )
    assert [(message["session_id"], message["seq"]) for message in messages] == [("s", 7)]
    successor = create_engine(0)
    successor.restore_changelog(0, engine.sessions.drain_changes(0).sessions)
    assert read_past(successor, "s") == "b"


def test_reply_for_a_previous_user_is_dropped(engine, reply):
    engine.send_click("s", "d", user_id="another")
    engine.profiles.attach_replies([reply], PARTITIONS)
    assert read_past(engine, "s") == ""


def test_damaged_reply_adds_no_other_item(engine, reply):
    generator = random.Random(0)
    replies = [reply[:size] for size in range(len(reply))]
    engine.profiles.attach_replies(replies, np.zeros(len(replies), np.int64))
    assert read_past(engine, "s") == ""
    for _ in range(300):
        damaged = bytearray(reply)
        damaged[generator.randrange(len(reply))] = generator.choice(b'\0\x01\n"\xff')
        engine.profiles.attach_replies([bytes(damaged)], PARTITIONS)
    assert read_past(engine, "s") == "b"


def test_session_that_a_gap_ends_is_read_without_a_lookup(engine):
    engine.send_click(LOCAL_ID, "b")
    engine.send_click(LOCAL_ID, "d", START_MS + HOUR_MS)
    assert (read_past(engine, LOCAL_ID), engine.profiles.remote_lookups) == ("b", [])


def test_session_erased_before_its_commit_leaves_no_entry(engine):
    engine.send_click(LOCAL_ID, "b")
    engine.send_click(LOCAL_ID, "d", START_MS + HOUR_MS)
    engine.sessions.erase_sessions(0, [LOCAL_ID])
    ended = engine.sessions.drain_changes(0).ended
    assert engine.profiles.drain_records(0, ended, START_MS) == []
    assert engine.profiles.store.profile_count == 0
