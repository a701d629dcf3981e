import random

import numpy as np
import pytest

from yoda_stream.common.clock import DAY_MS
from yoda_stream.domain.profile import MAX_PROFILE_CELLS
from yoda_stream.engine.profiles import entries
from yoda_stream.engine.profiles.entries import NO_USER, USER, VISITOR, Entry
from yoda_stream.engine.profiles.lookups import build_lookups
from yoda_stream.engine.profiles.store import ProfileStore, partition_records
from yoda_stream.errors import InputError
from yoda_stream.kafka.protocol.partitioner import partition_session_ids
from yoda_stream.settings import Settings


def build_record(identifier, ts, item_count=1, kind=VISITOR, stored_ms=None):
    entry_id = entries.compute_entry_id(b"%d" % ts)
    items = b"".join(b'\x0a\x01"item-%d"\n' % index for index in range(item_count))
    entry = Entry(False, item_count, entry_id, ts, stored_ms or ts, NO_USER, items)
    return entries.build_profile_key(kind, identifier) + entry_id, entry.encode() + b"session"


def read_times(store, identifier, kind=VISITOR):
    run = store.read_run(entries.build_profile_key(kind, identifier))
    return [entry.ts for entry in entries.decode_run(run)]


@pytest.mark.parametrize("seed", range(3))
def test_store_matches_reference_dictionary(seed):
    generator = random.Random(seed)
    store = ProfileStore(Settings(profiles={"max_stored": 64}), partition_count=3)
    names = [f'é"\n{index}' * (index % 5 + 1) for index in range(30)]
    expected = {(kind, name): {} for kind in (VISITOR, USER) for name in names}
    for _ in range(40):
        records = []
        for _ in range(generator.randrange(60)):
            kind, name = generator.choice(list(expected))
            ts = generator.randrange(1, 12)
            key, value = build_record(name, ts, generator.randrange(1, 20), kind)
            is_tombstone = generator.random() < 0.4
            records.append((key, None if is_tombstone else value))
            expected[kind, name][ts] = b"" if is_tombstone else value.removesuffix(b"session")
        store.apply_records(records)
        runs = {
            key: b"".join(values[ts] for ts in sorted(values, reverse=True))
            for key, values in expected.items()
        }
        assert {key: store.read_run(entries.build_profile_key(*key)) for key in runs} == runs
        assert store.profile_count == sum(map(bool, runs.values()))


def test_bound_keeps_the_same_newest_entries_in_any_order():
    records = [build_record("device", ts, item_count=ts % 7 * 9 + 1) for ts in range(1, 60)]
    results = []
    for seed in range(4):
        random.Random(seed).shuffle(records)
        store = ProfileStore(Settings())
        store.apply_records(records)
        results.append(read_times(store, "device"))
    assert results == [list(range(59, results[0][-1] - 1, -1))] * 4
    counts = [ts % 7 * 9 + 1 for ts in results[0]]
    assert sum(counts[:-1]) < MAX_PROFILE_CELLS <= sum(counts)


def test_expired_entries_are_unread_and_then_freed():
    store = ProfileStore(Settings(profiles={"days": 2, "max_stored": 100}))
    store.apply_records([build_record(*row) for row in [("a", 1), ("a", DAY_MS), ("b", 1)]])
    now_ms = 2 * DAY_MS + 1
    lookups = build_lookups("a", None) + build_lookups("b", None)
    reply, empty_reply = store.answer_lookups(lookups, np.full(2, now_ms))
    assert [entry.ts for entry in entries.decode_run(reply.removeprefix(lookups[0]))] == [DAY_MS]
    assert empty_reply == b""
    assert store.list_ids(VISITOR, now_ms) == ["a"]
    store.expire_entries(0, now_ms)
    assert (read_times(store, "a"), store.profile_count) == ([DAY_MS], 1)


def test_profile_shares_the_partition_of_the_session_with_its_id():
    names = [f"visitor-é-{index}" for index in range(200)]
    records = [build_record(name, 1) for name in names]
    partitions = partition_records(records, 5)
    assert partitions.tolist() == partition_session_ids(names, 5).tolist()
    store = ProfileStore(Settings(), partition_count=5)
    store.apply_records(records)
    list(store.drop_partition(2))
    assert store.list_ids(VISITOR, 1) == sorted(np.array(names)[partitions != 2])


def test_limit_evicts_inactive_profiles():
    store = ProfileStore(Settings(profiles={"max_stored": 200}))
    store.apply_records([build_record(f"device-{ts}", ts) for ts in range(1, 2001)])
    assert store.profile_count == 200
    assert all(read_times(store, f"device-{ts}") for ts in range(1995, 2001))


def test_damaged_records_are_omitted(caplog):
    key, value = build_record("device", 5, item_count=3)
    value = value.removesuffix(b"session")
    store = ProfileStore(Settings())
    store.apply_records([(key, value[:size]) for size in range(1, len(value))])
    store.apply_records([(key[:size], value) for size in range(len(key))])
    assert store.profile_count == 0
    assert "damaged profile records" in caplog.text


def test_later_format_is_refused():
    key, value = build_record("device", 5)
    with pytest.raises(InputError, match="format 2, and this release reads up to 1"):
        ProfileStore(Settings()).apply_records([(key, b"\x02" + value[1:])])
