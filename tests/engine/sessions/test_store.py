import pytest

from tests.support.engine import (
    MINUTE_MS,
    START_MS,
    EngineFixture,
    get_item_ids,
    make_popular_model,
)
from tests.support.session_records import summarize_record
from yoda_stream.domain.types import Click
from yoda_stream.engine.sessions.store import MAX_BATCH_SIZE
from yoda_stream.engine.warm_up import warm_up_engine
from yoda_stream.models.popular import PopularScorer

MODEL = make_popular_model(list("abcdef"))


def get_ended_ids(changes):
    return [summarize_record(record).session_id for record in changes.ended]


def test_item_ids_are_unchanged_after_a_restart():
    ids = ["007", "7", "CAFÉ-CRÈME-250", "9007199254740993"]
    before = EngineFixture()
    after = EngineFixture()
    assert [before.send_click("s", item_id)["trigger"] for item_id in ids] == ids
    after.restore_changelog(0, before.sessions.drain_changes(0).sessions)
    assert after.get_clicked_items("s") == ids


def test_an_event_read_again_after_a_restart_counts_once():
    before = EngineFixture(MODEL)
    after = EngineFixture(MODEL)
    before.send_click("s", "a", START_MS)
    after.restore_changelog(0, before.sessions.drain_changes(0).sessions)
    assert after.send_click("s", "a", START_MS) is None
    assert after.send_click("s", "a", START_MS) is not None
    assert after.get_counters().duplicates == 1


def test_a_new_event_at_an_offset_that_was_used_before_is_no_duplicate():
    before = EngineFixture(MODEL)
    after = EngineFixture(MODEL)
    before.send_click("s", "a", START_MS)
    after.restore_changelog(0, before.sessions.drain_changes(0).sessions)
    assert after.send_click("s", "b", START_MS + 1)["trigger"] == "b"


def test_sessions_expire_by_the_broker_clock_of_their_partition():
    engine = EngineFixture(MODEL)
    engine.send_click("device a year behind", "a", START_MS - 525_600 * MINUTE_MS)
    engine.send_click("other partition", "a", partition=1)
    engine.sessions.drain_changes(0)
    assert engine.sessions.expire_idle(0, START_MS + 30 * MINUTE_MS) == 0
    assert engine.sessions.expire_idle(0, START_MS + 30 * MINUTE_MS + 1) == 1
    changes = engine.sessions.drain_changes(0)
    assert changes.sessions == [(b"device a year behind", None)]
    assert get_ended_ids(changes) == ["device a year behind"]
    assert engine.get_clicked_items("other partition") == ["a"]
    assert engine.sessions.drain_changes(0) == ([], [])


def test_partition_dropped_in_steps_leaves_no_changes():
    engine = EngineFixture()
    engine.send_clicks([Click(f"s{n}", "a", START_MS) for n in range(5)])
    engine.send_click("other", "a", partition=1)
    assert [engine.sessions.drop_partition(0, 2) for _ in range(4)] == [2, 2, 1, 0]
    assert (engine.sessions.session_count, engine.sessions.drain_changes(0)) == (1, ([], []))


def test_a_restored_session_keeps_its_idle_time():
    before = EngineFixture(MODEL)
    after = EngineFixture(MODEL)
    before.send_click("early", "a")
    before.send_click("late", "a", arrival_ms=START_MS + 10 * MINUTE_MS)
    after.restore_changelog(3, before.sessions.drain_changes(0).sessions)
    after.sessions.expire_idle(3, START_MS + 35 * MINUTE_MS)
    assert get_ended_ids(after.sessions.drain_changes(3)) == ["early"]


def test_at_the_limit_the_longest_idle_session_ends_into_history():
    engine = EngineFixture(MODEL, sessions={"max_live": 2})
    for index, (session_id, partition) in enumerate([("s", 0), ("t", 1), ("s", 0), ("u", 0)]):
        engine.send_click(session_id, "a", partition=partition, arrival_ms=START_MS + index)
    assert get_ended_ids(engine.sessions.drain_changes(1)) == ["t"]
    assert (engine.sessions.session_count, engine.get_counters().evicted) == (2, 1)


def test_long_sessions_end_early_at_the_limit_on_events():
    engine = EngineFixture(MODEL, sessions={"max_live_events": 300})
    engine.send_clicks(
        [Click(name, "a", START_MS + index) for name in "st" for index in range(180)]
    )
    assert get_ended_ids(engine.sessions.drain_changes(0)) == ["s"]
    assert len(engine.get_clicked_items("t")) == 180


def test_long_session_is_truncated_to_its_last_200_clicks():
    engine = EngineFixture(MODEL)
    engine.send_clicks([Click("s", f"page {index}", START_MS + index) for index in range(15_000)])
    assert engine.get_clicked_items("s") == [f"page {index}" for index in range(14_800, 15_000)]
    (record,) = engine.sessions.drain_changes(0).sessions
    assert summarize_record(record)[2:5] == (START_MS, START_MS + 14_999, 200)


def test_memory_is_bounded_when_every_id_is_new():
    engine = EngineFixture(MODEL, sessions={"max_live": 500})

    def measure_bytes_after(round_count):
        for _ in range(round_count):
            names = map(str, range(engine.sent_count, engine.sent_count + 1000))
            engine.send_clicks([Click(n, n, START_MS, user_id=n, event_id=n) for n in names])
            engine.sessions.drain_changes(0)
        arrays = [*engine.sessions.store, *engine.view.products]
        return sum(array.nbytes for array in arrays)

    assert measure_bytes_after(12) == measure_bytes_after(30)
    assert engine.catalog.items.n_codes < 5000
    assert engine.get_clicked_items("41999") == ["41999"]
    assert get_item_ids(engine.recommend("41999")) == list("abcdef")


def test_click_without_consent_is_served_without_session_state():
    engine = EngineFixture(MODEL, exclude="seen")
    engine.send_click("s", "a")
    engine.sessions.drain_changes(0)
    assert get_item_ids(engine.send_click("s", "b", consent=False, user_id="u")) == list("acdef")
    engine.send_click("t", "b", consent=False)
    assert engine.sessions.drain_changes(0) == ([], [])
    assert (engine.get_clicked_items("s"), engine.get_clicked_items("t")) == (["a"], None)


def test_when_behind_only_each_sessions_newest_list_is_written():
    clicks = [
        Click(f"s{index % 300}", "abcdef"[index % 5], START_MS + index)
        for index in range(3 * MAX_BATCH_SIZE)
    ]
    clicks += [Click("s1", "f", START_MS + 5000, event_id="e")] * 2
    all_messages = EngineFixture(MODEL).send_clicks(clicks)
    newest = EngineFixture(MODEL).send_clicks(clicks, emit_all=False)
    last = {message["session_id"]: message for message in all_messages if message}
    assert newest == [m if m and last[m["session_id"]] is m else None for m in all_messages]


def test_erasing_a_user_removes_whole_sessions_without_history_records():
    engine = EngineFixture(MODEL)
    engine.send_click("shared computer", "a")
    engine.send_click("shared computer", "b", user_id="first")
    engine.send_click("shared computer", "c", START_MS - 1, user_id="second")
    engine.send_click("bystander", "a", user_id="second")
    engine.send_click("by id", "a")
    engine.sessions.drain_changes(0)
    engine.send_click("just ended", "a", START_MS, user_id="first")
    engine.send_click("just ended", "b", START_MS + 60 * MINUTE_MS)
    erased = engine.sessions.erase_sessions(0, ["by id", "second"], ["first", "bystander"])
    assert sorted(erased) == ["by id", "just ended", "shared computer"]
    changes = engine.sessions.drain_changes(0)
    assert {key for key, value in changes.sessions if not value} == {b"by id", b"shared computer"}
    assert changes.ended == []
    assert engine.get_clicked_items("shared computer") is None
    assert (engine.get_clicked_items("bystander"), engine.get_clicked_items("just ended")) == (
        ["a"],
        ["b"],
    )


def test_login_of_another_user_ends_the_session():
    engine = EngineFixture(MODEL)
    for item_id, user_id in zip("abcd", [None, "first", None, "first"], strict=True):
        engine.send_click("s", item_id, user_id=user_id)
    assert engine.get_clicked_items("s") == list("abcd")
    engine.send_click("s", "e", user_id="second")
    assert not set(get_item_ids(engine.recommend("s", placement="recently_viewed"))) & set("abcd")
    assert engine.get_clicked_items("s") == ["e"]
    (ended,) = engine.sessions.drain_changes(0).ended
    assert summarize_record(ended).user_ids == ("first",)


def test_session_keeps_only_the_latest_user_ids_that_fit():
    engine = EngineFixture(MODEL)
    users = [f"{index:0>250}" for index in range(300)]
    # Only late clicks add another user to a session.
    engine.send_clicks(
        [Click("s", "a", START_MS - n, user_id=user) for n, user in enumerate(users)]
    )
    assert summarize_record(engine.sessions.drain_changes(0).sessions[0]).user_ids == tuple(
        users[-16:]
    )


def test_new_model_serves_existing_sessions_only_after_the_last_rebuild_step():
    engine = EngineFixture(MODEL, exclude="seen")
    other = make_popular_model(list("xcbay"))
    engine.send_click("s", "a")
    task = engine.catalog.create_model_rebuild(PopularScorer(other))
    while task.run_step():
        assert engine.send_click("s", "b")["model"] == MODEL.version
        engine.update_catalog([("y", None)])
    message = engine.send_click("s", "new")
    assert (message["model"], get_item_ids(message)) == (other.version, ["x", "c"])


def test_online_metrics_attribute_the_next_click_to_the_model_of_the_list():
    engine = EngineFixture(MODEL, top=3)
    other = make_popular_model(list("fed"))
    engine.send_clicks([Click("s", name, START_MS + index) for index, name in enumerate("acf")])
    engine.send_click("s", "a", START_MS - 1)
    assert engine.compute_coverage() == 4 / 6
    engine.catalog.create_model_rebuild(PopularScorer(other)).run_to_completion()
    engine.send_click("s", "a")
    engine.send_click("s", "d")
    assert engine.get_online_metrics() == {MODEL.version: (3, 2, 1.5), other.version: (1, 1, 1 / 3)}
    counts = engine.get_counters()
    assert (counts.lists, counts.late, counts.unknown_triggers) == (6, 1, 1)
    assert counts.listed_items == counts.fallback_items == 17


def test_recent_sessions_are_sorted_newest_first_across_partitions():
    engine = EngineFixture(MODEL)
    for index, (session_id, partition) in enumerate(
        [("s", 0), ("t", 0), ("u", 1), ("s", 0), ("v", 2)]
    ):
        engine.send_click(session_id, "a", partition=partition, arrival_ms=index)
    assert engine.sessions.list_recent([0, 1, 5], 2) == [("s", 2, 3), ("u", 1, 2)]


def test_warm_up_leaves_no_state():
    engine = EngineFixture(MODEL)
    warm_up_engine(engine)
    assert (engine.get_counters(), engine.compute_coverage()) == (
        EngineFixture(MODEL).get_counters(),
        0,
    )
    assert (engine.sessions.session_count, engine.sessions.drain_changes(0)) == (0, ([], []))


@pytest.mark.parametrize("partition", [-1, 2**15])
def test_partition_out_of_range_is_rejected(partition):
    with pytest.raises(ValueError, match="partition must be"):
        EngineFixture().send_click("s", "a", partition=partition)
    with pytest.raises(ValueError, match="partition must be"):
        EngineFixture().sessions.drain_changes(partition)
