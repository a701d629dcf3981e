from typing import get_args

import msgspec
from hypothesis import given
from hypothesis import strategies as st

from yoda_stream.common.clock import DAY_MS, HOUR_MS
from yoda_stream.experiments.phases import ArmDefinition, Definition
from yoda_stream.experiments.progress import ArchiveProgress
from yoda_stream.kafka.stores.model_log import (
    KEPT_DAYS,
    KEPT_NEWEST,
    CleanupRecord,
    ExperimentsRecord,
    Manifest,
    ModelLogRecord,
    ModelRegistryState,
    PinRecord,
    PublishRecord,
    RejectionRecord,
    ResultsRecord,
    RollbackRecord,
    TrendsRecord,
    UnpinRecord,
    UploadRecord,
    apply_record,
)
from yoda_stream.models.model import ModelInfo


def make_manifest(version):
    info = ModelInfo("popular", version, 0, 0, 0, 0, {})
    return Manifest(f"upload-{version}", 0, 1, 1, "", info)


def make_publication(version, revision=None):
    return [
        UploadRecord(f"upload-{version}", 1),
        PublishRecord(make_manifest(version), 1, revision),
    ]


def apply_records(*records, registry=ModelRegistryState(), time_ms=0):  # noqa: B008
    for record in records:
        registry = apply_record(registry, msgspec.json.encode(record), time_ms)
    return registry


def test_stored_record_tags_are_stable():
    records = {
        "upload": UploadRecord("u", 1),
        "publish": PublishRecord(make_manifest("a"), 1),
        "refuse": RejectionRecord("worse", 0),
        "pin": PinRecord("a"),
        "unpin": UnpinRecord(),
        "rollback": RollbackRecord(),
        "sweep": CleanupRecord([]),
        "trends": TrendsRecord(make_manifest("a"), 1),
        "experiments": ExperimentsRecord({}),
        "results": ResultsRecord("trial/1", ArchiveProgress()),
    }
    assert {type(record) for record in records.values()} == set(get_args(ModelLogRecord))
    assert [msgspec.to_builtins(record)["action"] for record in records.values()] == list(records)


def test_a_pin_outlasts_later_models():
    pinned = apply_records(*make_publication("a"), PinRecord("a"), *make_publication("b"))
    assert pinned.live == "a"
    assert apply_records(UnpinRecord(), registry=pinned).live == "b"


def test_pinning_an_unknown_version_changes_nothing():
    assert apply_records(*make_publication("a"), PinRecord("z")) == apply_records(
        *make_publication("a")
    )


def test_repeated_rollbacks_stop_at_the_oldest_version():
    registry = apply_records(*make_publication("a"), *make_publication("b"), *make_publication("c"))
    assert [
        apply_records(*[RollbackRecord()] * n, registry=registry).pinned for n in (1, 2, 3)
    ] == [
        "b",
        "a",
        "a",
    ]


def test_a_rollback_passes_over_versions_that_were_rejected_or_never_served():
    registry = apply_records(*make_publication("good"), *make_publication("bad"), RollbackRecord())
    registry = apply_records(
        *make_publication("unserved"), *make_publication("new"), UnpinRecord(), registry=registry
    )
    assert apply_records(RollbackRecord(), registry=registry).live == "good"


def test_of_two_leaders_only_the_first_counts():
    registry = apply_records(*make_publication("a", revision=0), *make_publication("b", revision=0))
    assert (list(registry.versions), registry.garbage) == (["a"], {"upload-b"})
    assert (
        apply_records(
            RejectionRecord("worse", 1), RejectionRecord("worse", 1), registry=registry
        ).rejection_count
        == 1
    )


def test_publication_resets_the_rejection_count():
    registry = apply_records(RejectionRecord("worse", 0), RejectionRecord("worse", 1))
    assert (
        registry.rejection_count,
        apply_records(*make_publication("a", 2), registry=registry).rejection_count,
    ) == (2, 0)


def test_pruning_retains_protected_versions():
    registry = apply_records(
        *make_publication("previous"), *make_publication("pinned"), PinRecord("pinned")
    )
    for hour in range(30 * 24):
        registry = apply_records(
            *make_publication(f"h{hour}"), registry=registry, time_ms=hour * HOUR_MS
        )
    daily = [f"h{day * 24}" for day in range(29 - KEPT_DAYS, 30)]
    newest = [f"h{hour}" for hour in range(720 - KEPT_NEWEST, 720)]
    assert list(registry.versions) == ["previous", "pinned", *daily, *newest]
    swept = apply_records(CleanupRecord(sorted(registry.uploads)), registry=registry)
    assert set(swept.uploads) == {f"upload-{version}" for version in registry.versions}


def test_pruning_spares_a_model_while_an_arm_names_it():
    trial = Definition((ArmDefinition("live", 1), ArmDefinition("old", 1, model="named")))
    registry = apply_records(*make_publication("named"), ExperimentsRecord({"trial": trial}))
    for day in range(30):
        registry = apply_records(
            *make_publication(f"d{day}"), registry=registry, time_ms=day * DAY_MS
        )
    assert "named" in registry.versions
    records = ExperimentsRecord({}), *make_publication("last")
    assert "named" not in apply_records(*records, registry=registry, time_ms=30 * DAY_MS).versions


def test_abandoned_upload_cannot_be_published():
    begin, finish = make_publication("slow")
    registry = apply_records(*make_publication("a"), registry=apply_records(begin), time_ms=DAY_MS)
    assert registry.garbage == {"upload-slow"}
    assert apply_records(finish, registry=registry).live == "a"


def test_trends_update_under_a_pin():
    registry = apply_records(
        *make_publication("a"), PinRecord("a"), TrendsRecord(make_manifest("t"), 60), time_ms=1000
    )
    assert (registry.live, registry.trends.version, registry.trends_stale_ms) == ("a", "t", 1060)


def test_unreadable_records_do_not_change_the_live_version():
    registry = apply_records(*make_publication("a"))
    for value in (None, b"\xff", b"[]", b'{"format": 1, "action": "pin"}', b"[" * 100_000):
        assert apply_record(registry, value, 0) == registry
    newer = apply_record(registry, b'{"format": 2, "action": "unpin"}', 0)
    assert (newer.live, newer.has_newer_format) == ("a", True)


versions = st.sampled_from("abcdefghijkl")
steps = st.one_of(
    st.builds(make_publication, versions, st.none() | st.integers(0, 3)),
    st.lists(
        st.builds(PinRecord, versions) | st.sampled_from([UnpinRecord(), RollbackRecord()]),
        max_size=2,
    ),
)


@given(st.lists(st.tuples(steps, st.integers(0, 3 * DAY_MS)), min_size=20, max_size=60))
def test_no_order_of_records_turns_a_listed_version_into_garbage(history):
    registry = ModelRegistryState()
    now_ms = 0
    for records, wait_ms in history:
        now_ms += wait_ms
        registry = apply_records(*records, registry=registry, time_ms=now_ms)
        listed = {entry.manifest.upload for entry in registry.versions.values()}
        assert not listed & registry.garbage
        assert listed <= registry.uploads.keys()
        assert {registry.live, registry.previous} - {None} <= registry.versions.keys()
